"""Reading a workload's pods is advisory, and shows a caller only the workload that it knows."""

import asyncio

from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import connect
from gpuslice.kube.paths import object_path
from tests.builders import node, tenant
from tests.webhook.objects import deployment, manifest
from tests.webhook.reviews import context_of, review_of, warnings
from webhook.present import with_present
from webhook.review import Present


async def test_pods_are_read_only_for_a_review_that_needs_them_and_never_at_its_cost(control_plane):
    async def present(new, old, kubeconfig=control_plane.kubeconfig, seconds=30, dry_run=True):
        async with connect(kubeconfig) as kube:
            return (await with_present(kube, review_of(new, old, dry_run=dry_run), Settings(), seconds)).present

    old = deployment(1000)

    assert await present(old, old) == Present([], [])
    assert await present(deployment(2000), old, dry_run=False) == Present([], [])
    assert await present(deployment(1000, replicas=2), old, dry_run=False) is None
    assert await present(deployment({}), deployment({})) is None
    assert await present(old, old, seconds=0) is None
    assert await present(old, old, control_plane.kubeconfig_as("nobody", [])) is None


async def test_a_scale_shows_its_workload_only_to_a_caller_who_knows_its_uid(control_plane):
    async with connect(control_plane.kubeconfig) as kube:
        path = object_path("apps/v1", "deployments", namespace="default")
        stored = await asyncio.to_thread(control_plane.api.create, path, deployment(1000, "scaled", replicas=0))

        async def kind_read(uid, resource=("apps/v1", "deployments")):
            scale = manifest("autoscaling/v1", "Scale", {"replicas": 2}, "scaled", uid=uid)
            review = review_of(scale, scale, dry_run=True, subresource="scale", resource=resource)
            return (await with_present(kube, review, Settings(), 30)).kind

        try:
            assert await kind_read(stored["metadata"]["uid"]) == "Deployment"
            assert await kind_read("a guess") == await kind_read(None) == "Scale"
            assert await kind_read(stored["metadata"]["uid"], ("apps/v1", "deployments/")) == "Scale"
        finally:
            await asyncio.to_thread(control_plane.api.delete, f"{path}/scaled")


def test_a_workload_with_no_uid_owns_no_pod():
    unowned = tenant("secret-0", "n-0", 14000)
    stateful = {**deployment(14000), "kind": "StatefulSet"}
    context = context_of(node("n", 20000), unowned)

    said = warnings(stateful, context, old=stateful, dry_run=True, present=Present([unowned]))

    assert "would wait" in said
    assert "old pod" not in said

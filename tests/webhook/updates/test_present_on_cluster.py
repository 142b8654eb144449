"""Reading a workload's pods is advisory: when it fails, the review goes on without them."""

from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import connect
from tests.webhook.objects import deployment
from tests.webhook.reviews import review_of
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

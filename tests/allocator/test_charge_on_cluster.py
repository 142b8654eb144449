"""What a real ResourceQuota counts for a pod, and what can be edited afterwards."""

import random

import pytest

from gpuslice.core import names
from gpuslice.core.inventory import Inventory
from gpuslice.core.quantity import MIB, scaled
from gpuslice.kube.errors import Refused
from gpuslice.kube.paths import object_path, pod_path
from tests.builders import COUNT, MEMORY
from tests.charges import TOTAL, amounts_of, charged_mib, random_spec, spec_of
from tests.cluster import container, gpu_pod, wait_for

KEY = f"requests.{TOTAL}"
QUOTA = object_path("v1", "resourcequotas", "gpu", namespace="default")
SETTINGS = {"wholeGpuPods": "claim", "neverFits": "warn", "dialects": ["hami", "volcano-vgpu", "tencent"]}


@pytest.fixture
def cluster(use_cluster):
    return use_cluster(SETTINGS, ("small=2x16384", "large=1x81920"))


def set_quota(cluster, amount):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpu", "namespace": "default"}}
    cluster.kubectl("apply", "-f", "-", stdin={**quota, "spec": {"hard": {KEY: amount}}})
    wait_for(lambda: cluster.api.get(QUOTA)["status"].get("hard") == {KEY: amount}, "the quota to count")


def is_created(cluster, pod):
    """The API server admits by a cached copy of the quota, so this may have to be tried again."""
    return cluster.kubectl("create", "-f", "-", stdin=pod, check=False).returncode == 0


def used_mib(cluster):
    return scaled(cluster.api.get(QUOTA)["status"]["used"][KEY]) // MIB


def test_an_init_container_that_an_app_of_two_cards_cannot_cover_is_counted(cluster):
    spec = spec_of([{COUNT: 2, MEMORY: 8192}], [("init", 16384)])
    set_quota(cluster, "16Gi")
    with pytest.raises(Refused, match=f"exceeded quota: gpu, requested: {KEY}=24Gi"):
        cluster.create(gpu_pod("wide", **spec))
    set_quota(cluster, "24Gi")
    wait_for(lambda: is_created(cluster, gpu_pod("wide", **spec)), "the pod to be admitted")
    held = cluster.wait_placed("wide").held(spec)
    assert sum(grant.memory_mib for grant in held) == used_mib(cluster) == 24 * 1024


def test_the_sum_that_the_tests_use_is_kubernetes_own(cluster):
    chance, expected = random.Random(0), 0
    set_quota(cluster, "1Pi")
    for number in range(25):
        stored = cluster.create(gpu_pod(f"p{number}", **random_spec(chance), nodeSelector={"no": "node"}))
        expected += charged_mib(stored["spec"])
        wait_for(lambda total=expected: used_mib(cluster) == total, f"the quota to count {amounts_of(stored['spec'])}")


def test_a_waiting_pod_cannot_be_edited_onto_a_larger_card_than_it_paid_for(cluster):
    small, large = (cluster.api.get(object_path("v1", "nodes", name)) for name in ("small", "large"))
    uuid = {node["metadata"]["name"]: first_uuid(node) for node in (small, large)}
    for name in ("first", "edited"):
        cluster.create(gpu_pod(name, {COUNT: 1}, annotations={names.USE_UUIDS: uuid["small"]}))
        cluster.wait_placed(name) if name == "first" else cluster.wait_unschedulable(name)

    cluster.api.patch(pod_path("default", "edited"), {"metadata": {"annotations": {names.USE_UUIDS: uuid["large"]}}})

    cluster.wait_unschedulable("edited", saying="more than its quota charge of 16384 MiB; create it again")
    assert "so that it is charged for the cards of large" in " ".join(
        cluster.gpuslice("explain", "edited").stdout.split()
    )
    cluster.create(gpu_pod("again", {COUNT: 1}, annotations={names.USE_UUIDS: uuid["large"]}))
    assert cluster.wait_placed("again").node == "large"


def first_uuid(node):
    return Inventory.decode(node["metadata"]["annotations"][names.INVENTORY]).cards[0].uuid


def test_neither_the_request_nor_the_charge_of_a_pod_can_be_edited(cluster):
    cluster.create(gpu_pod("p", 1024, nodeSelector={"no": "node"}))
    path = pod_path("default", "p")
    for subresource in ("", "/resize")[: 1 + (cluster.plane.binaries.minor >= 33)]:
        for name, amount in ((MEMORY, "8192"), (TOTAL, "1Mi")):
            (changed,) = cluster.pod("p")["spec"]["containers"]
            for section in changed["resources"].values():
                section[name] = amount
            with pytest.raises(Refused, match=r"may not change fields|only cpu and memory"):
                cluster.api.patch(path + subresource, {"spec": {"containers": [changed]}})
    with pytest.raises(Refused, match="resources: Forbidden"):
        cluster.api.patch(f"{path}/ephemeralcontainers", {"spec": {"ephemeralContainers": [container("debug", 8192)]}})


def test_a_pod_that_outstays_its_grace_period_keeps_its_part_of_the_quota(cluster):
    set_quota(cluster, "9Gi")
    stuck = gpu_pod("stuck", 8192, terminationGracePeriodSeconds=0)
    stuck["metadata"]["finalizers"] = ["example.com/stay"]
    cluster.create(stuck)
    cluster.wait_running("stuck")
    cluster.api.delete(pod_path("default", "stuck"))
    # A change to the quota has Kubernetes count again.
    set_quota(cluster, "8Gi")
    wait_for(lambda: used_mib(cluster) == 0, "Kubernetes to stop counting the pod")

    wait_for(lambda: is_created(cluster, gpu_pod("next", 8192)), "the pod to be admitted")

    reason = "this pod needs 8192 beside the 8192 that placed pods count for"
    cluster.wait_unschedulable("next", saying=reason)
    assert reason in " ".join(cluster.gpuslice("explain", "next").stdout.split())
    cluster.api.patch(pod_path("default", "stuck"), {"metadata": {"finalizers": None}})
    assert cluster.wait_placed("next")

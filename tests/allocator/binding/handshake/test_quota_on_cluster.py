"""`limits.` caps over another system's plugin, where a pod can queue between its choice of cards and its Binding."""

import pytest

from tests.allocator.binding.handshake.players import Tencent
from tests.allocator.binding.handshake.stage import Stage
from tests.cluster import metric, wait_for


@pytest.fixture
def stage(use_cluster):
    with Stage(use_cluster, Tencent) as stage:
        yield stage


def test_a_cap_counts_the_old_schedulers_pods_and_stops_a_pod_that_queues(stage):
    cluster, key = stage.cluster, f"limits.{Tencent.memory}"
    leader = cluster.sandbox.leader()

    def cap(blocks):
        quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpu"}}
        cluster.api.apply({**quota, "spec": {"hard": {key: blocks}}})
        wait_for(lambda: metric(leader, "gpuslice_namespace_memory_quota_bytes") == blocks * 2**28, "the cap")

    def wait_for_granted(mib):
        wait_for(lambda: metric(leader, "gpuslice_card_memory_granted_bytes") == mib * 2**20, f"{mib} MiB granted")

    stage.leave_running("old", 0, 4096)
    first = stage.place("first")
    cluster.create(stage.pod("queues"))
    wait_for_granted(12288)
    cap(47)
    stage.admit(first)
    cluster.wait_unschedulable("queues", saying=f"{key} at 12032 MiB, with 8192 MiB used and 4096 MiB wanted")
    cap(48)
    stage.admit(stage.placed("queues"))

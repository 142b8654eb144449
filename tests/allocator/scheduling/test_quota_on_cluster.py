"""`limits.` caps behind the real kube-scheduler."""

from gpuslice.kube.paths import object_path
from tests.cluster import gpu_pod, metric, wait_for

KEY = "limits.nvidia.com/gpumem"
QUOTA = object_path("v1", "resourcequotas", "gpu", "default")


def test_a_pod_over_its_cap_is_told_the_numbers_and_placed_when_the_cap_allows(cluster):
    leader = cluster.sandbox.leader()

    def cap(mib):
        cluster.api.apply(
            {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpu"}, "spec": {"hard": {KEY: mib}}}
        )
        wait_for(lambda: metric(leader, "gpuslice_namespace_memory_quota_bytes") == mib * 2**20, "the cap to be seen")
        wait_for(lambda: cluster.api.get(QUOTA)["status"], "Kubernetes to count the quota")

    cap(3000)
    cluster.create(gpu_pod("first", 2000))
    cluster.wait_placed("first")
    for name in ("ended", "raised", "deleted"):
        cluster.create(gpu_pod(name, 2000))
        reason = f"ResourceQuota gpu caps {KEY} at 3000 MiB, with 2000 MiB used and 2000 MiB wanted"
        cluster.wait_unschedulable(name, saying=reason)
    wait_for(lambda: any(reason in event["message"] for event in cluster.events("ended")), "the event")
    assert metric(leader, "gpuslice_over_quota_pods", namespace="default") == 3
    assert metric(leader, "gpuslice_waiting_pods") == metric(leader, "gpuslice_longest_wait_seconds") == 0

    cluster.delete("first")
    wait_for(lambda: len(cluster.placed()) == 1, "one pod to take its place")
    cap(4000)
    wait_for(lambda: len(cluster.placed()) == 2, "the raised cap to be used")
    cap(0)
    assert ["deletionTimestamp" in pod["metadata"] for pod in cluster.placed()] == [False, False]
    cluster.api.delete(QUOTA)
    wait_for(lambda: len(cluster.placed()) == 3, "the last pod to be placed")

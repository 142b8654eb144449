"""Other projects' groups, through the running allocator and with the chart's permissions."""

import pytest

from tests.cluster import gpu_pod, wait_for
from tests.webhook.objects import definition_of, manifest

CARD_MIB = 16384
LWS = "leaderworkerset.sigs.k8s.io/"
KUEUE = {"kueue.x-k8s.io/pod-group-name": "kueue", "kueue.x-k8s.io/pod-group-total-count": "3"}
# By the gang's name: the object that holds its size, if any, and its pods' labels and annotations. Each has 3 members.
GROUPS = {
    "coscheduling": (
        manifest("scheduling.x-k8s.io/v1alpha1", "PodGroup", {"minMember": 3}, "coscheduling"),
        {"labels": {"scheduling.x-k8s.io/pod-group": "coscheduling"}},
    ),
    "volcano": (
        manifest("scheduling.volcano.sh/v1beta1", "PodGroup", {"minMember": 3}, "volcano"),
        {"annotations": {"scheduling.k8s.io/group-name": "volcano"}},
    ),
    "set": (
        manifest("jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": [{"replicas": 3}]}, "set"),
        {"labels": {"jobset.sigs.k8s.io/jobset-name": "set"}},
    ),
    "kueue": (None, {"annotations": KUEUE}),
    "llm-0": (
        None,
        {
            "labels": {LWS + "name": "llm", LWS + "group-index": "0", LWS + "group-key": "a1"},
            "annotations": {LWS + "size": "3"},
        },
    ),
}
HOLDERS = {name: holder for name, (holder, _) in GROUPS.items() if holder}


@pytest.fixture
def cluster(use_cluster):
    """Two cards, and kinds that are installed after gpuslice has started."""
    cluster = use_cluster({"gangsFrom": ["LeaderWorkerSet", "JobSet"]})
    api = cluster.api
    paths = [api.path_of(api.apply(definition_of(holder))) for holder in HOLDERS.values()]
    for holder in HOLDERS.values():
        holder["metadata"]["namespace"] = "default"
        wait_for(lambda h=holder: f"'{h['kind']}'" in str(api.find(f"/apis/{h['apiVersion']}")), holder["kind"])
    yield cluster
    for path in paths:
        api.delete(path)
    wait_for(lambda: not any(map(api.find, paths)), "the CRDs to go")


def test_each_group_waits_whole_though_its_pods_come_first_and_follows_its_size(cluster):
    for name, (holder, metadata) in GROUPS.items():
        cluster.create_all(gpu_pod(f"{name}-{n}", CARD_MIB, **metadata) for n in range(3))
        if holder:
            cluster.create(holder)

    for name in GROUPS:
        assert f"'{name}'" in cluster.wait_unschedulable(f"{name}-0", saying="2 of its 3")
    assert cluster.placed() == []

    cluster.api.patch(cluster.api.path_of(HOLDERS["volcano"]), {"spec": {"minMember": 2}})
    wait_for(lambda: len(cluster.placed()) == 2, "the smaller gang to be placed")
    assert all(pod["metadata"]["name"].startswith("volcano") for pod in cluster.placed())

"""Nominations behind the real kube-scheduler, on a cluster that is told that it is large."""

from contextlib import contextmanager

import pytest

from allocator.scheduling.nomination import FIELD_MANAGER
from allocator.state.predicates import PREFERRED
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import pod_path
from tests.cluster import gpu_pod, metric, wait_for
from tests.faults.webhook import mutating_webhook, rules

NODES = [f"gpu-{n}=2x16384" for n in range(1, 5)]


@pytest.fixture
def cluster(use_cluster):
    return use_cluster({"nomination": {"minNodes": 1}}, NODES)


@contextmanager
def backlog(cluster):
    """kube-scheduler finds all that happened in here waiting for it."""
    scheduler = cluster.sandbox.replicas[0].scheduler
    scheduler.freeze()
    try:
        yield
    finally:
        scheduler.resume()


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def nominate(cluster, name, node, manager=FIELD_MANAGER):
    patch = {"status": {"nominatedNodeName": node}}
    cluster.api.patch(pod_path("default", name) + "/status", patch, params={"fieldManager": manager})


def nominated_since(cluster, position):
    writes = cluster.plane.writes_since(position)
    return {write["objectRef"]["name"] for write in writes if FIELD_MANAGER in write["requestURI"]}


def test_a_backlog_is_nominated_and_packed_and_its_wishes_are_kept(cluster):
    position, (replica,) = cluster.plane.audit_position(), cluster.sandbox.replicas
    cluster.create(gpu_pod("lone", 4096))
    cluster.wait_placed("lone")
    assert not nominated_since(cluster, position)
    used = metric(replica, "gpuslice_nominations_total", outcome="used")
    last = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["gpu-4"]}]}
    prefers = {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": last}]}}
    plain = [f"plain-{n:02}" for n in range(15)]
    with backlog(cluster):
        for name in plain:
            cluster.create(gpu_pod(name, 4096))
        cluster.create(gpu_pod("selects", 4096, **on("gpu-3")))
        cluster.create(gpu_pod("prefers", 4096, affinity=prefers))
    placed = {name: cluster.wait_placed(name) for name in ("lone", *plain, "selects", "prefers")}
    assert (placed.pop("selects").node, placed.pop("prefers").node) == ("gpu-3", "gpu-4")
    assert len({record.containers["main"][0].uuid for record in placed.values()}) == 4
    # The first few are taken while kube-scheduler's own watch is still catching up.
    assert metric(replica, "gpuslice_nominations_total", outcome="used") - used >= 8
    assert {plain[-1], "selects"} <= nominated_since(cluster, position) <= {*plain, "selects"}
    cluster.assert_not_overbooked()


def test_a_nominated_node_that_is_refused_is_no_reason_to_wait_or_to_evict(cluster):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    cluster.api.apply({**kind, "metadata": {"name": "high"}, "value": 30})
    cluster.create(gpu_pod("full", {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 16384}, **on("gpu-1")))
    cluster.wait_running("full")
    nominations = {"urgent": ("gpu-1", "someone"), "former": ("gpu-1", FIELD_MANAGER)}
    with backlog(cluster):
        # Keeps kube-scheduler busy until it has seen the nominations.
        cluster.create(gpu_pod("ahead", 4096, priorityClassName="high"))
        for name, (node, manager) in nominations.items():
            cluster.create(gpu_pod(name, 4096, priorityClassName="high"))
            nominate(cluster, name, node, manager)
    for name in nominations:
        assert cluster.wait_placed(name).node != "gpu-1"
        assert not [event for event in cluster.events(name) if event["reason"] != "Scheduled"]
    assert "deletionTimestamp" not in cluster.pod("full")["metadata"]


def test_a_pod_that_waits_has_its_true_reason_and_loses_only_a_nomination_of_ours(cluster):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    # kube-scheduler itself clears the field only of a pod that may preempt.
    cluster.api.apply({**kind, "metadata": {"name": "polite"}, "value": 30, "preemptionPolicy": "Never"})
    cluster.create(gpu_pod("full", {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 16384}, **on("gpu-1")))
    cluster.wait_placed("full")
    with backlog(cluster):
        cluster.create(gpu_pod("ahead", 4096, priorityClassName="polite"))
        for name, manager in (("theirs", "someone"), ("ours", FIELD_MANAGER)):
            cluster.create(gpu_pod(name, 4096, priorityClassName="polite", **on("gpu-1")))
            nominate(cluster, name, "gpu-1", manager)
    for name in ("theirs", "ours"):
        assert cluster.wait_unschedulable(name, saying="1 node(s) lack GPU room").count("lack GPU room") == 1
    cluster.wait_pod("ours", lambda pod: "nominatedNodeName" not in pod["status"], "lose its nomination")
    assert cluster.pod("theirs")["status"]["nominatedNodeName"] == "gpu-1"
    cluster.delete("full")
    assert [cluster.wait_placed(name).node for name in ("theirs", "ours")] == ["gpu-1"] * 2


def test_pods_are_placed_all_the_same_where_nominations_cannot_be_written(cluster):
    def is_refused():
        try:
            nominate(cluster, "probe", "gpu-1")
        except KubeError:
            return True

    def spoil(pod):
        return [{"op": "remove", "path": "/no/such/field"}] if "nominatedNodeName" in pod["status"] else []

    cluster.create(gpu_pod("probe", schedulerName="nobody"))
    with mutating_webhook(cluster, spoil, rules=rules("UPDATE", "pods/status")):
        wait_for(is_refused, "the webhook to take effect")
        with backlog(cluster):
            cluster.create_all(gpu_pod(f"pod-{n}", 1024) for n in range(16))
        wait_for(lambda: len(cluster.placed()) == 16, "all to be placed")
    log = cluster.sandbox.replicas[0].serve.log_file.read_text()
    assert log.count("placing pods without nominations") == 1

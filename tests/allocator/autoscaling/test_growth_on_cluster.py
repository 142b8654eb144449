"""The tests play the autoscaler: they add a node for each placeholder that the real default scheduler cannot place."""

import json
from dataclasses import replace

import pytest

from gpuslice.core import names
from gpuslice.core.pods import was_refused
from gpuslice.core.rawjson import annotations_of
from gpuslice.kube.paths import node_path, object_path, pod_path
from gpuslice.sandbox.nodes import Node, simulated_cards
from tests.builders import PERCENT
from tests.cluster import gpu_pod, metric, wait_for

SYSTEM = names.Install().namespace
TAINT = {"key": "example.com/gpu", "value": "yes", "effect": "NoSchedule"}


def pool(name, **more):
    shape = {"gpus": 1, "model": "T4", "memoryMiB": 16384, "cpu": 8, "memory": "32Gi", "maxNodes": 4}
    return {"name": name, "nodeSelector": {"pool": name}, "tolerations": [TAINT], **shape, **more}


LOWEST = -99
SPOT = {"spot": "yes"}
SETTINGS = {"pools": [pool("dry", provisionSeconds=3, labels=SPOT), pool("t4", labels=SPOT, minPriority=LOWEST)]}


def node(name):
    return Node(name, simulated_cards(name, [16384], "T4"), labels={"pool": "t4", **SPOT}, taints=[TAINT])


def waiting_pod(name, mib, **more):
    return gpu_pod(name, mib, tolerations=[TAINT], **{"nodeSelector": {"pool": "t4"}, **more})


@pytest.fixture
def cluster(use_cluster):
    cluster = use_cluster(SETTINGS, [], replicas=1)
    added = set(cluster.plane.nodes.current)
    yield cluster
    cluster.plane.nodes.remove(set(cluster.plane.nodes.current) - added)


def placeholders(cluster, name="t4"):
    return cluster.pods(SYSTEM, f"{names.PLACEHOLDER}={name}")


def wait_unschedulable(cluster, count, name="t4"):
    """The placeholders that an autoscaler would act on, once there are this many and no others."""

    def found():
        pods = placeholders(cluster, name)
        return len(pods) == count and all(was_refused(p) and not p["spec"].get("nodeName") for p in pods) and pods

    return wait_for(found, f"{count} unschedulable placeholders")


def wait_none_left(cluster):
    wait_for(lambda: not cluster.pods(SYSTEM), "placeholders and keepers to go")


def wait_told(cluster, name, reason, saying):
    def told():
        return [e for e in cluster.events(name) if e["reason"] == reason and saying in e["message"]]

    return wait_for(told, f"an Event on {name} that says {saying!r}")


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def test_a_pool_grows_from_zero_to_the_nodes_needed(cluster):
    cluster.kubectl("label", "namespace", SYSTEM, "pod-security.kubernetes.io/enforce=restricted")
    try:
        cluster.create_all(waiting_pod(f"half-{n}", 8000) for n in range(3))
        asked = wait_unschedulable(cluster, 2)
    finally:
        cluster.kubectl("label", "namespace", SYSTEM, "pod-security.kubernetes.io/enforce-")
    assert {pod["spec"]["schedulerName"] for pod in asked} == {"default-scheduler"}
    wait_told(cluster, "half-0", names.NODE_REQUESTED, "1 new node of pool t4")
    assert "the autoscaler has been asked" in " ".join(cluster.gpuslice("explain", "half-0").stdout.split())
    assert metric(cluster.sandbox.leader(), "gpuslice_pool_missing_nodes", pool="t4") == 2

    # As in a cloud, the nodes come first and their cards later. They are not asked for again meanwhile.
    nodes = [node("t4-a"), node("t4-b")]
    cluster.plane.nodes.add(replace(each, cards=(), capacity={names.SLOT: "64"}) for each in nodes)
    wait_for(lambda: len(cluster.placed(SYSTEM)) == 2, "the placeholders to take the nodes")
    assert "t4 2 of 4 nodes 1 x 16384 MiB T4 2 asked for" in " ".join(cluster.gpuslice("status").stdout.split())
    assert uids(placeholders(cluster)) == uids(asked)
    for each in nodes:
        cluster.api.patch(node_path(each.name), {"metadata": {"annotations": annotations_of(each.manifest())}})

    assert {cluster.wait_placed(f"half-{n}").node for n in range(3)} == {"t4-a", "t4-b"}
    wait_none_left(cluster)
    leader, requests = cluster.sandbox.leader(), "gpuslice_pool_node_requests_total"
    wait_for(lambda: metric(leader, requests, pool="t4", outcome="delivered") == 2, "both nodes to be counted")


def test_admission_goes_by_the_pools_while_they_have_no_node(cluster):
    admitted = cluster.create(waiting_pod("half", {PERCENT: 50}), dry_run=True)
    assert admitted["spec"]["containers"][0]["resources"]["limits"][names.TOTAL_MEMORY] == "8Gi"
    for mib, words in ((16384, "it would wait for 1 new node of pool t4"), (16385, "Pools considered: dry, t4")):
        manifest = json.dumps(waiting_pod("whole", mib))
        assert words in cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=manifest, check=False).stderr


def test_a_gang_gets_nodes_only_when_whole_and_no_placeholder_settles_on_its_empty_node(cluster):
    cluster.plane.nodes.add([node("t4-a")])
    gang = {names.GANG: "train", names.GANG_SIZE: "3"}
    cluster.create_all(waiting_pod(f"rank-{n}", 16000, annotations=gang) for n in range(2))
    cluster.wait_unschedulable("rank-1")
    cluster.create(waiting_pod("probe", 16000, nodeSelector={"pool": "none"}))
    wait_told(cluster, "probe", names.NODE_NOT_REQUESTED, "no pool's nodes suit")
    assert not cluster.pods(SYSTEM)

    cluster.create(waiting_pod("rank-2", 16000, annotations=gang))
    asked = wait_unschedulable(cluster, 2)
    # The nodes come one at a time, and the second placeholder must go on asking.
    cluster.plane.nodes.add([node("t4-b")])
    wait_for(lambda: len(cluster.pods(SYSTEM, names.KEEPER)) == 2, "both empty nodes to be kept")
    assert uids(wait_unschedulable(cluster, 1)) < uids(asked)
    cluster.plane.nodes.add([node("t4-c")])

    assert {cluster.wait_placed(f"rank-{n}").node for n in range(3)} == {"t4-a", "t4-b", "t4-c"}
    wait_none_left(cluster)


def test_a_placeholder_evicts_nobody_and_lasts_through_a_failover_until_demand_ends(cluster):
    low = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "lowest"}}
    cluster.api.apply({**low, "value": LOWEST})
    cluster.plane.nodes.add([node("t4-a")])
    # Like a copy of a placed pod.
    cluster.create(waiting_pod("tenant", 16000, priorityClassName="lowest", labels={names.TENANT: "true"}))
    assert not cluster.wait_running("tenant")["metadata"].get("labels")

    cluster.create_all(waiting_pod(f"next-{n}", 16000, priorityClassName="lowest") for n in range(2))
    asked = wait_unschedulable(cluster, 2)
    assert "preemptionPolicy=Never" in asked[0]["status"]["conditions"][0]["message"]
    assert cluster.pod("tenant")["metadata"]["labels"] == {names.TENANT: "true"}

    cluster.sandbox.stop_serve()
    cluster.api.delete(pod_path("default", "next-1"))
    cluster.sandbox.start_serve()
    assert uids(wait_unschedulable(cluster, 1)) < uids(asked)
    cluster.delete("next-0")
    wait_none_left(cluster)
    assert cluster.pod("tenant")["status"]["phase"] == "Running"
    cluster.api.delete(cluster.api.path_of(low))


def test_after_its_deadline_a_pool_rests_and_the_next_is_asked(cluster):
    cluster.create(waiting_pod("anywhere", 16000, nodeSelector=SPOT))
    cluster.create(waiting_pod("only-dry", 16000, nodeSelector={"pool": "dry"}))
    wait_for(lambda: len(placeholders(cluster, "dry")) == 2, "the first pool to be asked")

    wait_told(cluster, "only-dry", names.NODE_NOT_REQUESTED, "pool dry gave no ready node within")
    wait_unschedulable(cluster, 1, "t4")
    assert metric(cluster.sandbox.leader(), "gpuslice_pool_node_requests_total", pool="dry", outcome="expired") >= 1


def test_a_refused_placeholder_is_reported_and_others_go_with_their_template(cluster):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "no-pods", "namespace": SYSTEM}}
    cluster.create({**quota, "spec": {"hard": {"pods": "1"}}})
    wait_for(lambda: cluster.api.get(cluster.api.path_of(quota))["status"].get("used"), "the quota to be counted")
    cluster.create_all(waiting_pod(f"whole-{n}", 16000) for n in range(2))
    wait_told(cluster, "whole-1", names.NODE_NOT_REQUESTED, "exceeded quota: no-pods")
    assert len(placeholders(cluster)) == 1

    # What `helm uninstall` does, and an upgrade that leaves no pool.
    cluster.api.delete(object_path("v1", "podtemplates", names.Install().placeholder, SYSTEM))
    wait_none_left(cluster)

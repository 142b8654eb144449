"""The test plays the autoscaler: it removes a pool's node once that has no pod."""

import time

from allocator.consolidation.history import HISTORY_KEY, History
from gpuslice.core import names
from gpuslice.kube.paths import node_path, object_path
from gpuslice.sandbox.nodes import Node, simulated_cards
from tests.builders import pool
from tests.cluster import gpu_pod, metric, wait_for
from tests.faults.moves import deploy, ready

SETTINGS = {
    "policy": "spread",
    "pools": [pool("t4", gpus=1, memoryMiB=16384, maxNodes=5)],
    "consolidation": {"enabled": True, "intervalSeconds": 1, "minAgeSeconds": 0, "maxMovesPerHour": 2},
}
NODES = [Node(name, simulated_cards(name, [16384], "Tesla T4"), labels={"pool": "t4"}) for name in "abcd"]
MARK = "karpenter.sh/do-not-disrupt"


def told(cluster, node, reason):
    return [event["message"] for event in cluster.events(node) if event["reason"] == reason]


def test_nodes_are_emptied_in_turn_and_a_new_leader_keeps_to_the_rate(use_cluster):
    cluster = use_cluster(SETTINGS, NODES, replicas=1)
    sandbox, install = cluster.sandbox, cluster.sandbox.install
    stored = object_path("v1", "configmaps", install.consolidation_config_map, install.namespace)

    def mark(nodes, value):
        for name in nodes:
            cluster.api.patch(node_path(name), {"metadata": {"annotations": {MARK: value}}})

    def used():
        return sorted(pod["spec"]["nodeName"] for pod in ready(cluster, "web"))

    def staying(cause):
        return metric(sandbox.leader(), "gpuslice_consolidation_nodes", cause=cause)

    mark("bcd", "true")
    cluster.create(gpu_pod("pin", nodeName="a", annotations={MARK: "true"}))
    deploy(cluster, "web", 4)
    assert used() == list("abcd")
    try:
        wait_for(lambda: staying("marked") == 4, "every node to be found pinned")
        assert MARK in wait_for(lambda: told(cluster, "d", "NotConsolidated"), "d's reason")[0]
        cluster.create(gpu_pod("whole", 16384))
        wait_for(lambda: metric(sandbox.leader(), "gpuslice_consolidation_paused", cause="scaling_up"), "a pause")
        cluster.delete("whole")
        mark("b", None)
        assert "Moved 1 GPU pod away" in wait_for(lambda: told(cluster, "b", "Consolidated"), "b to be emptied")[0]
        assert "b" not in used()
        cluster.plane.nodes.remove(["b"])
        assert metric(sandbox.leader(), "gpuslice_consolidation_moves_total") == 1

        # One move is left of this hour, and only a history that outlives the process says so.
        sandbox.stop_serve()
        cluster.delete("pin")
        mark("cd", None)
        sandbox.start_serve()
        wait_for(lambda: sandbox.leader() and staying("empty") == 1 and staying("rate"), "the rate to be spent")
        assert len(used()) == 4
        assert len(set(used())) == 2
        history = History.decode(cluster.api.get(stored)["data"][HISTORY_KEY])
        assert history.moves_left(sandbox.settings.consolidation, time.time()) == 0
        assert [tried.left for tried in history.nodes.values()] == [True]
        assert cluster.api.get(stored)["metadata"]["labels"] == {names.MOVES: install.name}
        cluster.assert_not_overbooked()
    finally:
        sandbox.stop_serve()
        for name in (install.consolidation_config_map, install.moves_config_map):
            cluster.kubectl("delete", "configmap", "-n", install.namespace, name, "--ignore-not-found")

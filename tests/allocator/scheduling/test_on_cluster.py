"""Placement behind the real kube-scheduler."""

from collections import Counter

from gpuslice.core import names
from gpuslice.core.inventory import Inventory
from gpuslice.kube.paths import node_path, pod_path
from gpuslice.sandbox.nodes import Node, simulated_cards
from tests.cluster import container, gpu_pod, metric, wait_for


def refused(cluster):
    conditions = ((pod, c) for pod in cluster.pods() for c in pod["status"].get("conditions", ()))
    return [pod for pod, c in conditions if c.get("reason") == "Unschedulable" and not pod["spec"].get("nodeName")]


def test_a_waiting_pod_is_told_the_numbers_and_placed_when_room_frees(cluster):
    for name in ("a", "b"):
        cluster.create(gpu_pod(name, 10240))
        cluster.wait_placed(name)
    cluster.create(gpu_pod("waits", 8192))
    reason = "needs 8192 MiB, most free on one card is 6144 MiB"
    wait_for(lambda: any(reason in event["message"] for event in cluster.events("waits")), "the event")
    freed = cluster.wait_placed("a").containers["main"][0].uuid
    cluster.delete("a")
    assert cluster.wait_placed("waits").containers["main"][0].uuid == freed


def test_a_finished_pod_frees_its_card_and_a_terminating_one_does_not(cluster):
    cluster.plane.nodes.act(finish_deletions=False)
    for name in ("finishes", "terminates"):
        cluster.create(gpu_pod(name, 16384))
        cluster.wait_running(name)
    cluster.api.delete(pod_path("default", "terminates"))
    cluster.create_all(gpu_pod(name, 16384) for name in ("x", "y"))
    wait_for(lambda: len(refused(cluster)) == 2, "both to wait")
    cluster.api.patch(pod_path("default", "finishes") + "/status", {"status": {"phase": "Succeeded"}})
    wait_for(lambda: len(cluster.placed()) == 3, "one to be placed")
    cluster.assert_not_overbooked()


def test_containers_are_arranged_whatever_their_order(cluster):
    cluster.create(gpu_pod("first", 4096))
    cluster.wait_placed("first")
    # Only 6 + 6 beside the first pod, and 10 + 6 on the other card, fits.
    sizes = {"a": 6144, "b": 10240, "c": 6144, "d": 6144}
    cluster.create(gpu_pod("puzzle", containers=[container(name, mib) for name, mib in sizes.items()]))
    placed = cluster.wait_placed("puzzle").containers
    assert {name: grants[0].memory_mib for name, grants in placed.items()} == sizes
    cluster.assert_not_overbooked()


def test_a_node_is_skipped_while_its_plugin_drains_or_a_leftover_capacity_would_fail_the_pod(cluster):
    path = node_path("gpu-1")
    inventory = Inventory.decode(cluster.api.get(path)["metadata"]["annotations"][names.INVENTORY])

    def publish(text):
        cluster.api.patch(path, {"metadata": {"annotations": {names.INVENTORY: text}}})

    def leftover(amount):
        resources = {"nvidia.com/gpumem": amount}
        cluster.api.patch(f"{path}/status", {"status": {"capacity": resources, "allocatable": resources}})

    publish(Inventory(inventory.cards, draining=True).encode())
    leftover("0")
    replica = cluster.sandbox.leader()
    wait_for(lambda: metric(replica, "gpuslice_card_schedulable") == 0, "the allocator to see that")
    cluster.create(gpu_pod("p", 1024))
    cluster.wait_unschedulable("p", saying="device plugin is stopped or stopping")
    publish(inventory.encode())
    wait_for(lambda: metric(replica, "gpuslice_card_schedulable") == 2, "the allocator to see that")
    cluster.create(gpu_pod("q", 1024))
    cluster.wait_unschedulable("q", saying="needs 1024 of nvidia.com/gpumem and the node lists 0 left")
    leftover(None)
    assert cluster.wait_placed("p").node == cluster.wait_placed("q").node == "gpu-1"


def test_a_waiting_pod_that_cannot_be_annotated_does_not_stop_a_takeover(cluster):
    full = {"a": "x" * (256 * 1024 - 1)}
    cluster.create(gpu_pod("full", 1024, annotations=full, nodeSelector={"no": "node"}))
    cluster.sandbox.stop_serve()
    cluster.sandbox.start_serve()
    cluster.create(gpu_pod("next", 1024))
    cluster.wait_placed("next")
    assert names.NUDGE in {condition["type"] for condition in cluster.pod("full")["status"]["conditions"]}


def test_a_burst_fills_the_room_exactly_with_one_write_for_each_placement(use_cluster):
    cluster = use_cluster(nodes=[f"n{n}=4x16384" for n in range(4)])
    start = cluster.plane.audit_position()
    cluster.create_all(gpu_pod(f"p{n}", 1024) for n in range(300))
    wait_for(lambda: len(cluster.placed()) + len(refused(cluster)) == 300, "every pod to be decided", 120)
    assert len(cluster.placed()) == 256
    cluster.assert_not_overbooked()

    def writes():
        events = cluster.plane.writes_since(start, cluster.sandbox.install.allocator_user)
        # kube-scheduler shares the service account, and writes its own events and conditions.
        ours = [event for event in events if event.get("userAgent") == "gpuslice"]
        return Counter((e["verb"], e["objectRef"]["resource"], e["objectRef"].get("subresource")) for e in ours)

    wait_for(lambda: writes().total() >= 256, "the audit log")
    assert writes() == {("create", "pods", "binding"): 256}


def test_a_soft_taint_beats_packing_until_the_other_node_is_full(use_cluster):
    soft = [{"key": "spare", "effect": "PreferNoSchedule"}]
    nodes = [Node("spare", simulated_cards("spare", [4096]), taints=soft), "main=1x16384"]
    cluster = use_cluster(nodes=nodes)
    for name, memory, node in (("tight-on-spare", 4096, "main"), ("fills", 12288, "main"), ("last", 4096, "spare")):
        cluster.create(gpu_pod(name, memory))
        assert cluster.wait_placed(name).node == node


def test_a_waiting_pod_is_placed_when_a_node_is_uncordoned(use_cluster):
    cluster = use_cluster(nodes=["full=1x16384", "mended=1x16384"])
    cluster.kubectl("cordon", "mended")
    try:
        cluster.create(gpu_pod("fills", 16384, nodeSelector={"kubernetes.io/hostname": "full"}))
        cluster.wait_placed("fills")
        cluster.create(gpu_pod("waits", 16384))
        cluster.wait_unschedulable("waits", saying="lack GPU room")
    finally:
        cluster.kubectl("uncordon", "mended")
    assert cluster.wait_placed("waits").node == "mended"


def test_an_alias_takes_all_its_pods_and_counts_resources_that_another_plugin_serves(use_cluster):
    nodes = ["ours=1x16384", Node("theirs", capacity={"nvidia.com/gpu": "1"})]
    cluster = use_cluster({"schedulerAliases": ["old"]}, nodes)
    cluster.create(gpu_pod("plain", schedulerName="old"))
    cluster.create(gpu_pod("whole", {"nvidia.com/gpu": 1}, schedulerName="old"))
    assert cluster.wait_placed("plain") is None
    assert cluster.wait_placed("whole") is None
    assert cluster.pod("whole")["spec"]["nodeName"] == "theirs"
    cluster.create(gpu_pod("second", {"nvidia.com/gpu": 1}, schedulerName="old"))
    cluster.wait_unschedulable("second", saying="needs 1 of nvidia.com/gpu")

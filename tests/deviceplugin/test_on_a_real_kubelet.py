"""The plugin between a real kubelet and the real allocator. Only the driver is a stand-in."""

import json
import signal
import sys
from pathlib import Path

import pynvml
import pytest

from gpuslice.cli.inspection.usage import read_usage
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.quantity import MIB
from gpuslice.deviceplugin.kubelet.checkpoint import FILE_NAME, read_checkpoint
from gpuslice.kube.paths import node_path, pod_path
from gpuslice.sandbox.kubelet import images
from gpuslice.sandbox.kubelet.node import PLUGIN_STATUS_PORT
from tests.cluster import container, gpu_pod, wait_for
from tests.deviceplugin.real_node import (
    CARD_MIB,
    NAME,
    NODES,
    PLUGIN,
    STAY,
    RealNode,
    assert_reports_only,
    printing,
    printing_pod,
    self_checking_pod,
)

pytestmark = pytest.mark.kubelet

PLUGIN_DIRECTORY = "/var/lib/kubelet/device-plugins"
OTHER_SCHEDULER = "other"
TWO_CARDS = {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 300}


@pytest.fixture(scope="module")
def shared_node(open_cluster):
    with open_cluster(
        {"plugin": PLUGIN, "wholeGpuPods": "claim", "ignoredSchedulers": [OTHER_SCHEDULER]},
        NODES,
        kubelet=True,
        audit=True,
    ) as cluster:
        node = RealNode(cluster)
        if cluster.plane.binaries.minor < 31:
            # What the manual tells operators to do for GPU init containers on these kubelets.
            capacity = dict.fromkeys((names.TOTAL_MEMORY, "nvidia.com/gpumem"), "1P")
            cluster.api.patch(f"{node_path(NAME)}/status", {"status": {"capacity": capacity}})
            wait_for(lambda: names.TOTAL_MEMORY in node.get()["status"]["allocatable"], "kubelet to list them")
        yield node
        node.as_allocator.close()


@pytest.fixture
def node(shared_node):
    """Deleted pods free their shares at once; kubelet catches up while the next test runs."""
    yield shared_node
    shared_node.cluster.api.delete(pod_path("default"), params={"gracePeriodSeconds": "0"})
    print(shared_node.inside.plugin.log()[-3000:])


def on_card(uuid):
    return {"annotations": {names.USE_UUIDS: uuid}}


def test_the_inventory_is_written_once_and_restored_when_removed(node):
    inventory = node.inventory()
    assert [(card.uuid, card.memory_mib, card.healthy) for card in inventory.cards] == [
        (uuid, CARD_MIB, True) for uuid in node.uuids
    ]
    assert inventory.settings_digest == node.cluster.sandbox.settings.digest
    assert [warning for warning in inventory.warnings if not warning.startswith(names.STALE_LOADER_CACHE)] == []
    assert node.slots() >= 2 * len(node.uuids) * node.cluster.sandbox.settings.max_pods_per_gpu

    install = node.cluster.sandbox.install
    position = node.cluster.plane.audit_position()
    node.cluster.api.patch(node_path(NAME), {"metadata": {"annotations": {names.INVENTORY: None}}})
    node.wait_inventory(lambda restored: restored == inventory, "return")
    # Each change of use takes a survey to show, and no survey may write.
    for used in (1, 2, 3, 0):
        with node.nvml.change() as cards:
            cards[0].processes = {2**21 + used: used}
        wait_for(lambda: node.metric("gpuslice_gpu_memory_used_bytes", uuid=node.uuids[0]) == used * MIB, "a survey")  # noqa: B023
    writes = node.cluster.plane.writes_since(
        position, f"system:serviceaccount:{install.namespace}:{install.device_plugin}"
    )
    assert [write["verb"] for write in writes if write["objectRef"]["resource"] == "nodes"] == ["patch"]


def test_pods_reach_the_api_server_and_kubectl_reaches_pods(node):
    ask = r"printf 'GET / HTTP/1.0\r\n\r\n' | nc $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT"
    node.cluster.create(gpu_pod("caller", containers=[container("main", command=["sh", "-c", f"{ask}; {STAY}"])]))
    assert "400 Bad Request" in node.printed("caller")[0]
    node.cluster.wait_running("caller")
    assert "HTTPS server" in node.cluster.kubectl("logs", "caller").stdout


def complex_pod(node, name):
    """Every container has an amount of its own, so one that got another's answer would show it."""
    has_sidecars = node.cluster.plane.binaries.minor >= 29
    sidecar = [printing("sidecar", 200, restartPolicy="Always")] if has_sidecars else []
    return gpu_pod(
        name,
        initContainers=[printing("fetch", 100, "true"), *sidecar, printing("warm-up", 150, "true")],
        containers=[printing("first", TWO_CARDS), container("plain"), printing("second", 400)],
    )


def test_every_container_of_a_pod_gets_its_own_cards(node):
    node.cluster.create_all(complex_pod(node, f"complex-{n}") for n in range(2))
    for n in range(2):
        record = node.assert_each_container_got_its_record(f"complex-{n}")
        assert {"fetch", "warm-up", "first", "second"} <= record.containers.keys()
        assert len(record.containers["first"]) == 2


def test_a_false_record_fails_its_own_pod_with_the_reason(node):
    card = node.uuids[0]
    node.cluster.create(printing_pod("honest", CARD_MIB - 1000, **on_card(card)))
    node.assert_each_container_got_its_record("honest")

    def record(uid, *, at=NAME, container="main", grant=Grant(card, 100)):  # noqa: B008
        return Allocation(uid, at, {container: (grant,)}).encode()

    cases = {
        "missing": (lambda uid: None, f"no annotation {names.ALLOCATION}"),
        "garbled": (lambda uid: "{", "is unreadable"),
        "other-pod": (lambda uid: record("another-uid"), "made for another pod"),
        "other-node": (lambda uid: record(uid, at="elsewhere"), "made for another node"),
        "other-container": (lambda uid: record(uid, container="other"), "names no card for container main"),
        "other-card": (lambda uid: record(uid, grant=Grant("GPU-absent", 100)), "this node has no such card"),
        "too-much": (lambda uid: record(uid, grant=Grant(card, 1001)), f"other pods hold 15384 of {CARD_MIB} MiB"),
    }
    uids = {name: node.unplaceable(name, 100) for name in (*cases, "exact-fit")}
    for name, (make, _) in cases.items():
        node.bind(name, make(uids[name]))
    # Right behind the rejected pods, which kubelet may still list.
    node.bind("exact-fit", record(uids["exact-fit"], grant=Grant(card, 1000)))

    for name, (_, reason) in cases.items():
        status = node.cluster.wait_pod(name, lambda pod: pod["status"]["phase"] == "Failed" and pod["status"], "fail")
        assert f"pod default/{name}:" in status["message"] and reason in status["message"]
        assert reason in node.wait_event(name, "GpuRefused")
    node.assert_each_container_got_its_record("exact-fit")
    assert node.metric("gpuslice_plugin_calls_total", call="allocate", outcome="refused") >= len(cases)


def test_whole_gpus_are_listed_for_autoscalers_and_a_pod_that_missed_the_webhook_is_refused(node):
    listed = wait_for(lambda: node.get()["status"]["allocatable"].get(names.WHOLE_GPU), "kubelet to list whole GPUs")
    assert int(listed) == node.slots()
    node.cluster.create(printing_pod("whole", {names.WHOLE_GPU: 1}))
    (grant,) = node.assert_each_container_got_its_record("whole").containers["main"]
    assert grant.memory_mib == CARD_MIB

    node.cluster.create(printing_pod("bare", {names.WHOLE_GPU: 1}, schedulerName=OTHER_SCHEDULER))
    node.bind("bare", None)
    node.cluster.wait_pod("bare", lambda pod: pod["status"]["phase"] == "Failed", "be refused")
    failed = node.cluster.pod("bare")
    assert "default/bare: it asks for nvidia.com/gpu and gpuslice did not place it" in failed["status"]["message"]


def test_a_container_does_not_start_with_other_cards_than_its_record_names(node):
    hold = container("hold", command=["sh", "-c", "echo held; until [ -e /tmp/go ]; do sleep 0.1; done"])
    node.cluster.create(printing_pod("swapped", 100, initContainers=[hold], **on_card(node.uuids[0])))
    node.printed("swapped", "hold")
    changed = Allocation(node.cluster.pod("swapped")["metadata"]["uid"], NAME, {"main": (Grant(node.uuids[1], 100),)})
    node.as_allocator.patch(
        pod_path("default", "swapped"), {"metadata": {"annotations": {names.ALLOCATION: changed.encode()}}}
    )
    wait_for(
        lambda: node.metric("gpuslice_container_memory_granted_bytes", pod="swapped", uuid=node.uuids[1]),
        "the plugin to see the change",
    )
    node.cluster.wait_pod("swapped", lambda pod: "running" in str(pod["status"]["initContainerStatuses"]), "hold")
    node.cluster.kubectl("exec", "swapped", "-c", "hold", "--", "touch", "/tmp/go", check=False)
    node.wait_held_back("swapped", "would not get what its record says")
    assert node.inside.container_log("default", "swapped", "main") == ""


def test_a_failing_card_takes_no_new_pods_until_it_recovers(node):
    with node.nvml.change() as cards:
        cards[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
        cards[1].xids.append(48)
        cards[2].xids.append(31)
    node.wait_inventory(lambda inventory: [c.healthy for c in inventory.cards] == [False, False, True, True], "change")
    assert "takes no new pods" in node.wait_event(NAME, "GpuUnhealthy")
    assert node.metric("gpuslice_gpu_xid_errors_total", uuid=node.uuids[2], xid="31") == 1
    node.wait_inventory(lambda inventory: [c.healthy for c in inventory.cards] == [False, True, True, True], "recover")
    assert node.uuids[1] in node.wait_event(NAME, "GpuRecovered")

    node.cluster.create(printing_pod("on-the-lost-card", 100, **on_card(node.uuids[0])))
    node.cluster.wait_unschedulable("on-the-lost-card")
    assert node.metric("gpuslice_gpu_healthy", uuid=node.uuids[0]) == 0
    with node.nvml.change() as cards:
        cards[0].error = 0
    node.assert_each_container_got_its_record("on-the-lost-card")


def test_overuse_is_measured_reported_and_evicted(node):
    card = node.uuids[0]
    node.cluster.create_all(printing_pod(name, 1000, **on_card(card)) for name in ("modest", "greedy"))
    with node.nvml.change() as cards:
        # Process 1 of the node is in no pod.
        cards[0].processes = {node.pid("modest"): 1000, node.pid("greedy"): 1500, 1: 70}
    try:
        assert f"uses 1500 MiB of card {card} and its share is 1000 MiB" in node.wait_event(
            "greedy", "GpuMemoryOverShare"
        )
        assert node.metric("gpuslice_container_memory_used_bytes", pod="modest", uuid=card) == 1000 * MIB
        assert node.metric("gpuslice_container_memory_granted_bytes", pod="modest", uuid=card) == 1000 * MIB
        assert f"70 MiB of card {card}" in node.wait_event(NAME, "GpuMemoryOutsideKubernetes")
        node.wait_event("greedy", "GpuOveruseEviction")
    finally:
        with node.nvml.change() as cards:
            cards[0].processes = {}
    wait_for(lambda: not node.cluster.api.find(pod_path("default", "greedy")), "the evicted pod to go")
    assert "deletionTimestamp" not in node.cluster.pod("modest")["metadata"]
    assert not [event for event in node.cluster.events("modest") if event["reason"].startswith("Gpu")]
    wait_for(lambda: node.metric("gpuslice_container_memory_used_bytes", pod="greedy") is None, "its series to go")


def test_of_the_pods_that_work_idle_and_cannot_be_measured_only_the_idle_one_is_evicted(node):
    card, unsampled = node.uuids[:2]
    with node.nvml.change() as cards:
        cards[1].samples_error = pynvml.NVML_ERROR_NOT_SUPPORTED
    wait_for(lambda: f"card {unsampled} is unknown: Not Supported" in node.inside.plugin.log(), "the plugin to say so")
    command = ["python3", "-c", (Path(__file__).parent / "enforcement/launcher.py").read_text()]
    limits = {"nvidia.com/gpumem": 500, "nvidia.com/gpucores": 30}
    main = container("main", limits, image=images.GPUSLICE, command=command)
    node.cluster.create(gpu_pod("busy", containers=[main], **on_card(card)))
    node.cluster.create_all(printing_pod(name, 1000, **on_card(card)) for name in ("idle", "video"))
    node.cluster.create(printing_pod("unknown", 1000, **on_card(unsampled)))
    uids = {name: node.cluster.wait_running(name)["metadata"]["uid"] for name in ("busy", "idle", "video", "unknown")}

    def ask(value):
        node.cluster.api.patch("/api/v1/namespaces/default", {"metadata": {"labels": {names.EVICT_IDLE_AFTER: value}}})

    with node.nvml.change() as cards:
        cards[0].work = {node.pid("video"): 0}
    try:
        wait_for(lambda: (node.metric("gpuslice_container_compute_seconds_total", pod="busy") or 0) > 1, "work", 90)
        wait_for(lambda: (node.metric("gpuslice_pod_idle_seconds", pod="idle") or 0) > 2, "idleness")
        report = node.usage()
        busy, idle, video, unknown = (report.pods[uid] for uid in uids.values())
        share = busy.containers["main"][card]
        assert 0 < share.cores <= min(share.peak_cores, report.cards[card].cores)
        assert share.memory_bytes == share.peak_memory_bytes >= 300 * MIB
        assert (busy.idle_seconds, video.idle_seconds, unknown.idle_seconds) == (0, 0, None)
        assert (idle.containers["main"][card].cores, unknown.containers["main"][unsampled].cores) == (0, None)
        assert node.metric("gpuslice_container_cores_granted", pod="busy", uuid=card) == 30
        assert node.metric("gpuslice_container_cores_used", pod="busy") > 0
        assert node.metric("gpuslice_gpu_cores_used", uuid=card) > 0
        assert node.metric("gpuslice_pod_idle", pod="idle") == 0
        for name in ("container_cores_used", "container_compute_seconds_total", "pod_idle_seconds", "pod_idle"):
            assert node.metric(f"gpuslice_{name}", pod="unknown") is None

        ask("5s")
        assert "it is evicted in 2s" in node.wait_event("idle", "GpuIdle")
        assert f"holds 1000 MiB of card {card}" in node.wait_event("idle", "GpuIdleEviction")
        assert node.metric("gpuslice_idle_evictions_total") == 1
    finally:
        ask(None)
        with node.nvml.change() as cards:
            cards[0].work, cards[1].samples_error = {}, 0
    for name in ("busy", "video", "unknown"):
        assert not [event for event in node.cluster.events(name) if event["reason"].startswith("Gpu")]

    # Work that no process accounts for could be any pod's.
    with node.nvml.change() as cards:
        cards[1].work = {0: 60}
    try:
        wait_for(lambda: (node.usage().cards[unsampled].cores or 0) > 0, "the card to be seen busy")
        assert node.usage().pods[uids["unknown"]].idle_seconds is None
    finally:
        with node.nvml.change() as cards:
            cards[1].work = {}


def test_a_tenants_top_shows_what_its_pod_uses_and_the_port_tells_of_no_other_pod(node):
    cluster, card = node.cluster, node.uuids[0]
    cluster.create_all(printing_pod(name, 1000, **on_card(card)) for name in ("mine", "other"))
    cluster.kubectl("create", "rolebinding", "tenant", "--clusterrole=edit", "--user=tenant")
    kubeconfig = cluster.plane.kubeconfig_as("tenant")
    cluster.sandbox.relay_usage()
    with node.nvml.change() as cards:
        cards[0].processes = {node.pid("mine"): 300, node.pid("other"): 700}
    try:
        wait_for(lambda: node.metric("gpuslice_container_memory_used_bytes", pod="other"), "the plugin to see it")
        shown = json.loads(cluster.gpuslice("top", "pods", "-o", "json", "--kubeconfig", kubeconfig).stdout)
        assert shown["limited"]
        assert {pod["name"]: pod["memoryMiB"]["used"] for pod in shown["pods"]} == {"mine": 300, "other": 700}

        uid = cluster.pod("mine")["metadata"]["uid"]
        asking = read_usage(cluster.api.kube, cluster.sandbox.install, pods=[uid])
        report, why_unknown = cluster.plane.background.call(asking)
        assert (list(report.pods), report.cards, why_unknown) == ([uid], {}, None)
    finally:
        with node.nvml.change() as cards:
            cards[0].processes = {}
        cluster.api.delete(pod_path(cluster.sandbox.install.namespace))


def test_lasting_outside_use_is_taken_off_a_cards_room_and_given_back(node):
    card = node.uuids[0]
    node.cluster.create(printing_pod("tenant", 2000, **on_card(card)))
    with node.nvml.change() as cards:
        cards[0].processes = {node.pid("tenant"): 2000, 1: 12000}
        # Memory that NVML lists under no process, or under one that the node lacks. Then a display server.
        cards[1].processes, cards[2].processes = {0: 8000, 2**22 + 1: 8000}, {1: 300}
    try:
        node.wait_inventory(lambda found: [c.outside_mib for c in found.cards] == [12032, 16128, 0, 0], "show the use")
        node.wait_allocator("gpuslice_card_memory_outside_bytes", (12032 + 16128) * 2**20)
        node.cluster.create(printing_pod("kept-off", 4000, **on_card(card)))
        assert "2352 MiB (it would fit but for GPU memory in use outside" in node.cluster.wait_unschedulable("kept-off")
        node.cluster.create_all(printing_pod(f"whole-{n}", {"nvidia.com/gpucores": 100}) for n in range(2))
        whole = {node.cluster.wait_placed(f"whole-{n}").containers["main"][0].uuid for n in range(2)}
        assert whole == set(node.uuids[2:])
    finally:
        with node.nvml.change() as cards:
            for each in cards:
                each.processes = {}
    node.wait_inventory(lambda found: not any(c.outside_mib for c in found.cards), "give it back")
    node.assert_each_container_got_its_record("kept-off")
    assert "deletionTimestamp" not in node.cluster.pod("tenant")["metadata"]


def test_a_stopping_plugin_closes_the_node_first_and_still_serves_a_pod_on_its_way(node):
    uid = node.unplaceable("on-its-way", 100)
    # A stopped kubelet keeps the pod on its way for as long as the test needs.
    node.inside.kubelet.send(signal.SIGSTOP)
    try:
        node.bind("on-its-way", Allocation(uid, NAME, {"main": (Grant(node.uuids[3], 100),)}).encode())
        plugin = node.inside.plugin
        plugin.send(signal.SIGTERM)
        node.wait_inventory(lambda inventory: inventory.draining, "say draining")
        node.wait_allocator("gpuslice_card_schedulable", 0)
        node.cluster.create(printing_pod("later", 100))
        node.cluster.wait_unschedulable("later")
    finally:
        node.inside.kubelet.send(signal.SIGCONT)
    assert plugin.stop() == 0
    assert node.cluster.pod("on-its-way")["status"]["phase"] != "Failed"
    assert not list(node.inside.path(PLUGIN_DIRECTORY).glob("gpuslice*"))

    node.inside.start_plugin()
    for name in ("on-its-way", "later"):
        node.assert_each_container_got_its_record(name)


def test_pods_keep_and_get_their_cards_across_restarts_of_the_plugin_and_of_kubelet(node):
    node.cluster.create(printing_pod("before", TWO_CARDS))
    node.assert_each_container_got_its_record("before")
    first_run = node.container_id("before")

    node.inside.stop_plugin(kill=True)
    node.inside.start_plugin()
    node.inside.restart_kubelet()
    wait_for(lambda: node.metric("gpuslice_plugin_registered"), "the plugin to register again")
    node.wait_open()
    assert not node.inventory().skipped
    node.cluster.create_all([complex_pod(node, "after"), *(printing_pod(f"after-{n}", 600 + n) for n in range(3))])
    assert node.container_id("before") == first_run

    for name in ("after", "after-0", "after-1", "after-2"):
        node.assert_each_container_got_its_record(name)


@pytest.mark.slow
def test_a_container_restarts_without_the_api_server_and_without_kubelets_checkpoint(node):
    node.cluster.create(printing_pod("lasting", 500))
    node.assert_each_container_got_its_record("lasting")
    first_run = node.container_id("lasting")
    node.cluster.plane.api_server.kill()
    try:
        # The restart can then be checked only once the plugin has made kubelet write it again.
        node.inside.path(f"{PLUGIN_DIRECTORY}/{FILE_NAME}").unlink()
        node.ctr("tasks", "kill", "--signal=SIGKILL", first_run)
        logs = node.inside.path("/var/log/pods")
        wait_for(lambda: any(run.read_text() for run in logs.glob("default_lasting_*/main/1.log")), "a second run")
    finally:
        node.cluster.plane.start_api_server()
        node.cluster.sandbox.wait_until_ready()
    node.assert_each_container_got_its_record("lasting")


@pytest.mark.slow
def test_a_container_restarts_while_the_api_server_is_down_and_the_plugin_has_restarted(node):
    node.cluster.create(printing_pod("outage", 500))
    node.assert_each_container_got_its_record("outage")
    first_run, printed = node.container_id("outage"), node.printed("outage")
    node.cluster.plane.api_server.kill()
    try:
        node.inside.stop_plugin(kill=True)
        node.inside.start_plugin(wait=False)
        wait_for(lambda: node.inside.http_get(PLUGIN_STATUS_PORT, "/healthz"), "the plugin to answer")
        wait_for(lambda: node.metric("gpuslice_plugin_registered"), "the plugin to register again")
        node.ctr("tasks", "kill", "--signal=SIGKILL", first_run)
        logs = node.inside.path("/var/log/pods")
        wait_for(lambda: any(run.read_text() for run in logs.glob("default_outage_*/main/1.log")), "a second run")
        assert node.inside.container_log("default", "outage", "main").splitlines() == printed
    finally:
        node.cluster.plane.start_api_server()
        node.cluster.sandbox.wait_until_ready()
    node.wait_open()


@pytest.mark.slow
def test_a_pod_from_before_whole_gpus_were_listed_outlasts_restarts_of_its_container_and_of_kubelet(open_cluster):
    claiming = {"plugin": PLUGIN, "wholeGpuPods": "claim"}
    with open_cluster({**claiming, "plugin": {**PLUGIN, "listWholeGpus": False}}, NODES, kubelet=True) as cluster:
        node = RealNode(cluster)
        for name in ("restarted", "untouched"):
            cluster.create(printing_pod(name, TWO_CARDS))
            node.assert_each_container_got_its_record(name)
        first_run, untouched = node.container_id("restarted"), node.container_id("untouched")
        node.inside.start_plugin(cluster.plane.workspace.write("listing.yaml", json.dumps(claiming)))
        wait_for(lambda: node.get()["status"]["allocatable"].get(names.WHOLE_GPU), "kubelet to list whole GPUs")

        node.ctr("tasks", "kill", "--signal=SIGKILL", first_run)
        logs = node.inside.path("/var/log/pods")
        wait_for(lambda: any(run.read_text() for run in logs.glob("default_restarted_*/main/1.log")), "a second run")
        node.assert_each_container_got_its_record("restarted")

        node.inside.restart_kubelet()
        node.wait_open()
        cluster.create(printing_pod("after", TWO_CARDS))
        node.assert_each_container_got_its_record("after")
        assert node.container_id("untouched") == untouched
        assert {pod["status"]["phase"] for pod in cluster.pods()} <= {"Running", "Pending"}
        node.as_allocator.close()


def test_a_card_that_another_plugin_advertises_is_left_to_it(node):
    script = Path(__file__).with_name("other_plugin.py")
    other = node.inside.spawn("other-plugin", [sys.executable, script, "nvidia.com/gpu", node.uuids[1]])
    inventory = node.wait_inventory(lambda inventory: other.is_alive() and inventory.skipped, "skip a card")
    assert [card.uuid for card in inventory.cards] == [node.uuids[0], *node.uuids[2:]]
    assert [card.uuid for card in inventory.skipped] == [node.uuids[1]]
    assert inventory.skipped[0].reason.startswith("advertised by another device plugin as nvidia.com/gpu")
    # kubelet would remember a plugin that merely ended for five minutes, so it moves to a card of another node.
    other.kill()
    other = node.inside.spawn("other-plugin", [sys.executable, script, "nvidia.com/gpu", "GPU-00000000-elsewhere"])
    node.wait_inventory(lambda inventory: other.is_alive() and len(inventory.cards) == 4, "offer that card again")
    assert read_checkpoint(node.inside.path(PLUGIN_DIRECTORY)).registered[names.WHOLE_GPU] == ["GPU-00000000-elsewhere"]


def test_forty_pods_created_at_once_each_get_their_own_card_and_memory(node):
    # Equal slots and nearly equal sizes: nothing in an Allocate call tells these apart.
    pods = [self_checking_pod(f"burst-{n}", 1500 + n) for n in range(40)]
    node.cluster.create_all(pods)
    records = [node.assert_each_container_got_its_record(pod["metadata"]["name"]) for pod in pods]
    assert {record.containers["main"][0].uuid for record in records} == set(node.uuids)
    for pod, record in zip(pods, records, strict=True):
        uuid = record.containers["main"][0].uuid
        assert_reports_only(node.printed(pod["metadata"]["name"], lines=2)[1], uuid, node.minors[uuid])
    wait_for(lambda: all(pod["status"]["phase"] == "Running" for pod in node.cluster.pods()), "all to run")
    node.cluster.assert_not_overbooked()
    entries = read_checkpoint(node.inside.path(PLUGIN_DIRECTORY)).ours
    assert len({entry.device_ids for entry in entries if entry.pod_uid in {r.pod_uid for r in records}}) == 40

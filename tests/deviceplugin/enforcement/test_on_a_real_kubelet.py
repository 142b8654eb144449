"""Enforcement between a real kubelet, the real library and NVIDIA's own bindings. Only the driver is a stand-in."""

import json
import shutil
import struct
import sys
import time
from pathlib import Path

import pytest

from gpuslice.core import names
from gpuslice.core.inventory import DRIVER_LIMIT
from gpuslice.core.quantity import MIB
from gpuslice.deviceplugin.devices import memory_limits
from gpuslice.kube.paths import pod_path
from gpuslice.limiter import build
from gpuslice.limiter.folder import GATE_LIFETIME_SECONDS, LIBRARY, LimitsFolder
from gpuslice.sandbox.kubelet import configuration, images
from gpuslice.sandbox.kubelet.node import PLUGIN_STATUS_PORT
from tests.cluster import container, gpu_pod, wait_for
from tests.deviceplugin.delivery.test_on_a_real_kubelet import runc_passing_for_nvidias
from tests.deviceplugin.enforcement import racers
from tests.deviceplugin.real_node import CARD_MIB, NAME, STAY, RealNode, printing_pod

pytestmark = pytest.mark.kubelet

PLUGIN = {"enforce": ["memory", "compute"], "strictCores": True, "probeSeconds": 0.5, "overuse": {}}
PODS = "/var/lib/gpuslice/gpuslice-pods"
CONTEXT_MIB = 300
RACE = [sys.executable, "-Ic", Path(racers.__file__).read_text()]
LOCKED_DOWN = {"runAsUser": 4321, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}


@pytest.fixture(scope="module")
def shared_node(open_cluster):
    with pytest.MonkeyPatch.context() as patch:
        # As on a real node. The sandbox does without.
        patch.setitem(configuration.KUBELET, "cgroupsPerQOS", True)
        with open_cluster({"plugin": PLUGIN}, (f"{NAME}=1x{CARD_MIB}",), kubelet=True) as cluster:
            node = RealNode(cluster)
            yield node
            node.as_allocator.close()


@pytest.fixture
def node(shared_node):
    if (
        not shared_node.inside.plugin
        or shared_node.inventory().settings_digest != shared_node.cluster.sandbox.settings.digest
    ):
        restart(shared_node)
    yield shared_node
    shared_node.cluster.api.delete(pod_path("default"), params={"gracePeriodSeconds": "0"})
    print(shared_node.inside.plugin and shared_node.inside.plugin.log()[-3000:])


def restart(node, **changes):
    node.restart_plugin(**{**PLUGIN, **changes})


def racing_pod(name, limits, first="true"):
    """Not root, on a read-only root, and with the empty environment of an SSH login."""
    command = ["sh", "-c", f'{first}; exec env -i "$@"', "sh", *RACE]
    main = container("main", limits, image=images.GPUSLICE, command=command, securityContext=LOCKED_DOWN)
    return images.with_this_python(gpu_pod(name, containers=[main]))


def assert_filled_its_share(report, share):
    results = json.loads(report)
    assert [(r["error"], r.get("total")) for r in results] == [("CUDA_ERROR_OUT_OF_MEMORY", share)] * racers.RACERS
    used = sum(result["taken"] + CONTEXT_MIB for result in results)
    # A racer can be refused over bytes that another has in flight.
    assert share - racers.RACERS * racers.STEP_MIB < used <= share
    return used


def report_of(node, name):
    def found():
        return next((line for line in node.printed(name) if line.startswith("[")), None)

    return wait_for(found, f"the racers of {name}", 60)


def folder_of(node, name):
    return LimitsFolder(node.inside.path(f"{PODS}/{node.cluster.pod(name)['metadata']['uid']}/main"))


def run_again(node, name):
    """Ends the container, and returns what its next run prints first."""
    node.ctr("tasks", "kill", "--signal=SIGKILL", node.container_id(name))
    logs = node.inside.path("/var/log/pods")
    wait_for(lambda: any(run.read_text() for run in logs.glob(f"default_{name}_*/main/1.log")), "a second run")
    return node.printed(name)[0]


def verify(node):
    done = node.cluster.gpuslice("verify", "-o", "json")
    [result] = json.loads(done.stdout)["nodes"]
    return result


@pytest.mark.parametrize("host_pids", [False, True])
def test_two_containers_on_one_card_are_each_refused_at_their_share(node, host_pids):
    with node.nvml.change():
        node.nvml.host_pids = host_pids
    shares = {f"small-{host_pids:d}": 2000, f"large-{host_pids:d}": 3000}
    smi = "nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits"
    node.cluster.create_all(racing_pod(name, mib, smi) for name, mib in shares.items())
    for name, share in shares.items():
        used = assert_filled_its_share(report_of(node, name), share)
        assert node.printed(name)[0] == str(share)
        assert sum(line.startswith("gpuslice: refused") for line in node.printed(name)) == racers.RACERS
        # By the plugin, which has no library.
        expected = {"memory_used_bytes": used * MIB, "allocations_refused_total": racers.RACERS}
        for metric, value in expected.items():
            wait_for(lambda: node.metric(f"gpuslice_container_{metric}", pod=name) == value, f"{metric} of {name}")  # noqa: B023
        (reported,) = node.usage().pods[node.cluster.pod(name)["metadata"]["uid"]].containers["main"].values()
        assert reported.refusals == racers.RACERS
        assert not [event for event in node.cluster.events(name) if event["reason"].startswith("Gpu")]


def test_a_static_program_is_unharmed_and_lost_files_come_back_and_go_with_the_pod(node):
    node.cluster.create(printing_pod("brief", 100, "cat /etc/ld-nix.so.preload", restartPolicy="Never"))
    node.cluster.create(printing_pod("static", 100, f"cat /etc/ld.so.preload; touch /.gpuslice/limits; {STAY}"))
    # The streams are logged apart, in any order.
    _, *printed = sorted(node.printed("static", lines=3), key=lambda line: not line.startswith("GPU-"))
    assert sorted(printed) == ["/.gpuslice/libgpuslice.so", "touch: /.gpuslice/limits: Read-only file system"]
    assert node.printed("brief", lines=2)[1] == "/.gpuslice/libgpuslice.so"
    finished = folder_of(node, "brief").path.parent
    wait_for(lambda: not finished.exists(), "a finished pod's folder to go")
    folder = folder_of(node, "static")
    shutil.rmtree(node.inside.path("/var/lib/gpuslice"))
    run_again(node, "static")
    assert folder.memory_bytes() == {node.uuids[0]: 100 * MIB}
    assert "/.gpuslice/libgpuslice.so" in node.printed("static", lines=3)
    node.cluster.api.delete(pod_path("default", "static"), params={"gracePeriodSeconds": "0"})
    wait_for(lambda: not folder.path.parent.exists(), "its folder to go")


def test_verify_proves_the_limits_and_the_inventory_says_what_is_missing(node):
    result = verify(node)
    assert result["outcome"] == "ok", result
    assert "share of 2048 MiB, and the library refuses more; launches pass" in result["detail"]
    assert len(result["notChecked"]) == 2 and "since the node sets none" in result["notChecked"][0]
    assert node.inventory().enforces == ("memory", "compute")
    assert any(warning.startswith(names.NO_DRIVER_LIMIT) for warning in node.inventory().warnings)


@pytest.mark.slow
def test_verify_fails_a_node_whose_containers_do_not_load_the_library(node):
    if build.PREBUILT.exists():
        pytest.skip("the node's plugin has no copy of the library to spoil")
    [library] = node.inside.path("/run/.cache/gpuslice").glob(f"*/{LIBRARY}")
    whole = library.read_bytes()
    library.write_bytes(b"spoilt")
    try:
        result = verify(node)
    finally:
        library.write_bytes(whole)
    assert (result["outcome"], result["detail"]) == ("failed", "the container did not load the library")


def test_a_killed_plugin_leaves_memory_enforced_and_a_gate_that_lapses(node):
    with node.nvml.change():
        node.nvml.host_pids = False
    limits = {"nvidia.com/gpumem": 4000, "nvidia.com/gpucores": 10}
    node.cluster.create(racing_pod("orphan", limits))
    used = assert_filled_its_share(report_of(node, "orphan"), 4000)
    gate = folder_of(node, "orphan").path / "gate"

    def held_until():
        return struct.unpack("QII", gate.read_bytes())[0] / 1e9

    wait_for(lambda: held_until() > time.monotonic(), "the gate to be written")
    node.inside.stop_plugin(kill=True)
    assert held_until() <= time.monotonic() + GATE_LIFETIME_SECONDS
    # A new process has no room even for its context.
    assert used > 4000 - CONTEXT_MIB
    said = node.cluster.kubectl("exec", "orphan", "--", *RACE, "--leave").stdout
    assert said.count("CUDA_ERROR_OUT_OF_MEMORY") == racers.RACERS
    restart(node)
    wait_for(lambda: held_until() > time.monotonic(), "the new plugin to pick the folder up")
    wait_for(lambda: node.metric("gpuslice_container_allocations_refused_total", pod="orphan"), "its refusals")


@pytest.mark.slow
def test_with_compute_alone_a_greedy_container_is_held_until_the_plugin_dies(node):
    restart(node, enforce=["compute"])
    command = ["python3", "-c", Path(__file__).with_name("launcher.py").read_text()]
    limits = {"nvidia.com/gpumem": 500, "nvidia.com/gpucores": 1}
    node.cluster.create(
        gpu_pod("greedy", containers=[container("main", limits, image=images.GPUSLICE, command=command)])
    )
    assert node.printed("greedy")[0] == "ran"
    folder = folder_of(node, "greedy")
    assert folder.memory_bytes() == {}

    def is_shut():
        until, length, _ = struct.unpack("QII", (folder.path / "gate").read_bytes())
        return until > 0 and length == 0

    def is_held():
        before = node.printed("greedy")
        time.sleep(0.5)
        return is_shut() and node.printed("greedy") == before

    wait_for(is_held, "its launches to be held")
    node.inside.stop_plugin(kill=True)
    node.printed("greedy", lines=len(node.printed("greedy")) + 20)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["envvar", "volume-mounts"])
def test_the_mounts_also_come_when_nvidias_runtime_passes_the_card(node, way):
    accepts = "true" if way == "volume-mounts" else "false"
    with runc_passing_for_nvidias(node, f"accept-nvidia-visible-devices-as-volume-mounts = {accepts}"):
        restart(node, passCardsBy=way)
        node.cluster.create(printing_pod(way, 100, f"cat /etc/ld.so.preload; {STAY}"))
        assert node.printed(way, lines=2) == [f"{node.uuids[0]} 100", "/.gpuslice/libgpuslice.so"]


@pytest.mark.slow
def test_turning_it_off_and_on(node):
    node.cluster.create(printing_pod("held", 100))
    node.printed("held")
    restart(node, enforce=[], strictCores=False)
    node.wait_inventory(lambda inventory: not inventory.enforces, "claim nothing")
    node.cluster.create(printing_pod("free", 100, f"ls -d /.gpuslice /etc/ld.so.preload 2>/dev/null | wc -l; {STAY}"))
    assert node.printed("free", lines=2)[1] == "0"
    folder = folder_of(node, "held")
    shutil.rmtree(folder.path)
    run_again(node, "held")
    assert folder.memory_bytes() == {node.uuids[0]: 100 * MIB}
    restart(node)
    warning = f"{names.UNENFORCED_PODS}: default/free; create them again"
    node.wait_inventory(lambda inventory: warning in inventory.warnings, "name the pod that is not held")


@pytest.mark.slow
def test_a_folder_where_nothing_may_run_closes_the_node_and_holds_back_a_restart(node):
    node.cluster.create(printing_pod("early", 100))
    node.printed("early")
    node.inside.run(["mount", "-n", "-t", "tmpfs", "-o", "noexec", "none", "/var/lib/gpuslice"])
    try:
        [card] = node.wait_inventory(lambda inventory: not inventory.cards, "withdraw the card").skipped
        assert "noexec" in card.reason and "plugin.limitsDir" in card.reason
        node.ctr("tasks", "kill", "--signal=SIGKILL", node.container_id("early"))
        node.wait_held_back("early", "is mounted noexec")
    finally:
        node.inside.run(["umount", "-n", "-l", "/var/lib/gpuslice"])
    node.wait_inventory(lambda inventory: inventory.cards, "offer it again")


@pytest.mark.slow
def test_files_come_back_with_no_api_server_and_no_memory_of_the_pod(node):
    node.cluster.create(printing_pod("outage", 500))
    node.printed("outage")
    first_run, folder = node.container_id("outage"), folder_of(node, "outage")
    node.cluster.plane.api_server.kill()
    try:
        node.inside.stop_plugin(kill=True)
        node.inside.start_plugin(wait=False)
        wait_for(lambda: node.inside.http_get(PLUGIN_STATUS_PORT, "/healthz"), "the plugin to answer")
        wait_for(lambda: node.metric("gpuslice_gpu_healthy"), "a probe")
        assert folder.path.exists()
        shutil.rmtree(folder.path)
        node.ctr("tasks", "kill", "--signal=SIGKILL", first_run)
        logs = node.inside.path("/var/log/pods")
        wait_for(lambda: any(run.read_text() for run in logs.glob("default_outage_*/main/1.log")), "a second run")
        assert folder.memory_bytes() == {node.uuids[0]: 500 * MIB}
    finally:
        node.cluster.plane.start_api_server()
        node.cluster.sandbox.wait_until_ready()
    node.wait_open()


def start_on_any_cgroups(node):
    settings = node.cluster.plane.workspace.write("plugin.yaml", json.dumps({"plugin": PLUGIN}))
    install = node.cluster.sandbox.install
    kubeconfig = node.cluster.plane.kubeconfig_for(install.namespace, install.device_plugin)
    script = Path(__file__).with_name("plugin_on_any_cgroups.py")
    options = [f"--config={settings}", f"--kubeconfig={kubeconfig}", f"--node-name={NAME}"]
    node.inside.stop_plugin(kill=True)
    command = [sys.executable, script, "device-plugin", *options]
    node.inside.plugin = node.inside.spawn("device-plugin", command, {"LD_LIBRARY_PATH": ""})
    wait_for(lambda: node.inside.http_get(PLUGIN_STATUS_PORT, "/readyz"), "the plugin to be ready")
    node.wait_open()


def drivers_limit(node, name, then="read_limit(uuid, cgroup)"):
    """Asks the driver about the cgroup that the pod's container is really under."""
    cgroup = node.inside.run(["sed", "-n", "s/^0:://p", f"/proc/{node.pid(name)}/cgroup"]).strip()
    root = "/sys/fs/cgroup" + ("/unified" if node.inside.path("/sys/fs/cgroup/unified").exists() else "")
    script = f"from {memory_limits.__name__} import *; pynvml.nvmlInit(); uuid, cgroup = os.sys.argv[1:]; print({then})"
    return node.inside.run([sys.executable, "-c", script, node.uuids[0], root + str(Path(cgroup).parent)]).strip()


@pytest.mark.slow
def test_the_drivers_limit_is_on_each_pods_cgroup_before_its_first_container_starts(node):
    if not node.inside.run(["sed", "-n", "/^0::/p", "/proc/1/cgroup"]):
        pytest.skip("this machine has no cgroup v2 tree")
    start_on_any_cgroups(node)
    node.wait_inventory(lambda inventory: "older than 615" in str(inventory.warnings), "say why it sets none")
    node.inside.stop_plugin(kill=True)
    node.nvml.driver_version = 615
    node.inside.driver.install()
    start_on_any_cgroups(node)
    node.wait_inventory(lambda inventory: DRIVER_LIMIT in inventory.enforces, "claim the driver's limit")

    cpu = {"cpu": "100m", "memory": "64Mi"}
    pods = {
        "BestEffort": [container("main", 100), container("second", 200)],
        "Burstable": [container("main", {"nvidia.com/gpumem": 300, "cpu": "100m"})],
        "Guaranteed": [container("main", {"nvidia.com/gpumem": 300, **cpu})],
    }
    node.cluster.create_all(gpu_pod(qos.lower(), containers=containers) for qos, containers in pods.items())
    for qos in pods:
        assert node.cluster.wait_running(qos.lower())["status"]["qosClass"] == qos
        assert drivers_limit(node, qos.lower()) == str(300 * MIB)
    # With no cgroup by then, PreStartContainer would have refused.
    assert node.metric("gpuslice_plugin_calls_total", call="prestart", outcome="refused") == 0
    assert "the library refuses more; so does the driver" in verify(node)["detail"]

    assert drivers_limit(node, "burstable", "set_limit(uuid, cgroup, 2**64 - 1) or read_limit(uuid, cgroup)") == "None"
    start_on_any_cgroups(node)
    wait_for(lambda: drivers_limit(node, "burstable") == str(300 * MIB), "the new plugin to set it again")

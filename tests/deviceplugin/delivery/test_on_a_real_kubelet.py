"""What reaches a container under plain runc, what stops one from starting, and `gpuslice verify`."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from uuid import uuid4

import pytest

from gpuslice.core import names
from gpuslice.deviceplugin.delivery import loader
from gpuslice.deviceplugin.delivery.container_edits import CDI_ANNOTATION, MOUNT_DIRECTORY
from gpuslice.kube.paths import node_path, object_path, pod_path
from gpuslice.sandbox.kubelet import driver, images
from gpuslice.sandbox.kubelet.nvml import StandInInstance, capability_minor
from tests.cluster import container, gpu_pod, wait_for
from tests.deviceplugin.real_node import CARD_MIB, NAME, NODES, PLUGIN, STAY, RealNode, printing_pod

pytestmark = pytest.mark.kubelet

TWO_CARDS = {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 300}
CONTAINERD = "/etc/containerd/config.toml"
RUNTIMES = 'plugins."io.containerd.grpc.v1.cri".containerd.runtimes'
VISIBLE = f"echo ${names.VISIBLE_DEVICES_ENV}; {STAY}"


@pytest.fixture(scope="module")
def shared_node(open_cluster):
    with open_cluster({"plugin": PLUGIN}, (*NODES, "simulated=4x16384"), kubelet=True) as cluster:
        cluster.kubectl("cordon", "simulated")
        node = RealNode(cluster)
        yield node
        node.as_allocator.close()


@pytest.fixture
def node(shared_node):
    if shared_node.inventory().settings_digest != shared_node.cluster.sandbox.settings.digest:
        shared_node.restart_plugin()
    shared_node.wait_inventory(lambda inventory: len(inventory.cards) == 4, "offer every card")
    yield shared_node
    shared_node.cluster.api.delete(pod_path("default"), params={"gracePeriodSeconds": "0"})
    print(shared_node.inside.plugin.log()[-3000:])


@contextmanager
def runc_passing_for_nvidias(node, toolkit=""):
    """Only the files say so: containerd has read them already. So the edits reach the container as they are."""
    written = node.inside.path(CONTAINERD).read_text()
    node.inside.write("/etc/nvidia-container-runtime/config.toml", toolkit)
    node.inside.write(CONTAINERD, written + 'options.BinaryName = "/usr/bin/nvidia-container-runtime"\n')
    try:
        yield
    finally:
        node.inside.write(CONTAINERD, written)


def uuids_of(node, name):
    return [grant.uuid for grant in node.cluster.wait_placed(name).containers["main"]]


def end_container(node, name):
    node.ctr("tasks", "kill", "--signal=SIGKILL", node.container_id(name))


def verify(node, *arguments):
    done = node.cluster.gpuslice("verify", *arguments)
    wait_for(lambda: not node.cluster.pods(node.cluster.sandbox.install.namespace), "its pods to go")
    return done


def test_a_container_has_what_the_plugin_sends_and_no_more(node):
    others = "for n in 0 1 2 3; do mknod /dev/card$n c 195 $n; cat /dev/card$n 2>&1; done"
    main = container("main", TWO_CARDS, image=images.GLIBC, command=["sh", "-c", f"nvidia-smi -L; {others}; {VISIBLE}"])
    look = f"echo $(ls /dev /usr/bin /usr/lib64 /usr/lib/* /run 2>&1 | grep -c -e nv -e cuda); {STAY}"
    plain = container("plain", image=images.GLIBC, command=["sh", "-c", look])
    node.cluster.create(gpu_pod("two", containers=[main, plain]))
    uuids = uuids_of(node, "two")
    *listed, zero, one, two, three, variable = node.printed("two", lines=7)
    assert sorted(line.rstrip(")").rpartition(" ")[2] for line in listed) == sorted(uuids)
    refused = {minor for minor, said in enumerate((zero, one, two, three)) if "not permitted" in said}
    assert refused == {minor for uuid, minor in node.minors.items() if uuid not in uuids}
    assert variable == ",".join(uuids)
    assert node.printed("two", "plain") == ["0"]


def test_a_node_that_cannot_deliver_offers_no_card_and_says_why(node):
    uvm = node.inside.path(f"{driver.OPERATOR.root}/dev/nvidia-uvm")
    hidden = uvm.rename(uvm.with_name("hidden"))
    try:
        inventory = node.wait_inventory(lambda inventory: not inventory.cards, "withdraw every card")
        assert {card.reason for card in inventory.skipped} == set(inventory.warnings)
        node.wait_allocator("gpuslice_card_schedulable", 0)
        node.cluster.create(printing_pod("waits", 100))
        node.cluster.wait_unschedulable("waits")
        doctor, verified = node.cluster.gpuslice("doctor"), verify(node)
        assert (doctor.returncode, verified.returncode) == (1, 1)
        assert doctor.stdout.count("nvidia-modprobe -u -c0") == verified.stdout.count("nvidia-modprobe -u -c0") == 1
    finally:
        hidden.rename(uvm)
    node.assert_each_container_got_its_record("waits")


def test_auto_leaves_it_to_nvidias_runtime_and_stops_a_restart_once_that_has_gone(node):
    with runc_passing_for_nvidias(node):
        node.cluster.create(printing_pod("by-variable", 100, VISIBLE))
        [uuid] = uuids_of(node, "by-variable")
        assert node.printed("by-variable", lines=2) == [f"{uuid} 100", uuid]
    end_container(node, "by-variable")
    node.wait_held_back("by-variable", "has no NVIDIA runtime")


def test_a_runtime_class_decides_by_its_handler_and_not_by_its_name(node):
    written = node.inside.path(CONTAINERD).read_text()
    default = 'containerd.default_runtime_name = "other"\n'
    edited = written.replace("enable_cdi", f"{default}enable_cdi")
    edited += f'options.BinaryName = "/usr/bin/nvidia-container-runtime"\n[{RUNTIMES}.other]\n'
    node.inside.write("/etc/nvidia-container-runtime/config.toml", "")
    node.inside.write(CONTAINERD, edited)
    try:
        runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "gpu"}}
        node.cluster.create({**runtime_class, "handler": "runc"})
        node.cluster.create_all([printing_pod("with-class", 100, runtimeClassName="gpu"), printing_pod("without", 100)])
        assert node.printed("with-class") == [f"{uuids_of(node, 'with-class')[0]} 100"]
        node.assert_each_container_got_its_record("without")
    finally:
        node.inside.write(CONTAINERD, written)


def test_cards_can_be_passed_as_volume_mounts(node):
    with runc_passing_for_nvidias(node, "accept-nvidia-visible-devices-as-volume-mounts = true"):
        node.restart_plugin(passCardsBy="volume-mounts")
        node.cluster.create(printing_pod("mounts", TWO_CARDS, f"echo $(ls {MOUNT_DIRECTORY}); {VISIBLE}"))
        uuids = uuids_of(node, "mounts")
        expected = [f"{','.join(uuids)} 300,300", " ".join(sorted(uuids)), MOUNT_DIRECTORY]
        assert node.printed("mounts", lines=3) == expected


def test_cards_can_be_passed_by_cdi_and_none_is_offered_without_a_specification(node):
    with runc_passing_for_nvidias(node):
        node.restart_plugin(passCardsBy="cdi")
        node.wait_inventory(lambda inventory: "no CDI spec" in str(inventory.warnings) and not inventory.cards, "warn")
        devices = [{"name": uuid, "containerEdits": {"env": [f"CDI_GAVE={uuid}"]}} for uuid in node.uuids]
        specification = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
        node.inside.write("/etc/cdi/cards.json", json.dumps(specification))
        node.wait_inventory(lambda inventory: len(inventory.cards) == 4 and not inventory.warnings, "offer them")
        node.cluster.create(printing_pod("cdi", TWO_CARDS, VISIBLE))
        assert node.printed("cdi", lines=2) == [f"{','.join(uuids_of(node, 'cdi'))} 300,300", "void"]
        asked = node.runtime_spec("cdi")["annotations"][CDI_ANNOTATION]
        assert asked == ",".join(f"nvidia.com/gpu={uuid}" for uuid in uuids_of(node, "cdi"))


def test_a_card_that_a_dra_driver_offers_is_left_to_it(node):
    if node.cluster.api.find("/apis/resource.k8s.io/v1") is None:
        pytest.skip("this Kubernetes has no DRA")

    def resource_slice(name, on, uuid):
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        devices = [{"name": "gpu-0", "attributes": {"uuid": {"string": uuid}}}]
        spec = {"driver": "gpu.nvidia.com", "nodeName": on, "pool": pool, "devices": devices}
        return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec}

    node.cluster.create(resource_slice("elsewhere", "simulated", node.uuids[0]))
    node.cluster.create(resource_slice("here", NAME, node.uuids[2]))
    [skipped] = node.wait_inventory(lambda inventory: inventory.skipped, "skip a card").skipped
    assert skipped.uuid == node.uuids[2] and "DRA driver 'gpu.nvidia.com'" in skipped.reason
    node.cluster.api.delete(object_path("resource.k8s.io/v1", "resourceslices"))
    node.wait_inventory(lambda inventory: not inventory.skipped, "offer that card again")


def test_verify_passes_with_no_flags_in_a_restricted_namespace(node):
    namespace = node.cluster.sandbox.install.namespace
    node.cluster.plane.create_namespace(namespace, {"pod-security.kubernetes.io/enforce": "restricted"})
    done = verify(node)
    assert done.returncode == 0 and done.stdout.startswith(f"ok       {NAME}: opens /dev/nvidia"), done
    assert "1 node: 1 ok. Not checked: " in done.stdout


def test_verify_fails_a_node_whose_runtime_gives_no_card(node):
    with runc_passing_for_nvidias(node):
        done = verify(node, NAME, "simulated", "-o", "json")
    real, simulated = json.loads(done.stdout)["nodes"]
    assert (done.returncode, real["outcome"], simulated["outcome"]) == (1, "failed", "skipped")
    assert real["card"] in node.uuids and "no card's device node" in real["detail"] and "direct" in real["fix"]


def test_verify_quotes_the_event_of_a_runtime_class_with_no_handler(node):
    runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "absent"}}
    node.cluster.create({**runtime_class, "handler": "absent"})
    done = verify(node, "--runtime-class=absent", "--timeout=5")
    assert done.returncode == 1 and 'no runtime for "absent"' in done.stdout, done


def test_verify_takes_no_room_that_is_not_free(node):
    node.cluster.create(printing_pod("full", {"nvidia.com/gpu": 4, "nvidia.com/gpumem": CARD_MIB - 1000}))
    node.cluster.wait_placed("full")
    done = verify(node)
    assert done.returncode == 2 and "no card has room" in done.stdout, done


def test_verify_deletes_its_pod_when_it_is_stopped(node):
    namespace = node.cluster.sandbox.install.namespace
    command = [sys.executable, "-m", "gpuslice", "verify"]
    node.inside.kubelet.send(signal.SIGSTOP)
    try:
        with subprocess.Popen(command, env=node.cluster.plane.environment(), stderr=subprocess.PIPE) as running:
            wait_for(lambda: node.cluster.placed(namespace, names.VERIFY), "its pod")
            running.terminate()
            assert running.wait() == 128 + signal.SIGTERM and b"Traceback" not in running.stderr.read()
        assert all("deletionTimestamp" in pod["metadata"] for pod in node.cluster.pods(namespace))
    finally:
        node.inside.kubelet.send(signal.SIGCONT)


def test_after_a_change_of_driver_the_plugin_restarts_and_old_containers_do_not(node):
    node.cluster.create(printing_pod("old", 100))
    node.assert_each_container_got_its_record("old")
    library = node.inside.path(f"{driver.OPERATOR.root}/usr/lib64/libcuda.so.{node.nvml.version}")
    plugin, node.nvml.driver_version = node.inside.plugin, 580
    node.inside.driver.install()
    wait_for(lambda: not plugin.running, "the plugin to exit")
    node.inside.path(loader.SPECIFICATION).unlink()
    node.inside.start_plugin()
    node.wait_open()
    end_container(node, "old")
    node.wait_held_back("old", "is no longer to be found on the node")
    assert not library.exists()
    assert node.inside.path(loader.SPECIFICATION).exists()
    assert verify(node).returncode == 0


@pytest.fixture
def divided(node):
    """The third card has two MIG instances, and the others are cordoned."""
    cluster, path = node.cluster, node_path(NAME)
    simulated = [*cluster.plane.nodes.current.values()]
    instances = [
        StandInInstance(f"MIG-{uuid4()}", 9984, 2, gpu_instance=3),
        StandInInstance(f"MIG-{uuid4()}", 4864, 1, gpu_instance=9),
    ]
    with node.nvml.change() as cards:
        cards[2].mig, cards[2].instances = True, instances
    cluster.sandbox.configure({"plugin": {**PLUGIN, "mig": True, "enforce": ["memory"]}}, simulated)
    cluster.kubectl("cordon", "simulated")
    cluster.api.patch(path, {"metadata": {"annotations": {names.CORDONED_GPUS: "0,1,3"}}})
    node.wait_inventory(lambda inventory: len(inventory.cards) == 5 and not inventory.draining, "offer the instances")
    yield instances
    with node.nvml.change() as cards:
        cards[2].mig = None
    cluster.api.patch(path, {"metadata": {"annotations": {names.CORDONED_GPUS: None}}})


# Last, because changing the settings back would restart `serve` once more.
def test_a_container_opens_exactly_its_mig_instance_and_no_other_after_a_new_division(node, divided):
    large, small = divided
    minor = node.nvml.minors[2]
    own = [capability_minor(minor, 9), capability_minor(minor, 9, 0)]
    tried = [1, 2, capability_minor(minor, 3), capability_minor(minor, 3, 0), *own]
    major = "$((0x$(stat -c %t /dev/nvidia-caps/* | head -1)))"
    opened = f"mknod /dev/cap$n c {major} $n; cat /dev/cap$n 2>&1 | grep -q 'not permitted' || echo $n"
    look = f"echo $(ls /dev/nvidia-caps); echo $(for n in {' '.join(map(str, tried))}; do {opened}; done); {STAY}"
    annotations = {names.MIG: "require"}
    node.cluster.create(printing_pod("isolated", 1000, look, annotations=annotations))
    assert node.printed("isolated", lines=3) == [
        f"{small.uuid} 4864 /dev/nvidia{minor}",
        " ".join(f"nvidia-cap{number}" for number in own),
        " ".join(map(str, own)),
    ]

    pid = node.pid("isolated")
    with node.nvml.change():
        small.processes[pid] = 3000
    used = ("gpuslice_container_memory_used_bytes", {"pod": "isolated", "uuid": small.uuid})
    wait_for(lambda: node.metric(used[0], **used[1]) == 3000 * 2**20, "its use to be measured")

    verified = verify(node)
    assert (verified.returncode, large.uuid in verified.stdout) == (0, True), verified.stdout

    with node.nvml.change():
        small.processes.clear()
        small.gpu_instance, large.gpu_instance = large.gpu_instance, small.gpu_instance
    wait_for(lambda: node.metric(used[0], **used[1]) == 0, "the plugin to see the new division")
    end_container(node, "isolated")
    node.wait_held_back("isolated", "renumbered the card's MIG instances")

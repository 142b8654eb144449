"""What the tests on a real kubelet do to their node."""

import json

from prometheus_client.parser import text_string_to_metric_families

from gpuslice.core import names
from gpuslice.core.allocation import allocation_of
from gpuslice.core.inventory import Inventory
from gpuslice.core.rawjson import annotations_of
from gpuslice.core.usage import USAGE_PATH, UsageReport
from gpuslice.deviceplugin import selfcheck
from gpuslice.kube.paths import node_path, pod_path
from gpuslice.sandbox.api import Api
from gpuslice.sandbox.kubelet import images
from gpuslice.sandbox.kubelet.node import PLUGIN_STATUS_PORT
from tests.cluster import container, gpu_pod, metric, wait_for

NAME = "real-1"
CARD_MIB = 16384
NODES = (f"{NAME}=4x{CARD_MIB}",)
PLUGIN = {
    "probeSeconds": 0.2,
    "xidRecoverySeconds": 2,
    "overuse": {"evict": True, "graceSeconds": 2},
    "outsideUse": {"seconds": 1},
    "idle": {"evict": True, "graceSeconds": 2},
}

PRINT = f"echo ${names.GPUS_ENV} ${names.MEMORY_ENV} $(ls /dev/nvidia[0-9]* 2>/dev/null)"
STAY = "trap exit TERM; sleep 3600 & wait"


def printing(name, limits, then=STAY, **fields):
    return container(name, limits, command=["sh", "-c", f"{PRINT}; {then}"], **fields)


def printing_pod(name, limits, then=STAY, **spec):
    return gpu_pod(name, containers=[printing("main", limits, then)], automountServiceAccountToken=False, **spec)


def self_checking_pod(name, limits, **spec):
    """Its second line is what a glibc program finds through the driver's libraries."""
    then = f"python3 -m {selfcheck.__name__}; {STAY}"
    main = {**printing("main", limits, then), "image": images.GPUSLICE}
    return gpu_pod(name, containers=[main], automountServiceAccountToken=False, **spec)


def assert_reports_only(report, uuid, minor):
    assert json.loads(report) == {
        "nodes": {f"nvidia{minor}": ""},
        "nvml": {"cards": {uuid: minor}, "error": ""},
        "cuda": {"cards": [uuid], "error": ""},
    }


class RealNode:
    def __init__(self, cluster):
        self.cluster = cluster
        self.inside = cluster.sandbox.kubelet_node
        self.nvml = self.inside.nvml
        self.uuids = [card.uuid for card in self.nvml.cards]
        self.minors = dict(zip(self.uuids, self.nvml.minors, strict=True))
        install = cluster.sandbox.install
        self.as_allocator = Api(
            cluster.plane.background, cluster.plane.kubeconfig_for(install.namespace, install.scheduler)
        )

    def get(self):
        return self.cluster.api.get(node_path(NAME))

    def inventory(self):
        text = annotations_of(self.get()).get(names.INVENTORY)
        return text and Inventory.decode(text)

    def wait_inventory(self, condition, what):
        return wait_for(
            lambda: (found := self.inventory()) and condition(found) and found, f"the inventory to {what}", 60
        )

    def wait_allocator(self, gauge, value):
        """Waits for the leader's gauge of this node. A pod created at once could get there before the inventory."""
        wait_for(lambda: metric(self.cluster.sandbox.leader(), gauge, node=NAME) == value, f"{gauge} to be {value}")

    def slots(self):
        return int(self.get()["status"]["allocatable"].get(names.SLOT, 0))

    def wait_open(self):
        self.wait_inventory(lambda inventory: not inventory.draining, "open")
        wait_for(self.slots, "kubelet to report the slots")

    def printed(self, pod, container="main", lines=1):
        def enough():
            found = self.inside.container_log("default", pod, container).splitlines()
            return found if len(found) >= lines else None

        def alive_and_enough(current):
            assert current["status"]["phase"] != "Failed", current["status"]
            return enough()

        return enough() or self.cluster.wait_pod(pod, alive_and_enough, f"print from {container}", timeout=200)

    def assert_each_container_got_its_record(self, name):
        self.cluster.wait_placed(name)
        record = allocation_of(self.cluster.pod(name))
        for container_name, grants in record.containers.items():
            expected = f"{','.join(g.uuid for g in grants)} {','.join(str(g.memory_mib) for g in grants)}"
            nodes = sorted(f"/dev/nvidia{self.minors[grant.uuid]}" for grant in grants)
            assert self.printed(name, container_name)[0] == " ".join([expected, *nodes]), f"{name}, {container_name}"
        return record

    def unplaceable(self, name, limits):
        """A pod that passed admission and that kube-scheduler will not bind. kubelet does not check pod affinity."""
        absent = {"labelSelector": {"matchLabels": {"no": "such"}}, "topologyKey": "kubernetes.io/hostname"}
        affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [absent]}}
        return self.cluster.create(printing_pod(name, limits, affinity=affinity))["metadata"]["uid"]

    def bind(self, name, record):
        """As a faulty allocator would. `record` is the annotation's text, or None."""
        annotations = {} if record is None else {names.ALLOCATION: record}
        binding = {"metadata": {"name": name, "annotations": annotations}, "target": {"kind": "Node", "name": NAME}}
        self.as_allocator.create(f"{pod_path('default', name)}/binding", binding)

    def wait_event(self, about, reason):
        def messages():
            return [event["message"] for event in self.cluster.events(about) if event["reason"] == reason]

        return wait_for(messages, f"the event {reason} about {about}", 60)[0]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.inside.http_get(PLUGIN_STATUS_PORT, "/metrics"))
        samples = (sample for family in families for sample in family.samples)
        return next((s.value for s in samples if s.name == name and labels.items() <= s.labels.items()), None)

    def usage(self):
        return UsageReport.decode(self.inside.http_get(PLUGIN_STATUS_PORT, USAGE_PATH))

    def container_id(self, pod):
        return self.cluster.wait_running(pod)["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]

    def ctr(self, *arguments):
        return self.inside.run(["ctr", "--namespace=k8s.io", *arguments])

    def pid(self, pod):
        wanted = self.container_id(pod)
        return next(int(line.split()[1]) for line in self.ctr("tasks", "list").splitlines() if line.startswith(wanted))

    def runtime_spec(self, pod):
        return json.loads(self.ctr("containers", "info", self.container_id(pod)))["Spec"]

    def restart_plugin(self, **plugin_settings):
        """Killed, which saves the time that draining takes."""
        settings = json.dumps({"plugin": {**PLUGIN, **plugin_settings}})
        self.inside.stop_plugin(kill=True)
        self.inside.start_plugin(self.cluster.plane.workspace.write("plugin.yaml", settings))
        self.wait_open()

    def wait_held_back(self, name, saying):
        """Until the plugin has refused to let the pod's container start, with these words."""

        def refused(pod):
            return saying in str(pod["status"].get("containerStatuses"))

        self.cluster.wait_pod(name, refused, f"be held back with {saying!r}")

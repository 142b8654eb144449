"""Checks that every GPU node has a working device plugin and, if not, finds the cause in its DaemonSet or pod."""

from collections.abc import AsyncIterator
from dataclasses import replace

from allocator.state.info import NodeInfo
from allocator.state.pools import nodes_by_pool
from allocator.state.predicates import REQUIRED, is_selected, untolerated
from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.cli.doctor.handshake import blocked_handovers
from gpuslice.cli.doctor.own_pods import creation_failure, creation_fix, trouble_of
from gpuslice.cli.inspection.leftovers import gpu_plugin_resources
from gpuslice.core import names
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json, mapping, sequence

ENABLED = names.PREFIX + "enabled"
# Set by NVIDIA's operator, Node Feature Discovery, and the GKE, EKS and AKS node pools.
_GPU_LABELS = (
    "nvidia.com/gpu.present",
    "nvidia.com/gpu.product",
    "feature.node.kubernetes.io/pci-10de.present",
    "feature.node.kubernetes.io/pci-0300_10de.present",
    "feature.node.kubernetes.io/pci-0302_10de.present",
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
    "kubernetes.azure.com/accelerator",
    ENABLED,
)
# The DaemonSet controller tolerates these itself.
_KUBERNETES_TAINTS = "node.kubernetes.io/"
_NODE_IS_DOWN = (f"{_KUBERNETES_TAINTS}not-ready", f"{_KUBERNETES_TAINTS}unreachable")


async def check_plugin(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    async for blocked in blocked_handovers(survey):
        yield blocked
    daemon_set = None
    if survey.settings.uses_own_plugin:
        daemon_set = await survey.own_object("apps/v1", "daemonsets", survey.install.device_plugin)
    template = mapping(daemon_set, "spec", "template", "spec")
    pods = {_node_of(pod): pod for pod in survey.own_pods("device-plugin")}
    refusal = await creation_failure(survey, survey.install.device_plugin) if daemon_set else ""

    any_gpu_node = False
    for name in sorted(survey.ledger.rooms):
        info = survey.ledger.nodes[name].info
        if not (name in pods or (template and is_selected(template, info)) or is_meant_for_us(info)):
            continue
        any_gpu_node = True
        diagnosis = None
        if any(taint.key in _NODE_IS_DOWN for taint in info.taints):
            fix = "Wait if it is starting. Otherwise `kubectl describe node` says why; gpuslice is not the cause."
            problem = "The node is not ready, so its cards are out of use."
            diagnosis = Diagnosis("node-not-ready", problem, fix, only_a_warning=True)
        elif name in pods:
            diagnosis = _with_pod(survey, pods[name], info)
        elif not _plugin_works(info):
            diagnosis = _without_pod(survey, template, info, refusal)
        if diagnosis:
            yield replace(diagnosis, nodes=(name,))

    if not any_gpu_node and not _is_scaled_to_zero(survey):
        fix = f"Label each GPU node: `kubectl label node NODE {ENABLED}=true`."
        if survey.settings.device_plugin != "gpuslice":
            fix = _start_their_plugin(survey)
        yield Diagnosis("no-gpu-nodes", "No node offers a card, or is labelled as having GPUs.", fix)


def _is_scaled_to_zero(survey: ClusterState) -> bool:
    pools = survey.settings.pools
    return bool(pools) and not any(nodes_by_pool(survey.ledger.nodes.values(), survey.settings).values())


def _plugin_works(node: NodeInfo) -> bool:
    """Whether a device plugin serves the node. One that offers no card counts: the node check reports why."""
    if node.offer is None or node.offer.inventory.draining:
        return False
    return not node.cards or node.resources.get(node.offer.trigger, 0) > 0


def is_meant_for_us(node: NodeInfo) -> bool:
    """Whether the node has GPUs that this install should serve."""
    if node.labels.get(ENABLED) == "false":
        return False
    if node.offer or node.problem:
        return True
    # A node that is left whole to another plugin is the operator's choice.
    served_by_another = any(node.resources.get(resource) for resource in gpu_plugin_resources())
    return not served_by_another and any(node.labels.get(label) not in (None, "false") for label in _GPU_LABELS)


def _with_pod(survey: ClusterState, pod: Pod, node: NodeInfo) -> Diagnosis | None:
    if trouble := trouble_of(pod, "devicePlugin", survey):
        if trouble.state.startswith("runs ") and _plugin_works(node) and not node.cards:
            return None
        code = "plugin-pending" if trouble.state.startswith("is Pending") else "plugin-failing"
        find = f" `{survey.kubectl} get pods -o wide` names the pod." if "POD" in trouble.fix else ""
        return Diagnosis(code, f"The device plugin's pod {trouble.state}.", trouble.fix + find)
    if _plugin_works(node):
        return None
    fix = f"Read its log in {survey.install.namespace}, and kubelet's on the node."
    return Diagnosis("plugin-failing", f"The device plugin's pod is ready, but {_symptom(survey, node)}.", fix)


def _without_pod(survey: ClusterState, template: Json, node: NodeInfo, refusal: str) -> Diagnosis:
    def absent(cause: str, fix: str) -> Diagnosis:
        return Diagnosis("plugin-absent", f"No device plugin serves the node's GPUs: {cause}.", fix)

    name = survey.install.device_plugin
    if "paused-for-driver-upgrade" in node.labels.values():
        problem = "The device plugin is away while NVIDIA's GPU Operator replaces the driver."
        fix = "Wait for that. If it is stuck, read the log of the operator's driver pod there."
        return Diagnosis("plugin-absent", problem, fix, only_a_warning=True)
    if survey.settings.device_plugin != "gpuslice" and not (template and is_selected(template, node)):
        return absent(_symptom(survey, node), _start_their_plugin(survey))
    if not template:
        return absent(f"{_symptom(survey, node)}, and there is no DaemonSet {name}", survey.restore)
    if wrong := [f"{k}={v}" for k, v in mapping(template, "nodeSelector").items() if node.labels.get(k) != v]:
        fix = f"Run `kubectl label --overwrite node NODE {' '.join(wrong)}`, or change devicePlugin.nodeSelector."
        return absent(f"DaemonSet {name} runs only on nodes labelled {', '.join(wrong)}", fix)
    if not is_selected(template, node):
        fix = f"Run `kubectl label node NODE {ENABLED}=true`, or `{ENABLED}=false` to leave a node out on purpose."
        return absent(f"the node has none of the labels that DaemonSet {name} looks for", fix)
    taints = [taint for taint in node.taints if not taint.key.startswith(_KUBERNETES_TAINTS)]
    if taint := next(untolerated(template, taints, ("NoSchedule", "NoExecute")), None):
        fix = f"Add {{key: {taint.key}, operator: Exists}} to the chart's devicePlugin.tolerations."
        return absent(f"DaemonSet {name} does not tolerate the taint {taint.key}:{taint.effect}", fix)
    if refusal:
        return absent(
            f"DaemonSet {name} cannot create its pod: {refusal}", creation_fix(refusal, "devicePlugin", survey)
        )
    return absent(
        f"DaemonSet {name} has no pod there yet", f"If that lasts, read `{survey.kubectl} describe ds/{name}`."
    )


def _symptom(survey: ClusterState, node: NodeInfo) -> str:
    return survey.ledger.rooms[node.name].closed or "the node publishes no inventory"


def _start_their_plugin(survey: ClusterState) -> str:
    plugin = survey.settings.device_plugin
    return f"Start the plugin that the setting `devicePlugin: {plugin}` names, or correct that setting."


def _node_of(pod: Pod) -> str:
    """Returns a DaemonSet pod's node, which only its node affinity names until it is bound."""
    terms = sequence(pod, "spec", "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms")
    named = (value for term in terms for field in sequence(term, "matchFields") for value in field["values"])
    return str(pod["spec"].get("nodeName") or next(named, ""))

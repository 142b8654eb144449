"""Explains a pod that is bound to a node, or has finished."""

from allocator.backends.registry import backend_for
from allocator.state.info import NodeInfo, node_info
from gpuslice.cli.explain.explanation import OR_RUN_DOCTOR, Explanation
from gpuslice.cli.inspection.invocation import unless_refused
from gpuslice.cli.inspection.lost_cards import loss_of
from gpuslice.cli.inspection.pod_state import NORMAL_WAITS, container_states, with_message
from gpuslice.core import names
from gpuslice.core.allocation import Grant
from gpuslice.core.errors import RUN_DOCTOR, counted
from gpuslice.core.objects import Pod
from gpuslice.core.pods import condition, is_unbacked_mirror
from gpuslice.core.rawjson import annotations_of, mapping
from gpuslice.core.request.parse import read_request
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import node_path

_NO_RETRY = "Kubelet never retries such a pod: delete it and create it again."


async def node_of(kube: Kube, pod: Pod, settings: Settings) -> NodeInfo | None:
    """The pod's node, with only its name if it has been deleted. None if the pod has none, or it may not be read."""

    async def read(name: str) -> NodeInfo:
        node = await kube.find(node_path(name))
        return node_info(node, backend_for(settings)) if node else NodeInfo(name)

    return await unless_refused(read(pod["spec"]["nodeName"]), None) if pod["spec"].get("nodeName") else None


def explain_placed(pod: Pod, settings: Settings | None, host: NodeInfo | None = None) -> Explanation:
    """Says where the pod runs and what it holds, or why it failed. What the user may not read is given as None."""
    node, status = pod["spec"].get("nodeName", "no node"), mapping(pod, "status")
    grants = backend_for(settings or Settings()).read_holding(pod).grants
    losses = {g.uuid: loss for g in grants if host and (loss := loss_of(g.uuid, host))}
    if status.get("phase") == "Succeeded":
        return Explanation("finished", f"finished on {node}, and holds no card")
    if status.get("phase") == "Failed":
        explanation = _failed(pod, node, settings or Settings())
        explanation.details += (f"Its card {uuid} {loss.state}." for uuid, loss in losses.items())
        return explanation

    if is_unbacked_mirror(pod):
        summary = f"is a mirror pod with no static pod behind it on {node}, so nothing runs, and it holds no card"
        return Explanation("absent", summary, fixes=["Delete it, with any finalizers that it has."])

    running = status.get("phase") == "Running"
    explanation = Explanation("running" if running else "starting", f"{'runs' if running else 'is starting'} on {node}")
    explanation.details += map(_share, grants)
    if losses:
        explanation.summary += ", but " + ", and ".join(f"its card {uuid} {x.state}" for uuid, x in losses.items())
        explanation.fixes += dict.fromkeys(loss.fix for loss in losses.values())
    elif grants and settings and host is None:
        explanation.details.append("Whether its cards are well is not known: that needs read access to its node.")
    if "deletionTimestamp" in pod["metadata"]:
        explanation.details.append("It is terminating, and keeps what it holds until it has gone.")
    if settings and not grants:
        if read_request(pod["spec"], annotations_of(pod), settings).request is None:
            explanation.summary += ", and asks for no share of a GPU"
        else:
            explanation.summary += " with no record of a card, so it did not get one from gpuslice"
            explanation.fixes.append("Delete the pod and create it again, so that gpuslice places it.")
    for name, waiting in container_states(pod, "waiting"):
        if waiting.get("reason") not in NORMAL_WAITS:
            explanation.details.append(f"Container {name} does not run: {with_message(waiting)}.")
            explanation.fixes.append(_container_fix(pod, name, waiting.get("reason", "")))
    return explanation


def _failed(pod: Pod, node: str, settings: Settings) -> Explanation:
    status = pod["status"]
    reason = status.get("reason", "")
    details = [with_message(source) for source in (status, condition(pod, "DisruptionTarget")) if source.get("reason")]
    if reason.startswith("OutOf") and (resource := reason.removeprefix("OutOf")) in settings.managed_resources:
        fix = RUN_DOCTOR
        if not resource.startswith(names.PREFIX):
            fix = f"If a former device plugin left it there, run `gpuslice cleanup --former-plugins {node}`."
        summary = f"failed: kubelet on {node} refused it, because the node lists too little {resource}"
        return Explanation("failed", summary, details, fixes=[fix, _NO_RETRY])
    if reason == "UnexpectedAdmissionError":
        summary = f"failed: the device plugin on {node} was down or refused it"
        return Explanation("failed", summary, details, fixes=[_NO_RETRY, OR_RUN_DOCTOR])
    explanation = Explanation("failed", f"failed on {node}", details)
    for name, ended in container_states(pod, "terminated"):
        if ended.get("exitCode"):
            explanation.details.append(f"Container {name} exited with {ended['exitCode']} ({with_message(ended)}).")
            explanation.fixes.append(_container_fix(pod, name, ended.get("reason", "")))
    explanation.fixes = explanation.fixes or ["Create the pod again; a controller does that for its own pods."]
    return explanation


def _container_fix(pod: Pod, container: str, reason: str) -> str:
    if "Image" in reason:
        return f"Correct the image of container {container}, or the pod's imagePullSecrets."
    if reason == "OOMKilled":
        return f"Raise the `memory` limit of container {container}: it ran out of host memory, not GPU memory."
    if "PreStart" in reason:
        return "The device plugin would not let it start. Delete the pod and create it again."
    if reason.startswith("CreateContainer"):
        return f"Correct what the message names, for container {container}."
    metadata = pod["metadata"]
    return f"Read `kubectl logs -n {metadata['namespace']} {metadata['name']} -c {container}`."


def _share(grant: Grant) -> str:
    cores = f" and {counted(grant.cores, 'core')}" if grant.cores else ""
    return f"It holds {grant.memory_mib} MiB{cores} of card {grant.uuid}."

"""Finds why one of gpuslice's own pods is not ready, or could not be created."""

from typing import NamedTuple

from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.inspection.pod_state import (
    NORMAL_WAITS,
    container_states,
    event_time,
    scheduler_message,
    with_message,
)
from gpuslice.core.objects import Pod
from gpuslice.core.pods import is_ready
from gpuslice.core.rawjson import mapping, sequence


class Trouble(NamedTuple):
    # Completes a sentence that starts with the pod.
    state: str
    fix: str


def trouble_of(pod: Pod, values: str, survey: ClusterState) -> Trouble | None:
    """Returns why the pod is not ready, and the fix. `values` is the pod's section in the chart's values.

    The fix says POD in place of the name, so that pods with the same trouble become one finding.
    """
    if is_ready(pod):
        return None
    if not pod["spec"].get("nodeName"):
        return _unscheduled(scheduler_message(pod), values)
    logs = f"{survey.kubectl} logs POD"
    for name, waiting in container_states(pod, "waiting"):
        reason = waiting.get("reason", "")
        if "Image" in reason:
            image = next((c["image"] for c in pod["spec"]["containers"] if c["name"] == name), "its image")
            key = "kubeScheduler.image" if name == "kube-scheduler" else "image"
            fix = f"Push that image where the nodes can pull it, and set the chart's {key} and imagePullSecrets."
            return Trouble(f"cannot pull {image} ({reason})", fix)
        if reason == "CrashLoopBackOff":
            return _crashing(pod, name, values, logs)
        if reason not in NORMAL_WAITS:
            return Trouble(f"cannot start: {with_message(waiting)}", "Correct what that message names.")
    if mapping(pod, "status").get("phase") == "Pending":
        fix = f"`{survey.kubectl} describe pod POD` shows what kubelet waits for, such as a volume or a runtime class."
        if values == "devicePlugin":
            fix += " If it is pod-resources, set devicePlugin.kubeletDir to kubelet's --root-dir."
        return Trouble("is Pending on its node", fix)
    return Trouble("runs but is not ready", f"`{logs}` says what it waits for.")


async def creation_failure(survey: ClusterState, name_prefix: str) -> str:
    """Returns the latest FailedCreate message of a controller whose name has this prefix, or ""."""
    events = await survey.own_events("reason=FailedCreate")
    ours = (event for event in events if event["involvedObject"].get("name", "").startswith(name_prefix))
    return str(max(ours, key=event_time, default={}).get("message", ""))


def creation_fix(message: str, values: str, survey: ClusterState) -> str:
    namespace = survey.install.namespace
    if "violates PodSecurity" in message:
        return f"Run `kubectl label --overwrite namespace {namespace} pod-security.kubernetes.io/enforce=privileged`."
    if "RuntimeClass" in message:
        return f"Create that RuntimeClass, or correct the chart's {values}.runtimeClassName."
    if "quota" in message:
        return f"Make a ResourceQuota in {namespace} allow it, or change the chart's {values}.priorityClassName."
    return f"Correct what that message names. If it is an object of the chart: {survey.restore}"


def _unscheduled(said: str, values: str) -> Trouble:
    if "Insufficient" in said or "Too many pods" in said:
        fix = f"Free some room on the node, or lower the chart's {values}.resources."
    elif "taint" in said:
        fix = f"Add a toleration for that taint to the chart's {values}.tolerations."
    elif "free ports" in said:
        fix = f"Choose free ports in the chart's {values} section, or add a node."
    elif said:
        fix = f"Correct the chart's {values}.nodeSelector, or label a node to match."
    else:
        fix = "Check that the cluster's default scheduler runs."
    return Trouble(f"is Pending; {said or 'no scheduler has tried it'}", fix)


def _crashing(pod: Pod, container: str, values: str, logs: str) -> Trouble:
    status = next(each for each in sequence(pod, "status", "containerStatuses") if each["name"] == container)
    ended = mapping(status, "lastState", "terminated")
    if ended.get("reason") == "OOMKilled":
        key = "kubeScheduler" if container == "kube-scheduler" else values
        return Trouble(f"runs out of memory in container {container}", f"Raise the chart's {key}.resources.")
    last_words = str(ended.get("message") or "").strip().splitlines()[-1:]
    state = ": ".join([f"keeps crashing in container {container}", *(line[:300] for line in last_words)])
    return Trouble(state, f"Read `{logs} -c {container} --previous`, and correct what it names.")

"""Reads what kube-scheduler and kubelet report about a pod: conditions, container states and Events."""

from collections.abc import Iterator

from gpuslice.core.objects import Pod
from gpuslice.core.pods import condition
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import object_path

NORMAL_WAITS = ("ContainerCreating", "PodInitializing")


def gates_of(pod: Pod) -> list[str]:
    return [gate["name"] for gate in sequence(pod, "spec", "schedulingGates")]


def scheduler_message(pod: Pod) -> str:
    """Returns the PodScheduled message, without the remarks on claims and preemption that bury the cause."""
    message = str(condition(pod, "PodScheduled").get("message") or "")
    for remark in (" no new claims to deallocate", " preemption: "):
        message = message.partition(remark)[0]
    return f"kube-scheduler says: {message.rstrip('., ')}" if message else ""


def container_states(pod: Pod, state: str) -> Iterator[tuple[str, Json]]:
    """Yields the name and details of each container in `state`, such as `waiting` or `terminated`."""
    for status in (*sequence(pod, "status", "initContainerStatuses"), *sequence(pod, "status", "containerStatuses")):
        if details := mapping(status, "state", state):
            yield status["name"], details


def with_message(details: Json) -> str:
    return ": ".join(str(details[key]).strip().rstrip(".") for key in ("reason", "message") if details.get(key))


async def list_events(kube: Kube, namespace: str, selector: str) -> list[Json]:
    return await kube.list_all(object_path("v1", "events", namespace=namespace), {"fieldSelector": selector})


def event_time(event: Json) -> str:
    moments = (mapping(event, "series").get("lastObservedTime"), event.get("lastTimestamp"), event.get("eventTime"))
    return str(next(filter(None, moments), event["metadata"]["creationTimestamp"]))

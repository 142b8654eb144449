"""A pod's containers, and how their amounts add up."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import NamedTuple

from gpuslice.core.objects import Pod
from gpuslice.core.quantity import scaled
from gpuslice.core.rawjson import Json, annotations_of, mapping, sequence

MIRROR = "kubernetes.io/config.mirror"
HUGE_PAGES = "hugepages-"
_MILLICORES = {"cpu": 1000}


class Phase(Enum):
    """When a container runs in its pod's life."""

    INIT = "init"
    SIDECAR = "sidecar"
    APP = "app"


class Container(NamedTuple):
    """One container of a pod spec, with where to find it."""

    field: str
    position: int
    phase: Phase
    raw: Json

    @property
    def name(self) -> str:
        return str(self.raw.get("name") or "")

    @property
    def limits(self) -> Json:
        return mapping(self.raw, "resources", "limits")

    @property
    def requests(self) -> Json:
        return mapping(self.raw, "resources", "requests")


def containers_of(spec: Json) -> Iterator[Container]:
    """The pod's init containers, sidecars and app containers, in the order they start."""
    for position, raw in enumerate(sequence(spec, "initContainers")):
        if isinstance(raw, dict):
            phase = Phase.SIDECAR if raw.get("restartPolicy") == "Always" else Phase.INIT
            yield Container("initContainers", position, phase, raw)
    for position, raw in enumerate(sequence(spec, "containers")):
        if isinstance(raw, dict):
            yield Container("containers", position, Phase.APP, raw)


def peak(amounts: Iterable[tuple[Phase, int]]) -> int:
    """The most that containers, given in start order, need at one time. Kubernetes charges CPU this way."""
    running = init_peak = 0
    for phase, amount in amounts:
        if phase is Phase.INIT:
            init_peak = max(init_peak, running + amount)
        else:
            running += amount
    return max(running, init_peak)


def requests_of(spec: Json, scales: Mapping[str, int] = _MILLICORES) -> dict[str, int]:
    """All that kube-scheduler charges for a pod, by resource, with CPU in millicores. Raises QuantityError.

    The limits of a template stand in for its missing requests, as they will in its pods.
    """

    def amounts(written: Json) -> dict[str, int]:
        return {name: scaled(str(amount or 0), scales.get(name, 1)) for name, amount in written.items()}

    # As `peak`, but in one pass: a pod can name thousands of resources in thousands of containers.
    running: dict[str, int] = {}
    init_peak: dict[str, int] = {}
    for container in containers_of(spec):
        into = init_peak if container.phase is Phase.INIT else running
        for name, amount in amounts(container.limits | container.requests).items():
            into[name] = max(into.get(name, 0), running.get(name, 0) + amount)
    total = running | {name: max(amount, running.get(name, 0)) for name, amount in init_peak.items()}

    for name, limit in amounts(mapping(spec, "resources", "limits")).items():
        if name not in total or name.startswith(HUGE_PAGES):
            total[name] = limit
    total |= amounts(mapping(spec, "resources", "requests"))
    return total | {name: total.get(name, 0) + extra for name, extra in amounts(mapping(spec, "overhead")).items()}


def requested(spec: Json, resource: str, scale: int = 1) -> int:
    """A valid pod's effective request for `resource`, overhead included, times `scale`."""
    return requests_of(spec, {resource: scale}).get(resource, 0)


def requests_during_resize(pod: Pod) -> dict[str, int] | None:
    """What a pod is charged while kubelet has yet to resize it: the larger size, or the old if the new cannot be."""
    resizes = [c for c in sequence(pod, "status", "conditions") if c["type"].startswith("PodResize")]
    if not resizes:
        return None
    spec = pod["spec"]
    reported = (*sequence(pod, "status", "initContainerStatuses"), *sequence(pod, "status", "containerStatuses"))
    statuses = {status["name"]: status for status in reported}

    def as_it_runs(container: Json) -> Json:
        requests = mapping(statuses.get(container["name"]), "resources", "requests")
        return {**container, "resources": {"requests": requests}} if requests else container

    old = requests_of(spec | {key: [*map(as_it_runs, sequence(spec, key))] for key in ("initContainers", "containers")})
    new = {} if any(resize.get("reason") == "Infeasible" for resize in resizes) else requests_of(spec)
    return {name: max(old.get(name, 0), new.get(name, 0)) for name in ("cpu", "memory")}


def condition(obj: Mapping[str, object], kind: str) -> Json:
    return next((each for each in sequence(obj, "status", "conditions") if each["type"] == kind), {})


def is_ready(obj: Mapping[str, object]) -> bool:
    return condition(obj, "Ready").get("status") == "True"


def was_refused(pod: Mapping[str, object]) -> bool:
    """Whether kube-scheduler has tried the pod and failed."""
    conditions = sequence(pod, "status", "conditions")
    return any(each.get("type") == "PodScheduled" and each.get("reason") != "SchedulingGated" for each in conditions)


def controller_of(obj: Mapping[str, object]) -> Json:
    return next((owner for owner in sequence(obj, "metadata", "ownerReferences") if owner.get("controller")), {})


def is_finished(pod: Mapping[str, object]) -> bool:
    return mapping(pod, "status").get("phase") in ("Succeeded", "Failed")


def is_unbacked_mirror(pod: Mapping[str, object]) -> bool:
    """Whether this is a mirror pod with no sign of a static pod behind it, so that nothing runs for it.

    Anyone can create a mirror pod, and it passes no webhook of ours. But only kubelet can give one a start time.
    """
    if MIRROR not in annotations_of(pod):
        return False
    owners = (mapping(owner).get("kind") for owner in sequence(pod, "metadata", "ownerReferences"))
    return not ("Node" in owners and mapping(pod, "status").get("startTime"))

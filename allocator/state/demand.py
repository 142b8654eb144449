"""What a pod requests of a node: GPU shares, CPU, memory and every other resource."""

from dataclasses import dataclass, replace
from functools import lru_cache

from gpuslice.core import names
from gpuslice.core.errors import Finding
from gpuslice.core.objects import Pod
from gpuslice.core.pods import Phase, containers_of, requests_of
from gpuslice.core.quantity import MIB, scaled
from gpuslice.core.rawjson import Json, annotations_of
from gpuslice.core.request.cache import RequestCache
from gpuslice.core.request.model import PodRequest
from gpuslice.core.request.parse import ParsedRequest, read_request
from gpuslice.core.request.selector import deciding_annotations
from gpuslice.core.settings.install import Settings

# Before 1.31, kubelet ignores a resource that its node does not list only in app containers. Such a node has none of
# this stand-in for each unlisted resource, and a pod whose init container or sidecar names the resource needs one.
IN_INIT = "init:"
PODS = "pods"
# Of a pod's other resources, and of its topology keys. Only previews read them, and one pod could name megabytes.
MOST_KEPT = 32


@dataclass(frozen=True, slots=True)
class Demand:
    # None for a pod that wants no card from us.
    request: PodRequest | None
    cpu_milli: int = 0
    memory_bytes: int = 0
    # The resources that kube-scheduler leaves to us. kubelet still checks those that its node lists.
    resources: tuple[tuple[str, int], ...] = ()
    # All else that kube-scheduler weighs. It is kept out of rooms, which would seldom be equal with it.
    others: tuple[tuple[str, int], ...] = ((PODS, 1),)

    def names(self, resource: str) -> bool:
        return any(name == resource for name, _ in self.resources)


def read_demand(pod: Pod, settings: Settings, *, cards: bool = True) -> tuple[Demand, tuple[Finding, ...]]:
    """A stored pod's demand, and the problems with its GPU request. Without `cards`, the request is not parsed."""
    return _DEMANDS.get(settings, pod["spec"], deciding_annotations(annotations_of(pod)), cards)


def _parse(settings: Settings, spec: Json, annotations: Json, cards: bool) -> tuple[Demand, tuple[Finding, ...]]:
    parsed = read_request(spec, annotations, settings) if cards else ParsedRequest()
    return demand_of(spec, parsed.request, settings), tuple(parsed.problems)


_DEMANDS = RequestCache(_parse, entries=1024, key_bytes=4096)


def managed_names(spec: Json, settings: Settings) -> set[str]:
    """The pod's resources that kube-scheduler leaves to us. It has us bind a pod that names any, even as zero."""
    return {name for c in containers_of(spec) for name in (*c.limits, *c.requests)} & settings.managed_resources


def demand_of(spec: Json, request: PodRequest | None, settings: Settings) -> Demand:
    named, amounts = managed_names(spec, settings), requests_of(spec) | {PODS: 1}
    cpu, memory = amounts.pop("cpu", 0), amounts.pop("memory", 0)
    wanted = sorted(each for each in amounts.items() if each[1] > 0)
    resources = tuple(each for each in wanted if each[0] in named)
    others = [each for each in wanted if each[0] not in settings.managed_resources]
    if len(others) > MOST_KEPT:
        others = sorted(others, key=lambda each: "/" in each[0])[:MOST_KEPT]
    if request is not None:
        if request.most_mib is None and names.TOTAL_MEMORY in amounts:
            # Whatever has been edited since admission, this is the sum that ResourceQuota counts.
            request = replace(request, most_mib=amounts[names.TOTAL_MEMORY] // MIB)
        early = (c for c in containers_of(spec) if c.phase is not Phase.APP)
        in_init = {name for c in early for name in named if scaled(str(c.limits.get(name, 0)))}
        resources += tuple((IN_INIT + name, 1) for name in sorted(in_init))
    return _shared(Demand(request, cpu, memory, resources, tuple(others)))


@lru_cache(maxsize=1024)
def _shared(demand: Demand) -> Demand:
    """Returns one object for equal demands, so that the pods of a workload share its memory."""
    return demand

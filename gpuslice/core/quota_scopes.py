"""Which pods a ResourceQuota's `scopes` and `scopeSelector` cover, by Kubernetes' rules."""

from functools import lru_cache
from typing import NamedTuple

from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.core.pods import containers_of
from gpuslice.core.quantity import quantity_or_none
from gpuslice.core.rawjson import Json, mapping, sequence

_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")


class ScopeError(GpusliceError):
    """A quota's scope selector cannot be read."""


class PodScope(NamedTuple):
    """All that scopes can ask of a pod."""

    priority_class: str = ""
    # It has `activeDeadlineSeconds`. This has nothing to do with being deleted.
    terminating: bool = False
    best_effort: bool = True
    cross_namespace_affinity: bool = False


class ScopeRequirement(NamedTuple):
    scope: str
    operator: str = "Exists"
    values: frozenset[str] = frozenset()

    def matches(self, pod: PodScope) -> bool:
        if self.scope == "PriorityClass":
            by_name = self.operator in ("In", "NotIn")
            found = bool(pod.priority_class) and (not by_name or pod.priority_class in self.values)
            return found == (self.operator in ("In", "Exists"))
        # Any other scope, such as VolumeAttributesClass, is not about pods.
        return {
            "Terminating": pod.terminating,
            "NotTerminating": not pod.terminating,
            "BestEffort": pod.best_effort,
            "NotBestEffort": not pod.best_effort,
            "CrossNamespacePodAffinity": pod.cross_namespace_affinity,
        }.get(self.scope, False)


def read_scopes(quota_spec: Json) -> tuple[ScopeRequirement, ...]:
    """The requirements that a pod must all meet, merged so that they are few. Raises ScopeError."""
    found: dict[tuple[str, str], set[str]] = {(str(name), "Exists"): set() for name in sequence(quota_spec, "scopes")}
    for each in map(mapping, sequence(quota_spec, "scopeSelector", "matchExpressions")):
        if (operator := each.get("operator")) not in _OPERATORS:
            raise ScopeError(f"scopeSelector has the operator {quoted(operator)}; write one of {', '.join(_OPERATORS)}")
        values = set(map(str, sequence(each, "values")))
        merged = found.setdefault((str(each.get("scopeName")), operator), values)
        (merged.intersection_update if operator == "In" else merged.update)(values)
    return tuple(ScopeRequirement(*key, frozenset(values)) for key, values in found.items())


def pod_scope(spec: Json, qos_class: str | None = None) -> PodScope:
    """Reads a pod spec, or the partial one of a template. A stored pod has its `qos_class` in its status."""
    return _shared(
        str(spec.get("priorityClassName") or ""),
        spec.get("activeDeadlineSeconds") is not None,
        qos_class == "BestEffort" if qos_class else _is_best_effort(spec),
        "affinity" in spec and _has_cross_namespace_affinity(mapping(spec, "affinity")),
    )


_shared = lru_cache(maxsize=256)(PodScope)


def _is_best_effort(spec: Json) -> bool:
    return not any(
        quantity_or_none(mapping(holder, "resources", section).get(name))
        for holder in (spec, *(container.raw for container in containers_of(spec)))
        for section in ("requests", "limits")
        for name in ("cpu", "memory")
    )


def _has_cross_namespace_affinity(affinity: Json) -> bool:
    terms: list[Json] = []
    for kind in ("podAffinity", "podAntiAffinity"):
        terms += map(mapping, sequence(affinity, kind, "requiredDuringSchedulingIgnoredDuringExecution"))
        preferred = sequence(affinity, kind, "preferredDuringSchedulingIgnoredDuringExecution")
        terms += (mapping(each, "podAffinityTerm") for each in preferred)
    return any(term.get("namespaces") or term.get("namespaceSelector") is not None for term in terms)

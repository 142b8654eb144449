"""Kubernetes' rules for selectors, affinity and taints, for when kube-scheduler is not there to apply them."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from allocator.state.info import CORDON, NodeInfo, Taint
from allocator.state.info import REQUIRED as REQUIRED
from gpuslice.core.rawjson import Json, mapping, sequence

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
HARD_EFFECTS = ("NoSchedule", "NoExecute")


def why_excluded(spec: Json, node: NodeInfo) -> str:
    """Say which selector, affinity or taint keeps the pod off this node. Empty if none does."""
    return exclusions(spec, [node])[node.name]


def exclusions(spec: Json, nodes: Collection[NodeInfo]) -> dict[str, str]:
    """`why_excluded` for each node, by name. A pod can have thousands of tolerations, so each taint is tried once."""
    barring = set(untolerated(spec, {taint for node in nodes for taint in node.taints}, HARD_EFFECTS))

    def why(node: NodeInfo) -> str:
        if not is_selected(spec, node):
            return "does not match the pod's node selector or required node affinity"
        return next((why_tainted(taint) for taint in node.taints if taint in barring), "") if barring else ""

    return {node.name: why(node) for node in nodes}


def why_tainted(taint: Taint) -> str:
    return "is cordoned" if taint.key == CORDON else f"has the taint {taint.key}:{taint.effect}, which is not tolerated"


def is_selected(spec: Json, node: NodeInfo) -> bool:
    if (spec.get("nodeName") or node.name) != node.name:
        return False
    if any(node.labels.get(key) != value for key, value in mapping(spec, "nodeSelector").items()):
        return False
    required = mapping(spec, "affinity", "nodeAffinity", REQUIRED)
    return not required or any(_term_matches(term, node) for term in sequence(required, "nodeSelectorTerms"))


def untolerated(spec: Json, taints: Iterable[Taint], effects: tuple[str, ...]) -> Iterator[Taint]:
    tolerations = [mapping(toleration) for toleration in sequence(spec, "tolerations")]
    return (t for t in taints if t.effect in effects and not any(_tolerates(each, t) for each in tolerations))


def has_preferences(spec: Json) -> bool:
    affinity = mapping(spec, "affinity")
    spreads = sequence(spec, "topologySpreadConstraints")
    return any(sequence(affinity, kind, PREFERRED) for kind in affinity) or any(
        mapping(spread).get("whenUnsatisfiable") == "ScheduleAnyway" for spread in spreads
    )


def claims_volumes(spec: Json) -> bool:
    return any(mapping(volume).keys() & {"persistentVolumeClaim", "ephemeral"} for volume in sequence(spec, "volumes"))


def labels_match(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """Whether the labels match a label selector. An absent selector matches nothing, an empty one everything."""
    if selector is None:
        return False
    exact = all(labels.get(key) == value for key, value in mapping(selector, "matchLabels").items())
    return exact and all(_holds(mapping(each), labels) for each in sequence(selector, "matchExpressions"))


def _term_matches(term: object, node: NodeInfo) -> bool:
    by_label = [_holds(mapping(each), node.labels) for each in sequence(term, "matchExpressions")]
    by_field = [_holds(mapping(each), {"metadata.name": node.name}) for each in sequence(term, "matchFields")]
    return bool(by_label or by_field) and all(by_label) and all(by_field)


def _holds(requirement: Json, labels: Mapping[str, str]) -> bool:
    value, values = labels.get(str(requirement.get("key"))), sequence(requirement, "values")
    match requirement.get("operator"):
        case "In":
            return value is not None and value in values
        case "NotIn":
            return value is None or value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator:
            try:
                difference = int(value or "") - int(values[0])
            except (ValueError, TypeError, IndexError):
                return False
            return difference > 0 if operator == "Gt" else difference < 0
    return False


def _tolerates(toleration: Json, taint: Taint) -> bool:
    if (toleration.get("effect") or taint.effect) != taint.effect or (toleration.get("key") or taint.key) != taint.key:
        return False
    return toleration.get("operator") == "Exists" or (toleration.get("value") or "") == taint.value

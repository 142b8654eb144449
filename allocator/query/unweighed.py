"""Names what kube-scheduler weighs for a pod and a preview does not."""

from collections.abc import Collection

from allocator.state.info import NodeInfo
from allocator.state.ledger import Ledger
from allocator.state.predicates import REQUIRED, claims_volumes, has_preferences, untolerated
from gpuslice.core.dra import has_claims
from gpuslice.core.pods import Phase, containers_of
from gpuslice.core.rawjson import Json, mapping, sequence

# These can change the choice of node, and never keep a pod waiting.
PREFERENCES = ("scheduling preferences", "PreferNoSchedule taints")


def not_considered(spec: Json, ledger: Ledger, nodes: Collection[NodeInfo]) -> tuple[str, ...]:
    """What else could keep the pod off these nodes, or choose among them."""
    affinity = mapping(spec, "affinity")
    spreads = map(mapping, sequence(spec, "topologySpreadConstraints"))
    taints = {taint for node in nodes for taint in node.taints}
    present = {
        "pod affinity": any(sequence(affinity, kind, REQUIRED) for kind in ("podAffinity", "podAntiAffinity")),
        "other pods' anti-affinity": bool(nodes) and _may_be_repelled(ledger, nodes),
        "topology spread": any(spread.get("whenUnsatisfiable") != "ScheduleAnyway" for spread in spreads),
        PREFERENCES[0]: has_preferences(spec),
        PREFERENCES[1]: any(untolerated(spec, taints, ("PreferNoSchedule",))),
        "volumes": claims_volumes(spec) or _attaches_disks(spec),
        "host ports": _has_host_ports(spec),
        "scheduling gates": bool(sequence(spec, "schedulingGates")),
        "resource claims": has_claims(spec),
    }
    return tuple(name for name, applies in present.items() if applies)


def _may_be_repelled(ledger: Ledger, nodes: Collection[NodeInfo]) -> bool:
    """Whether a pod with required anti-affinity shares a topology domain with one of the nodes."""
    states = ledger.nodes.values()
    domains = {(key, state.info.labels.get(key)) for state in states for key in state.anti_affinity}
    return bool(domains) and any(not domains.isdisjoint(node.labels.items()) for node in nodes)


def _attaches_disks(spec: Json) -> bool:
    """Whether the pod has an inline volume that counts against a node's limit, or that two pods cannot share."""
    disks = {"awsElasticBlockStore", "azureDisk", "cinder", "gcePersistentDisk", "iscsi", "rbd"}
    return any(mapping(volume).keys() & disks for volume in sequence(spec, "volumes"))


def _has_host_ports(spec: Json) -> bool:
    ports = [mapping(p) for c in containers_of(spec) if c.phase is not Phase.INIT for p in sequence(c.raw, "ports")]
    # On the host's network every port becomes a host port, though only once a template becomes a pod.
    return any(spec.get("hostNetwork") or port.get("hostPort") for port in ports)

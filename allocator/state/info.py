"""The little that the ledger keeps of each node and pod. Whole objects would take gigabytes in a large cluster."""

import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import orjson

from allocator.state.backend import Backend, Holding, Offer
from allocator.state.demand import MOST_KEPT, Demand, read_demand
from gpuslice.core import names
from gpuslice.core.allocation import Grant, allocation_of
from gpuslice.core.confinement import confined
from gpuslice.core.errors import Finding, GpusliceError
from gpuslice.core.gang import Gang, membership_of
from gpuslice.core.inventory import Card
from gpuslice.core.objects import Node, Pod
from gpuslice.core.pods import condition, containers_of, is_finished, is_unbacked_mirror, requests_during_resize
from gpuslice.core.quantity import scaled
from gpuslice.core.quota_scopes import PodScope, pod_scope
from gpuslice.core.rawjson import Json, annotations_of, comma_list, mapping, sequence
from gpuslice.core.settings.install import Settings
from gpuslice.core.stored import FormatError

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
CORDON = "node.kubernetes.io/unschedulable"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
_NODE_MARKS = (DO_NOT_DISRUPT, "cluster-autoscaler.kubernetes.io/scale-down-disabled")
_LARGEST_SHARED_BYTES = 4096
_PLAIN_SCOPE = PodScope()
_DEFAULT_SETTINGS = Settings()


class Taint(NamedTuple):
    key: str
    value: str
    effect: str


@dataclass(frozen=True, slots=True)
class NodeInfo:
    name: str
    uid: str = ""
    offer: Offer | None = None
    # Why the node or its inventory could not be read.
    problem: str = ""
    # UUIDs.
    cordoned: frozenset[str] = frozenset()
    cpu_milli: int = 0
    memory_bytes: int = 0
    # Every other resource that the node lists, with how much is allocatable.
    resources: dict[str, int] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    # Its kubelet is older than 1.31; see `IN_INIT`.
    checks_init_containers: bool = False
    # Each cordon annotation that the node has, with the UUIDs and indexes that it lists.
    cordons: tuple[tuple[str, frozenset[str]], ...] = ()
    # The annotation with which it asks an autoscaler to leave its pods alone, if it has one.
    do_not_disrupt: str = ""
    # Unix time.
    created: float = 0.0

    @property
    def cards(self) -> tuple[Card, ...]:
        return self.offer.inventory.cards if self.offer else ()

    @property
    def unschedulable(self) -> bool:
        return any(taint.key == CORDON for taint in self.taints)

    def cordoned_by(self, *cards: Card) -> list[str]:
        """The annotations that list any of these cards."""
        return [key for key, entries in self.cordons if any(entries & card.known_as for card in cards)]


@dataclass(frozen=True, slots=True)
class PodInfo:
    uid: str
    namespace: str
    name: str
    node: str
    demand: Demand
    grants: tuple[Grant, ...] = ()
    awaits_plugin: bool = False
    unaccounted: bool = False
    priority: int = 0
    pending: bool = False
    # Unix time.
    created: float = 0.0
    # When a terminating pod's grace period ends, in Unix time.
    ends_at: float | None = None
    # As JSON, because only preemption reads them.
    labels: bytes = b"{}"
    # Why the pod or its record could not be read.
    problem: str = ""
    # The topology keys of its required anti-affinity, which can keep other pods away.
    anti_affinity: tuple[str, ...] = ()
    # Decides which quotas cover it. Read only for a GPU pod.
    scope: PodScope = _PLAIN_SCOPE
    # The group that it names. That can change, as when Volcano's controller annotates a pod that exists.
    gang: Gang | None = None
    # None where another object holds the size; see allocator.gangs.groups.
    gang_size: int | None = None
    # Set while its gang is being preempted: the UID of the member that goes first.
    evicted_after: str = ""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def is_stalled(self) -> bool:
        """Whether the pod began to terminate while it awaited the device plugin. Only kubelet can end that wait."""
        return self.awaits_plugin and self.ends_at is not None

    def is_live(self, fetched: Pod) -> bool:
        """Whether the pod fetched under this name is still this one, and has not finished."""
        return fetched["metadata"]["uid"] == self.uid and not is_finished(fetched)


def node_info(node: Node, plugin: Backend) -> NodeInfo:
    """Reads a node, and never raises. A node that cannot be read offers no card, and its pods keep theirs."""
    try:
        with confined("the node"):
            return _read_node(node, plugin)
    except GpusliceError as error:
        return NodeInfo(node["metadata"]["name"], node["metadata"].get("uid", ""), problem=str(error))


def _read_node(node: Node, plugin: Backend) -> NodeInfo:
    metadata, spec = node["metadata"], mapping(node, "spec")
    try:
        offer, problem = plugin.read_offer(node), ""
    except FormatError as error:
        offer, problem = None, str(error)
    annotations = annotations_of(node)
    cordons = tuple((key, frozenset(comma_list(annotations[key]))) for key in names.CORDONS if key in annotations)
    cards = offer.inventory.cards if offer else ()
    # Sharing hashes each part, so a damaged taint fails here, and not in the ledger's sets.
    taints = [Taint(*map(_shared_text, (t["key"], t.get("value", ""), t["effect"]))) for t in sequence(spec, "taints")]
    if spec.get("unschedulable"):
        taints.append(Taint(CORDON, "", "NoSchedule"))
    allocatable = mapping(node, "status", "allocatable")
    kubelet = re.match(r"v?1\.([0-9]{1,3})\b", mapping(node, "status", "nodeInfo").get("kubeletVersion") or "")
    return NodeInfo(
        name=metadata["name"],
        uid=metadata.get("uid", ""),
        offer=offer,
        problem=problem,
        cordoned=frozenset(card.uuid for _, entries in cordons for card in cards if entries & card.known_as),
        cordons=cordons,
        do_not_disrupt=next((key for key in _NODE_MARKS if annotations.get(key) == "true"), ""),
        created=_unix_time(metadata.get("creationTimestamp")) or 0.0,
        cpu_milli=scaled(str(allocatable.get("cpu", 0)), 1000),
        memory_bytes=scaled(str(allocatable.get("memory", 0))),
        resources={_shared_text(k): scaled(str(v)) for k, v in allocatable.items() if k not in ("cpu", "memory")},
        labels={_shared_text(key): _shared_text(value) for key, value in mapping(metadata, "labels").items()},
        taints=tuple(taints),
        checks_init_containers=kubelet is not None and int(kubelet[1]) < 31,
    )


def bound_pod_info(pod: Pod, plugin: Backend, settings: Settings) -> PodInfo:
    """Reads a bound pod, and never raises. A GPU pod that cannot be read may hold any card of its node."""
    metadata, node = pod["metadata"], pod["spec"]["nodeName"]
    try:
        with confined("the pod"):
            return _read_bound_pod(pod, plugin, settings)
    except GpusliceError as error:
        doubtful = _could_hold_cards(pod, settings)
        info = PodInfo(metadata["uid"], metadata["namespace"], metadata["name"], node, Demand(None))
        return replace(info, awaits_plugin=doubtful, unaccounted=doubtful, problem=str(error))


def _read_bound_pod(pod: Pod, plugin: Backend, settings: Settings) -> PodInfo:
    holding = plugin.read_holding(pod)
    demand, _ = read_demand(pod, settings, cards=bool(holding.grants))
    if is_unbacked_mirror(pod):
        # kubelet keeps no slot for it. kube-scheduler still counts its CPU and memory.
        demand = replace(demand, resources=())
    if resizing := requests_during_resize(pod):
        demand = replace(demand, cpu_milli=resizing["cpu"], memory_bytes=resizing["memory"])
    info = pod_info(pod, demand, pod["spec"]["nodeName"], holding, settings)
    if not holding.grants:
        try:
            allocation_of(pod)
        except FormatError as error:
            return replace(info, problem=str(error))
    return info


def _could_hold_cards(pod: Pod, settings: Settings) -> bool:
    named = (name for container in containers_of(pod["spec"]) for name in container.limits)
    return not is_unbacked_mirror(pod) and any(name == names.SLOT or name in settings.resources for name in named)


def unbound_pod_info(pod: Pod, settings: Settings) -> tuple[PodInfo, tuple[Finding, ...]]:
    """Reads a pod that awaits a node, and lists what is wrong with its request."""
    demand, problems = read_demand(pod, settings)
    return pod_info(pod, demand, settings=settings), problems


def pod_info(
    pod: Pod, demand: Demand, node: str = "", holding: Holding | None = None, settings: Settings = _DEFAULT_SETTINGS
) -> PodInfo:
    metadata = pod["metadata"]
    holding = holding or Holding()
    apart = sequence(pod, "spec", "affinity", "podAntiAffinity", REQUIRED)
    has_gpu = demand.request or holding.grants
    gang, gang_size = membership_of(pod, settings) or (None, None)
    return PodInfo(
        uid=metadata["uid"],
        namespace=_shared_text(metadata["namespace"]),
        name=metadata["name"],
        node=_shared_text(node),
        demand=demand,
        grants=holding.grants,
        awaits_plugin=holding.awaits_plugin,
        unaccounted=holding.unaccounted,
        priority=pod["spec"].get("priority", 0),
        pending=mapping(pod, "status").get("phase") == "Pending",
        created=_unix_time(metadata.get("creationTimestamp")) or 0.0,
        ends_at=_unix_time(metadata.get("deletionTimestamp")),
        labels=_packed(mapping(metadata, "labels")) if has_gpu or gang else b"{}",
        anti_affinity=tuple({_shared_text(term["topologyKey"]): None for term in apart[:MOST_KEPT]}),
        scope=pod_scope(pod["spec"], mapping(pod, "status").get("qosClass")) if has_gpu else _PLAIN_SCOPE,
        gang=gang,
        gang_size=gang_size,
        evicted_after=_evicted_after(pod) if gang else "",
    )


def _evicted_after(pod: Pod) -> str:
    return str(mark.get("message"))[:64] if (mark := condition(pod, names.EVICTED_AFTER)) else ""


def _unix_time(timestamp: str | None) -> float | None:
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else None


@lru_cache(maxsize=8192)
def _shared_text(text: str) -> str:
    # Not sys.intern, whose strings are never freed on Python 3.12.
    return text


def _packed(labels: Json) -> bytes:
    # orjson leaves a kilobyte of spare buffer on its results; a copy is exact.
    data = bytes(memoryview(orjson.dumps(labels)))
    return _shared_bytes(data) if len(data) <= _LARGEST_SHARED_BYTES else data


@lru_cache(maxsize=1024)
def _shared_bytes(data: bytes) -> bytes:
    return data

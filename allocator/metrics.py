"""The allocator's metrics."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from prometheus_client import Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily

from allocator.state.ledger import Ledger
from allocator.state.room import CardRoom
from gpuslice.core.quantity import MIB
from gpuslice.core.quota import Capped, Granted, granted
from gpuslice.core.request.model import ALL_CORES

FILTERED = Counter("gpuslice_filter_decisions", "Answers to kube-scheduler, by whether the pod fits.", ["outcome"])
PLACED = Counter("gpuslice_placements", "Pods bound by this replica.")
NOMINATIONS = Counter("gpuslice_nominations", "Nodes nominated, by whether that spared a scan.", ["outcome"])
LOST_REPLIES = Counter("gpuslice_bindings_in_doubt", "Bindings whose outcome had to be looked up afterwards.")
PREEMPTED = Counter("gpuslice_preempted_pods", "Pods evicted to make room for one of higher priority.")
VETOED = Counter("gpuslice_preemption_vetoes", "kube-scheduler's evictions stopped for want of a card, or for a gang.")
GANG_ATTEMPTS = Counter("gpuslice_gang_attempts", "Bookings of a gang's room, by how they ended.", ["outcome"])
GANG_EVICTIONS = Counter("gpuslice_gang_evicted_pods", "Pods evicted because the rest of their gang was not bound.")
MOVED = Counter("gpuslice_moved_pods", "Pods evicted by a plan of moves.")
MOVE_PLANS = Counter("gpuslice_move_plans", "Plans of moves that have ended, by outcome.", ["outcome"])
CONSOLIDATIONS = Counter("gpuslice_consolidation_plans", "Plans to empty a pool's node, by outcome.", ["outcome"])
CONSOLIDATION_MOVES = Counter("gpuslice_consolidation_moves", "Moves counted against consolidation's rate.")
EXTENDER_FAILURES = Counter("gpuslice_extender_failures", "Extender calls that ended in an error.", ["verb"])
EXTENDER_SECONDS = Histogram(
    "gpuslice_extender_duration_seconds",
    "Time to answer kube-scheduler.",
    ["verb"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10),
)
LEADER = Gauge("gpuslice_leader", "1 on the replica that binds pods.")
WAITING = Gauge("gpuslice_waiting_pods", "Pods refused for want of GPU room. Only the leader knows them.")
OVER_QUOTA = Gauge("gpuslice_over_quota_pods", "Pods that wait for their namespace's GPU quota.", ["namespace"])
WAITING_GANGS = Gauge("gpuslice_waiting_gangs", "Gangs that wait, by cause. Only the leader knows them.", ["cause"])
LONGEST_WAIT = Gauge("gpuslice_longest_wait_seconds", "The longest that a pod has waited for GPU room.")
SAVED = Gauge("gpuslice_saved_memory_bytes", "GPU memory that the leader saves for the pod or gang next in turn.")
MISSING_NODES = Gauge("gpuslice_pool_missing_nodes", "Nodes that waiting pods need and that are not ready.", ["pool"])
PLACEHOLDERS = Gauge("gpuslice_pool_placeholders", "Pods that ask the autoscaler for a node.", ["pool"])
POOL_RESTING = Gauge("gpuslice_pool_resting", "1 while a pool that missed its deadline is not asked.", ["pool"])
NODE_REQUESTS = Counter("gpuslice_pool_node_requests", "Requests for nodes, by how they ended.", ["pool", "outcome"])
BOOKED_MOVES = Gauge("gpuslice_booked_moves", "Moves whose destination is reserved. Only the leader has any.")
NODES_STAYING = Gauge("gpuslice_consolidation_nodes", "Nodes of pools that are not being emptied, by cause.", ["cause"])
CONSOLIDATION_PAUSED = Gauge("gpuslice_consolidation_paused", "1 while no node is chosen, by cause.", ["cause"])
WATCH_LAG = Gauge("gpuslice_watch_lag_seconds", "How long the ledger has had no working watch.", ["resource"])
UNREADABLE = Gauge("gpuslice_unreadable_objects", "Nodes and bound pods that cannot be read in full.", ["kind"])

# Exported from the start, or rate() would miss the first of these rare events.
NOMINATIONS_USED, NOMINATIONS_WASTED = map(NOMINATIONS.labels, ("used", "wasted"))
GANGS_PLACED, GANGS_ABORTED = map(GANG_ATTEMPTS.labels, ("placed", "aborted"))
PLANS_DONE, PLANS_STOPPED = map(MOVE_PLANS.labels, ("done", "stopped"))
CONSOLIDATIONS_DONE, CONSOLIDATIONS_STOPPED = map(CONSOLIDATIONS.labels, ("done", "stopped"))

_CARD_GAUGES = {
    "gpuslice_card_memory_capacity_bytes": "Memory that pods may be granted on a card.",
    "gpuslice_card_memory_granted_bytes": "Memory granted on a card.",
    "gpuslice_card_memory_outside_bytes": "Memory that cannot be granted, because processes with no share use it.",
    "gpuslice_card_cores_granted": "Cores granted on a card, out of 100.",
    "gpuslice_card_pods": "Pods that hold a share of a card.",
    "gpuslice_card_schedulable": "1 unless the card is unhealthy or cordoned, or its node takes no GPU pods.",
}
# The unit, the gauge of the grants, and the gauge of the cap.
_NAMESPACE_GAUGES: dict[Capped, tuple[int, str, str]] = {
    "memory": (MIB, "gpuslice_namespace_memory_granted_bytes", "gpuslice_namespace_memory_quota_bytes"),
    "cores": (1, "gpuslice_namespace_cores_granted", "gpuslice_namespace_cores_quota"),
}
# How much of a scrape is done before admission gets the event loop back.
_SERIES_PER_TURN = 200
_NODES_PER_TURN = 25


def _card_values(card: CardRoom, node_is_open: bool) -> Sequence[int]:
    memory = card.size_mib * MIB, card.granted_mib * MIB, card.outside_mib * MIB
    return *memory, ALL_CORES - card.free_cores, card.pods, card.usable and node_is_open


def card_metrics(ledger: Ledger, cards_per_turn: int = _SERIES_PER_TURN) -> Iterator[bytes]:
    """The per-card gauges in Prometheus' text format, a piece at a time."""
    snapshot = ledger.snapshot()
    # Claims and bookings are for pods that hold nothing yet, and may overlap pods that are leaving.
    for reservation in (each for each in ledger.reservations.values() if each.is_ahead):
        snapshot.release(reservation.pod)
    nodes = [(ledger.nodes[name].info, snapshot.room(name)) for name in ledger.rooms]
    for column, (metric, description) in enumerate(_CARD_GAUGES.items()):
        cards = (
            ((info.name, card.uuid, card.model), _card_values(left, not room.closed)[column])
            for info, room in nodes
            for card, left in zip(info.cards, room.cards, strict=True)
        )
        yield from _gauge(metric, description, ("node", "uuid", "model"), cards, cards_per_turn)


def namespace_metrics(ledger: Ledger, *, current: bool) -> Iterator[bytes]:
    """What each namespace's bound pods hold, and its caps, a piece at a time. They are withheld unless `current`."""
    yield from _gauge("gpuslice_ledger_current", "1 while this replica reports the namespaces.", (), [((), current)])
    if not current:
        return
    totals: defaultdict[str, Granted] = defaultdict(Granted)
    gpus: defaultdict[tuple[str, str], float] = defaultdict(float)
    for turn, state in enumerate(list(ledger.nodes.values()), 1):
        cards = {card.uuid: card for card in state.info.cards}
        for pod in (each for each in state.tenants.values() if each.grants and each.uid in ledger.bound):
            totals[pod.namespace] = totals[pod.namespace].plus(granted(pod.grants))
            for grant in pod.grants:
                if card := cards.get(grant.uuid):
                    size = max(1, card.memory_mib - ledger.settings.headroom_mib)
                    # Raising the headroom can leave a card smaller than its grants.
                    gpus[pod.namespace, card.model] += min(1, max(grant.memory_mib / size, grant.cores / ALL_CORES))
        if turn % _NODES_PER_TURN == 0:
            yield b""
    description = "Cards granted to a namespace. A share counts as its part of the memory or cores, whichever is more."
    yield from _gauge("gpuslice_namespace_gpus_granted", description, ("namespace", "model"), gpus.items())

    caps = {namespace: list(each) for namespace, each in ledger.quotas.caps.items()}
    for namespace, native in ledger.quotas.native.items():
        caps.setdefault(namespace, []).extend(quota.charged.cap for quota in native.values() if quota.charged)
    for capped, (unit, of_grants, of_cap) in _NAMESPACE_GAUGES.items():
        held = (((namespace,), total.of(capped) * unit) for namespace, total in totals.items())
        yield from _gauge(of_grants, f"The {capped} granted to a namespace, over all cards.", ("namespace",), held)
        # A cap with scopes covers only some of the pods, so it is no limit for the total.
        hard = ((name, [c.hard for c in each if c.capped == capped and not c.scopes]) for name, each in caps.items())
        lowest = (((namespace,), min(amounts) * unit) for namespace, amounts in hard if amounts)
        yield from _gauge(of_cap, f"The lowest cap on a namespace's {capped}.", ("namespace",), lowest)


class _Only:
    def __init__(self, family: GaugeMetricFamily) -> None:
        self._family = family

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield self._family


def _gauge(
    metric: str,
    description: str,
    labels: Sequence[str],
    series: Iterable[tuple[Sequence[str], float]],
    per_turn: int = _SERIES_PER_TURN,
) -> Iterator[bytes]:
    """One gauge in Prometheus' text format, `per_turn` series at a time."""
    series, first = iter(series), True
    while (batch := list(islice(series, per_turn))) or first:
        family = GaugeMetricFamily(metric, description, labels=labels)
        for values, value in batch:
            family.add_metric(values, value)
        text = generate_latest(_Only(family))
        # The format allows one HELP and one TYPE line for each metric.
        yield text if first else text.split(b"\n", 2)[2]
        first = False

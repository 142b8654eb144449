"""The allocator's metrics."""

from collections.abc import Iterator, Sequence
from itertools import islice

from prometheus_client import Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily

from allocator.state.ledger import Ledger
from allocator.state.room import CardRoom
from gpuslice.core.quantity import MIB
from gpuslice.core.request.model import ALL_CORES

FILTERED = Counter("gpuslice_filter_decisions", "Answers to kube-scheduler, by whether the pod fits.", ["outcome"])
PLACED = Counter("gpuslice_placements", "Pods bound by this replica.")
LOST_REPLIES = Counter("gpuslice_bindings_in_doubt", "Bindings whose outcome had to be looked up afterwards.")
PREEMPTED = Counter("gpuslice_preempted_pods", "Pods evicted to make room for one of higher priority.")
VETOED = Counter("gpuslice_preemption_vetoes", "kube-scheduler's evictions stopped because no card would have fitted.")
EXTENDER_FAILURES = Counter("gpuslice_extender_failures", "Extender calls that ended in an error.", ["verb"])
EXTENDER_SECONDS = Histogram(
    "gpuslice_extender_duration_seconds",
    "Time to answer kube-scheduler.",
    ["verb"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10),
)
LEADER = Gauge("gpuslice_leader", "1 on the replica that binds pods.")
WAITING = Gauge("gpuslice_waiting_pods", "Pods refused for want of GPU room. Only the leader knows them.")
LONGEST_WAIT = Gauge("gpuslice_longest_wait_seconds", "Age of the oldest pod that waits for GPU room.")
WATCH_LAG = Gauge("gpuslice_watch_lag_seconds", "How long the ledger has had no working watch.", ["resource"])
UNREADABLE = Gauge("gpuslice_unreadable_objects", "Nodes and bound pods that cannot be read in full.", ["kind"])

_CARD_GAUGES = {
    "gpuslice_card_memory_capacity_bytes": "Memory that pods may be granted on a card.",
    "gpuslice_card_memory_granted_bytes": "Memory granted on a card.",
    "gpuslice_card_memory_outside_bytes": "Memory that cannot be granted, because processes with no share use it.",
    "gpuslice_card_cores_granted": "Cores granted on a card, out of 100.",
    "gpuslice_card_pods": "Pods that hold a share of a card.",
    "gpuslice_card_schedulable": "1 unless the card is unhealthy or cordoned, or its node takes no GPU pods.",
}


def _card_values(card: CardRoom, node_is_open: bool) -> Sequence[int]:
    memory = card.size_mib * MIB, card.granted_mib * MIB, card.outside_mib * MIB
    return *memory, ALL_CORES - card.free_cores, card.pods, card.usable and node_is_open


class _Only:
    def __init__(self, family: GaugeMetricFamily) -> None:
        self._family = family

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield self._family


def card_metrics(ledger: Ledger, cards_per_turn: int = 200) -> Iterator[bytes]:
    """The per-card gauges in Prometheus' text format, a piece at a time."""
    nodes = [(ledger.nodes[name].info, room) for name, room in ledger.rooms.items()]
    for column, (metric, description) in enumerate(_CARD_GAUGES.items()):
        cards = (
            ((info.name, card.uuid, card.model), _card_values(left, not room.closed)[column])
            for info, room in nodes
            for card, left in zip(info.cards, room.cards, strict=True)
        )
        first = True
        while (batch := list(islice(cards, cards_per_turn))) or first:
            family = GaugeMetricFamily(metric, description, labels=("node", "uuid", "model"))
            for labels, value in batch:
                family.add_metric(labels, value)
            text = generate_latest(_Only(family))
            # The format allows one HELP and one TYPE line for each metric.
            yield text if first else text.split(b"\n", 2)[2]
            first = False

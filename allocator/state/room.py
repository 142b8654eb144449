"""A node's free capacity (its room), as an immutable value without names or UUIDs.

Equal rooms are one object, so fit and cost are computed once for all the nodes that share a room.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from operator import attrgetter, gt
from typing import NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from allocator.state.demand import IN_INIT, Demand
from gpuslice.core.allocation import Grant
from gpuslice.core.pods import peak
from gpuslice.core.quota import Granted, granted
from gpuslice.core.request.model import ALL_CORES, PodRequest

T = TypeVar("T")
_DEMANDS_KEPT = 16

# For each GPU container, the positions of its cards in the room.
Assignment: TypeAlias = tuple[tuple[int, ...], ...]
# Predicts the choice of a device plugin that picks cards itself. Returns None if that choice would not fit.
Chooser: TypeAlias = Callable[[PodRequest, tuple["CardRoom", ...]], Assignment | None]


class CardRoom(NamedTuple):
    model: str
    # The card's memory less the configured headroom.
    size_mib: int
    free_mib: int
    free_cores: int = ALL_CORES
    pods: int = 0
    max_pods: int = 32
    # False while it is unhealthy or cordoned.
    usable: bool = True
    # False where a pod's UUID annotations rule it out.
    selected: bool = True
    numa: int | None = None
    # Positions of the cards that NVLink joins it to.
    nvlink: tuple[int, ...] = ()
    # A MIG instance, which one container takes whole.
    mig: bool = False
    # What outside use takes off `free_mib`.
    outside_mib: int = 0

    @property
    def granted_mib(self) -> int:
        return self.size_mib - self.free_mib - self.outside_mib

    @property
    def takes_pods(self) -> bool:
        return self.usable and self.pods < self.max_pods and self.free_cores > 0

    @property
    def offered(self) -> bool:
        return self.selected and self.takes_pods

    def idle(self) -> "CardRoom":
        """The card with nothing on it."""
        return self._replace(free_mib=self.size_mib, free_cores=ALL_CORES, pods=0, outside_mib=0)

    def adding(self, memory_mib: int, cores: int, pods: int = 1) -> "CardRoom":
        # Twice as fast as `_replace`. New fields go at the end, where `rest` carries them.
        model, size, free_mib, free_cores, tenants, *rest = self
        return CardRoom._make((model, size, free_mib - memory_mib, free_cores - cores, tenants + pods, *rest))


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class NodeRoom:
    """A node's free capacity. It compares by identity, so pass a new one through `shared` to use it as a key."""

    cards: tuple[CardRoom, ...] = ()
    free_cpu_milli: int = 0
    free_memory_bytes: int = 0
    # What is left of each managed resource that the node lists.
    resources: tuple[tuple[str, int], ...] = ()
    # The resource that makes kubelet call the node's device plugin.
    trigger: str = ""
    # Why the node takes no GPU pod now. Empty if it takes them.
    closed: str = ""
    # A pod placed here would queue for the device plugin behind another.
    busy: bool = False
    chooser: Chooser | None = None

    def shared(self) -> "NodeRoom":
        return _ROOMS.setdefault(_all_fields(self), self)

    def has_host_room(self, demand: Demand) -> bool:
        """Whether the pod's CPU and memory requests fit, for nodes that kube-scheduler has not filtered."""
        cpu_fits = not demand.cpu_milli or demand.cpu_milli <= self.free_cpu_milli
        return cpu_fits and (not demand.memory_bytes or demand.memory_bytes <= self.free_memory_bytes)

    def without_outside_use(self) -> "NodeRoom":
        cards = (card._replace(free_mib=card.free_mib + card.outside_mib, outside_mib=0) for card in self.cards)
        return replace(self, cards=tuple(cards))

    def after(self, demand: Demand, assignment: Assignment) -> "NodeRoom":
        taken = taken_per_card(demand.request, assignment, self.cards) if demand.request else {}
        return self.changed([(demand, taken)], 1)

    def changed(self, pods: Iterable[tuple[Demand, Mapping[int, tuple[int, int]]]], sign: int) -> "NodeRoom":
        """Copy the room with pods added (`sign` 1) or removed (-1). Each maps card positions to (MiB, cores)."""
        cards, resources = list(self.cards), dict(self.resources)
        cpu, memory = self.free_cpu_milli, self.free_memory_bytes
        for demand, held in pods:
            cpu -= sign * demand.cpu_milli
            memory -= sign * demand.memory_bytes
            for position, (memory_mib, cores) in held.items():
                cards[position] = cards[position].adding(sign * memory_mib, sign * cores, sign)
            for name, amount in demand.resources:
                if name in resources and not name.startswith(IN_INIT):
                    resources[name] -= sign * amount
        left = tuple(resources.items())
        return replace(self, cards=tuple(cards), free_cpu_milli=cpu, free_memory_bytes=memory, resources=left)


_all_fields = attrgetter(*(field.name for field in fields(NodeRoom)))
_ROOMS: WeakValueDictionary[object, NodeRoom] = WeakValueDictionary()
NO_ROOM = NodeRoom().shared()


def by_room(compute: Callable[[Demand, NodeRoom], T]) -> Callable[[Demand], Callable[[NodeRoom], T]]:
    """Caches `compute` for the latest demands. A room that no node has any more drops out by itself."""

    @lru_cache(_DEMANDS_KEPT)
    def for_demand(demand: Demand) -> Callable[[NodeRoom], T]:
        known: WeakKeyDictionary[NodeRoom, tuple[T]] = WeakKeyDictionary()
        return lambda room: (known.get(room) or known.setdefault(room, (compute(demand, room),)))[0]

    return for_demand


def held_mib(request: PodRequest, assignment: Assignment, cards: Sequence[CardRoom] | Mapping[int, CardRoom]) -> int:
    """The memory that the pod would keep from other pods. With 100 cores of a card, that is all of the card."""
    taken = taken_per_card(request, assignment, cards).items()
    return sum(cards[position].size_mib if cores == ALL_CORES else memory for position, (memory, cores) in taken)


def is_within_limit(
    request: PodRequest, assignment: Assignment, cards: Sequence[CardRoom] | Mapping[int, CardRoom]
) -> bool:
    if request.allowance and any(map(gt, granted_in(request, assignment, cards), request.allowance)):
        return False
    if request.most_mib is None:
        return True
    # The plain sum is quicker to find, and is enough for most pods.
    assigned = zip(request.containers, assignment, strict=True)
    plain = sum(c.share.memory_on(cards[p].size_mib, cards[p].mig) for c, chosen in assigned for p in chosen)
    if plain <= request.most_mib and sum(c.share.cores for c in request.containers) < ALL_CORES:
        return True
    return held_mib(request, assignment, cards) <= request.most_mib


def granted_in(
    request: PodRequest, assignment: Assignment, cards: Sequence[CardRoom] | Mapping[int, CardRoom]
) -> Granted:
    """What the pod would count for against its namespace's caps."""
    return granted(Grant("", *taken) for taken in taken_per_card(request, assignment, cards).values())


def taken_per_card(
    request: PodRequest, assignment: Assignment, cards: Sequence[CardRoom] | Mapping[int, CardRoom]
) -> dict[int, tuple[int, int]]:
    """Map each assigned card's position to the peak MiB and cores that the pod would hold on it."""
    assigned, taken = list(zip(request.containers, assignment, strict=True)), {}
    for position in sorted({position for chosen in assignment for position in chosen}):
        there = [c for c, chosen in assigned if position in chosen]
        memory = peak([(c.phase, c.share.memory_on(cards[position].size_mib, cards[position].mig)) for c in there])
        taken[position] = (memory, peak([(c.phase, c.share.cores) for c in there]))
    return taken

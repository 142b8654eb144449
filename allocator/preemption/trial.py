"""What one search for victims may evict, and what it has settled so far.

A search pauses, and a Snapshot does not outlast a change of the ledger. So a trial keeps its changes by node, and
applies them to a fresh snapshot when asked.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

from allocator.gangs.planning import Member
from allocator.preemption.budgets import Budget, are_allowed, disruptions
from allocator.preemption.members import gang_of, is_being_placed, whole
from allocator.state.demand import Demand
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.room import Assignment
from allocator.state.snapshot import Snapshot
from gpuslice.core.gang import Gang
from gpuslice.core.quota import Granted


@dataclass(frozen=True, eq=False, slots=True)
class Unit:
    """Pods that go together or not at all: a gang's running members, or one lone pod."""

    pods: tuple[PodInfo, ...]
    # The highest among them.
    priority: int
    disrupts: Counter[Budget]


class Place(NamedTuple):
    member: Member
    node: str
    assignment: Assignment
    granted: Granted
    # Those whose room it counts on, and who need no eviction.
    leaving: tuple[PodInfo, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Change:
    """What a trial has done to one node. It compares by identity, so answers about the node are cached by it."""

    evicted: tuple[PodInfo, ...] = ()
    placed: tuple[Place, ...] = ()


_NO_CHANGE = Change()


class Trial:
    """`preemptor` has the priority to go by. With `weighs_host`, victims are also sought for CPU and the like."""

    def __init__(
        self,
        ledger: Ledger,
        preemptor: PodInfo,
        budgets: Sequence[Budget] = (),
        spared: Collection[str] = (),
        weighs_host: bool = False,
    ) -> None:
        self._ledger = ledger
        self._own = preemptor.gang
        self._budgets = budgets
        self._spared = spared
        self._units: dict[Gang | str, Unit | None] = {}
        self.priority = preemptor.priority
        self.weighs_host = weighs_host
        self.changes: dict[str, Change] = {}
        # By UID.
        self.evicted: dict[str, Unit] = {}
        self.placed: dict[str, Place] = {}
        self.disrupted: Counter[Budget] = Counter()

    def fork(self) -> "Trial":
        fork = copy(self)
        fork.changes, fork.evicted, fork.placed = dict(self.changes), dict(self.evicted), dict(self.placed)
        return fork

    def unit_of(self, pod: PodInfo) -> Unit | None:
        """The bound pod and all that would go with it, or None if any of them must stay."""
        # A gang's size takes a pass over its members, so that is asked once.
        if pod.gang in self._units:
            unit = self._units[pod.gang]
        elif pod.uid in self._units:
            unit = self._units[pod.uid]
        else:
            unit = self._units[gang_of(pod, self._ledger) or pod.uid] = self._new_unit(pod)
        return unit if unit and (not unit.disrupts or are_allowed(self.disrupted + unit.disrupts)) else None

    def can_evict(self, victims: Iterable[PodInfo]) -> bool:
        """Whether the budgets allow these victims as well as the earlier ones."""
        units = set(map(self.unit_of, victims))
        return None not in units and are_allowed(sum((unit.disrupts for unit in units if unit), self.disrupted))

    def evict(self, victims: Iterable[PodInfo]) -> None:
        for unit in filter(None, dict.fromkeys(map(self.unit_of, victims))):
            self.disrupted = self.disrupted + unit.disrupts
            for pod in unit.pods:
                self.evicted[pod.uid] = unit
                change = self.changes.get(pod.node, _NO_CHANGE)
                self.changes[pod.node] = replace(change, evicted=(*change.evicted, pod))

    def spare(self, unit: Unit) -> list[Member]:
        """Takes back an eviction, and every place on its nodes. Returns the members that had those."""
        self.disrupted = self.disrupted - unit.disrupts
        for pod in unit.pods:
            del self.evicted[pod.uid]
        displaced = []
        for node in dict.fromkeys(pod.node for pod in unit.pods):
            change = self.changes[node]
            self.changes[node] = Change(tuple(pod for pod in change.evicted if pod.uid in self.evicted))
            displaced += [self.placed.pop(place.member.pod.uid).member for place in change.placed]
        return displaced

    def place(self, place: Place) -> None:
        change = self.changes.get(place.node, _NO_CHANGE)
        self.changes[place.node] = replace(change, placed=(*change.placed, place))
        self.placed[place.member.pod.uid] = place

    def apply(self, snapshot: Snapshot, node: str) -> None:
        """Makes this trial's changes to the room of one node."""
        if change := self.changes.get(node):
            snapshot.remove_pods(node, change.evicted)
            cards = len(snapshot.room(node).cards)
            for place in change.placed:
                # A node can lose a card while a search pauses. The claim checks everything again.
                if all(position < cards for chosen in place.assignment for position in chosen):
                    snapshot.add_pod(place.member.pod.demand, node, place.assignment)

    def within_quota(self, pod: PodInfo) -> Demand:
        """The demand beside those placed so far. Victims count until they are gone: nobody is evicted for quota."""
        if pod.namespace not in self._ledger.quotas.caps:
            return pod.demand
        snapshot = self._ledger.snapshot(pod.uid)
        for place in self.placed.values():
            snapshot.count(place.member.pod, place.granted, 1)
        return snapshot.within_quota(pod)

    def _new_unit(self, pod: PodInfo) -> Unit | None:
        pods = tuple(whole([pod], self._ledger))
        priority = max((each.priority for each in pods), default=self.priority)
        # The priority of a pod that could not be read is not known.
        if priority >= self.priority or any(p.uid in self._spared or (p.problem and not p.grants) for p in pods):
            return None
        if (gang := gang_of(pod, self._ledger)) and (gang == self._own or is_being_placed(gang, self._ledger)):
            return None
        taken = disruptions(pods, self._budgets)
        return None if taken is None else Unit(pods, priority, taken)

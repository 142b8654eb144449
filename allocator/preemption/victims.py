"""Whom to evict so that a pod fits on one node.

As in Kubernetes, a higher priority is touched only if all lower ones together are not enough. Then the fewest pods
win, and a gang counts for all its members, wherever they run.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from allocator.preemption.budgets import Budget as Budget
from allocator.preemption.budgets import are_allowed
from allocator.preemption.members import can_be_taken_back
from allocator.preemption.trial import Trial, Unit
from allocator.state.fit import STEPS_PER_NODE, Effort, eligible, fits
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.node_state import NodeState
from allocator.state.room import NodeRoom
from allocator.state.snapshot import Snapshot

# A pod this long past its grace period may never go, so nobody waits for its room.
STUCK_SECONDS = 30.0
# A pod that may take longer than this to go is awaited only as a last resort, and only if it is the weaker.
_PATIENCE_SECONDS = 300.0
# Sets of victims tried on one node, which takes some tens of milliseconds.
_TRIALS = 800
_NOBODY = -(2**32)


class Plan(NamedTuple):
    node: str
    # With every running member of each gang among them, on any node.
    victims: tuple[PodInfo, ...]
    # Terminating pods, and weaker pods' holds and claims: their room comes free with no eviction.
    leaving: tuple[PodInfo, ...]

    @property
    def harm(self) -> tuple[int, int, int]:
        priorities = [victim.priority for victim in self.victims]
        return max(priorities, default=_NOBODY), len(priorities), sum(priorities)


class Candidate:
    """One node, as a place for one preemptor. `room` is the node's room as that pod sees it.

    A `trial` has what the search has settled so far, and takes the place of `budgets` and `spared`.
    """

    def __init__(
        self,
        ledger: Ledger,
        preemptor: PodInfo,
        node: NodeState,
        room: NodeRoom,
        now: float,
        budgets: Sequence[Budget] = (),
        spared: Collection[str] = (),
        patient: bool = False,
        trial: Trial | None = None,
    ) -> None:
        self.name = node.info.name
        self._node = node
        self._demand = preemptor.demand
        self._trial = trial = trial or Trial(ledger, preemptor, budgets, spared)
        self._effort = Effort()
        self._trials = 0
        # Each with its pods on this node.
        self._evictable: dict[Unit, list[PodInfo]] = {}
        self.has_slow_leaver = False
        leaving = []
        for pod in node.tenants.values():
            weaker = pod.priority < trial.priority
            if not (pod.grants or trial.weighs_host) or pod.uid in trial.evicted:
                continue
            if pod.uid in ledger.reservations:
                if weaker and can_be_taken_back(pod, ledger):
                    leaving.append(pod)
            elif pod.ends_at is not None:
                slow = pod.ends_at > now + _PATIENCE_SECONDS
                self.has_slow_leaver |= slow and weaker
                if now < pod.ends_at + STUCK_SECONDS and (not slow or (weaker and patient)):
                    leaving.append(pod)
            elif weaker and (unit := trial.unit_of(pod)):
                self._evictable.setdefault(unit, []).append(pod)
        self._leaving = tuple(leaving)
        self._snapshot = ledger.snapshot().fork({self.name: room})
        self._snapshot.remove_pods(self.name, leaving)
        trial.apply(self._snapshot, self.name)

    def least_priority_touched(self) -> int | None:
        """The highest priority that must be evicted here, or None if no eviction would do."""
        return next((ceiling for ceiling, _ in self._sufficient_tiers()), None)

    def least_harm(self) -> tuple[int, int] | None:
        """A bound on the first two parts of any plan's harm, or None if there is no plan. Cheap, to rank nodes by."""
        for ceiling, units in self._sufficient_tiers():
            sizes = sorted({len(unit.pods) for unit in units})
            for size in sizes[:-1]:
                if self._fits(self._without(unit for unit in units if len(unit.pods) <= size)):
                    return ceiling, size
            return ceiling, max(sizes, default=0)
        return None

    def plan(self, favoured: Collection[str] = ()) -> Plan | None:
        """The least harmful set of victims that makes room. Between equals, the UIDs in `favoured` go first."""

        def harm(units: Sequence[Unit]) -> tuple[int, int, int]:
            pods = _pods_of(units)
            return len(pods), sum(pod.priority for pod in pods), sum(pod.uid not in favoured for pod in pods)

        def first_to_go(unit: Unit) -> tuple[int, int, int, bool]:
            freed = sum(grant.memory_mib for pod in self._evictable[unit] for grant in pod.grants)
            return len(unit.pods), -freed, unit.priority, unit.pods[0].uid not in favoured

        for _, units in self._sufficient_tiers():
            if not units:
                return Plan(self.name, (), self._leaving)
            units.sort(key=first_to_go)
            groups: list[list[Unit]] = []
            found: list[Sequence[Unit]] = []
            for group in self._by_cards(units):
                groups.append(group)
                found += filter(None, [self._spare_all_possible(group)])
            # Sparing the smallest first is best for memory on one card, but not always with cores or several cards.
            found += self._enough(groups, min(map(_count, found), default=_count(units)))
            if found:
                return Plan(self.name, _pods_of(min(found, key=harm)), self._leaving)
        return None

    def _sufficient_tiers(self) -> Iterator[tuple[int, list[Unit]]]:
        for ceiling in (_NOBODY, *sorted({unit.priority for unit in self._evictable})):
            units = [unit for unit in self._evictable if unit.priority <= ceiling]
            if self._fits(self._without(units)):
                yield ceiling, units

    def _by_cards(self, units: list[Unit]) -> Iterator[list[Unit]]:
        """The tenants of each set of cards that the pod might end up on, where removing them all is enough."""
        seen: set[tuple[Unit, ...]] = set()
        for cards in self._sets_of_cards(self._without(units).room(self.name)):
            self._trials += 1
            if self._trials > _TRIALS:
                break
            group = [u for u in units if any(g.uuid in cards for pod in self._evictable[u] for g in pod.grants)]
            if tuple(group) not in seen and self._fits(self._without(group)):
                seen.add(tuple(group))
                yield group
        if not seen or self._trial.weighs_host:
            yield units

    def _sets_of_cards(self, emptied: NodeRoom) -> Iterator[set[str]]:
        if request := self._demand.request:
            cards = zip(self._node.info.cards, emptied.cards, strict=True)
            uuids = [info.uuid for info, card in cards if eligible(card, request)]
            wanted = [container.share.cards for container in request.containers]
            for size in range(max(wanted), min(len(uuids), sum(wanted)) + 1):
                yield from map(set, combinations(uuids, size))

    def _spare_all_possible(self, cheapest_first: Sequence[Unit]) -> list[Unit]:
        """Victims of whom none can be spared. Empty if these are not enough."""
        victims = self._within_budgets(cheapest_first)
        snapshot = self._without(victims)
        if not self._fits(snapshot):
            return []
        needed: list[Unit] = []
        for unit in reversed(victims):
            for pod in self._evictable[unit]:
                snapshot.restore_pod(pod)
            if not self._fits(snapshot):
                snapshot.remove_pods(self.name, self._evictable[unit])
                needed.insert(0, unit)
        return needed

    def _enough(self, groups: Sequence[Sequence[Unit]], most: int) -> list[Sequence[Unit]]:
        """The smallest sets of up to `most` pods that are enough, as far as the trials reach."""
        found: list[Sequence[Unit]] = []
        size = 1
        while size <= min(most, max(map(len, groups), default=0)):
            for chosen in (chosen for group in groups for chosen in combinations(group, size)):
                if self._trials > _TRIALS:
                    return found
                if _count(chosen) > most:
                    self._trials += 1
                elif self._fits(self._without(chosen)) and len(self._within_budgets(chosen)) == size:
                    found.append(chosen)
                    most = _count(chosen)
            size += 1
        return found

    def _within_budgets(self, units: Sequence[Unit]) -> list[Unit]:
        taken: Counter[Budget] = self._trial.disrupted
        allowed = []
        for unit in units:
            if not unit.disrupts:
                allowed.append(unit)
            elif are_allowed(taken + unit.disrupts):
                taken = taken + unit.disrupts
                allowed.append(unit)
        return allowed

    def _without(self, units: Iterable[Unit]) -> Snapshot:
        snapshot = self._snapshot.fork()
        snapshot.remove_pods(self.name, (pod for unit in units for pod in self._evictable[unit]))
        return snapshot

    def _fits(self, snapshot: Snapshot) -> bool:
        self._trials += 1
        if self._trial.weighs_host and not snapshot.has_host_room(self._demand, self.name):
            return False
        # A pod too intricate to fit within the node's steps evicts nobody here.
        return self._effort.steps < 2 * STEPS_PER_NODE and fits(self._demand, snapshot.room(self.name), self._effort)


def _pods_of(units: Iterable[Unit]) -> tuple[PodInfo, ...]:
    return tuple(pod for unit in units for pod in unit.pods)


def _count(units: Iterable[Unit]) -> int:
    return sum(len(unit.pods) for unit in units)

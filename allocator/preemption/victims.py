"""Whom to evict from one node so that a pod fits.

As in Kubernetes, a higher priority is touched only if all lower ones together are not enough. Then the fewest win.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import orjson

from allocator.state.fit import STEPS_PER_NODE, Effort, eligible, fits
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.node_state import NodeState
from allocator.state.predicates import labels_match
from allocator.state.room import NodeRoom
from allocator.state.snapshot import Snapshot
from gpuslice.core.rawjson import Json

# A pod this long past its grace period may never go, so nobody waits for its room.
STUCK_SECONDS = 30.0
# A pod that may take longer than this to go is awaited only as a last resort, and only if it is the weaker.
_PATIENCE_SECONDS = 300.0
# Sets of victims tried on one node, which takes some tens of milliseconds.
_TRIALS = 800
_NOBODY = -(2**32)


@dataclass(frozen=True, eq=False)
class Budget:
    """A PodDisruptionBudget, or other pods that must stay."""

    # None for every namespace.
    namespace: str | None
    selector: Json | None
    allowed: int
    # The Eviction API ignores disruption budgets for a pod that has not started.
    covers_pending: bool = True
    name: str = ""

    def covers(self, pod: PodInfo) -> bool:
        if pod.pending and not self.covers_pending:
            return False
        return self.namespace in (None, pod.namespace) and labels_match(self.selector, orjson.loads(pod.labels))


class Plan(NamedTuple):
    node: str
    victims: tuple[PodInfo, ...]
    # Terminating pods, and weaker pods' holds and claims: their room comes free with no eviction.
    leaving: tuple[PodInfo, ...]

    @property
    def harm(self) -> tuple[int, int, int]:
        priorities = [victim.priority for victim in self.victims]
        return max(priorities, default=_NOBODY), len(priorities), sum(priorities)


class Candidate:
    """One node, as a place for one preemptor. `room` is the node's room as that pod sees it."""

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
    ) -> None:
        self.name = node.info.name
        self._node = node
        self._demand = preemptor.demand
        self._effort = Effort()
        self._trials = 0
        self._budgets: dict[str, Budget] = {}
        self._evictable: list[PodInfo] = []
        self.has_slow_leaver = False
        leaving = []
        for pod in node.tenants.values():
            weaker = pod.priority < preemptor.priority
            if not pod.grants:
                continue
            if pod.uid in ledger.reservations:
                if weaker and ledger.is_unsent(pod.uid):
                    leaving.append(pod)
            elif pod.ends_at is not None:
                slow = pod.ends_at > now + _PATIENCE_SECONDS
                self.has_slow_leaver |= slow and weaker
                if now < pod.ends_at + STUCK_SECONDS and (not slow or (weaker and patient)):
                    leaving.append(pod)
            elif weaker and pod.uid not in spared:
                covering = [budget for budget in budgets if budget.covers(pod)]
                # The Eviction API refuses a pod that two budgets cover.
                if not covering or (len(covering) == 1 and covering[0].allowed > 0):
                    self._evictable.append(pod)
                    self._budgets.update((pod.uid, budget) for budget in covering)
        self._leaving = tuple(leaving)
        self._snapshot = ledger.snapshot().fork({self.name: room})
        self._snapshot.remove_pods(self.name, leaving)

    def least_priority_touched(self) -> int | None:
        """The highest priority that must be evicted here, or None if no eviction would do. Cheap, to rank nodes by."""
        return next((ceiling for ceiling, _ in self._sufficient_tiers()), None)

    def plan(self, favoured: Collection[str] = ()) -> Plan | None:
        """The least harmful set of victims that makes room. Between equals, the UIDs in `favoured` go first."""

        def harm(victims: Sequence[PodInfo]) -> tuple[int, int, int]:
            return len(victims), sum(v.priority for v in victims), sum(v.uid not in favoured for v in victims)

        for _, pods in self._sufficient_tiers():
            if not pods:
                return Plan(self.name, (), self._leaving)
            pods.sort(key=lambda p: (-sum(g.memory_mib for g in p.grants), p.priority, p.uid not in favoured))
            groups: list[list[PodInfo]] = []
            found: list[Sequence[PodInfo]] = []
            for group in self._by_cards(pods):
                groups.append(group)
                found += filter(None, [self._spare_all_possible(group)])
            # Sparing the smallest first is best for memory on one card, but not always with cores or several cards.
            found += self._enough(groups, min(map(len, found), default=len(pods)))
            if found:
                return Plan(self.name, tuple(min(found, key=harm)), self._leaving)
        return None

    def _sufficient_tiers(self) -> Iterator[tuple[int, list[PodInfo]]]:
        for ceiling in (_NOBODY, *sorted({pod.priority for pod in self._evictable})):
            pods = [pod for pod in self._evictable if pod.priority <= ceiling]
            if self._fits(self._without(pods)):
                yield ceiling, pods

    def _by_cards(self, pods: list[PodInfo]) -> Iterator[list[PodInfo]]:
        """The tenants of each set of cards that the pod might end up on, where removing them all is enough."""
        request = self._demand.request
        if request is None:
            return
        emptied = zip(self._node.info.cards, self._without(pods).room(self.name).cards, strict=True)
        uuids = [info.uuid for info, card in emptied if eligible(card, request)]
        wanted = [container.share.cards for container in request.containers]
        sizes = range(max(wanted), min(len(uuids), sum(wanted)) + 1)
        seen: set[tuple[str, ...]] = set()
        for cards in (set(chosen) for size in sizes for chosen in combinations(uuids, size)):
            self._trials += 1
            if self._trials > _TRIALS:
                break
            group = [pod for pod in pods if any(grant.uuid in cards for grant in pod.grants)]
            key = tuple(pod.uid for pod in group)
            if key not in seen and self._fits(self._without(group)):
                seen.add(key)
                yield group
        if not seen:
            yield pods

    def _spare_all_possible(self, largest_first: Sequence[PodInfo]) -> list[PodInfo]:
        """Victims of whom none can be spared. Empty if these pods are not enough."""
        victims = self._within_budgets(largest_first)
        trial = self._without(victims)
        if not self._fits(trial):
            return []
        needed: list[PodInfo] = []
        for pod in reversed(victims):
            trial.restore_pod(pod)
            if not self._fits(trial):
                trial.remove_pods(self.name, [pod])
                needed.insert(0, pod)
        return needed

    def _enough(self, groups: Sequence[Sequence[PodInfo]], most: int) -> list[Sequence[PodInfo]]:
        """The smallest sets of up to `most` pods that are enough, as far as the trials reach."""
        found: list[Sequence[PodInfo]] = []
        for size in range(1, most + 1):
            for chosen in (chosen for group in groups for chosen in combinations(group, size)):
                if self._trials > _TRIALS:
                    return found
                if self._fits(self._without(chosen)) and len(self._within_budgets(chosen)) == size:
                    found.append(chosen)
            if found:
                break
        return found

    def _within_budgets(self, pods: Sequence[PodInfo]) -> list[PodInfo]:
        left = {budget: budget.allowed for budget in self._budgets.values()}
        allowed = []
        for pod in pods:
            if (budget := self._budgets.get(pod.uid)) is not None:
                left[budget] -= 1
                if left[budget] < 0:
                    continue
            allowed.append(pod)
        return allowed

    def _without(self, pods: Sequence[PodInfo]) -> Snapshot:
        trial = self._snapshot.fork()
        trial.remove_pods(self.name, pods)
        return trial

    def _fits(self, trial: Snapshot) -> bool:
        self._trials += 1
        # A pod too intricate to fit within the node's steps evicts nobody here.
        return self._effort.steps < 2 * STEPS_PER_NODE and fits(self._demand, trial.room(self.name), self._effort)

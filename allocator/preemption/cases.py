"""Says who needs room made, and on which nodes: a lone pod, or the members that a gang needs."""

import time
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import orjson

from allocator.gangs.planning import Member
from allocator.gangs.unplaced import UnplacedGang, UnplacedGangs
from allocator.preemption.budgets import Budget
from allocator.preemption.planning import companions
from allocator.scheduling.rejections import shared_set
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.gang import Convention, Gang
from gpuslice.core.rawjson import mapping

# kube-scheduler's list of nodes where a lone pod can run goes stale. An older one could evict in vain.
_STALE_SECONDS = 5.0
# kube-scheduler can propose before the watch has shown the member, and may not do so again for five minutes.
_KEEP_UNSEEN_SECONDS = 60.0
_NO_NODES = frozenset[str]()


@dataclass(slots=True)
class Case:
    """Pods that need room all together."""

    members: Sequence[Member]
    companions: list[Budget]
    favoured: Collection[str] = ()
    # None for a lone pod.
    gang: Gang | None = None
    opened: float = field(default_factory=time.monotonic)

    @property
    def pod(self) -> PodInfo:
        """The one that Events name."""
        return self.members[0].pod

    @property
    def question(self) -> Hashable:
        """What the search depends on. The pods of one workload share it, so they rest together."""
        pod = self.pod
        return self.gang or (self.members[0].kind, pod.priority, pod.uid if self.companions else None)

    def is_stale(self, now: float) -> bool:
        """Never a gang's, whose nodes are worked out again as the cluster changes."""
        return self.gang is None and now - self.opened > _STALE_SECONDS

    def allows(self, placed: Sequence[Member]) -> bool:
        """Whether these are its members, each on nodes that it may use."""
        nodes = {member.pod.uid: member.nodes for member in self.members}
        return len(placed) == len(nodes) and all(m.nodes <= nodes.get(m.pod.uid, _NO_NODES) for m in placed)


class GangCases:
    """The case of each gang that does not fit, and may preempt."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.unplaced = UnplacedGangs()
        # By a member's UID: the nodes where kube-scheduler would pass it once weaker pods had gone.
        self._proposed: dict[str, frozenset[str]] = {}
        self._proposed_at: dict[str, float] = {}
        self._known: dict[Gang, tuple[UnplacedGang, Case | None]] = {}

    def note_proposed(self, member: PodInfo, nodes: frozenset[str]) -> None:
        if member.gang and self._proposed.get(member.uid) != nodes:
            self._proposed[member.uid], self._proposed_at[member.uid] = nodes, time.monotonic()
            self._known.pop(member.gang, None)

    def current(self) -> list[Case]:
        for uid in [uid for uid in self._proposed if not self._may_be_waiting(uid)]:
            del self._proposed[uid], self._proposed_at[uid]
        self._known = {gang: known for gang, known in self._known.items() if gang in self.unplaced.gangs}
        return list(filter(None, map(self.of, self.unplaced.gangs)))

    def of(self, gang: Gang) -> Case | None:
        if (unplaced := self.unplaced.gangs.get(gang)) is None:
            return None
        if gang not in self._known or self._known[gang][0] is not unplaced:
            self._known[gang] = unplaced, self._case(unplaced)
        return self._known[gang][1]

    def _may_be_waiting(self, uid: str) -> bool:
        state = self._ledger.gangs.of(uid)
        return uid in state.waiting if state else time.monotonic() - self._proposed_at[uid] < _KEEP_UNSEEN_SECONDS

    def _case(self, unplaced: UnplacedGang) -> Case | None:
        state = self._ledger.gangs.states.get(unplaced.gang)
        if state is None or unplaced.for_quota or not (unplaced.may_preempt and self._ledger.settings.preemption):
            return None
        members = [member for member in self._passed(unplaced) if member.nodes][: unplaced.needed]
        if len(members) < unplaced.needed:
            return None
        priority = min(pod.priority for pod in (*state.running, *(member.pod for member in members)))
        specs = (state.waiting[member.pod.uid].spec for member in members if member.pod.uid in state.waiting)
        distinct = {orjson.dumps(mapping(spec, "affinity")): spec for spec in specs}
        beside = [budget for spec in distinct.values() for budget in companions(spec, unplaced.gang.namespace)]
        return Case([m._replace(pod=replace(m.pod, priority=priority)) for m in members], beside, gang=unplaced.gang)

    def _passed(self, unplaced: UnplacedGang) -> list[Member]:
        """The members, on the nodes that kube-scheduler has passed or proposed: only it weighs volumes."""
        seen = {
            member.pod.uid: (unplaced.offered.get(member.pod.uid), self._proposed.get(member.pod.uid))
            for member in unplaced.members
        }
        # Its own trial of a group ends at the first member that fails, so that one speaks for the rest.
        first = next(filter(any, seen.values()), ()) if unplaced.gang.convention is Convention.KUBERNETES else ()

        @cache
        def within(nodes: frozenset[str], *lists: frozenset[str] | None) -> frozenset[str]:
            return shared_set(nodes & _NO_NODES.union(*filter(None, lists)))

        return [
            m if m.rules.follows else m._replace(nodes=within(m.nodes, *(own if any(own) else first)))
            for m, own in zip(unplaced.members, seen.values(), strict=True)
        ]

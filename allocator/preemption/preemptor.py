"""Makes room for a pod or a gang of higher priority. kube-scheduler cannot, because it does not see cards."""

import asyncio
import logging
import time
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import compress
from typing import NamedTuple

from allocator.binding.leadership import Leadership
from allocator.gangs.planning import Member
from allocator.gangs.unplaced import UnplacedGangs
from allocator.preemption.backoff import Backoff
from allocator.preemption.budgets import Budget, disruptions
from allocator.preemption.cases import Case, GangCases
from allocator.preemption.claims import Claims
from allocator.preemption.eviction import Evictor, for_each
from allocator.preemption.members import are_whole, can_be_taken_back, units_of, waits_for_gang
from allocator.preemption.planning import companions, may_preempt, outranks_any, worth_asking_about
from allocator.preemption.search import Evictions, find_evictions
from allocator.preemption.whole import WholeEvictions
from allocator.scheduling.placer import Placer
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.objects import Pod

log = logging.getLogger(__name__)

_REPLANS = 3
_REST_SECONDS = 1.0
_BUDGET_REST_SECONDS = 10.0


class _Outcome(Enum):
    SETTLED = auto()
    # No eviction would help until the ledger changes.
    NO_PLAN = auto()
    # The API server stands in the way, which can end with no change to the ledger.
    REFUSED = auto()


class _Rest(NamedTuple):
    until: float
    while_version: int | None
    # A gang is searched for again once its members or their nodes have changed.
    case: Case | None = None


class Preemptor:
    def __init__(
        self, evictor: Evictor, ledger: Ledger, placer: Placer, waiting: UnschedulablePods, leadership: Leadership
    ) -> None:
        self.evictor = evictor
        self.claims = Claims(ledger, placer, waiting)
        self.whole = WholeEvictions(evictor, ledger, leadership)
        self._ledger = ledger
        self._placer = placer
        self._waiting = waiting
        self._leadership = leadership
        self._backoff = Backoff(ledger)
        self._gangs = GangCases(ledger)
        # Of lone pods, by UID.
        self._cases: dict[str, Case] = {}
        self._rests: dict[Hashable, _Rest] = {}
        self._opened = asyncio.Event()

    def consider(self, pod: Pod, facts: PodInfo, nodes: frozenset[str], favoured: Collection[str] = ()) -> None:
        """Queues a search for victims, for a pod that has no GPU room on the nodes where it could otherwise run."""
        allowed = may_preempt(facts.priority, pod["spec"].get("preemptionPolicy"), self._ledger)
        if facts.demand.request and allowed and not waits_for_gang(facts, self._ledger):
            self._cases[facts.uid] = Case([Member(facts, nodes)], companions(pod["spec"], facts.namespace), favoured)
            self._opened.set()

    def follow(self, unplaced: UnplacedGangs) -> None:
        """Makes room for those gangs from now on."""
        self._gangs.unplaced = unplaced
        unplaced.on_unplaced.append(lambda _: self._opened.set())

    def note_proposed(self, member: PodInfo, nodes: frozenset[str]) -> None:
        """Records where kube-scheduler would have evicted for a gang's member. The gang may evict there."""
        self._gangs.note_proposed(member, nodes)
        self._opened.set()

    def claim(self, pod: PodInfo, node: str, gone: Sequence[PodInfo]) -> bool:
        """Reserves the room that the pod will have once those tenants have gone, if it has any."""
        return self.claims.take([Member(pod, frozenset([node]))], gone, None)

    async def already_gone(self, preemptor: PodInfo, nodes: Iterable[str]) -> list[PodInfo]:
        """Terminating GPU pods there that have ended, which kube-scheduler can see before the ledger does.

        It asks only once for that event, and no nudge wakes a pod that it refused for CPU, so a veto must not be stale.
        """
        states = (self._ledger.nodes[name] for name in nodes if name in self._ledger.nodes)
        leaving = [pod for state in states for pod in state.terminating_gpu_pods()]
        leaving = worth_asking_about(leaving, self.claims.awaited_by(preemptor.uid), time.time())
        gone = await asyncio.gather(*map(self.evictor.is_gone, leaving))
        return list(compress(leaving, gone))

    async def explain_veto(self, pod: PodInfo, reason: str) -> None:
        await self.evictor.tell_vetoed(pod, reason)

    def keep_claims(self) -> None:
        """Extends each claim while the pods that it counts on terminate, and wakes the pod of one that has lapsed."""
        now = time.monotonic()
        for members in self.claims.keep(now):
            self._backoff.strike([member.pod for member in members], now)
            self._opened.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.whole.run())
            tasks.create_task(self._claim_again())
            while True:
                self._opened.clear()
                if not await self.step():
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_REST_SECONDS):
                            await self._opened.wait()
                    # A burst of refusals is then looked over once.
                    await asyncio.sleep(0.02)

    async def _claim_again(self) -> None:
        """Takes back the room that a gang's failed attempt gives up, before any other pod is woken for it."""
        freed = asyncio.Event()
        self._ledger.on_room_freed.append(lambda _: freed.set())
        while await freed.wait():
            if self.claims.has_gang:
                self.keep_claims()
            freed.clear()

    async def step(self) -> bool:
        """Deals with the most urgent case. False if none is due."""
        for pod, seconds in self._backoff.news():
            await self.evictor.tell_unused(pod, seconds)
        if (case := self._next_case()) is None:
            return False
        started, version = time.monotonic(), self._ledger.tenancy_version
        try:
            outcome = await self._preempt(case)
        except GpusliceError as error:
            log.warning("could not make room for %s: %s", case.pod.key, error)
            outcome = _Outcome.REFUSED
        now = time.monotonic()
        if outcome is _Outcome.NO_PLAN:
            # Resting in proportion keeps a hopeless pod in a large cluster from taking the CPU.
            self._rests[case.question] = _Rest(now + max(_REST_SECONDS, 20 * (now - started)), version, case)
        elif outcome is _Outcome.REFUSED:
            self._rests[case.question] = _Rest(now + _BUDGET_REST_SECONDS, None)
        elif case.gang:
            self._rests[case.question] = _Rest(now + _REST_SECONDS, None)
        elif self._cases.get(case.pod.uid) is case:
            del self._cases[case.pod.uid]
        return True

    def _next_case(self) -> Case | None:
        now = time.monotonic()
        self._cases = {uid: case for uid, case in self._cases.items() if self._is_open(case)}
        self._rests = {q: rest for q, rest in self._rests.items() if now < rest.until or self._is_unchanged(rest)}
        cases = (*self._cases.values(), *filter(self._is_open, self._gangs.current()))
        due = (case for case in cases if case.question not in self._rests and self._backoff.allows(case.gang, now))
        # Fresh cases first: a stale one only ends in a nudge, and must not age the others.
        return max(due, key=lambda c: (c.pod.priority, not c.is_stale(now), -c.pod.created), default=None)

    def _is_unchanged(self, rest: _Rest) -> bool:
        is_same_case = not (rest.case and rest.case.gang) or self._gangs.of(rest.case.gang) is rest.case
        return rest.while_version == self._ledger.tenancy_version and is_same_case

    def _is_open(self, case: Case) -> bool:
        ledger, uids = self._ledger, [member.pod.uid for member in case.members]
        if self._leadership.term is None or any(uid in ledger.bound or uid in ledger.reservations for uid in uids):
            return False
        if case.gang:
            return self._gangs.of(case.gang) is not None and uids[0] not in self.claims
        return uids[0] in self._waiting.waiters and not waits_for_gang(case.pod, ledger)

    async def _preempt(self, case: Case) -> _Outcome:
        stale = case.is_stale(time.monotonic())
        if (case.gang and not outranks_any(case.pod.priority, self._ledger)) or not (plan := await self._search(case)):
            return _Outcome.NO_PLAN
        if self._is_kept_out(case, plan):
            return _Outcome.NO_PLAN
        budgets = await self.evictor.budgets() if plan.victims else []
        spared: set[str] = set()
        for _ in range(_REPLANS):
            if spared or disruptions(plan.victims, budgets) != {}:
                plan = await self._search(case, budgets, spared)
            if plan is None:
                break
            # Nobody goes until the API server has agreed to every one of them.
            refused = await self.refusals(plan.victims, budgets, case.companions)
            if not all(await for_each([member.pod for member in case.members], self.evictor.still_waits)):
                self._waiting.remove(case.pod.uid)
                return _Outcome.SETTLED
            if not self._is_open(case):
                return _Outcome.SETTLED
            if refused:
                spared.update(refused)
            elif stale:
                self._waiting.retry_in(case.pod, 0)
                return _Outcome.SETTLED
            elif self._claim(case, plan):
                return await self._carry_out(case.pod, plan)
            else:
                return _Outcome.NO_PLAN
        await self.evictor.tell_blocked(case.pod)
        return _Outcome.REFUSED

    async def refusals(
        self, victims: Sequence[PodInfo], budgets: Sequence[Budget], needed: Sequence[Budget] = ()
    ) -> list[str]:
        """The UIDs of victims that must stay. Dry runs alone do not tell: each can pass where their sum does not."""
        current = await for_each(victims, self.evictor.as_budgets_see) if budgets or needed else victims
        exceeded = [budget for budget in budgets if sum(map(budget.covers, current)) > budget.allowed]
        guarded = [pod.uid for pod in current if any(each.covers(pod) for each in (*exceeded, *needed))]
        if guarded:
            return guarded
        agreed = await for_each(victims, self.evictor.would_evict)
        return [victim.uid for victim, would in zip(victims, agreed, strict=True) if not would]

    async def _search(
        self, case: Case, budgets: Sequence[Budget] = (), spared: Collection[str] = ()
    ) -> Evictions | None:
        limits, host = [*budgets, *case.companions], case.gang is not None
        search = find_evictions(
            case.members, self._ledger, self._placer, limits, spared, case.favoured, weighs_host=host
        )
        while True:
            with confined("a pod in the search"):
                try:
                    next(search)
                except StopIteration as end:
                    found: Evictions | None = end.value
                    return found
            await asyncio.sleep(0)

    def _is_kept_out(self, case: Case, plan: Evictions) -> bool:
        """Whether the plan evicts nobody, and only takes room that is saved for another. Then the members wait."""
        if plan.victims or not any(self._ledger.saved_from(member.pod) for member in case.members):
            return False
        return self.claims.places(plan.members, plan.leaving, case.gang, takes_saved=False) is None

    def _claim(self, case: Case, plan: Evictions) -> bool:
        ledger = self._ledger
        if self._is_kept_out(case, plan):
            return False
        current = self._gangs.of(case.gang) if case.gang else case
        if not (current and current.allows(plan.members) and are_whole(plan.victims, ledger)):
            return False
        # A hold may have become a Binding since the plan.
        leaving = [pod for pod in plan.leaving if pod.ends_at is not None or can_be_taken_back(pod, ledger)]
        return self.claims.take(plan.members, [*plan.victims, *leaving], case.gang)

    async def _carry_out(self, pod: PodInfo, plan: Evictions) -> _Outcome:
        for unit in units_of(plan.victims, self._ledger):
            if not self.claims.stands(pod.uid) or self._leadership.term is None:
                # A member was deleted, they found room elsewhere or lost their quota, or it is another replica's now.
                return _Outcome.SETTLED
            evicted = False
            try:
                evicted = are_whole(unit, self._ledger) and await self.whole.evict(unit, pod)
            finally:
                if not evicted:
                    self.claims.drop(pod.uid)
            if not evicted:
                return _Outcome.REFUSED
        if plan.victims:
            await self.evictor.tell_preemptor(pod, plan)
        return _Outcome.SETTLED

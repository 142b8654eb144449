"""Makes room for a pod of higher priority. kube-scheduler cannot, because it does not see cards."""

import asyncio
import logging
import time
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import compress
from typing import NamedTuple

from allocator.binding.leadership import Leadership
from allocator.preemption.eviction import Evictor
from allocator.preemption.planning import companions, may_preempt, plans, worth_asking_about
from allocator.preemption.victims import STUCK_SECONDS, Budget, Plan
from allocator.scheduling.placer import Placer, Unfinished
from allocator.scheduling.uncharged import has_lost_quota, why_uncovered
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.reservation import Stage
from gpuslice.core.objects import Pod
from gpuslice.kube.errors import KubeError

log = logging.getLogger(__name__)

_REPLANS = 3
_REST_SECONDS = 1.0
_BUDGET_REST_SECONDS = 10.0
# kube-scheduler's list of nodes where the pod can run goes stale. An older one could evict in vain.
_STALE_SECONDS = 5.0


@dataclass(slots=True)
class _Case:
    pod: PodInfo
    nodes: frozenset[str]
    favoured: Collection[str]
    companions: list[Budget]
    opened: float

    @property
    def question(self) -> Hashable:
        """What the search depends on. The pods of one workload share it, so they rest together."""
        pod = self.pod
        return pod.demand, pod.priority, pod.namespace, pod.scope, self.nodes, pod.uid if self.companions else None


class _Outcome(Enum):
    SETTLED = auto()
    # No eviction would help until the ledger changes.
    NO_PLAN = auto()
    # The API server stands in the way, which can end with no change to the ledger.
    REFUSED = auto()


class _Rest(NamedTuple):
    until: float
    while_version: int | None


class Preemptor:
    def __init__(
        self, evictor: Evictor, ledger: Ledger, placer: Placer, waiting: UnschedulablePods, leadership: Leadership
    ) -> None:
        self._evictor = evictor
        self._ledger = ledger
        self._placer = placer
        self._waiting = waiting
        self._leadership = leadership
        self._cases: dict[str, _Case] = {}
        self._rests: dict[Hashable, _Rest] = {}
        # For each claim, the UIDs whose room it counts on.
        self._awaited: dict[str, list[str]] = {}
        self._opened = asyncio.Event()

    def consider(self, pod: Pod, facts: PodInfo, nodes: frozenset[str], favoured: Collection[str] = ()) -> None:
        """Queues a search for victims, for a pod that has no GPU room on the nodes where it could otherwise run."""
        if facts.demand.request and may_preempt(facts.priority, pod["spec"].get("preemptionPolicy"), self._ledger):
            self._cases[facts.uid] = _Case(
                facts, nodes, favoured, companions(pod["spec"], facts.namespace), time.monotonic()
            )
            self._opened.set()

    def claim(self, pod: PodInfo, node: str, gone: Sequence[PodInfo]) -> bool:
        """Reserves the room that the pod will have once those tenants have gone, if it has any."""
        ledger = self._ledger
        if pod.uid in ledger.bound or node not in ledger.rooms or why_uncovered(pod, ledger):
            return False
        state = ledger.nodes[node]
        gone = [state.tenants[uid] for uid in {other.uid for other in gone} if uid in state.tenants]
        snapshot = ledger.snapshot(pod.uid)
        # Before the tenants go: nobody is evicted for quota, even within a namespace.
        demand = snapshot.within_quota(pod)
        snapshot.remove_pods(node, gone)
        try:
            placement = self._placer.best(demand, [node], snapshot)
        except Unfinished:
            placement = None
        if placement is None:
            return False
        ledger.release(pod.uid)
        reservation = ledger.reserve(pod, node, placement.assignment, Stage.CLAIMED, time.monotonic() + STUCK_SECONDS)
        self._awaited[pod.uid] = [other.uid for other in gone]
        ours = {grant.uuid for grant in reservation.pod.grants}
        for other in gone:
            if ledger.is_unsent(other.uid) and any(grant.uuid in ours for grant in other.grants):
                ledger.release(other.uid)
                self._waiting.retry_in(other, 0)
        return True

    async def already_gone(self, preemptor: PodInfo, nodes: Iterable[str]) -> list[PodInfo]:
        """Terminating GPU pods there that have ended, which kube-scheduler can see before the ledger does.

        It asks only once for that event, and no nudge wakes a pod that it refused for CPU, so a veto must not be stale.
        """
        states = (self._ledger.nodes[name] for name in nodes if name in self._ledger.nodes)
        leaving = [pod for state in states for pod in state.terminating_gpu_pods()]
        leaving = worth_asking_about(leaving, self._awaited.get(preemptor.uid, ()), time.time())
        gone = await asyncio.gather(*map(self._evictor.is_gone, leaving))
        return list(compress(leaving, gone))

    async def explain_veto(self, pod: PodInfo, reason: str) -> None:
        await self._evictor.tell_vetoed(pod, reason)

    def keep_claims(self) -> None:
        """Extends each claim while the pods that it counts on terminate, and wakes the pod of one that has lapsed."""
        now, unix_now, ledger = time.monotonic(), time.time(), self._ledger
        for uid, awaited in list(self._awaited.items()):
            claim = ledger.reservations.get(uid)
            if claim is None or claim.stage is not Stage.CLAIMED:
                del self._awaited[uid]
            elif has_lost_quota(claim, ledger):
                ledger.release(uid)
                self._waiting.retry_in(claim.pod, 0)
            elif any(unix_now < (ledger.bound[other].ends_at or 0) for other in awaited if other in ledger.bound):
                ledger.extend(claim, now + STUCK_SECONDS)
            elif claim.expires <= now:
                self._waiting.retry_in(claim.pod, 0)

    async def run(self) -> None:
        while True:
            self._opened.clear()
            if (case := self._next_case()) is None:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_REST_SECONDS):
                        await self._opened.wait()
                # A burst of refusals is then looked over once.
                await asyncio.sleep(0.02)
                continue
            started, version = time.monotonic(), self._ledger.tenancy_version
            try:
                outcome = await self._preempt(case)
            except KubeError as error:
                log.warning("could not make room for %s: %s", case.pod.key, error)
                outcome = _Outcome.REFUSED
            now = time.monotonic()
            if outcome is _Outcome.NO_PLAN:
                # Resting in proportion keeps a hopeless pod in a large cluster from taking the CPU.
                self._rests[case.question] = _Rest(now + max(_REST_SECONDS, 20 * (now - started)), version)
            elif outcome is _Outcome.REFUSED:
                self._rests[case.question] = _Rest(now + _BUDGET_REST_SECONDS, None)
            elif self._cases.get(case.pod.uid) is case:
                del self._cases[case.pod.uid]

    def _next_case(self) -> _Case | None:
        now, version = time.monotonic(), self._ledger.tenancy_version
        self._cases = {uid: case for uid, case in self._cases.items() if self._is_open(case)}
        self._rests = {q: rest for q, rest in self._rests.items() if now < rest.until or rest.while_version == version}
        due = (case for case in self._cases.values() if case.question not in self._rests)
        # Fresh cases first: a stale one only ends in a nudge, and must not age the others.
        return max(due, key=lambda c: (c.pod.priority, now - c.opened <= _STALE_SECONDS, -c.pod.created), default=None)

    def _is_open(self, case: _Case) -> bool:
        uid = case.pod.uid
        unplaced = uid not in self._ledger.bound and uid not in self._ledger.reservations
        return unplaced and uid in self._waiting.waiters and self._leadership.term is not None

    def _is_leaving(self, pod: PodInfo) -> bool:
        """Whether the pod's room comes free with no eviction. A hold may have become a Binding since the plan."""
        return pod.ends_at is not None or self._ledger.is_unsent(pod.uid)

    async def _preempt(self, case: _Case) -> _Outcome:
        stale = time.monotonic() - case.opened > _STALE_SECONDS
        if (plan := await self._best_plan(case)) is None:
            return _Outcome.NO_PLAN
        budgets = await self._evictor.budgets() if plan.victims else []
        spared: set[str] = set()
        for _ in range(_REPLANS):
            if spared or any(budget.covers(victim) for budget in budgets for victim in plan.victims):
                plan = await self._best_plan(case, budgets, spared)
            if plan is None:
                break
            # Nobody goes until the API server has agreed to every one of them.
            refused = [victim.uid for victim in plan.victims if not await self._evictor.would_evict(victim)]
            if not await self._evictor.still_waits(case.pod):
                self._waiting.remove(case.pod.uid)
            if not self._is_open(case):
                return _Outcome.SETTLED
            if refused:
                spared.update(refused)
            elif stale:
                self._waiting.retry_in(case.pod, 0)
                return _Outcome.SETTLED
            elif self.claim(case.pod, plan.node, [*plan.victims, *filter(self._is_leaving, plan.leaving)]):
                return await self._carry_out(case.pod, plan)
            else:
                return _Outcome.NO_PLAN
        await self._evictor.tell_blocked(case.pod)
        return _Outcome.REFUSED

    async def _best_plan(
        self, case: _Case, budgets: Sequence[Budget] = (), spared: Collection[str] = ()
    ) -> Plan | None:
        found = []
        budgets = [*budgets, *case.companions]
        for plan in plans(self._ledger, self._placer, case.pod, case.nodes, budgets, spared, case.favoured):
            if plan is not None:
                found.append(plan)
            await asyncio.sleep(0)
        return min(found, key=lambda plan: plan.harm, default=None)

    async def _carry_out(self, pod: PodInfo, plan: Plan) -> _Outcome:
        claim = self._ledger.reservations[pod.uid]
        for victim in plan.victims:
            if not self._ledger.holds(claim) or has_lost_quota(claim, self._ledger) or self._leadership.term is None:
                # The pod was deleted, found room elsewhere or lost its quota, or it is another replica's now.
                return _Outcome.SETTLED
            evicted = False
            try:
                evicted = await self._evictor.evict(victim, pod)
            finally:
                if not evicted and self._ledger.holds(claim):
                    self._ledger.release(pod.uid)
            if not evicted:
                return _Outcome.REFUSED
            # The next preemptor must count on this room, even before the watch reports the eviction.
            self._ledger.mark_terminating(victim.uid, time.time() + STUCK_SECONDS)
        if plan.victims:
            await self._evictor.tell_preemptor(pod, plan)
        return _Outcome.SETTLED

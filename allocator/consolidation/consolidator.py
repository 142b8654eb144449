"""Has the leader empty one node after another, through the mover, and say what it did and why a node stays."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from enum import StrEnum
from itertools import islice

from allocator import metrics
from allocator.autoscaling.grower import Grower
from allocator.consolidation.calls import Calls
from allocator.consolidation.choice import Cause, Round, Stays, Sweep, Waits
from allocator.consolidation.history import History
from allocator.gangs.unplaced import UnplacedGangs
from allocator.moving.mover import Busy, Mover
from allocator.moving.planning import Plan
from allocator.preemption.eviction import list_budgets
from allocator.query.listing import list_revisions
from allocator.scheduling.placer import Placer
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.ledger import Ledger
from allocator.state.pools import pool_of
from gpuslice.core.errors import RUN_DOCTOR, counted
from gpuslice.core.move_plan import Asker, Goal, GoalKind, MovePlan, Outcome, Stage
from gpuslice.core.names import Install
from gpuslice.core.stored import FormatError
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError, Refused
from gpuslice.kube.events import Subject, record_event

log = logging.getLogger(__name__)

# Admission shares the event loop.
_NODES_PER_TURN = 100
_EVENTS_PER_ROUND = 8
# The API server keeps an Event for an hour. A new cause is told sooner, but not at every change.
_RETELL_SECONDS, _INTERVALS_BETWEEN_EVENTS = 3000, 10


class Pause(StrEnum):
    """Why no node at all is being chosen."""

    PLAN = "plan_running"
    GROWING = "scaling_up"
    STOPPED = "after_stop"
    ERROR = "error"


class Consolidator:
    """`term` gives this replica's term as the leader, or None. Unless it is enabled, it does nothing."""

    def __init__(
        self,
        kube: Kube,
        install: Install,
        ledger: Ledger,
        placer: Placer,
        mover: Mover,
        grower: Grower,
        waiting: UnschedulablePods,
        gangs: UnplacedGangs,
        term: Callable[[], str | None],
    ) -> None:
        self._kube, self._install, self._ledger, self._placer, self._mover = kube, install, ledger, placer, mover
        self._waiting, self._gangs, self._grower, self._term = waiting, gangs, grower, term
        self._settings, self._calls = ledger.settings.consolidation, Calls(kube, install)
        self._sweep = Sweep(self._settings.interval_seconds)
        self._pause: Pause | None = None
        # By UID: the pool of each node, as of the last round.
        self._pools: dict[str, str] = {}
        # By name: why each node stays, and the last Event of each with its time.
        self._staying: dict[str, Stays] = {}
        self._told: dict[str, tuple[str, float]] = {}

    def refresh_gauges(self) -> None:
        leading = self._term() is not None
        causes = Counter(stays.cause for stays in self._staying.values())
        for cause in Cause:
            metrics.NODES_STAYING.labels(cause).set(causes[cause] * leading)
        for pause in Pause:
            metrics.CONSOLIDATION_PAUSED.labels(pause).set(leading and pause is self._pause)

    async def run(self) -> None:
        while self._settings.enabled:
            await asyncio.sleep(self._settings.interval_seconds)
            try:
                self._pause = None if self._term() is None else await self._step()
            except FormatError as error:
                self._pause, ours = Pause.ERROR, self._install
                fix = f"delete the one that has it, {ours.consolidation_config_map} or {ours.moves_config_map}"
                log.warning("consolidation cannot read a ConfigMap: %s; %s", error, fix)
            except KubeError as error:
                self._pause = Pause.ERROR
                log.warning("consolidation is held up: %s. %s", error, RUN_DOCTOR)

    async def _step(self) -> Pause | None:
        # 1. Bring the history up to date. A plan that an earlier leader began may have ended.
        history = await self._updated(await self._calls.read_history())
        if pause := self._why_paused(history):
            return pause
        # 2. Choose a node, and say why those before it stay.
        chosen = await self._choose(history)
        if not chosen:
            await self._explain()
            return None
        if (pause := self._why_paused(history)) or self._term() is None:
            return pause
        # 3. Enter the plan in the history, so that it counts whatever happens next, and carry it out.
        await self._carry_out(history, *chosen)
        await self._explain()
        return None

    def _why_paused(self, history: History) -> Pause | None:
        if history.running or self._mover.is_busy:
            return Pause.PLAN
        if self._grower.is_growing:
            return Pause.GROWING
        return Pause.STOPPED if history.waits_after_stop(self._settings, time.time()) else None

    async def _choose(self, history: History) -> tuple[str, Plan] | None:
        ledger = self._ledger
        look, names = Round(ledger, self._placer, history, self._waits(), time.time()), iter(list(ledger.rooms))
        while some := list(islice(names, _NODES_PER_TURN)):
            look.survey(some)
            await asyncio.sleep(0)
        candidates, context = look.candidates(), None
        self._staying = look.staying | {c.name: self._staying[c.name] for c in candidates if c.name in self._staying}
        for candidate in self._sweep.due(candidates, time.time()):
            name = candidate.name
            await asyncio.sleep(0)
            found: Plan | Stays | None = look.rule_out(name)
            if found is None:
                context = context or (
                    await self._calls.repelling(ledger),
                    await list_budgets(self._kube),
                    await list_revisions(self._kube),
                )
                repelling, budgets, revisions = context
                found = look.examine(name, repelling | await self._calls.pods_on(name), budgets, revisions)
            if isinstance(found, Plan):
                self._staying.pop(name, None)
                return name, found
            self._staying[name] = found
            self._sweep.passed.add(candidate)
        return None

    def _waits(self) -> Iterator[Waits]:
        yield from (Waits(each.pod.demand, each.nodes) for each in self._waiting.waiters.values() if not each.for_quota)
        for gang in (gang for gang in self._gangs.gangs.values() if not gang.for_quota):
            yield from (Waits(member.pod.demand, member.nodes) for member in gang.members)

    async def _carry_out(self, history: History, name: str, found: Plan) -> None:
        node = self._ledger.nodes[name].info
        pool = pool_of(node, self._ledger.settings)
        assert pool is not None
        plan = MovePlan.new(Asker.CONSOLIDATION, Goal(GoalKind.NODE, name), tuple(m.planned() for m in found.moves))
        started = history.starting(plan.id, node.uid, pool.name, len(plan.moves))
        await self._calls.write_history(started)
        message = f"Moving {counted(len(plan.moves), 'GPU pod')} to other nodes, so that this one can be removed"
        await self._tell(name, "Consolidating", f"{message} (plan {plan.id})")
        self._pause, refusal = Pause.PLAN, ""
        try:
            await self._mover.carry_out(plan)
        except (Busy, Refused) as error:
            refusal = f"it could not be stored: {error}"
        if self._term() is not None:
            await self._updated(started, refusal)

    async def _updated(self, history: History, refusal: str = "") -> History:
        """The history without the nodes that have gone, and with its plan ended if that is over. It is stored."""
        before, running, ending = history, history.running, None
        if running:
            stored = await self._calls.stored_plan()
            if stored is None or stored.plan.id != running.plan:
                # Without a refusal, nothing says how far it came.
                ending = (0, refusal) if refusal else (running.moves, "it has been withdrawn or replaced")
            elif stored.progress and stored.is_over:
                progress = stored.progress
                moved = sum(move.stage is not Stage.WAITING for move in progress.moves)
                ending = moved, "" if progress.outcome is Outcome.DONE else progress.reason or "it stopped"
        if ending:
            history = history.ending(time.time(), ending[0], done=not ending[1])
        nodes = {state.info.uid: state.info for state in self._ledger.nodes.values()}
        history = history.among(nodes, {pool for uid, pool in self._pools.items() if uid not in nodes})
        if history != before:
            await self._calls.write_history(history)
        settings, known = self._ledger.settings, self._pools
        self._pools = {uid: known[uid] for uid in known.keys() & nodes.keys()}
        self._pools |= {
            uid: pool.name for uid in nodes.keys() - known.keys() if (pool := pool_of(nodes[uid], settings))
        }
        if running and ending:
            await self._report(running.plan, nodes[running.node].name if running.node in nodes else "", *ending)
        return history

    async def _report(self, plan: str, node: str, moved: int, reason: str) -> None:
        (metrics.CONSOLIDATIONS_STOPPED if reason else metrics.CONSOLIDATIONS_DONE).inc()
        metrics.CONSOLIDATION_MOVES.inc(moved)
        if reason:
            await self._tell(node, "ConsolidationStopped", f"Plan {plan} stopped: {reason}", warning=True)
        else:
            message = f"Moved {counted(moved, 'GPU pod')} away, so an autoscaler can remove this node (plan {plan})"
            await self._tell(node, "Consolidated", message)

    async def _explain(self) -> None:
        now, soonest = time.monotonic(), _INTERVALS_BETWEEN_EVENTS * self._settings.interval_seconds
        told = self._told = {name: each for name, each in self._told.items() if now - each[1] < _RETELL_SECONDS}
        news = (
            (name, why)
            for name, (_, why) in self._staying.items()
            if why and (name not in told or (told[name][0] != why and now - told[name][1] > soonest))
        )
        for name, why in list(islice(news, _EVENTS_PER_ROUND)):
            told[name] = why, now
            await self._tell(name, "NotConsolidated", f"This node is not emptied: {why}")

    async def _tell(self, node: str, reason: str, message: str, *, warning: bool = False) -> None:
        if state := self._ledger.nodes.get(node):
            subject, component = Subject("Node", "", node, state.info.uid), self._ledger.settings.scheduler_name
            await record_event(self._kube, subject, reason, message, component=component, warning=warning)

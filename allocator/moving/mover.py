"""Follows the ConfigMap of moves, and has the leader carry out the plan in it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from allocator import metrics
from allocator.moving.emptying import Emptying
from allocator.moving.execution import POLL_SECONDS, Execution
from allocator.moving.record import Record
from allocator.moving.store import Store
from allocator.scheduling.placer import Placer
from allocator.scheduling.unschedulable import UnschedulablePods, Waiter
from allocator.state.ledger import Ledger
from gpuslice.core.errors import RUN_DOCTOR, GpusliceError
from gpuslice.core.move_plan import MovePlan, Outcome, Progress, StoredPlan, stored_plan_of
from gpuslice.core.names import Install
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json
from gpuslice.core.stored import FormatError
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError, Refused, Throttled
from gpuslice.kube.move_plans import AnotherPlanRuns, store_plan
from gpuslice.kube.paths import object_path
from gpuslice.kube.reflector import Reflector

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0


class Busy(GpusliceError):
    """Another plan is being carried out, or this replica does not lead."""


class Mover:
    """`term` gives this replica's term as the leader, or None."""

    def __init__(
        self,
        kube: Kube,
        install: Install,
        ledger: Ledger,
        placer: Placer,
        waiting: UnschedulablePods,
        term: Callable[[], str | None],
    ) -> None:
        self._kube, self._ledger, self._placer, self._waiting, self._term = kube, ledger, placer, waiting, term
        self._store, self._emptying = Store(kube, install), Emptying(ledger)
        path = object_path("v1", "configmaps", namespace=install.namespace)
        only = {"fieldSelector": f"metadata.name={install.moves_config_map}"}
        self._reflector = Reflector(kube, path, self._observe, lambda _: self._observe(None), only)
        # As the watch shows it, on every replica.
        self.stored: StoredPlan | None = None
        self._changed = asyncio.Event()
        self._execution: Execution | None = None
        self._task: asyncio.Task[None] | None = None
        # Held while a plan is taken up or carried out.
        self._turn = asyncio.Lock()
        self._last: Progress | None = None
        waiting.on_refused.append(self._refused)

    @property
    def is_busy(self) -> bool:
        """Whether a plan is being carried out, or is about to be."""
        return self._execution is not None or (self.stored is not None and not self.stored.is_over)

    @property
    def booked(self) -> int:
        """How many moves have their destination reserved."""
        bookings = self._execution.bookings.open.values() if self._execution else ()
        return sum(bool(each.reservation and self._ledger.holds(each.reservation)) for each in bookings)

    async def carry_out(self, plan: MovePlan) -> Progress:
        """Stores the plan, and returns its progress once it has ended. Raises Busy or KubeError.

        The outcome is still `running` if this replica has ceased to lead. The next leader goes on with the plan.
        """
        if (term := self._term()) is None or self._execution:
            raise Busy("another plan is being carried out, or this replica does not lead")
        try:
            await store_plan(self._kube, self._store.install, plan)
        except (AnotherPlanRuns, FormatError) as error:
            raise Busy(str(error)) from None
        progress, turns = Progress.starting(plan), 0
        while self._term() == term and not (self._last and self._last.plan == plan.id):
            await asyncio.sleep(POLL_SECONDS)
            if self._execution and self._execution.plan == plan:
                progress = self._execution.record.progress
            elif (turns := turns + 1) % 20 == 0:
                stored = self._plan_in(await self._store.read())
                if stored is None or stored.plan != plan:
                    return replace(progress, outcome=Outcome.STOPPED, reason="the plan was withdrawn")
                if stored.progress and stored.is_over:
                    return stored.progress
        return self._last if self._last and self._last.plan == plan.id else progress

    def observe_pod(self, pod: Pod) -> None:
        if self._execution:
            self._execution.observe_pod(pod)

    def forget_pod(self, uid: str) -> None:
        if self._execution:
            self._execution.forget_pod(uid)

    def before_filter(self, pod: Pod) -> None:
        if self._execution:
            self._execution.bookings.before_filter(pod)

    async def take_over(self) -> None:
        """Books the room of a plan that an earlier leader began. Call it before this replica places any pod."""
        if self._task:
            self._task.cancel()
        async with self._turn:
            self._drop()
            try:
                await self._take_up(only_begun=True)
            except Throttled:
                raise
            except Refused as error:
                log.warning("cannot look for a plan of moves to resume: %s. %s", error, RUN_DOCTOR)
        self._changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._reflector.run())
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _LOOK_SECONDS)
                self._changed.clear()
                self._emptying.update()
                if self._execution or (self.is_busy and self._term()):
                    self._task = tasks.create_task(self._lead())
                    await asyncio.wait([self._task])

    async def _lead(self) -> None:
        async with self._turn:
            try:
                if execution := self._execution or await self._take_up(only_begun=False):
                    log.info("carrying out %s", execution.plan)
                    if ended := await execution.run():
                        self._last = ended
                        (metrics.PLANS_STOPPED if ended.reason else metrics.PLANS_DONE).inc()
                        log.info("%s has ended: %s", execution.plan, ended.reason or ended.outcome)
            except KubeError as error:
                log.warning("cannot take up the plan of moves: %s", error)
            finally:
                self._drop()

    async def _take_up(self, *, only_begun: bool) -> Execution | None:
        config_map = await self._store.read()
        stored = self._plan_in(config_map)
        if config_map is None or stored is None or stored.is_over or (only_begun and stored.progress is None):
            return None
        record = Record(self._store, config_map, stored.plan, stored.progress)
        parts = self._kube, self._ledger, self._placer, self._waiting, self._emptying
        execution = self._execution = Execution(record, *parts, self._term)
        if only_begun:
            await execution.book()
        return execution

    def _drop(self) -> None:
        if self._execution:
            self._execution.release()
        self._execution = None

    def _refused(self, waiter: Waiter) -> None:
        if self._execution:
            self._execution.bookings.refused(waiter.pod.uid, waiter.nodes)

    def _observe(self, config_map: Json | None) -> None:
        self.stored = self._plan_in(config_map)
        if self._execution:
            self._execution.record.observe(config_map)
        self._changed.set()

    def _plan_in(self, config_map: Json | None) -> StoredPlan | None:
        try:
            stored = stored_plan_of(config_map, self._store.install)
        except FormatError as error:
            log.warning("ignoring the ConfigMap %s: %s", self._store.install.moves_config_map, error)
            return None
        if stored and stored.progress:
            self._emptying.update(stored.progress.emptied)
        return stored

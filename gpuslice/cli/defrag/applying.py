"""Stores a plan as the user, and follows what the allocator makes of it."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace

from gpuslice.cli.inspection.invocation import missing_permission, unless_refused
from gpuslice.cli.inspection.lease import why_scheduler_is_down
from gpuslice.core.errors import RUN_DOCTOR, GpusliceError
from gpuslice.core.move_plan import MovePlan, MoveProgress, Outcome, PlannedMove, Progress, Stage, stored_plan_of
from gpuslice.core.names import Install
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.stored import FormatError
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError, Refused, StoppedByWebhook, Unavailable
from gpuslice.kube.move_plans import AnotherPlanRuns, config_maps_path, moves_path, store_plan, withdraw_plan
from gpuslice.kube.paths import object_path

WITHDRAW = "`gpuslice defrag --withdraw`"
_DENIED = re.compile(r"denied the request: (.*?)(?: \(\d+\))?$", re.S)
_STAGES = (Stage.WAITING, Stage.EVICTING, Stage.EVICTED, Stage.REPLACED, Stage.READY)


async def user_name(kube: Kube) -> str:
    """Who the API server takes us for. Empty before Kubernetes 1.28, which does not say."""
    review = await unless_refused(kube.create(object_path("authentication.k8s.io/v1", "selfsubjectreviews"), {}), None)
    return str(mapping(review, "status", "userInfo").get("username", ""))


def news(plan: MovePlan, before: Progress, after: Progress) -> Iterator[str]:
    """A line for each step that was taken between two states, also for those that neither shows."""
    for number, (move, old, new) in enumerate(zip(plan.moves, before.moves, after.moves, strict=True), start=1):
        if old.stage in _STAGES and new.stage in _STAGES:
            steps = _STAGES[_STAGES.index(old.stage) + 1 : _STAGES.index(new.stage) + 1]
        else:
            steps = () if old.stage is new.stage else (new.stage,)
        yield from (f"[{number}/{len(plan.moves)}] {_step(move, new, stage)}" for stage in steps)


def _step(move: PlannedMove, progress: MoveProgress, stage: Stage) -> str:
    new = progress.replacement or "its replacement"
    return {
        Stage.EVICTING: f"evicting {move.pod}",
        Stage.EVICTED: f"{move.pod} is evicted; waiting for its replacement",
        Stage.REPLACED: f"{new} is placed; waiting until it is Ready",
        Stage.READY: f"{new} is Ready",
    }.get(stage, f"{move.pod} ended before its turn")


class Applying:
    """`patience` is how many seconds may pass with no allocator, or with no API server."""

    def __init__(self, kube: Kube, install: Install, plan: MovePlan, say: Callable[[str], None], patience: float):
        self._kube, self._install, self._plan, self._say, self._patience = kube, install, plan, say, patience
        self.progress = Progress.starting(plan)
        self.was_interrupted = False
        self._is_taken_up = False

    async def run(self) -> None:
        """Returns once the plan is over, or can be followed no further. Ctrl-C withdraws it."""
        try:
            config_map = await self._store()
            self._say(
                f"Stored plan {self._plan.id}. Ctrl-C withdraws it; any other end of this command leaves it running."
            )
            await self._follow(config_map)
        except asyncio.CancelledError:
            self.was_interrupted = True
            if task := asyncio.current_task():
                task.uncancel()
            await withdraw_plan(self._kube, self._install, lambda stored: stored.plan == self._plan)
            self._observe(await self._kube.find(moves_path(self._install)))

    async def _store(self) -> Json:
        try:
            return await store_plan(self._kube, self._install, self._plan)
        except AnotherPlanRuns as error:
            raise one_at_a_time(error) from None
        except FormatError as error:
            raise GpusliceError(f"the stored plan cannot be read ({error}); remove it with {WITHDRAW}") from None
        except StoppedByWebhook as error:
            denial = _DENIED.search(str(error))
            cause = denial[1] if denial else f"admission did not answer: {error}. {RUN_DOCTOR}"
            raise GpusliceError(f"the plan was refused, and nothing was moved: {cause}") from None
        except Unavailable as error:
            raise GpusliceError(f"the plan may or may not be stored: {error}. To be sure, run {WITHDRAW}") from None
        except Refused as error:
            raise lacking_role(error, self._install) from None

    async def _follow(self, config_map: Json | None) -> None:
        heard = time.monotonic()
        while self.progress.outcome is Outcome.RUNNING:
            before = self.progress, self._is_taken_up
            with suppress(KubeError, TimeoutError):
                async with asyncio.timeout(min(self._patience, 5)):
                    await self._watch(config_map)
            if self.progress.outcome is not Outcome.RUNNING:
                return
            await asyncio.sleep(0.2)
            try:
                self._observe(config_map := await self._kube.find(moves_path(self._install)))
                if before != (self.progress, self._is_taken_up):
                    heard = time.monotonic()
                elif time.monotonic() > heard + self._patience:
                    await self._give_up_unless_led()
                    heard = time.monotonic()
            except KubeError as error:
                if time.monotonic() > heard + 2 * self._patience:
                    raise GpusliceError(
                        f"plan {self._plan.id} may still run, and cannot be followed: {error}"
                    ) from None

    async def _watch(self, config_map: Json | None) -> None:
        """Sees every write, so the outcome is not missed when another plan follows at once."""
        only = {"fieldSelector": f"metadata.name={self._install.moves_config_map}"}
        version = mapping(config_map, "metadata").get("resourceVersion", "")
        async with aclosing(self._kube.watch(config_maps_path(self._install), version, only)) as events:
            async for event in events:
                if event["type"] not in ("OPENED", "BOOKMARK"):
                    self._observe(None if event["type"] == "DELETED" else event["object"])
                if self.progress.outcome is not Outcome.RUNNING:
                    return

    def _observe(self, config_map: Json | None) -> None:
        stored = stored_plan_of(config_map, self._install)
        if stored is None:
            self._stop("the plan was withdrawn")
        elif stored.plan != self._plan:
            self._stop(f"how it ended is not known, because {stored.plan}, has taken its place")
        elif stored.progress:
            if not self._is_taken_up and stored.progress.outcome is Outcome.RUNNING:
                self._say("The allocator has reserved every destination, and tried every eviction as a dry run.")
            for line in news(self._plan, self.progress, stored.progress):
                self._say(line)
            self.progress, self._is_taken_up = stored.progress, True

    async def _give_up_unless_led(self) -> None:
        trouble = await unless_refused(why_scheduler_is_down(self._kube, self._install), "")
        cause = f"{f' ({trouble})' if trouble else ''}. {RUN_DOCTOR.removesuffix('.')}"
        # Left in place, it would evict pods when nobody expects that any more.
        if await withdraw_plan(self._kube, self._install, lambda s: s.plan == self._plan and s.progress is None):
            self._stop(f"no allocator took the plan up in {self._patience:g} s, so it was withdrawn{cause}")
        elif trouble:
            raise GpusliceError(
                f"no allocator carries plan {self._plan.id} on{cause}. The next one will, unless you run {WITHDRAW}"
            )

    def _stop(self, reason: str) -> None:
        self.progress = replace(self.progress, outcome=Outcome.STOPPED, reason=reason)


def one_at_a_time(error: AnotherPlanRuns) -> GpusliceError:
    return GpusliceError(f"{error}; wait for it, or end it with {WITHDRAW}")


def lacking_role(refusal: Refused, install: Install) -> GpusliceError:
    if not (lack := missing_permission(refusal)):
        return refusal
    role = f"the Role {install.moves_config_map} in namespace {install.namespace}"
    return GpusliceError(f"permission denied: {lack}; ask to be bound to {role}")

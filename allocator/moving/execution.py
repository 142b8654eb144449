"""Carries out one plan: books all its room, tries every eviction, then moves one pod at a time.

Each step starts from the stored progress, so it can be taken again after an error, or by the next leader.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from allocator.moving.bookings import UID_PREFIX, Booking, Bookings, key_of
from allocator.moving.calls import MoveCalls
from allocator.moving.checks import (
    Checker,
    Facts,
    Stop,
    cards_to_empty,
    check_age,
    check_emptying,
    check_whole_workloads,
    has_gone,
    waiter_of,
)
from allocator.moving.emptying import Emptying
from allocator.moving.record import Deposed, Record, Withdrawn
from allocator.preemption.eviction import for_each
from allocator.query.volumes import with_claims_resolved
from allocator.scheduling.placer import Placer
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.errors import GpusliceError
from gpuslice.core.move_plan import Awaited, MoveProgress, Outcome, PodRef, Progress, Stage
from gpuslice.core.objects import Pod
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
# A disruption budget counts a replacement a moment after it is Ready.
_BUDGET_SECONDS = 10.0
# How long the API server may fail, or this replica be unsure that it leads, before the plan is given up.
_PATIENCE_SECONDS = 30.0
# How long room is kept for a pod that could take it, once that is all that is left to wait for.
_PLACING_SECONDS = 30.0
_OVER = (Stage.READY, Stage.GONE)


class Execution:
    """`term` gives this replica's term as the leader, or None."""

    def __init__(
        self,
        record: Record,
        kube: Kube,
        ledger: Ledger,
        placer: Placer,
        waiting: UnschedulablePods,
        emptying: Emptying,
        term: Callable[[], str | None],
    ) -> None:
        self.record, self.plan = record, record.plan
        self.bookings = Bookings(self.plan, ledger, placer)
        # Set this to stop before the next eviction.
        self.unwanted = ""
        self._ledger, self._waiting, self._emptying, self._term = ledger, waiting, emptying, term
        self._calls = MoveCalls(kube, ledger, self.plan)
        self._is_booked = False
        # While the pods are being listed: the latest that the watch has shown of each, or None if it has gone.
        self._news: dict[str, Pod | None] | None = None

    def observe_pod(self, pod: Pod) -> None:
        if self._news is not None:
            self._news[pod["metadata"]["uid"]] = pod
        self.bookings.observe_pod(pod)

    def forget_pod(self, uid: str) -> None:
        if self._news is not None:
            self._news[uid] = None
        self.bookings.forget_pod(uid)

    async def book(self) -> None:
        """Reserves all the room that the plan still needs, with no await between. Raises KubeError."""
        plan, record, ledger, bookings = self.plan, self.record, self._ledger, self.bookings
        left = {index: plan.moves[index] for index, m in enumerate(record.progress.moves) if m.stage not in _OVER}
        around = [move.pod for move in left.values()] + ([plan.goal.pod] if plan.goal.pod else [])
        facts = await self._facts(around, budgets=record.is_new)
        self._is_booked = True
        self._emptying.begin(plan.goal.node, cards_to_empty(plan.goal, ledger))
        for index, move in left.items():
            if awaited := record.progress.moves[index].awaited:
                booking = Booking(move, awaited.grants, awaited.priority, awaited, old=ledger.bound.get(move.pod.uid))
                bookings.open[index] = bookings.under_way = booking
                for pod in facts.pods.values():
                    bookings.observe_pod(pod)
                bookings.book(booking)
        try:
            if record.is_new:
                check_age(plan, facts.now)
                check_whole_workloads(plan, facts.pods)
            checker = Checker(ledger, facts, ledger.snapshot())
            for index, move in left.items():
                if index not in bookings.open and (record.is_new or not has_gone(move, facts.pods)):
                    grants, old = checker.grants(move), ledger.bound[move.pod.uid]
                    bookings.open[index] = Booking(move, grants, old.priority, old=old)
            bookings.waiter = waiter_of(plan.goal, ledger, facts.pods)
            if bookings.waiter:
                bookings.observe_pod(facts.pods[bookings.waiter.uid])
            self._check_room()
        except Exception as error:
            # A pod that has been evicted already is still seen to its destination.
            self.unwanted = _reason_for(error)
            bookings.close_all(but_under_way=True)

    async def run(self) -> Progress | None:
        """Returns how the plan ended, or None if it is another leader's now. Call `release` afterwards."""
        try:
            await self._lead()
            if reason := await self._patiently():
                await self._tell_waiter("MoveStopped", "has stopped making room for this pod", warning=True)
            await self._see_placed()
            return await self._end(reason)
        except Withdrawn:
            await self._tell_waiter("MoveStopped", "to make room for this pod was withdrawn", warning=True)
            with suppress(Deposed):
                await self._see_placed()
            return self._ended("the plan was withdrawn")
        except Deposed:
            return None

    def release(self) -> None:
        self._wake([self.bookings.waiter, *(booking.heir for booking in self.bookings.open.values())])
        self.bookings.close_all()
        self._emptying.end()

    async def _tell_waiter(self, reason: str, what: str, *, warning: bool = False) -> None:
        """Its owner may not be allowed to read the plan, so this names no other pod."""
        if (waiter := self.bookings.waiter) and waiter.uid not in self._ledger.bound:
            await self._calls.tell(waiter, reason, f"Plan {self.plan.id} {what}", warning=warning)

    def _wake(self, pods: Sequence[PodInfo | None]) -> None:
        """Has those that lose their room tried again: they may preempt now, and their reason is no longer true."""
        for pod in pods:
            if pod and self._ledger.is_unsent(pod.uid) and self._term():
                self._waiting.retry_in(pod, 0)

    async def _patiently(self) -> str:
        """Returns why the plan stopped, or nothing if it reached its goal."""
        failing_since, failed_at = 0.0, None
        while True:
            try:
                await self._carry_out()
                return ""
            except KubeError as error:
                if failed_at is not self.record.progress:
                    failing_since, failed_at = time.monotonic(), self.record.progress
                if time.monotonic() > failing_since + _PATIENCE_SECONDS:
                    return f"the API server has failed for {_PATIENCE_SECONDS:.0f} s: {error}"
                log.warning("%s is held up: %s", self.plan, error)
                await asyncio.sleep(1)
            except (Deposed, Withdrawn):
                raise
            except Exception as error:
                return _reason_for(error)

    async def _carry_out(self) -> None:
        # 1. Check the plan and book its room.
        if not self._is_booked:
            await self._await_watch()
            await self.book()
        # 2. Have the API server agree to every eviction.
        if self.record.is_new:
            await self._rehearse()
            await self._tell_waiter(
                "MakingRoom", f"is moving other pods, to make room for this one on {self.plan.goal.node}"
            )
        await self._write(self.record.progress)
        # 3. Move the pods in turn.
        steps = {Stage.EVICTED: self._await_binding, Stage.REPLACED: self._await_ready}
        for index in range(len(self.plan.moves)):
            while (stage := self.record.progress.moves[index].stage) not in _OVER:
                booking = self.bookings.open.get(index)
                step = steps[stage](index, booking) if booking and stage in steps else self._evict(index, booking)
                await step
        # 4. See that the goal is met.
        await self._await_goal()

    async def _await_watch(self) -> None:
        """Waits while a pod to move is known only by its Binding. The plan's writer may have seen it run already."""
        uids, deadline = [move.pod.uid for move in self.plan.moves], time.monotonic() + _PATIENCE_SECONDS
        while any(map(self._ledger.is_being_bound, uids)) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)

    async def _rehearse(self) -> None:
        self._check_wanted()
        pods = [booking.old for booking in self.bookings.open.values() if booking.old]
        for pod, refusal in zip(pods, await for_each(pods, self._calls.rehearse), strict=True):
            if refusal:
                raise Stop(f"{pod.key} may not be evicted: {refusal}")

    async def _evict(self, index: int, booking: Booking | None) -> None:
        move, ledger, bookings = self.plan.moves[index], self._ledger, self.bookings
        has_moved = any(each.stage is Stage.READY for each in self.record.progress.moves)
        deadline = time.monotonic() + (min(_BUDGET_SECONDS, ledger.settings.move_timeout_seconds) if has_moved else 0)
        while True:
            facts = await self._facts([move.pod])
            if booking is None or has_gone(move, facts.pods):
                break
            awaited = self._check_move(booking, facts)
            # Written first. A leader that has been deposed fails here, and the next one knows whom to expect.
            await self._write_move(index, MoveProgress(Stage.EVICTING, awaited=awaited))
            booking.awaited, bookings.under_way = awaited, booking
            await self._lead()
            if (pod := ledger.bound.get(move.pod.uid)) is None:
                break
            self._check_room()
            if not (refusal := await self._calls.evict(pod, move)):
                ledger.mark_terminating(pod.uid, time.time() + _grace_seconds(facts.pods[pod.uid]))
                break
            booking.awaited = booking.heir = bookings.under_way = None
            await self._write_move(index, MoveProgress())
            if time.monotonic() > deadline:
                raise Stop(f"{move.pod} may not be evicted: {refusal}")
            await asyncio.sleep(0.5)
        if booking and booking.awaited:
            await self._write_move(index, MoveProgress(Stage.EVICTED, awaited=booking.awaited))
        else:
            self._check_wanted()
            await self._close(index, MoveProgress(Stage.GONE))

    def _check_move(self, booking: Booking, facts: Facts) -> Awaited:
        """Checks once more all that the next eviction depends on. Raises Stop."""
        ledger, move = self._ledger, booking.move
        self._check_wanted()
        if self.bookings.waiter_has_other_room:
            raise Stop(f"{self.plan.goal.pod} has found room, so no further move is needed")
        self._check_room()
        if booking.reservation is None or not ledger.holds(booking.reservation):
            # An earlier try has opened the booking, and a new replica has come before the eviction.
            raise Stop(f"the room for {move.pod} on {move.destination} has been taken")
        snapshot = ledger.booked_room(booking.reservation.pod, move.destination)
        Checker(ledger, facts, snapshot).grants(move, is_booked=True)
        old = facts.pods[move.pod.uid]
        owners, key = old["metadata"].get("ownerReferences"), key_of(old, ledger)
        alike = (uid for uid, pod in facts.pods.items() if pod["metadata"].get("ownerReferences") == owners)
        siblings = tuple(uid[:UID_PREFIX] for uid in alike)
        return Awaited(key, siblings, booking.grants, booking.priority, ledger.bound[move.pod.uid].grants)

    def _check_wanted(self) -> None:
        if reason := self.bookings.setback or self.unwanted:
            raise Stop(reason)

    def _check_room(self) -> None:
        """Reserves whatever is not reserved. Raises Stop unless the moves still lead to the goal."""
        goal, bookings = self.plan.goal, self.bookings
        if goal.pod and bookings.waiter is None:
            raise Stop(f"{goal.pod}, which the room is for, has gone")
        check_emptying(self.plan, self._ledger)
        for booking in bookings.open.values():
            if not bookings.book(booking):
                raise Stop(f"the room for {booking.move.pod} on {booking.move.destination} has been taken")
        if not bookings.claim():
            raise Stop(f"{goal.pod} would lack room or quota on {goal.node} even after the moves")

    async def _await_binding(self, index: int, booking: Booking) -> None:
        bound = self._ledger.bound
        await self._await(booking, lambda: bool(booking.heir and booking.heir.uid in bound), "placed")
        self.bookings.keep()
        await self._write_move(index, MoveProgress(Stage.REPLACED, _ref(booking), booking.awaited))

    async def _await_ready(self, index: int, booking: Booking) -> None:
        await self._await(booking, lambda: booking.is_ready, "Ready")
        heir, move = booking.heir, booking.move
        await self._close(index, MoveProgress(Stage.READY, _ref(booking)))
        if placed := self._ledger.bound.get(heir.uid) if heir else None:
            where = "as planned" if placed.node == move.destination else f"though {move.destination} was planned"
            message = f"Replaces {move.pod.name}, moved from {move.source} to {placed.node} {where}"
            await self._calls.tell(placed, "Moved", f"{message} (plan {self.plan.id})")

    async def _await(self, booking: Booking, holds: Callable[[], bool], state: str) -> None:
        seconds, move = self._ledger.settings.move_timeout_seconds, booking.move
        if await self._until(holds, seconds + self._seconds_to_leave([move.pod])):
            return
        if booking.heir is None:
            raise Stop(f"no pod has replaced {move.pod} in {seconds} s (moveTimeoutSeconds); see its owner's Events")
        what = f"is not {state} after {seconds} s (moveTimeoutSeconds)"
        await self._calls.tell(booking.heir, "MoveStopped", f"This pod {what}, so no other is moved", warning=True)
        raise Stop(f"{booking.heir.key}, which replaces {move.pod.name}, {what}")

    async def _await_goal(self) -> None:
        goal, bookings = self.plan.goal, self.bookings
        if bookings.setback:
            raise Stop(bookings.setback)
        check_emptying(self.plan, self._ledger)
        if goal.pod is None:
            return
        seconds = _PLACING_SECONDS + self._seconds_to_leave([m.pod for m in self.plan.moves])
        await self._until(lambda: bookings.waiter is None or bookings.is_served, seconds)
        if not bookings.is_served and goal.pod.uid not in self._ledger.bound:
            self._check_wanted()
            self._check_room()
            raise Stop(f"{goal.pod} has not been placed in the room made for it; `gpuslice explain` says why")

    async def _see_placed(self) -> None:
        """Gives up all but the room of a pod that has been evicted, and keeps that a little longer."""
        bookings, bound = self.bookings, self._ledger.bound
        self._wake([bookings.waiter])
        bookings.close_all(but_under_way=True)
        deadline = time.monotonic() + min(_PLACING_SECONDS, self._ledger.settings.move_timeout_seconds)
        while (booking := bookings.under_way) and time.monotonic() < deadline:
            old = bound.get(booking.move.pod.uid)
            if (booking.heir and booking.heir.uid in bound) or (old and old.ends_at is None):
                return
            await self._lead()
            await asyncio.sleep(POLL_SECONDS)
            bookings.keep()

    async def _end(self, reason: str) -> Progress | None:
        self.release()
        if not reason:
            self._emptying.linger(self.plan.goal.node, cards_to_empty(self.plan.goal, self._ledger))
        ended = replace(self._ended(reason), emptied=self._emptying.recent)
        while True:
            try:
                await self._write(ended)
                return ended
            except KubeError as error:
                log.warning("cannot record the end of %s: %s", self.plan, error)
                await asyncio.sleep(2)

    def _ended(self, reason: str) -> Progress:
        return replace(self.record.progress, outcome=Outcome.STOPPED if reason else Outcome.DONE, reason=reason)

    async def _until(self, holds: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not holds():
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(POLL_SECONDS)
            await self._lead()
            await self.record.check()
            self.bookings.keep()
        return True

    async def _lead(self) -> None:
        """Returns once this replica certainly leads. Raises Deposed. A new term cancels the execution."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (term := self._term()) is None:
            if time.monotonic() > deadline:
                raise Deposed
            await asyncio.sleep(POLL_SECONDS)
        self.record.term = term

    async def _facts(self, around: Sequence[PodRef], *, budgets: bool = False) -> Facts:
        """What the API server has now, with whatever the watch has shown while it was being read."""
        news = self._news = {}
        try:
            facts = await self._calls.facts(around, budgets=budgets)
        finally:
            self._news = None
        pods = {uid: pod for uid, pod in {**facts.pods, **news}.items() if pod}
        return facts._replace(pods=with_claims_resolved(pods, facts.claims))

    def _seconds_to_leave(self, pods: Sequence[PodRef]) -> float:
        """What is left of their longest grace period. Until then they keep their room, quota and name."""
        ends = (self._ledger.bound[pod.uid].ends_at or 0 for pod in pods if pod.uid in self._ledger.bound)
        return min(max(0.0, max(ends, default=0) - time.time()), 3600)

    async def _close(self, index: int, move: MoveProgress) -> None:
        await self._write_move(index, move)
        if index in self.bookings.open:
            self.bookings.close(index)

    async def _write_move(self, index: int, move: MoveProgress) -> None:
        await self._write(self.record.progress.with_move(index, move))

    async def _write(self, progress: Progress) -> None:
        await self._lead()
        if (progress, progress.leader) != (self.record.progress, self.record.term):
            await self.record.write(replace(progress, emptied=self._emptying.recent))


def _reason_for(error: Exception) -> str:
    """Any error ends just the plan. If it ended the process, the next leader would take the plan up and meet it too."""
    if isinstance(error, GpusliceError):
        return str(error)
    log.error("a plan of moves has failed", exc_info=error)
    return f"the allocator met an unexpected {type(error).__name__}; its log has the details"


def _ref(booking: Booking) -> PodRef | None:
    return PodRef(booking.heir.namespace, booking.heir.name, booking.heir.uid) if booking.heir else None


def _grace_seconds(pod: Pod) -> int:
    seconds: int = pod["spec"].get("terminationGracePeriodSeconds", 30)
    return seconds

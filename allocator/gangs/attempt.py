"""One try at placing a gang: its members' room is booked, they meet in bind, and then their Bindings are sent."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from allocator import metrics
from allocator.binding.binder import Binder, BindRefused
from allocator.gangs.planning import GangPlan, Member, plan_gang, weakest
from allocator.scheduling.placer import Placer
from allocator.scheduling.uncharged import has_lost_quota
from allocator.state.ledger import Ledger
from allocator.state.predicates import claims_volumes
from allocator.state.reservation import Stage
from allocator.state.snapshot import Snapshot
from gpuslice.core.allocation import GangTie
from gpuslice.core.errors import GpusliceError
from gpuslice.core.gang import Gang
from gpuslice.core.objects import Pod
from gpuslice.kube.errors import KubeError

log = logging.getLogger(__name__)

# kube-scheduler waits 30 s for a bind, and the Binding may take 8. A member that leaves then keeps its booking.
MEETING_SECONDS = 15.0
# How long an attempt lasts with no new member: while kube-scheduler asks about no pod at all, while it is busy with
# others, and while all are in its queue or wait for volumes. The first outlasts its back-off. The second ends before
# MEETING_SECONDS, so that members are accepted beside each other and not in turn.
IDLE_SECONDS, BUSY_SECONDS, QUEUED_SECONDS = 4.0, 10.0, 30.0
_CHOICE_SECONDS = 0.5
# Calls to the API server. Each takes a connection, and a seat under its priority and fairness.
_AT_ONCE = 16
_PEERS_RECORDED = 4


def room_for(ledger: Ledger, members: Sequence[Member], *, takes_saved: bool) -> Snapshot:
    """The cluster without these members' reservations. Room saved for others is left out, unless `takes_saved`."""
    snapshot = ledger.snapshot()
    for member in members:
        if reservation := ledger.reservations.get(member.pod.uid):
            snapshot.release(reservation.pod)
    if takes_saved or any(ledger.is_claimant(member.pod.uid) for member in members):
        return snapshot
    return ledger.open_to(weakest(members), snapshot)


class Attempt:
    """Books the plan at once. `on_end` is called when every Binding has been sent, or the attempt has failed.

    With `meets` false there is no meeting, as for the rest of a partial gang. With `founds` false, the records do not
    tie the members together, so that a gang which has been whole is never taken for partial.
    """

    def __init__(
        self,
        gang: Gang,
        members: Sequence[Member],
        plan: GangPlan,
        *,
        ledger: Ledger,
        placer: Placer,
        binder: Binder,
        term: str,
        meets: bool,
        founds: bool,
        on_end: Callable[["Attempt"], None],
    ) -> None:
        self.gang, self.term, self.founds = gang, term, founds
        self._ledger, self._placer, self._binder, self._on_end = ledger, placer, binder, on_end
        planned = {each.pod.uid for each in plan.placed}
        # By UID. A member leaves once its Binding has landed.
        self.unbound = {member.pod.uid: member._replace(favoured="") for member in members if member.pod.uid in planned}
        self._id, self._ring = secrets.token_hex(6), {uid: position for position, uid in enumerate(self.unbound)}
        # The UIDs of all of them.
        self.members = list(self.unbound)
        # kube-scheduler passes a follower only once another member is bound, so the meeting cannot wait for it.
        self._expected = {uid for uid, member in self.unbound.items() if not member.rules.follows} or set(planned)
        # Those that have passed filter, reached bind, and had a trial Binding accepted.
        self.passed: dict[str, Pod] = {}
        self._arrived: set[str] = set()
        self._accepted: set[str] = set()
        # Whether kube-scheduler may still choose among the nodes for a member with preferences.
        self.open_to_choice = not any(member.rules.seeks for member in self.unbound.values())
        self._choosing, self._chosen = "", asyncio.Event()
        self.committed, self.has_ended = not meets, False
        self.failure, self.culprit = "", ""
        self.progressed_at = time.monotonic()
        self._decided, self._pace = asyncio.Event(), asyncio.Semaphore(_AT_ONCE)
        self._book(members, plan)

    @property
    def absent(self) -> list[str]:
        """The members that the meeting waits for, and that have not come to filter."""
        return [uid for uid in self.unbound if uid in self._expected and uid not in self.passed]

    async def filter(self, pod: Pod, nodes: list[str], has_preferences: bool) -> list[str]:
        """The member's booked node, or another of `nodes` that it has been moved to. Empty if there is none."""
        uid = pod["metadata"]["uid"]
        await self._await_choice()
        if not self._is_booked(uid):
            return []
        is_first_pass, feasible = uid not in self.passed, []
        self.passed.pop(uid, None)
        if has_preferences and self.open_to_choice and not claims_volumes(pod["spec"]):
            snapshot = room_for(self._ledger, [self.unbound[uid]], takes_saved=False)
            demand = snapshot.within_quota(self.unbound[uid].pod)
            feasible = [placement.node for placement in self._placer.choices(demand, nodes, snapshot)]
        if len(feasible) > 1:
            self._choosing = uid
            self._chosen.clear()
        elif self._node_of(uid) in nodes or self._move(uid, nodes):
            feasible = [self._node_of(uid)]
        else:
            return []
        self.passed[uid] = pod
        if is_first_pass:
            self.progressed_at = time.monotonic()
        return feasible

    async def bind(self, uid: str, node: str) -> None:
        """Waits for the other members, and then binds this one. Raises unless it is bound."""
        if uid == self._choosing:
            self._choosing = ""
            self._chosen.set()
        if uid not in self.passed or not self._is_booked(uid):
            raise BindRefused(f"gang {self.gang} was planned again after this pod's node was chosen")
        pod, name = self.passed[uid], self.unbound[uid].pod.name
        if self._node_of(uid) != node and not self._move(uid, [node]):
            self.abort(f"another pod took the GPU room of {name} first", uid)
        elif not self.committed:
            await self._meet(uid, name)
        else:
            self._confirm([uid])
        if self.failure or not self._is_booked(uid) or self._node_of(uid) != node:
            raise BindRefused(f"gang {self.gang} will be tried again, because {self.failure or 'its plan changed'}")
        try:
            booking = self._ledger.reservations[uid]
            await self._binder.bind(pod, booking, self.term, tie=self._tie(uid), pace=self._pace)
        except GpusliceError as error:
            self.recover(uid, node, f"the Binding of {name} failed: {error}")
            raise
        metrics.PLACED.inc()
        log.info("placed a pod", extra={"pod": booking.pod.key, "node": node, "cards": booking.pod.grants})
        self.mark_bound(uid)

    def recover(self, uid: str, node: str, failure: str) -> None:
        """After a failed Binding: keeps the member's room for its next try, unless no other Binding can have landed."""
        ledger = self._ledger
        sending = filter(ledger.is_being_bound, self.unbound)
        state = ledger.gangs.of(uid)
        if len(self.unbound) == len(self.members) and not any(sending) and not (state and state.holds_cards):
            self.abort(failure, uid)
        elif not self.has_ended and state and uid in state.waiting and uid not in ledger.reservations:
            self._replan([self.unbound[uid]._replace(nodes=frozenset([node]))])

    def mark_bound(self, uid: str) -> None:
        if not self.committed and uid in self.unbound:
            self.abort(f"something else bound {self.unbound[uid].pod.name}", uid)
        elif self.unbound.pop(uid, None):
            self.progressed_at = time.monotonic()
            if not self.unbound:
                self._end()

    def check(self, now: float, last_call: float, patience: float) -> None:
        """Aborts if a booking is gone, or a deadline has passed. `last_call` is the time of the last filter call."""
        quiet = now - self.progressed_at
        if lost := next((uid for uid in self.unbound if not self._has_room(uid)), None):
            self.abort(f"{self.unbound[lost].pod.name} was deleted, or lost its room", lost)
        elif self.committed:
            if quiet > patience:
                late = next(iter(self.unbound.values())).pod
                self.abort(f"{late.name} could not be bound", late.uid)
        elif awaited := [uid for uid in self.unbound if uid in self._expected and uid not in self._arrived]:
            provisioning = any(claims_volumes(self.passed[uid]["spec"]) for uid in awaited if uid in self.passed)
            is_idle = min(quiet, now - last_call) > IDLE_SECONDS and not provisioning
            is_slow = not self.passed or (provisioning and not self.absent)
            if is_idle or quiet > (QUEUED_SECONDS if is_slow else BUSY_SECONDS):
                late = self.unbound[(self.absent or awaited)[0]].pod
                self.abort(f"kube-scheduler did not accept {late.name} beside the other members", late.uid)

    def abort(self, failure: str, culprit: str = "") -> None:
        """Fails the binds that wait, and releases all room for which no Binding has been sent."""
        if not self.has_ended:
            self.failure, self.culprit = failure, culprit
            for uid in filter(self._ledger.is_unsent, self.unbound):
                self._ledger.release(uid)
            self._end()

    async def _meet(self, uid: str, name: str) -> None:
        if uid not in self._arrived:
            self._arrived.add(uid)
            self.progressed_at = time.monotonic()
        try:
            async with asyncio.timeout(MEETING_SECONDS):
                async with self._pace:
                    if self._is_booked(uid) and uid not in self._accepted:
                        await self._binder.rehearse(self._ledger.reservations[uid])
                self._accepted.add(uid)
                if not self.committed and not self.has_ended and self._accepted >= self._expected:
                    self.committed = self._confirm(list(self.unbound))
                    self._decided.set()
                await self._decided.wait()
        except KubeError as error:
            self.abort(f"a trial Binding of {name} failed: {error}", uid)
        except TimeoutError:
            if uid not in self._accepted:
                self.abort(f"a trial Binding of {name} took too long", uid)
            elif not self.committed:
                raise BindRefused(f"gang {self.gang} is still gathering, and this pod keeps its place") from None

    def _confirm(self, uids: Collection[str]) -> bool:
        """Checks that the bookings still stand, choosing cards again where a node has changed. Aborts if not."""
        ledger = self._ledger
        if lost := next((uid for uid in uids if not self._is_booked(uid)), None):
            self.abort(f"{self.unbound[lost].pod.name} was deleted, or lost its room", lost)
            return False
        changed = {self._node_of(uid) for uid in uids if ledger.is_outdated(ledger.reservations[uid])}
        there = [self._pinned(uid) for uid in self.unbound if self._is_booked(uid) and self._node_of(uid) in changed]
        if there and not self._replan(there, stays=True):
            self.abort("a node changed while the members gathered")
        elif any(has_lost_quota(ledger.reservations[uid], ledger) for uid in uids):
            self.abort("the namespace's quota changed while the members gathered")
        return not self.has_ended

    async def _await_choice(self) -> None:
        """Waits to hear which node kube-scheduler chose for the last one, or it could give the next the same room."""
        if self._choosing:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHOICE_SECONDS):
                    await self._chosen.wait()
            if self._choosing:
                self._choosing, self.open_to_choice = "", False

    def _move(self, uid: str, nodes: Collection[str]) -> bool:
        """Books the member on one of these nodes, if need be by moving those that have not passed filter."""
        moved = self.unbound[uid]._replace(nodes=frozenset(nodes))
        if self._replan([moved]):
            return True
        others = [other for other in self.unbound if other != uid and self._is_booked(other)]
        return self._replan([moved, *(self._pinned(o) if o in self.passed else self.unbound[o] for o in others)])

    def _replan(self, members: Sequence[Member], *, stays: bool = False) -> bool:
        snapshot = room_for(self._ledger, members, takes_saved=stays or self.committed)
        plan = plan_gang(members, snapshot, self._placer)
        if plan.fits:
            self._book(members, plan)
        return plan.fits

    def _book(self, members: Sequence[Member], plan: GangPlan) -> None:
        for member in members:
            self._ledger.release(member.pod.uid)
        # No expiry, since `check` ends the attempt.
        self._ledger.reserve_all(plan.placed, Stage.HELD, math.inf)

    def _pinned(self, uid: str) -> Member:
        return self.unbound[uid]._replace(nodes=frozenset([self._node_of(uid)]))

    def _node_of(self, uid: str) -> str:
        return self._ledger.reservations[uid].pod.node

    def _is_booked(self, uid: str) -> bool:
        return not self.has_ended and uid in self.unbound and self._has_room(uid) and self._ledger.is_unsent(uid)

    def _has_room(self, uid: str) -> bool:
        """Not so with a claim, which overlaps its victims."""
        return uid in self._ledger.reservations and not self._ledger.is_claimant(uid)

    def _tie(self, uid: str) -> GangTie:
        """Each member names the next few, in a ring. So while some are bound and some wait, a bound one names one."""
        count = len(self.members)
        steps = range(1, min(count, _PEERS_RECORDED + 1)) if self.founds else ()
        return GangTie(self._id, tuple(self.members[(self._ring[uid] + step) % count] for step in steps))

    def _end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._decided.set()
            self._chosen.set()
            self._on_end(self)

"""Holds room for preemptors while their victims terminate. A gang's claims are taken together and lapse together."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from allocator.gangs.planning import Member, Placed, plan_gang, weakest
from allocator.preemption.members import is_being_placed, waits_for_gang
from allocator.preemption.search import as_tenants, without
from allocator.preemption.victims import STUCK_SECONDS
from allocator.scheduling.placer import Placer, Unfinished
from allocator.scheduling.uncharged import has_lost_quota, why_uncovered
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.reservation import Reservation, Stage
from allocator.state.snapshot import Snapshot
from gpuslice.core.gang import Gang


@dataclass(slots=True, eq=False)
class _Claim:
    members: Sequence[Member]
    # None for a lone pod.
    gang: Gang | None
    # The UIDs whose room it counts on.
    awaited: list[str]
    expires: float


class Claims:
    def __init__(self, ledger: Ledger, placer: Placer, waiting: UnschedulablePods) -> None:
        self._ledger = ledger
        self._placer = placer
        self._waiting = waiting
        # By the UID of each member.
        self._claims: dict[str, _Claim] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._claims

    @property
    def has_gang(self) -> bool:
        return any(claim.gang for claim in self._claims.values())

    def awaited_by(self, uid: str) -> Sequence[str]:
        return self._claims[uid].awaited if uid in self._claims else ()

    def places(
        self, members: Sequence[Member], gone: Sequence[PodInfo], gang: Gang | None, *, takes_saved: bool = True
    ) -> list[Placed] | None:
        """Cards for every member once those tenants have gone, or None. Room saved for others is a last resort."""
        ledger = self._ledger
        for member in members:
            is_held = member.pod.uid in ledger.reservations and not self._claimed(member)
            if is_held or member.pod.uid in ledger.bound or why_uncovered(member.pod, ledger):
                return None
        snapshot = without(gone, ledger, members[0].pod.uid)
        unsaved = ledger.open_to(weakest(members), snapshot)
        if (placed := self._plan(members, unsaved, gang)) or unsaved is snapshot or not takes_saved:
            return placed
        return self._plan(members, snapshot, gang)

    def _plan(self, members: Sequence[Member], snapshot: Snapshot, gang: Gang | None) -> list[Placed] | None:
        if gang is not None:
            plan = plan_gang(members, snapshot, self._placer)
            return plan.placed if plan.fits else None
        # CPU and the like are not weighed: kube-scheduler evicts for those once a lone pod has its card.
        (member,) = members
        try:
            best = self._placer.best(snapshot.within_quota(member.pod), member.nodes, snapshot)
        except Unfinished:
            return None
        return [Placed(member.pod, best.node, best.assignment)] if best else None

    def take(
        self, members: Sequence[Member], gone: Sequence[PodInfo], gang: Gang | None, expires: float | None = None
    ) -> bool:
        """Reserves the room that the members will have once those tenants have gone, for all of them or none."""
        ledger, gone = self._ledger, as_tenants(gone, self._ledger)
        if (placed := self.places(members, gone, gang)) is None:
            return False
        claim = _Claim(members, gang, [pod.uid for pod in gone], expires or time.monotonic() + STUCK_SECONDS)
        ledger.release(members[0].pod.uid)
        reservations = ledger.reserve_all(placed, Stage.CLAIMED, claim.expires)
        self._claims.update((member.pod.uid, claim) for member in members)
        if any(has_lost_quota(reservation, ledger) for reservation in reservations):
            # Each is within a quota on total-memory, but not all together.
            self.drop(members[0].pod.uid)
            return False
        ours = {grant.uuid for reservation in reservations for grant in reservation.pod.grants}
        for other in gone:
            if ledger.is_unsent(other.uid) and any(grant.uuid in ours for grant in other.grants):
                # A booking may be no pod's yet, and the mover wakes a replacement that loses one.
                if ledger.reservations[other.uid].stage is not Stage.BOOKED:
                    self._waiting.retry_in(other, 0)
                self.drop(other.uid)
                ledger.release(other.uid)
        return True

    def drop(self, uid: str) -> None:
        """Gives up the claim of this pod, and of all that were claimed with it."""
        for member in self._claims[uid].members if uid in self._claims else ():
            self._claims.pop(member.pod.uid, None)
            if self._claimed(member):
                self._ledger.release(member.pod.uid)

    def stands(self, uid: str) -> bool:
        """Whether the pod and all that were claimed with it still have their claims, within quota."""
        reservations = [self._claimed(member) for member in self._claims[uid].members] if uid in self._claims else []
        return bool(reservations) and all(r and not has_lost_quota(r, self._ledger) for r in reservations)

    def keep(self, now: float) -> list[Sequence[Member]]:
        """Extends each claim while the pods that it counts on terminate. Returns the gangs whose time has run out."""
        ledger, unix_now, unused = self._ledger, time.time(), []
        for claim in dict.fromkeys(self._claims.values()):
            first, uids = claim.members[0].pod, [member.pod.uid for member in claim.members]
            if first.uid not in self._claims:
                continue
            stages = {ledger.reservations[uid].stage if uid in ledger.reservations else None for uid in uids}
            state = ledger.gangs.states.get(claim.gang) if claim.gang else None
            all_wait = state and all(uid in state.waiting for uid in uids) and waits_for_gang(first, ledger)
            if any(unix_now < (ledger.bound[uid].ends_at or 0) for uid in claim.awaited if uid in ledger.bound):
                claim.expires = now + STUCK_SECONDS
            if state and all_wait and is_being_placed(state.gang, ledger):
                continue
            if all_wait and claim.expires <= now:
                unused.append(claim.members)
                self.drop(first.uid)
            elif all_wait and stages == {None}:
                # An attempt has failed, and the next one gets the same room.
                self.drop(first.uid)
                self.take(claim.members, self._leaving(claim), claim.gang, claim.expires)
            elif claim.expires > now and self.stands(first.uid):
                for uid in uids:
                    ledger.extend(ledger.reservations[uid], claim.expires)
            else:
                self.drop(first.uid)
                if claim.gang is None and stages == {Stage.CLAIMED}:
                    self._waiting.retry_in(first, 0)
        return unused

    def _claimed(self, member: Member) -> Reservation | None:
        reservation = self._ledger.reservations.get(member.pod.uid)
        return reservation if reservation and reservation.stage is Stage.CLAIMED else None

    def _leaving(self, claim: _Claim) -> list[PodInfo]:
        bound = self._ledger.bound
        return [bound[uid] for uid in claim.awaited if uid in bound and bound[uid].ends_at is not None]

"""Decides which gang is placed next, and why each of the others waits. It talks to nothing, and never awaits."""

import logging
import math
import random
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from allocator import metrics
from allocator.binding.binder import Binder
from allocator.gangs import reasons
from allocator.gangs.attempt import QUEUED_SECONDS, Attempt, room_for
from allocator.gangs.entry import Entry
from allocator.gangs.members import MemberNodes, why_too_intricate
from allocator.gangs.needs import Need, left_unbound, need_of
from allocator.gangs.planning import GangPlan, Member, plan_gang, weakest
from allocator.gangs.reasons import Cause, Wait
from allocator.gangs.unplaced import UnplacedGang, UnplacedGangs
from allocator.scheduling.placer import Placer
from allocator.scheduling.unschedulable import AFTER_UNCORDON_SECONDS
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.gang import Convention, Gang

log = logging.getLogger(__name__)

# Members that are evicted together go one after another, so a replacement first waits to see whether more go.
_AFTER_LOSS_SECONDS, _LONGEST_AFTER_LOSS_SECONDS = 1.0, 5.0
# Long enough for kube-scheduler to bring back a woken pod of higher priority.
_YIELD_SECONDS = 2.0
_IN_DOUBT_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 300.0
_FAILURES_BEFORE_NO_HELP = 3
# The most time for planning other gangs before one is booked.
_OTHERS_SECONDS = 0.1
# A gang that does not fit is planned at most this part of the time.
_PLANNING_PART = 0.1


class _Fit(NamedTuple):
    need: Need
    members: list[Member]
    plan: GangPlan


class GangQueue:
    """`is_awaited` says whether a gang's size may be about to appear, and `is_outranked` whether a single pod of more
    than that priority is about to be woken. `on_start` and `on_abort` hear of attempts."""

    def __init__(
        self,
        ledger: Ledger,
        placer: Placer,
        binder: Binder,
        unplaced: UnplacedGangs,
        *,
        is_awaited: Callable[[Gang], bool],
        is_outranked: Callable[[int], bool],
        on_start: Callable[[Entry, Attempt], None],
        on_abort: Callable[[Entry, Attempt], None],
    ) -> None:
        self._ledger, self._placer, self._binder, self._unplaced = ledger, placer, binder, unplaced
        self._is_awaited, self._is_outranked = is_awaited, is_outranked
        self._on_start, self._on_abort = on_start, on_abort
        self._nodes = MemberNodes(ledger)
        self.entries: dict[Gang, Entry] = {}
        self.term = ""
        self._freed = 0
        ledger.gangs.on_changed.append(self._changed)
        ledger.on_pod_bound.append(self._bound)
        ledger.on_room_freed.append(self._room_freed)
        ledger.quotas.on_freed.append(self._room_freed)
        ledger.on_uncordoned.append(self._uncordoned)

    def begin(self, term: str) -> None:
        """Starts a term from what the pods show, and books the rest of each partial gang before any other pod."""
        self.pause()
        self.term, self.entries = term, {}
        for gang, state in self._ledger.gangs.states.items():
            entry = self.entries[gang] = Entry(state, joined=state.joined, lost=state.lost)
            self._owe(entry, left_unbound(state))
        for entry in sorted((entry for entry in self.entries.values() if entry.owed), key=lambda entry: entry.rank):
            self.decide(entry)

    def pause(self) -> None:
        """Lets go of everything, for as long as this replica does not lead."""
        self._unplaced.gangs.clear()
        for entry in list(self.entries.values()):
            entry.due = 0.0
            if entry.attempt:
                entry.attempt.abort("this replica no longer leads")

    def keep_room(self, pod: PodInfo) -> None:
        """Books a member again whose Binding was lost, or another pod could leave its gang partial."""
        entry = self.entries.get(pod.gang) if pod.gang else None
        if entry and entry.attempt and pod.uid in entry.attempt.unbound:
            entry.attempt.recover(pod.uid, pod.node, f"the Binding of {pod.name} was lost")

    def is_due(self, entry: Entry, now: float) -> bool:
        needs_room = entry.wait is not None and entry.wait.cause in (Cause.ROOM, Cause.QUOTA, Cause.REFUSED)
        return entry.attempt is None and (entry.due <= now or (needs_room and entry.freed != self._freed))

    def need(self, entry: Entry) -> Need | None:
        """None for a gang that has no size."""
        if (size := self._ledger.gangs.size(entry.gang)) is None:
            self._owe(entry, set())
            return None
        sent = self.sent(entry)
        if entry.owed and not sent and (not entry.state.holds_cards or len(entry.state.running) >= size):
            self._owe(entry, set())
        return need_of(entry.state, size, sent, entry.owed, entry.succeeded or 0)

    def sent(self, entry: Entry) -> set[str]:
        """The members whose Binding is under way."""
        return set(filter(self._ledger.is_being_bound, entry.state.waiting))

    def decide(self, entry: Entry, *, in_filter: bool = False) -> None:
        """Starts an attempt if the gang fits, and otherwise notes why it waits."""
        started = time.monotonic()
        fit = self._judge(entry, in_filter)
        if fit and (ahead := self._due_before(entry)):
            for other in ahead:
                if time.monotonic() < started + _OTHERS_SECONDS and (found := self._judge(other, False)):
                    self._start(other, found)
            if any(other.attempt for other in ahead):
                fit = self._judge(entry, in_filter)
        if fit:
            self._start(entry, fit)
        elif entry.wait and entry.wait.cause in (Cause.ROOM, Cause.QUOTA):
            entry.rest_until = started + (time.monotonic() - started) / _PLANNING_PART

    def _due_before(self, entry: Entry) -> list[Entry]:
        now, rank = time.monotonic(), entry.rank
        due = (other for other in self.entries.values() if other.state.waiting and self.is_due(other, now))
        return sorted((other for other in due if other.rank < rank), key=lambda other: other.rank)

    def _judge(self, entry: Entry, in_filter: bool) -> _Fit | None:
        entry.due, entry.freed, entry.rest_until = math.inf, self._freed, 0.0
        found = self._wait_or_fit(entry, in_filter)
        if isinstance(found, _Fit):
            return found
        self._set_wait(entry, found)
        if self.sent(entry):
            # If a Binding in doubt turns out not to have landed, no pod changes to say so.
            entry.due = min(entry.due, time.monotonic() + _IN_DOUBT_SECONDS)
        return None

    def _wait_or_fit(self, entry: Entry, in_filter: bool) -> Wait | _Fit | None:
        gang, now = entry.gang, time.monotonic()
        # 1. See whether members must go together, and whether they are all there.
        if (need := self.need(entry)) is None:
            return reasons.for_size(gang) if entry.state.waiting and self._is_awaited(gang) else None
        if not need.ready:
            return None
        if need.missing:
            return reasons.for_members(entry.state, self._ledger.gangs.size(gang) or 0, need.missing)
        if need.replaces:
            longest = _LONGEST_AFTER_LOSS_SECONDS - (time.time() - min(each.pod.created for each in need.ready))
            if (left := min(entry.lost_at + _AFTER_LOSS_SECONDS - now, longest)) > 0:
                entry.due = now + left
                return reasons.for_turn(gang)
        if not need.together:
            return None
        # 2. Sit out a back-off.
        if entry.is_evicting or now < entry.retry_at:
            entry.due = math.inf if entry.is_evicting else entry.retry_at
            return reasons.for_retry(gang, entry.failure)
        # 3. Plan.
        try:
            with confined("a member"):
                found = self._fit(entry, need)
        except GpusliceError as error:
            return reasons.for_unplannable(gang, str(error))
        if isinstance(found, Wait):
            return found
        # 4. Let others go first.
        priority = found.members[need.together - 1].pod.priority
        return reasons.for_turn(gang) if self._must_yield(entry, priority, in_filter) else found

    def _fit(self, entry: Entry, need: Need) -> Wait | _Fit:
        """Plans the members that kube-scheduler does not refuse. A partial gang is completed by those that it names."""
        gang, ready = entry.gang, need.ready[: need.together] if entry.owed else need.ready
        if too_much := why_too_intricate(ready, entry.offered, self._ledger):
            return reasons.for_unplannable(gang, too_much)
        members = self._nodes.members(ready, entry.offered)
        refused = self._refused(entry, members)
        is_refused = len(members) - len(refused) < need.together
        members = members if is_refused else [member for member in members if member.pod.uid not in refused]
        plan = self._plan(entry, members, need.together)
        if isinstance(plan, Wait):
            entry.has_yielded = False
            # Nobody saves or makes room for a gang that could not use it.
            if is_refused or entry.failures >= _FAILURES_BEFORE_NO_HELP:
                self._unplaced.remove(entry.gang)
            else:
                may_preempt = all(each.spec.get("preemptionPolicy") != "Never" for each in need.ready)
                for_quota, offered = plan.cause is Cause.QUOTA, dict(entry.offered)
                self._unplaced.add(UnplacedGang(gang, tuple(members), need.together, for_quota, may_preempt, offered))
            return plan
        return reasons.for_member(gang, min(refused.values())) if is_refused else _Fit(need, members, plan)

    def _refused(self, entry: Entry, members: list[Member]) -> dict[str, str]:
        """By UID, the names of the members that kube-scheduler has tried without passing any node for them."""
        if entry.owed and not entry.failures:
            # A new leader has yet to hear of any.
            return {}
        unseen = [m for m in members if entry.state.waiting[m.pod.uid].tried and m.pod.uid not in entry.offered]
        return {member.pod.uid: member.pod.name for member in self._nodes.refused(unseen)}

    def _plan(self, entry: Entry, members: list[Member], needed: int) -> GangPlan | Wait:
        ledger, snapshot = self._ledger, room_for(self._ledger, members, takes_saved=True)
        plan = plan_gang(members, snapshot, self._placer, needed)
        planned = {each.pod.uid for each in plan.placed}
        chosen = [member for member in members if member.pod.uid in planned] if plan.fits else members[:needed]
        if over_quota := reasons.for_quota(entry.gang, chosen, snapshot, ledger):
            return over_quota
        if not plan.fits:
            is_saved_for = any(member.pod.uid in ledger.saved.pods for member in members)
            return reasons.for_room(entry.gang, plan, needed, is_saved_for=is_saved_for)
        # Only a gang that fits is kept out by saved room. Any other waits, or preempts, as if there were none.
        saved = [] if entry.owed else ledger.saved_from(weakest(members))
        if saved:
            plan = plan_gang(members, room_for(ledger, members, takes_saved=False), self._placer, needed)
        return plan if plan.fits else reasons.for_saved(entry.gang, saved)

    def _must_yield(self, entry: Entry, priority: int, in_filter: bool) -> bool:
        now = time.monotonic()
        if entry.owed:
            return False
        if now < entry.unwakeable_until and not in_filter:
            entry.due = entry.unwakeable_until
            return True
        # Gangs whose members keep each other out would fail together again, so second tries are made one at a time.
        # Not for long, or gangs that always fail would keep the others from theirs.
        is_second_try = entry.failures and now < entry.retry_at + QUEUED_SECONDS
        if is_second_try and any(other.attempt and other.failures for other in self.entries.values()):
            entry.due = now + _YIELD_SECONDS / 4
            return True
        # In filter, kube-scheduler has already taken the pods in order of priority.
        if not in_filter and not entry.has_yielded and self._is_outranked(priority):
            entry.has_yielded, entry.due = True, now + _YIELD_SECONDS
            return True
        return False

    def _set_wait(self, entry: Entry, wait: Wait | None) -> None:
        if wait is None or wait.cause not in (Cause.ROOM, Cause.QUOTA):
            self._unplaced.remove(entry.gang)
        if (wait and wait.headline) != (entry.wait and entry.wait.headline):
            entry.wait_since, entry.is_told = time.monotonic(), False
        entry.wait = wait

    def _start(self, entry: Entry, fit: _Fit) -> None:
        self._set_wait(entry, reasons.for_turn(entry.gang))
        entry.has_yielded = False
        entry.attempt = attempt = Attempt(
            entry.gang,
            fit.members,
            fit.plan,
            ledger=self._ledger,
            placer=self._placer,
            binder=self._binder,
            term=self.term,
            meets=not entry.owed,
            founds=not fit.need.replaces,
            on_end=partial(self._ended, entry),
        )
        # A free choice can spoil the plan. And Kubernetes' own gang trial binds nothing until all have been filtered.
        attempt.open_to_choice &= not entry.failures and entry.gang.convention is not Convention.KUBERNETES
        if entry.owed:
            entry.owed = attempt.unbound.keys() | self.sent(entry)
        self._on_start(entry, attempt)

    def _ended(self, entry: Entry, attempt: Attempt) -> None:
        entry.attempt, entry.due = None, 0.0
        (metrics.GANGS_ABORTED if attempt.failure else metrics.GANGS_PLACED).inc()
        if not attempt.failure:
            entry.failures, entry.retry_at = 0, 0.0
            self._owe(entry, entry.owed - set(attempt.members))
            return
        log.info("gave up an attempt at a gang", extra={"gang": entry.gang.name, "cause": attempt.failure})
        if attempt.committed and attempt.founds:
            self._owe(entry, attempt.unbound.keys() | (entry.owed - set(attempt.members)), since=attempt.progressed_at)
        if attempt.culprit in attempt.absent and not entry.unwakeable_until:
            entry.offered.pop(attempt.culprit, None)
        entry.failures, entry.failure = entry.failures + 1, attempt.failure
        if not entry.owed or entry.failures > 1:
            backoff = min(2.0 ** min(entry.failures - 1, 16), _LONGEST_BACKOFF_SECONDS)
            entry.retry_at = time.monotonic() + backoff * random.uniform(0.5, 1)
        self._set_wait(entry, reasons.for_retry(entry.gang, entry.failure))
        self._on_abort(entry, attempt)

    def _owe(self, entry: Entry, owed: set[str], since: float | None = None) -> None:
        deadline = (since or time.monotonic()) + self._ledger.settings.partial_gang_seconds
        entry.owed, entry.evict_at = owed, min(entry.evict_at, deadline) if owed else math.inf

    def _changed(self, gang: Gang) -> None:
        state, entry, now = self._ledger.gangs.states.get(gang), self.entries.get(gang), time.monotonic()
        if state is None:
            self._unplaced.remove(gang)
            if (entry := self.entries.pop(gang, None)) and entry.attempt:
                entry.attempt.abort("its members were deleted")
            return
        entry = entry or self.entries.setdefault(gang, Entry(state))
        entry.due, entry.is_told = 0.0, False
        if state.joined != entry.joined:
            entry.joined, entry.joined_at, entry.succeeded, entry.rest_until = state.joined, now, None, 0.0
            entry.failures, entry.retry_at = min(entry.failures, 1), min(entry.retry_at, now + 1)
        if state.lost != entry.lost:
            entry.lost, entry.lost_at, entry.succeeded = state.lost, now, None
        for by_uid in (entry.offered, entry.told):
            if len(by_uid) > 2 * len(state.waiting):
                for uid in by_uid.keys() - state.waiting.keys():
                    del by_uid[uid]

    def _bound(self, pod: PodInfo) -> None:
        if pod.gang and (entry := self.entries.get(pod.gang)):
            if pod.uid in entry.owed:
                entry.evict_at = math.inf
                self._owe(entry, entry.owed - {pod.uid})
            if entry.attempt:
                entry.attempt.mark_bound(pod.uid)

    def _uncordoned(self) -> None:
        """Has the members woken, since only kube-scheduler can add the node to those that it offers them."""
        for entry in self.entries.values():
            entry.retell(entry.told, time.monotonic() + AFTER_UNCORDON_SECONDS)

    def _room_freed(self, _where: str) -> None:
        self._freed += 1

"""Answers filter and bind for the members of gangs, and does what they wait for in between."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine

from allocator import metrics
from allocator.binding.binder import Binder, BindRefused
from allocator.binding.fencing import NudgeRefused
from allocator.binding.leadership import Leadership
from allocator.gangs.attempt import Attempt
from allocator.gangs.calls import GangCalls
from allocator.gangs.entry import Entry
from allocator.gangs.groups import GroupSizes
from allocator.gangs.needs import count_succeeded
from allocator.gangs.queue import GangQueue
from allocator.gangs.reasons import Cause, for_turn
from allocator.gangs.unplaced import UnplacedGangs
from allocator.scheduling.other_devices import nodes_lacking_devices
from allocator.scheduling.placer import Placer
from allocator.scheduling.rejections import shared_set
from allocator.scheduling.scheduler import FilterResult, NotNow
from allocator.scheduling.steady import Reason, SteadyReasons
from allocator.scheduling.unschedulable import UnschedulablePods, now_fitting
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.errors import counted
from gpuslice.core.gang import Gang, membership_of
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError

log = logging.getLogger(__name__)

# Below the delay with which single pods are woken, so that a gang sees those that outrank it.
_TICK_SECONDS = 0.03
_STANDBY_SECONDS = 0.25
# A refusal costs a member four writes and a back-off, so filter waits for a gang whose members come this fast.
_GAP_SECONDS = 0.25
_WATCH_SECONDS = 1.0
# That stops kube-scheduler, so it is rationed: at most this long at once, and this part of the time.
_MOST_LINGER_SECONDS, _LINGER_PART = 3.0, 0.25
# How long a reason must have stood before members are woken only to hear it.
_RETELL_SECONDS, _RETELL_SECONDS_EACH = 1.0, 0.05
# How long a gang must have lacked members before we ask whether they have finished. A Job makes its pods each second.
_LAST_WAVE_SECONDS = 3.0
_RETRY_SECONDS = 5.0


class GangScheduler:
    def __init__(
        self,
        kube: Kube,
        ledger: Ledger,
        placer: Placer,
        leadership: Leadership,
        binder: Binder,
        singles: UnschedulablePods,
    ) -> None:
        self._ledger, self._placer, self._leadership, self._singles = ledger, placer, leadership, singles
        self._calls = GangCalls(kube, ledger.settings)
        self._resized: set[Gang] = set()
        self.sizes = GroupSizes(kube, ledger.settings, self._resized.add)
        ledger.gangs.size_elsewhere = self.sizes.size_of
        ledger.gangs.on_changed.append(lambda g: None if g in ledger.gangs.states else self.sizes.await_anew(g))
        self.unplaced = UnplacedGangs()
        self._queue = GangQueue(
            ledger,
            placer,
            binder,
            self.unplaced,
            is_awaited=self.sizes.is_awaited,
            is_outranked=self._is_outranked,
            on_start=self._wake_members,
            on_abort=self._report,
        )
        binder.on_voided.append(self._queue.keep_room)
        self._steady = SteadyReasons()
        self._tasks: asyncio.TaskGroup | None = None
        # When kube-scheduler last asked about any pod, and until when filter has used up its ration of waiting.
        self.last_call = self._lingered_until = 0.0
        self._looking_up: set[Entry] = set()

    async def filter(
        self, pod: Pod, nodes: list[str], term: str, has_preferences: Callable[[Json, list[str]], bool]
    ) -> FilterResult | None:
        """The answer for a member of a gang, or None for a pod that is placed alone."""
        if term != self._queue.term:
            self._queue.begin(term)
        if (membership := membership_of(pod, self._ledger.settings)) is None:
            return None
        uid, gang = pod["metadata"]["uid"], membership.gang
        # 1. Let the watch catch up, since only it shows the members in the order in which they came and went.
        if membership.size or self.sizes.size_of(gang) or self.sizes.is_awaited(gang):
            await self._linger(lambda: self._is_unseen(uid, gang), _WATCH_SECONDS)
            await self._linger(lambda: self._is_growing(uid, gang), _MOST_LINGER_SECONDS)
            if self._is_unseen(uid, gang) or self._leadership.term != term:
                raise NotNow(f"gpuslice has yet to see this pod as a member of gang {gang}")
        entry = self._queue.entries.get(gang)
        member = entry.state.waiting.get(uid) if entry else None
        if entry is None or member is None or not member.ours:
            return None
        if self._ledger.is_being_bound(uid):
            raise NotNow("an earlier Binding of this pod has landed, or may yet")
        lacking = nodes_lacking_devices(pod["spec"], nodes, self._ledger)
        if not (usable := [node for node in nodes if node not in lacking] if lacking else nodes):
            return None
        # 2. Plan the gang, unless it is booked.
        if entry.attempt is None:
            self._consider(entry, uid, frozenset(usable))
        entry.told.pop(uid, None)
        if entry.wait is None:
            return None
        self._singles.remove(uid)
        # 3. Give a booked member its node.
        if (attempt := entry.attempt) and uid in attempt.unbound:
            if feasible := await attempt.filter(pod, usable, has_preferences(pod["spec"], usable)):
                metrics.FILTERED.labels("fits").inc()
                return FilterResult(feasible)
            attempt.abort(f"kube-scheduler passed {member.pod.name} only for nodes without GPU room", uid)
        # 4. Refuse any other.
        self._drop_own_hold(uid)
        _, headline, detail = entry.wait or for_turn(gang)
        entry.told[uid] = headline
        reason = self._steady.word(pod, Reason(headline + detail, (headline,))) if detail else headline
        metrics.FILTERED.labels("waits").inc()
        return FilterResult([], dict.fromkeys(nodes, reason))

    async def bind(self, uid: str, node: str, term: str) -> bool:
        """Binds a member together with the others. Returns False, having done nothing, for a pod that goes alone."""
        if (state := self._ledger.gangs.of(uid)) is None or uid not in state.waiting or not state.waiting[uid].ours:
            return False
        if term != self._queue.term:
            self._queue.begin(term)
        entry = self._queue.entries[state.gang]
        if entry.attempt and uid in entry.attempt.unbound:
            await entry.attempt.bind(uid, node)
            return True
        if (need := self._queue.need(entry)) and (need.together or need.missing):
            self._drop_own_hold(uid)
            cause = entry.failure or "it has changed since this pod's node was chosen"
            raise BindRefused(f"gang {state.gang} will be tried again, because {cause}")
        return False

    def waiting(self) -> Counter[Cause]:
        """How many gangs wait, by cause."""
        return Counter(entry.wait.cause for entry in self._queue.entries.values() if entry.wait and not entry.attempt)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                resized = set(self._resized)
                self._resized.clear()
                for gang in [gang for gang in self._queue.entries if gang.group in resized] if resized else ():
                    self._ledger.gangs.changed(gang)
                if (term := self._leadership.term) is None:
                    self._queue.pause()
                    await asyncio.sleep(_STANDBY_SECONDS)
                    continue
                if term != self._queue.term:
                    self._queue.begin(term)
                await self._sweep(term)

    async def _sweep(self, term: str) -> None:
        queue, now = self._queue, time.monotonic()
        active = [e for e in queue.entries.values() if e.state.waiting or e.attempt or e.owed or e.wait]
        for entry in active:
            self._tend(entry, now)
        due = [entry for entry in active if queue.is_due(entry, now) and entry.rest_until <= now]
        for entry in sorted(due, key=lambda entry: entry.rank):
            is_current = self._leadership.term == term and queue.entries.get(entry.gang) is entry
            if is_current and queue.is_due(entry, time.monotonic()):
                queue.decide(entry)
                await asyncio.sleep(0)
        # Resting in proportion keeps many hopeless gangs from taking the CPU.
        await asyncio.sleep(min(4 * (time.monotonic() - now), 1.0))

    def _tend(self, entry: Entry, now: float) -> None:
        """Acts on the gang's deadlines."""
        if entry.attempt:
            entry.attempt.check(now, self.last_call, self._ledger.settings.partial_gang_seconds)
        if entry.evict_at <= now and not entry.is_evicting and not self._queue.sent(entry):
            if entry.attempt:
                entry.attempt.abort("it stayed partial for too long")
            self._queue.need(entry)
            if entry.owed:
                entry.is_evicting, entry.failure = True, "it stayed partial for too long"
                self._spawn(self._evict(entry))
        if entry.attempt or self._queue.is_due(entry, now):
            return
        is_short = entry.wait and entry.wait.cause is Cause.MEMBERS and entry.succeeded is None
        is_quiet = now - max(entry.joined_at, entry.lost_at) > _LAST_WAVE_SECONDS
        if is_short and is_quiet and entry not in self._looking_up:
            self._looking_up.add(entry)
            self._spawn(self._count_succeeded(entry))
        if not entry.is_told and entry.retell_at <= now:
            self._retell(entry, now)

    def _retell(self, entry: Entry, now: float) -> None:
        """Wakes the members that we refused and that may now go alone, or whose reason is no longer true."""
        members, told = entry.state.ready, entry.told
        if entry.wait is None:
            outdated = [each.pod for each in members if each.pod.uid in told]
            told.clear()
        elif entry.wait.cause is Cause.TURN:
            outdated = []
        elif now - entry.wait_since > _RETELL_SECONDS + _RETELL_SECONDS_EACH * len(members):
            outdated = [m.pod for m in members if m.tried and told.get(m.pod.uid) != entry.wait.headline]
            told.update(dict.fromkeys((pod.uid for pod in outdated), entry.wait.headline))
        else:
            return
        entry.is_told = True
        if outdated:
            self._spawn(self._wake(entry, outdated))

    def _consider(self, entry: Entry, uid: str, offered: frozenset[str]) -> None:
        now = time.monotonic()
        if entry.offered.get(uid) != offered:
            entry.offered[uid], entry.due = shared_set(offered), 0.0
        if (self._queue.is_due(entry, now) or entry.unwakeable_until) and now >= entry.rest_until:
            self._queue.decide(entry, in_filter=True)

    def _drop_own_hold(self, uid: str) -> None:
        """Releases the room that a member was given while it could still go alone."""
        if (held := self._ledger.reservations.get(uid)) and not held.is_firm and not self._ledger.is_claimant(uid):
            self._ledger.release(uid)

    def _is_unseen(self, uid: str, gang: Gang) -> bool:
        state = self._ledger.gangs.of(uid)
        return state is None or state.gang != gang or (uid in state.waiting and state.waiting[uid].gated)

    def _is_growing(self, uid: str, gang: Gang) -> bool:
        """Whether the gang lacks members or a size, and one came just now."""
        entry = self._queue.entries.get(gang)
        if entry is None or entry.attempt or time.monotonic() - entry.joined_at > _GAP_SECONDS:
            return False
        need = self._queue.need(entry)
        if need is None:
            return self.sizes.is_awaited(gang)
        # A member with no GPU may be queued behind this one.
        return need.missing > sum(not each.ours for each in entry.state.waiting.values())

    async def _linger(self, is_worth_it: Callable[[], bool], seconds: float) -> None:
        started = time.monotonic()
        used = max(0.0, self._lingered_until - started) * _LINGER_PART
        deadline = started + min(seconds, _MOST_LINGER_SECONDS - used)
        while is_worth_it() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
            self.last_call = time.monotonic()
        self._lingered_until = max(self._lingered_until, started) + (time.monotonic() - started) / _LINGER_PART

    def _is_outranked(self, priority: int) -> bool:
        higher = (waiter for waiter in self._singles.waiters.values() if waiter.pod.priority > priority)
        return any(now_fitting(higher, self._ledger, self._placer))

    def _wake_members(self, entry: Entry, attempt: Attempt) -> None:
        asleep = [m.pod for uid in attempt.unbound if (m := entry.state.waiting[uid]).tried or uid in entry.told]
        if asleep:
            self._spawn(self._wake(entry, asleep, attempt))

    async def _wake(self, entry: Entry, pods: list[PodInfo], attempt: Attempt | None = None) -> None:
        def note_progress() -> None:
            if attempt:
                attempt.progressed_at = time.monotonic()

        # Checked as late as can be, since a nudge makes a member's Binding conflict.
        asleep = (pod for pod in pods if not attempt or not (attempt.has_ended or pod.uid in attempt.passed))
        failures = await self._calls.wake((pod for pod in asleep if self._leadership.term), note_progress)
        if not failures:
            entry.unwakeable_until = 0.0
        elif all(isinstance(error, NudgeRefused) for error in failures.values()):
            entry.unwakeable_until = math.inf
        else:
            # That may pass, and nothing else would bring these members back for five minutes.
            entry.unwakeable_until = time.monotonic() + _RETRY_SECONDS
            entry.retell(failures, entry.unwakeable_until)

    def _report(self, entry: Entry, attempt: Attempt) -> None:
        waiting = entry.state.waiting
        member = waiting.get(attempt.culprit) or next(iter(waiting.values()), None)
        if member and self._leadership.term:
            message = f"Gang {entry.gang} gave up its room and will be tried again, because {attempt.failure}"
            self._spawn(self._calls.warn(member.pod, "GangAborted", message))

    async def _count_succeeded(self, entry: Entry) -> None:
        members = entry.joined, entry.lost
        try:
            finished = await self._calls.finished(entry.gang)
            if members == (entry.joined, entry.lost):
                size = self._ledger.gangs.size(entry.gang)
                entry.succeeded, entry.due = count_succeeded(entry.state, finished, size), 0.0
        except KubeError as error:
            log.warning("cannot list the finished members of gang %s: %s", entry.gang, error)
            await asyncio.sleep(_RETRY_SECONDS)
        self._looking_up.discard(entry)

    async def _evict(self, entry: Entry) -> None:
        """Evicts the bound members of a partial gang. One that may not go stays, and is asked for again later."""
        state, patience = entry.state, self._ledger.settings.partial_gang_seconds
        why = f"gang {entry.gang} was still without {counted(len(entry.owed), 'member')} after {patience} s"
        # Last go those whose record would tell a new leader that the gang is partial.
        pods = sorted(state.running, key=lambda pod: not entry.owed.isdisjoint(state.peers.get(pod.uid, ())))
        for pod in (pod for pod in pods if pod.grants and self._leadership.term == self._queue.term):
            if self._queue.entries.get(entry.gang) is not entry:
                break
            if not (refusal := await self._calls.evict(pod, why)):
                self._ledger.mark_terminating(pod.uid, time.time() + patience)
            elif pod.uid not in entry.blocked:
                entry.blocked.add(pod.uid)
                await self._calls.warn(pod, "GangEvictionBlocked", f"Keeps its GPU although {why}: {refusal}")
        entry.is_evicting, entry.due = False, 0.0
        if entry.owed:
            entry.evict_at = time.monotonic() + patience

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        assert self._tasks is not None
        self._tasks.create_task(work)

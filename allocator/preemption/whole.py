"""Evicts a gang whole, although the API server takes one pod at a time.

Every member is first marked with a condition that names the one to go first. Once that one has gone the gang is
broken, and whoever leads evicts the marked rest, after a refusal or a failover too.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from allocator.binding.leadership import Leadership
from allocator.preemption.eviction import Evictor, for_each
from allocator.preemption.victims import STUCK_SECONDS
from allocator.state.gangs import GangState
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.gang import Gang
from gpuslice.kube.errors import KubeError, Unavailable

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 10.0
# After this long replacements may join the members that are left, since a budget may be waiting for just that.
_STALLED_SECONDS = 30.0
# The API server abandons any request after this long, so an earlier leader's first eviction can land no later.
_IN_DOUBT_SECONDS = 60.0


class WholeEvictions:
    def __init__(self, evictor: Evictor, ledger: Ledger, leadership: Leadership) -> None:
        self._evictor = evictor
        self._ledger = ledger
        self._leadership = leadership
        self._under_way: set[Gang | None] = set()
        # For each gang that was left with marks: when that was noticed, and when to look again.
        self._left: dict[Gang, tuple[float, float]] = {}

    async def evict(self, unit: Sequence[PodInfo], preemptor: PodInfo) -> bool:
        """Evicts a lone pod or a gang's members. With False none has gone, and with True all have or will."""
        first, *rest = unit
        if not rest:
            return await self._evict(first, preemptor)
        if first.gang in self._under_way:
            return False
        # A gang that was broken earlier stays marked so, whatever becomes of this eviction.
        gone = min({pod.evicted_after for pod in unit} - {"", *(pod.uid for pod in unit)}, default="")
        if not gone and (state := self._ledger.gangs.of(first.uid)):
            state.eviction_stalled = False
        self._under_way.add(first.gang)
        is_intact = not gone
        try:
            marked = await for_each(unit, lambda pod: self._evictor.mark(pod, gone or first.uid))
            if not (all(marked) and self._leadership.term):
                return False
            try:
                if not await self._evict(first, preemptor):
                    return False
            except (Unavailable, asyncio.CancelledError):
                is_intact = False
                raise
            is_intact = False
            await for_each(rest, lambda pod: self._try_to_evict(pod, preemptor))
            return True
        finally:
            # Marks that stayed would have the gang evicted if its first member merely finished.
            if is_intact:
                await self._unmark(unit)
            self._under_way.discard(first.gang)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await self.sweep(time.monotonic())

    async def sweep(self, now: float) -> None:
        """Finishes each eviction that stopped half way, and takes back the marks of each that never began."""
        states = self._ledger.gangs.states if self._leadership.term else {}
        marked = [state for state in states.values() if any(pod.evicted_after for pod in state.running)]
        self._left = {s.gang: self._left.get(s.gang, (now, now)) for s in marked if s.gang not in self._under_way}
        for gang, (since, due) in list(self._left.items()):
            if due <= now and self._leadership.term and gang in states and gang not in self._under_way:
                self._left[gang] = since, now + min(now - since, _LONGEST_RETRY_SECONDS)
                await self._settle(states[gang], now - since)

    async def _settle(self, state: GangState, seconds: float) -> None:
        running = {pod.uid: pod for pod in state.running}
        marked = [pod for pod in running.values() if pod.evicted_after]
        if seconds >= _STALLED_SECONDS and not state.eviction_stalled:
            state.eviction_stalled = True
            self._ledger.gangs.changed(state.gang)
        if all(pod.evicted_after in running for pod in marked):
            if seconds >= _IN_DOUBT_SECONDS:
                await self._unmark(marked)
        elif state.eviction_stalled and len(marked) < len(running) >= (self._ledger.gangs.size(state.gang) or 0):
            # Replacements have made it whole again.
            await self._unmark(marked)
        else:
            await for_each(marked, lambda pod: self._try_to_evict(pod, None))

    async def _evict(self, pod: PodInfo, preemptor: PodInfo | None) -> bool:
        if evicted := await self._evictor.evict(pod, preemptor):
            # The next preemptor must count on this room, even before the watch reports the eviction.
            self._ledger.mark_terminating(pod.uid, time.time() + STUCK_SECONDS)
        return evicted

    async def _try_to_evict(self, pod: PodInfo, preemptor: PodInfo | None) -> None:
        try:
            if not await self._evict(pod, preemptor):
                await self._evictor.tell_left_behind(pod)
        except KubeError as error:
            log.warning("could not evict %s with the rest of its gang: %s; retrying", pod.key, error)

    async def _unmark(self, pods: Sequence[PodInfo]) -> None:
        with suppress(KubeError):
            await for_each(pods, lambda pod: self._evictor.mark(pod, None))

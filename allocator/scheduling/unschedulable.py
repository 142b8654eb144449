"""Pods that were refused for room or quota. kube-scheduler would leave them for five minutes, so we wake them."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from allocator.binding.fencing import NudgeRefused, nudge
from allocator.scheduling.placer import Placer, Unfinished
from allocator.scheduling.uncharged import why_uncovered
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.05
_SWEEP_SECONDS = 0.5
# kube-scheduler retries every pod within five minutes, so one not heard of for longer is not ours to wake.
_FORGET_SECONDS = 420.0
_WOKEN_PER_SWEEP = 32
_AFTER_REFUSAL_SECONDS = 5.0
# kube-scheduler 1.25 retries no pod for an uncordon. Later ones have by this time, and then nothing is written.
AFTER_UNCORDON_SECONDS = 2.0


@dataclass(slots=True)
class Waiter:
    pod: PodInfo
    # The nodes that passed kube-scheduler's own filters.
    nodes: frozenset[str]
    # Monotonic times.
    refused_at: float
    retry_at: float = float("inf")
    # It was last refused for its namespace's quota.
    for_quota: bool = False
    # That quota has changed since, so the reason in the pod's condition is no longer true.
    outdated: bool = False


def now_fitting(waiters: Iterable[Waiter], ledger: Ledger, placer: Placer) -> Iterator[Waiter]:
    """The pods that fit now, all together and highest priority first, so that one freed share does not wake all."""
    snapshot = ledger.snapshot()
    hopeless: set[Hashable] = set()
    for waiter in sorted(waiters, key=lambda w: (-w.pod.priority, w.refused_at)):
        pod, trial = waiter.pod, snapshot
        question = pod.demand, waiter.nodes, ledger.quotas.covering(pod), len(ledger.saved_from(pod))
        if claim := ledger.reservations.get(pod.uid):
            trial = snapshot.fork()
            trial.release(claim.pod)
        elif question in hopeless:
            continue
        seen = trial if claim and claim.is_ahead else ledger.open_to(pod, trial)
        try:
            placement = None if why_uncovered(pod, ledger) else placer.best(seen.within_quota(pod), waiter.nodes, seen)
        except Unfinished:
            yield waiter
            return
        if placement is None:
            hopeless.add(question)
            continue
        snapshot = trial
        snapshot.place(pod, placement.node, placement.assignment)
        yield waiter


class UnschedulablePods:
    def __init__(self, kube: Kube, ledger: Ledger, placer: Placer) -> None:
        self._kube = kube
        self._ledger = ledger
        self._placer = placer
        self.waiters: dict[str, Waiter] = {}
        # Called each time that a pod is refused.
        self.on_refused: list[Callable[[Waiter], None]] = []
        self._freed: set[str] = set()
        self._freed_namespaces: set[str] = set()
        # By UID: when a pod was last refused for quota, in Unix time.
        self._over_quota_at: dict[str, float] = {}
        self._something_freed = asyncio.Event()
        ledger.quotas.on_freed.append(self._quota_freed)
        ledger.quotas.on_changed.append(self._quota_changed)
        ledger.on_room_freed.append(self._room_freed)
        ledger.on_uncordoned.append(self._uncordoned)
        ledger.on_pod_bound.append(lambda pod: self.remove(pod.uid))

    def add(self, pod: PodInfo, nodes: frozenset[str], *, for_quota: bool = False) -> None:
        self.waiters[pod.uid] = Waiter(pod, nodes, time.monotonic(), for_quota=for_quota)
        if for_quota:
            self._over_quota_at[pod.uid] = time.time()
        for listener in self.on_refused:
            listener(self.waiters[pod.uid])

    def remove(self, uid: str) -> None:
        self.waiters.pop(uid, None)
        self._over_quota_at.pop(uid, None)

    def seconds_without_room(self) -> list[float]:
        """How long each pod has waited that waits for room. Time spent over its own quota does not count."""
        now, pods = time.time(), (waiter.pod for waiter in self.waiters.values() if not waiter.for_quota)
        return [now - self._over_quota_at.get(pod.uid, pod.created) for pod in pods]

    def retry_in(self, pod: PodInfo, seconds: float) -> None:
        """Wakes the pod then, whether or not it fits."""
        now = time.monotonic()
        self.waiters.setdefault(pod.uid, Waiter(pod, frozenset(), now)).retry_at = now + seconds

    def _room_freed(self, node: str) -> None:
        if self.waiters:
            self._freed.add(node)
            self._something_freed.set()

    def _uncordoned(self) -> None:
        soon = time.monotonic() + AFTER_UNCORDON_SECONDS
        for waiter in self.waiters.values():
            waiter.retry_at = min(waiter.retry_at, soon)

    def _quota_freed(self, namespace: str) -> None:
        if self.waiters:
            self._freed_namespaces.add(namespace)
            self._something_freed.set()

    def _quota_changed(self, namespace: str) -> None:
        for waiter in self.waiters.values():
            if waiter.for_quota and waiter.pod.namespace == namespace:
                waiter.outdated = True

    async def run(self) -> None:
        async with asyncio.TaskGroup() as wakings:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SWEEP_SECONDS):
                        await self._something_freed.wait()
                await asyncio.sleep(_GATHER_SECONDS)
                self._something_freed.clear()
                for waiter in self._due():
                    # Not awaited: a slow webhook in one namespace must not keep the others' pods waiting.
                    wakings.create_task(self._wake(waiter))

    def _due(self) -> list[Waiter]:
        now = time.monotonic()
        self.waiters = {uid: w for uid, w in self.waiters.items() if now - w.refused_at < _FORGET_SECONDS}
        freed, self._freed = self._freed, set()
        namespaces, self._freed_namespaces = self._freed_namespaces, set()
        asleep = (w for w in self.waiters.values() if w.retry_at > now)
        hopeful = [w for w in asleep if w.pod.namespace in namespaces or not freed.isdisjoint(w.nodes)]
        due = list(islice(now_fitting(hopeful, self._ledger, self._placer), _WOKEN_PER_SWEEP))
        if due:
            # A woken pod may fail kube-scheduler's other filters and leave the room, so the next sweep looks again.
            self._freed, self._freed_namespaces = freed, namespaces
        due += islice((w for w in self.waiters.values() if w.retry_at <= now), _WOKEN_PER_SWEEP)
        # These are woken only to be told the new numbers, so they come after every pod that can be placed.
        due = due or list(islice((w for w in self.waiters.values() if w.outdated), _WOKEN_PER_SWEEP))
        for waiter in due:
            del self.waiters[waiter.pod.uid]
        return due

    async def _wake(self, waiter: Waiter) -> None:
        try:
            await nudge(self._kube, waiter.pod.namespace, waiter.pod.name)
        except KubeError as error:
            log.warning("could not wake %s: %s", waiter.pod.key, error)
            if waiter.pod.uid not in self._ledger.bound:
                again = time.monotonic() + (_AFTER_REFUSAL_SECONDS if isinstance(error, NudgeRefused) else 1)
                # It keeps its age, so the tries end when kube-scheduler's own retry is due.
                self.waiters.setdefault(
                    waiter.pod.uid, replace(waiter, nodes=frozenset(), retry_at=again, outdated=False)
                )

"""The steps that a device plugin needs around a Binding. Ours needs none."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from allocator.backends.foreign import Annotations, ForeignBackend
from allocator.backends.registry import foreign_backend_for
from allocator.backends.tencent import TencentBackend
from allocator.binding.handshake.annotating import annotate
from allocator.binding.handshake.finalize import RecordFinalizer
from allocator.binding.handshake.node_lock import UNLOCK_SECONDS, NodeLock
from allocator.binding.handshake.node_queue import NodeQueue
from allocator.binding.handshake.orphans import OrphanCleaner
from allocator.binding.handshake.timeouts import HandshakeTimeout
from allocator.state.backend import Offer
from allocator.state.fit import fit
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.reservation import Reservation
from allocator.state.room import Assignment
from allocator.state.snapshot import Snapshot
from gpuslice.core.errors import GpusliceError
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import annotations_of
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import pod_path

log = logging.getLogger(__name__)

# kube-scheduler waits 30 s for a bind. Confirming that we lead may take 10 of them, and the Binding 8.
QUEUE_SECONDS = 10.0
_TICK_SECONDS = 0.1


class NotDelivered(GpusliceError):
    """The device plugin cannot take the pod now. kube-scheduler shows the message and tries again in a second."""


class PreBind:
    def __init__(self, kube: Kube, ledger: Ledger, settings: Settings, is_leading: Callable[[], bool]) -> None:
        plugin = foreign_backend_for(settings)
        self._other = _Handshake(kube, ledger, plugin, is_leading) if plugin else None

    @asynccontextmanager
    async def delivering(self, pod: Pod, booking: Reservation) -> AsyncIterator[Annotations]:
        """Yields the annotations that ride on the Binding beside our record. The Binding is made inside.

        The reservation may move to other cards of its node before that. A GpusliceError refuses the bind.
        """
        if self._other is None or booking.allocation is None:
            yield {}
        else:
            async with self._other.delivering(pod, booking) as annotations:
                yield annotations

    async def run(self) -> None:
        await (self._other.run() if self._other else asyncio.Event().wait())


class _Handshake:
    def __init__(self, kube: Kube, ledger: Ledger, plugin: ForeignBackend, is_leading: Callable[[], bool]) -> None:
        self._kube = kube
        self._ledger = ledger
        self._plugin = plugin
        self._is_leading = is_leading
        self._queue = NodeQueue(ledger)
        self._timeout = HandshakeTimeout(kube, ledger, plugin)
        self._lock = NodeLock(kube, plugin, plugin.lock_key, is_leading) if plugin.lock_key else None
        self._orphans = OrphanCleaner(kube, plugin, plugin.search_key) if plugin.search_key else None
        self._finalizer = RecordFinalizer(kube, ledger, plugin) if isinstance(plugin, TencentBackend) else None
        # Nodes whose lock may be left over -> when they were last seen in use, in monotonic time.
        self._maybe_locked: dict[str, float] = {}
        # Set once what earlier leaders and schedulers left has been found.
        self._caught_up = asyncio.Event()

    @asynccontextmanager
    async def delivering(self, pod: Pod, booking: Reservation) -> AsyncIterator[Annotations]:
        node, offer = booking.pod.node, booking.node.offer
        if offer is None or not offer.one_at_a_time:
            await self._remove_stale_annotations(pod, {})
            self._confirm(booking)
            yield {}
            return
        async with AsyncExitStack() as turn:
            try:
                async with asyncio.timeout(QUEUE_SECONDS):
                    await self._caught_up.wait()
                    await turn.enter_async_context(self._queue.turn(node, booking.pod.priority))
                    await self._prepare(pod, booking, offer)
            except TimeoutError:
                cause = "is still busy with other pods" if self._queue.holder(node) else "is locked or slow to reach"
                raise NotDelivered(f"the device plugin on {node} {cause}; this one will be tried again") from None
            self._confirm(booking)
            if self._queue.holder(node):
                raise NotDelivered(f"another scheduler has just bound a pod to {node}; this one will be tried again")
            self._queue.sending(booking)
            yield self._annotations(pod, booking, offer)
        await self._add_labels(booking)

    async def _prepare(self, pod: Pod, reservation: Reservation, offer: Offer) -> None:
        self._confirm(reservation)
        await self._remove_stale_annotations(pod, self._annotations(pod, reservation, offer))
        if self._orphans:
            await self._orphans.clear_the_way(reservation.pod.node)
        if self._lock:
            self._maybe_locked[reservation.pod.node] = time.monotonic()
            await self._lock.take(reservation.pod)

    def _annotations(self, pod: Pod, reservation: Reservation, offer: Offer) -> Annotations:
        assert reservation.allocation is not None
        return self._plugin.annotations(pod["spec"], reservation.allocation, offer, time.time_ns())

    def _confirm(self, reservation: Reservation) -> None:
        """Checks that the reservation still suits its node, which may have changed while the pod queued."""
        ledger, pod = self._ledger, reservation.pod
        if not ledger.holds(reservation):
            raise NotDelivered("the pod was deleted or bound while it waited for the device plugin")
        if over := ledger.over_quota(reservation):
            raise NotDelivered(str(over))
        snapshot = ledger.snapshot(pod.uid)
        room = snapshot.room(pod.node)
        if ledger.nodes[pod.node].info is reservation.node and not room.closed:
            if room.chooser is None and not ledger.is_outdated(reservation):
                return
            if room.chooser is not None and (assignment := self._predict_again(pod, snapshot)):
                ledger.reassign(reservation, assignment)
                return
        raise NotDelivered(f"{pod.node} changed while the pod waited for its device plugin; it will be tried again")

    def _predict_again(self, pod: PodInfo, snapshot: Snapshot) -> Assignment | None:
        """The cards that the plugin will pick. It counts the pods that have reached it, not those that still queue."""
        # Those that queue keep their quota.
        demand, tenants = snapshot.within_quota(pod), self._ledger.nodes[pod.node].tenants.values()
        snapshot.remove_pods(pod.node, (p for p in tenants if p.uid not in self._ledger.bound))
        (room,) = snapshot.rooms_seen_by(demand, [pod.node])
        return fit(demand, room)

    async def _remove_stale_annotations(self, pod: Pod, written: Annotations) -> None:
        """Removes the plugin's annotations from a copied or half-placed pod. A Binding can only add annotations."""
        if stale := [k for k in annotations_of(pod) if k.startswith(self._plugin.key_prefixes) and k not in written]:
            await annotate(self._kube, pod, dict.fromkeys(stale))

    async def _add_labels(self, reservation: Reservation) -> None:
        pod = reservation.pod
        if labels := self._plugin.labels(pod.node):
            try:
                await self._kube.patch(
                    pod_path(pod.namespace, pod.name), {"metadata": {"uid": pod.uid, "labels": labels}}
                )
            except KubeError as error:
                log.warning(
                    "%s runs without the labels that %s's monitor looks for: %s", pod.key, self._plugin.name, error
                )

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._timeout.note_changes()
            answered = self._finalizer.take_answered() if self._finalizer else []
            if not self._is_leading():
                self._caught_up.clear()
                self._timeout.start_patience_again()
                continue
            if self._finalizer:
                await self._finalizer.seal(answered)
            try:
                if not self._caught_up.is_set():
                    await self._catch_up()
                await self._timeout.look()
                await self._clear_left_over_locks()
            except KubeError as error:
                log.warning("cannot tidy up after the %s device plugin: %s", self._plugin.name, error)
                await asyncio.sleep(1)

    async def _catch_up(self) -> None:
        if self._orphans:
            await self._orphans.close_unbound()
        if self._lock:
            self._maybe_locked.update(dict.fromkeys(await self._lock.locked_nodes(), time.monotonic()))
        self._caught_up.set()

    async def _clear_left_over_locks(self) -> None:
        """Unlocks the nodes that a failed Binding or an unanswered pod left locked. One in doubt keeps its lock."""
        for node, in_use in list(self._maybe_locked.items()):
            if not self._queue.is_idle(node):
                self._maybe_locked[node] = time.monotonic()
            elif self._lock and time.monotonic() - in_use >= UNLOCK_SECONDS:
                async with self._queue.turn(node):
                    self._maybe_locked[node] = time.monotonic()
                    if await self._lock.clear(node):
                        del self._maybe_locked[node]

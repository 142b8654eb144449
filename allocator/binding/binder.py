"""Turns a reservation into a Binding, and finds out what became of one whose reply was lost."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace

from allocator import metrics
from allocator.binding.fencing import LONGEST_BINDING_SECONDS, void_bindings
from allocator.binding.handshake.prebind import PreBind
from allocator.binding.leadership import Leadership
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.reservation import Reservation
from gpuslice.core import names
from gpuslice.core.allocation import GangTie
from gpuslice.core.errors import GpusliceError
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Conflict, KubeError, Unavailable
from gpuslice.kube.paths import pod_path

log = logging.getLogger(__name__)

_ATTEMPTS = 4
_BINDING_SECONDS = 8.0
# The watch normally shows a bound pod within milliseconds. After this long, we ask.
_UNSEEN_SECONDS = 5.0
_SETTLE_SECONDS = 0.25
_RETRY_SECONDS = 1.0


class BindRefused(GpusliceError):
    """The pod was not bound. kube-scheduler shows the message and tries it again."""


class Binder:
    def __init__(self, kube: Kube, ledger: Ledger, leadership: Leadership, courier: PreBind) -> None:
        self._kube = kube
        self._ledger = ledger
        self._leadership = leadership
        self._prebind = courier
        # Called when a Binding that was in doubt is known not to have landed, before any pod can take its room.
        self.on_voided: list[Callable[[PodInfo], None]] = []

    async def bind(
        self,
        pod: Pod,
        booking: Reservation,
        term: str,
        tie: GangTie | None = None,
        pace: asyncio.Semaphore | None = None,
    ) -> None:
        """Binds the pod to its reserved cards. Read `pod` before this replica was last known to lead in `term`.

        For a gang's member, `tie` goes into the record, and `pace` limits how many Bindings are sent at once.
        """
        self._ledger.start_binding(booking)
        try:
            async with self._prebind.delivering(pod, booking) as annotations, pace or nullcontext():
                await self._send(pod, booking, {**annotations, **_record(booking, tie)}, term)
        finally:
            if booking.sending and self._ledger.holds(booking):
                # No Binding has landed, and none can.
                self._ledger.release(booking.pod.uid)

    async def rehearse(self, booking: Reservation) -> None:
        """Sends the Binding as a dry run, which passes admission and changes nothing. Raises KubeError."""
        info = booking.pod
        path, binding = f"{pod_path(info.namespace, info.name)}/binding", _binding(info, annotations=_record(booking))
        await self._kube.create(path, binding, {"dryRun": "All"}, timeout=_BINDING_SECONDS)

    async def _send(self, pod: Pod, reservation: Reservation, annotations: Mapping[str, str], term: str) -> None:
        info = reservation.pod
        path = pod_path(info.namespace, info.name)
        for _ in range(_ATTEMPTS):
            if self._leadership.term != term:
                raise BindRefused("this replica no longer leads")
            # The resourceVersion fences off a former leader. Kubernetes 1.25 does not check the UID, either.
            binding = _binding(info, resourceVersion=pod["metadata"]["resourceVersion"], annotations=annotations)
            try:
                await self._kube.create(f"{path}/binding", binding, timeout=_BINDING_SECONDS)
                self._ledger.mark_sent(reservation, time.monotonic() + _UNSEEN_SECONDS)
                return
            except (Unavailable, asyncio.CancelledError):
                self._doubt(reservation)
                raise
            except Conflict:
                pod = await self._kube.get(path)
                if pod["spec"].get("nodeName") and pod["metadata"]["uid"] == info.uid:
                    # Someone bound it, perhaps with these very cards, and the watch has yet to say so.
                    self._doubt(reservation)
                    raise
                if pod["metadata"]["uid"] != info.uid or pod["metadata"].get("deletionTimestamp"):
                    raise
                # The change may have been a new leader's nudge. Reading the Lease after the pod rules that out.
                await self._leadership.refresh()
        raise BindRefused("the pod keeps changing while it is being bound")

    def _doubt(self, reservation: Reservation) -> None:
        now = time.monotonic()
        self._ledger.mark_sent(reservation, now, in_doubt_until=now + LONGEST_BINDING_SECONDS)

    async def run(self) -> None:
        """Asks the API server about each Binding whose result the watch has not shown."""
        while True:
            await asyncio.sleep(_SETTLE_SECONDS)
            for reservation in filter(self._ledger.holds, self._ledger.due_bindings(time.monotonic())):
                try:
                    await self._settle(reservation)
                except KubeError as error:
                    self._ledger.extend(reservation, time.monotonic() + _RETRY_SECONDS)
                    log.warning("%s keeps its room until its Binding is settled: %s", reservation.pod.key, error)

    async def _settle(self, reservation: Reservation) -> None:
        info = reservation.pod
        path = pod_path(info.namespace, info.name)
        if reservation.in_doubt_until is None:
            pod = await self._kube.find(path)
        else:
            # After the nudge the Binding can no longer land, so what the pod shows then is final.
            try:
                pod = await void_bindings(self._kube, info.namespace, info.name)
            except KubeError:
                # Where no nudge gets through, only time voids it.
                if time.monotonic() < reservation.in_doubt_until:
                    raise
                pod = await self._kube.find(path)
            metrics.LOST_REPLIES.inc()
        if pod and info.is_live(pod) and pod["spec"].get("nodeName"):
            # Only the watch may record it as bound, since only the watch will report its end.
            self._ledger.mark_sent(reservation, time.monotonic() + _UNSEEN_SECONDS)
        elif self._ledger.holds(reservation):
            self._ledger.release(info.uid)
            for listener in self.on_voided:
                listener(info)


def _record(booking: Reservation, tie: GangTie | None = None) -> dict[str, str]:
    return {names.ALLOCATION: replace(booking.allocation, gang=tie).encode()} if booking.allocation else {}


def _binding(pod: PodInfo, **metadata: object) -> Json:
    target = {"apiVersion": "v1", "kind": "Node", "name": pod.node}
    metadata = {"name": pod.name, "uid": pod.uid, **metadata}
    return {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target}

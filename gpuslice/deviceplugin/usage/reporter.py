"""Turns NVML probes into metrics, Events and evictions."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from gpuslice.core.inventory import Inventory
from gpuslice.core.quantity import MIB
from gpuslice.core.settings.plugin import OveruseSettings
from gpuslice.deviceplugin import metrics
from gpuslice.deviceplugin.devices.probe import NodeProbe
from gpuslice.deviceplugin.pods import COMPONENT, Pod, evict
from gpuslice.deviceplugin.usage.containers import Usage, Use, measure
from gpuslice.deviceplugin.usage.overuse import OveruseJudge, describe_outside, describe_use
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError
from gpuslice.kube.events import Subject, record_event

log = logging.getLogger(__name__)

_MOST_QUEUED_EVENTS = 256


class Reporter:
    """Reports card health and memory use in the background, so that a slow API server delays no probe or Allocate."""

    def __init__(self, kube: Kube, node: Callable[[], Subject], settings: OveruseSettings) -> None:
        self._kube = kube
        self._node = node
        self._judge = OveruseJudge(settings)
        self._unhealthy: set[str] = set()
        self._events: asyncio.Queue[Callable[[], Awaitable[object]]] = asyncio.Queue(_MOST_QUEUED_EVENTS)
        self._evictions: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        while True:
            await (await self._events.get())()

    def refused(self, pod: Pod, reason: str) -> None:
        self._event(pod.subject, "GpuRefused", reason)

    def cards(self, inventory: Inventory, survey: NodeProbe) -> None:
        used = {(r.uuid,): r.used_bytes for r in survey.readings.values() if r.used_bytes is not None}
        metrics.show_only(metrics.USED, {(c.uuid,): used[c.uuid,] for c in inventory.cards if (c.uuid,) in used})
        metrics.show_only(metrics.CAPACITY, {(card.uuid,): card.memory_mib * MIB for card in inventory.cards})
        metrics.show_only(metrics.HEALTHY, {(card.uuid,): card.healthy for card in inventory.cards})
        for reading in survey.readings.values():
            for xid in reading.xids or ():
                metrics.XIDS.labels(reading.uuid, str(xid)).inc()
        for card in inventory.cards:
            if not card.healthy and card.uuid not in self._unhealthy:
                self._event(self._node(), "GpuUnhealthy", f"card {card.uuid} takes no new pods: {card.reason}")
            elif card.healthy and card.uuid in self._unhealthy:
                self._event(self._node(), "GpuRecovered", f"card {card.uuid} takes pods again", warning=False)
        self._unhealthy = {card.uuid for card in inventory.cards if not card.healthy}

    def usage(self, inventory: Inventory, survey: NodeProbe, pods: Collection[Pod]) -> Usage:
        """Reports the containers' grants and overuse of memory, and returns their use."""
        offered = {card.uuid for card in inventory.cards}
        readings = (reading for reading in survey.readings.values() if reading.uuid in offered)
        usage = measure({r.uuid: r.processes for r in readings if r.processes is not None}, pods)
        uses = {(use.pod.namespace, use.pod.name, use.container, use.uuid): use for use in usage.containers}
        metrics.show_only(metrics.CONTAINER_GRANTED, {labels: use.granted_bytes for labels, use in uses.items()})
        metrics.show_only(metrics.OUTSIDE, {(uuid,): sum(found.values()) for uuid, found in usage.outside.items()})

        verdict = self._judge.judge(usage, time.monotonic())
        for use in verdict.report:
            self._event(use.pod.subject, "GpuMemoryOverShare", self._judge.warning(use))
        for uuid in verdict.report_outside:
            self._event(self._node(), "GpuMemoryOutsideKubernetes", describe_outside(uuid, usage.outside[uuid]))
        for use in verdict.evict:
            # Not queued: after an outage, a late eviction could hit a pod that is back within its share.
            eviction = asyncio.create_task(self._evict(use))
            self._evictions.add(eviction)
            eviction.add_done_callback(self._evictions.discard)
        return usage

    async def _evict(self, use: Use) -> None:
        pod = use.pod
        try:
            if not await evict(self._kube, pod):
                return
        except KubeError as error:
            log.warning("could not evict pod %s: %s; retrying while it stays over its share", pod, error)
            return
        metrics.EVICTIONS.inc()
        self._event(pod.subject, "GpuOveruseEviction", f"evicted: {describe_use(use)}")

    def _event(self, subject: Subject, reason: str, message: str, warning: bool = True) -> None:
        log.log(logging.WARNING if warning else logging.INFO, message, extra={"reason": reason, "about": subject.name})
        if not self._events.full():
            write = partial(record_event, self._kube, subject, reason, message, component=COMPONENT, warning=warning)
            self._events.put_nowait(write)

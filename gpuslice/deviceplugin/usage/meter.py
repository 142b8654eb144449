"""Feeds the history from the probes and the samplers, and shows it as metrics."""

import time
from collections.abc import Collection, Iterable

from gpuslice.core.inventory import Inventory
from gpuslice.core.quantity import MIB
from gpuslice.core.settings.plugin import IdleSettings
from gpuslice.deviceplugin import metrics
from gpuslice.deviceplugin.devices.nvml import CardProbe
from gpuslice.deviceplugin.devices.probe import NodeProbe
from gpuslice.deviceplugin.pods import Pod
from gpuslice.deviceplugin.usage.containers import Use
from gpuslice.deviceplugin.usage.history import CardReading, History
from gpuslice.deviceplugin.usage.sampling import Samplers, Tracer

# More than a card with no process has in use.
_HIDDEN_BYTES = 256 * MIB


def lists_processes(reading: CardProbe, traced: Collection[int]) -> bool:
    """False also if memory is in use and no process can be found for it, as without the host's process IDs."""
    if reading.processes is None:
        return False
    in_use = reading.reserve_known and not reading.is_numa_node and (reading.used_bytes or 0) > _HIDDEN_BYTES
    return not in_use or any(pid in traced for pid in reading.processes)


class Meter:
    def __init__(self, settings: IdleSettings) -> None:
        self._settings = settings
        self._trace = Tracer()
        self._samplers = Samplers(self._trace)
        self._compute_seconds = metrics.Following(metrics.COMPUTE_SECONDS)
        self.history = History()

    def update(self, inventory: Inventory, survey: NodeProbe, uses: Iterable[Use], pods: Collection[Pod]) -> None:
        offered = {card.uuid for card in inventory.cards}
        readings = [reading for reading in survey.readings.values() if reading.uuid in offered]
        traced = {pid for reading in readings for pid in reading.processes or () if self._trace(pid)}
        self._trace.forget_ended()
        # NVML has no samples for a MIG instance.
        spans = self._samplers.collect({reading.uuid for reading in readings if not reading.parent})
        cards = {r.uuid: CardReading(r.used_bytes, lists_processes(r, traced), spans.get(r.uuid, ())) for r in readings}
        self.history.update(cards, uses, pods, time.monotonic())
        self._show()

    def stop(self) -> None:
        self._samplers.stop()

    def _show(self) -> None:
        tenants = self.history.tenants.values()
        shares = {(*tenant.pod.key, *key): share for tenant in tenants for key, share in tenant.shares.items()}
        granted = {
            (*tenant.pod.key, container, grant.uuid): grant.cores
            for tenant in tenants
            if tenant.pod.record
            for container, grants in tenant.pod.record.containers.items()
            for grant in grants
        }
        metrics.show_only(metrics.CORES, {(uuid,): card.cores for uuid, card in self.history.cards.items()})
        metrics.show_only(metrics.CONTAINER_USED, {labels: share.memory_bytes for labels, share in shares.items()})
        metrics.show_only(metrics.CONTAINER_CORES, {labels: share.cores for labels, share in shares.items()})
        metrics.show_only(metrics.CONTAINER_CORES_GRANTED, {labels: granted.get(labels, 0) for labels in shares})
        self._compute_seconds.follow(
            {labels: share.compute_seconds for labels, share in shares.items() if share.compute_seconds is not None}
        )
        idle = {tenant.pod.key: tenant.idle.seconds for tenant in tenants if tenant.idle}
        metrics.show_only(metrics.IDLE_SECONDS, idle)
        if self._settings.enabled:
            metrics.show_only(metrics.IDLE, {key: seconds >= self._settings.seconds for key, seconds in idle.items()})

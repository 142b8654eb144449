"""Decides how much of each card the inventory reports as outside use: memory held by no pod with a share of it.

Each change is a write to the Node, which makes kube-scheduler retry every waiting pod. So a figure is rounded, follows
only use that lasts, and then stands for a while.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from gpuslice.core.inventory import Inventory
from gpuslice.core.quantity import MIB
from gpuslice.core.settings.install import Settings
from gpuslice.deviceplugin.devices.nvml import CardProbe
from gpuslice.deviceplugin.devices.probe import NodeProbe
from gpuslice.deviceplugin.pods import Pod
from gpuslice.deviceplugin.usage.containers import cgroup_of, pods_by_process

STEP_MIB = 256


class Estimate(NamedTuple):
    """One probe's view of a card's outside use, in MiB."""

    # Cannot be the memory of a pod with a share. Only this raises the figure.
    certain: int
    # That, and what the card's pods could not hold within their shares. A figure that this supports is kept.
    likely: int


class Figure(NamedTuple):
    """What is published for one card, and the estimates that the next decision rests on."""

    mib: int = 0
    changed_at: float = -math.inf
    # With their times, oldest first.
    estimates: tuple[tuple[float, Estimate], ...] = ()


def estimate(
    reading: CardProbe, owners: Mapping[int, Pod | None], pods: Collection[Pod], gpu_resources: Collection[str]
) -> Estimate:
    """Sorts a card's memory in use. `owners` has each process's pod or None, and lacks those that cannot be traced."""
    live = [pod for pod in pods if not pod.finished]
    unused = {pod.uid: grant.memory_mib * MIB for pod in live for grant in pod.held if grant.uuid == reading.uuid}
    # Such as an earlier plugin's. The allocator counts these by other means, and they may hold any card.
    unrecorded = {pod.uid for pod in live if pod.record is None and any(r in gpu_resources for r in pod.resources)}
    traced = {pid: amount for pid, amount in (reading.processes or {}).items() if pid in owners}
    outside = 0
    for pid, amount in traced.items():
        uid = owner.uid if (owner := owners[pid]) else ""
        if uid in unused:
            unused[uid] = max(0, unused[uid] - amount)
        elif uid not in unrecorded:
            outside += amount
    # Of processes in another PID namespace or just ended, or managed memory. An old driver adds its own reserve.
    untraced = max(0, (reading.used_bytes or 0) - sum(traced.values()))
    if unrecorded or reading.is_numa_node or not reading.reserve_known:
        untraced = 0
    certain = outside if unused else outside + untraced
    return Estimate(certain // MIB, (outside + max(0, untraced - sum(unused.values()))) // MIB)


def next_figure(figure: Figure, latest: Estimate, now: float, seconds: float, tolerance_mib: int) -> Figure:
    """Takes in one probe. A card's first estimate counts at once: that use may have lasted for days."""
    estimates = (*figure.estimates, (now, latest))
    # The newest that span `seconds`.
    first = max((n for n, (at, _) in enumerate(estimates) if now - at >= seconds), default=0)
    figure = figure._replace(estimates=estimates[first:])
    least, most = min(e.certain for _, e in figure.estimates), max(e.likely for _, e in figure.estimates)
    if now - figure.changed_at < seconds:
        return figure
    if least > max(figure.mib, tolerance_mib):
        used = least
    elif most <= tolerance_mib:
        used = 0
    elif most <= figure.mib - 2 * STEP_MIB:
        used = most
    else:
        return figure
    mib = math.ceil(used / STEP_MIB) * STEP_MIB
    return figure if mib == figure.mib else figure._replace(mib=mib, changed_at=now)


class OutsideUse:
    """Keeps each card's figure from one probe to the next."""

    def __init__(self, settings: Settings, cgroup: Callable[[int], str] = cgroup_of) -> None:
        self._seconds = settings.plugin.outside_use.seconds
        # Use within the headroom takes nothing from pods, and must not do so by being rounded up.
        self._tolerance_mib = max(settings.plugin.outside_use.tolerance_mib, settings.headroom_mib)
        self._gpu_resources = settings.managed_resources
        self._cgroup = cgroup
        self._figures: dict[str, Figure] = {}

    def review(self, inventory: Inventory, survey: NodeProbe, pods: Collection[Pod] | None, now: float) -> Inventory:
        """Returns the inventory with its outside use. A figure stands while its card or the pods cannot be read."""
        self._figures = {card.uuid: self._figures.get(card.uuid, Figure()) for card in inventory.cards}
        if pods is not None:
            readings = [reading for reading in survey.readings.values() if reading.uuid in self._figures]
            owners = pods_by_process({pid for r in readings for pid in r.processes or ()}, pods, self._cgroup)
            for reading in readings:
                figure, latest = self._figures[reading.uuid], estimate(reading, owners, pods, self._gpu_resources)
                self._figures[reading.uuid] = next_figure(figure, latest, now, self._seconds, self._tolerance_mib)
        cards = (replace(c, outside_mib=min(c.memory_mib, self._figures[c.uuid].mib)) for c in inventory.cards)
        return replace(inventory, cards=tuple(cards))

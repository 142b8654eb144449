"""Enforcement, as the rest of the plugin sees it: at Allocate, before each start, and after each probe."""

import asyncio
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from google.protobuf.message import DecodeError

from gpuslice.core import names
from gpuslice.core.allocation import Grant
from gpuslice.core.errors import GpusliceError, listed
from gpuslice.core.inventory import DRIVER_LIMIT, Inventory, SkippedCard
from gpuslice.core.settings.plugin import PluginSettings
from gpuslice.deviceplugin import metrics
from gpuslice.deviceplugin.delivery.roots import Root
from gpuslice.deviceplugin.devices.probe import NodeProbe
from gpuslice.deviceplugin.enforcement import cgroups, folders
from gpuslice.deviceplugin.enforcement.driver_limit import OPT_OUT, DriverLimit
from gpuslice.deviceplugin.enforcement.folders import CannotEnforce
from gpuslice.deviceplugin.enforcement.limits import Limits, falls_short, is_isolated, limits_for, pods_folder
from gpuslice.deviceplugin.enforcement.watcher import Watched, Watcher
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint
from gpuslice.deviceplugin.pods import NodePods, Pod
from gpuslice.deviceplugin.proto.deviceplugin_pb2 import ContainerEdits
from gpuslice.deviceplugin.usage.containers import processes_by_container
from gpuslice.kube.errors import KubeError
from gpuslice.limiter.folder import LimitsFolder

# A pod's UID, and the name of one of its containers.
Holder: TypeAlias = tuple[str, str]


class Enforcer:
    """Holds containers to their shares. It also looks after those that were admitted under earlier settings."""

    def __init__(self, settings: PluginSettings, host: Root, pods: NodePods) -> None:
        self._settings = settings
        self._host = host
        self._pods = pods
        self._watcher = Watcher("compute" in settings.enforce, settings.strict_cores)
        self._watched: dict[Holder, Watched] = {}
        wants_driver_limit = "memory" in settings.enforce and settings.driver_limit
        self._driver = DriverLimit(host.resolve(cgroups.ROOT)) if wants_driver_limit else None
        # The containers whose pod has been given the driver's limit by this process, or else why not.
        self._limited: dict[Holder, str] = {}
        # Why the node does not claim the driver's limit, as of the last probe.
        self._no_driver_limit = ""
        self._refusals = metrics.Following(metrics.REFUSED)
        self._probed = asyncio.Event()

    async def inject(self, edits: ContainerEdits, pod: Pod, container: str, grants: tuple[Grant, ...]) -> None:
        """Makes the container's limits folder, and adds its mounts to `edits`."""
        if limits := limits_for(pod, container, grants, self._settings):
            limits.add_to(edits)
            # A refusal now would fail the pod for good. `before_start` tries again, and kubelet repeats that.
            with suppress(GpusliceError):
                await asyncio.to_thread(folders.ensure, self._host, limits)

    async def before_start(self, holder: Holder, edits: ContainerEdits) -> None:
        """Puts in place all that the saved edits need, or raises."""
        if (limits := Limits.saved_in(edits)) is None:
            return
        try:
            folder = await asyncio.to_thread(folders.ensure, self._host, limits)
        except GpusliceError as error:
            if self._settings.enforce:
                raise
            problem = str(error).partition("; ")[0]
            raise CannotEnforce(f"it was admitted under plugin.enforce, and {problem}; create the pod again") from None
        self._watched[holder] = Watched(limits, folder)
        self._watcher.watch([*self._watched.values()])
        self._limited.pop(holder, None)
        # Where the node does not claim the limit, `run` sets it if it can, and no container waits for that.
        if self._driver and not self._no_driver_limit:
            if not await self._driver.apply(holder[0], limits.pod_bytes):
                raise CannotEnforce(f"the pod has no cgroup under {cgroups.ROOT} for the driver's limit; {OPT_OUT}")
            self._limited[holder] = ""

    async def review(self, inventory: Inventory, survey: NodeProbe, checkpoint: Checkpoint) -> Inventory:
        """Takes in a probe. Returns the inventory with what the node enforces, and no card on which it cannot."""
        saved = dict(_saved_limits(checkpoint))
        self._follow(saved, survey)
        uuids = [card.uuid for card in inventory.cards if not is_isolated(card.uuid)]
        if not (self._settings.enforce and uuids):
            return inventory
        try:
            await asyncio.to_thread(folders.prepare_node, self._host, pods_folder(self._settings))
        except GpusliceError as error:
            return _withdrawing(inventory, uuids, f"{names.CANNOT_ENFORCE}: {' '.join(str(error).split())[:500]}")
        enforces: list[str] = sorted(set(self._settings.enforce), reverse=True)
        warnings = [*self._warnings(saved)]
        if self._driver:
            answering = {reading.uuid for reading in survey.readings.values()}.intersection(uuids)
            self._no_driver_limit = await self._driver.why_unavailable(sorted(answering))
            if self._no_driver_limit:
                warnings.append(f"{names.NO_DRIVER_LIMIT}, because {self._no_driver_limit}, or {OPT_OUT}")
            elif answering:
                enforces.append(DRIVER_LIMIT)
        return replace(inventory, enforces=tuple(enforces), warnings=(*inventory.warnings, *warnings))

    async def run(self) -> None:
        """After each probe, does what may be slow and can wait."""
        try:
            while True:
                await self._probed.wait()
                self._probed.clear()
                await self._remove_departed()
                await self._apply_driver_limits()
        finally:
            self._watcher.stop()

    def refusals(self) -> dict[tuple[str, str, str], int | None]:
        """How many allocations were refused, by pod UID, container and card UUID. None is unknown."""
        return {
            (*holder, uuid): watched.refusals.get(uuid)
            for holder, watched in self._watched.items()
            for uuid in watched.limits.memory_bytes
        }

    def _follow(self, saved: dict[Holder, Limits | None], survey: NodeProbe) -> None:
        """Picks up the folders of an earlier plugin, and exchanges news with the watcher's threads."""
        for holder, limits in saved.items():
            if limits and holder not in self._watched and (path := self._host.resolve(limits.folder)).is_dir():
                self._watched[holder] = Watched(limits, LimitsFolder(path))
        self._watcher.watch([*self._watched.values()])
        pods = self._pods.watched
        if self._watched:
            pids = {pid for reading in survey.readings.values() for pid in reading.processes or ()}
            listed_pids = processes_by_container(pids, pods.values())
            for holder, watched in self._watched.items():
                watched.listed = frozenset(listed_pids.get(holder, ()))
        self._refusals.follow(
            {(*pods[uid].key, name, uuid): count for (uid, name, uuid), count in self.refusals().items() if uid in pods}
        )
        if survey.problem:
            # A driver that is loaded again has forgotten its limits.
            self._limited.clear()
        self._probed.set()

    def _warnings(self, holders: Iterable[Holder]) -> Iterator[str]:
        # A folder can be lost, or be out of reach since plugin.limitsDir changed.
        kept = {holder: watched.limits for holder, watched in self._watched.items() if not watched.problem}
        unheld = {
            str(pod)
            for uid, container in holders
            if (pod := self._pods.watched.get(uid)) and pod.record and not pod.finished
            if falls_short(
                kept.get((uid, container)),
                limits_for(pod, container, pod.record.containers.get(container, ()), self._settings),
            )
        }
        if unheld:
            yield f"{names.UNENFORCED_PODS}: {listed(sorted(unheld))}; create them again"
        yield from sorted(set(filter(None, self._limited.values())))[:1]
        for uuid, problem in sorted(self._watcher.problems.copy().items()):
            if problem:
                yield f"cores are not enforced on card {uuid}, whose use cannot be read ({problem})"

    async def _remove_departed(self) -> None:
        """Removes the folders of pods that have gone or finished. A node can have thousands of finished ones."""
        if not self._pods.reflector.synced.is_set():
            return
        found = {watched.folder.path.parent for watched in self._watched.values()}
        with suppress(OSError):
            found.update(self._host.resolve(pods_folder(self._settings)).iterdir())
        # With enforcement off the plugin may be unable to write there, and would ask the API server for ever.
        live = _unfinished(self._pods.watched)
        departed = [f for f in found if f.name not in live and (os.access(f, os.W_OK) or not f.exists())]
        if not departed:
            return
        try:
            # The watch can lag behind kubelet. A list that is made after a folder has the folder's pod.
            live = _unfinished(await self._pods.list_now())
        except KubeError:
            return
        for folder in departed:
            if folder.name not in live and await asyncio.to_thread(folders.remove_unless_used, folder):
                self._watched = {holder: each for holder, each in self._watched.items() if holder[0] != folder.name}
                self._limited = {holder: why for holder, why in self._limited.items() if holder in self._watched}
                self._watcher.watch([*self._watched.values()])

    async def _apply_driver_limits(self) -> None:
        """Limits the pods that started under an earlier plugin, or before the driver was loaded again."""
        for holder, watched in [*self._watched.items()]:
            if self._driver and self._limited.get(holder) != "":
                try:
                    # A pod with no cgroup does not run, and passes `before_start` if it ever does.
                    await self._driver.apply(holder[0], watched.limits.pod_bytes)
                    self._limited[holder] = ""
                except CannotEnforce as error:
                    self._limited[holder] = str(error)


def _unfinished(pods: dict[str, Pod]) -> set[str]:
    return {uid for uid, pod in pods.items() if not pod.finished}


def _saved_limits(checkpoint: Checkpoint) -> Iterator[tuple[Holder, Limits | None]]:
    for entry in checkpoint.ours:
        # `before_start` reports such an entry, if its container ever starts again.
        with suppress(GpusliceError, DecodeError):
            yield (entry.pod_uid, entry.container), Limits.saved_in(ContainerEdits.FromString(entry.reply))


def _withdrawing(inventory: Inventory, uuids: Collection[str], reason: str) -> Inventory:
    skipped = (SkippedCard(c.uuid, c.index, c.model, reason) for c in inventory.cards if c.uuid in uuids)
    return replace(
        inventory,
        cards=tuple(card for card in inventory.cards if card.uuid not in uuids),
        skipped=(*inventory.skipped, *skipped),
        warnings=(*inventory.warnings, reason),
    )

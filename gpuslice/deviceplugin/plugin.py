"""Runs the device plugin: wires its parts together, probes the cards, and drains the node before it stops."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gpuslice.core.inventory import Inventory
from gpuslice.core.settings.install import Settings
from gpuslice.core.usage import UsageReport
from gpuslice.deviceplugin.allocate.handler import AllocateHandler
from gpuslice.deviceplugin.delivery.driver import NVML
from gpuslice.deviceplugin.delivery.methods import NodeSetup, node_warnings, why_no_card
from gpuslice.deviceplugin.delivery.node import Delivery
from gpuslice.deviceplugin.delivery.roots import Root
from gpuslice.deviceplugin.devices.health import CardTracker
from gpuslice.deviceplugin.devices.nvml import Nvml, NvmlError, load_library
from gpuslice.deviceplugin.devices.probe import NodeProbe, Prober
from gpuslice.deviceplugin.devices.resource_slices import ResourceSlices
from gpuslice.deviceplugin.enforcement.enforcer import Enforcer
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint, CheckpointError
from gpuslice.deviceplugin.kubelet.client import Kubelet
from gpuslice.deviceplugin.kubelet.owners import other_owners
from gpuslice.deviceplugin.kubelet.slots import slot_count
from gpuslice.deviceplugin.metrics import REGISTERED
from gpuslice.deviceplugin.pods import NodePods
from gpuslice.deviceplugin.publisher import Publisher
from gpuslice.deviceplugin.service import PluginService
from gpuslice.deviceplugin.usage.meter import Meter
from gpuslice.deviceplugin.usage.outside import OutsideUse
from gpuslice.deviceplugin.usage.reclaimer import Reclaimer
from gpuslice.deviceplugin.usage.reporter import Reporter
from gpuslice.deviceplugin.whole_gpus import WholeGpuListing
from gpuslice.kube.client import Kube

log = logging.getLogger(__name__)

# Time for the allocator to see `draining`, and for a Binding that it had already sent to reach this node.
_BINDING_SECONDS = 1.0
# Within a pod's default 30 s to terminate.
_LONGEST_DRAIN_SECONDS = 20.0
_LONGEST_ANNOUNCEMENT_SECONDS = 5.0
_FIRST_LIST_SECONDS = 2.0


class Plugin:
    def __init__(self, kube: Kube, settings: Settings, node_name: str, kubelet: Kubelet, host_root: Path) -> None:
        self._settings = settings
        self._kubelet = kubelet
        self._host = Root(host_root)
        self._pods = NodePods(kube, node_name, settings)
        self._publisher = Publisher(kube, node_name)
        self._reporter = Reporter(kube, lambda: self._publisher.subject, settings.plugin.overuse)
        self._meter = Meter(settings.plugin.idle)
        self._reclaimer = Reclaimer(kube, settings)
        self._tracker = CardTracker(settings.plugin)
        self._outside_use = OutsideUse(settings)
        self._slices = ResourceSlices(kube, node_name)
        self._delivery = Delivery(
            kube,
            settings,
            self._host,
            lambda: self._publisher.runtime,
            lambda: self._tracker.minors,
            lambda: self._tracker.instance_ids,
        )
        self._enforcer = Enforcer(settings.plugin, self._host, self._pods)
        gate = AllocateHandler(
            kubelet,
            self._pods,
            self._surveyed_inventory,
            settings.plugin,
            delivery=self._delivery,
            enforcer=self._enforcer,
        )
        self._service = PluginService(kubelet, gate, self._on_registration, self._reporter.refused)
        self._whole_gpus = WholeGpuListing(
            kubelet, gate, self._on_registration, self._reporter.refused, wanted=settings.lists_whole_gpus
        )
        self._inventory = Inventory(())
        self._surveyed = asyncio.Event()
        self._nvml_version = ""
        self._stopping = False
        self._announced = False

    def why_unready(self) -> str | None:
        if self._stopping:
            return "draining"
        if not self._registered:
            return "not registered with kubelet"
        self._announced = self._announced or self._publisher.up_to_date
        return None if self._announced else "the node's inventory is not written yet"

    def usage(self) -> UsageReport:
        return self._meter.history.report(self._enforcer.refusals())

    async def run(self, stop: asyncio.Event) -> None:
        """Runs until `stop` is set and the node has drained. Sets `stop` itself if the driver changes."""
        # Registration waits for neither NVML nor the API server: after a reboot, kubelet would not.
        checkpoint, _ = self._checkpoint()
        self._service.offer_at_least(slots := slot_count(0, 0, checkpoint))
        self._whole_gpus.review(checkpoint, (), slots, has_cards=False)
        reflectors = (self._pods.reflector, self._publisher.reflector)
        parts = (self._service, *reflectors, self._publisher, self._reporter, self._slices, self._enforcer)
        jobs = [part.run() for part in (*parts, self._reclaimer, self._whole_gpus)]
        tasks = [asyncio.create_task(job) for job in (*jobs, self._watch(stop), self._drain(stop))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            self._meter.stop()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _surveyed_inventory(self) -> Inventory:
        await self._surveyed.wait()
        return self._inventory

    async def _watch(self, stop: asyncio.Event) -> None:
        prober = Prober(Nvml(reads_instances=self._settings.plugin.mig))
        # Waiting for the first lists avoids publishing an inventory that they would change.
        await _until(self._has_listed, _FIRST_LIST_SECONDS)
        while True:
            setup = await self._delivery.look()
            problem = await self._load_nvml(setup, stop)
            survey = NodeProbe(problem=problem) if problem else await prober.survey()
            self._tracker.update(survey, time.monotonic())
            inventory = await self._enforcer.review(self._take_stock(setup, survey), survey, self._checkpoint()[0])
            self._inventory = self._outside_use.review(inventory, survey, self._pods.current(), time.monotonic())
            self._surveyed.set()
            self._publish()
            self._reporter.cards(self._inventory, survey)
            if self._pods.reflector.synced.is_set():
                self._account(survey)
            await asyncio.sleep(self._settings.plugin.probe_seconds)

    def _account(self, survey: NodeProbe) -> None:
        pods = self._pods.watched.values()
        usage = self._reporter.usage(self._inventory, survey, pods)
        self._meter.update(self._inventory, survey, usage.containers, pods)
        # While the watch is down, what is known of a pod may be out of date.
        if self._pods.current() is not None:
            self._reclaimer.notice(tenant.idle for tenant in self._meter.history.tenants.values() if tenant.idle)

    def _has_listed(self) -> bool:
        return self._pods.reflector.synced.is_set() and bool(self._publisher.runtime) and self._slices.settled

    async def _load_nvml(self, setup: NodeSetup, stop: asyncio.Event) -> str:
        """Loads the driver's NVML, or returns why it cannot. With no driver, NVIDIA's runtime may have mounted one."""
        driver = setup.driver
        if driver and not self._nvml_version:
            try:
                await asyncio.to_thread(load_library, self._host.resolve(driver.libraries[NVML]))
            except NvmlError as error:
                return str(error)
            self._nvml_version = driver.version
            log.info("found the driver", extra={"version": driver.version, "root": driver.root})
        elif driver and driver.version != self._nvml_version and not stop.is_set():
            # A process cannot exchange a library that it has loaded.
            log.warning("the driver has changed from %s to %s; restarting", self._nvml_version, driver.version)
            stop.set()
        return ""

    def _take_stock(self, setup: NodeSetup, survey: NodeProbe) -> Inventory:
        uuids, minors = self._tracker.uuids, self._tracker.minors
        # The survey came after the node's files were read, and may have found new instances.
        setup = replace(setup, instance_ids=self._tracker.instance_ids)
        checkpoint, problem = self._checkpoint()
        self._service.offer_at_least(slots := slot_count(len(uuids), self._settings.max_pods_per_gpu, checkpoint))
        if problem:
            # Allocate would refuse every pod.
            return self._tracker.inventory(dict.fromkeys(uuids, problem))
        # kubelet keeps a finished pod's entries until it next hands out a device.
        live = {uid for uid, pod in self._pods.watched.items() if not pod.finished}
        finished = (
            {entry.pod_uid for entry in checkpoint.entries} - live if self._pods.reflector.synced.is_set() else ()
        )
        theirs = self._whole_gpus.without_ours(checkpoint)
        owners = {**self._slices.owners, **other_owners(uuids, theirs, finished, self._settings)}
        obstacles = {
            card.uuid: why_no_card(setup, self._settings, card.uuid, minors.get(card.uuid))
            for card in self._tracker.inventory(owners).cards
        }
        inventory = self._tracker.inventory({**obstacles, **owners})
        self._whole_gpus.review(checkpoint, finished, slots, has_cards=bool(inventory.cards) and self._slices.settled)
        warnings = inventory.warnings
        if survey.problem and setup.driver_problem and self._settings.plugin.pass_cards_by != "envvar":
            warnings = (setup.driver_problem,)
        offered = {card.uuid: minors.get(card.uuid) for card in inventory.cards}
        warnings += (*filter(None, obstacles.values()), *node_warnings(setup, self._settings, offered))
        # Until the slices are known, a card on offer here could be a DRA driver's.
        return replace(inventory, warnings=tuple(dict.fromkeys(warnings)), draining=not self._slices.settled)

    def _checkpoint(self) -> tuple[Checkpoint, str]:
        try:
            return self._kubelet.checkpoint(), ""
        except CheckpointError as error:
            return Checkpoint(), str(error)

    @property
    def _registered(self) -> bool:
        return self._service.registered and not self._whole_gpus.pending

    def _on_registration(self) -> None:
        REGISTERED.set(self._registered)
        self._publish()

    def _publish(self) -> None:
        if self._surveyed.is_set() or self._stopping:
            inventory = replace(
                self._inventory,
                draining=self._stopping or not self._registered or self._inventory.draining,
                settings_digest=self._settings.plugin_digest,
            )
            self._publisher.publish(inventory)

    async def _drain(self, stop: asyncio.Event) -> None:
        """Closes the node, then waits for bound pods: kubelet fails for good any that arrive with no plugin."""
        await stop.wait()
        log.info("draining")
        deadline = time.monotonic() + _LONGEST_DRAIN_SECONDS
        self._stopping = True
        self._publish()
        if await _until(lambda: self._publisher.up_to_date, _LONGEST_ANNOUNCEMENT_SECONDS):
            await asyncio.sleep(_BINDING_SECONDS)
        await _until(
            lambda: not self._service.registered or not self._pods.await_kubelet(), deadline - time.monotonic()
        )


async def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return condition()

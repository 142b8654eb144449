"""Reads the node's driver and runtime files, builds each container's edits, and checks them at every start."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpuslice.core.allocation import Grant
from gpuslice.core.confinement import FormatError, confined
from gpuslice.core.mig import InstanceId
from gpuslice.core.settings.install import Settings
from gpuslice.deviceplugin.delivery import container_edits, direct, loader, methods, runtime_check
from gpuslice.deviceplugin.delivery.configuration import read_cdi_devices, read_runtime, unknown_runtime
from gpuslice.deviceplugin.delivery.driver import GKE_ROOT, SOCKET_FOLDERS, NoDriver, find_driver, is_mountable
from gpuslice.deviceplugin.delivery.methods import NodeSetup, Undeliverable
from gpuslice.deviceplugin.delivery.roots import Root
from gpuslice.deviceplugin.pods import CREATE_AGAIN
from gpuslice.deviceplugin.proto.deviceplugin_pb2 import ContainerEdits
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import object_path

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 3.0


class Delivery:
    """Passes cards to containers. `runtime_version` gives containerRuntimeVersion, and the mappings are by UUID."""

    def __init__(
        self,
        kube: Kube,
        settings: Settings,
        host: Root,
        runtime_version: Callable[[], str],
        minors: Callable[[], Mapping[str, int]],
        instance_ids: Callable[[], Mapping[str, InstanceId]] = dict,
    ) -> None:
        self._kube = kube
        self._settings = settings.plugin
        self._host = host
        self._runtime_version = runtime_version
        self._minors = minors
        self._instance_ids = instance_ids
        self._looking = threading.Lock()

    async def look(self) -> NodeSetup:
        """Reads the node's files again, and restores the loader device's CDI specification."""
        setup = await asyncio.to_thread(self._look, self._runtime_version())
        return replace(setup, instance_ids=self._instance_ids())

    async def edits(self, grants: Sequence[Grant], runtime_class: str) -> ContainerEdits:
        setup = await self.look()
        handler = setup.runtime.handler(await self._handler_name(runtime_class))
        return methods.edits_for(setup, self._settings, handler, grants, self._minors())

    async def check(self, edits: ContainerEdits, runtime_class: str | None) -> None:
        """Raises unless the edits that kubelet saved still give their cards. `runtime_class` is None if unknown."""
        if problem := edits.annotations.get(methods.HELD_BACK):
            raise Undeliverable(f"{problem}; then {CREATE_AGAIN}")
        setup, uuids = await self.look(), container_edits.cards_in(edits)
        if edits.devices:
            self._check_direct(setup, edits, uuids)
            return
        name = None if runtime_class is None else await self._handler_name(runtime_class)
        way, kind = container_edits.way_of(edits)
        if problem := runtime_check.why_no_handler_gives(setup.runtime, setup.cdi_devices, way, kind, uuids, only=name):
            raise Undeliverable(f"{problem}; then {CREATE_AGAIN}")

    def _check_direct(self, setup: NodeSetup, edits: ContainerEdits, uuids: Sequence[str]) -> None:
        # Otherwise containerd would make a folder of that name on the node, and start the container without the file.
        needed = (mount for mount in edits.mounts if not mount.container_path.startswith(SOCKET_FOLDERS))
        for path in (*(device.host_path for device in edits.devices), *(mount.host_path for mount in needed)):
            if not (os.path.isdir if path == GKE_ROOT else is_mountable)(self._host.resolve(path)):
                fix = f"if the driver or plugin.passCardsBy was changed, {CREATE_AGAIN}"
                raise Undeliverable(f"{path} is no longer to be found on the node; {fix}")
        if direct.card_minors(edits) != [self._minors().get(uuid) for uuid in uuids]:
            raise Undeliverable(f"the driver has renumbered the node's cards; {CREATE_AGAIN}")
        # After a new division, the saved nodes could open another pod's instance.
        if direct.capability_nodes(edits) != setup.instance_nodes(uuids, self._minors()):
            raise Undeliverable(f"the driver has renumbered the card's MIG instances; {CREATE_AGAIN}")
        if edits.cdi_devices and not self._host.text(loader.SPECIFICATION):
            raise Undeliverable(f"{loader.SPECIFICATION} has gone from the node; let the plugin write it")

    async def _handler_name(self, runtime_class: str) -> str | None:
        """Returns the RuntimeClass's handler: "" for the runtime's default, and None if it cannot be read."""
        if not runtime_class:
            return ""
        path = object_path("node.k8s.io/v1", "runtimeclasses", runtime_class)
        try:
            return str((await self._kube.get(path, timeout=_LOOKUP_SECONDS))["handler"])
        except KubeError as error:
            log.warning("cannot tell which runtime the class %s means: %s", runtime_class, error)
            return None

    def _look(self, version: str) -> NodeSetup:
        """Reads the node, and never fails: an unreadable file is reported as the reason that there is no driver."""
        try:
            with self._looking, confined("a file of the driver or the container runtime"):
                return self._read_node(version)
        except FormatError as error:
            return NodeSetup(unknown_runtime(), driver_problem=f"{error}; the plugin's log has details")

    def _read_node(self, version: str) -> NodeSetup:
        host, settings = self._host, self._settings
        configured = read_runtime(host, version) if settings.read_runtime_config else unknown_runtime()
        hints = [handler.toolkit.driver_root for handler in configured.handlers.values() if handler.toolkit]
        setup = NodeSetup(configured, read_cdi_devices(host, configured) if settings.read_runtime_config else None)
        try:
            setup = replace(setup, driver=(driver := find_driver(host, settings.driver_root, hints)))
        except NoDriver as error:
            if settings.pass_cards_by == "envvar" and not configured.has_nvidia_handler:
                # Any card that the plugin sees then came from NVIDIA's runtime, so those files are not kubelet's.
                setup = NodeSetup(unknown_runtime())
            return replace(setup, driver_problem=str(error))
        # Every other mode keeps the specification, since containers that were given the device still ask for it.
        if settings.pass_cards_by == "envvar":
            return setup
        setup = replace(setup, has_hook=(hook := loader.find_hook(host)) is not None)
        try:
            loader.keep_specification(host, loader.specification(hook, driver.version))
        except OSError as error:
            log.debug("cannot write %s: %s", loader.SPECIFICATION, error)
            return setup
        return replace(setup, has_loader_device=True)

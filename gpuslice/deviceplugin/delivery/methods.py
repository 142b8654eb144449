"""Decides how a container is given its cards, and whether the node can give it any. Nothing here reads the node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuslice.core import names
from gpuslice.core.allocation import Grant
from gpuslice.core.errors import GpusliceError
from gpuslice.core.mig import InstanceId
from gpuslice.core.settings.install import Settings
from gpuslice.core.settings.plugin import PluginSettings
from gpuslice.deviceplugin.delivery import container_edits, direct, loader, runtime_check
from gpuslice.deviceplugin.delivery.configuration import Handler, Kind, Runtime
from gpuslice.deviceplugin.delivery.driver import Driver
from gpuslice.deviceplugin.proto.deviceplugin_pb2 import ContainerEdits

# Annotates edits that give no card with the reason, so that PreStartContainer refuses their container.
HELD_BACK = names.PREFIX + "held-back"


class Undeliverable(GpusliceError):
    pass


@dataclass(frozen=True)
class NodeSetup:
    """The container runtime, driver and CDI support that were found on the node."""

    runtime: Runtime
    # See `read_cdi_devices`.
    cdi_devices: frozenset[str] | None = None
    driver: Driver | None = None
    # Why there is no driver.
    driver_problem: str = ""
    has_hook: bool = False
    # The loader device's specification is in place.
    has_loader_device: bool = False
    # The MIG instances, by UUID.
    instance_ids: Mapping[str, InstanceId] = field(default_factory=dict)

    def instance_nodes(self, uuids: Sequence[str], minors: Mapping[str, int]) -> list[str]:
        """The device nodes that the MIG instances among these cards need, beside their card's."""
        driver, ids = self.driver, self.instance_ids
        instances = (uuid for uuid in uuids if uuid in ids and uuid in minors)
        return [node for u in instances for node in direct.instance_nodes(driver, minors[u], ids[u])] if driver else []


def edits_for(
    setup: NodeSetup, settings: PluginSettings, handler: Handler, grants: Sequence[Grant], minors: Mapping[str, int]
) -> ContainerEdits:
    """Builds the edits that give these cards to a container run by `handler`. `minors` is keyed by UUID."""
    uuids = [grant.uuid for grant in grants]
    if not _is_direct(setup, settings, handler, uuids):
        return container_edits.edits_for(
            grants, settings, qualified=runtime_check.needs_kind(handler, setup.cdi_devices, uuids)
        )
    problem = _why_not_direct(setup, {uuid: minors.get(uuid) for uuid in uuids})
    edits = container_edits.announcing(grants)
    if problem or setup.driver is None:
        if not _some_handler_gives(setup, settings, uuids):
            raise Undeliverable(problem)
        # The node stays open for other runtime classes, so a failed pod's replacement would come straight back.
        edits.annotations[HELD_BACK] = problem
        return edits
    # NVIDIA's runtime would act on UUIDs, and its links would collide with our mounts.
    edits.envs[names.VISIBLE_DEVICES_ENV] = ",".join(uuids) if handler.kind is Kind.PLAIN else "void"
    direct.add_driver(edits, setup.driver, [minors[uuid] for uuid in uuids], setup.instance_nodes(uuids, minors))
    if setup.has_loader_device and loader.FOLDER in setup.runtime.cdi_directories:
        edits.cdi_devices.add(name=loader.DEVICE)
    return edits


def why_no_card(setup: NodeSetup, settings: Settings, uuid: str, minor: int | None) -> str:
    """Why this card would reach no pod, with the fix. Empty if it would, or if no file says otherwise."""
    plugin = settings.plugin
    if plugin.pass_cards_by in container_edits.TOOLKIT_WAYS:
        return runtime_check.why_no_handler_gives(
            setup.runtime, setup.cdi_devices, plugin.pass_cards_by, plugin.cdi_kind, [uuid]
        )
    return "" if _some_handler_gives(setup, plugin, [uuid]) else _why_not_direct(setup, {uuid: minor})


def node_warnings(setup: NodeSetup, settings: Settings, cards: Mapping[str, int | None]) -> tuple[str, ...]:
    """Returns warnings about how the node passes cards to containers. `cards` has their minor numbers, by UUID."""
    if not (uuids := list(cards)):
        return ()
    if settings.plugin.pass_cards_by in container_edits.TOOLKIT_WAYS:
        return runtime_check.warnings_about(setup.runtime, setup.cdi_devices, settings, uuids)
    # A RuntimeClass is usually named after its handler.
    usual = setup.runtime.handler(settings.admission.required_runtime_class or "")
    if not _is_direct(setup, settings.plugin, usual, uuids):
        return ()
    if problem := _why_not_direct(setup, cards):
        return (f"only pods with a runtimeClassName for NVIDIA's runtime get a card, because {problem}",)
    if not setup.runtime.takes_cdi or loader.FOLDER not in setup.runtime.cdi_directories:
        fix = f"use containerd 2, or 1.7 with enable_cdi = true, reading {loader.FOLDER}"
    elif not setup.has_hook:
        fix = f"install NVIDIA's Container Toolkit {'.'.join(map(str, loader.OLDEST_HOOK))} or later for its CDI hook"
    elif not setup.has_loader_device:
        fix = f"let the plugin write to {loader.FOLDER}"
    else:
        return ()
    return (f"{names.STALE_LOADER_CACHE}, so a libcuda in the image can hide the node's; {fix}",)


def _is_direct(setup: NodeSetup, settings: PluginSettings, handler: Handler, uuids: Sequence[str]) -> bool:
    """Whether to mount the driver ourselves. `auto` prefers NVIDIA's runtime, which also passes graphics devices."""
    if settings.pass_cards_by == "auto":
        return not runtime_check.gives_by_uuid(handler, setup.cdi_devices, uuids)
    return settings.pass_cards_by == "direct"


def _some_handler_gives(setup: NodeSetup, settings: PluginSettings, uuids: Sequence[str]) -> bool:
    """Whether a pod with the right RuntimeClass would get these cards from NVIDIA's toolkit."""
    return not all(_is_direct(setup, settings, handler, uuids) for handler in setup.runtime.handlers.values())


def _why_not_direct(setup: NodeSetup, minors: Mapping[str, int | None]) -> str:
    """Returns the first reason that one of these cards cannot be passed directly, or ""."""
    if (driver := setup.driver) is None:
        return setup.driver_problem if minors else ""
    problems = (direct.why_undeliverable(driver, m, setup.instance_ids.get(uuid)) for uuid, m in minors.items())
    return next(filter(None, problems), "")

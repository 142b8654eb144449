"""Finds the cards that another device plugin hands out, so that two plugins never fill the same card."""

import re
from collections.abc import Collection, Sequence

from gpuslice.core import names
from gpuslice.core.settings.dialects import presets
from gpuslice.core.settings.install import Settings
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint
from gpuslice.deviceplugin.kubelet.listing import are_ours

_CARD_OR_MIG_ID = re.compile(r"(GPU|MIG)-[0-9a-f]{8}-")
_MIG_RESOURCES = "nvidia.com/mig-"


def other_owners(
    uuids: Sequence[str], checkpoint: Checkpoint, finished_pods: Collection[str], settings: Settings
) -> dict[str, str]:
    """Returns, by UUID, why a card is another plugin's. Entries of the pod UIDs in `finished_pods` are ignored."""
    reasons: dict[str, str] = {}
    for resource, ids in sorted(checkpoint.registered.items()):
        for uuid in _cards_meant(resource, ids, uuids, settings):
            reasons.setdefault(
                uuid,
                f"advertised by another device plugin as {resource}; remove that plugin from this node, "
                "and kubelet forgets it within five minutes",
            )
    for entry in sorted(checkpoint.entries):
        if entry.pod_uid in finished_pods or _counted_by_allocator(entry.resource, settings):
            continue
        # A sharing plugin's device IDs do not tell which card its pod is on, so every card counts as held.
        exact = all(device.partition("::")[0] in uuids for device in entry.device_ids)
        meant = _cards_meant(entry.resource, entry.device_ids, uuids, settings)
        for uuid in meant if exact or not meant or entry.resource.startswith(_MIG_RESOURCES) else uuids:
            reasons.setdefault(
                uuid, f"a pod still holds {entry.resource} from another device plugin; the card follows when it ends"
            )
    return reasons


def _cards_meant(resource: str, ids: Sequence[str], uuids: Sequence[str], settings: Settings) -> Sequence[str]:
    if resource == names.SLOT or are_ours(ids):
        return ()
    all_ids = " ".join(ids)
    named = [uuid for uuid in uuids if uuid in all_ids]
    if named or _CARD_OR_MIG_ID.search(all_ids):
        return named
    # Its IDs name no card, or kubelet has restarted and it has not registered again yet.
    if resource.startswith(_MIG_RESOURCES):
        return [uuid for uuid in uuids if uuid.startswith("MIG-")]
    return uuids if _is_gpu_resource(resource, settings) else ()


def _is_gpu_resource(resource: str, settings: Settings) -> bool:
    in_a_preset = any(resource in preset.resources.values() for preset in presets().values())
    return in_a_preset or resource in settings.resources or resource.startswith("nvidia.com/gpu.")


def _counted_by_allocator(resource: str, settings: Settings) -> bool:
    """Whether this is a resource of the plugin being migrated from, whose pods the allocator counts by annotation."""
    old = settings.device_plugin
    return resource in settings.resources and settings.resources[resource][0].base == old

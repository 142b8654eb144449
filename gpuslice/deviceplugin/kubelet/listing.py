"""Says who lists `nvidia.com/gpu` on this node. kubelet keeps one plugin for a name, so we never take another's."""

from collections.abc import Collection, Iterable
from enum import Enum

from gpuslice.core.names import WHOLE_GPU
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint

# Begins the IDs of the devices that we list under that name. They stand for no card.
ID_PREFIX = "gpuslice-"


class Lister(Enum):
    NOBODY = "nobody"
    US = "us"
    ANOTHER = "another"


def are_ours(device_ids: Collection[str]) -> bool:
    return bool(device_ids) and all(device.startswith(ID_PREFIX) for device in device_ids)


def lister(checkpoint: Checkpoint, finished_pods: Iterable[str], *, last_was_us: bool) -> Lister:
    """`last_was_us` decides while kubelet has no device under the name, as after its restart or a plugin's."""
    if registered := checkpoint.registered.get(WHOLE_GPU):
        return Lister.US if are_ours(registered) else Lister.ANOTHER
    if last_was_us:
        return Lister.US
    holders = {entry.pod_uid for entry in checkpoint.of(WHOLE_GPU) if not are_ours(entry.device_ids)}
    return Lister.ANOTHER if registered is not None or holders.difference(finished_pods) else Lister.NOBODY

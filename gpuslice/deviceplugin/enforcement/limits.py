"""What one container is held to. It is kept in the container's edits, so kubelet's checkpoint is all the state."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from gpuslice.core import names
from gpuslice.core.allocation import Grant
from gpuslice.core.quantity import MIB
from gpuslice.core.settings.plugin import PluginSettings
from gpuslice.core.stored import Format, take
from gpuslice.deviceplugin.pods import Pod
from gpuslice.deviceplugin.proto.deviceplugin_pb2 import ContainerEdits
from gpuslice.limiter.folder import MOUNT_POINT

_ANNOTATION = names.PREFIX + "limits"
_FORMAT = Format(version=1)
# By its place in the container: the file of the limits folder, and whether it is read-only.
_MOUNTS = {
    MOUNT_POINT: ("", True),
    f"{MOUNT_POINT}/state": ("/state", False),
    "/etc/ld.so.preload": ("/ld.so.preload", True),
    # Nix builds its glibc to read this one instead.
    "/etc/ld-nix.so.preload": ("/ld.so.preload", True),
}


@dataclass(frozen=True)
class Limits:
    # The limits folder, as the node names it.
    folder: str
    # These three are by card UUID. A container with several cards has 0 cores of each, and is never held back.
    cores: Mapping[str, int]
    memory_bytes: Mapping[str, int]
    # What the whole pod holds of these cards, for the driver's limit.
    pod_bytes: Mapping[str, int]

    def add_to(self, edits: ContainerEdits) -> None:
        for container_path, (file, read_only) in _MOUNTS.items():
            edits.mounts.add(container_path=container_path, host_path=self.folder + file, read_only=read_only)
        amounts = {"cores": self.cores, "memoryBytes": self.memory_bytes, "podBytes": self.pod_bytes}
        edits.annotations[_ANNOTATION] = _FORMAT.encode({"folder": self.folder, **amounts})

    @classmethod
    def saved_in(cls, edits: ContainerEdits) -> "Limits | None":
        if _ANNOTATION not in edits.annotations:
            return None
        with _FORMAT.decoding(edits.annotations[_ANNOTATION], _ANNOTATION) as value:
            amounts = (take(value, key, dict) for key in ("cores", "memoryBytes", "podBytes"))
            return cls(take(value, "folder", str), *amounts)


def is_isolated(uuid: str) -> bool:
    """Whether this is a MIG instance, which the hardware keeps apart from the rest of its card."""
    return uuid.startswith("MIG-")


def pods_folder(settings: PluginSettings) -> str:
    """The folder of the node that has one folder for each pod, named by its UID."""
    # The plugin removes whatever else it finds there, and /var/lib/kubelet and /var/log each have a `pods` already.
    return posixpath.join(settings.limits_dir, "gpuslice-pods")


def limits_for(pod: Pod, container: str, grants: tuple[Grant, ...], settings: PluginSettings) -> Limits | None:
    """Returns what a container with these grants is held to, or None if it gets no library."""
    held = [grant for grant in grants if not is_isolated(grant.uuid)]
    if not (held and settings.enforce):
        return None
    memory = {grant.uuid: grant.memory_mib * MIB for grant in held if "memory" in settings.enforce}
    return Limits(
        posixpath.join(pods_folder(settings), pod.uid, container),
        # One held rank of a job on several cards makes its peers spin.
        {grant.uuid: grant.cores if len(grants) == 1 else 0 for grant in held},
        memory,
        {grant.uuid: grant.memory_mib * MIB for grant in pod.held if grant.uuid in memory},
    )


def falls_short(saved: Limits | None, wanted: Limits | None) -> bool:
    """Whether a container that was admitted with `saved` escapes some of what it would be held to today."""
    if wanted is None or not (wanted.memory_bytes or any(wanted.cores.values())):
        return False
    return saved is None or not wanted.memory_bytes.keys() <= saved.memory_bytes.keys()


def without_limits(edits: ContainerEdits) -> ContainerEdits:
    """Returns a copy of the edits with only the mounts that pass cards."""
    delivering = ContainerEdits()
    delivering.CopyFrom(edits)
    del delivering.mounts[:]
    delivering.mounts.extend(mount for mount in edits.mounts if mount.container_path not in _MOUNTS)
    return delivering

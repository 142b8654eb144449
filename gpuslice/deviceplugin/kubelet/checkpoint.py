"""Reads kubelet's device checkpoint, its only record by pod UID of which container got which device."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import orjson

from gpuslice.core import names
from gpuslice.core.errors import GpusliceError

FILE_NAME = "kubelet_internal_checkpoint"


class CheckpointError(GpusliceError):
    pass


class Entry(NamedTuple):
    pod_uid: str
    container: str
    resource: str
    device_ids: tuple[str, ...]
    # The plugin's answer to Allocate, serialised. kubelet applies it at every start of the container.
    reply: bytes = b""


@dataclass(frozen=True)
class Checkpoint:
    entries: Sequence[Entry] = ()
    # Healthy device IDs by resource. A resource stays, with none, for five minutes after its plugin has gone.
    registered: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def ours(self) -> list[Entry]:
        return self.of(names.SLOT)

    def of(self, resource: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.resource == resource]


def read_checkpoint(directory: Path) -> Checkpoint:
    """Reads the checkpoint, or returns an empty one if there is no file. kubelet replaces the file atomically."""
    path = directory / FILE_NAME
    try:
        data = orjson.loads(path.read_bytes())["Data"]
        entries = [
            Entry(
                entry["PodUID"],
                entry["ContainerName"],
                entry["ResourceName"],
                tuple(device for on_numa_node in entry["DeviceIDs"].values() for device in on_numa_node),
                base64.b64decode(entry["AllocResp"] or ""),
            )
            for entry in data["PodDeviceEntries"] or ()
        ]
        return Checkpoint(entries, {name: ids or () for name, ids in (data["RegisteredDevices"] or {}).items()})
    except FileNotFoundError:
        return Checkpoint()
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"cannot read kubelet's device checkpoint {path} ({type(error).__name__}: {error}); "
            "run the plugin as root, or upgrade gpuslice if kubelet is newer than it"
        ) from None

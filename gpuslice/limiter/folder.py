"""One container's limits folder: the library, and the files that it reads. src/folder.h has the same layouts.

A container keeps the library that it started with, so a later release must still write `gate` and `pids`, and read the
start of `state`, as here.
"""

import fcntl
import os
import struct
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# Where a container sees its folder.
MOUNT_POINT = "/.gpuslice"
# Names the folder where none is mounted.
FOLDER_VARIABLE = "GPUSLICE_LIMITS"
LIBRARY = "libgpuslice.so"
MOST_CARDS = 64
PERIOD_SECONDS = 0.1
# A gate that is not written again within this time opens by itself.
GATE_LIFETIME_SECONDS = 2.0
STATE_BYTES = 2 << 20

_MOST_PROCESSES = 1024
_LIMIT = struct.Struct("=48sQ")
_GATE = struct.Struct("=QII")
_PID = struct.Struct("=II")
_REFUSALS = struct.Struct(f"={MOST_CARDS}Q")
_FLOCK = struct.Struct("@hhqqi4x")


class Window(NamedTuple):
    """The part of each period in which a container may launch work, as fractions of the period."""

    length: float
    start: float = 0.0


@dataclass(frozen=True)
class LimitsFolder:
    path: Path

    @property
    def library(self) -> Path:
        return self.path / LIBRARY

    @property
    def preload(self) -> Path:
        """The file to mount at /etc/ld.so.preload."""
        return self.path / "ld.so.preload"

    @property
    def state(self) -> Path:
        """The only file that the container writes, so nothing in it can be trusted."""
        return self.path / "state"

    def create(self, memory_bytes: Mapping[str, int], library: Path) -> None:
        """Writes the files that are missing, and leaves the others, which a running container may have mapped.

        `memory_bytes` is by card UUID. A card that it leaves out has no memory limit.
        """
        if len(memory_bytes) > MOST_CARDS:
            raise ValueError(f"the limiter holds a container to at most {MOST_CARDS} cards")
        self.path.mkdir(parents=True, exist_ok=True)
        self.path.chmod(0o755)
        limits = b"".join(_LIMIT.pack(uuid.encode(), share) for uuid, share in memory_bytes.items())
        for file, content, mode, size in (
            (self.library, library.read_bytes(), 0o755, None),
            (self.preload, f"{MOUNT_POINT}/{LIBRARY}\n".encode(), 0o644, None),
            (self.path / "gate", b"", 0o644, _GATE.size),
            (self.state, b"", 0o666, STATE_BYTES),
            (self.path / "limits", limits, 0o644, None),
        ):
            if not file.exists():
                _replace(file, content, mode, size)

    def memory_bytes(self) -> dict[str, int]:
        """Reads the memory limits back, by card UUID."""
        limits = _LIMIT.iter_unpack((self.path / "limits").read_bytes())
        return {uuid.rstrip(b"\0").decode(): share for uuid, share in limits}

    def refusals(self, state: int | None = None) -> dict[str, int]:
        """How many allocations the library has refused, by card UUID. `state` is that file's descriptor, if open."""
        if state is None:
            with self.state.open("rb") as file:
                return self.refusals(file.fileno())
        counts = _REFUSALS.unpack(os.pread(state, _REFUSALS.size, 0).ljust(_REFUSALS.size, b"\0"))
        return dict(zip(self.memory_bytes(), counts, strict=False))

    def users(self) -> set[int]:
        """The processes that use CUDA through the library, as the caller numbers them. Each locks a byte of `state`."""
        found, unsearched = set(), [(0, _MOST_PROCESSES)]
        with self.state.open("rb") as state:
            while unsearched:
                first, end = unsearched.pop()
                asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, first, end - first, 0)
                kind, _, start, length, pid = _FLOCK.unpack(fcntl.fcntl(state, fcntl.F_GETLK, asked))
                if kind != fcntl.F_UNLCK:
                    found.add(pid)
                    unsearched += ((a, b) for a, b in ((first, start), (start + (length or end), end)) if a < b)
        return {pid for pid in found if pid > 0}

    def publish_pids(self, pids: Mapping[int, int]) -> None:
        """Names the container's processes: by the host's number for each, its number in the container.

        Some drivers list only the host's numbers, and a process without the library is counted only if it is named.
        Once this has been called, a new process that NVML does not show under its own number waits to be named.
        """
        _replace(self.path / "pids", b"".join(_PID.pack(*pair) for pair in pids.items()), 0o644)

    def set_gate(self, window: Window | None) -> None:
        """Holds launches outside `window` for the next GATE_LIFETIME_SECONDS. None lets all of them through."""
        gate = bytes(_GATE.size)
        if window is not None:
            until = time.monotonic_ns() + int(GATE_LIFETIME_SECONDS * 1e9)
            gate = _GATE.pack(until, *(round(part * PERIOD_SECONDS * 1e9) for part in window))
        # In place, because the library has it mapped.
        with (self.path / "gate").open("r+b") as file:
            file.write(gate)


def _replace(file: Path, content: bytes, mode: int, size: int | None = None) -> None:
    draft = file.with_name(f".{file.name}")
    draft.write_bytes(content)
    os.truncate(draft, size or len(content))
    draft.chmod(mode)
    draft.replace(file)

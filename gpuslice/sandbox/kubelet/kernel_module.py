"""Stands in for NVIDIA's kernel module: gives each process the ledger that all share, and tells it who it is.

The ledger's layout is in src/common/ledger.h.
"""

import os
import re
import socket
import struct
import threading
import time
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path

_LEDGER_BYTES = 2 << 20
_MOST_CGROUPS = 16
_CREDENTIALS = struct.Struct("iII")
# Processes read these while they change, so each is one word.
_SETTINGS = struct.Struct("4Q")


class KernelModule:
    """The ledger's file, and the sockets at which it is handed out."""

    def __init__(self, ledger: Path) -> None:
        self._ledger = ledger
        self._listeners: dict[Path, socket.socket] = {}
        self._boot_time_ns = time.time_ns() - time.monotonic_ns()
        # How many PID namespaces lie between this process and the host that the driver runs on.
        self.host_depth = 0

    def publish(self, allocation_seconds: float, host_pids: bool) -> None:
        """Creates the ledger if need be, and tells running processes of these settings and of a new state file."""
        settings = (time.monotonic_ns(), round(allocation_seconds * 1e9), host_pids, self._boot_time_ns)
        os.pwrite(self._file, _SETTINGS.pack(*settings), 0)

    @cached_property
    def _file(self) -> int:
        """Stays open. Closing it would drop the lock by which this process, if it uses CUDA, counts as alive."""
        file = os.open(self._ledger, os.O_RDWR | os.O_CREAT)
        weakref.finalize(self, os.close, file)
        os.fchmod(file, 0o666)
        os.ftruncate(file, _LEDGER_BYTES)
        return file

    def listen(self, path: Path) -> None:
        """Answers at a socket that anyone may use, until `stop_listening` or the end of this process."""
        if path in self._listeners:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        listener = self._listeners[path] = socket.socket(socket.AF_UNIX)
        folder = os.open(path.parent, os.O_PATH)
        try:
            # The path itself may be too long for a socket's address.
            listener.bind(f"/proc/self/fd/{folder}/{path.name}")
        finally:
            os.close(folder)
        path.chmod(0o666)
        listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._serve, args=(listener,), name="stand-in kernel module", daemon=True).start()

    def stop_listening(self, path: Path) -> None:
        if listener := self._listeners.pop(path, None):
            listener.shutdown(socket.SHUT_RDWR)
            path.unlink(missing_ok=True)

    def close(self) -> None:
        for path in list(self._listeners):
            self.stop_listening(path)

    def _serve(self, listener: socket.socket) -> None:
        with listener, suppress(OSError):
            while True:
                peer = listener.accept()[0]
                # The process may have ended already.
                with peer, suppress(OSError):
                    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                    pid = _CREDENTIALS.unpack(credentials)[0]
                    words = [self._host_pid(pid), *_cgroups_of(pid)[:_MOST_CGROUPS]]
                    socket.send_fds(peer, [struct.pack(f"{len(words)}Q", *words)], [self._file])

    def _host_pid(self, pid: int) -> int:
        pids = re.findall(r"(?m)^NSpid:(.*)$", Path(f"/proc/{pid}/status").read_text(errors="replace"))[0].split()
        return int(pids[: self.host_depth + 1][-1])


def _cgroups_of(pid: int) -> list[int]:
    """Names a process's cgroup in the v2 tree, then its ancestors, as src/nvml/limits.c names a folder."""
    roots = re.findall(r"(?m)^\S+ (\S+) cgroup2 ", Path("/proc/self/mounts").read_text(errors="replace"))
    groups = re.findall(r"(?m)^0::/(.*)$", Path(f"/proc/{pid}/cgroup").read_text(errors="replace"))
    with suppress(IndexError, OSError):
        folders = [Path(roots[0], folder).stat() for folder in (groups[0], *Path(groups[0]).parents)]
        return [(folder.st_dev << 40 ^ folder.st_ino) % 2**64 for folder in folders]
    return []

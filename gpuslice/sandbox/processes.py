"""The sandbox's folder, ports and child processes, none of which outlives it."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from gpuslice.sandbox import guard
from gpuslice.sandbox.waiting import SandboxError, wait_for

Command: TypeAlias = Sequence[str | Path]

LOOPBACK = "127.0.0.1"
# The folder holds Unix sockets, whose paths end at 107 bytes.
_LONGEST_PARENT = 40
# Below the range that the kernel gives to outgoing connections, so a port stays free while its server restarts.
_PORTS = range(11000, 32000)
_BLOCK_SIZE = 100
# Binding a block's first port claims the block, so no other sandbox picks one of its ports before our server listens.
_owned_blocks: list[socket.socket] = []
_unused_ports: list[int] = []


def free_port() -> int:
    """Returns an unused loopback port that neither this process nor another sandbox's has handed out."""
    while True:
        if not _unused_ports:
            _take_block()
        if probe := _bind(port := _unused_ports.pop()):
            probe.close()
            return port


def _take_block() -> None:
    firsts = _PORTS[::_BLOCK_SIZE]
    for first in random.SystemRandom().sample(firsts, len(firsts)):
        if claim := _bind(first):
            _owned_blocks.append(claim)
            _unused_ports.extend(range(first + 1, first + _BLOCK_SIZE))
            return
    raise SandboxError(f"found no free port on {LOOPBACK} from {_PORTS.start} to {_PORTS.stop}")


def _bind(port: int) -> socket.socket | None:
    bound = socket.socket()
    try:
        bound.bind((LOOPBACK, port))
    except OSError:
        bound.close()
        return None
    return bound


class Process:
    """A program that can be started again after it ends. All its runs share one log."""

    def __init__(self, name: str, command: Command, env: Mapping[str, str], log_file: Path, group: int) -> None:
        self.name = name
        self.command = command
        self.log_file = log_file
        # From start() until stop() or kill(). One that is wanted and not running has ended by itself.
        self.wanted = False
        self.frozen = False
        self._env = env
        self._group = group
        self._child: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def pid(self) -> int:
        if self._child is None:
            raise SandboxError(f"{self.name} has not been started")
        return self._child.pid

    @property
    def exit_status(self) -> int | None:
        return self._child.poll() if self._child else None

    def start(self) -> None:
        with self._starting:
            if not self.running:
                with self.log_file.open("ab") as log:
                    self._child = subprocess.Popen(
                        self.command,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        env=self._env,
                        cwd=self.log_file.parent,
                        process_group=self._group,
                    )
            self.wanted = True

    def signal(self, number: int) -> None:
        if self._child is not None:
            self._child.send_signal(number)

    def stop(self, grace_seconds: float = 30) -> None:
        """Sends SIGTERM, then SIGKILL after the grace period, as kubelet does."""
        self.wanted = False
        self.signal(signal.SIGTERM)
        self.wait(grace_seconds)

    def kill(self) -> None:
        self.wanted = False
        self.signal(signal.SIGKILL)
        self.wait(0)

    def wait(self, grace_seconds: float) -> None:
        """Returns once the current run has ended, by SIGKILL if it takes too long."""
        self.resume()
        if (child := self._child) is not None:
            try:
                child.wait(grace_seconds)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()

    def freeze(self) -> None:
        self.frozen = True
        self.signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.frozen = False
        self.signal(signal.SIGCONT)

    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def log_tail(self, lines: int = 15) -> str:
        return "\n".join(line[:2000] for line in self.log().splitlines()[-lines:])

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        """Waits for `condition`. Fails at once, with the end of the log, if the process exits first."""
        try:
            wait_for(lambda: not self.running or condition(), f"{self.name} to {what}")
        except SandboxError as error:
            raise SandboxError(f"{error}; its log ends:\n{self.log_tail()}") from None
        if not self.running:
            raise SandboxError(f"{self.name} exited with status {self.exit_status}; its log ends:\n{self.log_tail()}")


class Workspace:
    """A temporary folder and the processes that use it. The guard script removes both, however the owner ends."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        self.directory = Path(tempfile.mkdtemp("", "gpuslice-", parent if len(parent) <= _LONGEST_PARENT else "/tmp"))
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", guard.__file__, self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self.processes: dict[str, Process] = {}
        for name in ("logs", "tmp"):
            (self.directory / name).mkdir()

    def process(self, name: str, command: Command, env: Mapping[str, str] | None = None) -> Process:
        """Registers a process without starting it, and kills any earlier one of this name."""
        if name in self.processes:
            self.processes[name].kill()
        log_file = self.directory / "logs" / f"{name}.log"
        # A killed process cannot remove its temporary files.
        env = {**own_environment(), "TMPDIR": str(self.directory / "tmp"), **(env or {})}
        self.processes[name] = Process(name, command, env, log_file, self._guard.pid)
        return self.processes[name]

    def adopt_group(self, group: int) -> None:
        """Makes another process group end with the sandbox."""
        assert self._guard.stdin
        os.write(self._guard.stdin.fileno(), b"%d\n" % group)

    def write(self, name: str, text: str | bytes) -> Path:
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
        shutil.rmtree(self.directory, ignore_errors=True)
        self._guard.communicate()


def own_environment() -> dict[str, str]:
    """Returns the caller's environment, less whatever could point a child at another cluster or configure it."""
    foreign = ("KUBECONFIG", "KUBERNETES_", "ETCD_", "HELM_")
    env = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
    if "PYTHONPATH" in env:
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
    return env

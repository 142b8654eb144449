"""Runs a sandbox from a terminal: the user's command and its environment, signals, and the exit status."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

from gpuslice.sandbox import remote
from gpuslice.sandbox.cluster import Sandbox
from gpuslice.sandbox.kubelet import images

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 10


class Interrupted(BaseException):
    """Raised in the main thread by SIGINT, SIGTERM or SIGHUP."""

    def __init__(self, number: int) -> None:
        self.number = number


def tell(text: str) -> None:
    """Prints to standard error, because standard output belongs to the user's command."""
    print(text, file=sys.stderr, flush=True)


def _ignore_signals() -> None:
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt(number: int, _: FrameType | None) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    _ignore_signals()
    raise Interrupted(number)


@contextmanager
def interruptible(sandbox: Sandbox) -> Iterator[Sandbox]:
    """Runs the sandbox. A signal at any point removes it, then ends this process with the shell's status for that."""
    for number in _ENDING_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, _interrupt)
    try:
        tell("Starting etcd, the Kubernetes control plane and gpuslice")
        with sandbox:
            try:
                yield sandbox
            finally:
                _ignore_signals()
    except Interrupted as interruption:
        sys.exit(128 + interruption.number)


def introduce(sandbox: Sandbox) -> None:
    """Tells the user which parts of the sandbox are real and which are simulated."""
    tell(f"Sandbox ready: real Kubernetes {sandbox.plane.binaries.version} on loopback, with gpuslice installed.")
    if real := sandbox.real_node_name:
        tell(f"Node {real} is a real kubelet with containerd and runc; its GPUs and their driver are a stand-in.")
        tell(f"Its images are {images.BUSYBOX}, {images.GLIBC} with nvidia-smi, and {images.GPUSLICE} with Python.")
    if simulated := sandbox.plane.nodes.current:
        tell(f"Simulated nodes: {', '.join(simulated)}. Their pods are marked Running; no container or GPU is used.")
    elif not real:
        tell("It has no nodes. For simulated ones, pass --node NAME=COUNTxMIB, such as --node gpu-1=2x16384.")
    if sandbox.settings.device_plugin != "gpuslice":
        tell(f"The sandbox's nodes do not act as {sandbox.settings.device_plugin}'s plugin; add Node objects that do.")


def stay_up(sandbox: Sandbox) -> None:
    """Prints the variables that lead to the cluster, then waits for a signal."""
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in _variables(sandbox).items())
    tell(f"Logs are in {sandbox.plane.directory / 'logs'}. Ctrl-C removes everything. In another terminal:\n")
    print(f'export {exports} PATH={shlex.quote(_programs(sandbox))}:"$PATH"', flush=True)
    for _ in _watching(sandbox):
        time.sleep(0.5)


def run_command(sandbox: Sandbox, command: Sequence[str]) -> int:
    """Runs a command against the cluster, and returns its exit status as a shell would."""
    path = os.pathsep.join([_programs(sandbox), os.environ.get("PATH", os.defpath)])
    env = {**sandbox.plane.environment(), **_variables(sandbox), "PATH": path}
    # Only the terminal's own group may read from it. Elsewhere a separate group lets us end all that it started.
    shares_terminal = _owns_terminal()
    try:
        child = subprocess.Popen(command, env=env, process_group=None if shares_terminal else 0)
    except OSError as error:
        tell(f"gpuslice: cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    if shares_terminal:
        # Ctrl-C reaches the command directly, and a shell or a REPL does not end on it.
        signal.signal(signal.SIGINT, lambda *_: None)
    else:
        sandbox.plane.workspace.adopt_group(child.pid)
    try:
        for _ in _watching(sandbox):
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.5)
                break
    except Interrupted as interruption:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            (os.kill if shares_terminal else os.killpg)(child.pid, interruption.number)
            child.wait(_GRACE_SECONDS)
        child.kill()
        raise
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _owns_terminal() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _watching(sandbox: Sandbox) -> Iterator[None]:
    """Yields without end, each time after reporting the processes that have newly exited by themselves."""
    plane, reported = sandbox.plane, set()
    parts = [plane.etcd, plane.api_server, plane.controller_manager, plane.default_scheduler]
    while True:
        for part in (*parts, *(replica.serve for replica in sandbox.replicas)):
            if part.wanted and not part.running and part.pid not in reported:
                reported.add(part.pid)
                tell(f"gpuslice: {part.name} exited with status {part.exit_status}; its log ends:\n{part.log_tail(5)}")
        yield


def _variables(sandbox: Sandbox) -> dict[str, str]:
    return {"KUBECONFIG": str(sandbox.plane.kubeconfig), remote.FOLDER_VARIABLE: str(sandbox.plane.directory)}


def _programs(sandbox: Sandbox) -> str:
    """Makes a folder with kubectl, helm and this very gpuslice, whether or not that is on the PATH."""
    plane = sandbox.plane
    for name in ("gpuslice", "kubectl-gpuslice"):
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m gpuslice "$@"\n'
        plane.workspace.write(f"bin/{name}", script).chmod(0o755)
    for name in ("kubectl", "helm"):
        (plane.directory / "bin" / name).symlink_to(plane.binaries.path(name))
    return str(plane.directory / "bin")

"""Runs a command until it and all that it started have ended, and passes signals on."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuslice.core.errors import printable

_ENDING = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP}
_PASSED_ON = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80
# Helpers such as multiprocessing's end just after their parent, which is not worth a line.
_QUIET_SECONDS = 1.0


def tell(text: str) -> None:
    """Prints to standard error, because standard output belongs to the command."""
    with suppress(OSError):
        print(f"gpuslice: {printable(text)}", file=sys.stderr, flush=True)


class Supervisor:
    """Make it before any thread. From then on signals wait for `run`, so none can cut a clean-up short."""

    def __init__(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # What nohup has us ignore, the command ignores too.
        self._awaited = {signal.SIGCHLD, *(each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN)}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Returns the command's exit status, as a shell would."""
        # Orphans become our children. They need the limits folder, so it must outlast them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        try:
            pid = os.posix_spawnp(
                command[0], [*command], environment, setsigmask=self._mask, setsigdef=ignored_by_python
            )
        except OSError as error:
            tell(f"cannot run {command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        interrupted = False
        while (status := _reap().get(pid)) is None:
            received = signal.sigwaitinfo(self._awaited)
            interrupted |= received.si_signo in _ENDING
            # The terminal sends Ctrl-C to the command too, and many programs take a second one as "abort".
            typed = received.si_code == _SI_KERNEL and received.si_signo in (signal.SIGINT, signal.SIGQUIT)
            if received.si_signo != signal.SIGCHLD and not typed:
                _send(pid, received.si_signo)
        self._outlast_orphans(command[0], interrupted)
        return status if status >= 0 else 128 - status

    def _outlast_orphans(self, name: str, interrupted: bool) -> None:
        told, terminated, quiet_until = False, set[int](), time.monotonic() + _QUIET_SECONDS
        while orphans := _children():
            if interrupted:
                for orphan in orphans - terminated:
                    _send(orphan, signal.SIGTERM)
                terminated |= orphans
            if not told and time.monotonic() > quiet_until:
                told = True
                tell(f"{name} has ended; waiting for what it left running: pid {', '.join(map(str, sorted(orphans)))}")
            if (received := signal.sigtimedwait(self._awaited, _QUIET_SECONDS)) and received.si_signo in _ENDING:
                interrupted, terminated = True, set()
            _reap()


def _reap() -> dict[int, int]:
    """The exit code of each child that has ended."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def _children() -> set[int]:
    children = set[int]()
    # The /proc of another PID namespace would name strangers.
    if os.path.realpath("/proc/self") != f"/proc/{os.getpid()}":
        return children
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(int(process.name))
    return children


def _send(pid: int, number: int) -> None:
    # It may have changed its user.
    with suppress(PermissionError):
        os.kill(pid, number)

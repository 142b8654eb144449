"""Keeps each running container's folder up to date: its process IDs, its gate, and the count of its refusals.

One thread names the processes and never calls NVML. Each card has a thread for its gates, so a hung one stops no other.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpuslice.deviceplugin.enforcement.compute import STEP_SECONDS, Tenant, Throttle
from gpuslice.deviceplugin.enforcement.folders import guarding_state
from gpuslice.deviceplugin.enforcement.limits import Limits
from gpuslice.limiter.controller import LONGEST_HOLD_SECONDS
from gpuslice.limiter.folder import LimitsFolder

log = logging.getLogger(__name__)

NAMING_SECONDS = 0.15
# A container can make its state file slow to read, with very many locks. It then gets this part of the thread's time.
_MOST_TIME_FOR_ONE = 0.05
_NSPID = re.compile(rb"^NSpid:\t\d+\t(.+)$", re.MULTILINE)


def pid_inside(pid: int, has_library: bool) -> int | None:
    """The number by which the library looks for a process, or None if it has ended.

    In a nested PID namespace, one with the library looks for itself. One without is looked for from the container's.
    """
    try:
        found = _NSPID.search(Path(f"/proc/{pid}/status").read_bytes())
    except OSError:
        return None
    return int(found[1].split()[-1 if has_library else 0]) if found else pid


@dataclass
class Watched:
    """One container with a limits folder."""

    limits: Limits
    folder: LimitsFolder
    # Its processes in NVML's lists at the last probe. They include those that escape the library.
    listed: frozenset[int] = frozenset()
    # As last published.
    pids: frozenset[int] | None = None
    # When it last had a process, on the monotonic clock.
    active_at: float = float("-inf")
    refusals: Mapping[str, int] = field(default_factory=dict)
    problem: str = ""
    _due: float = 0.0

    def look(self) -> None:
        """Publishes the container's processes if they have changed. Never raises: its state file is the tenant's."""
        if time.monotonic() < self._due:
            return
        began = time.thread_time()
        try:
            with guarding_state(self.folder):
                users, self.refusals = self.folder.users(), self.folder.refusals()
            if (pids := self.listed | users) != self.pids:
                self.folder.publish_pids({pid: inside for pid in pids if (inside := pid_inside(pid, pid in users))})
                self.pids = pids
            self.problem = ""
        except Exception as error:
            if not self.problem:
                log.warning("cannot keep %s up to date: %s", self.limits.folder, error)
            self.problem = repr(error)
        if self.pids:
            self.active_at = time.monotonic()
        self._due = time.monotonic() + (time.thread_time() - began) / _MOST_TIME_FOR_ONE


def tenants_on(uuid: str, containers: Sequence[Watched], now: float) -> list[Tenant]:
    """The containers that use this card. One stays a while after its last process, so that its debt does too."""
    return [
        Tenant(each.folder, each.limits.cores[uuid], each.pids or frozenset())
        for each in containers
        if uuid in each.limits.cores and now - each.active_at < LONGEST_HOLD_SECONDS
    ]


class Watcher:
    """Runs the threads. None starts before it has a container to watch."""

    def __init__(self, throttles: bool, strict: bool) -> None:
        self._throttles = throttles
        self._strict = strict
        self._containers: Sequence[Watched] = ()
        self._threads: set[str] = set()
        self._stopped = threading.Event()
        # By card UUID, why its cores are not enforced at present.
        self.problems: dict[str, str] = {}

    def watch(self, containers: Sequence[Watched]) -> None:
        self._containers = containers
        if containers:
            self._start("naming", self._name_processes)
        for uuid in {uuid for each in containers for uuid, cores in each.limits.cores.items() if cores}:
            if self._throttles:
                self._start(uuid, self._throttle, uuid)

    def stop(self) -> None:
        self._stopped.set()

    def _start(self, name: str, work: Callable[..., None], *arguments: str) -> None:
        if name not in self._threads:
            self._threads.add(name)
            # A daemon, because NVML may never return.
            threading.Thread(target=work, args=arguments, name=name, daemon=True).start()

    def _name_processes(self) -> None:
        while not self._stopped.wait(NAMING_SECONDS):
            for container in self._containers:
                container.look()

    def _throttle(self, uuid: str) -> None:
        throttle = Throttle(uuid, self._strict)
        while not self._stopped.wait(STEP_SECONDS):
            tenants = tenants_on(uuid, self._containers, time.monotonic())
            try:
                if any(tenant.cores for tenant in tenants):
                    throttle.step(tenants)
                    self.problems[uuid] = throttle.problem
                else:
                    throttle.close()
                    self.problems[uuid] = ""
            except Exception as error:  # the gates open by themselves, and the next step may succeed
                if not self.problems.get(uuid):
                    log.exception("cannot enforce cores on card %s", uuid)
                self.problems[uuid] = repr(error)
        throttle.close()

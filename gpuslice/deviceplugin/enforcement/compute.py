"""Holds the containers on one card to their cores: reads the card's samples, and writes each container's gate."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from gpuslice.deviceplugin.devices.nvml import NvmlError
from gpuslice.deviceplugin.devices.utilization import Utilization
from gpuslice.limiter.controller import STEP_SECONDS, Books, Share, decide
from gpuslice.limiter.folder import LimitsFolder, Window

__all__ = ["STEP_SECONDS", "Tenant", "Throttle"]

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Tenant:
    folder: LimitsFolder
    # Percent of the card's time. With 0 it is never gated.
    cores: int
    # As the caller's NVML numbers them.
    pids: frozenset[int]


class Throttle:
    """Call `step` every STEP_SECONDS, from one thread at a time. If the calls stop, the gates open by themselves."""

    def __init__(self, uuid: str, strict: bool) -> None:
        self._uuid = uuid
        self._strict = strict
        self._utilization = Utilization(uuid)
        self._books = Books.opened(time.time())
        self._folders: dict[str, LimitsFolder] = {}
        # Why the last step could not measure the card, and so left every gate open.
        self.problem = ""

    def step(self, tenants: Iterable[Tenant]) -> None:
        """Polls NVML, which blocks, and writes the gates. A tenant that is no longer listed has its gate opened."""
        listed = {str(tenant.folder.path): tenant for tenant in tenants}
        self._folders |= {name: tenant.folder for name, tenant in listed.items()}
        self._write(self._windows({name: Share(tenant.cores, tenant.pids) for name, tenant in listed.items()}))
        self._folders = {name: tenant.folder for name, tenant in listed.items()}

    def close(self) -> None:
        """Opens every gate."""
        self._write({})
        self._folders = {}
        self._utilization.close()

    def _windows(self, shares: Mapping[str, Share]) -> Mapping[str, Window | None]:
        try:
            samples = self._utilization.since(self._books.seen)
        except NvmlError as error:
            self._report(str(error))
            return {}
        self._books, windows = decide(self._books, shares, samples, time.time(), strict=self._strict)
        self._report("its samples are stale or make no sense" if self._books.stale else "")
        return windows

    def _report(self, problem: str) -> None:
        if problem and problem != self.problem:
            log.warning("cores are not enforced on %s while its use cannot be read: %s", self._uuid, problem)
        self.problem = problem

    def _write(self, windows: Mapping[str, Window | None]) -> None:
        for name, folder in self._folders.items():
            # A folder goes when its container ends, and a gate that cannot be written opens by itself.
            with suppress(OSError):
                folder.set_gate(windows.get(name))

"""Sets the driver's own memory limit on each pod's cgroup, which no tenant can switch off."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gpuslice.deviceplugin.devices.memory_limits import NoMemoryLimits, read_limit, set_limit
from gpuslice.deviceplugin.devices.nvml import NvmlError
from gpuslice.deviceplugin.devices.probe import in_thread
from gpuslice.deviceplugin.enforcement import cgroups
from gpuslice.deviceplugin.enforcement.folders import CannotEnforce

OPT_OUT = "set plugin.driverLimit to false"
# kubelet waits 30 s for PreStartContainer.
PATIENCE_SECONDS = 5.0


class DriverLimit:
    """`root` is the node's cgroup tree, as this process sees it."""

    def __init__(self, root: Path, patience_seconds: float = PATIENCE_SECONDS) -> None:
        self._root = root
        self._patience_seconds = patience_seconds
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._last_calls: dict[str, asyncio.Future[Any]] = {}
        self._all_pods: Path | None = None
        # By card UUID, why it takes no limit. Empty if it does. A card that has not answered yet is absent.
        self._refusals: dict[str, str] = {}

    async def why_unavailable(self, uuids: Collection[str]) -> str:
        """Why the node cannot set the limit on all of these cards, with the fix. Empty if it can."""
        if problem := await asyncio.to_thread(self._find_pods):
            return problem
        reasons = await asyncio.gather(*map(self._why_not_on, uuids))
        return next(filter(None, reasons), "")

    async def apply(self, pod_uid: str, pod_bytes: Mapping[str, int]) -> bool:
        """Sets and reads back the pod's limit on each card that takes one. False if the pod has no cgroup."""
        if await asyncio.to_thread(self._find_pods) or (all_pods := self._all_pods) is None:
            return True
        try:
            wanted = {uuid: amount for uuid, amount in pod_bytes.items() if not await self._refusal_of(uuid, all_pods)}
            if not wanted:
                return True
            if (cgroup := await asyncio.to_thread(cgroups.of_pod, all_pods, pod_uid)) is None:
                return False
            if not cgroups.takes_limit(cgroup):
                raise NvmlError(f"cgroup {cgroup.name} has neither the dmem nor the misc controller")
            for uuid, amount in wanted.items():
                await self._call(uuid, partial(_set_and_check, uuid, cgroup, amount))
        except NvmlError as error:
            fix = f"see that the plugin has SYS_ADMIN and that nvidia-smi answers, or {OPT_OUT}"
            raise CannotEnforce(f"cannot set the driver's memory limit: {error}; {fix}") from None
        return True

    def _find_pods(self) -> str:
        if self._all_pods is None:
            if problem := cgroups.why_unusable(self._root):
                return problem
            if os.statvfs(self._root).f_flag & os.ST_RDONLY:
                return f"the plugin may not write to {cgroups.ROOT}; mount it as the chart does"
            self._all_pods = cgroups.of_all_pods(self._root)
        return ""

    async def _why_not_on(self, uuid: str) -> str:
        assert self._all_pods
        try:
            return await self._refusal_of(uuid, self._all_pods)
        except NvmlError as error:
            return f"card {uuid} cannot say whether it has one ({error}); run nvidia-smi there"

    async def _refusal_of(self, uuid: str, all_pods: Path) -> str:
        if uuid not in self._refusals:
            await self._call(uuid, partial(read_limit, uuid, all_pods))
        return self._refusals.setdefault(uuid, "")

    async def _call(self, uuid: str, work: Callable[[], object]) -> None:
        """Runs `work` in a thread, and notes if the card takes no limit. A hung card costs one thread and one wait."""
        async with self._turns[uuid]:
            if uuid not in self._last_calls or self._last_calls[uuid].done():
                self._last_calls[uuid] = in_thread(work)
                await asyncio.wait([self._last_calls[uuid]], timeout=self._patience_seconds)
            if not self._last_calls[uuid].done():
                raise NvmlError(f"card {uuid} gave no answer within {self._patience_seconds:g} s")
            try:
                self._last_calls[uuid].result()
            except NoMemoryLimits as error:
                self._refusals[uuid] = str(error)


def _set_and_check(uuid: str, cgroup: Path, amount: int) -> None:
    set_limit(uuid, cgroup, amount)
    if (found := read_limit(uuid, cgroup)) != amount:
        raise NvmlError(f"{amount} bytes of card {uuid} read back as {found or 'no limit'}")

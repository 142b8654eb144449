"""Wraps NVML. On a failing card, any call here can block indefinitely."""

import ctypes
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pynvml

from gpuslice.core.errors import GpusliceError
from gpuslice.core.mig import InstanceId
from gpuslice.core.quantity import MIB

_ABSENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
_CARD_IS_DOWN = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION and its answers, which older pynvml releases do not name.
_RECOVERY_FIELD = 230
_RECOVERIES = {1: "a reset", 2: "a reboot", 3: "an end to peer-to-peer work", 4: "a reset", 6: "a reset", 7: "a reboot"}
_MOST_XIDS_PER_PROBE = 256
_NUMA_WORDS = 4

MIG_PRIVILEGES = "run the plugin privileged, and under NVIDIA's runtime with NVIDIA_MIG_MONITOR_DEVICES=all"


class NvmlError(GpusliceError):
    pass


class DriverNotLoaded(NvmlError):
    pass


@dataclass(frozen=True, slots=True)
class CardProbe:
    """The result of probing one card, or one of its MIG instances."""

    uuid: str
    model: str
    mig: bool = False
    # Without the driver's reserve, if `reserve_known`. None where the card cannot report its memory.
    memory_mib: int | None = None
    reserve_known: bool = True
    used_bytes: int | None = None
    prohibited: bool = False
    single_process: bool = False
    numa: int | None = None
    # What the driver says is wrong with the card.
    fault: str = ""
    # Since the last probe. None where the card reports none.
    xids: tuple[int, ...] | None = ()
    # Bytes by process ID, as the host numbers processes. None where the card cannot list them.
    processes: Mapping[int, int] | None = field(default_factory=dict)
    # The N of /dev/nvidiaN, which need not be the index. None where the card has no such node.
    minor: int | None = None
    # The driver says when the card needs a reset, as those from 565 on do.
    reports_recovery: bool = True
    # Of a card in MIG mode, by NVML's index on that card. None where they were not read.
    instances: Mapping[int, "CardProbe"] | None = None
    # Why they could not be read, with the fix.
    mig_problem: str = ""
    # Of a MIG instance: its card's UUID, and its place there.
    parent: str = ""
    instance_id: InstanceId | None = None
    # Linux manages the card's memory, as on Grace Hopper, so `used_bytes` includes pages that it has yet to reclaim.
    is_numa_node: bool = False


def load_library(file: Path) -> None:
    """Loads NVML from this file. pynvml asks for the library by name, and is then given this one."""
    with _translated():
        ctypes.CDLL(str(file))


class Nvml:
    def __init__(self, *, reads_instances: bool = False) -> None:
        self._reads_instances = reads_instances
        self._open = False
        # One per card, so that waiting on a lost card's cannot hide another's events.
        self._event_sets: dict[str, Any] = {}

    def count(self) -> int:
        with _translated():
            if not self._open:
                pynvml.nvmlInit()
                self._open = True
            return int(pynvml.nvmlDeviceGetCount())

    def close(self) -> None:
        """Shuts NVML down, so that the next `count` sees a reloaded driver. No other call may be running."""
        while self._event_sets:
            _free(self._event_sets.popitem()[1])
        if self._open:
            self._open = False
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def identify(self, index: int) -> tuple[str, int | None]:
        """The card's UUID and minor number."""
        with _translated():
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            return pynvml.nvmlDeviceGetUUID(card), _if_supported(pynvml.nvmlDeviceGetMinorNumber, card)

    def instance_uuids(self, index: int) -> list[str]:
        """The UUIDs of the card's MIG instances that this process may see."""
        with _translated():
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            divided, _ = _mig_mode(card)
            return [pynvml.nvmlDeviceGetUUID(instance) for _, instance in _instance_handles(card)] if divided else []

    def probe(self, index: int) -> CardProbe:
        with _translated():
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid, model = pynvml.nvmlDeviceGetUUID(card), pynvml.nvmlDeviceGetName(card)
            divided, divided_after_reset = _mig_mode(card)
            if (divided or divided_after_reset) and not self._reads_instances:
                # With MIG on, other queries need privileges.
                return CardProbe(uuid, model, mig=True)
            if divided_after_reset and not divided:
                return CardProbe(uuid, model, mig=True, mig_problem="MIG mode awaits a reset; reset the card or reboot")
            reading = _read_instances(card, uuid, model) if divided else _read_use(card, card, uuid, model)
            recovery = _recovery_action(card)
            return replace(
                reading,
                numa=_numa_node(card),
                minor=_if_supported(pynvml.nvmlDeviceGetMinorNumber, card),
                reports_recovery=recovery is not None,
                fault=_fault(card, recovery),
                # Last, because reading them uses them up and a failure above would lose them.
                xids=self._xids(uuid, card),
            )

    def nvlinks(self, uuids: Sequence[str]) -> set[frozenset[str]]:
        """Returns the pairs of cards that NVLink joins, directly or through a switch."""
        with _translated():
            cards = {uuid: pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids}
            return {
                frozenset(pair)
                for pair in itertools.combinations(uuids, 2)
                if _if_possible(pynvml.nvmlDeviceGetP2PStatus, *map(cards.get, pair), pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
                == pynvml.NVML_P2P_STATUS_OK
            }

    def _xids(self, uuid: str, card: Any) -> tuple[int, ...] | None:
        if uuid not in self._event_sets:
            events = _if_possible(pynvml.nvmlEventSetCreate)
            if events is None:
                return None
            try:
                pynvml.nvmlDeviceRegisterEvents(card, pynvml.nvmlEventTypeXidCriticalError, events)
            except pynvml.NVMLError:
                _free(events)
                return None
            self._event_sets[uuid] = events
        xids: list[int] = []
        try:
            while len(xids) < _MOST_XIDS_PER_PROBE:
                xids.append(pynvml.nvmlEventSetWait_v2(self._event_sets[uuid], 0).eventData)
        except pynvml.NVMLError as error:
            # "GPU is lost" here need not mean this card. Its own next probe tells.
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                _free(self._event_sets.pop(uuid))
        return tuple(xids)


def _read_use(card: Any, device: Any, uuid: str, model: str) -> CardProbe:
    """Reads what a whole card and a MIG instance both have: memory, a compute mode and processes."""
    detailed = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, device, pynvml.nvmlMemory_v2)
    memory = detailed or _if_supported(pynvml.nvmlDeviceGetMemoryInfo, device)
    usable = memory and memory.total - (detailed.reserved if detailed else 0)
    mode = _if_possible(pynvml.nvmlDeviceGetComputeMode, device)
    return CardProbe(
        uuid,
        model,
        memory_mib=memory and usable // MIB,
        reserve_known=detailed is not None,
        # Not `used`, which includes the reserve according to some releases of nvml.h.
        used_bytes=memory and max(0, usable - memory.free),
        is_numa_node=_if_possible(pynvml.nvmlDeviceGetNumaNodeId, card) is not None,
        prohibited=mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
        single_process=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        processes=_processes(device),
    )


def _mig_mode(card: Any) -> tuple[bool, bool]:
    """Whether MIG is on now, and whether it will be after the next reset."""
    now, pending = _if_supported(pynvml.nvmlDeviceGetMigMode, card) or (None, None)
    return now == pynvml.NVML_DEVICE_MIG_ENABLE, pending == pynvml.NVML_DEVICE_MIG_ENABLE


def _instance_handles(card: Any) -> Iterator[tuple[int, Any]]:
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            yield slot, pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:
                raise


def _read_instances(card: Any, uuid: str, model: str) -> CardProbe:
    """Reads all of a card's instances or none, since one that is missed could share another's memory."""
    instances = {}
    try:
        for slot, device in _instance_handles(card):
            place = InstanceId(pynvml.nvmlDeviceGetGpuInstanceId(device), pynvml.nvmlDeviceGetComputeInstanceId(device))
            name = _if_possible(pynvml.nvmlDeviceGetName, device) or f"{model} MIG"
            reading = _read_use(card, device, pynvml.nvmlDeviceGetUUID(device), name)
            instances[slot] = replace(reading, parent=uuid, instance_id=place)
    except pynvml.NVMLError as error:
        if error.value in _CARD_IS_DOWN:
            raise
        denied = error.value == pynvml.NVML_ERROR_NO_PERMISSION
        fix = MIG_PRIVILEGES if denied else "if that lasts, check `nvidia-smi -L` on the node"
        problem = f"NVML cannot read its MIG instances: {str(error).rstrip('.')}; {fix}"
        return CardProbe(uuid, model, mig=True, mig_problem=problem)
    return CardProbe(uuid, model, mig=True, instances=instances)


def _numa_node(card: Any) -> int | None:
    # Not nvmlDeviceGetNumaNodeId, which answers only where the card's own memory is a NUMA node.
    words = _if_possible(pynvml.nvmlDeviceGetMemoryAffinity, card, _NUMA_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE)
    nodes = sum(word << 8 * ctypes.sizeof(ctypes.c_ulong) * position for position, word in enumerate(words or ()))
    return int(nodes.bit_length()) - 1 if nodes.bit_count() == 1 else None


def _recovery_action(card: Any) -> int | None:
    fields = _if_possible(pynvml.nvmlDeviceGetFieldValues, card, [_RECOVERY_FIELD])
    return int(fields[0].value.uiVal) if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS else None


def _fault(card: Any, recovery: int | None) -> str:
    if recovery in _RECOVERIES:
        return f"the driver asks for {_RECOVERIES[recovery]}"
    # A remapping that is only pending is harmless: the driver keeps work away from that row.
    *_, remapping_failed = _if_possible(pynvml.nvmlDeviceGetRemappedRows, card) or (False,)
    if remapping_failed:
        return "a faulty memory row could not be remapped; have the card serviced"
    if _if_possible(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, card):
        return "faulty memory pages await retirement; reboot the node"
    return ""


def _processes(card: Any) -> dict[int, int] | None:
    compute = _if_possible(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, card)
    if compute is None:
        return None
    graphics = _if_possible(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, card) or ()
    # A process that does both is in both lists, each time with all of its memory.
    return {process.pid: process.usedGpuMemory for process in (*graphics, *compute) if process.usedGpuMemory}


def _if_supported(query: Callable[..., Any], *arguments: object) -> Any:
    """Runs an NVML query. Returns None if the card or driver lacks the feature, and raises any other error."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in _ABSENT:
            raise
        return None


def _if_possible(query: Callable[..., Any], *arguments: object) -> Any:
    """Runs an optional NVML query. Returns None on any error, unless the card is lost or needs a reset."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _CARD_IS_DOWN:
            raise
        return None


def _free(events: Any) -> None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlEventSetFree(events)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pynvml has errors outside NVMLError, and a failing card can return any bytes
        unloaded = getattr(error, "value", None) == pynvml.NVML_ERROR_DRIVER_NOT_LOADED
        raise (DriverNotLoaded if unloaded else NvmlError)(str(error).rstrip(".")) from None

"""This machine's cards, as NVML shows them to this process."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True, slots=True)
class Card:
    """Its methods raise pynvml.NVMLError."""

    index: int
    uuid: str
    handle: Any

    def memory(self) -> Any:
        """`total`, `used` and `free`, in bytes."""
        return pynvml.nvmlDeviceGetMemoryInfo(self.handle)

    def process_lists(self) -> dict[str, list[tuple[int, int | None]]]:
        """Each process's number and bytes, as the driver gives them."""
        lists = {"compute": pynvml.nvmlDeviceGetComputeRunningProcesses_v3(self.handle), "graphics": []}
        with suppress(pynvml.NVMLError):
            lists["graphics"] = pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3(self.handle)
        return {kind: [(each.pid, each.usedGpuMemory) for each in listed] for kind, listed in lists.items()}

    def processes(self) -> dict[int, int | None]:
        """Bytes by process. One that is in both lists has all of its memory in each."""
        return {pid: used for listed in self.process_lists().values() for pid, used in listed}


@contextmanager
def open_cards() -> Iterator[tuple[list[Card], str]]:
    """Yields the cards that can be opened, and what is wrong if that is none or not all of them."""
    cards, problem, count = [], "", 0
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        problem = f"NVML: {error}"
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            cards.append(Card(index, pynvml.nvmlDeviceGetUUID(handle), handle))
        except pynvml.NVMLError as error:
            problem = f"NVML cannot open card {index}: {error}"
    try:
        yield cards, problem or ("" if cards else "NVML lists none")
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

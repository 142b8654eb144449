"""A child of the self-test. Each line of its input names a method and its arguments, and gets one line of JSON.

It judges nothing, and ends with its input, so it cannot outlive the test.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_size_t
from functools import partial
from typing import Any

import pynvml

from gpuslice.cli.limit.selftest.allocators import ALLOCATORS, CHUNK
from gpuslice.cli.limit.selftest.kernel import Kernel, finish
from gpuslice.deviceplugin.devices import cuda

_CALIBRATION_SECONDS = 0.1
# Fewer than the driver queues, so that a launch does not wait for the card.
_TIMED_LAUNCHES = 500
_TIMED_ALLOCATIONS = 10


class Worker:
    def __init__(self) -> None:
        self._uuid, self._device = "", 0
        self._held: list[Callable[[], None]] = []
        self._batch: Callable[[], None] = finish

    def cards(self) -> list[str]:
        return list(cuda.devices())

    def open(self, uuid: str) -> None:
        if uuid not in (devices := cuda.devices()):
            raise OSError(f"CUDA does not list {uuid}")
        self._uuid, self._device = uuid, devices[uuid]
        cuda.use(self._device)

    def totals(self) -> dict[str, int]:
        """The card's size, by each function that tells it."""
        total = c_size_t()
        cuda.call("cuMemGetInfo_v2", byref(c_size_t()), byref(total))
        totals = {"cuMemGetInfo": total.value, "cuDeviceTotalMem": cuda.make("cuDeviceTotalMem_v2", self._device)}
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        totals["nvmlDeviceGetMemoryInfo"] = pynvml.nvmlDeviceGetMemoryInfo(card).total
        with suppress(pynvml.NVMLError_FunctionNotFound):
            totals["nvmlDeviceGetMemoryInfo_v2"] = pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2).total
        return totals

    def fill(self, name: str, most: int, start: float = 0) -> dict[str, Any]:
        """From the time `start`, takes chunks until it has `most` bytes more or the card is out of memory."""
        allocator, granted = ALLOCATORS[name], 0
        time.sleep(max(0, start - time.monotonic()))
        try:
            while granted < most:
                self._held.append(partial(allocator.free, allocator.take(self._device)))
                granted += CHUNK
        except cuda.CudaError as error:
            if error.result != cuda.OUT_OF_MEMORY:
                raise
        # A pool need not have its memory until the stream has reached the allocation.
        if name.endswith("Async"):
            finish()
        return {"granted": granted, "refused": granted < most}

    def free(self) -> None:
        while self._held:
            self._held.pop()()

    def calibrate(self) -> int:
        """The kernel's turns in a millisecond. It starts low, so that no launch trips a display's watchdog."""
        rate = 1000
        for attempt in range(12):
            kernel = Kernel(round(_CALIBRATION_SECONDS * 1e6), rate)
            seconds = _timed(partial(kernel.launch, 1), finish)
            # The first few also bring the card's clock up.
            if attempt >= 5 and abs(seconds / _CALIBRATION_SECONDS - 1) < 0.1:
                return rate
            rate = max(1, round(rate * min(_CALIBRATION_SECONDS / seconds, 8)))
        raise OSError(f"a kernel meant to take {_CALIBRATION_SECONDS} s took {seconds:.4f} s; is the card in use?")

    def prepare(self, microseconds: int, count: int, graph: bool, rate: int) -> None:
        """Sets the batch that `work` repeats."""
        kernel = Kernel(microseconds, rate)
        # The graph may not be the first to use the kernel: loading it is not allowed in every capture.
        Kernel(0, rate).launch(1)
        finish()
        self._batch = kernel.captured(count) if graph else partial(kernel.launch, count)

    def work(self, start: float, end: float) -> float:
        """Repeats the batch until `end`, and returns how many it did in a second from `start` on."""
        done = 0.0
        while (began := time.monotonic()) < end:
            seconds = _timed(self._batch, finish)
            # One that crosses either edge counts in part.
            done += max(0, min(began + seconds, end) - max(began, start)) / seconds
        return done / (end - start)

    def costs(self) -> dict[str, float]:
        """Seconds for one launch, and for one allocation with its release."""
        # Processors differ in speed, so all that are compared use the same one.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        kernel, allocator = Kernel(0, 1), ALLOCATORS["cuMemAlloc"]
        launches = _timed(partial(kernel.launch, _TIMED_LAUNCHES))
        finish()
        allocations = _timed(*[lambda: allocator.free(allocator.take(self._device))] * _TIMED_ALLOCATIONS)
        return {"launch": launches / _TIMED_LAUNCHES, "allocation": allocations / _TIMED_ALLOCATIONS}


def _timed(*actions: Callable[[], None]) -> float:
    began = time.monotonic()
    for action in actions:
        action()
    return time.monotonic() - began


def main() -> None:
    worker = Worker()
    # Whatever a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"value": getattr(worker, method)(*arguments)}
        except (OSError, AttributeError, pynvml.NVMLError) as error:
            lacking = "undefined symbol" in str(error) or getattr(error, "result", 0) == cuda.NOT_SUPPORTED
            reply = {"absent" if lacking else "error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()

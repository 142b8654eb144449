"""Keeps the first card busy, and prints the part of a stretch of time that its work filled.

Arguments: a name in LOOPS, then the stretch's start and end on the monotonic clock.
"""

import sys
import time
from functools import partial
from typing import NamedTuple

from gpuslice.cli.limit.selftest.kernel import Kernel, finish
from gpuslice.deviceplugin.devices import cuda


class Loop(NamedTuple):
    kernel_microseconds: int
    kernels: int
    graph: bool = False
    waits: bool = True


LOOPS = {
    "short kernels": Loop(250, 40),
    "deep queue": Loop(250, 40, waits=False),
    "200 ms kernels": Loop(200_000, 1),
    "graphs": Loop(250, 120, graph=True),
}


def work(loop: Loop, start: float, end: float) -> float:
    cuda.use(min(cuda.devices().values()))
    # The stand-in's kernels need no calibration.
    kernel = Kernel(loop.kernel_microseconds, rate=1)
    launch = kernel.captured(loop.kernels) if loop.graph else partial(kernel.launch, loop.kernels)
    rounds = 0
    while time.monotonic() < end:
        launch()
        if loop.waits:
            finish()
        rounds += start <= time.monotonic() < end
    return rounds * loop.kernels * loop.kernel_microseconds / 1e6 / (end - start)


if __name__ == "__main__":
    print(work(LOOPS[sys.argv[1]], float(sys.argv[2]), float(sys.argv[3])))

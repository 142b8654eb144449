"""A kernel that does a chosen amount of work, and the ways to launch it."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_uint, c_uint64, c_void_p
from functools import cache, partial

from gpuslice.cli.limit.selftest.allocators import stream
from gpuslice.deviceplugin.devices import cuda
from gpuslice.deviceplugin.devices.cuda import call, make

# It counts turns of a loop. A kernel that watched the clock would also "work" while another process has the card.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry work(.param .u64 microseconds, .param .u64 turns_per_millisecond, .param .u64 result)
{
    .reg .pred %done;
    .reg .u32 %value;
    .reg .u64 %turns, %rate, %address;

    ld.param.u64 %turns, [microseconds];
    ld.param.u64 %rate, [turns_per_millisecond];
    ld.param.u64 %address, [result];
    mul.lo.u64 %turns, %turns, %rate;
    div.u64 %turns, %turns, 1000;
    mov.u32 %value, %tid.x;
TURN:
    setp.eq.u64 %done, %turns, 0;
    @%done bra STORE;
    mad.lo.u32 %value, %value, %value, 12345;
    sub.u64 %turns, %turns, 1;
    bra TURN;
STORE:
    cvta.to.global.u64 %address, %address;
    st.global.u32 [%address], %value;
    ret;
}
"""
# Enough to reach every multiprocessor of any card.
_BLOCKS, _THREADS = 256, 64
_CAPTURE_GLOBAL = 0


@cache
def _loaded() -> tuple[int, int]:
    return make("cuModuleGetFunction", make("cuModuleLoadData", PTX), b"work"), make("cuMemAlloc_v2", 4)


class Kernel:
    """Runs for about `microseconds` on a card that it has to itself, once `rate` has been calibrated."""

    def __init__(self, microseconds: int, rate: int) -> None:
        function, result = _loaded()
        self._values = [c_uint64(value) for value in (microseconds, rate, result)]
        parameters = (c_void_p * len(self._values))(*map(ctypes.addressof, self._values))
        grid = (_BLOCKS, 1, 1, _THREADS, 1, 1) if microseconds else (1,) * 6
        # Converted once, so that timing a launch times as little of Python as can be.
        arguments = (c_void_p(function), *map(c_uint, (*grid, 0)), c_void_p(stream()), parameters, None)
        self._launch = partial(cuda.function("cuLaunchKernel"), *arguments)

    def launch(self, count: int) -> None:
        for _ in range(count):
            if result := self._launch():
                raise cuda.CudaError("cuLaunchKernel", result)

    def captured(self, count: int) -> Callable[[], None]:
        """Returns a function that launches `count` of it as one graph."""
        graph = c_void_p()
        call("cuStreamBeginCapture_v2", stream(), _CAPTURE_GLOBAL)
        self.launch(count)
        call("cuStreamEndCapture", stream(), byref(graph))
        return partial(call, "cuGraphLaunch", make("cuGraphInstantiateWithFlags", graph, 0), stream())


def finish() -> None:
    call("cuStreamSynchronize", stream())

"""Plays a program on the sandbox's stand-in driver. `load.py MIB CORES` uses that much of its card for ever."""

import ctypes
import sys
import time

# What the stand-in takes for a context and a module.
OVERHEAD_MIB = 304
PERIOD_SECONDS = 0.2

mib, cores = map(int, sys.argv[1:])
cuda = ctypes.CDLL("libcuda.so.1")
context, memory, module, kernel = (ctypes.c_void_p() for _ in range(4))
assert not cuda.cuInit(0)
assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t((mib - OVERHEAD_MIB) << 20))
assert not cuda.cuModuleLoadData(ctypes.byref(module), b".visible .entry spin")
assert not cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"spin")

# The stand-in's kernels run for as many microseconds as their first parameter.
microseconds = ctypes.c_uint64(round(PERIOD_SECONDS * 1e6 * cores / 100))
parameters = (ctypes.c_void_p * 1)(ctypes.addressof(microseconds))
while True:
    if cores:
        assert not cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
    time.sleep(PERIOD_SECONDS - time.monotonic() % PERIOD_SECONDS)

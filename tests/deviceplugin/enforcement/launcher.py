"""Runs in a container: launches the stand-in's kernels of 50 ms for ever, and prints a line after each."""

import ctypes

cuda = ctypes.CDLL("libcuda.so.1")
context, module, kernel = (ctypes.c_void_p() for _ in range(3))
microseconds = ctypes.c_uint64(50_000)
parameters = (ctypes.c_void_p * 1)(ctypes.addressof(microseconds))

assert not cuda.cuInit(0)
assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuModuleLoadData(ctypes.byref(module), b".visible .entry spin")
assert not cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"spin")
while not (cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None) or cuda.cuStreamSynchronize(None)):
    print("ran", flush=True)

"""Asks each allocator that takes a size for 2 GiB and then 1 MiB, without cuInit, and prints the results."""

import ctypes
import json
import os
import sys


def through_ctypes():
    cuda, size_t = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t
    out, pitch = ctypes.byref(size_t()), ctypes.byref(size_t())
    pinned_on_a_device = (ctypes.c_int * 8)(1, 0, 1, 0)
    allocators = {
        "cuMemAlloc_v2": lambda size: (out, size_t(size)),
        "cuMemAllocPitch_v2": lambda size: (out, pitch, size_t(1024), size_t(size // 1024), 4),
        "cuMemAllocManaged": lambda size: (out, size_t(size), 1),
        "cuMemCreate": lambda size: (out, size_t(size), pinned_on_a_device, size_t(0)),
    }
    for suffix in ("", "_ptsz"):
        allocators[f"cuMemAllocAsync{suffix}"] = lambda size: (out, size_t(size), None)
        allocators[f"cuMemAllocFromPoolAsync{suffix}"] = lambda size: (out, size_t(size), None, None)
    return {name: lambda size, n=name, a=arguments: cuda[n](*a(size)) for name, arguments in allocators.items()}


def through_bindings():
    from cuda.bindings import driver

    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    return {
        "cuMemAlloc": lambda size: driver.cuMemAlloc(size)[0],
        "cuMemAllocPitch": lambda size: driver.cuMemAllocPitch(1024, size // 1024, 4)[0],
        "cuMemAllocManaged": lambda size: driver.cuMemAllocManaged(size, 1)[0],
        "cuMemCreate": lambda size: driver.cuMemCreate(size, properties, 0)[0],
        "cuMemAllocAsync": lambda size: driver.cuMemAllocAsync(size, 0)[0],
        "cuMemAllocFromPoolAsync": lambda size: driver.cuMemAllocFromPoolAsync(size, 0, 0)[0],
    }


if __name__ == "__main__":
    if sys.argv[1].endswith("per-thread"):
        os.environ["CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM"] = "1"
    allocators = through_ctypes() if sys.argv[1] == "ctypes" else through_bindings()
    print(json.dumps({name: [int(ask(2 << 30)), int(ask(1 << 20))] for name, ask in allocators.items()}))

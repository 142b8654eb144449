"""Calls CUDA's driver API through ctypes, for the checks that must open a card as a workload does."""

import ctypes
import uuid
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

OUT_OF_MEMORY = 2
NOT_SUPPORTED = 801

# As in cuda.h, by exported name. Without these, ctypes would cut sizes and handles to 32 bits.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, c_void_p),
    "cuDeviceGetCount": (c_void_p,),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDeviceGetUuid": (c_void_p, c_int),
    "cuDeviceTotalMem_v2": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuMemGetInfo_v2": (c_void_p, c_void_p),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemAllocPitch_v2": (c_void_p, c_void_p, c_size_t, c_size_t, c_uint),
    "cuMemAllocManaged": (c_void_p, c_size_t, c_uint),
    "cuMemFree_v2": (c_uint64,),
    "cuMemPoolCreate": (c_void_p, c_void_p),
    "cuMemAllocAsync": (c_void_p, c_size_t, c_void_p),
    "cuMemAllocFromPoolAsync": (c_void_p, c_size_t, c_void_p, c_void_p),
    "cuMemFreeAsync": (c_uint64, c_void_p),
    "cuMemCreate": (c_void_p, c_size_t, c_void_p, c_uint64),
    "cuMemRelease": (c_uint64,),
    "cuArrayCreate_v2": (c_void_p, c_void_p),
    "cuArray3DCreate_v2": (c_void_p, c_void_p),
    "cuArrayDestroy": (c_void_p,),
    "cuMipmappedArrayCreate": (c_void_p, c_void_p, c_uint),
    "cuMipmappedArrayDestroy": (c_void_p,),
    "cuMemsetD8_v2": (c_uint64, c_ubyte, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuStreamCreate": (c_void_p, c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, c_void_p),
    "cuGraphInstantiateWithFlags": (c_void_p, c_void_p, c_uint64),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuModuleLoadData": (c_void_p, c_void_p),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_void_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
}


class CudaError(OSError):
    """A call failed. It is an OSError, as a failure to load the library is."""

    def __init__(self, name: str, result: int) -> None:
        text = c_char_p()
        function("cuGetErrorName")(result, byref(text))
        super().__init__(f"{name} returned {text.value.decode() if text.value else result}")
        self.result = result


@cache
def function(name: str) -> Any:
    """The driver's function of this name. Raises OSError with no driver, and AttributeError with too old a one."""
    found = getattr(ctypes.CDLL("libcuda.so.1"), name)
    found.argtypes = SIGNATURES[name]
    return found


def call(name: str, *arguments: object) -> None:
    if result := function(name)(*arguments):
        raise CudaError(name, result)


def make(name: str, *arguments: object) -> int:
    """Calls a function whose first parameter receives a handle, an address or a size, and returns that."""
    made = c_uint64()
    call(name, byref(made), *arguments)
    return made.value


def devices() -> dict[str, int]:
    """Starts CUDA, and returns its device for each card that it lists, by UUID."""
    found, count, device, identity = {}, c_int(), c_int(), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count))
    for ordinal in range(count.value):
        call("cuDeviceGet", byref(device), ordinal)
        call("cuDeviceGetUuid", identity, device)
        found[f"GPU-{uuid.UUID(bytes=identity.raw)}"] = device.value
    return found


def use(device: int) -> None:
    """Makes the device's primary context the calling thread's."""
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", device))

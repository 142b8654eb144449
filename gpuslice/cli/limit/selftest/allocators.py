"""Each of CUDA's ways to take device memory, as a function that takes one chunk."""

from collections.abc import Callable
from ctypes import Structure, byref, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from functools import cache
from typing import NamedTuple

from gpuslice.deviceplugin.devices.cuda import call, make

# 4096 x 4096 or 256 x 256 x 256 floats. It is a multiple of every card's allocation granularity.
CHUNK = 64 << 20
_SIDE, _CUBE_SIDE, _FLOAT_BYTES = 4096, 256, 4
_FORMAT_FLOAT = 0x20
_PINNED = _ON_DEVICE = _ATTACH_GLOBAL = _NON_BLOCKING = 1

_LOCATED = (("type", c_int), ("handleTypes", c_int), ("locationType", c_int), ("device", c_int), ("win32", c_void_p))


class AllocationProperties(Structure):
    """CUmemAllocationProp"""

    _fields_ = (*_LOCATED, ("flags", c_ubyte * 8))


class PoolProperties(Structure):
    """CUmemPoolProps"""

    _fields_ = (*_LOCATED, ("reserved", c_ubyte * 64))


class Array2D(Structure):
    """CUDA_ARRAY_DESCRIPTOR"""

    _fields_ = (("Width", c_size_t), ("Height", c_size_t), ("Format", c_int), ("NumChannels", c_uint))


class Array3D(Structure):
    """CUDA_ARRAY3D_DESCRIPTOR"""

    _fields_ = (*Array2D._fields_[:2], ("Depth", c_size_t), *Array2D._fields_[2:], ("Flags", c_uint))


class Allocator(NamedTuple):
    # From the device to a handle.
    take: Callable[[int], int]
    free: Callable[[int], None]


@cache
def stream() -> int:
    return make("cuStreamCreate", _NON_BLOCKING)


@cache
def _pool(device: int) -> int:
    return make("cuMemPoolCreate", byref(PoolProperties(_PINNED, 0, _ON_DEVICE, device)))


def _free(function: str) -> Callable[[int], None]:
    return lambda handle: call(function, handle)


def _free_in_order(address: int) -> None:
    call("cuMemFreeAsync", address, stream())
    # A pool gives its unused memory back here.
    call("cuStreamSynchronize", stream())


ALLOCATORS = {
    "cuMemAlloc": Allocator(lambda _: make("cuMemAlloc_v2", CHUNK), _free("cuMemFree_v2")),
    "cuMemAllocPitch": Allocator(
        lambda _: make("cuMemAllocPitch_v2", byref(c_size_t()), _SIDE * _FLOAT_BYTES, _SIDE, _FLOAT_BYTES),
        _free("cuMemFree_v2"),
    ),
    "cuMemAllocManaged": Allocator(lambda _: make("cuMemAllocManaged", CHUNK, _ATTACH_GLOBAL), _free("cuMemFree_v2")),
    "cuMemAllocAsync": Allocator(lambda _: make("cuMemAllocAsync", CHUNK, stream()), _free_in_order),
    "cuMemAllocFromPoolAsync": Allocator(
        lambda device: make("cuMemAllocFromPoolAsync", CHUNK, _pool(device), stream()), _free_in_order
    ),
    "cuMemCreate": Allocator(
        lambda device: make("cuMemCreate", CHUNK, byref(AllocationProperties(_PINNED, 0, _ON_DEVICE, device)), 0),
        _free("cuMemRelease"),
    ),
    "cuArrayCreate": Allocator(
        lambda _: make("cuArrayCreate_v2", byref(Array2D(_SIDE, _SIDE, _FORMAT_FLOAT, 1))), _free("cuArrayDestroy")
    ),
    "cuArray3DCreate": Allocator(
        lambda _: make("cuArray3DCreate_v2", byref(Array3D(*[_CUBE_SIDE] * 3, _FORMAT_FLOAT, 1, 0))),
        _free("cuArrayDestroy"),
    ),
    "cuMipmappedArrayCreate": Allocator(
        lambda _: make("cuMipmappedArrayCreate", byref(Array3D(_SIDE, _SIDE, 0, _FORMAT_FLOAT, 1, 0)), 1),
        _free("cuMipmappedArrayDestroy"),
    ),
}

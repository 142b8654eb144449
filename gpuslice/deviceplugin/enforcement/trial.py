"""Runs in the pod of `gpuslice verify`, and tries the container's limits from inside. It judges nothing."""

import ctypes
import os
import time
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import pynvml

from gpuslice.core import names
from gpuslice.core.quantity import MIB
from gpuslice.deviceplugin.devices import cuda
from gpuslice.limiter.folder import LIBRARY, MOUNT_POINT, LimitsFolder

# glibc's own, on any machine since 2.34, and before that on x86-64 and arm64.
_DLSYM_VERSIONS = (b"GLIBC_2.34", b"GLIBC_2.2.5", b"GLIBC_2.17")
_NAMING_SECONDS = 5.0


def try_limits(uuid: str) -> dict[str, Any] | None:
    """Needs a current context on the card `uuid`. Returns None if the container has no limits folder."""
    folder = LimitsFolder(Path(MOUNT_POINT))
    if not folder.path.is_dir():
        return None
    report: dict[str, Any] = {"loaded": LIBRARY in Path("/proc/self/maps").read_text()}
    if report["loaded"]:
        if share := folder.memory_bytes().get(uuid):
            report["memory"] = _try_memory(folder, uuid, share)
        launch = ctypes.cast(cuda.function("cuLaunchKernel"), c_void_p).value
        report |= {"gatesLaunches": launch != _of_driver("cuLaunchKernel"), "named": _is_named(folder)}
    return report


def _try_memory(folder: LimitsFolder, uuid: str, share: int) -> dict[str, Any]:
    free, total = c_size_t(), c_size_t()
    cuda.call("cuMemGetInfo_v2", byref(free), byref(total))
    by_nvml = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).total
    report: dict[str, Any] = {"totals": [total.value, by_nvml]}
    inside = max(free.value // 2, MIB)
    # Too much only together with the first, so the library must be measuring this process to refuse it.
    past = share - inside + MIB
    held = c_uint64()
    report["inside"] = cuda.function("cuMemAlloc_v2")(byref(held), inside)
    if report["inside"] == 0:
        # First, because a driver that lists the host's numbers shows the library nothing until then.
        _is_named(folder)
        # Never closed: that would end the library's lock on the file, by which the plugin knows this process.
        state = os.open(folder.state, os.O_RDONLY)
        before = folder.refusals(state)[uuid]
        report["past"] = _allocate_and_free(cuda.function("cuMemAlloc_v2"), past)
        report["counted"] = folder.refusals(state)[uuid] > before
        report |= _try_driver(share, past)
        cuda.call("cuMemFree_v2", held)
    return report


def _try_driver(share: int, past: int) -> dict[str, Any]:
    """Asks the driver itself, as a tenant that goes round the library would, where the node claims its limit."""
    if not os.environ.get(names.TRY_DRIVER_LIMIT_ENV):
        return {}
    free, total = c_size_t(), c_size_t()
    _driver_function("cuMemGetInfo_v2")(byref(free), byref(total))
    # On a full card, a refusal would prove nothing.
    if total.value > share and free.value < past:
        return {}
    return {"pastByDriver": _allocate_and_free(_driver_function("cuMemAlloc_v2"), past)}


def _allocate_and_free(allocate: Any, size: int) -> int:
    memory = c_uint64()
    result: int = allocate(byref(memory), size)
    if result == 0:
        cuda.call("cuMemFree_v2", memory)
    return result


def _is_named(folder: LimitsFolder) -> bool:
    """Waits for the plugin to name a process of this container, which has only this one."""
    deadline = time.monotonic() + _NAMING_SECONDS
    while not (named := any(file.stat().st_size for file in folder.path.glob("pids"))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return named


def _driver_function(name: str) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, *cuda.SIGNATURES[name])(_of_driver(name))


def _of_driver(name: str) -> int:
    """The address of the driver's own function. The library replaces `dlsym`, and not `dlvsym`."""
    dlvsym = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p, c_char_p)(("dlvsym", ctypes.CDLL(None)))
    address = next(filter(None, (dlvsym(None, b"dlsym", version) for version in _DLSYM_VERSIONS)))
    dlsym = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)(address)
    found: int = dlsym(ctypes.CDLL("libcuda.so.1")._handle, name.encode())
    return found

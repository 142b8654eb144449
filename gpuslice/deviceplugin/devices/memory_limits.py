"""The driver's limit on what a cgroup may allocate of a card. NVML must be open, and a call can block indefinitely."""

import os
from pathlib import Path

import pynvml

from gpuslice.deviceplugin.devices.nvml import NvmlError


class NoMemoryLimits(NvmlError):
    """The driver or the card has no such limit. The message has the fix."""


def read_limit(uuid: str, cgroup: Path) -> int | None:
    """The cgroup's hard limit on this card, in bytes, or None if it has none."""
    limits = _call("Get", uuid, cgroup)
    return None if limits in (None, 2**64 - 1) else limits


def set_limit(uuid: str, cgroup: Path, hard_bytes: int) -> None:
    # A soft limit would stay reserved in the cgroup's ancestors after the pod has gone.
    _call("Set", uuid, cgroup, softLimit=0, hardLimit=hard_bytes)


def _call(verb: str, uuid: str, cgroup: Path, **amounts: int) -> int | None:
    """Returns the hard limit that the call leaves in its argument, or None if it finds no limit to read."""
    if not hasattr(pynvml, "nvmlDeviceSetMemoryLimits_v1"):
        raise NoMemoryLimits("the plugin's nvidia-ml-py is too old; install 13.620 or later")
    limits = getattr(pynvml, f"c_nvml{verb}MemoryLimits_v1_t")(nameSpace=os.fsencode(cgroup), **amounts)
    card = None
    try:
        card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        getattr(pynvml, f"nvmlDevice{verb}MemoryLimits_v1")(card, limits)
    except Exception as error:  # pynvml has errors outside NVMLError
        code = getattr(error, "value", None)
        if code == pynvml.NVML_ERROR_NOT_FOUND and card is not None and verb == "Get":
            return None
        if code == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise NoMemoryLimits("its driver is older than 615; upgrade the driver") from None
        if code == pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise NoMemoryLimits("the driver does not offer it for these cards; use others") from None
        raise NvmlError(str(error).rstrip(".")) from None
    return int(limits.hardLimit)

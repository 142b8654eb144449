"""Runs in the pod of `gpuslice verify`, and reports which cards the container can open and use, and its limits.

It judges nothing. The report is one line of JSON, printed and left as the container's termination message.
"""

import ctypes
import errno
import json
import os
import sys
from pathlib import Path
from typing import Any

from gpuslice.core.quantity import MIB
from gpuslice.deviceplugin.devices import cuda
from gpuslice.deviceplugin.devices.nvml import Nvml, NvmlError
from gpuslice.deviceplugin.enforcement.trial import try_limits

_PATTERN = 0xA5
# kubelet keeps 4,096 bytes of a termination message.
_MOST_LISTED = 16
_LONGEST_ERROR = 300


def open_card_nodes() -> dict[str, str]:
    """Tries to open each /dev/nvidiaN. Returns the error for each by name, or "" where access is allowed."""
    refusals = {}
    for node in sorted(Path("/dev").glob("nvidia[0-9]*"))[:_MOST_LISTED]:
        try:
            os.close(os.open(node, os.O_RDWR))
            refusals[node.name] = ""
        except OSError as error:
            # Permissions are checked before the driver is asked, so this one was allowed. NVML and CUDA tell the rest.
            refusals[node.name] = "" if error.errno == errno.ENXIO else str(error.strerror)
    return refusals


def ask_nvml() -> dict[str, Any]:
    """Returns the minor number of each card that NVML lists, the card of each MIG instance, and the last error."""
    nvml, cards, instances, problem = Nvml(), dict[str, int | None](), dict[str, str](), ""
    try:
        for index in range(min(nvml.count(), _MOST_LISTED)):
            try:
                uuid, minor = nvml.identify(index)
                cards[uuid] = minor
                instances |= dict.fromkeys(nvml.instance_uuids(index), uuid)
            except NvmlError as error:
                # NVML can count cards that it then may not open.
                problem = str(error)
    except NvmlError as error:
        problem = str(error)
    report: dict[str, Any] = {"cards": cards, "error": problem[:_LONGEST_ERROR]}
    return report | {"instances": dict([*instances.items()][:_MOST_LISTED])} if instances else report


def ask_cuda() -> dict[str, Any]:
    """Returns the UUIDs that CUDA lists, and any error. If there is only one card, also tests its memory."""
    cards: dict[str, int] = {}
    problem = ""
    try:
        cards = cuda.devices()
        # With more, any of them may be another pod's.
        if len(cards) == 1:
            _write_and_read(*cards.values())
    except (OSError, AttributeError) as error:
        problem = str(error)
    return {"cards": [*cards][:_MOST_LISTED], "error": problem[:_LONGEST_ERROR]}


def _write_and_read(device: int) -> None:
    copy = ctypes.create_string_buffer(MIB)
    cuda.use(device)
    memory = cuda.make("cuMemAlloc_v2", MIB)
    cuda.call("cuMemsetD8_v2", memory, _PATTERN, MIB)
    cuda.call("cuMemcpyDtoH_v2", copy, memory, MIB)
    cuda.call("cuMemFree_v2", memory)
    if copy.raw != bytes([_PATTERN]) * MIB:
        raise OSError("the card's memory did not hold what was written to it")


def main(files: list[str]) -> None:
    # The nodes come first, because NVIDIA's libraries can make more.
    found: dict[str, Any] = {"nodes": open_card_nodes(), "nvml": ask_nvml(), "cuda": ask_cuda()}
    works = len(found["cuda"]["cards"]) == 1 and not (found["cuda"]["error"] or found["nvml"]["error"])
    if works and (limits := try_limits(*found["cuda"]["cards"])):
        found["limits"] = limits
    report = json.dumps(found)
    print(report, flush=True)
    for file in files:
        Path(file).write_text(report)


if __name__ == "__main__":
    main(sys.argv[1:])

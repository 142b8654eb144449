"""How the driver addresses a MIG instance. NVML reports it, and a container's device nodes follow from it."""

from typing import NamedTuple


class InstanceId(NamedTuple):
    """Where a MIG instance is on its card. The compute instances of one GPU instance share its memory."""

    gpu_instance: int
    compute_instance: int

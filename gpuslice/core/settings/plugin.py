"""The `plugin` section of the settings: how our own device plugin behaves."""

import posixpath
import re
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator, model_validator

from gpuslice.core.errors import quoted
from gpuslice.core.settings.base import Section


class OveruseSettings(Section):
    tolerance_mib: int = Field(default=0, ge=0)
    evict: bool = False
    # How long a container must stay over its share before its pod is evicted.
    grace_seconds: float = Field(default=120, ge=0, allow_inf_nan=False)


class OutsideUseSettings(Section):
    """When memory that no pod with a share holds is taken off a card's room."""

    # Up to this much is ignored, so that a display server or a monitor keeps no whole-card pod waiting.
    tolerance_mib: int = Field(default=512, ge=0)
    # How long use must last before it counts, and be gone before it is given back.
    seconds: float = Field(default=30, ge=0, le=3600)


class IdleSettings(Section):
    """What happens to a pod that holds a share and does not compute."""

    enabled: bool = True
    # How long that must last before the pod gets an Event.
    seconds: float = Field(default=3600, ge=1, allow_inf_nan=False)
    # Lets a namespace ask, by a label, for its idle pods to be evicted.
    evict: bool = False
    # The least time between a pod's last warning and its eviction.
    grace_seconds: float = Field(default=600, ge=1, allow_inf_nan=False)

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.evict and not self.enabled:
            raise ValueError("evict: it needs plugin.idle.enabled; set that to true, or remove this key")
        return self


class PluginSettings(Section):
    pass_cards_by: Literal["auto", "direct", "envvar", "volume-mounts", "cdi"] = "auto"
    # Where the node keeps NVIDIA's driver, if not in one of the usual places.
    driver_root: str | None = None
    # If false, the plugin draws no conclusion from the container runtime's and the toolkit's files.
    read_runtime_config: bool = True
    cdi_kind: str = "nvidia.com/gpu"
    probe_seconds: float = Field(default=2, ge=0.1, le=300)
    # Xids that leave a card fit for use, mostly because a program caused them. Any other is a hardware fault.
    application_xids: tuple[NonNegativeInt, ...] = (8, 13, 31, 43, 45, 63, 68, 109)
    # How long a card stays out of use after its last hardware Xid.
    xid_recovery_seconds: float = Field(default=300, ge=0, allow_inf_nan=False)
    # The size of a card whose memory NVML cannot report, such as one that shares the system's.
    fallback_memory_mib: int | None = Field(default=None, ge=1, le=2**24)
    overuse: OveruseSettings = OveruseSettings()
    outside_use: OutsideUseSettings = OutsideUseSettings()
    idle: IdleSettings = IdleSettings()
    # The parts of its share that a container is held to.
    enforce: tuple[Literal["memory", "compute"], ...] = ()
    # With `compute`, holds a container to its cores even while the rest of the card is idle.
    strict_cores: bool = False
    # Offers the existing instances of a card in MIG mode.
    mig: bool = False
    # The node's folder for the library and each container's limits.
    limits_dir: str = "/var/lib/gpuslice"
    # With `memory`, also sets the driver's own limit on nodes that have it.
    driver_limit: bool = True
    # Under `wholeGpuPods: claim`, also registers nvidia.com/gpu with kubelet.
    list_whole_gpus: bool = True

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.strict_cores and "compute" not in self.enforce:
            raise ValueError("strictCores: it needs compute in plugin.enforce; add that, or remove this key")
        if self.limits_dir.strip("/") == "":
            raise ValueError("limitsDir: name a folder of its own, such as /var/lib/gpuslice")
        return self

    @field_validator("driver_root", "limits_dir")
    @classmethod
    def _is_absolute(cls, root: str, info: ValidationInfo) -> str:
        if not root.startswith("/") or not root.isprintable():
            example = "/var/lib/gpuslice" if info.field_name == "limits_dir" else "/opt/nvidia"
            raise ValueError(f"{quoted(root)} is not a folder of the node; write its full path, such as {example}")
        return posixpath.normpath(root)

    @field_validator("cdi_kind")
    @classmethod
    def _is_vendor_and_class(cls, kind: str) -> str:
        if not re.fullmatch(r"[A-Za-z][\w.-]*/[A-Za-z][\w.-]*", kind, re.ASCII):
            raise ValueError(f"{quoted(kind)} is not a CDI kind; write vendor/class, such as nvidia.com/gpu")
        return kind

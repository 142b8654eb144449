"""Judges whether a trial pod was held to its share, in each way that its node's inventory claims."""

from collections.abc import Collection
from dataclasses import replace

from pydantic import BaseModel, Field

from gpuslice.cli.verify.result import NodeResult
from gpuslice.core.allocation import Grant
from gpuslice.core.errors import RUN_DOCTOR
from gpuslice.core.inventory import DRIVER_LIMIT
from gpuslice.core.quantity import MIB

_OUT_OF_MEMORY = 2
_SELF_TEST = "Run `gpuslice limit --self-test` on the node, and report what it prints."
_NOT_LOADED = "See that plugin.limitsDir is not mounted noexec, and look on the node for SELinux denials."
_READ_LOG = "Read the device plugin's log, and see that its pod has hostPID."


class _Memory(BaseModel):
    # The card's size in bytes, by CUDA and by NVML.
    totals: list[int]
    # CUDA's results for an allocation inside the share, one past it, and that one again straight from the driver.
    inside: int
    past: int | None = None
    past_by_driver: int | None = Field(default=None, alias="pastByDriver")
    # The library counted a refusal, so it was not that the card is full.
    counted: bool = False


class LimitsReport(BaseModel):
    """What gpuslice.deviceplugin.enforcement.trial found."""

    loaded: bool
    memory: _Memory | None = None
    gates_launches: bool = Field(default=False, alias="gatesLaunches")
    # The plugin has seen the container's process.
    named: bool = False


def judge_limits(
    result: NodeResult, report: LimitsReport | None, grant: Grant, enforces: Collection[str]
) -> NodeResult:
    """Adds the limits to the result of a pod that could use its card."""

    def adding(proved: list[str], unchecked: list[str]) -> NodeResult:
        detail = "; ".join([result.detail, *proved])
        return replace(result, detail=detail, not_checked=(*result.not_checked, *unchecked))

    if not enforces:
        return adding([], ["limits on memory and compute, since the node enforces none"])
    if grant.uuid.startswith("MIG-"):
        return adding([], ["limits on memory and compute, since the pod was given a MIG instance"])
    if failure := _failure(report, grant, enforces):
        return NodeResult("failed", *failure, result.card)
    proved, unchecked = [], []
    if "memory" in enforces:
        proved.append(f"the card shows as its share of {grant.memory_mib} MiB, and the library refuses more")
        if DRIVER_LIMIT not in enforces:
            unchecked.append("the driver's own limit, since the node sets none")
        elif report and report.memory and report.memory.past_by_driver is None:
            unchecked.append("the driver's own limit, since the card is too full to tell")
        else:
            proved.append("so does the driver")
    else:
        unchecked.append("a limit on memory, since the node enforces none")
    if "compute" in enforces:
        proved.append("launches pass the library's gate")
        if not (report and report.named):
            unchecked.append("that the plugin sees the container's processes, which can take plugin.probeSeconds")
        unchecked.append("how the card's time is divided, which `gpuslice limit --self-test` measures")
    else:
        unchecked.append("a limit on compute, since the node enforces none")
    return adding(proved, unchecked)


def _failure(report: LimitsReport | None, grant: Grant, enforces: Collection[str]) -> tuple[str, str] | None:
    """Returns what went wrong first, and its fix."""
    if report is None:
        return "the node claims to enforce shares, and the container has no limits folder", RUN_DOCTOR
    if not report.loaded:
        return "the container did not load the library", _NOT_LOADED
    if "memory" in enforces and (failure := _memory_failure(report.memory, grant, DRIVER_LIMIT in enforces)):
        return failure
    if "compute" in enforces and not report.gates_launches:
        return "launches go round the library", _SELF_TEST
    if "memory" in enforces and not report.named:
        return "the plugin did not see the container's process", _READ_LOG
    return None


def _memory_failure(memory: _Memory | None, grant: Grant, by_driver: bool) -> tuple[str, str] | None:
    share = f"its share of {grant.memory_mib} MiB"
    if memory is None:
        return "the container's limits folder has no memory limit for its card", RUN_DOCTOR
    if set(memory.totals) != {grant.memory_mib * MIB}:
        shown = " and ".join(str(total // MIB) for total in memory.totals)
        return f"CUDA and NVML show the card as {shown} MiB, and not as {share}", _SELF_TEST
    if memory.inside:
        return f"an allocation inside {share} failed with CUDA's error {memory.inside}", _SELF_TEST
    if memory.past != _OUT_OF_MEMORY or not memory.counted:
        return f"the library did not refuse an allocation past {share} (CUDA's result: {memory.past})", _SELF_TEST
    if by_driver and memory.past_by_driver not in (None, _OUT_OF_MEMORY):
        fix = "Read the device plugin's log, and compare `nvidia-smi memory-limits` on the node."
        return f"the driver did not refuse an allocation past {share} (CUDA's result: {memory.past_by_driver})", fix
    return None

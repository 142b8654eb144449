"""Turns a trial pod's status and termination message into its node's result."""

import re
from collections.abc import Collection

from pydantic import BaseModel, ValidationError

from gpuslice.cli.inspection.pod_state import NORMAL_WAITS, container_states, scheduler_message, with_message
from gpuslice.cli.verify.limits import LimitsReport, judge_limits
from gpuslice.cli.verify.result import NodeResult, failure
from gpuslice.core.allocation import allocation_of
from gpuslice.core.errors import RUN_DOCTOR
from gpuslice.core.objects import Pod
from gpuslice.core.pods import is_finished
from gpuslice.core.rawjson import Json
from gpuslice.core.stored import FormatError

_NOT_PASSED = "Run `gpuslice doctor`. If it finds nothing, set plugin.passCardsBy to direct, which needs no toolkit."
_TOO_MANY = (
    "Check that no other webhook makes the pod privileged or sets NVIDIA_VISIBLE_DEVICES, and run `gpuslice doctor`."
)
_CUDA_FIXES = {
    "OUT_OF_MEMORY": "Something on the card uses more than its share: look for GpuMemory events, or run nvidia-smi.",
    "SYSTEM_NOT_READY": "Start nvidia-fabricmanager on the node, at the driver's version.",
    "DRIVER_MISMATCH": "The driver's libraries and its kernel module differ: reboot the node.",
    "cannot open shared object": _NOT_PASSED,
}
_CUDA_FIX = "Check that the module nvidia_uvm is loaded on the node, and read its kernel log for Xids."


class _Nvml(BaseModel):
    # Minor numbers, by UUID.
    cards: dict[str, int | None]
    error: str
    # The UUID of each MIG instance's card, by the instance's.
    instances: dict[str, str] = {}


class _Cuda(BaseModel):
    cards: list[str]
    error: str


class Report(BaseModel):
    """The termination message that gpuslice.deviceplugin.selfcheck writes."""

    # By name, why the container may not open a card's device node. Empty if it may.
    nodes: dict[str, str]
    nvml: _Nvml
    cuda: _Cuda
    limits: LimitsReport | None = None


def judge_report(report: Report, recorded: str) -> NodeResult:
    """Judges whether the container could use the card `recorded`, its allocation record's UUID, and no other."""

    def failed(detail: str, fix: str) -> NodeResult:
        return NodeResult("failed", detail, fix, recorded)

    # NVML and CUDA both list a MIG instance under its card's UUID.
    card = report.nvml.instances.get(recorded, recorded)
    minor = report.nvml.cards.get(card)
    opened = sorted(name for name, refusal in report.nodes.items() if not refusal)
    if report.nodes and not opened:
        name, refusal = min(report.nodes.items())
        fix = "Let every user open the node's /dev/nvidia* (mode 0666), and look there for SELinux denials."
        return failed(f"the container may not open /dev/{name}: {refusal}", fix)
    if not report.nvml.cards:
        lacks = "NVML finds no card" if opened else "the container has no card's device node"
        return failed(f"{lacks} ({report.nvml.error or 'NVML lists none'})", _NOT_PASSED)
    if card not in report.nvml.cards:
        named = report.nvml.instances or report.nvml.cards
        return failed(f"NVML names {', '.join(named)}, and the record {recorded}", _NOT_PASSED)
    if others := sorted({*report.nvml.cards, *report.nvml.instances, *report.cuda.cards} - {recorded, card}):
        return failed(f"the container also sees {', '.join(others)}", _TOO_MANY)
    if minor is not None and opened != [f"nvidia{minor}"]:
        can = ", ".join(f"/dev/{name}" for name in opened) or "none"
        return failed(
            f"its card is /dev/nvidia{minor}, and the container can open {can}", _TOO_MANY if opened else _NOT_PASSED
        )
    if report.cuda.error or not report.cuda.cards:
        fix = next((fix for sign, fix in _CUDA_FIXES.items() if sign in report.cuda.error), _CUDA_FIX)
        return failed(f"CUDA cannot use the card: {report.cuda.error or 'it finds none'}", fix)
    proved = f"NVML names {recorded}, and CUDA allocates on it"
    if minor is None:
        return NodeResult(
            "ok", proved, card=recorded, not_checked=("device nodes, since NVML names none for the card",)
        )
    return NodeResult("ok", f"opens /dev/nvidia{minor} and no other card, {proved}", card=recorded)


def judge_pod(pod: Pod, enforces: Collection[str] = ()) -> NodeResult | None:
    """Returns the result of a finished pod, or None if it has not finished. `enforces` is its node's claim."""
    if not is_finished(pod):
        return None
    ended = dict(container_states(pod, "terminated"))
    if (own := ended.get(pod["spec"]["containers"][0]["name"])) is None or pod["status"].get("reason"):
        return _refused("kubelet failed the pod", pod["status"], RUN_DOCTOR)
    try:
        record = allocation_of(pod)
        report = Report.model_validate_json(own.get("message", ""))
    except FormatError as error:
        return NodeResult("failed", str(error), RUN_DOCTOR)
    except ValidationError:
        last_words = "".join(str(own.get("message", "")).strip().splitlines()[-1:])
        detail = f"the check ended with status {own.get('exitCode')} and no report: {last_words or own.get('reason')}"
        return NodeResult(
            "failed", detail, "Correct what that names. The image must be this release's, for the node's CPU."
        )
    grants = [grant for grants in record.containers.values() for grant in grants] if record else []
    if not grants:
        return NodeResult("failed", "the pod ran with no record of a card, so gpuslice did not place it", RUN_DOCTOR)
    result = judge_report(report, grants[0].uuid)
    return judge_limits(result, report.limits, grants[0], enforces) if result.outcome == "ok" else result


def judge_unfinished(pod: Pod) -> tuple[NodeResult, bool]:
    """Returns the result if the pod gets no further, and whether it was refused rather than slow."""
    if not pod["spec"].get("nodeName"):
        said = scheduler_message(pod)
        detail = f"the pod was not placed: {said or 'no scheduler tried it'}"
        return NodeResult("failed", detail, RUN_DOCTOR), bool(said)
    for _, waiting in container_states(pod, "waiting"):
        if waiting.get("reason") not in NORMAL_WAITS:
            fix = "Push the image where the node can pull it, and set the chart's image and imagePullSecrets."
            is_image = "Image" in waiting.get("reason", "")
            return _refused("the container does not start", waiting, fix if is_image else RUN_DOCTOR), True
    if pod["status"].get("phase") == "Pending":
        detail, fix = "the pod did not start in time", "Raise --timeout, and check the node's kubelet."
    else:
        detail, fix = "the pod did not end in time", "Raise --timeout, and run nvidia-smi on the node."
    return NodeResult("failed", detail, fix), False


def _refused(what: str, state: Json, fix: str) -> NodeResult:
    """Builds a failure from a status. A refusal by our device plugin is quoted without kubelet's wrapping."""
    if ours := re.search(r"gpuslice gives no GPU[^:]*: (.*)", str(state.get("message"))):
        return failure(what, ours[1])
    return NodeResult("failed", f"{what}: {with_message(state)}", fix)

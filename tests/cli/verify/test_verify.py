"""What `gpuslice verify` concludes. tests/deviceplugin runs it on a real kubelet."""

import json
from dataclasses import replace

import pytest

from gpuslice.cli.verify.judging import judge_pod, judge_unfinished
from gpuslice.cli.verify.nodes import nodes_to_verify, result_without_a_pod
from gpuslice.cli.verify.result import NodeResult
from gpuslice.cli.verify.trials import trial_pod
from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.core.inventory import Card
from gpuslice.core.request.parse import read_request
from gpuslice.core.settings.dialects import presets
from gpuslice.core.settings.install import settings_from
from tests.builders import ledger_of, node, tenant

OWN = "a-0"
GOOD = {"nodes": {"nvidia3": ""}, "nvml": {"cards": {OWN: 3}, "error": ""}, "cuda": {"cards": [OWN], "error": ""}}
DIVIDED, ON_PARENT = {"cards": {"a-9": 3}, "error": ""}, {"cards": ["a-9"], "error": ""}


def ended(report, **status):
    state = {"terminated": {"exitCode": 0, "message": report}}
    containers = [{"name": "c0", "state": state}]
    return {**tenant("p", OWN, 1024), "status": {"phase": "Succeeded", "containerStatuses": containers, **status}}


@pytest.mark.parametrize(
    ("change", "outcome", "words"),
    [
        ({}, "ok", "opens /dev/nvidia3 and no other card"),
        ({"nodes": {"nvidia3": "", "nvidia0": "Operation not permitted"}}, "ok", "no other card"),
        ({"nodes": {}, "nvml": {"cards": {OWN: None}, "error": ""}}, "ok", "device nodes"),
        ({"nodes": {"nvidia3": "", "nvidia0": ""}}, "failed", "can open /dev/nvidia0, /dev/nvidia3"),
        ({"nodes": {"nvidia0": ""}}, "failed", "its card is /dev/nvidia3"),
        ({"nodes": {"nvidia3": "Permission denied"}}, "failed", "mode 0666"),
        ({"nvml": {"cards": {}, "error": "Library Not Found"}}, "failed", "NVML finds no card (Library Not Found)"),
        ({"nvml": {"cards": {"a-1": 3}, "error": ""}}, "failed", "NVML names a-1, and the record a-0"),
        ({"nvml": {"cards": {OWN: 3, "a-1": 0}, "error": ""}}, "failed", "also sees a-1"),
        ({"nvml": {**DIVIDED, "instances": {OWN: "a-9"}}, "cuda": ON_PARENT}, "ok", "opens /dev/nvidia3"),
        ({"nvml": {**DIVIDED, "instances": {OWN: "a-9", "a-1": "a-9"}}, "cuda": ON_PARENT}, "failed", "also sees a-1"),
        ({"nvml": {**DIVIDED, "instances": {"a-1": "a-9"}}, "cuda": ON_PARENT}, "failed", "NVML names a-1, and the"),
        ({"cuda": {"cards": [OWN, "a-1"], "error": ""}}, "failed", "also sees a-1"),
        ({"cuda": {"cards": [], "error": ""}}, "failed", "it finds none"),
        ({"cuda": {"cards": [], "error": "cuInit returned CUDA_ERROR_SYSTEM_NOT_READY"}}, "failed", "fabricmanager"),
        ({"cuda": {"cards": [OWN], "error": "CUDA_ERROR_OUT_OF_MEMORY"}}, "failed", "more than its share"),
    ],
)
def test_a_report_passes_only_with_the_recorded_card_and_no_other(change, outcome, words):
    result = judge_pod(ended(json.dumps(GOOD | change)))
    assert (result.outcome, bool(result.fix)) == (outcome, outcome == "failed")
    assert words in str(result)


def test_a_pod_with_no_report_no_record_or_no_admission_fails():
    assert "no report: No module named x" in judge_pod(ended("Traceback\nNo module named x\n")).detail
    assert "Unexpected: no card" in judge_pod(ended("", phase="Failed", reason="Unexpected", message="no card")).detail
    unrecorded = ended(json.dumps(GOOD))
    unrecorded["metadata"]["annotations"] = {}
    assert "no record" in judge_pod(unrecorded).detail


def test_a_refused_pod_is_told_from_a_slow_one():
    def waiting(reason, message=""):
        return ended(
            "",
            phase="Pending",
            containerStatuses=[{"name": "c0", "state": {"waiting": {"reason": reason, "message": message}}}],
        )

    assert judge_pod(waiting("ContainerCreating")) is None
    assert judge_unfinished(waiting("ContainerCreating"))[1] is False
    result, refused = judge_unfinished(waiting("ImagePullBackOff"))
    assert refused and "imagePullSecrets" in result.fix
    held = waiting(
        "CreateContainerConfigError", "rpc error: desc = gpuslice gives no GPU to pod a/b: it is gone; mend it"
    )
    assert judge_unfinished(held) == (
        NodeResult("failed", "the container does not start: it is gone", "Mend it."),
        True,
    )


@pytest.mark.parametrize("dialect", [*presets(), {"base": "hami", "memory": "example.com/mem", "memoryUnitMiB": 10}])
def test_the_pod_asks_for_a_share_in_the_installs_own_dialect(dialect):
    settings = settings_from({"dialects": [dialect]})
    pod = trial_pod({"spec": {"containers": [{"name": "verify"}]}}, settings, "a", 1024)
    reading = read_request(pod["spec"], {}, settings)
    assert not reading.problems and 1024 <= reading.request.containers[0].share.memory_mib <= 1030


def test_every_real_gpu_node_is_verified_even_one_with_no_plugin():
    simulated = node("simulated", 1024, labels={names.SIMULATED: "true"})
    ledger = ledger_of(node("a", 1024), node("bare", labels={"nvidia.com/gpu.present": "true"}), node("cpu"), simulated)
    assert nodes_to_verify(ledger, []) == ["a", "bare"]
    assert nodes_to_verify(ledger, ["cpu", "cpu"]) == ["cpu"]
    with pytest.raises(GpusliceError, match="no node 'b'"):
        nodes_to_verify(ledger, ["b"])
    with pytest.raises(GpusliceError, match="--kubelet"):
        nodes_to_verify(ledger_of(simulated), [])


@pytest.mark.parametrize(
    ("objects", "outcome"),
    [
        ([node("a", 512)], None),
        ([node("a", 4096), tenant("p", OWN, 3072)], None),
        ([node("a", 4096), tenant("p", OWN, 3073)], "skipped"),
        ([node("a", 4096), tenant("p", OWN, 1, cores=100)], "skipped"),
        ([node("a", 4096, annotations={names.CORDONED_GPUS: "0"})], "skipped"),
        ([node("a", replace(Card(OWN, 0, "T4", 4096), healthy=False))], "failed"),
        ([node("a", 4096, draining=True)], "failed"),
        ([node("a")], "failed"),
    ],
)
def test_no_pod_is_tried_where_none_could_run(objects, outcome):
    ledger = ledger_of(*objects)
    result = result_without_a_pod(ledger.nodes["a"].info, ledger.rooms["a"])
    assert (result and result.outcome) == outcome

"""Mistakes that people make in otherwise valid manifests."""

import pytest

from gpuslice.core import names
from tests.builders import CORES, COUNT, MEMORY, node
from tests.cluster import container, gpu_pod
from tests.webhook.objects import deployment, inference_service, manifest
from tests.webhook.reviews import context_of, denial, review_of, warnings
from webhook.admission import mutate

WITH_NVIDIAS_PLUGIN = node("n", allocatable={COUNT: "8"})


def test_half_a_gpu_is_answered_with_the_name_that_shares_one_before_the_api_server_refuses_it():
    advice = f"[{COUNT}]: '500m' is not a whole number of cards; to share a card, ask with {MEMORY} instead"
    context = context_of(WITH_NVIDIAS_PLUGIN)

    assert advice in mutate(review_of(gpu_pod("p", {COUNT: "500m"})), context).denial()
    assert advice in denial(inference_service({COUNT: "500m"}), context)
    assert "ask with aliyun.com/gpu-mem" in denial(gpu_pod("p", {COUNT: "0.5"}), context_of(dialects=["aliyun"]))


@pytest.mark.parametrize(("written", "meant"), [("gpumem", MEMORY), ("gpu", COUNT), ("gpu-cores", CORES)])
def test_a_name_without_its_domain_is_denied_with_the_whole_name(written, meant):
    said = denial(inference_service({written: 1, "memory": "1Gi", "hugepages-2Mi": "2Mi"}))

    assert said.partition("; write ")[2].partition(",")[0] == meant


def test_gib_written_as_a_plain_number_draws_a_warning():
    assert f"[{MEMORY}]: this is 8 MiB, too little for a CUDA program; for GiB, write 8Gi" in warnings(gpu_pod("p", 8))
    assert warnings(gpu_pod("p", 100)) == ""
    assert warnings(gpu_pod("p", {"aliyun.com/gpu-mem": 8}), context_of(dialects=["aliyun"])) == ""


def test_a_card_annotation_on_the_workload_itself_is_pointed_to_the_template():
    chosen = {names.POLICY: "spread"}
    group = {"template": {"spec": {"containers": [container("main", 1000)]}}}
    ray = manifest("ray.io/v1", "RayCluster", {"workerGroupSpecs": [group]}, annotations=chosen)
    outside, both, inherited = deployment(1000), deployment(1000, annotations=chosen), inference_service(1000)
    for workload in (outside, both, inherited):
        workload["metadata"]["annotations"] = chosen

    assert warnings(outside).endswith("pods do not inherit it; move it to spec.template.metadata.annotations")
    assert warnings(ray).endswith("move it to spec.workerGroupSpecs[0].template.metadata.annotations")
    assert warnings(both) == warnings(inherited) == ""


def test_a_card_annotation_on_a_pod_that_is_left_to_nvidias_plugin_is_not_ignored_silently():
    chosen = {"nvidia.com/use-gputype": "A100"}
    context = context_of(WITH_NVIDIAS_PLUGIN)

    assert "[nvidia.com/use-gputype]: not honoured" in warnings(gpu_pod("p", {COUNT: 1}, annotations=chosen), context)
    assert warnings(gpu_pod("p", {COUNT: 0}, annotations=chosen), context) == ""


def test_a_yaml_list_is_not_a_list_of_models():
    pod = gpu_pod("p", 1000, annotations={names.AVOID_MODELS: ["A100", "L40"]})

    assert f"[{names.AVOID_MODELS}]: found a list; write one quoted string" in denial(pod)


def test_a_request_on_the_predictor_instead_of_its_model_draws_a_warning():
    service = inference_service({})
    service["spec"]["predictor"]["resources"] = {"limits": {MEMORY: 1000}}

    assert f"spec.predictor.resources.limits[{MEMORY}]: this asks for nothing here" in warnings(service)


def test_a_workloads_preview_admits_to_what_the_api_server_applies_only_to_pods():
    said = warnings(deployment(1000, runtimeClassName="nvidia"), dry_run=True)

    assert said.endswith(
        "not considered: LimitRange defaults, the RuntimeClass's node selector, tolerations and overhead"
    )
    assert warnings(gpu_pod("p", 1000, runtimeClassName="nvidia"), dry_run=True).endswith("nothing is reserved")

import pytest

from gpuslice.core import names
from gpuslice.core.settings.install import SettingsError, settings_from
from tests.builders import CORES, COUNT, MEMORY
from tests.cluster import container
from tests.webhook.objects import deployment, every_kind, inference_service, manifest
from tests.webhook.reviews import ALL_DIALECTS, context_of, denial, warnings
from webhook.templates.kinds import built_in_kinds

CPU_IMAGE = "KServe picks the server's CPU image"


def test_the_sample_objects_cover_every_built_in_kind():
    sampled = {(obj["apiVersion"].rpartition("/")[0], obj["kind"]) for obj, _ in every_kind({})}

    assert sampled == set(built_in_kinds())


def test_every_kind_is_previewed_and_one_without_a_gpu_draws_no_remark():
    for obj, _ in every_kind(1000):
        assert "would run on node n1" in warnings(obj, dry_run=True)
    for obj, _ in every_kind({"cpu": 1}):
        assert warnings(obj, dry_run=True) == ""


def test_an_update_is_denied_only_for_a_problem_that_it_brings():
    old = deployment({MEMORY: 99999}, replicas=3)
    with_sidecar = deployment({}, containers=[container("proxy"), container("main", 99999)])
    doubled = deployment({}, containers=[container("second", 99999), container("main", 99999)])

    for harmless in (deployment(99999, replicas=0), with_sidecar):
        assert "This update is allowed, but new pods will be denied" in warnings(harmless, old=old)
    for harmful in (deployment(88888), deployment(99999, schedulerName="elsewhere"), doubled):
        assert "can never fit" in denial(harmful, old=old)


def test_nothing_stands_in_the_way_of_a_deletion():
    old = deployment(1000)
    old["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"

    assert warnings(deployment(99999), old=old) == ""


@pytest.mark.parametrize(
    "limits", [{"tencent.com/vcuda-core": 30}, {"nvidia.com/priority": 1}, {CORES: 30}, {COUNT: 1}]
)
def test_a_predictor_may_leave_the_rest_of_its_request_to_its_runtime(limits):
    said = warnings(inference_service(limits), context_of(dialects=ALL_DIALECTS))

    assert said.startswith("gpuslice: spec.predictor.model.resources.limits[")
    assert "unless the template that this one is merged with" in said


def test_a_predictor_with_no_resources_is_fine_and_a_wrong_value_is_not():
    assert warnings(inference_service({}), dry_run=True) == ""
    assert denial(inference_service({CORES: 130})).startswith(f"spec.predictor.model.resources.limits[{CORES}]: 130")


def test_a_finding_names_the_annotation_where_it_was_written():
    service = inference_service(1000)
    service["metadata"]["annotations"] = {names.POLICY: "tight", names.USE_MODELS: "T4"}
    assert denial(service).startswith(f"metadata.annotations[{names.POLICY}]: 'tight'")

    service["spec"]["predictor"]["annotations"] = {names.POLICY: "loose"}
    assert denial(service).startswith(f"spec.predictor.annotations[{names.POLICY}]: 'loose'")


def test_a_volcano_job_is_judged_by_the_scheduler_that_its_pods_will_name():
    tasks = [{"template": {"spec": {"containers": [container("main", 99999)]}}}]
    job = manifest("batch.volcano.sh/v1alpha1", "Job", {"schedulerName": "volcano", "tasks": tasks})

    assert "- spec.schedulerName: 'volcano'" in denial(job)
    assert "spec.schedulerName: 'volcano' is in ignored" in warnings(job, context_of(ignoredSchedulers=["volcano"]))


@pytest.mark.parametrize(
    ("service", "warned"),
    [
        (inference_service(1000, "huggingface"), True),
        (inference_service(1000, "tensorflow"), True),
        (inference_service(1000, "custom", runtime="kserve-vllmserver"), True),
        (inference_service({MEMORY: 1000, COUNT: 1}, "huggingface"), False),
        (inference_service(1000, "huggingface", runtimeVersion="v1-gpu"), False),
        (inference_service(1000, "huggingface", image="server@sha256:00"), False),
        (inference_service(1000, "pytorch", runtime="kserve-tritonserver"), False),
        (inference_service(1000, "sklearn"), False),
        (inference_service({}, "huggingface"), False),
    ],
)
def test_kserve_users_are_told_when_they_would_get_a_cpu_image(service, warned):
    said = warnings(service)

    assert (f"spec.predictor.model.resources.limits: {CPU_IMAGE}" in said) == warned
    assert (f"add {COUNT}: 1" in said) == warned


def test_a_runtime_draws_the_same_warning():
    spec = {"containers": [container("kserve-container", 1000)]}
    annotations = {"serving.kserve.io/server-type": "huggingfaceserver"}

    assert CPU_IMAGE in warnings(
        manifest("serving.kserve.io/v1alpha1", "ServingRuntime", spec, annotations=annotations)
    )
    assert warnings(manifest("serving.kserve.io/v1alpha1", "ServingRuntime", spec)) == ""


def test_a_job_needs_no_more_room_than_its_completions():
    template = {"spec": {"containers": [container("main", 1000)]}}
    job = manifest("batch/v1", "Job", {"parallelism": 50, "completions": 4, "template": template})

    assert "4 of 4 replicas fit now" in warnings(job, dry_run=True)


def test_an_object_with_very_many_templates_is_checked_in_part_and_says_so():
    group = {"template": {"spec": {"containers": [container("main", 1000)]}}}

    said = warnings(manifest("ray.io/v1", "RayCluster", {"workerGroupSpecs": [group] * 5000}), dry_run=True)

    assert "spec.workerGroupSpecs[64].template.spec: this object is large" in said


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"group": "example.com/v1"}, r"workloads\[0\].group: write an API group without its version"),
        ({"resource": "Things"}, "lower-case plural"),
        ({"pods": [{"spec": "spec..template"}]}, r"pods\[0\].spec: write a field path"),
        ({"pods": [{"path": "spec"}]}, "unknown key"),
    ],
)
def test_a_wrong_kind_in_the_settings_is_named(change, says):
    kind = {"group": "example.com", "kind": "Thing", "resource": "things", "pods": [{"spec": "spec"}], **change}

    with pytest.raises(SettingsError, match=says):
        settings_from({"admission": {"workloads": [kind]}})

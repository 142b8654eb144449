"""What admission says of the annotations that name a gang."""

import pytest

from gpuslice.core.names import GANG, GANG_SIZE
from gpuslice.kube.errors import Refused
from gpuslice.kube.paths import pod_path
from tests.builders import COUNT, node
from tests.cluster import container, gpu_pod
from tests.webhook.objects import deployment, inference_service, manifest
from tests.webhook.reviews import admit, context_of, denial, warnings

PAIR = {GANG: "train", GANG_SIZE: "2"}
ON_TEMPLATE = "spec.template.metadata.annotations"


def job(annotations=None, limits=1000, labels=None, **metadata):
    pod = gpu_pod("p", limits, annotations=annotations, labels=labels, restartPolicy="Never")
    return manifest("batch/v1", "Job", {"parallelism": 2, "template": pod}, **metadata)


@pytest.mark.parametrize("limits", [1000, {}], ids=["a worker", "a launcher"])
@pytest.mark.parametrize("size", ["two", "0", "-2", "2.0", "10001", "9" * 5000, "", " 2", "\u0662", 2, True, ["2"]])
def test_a_bad_size_is_denied_on_a_pod_and_on_a_template(size, limits):
    written = {GANG: "train", GANG_SIZE: size}

    assert denial(gpu_pod("p", limits, annotations=written)).startswith(f"metadata.annotations[{GANG_SIZE}]: ")
    assert denial(job(written, limits)).startswith(f"{ON_TEMPLATE}[{GANG_SIZE}]: ")


def test_a_gang_needs_a_size_and_a_name_or_a_controller():
    owned = gpu_pod("p", 1000, annotations={GANG_SIZE: "2"})
    assert "the pod has no controller" in denial(owned)
    owned["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "j", "uid": "u", "controller": True}]

    assert warnings(owned) == warnings(job({GANG_SIZE: "2"})) == warnings(job(PAIR)) == ""
    assert warnings(gpu_pod("p", 1000, annotations={GANG_SIZE: "1"})) == ""
    assert "the gang has no size" in denial(job({GANG: "train"}))


def test_a_size_that_comes_later_is_not_denied():
    merged = inference_service(1000)
    merged["metadata"]["annotations"] = {GANG: "train"}
    step = {"container": container("main", 1000), "metadata": {"annotations": {GANG: "a", GANG_SIZE: "{{n}}"}}}

    assert "unless the template that this one is merged with" in warnings(merged)
    (warning,) = admit(manifest("argoproj.io/v1alpha1", "Workflow", {"templates": [step]}))[1].warnings
    assert warning.message.startswith("a parameter sets this")


@pytest.mark.parametrize("key", [GANG, GANG_SIZE])
def test_a_label_or_an_annotation_of_the_workload_is_sent_to_the_template(key):
    on_workload = job()
    on_workload["metadata"]["annotations"] = {key: "2"}

    assert f"labels[{key}]: has no effect as a label; move it to {ON_TEMPLATE}" in warnings(job(labels={key: "2"}))
    assert f"metadata.annotations[{key}]: pods do not inherit it; move it to {ON_TEMPLATE}" in warnings(on_workload)
    assert warnings(job(PAIR, labels={key: "2"})) == ""


@pytest.mark.parametrize("limits", [1000, {}], ids=["a worker", "a launcher"])
@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *((key, GANG_SIZE) for key in ("gpuslice.io/gangSize", "gpuslice.io/gang_size", "gpuslice/gang-size")),
        *((key, GANG_SIZE) for key in ("gang-size", "gpu-slice.io/gang-size", "gpuslice.io.gang-size")),
        *((key, GANG) for key in ("gpuslice.io/gang-name", "gpuslice.com/gang", "gpuslice.io/Gang")),
    ],
)
def test_a_misspelling_is_answered_once_with_the_right_key(key, meant, limits):
    (warning,) = admit(gpu_pod("p", limits, annotations={key: "2"}))[1].warnings

    assert warning.message.removesuffix("?").endswith(f" {meant}")
    assert "move it" not in warning.message


def test_keys_of_other_people_and_groups_that_we_read_draw_no_remark():
    labels = {"gang": "a", "example.com/gang-size": "2", "scheduling.x-k8s.io/pod-group": "a"}
    pod = gpu_pod("p", 1000, labels=labels, annotations={"scheduling.k8s.io/group-name": "a"})
    pod["spec"] |= {"schedulingGroup": {"podGroupName": "a"}, "workloadRef": {"name": "w", "podGroup": "a"}}

    assert warnings(pod) == ""


def test_a_gang_that_gpuslice_would_not_place_is_told_so():
    whole_cards = context_of(node("n", allocatable={COUNT: "8"}))

    assert "no container asks for a GPU" in warnings(deployment({}, annotations={GANG_SIZE: "2"}))
    assert f"[{GANG_SIZE}]: not honoured" in warnings(job(PAIR, {COUNT: 1}), whole_cards)
    assert warnings(job(PAIR, {})) == ""


def test_an_edit_is_checked_only_if_it_changes_the_gang():
    def edit(before, after, **spec):
        return admit(gpu_pod("p", annotations=after, **spec), old=gpu_pod("p", annotations=before, **spec))[1]

    assert edit(PAIR, {**PAIR, GANG_SIZE: "x"}).problems
    assert edit(PAIR, {GANG: "train"}).problems
    assert "may be evicted" in edit(PAIR, {**PAIR, GANG_SIZE: "3"}, nodeName="n").warnings[0].message
    for harmless in (
        edit(PAIR, {**PAIR, GANG_SIZE: "3"}),
        edit(PAIR, {}, nodeName="n"),
        edit(PAIR, {**PAIR, GANG_SIZE: "1"}, nodeName="n"),
        edit({GANG_SIZE: "x"}, {GANG_SIZE: "x", "note": "admitted during an outage"}),
    ):
        assert not harmless.problems + harmless.warnings


def test_the_api_server_brings_a_launcher_and_an_edit_to_admission(cluster):
    with pytest.raises(Refused, match="the gang has no size"):
        cluster.create(gpu_pod("launcher", annotations={GANG: "train"}))
    cluster.create(gpu_pod("p", 1000, annotations=PAIR))

    with pytest.raises(Refused, match="'0' is not a gang's size"):
        cluster.api.patch(pod_path("default", "p"), {"metadata": {"annotations": {GANG_SIZE: "0"}}})
    cluster.api.patch(pod_path("default", "p"), {"metadata": {"annotations": {GANG_SIZE: "1"}}})

    assert cluster.wait_placed("p")

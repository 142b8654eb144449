"""Annotations and labels that were meant as GPU requests, or that only another scheduler reads."""

import re

import pytest
import yaml

from gpuslice.core import names
from gpuslice.core.settings.dialects import presets
from gpuslice.core.settings.install import settings_from
from gpuslice.sandbox.chart import render
from tests.builders import CORES, COUNT, MEMORY, PERCENT, node
from tests.cluster import container, gpu_pod
from tests.webhook.objects import deployment, every_kind, inference_service, manifest
from tests.webhook.reviews import admit, context_of, warnings
from webhook.offline import check_manifest, offline_context
from webhook.validation.metadata import MAY_CONCERN_GPUS

RESOURCES = [name for dialect in presets().values() for name in dialect.resources.values()]
OTHER_RESOURCES = ["koordinator.sh/gpu-core", "nvidia.com/vgpu", "nvidia.com/gpu-mem", "nvidia.com/mig-1g.5gb"]
KAI = {"gpu-fraction": "0.25"}


def plain(**metadata):
    return manifest("v1", "Pod", {"containers": [{"name": "main", "image": "none"}]}, **metadata)


def paths(obj, context=None):
    outcome = admit(obj, context)[1]
    assert not outcome.problems
    return [warning.path for warning in outcome.warnings]


def volcano_job(limits, **spec):
    tasks = [{"replicas": 2, "template": {"spec": {"containers": [container("main", limits)]}}}]
    return manifest("batch.volcano.sh/v1alpha1", "Job", {"tasks": tasks, **spec})


@pytest.mark.parametrize(
    ("dialect", "key", "value", "advice"),
    [
        ("hami", "gpu-fraction", "0.25", f"{PERCENT}: 25"),
        ("hami", "gpu-fraction", ".333", f"{PERCENT}: 34"),
        ("hami", "gpu-memory", "3500", f"{MEMORY}: 3500"),
        ("aliyun", "gpu-memory", "3500", "aliyun.com/gpu-mem: 4"),
        ("volcano-vgpu", "gpu-fraction", "0.5", "volcano.sh/vgpu-memory-percentage: 50"),
    ],
)
def test_kais_share_is_translated_and_the_translation_is_placed(dialect, key, value, advice):
    context = context_of(dialects=[dialect])

    said = warnings(plain(annotations={key: value}), context)

    assert said.startswith(f"gpuslice: metadata.annotations[{key}]: ")
    assert said.endswith(f"; write {advice} in a container's resources.limits instead")
    assert "would run on node n1" in warnings(gpu_pod("p", yaml.safe_load(advice)), context, dry_run=True)


@pytest.mark.parametrize(
    ("limits", "key", "written"),
    [
        ({COUNT: 2, MEMORY: 1000}, "gpu-fraction-num-devices", COUNT),
        ({COUNT: 2}, "nvidia.com/gpu.count", COUNT),
        ({CORES: 2, MEMORY: 1000}, "koordinator.sh/gpu-core", CORES),
        ({PERCENT: 50}, "gpu-memory", PERCENT),
    ],
)
def test_nobody_is_told_to_write_a_limit_that_is_there(limits, key, written):
    said = warnings(gpu_pod("p", limits, annotations={key: "2"}))

    assert f"; the limits already have {written}, so remove it" in said


def test_an_amount_that_cannot_be_translated_gets_the_name_and_its_unit():
    assert f"write {MEMORY}, in MiB, in a" in warnings(plain(annotations={"gpu-memory": "4G"}))
    assert f"write {PERCENT} in a" in warnings(plain(annotations={"gpu-fraction": "1.5"}))
    assert "write aliyun.com/gpu-mem, in GiB," in warnings(plain(annotations=KAI), context_of(dialects=["aliyun"]))


@pytest.mark.parametrize("scheduler", ["kai-scheduler", "runai-scheduler", "koord-scheduler", "batch"])
def test_a_pod_of_the_scheduler_that_reads_them_is_not_warned_until_that_name_is_our_alias(scheduler):
    pod = gpu_pod("p", {}, annotations=KAI, labels={"kai.scheduler/queue": "a"}, schedulerName=scheduler)
    workload = deployment({}, annotations=KAI, schedulerName=scheduler)
    workload["metadata"]["annotations"] = {"gpu-memory": "100"}
    context = context_of(ignoredSchedulers=["batch"])

    assert paths(pod, context) == paths(workload, context) == []
    assert paths(pod, context_of(schedulerAliases=[scheduler])) == [
        "metadata.annotations[gpu-fraction]",
        "metadata.labels[kai.scheduler/queue]",
    ]


@pytest.mark.parametrize("section", ["annotations", "labels"])
@pytest.mark.parametrize("name", [*RESOURCES, *OTHER_RESOURCES, "gpuslice.io/memory", "gpu-memory"])
def test_a_resource_name_in_any_metadata_draws_one_warning_in_a_cluster_and_from_a_file(name, section):
    on_template, on_workload = deployment({}), deployment({})
    on_template["spec"]["template"]["metadata"][section][name] = "1"
    on_workload["metadata"][section] = {name: "1"}
    offline = offline_context(settings_from({}), ())

    for obj, at in ((plain(**{section: {name: "1"}}), ""), (on_template, "spec.template."), (on_workload, "")):
        expected = [f"{at}metadata.{section}[{name}]"]
        assert paths(obj) == expected
        assert [warning.path for warning in check_manifest(obj, offline, "default").warnings] == expected


def test_a_renamed_resource_is_found_and_advised():
    context = context_of(dialects=[{"base": "hami", "memory": "lab.example/room"}])

    assert "it belongs in a container's" in warnings(plain(annotations={"lab.example/room": "100"}), context)
    assert "write lab.example/room, in MiB" in warnings(plain(annotations={MEMORY: "100"}), context)


def test_every_kind_is_warned_once_about_its_own_metadata():
    for obj, _ in every_kind({}):
        obj["metadata"]["annotations"] = KAI
        assert paths(obj).count("metadata.annotations[gpu-fraction]") == 1, obj["kind"]


def test_metadata_is_found_between_a_workload_and_its_pods_and_where_kserve_keeps_it():
    template = {"spec": {"containers": [container("main", {})]}}
    job = {"metadata": {"annotations": KAI}, "spec": {"template": template}}
    service = inference_service({})
    service["metadata"]["annotations"] = {"team": "a"}
    service["spec"]["predictor"]["annotations"] = KAI

    assert paths(manifest("batch/v1", "CronJob", {"jobTemplate": job})) == [
        "spec.jobTemplate.metadata.annotations[gpu-fraction]"
    ]
    assert paths(service) == ["spec.predictor.annotations[gpu-fraction]"]


def test_metadata_that_only_describes_a_pod_or_that_a_system_wrote_draws_no_warning():
    labels = {"gpu": "1", "gpu-memory": "16g", COUNT: "true", MEMORY: "1000", "nvidia.com/gpu.product": "Tesla-T4"}
    written = ["volcano.sh/gpu-index", "volcano.sh/vgpu-time", "hami.io/vgpu-time", "hami.io/bind-time"]
    written += ["ALIYUN_COM_GPU_MEM_POD", "tencent.com/predicate-gpu-idx-0", "runai-current-requested-gpus"]
    annotations = {**dict.fromkeys(written, "12"), "gpu-fraction": "0", CORES: "0", "kueue.x-k8s.io/queue-name": "1"}

    assert paths(gpu_pod("p", 1000, annotations=annotations, labels=labels)) == []
    assert paths(plain(annotations=annotations, labels={"gpu": "1", "hami.io/webhook": "ignore"})) == []


def test_a_choice_of_cards_draws_a_warning_when_nothing_in_the_object_asks_for_one():
    chosen = {"nvidia.com/use-gputype": "T4"}
    service = inference_service(1000)
    service["metadata"]["annotations"] = chosen
    service["spec"]["transformer"] = {"containers": [container("main", {})]}

    assert f"use-gputype]: no container asks for a GPU; write {MEMORY}" in warnings(plain(annotations=chosen))
    assert paths(deployment({}, annotations=chosen)) == ["spec.template.metadata.annotations[nvidia.com/use-gputype]"]
    assert paths(service) == []


def test_hamis_opt_out_and_a_card_choice_in_a_label_are_said_to_have_no_effect():
    said = warnings(gpu_pod("p", 1000, labels={"hami.io/webhook": "ignore", names.USE_MODELS: "T4"}))
    workload = deployment(1000)
    workload["spec"]["template"]["metadata"]["labels"]["hami.io/webhook"] = "ignore"
    whole = gpu_pod("p", {COUNT: 1}, labels={"hami.io/webhook": "ignore"})

    assert "metadata.labels[hami.io/webhook]: has no effect" in said
    assert f"[{names.USE_MODELS}]: has no effect as a label; move it to metadata.annotations" in said
    assert paths(workload) == ["spec.template.metadata.labels[hami.io/webhook]"]
    assert paths(whole, context_of(wholeGpuPods="claim")) == ["metadata.labels[hami.io/webhook]"]
    assert paths(whole, context_of(node("n", allocatable={COUNT: "8"}))) == []


@pytest.mark.parametrize("limits", [1000, {}], ids=["with a share", "with no GPU"])
@pytest.mark.parametrize("named", [{"schedulerName": "volcano"}, {}], ids=["named", "left to Volcano's default"])
def test_a_volcano_jobs_queue_has_no_effect_under_our_alias(limits, named):
    aliased = context_of(schedulerAliases=["volcano"])
    job = volcano_job(limits, queue="research", minAvailable=2, **named)

    assert paths(job, aliased) == ["spec.queue"]
    assert "spec.queue: has no effect; gpuslice schedules these pods and has no queues" in warnings(job, aliased)
    assert "only after its own scheduler admits the Job" in admit(job, aliased)[1].warnings[0].message


def test_a_volcano_job_with_no_queue_is_still_told_that_it_gets_no_pods_under_our_alias():
    job = volcano_job(1000, minAvailable=1, schedulerName="volcano")

    (warning,) = admit(job, context_of(schedulerAliases=["volcano"]))[1].warnings

    assert warning.path == "spec.schedulerName"
    assert warning.message.endswith("admits the Job; if that is gone, write a batch/v1 Job")


def test_queues_and_groups_are_left_to_a_volcano_that_still_schedules():
    annotations = {"scheduling.volcano.sh/queue-name": "a", "scheduling.volcano.sh/group-name": "b"}
    pod = gpu_pod("p", {}, annotations=annotations, schedulerName="volcano")

    assert paths(pod) == paths(volcano_job({}, queue="research", schedulerName="volcano")) == []
    assert paths(pod, context_of(schedulerAliases=["volcano"])) == [f"metadata.annotations[{k}]" for k in annotations]


def test_a_kubeflow_jobs_queue_has_no_effect_on_its_gpu_pods():
    replicas = {"Worker": {"template": {"spec": {"containers": [container("main", 1000)]}}}}
    spec = {"pytorchReplicaSpecs": replicas, "runPolicy": {"schedulingPolicy": {"queue": "a"}}}

    assert paths(manifest("kubeflow.org/v1", "PyTorchJob", spec)) == ["spec.runPolicy.schedulingPolicy.queue"]


def test_thousands_of_keys_and_odd_values_are_bounded():
    many = {f"nvidia.com/gpumem{n}": "1" for n in range(12000)}
    noise = {f"example.com/gpu-{n}": "yes" for n in range(12000)}

    assert 0 < len(paths(plain(annotations=many))) <= 64
    assert paths(plain(annotations={**noise, **KAI})) == ["metadata.annotations[gpu-fraction]"]
    assert paths(plain(annotations={"gpu-fraction": 0.5, MEMORY: [1], "gpu-memory": "9" * 9000}, labels=[1])) == [
        "metadata.annotations[gpu-fraction]",
        "metadata.annotations[gpu-memory]",
    ]


def test_only_hooks_that_fail_open_hear_of_such_metadata(binaries):
    values = {"settings": {"dialects": [{"base": "hami", "count": "lab.example/cards"}]}}
    hooks = [hook for obj in render(binaries, values, "--kube-version=1.34.0") for hook in obj.get("webhooks", ())]

    hearing = {h["name"]: h for h in hooks if any(MAY_CONCERN_GPUS in c["expression"] for c in h["matchConditions"])}

    assert {name: hook["failurePolicy"] for name, hook in hearing.items()} == {
        "other-pods.gpuslice.io": "Ignore",
        "workloads.gpuslice.io": "Ignore",
    }
    assert "lab.example/cards" in str(hearing["workloads.gpuslice.io"])


def test_the_api_server_brings_objects_with_no_gpu_resource_to_the_warnings(cluster, custom_kinds):
    every = dict.fromkeys([*RESOURCES[:8], "gpu-fraction", "koordinator.sh/gpu-core", "gpuslice.io/memory"], "1")
    on_template, on_workload = deployment({}, annotations=KAI), deployment({})
    on_workload["metadata"]["labels"] = {"volcano.sh/vgpu-memory": "1"}
    template = {"spec": {"containers": [container("main", {})], "restartPolicy": "Never"}}
    job = {"metadata": {"annotations": KAI}, "spec": {"template": template}}
    grouped = gpu_pod("p", {}, annotations={"pod-group-name": "a"}, schedulerName="gpuslice")
    expected = [
        *((plain(labels={key: "1"}), f"metadata.labels[{key}]") for key in every),
        (grouped, "metadata.annotations[pod-group-name]"),
        (plain(annotations={"gang-size": "2"}), "metadata.annotations[gang-size]"),
        (on_template, "spec.template.metadata.annotations[gpu-fraction]"),
        (on_workload, "metadata.labels[volcano.sh/vgpu-memory]"),
        (
            manifest("batch/v1", "CronJob", {"schedule": "0 0 1 1 *", "jobTemplate": job}),
            "spec.jobTemplate.metadata.annotations[gpu-fraction]",
        ),
        (volcano_job({}, queue="a", schedulerName="gpuslice"), "spec.queue"),
    ]
    if int(cluster.api.get("/version")["minor"]) < 30:
        expected = [(obj, path) for obj, path in expected if obj["kind"] != "Pod"]
    items = {"apiVersion": "v1", "kind": "List", "items": [obj for obj, _ in expected]}

    answer = cluster.kubectl("create", "--dry-run=server", "--validate=false", "-f-", stdin=items)

    assert re.findall(r"Warning: gpuslice: (\S+): ", answer.stderr) == [path for _, path in expected]

"""Kinds whose controllers count pods by several fields, or put a pod together from several places."""

import copy
import json
import random

import pytest

from gpuslice.core import names
from gpuslice.core.settings.install import Settings
from tests.builders import CORES, COUNT, MEMORY, node
from tests.cluster import container
from tests.webhook.objects import ARGO, TRAINER, every_kind, manifest
from tests.webhook.reviews import admit, context_of, denial, review_of, warnings
from webhook.admission import validate
from webhook.templates.kinds import templates_in, workload_kind

POD = {"spec": {"containers": [container("main", 1000)]}}
LATER = "so it is not checked until the pod is created"
LIMITS = "spec.templates[0].container.resources.limits"


def templates(obj):
    return list(templates_in(obj, workload_kind(obj["apiVersion"].rpartition("/")[0], obj["kind"], Settings())))


def lws(replicas, **group):
    spec = {"replicas": replicas, "leaderWorkerTemplate": {"workerTemplate": POD, **group}}
    return manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", spec)


def job_set(replicas, **job):
    jobs = [{"replicas": replicas, "template": {"spec": {"template": POD, **job}}}]
    return manifest("jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": jobs})


def ray(**group):
    return manifest("ray.io/v1", "RayService", {"rayClusterConfig": {"workerGroupSpecs": [{"template": POD, **group}]}})


def train_job(limits, nodes=None, **spec):
    trainer = {"numNodes": nodes, "resourcesPerNode": container("", limits)["resources"]}
    return manifest(TRAINER, "TrainJob", {"trainer": trainer, **spec})


def runtime(nodes):
    job = {"template": {"spec": {"parallelism": 2, "template": POD}}}
    jobs = [{"name": "node", **job}, {"name": "launcher", **job}]
    spec = {"mlPolicy": {"numNodes": nodes}, "template": {"spec": {"replicatedJobs": jobs}}}
    return manifest(TRAINER, "TrainingRuntime", spec)


def workflow(limits, template=None, **spec):
    step = {"name": "train", "container": {"resources": container("", limits)["resources"]}, **(template or {})}
    return manifest(
        ARGO, "Workflow", {"templates": [step, {"name": "all", "steps": [[{"template": "train"}]]}], **spec}
    )


def patch(limits, name="main"):
    return json.dumps({"containers": [{"name": name, "resources": {"limits": limits}}]})


@pytest.mark.parametrize(
    ("obj", "pods"),
    [
        (lws(3, size=4), [12]),
        (lws(3, size=4, leaderTemplate=POD), [3, 9]),
        (lws(3, leaderTemplate=POD), [3, 0]),
        (lws(None, size=4), [4]),
        (job_set(3, parallelism=4), [12]),
        (job_set(3, parallelism=4, completions=2), [6]),
        (job_set(3, completions=10), [3]),
        (job_set(None, parallelism=4), [4]),
        (ray(replicas=3, numOfHosts=2), [6]),
        (ray(minReplicas=2, maxReplicas=9, numOfHosts=2), [4]),
        (ray(replicas=5, minReplicas=1, maxReplicas=3), [3]),
        (train_job(1000, 5), [5]),
        (runtime(5), [5, 2]),
        (manifest(ARGO, "Rollout", {"replicas": 7, "template": POD}), [7]),
        (manifest(ARGO, "Rollout", {"replicas": 7, "workloadRef": {"kind": "Deployment", "name": "web"}}), []),
    ],
)
def test_pods_are_counted_as_the_controller_would(obj, pods):
    assert [template.replicas for template in templates(obj)] == pods


def test_a_preview_counts_every_pod_of_every_group():
    assert "32 of 40 replicas fit now" in warnings(lws(10, size=4), dry_run=True)


def test_a_cron_job_runs_one_pod_at_a_time_whatever_its_completions():
    spec = {"jobTemplate": {"spec": {"completions": 50, "template": POD}}}

    assert "preview: would run" in warnings(manifest("batch/v1", "CronJob", spec), dry_run=True)


def test_a_train_job_is_named_by_its_own_fields_and_takes_the_patches_of_its_trainer_only():
    def patched(job, pod):
        jobs = [{"name": job, "template": {"spec": {"template": pod}}}]
        patches = [{"manager": "a"}, {"trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}]
        return train_job(1000, runtimePatches=patches)

    elsewhere, wrong = {"spec": {"nodeSelector": {"zone": "x"}}}, {"metadata": {"annotations": {names.POLICY: "x"}}}
    overridden = train_job(1000, podTemplateOverrides=[{"targetJobs": [{"name": "a"}, {"name": "node"}], **elsewhere}])

    assert denial(train_job({CORES: 130})).startswith(f"spec.trainer.resourcesPerNode.limits[{CORES}]: 130")
    assert denial(patched("node", wrong)).startswith("spec.runtimePatches[1].trainingRuntimeSpec.template.spec.repl")
    assert "would wait" in warnings(patched("node", elsewhere), dry_run=True)
    assert "would wait" in warnings(overridden, dry_run=True)
    assert "container node on card" in warnings(patched("dataset-initializer", elsewhere | wrong), dry_run=True)


def test_a_step_inherits_from_its_workflow_unless_it_has_its_own():
    context = context_of(node("n1", 16384, labels={"zone": "a"}), node("n2", 16384, labels={"zone": "b"}))
    in_a, in_b = ({"nodeSelector": {"zone": zone}} for zone in "ab")
    inline = {"container": None, "dag": {"tasks": [{"inline": workflow(1000)["spec"]["templates"][0]}]}}

    for obj in (
        workflow(1000, **in_b),
        workflow(1000, in_b, **in_a),
        workflow(1000, templateDefaults=in_b, **in_a),
        workflow(1000, inline | in_b, **in_a),
        workflow(1000, in_a, podSpecPatch="nodeSelector: {zone: b}"),
    ):
        assert "would run on node n2, container main" in warnings(obj, context, dry_run=True)
    assert "how many steps run at once" in warnings(workflow(1000), dry_run=True)
    assert templates(workflow(1000, podPriorityClassName="high"))[0].spec["priorityClassName"] == "high"


@pytest.mark.parametrize(
    ("obj", "path"),
    [
        (workflow(1000, schedulerName="other"), "spec.schedulerName"),
        (workflow(1000, templateDefaults={"schedulerName": "other"}), "spec.templateDefaults.schedulerName"),
        (workflow(1000, podMetadata={"annotations": {names.MIG: "x"}}), f"spec.podMetadata.annotations[{names.MIG}]"),
        (
            workflow(1000, {"metadata": {"annotations": {names.MIG: "x"}}}, podMetadata={"annotations": {"a": "b"}}),
            f"spec.templates[0].metadata.annotations[{names.MIG}]",
        ),
        (
            workflow({"cpu": 1}, templateDefaults={"container": container("", 99999), "script": container("", 88888)}),
            f"spec.templateDefaults.container.resources.limits[{MEMORY}]",
        ),
        (
            workflow(1000, podSpecPatch=patch({MEMORY: 99999})),
            f"spec.podSpecPatch.containers[0].resources.limits[{MEMORY}]",
        ),
        (
            workflow({}, {"podSpecPatch": patch({MEMORY: 99999}, "extra")}, podSpecPatch=patch({"cpu": 1})),
            f"spec.templates[0].podSpecPatch.containers[0].resources.limits[{MEMORY}]",
        ),
        (
            workflow({}, templateDefaults={"podSpecPatch": patch({CORES: 130})}),
            f"spec.templateDefaults.podSpecPatch.containers[0].resources.limits[{CORES}]",
        ),
        (workflow(99999, podSpecPatch=patch({CORES: 10})), f"{LIMITS}[{MEMORY}]"),
        (workflow({"nvidia.com/gpu-mem": "{{inputs.parameters.mib}}"}), f"{LIMITS}[nvidia.com/gpu-mem]"),
    ],
)
def test_a_denial_names_once_the_field_that_the_user_wrote(obj, path):
    obj["spec"]["templates"].append({"name": "plain", "container": {"image": "a"}, "podSpecPatch": "{}"})

    assert path in (paths := [problem.path for problem in admit(obj)[1].problems])
    assert len(paths) == 1


def test_a_workflow_that_patches_a_workflow_template_is_checked():
    def referring(limits):
        return manifest(ARGO, "Workflow", {"workflowTemplateRef": {"name": "a"}, "podSpecPatch": patch(limits)})

    assert denial(referring({MEMORY: 99999})).startswith(f"spec.podSpecPatch.containers[0].resources.limits[{MEMORY}]")
    assert warnings(referring({MEMORY: 1000})) == warnings(referring({"cpu": 1})) == ""


def test_a_misspelt_annotation_is_named_where_it_was_written():
    own = {"metadata": {"annotations": {"gpuslice.io/use-model": "T4"}}}

    said = warnings(workflow(1000, own, podMetadata={"annotations": {"a": "b"}}))

    assert said.startswith("gpuslice: spec.templates[0].metadata.annotations[gpuslice.io/use-model]: ")


def test_a_count_with_no_limit_draws_a_warning_since_kubernetes_will_refuse_the_pod():
    def asking(name):
        return workflow({}, {"container": {"resources": {"requests": {name: 1000}}}})

    assert f"container.resources.requests[{COUNT}]: Kubernetes requires a limit" in warnings(asking(COUNT))
    assert warnings(asking(MEMORY)) == ""


def test_a_patch_can_mend_or_remove_what_the_container_asks_for():
    mended = workflow(99999, {"podSpecPatch": patch({MEMORY: 2000})}, podSpecPatch=patch({MEMORY: 88888}))

    assert "taking 2000 of" in warnings(mended, dry_run=True)
    assert warnings(workflow(99999, podSpecPatch=patch({MEMORY: None})), dry_run=True) == ""


UNQUOTED = "containers:\n- name: main\n  resources:\n    limits:\n      nvidia.com/gpumem: {{workflow.parameters.a}}Mi"


@pytest.mark.parametrize(
    ("obj", "path"),
    [
        (workflow({MEMORY: "{{inputs.parameters.mib}}", CORES: 10}), f"{LIMITS}[{MEMORY}]"),
        (workflow({COUNT: "{{=asInt(inputs.parameters.n)}}"}), f"{LIMITS}[{COUNT}]"),
        (workflow({"{{inputs.parameters.vendor}}/gpu": 1}), f"{LIMITS}[{{{{inputs.parameters.vendor}}}}/gpu]"),
        (workflow({}, podSpecPatch=UNQUOTED), f"spec.podSpecPatch.containers[0].resources.limits[{MEMORY}]"),
        (
            workflow({}, podSpecPatch=patch({COUNT: 7}).replace("7", "{{workflow.parameters.n}}")),
            f"spec.podSpecPatch.containers[0].resources.limits[{COUNT}]",
        ),
        (workflow(1000, podSpecPatch=patch("{{a}}")), "spec.podSpecPatch.containers[0].resources.limits"),
        (workflow(1000, {"podSpecPatch": "{{inputs.parameters.patch}}"}), "spec.templates[0].podSpecPatch"),
        (workflow(1000, schedulerName="{{workflow.parameters.scheduler}}"), "spec.schedulerName"),
        (
            workflow(1000, podMetadata={"annotations": {names.USE_MODELS: "{{workflow.parameters.model}}"}}),
            f"spec.podMetadata.annotations[{names.USE_MODELS}]",
        ),
    ],
)
def test_a_parameter_is_neither_denied_nor_passed_in_silence(obj, path):
    assert f"gpuslice: {path}: a parameter sets this, {LATER}" in warnings(obj, dry_run=True)


def test_a_parameter_that_only_places_the_pod_is_left_out_of_the_preview():
    obj = workflow({MEMORY: 1000, "cpu": "{{inputs.parameters.cpu}}"}, nodeSelector={"zone": "{{a}}"})

    assert warnings(obj) == ""
    assert "would run on node n1" in (said := warnings(obj, dry_run=True))
    assert "what parameters set" in said


def test_braces_are_no_excuse_in_a_kind_that_has_no_parameters():
    assert "not a Kubernetes quantity" in denial(train_job({MEMORY: "{{ .Values.mib }}"}))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("containers: [", "this is not a pod spec in YAML or JSON"),
        (patch({"$patch": "replace"}), "gpuslice does not follow $patch"),
        (patch({"cpu": "1" * 20000}), "are read only up to 16 KiB"),
        (f"a: &a [{'x,' * 999}]\nb: [{'*a,' * 99}]", "are read only up to 16 KiB"),
    ],
    ids=["malformed", "directive", "long", "aliases"],
)
def test_a_patch_that_cannot_be_read_is_named_only_in_a_workflow_that_mentions_gpus(text, reason):
    assert f"{reason}, {LATER}" in warnings(workflow(1000, podSpecPatch=text))
    assert warnings(workflow({"cpu": 1}, podSpecPatch=text)) == ""


def test_an_update_of_only_the_status_is_not_checked_again():
    old = workflow(99999)

    assert warnings({**old, "status": {"phase": "Running"}}, old=old) == ""
    assert "This update is allowed" in warnings(workflow(99999, suspend=True), old=old)


def test_a_large_workflow_with_no_gpu_draws_no_remark():
    steps = [{"container": {"image": "a"}, "podSpecPatch": "{{inputs.parameters.patch}}"}] * 500

    assert warnings(manifest(ARGO, "Workflow", {"templates": steps})) == ""


def places(value):
    for key, item in enumerate(value) if isinstance(value, list) else value.items():
        yield value, key
        if isinstance(item, list | dict):
            yield from places(item)


def test_no_value_in_any_place_raises_or_changes_the_object():
    rng, context = random.Random(0), context_of()
    layers = {"templateDefaults": {"container": container("", 5), "sidecars": [container("s", 5)]}}
    rich = workflow(1000, {"podSpecPatch": json.loads(patch({CORES: 5}))}, podSpecPatch=UNQUOTED, **layers)
    samples = [rich] * 20 + [obj for obj, _ in every_kind(1000) if "." in obj["apiVersion"]]
    junk = [None, True, -1, 10**30, "", "{{a}}", "a: [", [], [None], [[]], ["{{a}}"], {}, {"name": []}, {"{{a}}": {}}]

    for _ in range(1500):
        obj = json.loads(json.dumps(rng.choice(samples)))
        for parent, key in rng.sample(list(places(obj["spec"])), 2):
            parent[key] = copy.deepcopy(rng.choice(junk))
        before = copy.deepcopy(obj)
        validate(review_of(obj, dry_run=True), context)
        assert obj == before


def test_what_every_template_inherits_counts_towards_the_size_of_a_workflow():
    obj = workflow(1000, tolerations=[{"key": "a"}] * 30000)

    assert "spec.templates[1]: this object is large" in warnings(obj)


def test_the_length_of_shared_annotations_counts_towards_the_size_of_a_workflow():
    obj = workflow(1000, podMetadata={"annotations": {"gpuslice.io/avoid-models": "a," * 300000}})

    assert "spec.templates[1]: this object is large" in warnings(obj)


def test_node_affinity_counts_towards_the_size_of_a_workflow():
    terms = [{"matchExpressions": [{"key": "a", "operator": "Exists"}]}] * 100
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    steps = [{"container": container("", 1000), "affinity": affinity}] * 10

    assert "this object is large" in warnings(manifest(ARGO, "Workflow", {"templates": steps}))

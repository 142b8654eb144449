"""`gpuslice check` says so of every GPU request that it did not check, and of nothing else."""

import json
import random

import pytest
import yaml

from gpuslice.core import names
from gpuslice.core.field_path import child
from gpuslice.core.pods import MIRROR
from gpuslice.core.settings.install import settings_from
from tests.builders import CORES, COUNT, MEMORY
from tests.cluster import container, gpu_pod
from tests.webhook.objects import ARGO, deployment, every_kind, manifest
from tests.webhook.test_check_command import check
from webhook.offline import check_manifest, offline_context

SPELLINGS = [MEMORY, COUNT, "nvidia.com/gpu-mem", "nvdia.com/gpu", "koordinator.sh/gpu-core", "nvidia.com/mig-1g.5gb"]


def said(obj, **settings):
    outcome = check_manifest(obj, offline_context(settings_from(settings), ()), "default")
    return [str(finding) for finding in outcome.problems + outcome.warnings] if outcome else []


def unknown(spec):
    return manifest("example.com/v1", "Server", spec)


def config_map(text):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"file.yaml": text}}


def test_strict_fails_for_an_unknown_kind_with_a_misspelt_resource_and_counts_it_as_skipped():
    listed = {"apiVersion": "v1", "kind": "List", "items": [unknown(deployment({"nvidia.com/gpu-mem": 1})["spec"])]}

    status, printed = check("-", "--strict", stdin=listed)

    assert (status, check("-", stdin=listed)[0]) == (1, 0)
    assert "resources.limits[nvidia.com/gpu-mem]: not checked until its pods are created" in printed
    assert printed.endswith("0 objects checked: 0 denied, 1 warning; 1 of other kinds skipped\n")


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        *(({"perNode": {name: 1}}, f"spec.perNode[{name}]") for name in SPELLINGS),
        (
            {"resources": {"limits": {MEMORY: "4GB", CORES: 1}, "requests": {CORES: 1}}},
            f"spec.resources.limits[{MEMORY}]",
        ),
        ({"resources": {"gpu": "1"}}, "spec.resources.gpu"),
        ({"models": [{"requestGPUMem": "{{ .mib }}"}]}, "spec.models[0].requestGPUMem"),
        ({"executor": {"gpu": {"name": COUNT, "quantity": 1}}}, "spec.executor.gpu"),
        ({"parameters": [{"name": r"resources.limits.nvidia\.com/gpumem", "value": "9"}]}, "spec.parameters[0]"),
        ({"podAnnotations": {"gpu-fraction": "0.5"}}, "spec.podAnnotations[gpu-fraction]"),
        ({"annotations": {names.USE_MODELS: "T4"}}, f"spec.annotations[{names.USE_MODELS}]"),
        ({"annotations": {"nvidia.com/use-gpu-type": "T4"}}, "spec.annotations[nvidia.com/use-gpu-type]"),
    ],
)
def test_a_request_in_an_unknown_kind_is_named_once(spec, path):
    assert [line.partition(": not checked until")[0] for line in said(unknown(spec))] == [path]


@pytest.mark.parametrize(
    "obj",
    [
        unknown({"executor": {"gpu": {"name": COUNT, "quantity": 1}}}),
        manifest("v1", "LimitRange", {"limits": [{"type": "Container", "default": {MEMORY: 1000}}]}),
    ],
)
def test_a_kind_that_the_settings_cannot_describe_is_not_told_to_add_itself(obj):
    (line,) = said(obj)

    assert line.endswith("so no setting can have it checked")


@pytest.mark.parametrize(
    ("text", "path"),
    [
        (yaml.safe_dump(gpu_pod("p", 1000)), f".spec.containers[0].resources.limits[{MEMORY}]"),
        (f"a: 1\n---\nresources: {{limits: {{{COUNT}: {{{{ .n }}}} }}}}", f"[1].resources.limits[{COUNT}]"),
        ("- {op: add, path: /spec/resources/limits/nvidia.com~1gpumem, value: 9}", "[0]"),
        (f"{{{{- if .gpu }}}}\nlimits:\n  {COUNT}: 1\n{{{{- end }}}}", ""),
        (r"helm install a b --set resources.limits.nvidia\.com/gpu=1", ""),
    ],
    ids=["manifest", "documents", "JSON patch", "template", "script"],
)
def test_a_request_inside_a_string_is_named(text, path):
    (line,) = said(config_map(text))

    assert line.startswith(f"data[file.yaml]{path}: not checked, because it is inside a string")


@pytest.mark.parametrize(
    "obj",
    [
        unknown({"resources": {"limits": {COUNT: 0, "cpu": 1, "amd.com/gpu": 1}}}),
        unknown({"nodeSelector": {COUNT: "1", "nvidia.com/gpu.memory": "16384"}}),
        unknown({"tolerations": [{"key": COUNT, "value": "1"}]}),
        unknown({"capability": {COUNT: 8}, "limits": {COUNT: 100}, "quotas": [{"name": COUNT, "nominalQuota": 8}]}),
        unknown({"nodeGroups": [{"taints": {COUNT: "1:NoSchedule"}}]}),
        manifest("v1", "LimitRange", {"limits": [{"max": {COUNT: 2}, "maxLimitRequestRatio": {COUNT: 1}}]}),
        manifest(
            "scheduling.koordinator.sh/v1alpha1",
            "Device",
            {"devices": [{"resources": {"koordinator.sh/gpu-core": 100}}]},
        ),
        {**unknown({}), "status": {"used": {MEMORY: 1}}},
        manifest("v1", "Node", {}, annotations={names.INVENTORY: "{}", names.CORDONED_GPUS: "GPU-1"}),
        config_map(f'expr: sum(requests{{resource="{COUNT}"}}) > 1'),
        config_map(f"# {COUNT}: 1\nresourceName: {COUNT}\nreplicas: 4"),
        config_map(f"#!/bin/sh\n# {COUNT}: 1\necho [GPU]: ready: yes"),
        gpu_pod(
            "p", 9000, annotations={"kubectl.kubernetes.io/last-applied-configuration": json.dumps(gpu_pod("p", 1))}
        ),
        manifest("ray.io/v1", "RayCluster", {"workerGroupSpecs": [{"resources": {"GPU": "1"}}]}),
    ],
)
def test_what_only_names_or_caps_a_gpu_draws_no_remark(obj):
    assert said(obj) == []


def test_whatever_was_checked_draws_no_remark_even_if_a_patch_replaces_it():
    patch = json.dumps({"containers": [container("main", 2000)]})
    step = {
        "container": container("", 1000),
        "podSpecPatch": patch,
        "metadata": {"annotations": {names.POLICY: "pack"}},
    }
    layers = {"podSpecPatch": patch, "podMetadata": {"annotations": {names.POLICY: "spread"}}}
    workflow = manifest(ARGO, "Workflow", {"templates": [step], "templateDefaults": step, **layers})

    for obj in (workflow, *(obj for obj, _ in every_kind(1000))):
        assert said(obj) == []


def maps_in(value, path=""):
    if isinstance(value, dict):
        yield value, path
    for key, item in enumerate(value) if isinstance(value, list) else value.items():
        if isinstance(item, dict | list):
            yield from maps_in(item, child(path, key))


def test_a_request_put_anywhere_in_any_kind_is_spoken_of():
    rng = random.Random(0)
    for sample in (gpu_pod("p", 1000), *(obj for obj, _ in every_kind(1000))):
        for _ in range(25):
            obj = json.loads(json.dumps(sample))
            place, path = rng.choice(
                [each for each in maps_in(obj) if not each[1].lower().endswith(("labels", "selector"))]
            )
            name = rng.choice(SPELLINGS[2:-1])
            place[name] = 7
            assert any(name in line for line in said(obj)), (obj["kind"], path, name)


def test_every_template_of_a_large_object_is_checked():
    groups = [
        {"template": {"spec": {"containers": [container("main", {CORES: cores})]}}} for cores in [100] * 99 + [130]
    ]

    (line,) = said(manifest("ray.io/v1", "RayCluster", {"workerGroupSpecs": groups}))

    assert line.startswith(f"spec.workerGroupSpecs[99].template.spec.containers[0].resources.limits[{CORES}]: 130")


@pytest.mark.parametrize(
    ("obj", "says"),
    [
        (deployment({"nvidia.com/gpu-mem": 1}, schedulerName="batch"), "'batch' is in ignoredSchedulers"),
        (gpu_pod("p", 1000, schedulerName="batch"), "'batch' is in ignoredSchedulers"),
        (deployment({}, annotations={"gpu-fraction": "0.5"}, schedulerName="kai-scheduler"), "left to 'kai-scheduler'"),
        (gpu_pod("p", {"koordinator.sh/gpu-core": 50}, schedulerName="koord-scheduler"), "left to 'koord-scheduler'"),
        (gpu_pod("p", 1000, annotations={MIRROR: "a"}), "the mirror of a static pod"),
    ],
)
def test_a_pod_that_is_left_alone_is_spoken_of_once(obj, says):
    (line,) = said(obj, ignoredSchedulers=["batch"])

    assert says in line


def test_a_folders_documents_with_no_kind_are_searched_but_are_no_objects(tmp_path):
    (tmp_path / "values.yaml").write_text(f"replicas: 2\nresources:\n  limits:\n    {MEMORY}: 4GB\n")
    assert check(tmp_path)[0] == 2
    (tmp_path / "pod.json").write_text(json.dumps(gpu_pod("p", 1000)))

    status, printed = check(tmp_path, "--strict")

    assert status == 1
    assert printed.startswith(f"{tmp_path}/values.yaml:4: warning: resources.limits[{MEMORY}]: not checked, because")
    assert printed.endswith("1 object checked: 0 denied, 1 warning\n")

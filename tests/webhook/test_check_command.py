import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from gpuslice.cli.main import build_app
from tests.builders import CORES, COUNT, MEMORY, pool
from tests.cluster import gpu_pod
from tests.webhook.objects import deployment, every_kind, manifest, quota

MANIFESTS = """\
apiVersion: v1
kind: ConfigMap
metadata: {name: other}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  template:
    spec:
      containers:
        - name: main
          resources:
            limits:
              nvidia.com/gpumem: 4GB
              nvidia.com/gpu-cores: "30"
"""


def check(*arguments, stdin=None):
    text = stdin if isinstance(stdin, str | bytes | None) else json.dumps(stdin)
    result = CliRunner().invoke(build_app("check"), ["check", *map(str, arguments)], text, catch_exceptions=False)
    return result.exit_code, result.stdout


def test_a_field_under_a_key_with_a_dot_is_given_its_own_line():
    roles = {"a.b": {"template": {"spec": gpu_pod("p", {MEMORY: "0.5"})["spec"]}}}
    text = yaml.safe_dump(manifest("kubeflow.org/v1", "PyTorchJob", {"pytorchReplicaSpecs": roles}))

    (finding,) = json.loads(check("-", "-o", "json", stdin=text)[1])["findings"]

    assert MEMORY in text.splitlines()[finding["line"] - 1]


def test_a_denial_names_the_file_line_object_field_and_fix(tmp_path):
    file = tmp_path / "app.yaml"
    file.write_text(MANIFESTS)

    status, printed = check(file)

    first, second, summary = printed.splitlines()
    limits = "Deployment/web: spec.template.spec.containers[0].resources.limits"
    assert status == 1
    assert first.startswith(f"{file}:15: denied: {limits}[{MEMORY}]: '4GB' is not a Kubernetes quantity")
    assert second.startswith(f"{file}:16: denied: {limits}[nvidia.com/gpu-cores]: ")
    assert second.endswith(f"write {CORES}")
    assert summary == "1 object checked: 1 denied, 0 warnings; 1 of other kinds skipped"


def test_json_output_holds_the_same_for_utf_16_on_standard_input():
    status, printed = check("-", "-o", "json", stdin=MANIFESTS.encode("utf-16"))

    report = json.loads(printed)
    assert (status, report["checked"], report["denied"], report["skipped"]) == (1, 1, 1, 1)
    assert [(f["severity"], f["file"], f["line"], f["object"]) for f in report["findings"]] == [
        ("denied", "<stdin>", line, "Deployment/web") for line in (15, 16)
    ]


def test_the_workload_examples_pass_without_a_warning():
    assert check("--strict", Path(__file__).parents[2] / "examples" / "workloads")[0] == 0


def test_lists_of_every_sort_are_opened():
    wrong = gpu_pod("wrong", {CORES: 130})
    untyped = {key: wrong[key] for key in ("metadata", "spec")}
    everything = [obj for obj, _ in every_kind({CORES: 130})]

    for document, denied in (
        ({"apiVersion": "v1", "kind": "List", "items": [gpu_pod("right", 1), *everything]}, len(everything)),
        ({"apiVersion": "v1", "kind": "PodList", "items": [untyped]}, 1),
        ([wrong, {"apiVersion": "v1", "kind": "List", "items": [wrong]}], 2),
    ):
        assert json.loads(check("-", "-o", "json", stdin=document)[1])["denied"] == denied


def test_a_folder_is_searched_and_one_unreadable_file_does_not_hide_the_others(tmp_path):
    for name, text in {
        "a.yaml": "a: [",
        "deep/er/b.YML": MANIFESTS,
        "c.json": json.dumps(gpu_pod("fine", 1000)),
        "values.yaml": "replicas: 2",
        "notes.txt": "a: [",
        ".git/d.yaml": "a: [",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    status, printed = check(tmp_path, tmp_path / "missing.yaml")

    assert status == 2
    assert f"{tmp_path}/a.yaml:1: error: " in printed
    assert f"{tmp_path}/missing.yaml: error: cannot read it: No such file" in printed
    assert printed.endswith(
        "2 objects checked: 1 denied, 0 warnings; 1 of other kinds skipped; 2 inputs could not be read\n"
    )


@pytest.mark.parametrize(
    ("text", "says"),
    [("", "there is no Kubernetes object"), ("Error: no such chart", "apiVersion is missing"), ("hello", "expected a")],
)
def test_input_with_no_manifest_does_not_pass(text, says):
    status, printed = check("-", stdin=text)

    assert (status, says in printed) == (2, True)


def test_settings_namespace_and_offered_resources_change_the_answer_as_in_a_cluster(tmp_path):
    settings = tmp_path / "settings.yaml"
    settings.write_text("dialects: [aliyun]\nadmission: {strayVisibleDevices: deny}")
    aliyun = gpu_pod("p", {"aliyun.com/gpu-mem": 4})
    stray = deployment({}, containers=[{"name": "a", "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}])

    assert check("-", stdin=aliyun)[0] == 1
    assert check("-", "--config", settings, stdin=aliyun)[0] == 0
    assert check("-", "--offered", "aliyun.com/gpu-mem", stdin=aliyun)[0] == 0
    assert [check("-", *more, stdin=stray)[0] for more in ([], ["--strict"], ["--config", settings])] == [0, 1, 1]
    assert check("-", "--config", settings, "-n", "kube-system", stdin=stray)[0] == 0
    assert check("-", "--strict", stdin=gpu_pod("whole", {COUNT: 1}))[0] == 0


def test_containers_that_share_an_anchor_are_each_checked():
    pod = gpu_pod("p", initContainers=[{"name": "first", "resources": {"requests": {MEMORY: 4096}}}])
    pod["spec"]["containers"][0]["resources"] = pod["spec"]["initContainers"][0]["resources"]
    text = yaml.safe_dump(pod)

    assert "*id001" in text
    assert check("-", "--strict", stdin=text) == (0, "1 object checked: 0 denied, 0 warnings\n")


def test_a_request_that_would_not_be_read_is_pointed_out():
    misindented = gpu_pod("p", containers=[{"name": "main", "resources": {"limits": None, MEMORY: 1000}}])
    unknown = manifest("example.com/v1", "Server", deployment(1000)["spec"])

    assert f"spec.containers[0].resources[{MEMORY}]: this asks for nothing here" in check("-", stdin=misindented)[1]
    assert "add this kind to the setting admission.workloads" in check("-", stdin=unknown)[1]


@pytest.mark.parametrize("kind", ["deployment", "DEPLOYMENT", " Deployment ", "Deploymnet"])
def test_a_misspelt_kind_is_not_skipped(kind):
    status, printed = check("-", stdin={**deployment(1000), "kind": kind})

    assert (status, "is not a kind; write Deployment" in printed) == (1, True)


@pytest.mark.parametrize("version", ["v1", "app/v1", "extensions/v1beta1"])
def test_a_workload_in_the_wrong_api_group_is_not_skipped(version):
    status, printed = check("-", stdin={**deployment(1000), "apiVersion": version})

    assert (status, "apiVersion: Deployment is not in this API group; write apps/v1" in printed) == (1, True)


def test_kinds_that_only_resemble_a_workload_are_skipped():
    others = [("v1", "Service"), ("v1", "PodTemplate"), ("apps/v1", "ControllerRevision"), ("example.com/v1", "Job")]

    assert check("-", stdin=[manifest(*other, {}) for other in others])[0] == 0


def test_a_request_without_a_limit_is_denied_where_the_api_server_would_refuse_it():
    def asking(name):
        return {"containers": [{"name": "main", "resources": {"requests": {name: 1000}}}]}

    for refused in (deployment({}, **asking(MEMORY)), gpu_pod("p", **asking(COUNT))):
        status, printed = check("-", stdin=refused)
        assert (status, "Kubernetes requires a limit; move it to limits" in printed) == (1, True)
    assert check("-", stdin=gpu_pod("p", **asking(MEMORY)))[0] == 0


def test_a_misindented_count_is_pointed_out_and_a_node_label_is_not():
    misindented = gpu_pod("p", containers=[{"name": "main", "resources": {"limits": None, COUNT: 1}}])

    assert f"resources[{COUNT}]: this asks for nothing here" in check("-", stdin=misindented)[1]
    assert check("-", "--strict", stdin=gpu_pod("p", 1000, nodeSelector={COUNT: "true"}))[0] == 0


@pytest.mark.parametrize(
    ("hard", "says"),
    [
        ({"gpuslice.io/total-memory": "8Gi"}, "replace it with `requests.gpuslice.io/total-memory: 8Gi`"),
        ({"limits.gpuslice.io/total-memory": "8Gi"}, "caps nothing"),
        ({"requests.gpuslice.io/total-memory": 8192}, "this is 8192 bytes"),
    ],
)
def test_a_quota_that_would_not_work_draws_a_warning(hard, says):
    assert says in check("-", stdin=manifest("v1", "ResourceQuota", {"hard": hard}))[1]


def test_workloads_are_weighed_against_the_quotas_of_their_namespace_wherever_those_stand():
    objects = [
        gpu_pod("large", 9000),
        gpu_pod("elsewhere", 9000, namespace="other"),
        deployment(3000, "many", replicas=3),
        deployment({"nvidia.com/gpumem-percentage": 50}, "of-an-unknown-card"),
        deployment({MEMORY: 1000, CORES: 60}, "busy"),
        quota({f"limits.{CORES}": 50, "requests.gpuslice.io/total-memory": "8Gi"}),
    ]

    status, printed = check("-", stdin={"apiVersion": "v1", "kind": "List", "items": objects})

    large, many, busy, summary = printed.splitlines()
    assert "Pod/large" in large and "9000 MiB" in large and "8192 MiB, so Kubernetes refuses it;" in large
    assert "Deployment/many" in many and "at most 2 of its 3 pods" in many
    assert "Deployment/busy" in busy and "60 cores" in busy and "so it will not be placed" in busy
    assert (status, summary) == (0, "6 objects checked: 0 denied, 3 warnings")


def test_a_manifest_cannot_control_the_terminal():
    _, printed = check("-", stdin=gpu_pod("\x1b]0;title\x07\n[red]", {CORES: 130}))

    assert "Pod/\\x1b]0;title\\x07\\n[red]" in printed


def test_what_no_declared_pool_could_hold_draws_a_warning(tmp_path):
    config = tmp_path / "settings.yaml"
    config.write_text(yaml.safe_dump({"pools": [pool("t4")]}))

    assert check("-", "--config", config, "--strict", stdin=gpu_pod("p", 16000))[0] == 0
    status, printed = check("-", "--config", config, stdin=gpu_pod("p", 16001))

    assert status == 0 and ": warning: " in printed and "write at most 16000" in printed
    assert "Pools considered: t4, and no node outside them" in printed

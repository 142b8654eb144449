"""Checks and previews of workloads, and the examples, with real kubectl."""

import json
import re
from pathlib import Path

import pytest

from gpuslice.core import names
from gpuslice.kube.errors import Refused
from gpuslice.kube.paths import node_path
from tests.builders import MEMORY
from tests.cluster import container, gpu_pod, metric, wait_for
from tests.webhook.objects import ARGO, deployment, every_kind, manifest

pytestmark = pytest.mark.usefixtures("custom_kinds")

EXAMPLES = Path(__file__).parents[3] / "examples" / "workloads"
# File -> what its preview says on an empty cluster, and the pods that Kubernetes' own controllers make of it.
EXPECTED = {
    "deployment.yaml": ("3 of 3 replicas fit now.*container server.*taking 4096 of 15360 MiB free", 3),
    "job.yaml": ("2 of 2 replicas fit now.*container evaluate.*taking 3840 of 15360 MiB free", 2),
    "knative-service.yaml": ("2 of 2 replicas fit now.*container server.*taking 3072 of 15360 MiB free", 0),
    "inference-service.yaml": ("would run on node small, container model.*taking 6144 of 15360 MiB free", 0),
    "quota.yaml": ("^$", 0),
}


def preview(cluster, obj):
    return cluster.kubectl("apply", "--dry-run=server", "-f-", stdin=obj).stderr


def test_every_kind_is_checked_and_none_is_changed(cluster):
    for obj, paths in every_kind(999_999):
        with pytest.raises(Refused) as denial:
            cluster.create(obj, dry_run=True)
        named = re.findall(r"(\S+)\.resources(?:PerNode)?\.limits\S+ 999999 MiB can never", str(denial.value))
        assert sorted(named) == sorted(paths)

    for obj, _ in every_kind(1000):
        admitted = json.dumps(cluster.create(obj, dry_run=True)["spec"])
        assert MEMORY in admitted
        assert "gpuslice" not in admitted


def test_a_kind_from_the_settings_is_previewed_stage_by_stage(cluster):
    stages = [{"copies": copies, "pod": {"spec": {"containers": [container("main", 8000)]}}} for copies in (2, 5)]

    said = preview(cluster, manifest("example.com/v1", "Pipeline", {"stages": stages}))

    assert "spec.stages[0].pod.spec: 2 of 2 replicas fit now" in said
    assert "spec.stages[1].pod.spec: 2 of 5 replicas fit now" in said


def test_a_controllers_updates_of_a_workflow_do_not_call_the_webhook_and_a_users_do(cluster, match_conditions):
    def spec(limits):
        return {"templates": [{"name": "train", "container": container("", limits)}]}

    def calls():
        lines = cluster.kubectl("get", "--raw", "/metrics").stdout.splitlines()
        counts = (line for line in lines if line.startswith("apiserver_admission_webhook_request_total"))
        return sum(float(line.split()[-1]) for line in counts if '"workloads.' in line and "UPDATE" in line)

    path, before = cluster.api.path_of(cluster.create(manifest(ARGO, "Workflow", spec(1000)))), calls()

    for phase in ("Running", "Succeeded"):
        cluster.api.patch(path, {"metadata": {"labels": {"phase": phase}}, "status": {"phase": phase}})
    assert calls() == before or not match_conditions

    with pytest.raises(Refused, match=r"spec.templates\[0\].container.resources.limits.* can never fit"):
        cluster.api.patch(path, {"spec": spec(999_999)})
    assert calls() > before
    annotated = cluster.kubectl("annotate", "workflow", "sample", f"{names.POLICY}=spread").stderr
    assert "pods do not inherit it; move it to spec.templates[0].metadata.annotations" in annotated
    cluster.api.delete(path)


@pytest.mark.parametrize("example", sorted(EXAMPLES.iterdir()), ids=lambda file: file.name)
def test_an_example_is_previewed_and_can_be_applied_twice(cluster, example):
    says, pods = EXPECTED[example.name]

    said = cluster.kubectl("apply", "--dry-run=server", "-f", example).stderr
    assert re.search(says, said, re.DOTALL), said
    assert not cluster.pods()

    for _ in range(2):
        assert cluster.kubectl("apply", "-f", example).stderr == ""
    wait_for(lambda: len(cluster.placed()) == pods, f"{pods} pods to be placed")


def test_the_demos_examples_can_be_applied_twice(cluster):
    cluster.kubectl("apply", "-f", EXAMPLES.parent)
    wait_for(cluster.placed, "a pod to be placed")

    again = cluster.kubectl("apply", "-f", EXAMPLES.parent)

    assert len(again.stdout.splitlines()) >= len(list(EXAMPLES.parent.glob("*.yaml"))) > 0


def test_a_preview_names_the_card_that_the_pod_then_gets_and_reserves_and_writes_nothing(cluster):
    cluster.create(gpu_pod("tenant", 10000))
    cluster.wait_running("tenant")
    replica, position = cluster.sandbox.replicas[0], cluster.plane.audit_position()

    said = {preview(cluster, gpu_pod("large", 15000)) for _ in range(2)}
    preview(cluster, deployment(5000, replicas=10))

    (text,) = said
    assert metric(replica, "gpuslice_card_memory_granted_bytes") == 10000 * 2**20
    writes = cluster.plane.writes_since(position, cluster.sandbox.install.allocator_user)
    assert not [write for write in writes if write["objectRef"]["resource"] not in ("leases", "events")]
    cluster.create(gpu_pod("large", 15000))
    (grant,) = cluster.wait_placed("large").containers["main"]
    assert re.search(rf"would run on node small, .*{grant.uuid}\), taking 15000 of 15360 MiB free", text)

    assert "would wait: needs 6000 MiB, most free on one card is 5360 MiB" in preview(cluster, gpu_pod("late", 6000))


def test_a_preview_honours_taints_selectors_affinity_and_cordons_and_says_what_it_left_out(cluster):
    tolerant = {"tolerations": [{"key": "reserved", "operator": "Exists"}]}
    on_large = {"nodeSelector": {"kubernetes.io/hostname": "large"}}
    not_small = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["small"]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [not_small]}}}
    claim = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]

    assert re.search("would wait.*taint", preview(cluster, gpu_pod("p", 1000, **on_large)))
    assert "would run on node large" in preview(cluster, gpu_pod("p", 1000, affinity=affinity, **tolerant))
    assert "would run on node large" in preview(cluster, deployment(1000, nodeName="large", **tolerant))
    assert "not considered: volumes" in preview(cluster, gpu_pod("p", 1000, volumes=claim))

    cluster.api.patch(node_path("small"), {"spec": {"unschedulable": True}})
    wait_for(lambda: re.search("would wait.*cordon", preview(cluster, gpu_pod("p", 1000))), "the cordon to be seen")


def test_a_workload_whose_card_has_left_can_still_be_scaled_edited_and_deleted(cluster):
    workload = deployment(40000, replicas=2)
    workload["metadata"]["finalizers"] = ["example.com/hold"]
    path = cluster.api.path_of(cluster.create(workload))
    cluster.api.patch(node_path("large"), {"metadata": {"annotations": {names.INVENTORY: None}}})
    probe = gpu_pod("probe", 40000)
    wait_for(lambda: cluster.kubectl("create", "--dry-run=server", "-f-", stdin=probe, check=False).returncode, "that")

    cluster.api.patch(path, {"spec": {"replicas": 1}})
    assert "This update is allowed" in cluster.kubectl("set", "image", "deployment/sample", "main=next").stderr
    with pytest.raises(Refused, match="41000 MiB can never fit"):
        cluster.api.patch(path, {"spec": deployment(41000)["spec"]})
    cluster.api.delete(path)
    cluster.api.patch(path, {"metadata": {"finalizers": None}})

    wait_for(lambda: not cluster.api.find(path), "the Deployment to go")

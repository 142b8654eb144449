"""Objects that lack fields, or hold nulls, get Kubernetes' own answer and break no match condition of any hook."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpuslice.kube.errors import KubeError, Refused
from gpuslice.kube.paths import object_path, pod_path
from tests.cluster import container, gpu_pod
from tests.webhook.objects import manifest

SHARE = container("gpu", 1000)
NO_CONTAINERS = [None, {}, {"containers": None}, {"containers": []}, {"containers": None, "initContainers": [SHARE]}]
NULLS = {"initContainers": None, "schedulerName": None, "tolerations": None}
HOLLOW = [{"env": None}, {"resources": None}, {"resources": {"limits": None, "requests": None}}]


@pytest.fixture(autouse=True)
def _no_condition_fails(cluster):
    """A hook that fails open would hide a broken condition, but the API server counts those."""

    def failures():
        lines = cluster.kubectl("get", "--raw=/metrics").stdout.splitlines()
        errors = [line for line in lines if line.startswith("apiserver_admission_match_condition_evaluation_errors")]
        return [sample for family in text_string_to_metric_families("\n".join(errors)) for sample in family.samples]

    before = failures()
    yield
    assert failures() == before


def refusal(cluster, obj):
    with pytest.raises(Refused) as refused:
        cluster.create(obj, dry_run=True)
    assert "webhook" not in str(refused.value)
    return str(refused.value)


def test_kubernetes_itself_refuses_what_has_no_containers(cluster):
    for spec in NO_CONTAINERS:
        template = {"metadata": {"labels": {"app": "a"}}, "spec": spec}
        apps = {"selector": {"matchLabels": {"app": "a"}}, "template": template}
        for obj in (
            manifest("v1", "Pod", spec),
            manifest("apps/v1", "Deployment", apps),
            manifest("batch/v1", "CronJob", {"schedule": "@daily", "jobTemplate": {"spec": {"template": template}}}),
        ):
            assert "spec.containers: Required value" in refusal(cluster, obj)
    assert "spec.template: Required value" in refusal(cluster, manifest("v1", "ReplicationController", {}))
    for beside in ([], [SHARE]):
        assert "containers[0].name: Required value" in refusal(cluster, gpu_pod("p", containers=[None, *beside]))


def test_nulls_where_kubernetes_allows_them_are_admitted(cluster):
    for hollow in HOLLOW:
        for beside, scheduler in (([], "default-scheduler"), ([SHARE], "gpuslice")):
            spec = {"containers": [{**container("main"), **hollow}, *beside], **NULLS}
            pod = manifest("v1", "Pod", spec, annotations=None, labels=None)
            assert cluster.create(pod, dry_run=True)["spec"]["schedulerName"] == scheduler


def test_so_are_updates_and_bindings_with_nothing_in_them(cluster):
    cluster.create(gpu_pod("plain", schedulerName="nobody"))
    path = pod_path("default", "plain")

    cluster.api.patch(path, {"metadata": {"annotations": None, "labels": {"a": "b"}}})
    cluster.api.patch(f"{path}/ephemeralcontainers", {"spec": {"ephemeralContainers": None}})
    with pytest.raises(KubeError, match=r"target\.name: Required value"):
        cluster.api.create(object_path("v1", "bindings", namespace="default"), {"metadata": {"name": "plain"}})

"""What kubectl is told of quotas, and that Kubernetes does with each key what the warning says."""

import shlex

import pytest

from gpuslice.core import names
from gpuslice.core.native_quota import CHARGED
from gpuslice.core.quantity import MIB, parse_quantity
from gpuslice.kube.paths import object_path
from tests.builders import CORES, COUNT, MEMORY, PERCENT
from tests.cli.support import changing, run_json
from tests.cluster import gpu_pod, wait_for
from tests.webhook.objects import deployment, manifest

CAP = f"limits.{MEMORY}"


def applied(cluster, obj, *flags):
    return cluster.kubectl("apply", "-f-", *flags, stdin=obj).stderr.replace("\nWarning: ... ", " ")


def quota(hard, name="gpu", **spec):
    return manifest("v1", "ResourceQuota", {"hard": hard, **spec}, name)


def used(cluster, name="gpu"):
    status = cluster.api.get(object_path("v1", "resourcequotas", name, "default")).get("status", {})
    return {key: parse_quantity(amount) for key, amount in status.get("used", {}).items()}


def test_kubernetes_counts_each_key_as_the_warnings_say(cluster):
    resources = (MEMORY, CORES, COUNT, PERCENT, names.SLOT, names.TOTAL_MEMORY)
    hard = {prefix + name: "1Ti" for name in resources for prefix in ("", "limits.", "requests.")}
    applied(cluster, quota(hard))
    applied(cluster, quota({CHARGED: "1Ti"}, "scoped", scopes=["NotBestEffort"]))
    wait_for(lambda: used(cluster) and used(cluster, "scoped"), "the quotas to be counted")

    for n, limits in enumerate(({MEMORY: 1000, CORES: 10, COUNT: 2}, {MEMORY: "1Gi"}, {PERCENT: 10}, {PERCENT: 100})):
        cluster.create(gpu_pod(f"p{n}", limits))

    counted = {
        f"requests.{MEMORY}": 1000 + 2**30,
        f"requests.{CORES}": 10,
        f"requests.{COUNT}": 2,
        f"requests.{PERCENT}": 110,
        f"requests.{names.SLOT}": 4,
        CHARGED: (2000 + 1024 + 4606 + 46068) * MIB,
    }
    wait_for(lambda: used(cluster) == counted, f"Kubernetes to count {counted}, and no other key")
    assert used(cluster, "scoped") == {CHARGED: 0}


def test_a_wrong_key_is_warned_of_at_every_change_by_a_hook_that_fails_open_and_leaves_out_the_status(cluster):
    assert f"replace it with `{CAP}: 3000`" in applied(cluster, quota({f"requests.{MEMORY}": "3000"}))
    assert f"replace it with `{CAP}: 4000`" in applied(cluster, quota({MEMORY: "4000"}))
    assert applied(cluster, quota({CAP: "4000", "pods": "9"})) == ""

    hooks = cluster.api.get(
        object_path("admissionregistration.k8s.io/v1", "validatingwebhookconfigurations", "gpuslice")
    )
    rules = [(hook, rule) for hook in hooks["webhooks"] for rule in hook["rules"] if "resourcequotas" in str(rule)]
    assert {(hook["failurePolicy"], *rule["resources"]) for hook, rule in rules} == {("Ignore", "resourcequotas")}


def test_a_pod_over_the_cap_is_told_at_apply_and_by_explain_and_runs_once_the_advice_is_taken(cluster):
    cluster.create(gpu_pod("holder", 3000))
    cluster.wait_placed("holder")
    assert "already hold 3000 MiB" in applied(cluster, quota({CAP: "2000"}))
    applied(cluster, quota({CAP: "4000"}))
    numbers = f"ResourceQuota gpu caps {CAP} at 4000 MiB, with 3000 MiB used and 2000 MiB wanted"
    wait_for(lambda: numbers in applied(cluster, gpu_pod("late", 2000), "--dry-run=server"), "the quota to be seen")

    assert "2 of its 3 new pods fit" in applied(cluster, deployment(500, replicas=3), "--dry-run=server")
    assert f"this pod will wait until others of its namespace end: {numbers}" in applied(cluster, gpu_pod("late", 2000))
    cluster.wait_unschedulable("late", saying="ResourceQuota")
    with changing(cluster) as changes:
        for_tenant = run_json(changes.reader("tenant", "default", ["pods"]), "explain", "late")
        report = run_json(cluster.kubeconfig, "explain", "late")

        assert numbers in for_tenant["summary"] and "holder (3000 MiB, 0 cores)" in for_tenant["details"][0]
        assert report["summary"] == f"waits for quota: {numbers}"
        assert (report["details"], report["quota"]["pods"]) == (["It is held by holder (3000 MiB)."], {"holder": 3000})
        assert run_json(cluster.kubeconfig, "status")["waiting"][0]["reason"].startswith(numbers)
        less, raised, _ = report["fixes"]
        assert less.startswith("Ask for at most 1000 MiB")
        cluster.kubectl(*shlex.split(raised.split("`")[1])[1:])
        cluster.wait_placed("late")


@pytest.mark.parametrize("key", [CAP, CHARGED])
def test_a_surge_that_the_quota_blocks_is_foreseen_and_explained(cluster, key):
    def running(image):
        pods = [pod for pod in cluster.placed() if pod["status"]["phase"] == "Running"]
        return [pod["spec"]["containers"][0]["image"] for pod in pods] == [image]

    applied(cluster, quota({key: "5000Mi", "pods": "9"}))
    wait_for(lambda: used(cluster), "the quota to be counted")
    workload = deployment(3000)
    container = workload["spec"]["template"]["spec"]["containers"][0]
    assert applied(cluster, workload) == ""
    wait_for(lambda: running(container["image"]), "the first pod")
    container["image"] = "next"

    said = applied(cluster, workload)

    assert "this rollout will stall" in said and f"caps {key} at 5000 MiB, with 3000 MiB used" in said
    assert "`rollingUpdate: {maxSurge: 0, maxUnavailable: 1}`" in said

    def explained():
        report = run_json(cluster.kubeconfig, "explain", "deploy/sample")
        return report if "maxSurge: 0" in "".join(report["fixes"]) else None

    assert any("sample-" in detail and "3000 MiB)" in detail for detail in wait_for(explained, "the stall")["details"])
    workload["spec"]["strategy"] = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    assert applied(cluster, workload) == ""
    wait_for(lambda: running("next"), "the rollout to finish")

"""Warnings, previews, `explain` and `status` of gangs, held against what the real controllers then do."""

import re
import shlex
from collections import Counter

import pytest
import yaml

from gpuslice.core.gang import COSCHEDULING_GROUP, KUEUE_GROUP, KUEUE_SIZE
from gpuslice.core.pods import is_ready
from gpuslice.kube.paths import pod_path
from tests.builders import MEMORY
from tests.cli.support import run, run_json
from tests.cluster import gpu_pod, wait_for
from tests.webhook.gangs import MIB, gang, job, pod_group, replicated, rolling
from tests.webhook.objects import definition_of, manifest, quota
from tests.webhook.updates.test_updates_on_cluster import preview, send


@pytest.fixture
def cluster(use_cluster):
    """Four cards, each of which holds one member."""
    return use_cluster(nodes=["a=2x16384", "b=2x16384"])


def explained(cluster, name):
    return run_json(cluster.kubeconfig, "explain", name)


def reasons(cluster):
    return {pod["reason"] for pod in run_json(cluster.kubeconfig, "status")["waiting"]}


def versioned(obj, version):
    obj["spec"]["template"]["metadata"]["labels"]["version"] = version
    return obj


def runs(cluster, pods, version):
    def versions():
        return [(pod["metadata"]["labels"]["version"], is_ready(pod)) for pod in cluster.pods()]

    wait_for(lambda: versions() == [(version, True)] * pods, f"{pods} pods of version {version} to run")


def refused(cluster, pods, saying, selector=""):
    """Waits until exactly that many pods have no node, and the allocator has refused each with these words."""

    def waiting():
        found = [pod["metadata"]["name"] for pod in cluster.pods(selector=selector) if not pod["spec"].get("nodeName")]
        return found if len(found) == pods else None

    for name in wait_for(waiting, f"{pods} pods to wait"):
        cluster.wait_unschedulable(name, saying=saying)


def with_quota(cluster, hard):
    made = quota(hard)
    del made["metadata"]["uid"]
    cluster.create(made)
    wait_for(lambda: cluster.api.get(cluster.api.path_of(made)).get("status"), "the quota to be counted")


def test_a_gang_goes_where_its_preview_says_and_a_second_waits_whole(cluster):
    first, second = job(gang(3), 3, name="first"), job(gang(3), 3, name="second")

    places = {node: int(pods) for pods, node in re.findall(r"(\d) on (\w)\b", preview(cluster, first))}
    assert send(cluster, first) == ""
    wait_for(lambda: len(cluster.placed()) == 3, "the first gang to be placed")
    assert Counter(pod["spec"]["nodeName"] for pod in cluster.placed()) == places
    assert {"size": 3, "bound": 3, "missing": 0}.items() <= explained(cluster, "job/first")["gang"].items()

    only_one = "only 1 of 3 members fits, so none will start"
    assert only_one in preview(cluster, second)
    send(cluster, second)
    refused(cluster, 3, "1 of its 3 waiting members would fit")
    report = explained(cluster, "job/second")
    assert report["summary"].startswith(f"waits with its gang: {only_one}")
    assert report["gang"] == {
        "name": "Job/second",
        "convention": "gpuslice",
        "size": 3,
        "members": 3,
        "bound": 0,
        "succeeded": 0,
        "missing": 0,
        "gated": [],
        "unboundWithoutGpu": [],
        "notCreated": 0,
        "fits": False,
        "fitting": 1,
    }
    assert "although" not in run(cluster.kubeconfig, "explain", "job/second").stdout
    (reason,) = reasons(cluster)
    assert reason.startswith(f"gang 'Job/second': {only_one}")


def test_explain_follows_a_job_through_suspension_a_cordon_and_the_loss_of_its_pods(cluster):
    send(cluster, job(gang(3), 3, suspend=True))
    report = explained(cluster, "job/sample")
    assert report["summary"] == "is suspended, so it has no pod"

    cluster.kubectl("cordon", "b")
    try:
        cluster.kubectl(*shlex.split(re.search("`kubectl (.*)`", report["fixes"][0])[1]))
        refused(cluster, 3, "2 of its 3 waiting members would fit")
        assert "Run `kubectl uncordon` on b." in explained(cluster, "job/sample")["fixes"]
    finally:
        cluster.kubectl("uncordon", "b")
    wait_for(lambda: len(cluster.placed()) == 3, "the gang to be placed")

    # The Job controller of 1.25 replaces deleted pods at once.
    if cluster.plane.binaries.minor > 25:
        cluster.kubectl("delete", "pods", "--all")
        wait_for(lambda: cluster.kubectl("get", "job/sample", "-ojsonpath={.status.failed}").stdout == "3", "the count")
        assert explained(cluster, "sample")["summary"].startswith("has no pod now, after 3 failures")


def test_an_ordered_stateful_set_sticks_as_warned_and_explain_gives_the_same_fix(cluster):
    assert "spec.podManagementPolicy: the gang will wait for ever" in send(
        cluster, replicated("StatefulSet", gang(3), 3)
    )
    refused(cluster, 1, "missing 2 of its 3 members")

    report = explained(cluster, "sts/sample")
    assert report["summary"] == "waits for its gang, which is missing 2 of its 3 members"
    assert re.match("In StatefulSet sample, at spec.podManagementPolicy: .* write Parallel", *report["fixes"])
    assert reasons(cluster) == {"gang 'StatefulSet/sample' is missing 2 of its 3 members"}


def test_a_parallel_stateful_set_rolls_unless_the_update_is_what_makes_it_a_gang(cluster):
    def version(name, annotations):
        return versioned(replicated("StatefulSet", annotations, 2, podManagementPolicy="Parallel"), name)

    send(cluster, version("1", {}))
    runs(cluster, 2, "1")
    assert "delete the old pods sample-1, sample-0" in send(cluster, version("2", gang(2)))
    refused(cluster, 1, "missing 1 of its 2 members")
    assert "delete the old pod sample-0" in explained(cluster, "sts/sample")["fixes"][0]
    cluster.kubectl("delete", "pod", "sample-0", "--wait=false")
    runs(cluster, 2, "2")

    assert send(cluster, version("3", gang(2))) == ""
    runs(cluster, 2, "3")


def test_a_rolling_deployment_sticks_as_warned_and_finishes_as_advised(cluster):
    def version(name, strategy):
        return versioned(replicated("Deployment", gang(3), 3, strategy=strategy), name)

    assert "the next update will stall" in send(cluster, version("1", rolling(1, 1)))
    runs(cluster, 3, "1")
    said = send(cluster, version("2", rolling(1, 1)))
    assert "an update creates 2 new pods" in said
    refused(cluster, 2, "missing 1 of its 3 members")
    advice = re.search("write `(.*?)`", said)[1]
    assert advice in explained(cluster, "deploy/sample")["fixes"][0]

    assert send(cluster, version("2", yaml.safe_load(advice))) == ""
    runs(cluster, 3, "2")


def test_explain_tells_apart_the_ways_in_which_members_are_missing(cluster):
    five = gang(5, "g")
    cluster.create(gpu_pod("worker", MIB, annotations=five))
    cluster.create(gpu_pod("placed", annotations=five))
    cluster.create(gpu_pod("launcher", annotations=five, nodeSelector={"no": "node"}))
    gated = cluster.create(gpu_pod("gated", MIB, annotations=five, schedulingGates=[{"name": "example.com/gate"}]))
    cluster.wait_placed("placed")
    # Before 1.27, the API server drops the gate.
    gates = ["gated"] * bool(gated["spec"].get("schedulingGates"))
    cluster.wait_unschedulable("worker", saying=f"missing {2 + len(gates)} of its 5")

    report = explained(cluster, "worker")

    expected = {"members": 4, "bound": 1, "missing": 2 + len(gates), "notCreated": 1, "fits": True}
    assert (expected | {"gated": gates, "unboundWithoutGpu": ["launcher"]}).items() <= report["gang"].items()
    assert len(report["fixes"]) == 2 + len(gates)
    assert "describe pod launcher" in report["fixes"][-1]


def test_the_last_pod_of_a_job_is_not_said_to_wait_for_those_that_have_succeeded(cluster):
    send(cluster, job(gang(2), 2, completions=3))
    wait_for(lambda: sum(map(is_ready, cluster.pods())) == 2, "the gang to run")
    cluster.kubectl("cordon", "a", "b")
    try:
        for pod in cluster.pods():
            cluster.api.patch(
                f"{pod_path('default', pod['metadata']['name'])}/status", {"status": {"phase": "Succeeded"}}
            )
        refused(cluster, 1, "")

        report, said = explained(cluster, "job/sample"), reasons(cluster)
    finally:
        cluster.kubectl("uncordon", "a", "b")

    assert (report["gang"]["succeeded"], report["gang"]["missing"]) == (2, 0)
    assert all("is cordoned" in each for each in (report["summary"], *said))
    wait_for(lambda: len(cluster.placed()) == 3, "the last pod to be placed")


def test_explain_says_that_a_group_with_no_size_is_placed_singly(cluster):
    cluster.create(gpu_pod("p", MIB, labels={COSCHEDULING_GROUP: "lost"}, nodeSelector={"no": "node"}))

    report = explained(cluster, "p")

    assert report["details"][-1].startswith("It names the coscheduling group 'lost', but is placed alone")
    assert report["gang"]["size"] is None

    cluster.create(gpu_pod("q", MIB, labels={KUEUE_GROUP: "h"}, annotations={KUEUE_SIZE: "many"}))
    cluster.wait_placed("q")
    assert f"is placed alone: {KUEUE_SIZE} is not a number" in explained(cluster, "q")["details"][-1]


def test_explain_and_previews_read_the_size_from_a_pod_group(cluster):
    group = pod_group("g", 3)
    cluster.api.apply(definition := definition_of(group))
    try:
        wait_for(lambda: cluster.kubectl("apply", "-f-", stdin=group, check=False).returncode == 0, "the kind")
        send(cluster, job({}, 1, labels={COSCHEDULING_GROUP: "g"}))
        refused(cluster, 1, "missing 2 of its 3 members")

        assert "Gang 'g', from coscheduling, has a size of 3 and 1 member" in explained(cluster, "sample")["details"][0]
        assert reasons(cluster) == {"gang 'g' is missing 2 of its 3 members"}
        assert "all 3 members fit" in preview(cluster, job({}, 2, name="rest", labels={COSCHEDULING_GROUP: "g"}))
    finally:
        cluster.kubectl("delete", "-f-", stdin=definition)


def test_a_quota_on_pods_leaves_the_gang_short_as_warned(cluster):
    with_quota(cluster, {"pods": "2"})
    wait_for(lambda: "admits at most 2" in preview(cluster, job(gang(3), 3)), "the allocator to see the quota")

    assert "pods in ResourceQuota gpu admits at most 2 of them" in send(cluster, job(gang(3), 3))
    refused(cluster, 2, "missing 1 of its 3 members")
    report = explained(cluster, cluster.pods()[0]["metadata"]["name"])
    assert "exceeded quota" in report["details"][-2]
    assert "have the quota raised" in report["fixes"][0]


def test_the_raise_that_explain_gives_is_enough_for_the_whole_gang(cluster):
    cluster.create(gpu_pod("other", MIB))
    cluster.wait_placed("other")
    with_quota(cluster, {f"limits.{MEMORY}": "25000"})
    wait_for(lambda: "ResourceQuota" in preview(cluster, job(gang(2), 2)), "the allocator to see the quota")
    send(cluster, job(gang(2), 2))
    refused(cluster, 2, "over its GPU quota")

    report = explained(cluster, "job/sample")
    assert (report["quota"]["used"], report["quota"]["wanted"]) == (MIB, 2 * MIB)
    assert f"with {MIB} MiB used and {2 * MIB} MiB wanted" in report["summary"]
    cluster.kubectl("patch", "resourcequota", "gpu", "-p", re.search("-p '(.*)'", report["fixes"][0])[1])

    wait_for(lambda: len(cluster.placed()) == 3, "the gang to be placed")


def test_explain_names_the_budget_that_stops_a_gang_from_preempting(cluster):
    cluster.api.apply(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "told"}, "value": 7}
    )
    send(cluster, job(gang(3), 3, name="low", labels={"app": "low"}))
    wait_for(lambda: sum(map(is_ready, cluster.pods())) == 3, "the gang to run")
    spec = {"minAvailable": 2, "selector": {"matchLabels": {"app": "low"}}}
    budget = cluster.create(manifest("policy/v1", "PodDisruptionBudget", spec, "b"))
    wait_for(lambda: cluster.api.get(cluster.api.path_of(budget))["status"]["disruptionsAllowed"], "its count")
    send(cluster, job(gang(2), 2, pod={"priorityClassName": "told"}))
    refused(cluster, 2, "1 of its 2 waiting members would fit")

    assert explained(cluster, "job/sample")["fixes"][0].startswith("Let default/b allow 3 disruptions")

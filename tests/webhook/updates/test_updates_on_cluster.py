"""Each update is previewed and then made, and Kubernetes' own controllers show whether the preview was true."""

import re
import time
from contextlib import suppress

import pytest
import yaml

from gpuslice.core.pods import is_ready
from gpuslice.kube.paths import pod_path
from gpuslice.sandbox.nodes import Node
from gpuslice.sandbox.waiting import SandboxError
from tests.cli.support import run_json
from tests.cluster import container, gpu_pod, wait_for
from tests.webhook.objects import deployment, manifest

STALLS = "this rollout will stall"
SERVER_SIDE = ("--server-side", "--force-conflicts")
SURGE = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}


@pytest.fixture
def cluster(use_cluster):
    return use_cluster(nodes=["gpu=1x20000", Node("cpu")])


def workload(mib, replicas=1, version="1", kind="Deployment", pod=None, **spec):
    obj = deployment(mib, replicas=replicas, terminationGracePeriodSeconds=0, **(pod or {}))
    obj["spec"]["template"]["metadata"]["labels"]["version"] = version
    obj["spec"] |= spec | ({"serviceName": "sample"} if kind == "StatefulSet" else {})
    if kind == "DaemonSet":
        del obj["spec"]["replicas"]
    return obj | {"kind": kind}


def send(cluster, obj, *flags):
    said = cluster.kubectl("apply", *flags, "-f-", stdin=obj).stderr
    return said.replace("\nWarning: ... ", " ")


def preview(cluster, obj, *flags):
    return send(cluster, obj, "--dry-run=server", *flags)


def state(cluster):
    """The versions of the pods, with a question mark for one that does not run."""
    pods = [pod for pod in cluster.pods(selector="app=sample") if pod["status"]["phase"] != "Succeeded"]
    return " ".join(sorted(pod["metadata"]["labels"]["version"] + "?" * (not is_ready(pod)) for pod in pods))


def reaches(cluster, expected):
    """Waits for that state, or for one of those that `|` separates, and sees that it lasts."""
    options = expected.split("|")
    with suppress(SandboxError):
        wait_for(lambda: state(cluster) in options, expected, 30)
    assert state(cluster) in options
    if "?" in expected:
        for pod in cluster.pods():
            if not pod["spec"].get("nodeName"):
                cluster.wait_unschedulable(pod["metadata"]["name"])
        time.sleep(0.3)
        assert state(cluster) in options


def start(cluster, obj, expected):
    send(cluster, obj)
    reaches(cluster, expected)


def advised(said):
    return yaml.safe_load(re.search("write `(.*?)`", said)[1])


def explanation(cluster, name):
    return run_json(cluster.kubeconfig, "explain", name)


def test_scaling_counts_the_pods_that_are_placed(cluster):
    start(cluster, workload(6000, 2), "1 1")

    assert "3 of 3 replicas fit now, counting 2 already placed" in preview(cluster, workload(6000, 3))
    assert "3 of 4 replicas fit now, counting 2 already placed; the next would" in preview(cluster, workload(6000, 4))
    for unchanged_or_fewer in (2, 1, 0):
        said = preview(cluster, workload(6000, unchanged_or_fewer), *SERVER_SIDE)
        assert "nothing to wait for" in said
        assert "would wait" not in said
    if int(cluster.api.get("/version")["minor"]) >= 30:
        scaling = ("scale", "deployment/sample", "--replicas=4")
        assert "3 of 4 replicas fit now" in cluster.kubectl(*scaling, "--dry-run=server").stderr
        assert cluster.kubectl(*scaling).stderr == ""

    start(cluster, workload(6000, 4), "1 1 1 1?")
    assert "3 of 4 replicas fit now, counting 3" in preview(cluster, workload(6000, 4), *SERVER_SIDE)
    assert "nothing to wait for" in preview(cluster, workload(6000, 3))
    start(cluster, workload(6000, 3), "1 1 1")


def test_a_rollout_that_stalls_is_foretold_and_explained_and_the_advice_ends_it(cluster):
    start(cluster, workload(14000), "1")
    update = workload(14000, version="2")

    assert STALLS in preview(cluster, update)
    said = send(cluster, update)
    assert re.search(f"spec.strategy: {STALLS}.*maxSurge: 0.*Recreate", said)
    reaches(cluster, "1 2?")

    fixes = explanation(cluster, "deployment/sample")["fixes"]
    assert advised(fixes[0]) == advised(said)
    assert not [fix for fix in fixes if "Wait" in fix or "Write at most" in fix]
    cluster.kubectl("rollout", "pause", "deployment/sample")
    assert STALLS in cluster.kubectl("rollout", "resume", "deployment/sample").stderr
    assert STALLS in preview(cluster, update, *SERVER_SIDE)
    assert "nothing to wait for" in preview(cluster, workload(14000)), "going back needs no room"

    update["spec"]["strategy"] = advised(said)
    assert "it fits as its 1 old pod goes" in preview(cluster, update)
    start(cluster, update, "2")


def test_recreate_frees_the_old_pods_first(cluster):
    start(cluster, workload(14000), "1")
    update = workload(14000, version="2", strategy={"type": "Recreate"})

    said = preview(cluster, update)

    assert "it fits as its 1 old pod goes" in said
    assert "wait" not in said
    assert send(cluster, update) == ""
    reaches(cluster, "2")


@pytest.mark.parametrize(
    ("before", "after", "stalls_at"),
    [
        ((6000, 2), (6000, 2), None),
        ((5000, 4), (5000, 4), None),
        ((6000, 3), (6000, 2), None),
        ((6000, 3), (6000, 3), "1 1 1 2?"),
        # The controller adds old pods first, so the card fills, whichever pods the scheduler sees first.
        ((6000, 1), (6000, 3), "1 1 1 2?|1 1 2 2?|1 2 2 2?"),
        ((5000, 2), (9000, 2), "1 2 2?"),
    ],
)
def test_a_rolling_update_finishes_exactly_when_the_preview_says(cluster, before, after, stalls_at):
    start(cluster, workload(*before), " ".join("1" * before[1]))
    update = workload(*after, version="2")

    said = preview(cluster, update)
    send(cluster, update)

    assert (STALLS in said) == bool(stalls_at), said
    if stalls_at:
        reaches(cluster, stalls_at)
        update["spec"]["strategy"] = advised(said)
        assert STALLS not in preview(cluster, update)
        send(cluster, update)
    reaches(cluster, " ".join("2" * after[1]))


def test_pods_of_another_workload_with_the_same_labels_are_not_counted(cluster):
    other = workload(14000)
    other["metadata"]["name"] = "other"
    start(cluster, other, "1")
    send(cluster, workload(14000, 0, version="2"))

    assert "would wait" in preview(cluster, workload(14000, 1, version="3", strategy={"type": "Recreate"}))


def test_a_stateful_set_is_replaced_in_place_but_not_past_a_pod_that_waits(cluster):
    start(cluster, workload(14000, kind="StatefulSet"), "1")
    too_large = workload(19000, version="2", kind="StatefulSet")
    assert "it fits as its 1 old pod goes" in preview(cluster, too_large)
    assert "keep the old template" in preview(
        cluster, workload(19000, 1, "2", "StatefulSet", updateStrategy={"type": "OnDelete", "rollingUpdate": None})
    )
    cluster.create(gpu_pod("neighbour", 2000))
    cluster.wait_running("neighbour")
    assert "would wait: needs 19000 MiB, most free on one card is 18000 MiB" in preview(cluster, too_large)
    start(cluster, too_large, "2?")

    said = send(cluster, workload(14000, version="3", kind="StatefulSet"))

    assert re.search(f"{STALLS}.*delete the old pod sample-0", said)
    reaches(cluster, "2?")
    wait_for(lambda: "delete the old pod sample-0" in explanation(cluster, "sample-0")["fixes"][0], "the advice")
    cluster.api.delete(pod_path("default", "sample-0"))
    reaches(cluster, "3")


def test_a_daemon_set_is_previewed_node_by_node(cluster):
    def daemons(version, **spec):
        return workload(14000, version=version, kind="DaemonSet", **spec)

    said = preview(cluster, daemons("1"))
    assert "it fits on 1 of 2 nodes" in said
    assert "on cpu it would wait: the node offers no GPU" in said
    start(cluster, daemons("1"), "1 1?")
    assert "made it for cpu, which offers no GPU" in explanation(cluster, "daemonset/sample")["summary"]

    said = send(cluster, daemons("2"))
    assert f"{STALLS}: the pods that wait on cpu use up maxUnavailable" in said
    # Until a fix in 1.31, which later patches of 1.30 also have, the first step ignored old pods that wait.
    reaches(cluster, "1 2?" if int(cluster.api.get("/version")["minor"]) >= 31 else "1 2?|2 2?")
    start(cluster, daemons("2", updateStrategy=advised(said)), "2 2?")

    on_gpu = {"nodeSelector": {"kubernetes.io/hostname": "gpu"}}
    said = send(cluster, daemons("3", pod=on_gpu, updateStrategy=SURGE))
    assert f"{STALLS}: the old pod stays on gpu" in said
    reaches(cluster, "2 3?")
    start(cluster, daemons("3", pod=on_gpu, updateStrategy=advised(said)), "3")
    assert "nothing to wait for" in preview(cluster, daemons("3", pod=on_gpu, updateStrategy=SURGE))


def test_a_replica_set_keeps_its_pods_when_its_template_changes(cluster):
    start(cluster, workload(14000, kind="ReplicaSet"), "1")
    update = workload(4000, 3, version="2", kind="ReplicaSet")

    said = preview(cluster, update)

    assert "2 of 3 replicas fit now, counting 1 already placed" in said
    assert "keep the old template" in said
    start(cluster, update, "1 2 2?")


def test_a_job_needs_room_only_for_the_pods_that_it_has_yet_to_run(cluster):
    def job(parallelism):
        spec = {"containers": [container("main", 8000)], "restartPolicy": "Never"}
        template = {"metadata": {"labels": {"app": "sample", "version": "1"}}, "spec": spec}
        return manifest("batch/v1", "Job", {"parallelism": parallelism, "completions": 3, "template": template})

    start(cluster, job(1), "1")
    assert "2 of 3 replicas fit now, counting 1 already placed" in preview(cluster, job(9))

    (first,) = cluster.pods()
    cluster.api.patch(pod_path("default", first["metadata"]["name"]) + "/status", {"status": {"phase": "Succeeded"}})
    wait_for(lambda: "2 of 2 replicas fit now, counting 1" in preview(cluster, job(9)), "the success to be counted")
    start(cluster, job(9), "1 1")

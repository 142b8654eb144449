from contextlib import nullcontext

import pytest

from gpuslice.core import names
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import node_path, pod_path
from gpuslice.sandbox.nodes import Node
from tests.cluster import gpu_pod, wait_for


def test_a_gpu_pod_is_admitted_placed_and_marked_running(cluster):
    cluster.create(gpu_pod("share", 4096))
    allocation = cluster.wait_placed("share")
    assert allocation.containers["main"][0].memory_mib == 4096
    assert cluster.wait_running("share")["spec"]["schedulerName"] == "gpuslice"
    cluster.assert_not_overbooked()
    cluster.delete("share")


def test_a_deleted_pod_that_a_finalizer_keeps_ends_as_under_kubelet(cluster):
    kept = gpu_pod("kept", 4096, terminationGracePeriodSeconds=30)
    kept["metadata"]["finalizers"] = ["example.com/hold"]
    cluster.create(kept)
    cluster.wait_running("kept")
    cluster.api.delete(pod_path("default", "kept"))
    cluster.wait_pod("kept", lambda pod: pod["status"]["phase"] == "Failed", "end")


def test_a_plain_pod_is_placed_by_the_default_scheduler(cluster):
    cluster.create(gpu_pod("plain"))
    assert cluster.wait_running("plain")["spec"]["schedulerName"] == "default-scheduler"


def test_pods_on_another_node_are_left_alone_and_that_node_stays(use_cluster):
    cluster = use_cluster()
    cluster.create(Node("theirs").manifest() | {"metadata": {"name": "theirs"}})
    try:
        cluster.create(gpu_pod("on-theirs", nodeName="theirs"))
        cluster.create(gpu_pod("on-ours", nodeName="gpu-1"))
        cluster.wait_running("on-ours")
        assert cluster.pod("on-theirs")["status"]["phase"] == "Pending"
        use_cluster()
        assert cluster.api.find(node_path("theirs"))
    finally:
        cluster.api.delete(node_path("theirs"))


def test_the_same_setup_keeps_its_processes_and_an_edit_is_undone(use_cluster):
    cluster = use_cluster()
    pid = cluster.sandbox.replicas[0].serve.pid
    assert use_cluster().sandbox.replicas[0].serve.pid == pid

    role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/gpuslice-scheduler"
    cluster.api.patch(role, {"rules": []})
    cluster.api.patch(node_path("gpu-1"), {"metadata": {"annotations": {names.INVENTORY: None}}})
    use_cluster()
    assert cluster.api.get(role)["rules"]
    assert names.INVENTORY in cluster.api.get(node_path("gpu-1"))["metadata"]["annotations"]


def test_kube_scheduler_ends_with_serve_and_comes_back_with_it(cluster):
    replica = cluster.sandbox.replicas[0]
    replica.serve.kill()
    wait_for(lambda: not replica.scheduler.running, "kube-scheduler to end")
    with (
        pytest.raises(KubeError, match="failed calling webhook")
        if cluster.plane.binaries.minor >= 30
        else nullcontext()
    ):
        cluster.create(gpu_pod("during", 1024), dry_run=True)
    replica.serve.start()
    cluster.sandbox.wait_until_ready()
    cluster.create(gpu_pod("after", 1024))
    assert cluster.wait_placed("after")


def test_two_replicas_are_told_apart_and_the_hooks_follow_the_one_left(use_cluster):
    cluster = use_cluster(replicas=2)
    first = cluster.sandbox.leader()
    first.stop()
    cluster.sandbox.wait_until_ready()
    assert cluster.sandbox.leader() not in (first, None)
    cluster.create(gpu_pod("after", 1024))
    assert cluster.wait_placed("after")

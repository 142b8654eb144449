"""What kubectl prints is followed, against a real API server and scheduler, until the pod has a card."""

import re

import pytest

from gpuslice.core import names
from gpuslice.core.errors import Finding
from gpuslice.sandbox.nodes import Node, as_nodes
from tests.builders import COUNT, MEMORY
from tests.cli.support import run_json
from tests.cluster import gpu_pod, wait_for
from tests.webhook.advice.editing import Case
from tests.webhook.advice.following import follow
from tests.webhook.objects import deployment

SETTINGS = {"dialects": ["hami", "aliyun"], "ignoredSchedulers": ["old-user-scheduler"]}
POOL = [
    Node("pool", as_nodes(["pool=1x16384"])[0].cards, taints=[{"key": COUNT, "value": "a", "effect": "NoSchedule"}])
]
TOLERATING = {"tolerations": [{"key": COUNT, "operator": "Exists"}]}
WITH_COUNT = {COUNT: 1, MEMORY: 1000}


def applied(cluster, obj, *flags):
    """What kubectl says, with long warnings in one piece."""
    return cluster.kubectl("apply", "-f-", *flags, stdin=obj, check=False).stderr.replace("\nWarning: ... ", " ")


def followed(obj, said, settings=SETTINGS):
    findings = [Finding(*found) for found in re.findall(r"(?:^| )(spec\.\S+): (.*)", said, re.MULTILINE)]
    assert findings, said
    changed = follow(Case(obj, settings), findings, 0).obj
    return {**changed, "metadata": {**changed["metadata"], "name": "followed"}}


@pytest.mark.parametrize(
    ("pod", "says"),
    [
        (gpu_pod("p", {"aliyun.com/gpu-mem": 2, "aliyun.com/gpu-count": 1}, **TOLERATING), "denied"),
        (gpu_pod("p", 2048, schedulerName="hub-user-scheduler", **TOLERATING), "denied"),
        (gpu_pod("p", 2048, schedulerName="old-user-scheduler", **TOLERATING), "gets no card"),
        (gpu_pod("p", {COUNT: 1, MEMORY: 2048}), "taints keep the pod off"),
    ],
    ids=["a count in Aliyun's dialect", "JupyterHub", "an ignored scheduler", "a count that brings no toleration"],
)
def test_the_pod_gets_its_card(use_cluster, pod, says):
    cluster = use_cluster(SETTINGS, POOL)

    said = applied(cluster, pod)

    assert says in said
    assert applied(cluster, followed(pod, said)) == ""
    assert cluster.wait_placed("followed").containers["main"][0].memory_mib == 2048


def test_a_template_is_warned_once_a_pod_has_shown_that_a_count_brings_no_toleration(use_cluster):
    cluster = use_cluster(SETTINGS, POOL)
    cluster.create(gpu_pod("seen", 1000))

    wait_for(lambda: "taints keep" in applied(cluster, deployment(WITH_COUNT), "--dry-run=server"), "the warning")


def test_after_a_rename_explain_speaks_of_the_manifest(use_cluster):
    cluster = use_cluster(SETTINGS, POOL)
    pod = gpu_pod("stranded", 2048, nodeSelector={"pool": "later"}, **TOLERATING)
    cluster.create(pod)
    renamed = {"schedulerName": "shares", "dialects": [{"base": "hami", "memory": "lab.example/vram"}]}
    cluster.sandbox.configure(renamed, [Node("later", POOL[0].cards, labels={"pool": "later"})])

    said = "\n".join(run_json(cluster.kubeconfig, "explain", "stranded")["fixes"])

    assert names.PREFIX not in said
    assert "remove" not in said
    assert applied(cluster, followed(pod, said, renamed)) == ""
    cluster.wait_placed("followed")


def test_where_a_count_brings_the_toleration_only_memory_alone_is_told_to_add_it(open_cluster):
    with open_cluster(
        None, POOL, api_server_flags=["--enable-admission-plugins=ExtendedResourceToleration"]
    ) as cluster:

        def preview():
            return applied(cluster, deployment(WITH_COUNT), "--dry-run=server")

        assert "would run on node pool" in preview()
        assert applied(cluster, gpu_pod("counted", WITH_COUNT)) == ""
        cluster.wait_placed("counted")
        wait_for(lambda: "oleration" not in preview(), "the plugin to be seen")
        assert "would run on node pool" in preview()

        assert "taints keep the pod off" in applied(cluster, gpu_pod("bare", 1000))
        cluster.wait_unschedulable("bare", saying="taint")
        template = deployment(1000)
        assert applied(cluster, followed(template, applied(cluster, template))) == ""
        wait_for(lambda: cluster.placed(selector="app=sample"), "the Deployment's pod to be placed")

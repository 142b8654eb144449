"""What `gpuslice plan` answers, on clusters made of objects."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest

from allocator.capacity import trial
from allocator.preemption.budgets import Budget
from gpuslice.cli.manifest_files import read_manifests
from gpuslice.cli.plan.applying import LAST_APPLIED, as_applied
from gpuslice.cli.plan.command import exit_status
from gpuslice.cli.plan.display import show
from gpuslice.cli.plan.nodes import check_drained
from gpuslice.core import names
from gpuslice.core.allocation import Grant
from gpuslice.core.errors import GpusliceError
from tests.builders import CORES, COUNT, MEMORY, PERCENT, info_of, node, pod, tenant
from tests.cli.plan.worlds import (
    CARD,
    answer,
    cluster_of,
    counts,
    deployment,
    gang,
    owned,
    quota,
    reason,
    template,
    waiting,
)
from tests.cli.support import run
from tests.cluster import gpu_pod

TWO_CARDS = node("a", CARD, CARD)
TAINT = {"key": "team", "value": "ml", "effect": "NoSchedule"}
POOL = {"name": "big", "nodeSelector": {"pool": "big"}, "gpus": 2, "model": "A100", "memoryMiB": 40960}
POOL |= {"cpu": "8", "memory": "64Gi", "maxNodes": 3}


def test_manifests_fit_together_and_in_their_order():
    first, second = deployment("first", 10000, 2), deployment("second", 6000, 3)
    assert counts(answer(cluster_of(TWO_CARDS), second)) == [(3, 3, 1)]
    report = answer(cluster_of(TWO_CARDS), first, second)
    assert (report["fits"], counts(report)) == (False, [(2, 2, 0), (3, 2, None)])
    assert reason(report, 1) == "needs 6000 MiB, most free on one card is 384 MiB"


def test_pods_that_wait_go_first_by_priority_and_then_age():
    pods = waiting("old", 9000), waiting("young", 9000, 1), waiting("urgent", 9000, 2, priority=5)
    gated = waiting("gated", 100, schedulingGates=[{"name": "x"}])
    report = answer(cluster_of(TWO_CARDS, *pods, gated), deployment("web", 8000))
    assert [(each["name"], each["node"]) for each in report["waiting"]] == [
        ("urgent", "a"),
        ("old", "a"),
        ("young", None),
    ]
    assert counts(report) == [(1, 0, None)]


@pytest.mark.parametrize(
    ("limits", "spec", "fitting", "why"),
    [
        ({MEMORY: 1000, "cpu": "30"}, {}, 2, "needs 30000m CPU, most free beside GPU room is 4000m"),
        ({MEMORY: 1000, "memory": "200Gi"}, {}, 1, "needs 204800 MiB of host memory"),
        ({MEMORY: 1000, CORES: 60}, {}, 2, "needs 60 cores, most free on a card with 1000 MiB is 40"),
        (9000, {"nodeSelector": {"zone": "x"}}, 0, "1 GPU node: has the taint team:NoSchedule"),
        (9000, {"tolerations": [TAINT]}, 3, "most free on one card is 7384 MiB"),
        (9000, {"tolerations": [TAINT], "nodeName": "b"}, 1, "most free on one card is 7384 MiB"),
    ],
)
def test_says_with_numbers_what_stops_the_next_pod(limits, spec, fitting, why):
    tainted = node("b", CARD, labels={"zone": "x"}, spec={"taints": [TAINT]})
    report = answer(cluster_of(TWO_CARDS, tainted), deployment("web", limits, 9, **spec))
    assert counts(report) == [(9, fitting, None)] and why in reason(report)


@pytest.mark.parametrize(
    ("hard", "why"),
    [
        ({f"limits.{MEMORY}": "3500"}, "at 3500 MiB, with 3000 MiB used and 1000 MiB wanted"),
        ({f"requests.{names.TOTAL_MEMORY}": "3500Mi"}, "at 3500 MiB, with 3000 MiB used and 1000 MiB wanted, so Kube"),
        ({"requests.cpu": "1600m"}, "caps requests.cpu at 1600m, with 1500m used and 500m wanted"),
        ({"limits.cpu": "1600m"}, "caps limits.cpu at 1600m, with 1500m used and 500m wanted"),
        ({"pods": "3"}, "caps pods at 3, with 3 used and 1 wanted"),
    ],
)
def test_quotas_count_what_runs_and_all_the_manifests(hard, why):
    running, limits = tenant("old", "a-0", 1000), {MEMORY: 1000, "cpu": "500m"}
    running["spec"]["containers"][0]["resources"]["limits"] |= {"cpu": "500m", names.TOTAL_MEMORY: "1000Mi"}
    cluster = cluster_of(TWO_CARDS, running, quota(hard))
    alone = answer(cluster, deployment("one", limits))
    assert alone["workloads"][0]["templates"][0]["more"] == {"pods": 1, "atLeast": False, "byQuota": True}
    report = answer(cluster, deployment("one", limits), deployment("two", limits, 2))
    assert counts(report) == [(1, 1, 0), (2, 1, None)] and why in reason(report, 1)


def test_room_that_is_saved_is_not_offered_until_its_pod_is_placed():
    cluster = cluster_of(node("a", CARD), tenant("t", "a-0", 4000), whole := waiting("whole", CARD))
    ledger = cluster.listing.ledger
    ledger.saved.decide([replace(info_of(whole, ledger), node="a", grants=(Grant("a-0", CARD, 0),))])
    report = answer(cluster, deployment("web", 1000))
    assert counts(report) == [(1, 0, None)] and "saved" in reason(report) and not report["free"]["freeMiB"]
    assert counts(answer(cluster, deployment("web", 1000), add=["a"])) == [(1, 1, 11)]


def test_a_gang_takes_all_its_room_or_none():
    report = answer(cluster_of(TWO_CARDS), gang("train", 9000, 3), deployment("web", CARD, 2))
    assert counts(report) == [(3, 0, None), (2, 2, 0)]
    assert reason(report).startswith("gang 'Job/train' needs 3 pods placed together, and 2 would fit: needs 9000 MiB")
    assert counts(answer(cluster_of(TWO_CARDS), gang("train", 8000, 2, pods=5))) == [(5, 4, None)]
    assert counts(answer(cluster_of(TWO_CARDS, quota({"pods": "2"})), gang("train", 100, 3))) == [(3, 0, None)]


def test_a_gang_gathers_from_waiting_pods_and_several_manifests():
    member = {names.GANG: "g", names.GANG_SIZE: "3"}
    cluster = cluster_of(TWO_CARDS, waiting("first", 4000, annotations=member))
    worker, launcher = gpu_pod("worker", 4000, annotations=member), gpu_pod("launcher", annotations=member)
    assert reason(answer(cluster, worker)) == "gang 'g' is missing 1 of its 3 members"
    report = answer(cluster, worker, launcher)
    assert report["fits"] and report["waiting"][0]["node"] == "a"


def test_each_group_of_a_leader_worker_set_is_a_gang_of_its_own():
    spec = {"replicas": 2, "leaderWorkerTemplate": {"size": 3, "workerTemplate": template("lws", 8000)}}
    workload = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet", "metadata": {"name": "lws"}}
    report = answer(cluster_of(TWO_CARDS, gangsFrom=["LeaderWorkerSet"]), workload | {"spec": spec})
    assert counts(report) == [(6, 3, None)]


def test_a_daemon_set_wants_a_pod_on_each_of_its_nodes():
    cluster = cluster_of(TWO_CARDS, node("b", CARD), tenant("full", "b-0", CARD))
    report = answer(cluster, deployment("agent", 100, None, kind="DaemonSet"))
    assert counts(report) == [(2, 1, None)] and reason(report) == "on b, needs 100 MiB, most free on one card is 0 MiB"


def test_reads_the_example_workloads():
    manifests = [each.value for each in read_manifests([Path("examples/workloads")])]
    report = answer(cluster_of(node("a", *[81920] * 8)), *manifests)
    kinds = [each["object"].partition("/")[0] for each in report["workloads"]]
    assert report["fits"] and kinds == ["Deployment", "InferenceService", "Job", "Service"]


@pytest.mark.parametrize(
    ("manifest", "denial"),
    [
        (deployment("web", 20000), "16384"),
        (deployment("web", {"nvidia.com/gpumemory": 1}), "gpumem"),
        (deployment("web", 100, "three"), "'three' is not a number of pods"),
        (deployment("web", 100, -1), "'-1' is not a number of pods"),
        (deployment("web", {MEMORY: 100, "cpu": "lots"}), "'lots'"),
    ],
)
def test_a_manifest_that_would_be_refused_does_not_fit(manifest, denial):
    report = answer(cluster_of(TWO_CARDS), manifest)
    assert not report["fits"] and denial in report["workloads"][0]["denials"][0]["message"]


def test_names_what_only_kube_scheduler_weighs():
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    report = answer(cluster_of(TWO_CARDS), deployment("web", 100, volumes=volumes), deployment("plain", None))
    assert {"volumes", "the manifests' pods with no share"} < set(report["notConsidered"]) and report["skipped"] == 1
    tainted = node("a", CARD, spec={"taints": [{"key": COUNT, "effect": "NoSchedule"}]})
    report = answer(cluster_of(tainted), deployment("web", {COUNT: 1, MEMORY: 100}))
    assert report["fits"] and "whether the API server runs ExtendedResourceToleration" in report["notConsidered"]


@pytest.mark.parametrize(
    ("limits", "replicas", "strategy", "expected"),
    [
        (12000, 2, None, (2, 2, 0)),
        (12000, None, None, (2, 2, 0)),
        (12000, 3, None, (3, 2, None)),
        (12000, 1, None, (1, 1, 1)),
        (12000, 0, None, (0, 0, 2)),
        (4000, 2, None, (2, 2, 6)),
        (13000, 2, None, (2, 0, None)),
        (13000, 2, {"type": "Recreate"}, (2, 2, 0)),
        (13000, 2, {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}, (2, 2, 0)),
    ],
)
def test_a_workload_that_runs_counts_once(limits, replicas, strategy, expected):
    stored = deployment("web", 12000, 2, dnsPolicy="ClusterFirst")
    cluster = cluster_of(TWO_CARDS, *(owned(tenant(f"web-{n}", f"a-{n}", 12000), "web-1") for n in range(2)))
    report = answer(cluster, deployment("web", limits, replicas, strategy), stored=[stored])
    assert counts(report) == [expected]
    assert ("maxUnavailable: 1" in reason(report)) == (expected == (2, 0, None))


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        (lambda spec: spec["spec"]["containers"][0]["resources"]["limits"].update(memory="1024Mi"), True),
        (lambda spec: spec["spec"]["containers"][0]["resources"]["limits"].update({MEMORY: 4000}), True),
        (lambda spec: spec["spec"]["containers"][0]["resources"]["limits"].pop("memory"), False),
        (lambda spec: spec["spec"]["containers"][0].update(image="other"), False),
        (lambda spec: spec["spec"].pop("nodeSelector"), False),
        (lambda spec: spec["metadata"].pop("annotations"), False),
    ],
)
def test_tells_a_changed_template_from_one_that_only_lacks_defaults(change, is_same):
    extras = {"nodeSelector": {"a": "b"}, "annotations": {names.MIG: "avoid"}}
    manifest = deployment("web", {MEMORY: "4k", "memory": "1Gi"}, initContainers=[{"name": "i"}], **extras)
    stored = deepcopy(manifest) | {"metadata": {"uid": "1"}}
    stored["spec"]["template"]["spec"]["containers"][0]["imagePullPolicy"] = "Always"
    stored["spec"]["template"]["spec"]["initContainers"][0] |= {"imagePullPolicy": "Always", "resources": {}}
    stored["spec"]["template"]["metadata"]["annotations"]["kubectl.kubernetes.io/restartedAt"] = "now"
    change(manifest["spec"]["template"])
    assert (as_applied(manifest, stored)["spec"]["template"] == stored["spec"]["template"]) == is_same


@pytest.mark.parametrize(
    ("mib", "workers", "expected"), [(8000, 2, (2, 2, 2)), (8000, 5, (5, 4, None)), (CARD, 2, (2, 2, 0))]
)
def test_a_custom_kind_that_runs_counts_once(mib, workers, expected):
    def job(mib, workers):
        spec = {"pytorchReplicaSpecs": {"Worker": {"replicas": workers, "template": template("job", mib)}}}
        return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "job"}, "spec": spec}

    pods = [owned(tenant(f"job-{n}", f"a-{n}", 8000), "job", "PyTorchJob") for n in range(2)]
    assert counts(answer(cluster_of(TWO_CARDS, *pods), job(mib, workers), stored=[job(8000, 2)])) == [expected]


def test_what_was_last_applied_tells_a_removed_field_from_a_default():
    stored, manifest = deployment("web", 100, 5, hostIPC=True), deployment("web", 100, None)
    stored["metadata"]["uid"] = "1"
    assert as_applied(manifest, stored)["spec"] == stored["spec"]
    stored["metadata"]["annotations"] = {LAST_APPLIED: json.dumps(stored)}
    assert as_applied(manifest, stored)["spec"] == manifest["spec"]


def test_an_added_node_is_held_against_the_cluster_without_it():
    cluster = cluster_of(node("a", CARD), tenant("t", "a-0", 12000), waiting("next", 9000))
    report = answer(cluster, deployment("web", 4000), deployment("large", 20000), add=["new=2x24576"])
    assert (report["fits"], report["before"]["fits"]) == (True, False)
    assert [each["waiting"][0]["node"] for each in (report["before"], report)] == [None, "new new"]
    assert report["before"]["workloads"][1]["denials"] and "assumed" in report["added"][0]["basis"]
    assert list(cluster.listing.ledger.nodes) == ["a"]


def test_an_added_node_copies_the_node_or_pool_of_its_name():
    taints = {"taints": [TAINT], "unschedulable": True}
    like = node("a", CARD, CARD, labels={"zone": "x"}, spec=taints, allocatable={"cpu": "4"})
    daemon = owned(pod("agent", {"cpu": "1"}, nodeName="a"), kind="DaemonSet")
    cluster, limits = cluster_of(like, daemon, pools=[POOL | {"maxNodes": 1}]), {MEMORY: 9000, "cpu": "1"}
    web = deployment("web", limits, 0, nodeSelector={"zone": "x"}, tolerations=[TAINT])
    assert [counts(answer(cluster, web, add=[each]))[0][2] for each in ("a", "a=8x16384", "a,count=3")] == [2, 3, 6]
    assert counts(answer(cluster, deployment("web", limits, 0), add=["a"])) == [(0, 0, 0)]
    report = answer(cluster, deployment("web", {PERCENT: 50}, 4, nodeSelector={"pool": "big"}), add=["big"])
    assert counts(report) == [(4, 4, 0)] and report["added"][0]["cards"][0] == {"model": "A100", "memoryMiB": 40960}


@pytest.mark.parametrize(
    ("manifest", "nodes", "fits"),
    [
        (deployment("web", 30000, 3), 2, True),
        (gang("train", 30000, 5), 3, True),
        (deployment("web", 30000, 6), 3, False),
        (gang("train", 30000, 6), 1, False),
    ],
)
def test_says_by_how_many_nodes_a_pool_would_grow(manifest, nodes, fits):
    report = answer(cluster_of(node("a", CARD), waiting("next", 30000), pools=[POOL]), manifest)
    assert report["growth"] == [{"pool": "big", "nodes": nodes, "forWaiting": 1, "atLeast": False}]
    assert (report["fitsNow"], report["fits"]) == (False, fits)


def test_a_drain_names_who_is_left_without_a_card():
    pods = [owned(tenant(name, "a-0", mib)) for name, mib in (("small", 4000), ("large", 10000))]
    agent = owned(tenant("agent", "a-1", 100), "agent", "DaemonSet")
    cluster = cluster_of(TWO_CARDS, node("b", CARD), tenant("other", "b-0", 8000), *pods, agent)
    drain = answer(cluster, without=["a"])["drain"]
    assert not drain["possible"] and [(each["name"], each["node"], each["reason"]) for each in drain["pods"]] == [
        ("large", None, "needs 10000 MiB, most free on one card is 4384 MiB"),
        ("small", "b", ""),
    ]
    replaced = answer(cluster, without=["a"], add=["a"])
    assert replaced["fits"] and replaced["drain"]["possible"] and not replaced["before"]["drain"]["possible"]


def test_a_drain_that_depends_on_its_order_points_to_defrag():
    pods = [owned(tenant(f"p{n}", "a-0", mib)) for n, mib in enumerate((3000, 3000, 4000, 4000))]
    cluster = cluster_of(node("a", CARD), node("b", 7000, 7000), *pods)
    drain = answer(cluster, without=["a"])["drain"]
    assert (drain["possible"], drain["fitsInBestOrder"], drain["defragHelps"]) == (False, True, True)


@pytest.mark.parametrize(
    ("budgets", "extra", "blocks", "words"),
    [
        ([0], None, True, "allows 0 disruptions and covers plain, web"),
        ([1], None, False, "allows 1 disruption and covers plain, web, so they go in turn"),
        ([1], owned(tenant("huge", "a-1", CARD, labels={"app": "web"})), True, "of which 1 would not run again"),
        ([5, 5], None, True, "is under several disruption budgets"),
        ([], pod("bare", {}, nodeName="a"), True, "has no controller"),
        ([], owned(pod("job", {}, nodeName="a"), kind="Job"), False, "would lose its work"),
        ([], owned(pod("s", {}, nodeName="a", volumes=[{"name": "v", "emptyDir": {}}])), False, "--delete-emptydir"),
        (
            [],
            owned(pod("m", {}, nodeName="a", annotations={"karpenter.sh/do-not-disrupt": "true"})),
            False,
            "autoscaler",
        ),
    ],
)
def test_says_what_would_hold_a_drain_up(budgets, extra, blocks, words):
    labels = {"app": "web"}
    pods = owned(tenant("web", "a-0", 1000, labels=labels)), owned(pod("plain", {}, nodeName="a", labels=labels))
    budgets = [Budget("default", {"matchLabels": labels}, allowed, False, "pdb") for allowed in budgets]
    report = answer(
        cluster_of(TWO_CARDS, node("b", 8000), *pods, *filter(None, [extra]), budgets=budgets), without=["a"]
    )
    hold = report["drain"]["holds"][0]
    assert (report["fits"], hold["blocks"]) == (not blocks, blocks) and words in hold["reason"]


def test_the_summary_counts_only_room_that_takes_pods(capsys):
    cordoned, ending = node("b", CARD, spec={"unschedulable": True}), tenant("ending", "a-1", 5000)
    ending["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    two = waiting("two", {COUNT: 2, MEMORY: 13000})
    show(answer(cluster_of(TWO_CARDS, cordoned, tenant("t", "a-0", 4000), ending, two)), has_manifests=False)
    assert capsys.readouterr().out.splitlines() == [
        "28768 MiB is free, with 1 pod waiting.",
        "",
        "Already waiting",
        "  default/two  needs 2 cards with 13000 MiB free, most on one node is 1",
        "",
        "Free room",
        "  28768 of 32768 MiB on 2 cards of 1 node, 1 idle",
        "  The largest pod that fits: 16384 MiB of one card on a, or 1 whole card on a",
        "",
        "The room of terminating pods counts as free.",
    ]


def test_counts_stay_exact_once_the_policy_has_had_its_share(monkeypatch):
    monkeypatch.setattr(trial, "_MOST_WORK", 5000)
    report = answer(cluster_of(*(node(f"n{n}", CARD, CARD) for n in range(20))), deployment("web", 5000, 2**31 - 1))
    assert counts(report) == [(2**31 - 1, 120, None)] and "placed only the first" in report["notes"][0]


@pytest.mark.parametrize(
    ("added", "fix"),
    [
        (["gpu-9=2x"], "write NAME=COUNTxMIB, such as gpu-1=2x16384"),
        (["gpu-9=2x16Gi"], "write NAME=COUNTxMIB"),
        (["gpu-9=0x16384"], "a node has from 1 to 64 cards"),
        (["=2x16384"], "start with a name"),
        (["gpu-1,2"], "as in gpu-1,count=2"),
        (["gpu-1", "gpu-1=1x100"], "'gpu-1' is given twice; write it once, and add ,count=2"),
        (
            ["gpu1"],
            "no node or pool 'gpu1' to copy; give its cards, as in gpu1=2x16384, or name one: did you mean gpu-1",
        ),
        (["plain"], "node plain offers no card to copy"),
    ],
)
def test_a_bad_node_to_add_gets_the_fix(added, fix):
    with pytest.raises(GpusliceError, match=fix):
        answer(cluster_of(node("gpu-1", CARD), node("plain")), add=added)


@pytest.mark.parametrize(
    ("drained", "fix"), [(["gpu1"], "did you mean gpu-1"), (["x"], "this cluster has gpu-1"), (["gpu-1"] * 2, "twice")]
)
def test_a_bad_node_to_drain_gets_the_fix(drained, fix):
    with pytest.raises(GpusliceError, match=fix):
        check_drained(drained, cluster_of(node("gpu-1", CARD)).listing.ledger)


def test_bad_files_are_errors(tmp_path):
    with pytest.raises(GpusliceError, match="'a/b' cannot be the name of a namespace"):
        answer(cluster_of(TWO_CARDS), deployment("web", 1) | {"metadata": {"name": "web", "namespace": "a/b"}})
    with pytest.raises(GpusliceError, match="Deployment/web is given twice"):
        answer(cluster_of(TWO_CARDS), deployment("web", 1), deployment("web", 2))
    with pytest.raises(GpusliceError, match=r"absent\.yaml: cannot read it"):
        run("/nonexistent", "plan", "-f", str(tmp_path / "absent.yaml"))


@pytest.mark.parametrize("resource", [COUNT, "nvidia.com/mig-1g.10gb"])
def test_a_card_that_no_node_offers_does_not_fit_and_another_plugins_is_not_judged(resource, capsys):
    web = deployment("web", {resource: 1})
    show(answer(cluster_of(TWO_CARDS), web), has_manifests=True)
    assert "No: Deployment/web does not fit." in (text := capsys.readouterr().out) and "no node offers" in text
    show(answer(cluster_of(TWO_CARDS, node("b", allocatable={resource: "1"})), web), has_manifests=True)
    assert "Yes: no manifest asks for a share." in (text := capsys.readouterr().out) and "pods with no share" in text


def test_pods_of_a_priority_class_that_is_not_there_are_never_created():
    web, high = (
        deployment("web", 1000, priorityClassName="high"),
        {"metadata": {"name": "high", "uid": "1"}, "value": 5},
    )
    report = answer(cluster_of(TWO_CARDS), web)
    (obstacle,) = report["workloads"][0]["obstacles"]
    assert (report["fits"], obstacle["path"]) == (False, "spec.template.spec.priorityClassName")
    for known in ({"priority_classes": [high]}, {"hidden": ["PriorityClasses"]}):
        assert answer(replace(cluster_of(TWO_CARDS), **known), web)["fits"]


def test_only_manifests_may_count_on_pools_for_the_exit_status():
    cluster = cluster_of(TWO_CARDS, owned(tenant("web", "a-0", 1000)), pools=[POOL])
    reports = answer(cluster, deployment("new", 30000)), answer(cluster, without=["a"])
    assert [(each["fitsNow"], each["fits"], exit_status(each)) for each in reports] == [
        (False, True, 0),
        (False, True, 1),
    ]


@pytest.mark.parametrize(
    ("key", "limits", "requests", "fits"),
    [
        ("requests.cpu", {}, {}, False),
        ("memory", {"cpu": "1"}, {}, False),
        ("limits.cpu", {}, {"cpu": "1"}, False),
        ("cpu", {}, {"cpu": "1"}, True),
        ("requests.cpu", {"cpu": "1"}, {}, True),
        ("requests.ephemeral-storage", {}, {}, True),
    ],
)
def test_a_quota_on_cpu_or_memory_refuses_a_pod_that_states_none_and_gets_no_default(key, limits, requests, fits):
    web, cluster = deployment("web", {MEMORY: 1000, **limits}), cluster_of(TWO_CARDS, quota({key: "100"}))
    web["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"] = requests
    unknown, known = answer(cluster, web), answer(replace(cluster, without_defaults={"default"}), web)
    assert (unknown["fits"], unknown["notConsidered"]) == (True, ["LimitRange defaults"])
    assert (known["fits"], known["notConsidered"]) == (fits, [])

import json
import re
from functools import partial
from urllib.request import ProxyHandler, build_opener

import pytest

from gpuslice.core.allocation import allocation_of
from gpuslice.kube.evictions import request_eviction
from gpuslice.kube.paths import object_path, pod_path
from gpuslice.sandbox.nodes import Node, simulated_cards
from tests.cli.support import changing, run_json
from tests.cluster import gpu_pod, metric, wait_for
from tests.faults.proxy import FaultyLink
from tests.faults.webhook import botching_webhook

MEMORY = "nvidia.com/gpumem"
NODE = Node("gpu-1", simulated_cards("gpu-1", [16384, 16384]), cpu="8")
CLASSES = {"low": 10, "middle": 20, "high": 30}
READABLE = ["pods", "nodes", "configmaps"]


def install(use_cluster, settings=None, nodes=(NODE,)):
    cluster = use_cluster(settings, nodes)
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    for name, value in CLASSES.items():
        cluster.api.apply({**kind, "metadata": {"name": name}, "value": value})
    cluster.api.apply({**kind, "metadata": {"name": "polite"}, "value": 30, "preemptionPolicy": "Never"})
    return cluster


@pytest.fixture
def cluster(use_cluster):
    return install(use_cluster)


def run(cluster, name, priority, card=None, memory=0, cpu=0, **more):
    limits = {"cpu": cpu} | ({MEMORY: memory} if memory else {})
    pinned = {} if card is None else {"gpuslice.io/use-uuids": NODE.cards[card].uuid}
    cluster.create(gpu_pod(name, limits, annotations=pinned, priorityClassName=priority, **more))
    cluster.wait_running(name)


def let_the_ledger_catch_up(cluster):
    """Needs 1 MiB free. One watch delivers in order, so a ledger that has seen a marker go has seen all before it."""
    cluster.create(gpu_pod("marker", 1, priorityClassName="low"))
    cluster.wait_placed("marker")
    cluster.api.delete(pod_path("default", "marker"), {"gracePeriodSeconds": 0})
    tenants = sum(map(bool, map(allocation_of, cluster.placed())))
    wait_for(lambda: metric(cluster.sandbox.leader(), "gpuslice_card_pods") == tenants, "the ledger to catch up")


def survivors(cluster):
    return {pod["metadata"]["name"] for pod in cluster.pods() if "deletionTimestamp" not in pod["metadata"]}


def event(cluster, name, reason):
    return wait_for(lambda: [e["message"] for e in cluster.events(name) if e["reason"] == reason], reason)[0]


def test_one_card_is_freed_where_the_total_fits_and_the_room_is_held_for_the_preemptor(cluster):
    run(cluster, "small-1", "low", 0, 5000)
    run(cluster, "small-2", "low", 0, 5000)
    run(cluster, "large", "low", 1, 9000)
    let_the_ledger_catch_up(cluster)
    cluster.plane.nodes.act(finish_deletions=False)
    start = cluster.plane.audit_position()
    cluster.create(gpu_pod("urgent", 12000, priorityClassName="high"))
    assert "for pod urgent" in event(cluster, "large", "Preempted")
    assert event(cluster, "urgent", "Preempting") == "Evicted 1 pod of lower priority from gpu-1: large"
    writes = [e["objectRef"] for e in cluster.plane.writes_since(start, cluster.sandbox.install.allocator_user)]
    assert {ref["name"] for ref in writes if ref.get("subresource") == "eviction"} == {"large"}

    # 7384 MiB are free on that card right now, but they are spoken for.
    cluster.create(gpu_pod("opportunist", 7000))
    cluster.wait_unschedulable("opportunist", saying="most free on one card is 6384 MiB")
    cluster.plane.nodes.act()
    assert cluster.wait_placed("urgent").containers["main"][0].uuid == NODE.cards[1].uuid
    assert survivors(cluster) == {"small-1", "small-2", "urgent", "opportunist"}
    cluster.assert_not_overbooked()


def test_a_budget_sends_the_eviction_elsewhere(cluster):
    run(cluster, "guarded", "low", 0, 16000, labels={"app": "guarded"})
    run(cluster, "unguarded", "middle", 1, 16000)
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    cluster.create({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": spec})
    budget = object_path("policy/v1", "poddisruptionbudgets", "b", "default")
    wait_for(lambda: cluster.api.get(budget)["status"].get("currentHealthy"), "the budget to be counted")
    cluster.create(gpu_pod("urgent", 8000, priorityClassName="high"))
    cluster.wait_placed("urgent")
    assert survivors(cluster) == {"guarded", "urgent"}

    cluster.create(gpu_pod("blocked", 16000, priorityClassName="high"))
    assert "PodDisruptionBudget" in event(cluster, "blocked", "PreemptionBlocked")
    assert survivors(cluster) == {"guarded", "urgent", "blocked"}

    for name, reason in (("blocked", "PreemptionBlocked"), ("unguarded", "Preempted")):
        assert [told["reason"] for told in run_json(cluster.kubeconfig, "explain", name)["events"]] == [reason]

    with changing(cluster) as changes:
        (detail,) = run_json(changes.reader("no-budgets", None, READABLE), "explain", "blocked")["details"]
        assert "default/guarded on gpu-1" in detail and "default/b" not in detail
        report = run_json(cluster.kubeconfig, "explain", "blocked")
        assert re.search("default/guarded on gpu-1 .* PodDisruptionBudget default/b", report["details"][0])
        assert report["fixes"][0].startswith("Let default/b allow 1 disruption, where it allows 0: lower its minAv")
        cluster.api.patch(budget, {"spec": {"minAvailable": 0}})
        wait_for(lambda: cluster.api.get(budget)["status"]["disruptionsAllowed"], "the budget to be counted")
        # A new pod, since the first would rest for ten seconds.
        cluster.create(gpu_pod("freed", 16001, priorityClassName="high"))
        wait_for(lambda: "guarded" not in survivors(cluster), "the eviction")


def test_a_broken_webhook_sends_the_eviction_elsewhere(cluster):
    def dry_run():
        cluster.plane.background.call(request_eviction(cluster.api.kube, "hooked", "cheapest", {"dryRun": ["All"]}))

    cluster.plane.create_namespace("hooked")
    cluster.create(gpu_pod("cheapest", 16000, namespace="hooked"))
    cluster.wait_running("cheapest", "hooked")
    run(cluster, "dearer", "middle", memory=16000)
    with botching_webhook(cluster, dry_run, "CREATE", "pods/eviction"):
        cluster.create(gpu_pod("urgent", 16000, priorityClassName="high"))
        cluster.wait_placed("urgent")
    assert survivors(cluster) == {"urgent"} and "deletionTimestamp" not in cluster.pod("cheapest", "hooked")["metadata"]


def test_a_pod_short_of_cpu_and_gpu_gets_both(cluster):
    run(cluster, "holds-gpu", "middle", 0, 16000)
    run(cluster, "peer", "high", 1, 16000)
    run(cluster, "holds-cpu", "low", cpu=7)
    cluster.create(gpu_pod("urgent", {MEMORY: 8000, "cpu": 4}, priorityClassName="high"))
    cluster.wait_placed("urgent")
    assert survivors(cluster) == {"peer", "urgent"}
    cluster.assert_not_overbooked()


def test_nobody_is_evicted_for_cpu_where_no_card_would_fit(cluster):
    run(cluster, "peer-1", "high", 0, 16000)
    run(cluster, "peer-2", "high", 1, 16000)
    run(cluster, "holds-cpu", "low", cpu=7)
    vetoes = metric(cluster.sandbox.leader(), "gpuslice_preemption_vetoes_total")
    cluster.create(gpu_pod("urgent", {MEMORY: 8000, "cpu": 4}, priorityClassName="high"))
    cluster.wait_unschedulable("urgent")
    assert metric(cluster.sandbox.leader(), "gpuslice_preemption_vetoes_total") > vetoes
    assert "holds-cpu" in survivors(cluster)
    assert "needs 8000 MiB, most free on one card is 384 MiB" in event(cluster, "urgent", "NoGpuRoom")

    # As on a real node, the pod terminates for a while before it goes.
    cluster.plane.nodes.act(finish_deletions=False)
    cluster.api.delete(pod_path("default", "peer-1"))
    let_the_ledger_catch_up(cluster)
    cluster.plane.nodes.act()
    cluster.wait_placed("urgent")
    assert survivors(cluster) == {"peer-2", "urgent"}


def test_a_free_card_is_found_among_more_nodes_than_kube_scheduler_would_sample(use_cluster):
    plain = [Node(f"plain-{n}", cpu="8") for n in range(400)]
    with_cards = [Node(f"gpu-{n}", simulated_cards(f"gpu-{n}", [16384]), cpu="8") for n in range(4)]
    cluster = install(use_cluster, nodes=[*plain, *with_cards])
    cluster.create_all(gpu_pod(node.name, {"cpu": 7}, nodeName=node.name) for node in (*plain, *with_cards))
    wait_for(lambda: all(pod["status"]["phase"] == "Running" for pod in cluster.pods()), "every node to be busy")
    for number in range(len(with_cards)):
        cluster.create(gpu_pod(f"urgent-{number}", {MEMORY: 16000, "cpu": 4}, priorityClassName="high"))
        cluster.wait_placed(f"urgent-{number}", timeout=30)
    assert survivors(cluster) == {node.name for node in plain} | {f"urgent-{n}" for n in range(len(with_cards))}


def test_a_veto_does_not_rest_on_a_pod_that_has_already_ended(use_cluster):
    with FaultyLink(use_cluster().plane) as link:
        cluster = install(partial(use_cluster, api_url=link.url))
        run(cluster, "ends", "high", 0, 16000)
        run(cluster, "peer", "high", 1, 16000)
        run(cluster, "holds-cpu", "low", cpu=7)
        cluster.plane.nodes.act(finish_deletions=False)
        cluster.api.delete(pod_path("default", "ends"))
        let_the_ledger_catch_up(cluster)
        link.blind = True
        cluster.api.delete(pod_path("default", "ends"), {"gracePeriodSeconds": 0})
        cluster.create(gpu_pod("urgent", {MEMORY: 8000, "cpu": 4}, priorityClassName="high"))
        wait_for(lambda: "holds-cpu" not in survivors(cluster), "kube-scheduler's eviction to be allowed")
        cluster.sandbox.configure(None, [NODE])


def test_a_pod_that_never_preempts_waits_while_the_next_one_evicts(cluster):
    run(cluster, "first", "low", 0, 16000)
    run(cluster, "second", "middle", 1, 16000)
    on_second_card = {"gpuslice.io/use-uuids": NODE.cards[1].uuid}
    cluster.create(gpu_pod("polite", 8000, priorityClassName="polite", annotations=on_second_card))
    cluster.wait_unschedulable("polite")
    cluster.create(gpu_pod("urgent", 16000, priorityClassName="high"))
    cluster.wait_placed("urgent")
    assert survivors(cluster) == {"second", "polite", "urgent"}


def test_a_pod_that_the_preemptor_must_run_beside_is_spared(cluster):
    run(cluster, "cache", "low", 0, 16000, labels={"app": "cache"})
    run(cluster, "other", "middle", 1, 16000)
    term = {"labelSelector": {"matchLabels": {"app": "cache"}}, "topologyKey": "kubernetes.io/hostname"}
    beside = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    cluster.create(gpu_pod("urgent", 8000, priorityClassName="high", affinity=beside))
    cluster.wait_placed("urgent")
    assert survivors(cluster) == {"cache", "urgent"}


def test_deleting_the_preemptor_gives_its_room_back(cluster):
    run(cluster, "victim", "low", 0, 9000)
    run(cluster, "peer", "high", 1, 16000)
    cluster.plane.nodes.act(finish_deletions=False)
    cluster.create(gpu_pod("urgent", 16000, priorityClassName="high"))
    event(cluster, "victim", "Preempted")
    cluster.create(gpu_pod("next", 7000))
    cluster.wait_unschedulable("next")
    cluster.api.delete(pod_path("default", "urgent"))
    assert cluster.wait_placed("next").node == "gpu-1"


def test_a_late_question_about_a_deleted_pod_evicts_nobody(cluster):
    run(cluster, "bystander", "low", 0, 16000)
    run(cluster, "victim", "middle", 1, 16000)
    ghost = cluster.create(gpu_pod("ghost", 8000, priorityClassName="high", nodeSelector={"no": "node"}))
    cluster.delete("ghost")
    question = json.dumps({"Pod": ghost, "NodeNames": ["gpu-1"]}).encode()
    with build_opener(ProxyHandler({})).open(f"{cluster.sandbox.leader().extender_url}/filter", question) as reply:
        assert json.load(reply)["NodeNames"] == []
    on_second_card = {"gpuslice.io/use-uuids": NODE.cards[1].uuid}
    cluster.create(gpu_pod("real", 8000, priorityClassName="high", annotations=on_second_card))
    cluster.wait_placed("real")
    assert survivors(cluster) == {"bystander", "real"}


def test_the_setting_turns_it_off(use_cluster):
    cluster = install(use_cluster, {"preemption": False})
    run(cluster, "first", "low", 0, 16000)
    run(cluster, "second", "low", 1, 12000)
    cluster.create(gpu_pod("urgent", 16000, priorityClassName="high"))
    cluster.wait_unschedulable("urgent")
    run(cluster, "later", "low", 1, 4000)
    assert survivors(cluster) == {"first", "second", "urgent", "later"}

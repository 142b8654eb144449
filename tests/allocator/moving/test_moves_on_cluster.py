"""Stored plans, carried out by a real `serve` beside the real kube-scheduler and controllers."""

import pytest

from allocator.state.predicates import PREFERRED
from gpuslice.core import names
from tests.allocator.moving.replicas import bound_claim
from tests.cli.support import run
from tests.cluster import gpu_pod, metric, wait_for
from tests.faults import moves
from tests.faults.moves import card_of, deploy, emptying, making_room, onto, stored, wait_over, wait_stage
from tests.faults.proxy import FaultyLink
from tests.faults.webhook import refusing_eviction

CARD_MIB = 16384
IMPATIENT = {"moveTimeoutSeconds": 3}, [f"a=2x{CARD_MIB}", f"b=1x{CARD_MIB}", f"c=1x{CARD_MIB}"]
IS_A = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["a"]}]}
PREFERS_A = {"nodeAffinity": {PREFERRED: [{"weight": 100, "preference": IS_A}]}}


@pytest.fixture
def four_cards(use_cluster):
    # Settings of its own, so that no other module meets a `serve` that remembers an emptied node.
    cluster = use_cluster({"moveTimeoutSeconds": 60}, [f"a=2x{CARD_MIB}", f"b=2x{CARD_MIB}"])
    wait_for(lambda: not metric(cluster.sandbox.leader(), "gpuslice_card_pods"), "the last test's pods to be forgotten")
    yield cluster
    wait_for(lambda: not metric(cluster.sandbox.leader(), "gpuslice_booked_moves"), "every booking to be released")


def on(node, pods):
    return [pod for pod in pods if pod["spec"]["nodeName"] == node]


def reasons(cluster, pod):
    return {event["reason"] for event in cluster.events(pod.name)}


def test_one_move_lets_a_whole_card_pod_run_and_an_earlier_waiter_does_not_take_its_room(four_cards):
    cluster = four_cards
    web = deploy(cluster, "web", 4, volumes=[bound_claim(cluster, "model-cache")])
    assert len(set(map(card_of, web))) == 4
    for name in ("earlier", "whole"):
        cluster.create(gpu_pod(name, CARD_MIB))
        cluster.wait_unschedulable(name)
    plan = making_room(cluster.pod("whole"), onto(web[0], web[1]))
    with stored(cluster, plan):
        ended = wait_over(cluster)

    assert (ended.outcome, ended.reason) == ("done", "")
    assert card_of(cluster.wait_running("whole")) == card_of(web[0])
    assert card_of(cluster.pod(ended.moves[0].replacement.name)) == card_of(web[1])
    assert "nodeName" not in cluster.pod("earlier")["spec"]
    assert "MakingRoom" in reasons(cluster, plan.goal.pod)
    assert "Moving" in reasons(cluster, plan.moves[0].pod)
    assert "Moved" in reasons(cluster, ended.moves[0].replacement)
    cluster.assert_not_overbooked()


def test_a_node_is_emptied_within_a_full_quota_and_a_budget_and_then_taken_last(four_cards):
    cluster = four_cards
    web = deploy(cluster, "web", 4, kind="StatefulSet")
    cluster.kubectl("create", "quota", "full", "--hard=limits.nvidia.com/gpumem=16384")
    moves.limit_disruptions(cluster, "web", 1)
    kept = on("b", web)[1]
    with stored(cluster, emptying(*(onto(pod, kept) for pod in on("a", web)))):
        assert wait_over(cluster).reason == ""

    assert [card_of(pod) for pod in moves.ready(cluster, "web")].count(card_of(kept)) == 3
    cluster.kubectl("delete", "quota", "full")
    cluster.create(gpu_pod("spread", 1024, annotations={names.POLICY: "spread"}))
    cluster.create(gpu_pod("choosy", 1024, affinity=PREFERS_A))
    assert [cluster.wait_placed(name).node for name in ("spread", "choosy")] == ["b", "b"]
    # Only now, since a node that takes a pod is no longer kept empty.
    cluster.create(gpu_pod("whole", CARD_MIB))
    assert cluster.wait_placed("whole").node == "a"


def test_nobody_is_evicted_unless_everybody_may_be_and_nobody_after_a_withdrawal(four_cards):
    cluster = four_cards
    web = deploy(cluster, "web", 4)
    first, second = (onto(pod, on("b", web)[0]) for pod in on("a", web))
    with refusing_eviction(cluster, second.pod.name), stored(cluster, emptying(first, second)):
        assert f"{second.pod} may not be evicted" in wait_over(cluster).reason
    assert sorted(moves.ready(cluster, "web"), key=card_of) == web

    cluster.plane.nodes.act(start_pods=False)
    with stored(cluster, emptying(first, second)):
        wait_stage(cluster, 0, "replaced")
        assert metric(cluster.sandbox.leader(), "gpuslice_booked_moves") == 1
        # Four bound pods: the second move's booking is none of them.
        wait_for(lambda: metric(cluster.sandbox.leader(), "gpuslice_card_pods") == 4, "the first pod to go")
        wide = {"nvidia.com/gpu": 2, "nvidia.com/gpumem": CARD_MIB // 2}
        cluster.create(gpu_pod("kept-out", wide, nodeSelector={"kubernetes.io/hostname": "b"}))
        cluster.wait_unschedulable("kept-out")
        assert "may hold the room that looks free on b" in run(cluster.kubeconfig, "explain", "kept-out").stdout
    cluster.wait_placed("kept-out")
    wait_for(lambda: not metric(cluster.sandbox.leader(), "gpuslice_booked_moves"), "the booking to be released")
    assert "deletionTimestamp" not in cluster.pod(second.pod.name)["metadata"]


def test_it_stops_once_the_waiting_pod_has_gone_and_skips_a_pod_that_has_ended(four_cards):
    cluster = four_cards
    web = deploy(cluster, "web", 4)
    first, second = (onto(pod, on("b", web)[0]) for pod in on("a", web))
    cluster.create(gpu_pod("both", {"nvidia.com/gpu": 2, "nvidia.com/gpumem": CARD_MIB}))
    cluster.wait_unschedulable("both")
    cluster.plane.nodes.act(start_pods=False)
    with stored(cluster, making_room(cluster.pod("both"), first, second)):
        wait_stage(cluster, 0, "replaced")
        cluster.delete("both")
        cluster.plane.nodes.act()
        ended = wait_over(cluster)
    assert ended.reason == "default/both, which the room is for, has gone"
    assert [move.stage for move in ended.moves] == ["ready", "waiting"]

    (other,) = on("a", deploy(cluster, "other", 1))
    cluster.plane.nodes.act(start_pods=False)
    with stored(cluster, emptying(second, onto(other, on("b", web)[1]))):
        wait_stage(cluster, 0, "replaced")
        cluster.kubectl("delete", "deployment", "other", "--cascade=foreground")
        cluster.plane.nodes.act()
        ended = wait_over(cluster)
    assert (ended.reason, [move.stage for move in ended.moves]) == ("", ["ready", "gone"])


def test_it_stops_when_a_replacement_is_not_ready_and_one_that_is_kept_off_its_node_goes_elsewhere(use_cluster):
    cluster = use_cluster(*IMPATIENT)
    db = deploy(cluster, "db", 4, kind="StatefulSet")
    first, second = (onto(pod, on("b", db)[0]) for pod in on("a", db))
    cluster.plane.nodes.act(start_pods=False, finish_deletions=False)
    with stored(cluster, emptying(first, second)):
        wait_stage(cluster, 0, "evicted")
        cluster.kubectl("cordon", "b")
        cluster.plane.nodes.act(start_pods=False)
        ended = wait_over(cluster)

    assert f"{first.pod}, which replaces {first.pod.name}, is not Ready after 3 s" in ended.reason
    assert [move.stage for move in ended.moves] == ["replaced", "waiting"]
    assert cluster.wait_placed(first.pod.name).node == "c"
    assert "MoveStopped" in reasons(cluster, first.pod)
    assert cluster.pod(second.pod.name)["metadata"]["uid"] == second.pod.uid


def test_a_plan_waits_for_the_watch_to_show_a_pod_that_has_just_been_bound(use_cluster):
    with FaultyLink(use_cluster(replicas=0).plane) as link:
        cluster = use_cluster(nodes=[f"a=1x{CARD_MIB}", f"b=1x{CARD_MIB}"], api_url=link.url)
        link.blind = True
        web = deploy(cluster, "web", 2)
        with stored(cluster, plan := emptying(onto(*web))):
            wait_for(lambda: plan.id in cluster.sandbox.leader().serve.log(), "the plan to be taken up")
            link.expire_watch()
            ended = wait_over(cluster)

    assert (ended.outcome, ended.reason) == ("done", "")


def test_a_budget_that_is_spent_in_mid_plan_keeps_the_next_pod_and_its_room_is_released(use_cluster):
    cluster = use_cluster(*IMPATIENT)
    db = deploy(cluster, "db", 4, kind="StatefulSet")
    first, second = (onto(pod, on("b", db)[0]) for pod in on("a", db))
    cluster.plane.nodes.act(finish_deletions=False)
    with stored(cluster, emptying(first, second)):
        wait_stage(cluster, 0, "evicted")
        moves.limit_disruptions(cluster, "db", 0)
        cluster.plane.nodes.act()
        ended = wait_over(cluster)

    assert f"{second.pod} may not be evicted" in ended.reason and "disruption budget" in ended.reason
    assert [move.stage for move in ended.moves] == ["ready", "waiting"]
    assert second.pod in map(moves.ref, moves.ready(cluster, "db"))
    cluster.create(gpu_pod("rest", CARD_MIB - 2 * 4096, nodeSelector={"kubernetes.io/hostname": "b"}))
    cluster.wait_placed("rest")

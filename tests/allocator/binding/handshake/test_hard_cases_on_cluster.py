"""HAMi's lock, a silent kubelet, a plugin that picks for itself, and the move to our own plugin."""

from datetime import UTC, datetime

import pytest

from gpuslice.core import names
from gpuslice.core.allocation import allocation_of
from gpuslice.core.inventory import Inventory
from gpuslice.core.rawjson import annotations_of
from gpuslice.kube.paths import node_path, pod_path
from gpuslice.sandbox.nodes import simulated_cards
from tests.allocator.binding.handshake.players import CARD_MIB, Aliyun, Hami, Tencent, Volcano, VolcanoVgpu
from tests.allocator.binding.handshake.stage import Stage
from tests.cluster import container, gpu_pod, metric, wait_for
from tests.faults.proxy import FaultyLink
from tests.faults.webhook import dead_webhook


def lock_for(name):
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ},default,{name}"


def remove(stage, name):
    stage.cluster.api.delete(pod_path("default", name), {"gracePeriodSeconds": 0})


def filled(annotations):
    """With padding up to the API server's limit, so that no annotation can be added."""
    used = sum(len(key) + len(text) for key, text in annotations.items())
    return {**annotations, "pad": "x" * (256 * 1024 - used - len("pad"))}


@pytest.fixture(scope="module")
def link(use_cluster):
    with FaultyLink(use_cluster(replicas=0).plane) as link:
        yield link


class TestHami:
    @pytest.fixture
    def stage(self, use_cluster, link):
        with Stage(use_cluster, Hami, api_url=link.url) as stage:
            yield stage
            link.bindings_to_park, link.blind = 0, False

    def test_every_container_gets_its_own_slot_and_the_monitor_its_label(self, stage):
        pod = gpu_pod("many", initContainers=[container("plain"), container("warm-up", 1024)])
        pod["spec"]["containers"] += [container("pair", {Hami.trigger: 2, Hami.memory: "2Gi"})]
        stage.cluster.create(pod)

        assert stage.admit(stage.placed("many")) == {"warm-up": [(0, 1024)], "pair": [(0, 2048), (1, 2048)]}
        stage.cluster.wait_pod("many", lambda p: p["metadata"].get("labels") == {"hami.io/vgpu-node": "main"}, "label")

    def test_a_binding_whose_reply_is_lost_keeps_the_lock(self, stage, link):
        link.replies_to_lose, link.blind = 1, True
        first = stage.place("first")
        stage.cluster.create(stage.pod("second"))

        there = stage.place(
            "probe", nodeSelector={"kubernetes.io/hostname": "aside"}, tolerations=[{"operator": "Exists"}]
        )
        assert there["spec"]["nodeName"] == "aside" and not stage.cluster.pod("second")["spec"].get("nodeName")
        assert stage.player.lock("main").endswith(",default,first")
        link.expire_watch()
        stage.admit(first)
        stage.admit(stage.placed("second"))

    def test_a_binding_that_never_lands_gives_the_lock_up(self, stage, link):
        link.bindings_to_park = 1000
        stage.cluster.create(stage.pod("parked"))
        wait_for(lambda: link.parked and str(stage.player.lock("main")).endswith(",default,parked"), "the Binding")

        remove(stage, "parked")

        wait_for(lambda: stage.player.lock("main") is None, "the lock to go")

    def test_another_schedulers_lock_is_respected_until_its_pod_has_gone(self, stage):
        stage.cluster.create(stage.pod("theirs", schedulerName="old-scheduler"))
        stage.player.set_lock("main", theirs := lock_for("theirs"))
        stage.cluster.create(stage.pod("ours"))

        stage.assert_held_back("ours")
        assert stage.player.lock("main") == theirs
        remove(stage, "theirs")
        stage.admit(stage.placed("ours"))


def test_a_pod_that_kubelet_never_takes_up_is_evicted_and_holds_its_node_until_it_has_gone(use_cluster):
    with Stage(use_cluster, Aliyun, {"handoverSeconds": 1}) as stage:
        theirs = stage.pod("theirs", nodeName="aside", schedulerName="old-scheduler")
        stage.cluster.create(theirs)
        stage.place("stuck", terminationGracePeriodSeconds=0)
        assert "did not take up this pod within 1 s" in stage.wait_event("stuck", "GpuHandoverTimedOut")
        assert stage.cluster.pod("stuck")["metadata"]["deletionTimestamp"]
        assert "No other GPU pod can start there" in stage.wait_event("theirs", "GpuHandoverTimedOut")
        assert "deletionTimestamp" not in stage.cluster.pod("theirs")["metadata"]

        stage.cluster.create(stage.pod("next"))
        stage.cluster.wait_unschedulable("next", saying="kubelet has not answered")
        remove(stage, "stuck")
        assert stage.placed("next")["spec"]["nodeName"] == "main"


def test_a_hold_that_cannot_be_closed_times_out_like_one_that_is_never_answered(use_cluster):
    with Stage(use_cluster, Volcano, {"handoverSeconds": 1}) as stage:
        limits, served = stage.player.left_running("main", 0, 4096)
        pod = gpu_pod("full", limits, annotations=served, nodeName="main", schedulerName="old-scheduler")
        stage.player.take_up(stage.cluster.create(pod))

        del served[Volcano.ASSIGNED]
        stage.player.write(pod, filled(served) | {Volcano.ASSIGNED: None})

        assert "were still refused after 1 s" in stage.wait_event("full", "GpuHandoverTimedOut")


def test_an_unbound_pod_that_cannot_be_closed_holds_up_only_the_node_that_it_names(use_cluster):
    with Stage(use_cluster, VolcanoVgpu) as stage:
        left = filled({VolcanoVgpu.LEFT: "GPU-main-0,NVIDIA,1,0:", "volcano.sh/vgpu-node": "main"})
        stray = stage.cluster.create(stage.pod("stray", annotations=left, schedulerName="old-scheduler"))
        stage.crash_and_restart()

        stage.cluster.create(stage.pod("next"))
        stage.assert_held_back("next")
        told = stage.wait_event("next", "FailedScheduling")
        assert f"cards of pod {stray['metadata']['uid']}" in told and "stray" not in told
        assert "delete default/stray" in stage.cluster.sandbox.leader().serve.log_tail(10_000)
        remove(stage, "stray")
        stage.admit(stage.placed("next"))


def test_unbound_pods_behind_a_webhook_that_hangs_hold_up_no_other_node(use_cluster):
    with Stage(use_cluster, VolcanoVgpu) as stage:
        stage.cluster.plane.create_namespace("hooked")
        left = {VolcanoVgpu.LEFT: "GPU-main-0,NVIDIA,1,0:", "volcano.sh/vgpu-node": "main"}
        theirs = {"namespace": "hooked", "annotations": left, "schedulerName": "old-scheduler"}
        # One after another, they would take longer than the test waits for a pod.
        stage.cluster.create_all(stage.pod(f"stray-{n}", **theirs) for n in range(8))
        with dead_webhook(stage.cluster, "stray-0", "pods", then_hang=True):
            stage.crash_and_restart()
            stage.cluster.create(stage.pod("next"))
            stage.assert_held_back("next")
            wait_for(
                lambda: any("cannot be updated" in e["message"] for e in stage.cluster.events("next")), "the cause"
            )
        stage.admit(stage.placed("next"))


def test_a_record_is_final_once_tencent_has_picked_whether_or_not_we_guessed_right(use_cluster):
    with Stage(use_cluster, Tencent) as stage:
        for name in ("guessed-wrong", "guessed-right"):
            assert stage.admit(stage.place(name)) == {"main": [(1, 4096)]}
            stage.cluster.wait_pod(
                name, lambda pod: '"final":true' in annotations_of(pod)[names.ALLOCATION], "be final"
            )
        for pod in stage.on_main():
            stage.player.write(pod, {f"{Tencent.INDEX}0": "99"})

        assert allocation_of(stage.place("next", 8192)).containers["main"][0].uuid == "main/1"


def test_a_card_that_looks_free_because_tencent_overruled_a_guess_takes_no_further_pod(use_cluster):
    with Stage(use_cluster, Tencent) as stage:
        cluster, leader = stage.cluster, stage.cluster.sandbox.leader()
        first = stage.place("first", CARD_MIB // 2)
        cluster.create_all(stage.pod(f"queues-{number}", CARD_MIB // 2) for number in range(3))
        wait_for(lambda: metric(leader, "gpuslice_card_pods") == 4, "all to be booked")
        # Card 1 is booked for two that queue, and they move to card 0 only when their turn comes.
        assert stage.admit(first) == {"main": [(1, CARD_MIB // 2)]}

        cluster.create(stage.pod("extra", CARD_MIB // 2))

        cluster.wait_unschedulable("extra", saying=f"needs 32 of {Tencent.memory} and the node lists 1 left")
        given = stage.admit_in_turn(3, after=["first"])
        assert sorted(cards["main"][0][0] for cards in given.values()) == [0, 0, 1]


def test_a_node_that_awaits_tencents_pick_is_still_room_for_previews_and_preemption(use_cluster):
    with Stage(use_cluster, Tencent) as stage:
        cluster = stage.cluster
        urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "handover"}}
        cluster.api.apply({**urgent, "value": 10})
        try:
            victims = [stage.leave_running(f"low-{card}", card, CARD_MIB, "aside") for card in (0, 1)]
            first = stage.place("first", CARD_MIB)
            anywhere = {"priorityClassName": "handover", "tolerations": [{"operator": "Exists"}]}
            stage.wait_preview("main/1", CARD_MIB, **anywhere)

            # It is booked onto card 1, which the plugin then gives to the pod ahead of it.
            cluster.create(stage.pod("second", CARD_MIB, **anywhere))
            assert stage.admit(first) == {"main": [(1, CARD_MIB)]}
            second = stage.placed("second")
            assert allocation_of(second).containers["main"][0].uuid == "main/0"
            stage.admit(second)
            assert [cluster.pod(f"low-{card}") for card in (0, 1)] == victims

            cluster.create(stage.pod("third", CARD_MIB, priorityClassName="handover"))
            assert "for pod third" in stage.wait_event("first", "Preempted")
            remove(stage, "first")
            assert stage.admit(stage.placed("third")) == {"main": [(1, CARD_MIB)]}
        finally:
            cluster.api.delete(cluster.api.path_of(urgent))


def test_a_node_moves_to_our_plugin_and_back_while_another_stays(use_cluster):
    def change(allocatable, annotations=None):
        cluster.api.patch(node_path("main"), {"metadata": {"annotations": annotations or {}}})
        cluster.api.patch(
            node_path("main") + "/status", {"status": {"capacity": allocatable, "allocatable": allocatable}}
        )

    with Stage(use_cluster, Aliyun, {"movingToOwnPlugin": True}) as stage:
        cluster, cards = stage.cluster, simulated_cards("main", [CARD_MIB] * 2)
        before = stage.place("before")
        assert before["spec"]["containers"][0]["resources"]["limits"][names.SLOT] == "1"
        stage.admit(before)

        # Each step that is left out has its own reason.
        change({names.SLOT: "256"}, {names.INVENTORY: Inventory(cards).encode()})
        stage.wait_for_cards(2)
        cluster.create(stage.pod("after"))
        cluster.wait_unschedulable("after", saying="both gpuslice's and aliyun's device plugin run here")
        change({Aliyun.memory: "0"})
        stage.wait_preview("a pod holds a card that this device plugin cannot identify")
        remove(stage, "before")
        stage.wait_preview(no_cleanup := "needs 4 of aliyun.com/gpu-mem and the node lists 0 left")
        cluster.create_all(stage.pod(name) for name in ("after-2", "after-3"))
        cluster.wait_unschedulable("after-2", saying=no_cleanup)
        change({Aliyun.memory: None})

        # Our plugin needs no turns, and none of the old annotations.
        for name in ("after", "after-2", "after-3"):
            pod = stage.placed(name)
            assert allocation_of(pod).containers["main"][0].uuid == cards[0].uuid
            assert all(key.startswith(names.PREFIX) for key in annotations_of(pod))
        there = {"nodeSelector": {"kubernetes.io/hostname": "aside"}, "tolerations": [{"operator": "Exists"}]}
        assert stage.admit(stage.place("stays", **there)) == {"main": [(0, 4096)]}

        change({names.SLOT: None, Aliyun.memory: "32"})
        stage.wait_preview("a pod holds a card that this device plugin cannot identify")
        cluster.create(stage.pod("back"))
        cluster.wait_unschedulable("back", saying="`gpuslice doctor` names it")
        for name in ("after", "after-2", "after-3"):
            remove(stage, name)
        assert stage.admit(stage.placed("back")) == {"main": [(0, 4096)]}

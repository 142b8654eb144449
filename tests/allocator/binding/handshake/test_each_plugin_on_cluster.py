"""What must hold with every plugin."""

from collections import Counter

import pytest

from gpuslice.core import names
from gpuslice.core.allocation import allocation_of
from gpuslice.core.rawjson import annotations_of
from gpuslice.kube.paths import pod_path
from tests.allocator.binding.handshake.players import CARD_MIB, PLAYERS, name_of
from tests.allocator.binding.handshake.stage import MAY_GO_ASIDE, Stage
from tests.cluster import metric, wait_for


# Its scope makes pytest finish one plugin before the next, and each change restarts `serve`.
@pytest.fixture(scope="module", params=PLAYERS, ids=lambda kind: kind.name)
def kind(request):
    return request.param


@pytest.fixture
def stage(use_cluster, kind):
    with Stage(use_cluster, kind) as stage:
        yield stage


def foreign_annotations(pod):
    return {key: value for key, value in annotations_of(pod).items() if not key.startswith(names.PREFIX)}


def test_the_binding_carries_the_record_and_exactly_what_the_plugin_reads(stage):
    player = stage.player
    pod = stage.place("first", 12288)

    assert allocation_of(pod).containers["main"][0][:2] == (player.card_id("main", 0), 12288)
    assert foreign_annotations(pod) == player.handed_over("main", 0, 12288)
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    assert limits.keys() == {player.memory, player.trigger, names.TOTAL_MEMORY}

    # A copy brings annotations that say "served already". The write-back lets it follow, onto the other card.
    [(card, _)] = stage.admit(pod)["main"]
    copy = stage.place("copy", 8192, annotations=player.left_running("elsewhere", card, 1024)[1])
    assert foreign_annotations(copy) == player.handed_over("main", 1 - card, 8192)
    assert stage.admit(copy) == {"main": [(1 - card, 8192)]}

    stage.cluster.create(stage.pod("too-much", 9216))
    stage.cluster.wait_unschedulable("too-much", saying="needs 9216 MiB, most free on one card is 8192 MiB")


def test_a_burst_of_equal_pods_reaches_the_plugin_one_at_a_time(stage):
    stage.cluster.create_all(stage.pod(f"pod-{number}") for number in range(9))

    given = stage.admit_in_turn(8)

    assert Counter(cards["main"][0] for cards in given.values()) == {(0, 4096): 4, (1, 4096): 4}
    [left_out] = {name_of(pod) for pod in stage.cluster.pods()} - given.keys()
    # Its reason dates from some moment of the burst, when the pods that queued may have had other cards.
    stage.cluster.wait_unschedulable(left_out, saying="lack GPU room")
    stage.cluster.create(stage.pod("late"))
    stage.cluster.wait_unschedulable("late", saying="most free on one card is 0 MiB")


def test_a_hold_survives_a_crash_while_other_nodes_take_pods(stage):
    # The old scheduler annotated this one and never bound it.
    left = {
        key: text if isinstance(text, str) else "1" for key, text in stage.player.handed_over("main", 0, 4096).items()
    }
    stage.cluster.create(stage.pod("abandoned", annotations=left, schedulerName="old-scheduler"))
    first = stage.place("first")
    stage.cluster.create(stage.pod("second"))

    stage.crash_and_restart()

    stage.assert_held_back("second")
    assert stage.place("free-to-go", **MAY_GO_ASIDE)["spec"]["nodeName"] == "aside"
    stage.admit(first)
    stage.admit(stage.placed("second"))


def test_a_failure_a_deletion_or_kubelets_report_ends_a_hold_with_no_answer(stage):
    player, cluster = stage.player, stage.cluster
    player.report(stage.place("failed"), phase="Failed", reason="UnexpectedAdmissionError")
    stage.place("deleted")
    cluster.api.delete(pod_path("default", "deleted"), {"gracePeriodSeconds": 0})
    player.take_up(stage.place("ignored"))

    # Any of the three, left as it was, would capture this call.
    stage.admit(stage.place("last"))

    assert "did not confirm its cards" in stage.wait_event("ignored", "GpuHandoverUnconfirmed")


def test_pods_that_the_old_scheduler_placed_keep_their_room_and_are_not_touched(stage):
    old = [stage.leave_running("old-0", 0, 14336), stage.leave_running("old-1", 1, 8192)]
    replica = stage.cluster.sandbox.replicas[0]
    wait_for(lambda: metric(replica, "gpuslice_card_memory_granted_bytes") == (14336 + 8192) * 2**20, "adoption")

    assert stage.admit(stage.place("new", 8192)) == {"main": [(1, 8192)]}
    stage.cluster.create(stage.pod("waits", CARD_MIB))
    stage.cluster.wait_unschedulable("waits", saying="most free on one card is 2048 MiB")
    assert [stage.cluster.pod(name_of(pod)) for pod in old] == old

    stage.cluster.api.delete(pod_path("default", "old-0"), {"gracePeriodSeconds": 0})
    assert stage.admit(stage.placed("waits")) == {"main": [(0, CARD_MIB)]}


def test_a_gang_reaches_the_plugin_one_member_at_a_time(stage):
    gang = {names.GANG: "train", names.GANG_SIZE: "3"}
    stage.cluster.create_all(stage.pod(f"pod-{number}", annotations=gang) for number in range(3))

    assert len(stage.admit_in_turn(3)) == 3
    assert all(allocation_of(pod).gang.peers for pod in stage.cluster.pods())

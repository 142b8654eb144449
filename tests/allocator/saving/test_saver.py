import pytest

from allocator.saving.turns import FIRST_PATIENCE_SECONDS as PATIENCE
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant
from tests.allocator.saving.bench import AFTER, SavingBench, made_at
from tests.allocator.scheduling.test_quota import MEMORY_CAP, PREFERENCE, of
from tests.builders import CORES, COUNT, MEMORY, node, pod, tenant

KEPT_OUT = "no room for it beyond what is saved"
# a-0 lacks 2000 MiB for a pod of 8000, and b-0 lacks 5000.
TWO = [node("a", 10000), node("b", 10000), tenant("x", "a-0", 4000), tenant("y", "b-0", 7000)]


def with_large(*objects, limits=8000, **settings):
    bench = SavingBench(*objects, **settings)
    assert "lack GPU room" in bench.place(pod("large", limits))
    return bench


def with_cpu(made, cpu):
    made["spec"]["containers"][0]["resources"]["requests"] = {"cpu": cpu}
    return made


def with_condition(made, kind, message):
    return {**made, "status": {"conditions": [{"type": kind, "message": message}]}}


def test_room_is_saved_on_the_nearest_card_after_the_wait_and_the_rest_stays_in_use():
    bench = with_large(*TWO)
    assert bench.saved_at(AFTER - 1) == {}
    assert bench.saved_at(AFTER) == {"large": ["a-0"]}
    assert bench.woken() == ["large"]
    assert "which is being saved for this pod: needs 8000 MiB" in bench.place(pod("large", 8000))
    assert bench.place(pod("elsewhere", 3000)) == ["b-0"]
    for spec in ({}, PREFERENCE):
        reason = bench.place(of("other", pod("small", 2000, **spec)))
        assert f"{KEPT_OUT} for a longer wait: 8000 MiB on 1 card" in reason and "large" not in reason
    assert KEPT_OUT not in bench.place(pod("too-large", 7000))
    bench.end("x")
    assert bench.woken() == ["large"]
    assert bench.place(pod("large", 8000)) == ["a-0"]
    assert not bench.ledger.saved.pods and bench.woken() == ["small"]


def test_nothing_is_saved_by_default():
    assert with_large(*TWO, reserveAfterSeconds=None).saved_at(10**6) == {}


def test_a_higher_priority_takes_saved_room_even_after_its_twin_was_refused():
    bench = with_large(*TWO)
    bench.saved_at(AFTER)
    urgent = pod("urgent", 5000, priority=1)
    bench.waiting.add(bench.info(urgent), frozenset("ab"))
    assert KEPT_OUT in bench.place(pod("twin", 5000))
    assert bench.place(urgent) == ["a-0"]


def test_the_waiter_takes_other_room_that_comes_first_and_those_kept_out_are_woken():
    bench = with_large(*TWO)
    bench.saved_at(AFTER)
    assert KEPT_OUT in bench.place(pod("small", 5000))
    bench.end("y")
    assert bench.place(pod("large", 8000)) == ["b-0"]
    assert bench.woken() == ["small"]


@pytest.mark.parametrize("how", ["deleted", "refused by kube-scheduler", "over quota", "node gone"])
def test_saved_room_is_given_up(how):
    bench = with_large(*TWO[::2])
    bench.saved_at(AFTER)
    assert KEPT_OUT in bench.place(of("other", made_at(AFTER, pod("small", 5000))))
    bench.woken()
    if how == "deleted":
        bench.end("large")
        assert not bench.ledger.saved.pods
    elif how == "over quota":
        bench.quota({MEMORY_CAP: 9000})
    elif how == "node gone":
        bench.ledger.forget_node("uid-a")
        bench.end("x")
    else:
        bench.saver.observe_pod(with_condition(pod("large", 8000), "PodScheduled", "0/1 nodes: 1 Insufficient cpu."))
    assert bench.saved_at(AFTER + 1) == {}
    assert bench.woken() == ([] if how == "node gone" else ["small"])


def test_the_waiter_is_tried_again_when_its_node_is_tainted():
    bench = with_large(*TWO)
    bench.saved_at(AFTER)
    bench.place(pod("large", 8000))
    bench.saved_at(AFTER + 1)
    assert bench.woken() == []
    bench.ledger.observe_node(node("a", 10000, spec={"unschedulable": True}))
    bench.saved_at(AFTER + 2)
    assert bench.woken() == ["large"]
    bench.scheduler.filter(pod("large", 8000), ["b"], "term")
    assert bench.saved_at(AFTER + 3) == {"large": ["b-0"]}


def test_those_that_could_never_fit_or_wait_for_quota_are_passed_over():
    bench = SavingBench(*TWO)
    bench.quota({MEMORY_CAP: 1}, "capped")
    bench.place(of("capped", pod("over", 8000)))
    for n in range(50):
        bench.place(pod(f"huge-{n}", 10001 + n % 6))
    bench.place(made_at(1, pod("large", 8000)))
    bench.saved_at(AFTER + 1)
    assert bench.saved_at(AFTER + 2) == {"large": ["a-0"]}


def test_the_waiters_quota_is_saved_with_its_room():
    bench = SavingBench(*TWO)
    bench.quota({MEMORY_CAP: 20000})
    bench.place(pod("large", 8000))
    bench.saved_at(AFTER)
    assert KEPT_OUT in bench.place(pod("own", 2000))
    assert bench.place(of("other", pod("foreign", 2000))) == ["b-0"]
    bench.end("large")
    assert bench.woken() == ["own"]


def test_cpu_and_slots_are_saved_with_the_card():
    bench = SavingBench(node("a", 10000, 5000, allocatable={"cpu": "10", names.SLOT: "3"}), tenant("x", "a-0", 4000))
    bench.place(with_cpu(pod("large", 8000), "8"))
    bench.saved_at(AFTER)
    assert KEPT_OUT in bench.place(with_cpu(pod("greedy", 1000), "3"))
    assert bench.place(with_cpu(pod("modest", 1000), "2")) == ["a-1"]
    assert KEPT_OUT in bench.place(pod("last-slot", 1000))


@pytest.mark.parametrize(
    ("limits", "cards"),
    [
        ({MEMORY: 9000, COUNT: 2}, ["b-0", "b-2"]),
        ({MEMORY: 1000, CORES: 100}, ["a-0"]),
        ({MEMORY: 9500, CORES: 100, COUNT: 3}, ["b-0", "b-1", "b-2"]),
    ],
)
def test_several_cards_and_whole_ones(limits, cards):
    held = {"a-0": 1500, "a-1": 9000, "b-0": 2000, "b-1": 6000, "b-2": 3000}
    tenants = (tenant(card, card, mib) for card, mib in held.items())
    bench = with_large(node("a", 10000, 10000), node("b", 10000, 10000, 10000), *tenants, limits=limits)
    assert bench.saved_at(AFTER) == {"large": cards}


def test_the_choice_moves_only_to_a_card_that_is_clearly_nearer():
    bench = with_large(*TWO)
    bench.saved_at(AFTER)
    for held, card in ((3100, "a-0"), (3000, "b-0")):
        bench.ledger.observe_pod(tenant("y", "b-0", held))
        assert bench.saved_at(AFTER + 1) == {"large": [card]}


def test_a_tenant_that_never_ends_does_not_pin_the_choice():
    bench = with_large(*TWO)
    assert bench.saved_at(AFTER) == bench.saved_at(AFTER + PATIENCE - 1) == {"large": ["a-0"]}
    assert bench.saved_at(AFTER + PATIENCE) == bench.saved_at(AFTER + 3 * PATIENCE - 1) == {"large": ["b-0"]}
    assert bench.saved_at(AFTER + 3 * PATIENCE) == {"large": ["a-0"]}


def test_hopeless_waiters_of_high_priority_let_the_others_have_a_turn():
    bench = SavingBench(*TWO[::2])
    for made in (
        pod("low", 7000),
        made_at(1, pod("first", 8000, priority=9)),
        made_at(2, pod("next", 9000, priority=9)),
    ):
        bench.place(made)
    turns = [[*bench.saved_at(2 * AFTER + n * PATIENCE)] for n in range(4)]
    assert turns == [["first"], ["next"], ["low"], ["first"]]


def test_a_follower_reads_the_condition_and_a_new_leader_keeps_the_room_until_it_knows_who_waits():
    record = Allocation("uid-large", "a", {"c0": (Grant("a-0", 8000),)}).encode()
    bench = SavingBench(*TWO[::2], with_condition(pod("large", 8000), names.ROOM_SAVED, record))
    for name, message in (("copy", record), ("garbled", "{")):
        bench.ledger.observe_pod(with_condition(pod(name, 8000), names.ROOM_SAVED, message))
    bench.term = None
    assert bench.saved_at(AFTER) == {"large": ["a-0"]}
    bench.term = "new"
    assert KEPT_OUT in bench.place(made_at(1, pod("small", 5000)))
    assert bench.saved_at(2 * AFTER) == {"large": ["a-0"]}
    bench.place(pod("large", 8000))
    assert bench.saved_at(3 * AFTER) == {"large": ["a-0"]}
    bench.term = "newer"
    bench.saver.forget_pod("uid-large")
    assert bench.saved_at(4 * AFTER) == {"large": ["a-0"]}
    assert bench.saved_at(5 * AFTER) == {"small": ["a-0"]}


def test_nothing_is_saved_for_a_pod_that_filter_hears_of_after_its_deletion():
    bench = with_large(*TWO)
    bench.end("large")
    bench.filter(pod("large", 8000))
    assert bench.saved_at(AFTER) == {}


def test_a_waiter_that_breaks_the_choice_is_passed_over(monkeypatch):
    bench = with_large(*TWO)
    with monkeypatch.context() as patch:
        patch.setattr("allocator.saving.turns.nearest", lambda *_: 1 / 0)
        assert bench.saved_at(AFTER) == {}
    assert bench.saved_at(2 * AFTER) == {"large": ["a-0"]}

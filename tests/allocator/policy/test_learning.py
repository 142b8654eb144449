import gc
import random
from collections import Counter

import numpy as np
import pytest

from allocator.policy import stranding
from allocator.policy.forecast import NO_FORECAST
from allocator.policy.learner import SAMPLE_SIZE
from allocator.state.room import NodeRoom
from tests.allocator.policy.placing import Placing
from tests.builders import COUNT, MEMORY, node, pod, tenant


def solved(size, shares):
    """The answer, and the number of turns that it took."""
    solving, turns = stranding.solve(size, Counter(shares)), 1
    while True:
        try:
            next(solving)
        except StopIteration as finished:
            return finished.value, turns
        turns += 1


def test_one_size_of_share_strands_the_remainder():
    found, _ = solved(10000, [(3000, 0)])
    assert (found.mib_per_step, found.cores_per_step) == (3000, 100)
    assert found.table[:4, 1].tolist() == [0, 0, 0, 0]
    assert found.table[:4, 0].tolist() == [0, 3000, 6000, 9000]


def test_stranding_is_the_expected_least_of_twenty_draws():
    found, _ = solved(4000, {(3000, 0): 19, (2000, 0): 1})
    # With 2000 left, all twenty draws may be too large. With 4000, only a 2000 does better than stranding 1000.
    with_2000 = 2000 * 0.95**20
    assert found.table[1:5, 1] == pytest.approx(
        [1000, with_2000, 1000 * 0.05**20, with_2000 + (1000 - with_2000) * 0.95**20]
    )


def test_a_varied_workload_is_solved_in_many_short_turns():
    chance = random.Random(1)
    found, turns = solved(81920, [(chance.randint(100, 40000), chance.randint(0, 99)) for _ in range(500)])
    assert turns > 20
    assert np.all(found.table <= np.arange(len(found.table))[:, None] * found.mib_per_step + 1e-6)


def test_asking_teaches_nothing_and_a_bound_pod_counts_once():
    placing = Placing(node("a", 16000))
    for _ in range(5):
        placing.placer.best(placing.demand(1000), ["a"])
        placing.placer.fitting(placing.demand(1000), ["a"])
    assert placing.placer.learner.forecast is NO_FORECAST
    for labels in ({}, {"changed": "yes"}):
        placing.ledger.observe_pod(tenant("x", "a-0", 1000, labels=labels))
    assert len(placing.placer.learner.sample) == 1


def test_a_restart_learns_from_the_running_pods():
    running = [tenant(f"t{n}", f"full-{n // 3}", (4000, 6000, 6000)[n % 3]) for n in range(24)]
    partly = tenant("x", "a-0", 9000), tenant("y", "b-0", 6000)
    placing = Placing(node("a", 16000), node("b", 16000), node("full", *[16000] * 8))
    for each in (*running, *partly):
        placing.ledger.observe_pod(each)
    assert placing.place(4000) == ["b-0"]


def test_pods_with_no_gpu_count_only_on_nodes_with_cards():
    placing = Placing(node("a", 16000), node("plain"))
    for name in ("a", "plain"):
        placing.ledger.observe_pod(pod(f"on-{name}", {"cpu": "8"}, nodeName=name))
    for _ in range(4):
        placing.place(1000)
    forecast = placing.placer.learner.forecast
    assert forecast.other_cpu_milli_per_mib == 8000 / 4000
    assert forecast.crowded(np.array([9000.0, 9000.0]), np.array([9000.0, 5000.0])).tolist() == [0, 4000]


def test_memory_stays_flat_and_an_old_workload_fades():
    placing = Placing(node("a", 16000), node("b", 16000))
    for number in range(4 * SAMPLE_SIZE):
        placing.ledger.observe_pod(tenant(f"t{number}", "a-0", 1000 if number < SAMPLE_SIZE else 2000))
        placing.ledger.forget_pod(f"uid-t{number}")
    sample = placing.placer.learner.sample
    assert len(sample) == SAMPLE_SIZE
    assert sum(shape.shares[0].memory_mib == 1000 for shape in sample) < SAMPLE_SIZE / 10


def test_rooms_that_are_gone_are_forgotten():
    placing = Placing(node("a", 77777))
    for memory in range(1, 1000):
        placing.ledger.observe_pod(tenant("x", "a-0", memory))
        assert placing.placer.best(placing.demand(77777 - 500), ["a"]) or memory > 500
    gc.collect()
    kept = [o for o in gc.get_objects() if type(o) is NodeRoom and o.cards and o.cards[0].size_mib == 77777]
    assert len(kept) < 300


@pytest.mark.parametrize("size", [1, 2**62, 2**64 - 1])
def test_absurd_amounts_stop_nothing(size):
    greedy = tenant("x", "a-0", 2**29)
    greedy["spec"]["containers"][0]["resources"]["limits"] |= {"cpu": "1e2000", "memory": "1e2000"}
    placing = Placing(node("a", size, size, allocatable={"cpu": "1e30"}), node("b", 16000, 16000))
    placing.ledger.observe_pod(greedy)
    placing.teach(1000, {COUNT: 2, MEMORY: 500}, rounds=10)
    assert placing.placer.best(placing.demand({MEMORY: 1000, "cpu": "1e2000"}), ["a", "b"])

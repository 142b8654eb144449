import random

import numpy as np
import pytest

from allocator.state.demand import Demand
from gpuslice.core import names
from gpuslice.core.inventory import Card
from tests.allocator.policy.placing import Placing
from tests.builders import CORES, COUNT, MEMORY, PERCENT, node, tenant

WHOLE = {COUNT: 1, CORES: 100}


def test_equal_pods_fill_cards_of_different_sizes_exactly():
    placing = Placing(node("mixed", 46068, 15360), node("small", 15360))
    assert sum(placing.place(2000) is not None for _ in range(40)) == 37


@pytest.mark.parametrize("seed", range(10))
def test_in_a_small_cluster_a_share_opens_an_idle_card_only_if_no_used_one_holds_it(seed):
    chance = random.Random(seed)
    placing = Placing(node("a", 16384, 16384), node("b", 16384, 16384))
    for _ in range(25):
        memory = chance.choice((500, 1024, 2000, 3000, 5000, 7000))
        used = {f"{n}-{i}": c for n, room in placing.ledger.rooms.items() for i, c in enumerate(room.cards) if c.pods}
        cards = placing.place(memory)
        if any(card.free_mib >= memory for card in used.values()):
            assert cards[0] in used


def test_small_shares_leave_every_other_card_for_whole_card_pods():
    placing = Placing(node("rack", *[11178] * 8))
    assert len({placing.place(memory)[0] for memory in (1024, 2560, 2048, 1024, 3000)}) == 1
    assert all(placing.place(WHOLE) for _ in range(7))


def test_a_whole_card_pod_takes_the_smallest_card():
    assert Placing(node("a", 81920), node("b", 16384), node("c", 24576)).place(WHOLE) == ["b-0"]


def test_pods_gather_on_few_nodes_so_that_a_whole_node_stays_free():
    placing = Placing(*(node(name, *[16384] * 4) for name in "abc"))
    for limits in (WHOLE, 9000, WHOLE, 9000, 4000, WHOLE, WHOLE):
        placing.place(limits)
    assert placing.place({COUNT: 4, CORES: 100})


def test_it_passes_over_the_tightest_card_when_that_would_strand_the_rest():
    placing = Placing(node("a", 16000), node("b", 16000))
    placing.teach(4000, 6000)
    for each in (tenant("x", "a-0", 9000), tenant("y", "b-0", 6000)):
        placing.ledger.observe_pod(each)
    # 7000 less 4000 holds nothing. 10000 less 4000 holds a 6000, and so does the 7000.
    assert placing.place(4000) == ["b-0"]


def test_cores_go_where_they_strand_no_memory():
    placing = Placing(node("a", 16000), node("b", 16000))
    placing.teach({MEMORY: 4000, CORES: 20})
    for each in (tenant("x", "a-0", 8000, cores=60), tenant("y", "b-0", 4000, cores=20)):
        placing.ledger.observe_pod(each)
    assert placing.place({MEMORY: 4000, CORES: 40}) == ["b-0"]


def test_a_pod_that_is_heavy_on_cpu_goes_where_cpu_is_spare():
    placing = Placing(node("lean", *[16000] * 4, allocatable={"cpu": "32"}), node("rich", *[16000] * 4))
    placing.teach({**WHOLE, "cpu": "8"})
    assert placing.place({**WHOLE, "cpu": "24"}) == ["rich-0"]


def test_a_single_card_pod_goes_to_the_node_that_no_wide_pod_can_use():
    spoiled = node("spoiled", *[16000] * 8, allocatable={"cpu": "50"})
    placing = Placing(node("intact", *[16000] * 8), spoiled)
    placing.teach({COUNT: 8, CORES: 100, "cpu": "56"}, rounds=20)
    assert placing.place({**WHOLE, "cpu": "7"}) == ["spoiled-0"]


def test_a_pod_that_takes_any_model_keeps_off_the_one_that_others_need():
    placing = Placing(node("a", Card("a-0", 0, "NVIDIA L4", 16000)), node("b", 16000))
    assert placing.placer.best(placing.demand(4000), ["a", "b"]).node == "a"
    placing.teach(4000, annotations={names.USE_MODELS: "L4"})
    assert placing.place(4000) == ["b-0"]


def test_a_small_share_keeps_off_the_only_cards_that_hold_the_large_ones():
    placing = Placing(*(node(f"n{n}", *[16000] * 8) for n in range(40)), node("large", *[48000] * 8))
    placing.teach(24000, 4000)
    placing.ledger.observe_pod(tenant("x", "large-0", 24000))
    assert not placing.place(4000)[0].startswith("large")


def test_containers_of_one_pod_share_a_card_that_holds_them_all():
    assert Placing(node("a", 16000, 16000)).place(3000, {PERCENT: 25}, 2000, init=[("init", 15000)]) == ["a-0"]


def test_the_order_of_the_nodes_changes_nothing():
    placing = Placing(*(node(name, 16000) for name in "abc"))
    assert {placing.placer.best(placing.demand(1000), list(order)).node for order in ("abc", "cba", "bca")} == {"a"}


def test_shares_of_several_cards_make_the_forecast_lean_on_tight_packing():
    def split_demand(limits):
        placing = Placing(*(node(f"n{n}", *[24576] * 4) for n in range(20)))
        for _ in range(30):
            assert placing.place(limits)
        return placing.placer.learner.forecast.split_demand

    assert split_demand({MEMORY: 8000, COUNT: 2}) == 1
    assert split_demand({MEMORY: 8000}) == split_demand({PERCENT: 100, COUNT: 2}) == 0


def test_the_last_places_for_a_wide_pod_are_defended_and_plentiful_ones_are_not():
    def chosen(intact_nodes):
        intact = (node(f"intact{n}", *[16000] * 8) for n in range(intact_nodes))
        placing = Placing(*intact, node("spoiled", *[16000] * 8, allocatable={"cpu": "24"}))
        placing.teach({COUNT: 8, CORES: 100, "cpu": "32"}, *[{**WHOLE, "cpu": "4"}] * 8, rounds=10)
        return placing.place({**WHOLE, "cpu": "12"})[0]

    # On the spoiled node it leaves seven cards with CPU for three.
    assert chosen(2).startswith("spoiled")
    assert chosen(60).startswith("intact")


def test_a_place_gets_dearer_as_the_others_fill_and_cheaper_as_they_empty():
    placing = Placing(*(node(f"n{n}", *[16000] * 4) for n in range(30)))
    placing.teach({COUNT: 4, CORES: 100}, *[WHOLE] * 4, rounds=20)

    def cost():
        return placing.placer.best(placing.demand(WHOLE), ["n0"]).cost

    plentiful = cost()
    for n in range(1, 30):
        placing.ledger.observe_pod(tenant(f"t{n}", f"n{n}-0", 1000))
    assert cost() > plentiful + 8000
    for n in range(1, 30):
        placing.ledger.forget_pod(f"uid-t{n}")
    assert cost() < plentiful + 1000


def test_no_node_is_kept_for_a_wide_pod_that_refuses_its_model():
    def of_model(name, model):
        return node(name, *(Card(f"{name}-{n}", n, model, 16000) for n in range(4)))

    placing = Placing(of_model("a", "A100"), of_model("b", "L4"))
    placing.teach({COUNT: 4, CORES: 100}, rounds=20, annotations={names.USE_MODELS: "A100"})
    before = {each.node: each.cost for each in placing.placer.fitting(placing.demand(1000), ["a", "b"])}
    # Once both nodes are spoiled, only `a` has lost a place.
    for name in "ab":
        placing.ledger.observe_pod(tenant(name, f"{name}-0", 16000))
    after = {each.node: each.cost for each in placing.placer.fitting(placing.demand(1000), ["a", "b"])}
    assert (before["a"] - after["a"]) - (before["b"] - after["b"]) > 8000


def test_a_node_keeps_enough_cpu_for_its_last_card():
    placing = Placing(node("a", 16000, allocatable={"cpu": "8"}), node("b", 16000, 16000, allocatable={"cpu": "12"}))
    placing.teach({**WHOLE, "cpu": "8"})
    # On `a`, half a CPU less loses the only card. `b` has CPU for one of its cards either way.
    assert placing.placer.best(Demand(None, cpu_milli=500), ["a", "b"]).node == "b"


def test_cpu_is_taken_where_light_pods_can_still_fill_the_cards():
    placing = Placing(*(node(name, *[16000] * 8, allocatable={"cpu": cpu}) for name, cpu in (("a", "20"), ("b", "50"))))
    placing.teach({**WHOLE, "cpu": "2"}, {**WHOLE, "cpu": "14"})
    # Both are short of the mean, 8 for each card. The light pods need 16 in all, which `a` would no longer have.
    a, b = placing.placer.fitting(Demand(None, cpu_milli=6000), ["a", "b"])
    assert a.cost > b.cost + 500


def test_appetites_average_out_on_a_roomy_node():
    placing = Placing(node("a", 16000))
    placing.teach({MEMORY: 4000, "cpu": "1"}, {MEMORY: 4000, "cpu": "7"})
    # Room for one pod and for a hundred, each with the mean's CPU. Were the parts alike, pods would scatter.
    free_mib = np.array([4000.0, 400_000.0])
    one, hundred = placing.placer.learner.forecast.starved(free_mib, free_mib, np.zeros(2)) / free_mib
    assert one == pytest.approx(3 / 14, rel=0.05)
    assert hundred == pytest.approx(one / 10)

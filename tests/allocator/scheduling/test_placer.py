"""The placer restates the rules of fitting for arrays, so it is checked against them on random clusters."""

import random
from dataclasses import replace

import pytest

from allocator.policy import score_cache
from allocator.policy.table import RoomTable
from allocator.scheduling.placer import Unfinished
from allocator.state.demand import Demand
from allocator.state.fit import eligible, fits
from allocator.state.room import taken_per_card
from gpuslice.core import names
from gpuslice.core.inventory import Card
from gpuslice.core.pods import Phase
from gpuslice.core.request.model import ContainerRequest, PodRequest, Share
from gpuslice.core.request.selector import CardSelector
from tests.allocator.policy.placing import Placing
from tests.builders import CORES, COUNT, MEMORY, instances, ledger_of, node, tenant


def random_node(name, chance):
    cards = [
        Card(
            f"{name}-{index}",
            index,
            chance.choice(("T4", "A100")),
            chance.choice((8000, 15109, 40000)),
            healthy=chance.random() > 0.1,
            numa=chance.choice((None, 0, 1)),
            nvlink=(index ^ 1,) if chance.random() < 0.3 else (),
        )
        for index in range(chance.choice((0, 1, 2, 4, 9)))
    ]
    cards += instances(name, *chance.choices((4864, 8000, 20096), k=chance.choice((0, 0, 3))), parent_index=9)
    allocatable = {names.SLOT: chance.choice(("0", "3", "512", "512")), **chance.choice(({}, {}, {COUNT: "2"}))}
    return node(name, *cards, draining=chance.random() < 0.1, allocatable=allocatable)


def random_demand(chance):
    if chance.random() < 0.1:
        return Demand(None, 1000, 0, ((COUNT, chance.randint(1, 3)),))
    containers = []
    for number in range(chance.choice((1, 1, 1, 2, 3))):
        memory = chance.choice((None, 1, 4000, 8000, 15109, 30000))
        percent, charged = chance.choice((1, 50, 100)), chance.choice((None, 8000))
        share = Share(chance.choice((1, 1, 2, 3)), memory, percent, chance.choice((0, 0, 30, 70, 100)), charged)
        containers.append(ContainerRequest(f"c{number}", chance.choice(list(Phase)), share))
    selectors = (
        *[CardSelector()] * 4,
        CardSelector(use_models=("t4",)),
        CardSelector(avoid_models=("t4",)),
        CardSelector(mig=True),
        CardSelector(mig=False),
        CardSelector(use_uuids=frozenset({"n1-0", "n2-0", "n2-1"})),
        CardSelector(avoid_uuids=frozenset({"n1-0", "n3-1"})),
    )
    policies = [chance.choice(("pack", "spread", None)) for _ in range(2)]
    containers.sort(key=lambda container: container.phase is Phase.APP)
    same_card = chance.random() < 0.2 and all(container.share.cards == 1 for container in containers)
    request = PodRequest(tuple(containers), same_card, chance.choice(selectors), *policies)
    resources = chance.choice((((names.SLOT, len(containers)),), ((names.SLOT, 1), (COUNT, 3)), ((names.SLOT, 1),), ()))
    return Demand(request, 1000, 2**30, resources)


@pytest.mark.parametrize("seed", range(12))
def test_it_offers_exactly_the_nodes_that_fit_and_overbooks_nothing(seed):
    chance = random.Random(seed)
    placing = Placing(*(random_node(f"n{n}", chance) for n in range(10)), maxPodsPerGpu=3, headroomMiB=seed % 2 * 100)
    ledger, placer = placing.ledger, placing.placer
    # The ledger's order varies with Python's hash seed, and decides after which pod a forecast is ready.
    nodes = [*sorted(ledger.rooms), "unknown"]
    demands = [random_demand(chance) for _ in range(40)]
    offers = 0
    for _ in range(200):
        demand = chance.choice(demands)
        rooms, offered = placer.rooms_seen_by(demand, nodes), placer.fitting(demand, nodes)
        assert [each.node for each in offered] == [name for name in nodes if fits(demand, rooms[name])]
        assert placer.best(demand, nodes) == min(offered, key=lambda each: (each.cost, each.node), default=None)
        for each in offered if demand.request else ():
            offers += 1
            cards = rooms[each.node].cards
            for container, chosen in zip(demand.request.containers, each.assignment, strict=True):
                assert len(set(chosen)) == container.share.cards
                assert not (container.share.exclusive and any(cards[position].pods for position in chosen))
            for position, (memory, cores) in taken_per_card(demand.request, each.assignment, cards).items():
                assert eligible(cards[position], demand.request)
                assert memory <= cards[position].free_mib and cores <= cards[position].free_cores

        change = chance.random()
        if change < 0.6:
            placing.place({MEMORY: chance.choice((1000, 4000, 7000)), CORES: chance.choice((0, 30, 100))})
        elif change < 0.9 and ledger.bound:
            ledger.forget_pod(chance.choice(list(ledger.bound)))
        else:
            ledger.observe_node(random_node(f"n{chance.randrange(10)}", chance))
    assert offers > 20


def test_a_node_that_need_not_queue_comes_before_a_better_fit():
    placing = Placing(node("a", 16000), node("b", 16000), tenant("x", "a-0", 8000))
    busy = {name: replace(room, busy=True).shared() for name, room in placing.ledger.rooms.items()}
    demand = placing.demand(8000)
    assert placing.placer.best(demand, ["a", "b"], {"a": busy["a"]}).node == "b"
    assert placing.placer.best(demand, ["a", "b"], busy).node == "a"


def test_a_plugin_that_picks_its_own_cards_decides():
    placing = Placing(node("a", 16000, 16000), tenant("x", "a-0", 8000))

    def best(choice):
        room = replace(placing.ledger.rooms["a"], chooser=lambda request, cards: choice).shared()
        return placing.placer.best(placing.demand(8000), ["a"], {"a": room})

    assert best(((1,),)).assignment == ((1,),)
    assert best(None) is None


def test_a_search_that_runs_out_of_steps_continues_where_it_stopped(monkeypatch):
    monkeypatch.setattr(score_cache, "STEPS_PER_DECISION", 0)
    placing = Placing(node("a", 10000, 10000), node("b", 10001, 10001), node("c", 12000, 12000))
    demand = placing.demand(6000, 6000, 6000)
    for _ in range(2):
        with pytest.raises(Unfinished):
            placing.placer.best(demand, ["a", "b", "c"])
    assert placing.placer.best(demand, ["a", "b", "c"]).node == "c"


def test_no_nodes():
    placing = Placing()
    assert placing.placer.best(placing.demand(1000), []) is None
    assert placing.placer.fitting(placing.demand(1000), []) == []


def test_one_very_wide_node_does_not_widen_the_arrays_of_the_others():
    table = RoomTable()
    rooms = ledger_of(node("wide", *[100] * 64), node("usual", 100, 100)).rooms
    rows = table.rows_of([rooms["wide"], rooms["usual"]], 2)
    assert table.distances_in(table.take(rows[1:])).shape == (1, 2, 2)
    assert table.take(rows).cards.free_mib.shape == (2, 64)

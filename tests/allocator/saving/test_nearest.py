"""Seeded clusters, with the choice held against a search of every set of cards."""

import random
from itertools import combinations

import pytest

from allocator.gangs.peers import Rules, Term
from allocator.gangs.planning import Member
from allocator.saving.nearest import nearest
from allocator.scheduling.placer import Placer
from allocator.state.reservation import Stage
from tests.builders import CORES, COUNT, MEMORY, info_of, ledger_of, node, pod, tenant

# It is given the rooms to look at. One for each ledger would spend its time learning their pods.
PLACER = Placer(ledger_of())


def cluster(chance):
    """The ledger, and each card's size and free MiB by node."""
    objects, cards = [], {}
    for name in "abcde"[: chance.randint(1, 5)]:
        sizes = [chance.choice((8000, 16000)) for _ in range(chance.randint(1, 4))]
        held = [[chance.randrange(300, size // 3, 300) for _ in range(chance.randint(0, 3))] for size in sizes]
        objects.append(node(name, *sizes))
        for card, shares in enumerate(held):
            objects += [tenant(f"{name}{card}{n}", f"{name}-{card}", mib, 20) for n, mib in enumerate(shares)]
        cards[name] = [(size, size - sum(shares)) for size, shares in zip(sizes, held, strict=True)]
    return ledger_of(*objects), cards


def choose(ledger, members, needed=None, **more):
    return nearest(members, needed or len(members), ledger.snapshot(), PLACER, **more)


def test_one_pod_gets_the_nearest_cards_of_the_nodes_that_it_may_use():
    chance, outcomes = random.Random(0), set()
    for ledger, cards in [cluster(chance) for _ in range(20)] * 8:
        mib, count = chance.randrange(4000, 17000), chance.randint(1, 3)
        allowed = frozenset(chance.sample(sorted(cards), chance.randint(1, len(cards))))
        members = [Member(info_of(pod("p", {MEMORY: mib, COUNT: count}), ledger), allowed)]
        options = (chosen for name in allowed for chosen in combinations(cards[name], count))
        gaps = [sum(max(0, mib - free) for _, free in each) for each in options if all(mib <= s for s, _ in each)]
        saving = choose(ledger, members)
        assert (saving and saving.distance) == min(gaps, default=None)
        if saving:
            assert saving.places[0].node in allowed
            assert choose(ledger, members, kept=saving.places) == saving
        outcomes.add(saving and bool(saving.distance))
    assert outcomes == {None, False, True}


def test_saved_room_holds_the_whole_gang_as_soon_as_the_distance_is_gone():
    chance, drained = random.Random(1), 0
    for _ in range(60):
        ledger, cards = cluster(chance)
        shapes = [7000, 12000, {CORES: 100}, {MEMORY: 6000, COUNT: 2}, {MEMORY: 1000, CORES: 70}]
        pods = [pod(f"m{n}", *chance.choices(shapes, k=chance.choice((1, 1, 2)))) for n in range(chance.randint(1, 4))]
        members = [Member(info_of(each, ledger), frozenset(cards)) for each in pods]
        saving, tenants = choose(ledger, members), chance.sample(sorted(ledger.bound), len(ledger.bound))
        while saving and saving.distance and tenants:
            ledger.forget_pod(tenants.pop())
            before, saving = saving, choose(ledger, members, kept=saving.places)
            assert saving.distance <= before.distance
            assert saving.places == before.places or 2 * saving.distance <= before.distance
            drained += not saving.distance
        if saving:
            assert sorted(each.pod.name for each in saving.places) == [each.pod.name for each in members]
            ledger.reserve_all(saving.places, Stage.HELD, 0)
            assert all(c.free_mib >= 0 and c.free_cores >= 0 for room in ledger.rooms.values() for c in room.cards)
    assert drained > 5


@pytest.mark.parametrize(
    ("rule", "nodes"),
    [(None, ["a", "a", "b"]), ("avoids", ["a", "b", "c"]), ("seeks", ["a", "a", "c"])],
)
def test_a_gangs_room_follows_the_rules_among_its_members(rule, nodes):
    zones = {"a": "east", "b": "west", "c": "east"}
    held = {"a-0": 3000, "a-1": 4000, "b-0": 5000, "b-1": 9000, "c-0": 9000, "c-1": 6000}
    made = [node(name, 10000, 10000, labels={"zone": zone}) for name, zone in zones.items()]
    ledger = ledger_of(*made, *(tenant(card, card, mib) for card, mib in held.items()))
    terms = frozenset([Term("zone" if rule == "seeks" else "", b"all")])
    rules = Rules(**{rule: terms}, matches=terms) if rule else Rules()
    members = [Member(info_of(pod(f"m{n}", 8000), ledger), frozenset(zones), rules) for n in range(3)]
    saving = choose(ledger, members)
    assert sorted(each.node for each in saving.places) == nodes
    assert saving.distance == {None: 6000, "avoids": 8000, "seeks": 7000}[rule]


def test_a_node_whose_cpu_no_gpu_pod_holds_is_passed_over():
    def with_cpu(made):
        made["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "40"}
        return made

    plain = with_cpu(pod("plain", {}, nodeName="a"))
    ledger = ledger_of(node("a", 10000), node("b", 10000), plain, with_cpu(tenant("x", "b-0", 9000)))
    saving = choose(ledger, [Member(info_of(with_cpu(pod("p", 8000)), ledger), frozenset("ab"))])
    assert saving.places[0].node == "b"


@pytest.mark.parametrize(("step", "is_saved"), [(0, True), (1, False)], ids=["alike", "unlike"])
def test_nothing_is_saved_for_a_gang_whose_members_are_too_unlike_to_weigh(step, is_saved):
    ledger = ledger_of(*(node(f"n{index}", 16000) for index in range(70)))
    pods = [info_of(pod(f"m{index}", 9000 + step * index), ledger) for index in range(64)]
    members = [Member(each, frozenset(ledger.nodes)) for each in pods]
    assert bool(nearest(members, len(members), ledger.snapshot(), PLACER)) is is_saved

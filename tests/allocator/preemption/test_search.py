"""Whom a search picks, where the victim or the preemptor is a gang."""

import math
import random

import pytest

from allocator.gangs.planning import plan_gang
from allocator.preemption import planning
from allocator.preemption.budgets import Budget
from allocator.preemption.members import units_of
from allocator.preemption.search import find_evictions
from allocator.scheduling.placer import Placer
from allocator.state.predicates import REQUIRED
from allocator.state.reservation import Stage
from tests.allocator.preemption.bench import evictions, gang, in_gang, members_of, plain, waiting_gang
from tests.builders import COUNT, MEMORY, info_of, ledger_of, node, pod, tenant

URGENT = pod("urgent", 10, priority=100)
TRAIN = {"labels": {"app": "train"}}


def victims(objects, pods=(URGENT,), **more):
    found = evictions(ledger_of(*objects), pods, **more)
    return found and sorted(victim.name for victim in found.victims)


def training(**launcher):
    workers = tenant("w0", "a-0", 10, **TRAIN), tenant("w1", "b-0", 10, **TRAIN)
    return [node("a", 10), node("b", 10), node("cpu"), *gang("train", *workers, plain("launcher", "cpu", **launcher))]


def test_a_gang_goes_whole_across_nodes_with_its_members_that_have_no_gpu():
    assert victims(training()) == ["launcher", "w0", "w1"]


def test_one_member_that_must_stay_keeps_the_whole_gang():
    assert victims(training(priority=100)) is None
    assert victims(training(), spared=["uid-launcher"]) is None


@pytest.mark.parametrize(("allowed", "goes"), [(2, False), (3, True)])
def test_a_budget_counts_all_members_together(allowed, goes):
    budget = Budget("default", {"matchLabels": TRAIN["labels"]}, allowed)
    assert bool(victims(training(**TRAIN), budgets=[budget])) == goes


def test_a_gang_costs_all_its_members_but_priority_comes_first():
    def beside(priority):
        return victims([*training(), node("c", 10), *(tenant(n, "c-0", 5, priority=priority) for n in "xy")])

    assert beside(0) == ["x", "y"]
    assert beside(1) == ["launcher", "w0", "w1"]


def test_lone_pods_are_found_among_more_nodes_of_a_gang_than_are_planned():
    nodes = [node(f"n{n}", 10) for n in range(64)]
    job = gang("job", *(tenant(f"w{n}", f"n{n}-0", 10) for n in range(64)))
    assert victims([*nodes, *job, node("z", 10), tenant("x", "z-0", 5), tenant("y", "z-0", 5)]) == ["x", "y"]


def test_a_group_of_unknown_size_is_no_gang():
    group = {"labels": {"scheduling.x-k8s.io/pod-group": "train"}}
    assert len(victims([node("a", 10, 10), tenant("x", "a-0", 10, **group), tenant("y", "a-1", 10, **group)])) == 1


@pytest.mark.parametrize("stage", [Stage.HELD, Stage.BINDING])
def test_a_gang_that_is_being_bound_loses_neither_its_pods_nor_its_holds(stage):
    first, second = gang("train", tenant("w0", "a-0", 10), pod("w1", 10))
    ledger = ledger_of(node("a", 10, 10), first, second)
    ledger.reserve(info_of(second, ledger), "a", ((1,),), stage, math.inf)
    assert evictions(ledger, [URGENT]) is None


def test_a_gang_evicts_only_if_all_of_it_then_fits():
    objects = [node("a", 10, 10, 10), tenant("x", "a-0", 10), tenant("peer", "a-1", 10, priority=100)]
    assert victims(objects, waiting_gang(10, 10)) == ["x"]
    assert victims(objects, waiting_gang(10, 10, 10)) is None


def test_a_gang_goes_by_its_weakest_member_and_never_evicts_its_own():
    objects = [node("a", 10, 10), tenant("x", "a-0", 10, priority=50)]
    assert victims(objects, gang("g", pod("p", 10, priority=100), pod("q", 10, priority=50))) is None
    own, *rest = gang("g", tenant("own", "a-0", 10), pod("p", 10, priority=9), pod("q", 10, priority=9))
    assert victims([node("a", 10, 10), own], rest) is None


def test_room_that_a_victim_frees_elsewhere_spares_an_earlier_victim():
    assert victims([*training(), node("c", 10), tenant("x", "c-0", 10)], waiting_gang(10, 10)) == [
        "launcher",
        "w0",
        "w1",
    ]


def test_the_victims_of_all_members_share_a_budget():
    web = [each for n in range(60) for each in (node(f"n{n}", 10), tenant(f"web{n}", f"n{n}-0", 10, **TRAIN))]
    objects = [*web, node("z", 10), tenant("dear", "z-0", 10, priority=5)]
    budgets = [Budget("default", {"matchLabels": TRAIN["labels"]}, 1)]
    assert victims(objects, waiting_gang(10, 10), budgets=budgets) == ["dear", "web0"]
    assert victims(objects, waiting_gang(10, 10, 10), budgets=budgets) is None


def test_a_gang_evicts_for_cpu_too():
    def beside(priority):
        objects = [node("a", 10, 10), tenant("x", "a-0", 10), plain("hog", "a", 30, priority=priority)]
        return victims([*objects, plain("small", "a", 1)], waiting_gang(*[{MEMORY: 10, "cpu": 20}] * 2))

    assert beside(0) == ["hog", "x"]
    assert beside(100) is None


@pytest.mark.parametrize(("cap", "expected"), [(20, ["x", "y"]), (19, None)])
def test_a_gang_evicts_only_within_its_quota(cap, expected):
    others = [tenant("x", "a-0", 10), tenant("y", "a-1", 10)]
    for each in others:
        each["metadata"]["namespace"] = "other"
    ledger = ledger_of(node("a", 10, 10), *others)
    metadata = {"name": "q", "namespace": "default", "uid": "q"}
    ledger.observe_quota({"metadata": metadata, "spec": {"hard": {f"limits.{MEMORY}": cap}}})
    found = evictions(ledger, waiting_gang(10, 10))
    assert (found and sorted(victim.name for victim in found.victims)) == expected


def test_members_are_kept_apart_or_together_as_they_ask():
    def asking(kind, key):
        term = {"labelSelector": {"matchLabels": TRAIN["labels"]}, "topologyKey": key}
        return waiting_gang(10, 10, affinity={kind: {REQUIRED: [term]}}, **TRAIN)

    objects = [node("a", 10, labels={"host": "a"}), node("b", 10, 10, labels={"host": "b"})]
    objects += [tenant("a0", "a-0", 10, priority=2), tenant("b0", "b-0", 10), tenant("b1", "b-1", 10, priority=1)]
    assert victims(objects, asking("podAntiAffinity", "host")) == ["a0", "b0"]
    objects[2]["spec"]["priority"] = -1
    assert victims(objects, asking("podAffinity", "host")) == ["b0", "b1"]


def random_cluster(rng):
    cards = {f"n{n}-{c}": 12 for n in range(rng.randint(2, 4)) for c in range(2)}
    pods = []
    for number in range(rng.randint(6, 16)):
        card, size = rng.choice([*cards]), rng.choice([3, 4, 6, 12])
        more = {"priority": rng.choice([0, 0, 1, 2, 100]), "labels": {"app": rng.choice("ab")}}
        if rng.random() < 0.15:
            pods.append(plain(f"t{number}", card[:2], rng.choice([1, 20]), **more))
        elif cards[card] >= size:
            cards[card] -= size
            pods.append(tenant(f"t{number}", card, size, **more))
    for each in pods:
        if (name := rng.choice("gh--")) != "-":
            in_gang(name, 2, each)
    return [*(node(name, 12, 12) for name in sorted({card[:2] for card in cards})), *pods]


def fits_without(ledger, members, gone):
    snapshot = ledger.snapshot()
    for each in gone:
        snapshot.remove_pods(each.node, [each])
    return plan_gang(members, snapshot, Placer(ledger)).fits


@pytest.mark.parametrize("alike", [True, False])
def test_on_any_cluster_gangs_go_whole_and_only_when_all_then_fit_and_none_needlessly(alike):
    evicting = gangs_evicted = refused = 0
    for seed in range(100):
        rng = random.Random(seed)
        ledger, count = ledger_of(*random_cluster(rng)), rng.randint(2, 4)
        wishes = [
            {
                MEMORY: rng.choice([4, 6, 8, 12]),
                COUNT: rng.choice([1, 1, 2 - alike]),
                "cpu": rng.choice([1, 24]),
            }
            for _ in range(count)
        ]
        pods = waiting_gang(*(wishes[:1] * count if alike else wishes))
        members = members_of(pods, ledger)
        budgets = [Budget("default", {"matchLabels": {"app": "a"}}, rng.randint(0, 3))] * (seed % 3 == 0)
        if fits_without(ledger, members, ()):
            continue
        if (found := evictions(ledger, pods, budgets=budgets)) is None:
            units = units_of(ledger.bound.values(), ledger)
            weaker = [each for unit in units if all(p.priority < 100 for p in unit) for each in unit]
            assert budgets or not alike or not fits_without(ledger, members, weaker), seed
            refused += 1
            continue
        gone = set(found.victims)
        assert len(gone) == len(found.victims) and all(victim.priority < 100 for victim in gone), seed
        assert all(sum(map(budget.covers, gone)) <= budget.allowed for budget in budgets), seed
        for state in ledger.gangs.states.values():
            assert gone.isdisjoint(state.running) or gone.issuperset(state.running), seed
        assert len(found.members) == count and fits_without(ledger, found.members, gone), seed
        for unit in units_of(gone, ledger):
            assert not fits_without(ledger, members, gone - set(unit)), seed
        evicting += 1
        gangs_evicted += any(victim.gang for victim in gone)
    assert min(evicting, gangs_evicted, refused) >= 10


@pytest.mark.parametrize("sizes", [[1000] * 16, range(1000, 984, -1)])
def test_the_work_does_not_grow_with_members_times_nodes(sizes, monkeypatch):
    monkeypatch.setattr(planning, "_NODES_RANKED", 500)
    ledger = ledger_of(*(each for n in range(500) for each in (node(f"n{n}", 1000), tenant(f"t{n}", f"n{n}-0", 900))))
    steps = sum(1 for _ in find_evictions(members_of(waiting_gang(*sizes), ledger), ledger, Placer(ledger)))
    assert 500 < steps < 500 + 16 * 100


def test_the_ledger_may_change_at_every_pause():
    for seed in range(40):
        rng = random.Random(seed)
        objects = random_cluster(rng)
        ledger = ledger_of(*objects)
        for _ in find_evictions(members_of(waiting_gang(8, 8, 8), ledger), ledger, Placer(ledger)):
            changed = rng.choice(objects)
            if "containers" in changed["spec"]:
                ledger.forget_pod(changed["metadata"]["uid"]) if rng.random() < 0.3 else ledger.observe_pod(changed)
            elif rng.random() < 0.3:
                ledger.forget_node(changed["metadata"]["uid"])
            else:
                ledger.observe_node(node(changed["metadata"]["name"], *[12] * rng.randint(1, 2)))
        assert not ledger.reservations

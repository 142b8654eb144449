import random
from itertools import product

import pytest

from allocator.gangs.peers import rules_among
from allocator.gangs.planning import Member, plan_gang
from allocator.scheduling.placer import Placer
from allocator.state.info import REQUIRED
from allocator.state.reservation import Stage
from tests.builders import COUNT, MEMORY, info_of, ledger_of, node, pod, tenant

JOB = {"job": "train"}


def related(kind, key, labels=JOB):
    return {kind: {REQUIRED: [{"topologyKey": key, "labelSelector": {"matchLabels": labels}}]}}


def host(name, *cards, zone="z", **more):
    return node(name, *cards, labels={"host": name, "zone": zone}, **more)


def planned(ledger, pods, nodes=None, needed=None):
    rules = rules_among([(each["spec"], each["metadata"]["labels"]) for each in pods], "default")
    allowed = [frozenset(each) for each in nodes or [ledger.nodes] * len(pods)]
    members = [Member(info_of(each, ledger), *rest) for each, *rest in zip(pods, allowed, rules, strict=True)]
    return plan_gang(members, ledger.snapshot(), Placer(ledger), needed)


def workers(count, limits, **more):
    return [pod(f"w{n}", limits, labels=JOB, **more) for n in range(count)]


def nodes_of(plan):
    assert plan.fits
    return sorted(each.node for each in plan.placed)


def test_a_plan_that_falls_short_says_how_many_fit_and_changes_nothing():
    ledger = ledger_of(node("a", 10, 10), node("b", 10), tenant("t", "b-0", 5))
    before = dict(ledger.rooms)
    plan = planned(ledger, workers(3, 8))
    assert (plan.fits, len(plan.placed), plan.stuck.pod.name) == (False, 2, "w2")
    assert ledger.rooms == before


def test_members_count_against_the_quota_together():
    ledger = ledger_of(node("a", 10, 10, 10))
    metadata = {"uid": "q", "name": "q", "namespace": "default"}
    ledger.observe_quota({"metadata": metadata, "spec": {"hard": {f"limits.{MEMORY}": "20"}}})
    assert [planned(ledger, workers(count, 8)).fits for count in (2, 3)] == [True, False]


def test_members_count_against_the_cpu_together():
    ledger = ledger_of(node("a", 10, allocatable={"cpu": "3"}), node("b", 10, allocatable={"cpu": "3"}))
    assert nodes_of(planned(ledger, workers(2, {MEMORY: 1, "cpu": 2}))) == ["a", "b"]
    assert not planned(ledger, workers(3, {MEMORY: 1, "cpu": 2})).fits


def test_members_with_several_cards_interlock():
    assert planned(ledger_of(node("a", 8, 8, 8)), workers(3, {MEMORY: 4, COUNT: 2})).fits


def test_anti_affinity_and_host_ports_put_one_member_on_each_node():
    ledger = ledger_of(*(host(name, 10, 10) for name in "abc"))
    with_ports = workers(4, 1)
    for each in with_ports:
        each["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
    for pods in (workers(4, 1, affinity=related("podAntiAffinity", "host")), with_ports):
        assert nodes_of(planned(ledger, pods[:3])) == ["a", "b", "c"]
        assert not planned(ledger, pods).fits


def test_affinity_finds_the_one_zone_that_holds_all():
    small = [host(f"a{n}", 8, zone=f"small{n // 2}") for n in range(20)]
    ledger = ledger_of(*small, host("x", 10, 10, zone="large"), host("y", 10, zone="large"))
    assert nodes_of(planned(ledger, workers(3, 8, affinity=related("podAffinity", "zone")))) == ["x", "x", "y"]
    assert not planned(ledger, workers(4, 8, affinity=related("podAffinity", "zone"))).fits


def test_workers_follow_their_leader():
    pods = workers(2, 8, affinity=related("podAffinity", "host", {"role": "leader"}))
    pods.append(pod("leader", 8, labels={"role": "leader"}))
    assert nodes_of(planned(ledger_of(host("a", 8, 8), host("b", 10, 10, 10)), pods)) == ["b"] * 3


def test_with_members_to_spare_the_first_go_unless_only_others_fit():
    pods = [pod("large", 9), pod("small", 5), pod("smaller", 4)]
    for cards, names in (((10, 10), {"large", "small"}), ((10,), {"small", "smaller"})):
        plan = planned(ledger_of(node("a", *cards)), pods, needed=2)
        assert plan.fits
        assert {each.pod.name for each in plan.placed} == names


def test_a_large_gang_fills_the_cluster():
    ledger = ledger_of(*(node(f"n{n}", *[16] * 8) for n in range(20)))
    assert planned(ledger, workers(320, 8)).fits
    assert len(planned(ledger, workers(321, 8)).placed) == 320


@pytest.mark.parametrize("seed", range(150))
def test_a_small_gang_is_placed_exactly_when_some_arrangement_exists(seed):
    rng = random.Random(seed)
    sizes = {name: [rng.randint(5, 9) for _ in range(rng.randint(1, 2))] for name in "ab"}
    ledger = ledger_of(*(host(name, *cards) for name, cards in sizes.items()))
    wants = [rng.randint(2, 5) for _ in range(rng.randint(3, 6))]
    nodes = [rng.choice(["ab", "ab", "ab", "a", "b"]) for _ in wants]
    apart = rng.sample(range(len(wants)), rng.choice([0, 2]))
    loner = {"labels": JOB, "affinity": related("podAntiAffinity", "host")}
    pods = [pod(f"p{n}", want, **(loner if n in apart else {})) for n, want in enumerate(wants)]

    def is_valid(places):
        used = {place: sum(w for w, p in zip(wants, places, strict=True) if p == place) for place in places}
        within = all(total <= sizes[name][card] for (name, card), total in used.items())
        allowed = all(name in each for (name, _), each in zip(places, nodes, strict=True))
        return within and allowed and len({places[n][0] for n in apart}) == len(apart)

    plan = planned(ledger, pods, nodes)
    cards = [(name, card) for name in sizes for card in range(len(sizes[name]))]
    assert plan.fits == any(map(is_valid, product(cards, repeat=len(wants))))
    if plan.fits:
        assert is_valid([(p.node, p.assignment[0][0]) for p in sorted(plan.placed, key=lambda p: p.pod.name)])
        ledger.reserve_all(plan.placed, Stage.HELD, 0)
        assert all(card.free_mib >= 0 for room in ledger.rooms.values() for card in room.cards)

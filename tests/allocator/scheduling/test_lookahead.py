"""The queue, the plans and the choice to nominate, with no cluster."""

import asyncio
import random
from itertools import islice
from types import SimpleNamespace

import pytest

from allocator.binding.binder import Binder
from allocator.extender import Extender
from allocator.scheduling.active_queue import ActiveQueue, queued_pod
from allocator.scheduling.lookahead import still_fits
from allocator.scheduling.nomination import FIELD_MANAGER, Nominator, our_nomination, pays
from allocator.state.fit import fit
from allocator.state.info import REQUIRED, unbound_pod_info
from allocator.state.predicates import PREFERRED
from allocator.state.reservation import Stage
from gpuslice.core import names
from gpuslice.core.pods import was_refused
from gpuslice.core.settings.install import NominationSettings
from tests.allocator.scheduling.test_quota import MEMORY_CAP, Bench
from tests.builders import CORES, COUNT, MEMORY, info_of, ledger_of, node, pod, tenant

REFUSED = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


def stored(made, status=None, manager=None):
    managed = [{"manager": manager, "fieldsV1": {"f:status": {"f:nominatedNodeName": {}}}}] if manager else []
    metadata = {**made["metadata"], "resourceVersion": "1", "managedFields": managed}
    return {"metadata": metadata, "spec": {**made["spec"], "schedulerName": "gpuslice"}, "status": status or {}}


def queued(made, ledger=None):
    return queued_pod(stored(made), unbound_pod_info(made, (ledger or ledger_of()).settings)[0])


def plan(bench, *pods):
    """The planned node of each pod that got a plan, by name. In brackets if it is not to be nominated."""
    made = bench.scheduler.lookahead.extend(queued(each, bench.ledger) for each in pods)
    return {p.pod.info.name: p.node and (p.node.name if p.candidates else [p.node.name]) for p in made}


def take(bench, asked):
    """Asks as kube-scheduler does: about the planned node, and then about all."""
    plans, uid = bench.scheduler.lookahead.plans, asked["metadata"]["uid"]
    nodes = sorted(bench.ledger.rooms)
    if uid in plans and (place := plans[uid].placement) and bench.scheduler.accepts(asked, place.node, planned=True):
        nodes = [place.node]
    feasible, _ = bench.scheduler.filter(asked, nodes, "term")
    assert feasible or len(nodes) > 1, "a node that was accepted is never refused"
    plans.pop(uid, None)
    if feasible:
        bench.send(asked, feasible[0])
        bench.ledger.observe_pod(bench.in_flight.pop())
    return sorted(grant.uuid for grant in bench.ledger.bound[uid].grants) if feasible else None


def with_cpu(made, cpu):
    made["spec"]["containers"][0]["resources"]["requests"] = {"cpu": cpu}
    return made


def some_pods(chance, count):
    def share():
        memory, cores = chance.choice((1000, 3000, 4096, 8192, 16384)), chance.choice((0, 0, 25, 50, 100))
        return {MEMORY: memory, CORES: cores, COUNT: chance.choice((1, 1, 1, 2))}

    return [pod(f"p{n}", *(share() for _ in range(chance.choice((1, 1, 1, 2))))) for n in range(count)]


@pytest.mark.parametrize(
    ("settings", "nodes", "backlog", "expected"),
    [({}, 500, 4, True), ({}, 499, 1000, False), ({}, 5000, 3, False), ({"enabled": False}, 5000, 1000, False)],
)
def test_only_a_backlog_on_a_large_cluster_pays(settings, nodes, backlog, expected):
    assert pays(NominationSettings(**settings), nodes, backlog) is expected


def test_the_queue_is_by_priority_and_then_arrival_and_drops_what_kube_scheduler_passed():
    queue = ActiveQueue()
    assert not queue.take("uid-early")
    for name, priority in (("early", 0), ("b", 0), ("c", 0), ("urgent", 9), ("d", 0), ("a", 0), ("b", 0)):
        queue.add(queued(pod(name, 1000, priority=priority)))
    assert [each.info.name for each in queue] == ["urgent", "b", "c", "d", "a"]
    assert queue.take("uid-urgent")
    assert not queue.take("uid-c")
    assert [each.info.name for each in queue] == ["d", "a"]


def test_the_queue_follows_a_kube_scheduler_that_has_listed_its_pods():
    queue, made = ActiveQueue(), [f"pod-{n}" for n in range(30)]
    for name in made:
        queue.add(queued(pod(name, 1000)))
    assert all(queue.take(f"uid-{name}") for name in sorted(made))


def test_a_pod_that_was_only_gated_has_not_been_refused():
    gated = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}]}
    assert [was_refused({"status": status}) for status in ({}, gated, REFUSED)] == [False, False, True]


@pytest.mark.parametrize(
    "unjudged",
    [
        pod("x", 1000, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]),
        pod("x", 1000, resourceClaims=[{"name": "nic"}]),
        pod("x", 1000, topologySpreadConstraints=[{"whenUnsatisfiable": "DoNotSchedule"}]),
        pod("x", 1000, affinity={"podAntiAffinity": {REQUIRED: [{"topologyKey": "zone"}]}}),
        pod("x", 1000, affinity={"podAffinity": {REQUIRED: [{"topologyKey": "zone"}]}}),
        pod("x", 1000, initContainers=[{"name": "proxy", "ports": [{"hostPort": 80}]}]),
        pod("x", 1000, tolerations=[{"key": f"key-{n}"} for n in range(1000)]),
    ],
)
def test_planning_stops_at_a_pod_whose_nodes_only_kube_scheduler_can_tell(unjudged):
    plain = pod("plain", 1000, volumes=[{"name": "token", "projected": {}}])
    assert plan(Bench(node("a", 16384)), plain, unjudged, pod("behind", 1000)) == {"plain": "a"}


def test_a_pod_with_preferences_is_planned_for_and_not_nominated():
    soft = {"taints": [{"key": "spot", "effect": "PreferNoSchedule"}]}
    bench = Bench(node("a", 16384, spec=soft))
    tolerant = {"tolerations": [{"key": "spot", "operator": "Exists"}]}
    assert plan(
        bench,
        pod("avoids", 1000),
        pod("prefers", 1000, affinity={"nodeAffinity": {PREFERRED: [{"weight": 1}]}}, **tolerant),
        pod("spreads", 1000, topologySpreadConstraints=[{"whenUnsatisfiable": "ScheduleAnyway"}], **tolerant),
        pod("plain", 1000, **tolerant),
    ) == {"avoids": ["a"], "prefers": ["a"], "spreads": ["a"], "plain": "a"}


def test_plans_follow_selectors_taints_cpu_and_the_count_of_pods():
    bench = Bench(
        node("a", 16384, spec={"unschedulable": True}),
        node("b", 16384, labels={"pool": "x"}, allocatable={"cpu": "4"}),
        node("c", 16384, labels={"pool": "y"}, allocatable={"pods": "1"}),
    )
    x, y = ({"nodeSelector": {"pool": pool}} for pool in "xy")
    pods = [with_cpu(pod(f"x{n}", 1000, **x), "2") for n in range(3)] + [pod(f"y{n}", 1000, **y) for n in range(2)]
    assert plan(bench, *pods) == {"x0": "b", "x1": "b", "x2": None, "y0": "c", "y1": None}


def test_a_gangs_members_are_nominated_only_once_their_room_is_booked():
    bench = Bench(node("a", 16384), node("b", 16384))
    member = pod("member", 16384, annotations={names.GANG: "job", names.GANG_SIZE: "2"})
    info, _ = unbound_pod_info(member, bench.ledger.settings)
    assert plan(bench, member, pod("behind", 1000)) == {}
    assert not bench.scheduler.accepts(member, "a", planned=False)
    bench.ledger.reserve(info, "b", ((0,),), Stage.HELD, 0)
    assert plan(bench, member, pod("behind", 1000)) == {"member": "b", "behind": "a"}
    assert [bench.scheduler.accepts(member, name, planned=True) for name in "ab"] == [False, True]


def test_a_plan_keeps_room_from_nobody():
    bench, planned = Bench(node("a", 16384), node("b", 16384), tenant("half", "b-0", 8192)), pod("planned", 4096)
    assert plan(bench, planned, pod("whole", 16384)) == {"planned": "b", "whole": "a"}
    assert take(bench, pod("overtakes", 8192)) == ["b-0"]
    assert not bench.scheduler.accepts(planned, "b", planned=True)
    assert not bench.waiting.waiters
    assert take(bench, planned) == ["a-0"]


@pytest.mark.parametrize(("priority", "card"), [(0, "a-0"), (1, "b-0")])
def test_other_pods_keep_clear_of_a_plan_unless_they_outrank_it(priority, card):
    bench = Bench(node("a", 16384), node("b", 16384), tenant("half", "b-0", 8192))
    assert plan(bench, pod("planned", 8192)) == {"planned": "b"}
    assert take(bench, pod("other", 8192, priority=priority)) == [card]


@pytest.mark.parametrize("change", ["cordon", "quota", "annotation"])
def test_a_plan_is_checked_again_when_its_pod_comes(change):
    bench, asked = Bench(node("a", 16384, 16384)), pod("planned", 8192)
    plan(bench, asked)
    assert bench.scheduler.accepts(asked, "a", planned=True)
    if change == "cordon":
        bench.ledger.observe_node(node("a", 16384, 16384, annotations={names.CORDONS[0]: "0"}))
    elif change == "quota":
        bench.quota({MEMORY_CAP: 8000})
    else:
        asked = pod("planned", 8192, annotations={"nvidia.com/nouse-gpuuuid": "a-0"})
    assert not bench.scheduler.accepts(asked, "a", planned=True)


@pytest.mark.parametrize("policy", ["pack", "spread"])
def test_planning_ahead_chooses_the_same_cards(policy):
    def cards(ahead):
        bench = Bench(*(node(f"n{n:02}", *[16384] * 4) for n in range(12)), policy=policy)
        # What is learned from the pods in between would come a little later.
        bench.ledger.on_pod_bound.remove(bench.placer.learner.observe)
        pods, found = some_pods(random.Random(0), 70), []
        for number, asked in enumerate(pods):
            plan(bench, *pods[number : number + ahead])
            found.append(take(bench, asked))
        return found

    assert None in (unplanned := cards(0))
    assert cards(16) == unplanned


@pytest.mark.parametrize("seed", range(6))
def test_in_any_order_nothing_is_overbooked_and_no_pod_that_fits_is_refused(seed):
    chance = random.Random(seed)
    bench = Bench(*(node(f"n{n}", 16384, 16384) for n in range(4)))
    ledger, pods, cap = bench.ledger, some_pods(chance, 50), chance.choice((70000, 10**6))
    bench.quota({MEMORY_CAP: cap})
    while pods:
        plan(bench, *islice(pods, 8))
        asked = pods.pop(chance.randrange(min(12, len(pods))))
        fits = bench.placer.best(ledger.within_quota(info_of(asked, ledger)), list(ledger.rooms))
        assert bool(take(bench, asked)) == bool(fits)
        assert all(c.free_mib >= 0 and c.free_cores >= 0 for room in ledger.rooms.values() for c in room.cards)
        assert sum(grant.memory_mib for each in ledger.bound.values() for grant in each.grants) <= cap
        if ledger.bound and chance.random() < 0.3:
            ledger.forget_pod(chance.choice(sorted(ledger.bound)))


def test_containers_on_one_card_must_still_fit_together():
    ledger = ledger_of(node("a", 16384))
    demand = info_of(pod("two", 6000, 6000), ledger).demand
    assert still_fits(demand, ledger.rooms["a"], cards := fit(demand, ledger.rooms["a"]))
    ledger.observe_pod(tenant("since", "a-0", 6000))
    assert not still_fits(demand, ledger.rooms["a"], cards)


def nominator_of(bench):
    return Nominator(None, bench.ledger, bench.scheduler.lookahead, bench.waiting, lambda: True)


def test_a_scan_that_passes_only_the_nominated_node_is_told_from_the_trial_before_it():
    nominator, asked = nominator_of(Bench()), stored(pod("p", 1000), {"nominatedNodeName": "a"})
    offers = (["a"], ["a"], ["a"], ["a", "b"], ["b"], ["a"])
    assert [nominator.is_trial(asked, nodes) for nodes in offers] == [True, False, True, False, False, True]


def test_a_refused_trial_leaves_no_reason_no_waiter_and_no_case_for_preemption():
    bench, cases = Bench(node("a", 16384), tenant("full", "a-0", 16384)), []
    preemptor = SimpleNamespace(consider=lambda _pod, _info, nodes: cases.append(nodes))
    binder = Binder(None, bench.ledger, leadership := SimpleNamespace(term="term"), None)
    extender = Extender(None, bench.ledger, bench.placer, leadership, binder, bench.waiting, preemptor)
    call = {"Pod": stored(pod("p", 1000, priority=9), {"nominatedNodeName": "a"}), "NodeNames": ["a"]}
    assert asyncio.run(extender.filter(call)) == {"NodeNames": []}
    assert not cases
    assert not bench.waiting.waiters
    assert "lack GPU room" in asyncio.run(extender.filter(call))["FailedAndUnresolvableNodes"]["a"]
    assert cases == [{"a"}]


def test_only_our_own_nominations_are_withdrawn_and_not_where_the_pod_has_preempted():
    bench = Bench(node("a", 16384), node("b", 16384))
    nominator = nominator_of(bench)
    for name, manager in (("idle", FIELD_MANAGER), ("here", FIELD_MANAGER), ("there", FIELD_MANAGER), ("k", "other")):
        asked = stored(pod(name, 1000), {**REFUSED, "nominatedNodeName": "a"}, manager)
        assert our_nomination(asked) == ("" if name == "k" else "a")
        nominator.observe_pod(asked)
    for name, claimed in (("here", "a"), ("there", "b")):
        bench.ledger.reserve(info_of(pod(name, 1000), bench.ledger), claimed, ((0,),), Stage.CLAIMED, 0)
    assert [each.pod.name for each in nominator.stale()] == ["idle", "there"]


def test_a_pod_that_a_nomination_may_have_crowded_out_is_tried_again():
    bench = Bench(node("a", 16384, allocatable={"cpu": "4"}))
    nominator = nominator_of(bench)
    nominator.observe_pod(stored(with_cpu(pod("ours", 1000), "3"), {"nominatedNodeName": "a"}, FIELD_MANAGER))
    for name, cpu, priority in (("crowded", "2", 0), ("small", "1", 0), ("huge", "5", 0), ("outranks", "2", 1)):
        nominator.observe_pod(stored(with_cpu(pod(name, 1000, priority=priority), cpu), REFUSED))
    assert list(bench.waiting.waiters) == ["uid-crowded"]

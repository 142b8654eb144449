"""The real scheduler, ledger, preemptor and previews under `limits.` caps, with nothing sent anywhere."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from itertools import combinations, count, product
from types import SimpleNamespace

import pytest

from allocator.binding.binder import BindRefused
from allocator.preemption.planning import plans
from allocator.preemption.preemptor import Preemptor
from allocator.preemption.proposals import Proposal, ProposalReview
from allocator.query.view import LedgerView
from allocator.scheduling import over_quota
from allocator.scheduling.over_quota import least_in
from allocator.scheduling.placer import Placer
from allocator.scheduling.scheduler import Scheduler
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.fit import fit
from allocator.state.reservation import Stage
from allocator.state.room import granted_in, taken_per_card
from gpuslice.core.allocation import Grant
from gpuslice.core.cluster_view import Turnover
from gpuslice.core.names import TOTAL_MEMORY
from gpuslice.core.quota import Cap, least_granted
from tests.builders import CORES, COUNT, MEMORY, PERCENT, bound, info_of, instances, ledger_of, node, pod, tenant

MEMORY_CAP, CORES_CAP = f"limits.{MEMORY}", f"limits.{CORES}"
HALF = {PERCENT: 50}
PREFERENCE = {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}


def of(namespace, made):
    return {**made, "metadata": {**made["metadata"], "namespace": namespace}}


class Bench:
    """Stands where kube-scheduler and the watches would. It is the scheduler's binder too."""

    def __init__(self, *objects, **settings):
        self.ledger = ledger = ledger_of(*objects, **settings)
        self.placer = placer = Placer(ledger)
        self.waiting = waiting = UnschedulablePods(None, ledger, placer)
        self.preemptor = Preemptor(self, ledger, placer, waiting, SimpleNamespace(term="term"))
        self.scheduler = Scheduler(None, ledger, placer, None, self, waiting, lambda *_: None, lambda _: None)
        self.view = LedgerView(ledger, placer)
        self.vetoes, self.in_flight = [], []

    def quota(self, hard, namespace="default", name="gpu", **spec):
        metadata = {"name": name, "namespace": namespace, "uid": f"{namespace}/{name}"}
        self.ledger.observe_quota({"metadata": metadata, "spec": {"hard": hard, **spec}})

    def filter(self, asked):
        return self.scheduler.filter(asked, sorted(self.ledger.rooms), "term")

    def send(self, asked, where):
        metadata = asked["metadata"]
        asyncio.run(self.scheduler.bind(metadata["namespace"], metadata["name"], metadata["uid"], where, "term"))

    async def bind(self, asked, hold, _term):
        self.ledger.start_binding(hold)
        self.in_flight.append(bound(asked, hold.allocation))

    async def is_gone(self, _pod):
        return False

    async def tell_vetoed(self, _pod, reason):
        self.vetoes.append(reason)

    def place(self, asked):
        """The UUIDs of the pod's cards, or its distinct reasons as one string."""
        feasible, rejected = self.filter(asked)
        if not feasible:
            return " | ".join(sorted(set(rejected.values())))
        self.send(asked, feasible[0])
        self.ledger.observe_pod(self.in_flight.pop())
        return sorted(grant.uuid for grant in self.ledger.bound[asked["metadata"]["uid"]].grants)

    def woken(self):
        return [waiter.pod.name for waiter in self.waiting._due()]

    def preview(self, asked, *more):
        request = info_of(asked, self.ledger).demand.request
        return self.view.in_namespace(asked["metadata"]["namespace"]).preview(asked["spec"], request, *more)

    def victims(self, asked):
        found = filter(None, plans(self.ledger, self.placer, info_of(asked, self.ledger), list(self.ledger.rooms)))
        return [victim.name for plan in found for victim in plan.victims]


def test_a_pod_over_the_cap_waits_with_the_numbers_and_no_other_namespace_does():
    bench = Bench(node("a", 40000, 40000))
    bench.quota({MEMORY_CAP: "3k"})
    assert bench.place(pod("first", {MEMORY: 1000, COUNT: 2})) == ["a-0", "a-1"]
    assert bench.place(pod("second", 2000)).startswith(
        "node(s) would put the namespace over its GPU quota: ResourceQuota gpu caps limits.nvidia.com/gpumem at "
        "3000 MiB, with 2000 MiB used and 2000 MiB wanted; wait for a pod of the namespace to end, ask for less, "
        "or have the quota raised"
    )
    assert "30000 MiB wanted; ask for less, or have the quota raised (as of" in bench.place(pod("huge", 30000))
    # Neither change touches any room, so only the caps tell the cached answer from the new one.
    bench.quota({MEMORY_CAP: 3500})
    assert "at 3500 MiB" in bench.place(pod("second", 2000))
    bench.waiting.add(info_of(of("other", pod("free", 2000)), bench.ledger), frozenset("a"))
    assert bench.place(of("other", pod("free", 2000))) == ["a-0"]
    bench.ledger.quotas.forget("default/gpu")
    assert bench.place(pod("second", 2000)) == ["a-0"]


@pytest.mark.parametrize(
    ("nodes", "limits", "hard", "cards"),
    [
        ([node("a", 40000), node("b", 16000)], HALF, 8000, ["b-0"]),
        ([node("a", 40000, 16000)], {PERCENT: 100}, 16000, ["a-1"]),
        ([node("a", 40000, 40000, 16000)], {**HALF, COUNT: 2}, 28000, ["a-0", "a-2"]),
        ([node("a", 40000), node("b", *instances("b", 10000, 5000))], HALF, 5000, ["b-101"]),
    ],
)
def test_the_cap_steers_a_pod_to_cards_where_it_takes_less(nodes, limits, hard, cards):
    bench = Bench(*nodes, policy="spread")
    asked = pod("p", limits)
    bench.quota({MEMORY_CAP: hard - 1})
    assert "over its GPU quota" in bench.place(asked)
    bench.quota({})
    assert sorted(card.uuid for card in bench.preview(asked).containers["c0"]) != cards
    bench.quota({MEMORY_CAP: hard})
    assert sorted(card.uuid for card in bench.preview(asked).containers["c0"]) == cards
    assert bench.place(asked) == cards


def test_room_is_blamed_where_the_cap_is_not_what_stops_the_pod():
    bench = Bench(node("a", 40000), node("b", 16000), of("other", tenant("small", "b-0", 16000)))
    bench.quota({MEMORY_CAP: 10000})
    reasons = bench.place(pod("p", HALF))
    assert "lack GPU room" in reasons
    assert "0 MiB used and 20000 MiB wanted; wait for room on cards where it takes less" in reasons
    assert not bench.preview(pod("p", HALF)).over_quota.never_fits
    assert bench.waiting.seconds_without_room() == []

    bench.ledger.observe_pod(of("other", tenant("large", "a-0", 40000)))
    assert "quota" not in bench.place(pod("p", HALF))
    # The pod was created in 1970, and its time over quota does not count.
    assert max(bench.waiting.seconds_without_room()) < 3600


@pytest.mark.parametrize(
    ("asked", "wanted"),
    [
        (pod("p", {MEMORY: 8000, COUNT: 2}, init=[("init", 16000)]), 24000),
        (pod("p", 12000, 12000, init=[("init", 16000)]), 28000),
        (pod("p", {PERCENT: 100, COUNT: 2}), 32000),
    ],
)
def test_a_pod_is_not_told_to_wait_for_cards_on_which_it_could_never_take_less(asked, wanted):
    bench = Bench(node("a", 16000, 16000), node("single", 8000))
    bench.quota({MEMORY_CAP: wanted - 1})
    assert f"{wanted} MiB wanted; ask for less" in bench.place(asked)
    bench.quota({MEMORY_CAP: wanted})
    assert bench.place(asked) == ["a-0", "a-1"]


@pytest.mark.parametrize("seed", range(60))
def test_the_least_that_a_pod_takes_is_that_of_the_best_assignment(seed):
    chance = random.Random(seed)
    ledger = ledger_of(node("a", *chance.choices([8000, 16000, 40000], k=3)))

    def limits():
        memory = chance.choice([{MEMORY: 3000}, {MEMORY: 8000}, {MEMORY: 12000}, HALF])
        return {**memory, COUNT: chance.choice([1, 1, 2, 3])}

    init = [(chance.choice(["init", "init", "sidecar"]), limits()) for _ in range(chance.randrange(3))]
    demand = info_of(pod("p", *(limits() for _ in range(chance.choice([1, 2]))), init=init), ledger).demand
    request, cards = demand.request, ledger.rooms["a"].cards
    possible = [
        granted_in(request, chosen, cards)
        for chosen in product(*(combinations(range(3), c.share.cards) for c in request.containers))
        if all(mib <= cards[p].size_mib for p, (mib, _) in taken_per_card(request, chosen, cards).items())
    ]
    assert least_in(demand, ledger.rooms["a"]) == min(possible, default=None)
    assert all(least_granted(request, {(card.size_mib, False) for card in cards}) <= each for each in possible)


def test_a_pod_that_still_waits_is_woken_once_to_be_told_of_a_changed_cap():
    bench = Bench(node("a", 40000))
    bench.quota({MEMORY_CAP: 1000})
    for asked in (pod("large", 9000), pod("small", 2000), of("other", pod("huge", 50000))):
        bench.place(asked)
    bench.quota({MEMORY_CAP: 2000})
    assert [bench.woken() for _ in range(3)] == [["small"], ["large"], []]
    assert "at 2000 MiB" in bench.place(pod("large", 9000))
    bench.quota({MEMORY_CAP: 2000})
    assert bench.woken() == []


@pytest.mark.parametrize("freed_by", ["an end", "a raise"])
def test_a_pod_that_a_native_quota_holds_back_waits_for_quota_and_is_woken(freed_by):
    bench, key = Bench(node("a", 40000), node("far", 40000), tenant("x", "far-0", 1024)), f"requests.{TOTAL_MEMORY}"
    bench.quota({key: "1Gi"})
    assert not bench.scheduler.filter(pod("p", {MEMORY: 1024, TOTAL_MEMORY: "1Gi"}), ["a"], "term").feasible
    bench.quota({key: "2047Mi"})
    assert (bench.waiting.seconds_without_room(), bench.woken()) == ([], ["p"])
    assert not bench.scheduler.filter(pod("p", {MEMORY: 1024, TOTAL_MEMORY: "1Gi"}), ["a"], "term").feasible
    assert bench.woken() == []
    if freed_by == "an end":
        bench.ledger.forget_pod("uid-x")
    else:
        bench.quota({key: "2Gi"})
    assert bench.woken() == ["p"]


def test_a_pod_that_is_refused_again_is_searched_for_only_in_rooms_that_changed(monkeypatch):
    bench = Bench(*(node(name, 16000 + n, 16000) for n, name in enumerate("abc")))
    for name in "abc":
        bench.ledger.observe_pod(of("other", tenant(name, f"{name}-0", 9000)))
    bench.quota({MEMORY_CAP: 30000})
    asked, searched = pod("p", 9000, 9000), []
    monkeypatch.setattr(over_quota, "fit", lambda *args: searched.append(args[1]) or fit(*args))
    assert "lack GPU room" in bench.place(asked)
    bench.ledger.observe_pod(of("other", tenant("more", "a-0", 1)))
    assert "lack GPU room" in bench.place(asked)
    assert searched[3:] == [bench.ledger.rooms["a"]]


def test_a_scoped_cap_counts_and_stops_only_its_own_pods():
    bench = Bench(node("a", 40000), tenant("old", "a-0", 9000), tenant("batch", "a-0", 1000, activeDeadlineSeconds=9))
    bench.quota({MEMORY_CAP: 1500}, scopes=["Terminating"])
    assert "1000 MiB used" in bench.place(pod("job", 1000, activeDeadlineSeconds=9))
    assert bench.place(pod("service", 1000)) == ["a-0"]


def test_an_unreadable_cap_stops_its_namespace_alone():
    bench = Bench(node("a", 40000))
    bench.quota({MEMORY_CAP: "1e2000"})
    assert "ResourceQuota gpu allows nothing until" in bench.place(pod("p", 1))
    assert bench.place(of("other", pod("q", 1))) == ["a-0"]


@pytest.mark.parametrize("node_first", [True, False])
def test_a_whole_card_that_was_recorded_with_no_memory_counts_in_full(node_first):
    ledger = ledger_of(*[node("a", 16000)] * node_first)
    ledger.set_pod(replace(info_of(pod("p", 1), ledger), node="a", grants=(Grant("a-0", 0, 100),)))
    ledger.observe_node(node("a", 16000))
    caps = Cap("gpu", MEMORY_CAP, "memory", 0), Cap("gpu", CORES_CAP, "cores", 0)
    assert [ledger.quotas.held_under("default", cap) for cap in caps] == [16000, 100]


def test_only_as_many_pods_are_woken_as_the_freed_quota_covers():
    bench = Bench(node("a", 40000), node("far", 40000), tenant("there", "far-0", 4000))
    bench.quota({MEMORY_CAP: 4000})
    for number in range(10):
        assert not bench.scheduler.filter(pod(f"p{number}", 2000), ["a"], "term").feasible
    assert bench.woken() == []
    bench.ledger.forget_pod("uid-there")
    for name in (woken := bench.woken()):
        bench.place(pod(name, 2000))
    assert (woken, bench.woken()) == (["p0", "p1"], [])
    bench.quota({MEMORY_CAP: 6000})
    assert bench.woken() == ["p2"]
    bench.ledger.quotas.forget("default/gpu")
    assert len(bench.woken()) == 7


@pytest.mark.parametrize("spec", [{}, PREFERENCE])
def test_bind_looks_again_at_a_cap_that_was_lowered_after_filter(spec):
    bench = Bench(node("a", 40000), node("b", 40000))
    asked = pod("p", 2000, **spec)
    where = bench.filter(asked).feasible[0]
    bench.quota({MEMORY_CAP: 1000})
    with pytest.raises(BindRefused, match="at 1000 MiB, with 0 MiB used and 2000 MiB wanted"):
        bench.send(asked, where)
    assert not bench.ledger.reservations


def test_nobody_is_evicted_for_a_pod_that_its_cap_would_still_stop():
    tenants = of("other", tenant("large", "a-0", 40000)), of("other", tenant("small", "b-0", 16000, priority=1))
    bench = Bench(node("a", 40000), node("b", 16000), *tenants)
    urgent = pod("urgent", HALF, priority=9)
    assert bench.victims(urgent) == ["large"]
    bench.quota({MEMORY_CAP: 8000})
    assert bench.victims(urgent) == ["small"]
    assert bench.preview(urgent).preemption == ("b", ("other/small",))
    bench.quota({MEMORY_CAP: 7999})
    assert (bench.victims(urgent), bench.preview(urgent).preemption) == ([], None)

    review = ProposalReview(bench.ledger, bench.preemptor, bench.waiting, bench.scheduler.rejections)
    proposals = {"b": Proposal(["uid-small"], 0)}
    assert asyncio.run(review.accepted_node(urgent, proposals)) is None
    assert "at 7999 MiB" in bench.vetoes[0]
    assert bench.waiting.seconds_without_room() == []
    bench.quota({MEMORY_CAP: 8000})
    assert asyncio.run(review.accepted_node(urgent, proposals)) == "b"
    assert "8000 MiB used" in bench.place(pod("next", 1))
    bench.quota({MEMORY_CAP: 10})
    bench.preemptor.keep_claims()
    assert not bench.ledger.reservations


def test_a_pod_does_not_evict_its_own_namespaces_pods_for_quota():
    bench = Bench(node("a", 16000), tenant("own", "a-0", 16000))
    bench.quota({MEMORY_CAP: 16000})
    urgent = pod("urgent", 8000, priority=9)
    assert bench.victims(urgent) == []
    assert not bench.preemptor.claim(info_of(urgent, bench.ledger), "a", [bench.ledger.bound["uid-own"]])


def test_a_preview_counts_on_the_quota_that_old_pods_give_back():
    bench = Bench(node("a", 40000), *(tenant(f"old{n}", "a-0", 2000) for n in range(3)))
    old = tuple(bench.ledger.bound)
    bench.quota({MEMORY_CAP: 8000})
    assert bench.preview(pod("p", 2000), 3).replicas_fitting == 1
    assert bench.preview(pod("p", 2000), 3, Turnover(replaced=old)).replicas_fitting == 3
    found = bench.preview(pod("p", 3000), 3, Turnover(gone=old[:1], replaced=old[1:]))
    assert (found.replicas_fitting, found.over_quota[1:3]) == (2, (6000, 3000))


def random_pod(chance, name):
    def limits():
        memory = chance.choice([{MEMORY: 1000}, {MEMORY: 5000}, {PERCENT: 25}, HALF, {PERCENT: 100}])
        return {**memory, CORES: chance.choice([0, 0, 20, 50, 100]), COUNT: chance.choice([1, 1, 1, 2])}

    init = [(chance.choice(["init", "sidecar"]), limits()) for _ in range(chance.choice([0, 0, 0, 1]))]
    spec = chance.choice([{}, {}, PREFERENCE, {"activeDeadlineSeconds": 9}])
    apps = (limits() for _ in range(chance.choice([1, 1, 2])))
    return pod(name, *apps, init=init, priority=chance.randrange(3), **spec)


def mixed_nodes():
    return [node("a", 16000, 16000), node("b", 40000, 8000, 16000), node("c", 40000, *instances("c", 5000, 10000))]


@pytest.mark.parametrize("seed", range(40))
def test_a_preview_counts_the_replicas_that_the_allocator_then_places(seed):
    chance = random.Random(seed)
    bench = Bench(*chance.choice([mixed_nodes(), [node(name, 16000, 16000) for name in "abc"]]))
    bench.quota({MEMORY_CAP: chance.randrange(45000), CORES_CAP: chance.randrange(400)})
    template = random_pod(chance, "p")
    template["spec"].pop("topologySpreadConstraints", None)
    found = bench.preview(template, 60)
    for placed in count():
        said = bench.place({**template, "metadata": {**template["metadata"], "uid": str(placed)}})
        if isinstance(said, str):
            break
    assert (found.replicas_fitting, found.at_least) == (placed, False)
    assert str(found.over_quota) in said if found.over_quota else "GPU quota" not in said


@pytest.mark.parametrize("seed", range(12))
def test_no_sequence_of_events_takes_a_namespace_past_a_cap(seed):
    chance, bench = random.Random(seed), Bench(*mixed_nodes())
    ledger, pods, passed, caps, outcomes = bench.ledger, {}, {}, {}, Counter()

    def held():
        """By namespace, key and whether only pods with a deadline count. From the pods, not the running totals."""
        totals = Counter()
        for each in (*ledger.bound.values(), *(r.pod for r in ledger.reservations.values())):
            for scoped in {False, "activeDeadlineSeconds" in pods[each.uid]["spec"]}:
                totals[each.namespace, MEMORY_CAP, scoped] += sum(grant.memory_mib for grant in each.grants)
                totals[each.namespace, CORES_CAP, scoped] += sum(grant.cores for grant in each.grants)
        return totals

    def unsent():
        sent = {uid for uid, r in ledger.reservations.items() if r.stage is Stage.BINDING}
        return [uid for uid in pods if uid not in ledger.bound and uid not in sent]

    def set_quota():
        namespace, key, scoped = chance.choice("xy"), chance.choice([MEMORY_CAP, CORES_CAP]), chance.random() < 0.3
        hard = caps[namespace, key, scoped] = chance.randrange(60000 if key == MEMORY_CAP else 300)
        bench.quota({key: hard}, namespace, f"{key}{scoped}", scopes=["Terminating"] * scoped)

    def run_filter(uid):
        feasible, rejected = bench.filter(pods[uid])
        passed.pop(uid, None)
        if feasible:
            passed[uid] = chance.choice(feasible)
        outcomes["over"] += any("GPU quota" in reason for reason in (rejected or {}).values())

    def run_bind(uid):
        try:
            bench.send(pods[uid], passed.pop(uid))
        except BindRefused:
            return
        outcomes["bound"] += 1
        assert not ledger.over_quota(ledger.reservations[uid])

    def claim(uid):
        where = chance.choice("abc")
        gone = [each for each in ledger.nodes[where].tenants.values() if each.uid in ledger.bound]
        bench.preemptor.claim(info_of(pods[uid], ledger), where, gone)

    def end(uid):
        ledger.forget_pod(uid)
        bench.in_flight[:] = [each for each in bench.in_flight if each["metadata"]["uid"] != uid]
        passed.pop(uid, None)
        del pods[uid]

    for _ in range(4):
        set_quota()
    for step in range(300):
        while len(unsent()) < 6:
            made = of(chance.choice("xy"), random_pod(chance, f"p{step}-{len(pods)}"))
            pods[made["metadata"]["uid"]] = made
        before = held()
        events = [
            (8, run_filter, unsent()),
            (6, run_bind, list(passed)),
            (4, lambda _: ledger.observe_pod(bench.in_flight.pop(0)), bench.in_flight),
            (1, claim, unsent()),
            (4, end, list(pods)),
            (1, lambda uid: ledger.mark_terminating(uid, 1e12), list(ledger.bound)),
            (1, lambda _: ledger.release_unsent(), [None]),
            (1, lambda _: set_quota(), [None]),
        ]
        ((_, event, subjects),) = chance.choices(events, [weight * bool(among) for weight, _, among in events])
        event(chance.choice(subjects))
        after = held()
        # A cap can be set below what is held. The total may then only fall.
        assert all(after[cap] <= max(hard, before[cap]) for cap, hard in caps.items())
        uses = [(namespace, use) for namespace in "xy" for use in ledger.quotas.uses(namespace)]
        assert all(use.used == after[namespace, use.cap.key, bool(use.cap.scopes)] for namespace, use in uses)
    assert min(outcomes["over"], outcomes["bound"]) >= 3

import random
from collections import Counter
from dataclasses import replace

import pytest

from allocator.consolidation.choice import EXAMINED_PER_ROUND, Candidate, Cause, Round, Sweep, Waits
from allocator.consolidation.history import HOUR, History
from allocator.consolidation.spare import MOST_DESTINATIONS, Spare
from allocator.moving.planning import Plan
from allocator.scheduling.placer import Placer
from gpuslice.core.stored import FormatError
from tests.allocator.moving.replicas import NOW, moved, owned, planner_of, replica
from tests.builders import info_of, ledger_of, node, pod, pool

MARK = {"karpenter.sh/do-not-disrupt": "true"}
UNREADABLE = pod("odd", {}, nodeName="a", annotations=dict.fromkeys(MARK, "1h")) | {"status": {"startTime": "soon"}}
RECENTLY = {"creationTimestamp": "2027-01-15T07:55:00Z"}


def member(name, cards=1, **more):
    return node(name, *[16000] * cards, labels={"pool": "t4"}, **more)


def with_metadata(each, fields):
    return {**each, "metadata": {**each["metadata"], **fields}}


class Pool:
    def __init__(self, *objects, policy="pack", **consolidation):
        self.ledger = ledger_of(*objects, policy=policy, pools=[pool("t4")], consolidation=consolidation)
        self.placer, self.history, self.now = Placer(self.ledger), History(), NOW
        self.pods = {each["metadata"]["uid"]: each for each in objects if "containers" in each["spec"]}

    def look(self, waiting=()):
        """Every pool node's plan or reason, the candidates first and in their order."""
        look = Round(self.ledger, self.placer, self.history, waiting, self.now)
        look.survey(self.ledger.rooms)
        return {name: look.examine(name, self.pods) for *_, name in look.candidates()} | look.staying

    def choose(self):
        look = Round(self.ledger, self.placer, self.history, (), self.now)
        look.survey(self.ledger.rooms)
        found = ((name, look.examine(name, self.pods)) for *_, name in look.candidates())
        return next(((name, plan) for name, plan in found if isinstance(plan, Plan)), None)

    def add(self, each):
        self.pods[each["metadata"]["uid"]] = each
        self.ledger.observe_pod(each)

    def carry_out(self, name, plan, evictions=None):
        """Returns the moves that were made. The history goes through its stored form, as it does at a failover."""
        moves = plan.moves[:evictions]
        for move in moves:
            self.ledger.forget_pod(move.pod.uid)
            ((grant,),) = move.allocation.containers.values()
            self.add(replica(f"{move.pod.name}+", grant.uuid, grant.memory_mib))
        started = History.decode(self.history.starting("plan", f"uid-{name}", "t4", len(plan.moves)).encode())
        self.history = History.decode(started.ending(self.now, len(moves), done=moves == plan.moves).encode())
        return moves


def two_nodes(a=None, on_a=None, *more, **consolidation):
    on_a = on_a or replica("small", "a-0", 2000)
    return Pool(a or member("a"), member("b"), on_a, replica("large", "b-0", 6000), *more, **consolidation)


def test_the_least_used_node_comes_first_and_cores_count_as_use():
    nodes = [member("a"), member("b", 4), member("c"), node("fixed", 16000)]
    pods = [replica("p", "a-0", 3000), replica("q", "b-0", 8000), replica("r", "c-0", 1000, 50)]
    assert list(Pool(*nodes, *pods, replica("s", "fixed-0", 100)).look()) == ["b", "a", "c"]


def test_a_node_outside_every_pool_takes_pods_and_is_never_emptied():
    found = Pool(member("a"), node("b", 16000), replica("p", "a-0", 8000), replica("q", "b-0", 100)).look()
    assert {name: moved(plan) for name, plan in found.items()} == {"a": {"p": ["b-0"]}}


@pytest.mark.parametrize(
    ("objects", "cause", "why"),
    [
        ([member("a", annotations=MARK)], Cause.MARKED, "it has the annotation karpenter.sh/do-not-disrupt"),
        ([None, None, pod("db", {}, nodeName="a", annotations=MARK)], Cause.MARKED, "pod default/db has the"),
        ([None, replica("p", "a-0", 100, annotations=MARK)], Cause.POD_STAYS, "pod default/p has the annotation"),
        ([None, None, owned(replica("job", "a-0", 100), "Job")], Cause.POD_STAYS, "pod default/job belongs to a Job"),
        ([None, replica("p", "a-0", 12000)], Cause.NO_ROOM, "do not all fit"),
        ([None, replica("p", "a-0", 6000), replica("q", "a-0", 6000)], Cause.NO_ROOM, "do not all fit"),
        ([None, replica("p", "a-0", 100, nodeSelector={"disk": "ssd"})], Cause.NO_ROOM, "default/p may use none"),
        ([None, None, UNREADABLE], Cause.POD_STAYS, "its pods"),
        ([member("a", spec={"unschedulable": True})], Cause.UNSCHEDULABLE, ""),
        ([with_metadata(member("a"), RECENTLY)], Cause.UNSETTLED, ""),
        ([None, with_metadata(replica("p", "a-0", 100), RECENTLY)], Cause.UNSETTLED, ""),
        ([None, None, *(replica(f"p{n}", "a-0", 10) for n in range(3))], Cause.TOO_MANY_PODS, "maxMovesPerHour"),
    ],
)
def test_what_keeps_a_node(objects, cause, why):
    assert moved(two_nodes(None, None, pod("agent", {}, nodeName="a")).look()["a"]) == {"small": ["b-0"]}
    stays = two_nodes(*objects, maxMovesPerHour=3).look()["a"]
    assert stays.cause is cause
    assert why in stays.why


def tainted(key, effect):
    return member("b", spec={"taints": [{"key": key, "effect": effect}]})


@pytest.mark.parametrize(
    "destination",
    [
        [member("b")],
        [member("b"), with_metadata(replica("q", "b-0", 100), {"deletionTimestamp": "2027-01-15T08:00:10Z"})],
        [tainted("ToBeDeletedByClusterAutoscaler", "NoSchedule"), replica("q", "b-0", 100)],
        [tainted("DeletionCandidateOfClusterAutoscaler", "PreferNoSchedule"), replica("q", "b-0", 100)],
        [tainted("karpenter.sh/disrupted", "NoSchedule"), replica("q", "b-0", 100)],
    ],
)
def test_no_pod_goes_to_a_node_that_is_empty_or_leaving(destination):
    tolerant = replica("p", "a-0", 100, tolerations=[{"operator": "Exists"}])
    assert Pool(member("a"), tolerant, *destination).look()["a"].cause is Cause.NO_ROOM


def test_nodes_that_a_waiting_pod_could_use_are_left_alone():
    nodes = two_nodes()

    def look(mib, *names):
        return nodes.look([Waits(info_of(pod("waits", mib), nodes.ledger).demand, frozenset(names))])["a"]

    assert look(16000, "a").cause is Cause.WANTED
    assert look(16000, "b").cause is Cause.NO_ROOM
    assert moved(look(40000, "a", "b")) == moved(look(16000, "elsewhere")) == {"small": ["b-0"]}


def test_a_node_that_filled_again_takes_no_pod_back_and_waits_ever_longer():
    nodes = two_nodes()
    for wait in (HOUR, 2 * HOUR):
        nodes.carry_out("a", nodes.look()["a"])
        nodes.history = nodes.history.among({"uid-a"}, ["t4"])
        nodes.add(replica(f"new-{wait}", "a-0", 100))
        nodes.now += wait
        assert {name: stays.cause for name, stays in nodes.look().items()} == {"a": Cause.TRIED, "b": Cause.NO_ROOM}
        nodes.now += 1


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_pool_backs_off_unless_its_emptied_nodes_are_removed(is_removed):
    names = [f"n{number}" for number in range(40)]
    nodes, plans = Pool(*map(member, names), *(replica(f"on-{n}", f"{n}-0", 100) for n in names)), 0
    for nodes.now in range(NOW, NOW + 30 * 1200, 1200):
        if chosen := nodes.choose():
            nodes.carry_out(*chosen)
            plans += 1
            if is_removed:
                nodes.ledger.forget_node(f"uid-{chosen[0]}")
                nodes.history = nodes.history.among({each.info.uid for each in nodes.ledger.nodes.values()})
    # Two before the first is overdue, one after 2 hours, and one 4 hours later.
    assert plans == (30 if is_removed else 4)
    assert is_removed or "no autoscaler has removed" in nodes.look()["n39"].why


def test_each_stop_in_a_row_doubles_the_pause():
    history, settings = History(), two_nodes().ledger.settings.consolidation
    for pause in (300, 600, 1200):
        history = history.starting("plan", "a", "t4", 3).ending(NOW, 0, done=False)
        assert [history.waits_after_stop(settings, NOW + s) for s in (pause, pause + 1)] == [True, False]
    assert not history.has_left("a")
    assert not history.starting("plan", "a", "t4", 3).ending(NOW, 3, done=True).waits_after_stop(settings, NOW)
    assert not replace(history, stops=10**6).waits_after_stop(settings, NOW + 25 * HOUR)


@pytest.mark.parametrize("text", ["", "[]", '{"v":2}', '{"v":1,"nodes":{"a":3}}'])
def test_a_history_that_cannot_be_read_is_not_taken_for_an_empty_one(text):
    with pytest.raises(FormatError, match=r"history\.json"):
        History.decode(text)


def test_nodes_that_always_stay_hide_no_other_and_are_not_examined_in_every_round():
    candidates, sweep = [Candidate(n / 100, 1, f"n{n}") for n in range(3 * EXAMINED_PER_ROUND + 1)], Sweep(30)

    def examined(first, last):
        seen = []
        for turn in range(first, last):
            seen += sweep.due(candidates, NOW + 30 * turn)
            sweep.passed.update(seen)
        return seen

    assert examined(0, 8) == candidates
    candidates[5] = candidates[5]._replace(pods=2)
    assert examined(8, 10) == [candidates[5]]
    assert examined(10, 20) == candidates


@pytest.mark.parametrize("seed", range(12))
def test_rounds_end_within_the_rate_and_no_pod_returns(seed):
    """No autoscaler removes a node, plans stop halfway, and new pods land on emptied nodes for a while."""
    chance, names = random.Random(seed), "abcdefgh"
    nodes = Pool(
        *(member(name, chance.choice((1, 2))) for name in names),
        policy=chance.choice(("pack", "spread")),
        maxMovesPerHour=5,
        removalSeconds=1,
    )

    def arrive(name):
        mib = chance.choice((1000, 2000, 5000))
        if place := nodes.placer.best(info_of(pod(name, mib), nodes.ledger).demand, chance.sample(names, 2)):
            nodes.add(replica(name, f"{place.node}-{place.assignment[0][0]}", mib))

    def in_use():
        return {each.node for each in nodes.ledger.bound.values()}

    for number in range(16):
        arrive(f"first-{number}")
    left, times, last = set(), [], None
    for turn in range(60):
        nodes.now += 1200
        is_calm = turn >= 25
        if not is_calm:
            arrive(f"later-{turn}")
            nodes.ledger.forget_pod(chance.choice(sorted(nodes.ledger.bound)))
        if chosen := nodes.choose():
            before, stops = in_use(), not is_calm and chance.random() < 0.3
            moves = nodes.carry_out(*chosen, evictions=len(chosen[1].moves) // 2 if stops else None)
            left |= {move.pod.node for move in moves}
            assert not left & {move.node for move in moves}
            assert in_use() == (before if stops else before - {chosen[0]})
            times, last = times + [nodes.now] * len(moves), turn
            assert sum(nodes.now - at <= HOUR for at in times) <= 5
    assert times
    assert last < 55


def test_counting_spare_room_rules_out_no_node_that_the_planner_can_empty():
    verdicts = Counter()
    for chance in map(random.Random, range(30)):
        objects = [member(name, 2, allocatable={"cpu": "16"}) for name in "abcd"]
        for card in (f"{name}-{index}" for name in "abcd" for index in range(2)):
            shares = chance.choice(([], [(16000, 100)], [(9000, 0)], [(6000, 0), (3000, 0)], [(4000, 50)]))
            objects += [replica(f"{card}-{mib}", card, mib, cores, chance.randint(1, 4)) for mib, cores in shares]
        planner = planner_of(*objects)
        for name, found in Pool(*objects).look().items():
            if isinstance(found, Plan) or found.cause is Cause.NO_ROOM:
                assert isinstance(found, Plan) == planner.empty_node(name).reaches_goal
                verdicts[isinstance(found, Plan)] += 1
    assert min(verdicts[True], verdicts[False]) > 15


def test_a_large_cluster_is_planned_on_a_sample_that_has_the_rare_place_too():
    ledger, spare = ledger_of(node("small", 4000), node("large", 16000)), Spare()
    for number in range(4 * MOST_DESTINATIONS):
        spare.add(f"n{number}", ledger.rooms["large" if number == 700 else "small"])
    demands = [info_of(pod("p", mib), ledger).demand for mib in (1000, 9000)]
    samples = [spare.sample("n0", demands, seed) for seed in range(3)]
    assert all("n700" in each and "n0" not in each and len(each) <= MOST_DESTINATIONS for each in samples)
    assert samples[0] != samples[1]


def test_no_pod_is_moved_onto_a_card_that_defrag_has_just_emptied():
    cluster = Pool(member("a"), member("b", 2), replica("small", "a-0", 6000), replica("large", "b-0", 15000))
    assert cluster.choose()[0] == "a"
    cluster.ledger.emptying = {"b": frozenset({"b-1"})}
    assert cluster.look()["a"].cause is Cause.NO_ROOM

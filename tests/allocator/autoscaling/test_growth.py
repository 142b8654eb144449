"""What the pools are asked for, and which pods ask, with no cluster."""

import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from allocator.autoscaling.notices import notice_of
from allocator.autoscaling.placeholders import New, manifest, plan_changes, read_existing
from allocator.autoscaling.planner import STUCK_SECONDS, Decision, GrowthPlanner
from allocator.autoscaling.wants import RefusedPods
from allocator.scheduling.placer import Placer
from allocator.state.predicates import REQUIRED
from allocator.state.reservation import Stage
from gpuslice.core import names
from gpuslice.core.inventory import Card
from tests.builders import COUNT, MEMORY, info_of, ledger_of, node, pod, tenant

NOW = 1_800_000_000
CARD = 16384
INSTALL = names.Install()
TEMPLATE = {"metadata": {"name": "template", "uid": "uid-template"}, "template": {"spec": {"containers": []}}}
HOSTNAME = "kubernetes.io/hostname"
NIC = "example.com/nic"


def pool(name="t4", **more):
    shape = {"gpus": 1, "model": "Tesla T4", "memoryMiB": CARD, "cpu": 8, "memory": "32Gi", "maxNodes": 10}
    return {"name": name, "nodeSelector": {"pool": name}, **shape, **more}


def aged(obj, seconds):
    obj["metadata"]["creationTimestamp"] = datetime.fromtimestamp(NOW - seconds, UTC).isoformat()
    return obj


def pool_node(name, *cards, age=3600, of="t4", **more):
    return aged(node(name, *cards, labels={"pool": of, HOSTNAME: name}, **more), age)


def waiting(name, limits=CARD, message="", **more):
    refused = aged(pod(name, limits, **{"schedulerName": "gpuslice", **more}), 100)
    refused["status"]["conditions"] = [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]
    return refused


def gang(count, size, limits=CARD, name="train", **more):
    annotations = {names.GANG: name, names.GANG_SIZE: str(size)}
    return [waiting(f"{name}-{n}", limits, annotations=annotations, **more) for n in range(count)]


def term(kind, **labels):
    return {kind: {REQUIRED: [{"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": labels}}]}}


class World:
    def __init__(self, *objects, pools=None, **settings):
        self.ledger = ledger_of(pools=pools or [pool()], **settings)
        self.pools = {each.name: each for each in self.ledger.settings.pools}
        self.placer, self.refused = Placer(self.ledger), RefusedPods(self.ledger)
        self.planner = GrowthPlanner(self.ledger, self.placer)
        self.add(*objects)

    def add(self, *objects):
        for each in objects:
            if "containers" in each["spec"]:
                self.ledger.observe_pod(each)
                self.refused.observe(each)
            else:
                self.ledger.observe_node(each)

    def decide(self, later=0, **asked):
        self.now = NOW + later
        self.decision = self.planner.decide(self.refused.wants({}), asked, self.now)
        return dict(+self.decision.missing)

    def told(self, name):
        key = f"uid-{name}"
        priority = self.refused.pods[key].pod.priority
        notice = notice_of(key, self.decision.outcomes[key], self.pools, {}, self.planner, self.now, priority)
        return notice and notice.message

    def existing(self, name, age=10, on="", keeper=False, since=None):
        made = aged(manifest(New(name, self.pools["t4"], on * keeper, since), TEMPLATE, INSTALL), age)
        made["metadata"]["uid"], made["spec"]["nodeName"] = f"uid-{name}", on
        return read_existing(made, self.pools)

    def changes(self, *existing, before=None):
        self.decide()
        return plan_changes(existing, self.decision, before or self.decision, self.ledger, INSTALL, NOW)


def test_shares_are_packed_onto_free_room_first_and_then_onto_few_nodes():
    world = World(pool_node("a", CARD), tenant("old", "a-0", 8192), *(waiting(f"p{n}", 8192) for n in range(4)))
    assert world.decide() == {"t4": 2}
    assert world.told("p0") is None and "waits for 1 new node of pool t4" in world.told("p3")


def test_cpu_counts_as_well_as_cards():
    assert World(*(waiting(f"p{n}", {MEMORY: 1, "cpu": 5}) for n in range(3))).decide() == {"t4": 3}


def test_max_nodes_counts_every_node_and_the_highest_priority_comes_first():
    broken = pool_node("broken")
    world = World(broken, waiting("low"), waiting("urgent", priority=9), pools=[pool(maxNodes=2)])
    assert world.decide() == {"t4": 1}
    assert "1 new node" in world.told("urgent") and "would pass its maxNodes of 2" in world.told("low")


@pytest.mark.parametrize(
    "starting",
    [
        pool_node("a", age=60),
        pool_node("a", CARD, age=60, allocatable={names.SLOT: "0"}),
        pool_node(
            "a", CARD, age=60, spec={"taints": [{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]}
        ),
    ],
)
def test_a_starting_node_is_one_of_the_missing_until_its_deadline(starting):
    world = World(starting, waiting("p0"), waiting("p1"), pools=[pool(maxNodes=1)])
    assert world.decide() == {"t4": 1} and world.decision.starting == {"t4": {"a"}}
    assert world.decide(later=900) == {}


@pytest.mark.parametrize(("members", "most", "missing"), [(3, 10, {"t4": 2}), (2, 10, {}), (3, 2, {})])
def test_a_gang_gets_all_its_nodes_or_none(members, most, missing):
    assert World(pool_node("a", CARD), *gang(members, 3), pools=[pool(maxNodes=most)]).decide() == missing


@pytest.mark.parametrize("policy", ["pack", "spread"])
def test_a_gang_gets_the_fewest_nodes(policy):
    assert World(*gang(8, 8, 4096), policy=policy).decide() == {"t4": 2}


def test_a_gang_spans_pools_only_if_it_must():
    assert World(*gang(3, 3), pools=[pool("a", maxNodes=2), pool("b", memoryMiB=2 * CARD - 1)]).decide() == {"b": 3}
    assert World(*gang(3, 3), pools=[pool("a", maxNodes=2), pool("b", maxNodes=2)]).decide() == {"a": 2, "b": 1}


def test_the_smallest_pool_is_asked_unless_a_node_is_coming_or_it_is_full():
    pools = [pool("big", gpus=8), pool("small", maxNodes=1)]
    world = World(waiting("p0"), pools=pools)
    assert world.decide() == {"small": 1}
    assert world.decide(big=1) == {"big": 1}
    world.add(waiting("p1"), waiting("p2"))
    assert world.decide() == {"small": 1, "big": 1}
    assert World(waiting("pair", {MEMORY: CARD, COUNT: 2}), pools=pools).decide() == {"big": 1}


def test_a_pool_that_misses_deadlines_rests_for_longer_each_time():
    world = World(waiting("any"), waiting("picky", nodeSelector={"pool": "a"}), pools=[pool("a"), pool("b")])
    assert world.planner.missed_deadline(world.pools["a"], NOW)
    assert not world.planner.missed_deadline(world.pools["a"], NOW + 1)
    assert world.decide() == {"b": 1} and "pool a gave no ready node" in world.told("picky")
    assert world.decide(later=900, b=1) == {"a": 1, "b": 1}
    world.planner.missed_deadline(world.pools["a"], NOW + 1800)
    assert [world.planner.is_resting("a", NOW + later) for later in (3599, 3600)] == [True, False]


@pytest.mark.parametrize(
    "unhelped",
    [
        pod("untried", CARD, schedulerName="gpuslice"),
        waiting("gated", schedulingGates=[{"name": "queue"}]),
        waiting("theirs", schedulerName="other"),
        waiting("no-gpu", {}),
        waiting("too-large", CARD + 1),
        waiting("other-model", annotations={names.USE_MODELS: "H100"}),
        waiting("one-card", annotations={names.USE_UUIDS: "GPU-1"}),
        waiting("elsewhere", nodeSelector={"zone": "b"}),
        waiting("fpga", {MEMORY: 1, "example.com/fpga": 1}),
        waiting("volume", message='persistentvolumeclaim "data" not found'),
        waiting("beside", affinity=term("podAffinity", app="database")),
    ],
    ids=lambda each: each["metadata"]["name"],
)
def test_no_node_is_asked_for_a_pod_that_it_would_not_help(unhelped):
    assert World(unhelped).decide() == {}


def test_a_pod_must_tolerate_the_pool():
    taint = {"key": "gpu", "operator": "Exists"}
    world = World(waiting("p0"), waiting("p1", tolerations=[taint]), pools=[pool(tolerations=[taint])])
    assert world.decide() == {"t4": 1} and "no pool's nodes suit" in world.told("p0")


def test_a_pod_with_a_claim_needs_no_node():
    world = World(pool_node("a", CARD), tenant("victim", "a-0", CARD), claimant := waiting("p0"))
    assert world.decide() == {"t4": 1}
    world.ledger.reserve(info_of(claimant, world.ledger), "a", ((0,),), Stage.CLAIMED, NOW)
    assert world.decide() == {}


@pytest.mark.parametrize(("ends_in", "missing"), [(30, {}), (3600, {"t4": 1}), (-1, {"t4": 1})])
def test_room_that_is_about_to_be_freed_is_counted_on(ends_in, missing):
    world = World(pool_node("a", CARD), tenant("old", "a-0", CARD), waiting("p0"))
    world.ledger.mark_terminating("uid-old", NOW + ends_in)
    assert world.decide() == missing


def test_nodes_are_asked_for_only_within_quota():
    world = World(*(waiting(f"p{n}") for n in range(3)), *gang(2, 2, name="late", priority=-1))
    metadata = {"uid": "quota", "name": "gpus", "namespace": "default"}
    world.ledger.observe_quota({"metadata": metadata, "spec": {"hard": {f"limits.{MEMORY}": str(2 * CARD)}}})
    assert world.decide() == {"t4": 2} and world.told("p2") is None


@pytest.mark.parametrize("apart", ["affinity", "ports"])
def test_replicas_that_avoid_each_other_get_a_node_each(apart):
    replicas = [waiting(f"p{n}", 1024, labels={"app": "web"}) for n in range(3)]
    for each in replicas:
        if apart == "ports":
            each["spec"]["containers"][0]["ports"] = [{"hostPort": 80}]
        else:
            each["spec"]["affinity"] = term("podAntiAffinity", app="web")
    world = World(pool_node("a", CARD), tenant("first", "a-0", 1024, labels={"app": "web"}), *replicas)
    if apart == "ports":
        # The ports of placed pods are not known, so each replica must first be seen not to go there.
        assert [world.decide(later=n * STUCK_SECONDS) for n in range(7)][::6] == [{"t4": 2}, {"t4": 3}]
    else:
        assert world.decide() == {"t4": 3}


def test_a_pool_whose_nodes_are_smaller_than_declared_is_asked_once():
    world = World(pool_node("old", CARD - 1), waiting("p0"))
    assert world.decide() == {"t4": 1}
    world.add(pool_node("new", CARD - 1, age=0))
    assert world.decide() == {} and "added new, which this pod could not use" in world.told("p0")
    world.ledger.forget_node("uid-new")
    assert world.decide() == {}


def test_one_node_with_a_bad_card_is_made_up_for_but_not_two():
    world = World(waiting("p0"))
    for name, missing in (("a", {"t4": 1}), ("b", {})):
        world.add(pool_node(name, Card(f"{name}-0", 0, "Tesla T4", CARD, healthy=False), age=0))
        assert world.decide() == missing


def test_a_pod_that_does_not_take_its_new_node_gets_no_other_unless_someone_else_took_it():
    world = World(waiting("p0"), pool_node("a", CARD, age=0))
    assert world.decide() == {} and world.decision.counted_on == {"a"}
    world.decide(later=STUCK_SECONDS)
    assert world.decide(later=STUCK_SECONDS + 1) == {} and not world.decision.counted_on
    world.add(tenant("faster", "a-0", CARD))
    assert world.decide(later=STUCK_SECONDS + 2) == {"t4": 1}


@pytest.mark.parametrize(
    ("declared", "asked", "late"),
    [
        ({"labels": {"rack": "a"}}, {"nodeSelector": {"rack": "a"}}, ("metadata", "labels", "rack", "a")),
        ({"resources": {NIC: 1}}, {"limits": {MEMORY: CARD, NIC: 1}}, ("status", "allocatable", NIC, "1")),
    ],
)
def test_a_node_is_starting_until_it_has_what_its_pool_declares(declared, asked, late):
    world = World(*gang(3, 3, **asked), first := pool_node("a", CARD, age=0), pools=[pool(**declared)])
    assert world.decide() == {"t4": 3} and world.decision.starting == {"t4": {"a"}}
    assert world.decide(later=900) == {}
    part, field, key, value = late
    first[part][field][key] = value
    world.add(first)
    assert world.decide(later=901) == {"t4": 2}


def test_a_node_that_is_too_small_stays_a_lesson_when_another_pod_uses_it():
    world = World(waiting("p0"), pool_node("a", CARD - 1, age=0))
    assert world.decide() == {}
    world.add(tenant("small", "a-0", 1024))
    assert world.decide() == {}


@pytest.mark.parametrize("card", [CARD - 1, CARD], ids=["too small", "not taken"])
def test_a_pod_that_is_created_again_gets_no_further_node_while_the_last_is_new(card):
    world = World(pool_node("a", card, age=300), waiting("p0"))
    assert [world.decide(later=later) for later in (0, STUCK_SECONDS, STUCK_SECONDS + 1)] == [{}] * 3
    assert "added a, which this pod could not use" in world.told("p0")
    assert world.decide(later=601) == {"t4": 1}


@pytest.mark.parametrize(("most", "missing"), [(2, {}), (3, {"t4": 3}), (4, {"t4": 4})])
def test_members_beyond_a_gangs_size_get_nodes_only_after_it(most, missing):
    world = World(*gang(4, 3), pools=[pool(maxNodes=most)])
    assert world.decide() == missing


def test_a_pool_that_gives_only_some_of_the_nodes_also_rests_for_longer():
    world = World(waiting("p0"))
    for now, missing, is_longer in ((NOW, 1, False), (NOW + 5000, 1, True), (NOW + 10_000, 0, False)):
        world.planner.delivered("t4", Decision(Counter(t4=missing)))
        world.planner.missed_deadline(world.pools["t4"], now)
        assert world.planner.is_resting("t4", now + 900) == is_longer


def test_a_pod_that_is_bound_during_a_decision_is_counted_once():
    world, decision = World(pool_node("a", CARD), *(waiting(f"p{n}") for n in range(3))), Decision()
    for _ in world.planner.steps(decision, world.refused.wants({}), {}, NOW):
        world.add(tenant("p0", "a-0", CARD))
    assert len(decision.outcomes) == 3 and decision.missing == {"t4": 2}


@pytest.mark.parametrize("seed", range(25))
def test_with_the_missing_nodes_nobody_lacks_one_and_each_is_used(seed):
    rng = random.Random(seed)
    pools = [pool(name, gpus=rng.choice((1, 2, 4)), maxNodes=rng.randint(1, 6)) for name in ("a", "b")]
    pods = [waiting(f"p{n}", rng.choice((2048, 6000, 9000, CARD))) for n in range(rng.randint(1, 10))]
    world = World(*pods, *gang(size := rng.randint(2, 4), size, rng.choice((6000, CARD))), pools=pools)
    missing = world.decide()
    served = {key for key, outcome in world.decision.outcomes.items() if outcome.new}
    assert served and all(count <= world.pools[name].max_nodes for name, count in missing.items())
    assert world.decide(**missing) == missing

    # Like an autoscaler, until it is asked no more. The placer may then spread the first pods over several nodes.
    for number in range(13):
        for name, count in missing.items():
            cards = [CARD] * world.pools[name].gpus
            world.add(*(pool_node(f"{name}{number}{n}", *cards, of=name, age=0) for n in range(count)))
        if not (missing := world.decide()):
            break
    assert number <= 1
    assert world.decision.counted_on == set(world.ledger.nodes)


def names_of(pods):
    return sorted(each.name for each in pods)


def test_placeholders_have_the_lowest_free_names_and_the_youngest_go_first():
    world = World(waiting("p0"), waiting("p1"))
    first, second, third = (world.existing(f"gpuslice-placeholder-t4-{n}", age=9 - n) for n in (1, 2, 3))
    assert names_of(world.changes(second).placeholders) == [first.name]
    assert world.changes(first, second) == ([], [], [], [])
    assert world.changes(third, first, second).to_delete == [third]


def test_a_count_changes_only_when_two_decisions_agree():
    world = World(waiting("p0"))
    assert not world.changes(before=Decision()).placeholders
    before = world.decision
    world.refused.forget("uid-p0")
    assert not world.changes(world.existing("one"), before=before).to_delete
    assert world.changes(world.existing("one")).to_delete


def test_a_placeholder_stays_on_a_starting_node_and_gives_way_to_a_keeper_on_a_ready_one():
    world = World(pool_node("a", age=5), waiting("p0"), waiting("p1"))
    there, asking = world.existing("there", on="a"), world.existing("asking")
    assert world.changes(there, asking) == ([], [], [], [])
    world.add(pool_node("a", CARD, age=5))
    _, keepers, to_delete, placeholders = world.changes(there, asking)
    assert ([each.node for each in keepers], to_delete, placeholders) == (["a"], [there], [])

    keeper = world.existing("keeper", on="a", keeper=True)
    assert world.changes(keeper, asking) == ([], [], [], [])
    world.add(tenant("p0", "a-0", CARD))
    assert names_of(world.changes(keeper, asking).to_label) == ["p0"]
    world.add(tenant("p0", "a-0", CARD, labels={names.TENANT: "true"}))
    assert world.changes(keeper, asking) == ([], [], [keeper], [])


def test_a_placeholder_that_settles_on_an_old_node_hands_its_deadline_on():
    world = World(pool_node("old", 1024), waiting("p0"))
    _, keepers, to_delete, [replacement] = world.changes(astray := world.existing("astray", age=800, on="old"))
    assert ([each.node for each in keepers], to_delete) == (["old"], [astray])
    assert world.existing("next", age=0, since=replacement.since).is_overdue(world.pools["t4"], NOW + 100)


@pytest.mark.parametrize("pools", [[pool("renamed")], [pool(nodeSelector={"pool": "t4", "zone": "a"})]])
def test_a_placeholder_goes_when_its_pool_is_removed_or_changed(pools):
    made = aged(manifest(New("old", World().pools["t4"]), TEMPLATE, INSTALL), 10)
    world = World(waiting("p0"), pools=pools)
    old = read_existing({**made, "metadata": {**made["metadata"], "uid": "old"}}, world.pools)
    assert world.changes(old).to_delete == [old]


def test_no_node_is_asked_for_a_pod_that_cluster_autoscaler_would_remove_with_it():
    world = World(waiting("spare", priority=-11), waiting("lowest", priority=-10))
    assert world.decide() == {"t4": 1} and "1 new node" in world.told("lowest")
    assert "its priority of -11 is below the minPriority of pool t4" in world.told("spare")
    assert World(*gang(2, 2, priority=-11)).decide() == {}
    pools = [pool(), pool("spot", minPriority=-100)]
    assert World(waiting("spare", priority=-100), pools=pools).decide() == {"spot": 1}

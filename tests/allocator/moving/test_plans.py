from dataclasses import replace

import pytest

from allocator.moving import fewest
from allocator.preemption.budgets import Budget
from allocator.query.volumes import with_claims_resolved
from allocator.state.info import REQUIRED
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.settings.pools import HOSTNAME
from tests.allocator.moving.replicas import kept, moved, owned, planner_of, replica
from tests.builders import CORES, COUNT, MEMORY, PERCENT, bound, info_of, instances, ledger_of, node, pod, tenant

WHOLE = {COUNT: 1, PERCENT: 100, CORES: 100}
WEB = {"app": "web"}
BARE = "has no controller to replace it"


def apart_from(labels, key="host", **more):
    return {"podAntiAffinity": {REQUIRED: [{"topologyKey": key, "labelSelector": {"matchLabels": labels}, **more}]}}


def hosts(names, *cards):
    return [node(name, *cards, labels={"host": name}) for name in names]


def capped(ledger, mib):
    metadata = {"uid": "q", "name": "q", "namespace": "default"}
    ledger.observe_quota({"metadata": metadata, "spec": {"hard": {f"limits.{MEMORY}": str(mib)}}})
    return ledger


def half(name, card, mib, charge=None):
    """A replica that asks for 50% and holds `mib`."""
    made = replica(name, card, mib)
    charged = {names.TOTAL_MEMORY: f"{charge}Mi"} if charge else {}
    made["spec"]["containers"][0]["resources"]["limits"] = {PERCENT: 50, names.SLOT: 1, **charged}
    return made


@pytest.mark.parametrize("cards", [["a-0", "a-1", "a-2", "a-3"], ["a-0", "b-0", "c-0", "d-0"]])
@pytest.mark.parametrize("policy", ["pack", "spread"])
def test_on_four_cards_with_a_4_gib_replica_each_one_move_lets_a_whole_card_pod_run(cards, policy):
    nodes = [node("a", *[16384] * 4)] if "a-1" in cards else hosts("abcd", 16384)
    objects = [*nodes, *(replica(f"r{n}", card, 4096) for n, card in enumerate(cards))]
    ledger = ledger_of(*objects, policy=policy)
    rooms = dict(ledger.rooms)
    plan = planner_of(*objects, ledger=ledger).make_room(pod("whole", WHOLE))
    ((name, (card,)),) = moved(plan).items()
    _, where, ((position,),) = plan.placed[0]
    assert cards[int(name[1])] == f"{where}-{position}" != card
    assert plan.proven and ledger.rooms == rooms


def test_a_replacement_is_packed_though_it_asks_to_be_spread():
    spread = replica("r", "a-0", 4, annotations={names.POLICY: "spread"})
    planner = planner_of(*hosts("abc", 16), spread, tenant("small", "b-0", 1), tenant("large", "c-0", 12))
    assert moved(planner.empty_node("a")) == {"r": ["c-0"]}


@pytest.mark.parametrize(
    ("first", "budgets"),
    [
        (replica("first", "a-0", 5), []),
        (replica("first", "a-0", 3, priority=1), []),
        (replica("first", "a-0", 3, labels=WEB), [Budget("default", {"matchLabels": WEB}, 1)]),
    ],
)
def test_ties_go_to_the_least_disruptive(first, budgets):
    planner = planner_of(*hosts("ab", 16), first, replica("second", "b-0", 4), budgets=budgets)
    assert list(moved(planner.make_room(pod("w", 16)))) == ["second"]


def test_a_further_pod_leaves_so_that_another_can_stay_on_the_node():
    nodes = node("a", 10, 10, allocatable={"cpu": 6}, labels={"in": "a"}), node("b", 2)
    pods = replica("stays", "a-0", 5, cpu=1), replica("hog", "a-1", 1, cpu=3), tenant("bare", "a-1", 1)
    plan = planner_of(*nodes, *pods).make_room(pod("w", {MEMORY: 10, "cpu": 3}))
    assert moved(plan) == {"stays": ["a-1"], "hog": ["b-0"]}


def test_pods_are_never_swapped():
    pods = replica("x", "a-0", 6), replica("y", "b-0", 3), replica("z", "b-0", 4), replica("small", "a-0", 2)
    plan = planner_of(*hosts("ab", 10), *pods, destinations=["a"]).make_room(pod("w", 5))
    assert kept(plan) == {"x": "fits on no other card"} and plan.proven


def test_no_replacement_takes_room_that_another_move_frees_on_the_same_node():
    def plan(*spare_cards):
        nodes = node("a", 10, 5, 1, allocatable={"cpu": 4}), node("b", *spare_cards)
        pods = replica("x", "a-0", 5), replica("small", "a-0", 1), replica("hog", "a-1", 5, cpu=4)
        return planner_of(*nodes, *pods).make_room(pod("w", {MEMORY: 10, "cpu": 1}))

    assert not plan(5).reaches_goal
    assert len(moved(plan(5, 5))) == 3


def test_one_move_of_a_pod_with_several_cards_frees_them_all():
    wide = replica("wide", ["b-0", "b-1", "b-2"], 5)
    # The lower priority wins only if the search, which tries `a` first, knows that `b` may need just one move too.
    pods = replica("x", "a-0", 1, priority=1), wide
    planner = planner_of(*hosts("ab", 10, 10, 10), *pods)
    assert list(moved(planner.make_room(pod("w", {COUNT: 3, MEMORY: 10})))) == ["wide"]


def test_a_terminating_pod_needs_no_move_and_its_room_is_no_destination():
    ending = replica("ending", "a-0", 9)
    ending["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    planner = planner_of(*hosts("ab", 10), ending, replica("r", "b-0", 5))
    assert moved(planner.make_room(pod("w", 10))) == moved(planner.empty_node("a")) == {}
    assert kept(planner.empty_node("b", onto_empty=True)) == {"r": "fits on no other card"}


def test_with_no_plan_the_fewest_pods_in_the_way_are_named():
    pods = [tenant(name, "a-0", 1) for name in "xy"] + [
        tenant("z", "b-0", 1),
        replica("r", "b-0", 1),
        replica("s", "b-0", 1),
    ]
    plan = planner_of(*hosts("ab", 10), *pods).make_room(pod("w", 10))
    assert (plan.obstacle, kept(plan), plan.proven) == ("the nearest is b, with 1 pod in the way", {"z": BARE}, True)


def test_a_pod_with_no_gpu_can_be_in_the_way():
    plain = owned(pod("plain", {}, nodeName="a"))
    plain["spec"]["containers"][0]["resources"]["limits"]["cpu"] = 60
    plan = planner_of(node("a", 10), plain).make_room(pod("w", {MEMORY: 1, "cpu": 8}))
    assert kept(plan) == {"plain": "uses no GPU, and only GPU pods are moved"}


@pytest.mark.parametrize(
    ("waiting", "obstacle"),
    [
        (pod("w", 11), "fits no node that it may use, even an empty one"),
        (pod("w", 1, nodeSelector={"host": "z"}), "may use none of the nodes"),
        (pod("w", {}), "has no GPU request"),
        (pod("w", {MEMORY: "much"}), "is not a Kubernetes quantity"),
    ],
)
def test_what_no_move_mends_is_said(waiting, obstacle):
    assert obstacle in planner_of(*hosts("ab", 10), replica("r", "a-0", 1)).make_room(waiting).obstacle


def test_the_waiting_pod_stays_within_its_quota():
    objects = *hosts("ab", 10), replica("r", "a-0", 2), replica("s", "b-0", 2)
    plans = [planner_of(*objects, ledger=capped(ledger_of(*objects), mib)).make_room(pod("w", 10)) for mib in (13, 14)]
    assert "waits for quota" in plans[0].obstacle and len(moved(plans[1])) == 1


def test_a_percentage_is_not_moved_to_a_larger_card_beyond_its_cap_or_its_charge():
    def plan(charge=None, cap=100):
        objects = node("a", 10), node("b", 40), half("r", "a-0", 5, charge)
        return planner_of(*objects, ledger=capped(ledger_of(*objects), cap)).empty_node("a", onto_empty=True)

    assert plan(charge=20, cap=20).moves[0].allocation.containers == {"c0": (Grant("b-0", 20, 0),)}
    assert "would exceed its namespace's quota" in kept(plan(cap=19))["r"]
    assert "more than it is charged for" in kept(plan(charge=5))["r"]


def test_saved_room_is_closed_to_replacements_but_for_the_room_of_the_waiting_pod():
    objects = node("a", 10), node("b", 10), replica("r", "a-0", 4, priority=9), tenant("bare", "b-0", 4)
    ledger, waiting = ledger_of(*objects), pod("w", 10)
    ledger.saved.decide([replace(info_of(waiting, ledger), node="b", grants=(Grant("b-0", 10, 0),))])
    planner = planner_of(*objects, ledger=ledger)
    assert kept(planner.empty_node("a")) == kept(planner.make_room(pod("other", 10))) == {"r": "fits on no other card"}
    assert moved(planner.make_room(waiting)) == {"r": ["b-0"]}


@pytest.mark.parametrize(
    "spec",
    [
        {"unschedulable": True},
        {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]},
        {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]},
    ],
)
def test_no_pod_is_moved_to_a_node_that_is_leaving_whatever_it_tolerates(spec):
    pods = replica("r", "a-0", 1, tolerations=[{"operator": "Exists"}]), tenant("t", "b-0", 1)
    assert "may use none" in kept(planner_of(node("a", 10), node("b", 10, spec=spec), *pods).empty_node("a"))["r"]


@pytest.mark.parametrize(
    ("affinity", "card"),
    [(apart_from(WEB), "c-0"), (apart_from({"app": "db"}), "b-0"), (apart_from(WEB, namespaces=["other"]), "b-0")],
)
def test_other_pods_anti_affinity_holds_at_the_destination(affinity, card):
    pods = replica("r", "a-0", 1, labels=WEB), tenant("shy", "b-0", 9, affinity=affinity), tenant("t", "c-0", 1)
    objects = *hosts("abc", 10), *pods
    assert moved(planner_of(*objects).empty_node("a")) == {"r": [card]}
    assert moved(planner_of(pods[0], ledger=ledger_of(*objects)).empty_node("a")) == {"r": ["c-0"]}


def test_a_pod_that_the_waiting_one_must_run_beside_stays():
    affinity = {"podAffinity": apart_from(WEB)["podAntiAffinity"]}
    planner = planner_of(*hosts("ab", 10), replica("r", "a-0", 1, labels=WEB), tenant("t", "b-0", 1))
    plan = planner.make_room(pod("w", 10, affinity=affinity))
    assert "must run beside" in kept(plan)["r"] and plan.not_considered == ("pod affinity",)


def test_a_node_is_not_emptied_onto_an_empty_one_unless_asked():
    planner = planner_of(*hosts("ab", 10), replica("r", "a-0", 1))
    assert kept(planner.empty_node("a")) == {"r": "has room only on a node that is empty now"}
    assert moved(planner.empty_node("a", onto_empty=True)) == {"r": ["b-0"]}
    assert not planner.empty_node("z").reaches_goal and not planner.empty_card("a", "a-7").reaches_goal


def test_a_caller_restricts_the_destinations():
    objects = *hosts("abc", 10), *(replica(name, f"{name}-0", 1) for name in "abc")
    assert moved(planner_of(*objects, destinations=["c"]).empty_node("a")) == {"a": ["c-0"]}


def test_a_pod_keeps_the_size_of_its_mig_instance_though_it_asks_for_less():
    small = replica("r", "a-100", 20)
    small["spec"]["containers"][0]["resources"]["limits"][MEMORY] = 5
    assert "less memory" in kept(planner_of(node("a", *instances("a", 20, 10)), small).make_room(pod("w", 15)))["r"]


@pytest.mark.parametrize("charge", [None, 20])
def test_a_percentage_is_not_moved_to_a_smaller_card_though_a_drain_may_put_it_there(charge):
    objects = node("a", 40), node("b", 38), half("r", "a-0", 20, charge), tenant("t", "b-0", 19)
    assert "would get less memory" in kept(planner_of(*objects).empty_node("a"))["r"]
    assert moved(planner_of(*objects).drain(["a"])) == {"r": ["b-0"]}
    assert moved(planner_of(*objects, node("c", 40), tenant("u", "c-0", 1)).empty_node("a")) == {"r": ["c-0"]}


def test_no_container_gets_less_though_the_pod_would_have_more():
    made = pod("r", {PERCENT: 50}, {PERCENT: 25})
    made = owned(bound(made, Allocation("uid-r", "a", {"c0": (Grant("a-0", 20, 0),), "c1": (Grant("a-0", 10, 0),)})))
    objects = node("a", 40), node("b", 20, 80), made, tenant("t", "b-1", 35)
    assert not planner_of(*objects).empty_node("a").reaches_goal
    assert moved(planner_of(*objects[:3], tenant("t", "b-1", 20)).empty_node("a")) == {"r": ["b-1", "b-1"]}


def test_a_pod_with_a_shared_claim_moves_where_both_it_and_its_volume_may_be():
    def within(*hosts):
        return [{"matchExpressions": [{"key": "host", "operator": "In", "values": [host]}]} for host in hosts]

    def plan(terms, own="abcd"):
        affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": within(*own)}}} if own else {}
        volumes = [{"name": "models", "persistentVolumeClaim": {"claimName": "cache"}}]
        claims = {("default" if terms is not None else "elsewhere", "cache"): terms or []}
        resolved = with_claims_resolved({"r": replica("r", "a-0", 1, affinity=affinity, volumes=volumes)}, claims)["r"]
        others = (tenant(name, f"{name}-0", mib) for name, mib in (("b", 9), ("c", 5), ("d", 1)))
        return planner_of(*hosts("abcd", 10), resolved, *others).empty_node("a")

    assert "has the volume models" in kept(plan(None))["r"]
    assert moved(plan([])) == moved(plan([], own="")) == {"r": ["b-0"]}
    assert moved(plan(within(*"ad"), own="")) == moved(plan(within(*"acd"), own="abd")) == {"r": ["d-0"]}
    assert "may use none" in kept(plan(within(*"ac"), own="ab"))["r"]


BY_NAME = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}]}


@pytest.mark.parametrize(
    "pin",
    [{"nodeSelector": {HOSTNAME: "a"}}, {"affinity": {"nodeAffinity": {REQUIRED: BY_NAME}}}],
)
def test_a_pinned_pod_changes_cards_on_its_own_node_only(pin):
    objects = node("a", 10, 10, labels={HOSTNAME: "a"}), node("b", 10), replica("r", "a-0", 4, **pin)
    planner = planner_of(*objects, tenant("t", "a-1", 1), tenant("u", "b-0", 6))
    assert moved(planner.make_room(pod("w", 10))) == moved(planner.empty_card("a", "a-0")) == {"r": ["a-1"]}
    assert kept(planner.empty_node("a"))["r"] == "is pinned to its node by name"
    crowded = planner_of(*objects, tenant("t", "a-1", 7), tenant("u", "b-0", 6))
    assert "pinned" in kept(crowded.empty_card("a", "a-0"))["r"]


def test_a_drain_ignores_marks_and_says_who_is_left_without_a_card():
    marked = replica("marked", "a-0", 3, annotations={"karpenter.sh/do-not-disrupt": "true"})
    job, daemon = owned(tenant("job", "a-0", 3), "Job"), owned(tenant("daemon", "a-0", 1), "DaemonSet")
    pods = marked, job, daemon, tenant("bare", "a-0", 1), replica("large", "a-0", 9)
    plan = planner_of(node("a", 20), node("b", 8), *pods).drain(["a"])
    assert {move.pod.name for move in plan.moves} == {"marked", "job"}
    assert kept(plan) == {"bare": BARE, "large": "fits on no other card"}


def test_a_drain_keeps_replicas_apart_that_must_be():
    pods = [replica(name, f"{name}-0", 1, labels=WEB, affinity=apart_from(WEB)) for name in "abc"]
    plan = planner_of(*hosts("abcd", 10), *pods).drain(["a", "b"])
    assert [move.node for move in plan.moves] == ["d"] and len(kept(plan)) == 1


def test_a_wide_pod_on_a_crowded_node_gets_a_proven_plan():
    pods = [replica(f"r{card}-{n}", f"a-{card}", 1 + n) for card in range(8) for n in range(4 + card % 3)]
    plan = planner_of(node("a", *[80] * 8), *pods).make_room(pod("w", WHOLE | {COUNT: 3}, WHOLE))
    assert len(moved(plan)) == 4 + 4 + 4 + 5 and plan.proven


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    objects = (
        *hosts("abc", 10),
        tenant("bare", "a-0", 1),
        *(replica(f"{n}{k}", f"{n}-0", 1) for n in "bc" for k in "01"),
    )
    assert planner_of(*objects).make_room(pod("w", 10)).proven
    monkeypatch.setattr(fewest, "MOST_STEPS", 1)
    plan = planner_of(*objects).make_room(pod("w", 10))
    assert not plan.reaches_goal and not plan.proven

"""MIG instances from admission to placement, with no cluster: the real webhook over the real ledger."""

import random

import pytest

from allocator.query.nodes import judge_nodes
from allocator.query.view import LedgerView
from allocator.scheduling.placer import Placer
from allocator.state.reservation import Stage
from gpuslice.core import names
from gpuslice.core.inventory import Inventory
from gpuslice.core.names import Install
from gpuslice.core.pods import requested
from gpuslice.core.quantity import MIB
from tests.builders import CORES, COUNT, MEMORY, PERCENT, container, info_of, instances, ledger_of, node
from tests.webhook.objects import deployment
from tests.webhook.reviews import admit, context_of, denial, warnings
from webhook.context import Context

SMALL, MEDIUM, LARGE = 4864, 9984, 20096
DIVIDED = node("mig", *instances("mig", LARGE, MEDIUM, SMALL, SMALL))
WHOLE = node("whole", 16000)
REQUIRE, AVOID = {names.MIG: "require"}, {names.MIG: "avoid"}
MODE = "nvidia.com/vgpu-mode"


def new_pod(*containers, init=(), annotations=None, name="p"):
    spec = {
        "initContainers": [container(f"i{n}", limits, slot=False) for n, limits in enumerate(init)],
        "containers": [container(f"c{n}", limits, slot=False) for n, limits in enumerate(containers)],
    }
    metadata = {"name": name, "namespace": "default", "uid": name, "annotations": annotations or {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


class Cluster:
    def __init__(self, *nodes, **settings):
        self.ledger = ledger_of(*nodes, plugin={"mig": True}, **settings)
        self.placer = Placer(self.ledger)
        self.context = Context(self.ledger.settings, LedgerView(self.ledger, self.placer), Install())
        self.count = 0

    def admit(self, *containers, **more):
        self.count += 1
        stored, outcome = admit(new_pod(*containers, name=f"p{self.count}", **more), self.context)
        assert not outcome.problems, outcome.denial()
        return stored

    def bind(self, stored):
        """The MiB that the pod then holds, by UUID. None if it waits."""
        info = info_of(stored, self.ledger)
        if (best := self.placer.best(info.demand, list(self.ledger.rooms))) is None:
            return None
        reservation = self.ledger.reserve(info, best.node, best.assignment, Stage.BINDING, float("inf"))
        self.ledger.set_pod(reservation.pod)
        return {grant.uuid: grant.memory_mib for grant in reservation.pod.grants}

    def place(self, *containers, **more):
        return self.bind(self.admit(*containers, **more))

    def explain(self, stored):
        verdicts, advice = judge_nodes(self.ledger, stored["spec"], info_of(stored, self.ledger).demand.request)
        return {verdict.name: verdict.reason for verdict in verdicts}, " ".join(advice)


def charge(stored):
    return requested(stored["spec"], names.TOTAL_MEMORY) // MIB


def test_an_inventory_keeps_an_instances_parent_and_other_cards_gain_no_key():
    inventory = Inventory(tuple(instances("a", SMALL)))
    assert Inventory.decode(inventory.encode()) == inventory
    assert "parent" not in WHOLE["metadata"]["annotations"][names.INVENTORY]


@pytest.mark.parametrize("policy", ["pack", "spread"])
def test_pods_take_whole_instances_smallest_first_across_nodes(policy):
    cluster = Cluster(node("a", *instances("a", LARGE, SMALL)), node("b", *instances("b", MEDIUM)), policy=policy)
    placed = [cluster.place(1000) for _ in range(4)]
    assert placed == [{"a-101": SMALL}, {"b-100": MEDIUM}, {"a-100": LARGE}, None]


@pytest.mark.parametrize("policy", ["pack", "spread"])
@pytest.mark.parametrize("limits", [4000, {PERCENT: 60}, {COUNT: 1}, {MEMORY: 1000, CORES: 100}])
def test_a_shared_card_comes_before_an_instance(policy, limits):
    cluster = Cluster(DIVIDED, node("whole", 6000), policy=policy, wholeGpuPods="claim")
    assert cluster.place(limits).keys() == {"whole-0"}
    assert cluster.place(limits) == {"mig-102": SMALL}


def test_each_running_container_has_its_own_instance_and_an_init_container_passes_its_own_on():
    assert Cluster(DIVIDED).place(100, 6000) == {"mig-102": SMALL, "mig-101": MEDIUM}
    assert Cluster(node("mig", *instances("mig", MEDIUM, SMALL))).place(100, init=[6000]) == {"mig-100": MEDIUM}
    assert Cluster(DIVIDED).place(6000, init=[100]) == {"mig-101": MEDIUM}


def test_a_container_with_several_cards_gets_no_instance():
    cluster = Cluster(node("both", 16000, 16000, *instances("both", LARGE, LARGE, parent_index=2)), DIVIDED)
    assert cluster.place({MEMORY: 9000, COUNT: 2}).keys() == {"both-0", "both-1"}
    waiting = cluster.admit({MEMORY: 9000, COUNT: 2})
    assert cluster.bind(waiting) is None
    reasons, advice = cluster.explain(waiting)
    assert reasons["mig"] == "needs 2 cards, and a container gets at most one MIG instance"
    assert "Ask for one card in each container" in advice


@pytest.mark.parametrize(
    ("annotations", "taken"),
    [
        (REQUIRE, ["mig-100"]),
        ({MODE: "mig"}, ["mig-100"]),
        ({"volcano.sh/vgpu-mode": "mig"}, ["mig-100"]),
        (AVOID, ["whole-0"]),
        ({MODE: "hami-core"}, ["whole-0"]),
        ({MODE: "hami-core,mig"}, ["whole-0", "mig-100"]),
        ({MODE: "mps"}, ["whole-0", "mig-100"]),
        ({**AVOID, MODE: "mig"}, ["whole-0"]),
    ],
)
def test_annotations_require_or_avoid_instances(annotations, taken):
    cluster = Cluster(node("mig", *instances("mig", MEDIUM)), WHOLE)
    assert [uuid for _ in range(3) for uuid in cluster.place(9000, annotations=annotations) or ()] == taken


@pytest.mark.parametrize(
    ("nodes", "limits", "annotations", "charged"),
    [
        ([DIVIDED], 1000, {}, LARGE),
        ([DIVIDED], 1000, {names.USE_MODELS: f"MIG {SMALL}"}, SMALL),
        ([DIVIDED], {PERCENT: 10}, {}, LARGE),
        ([DIVIDED, WHOLE], 1000, {}, SMALL),
        ([DIVIDED, WHOLE], 5000, {}, MEDIUM),
        ([DIVIDED, WHOLE], 1000, REQUIRE, LARGE),
        ([DIVIDED, WHOLE], 1000, AVOID, 1000),
        ([DIVIDED, WHOLE], {PERCENT: 50}, AVOID, 8000),
        ([WHOLE], 1000, {}, 1000),
        ([], 1000, {}, 81920),
        ([], 1000, AVOID, 1000),
        ([], {MEMORY: 1000, COUNT: 2}, {}, 2000),
    ],
)
def test_quota_is_charged_for_the_instance_that_a_container_may_get(nodes, limits, annotations, charged):
    assert charge(Cluster(*nodes).admit(limits, annotations=annotations)) == charged


def test_a_pod_waits_rather_than_take_an_instance_above_its_charge_and_the_advice_works():
    cluster = Cluster(node("whole", 4000))
    late = cluster.admit(3000)
    cluster.place(3000)
    cluster.ledger.observe_node(DIVIDED)
    assert cluster.bind(late) is None
    reasons, advice = cluster.explain(late)
    assert "each free MIG instance with that is above its quota charge of 3000 MiB" in reasons["mig"]
    assert f"again with {names.MIG}: require" in advice
    assert cluster.place(3000, annotations=REQUIRE) == {"mig-102": SMALL}


def test_two_containers_are_told_when_requiring_instances_is_not_enough():
    cluster = Cluster(node("whole", 8000))
    late = cluster.admit(3000, 3000)
    cluster.place(8000)
    cluster.ledger.observe_node(node("mig", *instances("mig", MEDIUM)))
    assert "First add instances there, or ask in fewer containers" in cluster.explain(late)[1]
    cluster.ledger.observe_node(node("mig", *instances("mig", MEDIUM, MEDIUM)))
    assert "of mig. Wait" in cluster.explain(late)[1]
    cluster.place(3000, annotations=REQUIRE)
    assert "It then waits until enough of them are free" in cluster.explain(late)[1]
    cluster.ledger.forget_pod(f"p{cluster.count}")
    assert cluster.place(3000, 3000, annotations=REQUIRE)


@pytest.mark.parametrize("nodes", [[DIVIDED, WHOLE], [node("both", 16000, *instances("both", MEDIUM, SMALL, SMALL))]])
def test_a_pod_that_waits_for_room_is_told_how_to_get_a_larger_free_instance(nodes):
    cluster = Cluster(*nodes)
    assert all(cluster.place(mib) for mib in (16000, 3000, 3000))
    assert f"again with {names.MIG}: require" in cluster.explain(cluster.admit(3000))[1]
    assert "require" not in cluster.explain(cluster.admit(3000, annotations=AVOID))[1]
    assert cluster.place(3000, annotations=REQUIRE)
    cluster.place(3000, annotations=REQUIRE)
    assert "require" not in cluster.explain(cluster.admit(3000))[1]


@pytest.mark.parametrize(("init", "main"), [(18000, {MEMORY: 3000, COUNT: 2}), ({MEMORY: 3000, COUNT: 2}, 18000)])
def test_an_instance_that_cannot_be_passed_on_is_charged_beside_the_other_cards(init, main):
    cluster = Cluster(node("a", 16000, 16000, *instances("a", LARGE, parent_index=2)))
    stored = cluster.admit(main, init=[init])
    assert cluster.bind(stored) == {"a-0": 3000, "a-1": 3000, "a-300": LARGE}
    assert charge(stored) == LARGE + 6000


def test_avoid_holds_while_a_plugin_with_older_settings_still_offers_instances():
    ledger = ledger_of(DIVIDED)
    placer = Placer(ledger)
    stored, _ = admit(new_pod({PERCENT: 100}, annotations=AVOID), context_of(WHOLE))
    assert placer.best(info_of(stored, ledger).demand, list(ledger.rooms)) is None


def test_a_waiting_pod_is_told_of_instances():
    cluster = Cluster(node("mig", *instances("mig", MEDIUM, SMALL)), WHOLE)
    cluster.place(9000, annotations=REQUIRE)
    assert cluster.explain(cluster.admit(9000, annotations=REQUIRE))[0] == {
        "mig": f"needs 9000 MiB, the largest free MIG instance has {SMALL} MiB",
        "whole": "the pod requires a MIG instance, and no card here is one",
    }
    assert "avoids MIG instances" in cluster.explain(cluster.admit(1000, annotations=AVOID))[0]["mig"]
    cluster.place(1000, annotations=REQUIRE)
    assert "every MIG instance that it may use is taken" in cluster.explain(cluster.admit(1000))[0]["mig"]


@pytest.mark.parametrize(
    ("nodes", "pod", "words"),
    [
        ([DIVIDED], new_pod(1, annotations={names.MIG: "yes"}), "mig]: 'yes' is not a choice; write require or avoid"),
        ([WHOLE], new_pod(1, annotations=REQUIRE), "no card matches gpuslice.io/mig: 'require'"),
        ([WHOLE], new_pod(1, annotations={MODE: "mig"}), f"no card matches {MODE}: 'mig'"),
        ([DIVIDED], new_pod(1, annotations=AVOID), "no card matches gpuslice.io/mig: 'avoid'"),
        ([DIVIDED], new_pod({MEMORY: 1, COUNT: 2}), "at most one MIG instance, and no card beside it; write 1"),
        ([node("cpu")], new_pod({MEMORY: 1, COUNT: 2}, annotations=REQUIRE), "at most one MIG instance"),
        ([DIVIDED], new_pod(6000, 6000, 6000), "each container takes a whole MIG instance"),
    ],
)
def test_what_cannot_work_is_denied_with_the_fix(nodes, pod, words):
    assert denial(pod, Cluster(*nodes).context).count(words) == 1


def test_too_much_for_any_instance_is_not_advised_to_spread():
    assert denial(new_pod(30000), Cluster(DIVIDED).context).endswith(f"write at most {LARGE}")


@pytest.mark.parametrize("settings", [{}, {"devicePlugin": "hami", "plugin": {"mig": True}}])
def test_where_no_instance_is_offered_ours_is_denied_and_hamis_is_warned_of(settings):
    context = context_of(node("cpu"), **settings)
    assert "once an operator sets plugin.mig" in denial(new_pod(1000, annotations=REQUIRE), context)
    assert "not honoured here" in warnings(new_pod(1000, annotations={MODE: "mig"}), context)
    assert warnings(new_pod(1000, annotations={**AVOID, MODE: "hami-core"}), context) == ""


def test_a_mode_that_is_not_honoured_is_warned_of():
    context = Cluster(DIVIDED, WHOLE).context
    assert "'mps' is not honoured" in warnings(new_pod(1000, annotations={MODE: "mps"}), context)
    assert "ignored, because gpuslice.io/mig" in warnings(new_pod(1000, annotations={**AVOID, MODE: "mig"}), context)


def test_a_preview_counts_the_replicas_that_will_really_be_placed():
    cluster = Cluster(DIVIDED, node("whole", 4000))
    preview = admit(deployment(4000, replicas=9), cluster.context, dry_run=True)[1].preview
    assert "3 of 9 replicas fit now" in preview[0]
    assert sum(cluster.place(4000) is not None for _ in range(9)) == 3


@pytest.mark.parametrize("cordon", ["0", "a-0"])
def test_cordoning_a_card_cordons_its_instances(cordon):
    cards = *instances("a", SMALL, SMALL), *instances("a", LARGE, parent_index=1)
    assert Cluster(node("a", *cards, annotations={names.CORDONED_GPUS: cordon})).place(1) == {"a-200": LARGE}


@pytest.mark.parametrize("seed", range(8))
def test_no_pod_shares_an_instance_or_holds_more_than_it_was_charged(seed):
    chance = random.Random(seed)

    def random_node(name):
        divided = instances(name, *chance.choices((SMALL, MEDIUM, LARGE), k=chance.randint(1, 7)), parent_index=1)
        return node(name, *chance.choice(((), (), (16000,))), *divided)

    def limits():
        return chance.choice((500, SMALL, 6000, 15000, {PERCENT: 30}, {MEMORY: 500, CORES: 100}))

    cluster = Cluster(*map(random_node, "abc"), neverFits="warn", headroomMiB=seed % 2 * 100)
    holders, on_instances = {}, 0
    for _ in range(60):
        containers, init = ([limits() for _ in range(chance.choice(counts))] for counts in ((1, 1, 2), (0, 0, 1, 2)))
        stored = cluster.admit(*containers, init=init, annotations=chance.choice(({}, {}, REQUIRE, AVOID)))
        if chance.random() < 0.2 and not holders:
            cluster.ledger.observe_node(random_node(chance.choice("abc")))
        held = cluster.bind(stored) or {}
        sizes = {c.uuid: c.memory_mib for n in cluster.ledger.nodes.values() for c in n.info.cards if c.mig}
        for uuid in held.keys() & sizes.keys():
            on_instances += 1
            assert holders.setdefault(uuid, stored["metadata"]["uid"]) == stored["metadata"]["uid"]
            assert held[uuid] == sizes[uuid] - cluster.ledger.settings.headroom_mib
            assert sum(held.values()) <= charge(stored)
        if cluster.ledger.bound and chance.random() < 0.6:
            cluster.ledger.forget_pod(gone := chance.choice(list(cluster.ledger.bound)))
            holders = {uuid: uid for uuid, uid in holders.items() if uid != gone}
    assert on_instances > 10

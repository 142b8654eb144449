"""A pod never holds more than it was charged: from the real webhook, through edits, to the ledger, with no cluster."""

import random
from collections import Counter
from copy import deepcopy

import pytest

from allocator.query.nodes import judge_nodes
from allocator.query.view import LedgerView
from allocator.scheduling.placer import Placer
from allocator.state.info import unbound_pod_info
from allocator.state.predicates import is_selected
from allocator.state.reservation import Stage
from gpuslice.core import names
from gpuslice.core.inventory import Card
from gpuslice.core.names import Install
from tests.allocator.backends.objects import node_with
from tests.builders import CORES, COUNT, MEMORY, PERCENT, instances, ledger_of, node
from tests.charges import amounts_of, charged_mib, random_spec, spec_of
from tests.webhook.objects import deployment
from tests.webhook.reviews import admit
from webhook.context import Context

GIB = 1024
MODELS = {8 * GIB: "P4", 16 * GIB: "T4", 24 * GIB: "A10", 80 * GIB: "A100"}


def gpu_node(name, *sizes, divided=(), linked=False):
    def card(index, size):
        return Card(f"{name}-{index}", index, MODELS[size], size, nvlink=(index ^ 1,) * linked)

    cards = *map(card, range(len(sizes)), sizes), *instances(name, *divided, parent_index=len(sizes))
    return node(name, *cards, labels={"name": name})


def times(cards, mib):
    return {COUNT: cards, MEMORY: mib}


class Cluster:
    def __init__(self, *nodes, **settings):
        self.ledger = ledger_of(*nodes, **{"wholeGpuPods": "claim", **settings})
        self.placer = Placer(self.ledger)
        self.context = Context(self.ledger.settings, LedgerView(self.ledger, self.placer), Install())
        self.count = 0

    def admit(self, spec, annotations=None):
        """The pod as it is stored. None if it is denied."""
        self.count += 1
        metadata = {"name": "p", "namespace": "default", "uid": f"p{self.count}", "annotations": annotations or {}}
        stored, outcome = admit({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, self.context)
        return None if outcome.problems else stored

    def place(self, stored):
        """What the pod then keeps from others, in MiB by UUID. None if it waits."""
        info, problems = unbound_pod_info(stored, self.ledger.settings)
        nodes = [name for name, state in self.ledger.nodes.items() if is_selected(stored["spec"], state.info)]
        if problems or (best := self.placer.best(info.demand, nodes)) is None:
            return None
        booked = self.ledger.reserve(info, best.node, best.assignment, Stage.BINDING, float("inf"))
        self.ledger.set_pod(booked.pod)
        headroom = self.ledger.settings.headroom_mib
        sizes = {card.uuid: card.memory_mib - headroom for card in self.ledger.nodes[best.node].info.cards}
        return {g.uuid: sizes[g.uuid] if g.cores == 100 else g.memory_mib for g in booked.pod.grants}

    def explain(self, stored):
        request = unbound_pod_info(stored, self.ledger.settings)[0].demand.request
        verdicts, advice = judge_nodes(self.ledger, stored["spec"], request)
        return " ".join(verdict.reason for verdict in verdicts), " ".join(advice)


def with_charges(stored, *charges_mib):
    """The pod with other charges, as an earlier release or an outage of the webhook leaves it."""
    stored = deepcopy(stored)
    for amounts, mib in zip(amounts_of(stored["spec"]), charges_mib, strict=True):
        amounts[names.TOTAL_MEMORY] = f"{mib}Mi"
    return stored


@pytest.mark.parametrize(
    ("early", "apps", "charged_gib"),
    [
        ([("init", 16 * GIB)], [times(2, 8 * GIB)], 24),
        ([("init", times(2, 4 * GIB))], [8 * GIB], 12),
        ([("init", times(2, 4 * GIB)), ("init", 10 * GIB)], [6 * GIB], 14),
        ([("init", 16 * GIB)], [12 * GIB, 12 * GIB], 28),
        ([("init", {COUNT: 1})], [times(2, 8 * GIB)], 24),
        ([("init", {PERCENT: 75})], [{PERCENT: 50, COUNT: 2}], 20),
        ([("init", 16 * GIB)], [{MEMORY: 8 * GIB, CORES: 60}] * 2, 24),
        ([("sidecar", 2 * GIB), ("init", 16 * GIB)], [times(2, 8 * GIB)], 26),
        # These cost no more than Kubernetes' own sum of the shares.
        ([("init", 4 * GIB)], [8 * GIB], 8),
        ([("init", 16 * GIB)], [8 * GIB], 16),
        ([("init", 4 * GIB)], [times(2, 8 * GIB)], 16),
        ([("init", times(2, 8 * GIB))], [times(2, 4 * GIB)], 16),
        ([("init", 16 * GIB)], [8 * GIB, 8 * GIB], 16),
        ([("init", 16 * GIB), ("sidecar", 2 * GIB)], [8 * GIB], 16),
        ([("sidecar", 4 * GIB), ("init", 10 * GIB)], [8 * GIB], 14),
    ],
)
@pytest.mark.parametrize("policy", ["pack", "spread"])
def test_a_pod_with_init_containers_is_charged_what_it_then_holds(early, apps, charged_gib, policy):
    cluster = Cluster(gpu_node("a", *[16 * GIB] * 4), policy=policy)
    stored = cluster.admit(spec_of(apps, early))
    assert charged_mib(stored["spec"]) == sum(cluster.place(stored).values()) == charged_gib * GIB
    assert cluster.admit(stored["spec"])["spec"] == stored["spec"]


@pytest.mark.parametrize(
    ("early", "cores", "held_gib"),
    [
        ([], [50, 50], 16),
        ([], [30, 30, 40], 16),
        ([("sidecar", 25)], [75], 16),
        ([("sidecar", 50), ("init", 50)], [0], 16),
        # These never have exactly 100 at one time, so others can still use the card.
        ([], [50, 49], 2),
        ([("init", 50)], [50], 1),
        ([("init", 50), ("sidecar", 50)], [0], 2),
    ],
)
def test_containers_that_take_all_cores_of_a_card_between_them_are_charged_for_the_card(early, cores, held_gib):
    cluster, apps = Cluster(gpu_node("a", 16 * GIB)), [{MEMORY: GIB, CORES: each} for each in cores]
    stored = cluster.admit(spec_of(apps, [(kind, {MEMORY: GIB, CORES: each}) for kind, each in early]))
    assert charged_mib(stored["spec"]) // GIB == cluster.place(stored)["a-0"] // GIB == held_gib
    assert bool(cluster.place(cluster.admit(spec_of([GIB])))) == (held_gib < 16)


def test_containers_that_were_charged_only_their_memory_take_all_cores_of_no_card():
    cluster = Cluster(gpu_node("a", 16 * GIB, 16 * GIB))
    old = with_charges(cluster.admit(spec_of([{MEMORY: GIB, CORES: 50}] * 2)), GIB, GIB)
    assert cluster.place(old) == {"a-0": GIB, "a-1": GIB}


def test_a_pod_whose_containers_can_overlap_on_no_node_is_charged_for_them_all():
    cluster = Cluster(gpu_node("a", 80 * GIB, divided=[4864]), plugin={"mig": True})
    stored = cluster.admit(spec_of([500, *[{MEMORY: 4096, CORES: 60}] * 2], [("init", 15000)]))
    assert cluster.place(stored) == {"a-0": 15000, "a-200": 4864}
    assert charged_mib(stored["spec"]) == 15000 + 3 * 4864


def test_an_app_goes_where_its_init_container_fits_too_rather_than_on_the_tightest_card():
    cluster = Cluster(gpu_node("a", 8 * GIB, 16 * GIB))
    assert cluster.place(cluster.admit(spec_of([8 * GIB], [("init", 12 * GIB)]))) == {"a-1": 12 * GIB}


def test_an_init_container_follows_its_app_to_linked_cards():
    cluster = Cluster(gpu_node("a", 8 * GIB, 24 * GIB, 16 * GIB, 16 * GIB, linked=True))
    cluster.place(cluster.admit(spec_of([20 * GIB])))
    held = cluster.place(cluster.admit(spec_of([times(2, 8 * GIB)], [("init", GIB)])))
    assert held == {"a-2": 8 * GIB, "a-3": 8 * GIB}


def test_a_pod_that_an_earlier_release_charged_too_little_is_told_to_be_created_again_which_works():
    cluster = Cluster(gpu_node("a", 16 * GIB, 16 * GIB))
    old = with_charges(cluster.admit(spec_of([times(2, 8 * GIB)], [("init", 16 * GIB)])), 16 * GIB, 16 * GIB)
    assert cluster.place(old) is None
    reason, advice = cluster.explain(old)
    assert reason.startswith("it would hold more than its quota charge of 16384 MiB; create it again")
    assert advice == "Delete the pod and create it again, so that it is charged for the cards of a."
    assert cluster.place(cluster.admit(old["spec"]))


def test_a_pod_whose_charge_covers_only_cards_that_are_in_use_waits_for_them():
    cluster = Cluster(gpu_node("a", 16 * GIB, 16 * GIB))
    cluster.place(cluster.admit(spec_of([{MEMORY: GIB, CORES: 60}])))
    cluster.place(cluster.admit(spec_of([12 * GIB]), {names.USE_UUIDS: "a-1"}))
    stored = cluster.admit(spec_of([8 * GIB], [("init", {MEMORY: GIB, CORES: 50})]))
    assert cluster.place(stored) is None
    reason, advice = cluster.explain(stored)
    assert reason == "on the cards that have room it would hold more than its quota charge of 8192 MiB"
    assert "Wait" in advice
    cluster.ledger.forget_pod("p1")
    assert cluster.place(stored) == {"a-0": 8 * GIB}


@pytest.mark.parametrize("limits", [{COUNT: 1}, {MEMORY: 1000, CORES: 100}])
def test_a_whole_card_is_no_larger_than_was_charged_whatever_the_annotations_say_later(limits):
    cluster = Cluster(gpu_node("small", 16 * GIB), gpu_node("large", 80 * GIB))
    stored = cluster.admit(spec_of([limits]), {names.USE_MODELS: "T4"})
    stored["metadata"]["annotations"][names.USE_MODELS] = "A100"
    assert cluster.place(stored) is None
    assert "charged for the cards of large" in cluster.explain(stored)[1]
    del stored["metadata"]["annotations"][names.USE_MODELS]
    assert cluster.place(stored) == {"small-0": 16 * GIB}


def test_a_preview_counts_the_replicas_that_will_be_placed_whatever_charge_the_template_has():
    cluster = Cluster(gpu_node("a", *[16 * GIB] * 4))
    workload = deployment(1, replicas=5)
    template = workload["spec"]["template"]
    template["spec"] = spec_of([times(2, 8 * GIB)], [("init", 16 * GIB)])
    template["spec"] = with_charges(template, 1, 1)["spec"]
    assert "2 of 5 replicas fit now" in admit(workload, cluster.context, dry_run=True)[1].preview[0]
    assert sum(cluster.place(cluster.admit(template["spec"])) is not None for _ in range(5)) == 2


def random_node(chance, name, mig):
    count = chance.choice((1, 2, 2, 4, 4))
    sizes = chance.choice((chance.choices(list(MODELS), k=count), [chance.choice(list(MODELS))] * count))
    divided = chance.choices((4864, 9984, 20096), k=chance.randint(0, 3) * mig)
    return gpu_node(name, *sizes, divided=divided, linked=count == 4 and chance.random() < 0.5)


def random_annotations(chance, mig):
    model, uuids = chance.choice(list(MODELS.values())), ",".join(f"{chance.choice('abc')}-{i}" for i in range(4))
    keys = names.USE_MODELS, names.AVOID_MODELS, "nvidia.com/use-gputype"
    choices = [{}, {}, {}, {names.POLICY: "spread"}, {names.USE_UUIDS: uuids}, *({key: model} for key in keys)]
    return chance.choice(choices + [{names.MIG: "require"}, {names.MIG: "avoid"}] * mig)


@pytest.mark.parametrize("seed", range(12))
def test_no_pod_holds_more_than_it_was_charged(seed):
    chance, mig, seen = random.Random(seed), seed % 3 == 0, Counter()
    nodes = [random_node(chance, name, mig) for name in "abc"]
    settings = {"plugin": {"mig": mig}, "neverFits": "warn", "dialects": ["hami", "volcano-vgpu", "tencent"]}
    cluster = Cluster(*nodes, headroomMiB=seed % 2 * 300, **settings)
    # It knows other cards and has other settings, as when either changes while a pod waits.
    earlier = Cluster(random_node(chance, "a", mig), headroomMiB=500, **settings)
    for number in range(100):
        spec = random_spec(chance) | chance.choice(({}, {}, {}, {"nodeSelector": {"name": chance.choice("abc")}}))
        stored = chance.choice((cluster, cluster, earlier)).admit(spec, random_annotations(chance, mig))
        if stored is None:
            continue
        stored["metadata"]["uid"] = f"p{number}"
        if chance.random() < 0.4:
            stored["metadata"]["annotations"] = random_annotations(chance, mig)
            stored["spec"].pop("nodeSelector", None)
        if chance.random() < 0.15:
            stored = with_charges(stored, *(chance.choice((0, 1, 4000, 20000)) for _ in amounts_of(spec)))
        if held := cluster.place(stored):
            assert sum(held.values()) <= charged_mib(stored["spec"]), (stored, held)
            seen.update(placed=1, with_init=bool(spec["initContainers"]))
        while len(cluster.ledger.bound) > chance.randint(0, 6):
            cluster.ledger.forget_pod(chance.choice(list(cluster.ledger.bound)))
    assert seen["placed"] >= 15
    assert seen["with_init"] >= 5


OTHER_PLUGINS = {
    "hami": (
        {"hami.io/node-nvidia-register": "GPU-a,9,16384,100,T4,0,true:GPU-b,9,81920,100,A100,0,true:"},
        {COUNT: 18},
    ),
    "volcano-vgpu": (
        {"volcano.sh/node-vgpu-register": "GPU-a,9,16384,T4,true:GPU-b,9,81920,A100,true:"},
        {"volcano.sh/vgpu-number": 18},
    ),
    "tencent": ({}, {"tencent.com/vcuda-core": 200, "tencent.com/vcuda-memory": 640}),
    "aliyun": ({}, {"aliyun.com/gpu-count": 2, "aliyun.com/gpu-mem": 64}),
    "volcano": ({}, {"volcano.sh/gpu-number": 2, "volcano.sh/gpu-memory": 65536}),
}


@pytest.mark.parametrize("plugin", OTHER_PLUGINS)
def test_no_pod_holds_more_than_it_was_charged_under_another_systems_plugin(plugin):
    chance, placed = random.Random(0), 0
    settings = {"devicePlugin": plugin, "dialects": [plugin], "assumedCardMiB": 16384, "neverFits": "warn"}
    cluster, before_any_node = Cluster(**settings), Cluster(**settings)
    cluster.ledger.observe_node(node_with(*OTHER_PLUGINS[plugin]))
    for _ in range(100):
        spec = random_spec(chance, plugin)
        if (stored := chance.choice((cluster, before_any_node)).admit(spec)) and (held := cluster.place(stored)):
            assert sum(held.values()) <= charged_mib(stored["spec"]), (stored, held)
            cluster.ledger.forget_pod(stored["metadata"]["uid"])
            placed += 1
    assert placed >= 10


@pytest.mark.parametrize("seed", range(6))
def test_the_charge_keeps_no_pod_off_an_idle_node_that_could_hold_it(seed):
    chance, placed = random.Random(seed), 0
    for _ in range(10):
        cluster = Cluster(random_node(chance, "a", mig=False), dialects=["hami", "volcano-vgpu", "tencent"])
        for _ in range(15):
            if stored := cluster.admit(random_spec(chance)):
                assert cluster.place(stored), (stored, cluster.ledger.rooms["a"].cards)
                cluster.ledger.forget_pod(stored["metadata"]["uid"])
                placed += 1
    assert placed >= 30

"""What an object that cannot be read means to the ledger and to the device plugin."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocator.backends.device_lists import held_by_slots
from allocator.scheduling.placer import Placer
from gpuslice.cli.inspection.cards import node_reports, waiting_reports
from gpuslice.core import names
from gpuslice.core.allocation import Grant
from gpuslice.core.inventory import MOST_CARDS, Card, Inventory, SkippedCard
from gpuslice.deviceplugin.pods import Pod
from tests.allocator.backends.objects import node_with, pod_with, settings_for
from tests.allocator.binding.handshake.players import PLAYERS, Hami
from tests.builders import COUNT, MEMORY, info_of, ledger_of, node, pod, tenant
from tests.confinement.objects import MIRROR, NESTED, damaged

# The API server writes these itself.
IDENTITY = [("metadata", "uid"), ("metadata", "name"), ("metadata", "namespace"), ("spec", "nodeName")]
STARTED = {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"}


def free(ledger, name):
    return [card.free_mib for card in ledger.rooms[name].cards]


def best_node(ledger, limits=1):
    placement = Placer(ledger).best(info_of(pod("next", limits), ledger).demand, list(ledger.rooms))
    return placement and placement.node


def running(obj):
    statuses = [{"name": "c0", "containerID": "containerd://1"}]
    metadata = {**obj["metadata"], "creationTimestamp": "2026-01-01T00:00:00Z"}
    return {**obj, "metadata": metadata, "status": {**STARTED, "containerStatuses": statuses}}


def unreadable(obj):
    """Go writes a year that Python cannot read."""
    return {**obj, "metadata": {**obj["metadata"], "creationTimestamp": "10000-01-01T00:00:00Z"}}


@given(damaged(running(tenant("p", "a-0", 4)), keep=[*IDENTITY, ("spec", "priority")]))
def test_a_damaged_pod_touches_no_other_node_and_leaves_nothing_behind(bad):
    others = [node("a", 10), node("b", 10), tenant("other", "b-0", 3)]
    ledger = ledger_of(*others, bad)
    assert (free(ledger, "b"), best_node(ledger, 7)) in (([7], "a"), ([7], "b"))
    assert Pod.read(bad).uid == "uid-p"
    ledger.forget_pod("uid-p")
    assert (dict(ledger.rooms), ledger.unreadable_pods()) == (dict(ledger_of(*others).rooms), [])


@given(st.data())
def test_a_damaged_node_touches_no_other(data):
    cards = [Card(f"a-{n}", n, "T4", 10, numa=n, nvlink=(1 - n,), max_pods=4) for n in (0, 1)]
    bad = node("a", *cards, spec={"taints": [{"key": "k", "effect": "NoSchedule"}]}, labels={"k": "v"})
    if data.draw(st.booleans()):
        bad = data.draw(damaged(bad, keep=IDENTITY))
    else:
        annotations = bad["metadata"]["annotations"]
        annotations[names.INVENTORY] = json.dumps(data.draw(damaged(json.loads(annotations[names.INVENTORY]))))
    ledger = ledger_of(node("b", 20, 20), tenant("p", "a-0", 4))
    ledger.observe_node(bad)
    assert best_node(ledger, {MEMORY: 20, COUNT: 2}) == "b"
    assert node_reports(ledger, None)[-1]["name"] == "b"
    ledger.observe_node(node("a", 10))
    assert (free(ledger, "a"), ledger.unreadable_nodes()) == ([6], [])


@pytest.mark.parametrize("part", ["key", "value", "effect"])
def test_a_node_with_a_damaged_taint_is_unreadable(part):
    ledger = ledger_of(node("a", 10))
    ledger.observe_node(node("a", 10, spec={"taints": [{"key": "k", "effect": "NoSchedule", part: []}]}))
    assert [each.name for each in ledger.unreadable_nodes()] == ["a"]


@pytest.mark.parametrize("kind", PLAYERS)
@given(data=st.data())
def test_no_text_in_another_systems_annotations_frees_a_running_pods_node_or_stops_its_reader(kind, data):
    player = kind()
    limits, annotations = player.left_running("n", 0, 4096)
    texts = st.text("01,:;- ²x", max_size=12) | st.sampled_from([NESTED, "9" * 5000, "0," * 1000])
    annotations[data.draw(st.sampled_from([*annotations, names.ALLOCATION]))] = data.draw(texts)
    annotations = {key: value if isinstance(value, str) else "1" for key, value in annotations.items()}
    info = ledger_of(pod_with(limits, annotations=annotations, **STARTED), **player.settings).bound["uid-p"]
    assert info.grants or info.unaccounted
    assert "the pod is unreadable" not in info.problem


def test_an_unreadable_gpu_pod_closes_its_node_until_it_can_be_read():
    holder = tenant("p", "a-0", 4)
    ledger = ledger_of(node("a", 10), unreadable(holder))
    assert best_node(ledger) is None
    assert ["the pod is unreadable" in info.problem for info in ledger.unreadable_pods()] == [True]
    ledger.observe_pod(holder)
    assert (free(ledger, "a"), best_node(ledger), ledger.unreadable_pods()) == ([6], "a", [])


def test_a_pod_that_becomes_unreadable_keeps_its_share():
    ledger = ledger_of(node("a", 10), tenant("p", "a-0", 4), unreadable(tenant("p", "a-0", 4)))
    assert (free(ledger, "a"), best_node(ledger), len(ledger.unreadable_pods())) == ([6], "a", 1)


@pytest.mark.parametrize("bad", [pod("p", {}, nodeName="a"), pod("p", 4, nodeName="a", annotations=MIRROR)])
def test_an_unreadable_pod_that_can_have_no_card_closes_nothing(bad):
    ledger = ledger_of(node("a", 10), unreadable(bad))
    assert (best_node(ledger, 10), len(ledger.unreadable_pods())) == ("a", 1)


def test_an_unreadable_node_offers_nothing_and_says_why():
    ledger = ledger_of(node("a", 10, spec={"taints": [{}]}))
    assert best_node(ledger) is None
    assert ledger.rooms["a"].closed == "the node is unreadable: KeyError: 'key'"


def test_status_gives_the_error_as_a_waiting_pods_reason():
    good, bad = (running(pod(name, limits, schedulerName="x")) for name, limits in (("a", 1), ("b", {"cpu": "x"})))
    reasons = [report["reason"] for report in waiting_reports(ledger_of(), [good, bad], None)]
    assert reasons[0].startswith("never reached") and "not a Kubernetes quantity" in reasons[1]


@pytest.mark.parametrize("record", [None, NESTED, "its own"])
def test_a_mirror_pod_holds_no_card_and_no_slot(record):
    mirror = running(tenant("p", "a-0", 10))
    mirror["spec"]["containers"][0]["resources"]["limits"][names.SLOT] = 10**6
    annotations = mirror["metadata"]["annotations"]
    if record != "its own":
        mirror["metadata"]["annotations"] = annotations = {names.ALLOCATION: record} if record else {}
    annotations.update(MIRROR)
    ledger, seen_by_plugin = ledger_of(node("a", 10), mirror), Pod.read(mirror)
    assert best_node(ledger, 10) == "a"
    assert (seen_by_plugin.held, seen_by_plugin.gpu_containers) == ((), ())
    assert bool(ledger.unreadable_pods()) == bool(seen_by_plugin.record_problem) == (record == NESTED)


@pytest.mark.parametrize(
    ("owners", "status", "holds"),
    [([], STARTED, False), ([{"kind": "Node"}], {}, False), ([{"kind": "Node"}], STARTED, True)],
)
def test_only_a_mirror_pod_that_kubelet_runs_holds_another_plugins_card(owners, status, holds):
    limits, annotations = Hami().left_running("n", 0, 4096)
    mirror = pod_with(limits, annotations={**annotations, **MIRROR, "hami.io/bind-phase": "allocating"}, **status)
    mirror["metadata"]["ownerReferences"] = owners
    info = ledger_of(mirror, **Hami().settings).bound["uid-p"]
    assert (bool(info.grants), info.awaits_plugin, info.unaccounted) == (holds, False, False)


def node_of(plugin, count):
    uuids = [f"GPU-{n}" for n in range(count)]
    annotations = {
        names.INVENTORY: Inventory(tuple(Card(uuid, n, "T4", 10) for n, uuid in enumerate(uuids))).encode(),
        "hami.io/node-nvidia-register": "".join(f"{uuid},10,10,100,T4,0,true:" for uuid in uuids),
        "volcano.sh/node-vgpu-register": "".join(f"{uuid},10,10,T4,true:" for uuid in uuids),
    }
    capacity = {"aliyun.com/gpu-count": count, "aliyun.com/gpu-mem": count, "volcano.sh/gpu-number": count}
    capacity |= {"tencent.com/vcuda-core": 100 * count, "tencent.com/vcuda-memory": count}
    ledger = ledger_of(**(settings_for(plugin) if plugin else {}))
    ledger.observe_node(node_with(annotations, capacity))
    return ledger.nodes["n"].info


@pytest.mark.parametrize("plugin", [None, *(kind.name for kind in PLAYERS)])
def test_every_plugins_inventory_has_the_same_limit(plugin):
    assert len(node_of(plugin, MOST_CARDS).cards) == MOST_CARDS
    over = node_of(plugin, MOST_CARDS + 1)
    assert over.cards == () and f"{MOST_CARDS + 1} cards and the limit for one node is {MOST_CARDS}" in over.problem


def test_cards_that_are_not_offered_count_towards_the_limit():
    text = Inventory((Card("a", 0, "T4", 10),), (SkippedCard("b", 1, "T4", "MIG"),) * MOST_CARDS).encode()
    assert "the limit" in ledger_of(node("a", annotations={names.INVENTORY: text})).rooms["a"].closed


@pytest.mark.parametrize(
    ("plugin", "limits", "key", "text"),
    [
        ("hami", {COUNT: 1}, "hami.io/vgpu-devices-allocated", "GPU-{},NVIDIA,1,0:"),
        ("aliyun", {"aliyun.com/gpu-mem": 1}, "ALIYUN_COM_GPU_MEM_IDX", "{},"),
    ],
)
def test_a_pod_that_lists_more_cards_than_a_node_has_is_not_believed(plugin, limits, key, text):
    listed = "".join(map(text.format, range(MOST_CARDS + 1)))
    info = ledger_of(pod_with(limits, annotations={key: listed}, **STARTED), **settings_for(plugin)).bound["uid-p"]
    assert (info.grants, info.unaccounted) == ((), True)


def test_an_endless_list_of_one_card_is_not_added_up():
    assert held_by_slots("a,NVIDIA,1,0;" * 4096, ()) == (Grant("a", 4096),)
    assert held_by_slots("a,NVIDIA,1,0;" * 4097, ()) == ()

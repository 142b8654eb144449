"""Each plugin's inventory and annotations, read and written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocator.backends.registry import foreign_backend_for
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.inventory import Card
from gpuslice.core.settings.install import settings_from
from gpuslice.core.stored import FormatError
from tests.allocator.backends.objects import node_with, pod_with, settings_for
from tests.allocator.binding.handshake.players import PLAYERS
from tests.builders import ledger_of

HAMI_REGISTER = "hami.io/node-nvidia-register"
VGPU_REGISTER = "volcano.sh/node-vgpu-register"
NOW_NS = 1767323045_000000007
SEVEN_FIELDS = "GPU-a,10,15360,100,NVIDIA-Tesla T4,0,true:GPU-b,4,24576,100,NVIDIA A10,1,false:"
NINE_FIELDS = "GPU-b,4,24576,100,NVIDIA A10,1,false,1,hami-core:GPU-a,10,15360,100,NVIDIA-Tesla T4,0,true,0,hami-core:"
AS_JSON = """[{"id":"GPU-b","index":1,"count":4,"devmem":24576,"devcore":100,"type":"NVIDIA A10","numa":1},
{"id":"GPU-a","count":10,"devmem":15360,"devcore":100,"type":"NVIDIA-Tesla T4","mode":"hami-core","health":true}]"""
HAMI_SHARE = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 1}


def plugin(name, **dialect):
    return foreign_backend_for(settings_from(settings_for(name, **dialect)))


@pytest.mark.parametrize("text", [SEVEN_FIELDS, NINE_FIELDS, AS_JSON])
def test_hamis_three_encodings_give_the_same_cards(text):
    offer = plugin("hami").read_offer(node_with({HAMI_REGISTER: text}))
    assert offer.inventory.cards == (
        Card("GPU-a", 0, "NVIDIA-Tesla T4", 15360, numa=0, max_pods=10),
        Card("GPU-b", 1, "NVIDIA A10", 24576, False, "the device plugin reports it unhealthy", 1, max_pods=4),
    )


def test_hamis_mig_mode_and_renamed_count_are_honoured():
    text = "GPU-a,10,15360,100,T4,0,true,0,hami-core:GPU-m,7,40960,100,A100,0,true,1,mig:"
    node = node_with({HAMI_REGISTER: text})
    offer = plugin("hami", count="example.com/gpu").read_offer(node)
    assert [(card.uuid, card.healthy) for card in offer.inventory.cards] == [("GPU-a", True)]
    assert [card.uuid for card in offer.inventory.skipped] == ["GPU-m"]
    assert offer.trigger == "example.com/gpu"


@pytest.mark.parametrize(
    ("name", "annotations", "saying"),
    [
        ("hami", {HAMI_REGISTER: "GPU-a,10,15360:"}, "3 fields, not 7 or 9"),
        ("hami", {HAMI_REGISTER: "GPU-a,10,-1,100,T4,0,true:"}, "'-1' is not a whole number"),
        ("hami", {HAMI_REGISTER: SEVEN_FIELDS * 2}, "one UUID twice"),
        ("hami", {HAMI_REGISTER: "[7]"}, "expected an object"),
        ("hami", {HAMI_REGISTER: '[{"id": '}, HAMI_REGISTER),
        ("hami", {"4pd.io/node-nvidia-register": SEVEN_FIELDS}, "upgrade it to 2.4"),
        ("volcano-vgpu", {VGPU_REGISTER: "GPU-a,10,15360,T4,yes:"}, "neither true nor false"),
    ],
)
def test_an_unreadable_inventory_says_why(name, annotations, saying):
    with pytest.raises(FormatError, match=saying):
        plugin(name).read_offer(node_with(annotations))


@pytest.mark.parametrize("text", ["GPU-a,10,1536,NVIDIA-T4,true:", "GPU-a,10,1536,NVIDIA-T4,true,hami-core:"])
def test_volcano_vgpu_counts_memory_in_its_factor(text):
    vgpu = plugin("volcano-vgpu", memoryUnitMiB=10)
    offer = vgpu.read_offer(node_with({VGPU_REGISTER: text}))
    assert offer.inventory.cards == (Card("GPU-a", 0, "NVIDIA-T4", 15360, max_pods=10),)

    spec = pod_with({}, {"volcano.sh/vgpu-number": 1}, {}, init=[("init", {})])["spec"]
    written = vgpu.annotations(spec, Allocation("uid", "n", {"c1": (Grant("GPU-a", 5068, 30),)}), offer, NOW_NS)
    assert written["volcano.sh/devices-to-allocate"] == ";GPU-a,NVIDIA,506,30:;"


@pytest.mark.parametrize(
    ("name", "capacity", "trigger", "sizes"),
    [
        ("aliyun", {"aliyun.com/gpu-mem": "30", "aliyun.com/gpu-count": "2"}, "aliyun.com/gpu-mem", [15360] * 2),
        (
            "tencent",
            {"tencent.com/vcuda-core": "200", "tencent.com/vcuda-memory": "119"},
            "tencent.com/vcuda-core",
            [15104] * 2,
        ),
        (
            "volcano",
            {"volcano.sh/gpu-memory": "30k", "volcano.sh/gpu-number": "2"},
            "volcano.sh/gpu-memory",
            [15000] * 2,
        ),
        ("volcano", {"volcano.sh/gpu-number": "3"}, "volcano.sh/gpu-number", [81920] * 3),
    ],
)
def test_numbered_cards_follow_from_the_nodes_capacity(name, capacity, trigger, sizes):
    offer = plugin(name).read_offer(node_with(capacity=capacity))
    assert [(card.uuid, card.memory_mib) for card in offer.inventory.cards] == [
        (f"n/{i}", s) for i, s in enumerate(sizes)
    ]
    assert offer.trigger == trigger
    assert plugin(name).read_offer(node_with()) is None


def test_volcanos_unhealthy_list_is_honoured_and_its_left_over_number_is_no_offer():
    capacity = {"volcano.sh/gpu-memory": "200", "volcano.sh/gpu-number": "2"}
    offer = plugin("volcano").read_offer(node_with({"volcano.sh/gpu-unhealthy-ids": "1"}, capacity))
    assert [card.healthy for card in offer.inventory.cards] == [True, False]
    assert plugin("volcano").read_offer(node_with(capacity=capacity | {"volcano.sh/gpu-memory": "0"})) is None


@pytest.mark.parametrize(
    ("inventory", "devices"),
    [
        (NINE_FIELDS, ";GPU-a,NVIDIA,4096,30:GPU-b,NVIDIA,4096,30:;;"),
        (AS_JSON, ";;GPU-a,NVIDIA,4096,30:GPU-b,NVIDIA,4096,30:;;"),
    ],
)
def test_hamis_slot_layout_follows_the_nodes_release(inventory, devices):
    hami = plugin("hami")
    spec = pod_with({}, HAMI_SHARE, {}, init=[("init", {})])["spec"]
    allocation = Allocation("uid", "n", {"c1": (Grant("GPU-a", 4096, 30), Grant("GPU-b", 4096, 30))})
    written = hami.annotations(spec, allocation, hami.read_offer(node_with({HAMI_REGISTER: inventory})), NOW_NS)
    assert written == {
        "hami.io/vgpu-devices-to-allocate": devices,
        "hami.io/vgpu-devices-allocated": devices,
        "hami.io/vgpu-node": "n",
        "hami.io/vgpu-time": "1767323045",
        "hami.io/bind-time": "1767323045",
        "hami.io/bind-phase": "allocating",
    }


@pytest.mark.parametrize(
    ("init", "devices", "memory"),
    [
        ({}, "GPU-a,NVIDIA,1000,0:;;GPU-a,NVIDIA,2000,0:;", 3000),
        ({}, ";GPU-a,NVIDIA,1000,0:;;GPU-a,NVIDIA,2000,0:;", 3000),
        (HAMI_SHARE, "GPU-a,NVIDIA,5000,0:;GPU-a,NVIDIA,1000,0:;;GPU-a,NVIDIA,2000,0:;", 5000),
    ],
)
def test_pods_in_either_of_hamis_layouts_are_adopted(init, devices, memory):
    annotations = {"hami.io/vgpu-devices-allocated": devices}
    pod = pod_with(HAMI_SHARE, {}, HAMI_SHARE, init=[("init", init)], annotations=annotations, phase="Running")
    assert plugin("hami").read_holding(pod) == ((Grant("GPU-a", memory),), False, False)


@pytest.mark.parametrize(
    ("name", "containers", "annotations", "grants"),
    [
        ("aliyun", [{"aliyun.com/gpu-mem": 2}] * 2, {"ALIYUN_COM_GPU_MEM_IDX": "1"}, [("n/1", 4096, 0)]),
        (
            "volcano",
            [{"volcano.sh/gpu-number": 2}],
            {"volcano.sh/gpu-index": "0,2"},
            [("n/0", 0, 100), ("n/2", 0, 100)],
        ),
        (
            "tencent",
            [{}, {"tencent.com/vcuda-core": 30, "tencent.com/vcuda-memory": 4}, {"tencent.com/vcuda-core": 100}],
            {"tencent.com/predicate-gpu-idx-1": "3", "tencent.com/predicate-gpu-idx-2": "0"},
            [("n/3", 1024, 30), ("n/0", 0, 100)],
        ),
        (
            "volcano-vgpu",
            [{}, {"volcano.sh/vgpu-number": 1}, {"volcano.sh/vgpu-number": 1}],
            {"volcano.sh/vgpu-ids-new": "GPU-a,NVIDIA,100,10:;GPU-a,NVIDIA,200,20:"},
            [("GPU-a", 300, 30)],
        ),
    ],
)
def test_pods_that_we_would_deny_today_are_still_adopted(name, containers, annotations, grants):
    holding = plugin(name).read_holding(pod_with(*containers, annotations=annotations, phase="Running"))
    assert holding == (tuple(grants), False, False)


@pytest.mark.parametrize("kind", PLAYERS)
def test_a_pod_seen_before_its_node_is_counted_and_one_with_no_cards_closes_the_node(kind):
    player = kind()
    limits, annotations = player.left_running("n", 1, 4096)
    node = player.node("n").manifest()
    node["metadata"]["uid"] = "uid-n"
    ledger = ledger_of(pod_with(limits, annotations=annotations, phase="Running"), node, **player.settings)
    assert [card.free_mib for card in ledger.rooms["n"].cards] == [16384, 12288]
    assert not ledger.rooms["n"].closed and not ledger.rooms["n"].busy

    ledger.observe_pod(pod_with(limits, name="unknown", phase="Running"))
    assert "default/unknown runs here with no readable record" in ledger.nodes["n"].why_closed(for_operator=True)


@pytest.mark.parametrize("uuid", ["x/y", ""])
def test_an_adopted_pod_keeps_its_card_when_its_owner_writes_what_is_no_uuid(uuid):
    def adopted(card):
        annotations = {"hami.io/vgpu-devices-allocated": f"{card},NVIDIA,4096,0:;"}
        return pod_with(HAMI_SHARE, annotations=annotations, phase="Running")

    node = node_with({HAMI_REGISTER: SEVEN_FIELDS}, {"nvidia.com/gpu": "14"}) | {"spec": {}}
    ledger = ledger_of(node, adopted("GPU-a"), adopted(uuid), **settings_for("hami"))
    assert ledger.rooms["n"].cards[0].free_mib == 15360 - 4096
    assert not ledger.rooms["n"].closed


def test_our_own_plugin_counts_what_its_predecessor_left_running_and_no_forgery():
    annotations = {"hami.io/vgpu-devices-allocated": "GPU-a,NVIDIA,4096,0:;"}
    own = ledger_of().backend
    assert own.read_holding(pod_with(HAMI_SHARE, annotations=annotations)).grants == (Grant("GPU-a", 4096),)
    assert not own.read_holding(pod_with({"nvidia.com/gpu": 1}, annotations=annotations)).grants


@pytest.mark.parametrize("kind", PLAYERS)
@given(data=st.data())
def test_no_annotation_that_a_tenant_can_write_raises(kind, data):
    player = kind()
    limits, annotations = player.left_running("n", 1, 4096)
    text = st.text(",:;-01²9NVIDA", max_size=30) | st.just("9" * 5000)
    spoiled = data.draw(st.dictionaries(st.sampled_from([*annotations, names.ALLOCATION]), text, max_size=3))
    other = foreign_backend_for(settings_from(player.settings))
    holding = other.read_holding(pod_with(limits, annotations=annotations | spoiled, phase="Running"))
    assert holding.grants or holding.unaccounted

import pytest

from allocator.backends.registry import foreign_backend_for
from allocator.state.fit import fits
from allocator.state.pool_shapes import as_observed, differences, expandable_pools
from allocator.state.pools import imaginary_node, nodes_by_pool, pool_node
from gpuslice.core.inventory import Card
from gpuslice.core.settings.dialects import presets
from gpuslice.core.settings.install import settings_from
from tests.builders import info_of, ledger_of, node, pod, pool

IN_POOL = {"pool": "t4"}
TAINT = {"key": "team", "value": "a", "effect": "NoSchedule"}


def test_an_imaginary_node_has_the_room_of_a_real_one():
    ledger = ledger_of(node("a", 16000, 16000), pools=[pool("t4")], headroomMiB=500, maxPodsPerGpu=4)
    real, imagined = ledger.rooms["a"], pool_node(ledger.settings.pools[0], ledger.settings).room()
    for part in ("cards", "free_cpu_milli", "free_memory_bytes", "trigger", "closed"):
        assert getattr(imagined, part) == getattr(real, part)
    assert [fits(info_of(pod("p", mib), ledger).demand, imagined) for mib in (15500, 15501)] == [True, False]


@pytest.mark.parametrize("plugin", presets())
def test_under_another_plugin_it_lists_the_resource_that_calls_that_plugin(plugin):
    settings = settings_from({"devicePlugin": plugin, "dialects": [plugin]})
    room = imaginary_node("new", settings, gpus=1, memory_mib=16000).room()
    assert (room.trigger, room.closed) == (foreign_backend_for(settings).triggers[0], "")


def test_only_lasting_taints_follow_from_tolerations():
    tolerations = [TAINT, {"key": "gpu", "operator": "Exists"}, {"key": "node.kubernetes.io/not-ready"}]
    settings = settings_from({"pools": [pool("t4", tolerations=tolerations)]})
    assert pool_node(settings.pools[0], settings).info.taints == (
        ("team", "a", "NoSchedule"),
        ("gpu", "", "NoSchedule"),
    )


def test_a_node_is_in_the_first_pool_that_selects_it_and_counts_once_it_has_cards():
    pools = [pool("t4"), pool("spot", nodeSelector={"spot": "yes"})]
    nodes = node("a", 1, labels=IN_POOL | {"spot": "yes"}), node("b", labels=IN_POOL), node("c", 1)
    ledger = ledger_of(*nodes, pools=pools)
    members = nodes_by_pool(ledger.nodes.values(), ledger.settings)
    assert {name: [n.info.name for n in each] for name, each in members.items()} == {"t4": ["a", "b"], "spot": []}
    assert [each.spare for each in expandable_pools(ledger.nodes, ledger.settings)] == [2, 3]


def compared(real, **declared):
    ledger = ledger_of(real, pools=[pool("t4", **declared)])
    return ledger.settings.pools[0], ledger.nodes["a"].info


def test_a_node_as_declared_has_no_difference():
    passing = {"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}
    real = node("a", 16000, 16000, labels=IN_POOL, spec={"taints": [TAINT, passing], "unschedulable": True})
    assert differences(*compared(real, tolerations=[{"key": "team", "operator": "Exists"}], cpu=60)) == []
    assert differences(*compared(node("a", labels=IN_POOL), cpu=999)) == []


def test_a_node_that_differs_is_described_and_lowers_what_is_counted_on():
    real = node("a", Card("u", 0, "L4", 15000), labels=IN_POOL, spec={"taints": [TAINT]})
    more = {"labels": {"zone": "b"}, "resources": {"example.com/nic": 2}, "tolerations": [{"key": "gpu"}]}
    declared, info = compared(real, cpu=96, memory="1Ti", **more)

    assert [*map(str, differences(declared, info))] == [
        "gpus says 2, and the node has 1",
        "model says Tesla T4, and the node has L4",
        "memoryMiB says 16000, and the node has 15000",
        "cpu says 96, and the node has 64000m",
        "memory says 1Ti, and the node has 262144Mi",
        "resources says example.com/nic: 2, and the node has 0",
        "labels says zone: b, and the node has no such label",
        "tolerations says nothing that matches, and the node has the taint team=a:NoSchedule",
        "tolerations says gpu, and the node has no such taint",
    ]
    assert {each.key for each in differences(as_observed(declared, [info]), info)} == {"tolerations"}


def test_a_larger_node_raises_nothing():
    declared, info = compared(node("a", 20000, 20000, 20000, labels=IN_POOL), cpu=8)
    observed = as_observed(declared, [info])
    assert (observed.gpus, observed.memory_mib, observed.cpu_milli) == (2, 16000, 8000)

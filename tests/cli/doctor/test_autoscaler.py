import asyncio
from dataclasses import replace

import pytest

from allocator.backends.native import NativeBackend
from allocator.state.info import node_info
from gpuslice.cli.doctor.autoscaler import unlike_their_pools, unready_to_autoscaler
from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.plugin import check_plugin
from gpuslice.core.names import Install
from gpuslice.core.settings.install import Settings, settings_from
from gpuslice.sandbox.nodes import Node, parse_node
from tests.builders import ledger_of, node, pool

ON_GKE = {"cloud.google.com/gke-accelerator": "nvidia-l4"}


def found(nodes, settings=None):
    infos = [node_info(node.manifest(), NativeBackend()) for node in nodes]
    return list(unready_to_autoscaler(infos, settings or Settings()))


def gpu_node(name, **fields):
    return replace(parse_node(f"{name}=1x16384"), **{"labels": ON_GKE, **fields})


def test_a_node_that_lists_the_name_lacks_the_label_or_has_no_plugin_is_not_reported():
    listing = gpu_node("a", capacity={"nvidia.com/gpu": "256"})
    assert found([listing, gpu_node("b", labels={}), gpu_node("c", slots=0), Node("d", labels=ON_GKE)]) == []


@pytest.mark.parametrize(("unready", "others", "verdict"), [(3, 0, "not yet"), (4, 4, "past"), (4, 5, "not yet")])
def test_it_says_whether_the_autoscaler_has_stopped(unready, others, verdict):
    (diagnosis,) = found([*(gpu_node(f"g{n}") for n in range(unready)), *(Node(f"c{n}") for n in range(others))])
    assert f"{unready} of {unready + others} is {verdict} that" in diagnosis.problem
    assert len(diagnosis.nodes) == unready


@pytest.mark.parametrize(
    ("settings", "saying"),
    [
        ({}, "list it, set wholeGpuPods: claim."),
        ({"dialects": ["aliyun"]}, "list it, add hami to dialects and set wholeGpuPods: claim."),
        ({"wholeGpuPods": "claim", "plugin": {"listWholeGpus": False}}, "list it, remove plugin.listWholeGpus."),
        ({"wholeGpuPods": "claim"}, "Read the device plugin's log"),
    ],
)
def test_the_fix_names_what_these_settings_lack(settings, saying):
    (diagnosis,) = found([gpu_node("a")], settings_from(settings))
    assert saying in diagnosis.fix


def test_a_node_that_is_not_as_its_pool_declares():
    shape = {"gpus": 1, "model": "Simulated 16384MiB", "memoryMiB": 16384, "cpu": 8, "memory": "60Gi", "maxNodes": 3}
    settings = settings_from({"pools": [{"name": "l4", "nodeSelector": ON_GKE, **shape}]})
    nodes = (gpu_node("as-declared"), gpu_node("small", cpu="4"), gpu_node("in-no-pool", cpu="4", labels={}))
    (diagnosis,) = unlike_their_pools([node_info(node.manifest(), NativeBackend()) for node in nodes], settings)
    assert (diagnosis.code, diagnosis.nodes) == ("pool-differs", ("small",))
    assert "cpu says 8, and the node has 4000m" in diagnosis.problem and "pools[0]" in diagnosis.fix


@pytest.mark.parametrize(("labels", "codes"), [({}, []), ({"pool": "t4"}, ["no-gpu-nodes"])])
def test_pools_with_no_node_are_no_fault_but_a_node_of_theirs_with_no_card_is(labels, codes):
    ledger = ledger_of(node("n", labels=labels), pools=[pool("t4")], devicePlugin="hami")

    async def check():
        return [each.code async for each in check_plugin(ClusterState(None, Install(), [], ledger))]

    assert asyncio.run(check()) == codes

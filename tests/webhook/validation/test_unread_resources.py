"""Resources of other systems, which no node offers."""

import pytest

from gpuslice.core import names
from gpuslice.core.inventory import Card, instance_index
from tests.builders import CORES, COUNT, MEMORY, PERCENT, node
from tests.cluster import gpu_pod
from tests.webhook.objects import deployment
from tests.webhook.reviews import context_of, denial, warnings

KOORDINATOR = {"koordinator.sh/gpu.shared": 1, "koordinator.sh/gpu-memory": "6Gi", "koordinator.sh/gpu-core": 30}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((name, COUNT) for name in ("koordinator.sh/gpu.shared", "nvidia.com/vgpu", "hami.io/gpu", "4pd.io/vgpu")),
        *((name, MEMORY) for name in ("koordinator.sh/gpu-memory", "kubernetes.io/gpu-memory", "hami.io/gpumem")),
        *((name, CORES) for name in ("koordinator.sh/gpu-core", "kubernetes.io/gpu-core", "hami.io/gpucores")),
        *((name, PERCENT) for name in ("koordinator.sh/gpu-memory-ratio", "hami.io/gpumem-percentage")),
        *((name, PERCENT) for name in ("koordinator.sh/gpu", "kubernetes.io/gpu")),
    ],
)
def test_koordinators_and_hamis_other_names_are_denied_with_ours(written, meant):
    for obj in (gpu_pod("p", {written: 1}), deployment({written: 1})):
        said = denial(obj)
        assert f"limits[{written}]: " in said
        assert said.partition("; write ")[2].partition(",")[0] == meant


def test_koordinators_gpu_stands_for_memory_and_cores():
    assert f"write {PERCENT}, and {CORES} too, with the amount for each card" in denial(
        gpu_pod("p", {"koordinator.sh/gpu": 50})
    )


def test_a_pod_that_is_koordinators_own_is_left_alone():
    offering = context_of(node("n", allocatable=dict.fromkeys(KOORDINATOR, "100")))
    named = gpu_pod("p", KOORDINATOR, schedulerName="koord-scheduler")

    assert warnings(gpu_pod("p", KOORDINATOR), offering) == warnings(named) == ""
    assert MEMORY in denial(named, context_of(schedulerAliases=["koord-scheduler"]))


@pytest.mark.parametrize(
    "name",
    ["nvidia.com/mig-1g.5gb", "nvidia.com/mig-1g.10gb.me", "nvidia.com/mig-3g.20gb.shared", "nvidia.com/gpu.shared"],
)
def test_a_part_of_a_card_from_nvidias_plugin_draws_a_warning_unless_a_node_offers_it(name):
    said = warnings(gpu_pod("p", {name: 1}))

    assert said.endswith(f"offers this resource, so the pod will wait; to share a card, write {MEMORY}, in MiB")
    assert warnings(gpu_pod("p", {name: 1}), context_of(node("n", allocatable={name: "7"}))) == ""
    assert warnings(gpu_pod("p", {name: 0})) == ""


def test_the_advice_for_a_mig_profile_gets_that_profile():
    instances = [
        Card(f"MIG-{slot}", instance_index(0, slot), f"NVIDIA A100 MIG {profile}", mib, parent="GPU-0", parent_index=0)
        for slot, (profile, mib) in enumerate([("1g.5gb", 4864), ("2g.10gb", 9984)])
    ]
    context = context_of(node("n", *instances), plugin={"mig": True})

    said = warnings(gpu_pod("p", {"nvidia.com/mig-2g.10gb.shared": 1}), context)
    followed = gpu_pod("p", 1000, annotations={names.USE_MODELS: said.rpartition(f"{names.USE_MODELS}: ")[2]})

    assert "MIG 2g.10gb" in warnings(followed, context, dry_run=True)

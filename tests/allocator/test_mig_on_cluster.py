"""MIG instances behind the real API server and kube-scheduler."""

import pytest

from gpuslice.core import names
from gpuslice.kube.errors import Refused
from gpuslice.sandbox.nodes import parse_node
from gpuslice.sandbox.waiting import SandboxError
from tests.cluster import gpu_pod, wait_for

SETTINGS = {"plugin": {"mig": True}}
NODES = ("divided=1x20096:mig+2x4864:mig", "whole=1x6000")


def test_pods_fill_instances_and_a_waiting_one_gets_the_next(use_cluster):
    cluster = use_cluster(SETTINGS, NODES)

    def place(name, mib, **annotations):
        cluster.create(gpu_pod(name, mib, annotations=annotations))
        [grant] = cluster.wait_placed(name).containers["main"]
        return grant.uuid[:3], grant.memory_mib

    assert place("required", 1000, **{"nvidia.com/vgpu-mode": "mig"}) == ("MIG", 4864)
    assert place("shares", 4000) == ("GPU", 4000)
    assert place("unchanged", 4000) == ("MIG", 4864)
    assert place("large", 1000, **{names.MIG: "require"}) == ("MIG", 20096)
    assert cluster.pod("unchanged")["spec"]["containers"][0]["resources"]["limits"][names.TOTAL_MEMORY] == "4864Mi"

    cluster.create(gpu_pod("waits", 4000))
    reason = "every MIG instance that it may use is taken"
    wait_for(lambda: any(reason in event["message"] for event in cluster.events("waits")), "the event")
    assert reason in " ".join(cluster.gpuslice("explain", "waits").stdout.split())
    assert "4864/4864 MiB" in cluster.gpuslice("status").stdout
    freed = cluster.wait_placed("required").containers["main"]
    cluster.delete("required")
    assert cluster.wait_placed("waits").containers["main"] == freed
    cluster.assert_not_overbooked()

    with pytest.raises(Refused, match="write require or avoid"):
        cluster.create(gpu_pod("bad", 1000, annotations={names.MIG: "true"}))


def test_a_simulated_node_divides_one_card_after_its_whole_ones():
    cards = parse_node("a=1x100:mig+2x16384+1x200:mig").cards
    assert [(card.index, card.memory_mib, card.parent_index) for card in cards[1:]] == [
        (1, 16384, None),
        (300, 100, 2),
        (301, 200, 2),
    ]
    with pytest.raises(SandboxError, match="at most 7 MIG instances"):
        parse_node("a=8x100:mig")

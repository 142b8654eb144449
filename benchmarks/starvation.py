"""How long large pods wait behind an endless stream of small ones, and what saving room for them costs in use.

A simulation with no API server, on the ledger, placer and saver that `serve` uses. Waiting pods are tried oldest first.
"""

import random
from dataclasses import replace
from itertools import count
from statistics import median
from typing import Annotated, cast

import typer

from allocator.backends.registry import ConfiguredLedger
from allocator.gangs.unplaced import UnplacedGangs
from allocator.saving.saver import Saver
from allocator.scheduling.placer import Placer
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.info import PodInfo, unbound_pod_info
from allocator.state.reservation import Stage
from benchmarks.command import AsJson, report, run
from benchmarks.workload import CARD_MIB, CARDS_PER_NODE, CORES, MEMORY, gpu_nodes, pod
from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.core.objects import Node, Pod
from gpuslice.core.rawjson import Json
from gpuslice.core.settings.install import settings_from
from gpuslice.kube.client import Kube

_TICK_SECONDS = 30
_BACKLOG = 8
_SMALL = [{MEMORY: str(mib)} for mib in (2048, 4096, 6144, 8192)]
_LARGE = [{MEMORY: "20000"}, {CORES: "100"}, {CORES: "100", "nvidia.com/gpu": "4"}]
_LIFE_SECONDS = 60, 900
_LARGE_EVERY_SECONDS = 1800


def simulate(after_seconds: int | None, nodes: int, hours: float, seed: int = 0) -> Json:
    chance, numbers = random.Random(seed), count()
    ledger = ConfiguredLedger(settings_from({"reserveAfterSeconds": after_seconds}))
    for node in gpu_nodes(nodes):
        manifest = node.manifest()
        manifest["metadata"]["uid"] = node.name
        ledger.observe_node(cast(Node, manifest))
    placer, everywhere, kube = Placer(ledger), frozenset(ledger.nodes), cast(Kube, None)
    refused = UnschedulablePods(kube, ledger, placer)
    saver = Saver(kube, ledger, placer, refused, UnplacedGangs(), lambda: "term")
    small, large, ends = dict[str, PodInfo](), dict[str, PodInfo](), dict[str, float]()
    waits, granted = list[float](), list[int]()

    def create(limits: dict[str, str], among: dict[str, PodInfo], now: int) -> PodInfo:
        made = pod(f"pod-{next(numbers)}", {**limits, names.SLOT: "1"})
        uid = made["metadata"]["uid"] = made["metadata"]["name"]
        among[uid] = replace(unbound_pod_info(cast(Pod, made), ledger.settings)[0], created=now)
        return among[uid]

    def place(each: PodInfo, now: int) -> None:
        if (best := placer.best(each.demand, everywhere, ledger.open_to(each))) is None:
            refused.add(each, everywhere)
            return
        ledger.set_pod(ledger.reserve(each, best.node, best.assignment, Stage.HELD, 0).pod)
        ends[each.uid] = now + chance.uniform(*_LIFE_SECONDS)
        if small.pop(each.uid, None) is None:
            waits.append(now - large.pop(each.uid).created)

    for now in range(0, int(3600 * hours), _TICK_SECONDS):
        for uid in [uid for uid, end in ends.items() if end <= now]:
            del ends[uid]
            ledger.forget_pod(uid)
        if now % _LARGE_EVERY_SECONDS == _LARGE_EVERY_SECONDS // 2:
            create(_LARGE[now // _LARGE_EVERY_SECONDS % len(_LARGE)], large, now)
        for each in sorted([*large.values(), *small.values()], key=lambda each: each.created):
            place(each, now)
        while len(small) < _BACKLOG:
            place(create(chance.choice(_SMALL), small, now), now)
        saver.step(now)
        cards = [card for room in ledger.rooms.values() for card in room.cards]
        if any(card.free_mib < 0 or card.free_cores < 0 for card in cards):
            raise GpusliceError(f"a card was overbooked after {now} s")
        granted.append(sum(card.granted_mib for card in cards))
    return {
        "largePlaced": len(waits),
        "largeStillWaiting": len(large),
        "medianWaitSeconds": median(waits) if waits else None,
        "longestWaitSeconds": max([*waits, *(3600 * hours - each.created for each in large.values())], default=0),
        "percentGranted": round(100 * sum(granted) / len(granted) / (nodes * CARDS_PER_NODE * CARD_MIB), 1),
    }


def main(
    nodes: Annotated[int, typer.Option(min=1, help="Each has eight cards.")] = 4,
    hours: Annotated[float, typer.Option(min=0.5, max=1000, help="Of simulated time.")] = 24,
    after: Annotated[int, typer.Option(min=0, help="reserveAfterSeconds.")] = 300,
    seed: int = 0,
    as_json: AsJson = False,
) -> None:
    """Simulate a full cluster with and without reserveAfterSeconds."""
    report({"without": simulate(None, nodes, hours, seed), "with": simulate(after, nodes, hours, seed)}, as_json)


if __name__ == "__main__":
    run(main)

"""What consolidation saves on a pool that an autoscaler grows and shrinks, through a peak and a trough."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from allocator.consolidation.history import HOUR
from benchmarks.command import AsJson, progress, report, run
from benchmarks.replay.cluster import Cluster
from benchmarks.replay.elastic import Arrival, Delays, Elastic, Tally
from benchmarks.replay.trace import WHOLE, Life, Node, read_lives, read_nodes
from gpuslice.core.errors import GpusliceError
from gpuslice.core.rawjson import Json

DAY = 24 * HOUR
# The rate of arrivals at the trough, as a part of that at the peak.
_TROUGH = 0.2
_LONG_LIFE = 4 * HOUR
WORKLOADS = ("traceLifetimes", "longLifetimes")


def draw_arrivals(lives: Sequence[Life], workload: str, peak_cards: int, seconds: int, seed: int) -> list[Arrival]:
    """Pods of the trace, at random times. The rate follows a sine over a day, and starts at its trough."""
    chance, is_long = random.Random(seed), workload == "longLifetimes"
    card_seconds = fmean(
        each.pod.demand / WHOLE * (_LONG_LIFE if is_long else min(each.seconds, DAY)) for each in lives
    )
    arrivals, at = [], 0.0
    while (at := at + chance.expovariate(peak_cards / max(1, card_seconds))) < seconds:
        if chance.random() < _TROUGH + (1 - _TROUGH) * (1 - math.cos(2 * math.pi * at / DAY)) / 2:
            life = chance.choice(lives)
            life = life._replace(seconds=chance.expovariate(1 / _LONG_LIFE)) if is_long else life
            arrivals.append(Arrival(int(at), life, True))
    return arrivals


def measure(
    node: Node, lives: Sequence[Life], seeds: Sequence[int], peak_cards: int, hours: int, delays: Delays, settings: Json
) -> Json:
    figures: Json = {}
    for workload in WORKLOADS:
        arms: dict[str, list[Tally]] = {"without": [], "allMovable": [], "servicesMovable": []}
        for seed in seeds:
            arrivals = draw_arrivals(lives, workload, peak_cards, hours * HOUR, seed)
            for arm, tallies in arms.items():
                pool = Elastic(node, {**settings, "enabled": arm != "without"}, delays, seed)
                offered = [a._replace(is_movable=arm == "allMovable" or a.life.is_service) for a in arrivals]
                tallies.append(pool.run(offered, hours * HOUR))
                progress(f"{workload}, {arm}, seed {seed}: {_summary(tallies[-1:])}")
        figures[workload] = {arm: _summary(tallies) for arm, tallies in arms.items()}
    return figures


def _summary(tallies: Sequence[Tally]) -> Json:
    def mean(name: str) -> float:
        return fmean(getattr(tally, name) for tally in tallies)

    def percent(part: float, whole: float) -> float:
        return round(100 * part / whole, 1) if whole else 0.0

    bound, above = mean("bound"), [percent(tally.billed - tally.bound, tally.bound) for tally in tallies]
    return {
        "cardHours": round(mean("billed")),
        "bound": round(bound),
        "percentAboveBound": percent(mean("billed") - bound, bound),
        "range": f"{min(above)} to {max(above)}",
        "ofWhich": {
            "startingNodes": percent(mean("starting"), bound),
            "emptyNodes": percent(mean("empty"), bound),
            "occupiedNodes": percent(mean("occupied") - bound, bound),
        },
        "bestPackingFoundAboveBound": percent(mean("sampled_packing") - mean("sampled_bound"), mean("sampled_bound")),
        "pods": round(mean("pods")),
        "moves": round(mean("moves")),
        "nodesEmptied": round(mean("emptied")),
        "meanWaitSeconds": round(mean("waited_seconds") / max(1, mean("pods")), 1),
    }


def main(
    traces: Annotated[Path, typer.Argument(help="The folder of the trace's node list and default pod list.")],
    seeds: Annotated[int, typer.Option(min=1, help="How many runs to average.")] = 3,
    first_seed: int = 42,
    peak_cards: Annotated[int, typer.Option(min=1, max=10_000, help="The load, were the peak's rate to last.")] = 400,
    hours: Annotated[int, typer.Option(min=1, help="The peak is after 12, and the trough after 24.")] = 30,
    removal_seconds: Annotated[int, typer.Option(min=0, help="How long the autoscaler keeps an empty node.")] = 600,
    max_moves_per_hour: Annotated[int | None, typer.Option(help="Instead of the setting's default.")] = None,
    min_age_seconds: Annotated[int | None, typer.Option(help="Instead of the setting's default.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay Alibaba's GPU trace (Weng et al., USENIX ATC 2023) on a pool of its commonest node."""
    nodes = Counter(node for node in read_nodes(traces / "openb_node_list_gpu_node.csv") if node.cards)
    ((node, _),) = nodes.most_common(1)
    wanting = [each for each in read_lives(traces / "openb_pod_list_default.csv") if each.pod.cards]
    empty = Cluster([node])
    if not (lives := [each for each in wanting if empty.feasible(each.pod).any()]):
        raise GpusliceError(f"{traces}: no GPU pod fits the commonest node")
    given = {"maxMovesPerHour": max_moves_per_hour, "minAgeSeconds": min_age_seconds}
    settings = {key: value for key, value in given.items() if value is not None}
    numbers = list(range(first_seed, first_seed + seeds))
    figures = measure(node, lives, numbers, peak_cards, hours, Delays(removal=removal_seconds), settings)
    report({"seeds": numbers, "podsTooLarge": len(wanting) - len(lives), **figures}, as_json)


if __name__ == "__main__":
    run(main)

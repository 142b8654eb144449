"""One run: pods are offered in turn, and one that fits nowhere is dropped."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from benchmarks.replay.baselines import BestFit, FragmentationGradientDescent
from benchmarks.replay.cluster import BrokenRule, Cluster, Place, Rule
from benchmarks.replay.product import Product
from benchmarks.replay.trace import Node, Pod, arrivals, capacity, with_mixed_cards


class Scenario(NamedTuple):
    # Of the cluster's GPU capacity, in percent.
    demand: int = 130
    # Pods that want no GPU go to the least allocated node, since they never reach gpuslice.
    as_deployed: bool = False
    # Once the pods offered add up to the capacity, each arrival ends random earlier ones, placed or not.
    departures: bool = False
    mixed_cards: bool = False
    # The pod list is this many equal parts. They arrive one after another, each with as much demand.
    phases: int = 1


SCENARIOS = {
    "published": Scenario(),
    "asDeployed": Scenario(as_deployed=True),
    "departures": Scenario(demand=250, departures=True),
    "mixedCards": Scenario(mixed_cards=True),
}
RULES: dict[str, Callable[[Cluster, Sequence[Pod]], Rule]] = {
    "pack": lambda cluster, _: Product(cluster, "pack"),
    "spread": lambda cluster, _: Product(cluster, "spread"),
    "bestFit": lambda cluster, _: BestFit(cluster),
    "fgd": FragmentationGradientDescent,
}


def replay(
    nodes: Sequence[Node], pods: Sequence[Pod], rule_name: str, scenario: Scenario, seed: int
) -> dict[int, float]:
    """Percent allocated, by percent arrived. Every rule meets the same nodes, arrivals and departures."""
    chance = random.Random(seed)
    if scenario.mixed_cards:
        nodes, pods = with_mixed_cards(nodes, pods, chance)
    cluster = Cluster(chance.sample(nodes, len(nodes)))
    rule = RULES[rule_name](cluster, pods)
    whole = capacity(nodes)
    offered: list[tuple[int, Pod, Place | None]] = []
    arrived = allocated = present = 0
    records = defaultdict(list)

    length, limit = len(pods) // scenario.phases, whole * scenario.demand / 100 / scenario.phases
    phases = [arrivals(pods[n * length : (n + 1) * length], limit, chance) for n in range(scenario.phases)]
    for number, pod in enumerate(chain(*phases)):
        while scenario.departures and offered and present + pod.demand > whole:
            earlier, leaver, held = offered.pop(chance.randrange(len(offered)))
            present -= leaver.demand
            if held is not None:
                cluster.end(leaver, held)
                rule.ended(earlier, held)
                allocated -= leaver.demand
        place = cluster.least_allocated(pod) if scenario.as_deployed and not pod.cards else rule.choose(pod)
        if place is not None:
            cluster.start(pod, place)
            rule.started(number, pod, place)
            allocated += pod.demand
        elif cluster.feasible(pod).any():
            raise BrokenRule(f"{rule_name} refused {pod}, which fits")
        offered.append((number, pod, place))
        arrived += pod.demand
        present += pod.demand
        records[round(100 * arrived / whole)].append(100 * allocated / whole)
    return {percent: fmean(values) for percent, values in records.items()}

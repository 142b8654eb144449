"""How much of a cluster's GPU capacity each placement rule allocates, on generated workloads unlike the trace."""

from statistics import fmean
from typing import Annotated

import typer

from benchmarks.command import AsJson, progress, report, run
from benchmarks.placement import measure
from benchmarks.replay.generated import FAMILIES, Family, generate
from gpuslice.core.rawjson import Json

_SCENARIOS = ("published", "asDeployed", "departures")
_RULES = ("pack", "fgd", "bestFit")


def compare(family: Family, nodes: int, seeds: range) -> Json:
    """Each rule's mean by scenario, and how far `pack` is ahead of FGD for each seed."""
    runs = [measure(*generate(family, nodes, seed), [seed], _SCENARIOS, _RULES, len(family.phases)) for seed in seeds]
    result: Json = {}
    for scenario in _SCENARIOS:
        figure = "allocated" if scenario == "departures" else "allocatedAt100"
        by_rule = {rule: [figures[scenario][rule][figure] for figures, _ in runs] for rule in _RULES}
        leads = [round(pack - fgd, 2) for pack, fgd in zip(by_rule["pack"], by_rule["fgd"], strict=True)]
        result[scenario] = {rule: round(fmean(each), 2) for rule, each in by_rule.items()} | {"packLessFgd": leads}
    return result


def main(
    nodes: Annotated[int, typer.Option(min=20, help="The size of each cluster.")] = 100,
    seeds: Annotated[int, typer.Option(min=1, help="How many clusters and workloads to draw of each family.")] = 10,
    first_seed: int = 42,
    as_json: AsJson = False,
) -> None:
    """Replay generated workloads that are unlike the trace against `pack`, FGD and best fit."""
    figures = {}
    for name, family in FAMILIES.items():
        progress(name)
        figures[name] = compare(family, nodes, range(first_seed, first_seed + seeds))
    report(figures, as_json)


if __name__ == "__main__":
    run(main)

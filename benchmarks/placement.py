"""How much of a cluster's GPU capacity each placement rule allocates, on a production trace."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Annotated

import typer

from benchmarks.command import AsJson, progress, report, run
from benchmarks.replay.run import RULES, SCENARIOS, replay
from benchmarks.replay.trace import Node, Pod, read_nodes, read_pods
from gpuslice.core.errors import GpusliceError
from gpuslice.core.rawjson import Json

# With departures, the cluster has settled once half its capacity has been replaced.
_SETTLED_PERCENT = 150


def measure(
    nodes: Sequence[Node],
    pods: Sequence[Pod],
    seeds: Sequence[int],
    scenarios: Sequence[str],
    rules: Sequence[str],
    phases: int = 1,
) -> tuple[Json, dict[str, dict[int, float]]]:
    """The figures, and for the published method each rule's mean curve."""
    figures: Json = {name: {} for name in scenarios}
    mean_curves = {}
    for name in scenarios:
        scenario = SCENARIOS[name]._replace(phases=phases)
        for rule in rules:
            if rule == "fgd" and scenario.mixed_cards:
                continue
            curves = [replay(nodes, pods, rule, scenario, seed) for seed in seeds]
            if not all(curves):
                raise GpusliceError("one pod wants more than the whole cluster has; give --nodes more cards")
            if scenario.departures:
                settled = [fmean(v for at, v in curve.items() if at >= _SETTLED_PERCENT) for curve in curves]
                figures[name][rule] = {"allocated": round(fmean(settled), 2), "deviation": round(pstdev(settled), 2)}
            else:
                figures[name][rule] = {
                    "allocatedAt100": round(fmean(_at(100, curve) for curve in curves), 2),
                    "allocatedAt130": round(fmean(_at(130, curve) for curve in curves), 2),
                    "deviation": round(pstdev(_at(100, curve) for curve in curves), 2),
                }
            if name == "published":
                mean_curves[rule] = {at: fmean(_at(at, curve) for curve in curves) for at in range(131)}
            progress(f"{name}, {rule}: {figures[name][rule]}")
    return figures, mean_curves


def _at(percent: int, curve: dict[int, float]) -> float:
    """In a small cluster one pod can jump several percent."""
    return curve[max(at for at in curve if at <= percent)] if min(curve) <= percent else 0.0


def _chosen(option: str, given: list[str] | None, default: Sequence[str], known: Sequence[str]) -> Sequence[str]:
    if unknown := [name for name in given or () if name not in known]:
        raise GpusliceError(f"{option}: {unknown[0]} is unknown; choose from {', '.join(known)}")
    return list(dict.fromkeys(given or default))


def main(
    nodes: Annotated[Path, typer.Option(help="The trace's node list.")],
    pods: Annotated[Path, typer.Option(help="One of the trace's pod lists.")],
    seeds: Annotated[int, typer.Option(min=1, help="How many runs to average.")] = 10,
    first_seed: int = 42,
    scenario: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(SCENARIOS)}. Default: all.")] = None,
    rule: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(RULES)}. Default: all but spread.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the published method's curves into this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay Alibaba's GPU trace (Weng et al., USENIX ATC 2023). The figures at the top are those of `pack`."""
    scenarios = _chosen("--scenario", scenario, list(SCENARIOS), list(SCENARIOS))
    rules = _chosen("--rule", rule, ("pack", "bestFit", "fgd"), list(RULES))
    if plot and "published" not in scenarios:
        raise GpusliceError("--plot draws the published method; add --scenario published")
    if plot and not plot.parent.is_dir():
        raise GpusliceError(f"--plot: the folder {plot.parent} does not exist")
    numbers = list(range(first_seed, first_seed + seeds))
    figures, curves = measure(read_nodes(nodes), read_pods(pods), numbers, scenarios, rules)
    headline = {k: v for k, v in figures.get("published", {}).get("pack", {}).items() if k.startswith("allocated")}
    report({**headline, "pods": pods.name, "seeds": numbers, **figures}, as_json)
    if plot:
        from benchmarks.replay.plot import draw

        draw(curves, f"{pods.stem}, mean of {seeds} runs", plot)


if __name__ == "__main__":
    run(main)

"""From creating a backlog of GPU pods to the last bind, on a small cluster and on a large one, admission included."""

from statistics import median
from typing import Annotated

import typer

from benchmarks.binds import nominations, quieten
from benchmarks.burst import burst, bypass_balancer
from benchmarks.command import AsJson, progress, report, run
from benchmarks.workload import gpu_nodes, pod, shares
from gpuslice.core.rawjson import Json
from gpuslice.sandbox.cluster import Sandbox


def on_nodes(nodes: int, pods: int, at_once: int, settings: Json) -> Json:
    with Sandbox(settings, gpu_nodes(nodes)) as sandbox:
        quieten(sandbox.plane)
        bypass_balancer(sandbox)
        made = [pod(f"pod-{n}", limits) for n, limits in zip(range(pods), shares(), strict=False)]
        seconds, used = burst(sandbox, made, at_once)
        return {
            "seconds": round(seconds, 2),
            "cpuMillisecondsPerPod": {name: round(1000 * each / pods, 2) for name, each in used.items()},
            "nominations": nominations(sandbox.replicas[0], sandbox.plane),
        }


def measure(small: int, large: int, pods: int, rounds: int, at_once: int, settings: Json) -> Json:
    runs: dict[str, list[Json]] = {"small": [], "large": []}
    for _ in range(rounds):
        for name, nodes in (("small", small), ("large", large)):
            runs[name].append(on_nodes(nodes, pods, at_once, settings))
            progress(f"{nodes} nodes: {runs[name][-1]}")
    seconds = {name: round(median(each["seconds"] for each in found), 2) for name, found in runs.items()}
    ratio = round(seconds["large"] / seconds["small"], 2)
    return {"seconds": seconds, "ratio": ratio, "nodes": {"small": small, "large": large}, "pods": pods, "runs": runs}


def main(
    small: Annotated[int, typer.Option(min=1, help="Nodes of eight cards, which must hold all the pods.")] = 150,
    large: Annotated[int, typer.Option(min=1)] = 3000,
    pods: Annotated[int, typer.Option(min=1)] = 1000,
    rounds: Annotated[int, typer.Option(min=1, help="The median is reported.")] = 3,
    at_once: Annotated[int, typer.Option(min=1, help="Creations in flight.")] = 32,
    nominate: Annotated[bool, typer.Option(help="The setting nomination.enabled.")] = True,
    as_json: AsJson = False,
) -> None:
    """Time the same pods on two sizes of cluster, each on a new control plane."""
    report(measure(small, large, pods, rounds, at_once, {"nomination": {"enabled": nominate}}), as_json)


if __name__ == "__main__":
    run(main)

"""From creating a gang's members to the last bind, beside the same pods when they name no gang."""

from typing import Annotated

import typer

from benchmarks.binds import nominations, quieten
from benchmarks.burst import bypass_balancer, compare
from benchmarks.command import AsJson, report, run
from benchmarks.workload import CARD_MIB, MEMORY, gpu_nodes, pod
from gpuslice.core import names
from gpuslice.core.rawjson import Json
from gpuslice.sandbox.cluster import Sandbox


def measure(sandbox: Sandbox, pods: int, rounds: int, at_once: int) -> Json:
    alone = [pod(f"pod-{n}", {MEMORY: str(CARD_MIB // 2)}) for n in range(pods)]
    annotations = {names.GANG: "measured", names.GANG_SIZE: str(pods)}
    gang = [{**each, "metadata": {**each["metadata"], "annotations": annotations}} for each in alone]
    found = compare(sandbox, {"alone": alone, "gang": gang}, rounds, at_once)
    return {**found, "nominations": nominations(sandbox.replicas[0], sandbox.plane)}


def main(
    nodes: Annotated[int, typer.Option(min=1, help="Each has eight cards, and a pod takes half a card.")] = 150,
    pods: Annotated[int, typer.Option(min=2)] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="The median is reported.")] = 5,
    at_once: Annotated[int, typer.Option(min=1, help="Creations in flight. kubectl apply has one.")] = 32,
    as_json: AsJson = False,
) -> None:
    """Time a gang and the same pods alone, in turn on one control plane, admission included."""
    with Sandbox(nodes=gpu_nodes(nodes)) as sandbox:
        quieten(sandbox.plane)
        bypass_balancer(sandbox)
        report({**measure(sandbox, pods, rounds, at_once), "nodes": nodes}, as_json)


if __name__ == "__main__":
    run(main)

"""From creating a small burst of pods for one node to the last bind: GPU pods through gpuslice, and plain pods."""

import time
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Annotated

import typer

from benchmarks.binds import bind_times
from benchmarks.command import AsJson, report, run
from benchmarks.usage import cpu_seconds
from benchmarks.workload import CARD_MIB, CARDS_PER_NODE, MEMORY, NAMESPACE, gpu_nodes, pod
from gpuslice.core.rawjson import Json
from gpuslice.kube.paths import object_path, pod_path
from gpuslice.sandbox.cluster import Sandbox
from gpuslice.sandbox.waiting import wait_for

# Otherwise the plain pods would call the webhook too.
SETTINGS = {"admission": {"lateRequests": False}}


def measure(sandbox: Sandbox, pods: int, rounds: int, at_once: int) -> Json:
    limits = {"schedulerAlone": {}, "gpuslice": {MEMORY: str(CARD_MIB // -(-pods // CARDS_PER_NODE))}}
    return compare(
        sandbox, {name: [pod(f"pod-{n}", limits[name]) for n in range(pods)] for name in limits}, rounds, at_once
    )


def compare(sandbox: Sandbox, setups: Mapping[str, Sequence[Json]], rounds: int, at_once: int) -> Json:
    """Times two lists of pods, of one length, in turn. The ratio is the second's time over the first's."""
    first, second = setups
    pods = len(setups[first])
    seconds: dict[str, list[float]] = {name: [] for name in setups}
    cpu: dict[str, list[dict[str, float]]] = {name: [] for name in setups}
    # The first round opens the connections, and is not counted.
    for _ in range(1 + rounds):
        for name, made in setups.items():
            taken, used = burst(sandbox, made, at_once)
            sandbox.api.delete(pod_path(NAMESPACE), params={"gracePeriodSeconds": "0"})
            # The deletions reach the watchers before the next burst is timed.
            time.sleep(0.3)
            seconds[name].append(taken)
            cpu[name].append(used)
    medians = {name: median(found[1:]) for name, found in seconds.items()}
    return {
        "milliseconds": {name: round(1000 * value) for name, value in medians.items()},
        "ratio": round(medians[second] / medians[first], 2),
        "cpuMillisecondsPerPod": {
            name: {part: round(1000 * median(each[part] for each in used[1:]) / pods, 2) for part in used[0]}
            for name, used in cpu.items()
        },
        "pods": pods,
        "rounds": rounds,
        "atOnce": at_once,
    }


def burst(sandbox: Sandbox, pods: Sequence[Json], at_once: int) -> tuple[float, dict[str, float]]:
    """The seconds from the first creation to the last bind, and each process's CPU seconds."""
    plane, (replica,) = sandbox.plane, sandbox.replicas
    wants_gpu = pods[0]["spec"]["containers"][0]["resources"]["limits"]
    scheduler = replica.scheduler if wants_gpu else plane.default_scheduler
    watched = {"etcd": plane.etcd, "apiServer": plane.api_server, "scheduler": scheduler, "serve": replica.serve}
    with bind_times(plane) as times:
        before = {name: cpu_seconds(process.pid) for name, process in watched.items()}
        started = time.monotonic()
        sandbox.api.create_all(pod_path(NAMESPACE), pods, at_once)
        wait_for(lambda: len(times) == len(pods), "the last bind", 60 + len(pods) / 4)
        used = {name: cpu_seconds(process.pid) - before[name] for name, process in watched.items()}
    return max(times.values()) - started, used


def bypass_balancer(sandbox: Sandbox) -> None:
    """The sandbox relays admission calls in Python, where a cluster's Service does it in the kernel."""
    for plural in ("mutatingwebhookconfigurations", "validatingwebhookconfigurations"):
        path = object_path("admissionregistration.k8s.io/v1", plural, sandbox.install.name)
        hooks = sandbox.api.get(path)["webhooks"]
        for hook in hooks:
            client = hook["clientConfig"]
            client["url"] = client["url"].replace(sandbox.webhook_url, sandbox.replicas[0].webhook_url)
        sandbox.api.patch(path, {"webhooks": hooks})


def main(
    pods: Annotated[int, typer.Option(min=1, max=110)] = 40,
    rounds: Annotated[int, typer.Option(min=1, help="The median is reported.")] = 15,
    at_once: Annotated[int, typer.Option(min=1, help="Creations in flight. kubectl apply has one.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Time a burst of pods that fills one node's cards, admission included."""
    with Sandbox(SETTINGS, gpu_nodes(1)) as sandbox:
        sandbox.plane.nodes.act(start_pods=False, finish_deletions=False)
        bypass_balancer(sandbox)
        report(measure(sandbox, pods, rounds, at_once), as_json)


if __name__ == "__main__":
    run(main)

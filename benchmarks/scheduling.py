"""Pods placed per second, by kube-scheduler alone, with an extender that does nothing, and with gpuslice.

Each run has a new control plane, and its pods are all waiting before its kube-scheduler starts. The rate is taken
from the first nomination or bind, whichever is earlier, to the last bind.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from statistics import median
from typing import Annotated, NamedTuple, TypeAlias

import typer

from benchmarks.binds import bind_times, first_nomination, nominations, quieten
from benchmarks.command import AsJson, progress, report, run
from benchmarks.peers import Peer, idle_peer, parse_peers, start_peer
from benchmarks.usage import cpu_seconds
from benchmarks.workload import MEMORY, NAMESPACE, gpu_nodes, pod, shares
from gpuslice.core import names
from gpuslice.core.allocation import allocation_of
from gpuslice.core.errors import GpusliceError
from gpuslice.core.rawjson import Json
from gpuslice.kube.paths import pod_path
from gpuslice.sandbox.cluster import Sandbox
from gpuslice.sandbox.control_plane import ControlPlane
from gpuslice.sandbox.processes import Process
from gpuslice.sandbox.waiting import SandboxError, wait_for

Limits: TypeAlias = Callable[[], Iterator[Mapping[str, str]]]

_YARDSTICKS = ("schedulerAlone", "doNothingExtender", "doNothingExtenderAdmittedPods", "gpusliceWithoutNominations")
_SCHEDULER = "measured"
# The client limits and the backoff are the chart's.
_CONFIGURATION = {
    "apiVersion": "kubescheduler.config.k8s.io/v1",
    "kind": "KubeSchedulerConfiguration",
    "leaderElection": {"leaderElect": False},
    "clientConnection": {"qps": 500, "burst": 1000},
    "podInitialBackoffSeconds": 1,
    "podMaxBackoffSeconds": 1,
    "profiles": [{"schedulerName": _SCHEDULER}],
}


class Size(NamedTuple):
    nodes: int
    pods: int
    # A slow setup is stopped this long after its first write, and rated on what it placed by then.
    seconds: float


def with_gpuslice(size: Size, *, nominating: bool = True) -> Json:
    with Sandbox({"nomination": {"enabled": nominating}}, gpu_nodes(size.nodes)) as sandbox:
        quieten(sandbox.plane)
        (replica,) = sandbox.replicas
        replica.scheduler.stop()
        pods = [pod(f"pod-{n}", limits) for n, limits in zip(range(size.pods), shares(), strict=False)]
        found = _rate(sandbox.plane, size, pods, replica.scheduler, replica.serve)
        records = filter(None, map(allocation_of, sandbox.api.list_all(pod_path(NAMESPACE))))
        cards = {grant.uuid for record in records for grants in record.containers.values() for grant in grants}
        return {**found, "cardsUsed": len(cards), "nominations": nominations(replica, sandbox.plane)}


def as_admitted() -> Iterator[Mapping[str, str]]:
    """With the two resources that the webhook adds. kube-scheduler looks at each on every node, even to ignore it."""
    return ({**each, names.SLOT: "1", names.TOTAL_MEMORY: f"{each[MEMORY]}Mi"} for each in shares())


def without_gpuslice(size: Size, peer: Peer | None, limits: Limits, all_nodes: bool) -> Json:
    with ControlPlane() as plane:
        quieten(plane)
        plane.nodes.add(gpu_nodes(size.nodes))
        wanted = limits()
        pods = [pod(f"pod-{n}", next(wanted), schedulerName=_SCHEDULER) for n in range(size.pods)]
        configuration = {**_CONFIGURATION, "percentageOfNodesToScore": 100 if all_nodes else 0}
        process = None
        if peer:
            url, process = start_peer(plane, peer, "http")
            managed = [{"name": name, "ignoredByScheduler": True} for name in next(wanted)]
            verbs = {"filterVerb": "filter", "bindVerb": "bind", "nodeCacheCapable": True, "httpTimeout": "30s"}
            configuration["extenders"] = [{"urlPrefix": url, **verbs, "managedResources": managed}]
        kubeconfig = plane.kubeconfig_as(_SCHEDULER, ["system:masters"])
        scheduler = plane.workspace.process(_SCHEDULER, plane.scheduler_command(_SCHEDULER, configuration, kubeconfig))
        return _rate(plane, size, pods, scheduler, process)


def _rate(plane: ControlPlane, size: Size, pods: Sequence[Json], scheduler: Process, extender: Process | None) -> Json:
    plane.api.create_all(pod_path(NAMESPACE), pods)
    watched = {"etcd": plane.etcd, "apiServer": plane.api_server, "scheduler": scheduler, "extender": extender}

    def cpu() -> dict[str, float]:
        return {name: cpu_seconds(process.pid) for name, process in watched.items() if process}

    with bind_times(plane) as times, first_nomination(plane) as nominated:
        scheduler.start()
        scheduler.wait_until(lambda: times or nominated, "bind a pod")
        before, placed_before, deadline = cpu(), len(times), time.monotonic() + size.seconds
        wait_for(lambda: len(times) == len(pods) or time.monotonic() > deadline, "the last bind", size.seconds + 60)
        after, moments = cpu(), list(times.values())
    seconds = (moments[-1] if len(moments) == len(pods) else deadline) - min([*moments[:1], *nominated])
    counted = max(1, len(moments) - placed_before)
    return {
        "podsPerSecond": round(max(0, len(moments) - 1) / seconds, 1),
        "placed": len(moments),
        "cpuMillisecondsPerPod": {name: round(1000 * (after[name] - before[name]) / counted, 2) for name in after},
    }


def measure(
    size: Size,
    rounds: int,
    others: Sequence[Peer],
    limits: Mapping[str, str],
    other_rounds: int,
    skipped: Collection[str] = (),
) -> Json:
    idle = idle_peer("doNothing", "extender")
    ours: dict[str, Callable[[], Json]] = {
        "schedulerAlone": partial(without_gpuslice, size, None, lambda: repeat({}), False),
        "doNothingExtender": partial(without_gpuslice, size, idle, shares, True),
        "doNothingExtenderAdmittedPods": partial(without_gpuslice, size, idle, as_admitted, True),
        "gpusliceWithoutNominations": partial(with_gpuslice, size, nominating=False),
        "gpuslice": partial(with_gpuslice, size),
    }
    ours = {name: setup for name, setup in ours.items() if name not in skipped}
    their_limits: Limits = (lambda: repeat(limits)) if limits else shares
    theirs = {peer.name: partial(without_gpuslice, size, peer, their_limits, False) for peer in others}
    runs: dict[str, list[Json]] = {}
    for number in range(rounds):
        for name, setup in (ours | theirs if number < other_rounds else ours).items():
            try:
                found = setup()
            except SandboxError as error:
                if name in ours:
                    raise
                found = {"podsPerSecond": 0, "placed": 0, "error": str(error)}
            runs.setdefault(name, []).append(found)
            progress(f"{name}: {runs[name][-1]}")
    rates = {name: round(median(each["podsPerSecond"] for each in found), 1) for name, found in runs.items()}
    ratios = {name: round(rates["gpuslice"] / rate, 2) for name, rate in rates.items() if rate and name != "gpuslice"}
    return {"podsPerSecond": rates, "gpusliceOver": ratios, "nodes": size.nodes, "pods": size.pods, "runs": runs}


def main(
    nodes: Annotated[int, typer.Option(min=1, help="Each has eight cards.")] = 1000,
    pods: Annotated[int, typer.Option(min=2)] = 2000,
    rounds: Annotated[int, typer.Option(min=1, help="The median is reported.")] = 3,
    seconds: Annotated[float, typer.Option(min=1, help="The longest that one run may bind for.")] = 60,
    other: Annotated[list[str] | None, typer.Option(help="NAME=COMMAND or NAME=URL of another extender.")] = None,
    other_limit: Annotated[list[str] | None, typer.Option(help="RESOURCE=AMOUNT, if not HAMi's names.")] = None,
    other_rounds: Annotated[int, typer.Option(min=1, help="In how many of the rounds the others take part.")] = 1,
    skip: Annotated[list[str] | None, typer.Option(help="A setup to leave out, by its name in the report.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure pods placed per second on the sandbox. Another extender gets kube-scheduler's default sampling."""
    limits = dict(text.partition("=")[::2] for text in other_limit or ())
    if not all(limits.values()):
        raise GpusliceError("--other-limit: write RESOURCE=AMOUNT, such as aliyun.com/gpu-mem=4")
    if not set(skip or ()) <= set(_YARDSTICKS):
        raise GpusliceError(f"--skip: write one of {', '.join(_YARDSTICKS)}")
    others = parse_peers(other or (), (*_YARDSTICKS, "gpuslice"))
    report(measure(Size(nodes, pods, seconds), rounds, others, limits, other_rounds, skip or ()), as_json)


if __name__ == "__main__":
    run(main)

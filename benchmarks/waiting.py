"""API writes for each freed share that helps none of the waiting pods, counted in the API server's audit log.

Every write by anyone but this benchmark counts, Events and Leases included. But for the first scenario, shares
of several sizes end on several nodes and come back, and the waiting pods have six shapes, so that nodes move from one
kind of shortage to another.
"""

import random
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from itertools import cycle
from statistics import mean
from typing import Annotated
from urllib.request import ProxyHandler, build_opener

import typer
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.command import AsJson, progress, report, run
from benchmarks.workload import CARD_MIB, CORES, MEMORY, NAMESPACE, pod
from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.core.pods import condition
from gpuslice.core.rawjson import Json
from gpuslice.kube.paths import object_path, pod_path
from gpuslice.sandbox.cluster import Sandbox
from gpuslice.sandbox.nodes import Node, simulated_cards
from gpuslice.sandbox.waiting import wait_for

SCENARIOS = {
    "closest": "the pods are alike, and every share ends on the card that is closest to fitting them",
    "room": "the pods wait for room",
    "quota": "they are over their namespace's cap, whose use changes with every share",
    "gangs": "they are gangs of six, of which more or fewer members would fit after each share",
    "failover": "a new leader takes over after they have been refused",
    "cpu": "each share also decides whether its node has CPU for them, which kube-scheduler words itself",
}
NODES = [Node(f"gpu-{n}", simulated_cards(f"gpu-{n}", [CARD_MIB] * 2), cpu="8") for n in range(4)]
# What stays on a node's two cards. The first is always short of memory, and the second at times only of cores.
_LASTING = ({MEMORY: "14000"}, {MEMORY: "10000", CORES: "70"})
_SMALL_MIB = (1500, 1800, 2100, 2500)
# The limits of each container.
_SHAPES = (
    [{MEMORY: "20000"}],
    [{MEMORY: "12000", CORES: "50"}],
    [{MEMORY: "12000", "nvidia.com/gpu": "2"}],
    [{CORES: "100"}],
    [{"nvidia.com/gpumem-percentage": "80"}],
    [{MEMORY: "12000"}, {MEMORY: "12000"}],
)
_MOST_AWAY = 3
_GANG = 6
_BENCHMARK_USER = "admin"
_REFUSALS = "gpuslice_filter_decisions_total", {"outcome": "waits"}


def measure(sandbox: Sandbox, scenario: str, pods: int, shares: int, quiet_seconds: float = 2.0) -> Json:
    """Needs an audited sandbox with NODES and no pods. A step is over once nothing is written for `quiet_seconds`."""
    api, chance = sandbox.api, random.Random(0)
    sandbox.plane.nodes.act(start_pods=False, finish_deletions=False)
    present = _fill_cards(sandbox, chance, scenario, shares)
    shapes = {"closest": _SHAPES[:1], "gangs": [[{MEMORY: "12000"}]]}.get(scenario, _SHAPES)
    waiting = [_waiter(f"waits-{n}", shape) for n, shape in zip(range(pods), cycle(shapes))]
    for number, each in enumerate(waiting if scenario == "gangs" else ()):
        each["metadata"]["annotations"] = {names.GANG: f"gang-{number // _GANG}", names.GANG_SIZE: str(_GANG)}

    def step(action: Callable[[], object], tries: int = pods) -> Counter[str]:
        return _writes_after(sandbox, action, tries, quiet_seconds)

    def end(tenant: Json) -> Counter[str]:
        return step(lambda: api.delete(api.path_of(tenant), params={"gracePeriodSeconds": "0"}))

    step(lambda: api.create_all(pod_path(NAMESPACE), waiting))
    takeover = {"takeover": step(lambda: _fail_over(sandbox)).total()} if scenario == "failover" else {}
    away: deque[Json] = deque()
    freed, arrivals = [], []
    for _ in range(1 + shares):
        away.append(present.pop(chance.randrange(len(present))))
        freed.append(end(away[-1]))
        if len(away) == _MOST_AWAY and scenario != "closest":
            present.append(away.popleft())
            arrivals.append(step(lambda: _place(sandbox, present[-1:]), tries=0).total())
    refused = [each for each in api.list_all(pod_path(NAMESPACE)) if not each["spec"].get("nodeName")]
    if len(refused) != pods:
        raise GpusliceError(f"{pods - len(refused)} of the waiting pods were placed, so a share did help")
    later = [each.total() for each in freed[1:]]
    return {
        "writesPerFreedShare": round(mean(later), 1),
        "most": max(later),
        "first": freed[0].total(),
        "writesPerArrival": round(mean(arrivals), 1) if arrivals else None,
        **takeover,
        "writes": dict(sum(freed[1:], Counter())),
        "reason": condition(refused[0], "PodScheduled")["message"],
    }


def _fill_cards(sandbox: Sandbox, chance: random.Random, scenario: str, shares: int) -> list[Json]:
    """Places the pods that stay, and the small ones, which it returns."""
    lasting, small = [], []
    for node in NODES:
        # With its four small pods, a node then has no CPU left. One always has, or gpuslice would not be asked.
        cpu = "1750m" if scenario == "cpu" and node is not NODES[0] else "500m"
        for card, limits in zip(node.cards, _LASTING, strict=True):
            name = f"{node.name}-{card.index}"
            lasting.append(_tenant(f"stays-{name}", limits, card.uuid, "500m"))
            small += [_tenant(f"{n}-{name}", {MEMORY: str(chance.choice(_SMALL_MIB))}, card.uuid, cpu) for n in "ab"]
    if scenario == "closest":
        lasting += small[:2] + small[4:]
        small = [_tenant(f"small-{n}", {MEMORY: "40"}, NODES[0].cards[1].uuid, "10m") for n in range(1 + shares)]
    _place(sandbox, tenants := lasting + small)
    if scenario == "quota":
        held = sum(int(each["spec"]["containers"][0]["resources"]["limits"][MEMORY]) for each in tenants)
        quota = {"metadata": {"name": "gpu"}, "spec": {"hard": {f"limits.{MEMORY}": str(held)}}}
        path = object_path("v1", "resourcequotas", namespace=NAMESPACE)
        sandbox.api.create(path, quota)
        wait_for(lambda: sandbox.api.get(f"{path}/gpu")["status"], "Kubernetes to count the quota")
    return small


def _tenant(name: str, limits: Mapping[str, str], card: str, cpu: str) -> Json:
    made = pod(name, limits)
    made["metadata"]["annotations"] = {names.USE_UUIDS: card}
    made["spec"]["containers"][0]["resources"]["requests"]["cpu"] = cpu
    return made


def _waiter(name: str, shape: list[dict[str, str]]) -> Json:
    containers = [{**pod(name, limits)["spec"]["containers"][0], "name": f"c{n}"} for n, limits in enumerate(shape)]
    return pod(name, {}, containers=containers)


def _place(sandbox: Sandbox, pods: list[Json]) -> None:
    api = sandbox.api
    api.create_all(pod_path(NAMESPACE), pods)
    wait_for(lambda: all(api.get(api.path_of(each))["spec"].get("nodeName") for each in pods), "the small pods' binds")


def _fail_over(sandbox: Sandbox) -> None:
    sandbox.stop_serve()
    sandbox.start_serve()


def _writes_after(sandbox: Sandbox, action: Callable[[], object], tries: int, quiet_seconds: float) -> Counter[str]:
    """The writes by verb and resource, from the action until so many pods have been refused and all is quiet."""
    plane, (replica,) = sandbox.plane, sandbox.replicas
    position, serve, before = plane.audit_position(), replica.serve.pid, _refusals(sandbox)
    action()
    before = before if replica.serve.pid == serve else 0
    # Without this, a kube-scheduler that had stopped trying would pass for a cheap one.
    wait_for(lambda: _refusals(sandbox) >= before + tries, "kube-scheduler to try every waiting pod")
    seen = None
    while True:
        events = (event for event in plane.writes_since(position) if event["user"]["username"] != _BENCHMARK_USER)
        writes = Counter(f"{event['verb']} {_resource(event)}" for event in events)
        # Leases are renewed whatever happens.
        activity = _refusals(sandbox), writes.total() - writes["update leases"]
        if activity == seen:
            return writes
        seen = activity
        time.sleep(quiet_seconds)


def _resource(event: Json) -> str:
    return "/".join(filter(None, map(event.get("objectRef", {}).get, ("resource", "subresource"))))


def _refusals(sandbox: Sandbox) -> float:
    with build_opener(ProxyHandler({})).open(f"{sandbox.replicas[0].status_url}/metrics") as reply:
        samples = (each for family in text_string_to_metric_families(reply.read().decode()) for each in family.samples)
    return sum(each.value for each in samples if (each.name, each.labels) == _REFUSALS)


def main(
    pods: Annotated[int, typer.Option(min=1, help="How many wait.")] = 300,
    shares: Annotated[int, typer.Option(min=1, max=30, help="How many are freed after the first.")] = 8,
    scenario: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(SCENARIOS)}. Default: all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Count the API writes that waiting pods cause when shares end that help none of them."""
    if unknown := set(scenario or ()) - SCENARIOS.keys():
        raise GpusliceError(f"--scenario: there is no {min(unknown)}; choose from {', '.join(SCENARIOS)}")
    results = {}
    for name in scenario or SCENARIOS:
        progress(f"{name}: {SCENARIOS[name]}")
        with Sandbox(nodes=NODES, audit=True) as sandbox:
            results[name] = measure(sandbox, name, pods, shares)
    report({"pods": pods, "shares": shares, **results}, as_json)


if __name__ == "__main__":
    run(main)

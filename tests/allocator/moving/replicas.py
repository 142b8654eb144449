"""Running replicas, and a planner over them, for tests that need no cluster."""

from allocator.moving.planning import Planner
from allocator.scheduling.placer import Placer
from tests.builders import ledger_of, tenant

NOW = 1_800_000_000


def owned(pod, kind="ReplicaSet", name="web", api_version="apps/v1"):
    owner = {"apiVersion": api_version, "kind": kind, "name": name, "uid": f"uid-{name}", "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    pod["status"] = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    return pod


def replica(name, card, memory, cores=0, cpu=0, annotations=None, **more):
    pod = owned(tenant(name, card, memory, cores, **more))
    pod["metadata"]["annotations"] |= annotations or {}
    pod["spec"]["containers"][0]["resources"]["limits"]["cpu"] = cpu
    return pod


def planner_of(*objects, ledger=None, budgets=(), **options):
    ledger = ledger or ledger_of(*objects)
    pods = {each["metadata"]["uid"]: each for each in objects if "containers" in each["spec"]}
    return Planner(ledger, Placer(ledger), pods, budgets, NOW, **options)


def moved(plan):
    """By the name of each pod that moves: the UUIDs of its new cards."""
    assert plan.reaches_goal, plan
    return {m.pod.name: [g.uuid for grants in m.allocation.containers.values() for g in grants] for m in plan.moves}


def kept(plan):
    assert not plan.reaches_goal
    return {stay.pod.name: stay.reason for stay in plan.staying}

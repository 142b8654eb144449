"""Workloads and stored plans, for tests of moves on a sandbox."""

from contextlib import contextmanager

from gpuslice.core import names
from gpuslice.core.allocation import allocation_of
from gpuslice.core.move_plan import (
    PLAN_KEY,
    Asker,
    Goal,
    GoalKind,
    MovePlan,
    PlannedMove,
    PodRef,
    stored_plan_of,
)
from gpuslice.core.pods import is_ready
from gpuslice.kube.paths import object_path
from tests.cluster import gpu_pod, wait_for


def deploy(cluster, name, replicas, mib=4096, kind="Deployment", **spec):
    """Spread over nodes and cards. Returns the pods once they are Ready, in the order of their cards."""
    pod = gpu_pod(name, mib, **spec)
    template = {"metadata": {"labels": {"app": name}, "annotations": {names.POLICY: "spread"}}, "spec": pod["spec"]}
    wanted = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    wanted |= {"serviceName": name} if kind == "StatefulSet" else {}
    cluster.create({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": wanted})
    wait_for(lambda: len(ready(cluster, name)) == replicas, f"{name} to be Ready")
    return sorted(ready(cluster, name), key=card_of)


def ready(cluster, app):
    return list(filter(is_available, cluster.pods(selector=f"app={app}")))


def is_available(pod):
    return is_ready(pod) and "deletionTimestamp" not in pod["metadata"]


def limit_disruptions(cluster, app, most):
    spec = {"maxUnavailable": most, "selector": {"matchLabels": {"app": app}}}
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": app}, "spec": spec}
    cluster.create(budget)
    path = object_path("policy/v1", "poddisruptionbudgets", app, "default")
    wait_for(lambda: cluster.api.get(path)["status"]["expectedPods"], "the budget to count its pods")


def card_of(pod):
    return allocation_of(pod).containers["main"][0].uuid


def ref(pod):
    return PodRef.from_json(pod["metadata"])


def onto(pod, neighbour):
    """The move of a pod to another's card."""
    node = neighbour["spec"]["nodeName"]
    return PlannedMove(ref(pod), pod["spec"]["nodeName"], node, {"main": (card_of(neighbour),)})


def emptying(*moves):
    return MovePlan.new(Asker.USER, Goal(GoalKind.NODE, moves[0].source), moves)


def making_room(pod, *moves):
    return MovePlan.new(Asker.USER, Goal(GoalKind.POD, moves[0].source, ref(pod)), moves)


def moves_path(cluster):
    install = cluster.sandbox.install
    return object_path("v1", "configmaps", install.moves_config_map, install.namespace)


@contextmanager
def stored(cluster, plan):
    """Stores the plan for as long as the block lasts."""
    install = cluster.sandbox.install
    metadata = {"name": install.moves_config_map, "namespace": install.namespace, "labels": {names.MOVES: install.name}}
    cluster.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {PLAN_KEY: plan.encode()}})
    try:
        yield
    finally:
        cluster.api.delete(moves_path(cluster))


def progress(cluster):
    return stored_plan_of(cluster.api.get(moves_path(cluster)), cluster.sandbox.install).progress


def wait_stage(cluster, index, stage):
    def reached():
        now = progress(cluster)
        assert not (now and now.reason), now.reason
        return now and now.moves[index].stage == stage

    wait_for(reached, f"move {index} to be {stage}")


def wait_over(cluster):
    return wait_for(lambda: (now := progress(cluster)) and now.outcome != "running" and now, "the plan to end", 90)

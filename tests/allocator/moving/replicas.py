"""Running replicas, and a planner over them, mostly for tests that need no cluster."""

import time

from allocator.moving.planning import Planner
from allocator.scheduling.placer import Placer
from gpuslice.kube.paths import object_path
from tests.builders import ledger_of, tenant
from tests.cluster import wait_for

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


def bound_claim(cluster, name, mode="ReadWriteMany", labels=None, **spec):
    """Makes a volume, on NFS by default, and a claim that is bound to it. Returns the entry for a pod's `volumes`."""

    def make(kind, namespace, phase, **spec):
        spec |= {"accessModes": [mode], "storageClassName": ""}
        metadata = {"name": name, "labels": labels or {}, **({"namespace": namespace} if namespace else {})}
        cluster.api.apply({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})
        path = object_path("v1", f"{kind.lower()}s", name, namespace)

        def has_phase():
            # If its controller's first try fails, only a change saves waiting 15 s for the next.
            touched = cluster.api.patch(path, {"metadata": {"annotations": {"touched": str(time.time())}}})
            return touched["status"]["phase"] in (phase, "Bound")

        wait_for(has_phase, f"{name} to be {phase}")

    source, size = {} if "hostPath" in spec else {"nfs": {"server": "nfs.invalid", "path": "/"}}, {"storage": "1Gi"}
    make("PersistentVolume", "", "Available", capacity=size, **source, **spec)
    make("PersistentVolumeClaim", "default", "Bound", volumeName=name, resources={"requests": size})
    return {"name": name, "persistentVolumeClaim": {"claimName": name}}

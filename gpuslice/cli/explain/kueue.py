"""Explains a pod or a workload that waits for Kueue to admit it."""

import re

from gpuslice.cli.explain.explanation import Explanation
from gpuslice.cli.inspection.invocation import unless_refused
from gpuslice.core import kueue
from gpuslice.core.objects import Pod
from gpuslice.core.pods import controller_of, is_finished
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import object_path

# Kueue names any one of the resources that nodes lack.
_UNLISTED = re.compile(r'topology .* excluded: .*resource "(gpuslice\.io/[^"]*|[^"]*/v?(gpu|cuda)-?(mem|core)[^"]*)"')
_MISCOUNTED = "Run `gpuslice check` on the manifest: it says what to write if Kueue cannot count the request."


async def held_pod(kube: Kube, pod: Pod) -> Explanation | None:
    """None unless the pod waits behind a scheduling gate of Kueue's."""
    metadata = pod["metadata"]
    if not kueue.is_gated(pod) or is_finished(pod) or "deletionTimestamp" in metadata:
        return None
    # A StatefulSet has one Workload for all its pods.
    uids, stem = (metadata["uid"], controller_of(pod).get("uid")), str(metadata.get("generateName") or "")
    owned = [(w, owner) for w in await _waiting_workloads(kube, metadata["namespace"]) for owner in _owners(w)]
    found = [workload for workload, owner in owned if owner.get("uid") in uids]
    if found and stem:
        # Of several equal pods, Kueue may give its reason for one only.
        found += [w for w, owner in owned if owner.get("kind") == "Pod" and str(owner.get("name")).startswith(stem)]
    return _explanation(metadata["namespace"], kueue.queue_of(pod), next(filter(kueue.why_held, found), {}))


async def held_workload(kube: Kube, namespace: str, name: str, kind: str) -> Explanation | None:
    """None unless Kueue keeps the Job, or other object of this name, suspended. `kind` is empty if any will do."""
    for workload in await _waiting_workloads(kube, namespace):
        if any(owner.get("name") == name and kind in ("", owner.get("kind")) for owner in _owners(workload)):
            return _explanation(namespace, "", workload)
    if kind not in ("", "Job"):
        return None
    # For a user who may not read Workloads, or a Kueue that is down and has made none.
    job = await unless_refused(kube.find(object_path("batch/v1", "jobs", name, namespace)), None)
    if (queue := kueue.queue_of(job)) and mapping(job, "spec").get("suspend"):
        return _explanation(namespace, queue, {})
    return None


async def _waiting_workloads(kube: Kube, namespace: str) -> list[Json]:
    workloads = await unless_refused(kube.list_all(object_path(kueue.API, "workloads", namespace=namespace)), [])
    return [workload for workload in workloads if kueue.why_held(workload) is not None]


def _owners(workload: Json) -> list[Json]:
    return sequence(workload, "metadata", "ownerReferences")


def _explanation(namespace: str, queue: str, workload: Json) -> Explanation:
    summary = kueue.waits_for(mapping(workload, "spec").get("queueName") or queue)
    if not (reasons := kueue.why_held(workload) or []):
        fix = f"`kubectl -n {namespace} describe workloads.kueue.x-k8s.io` shows Kueue's reason, if you may read those."
        return Explanation("waiting", summary, ["gpuslice places a pod only after that."], fixes=[fix])
    if missing := kueue.uncovered(reasons):
        fixes = [_MISCOUNTED, f"Or have an operator set Kueue up for {missing[0]}, as in {kueue.RECIPE}."]
    elif any(_UNLISTED.search(reason) for reason in reasons):
        fixes = ["Use a queue whose flavor has no topologyName: Kueue's placement by topology cannot see shares."]
    elif any("> maximum capacity" in reason for reason in reasons):
        fixes = [_MISCOUNTED, "Or ask for less, or have the quota raised: even an empty queue could not take it."]
    else:
        fixes = ["Wait for the queue to have room, or have an operator change what Kueue names.", _MISCOUNTED]
    return Explanation("waiting", summary, [f"Kueue says: {each}" for each in reasons], fixes=fixes)

"""Finds a workload's pod to explain, or the reason that its controller could not create one."""

from gpuslice.cli.explain.explanation import Explanation, State
from gpuslice.cli.inspection.invocation import unless_refused
from gpuslice.cli.inspection.pod_state import event_time
from gpuslice.core.errors import RUN_DOCTOR, counted
from gpuslice.core.objects import Object, Pod
from gpuslice.core.pods import controller_of, is_ready
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import object_path

# A CronJob suffixes its Jobs with the minutes since 1970. The range starts in 2019, above dates such as 20261225.
_SCHEDULED_MINUTES = range(26_000_000, 100_000_000)
# The kind that owns the pods -> what kubectl takes before a slash.
_SPELLINGS = {
    "Pod": ("pod", "po"),
    "ReplicaSet": ("deployment", "deploy", "replicaset", "rs"),
    "StatefulSet": ("statefulset", "sts"),
    "DaemonSet": ("daemonset", "ds"),
    "Job": ("job", "cronjob", "cj"),
    "ReplicationController": ("replicationcontroller", "rc"),
}


def controller_kind(written: str) -> str:
    """Returns the kind that owns the pods of a kubectl resource name, such as ReplicaSet for `deploy`, or ""."""
    word = written.lower().partition(".")[0]
    return next((kind for kind, known in _SPELLINGS.items() if word in known or word.removesuffix("s") in known), "")


def of_kind(kind: str, refusals: list[Json], pods: list[Pod]) -> tuple[list[Json], list[Pod]]:
    if kind in ("", "Pod"):
        return refusals, pods
    own_refusals = [event for event in refusals if event["involvedObject"].get("kind") == kind]
    return own_refusals, [pod for pod in pods if controller_of(pod).get("kind") == kind]


async def of_current_controllers(kube: Kube, name: str, refusals: list[Json]) -> list[Json]:
    """Keeps the FailedCreate Events about `name` whose controller still exists and is not scaled to 0."""
    # Correcting a pod template leaves the refused ReplicaSet and its Events behind.
    related = [event for event in refusals if _alike(name, event["involvedObject"].get("name", ""))]
    controllers = {event["involvedObject"].get("uid"): event["involvedObject"] for event in related}
    current = {uid for uid, each in controllers.items() if await unless_refused(_may_want_pods(kube, each), True)}
    return [event for event in related if event["involvedObject"].get("uid") in current]


async def _may_want_pods(kube: Kube, controller: Json) -> bool:
    kind, version = controller.get("kind"), controller.get("apiVersion")
    if kind not in _SPELLINGS or not version:
        return True
    path = object_path(version, f"{kind.lower()}s", controller["name"], controller.get("namespace", ""))
    found: Object | None = await kube.find(path)
    return bool(found and found["metadata"]["uid"] == controller.get("uid") and found["spec"].get("replicas") != 0)


def standing_refusal(name: str, events: list[Json], pods: list[Pod], kind: str = "") -> Explanation | None:
    """Explains the latest FailedCreate Event about `name`, unless its controller has created a pod since."""
    refusals = [event for event in events if event.get("reason") == "FailedCreate"]
    own = [event for event in refusals if _belongs_to(name, event["involvedObject"])]
    if not own and kind in ("", "Pod") and not pod_of_workload(name, pods):
        # Knative and KServe add several words to a name, and a controller adds one to name its pod.
        own = [event for event in refusals if _alike(name, event["involvedObject"].get("name", ""))]
    if not own:
        return None
    last = max(own, key=event_time)
    owner, message = last["involvedObject"], last.get("message", "")
    made = (pod["metadata"]["creationTimestamp"] for pod in pods if controller_of(pod).get("uid") == owner.get("uid"))
    if max(made, default="") > event_time(last):
        return None
    fix = RUN_DOCTOR if "failed calling webhook" in message else "Change the pod template as that message says."
    if "exceeded quota" in message:
        fix = "Ask for less, end another pod of this namespace, or have the ResourceQuota raised."
        if _is_rolling_out(owner, pods):
            fix += " Or end old pods first, with `rollingUpdate: {maxSurge: 0, maxUnavailable: 1}` in spec.strategy."
    summary = f"is short of a pod: {owner.get('kind', 'controller')} {owner.get('name')} could not create one"
    if not _belongs_to(name, owner):
        summary = f"does not exist: {owner.get('kind', 'controller')} {owner.get('name')} could not create a pod"
    return Explanation("absent", summary, [message], fixes=[fix])


async def job_without_pods(kube: Kube, namespace: str, name: str) -> Explanation | None:
    """Says why the Job has no pod, if it is suspended, has ended, or is to replace failed ones."""
    job = await unless_refused(kube.find(object_path("batch/v1", "jobs", name, namespace)), None)
    for each in sequence(job, "status", "conditions"):
        if each.get("type") in ("Complete", "Failed") and each.get("status") == "True":
            state: State = "failed" if each["type"] == "Failed" else "finished"
            return Explanation(state, f"has {state}, and its pods are gone", [*filter(None, [each.get("message")])])
    if mapping(job, "spec").get("suspend"):
        resume = f"""kubectl -n {namespace} patch job {name} -p '{{"spec":{{"suspend":false}}}}'"""
        return Explanation("absent", "is suspended, so it has no pod", fixes=[f"Resume it: `{resume}`."])
    if failed := mapping(job, "status").get("failed"):
        summary = f"has no pod now, after {counted(failed, 'failure')}; an eviction or deletion counts as one"
        return Explanation("absent", summary, fixes=["Wait: its back-off doubles with each failure."])
    return None


def _is_rolling_out(replica_set: Json, pods: list[Pod]) -> bool:
    """Whether another ReplicaSet of the same Deployment still has pods."""
    deployment = replica_set.get("name", "").rpartition("-")[0]
    others = (each for each in map(controller_of, pods) if each.get("uid") != replica_set.get("uid"))
    siblings = (each for each in others if each.get("kind") == replica_set.get("kind") == "ReplicaSet")
    return any(each["name"].rpartition("-")[0] == deployment != "" for each in siblings)


def pod_of_workload(name: str, pods: list[Pod]) -> Pod | None:
    """Returns the workload's newest pod that is neither Ready nor Succeeded, or else its newest."""

    def need(pod: Pod) -> tuple[bool, str]:
        well = is_ready(pod) or mapping(pod, "status").get("phase") == "Succeeded"
        return not well, pod["metadata"]["creationTimestamp"]

    return max((pod for pod in pods if _belongs_to(name, controller_of(pod))), key=need, default=None)


def _belongs_to(workload: str, controller: Json) -> bool:
    name, kind = controller.get("name", ""), controller.get("kind")
    parent, _, suffix = name.rpartition("-")
    # A Deployment's ReplicaSet has its name and a hash, and a CronJob's Job its name and the minutes since 1970.
    is_generated = kind == "ReplicaSet" or (kind == "Job" and suffix.isdigit() and int(suffix) in _SCHEDULED_MINUTES)
    return bool(workload == name or (is_generated and workload == parent))


def _alike(one: str, other: str) -> bool:
    return one == other or one.startswith(f"{other}-") or other.startswith(f"{one}-")

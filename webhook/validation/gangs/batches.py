"""How each controller creates pods: how many at once, under which owner, and after which others."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from gpuslice.core import names
from gpuslice.core.field_path import MapKey, child, path_keys, value_under
from gpuslice.core.gang import Convention, Gang, Membership, size_from
from gpuslice.core.group_kinds import EXCLUSIVE_TOPOLOGY, has_first_pod_lead, job_set_size
from gpuslice.core.rawjson import Json, annotations_of, mapping, sequence
from gpuslice.core.request.model import PodRequest
from gpuslice.core.settings.install import Settings
from webhook.templates.template import PodTemplate
from webhook.updates.model import count

_LWS_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/exclusive-topology"


class Turn(NamedTuple):
    """The field that makes a controller create some pods only after others have a node."""

    path: str
    cause: str
    fix: str = "remove it"


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """Pods of one template that are created together."""

    template: PodTemplate
    request: PodRequest | None
    # Under each owner. None if the workload does not say.
    pods: int | None
    # What controls them, such as `Job/train`, and how many such owners there are.
    owner: str
    owners: int = 1
    # Its controller adds pods when there is work for them.
    may_grow: bool = False
    # The fields that `pods` is the least of, where raising them is all it takes.
    fields: Sequence[str] = ()
    # The gang that the controller puts them in, if the template names none.
    implied: Membership | None = None
    # Other batches refer to it by this in `after`.
    name: str = ""
    after: Collection[str] = ()
    # Those of `after` that must have finished by then.
    succeeds: Collection[str] = ()
    turn: Turn | None = None


_Batches: TypeAlias = Sequence[Batch]


def batches_of(
    workload: Json, group: str, templates: Sequence[tuple[PodTemplate, PodRequest | None]], settings: Settings
) -> list[Batch]:
    kind = str(workload.get("kind"))
    owner = f"{kind}/{_name(workload)}"
    plain = [Batch(template, request, template.replicas, owner) for template, request in templates]
    rule = _RULES.get((group, kind))
    return list(rule(workload, plain, settings)) if rule else plain


def value_at(root: Any, path: str, up: int = 0) -> Any:
    """The value at a finding's path, or that many keys above it. None if there is none."""
    keys = path_keys(path)
    return value_under(root, keys[: len(keys) - up])


def _name(workload: Json) -> str:
    metadata = mapping(workload, "metadata")
    return str(metadata.get("name") or metadata.get("generateName") or "")


def _one_by_default(batch: Batch) -> Batch:
    return replace(batch, pods=1) if batch.pods is None else batch


def _replicated(workload: Json, plain: _Batches, _: Settings) -> Iterator[Batch]:
    return (replace(_one_by_default(batch), fields=["spec.replicas"]) for batch in plain)


def _stateful_set(workload: Json, plain: _Batches, settings: Settings) -> Iterator[Batch]:
    fix = "write Parallel, in a new StatefulSet if this one exists"
    turn = Turn("spec.podManagementPolicy", "each pod is created only once the one before it is ready", fix)
    is_parallel = mapping(workload, "spec").get("podManagementPolicy") == "Parallel"
    for batch in _replicated(workload, plain, settings):
        yield from [batch] if is_parallel else _first_then_rest(batch, turn)


def _first_then_rest(batch: Batch, turn: Turn) -> list[Batch]:
    if not batch.pods or batch.pods == 1:
        return [batch]
    return [replace(batch, pods=1), replace(batch, pods=batch.pods - 1, after=[batch.name], turn=turn)]


def _job(workload: Json, plain: _Batches, _: Settings) -> Iterator[Batch]:
    for batch in plain:
        spec, path = mapping(value_at(workload, batch.template.spec_path, up=2)), path_keys(batch.template.spec_path)
        keys = ["parallelism", *["completions"] * (spec.get("completions") is not None)]
        pods = min(count(spec.get(key), 1) for key in keys)
        yield replace(batch, pods=pods, fields=[child("", *path[:-2], key) for key in keys])


def _roles(workload: Json, plain: _Batches, _: Settings) -> Iterator[Batch]:
    return map(_one_by_default, plain)


def _mpi_job(workload: Json, plain: _Batches, _: Settings) -> Iterator[Batch]:
    turn = Turn("spec.launcherCreationPolicy", "the launcher is created only once the workers are ready")
    waits = mapping(workload, "spec").get("launcherCreationPolicy") == "WaitForWorkersReady"
    for batch in plain:
        if "Launcher" not in path_keys(batch.template.spec_path):
            yield replace(batch, pods=batch.pods or 0, name="workers")
            continue
        # The launcher is the pod of a Job, except in the older API.
        owner = batch.owner if workload.get("apiVersion") == "kubeflow.org/v1" else f"Job/{_name(workload)}-launcher"
        yield replace(_one_by_default(batch), owner=owner, after=["workers"] * waits, turn=turn)


def _ray(workload: Json, plain: _Batches, _: Settings) -> Iterator[Batch]:
    for batch in plain:
        if "submitterPodTemplate" in batch.template.spec_path:
            fix = "take the submitter out of the gang, and count only the cluster's pods"
            turn = Turn(batch.template.annotations_path, "the submitter is created only once the cluster is ready", fix)
            yield replace(batch, pods=1, owner=f"Job/{_name(workload)}", after=["cluster"], turn=turn)
        elif "headGroupSpec" in batch.template.spec_path:
            yield replace(batch, pods=1, name="cluster")
        else:
            cluster = mapping(value_at(workload, batch.template.spec_path, up=4))
            yield replace(batch, name="cluster", may_grow=cluster.get("enableInTreeAutoscaling") is True)


def _volcano_job(workload: Json, plain: _Batches, _: Settings) -> Iterator[Batch]:
    tasks = [mapping(task) for task in sequence(workload, "spec", "tasks")]
    # Volcano's webhook fills this in, but not in a file.
    total = sum(count(task.get("minAvailable"), count(task.get("replicas"), 0)) for task in tasks)
    size = size_from(mapping(workload, "spec").get("minAvailable") or total) or 1
    name = "-".join(filter(None, (_name(workload), str(mapping(workload, "metadata").get("uid") or ""))))
    implied = Membership(Gang("", Convention.VOLCANO, name), size) if size > 1 else None
    for batch in plain:
        task, at = mapping(value_at(workload, batch.template.spec_path, up=2)), path_keys(batch.template.spec_path)[:-2]
        turn = Turn(child("", *at, "dependsOn"), "this task's pods are created only once those of another are ready")
        after = {*map(str, sequence(task, "dependsOn", "name"))}
        # With `any`, one task that is not held up is enough, and which that is cannot be told.
        if len(after) > 1 and mapping(task, "dependsOn").get("iteration") == "any":
            after = set()
        yield replace(batch, pods=batch.pods or 0, implied=implied, name=str(task.get("name")), after=after, turn=turn)


def _leader_worker_set(workload: Json, plain: _Batches, settings: Settings) -> Iterator[Batch]:
    """Leaders are the pods of one StatefulSet, and each group's workers those of another."""
    spec, name = mapping(workload, "spec"), _name(workload)
    groups, size = count(spec.get("replicas"), 1), count(mapping(spec, "leaderWorkerTemplate").get("size"), 1)
    implied = turn = None
    if Convention.LEADER_WORKER_SET in settings.gangs_from and (size_from(size) or 1) > 1:
        implied = Membership(Gang("", Convention.LEADER_WORKER_SET, f"{name}-0"), size)
    if spec.get("startupPolicy") == "LeaderReady":
        turn = Turn("spec.startupPolicy", "workers are created only once their leader is ready", "write LeaderCreated")
    elif _LWS_EXCLUSIVE in annotations_of(workload):
        path = child("metadata.annotations", MapKey(_LWS_EXCLUSIVE))
        turn = Turn(path, "workers are created only once their leader has a node")
    workers = [batch for batch in plain if "workerTemplate" in batch.template.spec_path]
    for batch in [each for each in plain if each not in workers] or workers:
        pods, owners = (groups, 1) if names.GANG_SIZE in batch.template.annotations else (1, groups)
        yield replace(batch, pods=pods, owner=f"StatefulSet/{name}", owners=owners, implied=implied, name="leader")
    for batch in workers:
        own = replace(batch, pods=max(0, size - 1), owner=f"StatefulSet/{name}-0", owners=groups, implied=implied)
        yield replace(own, name="workers", after=["leader"] if turn else [], turn=turn)


def _job_set(workload: Json, plain: _Batches, settings: Settings) -> Iterator[Batch]:
    size = job_set_size(workload) if Convention.JOB_SET in settings.gangs_from else None
    uid = str(mapping(workload, "metadata").get("uid") or "")
    implied = Membership(Gang("", Convention.JOB_SET, _name(workload), uid), size) if size else None
    in_order = mapping(workload, "spec", "startupPolicy").get("startupPolicyOrder") == "InOrder"
    earlier: list[str] = []
    for batch in _job(workload, plain, settings):
        job, at = mapping(value_at(workload, batch.template.spec_path, up=4)), path_keys(batch.template.spec_path)[:-4]
        name, owners = str(job.get("name")), count(job.get("replicas"), 1)
        batch = replace(batch, owner=f"Job/{_name(workload)}-{name}-0", owners=owners, implied=implied, name=name)
        if dependencies := [*map(mapping, sequence(job, "dependsOn"))]:
            after = {str(each.get("name")) for each in dependencies}
            turn = Turn(child("", *at, "dependsOn"), "this Job is created only once another is ready or complete")
            ended = {str(each.get("name")) for each in dependencies if each.get("status") == "Complete"}
            batch = replace(batch, after=after, succeeds=ended, turn=turn)
        elif in_order and earlier:
            cause = "each Job is created only once the one before it is ready"
            turn = Turn("spec.startupPolicy.startupPolicyOrder", cause, "write AnyOrder")
            batch = replace(batch, after=earlier[-1:], turn=turn)
        earlier.append(name)
        if has_first_pod_lead(workload, job):
            holder = () if EXCLUSIVE_TOPOLOGY in annotations_of(workload) else (*at, "template")
            path = child("", *holder, "metadata", "annotations", MapKey(EXCLUSIVE_TOPOLOGY))
            yield from _first_then_rest(batch, Turn(path, "a Job's other pods are refused until its first has a node"))
        else:
            yield batch


_RULES: dict[tuple[str, str], Callable[[Json, _Batches, Settings], Iterator[Batch]]] = {
    ("apps", "Deployment"): _replicated,
    ("apps", "ReplicaSet"): _replicated,
    ("", "ReplicationController"): _replicated,
    ("argoproj.io", "Rollout"): _replicated,
    ("apps", "StatefulSet"): _stateful_set,
    ("batch", "Job"): _job,
    ("batch", "CronJob"): _job,
    ("kubeflow.org", "PyTorchJob"): _roles,
    ("kubeflow.org", "MPIJob"): _mpi_job,
    ("ray.io", "RayCluster"): _ray,
    ("ray.io", "RayService"): _ray,
    ("ray.io", "RayJob"): _ray,
    ("ray.io", "RayCronJob"): _ray,
    ("batch.volcano.sh", "Job"): _volcano_job,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): _leader_worker_set,
    ("jobset.x-k8s.io", "JobSet"): _job_set,
}


def is_followed(group: str, kind: str) -> bool:
    """Whether the batches of this kind are all the pods that their owners will have."""
    return (group, kind) in _RULES or (group, kind) == ("trainer.kubeflow.org", "TrainJob")

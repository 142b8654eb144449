"""The kinds of object that hold a gang's size, and how to read it from each."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpuslice.core.gang import Convention, size_from
from gpuslice.core.rawjson import Json, annotations_of, mapping, sequence
from gpuslice.core.settings.install import Settings

EXCLUSIVE_TOPOLOGY = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_BY_NODE_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"


class GroupKind(NamedTuple):
    convention: Convention
    api_group: str
    plural: str
    # The first that the cluster serves is used.
    versions: tuple[str, ...]
    # From an object to the size of each group in it, by the name that pods know it by. None where it is no gang.
    sizes: Callable[[Json], dict[str, int | None]]

    @property
    def resource(self) -> str:
        return f"{self.plural}.{self.api_group}"

    @property
    def api_versions(self) -> list[str]:
        return [f"{self.api_group}/{version}" for version in self.versions]


def group_kinds(settings: Settings) -> list[GroupKind]:
    """The kinds that an install with these settings reads."""
    return [kind for kind in _KINDS if kind.convention is not Convention.JOB_SET or "JobSet" in settings.gangs_from]


def job_set_size(job_set: Mapping[str, object]) -> int | None:
    """How many pods a JobSet runs at once. None if it creates them in turn, since waiting for all would never end."""
    jobs = [mapping(job) for job in sequence(job_set, "spec", "replicatedJobs")]
    in_order = mapping(job_set, "spec", "startupPolicy").get("startupPolicyOrder") == "InOrder" and len(jobs) > 1
    if in_order or any(job.get("dependsOn") or has_first_pod_lead(job_set, job) for job in jobs):
        return None
    total = 0
    for job in jobs:
        spec = mapping(job, "template", "spec")
        parallelism = _count(spec.get("parallelism"), 1)
        total += _count(job.get("replicas"), 1) * min(parallelism, _count(spec.get("completions"), parallelism))
    return _gang_size(total)


def has_first_pod_lead(job_set: Mapping[str, object], job: Json) -> bool:
    """Whether JobSet refuses a replicated Job's other pods until the first is bound, for exclusive topology."""
    written = (annotations_of(job_set), annotations_of(mapping(job, "template")))
    exclusive = [each for each in written if EXCLUSIVE_TOPOLOGY in each]
    return bool(exclusive) and not any(_BY_NODE_SELECTOR in each for each in exclusive)


def _count(value: object, default: int) -> int:
    return value if type(value) is int and value >= 0 else default


def _gang_size(value: object) -> int | None:
    size = size_from(value)
    return None if size == 1 else size


def _min_member(group: Json) -> dict[str, int | None]:
    return {group["metadata"]["name"]: _gang_size(mapping(group, "spec").get("minMember"))}


def _min_count(group: Json) -> dict[str, int | None]:
    return {group["metadata"]["name"]: _gang_size(mapping(group, "spec", "schedulingPolicy", "gang").get("minCount"))}


def _workloads_groups(workload: Json) -> dict[str, int | None]:
    name, groups = workload["metadata"]["name"], map(mapping, sequence(workload, "spec", "podGroups"))
    return {
        f"{name}/{each.get('name')}": _gang_size(mapping(each, "policy", "gang").get("minCount")) for each in groups
    }


def _job_set(job_set: Json) -> dict[str, int | None]:
    return {job_set["metadata"]["name"]: job_set_size(job_set)}


_KINDS = (
    # Kubernetes 1.37 serves the first two versions, and 1.36 the third.
    GroupKind(Convention.KUBERNETES, "scheduling.k8s.io", "podgroups", ("v1beta1", "v1alpha3", "v1alpha2"), _min_count),
    # Kubernetes 1.35 keeps its groups inside a Workload.
    GroupKind(Convention.KUBERNETES, "scheduling.k8s.io", "workloads", ("v1alpha1",), _workloads_groups),
    GroupKind(Convention.COSCHEDULING, "scheduling.x-k8s.io", "podgroups", ("v1alpha1",), _min_member),
    GroupKind(Convention.COSCHEDULING, "scheduling.sigs.k8s.io", "podgroups", ("v1alpha1",), _min_member),
    GroupKind(Convention.VOLCANO, "scheduling.volcano.sh", "podgroups", ("v1beta1",), _min_member),
    GroupKind(Convention.JOB_SET, "jobset.x-k8s.io", "jobsets", ("v1alpha2",), _job_set),
)

"""Reads which gang a pod belongs to, in our own words or another project's, and its size if the pod says it."""

import re
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.errors import Finding, quoted
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.settings.install import Settings

LARGEST_GANG = 10_000
_LONGEST_NAME = 253

COSCHEDULING_GROUP = "scheduling.x-k8s.io/pod-group"
# Before its API group was renamed.
FORMER_COSCHEDULING_GROUP = "pod-group.scheduling.sigs.k8s.io"
# Before it had PodGroups.
FIRST_COSCHEDULING_GROUP = "pod-group.scheduling.sigs.k8s.io/name"
FIRST_COSCHEDULING_SIZE = "pod-group.scheduling.sigs.k8s.io/min-available"
VOLCANO_GROUP = "scheduling.k8s.io/group-name"
KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
KUEUE_SIZE = "kueue.x-k8s.io/pod-group-total-count"
KUEUE_FAST_ADMISSION = "kueue.x-k8s.io/pod-group-fast-admission"
_LWS = "leaderworkerset.sigs.k8s.io/"
_JOB_SET = "jobset.sigs.k8s.io/"


class Convention(StrEnum):
    """Whose way of naming a group a pod uses."""

    GPUSLICE = "gpuslice"
    KUBERNETES = "Kubernetes"
    COSCHEDULING = "coscheduling"
    KUEUE = "Kueue"
    VOLCANO = "Volcano"
    LEADER_WORKER_SET = "LeaderWorkerSet"
    JOB_SET = "JobSet"


class Gang(NamedTuple):
    """A gang's identity."""

    namespace: str
    convention: Convention
    # Such as `train`, or `Job/train` for a gang that is named after its controller.
    name: str
    # Tells apart gangs of one name, such as those of a Job and of the deleted Job that it replaces.
    instance: str = ""

    @property
    def group(self) -> "Gang":
        """What a PodGroup or the like holds a size for. Several gangs can be instances of it."""
        return self._replace(instance="")

    def __str__(self) -> str:
        return quoted(self.name)


class Membership(NamedTuple):
    """What one pod says of its gang."""

    gang: Gang
    # None if another object, such as a PodGroup, holds the size. Otherwise at least 2.
    size: int | None = None


def membership_of(pod: Mapping[str, object], settings: Settings, controller: str = "") -> Membership | None:
    """The gang of a pod or a pod template, or None if it is placed alone. This never raises, on any JSON.

    A template has no owner yet, so `controller` names what will own its pods, such as `Job/train`.
    """
    first = next(_memberships(pod, settings, controller), None)
    return None if first is None or first.size == 1 else first


def size_from(value: object) -> int | None:
    """A gang's size from an annotation, a label or a field. None unless it is a whole number within bounds."""
    if isinstance(value, str) and re.fullmatch(r"\+?[0-9]{1,9}", value):
        value = int(value)
    return value if type(value) is int and 1 <= value <= LARGEST_GANG else None


def gang_problems(annotations: Json, has_controller: bool, path: str = "metadata.annotations") -> list[Finding]:
    """What is wrong with our own two annotations, which are at `path`. With any of these, they name no gang."""
    name, size = annotations.get(names.GANG), annotations.get(names.GANG_SIZE)
    if name is None and size is None:
        return []
    name_at, size_at = child(path, MapKey(names.GANG)), child(path, MapKey(names.GANG_SIZE))
    found = []
    if name is not None and not _name(name):
        advice = f"write a name of 1 to {_LONGEST_NAME} characters, the same on every member"
        found.append(Finding(name_at, f"{quoted(name)} is not a gang's name; {advice}"))
    if size is None:
        advice = f'add {names.GANG_SIZE} with the number of pods that must be placed together, such as "2"'
        found.append(Finding(name_at, f"the gang has no size; {advice}"))
    elif not isinstance(size, str) or size_from(size) is None:
        advice = f'write a whole number from 1 to {LARGEST_GANG} in quotes, such as "2"'
        found.append(Finding(size_at, f"{quoted(size)} is not a gang's size; {advice}"))
    elif name is None and not has_controller and size_from(size) != 1:
        advice = f"add {names.GANG} with the same name on every member"
        found.append(Finding(size_at, f"the pod has no controller to name its gang after; {advice}"))
    return found


def _memberships(pod: Mapping[str, object], settings: Settings, controller: str) -> Iterator[Membership]:
    """Every group that the pod names, in order of precedence."""
    metadata = mapping(pod, "metadata")
    labels, annotations = mapping(metadata, "labels"), mapping(metadata, "annotations")
    namespace = _name(metadata.get("namespace"))

    def member(convention: Convention, name: str, size: int | None = None, instance: str = "") -> Membership:
        return Membership(Gang(namespace, convention, name, instance), size)

    if size := size_from(annotations.get(names.GANG_SIZE)):
        name, uid = _name(annotations.get(names.GANG)), ""
        if annotations.get(names.GANG) is None:
            name, uid = _controller(metadata) or (controller, "")
        if name or size == 1:
            yield member(Convention.GPUSLICE, name, size, uid)

    if name := _name(mapping(pod, "spec", "schedulingGroup").get("podGroupName")):
        yield member(Convention.KUBERNETES, name)
    if (reference := mapping(pod, "spec", "workloadRef")) and (name := _name(reference.get("name"))):
        name += "/" + _name(reference.get("podGroup"))
        yield member(Convention.KUBERNETES, name, instance=_name(reference.get("podGroupReplicaKey")))

    if name := _name(labels.get(COSCHEDULING_GROUP) or labels.get(FORMER_COSCHEDULING_GROUP)):
        yield member(Convention.COSCHEDULING, name)
    name = _name(labels.get(FIRST_COSCHEDULING_GROUP))
    if name and (size := size_from(labels.get(FIRST_COSCHEDULING_SIZE))):
        yield member(Convention.COSCHEDULING, name, size)

    name = _name(annotations.get(KUEUE_GROUP) or labels.get(KUEUE_GROUP))
    # Kueue also groups a LeaderWorkerSet's pods, whose workers may come only after the leader. Those are opt-in.
    may_come_in_turn = annotations.get(KUEUE_FAST_ADMISSION) == "true" or _LWS + "name" in labels
    if name and (size := size_from(annotations.get(KUEUE_SIZE))) and not may_come_in_turn:
        yield member(Convention.KUEUE, name, size)

    # After Kueue, because Volcano's controller puts every pod of its scheduler in some group, by default of size 1.
    if name := _name(annotations.get(VOLCANO_GROUP)):
        yield member(Convention.VOLCANO, name)

    if Convention.LEADER_WORKER_SET in settings.gangs_from:
        key, size = _name(labels.get(_LWS + "group-key")), size_from(annotations.get(_LWS + "size"))
        if key and size:
            name = f"{_name(labels.get(_LWS + 'name'))}-{_name(labels.get(_LWS + 'group-index'))}"
            yield member(Convention.LEADER_WORKER_SET, name, size, key)
    if Convention.JOB_SET in settings.gangs_from and (name := _name(labels.get(_JOB_SET + "jobset-name"))):
        yield member(Convention.JOB_SET, name, instance=_name(labels.get(_JOB_SET + "jobset-uid")))


def _controller(metadata: Json) -> tuple[str, str] | None:
    """The kind and name of the object's controller, and its UID."""
    for owner in map(mapping, sequence(metadata, "ownerReferences")):
        if owner.get("controller"):
            return f"{_name(owner.get('kind'))}/{_name(owner.get('name'))}", _name(owner.get("uid"))
    return None


def _name(value: object) -> str:
    return value if isinstance(value, str) and len(value) <= _LONGEST_NAME else ""

"""Tells other schedulers' pods from ours, and knows the queues, groups and hints that only those schedulers read."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.errors import Finding
from gpuslice.core.field_path import child
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.settings.install import Settings
from webhook.templates.template import PodTemplate

# By default kai-scheduler, runai-scheduler and koord-scheduler, but an install can rename each.
_NAMES = re.compile(r"\b(kai|run-?ai|koord(inator)?)\b")
_NO_QUEUES = "gpuslice schedules these pods and has no queues; remove it, and cap them with a ResourceQuota or Kueue"
_OUR_GANG = f"remove it, and give each member the annotation {names.GANG_SIZE}"
_OTHER_GANGS = f"gpuslice does not read this spelling of a group; {_OUR_GANG}, with one name in {names.GANG}"
_MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
_NEEDS_VOLCANO = (
    ". Volcano creates a Job's pods only after its own scheduler admits the Job; if that is gone, write a batch/v1 Job"
)
_NO_HINTS = f"gpuslice chooses the cards; remove it, and steer that with {names.USE_MODELS} or {names.POLICY}"
# What other schedulers read, with why it has no effect on a pod that we schedule.
FOR_OTHER_SCHEDULERS = {
    "volcano.sh/queue-name": _NO_QUEUES,
    "scheduling.volcano.sh/queue-name": _NO_QUEUES,
    "kai.scheduler/queue": _NO_QUEUES,
    "runai/queue": _NO_QUEUES,
    "quota.scheduling.koordinator.sh/name": _NO_QUEUES,
    "scheduling.volcano.sh/group-name": _OTHER_GANGS,
    _MIN_MEMBER: f"only Volcano's controller reads it, and may group a pod after it is placed; {_OUR_GANG}",
    "pod-group-name": _OTHER_GANGS,
    "gang.scheduling.koordinator.sh/name": _OTHER_GANGS,
    "scheduling.koordinator.sh/device-allocate-hint": _NO_HINTS,
    "scheduling.koordinator.sh/device-joint-allocate": _NO_HINTS,
    "scheduling.koordinator.sh/gpu-partition-spec": _NO_HINTS,
    "koordinator.sh/gpu-isolation-provider": "an operator's settings decide what limits a share; remove it",
    "gpu-fraction-container-name": "a share goes to the container whose resources.limits ask for it; remove it",
    "gpu-fraction-limit": "a share cannot burst; remove it, and ask for the most that the container needs",
}
# By API group, the part of a workload that holds `queue` and `minAvailable`.
_QUEUE_FIELDS = {"batch.volcano.sh": ("spec",), "kubeflow.org": ("spec", "runPolicy", "schedulingPolicy")}


class Pods(NamedTuple):
    """A pod or a template, and whether it asks gpuslice for a GPU."""

    template: PodTemplate
    asks_us: bool


def is_theirs(template: PodTemplate, settings: Settings) -> bool:
    """Whether the pod names KAI Scheduler, Run:ai or Koordinator. Under an alias of ours it does not."""
    scheduler = template.spec.get("schedulerName")
    return isinstance(scheduler, str) and scheduler not in settings.our_schedulers and bool(_NAMES.search(scheduler))


def is_scheduled_by_us(pods: Pods, settings: Settings) -> bool:
    return pods.asks_us or str(pods.template.spec.get("schedulerName")) in settings.our_schedulers


def why_unread(key: str) -> str:
    """The warning about one of FOR_OTHER_SCHEDULERS, on a pod that we schedule."""
    return f"{'may have' if key == _MIN_MEMBER else 'has'} no effect; {FOR_OTHER_SCHEDULERS[key]}"


def unread_queue(workload: Json, group: str, checked: Sequence[Pods], settings: Settings) -> list[Finding]:
    """Warns about the queue and the gang of a Volcano or Kubeflow job whose pods we schedule."""
    replaces_volcano = group == "batch.volcano.sh" and "volcano" in settings.our_schedulers
    # Volcano's webhook fills in its scheduler's name, but not in a file.
    ours = (
        is_scheduled_by_us(pods, settings) or (replaces_volcano and not pods.template.spec.get("schedulerName"))
        for pods in checked
    )
    if group not in _QUEUE_FIELDS or not any(ours):
        return []
    keys = _QUEUE_FIELDS[group]
    policy = mapping(workload, *keys)
    found = [Finding(child("", *keys, "queue"), f"has no effect; {_NO_QUEUES}")] if policy.get("queue") else []
    # Volcano's controller always copies it to a PodGroup, which we read.
    if group == "kubeflow.org" and type(size := policy.get("minAvailable")) is int and size > 1:
        message = f"has no effect unless Kubeflow's operator is set to make PodGroups; if it is not, {_OUR_GANG}"
        found.append(Finding(child("", *keys, "minAvailable"), message))
    if not replaces_volcano:
        return found
    first, *others = found or [Finding("spec.schedulerName", "gpuslice stands in for Volcano's scheduler here")]
    return [first.with_suffix(_NEEDS_VOLCANO), *others]

"""Mirrors kube-scheduler's queue of pods that it has yet to try: highest priority first, then in order of arrival."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import orjson

from allocator.state.info import PodInfo
from allocator.state.predicates import REQUIRED, has_preferences
from gpuslice.core.dra import has_claims
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json, mapping, sequence

_LONGEST_CONSTRAINTS = 4096
_TAKEN_REMEMBERED = 4096
# No filter of kube-scheduler looks at these.
_UNFILTERED_VOLUMES = {
    "name",
    "configMap",
    "downwardAPI",
    "emptyDir",
    "hostPath",
    "image",
    "nfs",
    "projected",
    "secret",
}


class QueuedPod(NamedTuple):
    info: PodInfo
    resource_version: str
    # Its node selector, node affinity and tolerations, as JSON. None if more than these decide where it may run.
    constraints: bytes | None
    has_preferences: bool


def queued_pod(pod: Pod, info: PodInfo) -> QueuedPod:
    spec = pod["spec"]
    affinity = {"nodeAffinity": {REQUIRED: mapping(spec, "affinity", "nodeAffinity", REQUIRED)}}
    kept = {"nodeSelector": spec.get("nodeSelector"), "tolerations": spec.get("tolerations"), "affinity": affinity}
    # orjson leaves a kilobyte of spare buffer on its results; a copy is exact.
    constraints = bytes(memoryview(orjson.dumps(kept)))
    nominated = mapping(pod, "status").get("nominatedNodeName")
    judged = len(constraints) <= _LONGEST_CONSTRAINTS and not (nominated or _needs_other_filters(spec))
    return QueuedPod(info, pod["metadata"]["resourceVersion"], constraints if judged else None, has_preferences(spec))


def _needs_other_filters(spec: Json) -> bool:
    """Whether the pod's nodes depend on volumes, ports, claims or other pods, which only kube-scheduler follows."""
    containers = (*sequence(spec, "initContainers"), *sequence(spec, "containers"))
    return (
        has_claims(spec)
        or any(sequence(spec, "affinity", kind, REQUIRED) for kind in ("podAffinity", "podAntiAffinity"))
        or any(s.get("whenUnsatisfiable") != "ScheduleAnyway" for s in sequence(spec, "topologySpreadConstraints"))
        or any(volume.keys() - _UNFILTERED_VOLUMES for volume in sequence(spec, "volumes"))
        or any(port.get("hostPort") for container in containers for port in sequence(container, "ports"))
    )


class ActiveQueue:
    """Iterates in the order in which kube-scheduler is expected to take the pods."""

    def __init__(self) -> None:
        self._by_priority: dict[int, OrderedDict[str, QueuedPod]] = {}
        self._priorities: dict[str, int] = {}
        # The watch can show a pod after kube-scheduler has taken it.
        self._taken: OrderedDict[str, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._priorities)

    def __contains__(self, uid: str) -> bool:
        return uid in self._priorities

    def __iter__(self) -> Iterator[QueuedPod]:
        for priority in sorted(self._by_priority, reverse=True):
            yield from self._by_priority[priority].values()

    def add(self, pod: QueuedPod) -> None:
        """Queues a pod, or updates it in its place."""
        uid, priority = pod.info.uid, pod.info.priority
        if uid not in self._taken:
            self._by_priority.setdefault(priority, OrderedDict())[uid] = pod
            self._priorities[uid] = priority

    def remove(self, uid: str) -> None:
        if (priority := self._priorities.pop(uid, None)) is not None:
            del self._by_priority[priority][uid]
            if not self._by_priority[priority]:
                del self._by_priority[priority]

    def take(self, uid: str) -> bool:
        """Drops a pod that kube-scheduler has taken, with any that it passed on the way. True if it came first."""
        passed = []
        if queued := uid in self:
            self._sort_if_listed(uid)
            passed = list(takewhile(uid.__ne__, (pod.info.uid for pod in self)))
        for each in (*passed, uid):
            self.remove(each)
            self._taken[each] = None
        while len(self._taken) > _TAKEN_REMEMBERED:
            self._taken.popitem(last=False)
        return queued and not passed

    def _sort_if_listed(self, uid: str) -> None:
        """A kube-scheduler that has just started has its pods from a list, which shows when it takes them by name."""
        peers = self._by_priority[self._priorities[uid]]
        key = peers[uid].info.key
        if next(iter(peers)) != uid and all(key <= pod.info.key for pod in peers.values()):
            for priority, pods in self._by_priority.items():
                self._by_priority[priority] = OrderedDict(sorted(pods.items(), key=lambda each: each[1].info.key))

"""Room that is saved for a pod or gang that has waited long.

It is no reservation: rooms, totals and preemption never see it. It is laid over a snapshot for the pods that it keeps
out, so it can only refuse a pod. The leader decides it, and everyone else reads it from the waiting pods' conditions.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from allocator.state.info import PodInfo, unbound_pod_info
from gpuslice.core import names
from gpuslice.core.allocation import Allocation
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.objects import Pod
from gpuslice.core.pods import condition
from gpuslice.core.settings.install import Settings


class Announced(NamedTuple):
    namespace: str
    name: str
    message: str


class SavedRoom:
    """Part of the ledger. `changed` hears of each pod whose saved room appears, moves or ends."""

    def __init__(self, settings: Settings, changed: Callable[[PodInfo], None]) -> None:
        self._settings, self._changed = settings, changed
        # By UID: the waiting pods, each with the node and the grants that are saved for it.
        self.pods: dict[str, PodInfo] = {}
        # By UID: the pods that have the condition, bound ones too.
        self.announced: dict[str, Announced] = {}
        self._read: dict[str, PodInfo] = {}
        self._decides = False

    def decide(self, pods: Iterable[PodInfo] | None) -> None:
        """Saves room for these pods and no others. With None, goes back to what the conditions say."""
        self._decides = pods is not None
        self._set(dict(self._read) if pods is None else {pod.uid: pod for pod in pods})

    def observe(self, pod: Pod) -> None:
        metadata, message = pod["metadata"], condition(pod, names.ROOM_SAVED).get("message")
        uid, is_bound = metadata["uid"], bool(pod["spec"].get("nodeName"))
        if message is None and uid not in self.announced and uid not in self.pods:
            return
        self.announced.pop(uid, None)
        self._read.pop(uid, None)
        if message is not None:
            self.announced[uid] = Announced(metadata["namespace"], metadata["name"], message)
            if not is_bound and "deletionTimestamp" not in metadata and (saved := self._decode(pod, message)):
                self._read[uid] = saved
        if is_bound or not self._decides:
            self._drop(uid)

    def forget(self, uid: str) -> None:
        self.announced.pop(uid, None)
        if self._read.pop(uid, None) or uid in self.pods:
            self._drop(uid)

    def _drop(self, uid: str) -> None:
        self.decide([pod for pod in self.pods.values() if pod.uid != uid] if self._decides else None)

    def _set(self, pods: dict[str, PodInfo]) -> None:
        before, self.pods = self.pods, pods
        for one, other in ((before, pods), (pods, before)):
            for uid, pod in one.items():
                if other.get(uid) != pod:
                    self._changed(pod)

    def _decode(self, pod: Pod, message: str) -> PodInfo | None:
        try:
            with confined("the pod"):
                record, (info, _) = Allocation.decode(message), unbound_pod_info(pod, self._settings)
                grants = record.held(pod["spec"])
        except GpusliceError:
            return None
        is_sound = record.pod_uid == info.uid and all(g.memory_mib >= 0 and g.cores >= 0 for g in grants)
        return replace(info, node=record.node, grants=grants) if is_sound else None

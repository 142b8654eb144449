"""Answers kubelet's calls for `nvidia.com/gpu`, which gives no card: a container gets its cards for its slot."""

from collections import Counter
from collections.abc import Collection

from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.deviceplugin.allocate.handler import entries_holding
from gpuslice.deviceplugin.allocate.verify import Refusal
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint
from gpuslice.deviceplugin.kubelet.client import Kubelet
from gpuslice.deviceplugin.kubelet.pod_lookup import Listed
from gpuslice.deviceplugin.pods import CREATE_AGAIN, NodePods, Pod
from gpuslice.deviceplugin.proto.deviceplugin_pb2 import ContainerEdits

_NOT_PLACED = (
    f"it asks for {names.WHOLE_GPU} and gpuslice did not place it, so no card is set aside for it; "
    f"remove spec.schedulerName, check `gpuslice doctor`, then {CREATE_AGAIN}"
)


class WholeGpuHandler:
    """Refuses a container that has no slot. One with a slot has its record checked by AllocateHandler."""

    def __init__(self, kubelet: Kubelet, pods: NodePods) -> None:
        self._kubelet = kubelet
        self._pods = pods

    async def allocate(self) -> ContainerEdits:
        try:
            listed, checkpoint = await self._kubelet.listed_pods(), self._kubelet.checkpoint()
            pods = await self._pods.list_now()
        except GpusliceError:
            # A refusal here is final, so doubt is left to `before_start`.
            return ContainerEdits()
        if pod := caller_without_slot(pods.values(), listed, checkpoint):
            raise Refusal(_NOT_PLACED, pod)
        return ContainerEdits()

    async def before_start(self, slots: Collection[str]) -> None:
        checkpoint = self._kubelet.checkpoint()
        with_slots = {(entry.pod_uid, entry.container) for entry in checkpoint.ours}
        for entry in entries_holding(slots, checkpoint.of(names.WHOLE_GPU)):
            if (entry.pod_uid, entry.container) not in with_slots:
                raise Refusal(_NOT_PLACED, self._pods.watched.get(entry.pod_uid))


def caller_without_slot(pods: Collection[Pod], listed: Listed, checkpoint: Checkpoint) -> Pod | None:
    """The pod that kubelet is admitting, if it is certain that it has no slot. See `pod_lookup` for kubelet's order."""
    served = Counter(entry.pod_uid for entry in checkpoint.of(names.WHOLE_GPU))
    asking = [
        pod
        for pod in pods
        if pod.key in listed and not pod.finished and names.WHOLE_GPU in pod.resources
        if served[pod.uid] < max(1, len(pod.gpu_containers))
    ]
    asking = [pod for pod in asking if not pod.started] or asking
    return asking[0] if asking and not any(pod.gpu_containers for pod in asking) else None

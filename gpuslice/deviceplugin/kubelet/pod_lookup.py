"""Works out which container an Allocate call is for. The call does not say, and a guess would hand out wrong cards.

kubelet admits one pod at a time. It adds the pod to those that PodResources lists, then calls Allocate for each
container in turn, init containers first, and writes its checkpoint before the next call. So during a call the pod is
the one that is listed and still has a container without a slot, and the container is the first such. The plugin keeps
no state of its own for this, so it can restart between any two calls.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from gpuslice.core.names import WHOLE_GPU
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint
from gpuslice.deviceplugin.pods import Pod

# From PodResources: by namespace and name, the containers that have a slot. It leaves out ordinary init containers.
Listed: TypeAlias = Mapping[tuple[str, str], Collection[str]]


class PendingContainer(NamedTuple):
    pod: Pod
    container: str


Lookup: TypeAlias = Callable[[Collection[Pod], Listed, Checkpoint], list[PendingContainer]]


def containers_with_slots(pods: Iterable[Pod], listed: Listed, checkpoint: Checkpoint) -> dict[str, set[str]]:
    """Returns the names of the containers that already have a slot, by pod UID.

    PodResources covers what the checkpoint misses: a lost file, and a new pod while kubelet runs one of the same name.
    """
    served = {pod.uid: set(listed.get(pod.key, ())) for pod in pods}
    for entry in checkpoint.ours:
        served.get(entry.pod_uid, set()).add(entry.container)
    return served


def candidates(pods: Collection[Pod], listed: Listed, checkpoint: Checkpoint) -> list[PendingContainer]:
    """Returns the containers that kubelet may be admitting. There are several only while pod statuses lag behind it."""
    served = containers_with_slots(pods, listed, checkpoint)
    return _pending(pods, listed, lambda pod: [name for name in pod.gpu_containers if name not in served[pod.uid]])


def whole_gpu_candidates(pods: Collection[Pod], listed: Listed, checkpoint: Checkpoint) -> list[PendingContainer]:
    """`candidates` for nvidia.com/gpu. One stands for all that have a slot, and one for all that have none."""
    served = {(entry.pod_uid, entry.container) for entry in checkpoint.of(WHOLE_GPU)}
    found = _pending(pods, listed, lambda pod: [c for c in pod.whole_gpu_containers if (pod.uid, c) not in served])
    return list({each.container in each.pod.gpu_containers: each for each in found}.values())


def _pending(pods: Iterable[Pod], listed: Listed, unserved_of: Callable[[Pod], list[str]]) -> list[PendingContainer]:
    waiting = [
        PendingContainer(pod, unserved[0])
        for pod in pods
        if pod.key in listed and not pod.finished
        if (unserved := unserved_of(pod))
    ]
    # A pod that has started is admitted again only for what kubelet has no record of.
    return [candidate for candidate in waiting if not candidate.pod.started] or waiting

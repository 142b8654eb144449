"""Counts the replicas that a namespace's caps leave room for."""

from collections.abc import Iterable, Sequence

from allocator.query.host import has_host_room
from allocator.scheduling.placer import Placer, Unfinished
from allocator.state.info import PodInfo
from allocator.state.snapshot import Snapshot
from gpuslice.core.quota import Granted

# A preview shares the event loop with real admissions, and each placement weighs every node.
_MOST_PLACEMENTS = 200
_MOST_NODES_WEIGHED = 100_000


def count_alike(
    pod: PodInfo, each: Granted, snapshot: Snapshot, wanted: int, replaced: Sequence[PodInfo | None]
) -> int:
    """For replicas that are granted `each` wherever they go. It takes their quota in the snapshot, and no room."""
    fitting = 0
    while fitting < wanted:
        allowed = (use.left // amount for use in snapshot.quota_uses(pod) if (amount := each.of(use.cap.capped)))
        if not (more := min((wanted - fitting, *allowed))):
            break
        snapshot.count(pod, each, more)
        _remove(snapshot, replaced[fitting : fitting + more])
        fitting += more
    return fitting


def count_by_placing(
    pod: PodInfo, placer: Placer, snapshot: Snapshot, nodes: list[str], wanted: int, replaced: Sequence[PodInfo | None]
) -> tuple[int, bool]:
    """For replicas whose grants depend on the cards that the policy picks. Also says whether it was cut short."""
    roomy = {node for node in nodes if has_host_room(pod.demand, node, snapshot)}
    for fitting in range(wanted):
        if fitting > min(_MOST_PLACEMENTS, _MOST_NODES_WEIGHED // len(nodes)):
            return fitting, True
        try:
            placement = placer.best(snapshot.within_quota(pod), roomy, snapshot)
        except Unfinished:
            return max(1, fitting), True
        if placement is None:
            return fitting, False
        snapshot.place(pod, placement.node, placement.assignment)
        for node in (placement.node, *_remove(snapshot, replaced[fitting : fitting + 1])):
            roomy.discard(node)
            if node in nodes and has_host_room(pod.demand, node, snapshot):
                roomy.add(node)
    return wanted, False


def _remove(snapshot: Snapshot, pods: Iterable[PodInfo | None]) -> list[str]:
    """Frees what the pods hold, and returns their nodes."""
    known = [pod for pod in pods if pod]
    for pod in known:
        snapshot.remove_pods(pod.node, [pod])
    return [pod.node for pod in known]

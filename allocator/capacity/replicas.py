"""The pods that a trial places: those that wait, those that a drain brings back, and those of manifests."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from allocator.gangs.planning import Member, hardest_first
from allocator.moving.movable import belongs_to_node
from allocator.state.gangs import Waiting, waiting_member
from allocator.state.ledger import Ledger
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.objects import Pod
from gpuslice.core.pods import controller_of


@dataclass(frozen=True, slots=True, eq=False)
class Replicas:
    """Like pods that have no node."""

    member: Waiting
    count: int = 1
    # The only node that they may use, as for a DaemonSet's pod.
    node: str = ""
    # What each adds under Kubernetes' own quotas. Empty for a pod that is counted already.
    usage: Mapping[str, int] = field(default_factory=dict)
    # By UID: as each is placed, the next of these goes. An empty one stands for no pod.
    replaces: Sequence[str] = ()
    # By UID: these go once all are placed.
    outdated: Sequence[str] = ()


class Template(NamedTuple):
    """What applying a manifest does to the pods of one of its templates."""

    # One such pod.
    example: Replicas
    new: Sequence[Replicas] = ()
    # By UID: the pods that stay as they are, placed or not, and those that go whether or not a new one runs.
    kept: Sequence[str] = ()
    leaving: Sequence[str] = ()

    @property
    def wanted(self) -> int:
        return len(self.kept) + sum(each.count for each in self.new)


def waiting_pods(ledger: Ledger, pods: Iterable[Pod]) -> list[Replicas]:
    """The GPU pods that our scheduler would place if there were room, by priority and then the oldest first."""
    unbound = (pod for pod in pods if not pod["spec"].get("nodeName") and "deletionTimestamp" not in pod["metadata"])
    members = [each for pod in unbound if (each := _read(pod, ledger)) and each.ours and not each.gated]
    return [Replicas(each) for each in sorted(members, key=lambda m: (-m.pod.priority, m.pod.created, m.pod.key))]


def replacements(ledger: Ledger, pods: Mapping[str, Pod], nodes: Collection[str]) -> list[Replicas]:
    """The GPU pods that controllers would create if the nodes were drained, each under its forerunner's UID.

    A drain evicts in no set order. The smallest come first here, since that order leaves out the most.
    """
    tenants = (pod for node in nodes for pod in ledger.nodes[node].tenants.values() if pod.grants)
    evicted = (pods[pod.uid] for pod in sorted(tenants, key=lambda pod: pod.key) if pod.uid in pods)
    read = (_read(pod, ledger) for pod in evicted if is_evicted(pod) and controller_of(pod))
    members = {each.pod.uid: each for each in read if each and each.pod.demand.request}
    order = hardest_first([Member(each.pod, frozenset()) for each in members.values()])
    return [Replicas(members[each.pod.uid]) for each in reversed(order)]


def is_evicted(pod: Pod) -> bool:
    """Whether a drain evicts this pod of its node."""
    return not belongs_to_node(pod) and "deletionTimestamp" not in pod["metadata"]


def _read(pod: Pod, ledger: Ledger) -> Waiting | None:
    try:
        with confined("the pod"):
            return waiting_member(pod, ledger.settings)
    except GpusliceError:
        return None

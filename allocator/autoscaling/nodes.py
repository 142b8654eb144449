"""Tells a pool's nodes apart: starting, ready and empty, or leaving."""

from allocator.state.info import CORDON
from allocator.state.node_state import NodeState
from allocator.state.predicates import HARD_EFFECTS, untolerated
from gpuslice.core.settings.pools import Pool

_LEAVING = (CORDON, "ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")


def is_empty(node: NodeState) -> bool:
    """Whether no pod holds a card there, or has one reserved."""
    return not any(pod.grants or pod.unaccounted for pod in node.tenants.values())


def admits_placeholder(node: NodeState, pool: Pool) -> bool:
    """Whether the pool's placeholders select the node and tolerate its taints."""
    spec = {"tolerations": pool.pod_tolerations}
    return pool.selects(node.info.labels) and not any(untolerated(spec, node.info.taints, HARD_EFFECTS))


def is_ready(node: NodeState, pool: Pool) -> bool:
    """Whether the node has listed its cards and takes the pods that the pool is for."""
    return bool(node.info.cards) and not node.why_closed() and admits_placeholder(node, pool)


def is_starting(node: NodeState, pool: Pool, now: float) -> bool:
    """Whether the node is new and not ready yet. Once it is older than the pool's deadline, it is given up on."""
    is_new = now - node.info.created < pool.provision_seconds
    is_leaving = any(taint.key in _LEAVING for taint in node.info.taints)
    return is_new and not is_leaving and is_empty(node) and not (is_ready(node, pool) and _is_complete(node, pool))


def _is_complete(node: NodeState, pool: Pool) -> bool:
    """Whether the node has the declared labels and resources. Other agents may add those after the cards are listed."""
    info = node.info
    return pool.labels.keys() <= info.labels.keys() and all(info.resources.get(name) for name in pool.resources)

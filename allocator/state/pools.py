"""Pools: which one a real node is in, and imaginary, empty nodes to give to `Snapshot.add_node`."""

from collections.abc import Iterable, Mapping

from allocator.state.backend import Offer
from allocator.state.demand import PODS
from allocator.state.info import NodeInfo, Taint
from allocator.state.node_state import NodeState
from allocator.state.predicates import HARD_EFFECTS
from gpuslice.core import names
from gpuslice.core.inventory import Card, Inventory
from gpuslice.core.other_plugins import dialect_of
from gpuslice.core.quantity import scaled
from gpuslice.core.settings.dialects import Preset, Role
from gpuslice.core.settings.install import Settings
from gpuslice.core.settings.pools import HOSTNAME, Pool

# More of a resource than any pod asks for.
PLENTY = 2**62
# kubelet's default limit on pods. A disk is taken to be large enough unless its size is given.
_USUAL_RESOURCES = {PODS: 110, "ephemeral-storage": PLENTY}
# The resource for which kubelet calls each other system's device plugin.
_TRIGGERS: dict[Preset, Role] = {
    "hami": "count",
    "aliyun": "memory",
    "tencent": "cores",
    "volcano": "memory",
    "volcano-vgpu": "count",
}
# Kubernetes, autoscalers and node agents set these while a node starts, ails or leaves. No pod should tolerate them.
PASSING_TAINTS = (
    *("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node.cilium.io/", "karpenter.sh/"),
    *("ToBeDeletedByClusterAutoscaler", "startup-taint.cluster-autoscaler.", "status-taint.cluster-autoscaler."),
)


def pool_of(node: NodeInfo, settings: Settings) -> Pool | None:
    """The first pool that selects the node, whether or not the node has listed its cards yet."""
    return next((pool for pool in settings.pools if pool.selects(node.labels)), None)


def nodes_by_pool(nodes: Iterable[NodeState], settings: Settings) -> dict[str, list[NodeState]]:
    """The nodes of each declared pool, by the pool's name."""
    members: dict[str, list[NodeState]] = {pool.name: [] for pool in settings.pools}
    for node in nodes if members else ():
        if pool := pool_of(node.info, settings):
            members[pool.name].append(node)
    return members


def pool_node(pool: Pool, settings: Settings, number: int = 1) -> NodeState:
    """A node that the pool could add. Its name, such as `new a100 node 1`, is one that no real node can have."""
    return imaginary_node(
        f"new {pool.name} node {number}",
        settings,
        gpus=pool.gpus,
        memory_mib=pool.memory_mib,
        model=pool.model,
        cpu_milli=pool.cpu_milli,
        memory_bytes=pool.memory_bytes,
        resources={name: scaled(amount) for name, amount in pool.resources.items()},
        labels=pool.labels | pool.node_selector,
        taints=taints_of(pool),
    )


def taints_of(pool: Pool) -> tuple[Taint, ...]:
    """The lasting taints that the pool's tolerations stand for."""
    lasting = (each for each in pool.tolerations if not each.key.startswith(PASSING_TAINTS))
    return tuple(dict.fromkeys(Taint(each.key, each.value, each.effect or "NoSchedule") for each in lasting))


def lasting_taints(node: NodeInfo) -> tuple[Taint, ...]:
    """The taints that set the node aside for certain pods."""
    return tuple(sorted(t for t in node.taints if t.effect in HARD_EFFECTS and not t.key.startswith(PASSING_TAINTS)))


def imaginary_node(
    name: str,
    settings: Settings,
    *,
    gpus: int,
    memory_mib: int,
    model: str = "unknown model",
    cpu_milli: int = PLENTY,
    memory_bytes: int = PLENTY,
    resources: Mapping[str, int] | None = None,
    labels: Mapping[str, str] | None = None,
    taints: tuple[Taint, ...] = (),
) -> NodeState:
    """An empty, ready node with `gpus` equal cards. Headroom and `maxPodsPerGpu` apply as on a real one."""
    trigger = _trigger(settings)
    cards = tuple(Card(f"{name} card {index}", index, model, memory_mib) for index in range(gpus))
    node = NodeState(name, settings)
    node.info = NodeInfo(
        name,
        uid=name,
        offer=Offer(Inventory(cards), trigger),
        cpu_milli=cpu_milli,
        memory_bytes=memory_bytes,
        resources={**_USUAL_RESOURCES, trigger: PLENTY, **(resources or {})},
        labels={"kubernetes.io/os": "linux", **(labels or {}), HOSTNAME: name},
        taints=taints,
    )
    return node


def _trigger(settings: Settings) -> str:
    if settings.device_plugin == "gpuslice" or settings.moving_to_own_plugin:
        return names.SLOT
    return dialect_of(settings.device_plugin, settings).resources[_TRIGGERS[settings.device_plugin]]

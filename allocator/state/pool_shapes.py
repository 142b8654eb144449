"""Compares a pool as it is declared with the nodes that it really has."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from allocator.state.info import NodeInfo
from allocator.state.node_state import NodeState
from allocator.state.pools import lasting_taints, nodes_by_pool, pool_node, taints_of
from allocator.state.predicates import HARD_EFFECTS, untolerated
from gpuslice.core.quantity import MIB, scaled
from gpuslice.core.settings.install import Settings
from gpuslice.core.settings.pools import Pool


class Expandable(NamedTuple):
    """A pool as far as it can be counted on."""

    # From `as_observed`.
    pool: Pool
    # How many more nodes with cards it can have. Those that have joined and list no card yet are among them.
    spare: int
    # One such node.
    example: NodeState


def expandable_pools(nodes: Mapping[str, NodeState], settings: Settings) -> list[Expandable]:
    """Every declared pool, in order."""
    members, found = nodes_by_pool(nodes.values(), settings), []
    for declared in settings.pools:
        ready = [node.info for node in members[declared.name] if node.info.cards]
        pool = as_observed(declared, ready)
        found.append(Expandable(pool, max(0, pool.max_nodes - len(ready)), pool_node(pool, settings)))
    return found


def as_observed(pool: Pool, nodes: Iterable[NodeInfo]) -> Pool:
    """The pool without what none of its nodes with cards bears out.

    Otherwise a pod that fits only the declared shape would be promised a node that it cannot use.
    """
    if not (ready := [node for node in nodes if node.cards]):
        return pool
    models = {card.model for node in ready for card in node.cards}
    resources = {
        name: str(min(scaled(amount), max(node.resources.get(name, 0) for node in ready)))
        for name, amount in pool.resources.items()
    }
    observed = {
        "gpus": min(pool.gpus, max(len(node.cards) for node in ready)),
        "memory_mib": min(pool.memory_mib, max(card.memory_mib for node in ready for card in node.cards)),
        "model": pool.model if pool.model in models else min(models),
        "cpu": f"{min(pool.cpu_milli, max(node.cpu_milli for node in ready))}m",
        "memory": str(min(pool.memory_bytes, max(node.memory_bytes for node in ready))),
        "resources": resources,
        "labels": {k: v for k, v in pool.labels.items() if any(node.labels.get(k) == v for node in ready)},
    }
    return pool.model_copy(update=observed)


class Difference(NamedTuple):
    # The pool's key in the settings.
    key: str
    declared: str
    found: str

    def __str__(self) -> str:
        return f"{self.key} says {self.declared}, and the node has {self.found}"


def differences(pool: Pool, node: NodeInfo) -> list[Difference]:
    """How a node of the pool is not as declared. Empty until it lists its cards.

    More CPU, memory or the like is no difference, since DaemonSets take their part of it.
    """
    return [*_in_cards(pool, node), *_in_host(pool, node), *_in_metadata(pool, node)] if node.cards else []


def _in_cards(pool: Pool, node: NodeInfo) -> Iterator[Difference]:
    for key, declared, found in (
        ("gpus", pool.gpus, {len(node.cards)}),
        ("model", pool.model, {card.model for card in node.cards}),
        ("memoryMiB", pool.memory_mib, {card.memory_mib for card in node.cards}),
    ):
        if found != {declared}:
            yield Difference(key, str(declared), " and ".join(sorted(map(str, found))))


def _in_host(pool: Pool, node: NodeInfo) -> Iterator[Difference]:
    if node.cpu_milli < pool.cpu_milli:
        yield Difference("cpu", pool.cpu, f"{node.cpu_milli}m")
    if node.memory_bytes < pool.memory_bytes:
        yield Difference("memory", pool.memory, f"{node.memory_bytes // MIB}Mi")
    for name, amount in pool.resources.items():
        if (found := node.resources.get(name, 0)) < scaled(amount):
            yield Difference("resources", f"{name}: {amount}", str(found))


def _in_metadata(pool: Pool, node: NodeInfo) -> Iterator[Difference]:
    for key, value in pool.labels.items():
        if (found := node.labels.get(key)) != value:
            yield Difference("labels", f"{key}: {value}", "no such label" if found is None else f"{key}: {found}")
    for taint in untolerated({"tolerations": pool.pod_tolerations}, lasting_taints(node), HARD_EFFECTS):
        written = f"{taint.key}={taint.value}" if taint.value else taint.key
        yield Difference("tolerations", "nothing that matches", f"the taint {written}:{taint.effect}")
    for key in sorted({taint.key for taint in taints_of(pool)} - {taint.key for taint in node.taints}):
        yield Difference("tolerations", key, "no such taint")

"""Which taints keep a pod off every card."""

from collections.abc import Callable, Iterable, Mapping

from allocator.state.info import NodeInfo, Taint
from allocator.state.pools import lasting_taints
from allocator.state.predicates import HARD_EFFECTS, is_selected, untolerated
from gpuslice.core.rawjson import Json


def by_lasting_taints(nodes: Iterable[NodeInfo]) -> dict[tuple[Taint, ...], list[NodeInfo]]:
    """Groups nodes by the taints that set them aside for certain pods."""
    pools: dict[tuple[Taint, ...], list[NodeInfo]] = {}
    for node in nodes:
        pools.setdefault(lasting_taints(node), []).append(node)
    return pools


def fewest_to_tolerate(
    spec: Json, pools: Mapping[tuple[Taint, ...], list[NodeInfo]], could_hold: Callable[[NodeInfo], bool]
) -> tuple[Taint, ...]:
    """The fewest taints that bar the pod from a node that suits it. Empty if such a node is open, or none exists."""
    barred = [(tuple(untolerated(spec, taints, HARD_EFFECTS)), nodes) for taints, nodes in pools.items()]
    # The pool that most nodes are in is the least likely to be another team's own.
    barred.sort(key=lambda pool: (len(pool[0]), -len(pool[1]), pool[0]))
    return next((taints for taints, nodes in barred if any(is_selected(spec, n) and could_hold(n) for n in nodes)), ())

"""Words what a waiting pod is told about the pools."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from allocator.autoscaling.packing import Outcome
from allocator.autoscaling.planner import GrowthPlanner
from gpuslice.core import names
from gpuslice.core.errors import counted, listed
from gpuslice.core.gang import Gang
from gpuslice.core.settings.pools import Pool


class Notice(NamedTuple):
    # Of an Event. The message has no live numbers, since each new wording is a new Event.
    reason: str
    message: str


def notice_of(
    key: Hashable,
    outcome: Outcome,
    pools: Mapping[str, Pool],
    refusals: Mapping[str, str],
    planner: GrowthPlanner,
    now: float,
    priority: int,
) -> Notice | None:
    """None for a want that has room, or waits for quota. `refusals` says, by pool, why a placeholder was not made."""
    whom = f"gang {key}" if isinstance(key, Gang) else "this pod"
    if refused := next((pool for pool, _ in outcome.new if pool in refusals), None):
        cause = f"its placeholder cannot be created; ask an administrator to correct this: {refusals[refused]}"
        return Notice(names.NODE_NOT_REQUESTED, f"pool {refused} is not asked for a node, because {cause}")
    if outcome.new:
        nodes = listed([f"{counted(count, 'new node')} of pool {pool}" for pool, count in outcome.new])
        return Notice(names.NODE_REQUESTED, f"{whom} waits for {nodes}, which the autoscaler has been asked for")
    if outcome.nodes or outcome.over_quota:
        return None

    def why_not(pool: Pool) -> str:
        if node := planner.useless_node(key, pool.name):
            return (
                f"pool {pool.name} added {node}, which {whom} could not use; compare the pool's settings with that "
                "node, or correct what `gpuslice explain` names, and create the pod again"
            )
        if planner.is_resting(pool.name, now):
            return (
                f"pool {pool.name} gave no ready node within its provisionSeconds of {pool.provision_seconds}, and "
                "is asked again later; check the autoscaler, and the device plugin on any new node"
            )
        return f"pool {pool.name} would pass its maxNodes of {pool.max_nodes}; wait for room, or raise that"

    causes = ". Also, ".join(why_not(pools[name]) for name in outcome.held_back_by)
    if not causes and (higher := [name for name, pool in pools.items() if priority < pool.min_priority]):
        causes = f"its priority of {priority} is below the minPriority of pool {listed(higher)}; raise it, or wait"
    causes = causes or "no pool's nodes suit its request, node selector, affinity and tolerations"
    return Notice(names.NODE_NOT_REQUESTED, f"no node is asked for {whom}: {causes}")

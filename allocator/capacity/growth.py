"""How many nodes the declared pools would add for the pods that a trial has left without a place."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from allocator.autoscaling.nodes import is_starting
from allocator.autoscaling.packing import Packing, Supply, Want
from allocator.capacity.replicas import Replicas
from allocator.capacity.trial import Trial
from allocator.state.pools import nodes_by_pool, pool_node

# Packing one takes a millisecond or more.
_MOST_WANTS = 4000


class Growth(NamedTuple):
    # Both by pool.
    nodes: Counter[str]
    for_waiting: Counter[str]
    is_cut_short: bool


def grow(trial: Trial, queue: Sequence[Replicas], waiting: int, now: float) -> Growth:
    """Adds pool nodes to the trial until the queue is placed, or more would not help. Its first `waiting` exist now."""
    settings, added, for_waiting = trial.ledger.settings, Counter[str](), Counter[str]()
    staying = nodes_by_pool((node for name, node in trial.ledger.nodes.items() if name not in trial.drained), settings)
    # A node that is still starting offers no card, so it is among those to come.
    most = {p: p.max_nodes - sum(not is_starting(node, p, now) for node in staying[p.name]) for p in settings.pools}
    asked, lacking = 0, None
    while settings.pools and lacking != (lacking := sum(map(trial.lacking, queue))) and lacking:
        supplies = [Supply(p, max(0, most[p] - added[p.name])) for p in settings.pools]
        packing = Packing(trial.ledger, trial.placer, trial.snapshot, supplies)
        for position, wants in enumerate(_wants(trial, queue)):
            for want in wants:
                if (asked := asked + 1) > _MOST_WANTS or not ((outcome := packing.add(want)).nodes or outcome.new):
                    break
            if position + 1 == waiting and not added:
                for_waiting = Counter(packing.missing)
        for pool in settings.pools:
            for _ in range(packing.missing[pool.name]):
                added[pool.name] += 1
                # Packing numbers its own nodes from 1.
                trial.add_node(pool_node(pool, settings, -added[pool.name]))
        trial.run(queue)
    return Growth(added, for_waiting, asked > _MOST_WANTS)


def _wants(trial: Trial, queue: Sequence[Replicas]) -> Iterator[Iterator[Want]]:
    """For each entry of the queue, what more nodes could place."""
    gangs = dict(trial.unstarted)
    for each in queue:
        pod, pods = each.member.pod, 0
        if pod.gang and (need := gangs.pop(pod.gang, None)):
            yield iter([Want(need.ready, need.together)])
            continue
        if pod.demand.request and not each.node and each not in trial.held_up:
            left = trial.native.left(pod, each.usage)
            # A rollout's next pod may be all that it takes to free room for the rest.
            pods = min(trial.lacking(each), 1 if each.replaces else each.count, left.pods if left else each.count)
        yield repeat(Want([each.member]), pods)

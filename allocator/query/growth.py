"""How many new nodes of which pools the pods of a preview would wait for."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain

import orjson

from allocator.autoscaling.packing import Packing, Supply, Want
from allocator.gangs.members import MemberNodes
from allocator.gangs.planning import Member, plan_gang
from allocator.query.host import has_host_room
from allocator.query.preview import Count, after_turnover, count_replicas, why_unplaced
from allocator.scheduling.placer import Placement, Placer, Unfinished
from allocator.state.demand import Demand
from allocator.state.fit import fits
from allocator.state.gangs import Waiting
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.node_state import NodeState
from allocator.state.pool_shapes import Expandable
from allocator.state.pools import pool_node, pool_of
from allocator.state.predicates import exclusions, why_excluded
from allocator.state.snapshot import Snapshot
from gpuslice.core.cluster_view import Turnover
from gpuslice.core.growth import Growth
from gpuslice.core.rawjson import Json

# A preview shares the event loop with real admissions.
_MOST_NEW_NODES = 256
_MOST_PACKED = 128
_MOST_POOLS_NAMED = 3


def growth_for_replicas(
    ledger: Ledger,
    placer: Placer,
    pools: Sequence[Expandable],
    spec: Json,
    pod: PodInfo,
    replicas: int,
    fitting: int,
    turnover: Turnover,
) -> Growth:
    """For replicas of which only `fitting` have room now."""
    excluded = exclusions(spec, [node.info for node in ledger.nodes.values() if node.info.cards])
    allowed = [name for name, reason in excluded.items() if not reason]
    snapshot = after_turnover(turnover, ledger, ledger.nodes)
    if ledger.saved.pods.keys().isdisjoint(turnover.waiting):
        snapshot = ledger.open_to(pod, snapshot)
    refusals = _refusals(ledger, pools, spec, pod)

    # `Packing` takes pods one at a time, which is too slow for admission. Like pods come to the same nodes this way.
    # 1. Take of each pool as many nodes as the other replicas could fill. The smallest pool goes first.
    new: list[tuple[str, NodeState]] = []
    rest, is_cut_short = replicas - fitting, False
    suited = (each for each in pools if each.pool.name not in refusals)
    for each in sorted(suited, key=lambda each: each.pool.gpus * each.pool.memory_mib):
        on_one = _count_on_one(ledger, placer, each.example, pod, rest) if rest > 0 else 1
        needed = min(each.spare, max(0, -(-rest // on_one)))
        taken = min(needed, _MOST_NEW_NODES - len(new))
        new += [(each.pool.name, pool_node(each.pool, ledger.settings, n + 1)) for n in range(taken)]
        rest, is_cut_short = rest - needed * on_one, is_cut_short or taken < needed
    if not new:
        return Growth({}, fitting, _why_no_more(pools, refusals))
    snapshot.add_nodes(node for _, node in new)
    names = [node.info.name for _, node in new]
    snapshot = snapshot.fork(placer.rooms_seen_by(pod.demand, allowed + names, snapshot))
    if not fitting and not any(fits(snapshot.within_quota(pod), snapshot.room(name)) for name in names):
        return Growth({}, 0, *why_unplaced(ledger, pod, snapshot, dict.fromkeys(names, "")))

    # 2. Fewer may do: a quota can stop the replicas first, and in a rollout they take the places of old ones.
    replaced = [ledger.bound.get(uid) for uid in turnover.replaced]

    @cache
    def count(nodes: int) -> Count:
        return count_replicas(placer, pod, snapshot.fork(), allowed + names[:nodes], replicas, replaced)

    most = count(len(new))
    fewest = _fewest(len(new), lambda nodes: count(nodes).fitting >= most.fitting) if most.fitting > fitting else 0
    nodes = Counter(pool for pool, _ in new[:fewest])
    if most.over_quota:
        return Growth(nodes, most.fitting, most.reason, most.over_quota)
    if most.fitting >= replicas or most.at_least or is_cut_short:
        return Growth(nodes or {new[0][0]: 1}, most.fitting, at_least=most.fitting < replicas)
    return Growth(nodes, most.fitting, _why_no_more(pools, refusals))


def growth_for_gang(
    ledger: Ledger, placer: Placer, pools: Sequence[Expandable], members: Sequence[Waiting], needed: int, free: Snapshot
) -> Growth:
    """For a gang that does not fit `free`, by the packing that decides on placeholders."""
    if needed > _MOST_PACKED:
        return _roughly(ledger, placer, pools, members, needed, free)

    def fitting(demand: Demand) -> list[Placement]:
        try:
            return placer.fitting(demand, ledger.rooms, free)
        except Unfinished:
            return []

    supplies = [Supply(each.pool, each.spare) for each in pools]
    # It plans the gang many times, so it is spared the nodes that take no member.
    roomy = {each.node for demand in {each.pod.demand for each in members} for each in fitting(demand)}
    outcome = Packing(ledger, placer, free, supplies).add(Want(members, needed, frozenset(ledger.rooms.keys() - roomy)))
    if outcome.new:
        return Growth(dict(outcome.new), needed)
    if outcome.over_quota:
        return Growth({}, 0, "its namespace's quota would stop it")
    if limited := [each for each in pools if each.pool.name in outcome.held_back_by]:
        return Growth({}, 0, "; ".join(map(_why_limited, limited[:_MOST_POOLS_NAMED])))
    kinds = {(each.pod.demand, orjson.dumps(each.spec)): each for each in members}.values()
    for refusals in (_refusals(ledger, pools, each.spec, each.pod) for each in kinds):
        if len(refusals) == len(pools):
            return Growth({}, 0, _why_no_more(pools, refusals))
    return Growth({}, 0, "the labels that pools declare do not let its members meet their affinity")


def _roughly(
    ledger: Ledger, placer: Placer, pools: Sequence[Expandable], members: Sequence[Waiting], needed: int, free: Snapshot
) -> Growth:
    """By one plan, with no search for the fewest nodes."""
    plan = plan_gang(*at_max_nodes(ledger, pools, members, free), placer, needed, by_policy=0)
    if not plan.fits:
        return Growth({}, 0, "it would not fit with every pool at its maxNodes")
    new = map(plan.snapshot.node, sorted({each.node for each in plan.placed} - ledger.nodes.keys()))
    return Growth(Counter(p.name for node in new if (p := pool_of(node, ledger.settings))), needed, is_rough=True)


def at_max_nodes(
    ledger: Ledger, pools: Sequence[Expandable], waiting: Sequence[Waiting], snapshot: Snapshot
) -> tuple[list[Member], Snapshot]:
    """A gang's members and the cluster, with every node that pools could add for them."""
    members, specs = MemberNodes(ledger).members(waiting, {}), [each.spec for each in waiting]
    new = [
        [pool_node(pool, ledger.settings, n + 1) for n in range(min(spare, len(members)))] for pool, spare, _ in pools
    ]
    grown, widened = snapshot.fork(), {}
    grown.add_nodes(chain(*new))
    for kind, (member, spec) in {each.kind: (each, spec) for each, spec in zip(members, specs, strict=True)}.items():
        allowed = (nodes for nodes in new if nodes and not why_excluded(spec, nodes[0].info))
        widened[kind] = member.nodes | {node.info.name for node in chain(*allowed)}
    return [member._replace(nodes=widened[member.kind]) for member in members], grown


def _why_limited(each: Expandable) -> str:
    limit = f"its maxNodes of {each.pool.max_nodes}"
    return f"pool {each.pool.name} {'would have to exceed' if each.spare else 'is at'} {limit}"


def _refusals(ledger: Ledger, pools: Sequence[Expandable], spec: Json, pod: PodInfo) -> dict[str, str]:
    """By pool, why a new node would not take the pod. Quota is left aside."""
    snapshot, refusals = ledger.snapshot(), {}
    snapshot.add_nodes(each.example for each in pools)
    for pool, _, example in pools:
        name, demand = example.info.name, pod.demand
        room = snapshot.room_seen_by(demand, name)
        if why := why_excluded(spec, example.info):
            refusals[pool.name] = f"a new node of pool {pool.name} {why}"
        elif not (has_host_room(demand, name, snapshot) and fits(demand, room)):
            refusals[pool.name] = f"a new node of pool {pool.name} would not hold it"
        elif pod.priority < pool.min_priority:
            refusals[pool.name] = f"its priority is below pool {pool.name}'s minPriority of {pool.min_priority}"
    return refusals


def _why_no_more(pools: Sequence[Expandable], refusals: dict[str, str]) -> str:
    suited = [pool for pool, *_ in pools if pool.name not in refusals]
    full = [f"pool {pool.name} is at its maxNodes of {pool.max_nodes}" for pool in suited]
    return "; ".join((full or [*refusals.values()])[:_MOST_POOLS_NAMED])


def _count_on_one(ledger: Ledger, placer: Placer, node: NodeState, pod: PodInfo, wanted: int) -> int:
    snapshot = ledger.snapshot()
    snapshot.add_node(node)
    uncapped = PodInfo("", "", "", "", pod.demand)
    return max(1, count_replicas(placer, uncapped, snapshot, [node.info.name], wanted, ()).fitting)


def _fewest(most: int, is_enough: Callable[[int], bool]) -> int:
    """The least positive number that is enough, given that `most` is. It usually is the least, and each try is dear."""
    if most == 1 or not is_enough(most - 1):
        return most
    return 1 + bisect_left(range(1, most - 1), True, key=is_enough)

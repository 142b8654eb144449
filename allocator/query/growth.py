"""How many new nodes of which pools the pods of a preview would wait for."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

from allocator.gangs.planning import Member, plan_gang
from allocator.query.host import has_host_room
from allocator.query.preview import Count, after_turnover, count_replicas, why_unplaced
from allocator.scheduling.over_quota import quota_verdict
from allocator.scheduling.placer import Placer
from allocator.state.fit import fits
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.node_state import NodeState
from allocator.state.pool_shapes import Expandable
from allocator.state.pools import pool_node
from allocator.state.predicates import exclusions, why_excluded
from allocator.state.snapshot import Snapshot
from gpuslice.core.cluster_view import Turnover
from gpuslice.core.growth import Growth
from gpuslice.core.rawjson import Json

# A preview shares the event loop with real admissions.
_MOST_NEW_NODES = 256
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

    # 1. Take of each pool as many nodes as the other replicas could fill. Scale-up also starts with the smallest.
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


class GangGrowth:
    """A gang's members, and every node that pools could add for them."""

    def __init__(
        self, ledger: Ledger, pools: Sequence[Expandable], members: Sequence[Member], specs: Sequence[Json], needed: int
    ) -> None:
        self._pools, self._needed, self._members = pools, needed, members
        kinds = {member.kind: (spec, member.pod) for member, spec in zip(members, specs, strict=True)}
        self._refusals = {kind: _refusals(ledger, pools, *each) for kind, each in kinds.items()}
        self._new = {
            pool.name: [pool_node(pool, ledger.settings, n + 1) for n in range(min(spare, needed))]
            for pool, spare, _ in pools
            if any(pool.name not in refusals for refusals in self._refusals.values())
        }

    def at_most(self, snapshot: Snapshot) -> tuple[list[Member], Snapshot]:
        """The members and the cluster with every pool at its `maxNodes`."""
        grown = snapshot.fork()
        grown.add_nodes(node for nodes in self._new.values() for node in nodes)
        return self._with({pool: len(nodes) for pool, nodes in self._new.items()}), grown

    def growth(self, snapshot: Snapshot, placer: Placer) -> Growth:
        """For a gang that does not fit `snapshot`. It gets all the nodes that it needs, or none."""
        members, grown = self.at_most(snapshot)
        plan = plan_gang(members, grown, placer, self._needed, by_policy=0)
        if plan.stuck:
            return self._why_not(plan.stuck, len(plan.placed), plan.snapshot)
        used = {each.node for each in plan.placed}
        counts = {pool: sum(node.info.name in used for node in nodes) for pool, nodes in self._new.items()}
        # The last pool is the least preferred, so it is the first to give nodes up.
        for pool in reversed(self._new):

            def is_enough(nodes: int, pool: str = pool) -> bool:
                fewer = self._with(counts | {pool: nodes})
                return plan_gang(fewer, grown, placer, self._needed, by_policy=0).fits

            counts[pool] = _fewest(counts[pool], is_enough, 0)
        return Growth({pool: nodes for pool, nodes in counts.items() if nodes}, self._needed)

    def _why_not(self, stuck: Member, placed: int, snapshot: Snapshot) -> Growth:
        refusals = self._refusals[next(member.kind for member in self._members if member.pod == stuck.pod)]
        suited = [each for each in self._pools if each.pool.name not in refusals]
        rooms = {each.example.room().shared() for each in suited}
        if verdict := quota_verdict(stuck.pod.demand, snapshot.quota_uses(stuck.pod), rooms):
            return Growth({}, placed, str(verdict.over), verdict.over)
        if any(each.spare >= self._needed for each in suited):
            return Growth({}, placed, "the members' affinity or spread rules out the labels that pools declare")
        why = _why_no_more(self._pools, refusals)
        return Growth({}, placed, f"only {placed} would fit once {why}" if any(s.spare for s in suited) else why)

    def _with(self, counts: dict[str, int]) -> list[Member]:
        """The members, each allowed on as many new nodes of the pools that would take it."""

        @cache
        def nodes_of(member_nodes: frozenset[str], kind: object) -> frozenset[str]:
            open_pools = (pool for pool in counts if pool not in self._refusals[kind])
            return member_nodes | {node.info.name for pool in open_pools for node in self._new[pool][: counts[pool]]}

        return [member._replace(nodes=nodes_of(member.nodes, member.kind)) for member in self._members]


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


def _fewest(most: int, is_enough: Callable[[int], bool], least: int = 1) -> int:
    """The least number that is enough, given that `most` is. It usually is the least, and each try is dear."""
    if most <= least or not is_enough(most - 1):
        return most
    return least + bisect_left(range(least, most - 1), True, key=is_enough)

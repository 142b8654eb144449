"""Packs waiting pods and gangs onto free room and imaginary pool nodes, with the real placer. Nothing is reserved."""

from collections import Counter
from collections.abc import Collection, Generator, Hashable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias, TypeVar

import orjson

from allocator.gangs.peers import Domains, Rules, Term, rules_among
from allocator.gangs.planning import GangPlan, Member, plan_gang
from allocator.scheduling.placer import Placer, Unfinished
from allocator.state.demand import Demand
from allocator.state.fit import fits
from allocator.state.gangs import Waiting
from allocator.state.info import NodeInfo
from allocator.state.ledger import Ledger
from allocator.state.pools import pool_node
from allocator.state.predicates import exclusions, labels_match
from allocator.state.snapshot import Snapshot
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.settings.pools import Pool

# Of a gang's members. The search for the fewest nodes plans a gang several times.
_PLACED_BY_POLICY = 32
_MADE_AT_ONCE = 128

T = TypeVar("T")
# Work that pauses before each plan, so that admission can have the event loop, and returns its result at the end.
Steps: TypeAlias = Generator[None, None, T]
# Each member with the real nodes that it may use, and the pools.
_Members: TypeAlias = Sequence[tuple[Member, frozenset[str]]]


class Supply(NamedTuple):
    """The nodes that a pool can still give."""

    pool: Pool
    most: int
    # How many of those have been asked for, or are starting. Using them adds nothing to the bill.
    coming: int = 0


class Want(NamedTuple):
    """A pod, or the members of a gang."""

    members: Sequence[Waiting]
    # How many of them must be placed together.
    needed: int = 1
    # The real nodes and the pools that have proved to be of no use to it.
    avoided_nodes: frozenset[str] = frozenset()
    avoided_pools: frozenset[str] = frozenset()
    # For a member beyond its gang's size: the key of the gang, which must have a place first.
    follows: Hashable = None

    @property
    def priority(self) -> int:
        return min(each.pod.priority for each in self.members)


class Outcome(NamedTuple):
    """Where a want would go."""

    # Real nodes.
    nodes: frozenset[str] = frozenset()
    # The pools of the imaginary nodes that it would use, each with their number.
    new: tuple[tuple[str, int], ...] = ()
    # The pools that would hold it if their supply were not too small, or it did not avoid them.
    held_back_by: tuple[str, ...] = ()
    over_quota: bool = False

    @property
    def has_place(self) -> bool:
        return bool(self.nodes or self.new)


class Packing:
    """Takes wants one at a time, in the order in which they would be placed. `snapshot` is left as it is."""

    def __init__(self, ledger: Ledger, placer: Placer, snapshot: Snapshot, supplies: Sequence[Supply]) -> None:
        self._ledger, self._placer, self._start = ledger, placer, snapshot
        self.snapshot = snapshot.fork()
        self._supplies = {supply.pool.name: supply for supply in supplies}
        # By pool: how many imaginary nodes have been given pods.
        self.missing: Counter[str] = Counter()
        self._imaginary: dict[str, list[str]] = {name: [] for name in self._supplies}
        self._pool_of: dict[str, str] = {}
        self._real = [state.info for state in ledger.nodes.values() if state.info.cards]
        self._selected: dict[bytes, tuple[frozenset[str], frozenset[str]]] = {}
        self._repelling = cache(self._domains_with_tenants)
        # By namespace: where the pods that keep one another away have been put.
        self._domains: dict[str, Domains] = {}
        # Room only shrinks, so like wants need not be tried again: those with no real room, and those with none at all.
        self._need_new: set[object] = set()
        self._hopeless: dict[object, Outcome] = {}

    def add(self, want: Want) -> Outcome:
        """Places the want whole or not at all: on real nodes, else on imaginary ones, of which few are added."""
        steps = self.adding(want)
        try:
            while True:
                next(steps)
        except StopIteration as end:
            outcome: Outcome = end.value
            return outcome

    def adding(self, want: Want) -> Steps[Outcome]:
        """`add`, a little at a time."""
        members = self._members(want)
        kind = (*((member.kind, pools) for member, pools in members), want.needed, want.avoided_pools)
        if kind in self._hopeless:
            return self._hopeless[kind]
        if kind in self._need_new or not (plan := (yield from self._plan(members, want.needed, {}))).fits:
            self._need_new.add(kind)
            members = self._narrowed(members, want.needed)
            if (counts := (yield from self._cheapest(members, want))) is None:
                self._hopeless[kind] = yield from self._why_not(members, want.needed)
                return self._hopeless[kind]
            plan = yield from self._plan(members, want.needed, counts)
        return self._take(plan, {member.pod.uid: member.rules for member, _ in members})

    def misfits(self, want: Want, pool: str, nodes: Sequence[NodeInfo]) -> list[NodeInfo]:
        """The real nodes that some member could not have to itself, though an imaginary one of the pool takes it."""
        model, trial = pool_node(self._supplies[pool].pool, self._ledger.settings), self._start.fork()
        trial.add_node(model)
        for node in nodes:
            if tenants := [pod for pod in trial.tenants(node.name) if pod.grants]:
                trial.remove_pods(node.name, tenants)

        def runs_on(member: Member, name: str) -> bool:
            demand = member.pod.demand
            return trial.has_host_room(demand, name) and fits(demand, trial.room_seen_by(demand, name))

        kinds = {member.kind: member for member, pools in self._members(want) if pool in pools}.values()
        meant = [member for member in kinds if runs_on(member, model.info.name)]
        return [node for node in nodes if not all(node.name in m.nodes and runs_on(m, node.name) for m in meant)]

    def _members(self, want: Want) -> _Members:
        namespace = want.members[0].pod.namespace
        rules = rules_among([(each.spec, each.labels) for each in want.members], namespace)

        @cache
        def allowed(nodes: frozenset[str], own: Rules) -> frozenset[str]:
            for term in (term for term in own.avoids if term.topology_key):
                taken = self._repelling(namespace, term)
                nodes = frozenset(node for node in nodes if term.domain_of(self.snapshot.node(node)) not in taken)
            return nodes - want.avoided_nodes if want.avoided_nodes else nodes

        selected = (self._selected_by(each.spec) for each in want.members)
        too_low_for = {name for name, supply in self._supplies.items() if want.priority < supply.pool.min_priority}
        return [
            (Member(each.pod, allowed(nodes, own), own), pools - too_low_for)
            for each, own, (nodes, pools) in zip(want.members, rules, selected, strict=True)
        ]

    def _selected_by(self, spec: Json) -> tuple[frozenset[str], frozenset[str]]:
        """The real nodes and the pools that the pod's selectors and tolerations allow."""
        deciding = spec.get("nodeSelector"), mapping(spec, "affinity", "nodeAffinity"), spec.get("tolerations")
        if (key := orjson.dumps(deciding)) not in self._selected:
            models = [self.snapshot.node(self._nodes_of(pool, 1)[0]) for pool in self._supplies]
            allowed = {name for name, reason in exclusions(spec, [*self._real, *models]).items() if not reason}
            pools = frozenset(self._pool_of[node.name] for node in models if node.name in allowed)
            self._selected[key] = frozenset(allowed - self._pool_of.keys()), pools
        return self._selected[key]

    def _domains_with_tenants(self, namespace: str, term: Term) -> set[str | None]:
        """Where a GPU pod runs that this anti-affinity term keeps away from."""
        selector = orjson.loads(term.subject)
        matches = cache(lambda labels: labels_match(selector, orjson.loads(labels)))
        return {
            term.domain_of(node)
            for node in self._real
            if any(p.grants and p.namespace == namespace and matches(p.labels) for p in self._start.tenants(node.name))
        } - {None}

    def _nodes_of(self, pool: str, count: int) -> list[str]:
        """The names of the pool's first imaginary nodes, which are made as they are needed."""
        made, declared = self._imaginary[pool], self._supplies[pool].pool
        if nodes := [pool_node(declared, self._ledger.settings, n + 1) for n in range(len(made), count)]:
            self.snapshot.add_nodes(nodes)
            made += (node.info.name for node in nodes)
            self._pool_of |= {node.info.name: pool for node in nodes}
        return made[:count]

    def _plan(self, members: _Members, needed: int, counts: Mapping[str, int]) -> Steps[GangPlan]:
        """The plan on the real nodes, and on so many imaginary ones of each pool."""
        yield
        for pool, count in counts.items():
            while (made := len(self._imaginary[pool])) + _MADE_AT_ONCE < count:
                self._nodes_of(pool, made + _MADE_AT_ONCE)
                yield
        domains = self._domains.get(members[0][0].pod.namespace, Domains())

        @cache
        def nodes_for(real: frozenset[str], pools: frozenset[str], rules: Rules) -> frozenset[str]:
            nodes = real.union(*(self._nodes_of(pool, counts.get(pool, 0)) for pool in pools))
            return frozenset(n for n in nodes if domains.allow(rules, self.snapshot.node(n))) if any(rules) else nodes

        widened = [member._replace(nodes=nodes_for(member.nodes, pools, member.rules)) for member, pools in members]
        return plan_gang(widened, self.snapshot, self._placer, needed, _PLACED_BY_POLICY)

    def _narrowed(self, members: _Members, needed: int) -> _Members:
        """Without the real nodes that have no room, which every further plan would look at again."""

        @cache
        def with_room(demand: Demand, nodes: frozenset[str]) -> frozenset[str]:
            try:
                return frozenset(each.node for each in self._placer.fitting(demand, nodes, self.snapshot))
            except Unfinished:
                return nodes

        return [
            (member._replace(nodes=with_room(member.pod.demand, member.nodes) if needed > 1 else frozenset()), pools)
            for member, pools in members
        ]

    def _cheapest(self, members: _Members, want: Want) -> Steps[dict[str, int] | None]:
        """How many imaginary nodes of each pool the want is to be planned on. One pool grows, if one is enough."""
        in_use = {pool: count for pool, count in self.missing.items() if pool not in want.avoided_pools}
        if in_use and (yield from self._plan(members, want.needed, in_use)).fits:
            return in_use
        usable = frozenset[str]().union(*(pools for _, pools in members)) - want.avoided_pools
        most = {
            name: min(supply.most, self.missing[name] + want.needed)
            for name, supply in self._supplies.items()
            if name in usable and supply.most > self.missing[name]
        }
        options = []
        for pool, count in most.items():
            if found := (yield from self._fewest(members, want.needed, in_use, {pool: count})):
                options.append(found)
        if not options and len(most) > 1 and want.needed > 1:
            return (yield from self._fewest(members, want.needed, in_use, most))
        return min(options, key=self._cost, default=None)

    def _fewest(
        self, members: _Members, needed: int, in_use: Mapping[str, int], most: Mapping[str, int]
    ) -> Steps[dict[str, int] | None]:
        """Lowers each count of `most` for as long as the members fit, the dearest pool first."""
        counts = {**in_use, **most}
        if not (yield from self._plan(members, needed, counts)).fits:
            return None
        for pool in sorted(most, key=lambda name: self._cost({name: self.missing[name] + 1}))[::-1]:
            least = self.missing[pool] + (len(most) == 1)
            while least < counts[pool]:
                middle = (least + counts[pool]) // 2
                if (yield from self._plan(members, needed, {**counts, pool: middle})).fits:
                    counts[pool] = middle
                else:
                    least = middle + 1
        return counts

    def _cost(self, counts: Mapping[str, int]) -> tuple[int, int]:
        """The GPU memory of the nodes that have yet to be asked for, and then of all. No price is known."""
        unasked = total = 0
        for name, count in counts.items():
            pool, _, coming = self._supplies[name]
            unasked += max(0, count - max(coming, self.missing[name])) * pool.gpus * pool.memory_mib
            total += (count - self.missing[name]) * pool.gpus * pool.memory_mib
        return unasked, total

    def _why_not(self, members: _Members, needed: int) -> Steps[Outcome]:
        usable = frozenset[str]().union(*(pools for _, pools in members))
        plenty = {pool: self.missing[pool] + needed for pool in self._supplies if pool in usable}
        if (plan := (yield from self._plan(members, needed, plenty))).stuck:
            return Outcome(over_quota=plan.snapshot.within_quota(plan.stuck.pod) != plan.stuck.pod.demand)
        enough = []
        for pool, count in plenty.items():
            if len(plenty) == 1 or (yield from self._plan(members, needed, {pool: count})).fits:
                enough.append(pool)
        return Outcome(held_back_by=tuple(enough or self._by_pool({each.node for each in plan.placed})))

    def _take(self, plan: GangPlan, rules: Mapping[str, Rules]) -> Outcome:
        for pod, node, assignment in plan.placed:
            self.snapshot.place(pod, node, assignment)
            if any(own := rules[pod.uid]):
                domains = self._domains.get(pod.namespace, Domains())
                self._domains[pod.namespace] = domains.adding(own, self.snapshot.node(node))
            if pool := self._pool_of.get(node):
                # Those in use are kept first in the list.
                made, count = self._imaginary[pool], self.missing[pool]
                if (position := made.index(node)) >= count:
                    made[count], made[position] = node, made[count]
                    self.missing[pool] += 1
        nodes = {each.node for each in plan.placed}
        return Outcome(frozenset(nodes - self._pool_of.keys()), tuple(self._by_pool(nodes).items()))

    def _by_pool(self, nodes: Collection[str]) -> Counter[str]:
        return Counter(sorted(self._pool_of[node] for node in nodes if node in self._pool_of))

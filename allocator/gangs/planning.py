"""Places several pods on a snapshot, all or none, within room and quota. Nothing is reserved.

The placement policy is tried first. Where it leaves a member out, a bounded search looks for any arrangement.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from allocator.gangs.peers import NO_RULES, Domains, Rules
from allocator.scheduling.placer import Placer, Unfinished
from allocator.state.demand import Demand
from allocator.state.fit import Effort, TooComplex, fit, needs_search, tightest
from allocator.state.info import PodInfo
from allocator.state.room import Assignment, CardRoom, NodeRoom
from allocator.state.snapshot import Snapshot
from gpuslice.core.request.model import Share

# Admission shares the event loop, so all of these bound the time of one plan.
_PLACED_BY_POLICY = 128
_PLACED_IN_DOMAINS = 512
_MOST_SEARCHED = 128
_SEARCH_STEPS = 1500
_NOMINAL_MIB = 2**16


class Member(NamedTuple):
    pod: PodInfo
    # Where selectors, taints and the like allow it. The plan itself weighs CPU, memory and other resources.
    nodes: frozenset[str]
    # From `rules_among`.
    rules: Rules = NO_RULES
    # A node to try first, such as one where pods were evicted for it.
    favoured: str = ""

    @property
    def kind(self) -> object:
        """Equal for members that can take each other's place."""
        return self.pod.demand, self.pod.namespace, self.pod.scope, self.nodes, self.rules


class Placed(NamedTuple):
    """What `Ledger.reserve_all` takes."""

    pod: PodInfo
    node: str
    assignment: Assignment


class GangPlan(NamedTuple):
    # Unless the plan `fits`, these only show how near it came, and must not be reserved.
    placed: list[Placed]
    # With those pods on it.
    snapshot: Snapshot
    # A member that found no place there.
    stuck: Member | None = None
    # It does not fit, and the search for another arrangement was cut short.
    gave_up: bool = False

    @property
    def fits(self) -> bool:
        return self.stuck is None


def plan_gang(
    members: Sequence[Member],
    snapshot: Snapshot,
    placer: Placer,
    needed: int | None = None,
    by_policy: int = _PLACED_BY_POLICY,
) -> GangPlan:
    """Finds a place for every member, or for any `needed` of them. `snapshot` is left as it is, and nothing is raised.

    Release the members' own reservations on the snapshot first. With members to spare, earlier ones are preferred.
    The policy places the first `by_policy`, at the cost of a look at every node for each.
    """
    needed = len(members) if needed is None else min(needed, len(members))
    choices = [members[:needed]]
    if needed < len(members) and len({member.kind for member in members}) > 1:
        choices += [members, sorted(members, key=_size)[:needed]]
    plans = []
    for chosen in choices:
        for plan in _plans(hardest_first(chosen), snapshot, placer, needed, by_policy):
            if plan.fits:
                return plan
            plans.append(plan)
    return max(plans, key=lambda plan: len(plan.placed))._replace(gave_up=any(plan.gave_up for plan in plans))


def _plans(
    members: list[Member], snapshot: Snapshot, placer: Placer, needed: int, by_policy: int
) -> Iterator[GangPlan]:
    yield (first := _greedy(members, snapshot, placer, needed, by_policy))
    if not first.placed:
        return
    for confined in islice(_in_each_domain(members, snapshot, placer), max(2, _PLACED_IN_DOMAINS // len(members))):
        yield _greedy(confined, snapshot, placer, needed, by_policy)
    if needed < len(members) or not _order_matters(members, snapshot):
        return
    assert first.stuck is not None
    alike = [member for member in members if member.kind == first.stuck.kind]
    if len(alike) < len(members):
        if not _order_matters(alike, snapshot) and not _greedy(alike, snapshot, placer, len(alike), by_policy).fits:
            return
        yield _greedy(alike + [m for m in members if m.kind != first.stuck.kind], snapshot, placer, needed, by_policy)
    yield _greedy(members, snapshot, placer, needed, by_policy=0)
    if len(members) <= _MOST_SEARCHED:
        with suppress(TooComplex):
            if found := _search(members, _Layout(snapshot), _Options(snapshot, placer, members)):
                yield GangPlan(found.placed, found.snapshot)
            return
    yield first._replace(gave_up=True)


@dataclass(slots=True)
class _Layout:
    """The members placed so far."""

    snapshot: Snapshot
    placed: list[Placed] = field(default_factory=list)
    domains: Domains = field(default_factory=Domains)

    def fork(self) -> "_Layout":
        return _Layout(self.snapshot.fork(), list(self.placed), self.domains)

    def allows(self, member: Member, node: str) -> bool:
        """Whether the node has the CPU and the like for the member, and the others' places permit it there."""
        if not self.snapshot.has_host_room(member.pod.demand, node):
            return False
        return self.domains.allow(member.rules, self.snapshot.node(node))

    def place(self, member: Member, node: str, assignment: Assignment) -> None:
        self.snapshot.place(member.pod, node, assignment)
        self.placed.append(Placed(member.pod, node, assignment))
        self.domains = self.domains.adding(member.rules, self.snapshot.node(node))


def _greedy(members: Sequence[Member], snapshot: Snapshot, placer: Placer, needed: int, by_policy: int) -> GangPlan:
    """Places each in turn: the first `by_policy` where the policy would, the rest on the first node with room."""
    layout, stuck = _Layout(snapshot.fork()), None
    # By kind: the nodes that may still take one. Room only shrinks, so a node that has refused is dropped.
    remaining: dict[object, list[str]] = {}
    for member in members:
        if len(layout.placed) == needed:
            break
        if (nodes := remaining.get(member.kind)) is None:
            nodes = remaining[member.kind] = sorted(member.nodes, reverse=True)
        choose = _by_policy if len(layout.placed) < by_policy else _first_fit
        favoured = [member.favoured] if member.favoured in member.nodes else []
        if found := choose(member, favoured, layout, placer) or choose(member, nodes, layout, placer):
            layout.place(member, *found)
        else:
            stuck = stuck or member
            nodes.clear()
    return GangPlan(layout.placed, layout.snapshot, stuck if len(layout.placed) < needed else None)


def _by_policy(member: Member, nodes: list[str], layout: _Layout, placer: Placer) -> tuple[str, Assignment] | None:
    demand, refusals = layout.snapshot.within_quota(member.pod), 0
    try:
        while nodes and (best := placer.best(demand, nodes, layout.snapshot)):
            if layout.allows(member, best.node):
                return best.node, best.assignment
            # Usually the node that the last member took. Only after two is it worth asking about every node.
            nodes.remove(best.node)
            refusals += 1
            if refusals > 1:
                nodes[:] = [node for node in nodes if layout.allows(member, node)]
    except Unfinished:
        return _first_fit(member, nodes, layout, placer)
    return None


def _first_fit(member: Member, nodes: list[str], layout: _Layout, _placer: Placer) -> tuple[str, Assignment] | None:
    demand, effort = layout.snapshot.within_quota(member.pod), Effort()
    # A pod with several cards leaves the most for the next one if it takes the emptiest.
    rank = _emptiest if demand.request and demand.request.containers[0].share.cards > 1 else tightest
    while nodes and effort.steps < _SEARCH_STEPS:
        if layout.allows(member, node := nodes[-1]):
            with suppress(TooComplex):
                if (cards := fit(demand, layout.snapshot.room_seen_by(demand, node), rank, effort)) is not None:
                    return node, cards
        nodes.pop()
    return None


class _Options:
    """Lists the distinct places of a member, and raises TooComplex once the search has taken too long."""

    def __init__(self, snapshot: Snapshot, placer: Placer, members: Sequence[Member]) -> None:
        self._effort = Effort(patience=_SEARCH_STEPS)
        kinds = {member.kind: member for member in members}
        self._nodes = {kind: _fitting(member, snapshot, placer) for kind, member in kinds.items()}
        self._sets = {member.nodes for member in members}
        self._terms = {term for member in members for term in (*member.rules.matches, *dict(member.rules.limits))}

    def of(self, member: Member, layout: _Layout) -> Iterator[tuple[str, Assignment]]:
        snapshot, demand = layout.snapshot, layout.snapshot.within_quota(member.pod)
        tried = set()
        for node in self._nodes[member.kind]:
            self._effort.steps += 1
            if self._effort.steps > _SEARCH_STEPS:
                raise TooComplex
            room = snapshot.room_seen_by(demand, node)
            # Of nodes that differ in nothing that matters here, one is enough.
            domains = (term.domain_of(snapshot.node(node)) for term in self._terms)
            likeness = room, *domains, *(node in nodes for nodes in self._sets)
            if likeness not in tried and layout.allows(member, node):
                tried.add(likeness)
                yield from ((node, cards) for cards in self._cards(demand, room))

    def _cards(self, demand: Demand, room: NodeRoom) -> Iterator[Assignment]:
        """The tightest cards, the emptiest, and then the tightest beside each distinct card."""
        found: set[Assignment] = set()
        favouring = (lambda c, share, first=card: -1 if c == first else tightest(c, share) for card in set(room.cards))
        for rank in chain((tightest, _emptiest), favouring):
            if (cards := fit(demand, room, rank, self._effort)) is None:
                return
            if cards not in found:
                found.add(cards)
                yield cards


def _search(members: Sequence[Member], layout: _Layout, options: _Options) -> _Layout | None:
    if not members:
        return layout
    for node, cards in options.of(members[0], layout):
        trial = layout.fork()
        trial.place(members[0], node, cards)
        if found := _search(members[1:], trial, options):
            return found
    return None


def _in_each_domain(members: list[Member], snapshot: Snapshot, placer: Placer) -> Iterator[list[Member]]:
    """The members, with those that must stay together confined to one domain after another, the roomiest first."""
    if (seeker := next((member for member in members if member.rules.seeks), None)) is None:
        return
    term = min(seeker.rules.seeks)
    domains: dict[str | None, set[str]] = {}
    for node in frozenset[str]().union(*{member.nodes for member in members}):
        if snapshot.room(node).cards:
            domains.setdefault(term.domain_of(snapshot.node(node)), set()).add(node)
    free: Counter[str | None] = Counter()
    for node in _fitting(seeker, snapshot, placer):
        free[term.domain_of(snapshot.node(node))] += sum(card.free_mib for card in snapshot.room(node).cards)
    for domain, _ in free.most_common():
        within = {nodes: nodes & domains.get(domain, set()) for nodes in {member.nodes for member in members}}
        yield [m._replace(nodes=within[m.nodes]) if term in m.rules.seeks | m.rules.matches else m for m in members]


def _fitting(member: Member, snapshot: Snapshot, placer: Placer) -> list[str]:
    """The nodes with cards for this member by itself, the cheapest first."""
    try:
        placements = placer.fitting(snapshot.within_quota(member.pod), member.nodes, snapshot)
    except Unfinished:
        return []
    return [placement.node for placement in sorted(placements, key=lambda each: (each.cost, each.node))]


def _order_matters(members: Sequence[Member], snapshot: Snapshot) -> bool:
    """False for like members of one card each, of which any way of placing fits as many."""
    first, request = members[0], members[0].pod.demand.request
    if len({member.kind for member in members}) > 1 or first.rules.seeks or snapshot.quota_uses(first.pod):
        return True
    return request is not None and (needs_search(request) or request.containers[0].share.cards > 1)


def weakest(members: Sequence[Member]) -> PodInfo:
    """The pod of the lowest priority, which is the gang's."""
    return min((member.pod for member in members), key=lambda pod: pod.priority)


def hardest_first(members: Sequence[Member]) -> list[Member]:
    return sorted(members, key=lambda m: (m.rules.follows, len(m.nodes), -_size(m), -m.pod.demand.cpu_milli))


def _size(member: Member) -> int:
    request = member.pod.demand.request
    shares = [container.share for container in request.containers] if request else []
    return sum(s.cards * max(s.memory_on(_NOMINAL_MIB), _NOMINAL_MIB * s.cores // 100) for s in shares)


def _emptiest(card: CardRoom, share: Share) -> float:
    return -(card.free_mib // max(1, share.memory_on(card.size_mib)))

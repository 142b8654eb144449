"""Searches for the fewest pods whose moves make room for one waiting pod.

No move counts on room that another frees, so the pods all leave the node where the waiting one will run. Nodes are
tried in the order of a lower bound, each by branch and bound, until none can do better or the effort is spent.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from allocator.gangs.planning import GangPlan, Placed
from allocator.moving.outcome import Stay
from allocator.moving.rehoming import NO_ROOM_TOGETHER, Rehoming
from allocator.moving.shortfall import (
    Amounts,
    after_leaving,
    fewest_to_cover,
    given_back,
    lacking_mib,
    rough_bound,
    shortfalls,
)
from allocator.state.fit import Effort, TooComplex, fit
from allocator.state.info import PodInfo
from allocator.state.room import Assignment, NodeRoom, granted_in
from allocator.state.snapshot import Snapshot
from gpuslice.core.move_plan import MOST_MOVES

# A step takes about 10 microseconds. No node gets all of them, and few go to choosing among plans of one length.
MOST_STEPS = 400_000
_STEPS_PER_NODE = 50_000
_STEPS_FOR_TIES = 30_000
_STEPS_PER_TENANT = 5
_NODES_EXPLAINED = 32


class Cost(NamedTuple):
    """How disruptive some moves are. Earlier fields count first."""

    moves: float = 0
    highest_priority: float = -math.inf
    under_budgets: int = 0
    memory_mib: int = 0

    def plus(self, other: "Cost") -> "Cost":
        priority = max(self.highest_priority, other.highest_priority)
        budgets, memory = self.under_budgets + other.under_budgets, self.memory_mib + other.memory_mib
        return Cost(self.moves + other.moves, priority, budgets, memory)


@dataclass(frozen=True, slots=True)
class Stages:
    """The cluster at the two moments when all must fit."""

    # With every destination reserved and no pod evicted. It has no room that a waiting pod will take.
    before: Snapshot
    # With the moves made and the waiting pod placed.
    after: Snapshot


class Found(NamedTuple):
    placed: Placed
    leaving: Sequence[PodInfo]
    replacements: list[Placed]


class _Tenant(NamedTuple):
    pod: PodInfo
    gives: Amounts
    cost: Cost
    # Equal for tenants of which it does not matter which one leaves.
    kind: object


class Search:
    """`why_stays` says what keeps a tenant in place, and `is_guarded` whether a disruption budget covers it."""

    def __init__(
        self,
        pod: PodInfo,
        stages: Stages,
        rehoming: Rehoming,
        why_stays: Callable[[PodInfo], str],
        is_guarded: Callable[[PodInfo], bool],
        effort: Effort,
    ) -> None:
        self._pod, self._stages, self._rehoming, self._effort = pod, stages, rehoming, effort
        self._why_stays, self._is_guarded = why_stays, is_guarded
        self._demand = stages.after.within_quota(pod)
        self._nodes: list[str] = []
        self._best: Found | None = None
        self._to_beat = Cost(MOST_MOVES + 1)
        # A plan with this many moves may have been missed.
        self._doubt = math.inf
        self._last_step = self._last_step_for_ties = MOST_STEPS

    @property
    def is_proven(self) -> bool:
        """Whether no plan has fewer moves than the one found, or none exists if none was."""
        return self._to_beat.moves <= min(self._doubt, 1 if self._rehoming.gave_up else math.inf)

    def run(self, nodes: Collection[str]) -> Found | None:
        """The best plan on one of these nodes, none of which has room for the pod now."""
        after, request = self._stages.after, self._demand.request
        assert request is not None
        bounds = ((*rough_bound(request, after.room(n), after.node(n), after.tenants(n)), n) for n in nodes)
        ordered = sorted((max(1, moves), mib, node) for moves, mib, node in bounds if moves < math.inf)
        self._nodes = [node for *_, node in ordered]
        for moves, _, node in ordered:
            if self._effort.steps > MOST_STEPS or not self._is_worth_trying(Cost(moves)):
                self._doubt = min(self._doubt, moves)
                break
            self._last_step = min(MOST_STEPS, self._effort.steps + _STEPS_PER_NODE)
            self._try_node(node, moves)
        return self._best

    def nearest(self) -> tuple[str, list[Stay]] | None:
        """After a search in vain: the node where the fewest pods stand in the way, and those pods."""
        after, last_step = self._stages.after, self._effort.steps + _STEPS_PER_NODE
        found: list[tuple[int, int, str, list[Stay]]] = []
        for node in self._nodes:
            if self._effort.steps > last_step or len({each[2] for each in found}) >= _NODES_EXPLAINED:
                break
            tenants = after.tenants(node)
            self._effort.steps += _STEPS_PER_TENANT * len(tenants)
            if not (choices := shortfalls(self._demand, node, after, tenants, self._effort)[0]):
                continue
            gives = {pod.uid: given_back(pod, after.node(node)) for pod in tenants}
            stays = [Stay(pod, self._reason(pod)) for pod in tenants]
            for _, lacking in choices[:_NODES_EXPLAINED]:
                needed = _enough(lacking, stays, gives)
                kept = [each for each in needed if each.reason] or [Stay(pod, NO_ROOM_TOGETHER) for pod, _ in needed]
                found.append((len(kept), len(needed), node, kept))
        return min(found, key=lambda each: each[:3])[2:] if found else None

    def _reason(self, pod: PodInfo) -> str:
        return self._why_stays(pod) or self._rehoming.why_homeless(pod)

    def _is_worth_trying(self, bound: Cost) -> bool:
        if bound.moves == self._to_beat.moves and self._effort.steps > self._last_step_for_ties:
            return False
        return bound < self._to_beat

    def _try_node(self, node: str, at_least: float) -> None:
        after = self._stages.after
        movable = [pod for pod in after.tenants(node) if pod.grants and not self._why_stays(pod)]
        self._effort.steps += _STEPS_PER_TENANT * (1 + len(movable))
        if not (tenants := [self._tenant(pod) for pod in movable if any(self._rehoming.homes(pod))]):
            return
        choices, is_complete = shortfalls(self._demand, node, after, [each.pod for each in tenants], self._effort)
        self._doubt = min(self._doubt, math.inf if is_complete else at_least)
        ranked = sorted((self._bound(Cost(), lacking, tenants), n) for n, (_, lacking) in enumerate(choices))
        for bound, number in ranked:
            try:
                self._extend(node, *choices[number], [], Cost(), tenants)
            except TooComplex:
                self._doubt = min(self._doubt, bound.moves)
                return

    def _tenant(self, pod: PodInfo) -> _Tenant:
        self._effort.steps += _STEPS_PER_TENANT
        cost = Cost(1, pod.priority, self._is_guarded(pod), sum(grant.memory_mib for grant in pod.grants))
        gives = given_back(pod, self._stages.after.node(pod.node))
        return _Tenant(pod, gives, cost, (pod.grants, pod.demand, cost, self._rehoming.member(pod).kind))

    def _bound(self, cost: Cost, lacking: Amounts, tenants: Sequence[_Tenant]) -> Cost:
        """The least that a plan can cost which goes on from here with some of these tenants."""
        self._effort.steps += 1 + len(tenants) * len(lacking) // 8
        useful = [each for each in tenants if not lacking.keys().isdisjoint(each.gives)]
        more = fewest_to_cover(lacking, [each.gives for each in useful])
        if more in (0, math.inf):
            return cost.plus(Cost(more))
        _, priorities, budgets, sizes = (
            sorted(each)[: int(more)] for each in zip(*(t.cost for t in useful), strict=True)
        )
        return cost.plus(Cost(more, priorities[-1], sum(budgets), max(sum(sizes), lacking_mib(lacking))))

    def _extend(
        self, node: str, cards: Assignment, lacking: Amounts, leaving: list[PodInfo], cost: Cost, rest: list[_Tenant]
    ) -> None:
        """Tries every way to go on from `leaving` with more of the `rest`. Raises TooComplex."""
        if not self._is_worth_trying(self._bound(cost, lacking, rest)):
            return
        if self._effort.steps > self._last_step:
            raise TooComplex
        if lacking:
            wanted = max(lacking)
            options = sorted((t for t in rest if wanted in t.gives), key=lambda t: (-t.gives[wanted], t.cost))
        elif self._finish(node, cards, leaving, cost) or not self._could_help(node, cards, leaving, rest):
            return
        else:
            options = rest
        tried = set()
        for tenant in options:
            rest = [each for each in rest if each is not tenant]
            if tenant.kind not in tried:
                tried.add(tenant.kind)
                less = after_leaving(lacking, tenant.gives)
                self._extend(node, cards, less, [*leaving, tenant.pod], cost.plus(tenant.cost), rest)

    def _finish(self, node: str, cards: Assignment, leaving: list[PodInfo], cost: Cost) -> bool:
        """Makes these pods the best plan so far, if they all have somewhere to go."""
        after = self._stages.after.fork()
        after.remove_pods(node, leaving)
        if (room := after.room_seen_by(self._demand, node)).chooser and fit(self._demand, room) != cards:
            return False
        plan = self._rehome(node, cards, leaving, after)
        if plan.gave_up:
            self._doubt = min(self._doubt, cost.moves)
        if not plan.fits:
            return False
        for new in plan.placed:
            # Rooms leave out some resources, such as the count of pods, so `_rehome` has not weighed those for both.
            if not after.has_host_room(new.pod.demand, new.node):
                self._doubt = min(self._doubt, cost.moves)
                return False
            after.place(*new)
        if cost.moves < self._to_beat.moves:
            self._last_step_for_ties = self._effort.steps + _STEPS_FOR_TIES
        self._best = Found(Placed(self._pod, node, cards), leaving, plan.placed)
        self._to_beat = cost
        return True

    def _could_help(self, node: str, cards: Assignment, leaving: list[PodInfo], rest: list[_Tenant]) -> bool:
        """Whether further moves could let one of these pods stay on the node, beside the waiting pod."""
        after = self._stages.after.fork()
        if not rest or not (after.room(node).chooser or any(node in self._rehoming.homes(pod) for pod in leaving)):
            return False
        after.vacate(node, [*leaving, *(each.pod for each in rest)])
        return self._rehome(node, cards, leaving, after).fits

    def _rehome(self, node: str, cards: Assignment, leaving: list[PodInfo], after: Snapshot) -> GangPlan:
        """Places the waiting pod on `after`, and finds room for the replacements that is free both now and then."""
        placed = Placed(self._pod, node, cards)
        after.place(*placed)
        return self._rehoming.place(leaving, _kept_for(placed, Stages(self._stages.before, after)))


def _kept_for(placed: Placed, stages: Stages) -> Snapshot:
    """`before`, without the room and quota of a waiting pod that has been placed on `after`."""
    pod, node, assignment = placed
    room = stages.before.room(node)
    before = stages.before.fork({node: _free_in_both(room, stages.after.room(node))})
    assert pod.demand.request is not None
    before.count(pod, granted_in(pod.demand.request, assignment, room.cards), 1)
    return before


def _free_in_both(one: NodeRoom, other: NodeRoom) -> NodeRoom:
    cards = (
        a._replace(
            free_mib=min(a.free_mib, b.free_mib), free_cores=min(a.free_cores, b.free_cores), pods=max(a.pods, b.pods)
        )
        for a, b in zip(one.cards, other.cards, strict=True)
    )
    return replace(
        one,
        cards=tuple(cards),
        free_cpu_milli=min(one.free_cpu_milli, other.free_cpu_milli),
        free_memory_bytes=min(one.free_memory_bytes, other.free_memory_bytes),
        resources=tuple(map(min, one.resources, other.resources)),
    )


def _enough(lacking: Amounts, stays: Sequence[Stay], gives: dict[str, Amounts]) -> list[Stay]:
    """Tenants that make up for what is lacking, none of them needlessly. Those that must stay are spared first."""
    spare = {key: sum(each.get(key, 0) for each in gives.values()) - amount for key, amount in lacking.items()}
    needed = []
    for stay in sorted(stays, key=lambda s: (not s.reason, [gives[s.pod.uid].get(key, 0) for key in sorted(lacking)])):
        left = {key: amount - gives[stay.pod.uid].get(key, 0) for key, amount in spare.items()}
        if min(left.values(), default=0) >= 0:
            spare = left
        else:
            needed.append(stay)
    return needed

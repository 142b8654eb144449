"""Computes and caches one demand's cards and cost in each room.

A pod with one GPU container is tried on all rooms at once, by the rules of `allocator.state.fit` restated for arrays.
For other pods the arrays only rule rooms out, and the rest are searched one by one.
"""

import numpy as np

from allocator.policy.interface import Policy, Taken
from allocator.policy.regrouping import regrouped
from allocator.policy.table import LARGEST_MIB, UNLISTED, Cards, Flags, Floats, Ints, Rooms, RoomTable, bounded
from allocator.policy.topology import closest, span
from allocator.state.demand import Demand
from allocator.state.fit import Effort, TooComplex, fit, needs_search
from allocator.state.room import Assignment, CardRoom, taken_per_card
from gpuslice.core.request.model import PodRequest, Share

STEPS_PER_DECISION = 20_000
# Arrays are as wide as their widest room, so the rare node with more cards than this is scored separately.
_USUAL_CARDS = 16
# The cost of each MiB of a MIG instance. It outweighs any policy, so shared cards come first, then small instances.
_PER_INSTANCE_MIB = 2e6


class ScoreCache:
    def __init__(self, table: RoomTable, demand: Demand, node_policy: Policy, card_policy: Policy) -> None:
        self._table = table
        self._demand = demand
        self._node_policy = node_policy
        self._card_policy = card_policy
        self._counts = [c.share.cards for c in demand.request.containers] if demand.request else []
        # By row: the stamp that was judged, the cost (infinite where it does not fit), and a lone container's cards.
        self._stamps: Ints = np.zeros(0, np.int64)
        self._costs: Floats = np.zeros(0)
        self._positions = np.zeros((0, self._counts[0] if len(self._counts) == 1 else 0), np.int16)
        # The cards of a pod with several containers. Only for rows that fit: an array could take megabytes.
        self._searched: dict[int, Assignment] = {}

    def costs(self, rows: Ints) -> tuple[Floats, bool]:
        """Return each row's cost (infinite if the pod does not fit), and whether the step limit left rows unscored."""
        stamps = self._table.stamps
        if more := len(stamps) - len(self._stamps):
            self._stamps = np.concatenate([self._stamps, np.zeros(more, np.int64)])
            self._costs = np.concatenate([self._costs, np.zeros(more)])
            self._positions = np.concatenate([self._positions, np.zeros((more, self._positions.shape[1]), np.int16)])
        asked = np.zeros(len(stamps), np.bool_)
        asked[rows] = True
        (new,) = (asked & (self._stamps != stamps)).nonzero()
        usual = self._table.widths.take(new) <= _USUAL_CARDS
        skipped = [self._judge(group) for group in (new[usual], new[~usual]) if len(group)]
        return self._costs.take(rows), any(skipped)

    def assignments(self, rows: Ints) -> list[Assignment]:
        """Return the chosen cards for rows that `costs` found to fit."""
        if len(self._counts) == 1:
            return [(tuple(cards),) for cards in self._positions[rows].tolist()]
        return [self._searched[row] if self._counts else () for row in rows.tolist()]

    def _judge(self, rows: Ints) -> bool:
        demand, request = self._demand, self._demand.request
        self._stamps[rows], self._costs[rows] = self._table.stamps[rows], np.inf
        rooms = self._table.take(rows)
        hopeful = self._has_resources(rows)
        if request is None:
            nothing = np.zeros(len(rows), np.int64)
            costs = self._node_policy.node_costs(rooms, demand, Taken(nothing, nothing, np.zeros(len(rows))))
            self._costs[rows] = np.where(hopeful, costs, np.inf)
            return False

        triggers = [demand.names(trigger) for trigger in self._table.triggers]
        hopeful &= np.array([*triggers, False])[rooms.hosts.trigger]
        # Another system's plugin decides for itself what fits.
        searched = hopeful & (rooms.hosts.has_chooser > 0)
        selector = request.selector
        kinds = [(selector.accepts_model(m), bounded(size, LARGEST_MIB)) for m, size in self._table.kinds]
        for share in dict.fromkeys(container.share for container in request.containers):
            memory = _memory_by_kind(share, request, kinds, mig=False).take(rooms.cards.kind)
            if self._table.has_instances:
                on_instances = _memory_by_kind(share, request, kinds, mig=True).take(rooms.cards.kind)
                memory = np.where(rooms.cards.mig, on_instances, memory)
            holding = (rooms.cards.offered > 0) & _holds(rooms.cards, share, memory)
            hopeful &= holding.sum(axis=1) >= share.cards
        if needs_search(request):
            searched |= hopeful
        elif (plain := hopeful & ~searched).any():
            self._choose(rows, rooms, plain, share, memory, holding)
        return self._search(rows[searched], request) if searched.any() else False

    def _has_resources(self, rows: Ints) -> Flags:
        enough = np.ones(len(rows), np.bool_)
        for name, amount in self._demand.resources:
            left = self._table.resources[name].take(rows) if name in self._table.resources else UNLISTED
            enough &= (left >= amount) | (left == UNLISTED) if self._demand.request else left >= amount
        return enough

    def _choose(self, rows: Ints, rooms: Rooms, fits: Flags, share: Share, memory: Ints, holding: Flags) -> None:
        card_costs = self._card_policy.card_costs(rooms.cards, memory, share.cores)
        options = np.where(holding, card_costs, np.inf)
        if self._table.has_instances:
            options += _PER_INSTANCE_MIB * memory * rooms.cards.mig
        if self._node_policy is not self._card_policy:
            card_costs = self._node_policy.card_costs(rooms.cards, memory, share.cores)
        apart: Ints | int = 0
        if share.cards == 1:
            chosen = options.argmin(axis=1)[:, None]
        else:
            distances = self._table.distances_in(rooms)[fits]
            chosen = np.zeros((len(rows), share.cards), np.int64)
            chosen[fits] = closest(options[fits], distances, share.cards)
            apart = span(distances, chosen[fits])
        cells = chosen + np.arange(0, memory.size, memory.shape[1])[:, None]
        taken = Taken(*(each.take(cells).sum(axis=1) for each in (memory, rooms.cards.pods == 0, card_costs)))
        costs = self._node_policy.node_costs(rooms, self._demand, taken)
        if self._table.has_instances:
            costs += _PER_INSTANCE_MIB * (memory * rooms.cards.mig).take(cells).sum(axis=1)
        self._costs[rows[fits]] = costs[fits] + apart
        self._positions[rows] = chosen

    def _search(self, rows: Ints, request: PodRequest) -> bool:
        rooms = self._table.take(rows)
        distances = self._table.distances_in(rooms)
        memory, cores = np.zeros((2, *rooms.cards.kind.shape), np.int64)
        found: dict[int, Assignment] = {}
        # Regrouping looks at every container, for each card and each container that has several.
        regrouping_steps = sum(count > 1 for count in self._counts) * len(self._counts)
        rank = self._rank_with_instances if self._table.has_instances else self._card_policy.rank_card
        effort, skipped = Effort(), False
        for number, row in enumerate(rows.tolist()):
            if skipped := effort.steps > STEPS_PER_DECISION:
                self._stamps[rows[number:]] = 0
                break
            room = self._table.rooms[row]
            try:
                assignment = fit(self._demand, room, rank, effort)
            except TooComplex:
                continue
            if assignment is None:
                continue
            if room.chooser is None:
                assignment = regrouped(request, room.cards, assignment, rank, distances[number])
                effort.steps += regrouping_steps
            found[number] = assignment
            if len(assignment) == 1:
                self._positions[row] = assignment[0]
            else:
                self._searched[row] = assignment
            for position, held in taken_per_card(request, assignment, room.cards).items():
                memory[number, position], cores[number, position] = held

        on_cards = (self._node_policy.card_costs(rooms.cards, memory, cores) * (memory > 0)).sum(axis=1)
        taken = Taken(memory.sum(axis=1), ((memory > 0) & (rooms.cards.pods == 0)).sum(axis=1), on_cards)
        fits = list(found)
        near = distances[fits]
        apart = sum(span(near, np.array(chosen)) for chosen in zip(*found.values(), strict=True) if len(chosen[0]) > 1)
        costs = self._node_policy.node_costs(rooms, self._demand, taken)
        costs += _PER_INSTANCE_MIB * (memory * rooms.cards.mig).sum(axis=1)
        self._costs[rows[fits]] = costs[fits] + apart
        return skipped

    def _rank_with_instances(self, card: CardRoom, share: Share) -> float:
        return self._card_policy.rank_card(card, share) + _PER_INSTANCE_MIB * card.size_mib * card.mig


def _memory_by_kind(share: Share, request: PodRequest, kinds: list[tuple[bool, int]], *, mig: bool) -> Ints:
    """What the share takes of each kind of card. No card holds 0 MiB, so that rules out those not accepted."""
    wanted = request.selector.mig in (None, mig)
    memory = (
        share.memory_on(mib, mig) if wanted and ok and request.allows(share, mib, mig) else 0 for ok, mib in kinds
    )
    return np.array([*memory, 0])


def _holds(cards: Cards, share: Share, memory: Ints) -> Flags:
    fits = (memory > 0) & (memory <= cards.free_mib) & (share.cores <= cards.free_cores)
    return fits & (cards.pods == 0) if share.exclusive else fits

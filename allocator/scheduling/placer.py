"""Chooses among nodes. Each distinct room is scored once for each distinct demand, and the score is cached."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from allocator.policy.interface import Policy
from allocator.policy.learner import Learner
from allocator.policy.pack import Pack
from allocator.policy.scarcity import Scarcity
from allocator.policy.score_cache import STEPS_PER_DECISION, ScoreCache
from allocator.policy.spread import Spread
from allocator.policy.table import Floats, Ints, RoomTable
from allocator.state.demand import Demand
from allocator.state.ledger import Ledger
from allocator.state.room import Assignment, NodeRoom
from allocator.state.snapshot import Snapshot
from gpuslice.core.request.selector import PolicyName

__all__ = ["STEPS_PER_DECISION", "Placement", "Placer", "Unfinished"]

_DEMANDS_REMEMBERED = 64
# What to look at instead of the ledger: a snapshot, or other rooms for some nodes.
_Instead: TypeAlias = Snapshot | Mapping[str, NodeRoom] | None


class Unfinished(Exception):
    """The decision ran out of steps before any node fitted. Asking again continues where it stopped."""


class Placement(NamedTuple):
    node: str
    assignment: Assignment
    cost: float


class Placer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._table = RoomTable()
        self.learner = Learner(ledger, self._table)
        self._scarcity = Scarcity(ledger, self._table)
        self._scores: OrderedDict[tuple[Demand, Pack], ScoreCache] = OrderedDict()
        for pod in ledger.bound.values():
            self.learner.observe(pod)
        ledger.on_pod_bound.append(self.learner.observe)

    def rooms_seen_by(self, demand: Demand, nodes: Collection[str], instead: _Instead = None) -> dict[str, NodeRoom]:
        """The nodes' rooms by name, with the cards that the demand rules out by UUID marked as not selected."""
        return dict(zip(nodes, self._rooms(demand, nodes, instead), strict=True))

    def best(self, demand: Demand, nodes: Collection[str], instead: _Instead = None) -> Placement | None:
        """The cheapest place that fits. Raises Unfinished.

        Cards that are being emptied come last, and before them nodes with a queue for the device plugin.
        """
        names = nodes if isinstance(nodes, list) else list(nodes)
        spared = self._sparing(instead)
        return (spared and self._cheapest(demand, names, spared)) or self._cheapest(demand, names, instead)

    def choices(self, demand: Demand, nodes: Collection[str], instead: _Instead = None) -> list[Placement]:
        """`fitting`, for kube-scheduler to choose among: with cards that are being emptied only if no other fits."""
        spared = self._sparing(instead)
        return (spared and self.fitting(demand, nodes, spared)) or self.fitting(demand, nodes, instead)

    def _sparing(self, instead: _Instead) -> Snapshot | None:
        """The same view with the cards that are being emptied out of use. None if there are none."""
        if not self._ledger.emptying:
            return None
        snapshot, rooms = self._snapshot(instead), {}
        for node, uuids in self._ledger.emptying.items():
            if (room := snapshot.room(node)).cards:
                cards = zip(snapshot.node(node).cards, room.cards, strict=True)
                left = (each._replace(usable=False) if card.uuid in uuids else each for card, each in cards)
                rooms[node] = replace(room, cards=tuple(left))
        return snapshot.fork(rooms)

    def _cheapest(self, demand: Demand, names: list[str], instead: _Instead) -> Placement | None:
        rows, costs, scores = self._judge(demand, names, instead)
        at_once = np.where(self._table.hosts.busy.take(rows), np.inf, costs)
        for ranking in (at_once, costs):
            if (lowest := ranking.min(initial=np.inf)) < np.inf:
                # By name, so that the order in which the nodes were given changes nothing.
                winner = min((ranking == lowest).nonzero()[0].tolist(), key=names.__getitem__)
                return Placement(names[winner], scores.assignments(rows[winner : winner + 1])[0], float(lowest))
        return None

    def fitting(self, demand: Demand, nodes: Collection[str], instead: _Instead = None) -> list[Placement]:
        """The cheapest place on each node that has one. Raises Unfinished."""
        names = list(nodes)
        rows, costs, scores = self._judge(demand, names, instead)
        (fit,) = np.isfinite(costs).nonzero()
        distinct, which = np.unique(rows[fit], return_inverse=True)
        assignments = scores.assignments(distinct)
        found = zip(fit.tolist(), which.tolist(), costs[fit].tolist(), strict=True)
        return [Placement(names[node], assignments[room], cost) for node, room, cost in found]

    def _judge(self, demand: Demand, nodes: list[str], instead: _Instead) -> tuple[Ints, Floats, ScoreCache]:
        table = self._table
        table.sweep(self._ledger.rooms.values())
        rows = table.rows_of(self._rooms(demand, nodes, instead), len(nodes))
        # Rounded down to a power of two, so that scores outlast most placements.
        idle_cards = 1 << max(0, int(table.hosts.idle_cards.take(rows).sum()).bit_length() - 1)
        forecast = self.learner.forecast
        scores = self._scores_for(demand, Pack(forecast, idle_cards, self._scarcity.prices(forecast)))
        costs, skipped = scores.costs(rows)
        if skipped and not np.isfinite(costs).any():
            raise Unfinished
        return rows, costs, scores

    def _scores_for(self, demand: Demand, pack: Pack) -> ScoreCache:
        key = demand, pack
        scores = self._scores.pop(key, None)
        if scores is None:
            policies: dict[PolicyName, Policy] = {"pack": pack, "spread": Spread()}
            request, default = demand.request, self._ledger.settings.policy
            node_policy = policies[(request and request.node_policy) or default]
            card_policy = policies[(request and request.card_policy) or default]
            scores = ScoreCache(self._table, demand, node_policy, card_policy)
        self._scores[key] = scores
        if len(self._scores) > _DEMANDS_REMEMBERED:
            self._scores.popitem(last=False)
        return scores

    def _rooms(self, demand: Demand, nodes: Collection[str], instead: _Instead) -> Iterable[NodeRoom]:
        return self._snapshot(instead).rooms_seen_by(demand, nodes)

    def _snapshot(self, instead: _Instead) -> Snapshot:
        return instead if isinstance(instead, Snapshot) else self._ledger.snapshot().fork(instead)

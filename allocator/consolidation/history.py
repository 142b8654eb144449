"""What consolidation has done, and the waits that follow from it. It is stored, so that a new leader keeps to them.

A plan is entered before it starts. Times are Unix time.
"""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuslice.core.settings.pools import ConsolidationSettings
from gpuslice.core.stored import Format, take

HISTORY_FORMAT = Format(version=1)
HISTORY_KEY = "history.json"
HOUR = 3600
_LONGEST_WAIT = 24 * HOUR
_INTERVALS_AFTER_STOP = 10


class Tried(NamedTuple):
    """A node that has been the subject of a plan."""

    pool: str
    # When its last plan ended, and how many it has had.
    at: int = 0
    plans: int = 0
    # A pod has been moved off it, so none is ever moved onto it.
    left: bool = False
    # It was emptied, and its pool has lost no node since.
    unremoved: bool = False


class Running(NamedTuple):
    plan: str
    # The UID of the node.
    node: str
    moves: int


@dataclass(frozen=True, slots=True)
class History:
    # By UID, for as long as the node exists.
    nodes: Mapping[str, Tried] = field(default_factory=dict)
    # When each plan of the last hour ended, and its evictions.
    spent: tuple[tuple[int, int], ...] = ()
    running: Running | None = None
    # How many plans in a row have stopped, and when the last one did.
    stops: int = 0
    stopped_at: int = 0

    def starting(self, plan: str, node: str, pool: str, moves: int) -> "History":
        nodes = {node: Tried(pool), **self.nodes}
        return replace(self, nodes=nodes, running=Running(plan, node, moves))

    def ending(self, now: float, evicted: int, *, done: bool) -> "History":
        """With the running plan over. All its evictions count from now, so that no 60 minutes can hold too many."""
        assert self.running is not None
        at, node = int(now) + 1, self.running.node
        was = self.nodes[node]
        tried = Tried(was.pool, at, was.plans + 1, was.left or evicted > 0, was.unremoved or done)
        spent = (*(each for each in self.spent if now - each[0] < HOUR), (at, evicted))
        return History({**self.nodes, node: tried}, spent, None, *((0, 0) if done else (self.stops + 1, at)))

    def among(self, existing: Container[str], shrunk: Collection[str] = ()) -> "History":
        """Without the nodes whose UIDs are not in `existing`. `shrunk` names other pools that have lost a node."""
        gone = {uid for uid in self.nodes if uid not in existing and not (self.running and self.running.node == uid)}
        pools = {*shrunk, *(self.nodes[uid].pool for uid in gone)}
        kept = ((uid, each) for uid, each in self.nodes.items() if uid not in gone)
        return replace(self, nodes={uid: t._replace(unremoved=False) if t.pool in pools else t for uid, t in kept})

    def has_left(self, node: str) -> bool:
        return node in self.nodes and self.nodes[node].left

    def moves_left(self, settings: ConsolidationSettings, now: float) -> int:
        return settings.max_moves_per_hour - sum(moves for at, moves in self.spent if now - at < HOUR)

    def waits_after_stop(self, settings: ConsolidationSettings, now: float) -> bool:
        first = _INTERVALS_AFTER_STOP * settings.interval_seconds
        return self.stops > 0 and now < self.stopped_at + _doubled(first, self.stops - 1)

    def node_waits(self, node: str, settings: ConsolidationSettings, now: float) -> bool:
        """Whether it is too soon for another plan, after one that stopped or a node that filled again."""
        tried = self.nodes.get(node)
        return tried is not None and now < tried.at + _doubled(settings.removal_seconds, tried.plans)

    def pools_waiting(self, settings: ConsolidationSettings, now: float) -> set[str]:
        """The pools that back off, because the nodes that were emptied there have not been removed."""
        times: dict[str, list[int]] = {}
        for tried in self.nodes.values():
            if tried.unremoved:
                times.setdefault(tried.pool, []).append(tried.at)
        overdue = {pool: sum(now - at >= settings.removal_seconds for at in each) for pool, each in times.items()}
        return {p for p, n in overdue.items() if n and now < max(times[p]) + _doubled(settings.removal_seconds, n)}

    def encode(self) -> str:
        return HISTORY_FORMAT.encode(
            {
                "nodes": {uid: tried._asdict() for uid, tried in self.nodes.items()},
                "spent": [{"at": at, "moves": moves} for at, moves in self.spent],
                "running": self.running._asdict() if self.running else {},
                "stops": self.stops,
                "stoppedAt": self.stopped_at,
            }
        )

    @classmethod
    def decode(cls, text: str) -> "History":
        with HISTORY_FORMAT.decoding(text, HISTORY_KEY, kind="key") as value:
            nodes = {uid: _tried(each) for uid, each in take(value, "nodes", dict).items()}
            spent = tuple((take(each, "at", int), take(each, "moves", int)) for each in take(value, "spent", list))
            running = None
            if each := take(value, "running", dict):
                running = Running(take(each, "plan", str), take(each, "node", str), take(each, "moves", int))
                if running.node not in nodes:
                    raise ValueError("the node of 'running' is not in 'nodes'")
            return cls(nodes, spent, running, take(value, "stops", int), take(value, "stoppedAt", int))


def _tried(value: object) -> Tried:
    counts = take(value, "at", int), take(value, "plans", int)
    return Tried(take(value, "pool", str), *counts, take(value, "left", bool), take(value, "unremoved", bool))


def _doubled(seconds: int, times: int) -> int:
    return min(seconds << min(times, 32), max(seconds, _LONGEST_WAIT))

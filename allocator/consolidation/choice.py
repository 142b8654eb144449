"""Chooses the node to empty, and says why each other one stays. It only reads the ledger.

No move is ever undone: a node that a pod has been moved off is never a destination again. And the moves come to an
end, since each plan empties a node in use and fills only others that are in use.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

from allocator.consolidation.history import History
from allocator.consolidation.spare import Amounts, Spare, least_needed
from allocator.moving.destinations import is_schedulable
from allocator.moving.movable import why_marked
from allocator.moving.planning import Plan, Planner
from allocator.preemption.budgets import Budget
from allocator.scheduling.placer import Placer
from allocator.state.demand import Demand
from allocator.state.fit import fits
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.pools import pool_of
from allocator.state.room import NO_ROOM, NodeRoom
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.move_plan import MOST_MOVES
from gpuslice.core.objects import Pod
from gpuslice.core.request.model import ALL_CORES

# Each costs a call to the API server and a plan.
EXAMINED_PER_ROUND = 16
_INTERVALS_PER_SWEEP = 10
# With more kinds of waiting pod than this, every node is taken to be wanted.
_MOST_KINDS_WAITING = 16


class Cause(StrEnum):
    """Why a node of a pool is not being emptied."""

    EMPTY = "empty"
    UNSCHEDULABLE = "unschedulable"
    MARKED = "marked"
    TOO_MANY_PODS = "too_many_pods"
    NOT_REMOVED = "not_removed"
    TRIED = "tried_lately"
    WANTED = "pods_wait"
    UNSETTLED = "unsettled"
    RATE = "rate"
    POD_STAYS = "pod_stays"
    NO_ROOM = "no_room"


class Stays(NamedTuple):
    cause: Cause
    # For an Event. Empty for a cause that passes by itself, or that is plain to see.
    why: str = ""


_NO_ROOM = Stays(Cause.NO_ROOM, "its GPU pods do not all fit on the other nodes that are in use")


class Candidate(NamedTuple):
    use: float
    pods: int
    name: str


class Waits(NamedTuple):
    """A pod that has been refused for room, and the nodes that kube-scheduler would let it use."""

    demand: Demand
    nodes: frozenset[str]


def use_of(room: NodeRoom) -> float:
    """The part of a node's cards that is granted. Each card counts by its memory or its cores, whichever is more."""
    parts = (max(c.granted_mib / max(1, c.size_mib), 1 - c.free_cores / ALL_CORES) for c in room.cards)
    return sum(parts) / max(1, len(room.cards))


class Round:
    """One look at the cluster, at the Unix time `now`. Each call reads the ledger afresh, so one may await between."""

    def __init__(self, ledger: Ledger, placer: Placer, history: History, waiting: Iterable[Waits], now: float) -> None:
        self._ledger, self._placer, self._history, self._now = ledger, placer, history, now
        self._settings = settings = ledger.settings.consolidation
        self._waiting, self._fits = set(waiting), cache(fits)
        self._moves_left = history.moves_left(settings, now)
        self._pools_waiting = history.pools_waiting(settings, now)
        # Of the nodes surveyed: why those of pools stay, the use of those that may not, and where pods may go.
        self.staying: dict[str, Stays] = {}
        self._candidates: dict[str, tuple[Candidate, Amounts]] = {}
        self._spare = Spare()

    def survey(self, nodes: Iterable[str]) -> None:
        """Sorts nodes by what the ledger alone knows. Give it every node, in as many calls as suits."""
        for name in nodes:
            room = self._room(name)
            if not room.cards:
                continue
            if self._takes_moves(name):
                self._spare.add(name, room)
            if pool := pool_of(self._ledger.nodes[name].info, self._ledger.settings):
                if stays := self._why_stays(name, pool.name):
                    self.staying[name] = stays
                else:
                    pods = self._gpu_pods(name)
                    needed = least_needed(pod.demand for pod in pods)
                    self._candidates[name] = Candidate(use_of(room), len(pods), name), needed

    def candidates(self) -> list[Candidate]:
        """The nodes that are worth examining, the least used first. Call it once every node has been surveyed."""
        for name, (_, needed) in self._candidates.items():
            if self._spare.is_short_in_sum(name, needed):
                self.staying[name] = _NO_ROOM
        return sorted(each for name, (each, _) in self._candidates.items() if name not in self.staying)

    def rule_out(self, name: str) -> Stays | None:
        """Why a candidate stays, if that can be told without its pods' objects."""
        ledger = self._ledger
        pool = pool_of(ledger.nodes[name].info, ledger.settings) if self._room(name).cards else None
        if stays := self._why_stays(name, pool.name) if pool else Stays(Cause.UNSETTLED):
            return stays
        demands = (pod.demand for pod in self._gpu_pods(name))
        return _NO_ROOM if self._spare.is_short_of_places(name, demands) else None

    def examine(
        self,
        name: str,
        pods: Mapping[str, Pod],
        budgets: Sequence[Budget] = (),
        revisions: Mapping[str, str] = MappingProxyType({}),
    ) -> Plan | Stays:
        """The moves that empty a candidate, or why it stays. `pods` has at least that node's objects, by UID."""
        try:
            with confined("its pods"):
                return self.rule_out(name) or self._plan(name, pods, budgets, revisions)
        except GpusliceError as error:
            return Stays(Cause.POD_STAYS, str(error))

    def _plan(
        self, name: str, pods: Mapping[str, Pod], budgets: Sequence[Budget], revisions: Mapping[str, str]
    ) -> Plan | Stays:
        ledger = self._ledger
        for pod in (pod for pod in ledger.nodes[name].tenants.values() if not pod.grants and pod.ends_at is None):
            if pod.uid not in pods:
                return Stays(Cause.UNSETTLED)
            if mark := why_marked(pods[pod.uid], self._now):
                return Stays(Cause.MARKED, f"pod {pod.key} {mark}")
        sample = self._spare.sample(name, [pod.demand for pod in self._gpu_pods(name)], self._now)
        destinations = list(filter(self._takes_moves, sample))
        planner = Planner(
            ledger, self._placer, pods, budgets, self._now, revisions=revisions, destinations=destinations
        )
        plan = planner.empty_node(name)
        if plan.reaches_goal:
            return plan
        pod, reason = plan.staying[0]
        cause = Cause.POD_STAYS if planner.movable.why_stays_on_node(pod) else Cause.NO_ROOM
        return Stays(cause, f"pod {pod.key} {reason}")

    def _why_stays(self, name: str, pool: str) -> Stays | None:
        info, pods, settings = self._ledger.nodes[name].info, self._gpu_pods(name), self._settings
        if not pods:
            return Stays(Cause.EMPTY)
        if not is_schedulable(info) or self._room(name).closed:
            return Stays(Cause.UNSCHEDULABLE)
        if info.do_not_disrupt:
            return Stays(Cause.MARKED, f'it has the annotation {info.do_not_disrupt}: "true"')
        if len(pods) > (most := min(settings.max_moves_per_hour, MOST_MOVES)):
            limit = "consolidation.maxMovesPerHour allows" if most < MOST_MOVES else "one plan can move"
            return Stays(Cause.TOO_MANY_PODS, f"it has more GPU pods than the {most} that {limit}")
        if pool in self._pools_waiting:
            late = f"within consolidation.removalSeconds ({settings.removal_seconds})"
            return Stays(Cause.NOT_REMOVED, f"no autoscaler has removed the emptied nodes of pool {pool} {late}")
        if self._history.node_waits(info.uid, settings, self._now):
            return Stays(Cause.TRIED)
        if self._is_wanted(name):
            return Stays(Cause.WANTED)
        youngest = max(info.created, *(pod.created for pod in pods))
        if self._now - youngest < settings.min_age_seconds or not all(map(self._is_settled, pods)):
            return Stays(Cause.UNSETTLED)
        return Stays(Cause.RATE) if len(pods) > self._moves_left else None

    def _takes_moves(self, name: str) -> bool:
        """Whether the node stays in use, and may be given pods. The planner leaves out those with taints."""
        if not self._room(name).cards or self._history.has_left((state := self._ledger.nodes[name]).info.uid):
            return False
        if name in self._ledger.emptying:
            # The placer would take an emptied card as a last resort, and so undo a user's `defrag`.
            return False
        return any(pod.grants and self._is_settled(pod) for pod in state.tenants.values()) and not self._is_wanted(name)

    def _is_wanted(self, name: str) -> bool:
        """Whether a waiting pod could run on the node, once others have left it."""
        if len(self._waiting) > _MOST_KINDS_WAITING:
            return True
        if not (demands := [each.demand for each in self._waiting if name in each.nodes]):
            return False
        room = self._room(name)
        idle = NodeRoom(tuple(card.idle() for card in room.cards), trigger=room.trigger, chooser=room.chooser).shared()
        return any(self._fits(demand, idle) for demand in demands)

    def _is_settled(self, pod: PodInfo) -> bool:
        return pod.ends_at is None and pod.uid in self._ledger.bound

    def _gpu_pods(self, name: str) -> list[PodInfo]:
        return [pod for pod in self._ledger.nodes[name].tenants.values() if pod.grants]

    def _room(self, name: str) -> NodeRoom:
        return self._ledger.rooms.get(name, NO_ROOM)


class Sweep:
    """Spreads the examinations over rounds: the least used come first, yet a few that always stay hide no other."""

    def __init__(self, interval_seconds: int) -> None:
        self._seconds, self._began = _INTERVALS_PER_SWEEP * interval_seconds, 0.0
        # Those found to stay. One whose use changes is another candidate.
        self.passed: set[Candidate] = set()

    def due(self, candidates: Sequence[Candidate], now: float) -> list[Candidate]:
        """The candidates for this round. Once all have been passed, the next sweep begins, but not too soon."""
        self.passed.intersection_update(candidates)
        rest = [each for each in candidates if each not in self.passed]
        if not self.passed or (len(rest) < EXAMINED_PER_ROUND and now - self._began >= self._seconds):
            again = [each for each in candidates if each in self.passed]
            self.passed, self._began = set(), now
            rest = sorted((rest + again)[:EXAMINED_PER_ROUND])
        return rest[:EXAMINED_PER_ROUND]

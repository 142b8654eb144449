"""One pool through time. The product places, asks for nodes and consolidates; the autoscaler and mover are models."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple, cast

from allocator.autoscaling.packing import Want
from allocator.autoscaling.planner import GrowthPlanner
from allocator.backends.registry import ConfiguredLedger
from allocator.consolidation.choice import Round, Sweep
from allocator.consolidation.history import HOUR, History
from allocator.moving.emptying import LINGER_SECONDS
from allocator.moving.planning import Move, Plan
from allocator.scheduling.placer import Placer
from allocator.state.gangs import Waiting
from allocator.state.info import PodInfo
from allocator.state.pools import pool_node
from allocator.state.reservation import Stage
from benchmarks.replay.bound import best_packing_found, fewest_nodes
from benchmarks.replay.cluster import Cluster, Place
from benchmarks.replay.product import MIB_PER_THOUSANDTH, trace_demand
from benchmarks.replay.trace import Life, Node, Pod
from gpuslice.core.objects import Pod as RawPod
from gpuslice.core.rawjson import Json
from gpuslice.core.settings.install import settings_from

TICK = 10
_MOST_NODES = 5000
_REPACK_EVERY = HOUR
_FOR_EVER = float("inf")


class Delays(NamedTuple):
    """In seconds."""

    # From the request for a node, when its bill starts, until it takes pods.
    start: int = 300
    # How long a node is empty before it is removed. This is Cluster Autoscaler's default.
    removal: int = 600
    # From an eviction until the pod has gone and its replacement is Ready.
    move: int = 60


class Arrival(NamedTuple):
    at: int
    life: Life
    is_movable: bool


@dataclass
class Tally:
    # Card-hours: the bound, and the bill in three parts.
    bound: float = 0
    occupied: float = 0
    starting: float = 0
    empty: float = 0
    # Summed over hourly samples: the nodes by the bound, and in the best packing found.
    sampled_bound: int = 0
    sampled_packing: int = 0
    moves: int = 0
    emptied: int = 0
    pods: int = 0
    waited_seconds: int = 0

    @property
    def billed(self) -> float:
        return self.occupied + self.starting + self.empty


class Elastic:
    def __init__(self, node: Node, consolidation: Json, delays: Delays, seed: int) -> None:
        pool = {"name": "trace", "nodeSelector": {"pool": "trace"}, "gpus": node.cards, "model": node.model}
        pool |= {"memoryMiB": node.card_size * MIB_PER_THOUSANDTH, "maxNodes": _MOST_NODES}
        pool |= {"cpu": f"{node.cpu_milli}m", "memory": f"{node.memory_mib}Mi"}
        self._ledger = ledger = ConfiguredLedger(settings_from({"pools": [pool], "consolidation": consolidation}))
        self._placer = Placer(ledger)
        self._growth = GrowthPlanner(ledger, self._placer)
        self._node, self._delays, self._chance = node, delays, random.Random(seed)
        self.tally, self._now, self._uids = Tally(), 0, map(str, count())
        # The replay's own account of each node, which refuses an overbooking. And since when each is empty.
        self._accounts: dict[str, Cluster] = {}
        self._empty_since: dict[str, int] = {}
        self._starting: deque[int] = deque()
        # By UID.
        self._waiting: dict[str, PodInfo] = {}
        self._arrivals: dict[str, Arrival] = {}
        self._places: dict[str, tuple[str, Place]] = {}
        self._ends: dict[str, int] = {}
        self._ending: defaultdict[int, list[str]] = defaultdict(list)
        self._running: Counter[Pod] = Counter()
        # With the version of the ledger that it is for.
        self._bound = -1, 0
        self._history = History()
        self._sweep = Sweep(ledger.settings.consolidation.interval_seconds)
        # The running plan: its node, each move left with its replacement's UID, and its evictions so far.
        self._source, self._moves, self._evicted = "", deque[tuple[Move, str]](), 0
        self._next_step = 0
        self._lingering: dict[str, float] = {}

    def run(self, arrivals: Sequence[Arrival], seconds: int) -> Tally:
        due = deque(arrivals)
        for self._now in range(0, seconds, TICK):
            has_changed = self._end_pods() | self._start_nodes()
            fresh = []
            while due and due[0].at <= self._now:
                fresh.append(self._arrive(due.popleft()))
            for pod in list(self._waiting.values()) if has_changed else fresh:
                self._place(pod)
            if self._waiting and (has_changed or fresh):
                self._grow()
            if self._ledger.settings.consolidation.enabled and self._now >= self._next_step:
                self._consolidate()
            self._remove_nodes()
            self._count()
        return self.tally

    def _arrive(self, arrival: Arrival) -> PodInfo:
        uid = next(self._uids)
        self._arrivals[uid] = arrival
        self._waiting[uid] = PodInfo(uid, "trace", uid, "", trace_demand(arrival.life.pod), created=self._now)
        self.tally.pods += 1
        return self._waiting[uid]

    def _place(self, pod: PodInfo) -> None:
        # kube-scheduler filters by CPU and host memory before it calls.
        nodes = [name for name, room in self._ledger.rooms.items() if room.has_host_room(pod.demand)]
        if best := self._placer.best(pod.demand, nodes):
            del self._waiting[pod.uid]
            self._ledger.reserve(pod, best.node, best.assignment, Stage.BINDING, _FOR_EVER)
            seconds = self._arrivals[pod.uid].life.seconds
            self._bind(pod.uid, best.assignment[0], self._now + TICK * (1 + int(seconds // TICK)))

    def _bind(self, uid: str, cards: tuple[int, ...], ends: int) -> None:
        info, pod = self._ledger.reservations[uid].pod, self._arrivals[uid].life.pod
        self._ledger.set_pod(info)
        self._places[uid] = info.node, Place(0, cards)
        self._accounts[info.node].start(pod, Place(0, cards))
        self._running[pod] += 1
        self._ends[uid] = ends
        self._ending[ends].append(uid)

    def _end_pods(self) -> bool:
        ending = [uid for uid in self._ending.pop(self._now, ()) if uid in self._places]
        for uid in ending:
            self._end(uid)
        return bool(ending)

    def _end(self, uid: str) -> None:
        (node, place), pod = self._places.pop(uid), self._arrivals.pop(uid).life.pod
        self._accounts[node].end(pod, place)
        self._running[pod] -= 1
        self._ledger.forget_pod(uid)

    def _grow(self) -> None:
        wants = {uid: Want((Waiting(pod, {}, {}),)) for uid, pod in self._waiting.items()}
        missing = self._growth.decide(dict(wants.items()), {"trace": len(self._starting)}, self._now).missing["trace"]
        self._starting += [self._now + self._delays.start] * (missing - len(self._starting))

    def _start_nodes(self) -> bool:
        settings, before = self._ledger.settings, len(self._starting)
        while self._starting and self._starting[0] <= self._now:
            self._starting.popleft()
            # Names settle the placer's ties, and a cloud's tell nothing of age.
            info = pool_node(settings.pools[0], settings, self._chance.getrandbits(48)).info
            self._ledger.set_node(replace(info, created=self._now))
            self._accounts[info.name] = Cluster([self._node])
        return len(self._starting) < before

    def _remove_nodes(self) -> None:
        empty = (name for name, state in self._ledger.nodes.items() if not state.tenants)
        self._empty_since = {name: self._empty_since.get(name, self._now) for name in empty}
        for name in [name for name, since in self._empty_since.items() if self._now - since >= self._delays.removal]:
            self._ledger.forget_node(name)
            del self._accounts[name], self._empty_since[name]
            self._history = self._history.among(self._accounts, ("trace",))

    def _consolidate(self) -> None:
        settings = self._ledger.settings.consolidation
        if self._source:
            self._move()
        elif not self._waiting and not self._history.waits_after_stop(settings, self._now):
            self._choose()
        self._next_step = self._now + (self._delays.move if self._source else settings.interval_seconds)
        nodes = self._ledger.nodes
        idle = {name for name in self._lingering if name in nodes and (name == self._source or not nodes[name].tenants)}
        self._lingering = {name: self._lingering[name] for name in idle if self._now < self._lingering[name]}
        self._ledger.emptying = {
            name: frozenset(card.uuid for card in nodes[name].info.cards) for name in self._lingering
        }

    def _choose(self) -> None:
        ledger = self._ledger
        look = Round(ledger, self._placer, self._history, (), self._now)
        look.survey(ledger.rooms)
        for candidate in self._sweep.due(look.candidates(), self._now):
            name = candidate.name
            found = look.rule_out(name) or look.examine(
                name, {uid: self._raw(uid) for uid in ledger.nodes[name].tenants}
            )
            if isinstance(found, Plan):
                self._begin(name, found)
                return
            self._sweep.passed.add(candidate)

    def _raw(self, uid: str) -> RawPod:
        is_movable = self._arrivals[uid].is_movable
        kind = (
            {"apiVersion": "apps/v1", "kind": "ReplicaSet"} if is_movable else {"apiVersion": "batch/v1", "kind": "Job"}
        )
        owners = [{**kind, "name": uid, "uid": uid, "controller": True}]
        metadata = {"namespace": "trace", "name": uid, "uid": uid, "ownerReferences": owners}
        return cast(RawPod, {"metadata": metadata, "spec": {}})

    def _begin(self, node: str, plan: Plan) -> None:
        self._history = self._history.starting("", node, "trace", len(plan.moves))
        self._source, self._evicted, self._lingering[node] = node, 0, _FOR_EVER
        for move in plan.moves:
            heir = PodInfo(uid := next(self._uids), "trace", uid, "", move.pod.demand)
            self._ledger.reserve(heir, move.node, move.assignment, Stage.BOOKED, _FOR_EVER)
            self._moves.append((move, uid))

    def _move(self) -> None:
        """Completes the next move. Like the mover, it stops if a pod has been placed on the node meanwhile."""
        ledger, moves = self._ledger, self._moves
        move, heir = moves.popleft()
        ledger.release(heir)
        if (old := move.pod.uid) in self._places:
            self._arrivals[heir] = self._arrivals[old]
            self._end(old)
            pod = PodInfo(heir, "trace", heir, "", move.pod.demand, created=self._now)
            ledger.reserve(pod, move.node, move.assignment, Stage.BINDING, _FOR_EVER)
            self._bind(heir, move.assignment[0], self._ends[old])
            self._evicted += 1
            self.tally.moves += 1
        while moves and moves[0][0].pod.uid not in self._places:
            ledger.release(moves.popleft()[1])
        tenants = ledger.nodes[self._source].tenants.keys() if self._source in ledger.nodes else set()
        is_refilled = bool(tenants - {each.pod.uid for each, _ in moves})
        if is_refilled or not moves:
            while moves:
                ledger.release(moves.pop()[1])
            self._history = self._history.ending(self._now, self._evicted, done=not is_refilled)
            self._lingering[self._source] = self._now + LINGER_SECONDS * (not is_refilled)
            self.tally.emptied += not is_refilled
            self._source = ""

    def _count(self) -> None:
        tally, card_hours = self.tally, self._node.cards * TICK / HOUR
        if self._bound[0] != self._ledger.version:
            self._bound = self._ledger.version, fewest_nodes(self._running, self._node)
        bound = self._bound[1]
        tally.bound += card_hours * bound
        tally.occupied += card_hours * (len(self._accounts) - len(self._empty_since))
        tally.empty += card_hours * len(self._empty_since)
        tally.starting += card_hours * len(self._starting)
        tally.waited_seconds += TICK * len(self._waiting)
        if self._now % _REPACK_EVERY == 0:
            tally.sampled_bound += bound
            tally.sampled_packing += best_packing_found(self._running, self._node)

"""Chooses places for the next pods in kube-scheduler's queue, before it asks.

A plan holds nothing in the ledger. Other pods keep clear of it if they fit elsewhere, and it is checked again when its
pod comes, so it can neither overbook nor make a pod wait.
"""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import orjson

from allocator.scheduling.active_queue import QueuedPod
from allocator.scheduling.placer import Placement, Placer, Unfinished
from allocator.scheduling.uncharged import why_uncovered
from allocator.state.demand import Demand
from allocator.state.fit import eligible, is_open_to, takes
from allocator.state.info import NodeInfo, PodInfo
from allocator.state.ledger import Ledger
from allocator.state.predicates import exclusions, untolerated
from allocator.state.reservation import Stage
from allocator.state.room import Assignment, NodeRoom, is_within_limit, taken_per_card
from allocator.state.snapshot import Snapshot

_CONSTRAINTS_KEPT = 64


class Plan(NamedTuple):
    pod: QueuedPod
    # As it was when the cards were chosen. None if the pod fits nowhere.
    node: NodeInfo | None
    # None too for a gang's member, whose cards are booked in the ledger.
    placement: Placement | None
    # How many nodes kube-scheduler would offer us. 0 if it would then choose among them itself.
    candidates: int
    # Monotonic time.
    made: float


def still_fits(demand: Demand, room: NodeRoom, assignment: Assignment) -> bool:
    """Whether cards that were chosen for this demand, in another state of this room, would still hold it."""
    request, cards = demand.request, room.cards
    if request is None or not is_open_to(demand, room):
        return is_open_to(demand, room)
    shares = ((c.share, cards[p]) for c, chosen in zip(request.containers, assignment, strict=True) for p in chosen)
    totals = taken_per_card(request, assignment, cards).items()
    return (
        all(eligible(card, request) and takes(card, share, request) for share, card in shares)
        and all(memory <= cards[p].free_mib and cores <= cards[p].free_cores for p, (memory, cores) in totals)
        and is_within_limit(request, assignment, cards)
    )


class Lookahead:
    def __init__(self, ledger: Ledger, placer: Placer) -> None:
        self._ledger = ledger
        self._placer = placer
        # By UID, oldest first.
        self.plans: dict[str, Plan] = {}
        self._nodes_version = -1
        self._allowed = lru_cache(_CONSTRAINTS_KEPT)(self._find_allowed)

    def extend(self, queue: Iterable[QueuedPod]) -> Iterator[Plan]:
        """Plans these pods in turn, and yields each new plan. Do not change the ledger before the last.

        It stops at a pod whose nodes cannot be told: a nomination behind that pod could take CPU from it.
        """
        if self._nodes_version != self._ledger.nodes_version:
            self._nodes_version = self._ledger.nodes_version
            self._allowed.cache_clear()
        snapshot = self._with_plans(self._ledger.snapshot(), lambda _: True)
        roomy: dict[Hashable, list[str]] = {}
        for pod in queue:
            info = pod.info
            if info.uid in self.plans:
                continue
            if pod.constraints is None or (info.gang and not self.booked(info)):
                return
            allowed, soft_tainted = self._allowed(pod.constraints)
            name, placement = self.booked(info), None
            if not name:
                key = pod.constraints, info.demand.cpu_milli, info.demand.memory_bytes, info.demand.others
                if key not in roomy:
                    roomy[key] = _with_cpu_and_memory(info.demand, allowed, snapshot)
                try:
                    placement = self._best(info, roomy[key], self._ledger.open_to(info, snapshot))
                except Unfinished:
                    return
            if placement:
                name = placement.node
                snapshot.place(info, name, placement.assignment)
            candidates = len(allowed) if info.demand.request and not (pod.has_preferences or soft_tainted) else 0
            node = snapshot.node(name) if name else None
            plan = self.plans[info.uid] = Plan(pod, node, placement, candidates, time.monotonic())
            yield plan

    def booked(self, pod: PodInfo) -> str:
        """The node where the pod already has its cards: a member of a gang that is being placed, or a replacement."""
        held = self._ledger.reservations.get(pod.uid)
        return held.pod.node if held and held.stage in (Stage.HELD, Stage.BOOKED) else ""

    def planned(self, pod: PodInfo, snapshot: Snapshot) -> Placement | None:
        """The pod's planned place, if it has one and that still has room and quota in the snapshot."""
        plan = self.plans.get(pod.uid)
        if plan is None or plan.placement is None or plan.pod.info.demand != pod.demand:
            return None
        node, assignment, _ = plan.placement
        same = node in self._ledger.nodes and snapshot.node(node) is plan.node
        fits = same and still_fits(snapshot.within_quota(pod), snapshot.room(node), assignment)
        return plan.placement if fits else None

    def choose(self, pod: PodInfo, demand: Demand, nodes: list[str], snapshot: Snapshot) -> Placement | None:
        """The pod's planned place, or the best that spoils no plan of its priority or above, or else the best."""
        if self.plans:
            if (placement := self.planned(pod, snapshot)) and placement.node in nodes:
                return placement
            around = self._with_plans(snapshot.fork(), lambda p: p.priority >= pod.priority and p.uid != pod.uid)
            if placement := self._placer.best(demand, nodes, around):
                return placement
        return self._placer.best(demand, nodes, snapshot)

    def _with_plans(self, snapshot: Snapshot, counts: Callable[[PodInfo], bool]) -> Snapshot:
        for info in (plan.pod.info for plan in self.plans.values()):
            if counts(info) and (placement := self.planned(info, snapshot)):
                snapshot.place(info, placement.node, placement.assignment)
        return snapshot

    def _best(self, pod: PodInfo, nodes: list[str], snapshot: Snapshot) -> Placement | None:
        """Drops from `nodes` those that earlier plans have filled, whenever one of them would have won."""
        if why_uncovered(pod, self._ledger):
            return None
        demand = snapshot.within_quota(pod)
        while (best := self._placer.best(demand, nodes, snapshot)) and not snapshot.has_host_room(demand, best.node):
            nodes[:] = [node for node in nodes if snapshot.has_host_room(demand, node)]
        return best

    def _find_allowed(self, constraints: bytes) -> tuple[list[str], bool]:
        """The nodes that the constraints allow, and whether the pod would rather avoid some for their taints."""
        spec, nodes = orjson.loads(constraints), self._ledger.nodes
        excluded = exclusions(spec, [state.info for state in nodes.values() if state.info.uid])
        allowed = [name for name, why in excluded.items() if not why]
        taints = {taint for name in allowed for taint in nodes[name].info.taints}
        return allowed, any(untolerated(spec, taints, ("PreferNoSchedule",)))


def _with_cpu_and_memory(demand: Demand, nodes: list[str], snapshot: Snapshot) -> list[str]:
    rooms = list(snapshot.rooms_seen_by(demand, nodes))
    short = {room for room in set(rooms) if not room.has_host_room(demand)}
    return [node for node, room in zip(nodes, rooms, strict=True) if room not in short] if short else list(nodes)

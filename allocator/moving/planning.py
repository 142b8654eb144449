"""Plans moves on a snapshot: to make room for a waiting pod, or to empty a node or a card. Nothing is reserved."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, islice
from types import MappingProxyType
from typing import NamedTuple

from allocator.gangs.planning import Member, Placed, plan_gang
from allocator.moving.destinations import Destinations, is_schedulable
from allocator.moving.movable import Movable, replacement_key, replacement_of
from allocator.preemption.budgets import Budget
from allocator.scheduling.placer import Placer
from allocator.state.fit import fit
from allocator.state.info import PodInfo, unbound_pod_info
from allocator.state.ledger import Ledger
from allocator.state.node_state import NodeState
from allocator.state.room import Assignment
from allocator.state.snapshot import Snapshot
from gpuslice.core.allocation import Allocation
from gpuslice.core.objects import Pod
from gpuslice.core.quota import granted


class Move(NamedTuple):
    # As it runs now, with its node and grants.
    pod: PodInfo
    # From `replacement_key`.
    key: str
    # Where its replacement goes. `assignment` is what `Ledger.reserve` takes for `replacement_of(pod)`.
    node: str
    assignment: Assignment
    # The same cards by UUID, under the old pod's UID.
    allocation: Allocation


class Stay(NamedTuple):
    pod: PodInfo
    # Words that follow the pod's name, such as "has no controller to replace it".
    reason: str


class Plan(NamedTuple):
    # In the order to carry them out. None are needed if the goal is met already.
    moves: tuple[Move, ...] = ()
    # Why the goal cannot be reached. Then there are no moves, except from `drain`.
    obstacle: str = ""
    # The pods that stand in the way, or nearest in the way.
    staying: tuple[Stay, ...] = ()
    # Where the waiting pods go once the moves are made.
    placed: tuple[Placed, ...] = ()
    # False if the search was cut short: fewer moves may do, or a plan may exist after all.
    proven: bool = True
    # What kube-scheduler weighs for the waiting pods and the plan does not.
    not_considered: tuple[str, ...] = ()

    @property
    def reaches_goal(self) -> bool:
        return not self.obstacle


class Planner:
    """Plans on the ledger as it is now: make a new one after any await. See `Movable` for the first arguments.

    Pods leave only `sources` and go only to `destinations`, both names of nodes. `snapshot` stands in for the ledger's
    own; name its imaginary nodes among `destinations`.
    """

    def __init__(
        self,
        ledger: Ledger,
        placer: Placer,
        pods: Mapping[str, Pod],
        budgets: Sequence[Budget],
        now: float,
        *,
        min_age_seconds: float = 0,
        revisions: Mapping[str, str] = MappingProxyType({}),
        sources: Collection[str] | None = None,
        destinations: Collection[str] | None = None,
        snapshot: Snapshot | None = None,
    ) -> None:
        self._ledger, self._placer, self._pods, self._sources = ledger, placer, pods, sources
        self._snapshot = snapshot or ledger.snapshot()
        self.movable = Movable(ledger, pods, budgets, now, min_age_seconds, revisions)
        names = ledger.rooms if destinations is None else destinations
        nodes = [self._snapshot.node(name) for name in names if self._snapshot.room(name).cards]
        self._destinations = Destinations(ledger, pods, [node for node in nodes if is_schedulable(node)])

    def make_room(self, *waiting: Pod) -> Plan:
        """The fewest moves after which the waiting pod fits, or all these members of a gang."""
        pod, _ = unbound_pod_info(waiting[0], self._ledger.settings)
        nodes = Destinations(self._ledger, self._pods, [n.info for n in self._ledger.nodes.values()]).of(waiting[0])
        for count in range(4):
            for node in sorted(nodes):
                tenants = [each for each in self._tenants(node) if not self.movable.why_stays(each)]
                for leaving in islice(combinations(tenants, count), 100):
                    after = self._ledger.open_to(pod).fork()
                    after.vacate(node, leaving)
                    cards = fit(demand := after.within_quota(pod), after.room_seen_by(demand, node))
                    if cards and after.has_host_room(demand, node):
                        before = self._snapshot.fork()
                        before.place(pod, node, cards)
                        if (plan := self._rehome(leaving, before, ())).reaches_goal:
                            return plan._replace(placed=(Placed(pod, node, cards),), proven=count < 2)
        return Plan(obstacle="no moves make room for it", proven=False)

    def empty_node(self, node: str, *, onto_empty: bool = False) -> Plan:
        """Moves every GPU pod off the node, or none. Without `onto_empty`, only to nodes that have a GPU pod."""
        rooms = self._ledger.rooms
        empty = [] if onto_empty else [name for name, room in rooms.items() if not any(c.pods for c in room.cards)]
        return self._empty(self._tenants(node), self._snapshot, {node, *empty})

    def empty_card(self, node: str, uuid: str) -> Plan:
        """Moves every pod off the card, or none."""
        room, cards = self._snapshot.room(node), self._snapshot.node(node).cards
        closed = tuple(
            c._replace(usable=c.usable and card.uuid != uuid) for c, card in zip(room.cards, cards, strict=True)
        )
        pods = [pod for pod in self._tenants(node) if any(grant.uuid == uuid for grant in pod.grants)]
        return self._empty(pods, self._snapshot.fork({node: replace(room, cards=closed)}), ())

    def drain(self, nodes: Collection[str]) -> Plan:
        """What draining the nodes would do, whatever protects their pods. `staying` would be left without a card."""
        pods = [pod for node in nodes for pod in self._tenants(node)]
        return self._rehome(pods, self._snapshot, nodes)

    def _tenants(self, node: str) -> list[PodInfo]:
        return [pod for pod in self._snapshot.tenants(node) if pod.grants and pod.ends_at is None]

    def _empty(self, pods: Sequence[PodInfo], snapshot: Snapshot, barred: Collection[str]) -> Plan:
        if staying := tuple(Stay(pod, reason) for pod in pods if (reason := self.movable.why_stays(pod))):
            return Plan(obstacle="some pods may not be moved", staying=staying)
        plan = self._rehome(pods, snapshot, barred)
        return plan if plan.reaches_goal else plan._replace(moves=())

    def _rehome(self, pods: Sequence[PodInfo], snapshot: Snapshot, barred: Collection[str]) -> Plan:
        if not pods:
            return Plan()
        snapshot, old = snapshot.fork(), {pod.uid: pod for pod in pods}
        for pod in pods:
            snapshot.count(pod, granted(pod.grants), -1)
        members = [Member(replacement_of(p), self._destinations.of(self._pods[p.uid]) - set(barred)) for p in pods]
        found = plan_gang(members, self._ledger.open_to(members[0].pod, snapshot), self._placer)
        moves = tuple(self._move(old.pop(each.pod.uid), each) for each in found.placed)
        staying = tuple(Stay(pod, "has no room elsewhere") for pod in old.values())
        return Plan(moves, "some pods have no room elsewhere" if staying else "", staying)

    def _move(self, pod: PodInfo, placed: Placed) -> Move:
        request = placed.pod.demand.request
        assert request is not None
        state = NodeState(placed.node, self._ledger.settings)
        state.info = self._snapshot.node(placed.node)
        allocation = state.allocation(pod.uid, request, placed.assignment)
        return Move(pod, replacement_key(self._pods[pod.uid], request), placed.node, placed.assignment, allocation)

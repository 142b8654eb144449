"""Plans moves on a snapshot: to make room for a waiting pod, or to empty a node or a card. Nothing is reserved."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from types import MappingProxyType

from allocator.gangs.peers import rules_among
from allocator.gangs.planning import Member, Placed, plan_gang
from allocator.moving.destinations import Destinations, is_schedulable
from allocator.moving.fewest import Search, Stages
from allocator.moving.movable import Movable, belongs_to_node, replacement_key, replacement_of, why_not_replaced
from allocator.moving.outcome import Move, Plan, Stay
from allocator.moving.rehoming import NO_ROOM_TOGETHER, Rehoming, without_cards
from allocator.preemption.budgets import Budget
from allocator.preemption.planning import companions
from allocator.query.unweighed import PREFERENCES, not_considered
from allocator.scheduling.placer import Placer
from allocator.state.demand import Demand
from allocator.state.fit import Effort
from allocator.state.info import NodeInfo, PodInfo, unbound_pod_info
from allocator.state.ledger import Ledger
from allocator.state.node_state import NodeState
from allocator.state.snapshot import Snapshot
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError, counted
from gpuslice.core.objects import Pod
from gpuslice.core.pods import controller_of
from gpuslice.core.quota import granted, least_granted, over_quota
from gpuslice.core.rawjson import mapping

__all__ = ["Move", "Plan", "Planner", "Stay"]

# Room that is saved for a long wait is closed to it, whatever the waiting pod's priority.
_ANY_REPLACEMENT = PodInfo("", "", "", "", Demand(None), priority=-(2**31))


class Planner:
    """Plans on the ledger as it is now: make a new one after any await. See `Movable` for the first arguments.

    Pods go only to the nodes named in `destinations`.
    """

    def __init__(
        self,
        ledger: Ledger,
        placer: Placer,
        pods: Mapping[str, Pod],
        budgets: Sequence[Budget],
        now: float,
        *,
        revisions: Mapping[str, str] = MappingProxyType({}),
        destinations: Collection[str] | None = None,
    ) -> None:
        self._ledger, self._placer, self._pods = ledger, placer, pods
        self._snapshot = ledger.snapshot()
        self._allowed = ledger.rooms if destinations is None else destinations
        self.movable = Movable(ledger, pods, budgets, now, revisions)

    def make_room(self, waiting: Pod) -> Plan:
        """The fewest moves after which the waiting pod fits."""
        try:
            with confined("the waiting pod"):
                pod, problems = unbound_pod_info(waiting, self._ledger.settings)
        except GpusliceError as error:
            return Plan(obstacle=str(error))
        if problems or pod.demand.request is None:
            return Plan(obstacle=f"{pod.key} has no GPU request that can be read")
        nodes = Destinations(self._ledger, self._pods, self._with_cards(self._ledger.rooms)).of(waiting)
        stages = self._stages(pod)
        if (at_once := plan_gang([Member(pod, nodes)], stages.after, self._placer)).fits:
            plan = Plan(placed=tuple(at_once.placed))
        else:
            plan = self._make_room(pod, nodes, stages, companions(waiting["spec"], pod.namespace))
            plan = plan._replace(proven=plan.proven and not at_once.gave_up)
        return plan._replace(not_considered=self._unweighed([waiting]))

    def empty_node(self, node: str, *, onto_empty: bool = False) -> Plan:
        """Moves every GPU pod off the node, or none. Without `onto_empty`, only to nodes that have a GPU pod."""
        if not self._snapshot.room(node).cards:
            return Plan(obstacle=f"{node} is not a node with cards")
        others = frozenset(each.name for each in self._schedulable) - {node}
        used = others if onto_empty else frozenset(filter(self._is_used, others))
        plan = self._empty(self._tenants(node), why_stays := self.movable.why_stays_on_node, self._snapshot, used)
        if used == others or plan.reaches_goal or any(why_stays(pod) for pod, _ in plan.staying):
            return plan
        rehoming = self._rehoming(self._open(self._snapshot), Effort(), others - used)
        only_there = "has room only on a node that is empty now"
        staying = (
            Stay(pod, only_there) if reason != NO_ROOM_TOGETHER and any(rehoming.homes(pod)) else Stay(pod, reason)
            for pod, reason in plan.staying
        )
        return plan._replace(staying=tuple(staying))

    def empty_card(self, node: str, uuid: str) -> Plan:
        """Moves every pod off the card, or none. They may go to other cards of its node."""
        room = self._snapshot.room(node)
        if not room.cards or all(card.uuid != uuid for card in self._snapshot.node(node).cards):
            return Plan(obstacle=f"{node} has no card {uuid}")
        pods = [pod for pod in self._tenants(node) if any(grant.uuid == uuid for grant in pod.grants)]
        others = without_cards(room, self._snapshot.node(node), [uuid])
        return self._empty(pods, self.movable.why_stays, self._snapshot.fork({node: others}))

    def drain(self, nodes: Collection[str]) -> Plan:
        """What draining the nodes would do, whatever protects their pods. `staying` would be left without a card.

        DaemonSets' pods and static pods belong to their node, and are left out.
        """
        snapshot, gone = self._snapshot.fork(), {node for node in nodes if node in self._ledger.nodes}
        evicted = [pod for node in sorted(gone) for pod in self._tenants(node) if self._is_drained(pod)]
        lost = [Stay(pod, reason) for pod in evicted if (reason := self._why_not_recreated(pod))]
        pods = [pod for pod in evicted if not self._why_not_recreated(pod)]
        for node in gone:
            snapshot.remove_pods(node, snapshot.tenants(node))
        left = Destinations(self._ledger, self._pods, [n for n in self._schedulable if n.name not in gone], gone)
        members = []
        for namespace in sorted({pod.namespace for pod in pods}):
            raws = [self._pods[pod.uid] for pod in pods if pod.namespace == namespace]
            rules = rules_among([(raw["spec"], mapping(raw, "metadata", "labels")) for raw in raws], namespace)
            for pod, raw, own in zip((p for p in pods if p.namespace == namespace), raws, rules, strict=True):
                members.append(Member(replacement_of(pod), left.of(raw), own))
        snapshot = self._open(snapshot)
        found = plan_gang(members, snapshot, self._placer)
        placed = {each.pod.uid for each in found.placed}
        # These pods' quota is back already.
        rehoming = Rehoming(snapshot, self._placer, lambda pod: left.of(self._pods[pod.uid]), Effort())
        homeless = (replace(pod, grants=()) for pod in pods if pod.uid not in placed)
        reasons = {pod.uid: rehoming.why_homeless(pod) or NO_ROOM_TOGETHER for pod in homeless}
        staying = (*lost, *(Stay(pod, reasons[pod.uid]) for pod in pods if pod.uid in reasons))
        return Plan(
            self._moves(pods, found.placed),
            f"{counted(len(staying), 'pod')} would be left without a card" if staying else "",
            staying,
            proven=found.fits or NO_ROOM_TOGETHER not in reasons.values(),
            not_considered=self._unweighed(self._pods[pod.uid] for pod in pods),
        )

    def _make_room(self, waiting: PodInfo, nodes: Collection[str], stages: Stages, beside: Sequence[Budget]) -> Plan:
        def why_stays(pod: PodInfo) -> str:
            if reason := self.movable.why_stays(pod):
                return reason
            return "is a pod that the waiting one must run beside" if any(each.covers(pod) for each in beside) else ""

        rehoming = self._rehoming(stages.before, effort := Effort())
        search = Search(waiting, stages, rehoming, why_stays, self.movable.is_guarded, effort)
        sources = [node for node in nodes if is_schedulable(self._snapshot.node(node))]
        if (found := search.run(sources)) is None:
            plan = self._why_no_room(waiting, sources, stages.after, search)
            staying = tuple(Stay(pod, self.movable.why_stays_on_node(pod) or why) for pod, why in plan.staying)
            return plan._replace(staying=staying, proven=search.is_proven)
        moves = self._moves(found.leaving, found.replacements)
        return Plan(moves, placed=(found.placed,), proven=search.is_proven or len(moves) <= 1)

    def _stages(self, waiting: PodInfo) -> Stages:
        """The cluster as the replacements find it, and as the waiting pod does once the terminating ones have gone."""
        snapshot = self._ledger.snapshot(waiting.uid)
        after = snapshot.fork()
        for pod in self._ledger.bound.values():
            if pod.ends_at is not None and after.room(pod.node).cards:
                after.remove_pods(pod.node, [pod])
        after.set_aside(self._ledger.saved_from(waiting), Demand(None))
        return Stages(self._open(snapshot, [waiting.uid]), after)

    def _why_no_room(self, pod: PodInfo, nodes: Collection[str], after: Snapshot, search: Search) -> Plan:
        assert pod.demand.request is not None
        if not nodes:
            return Plan(obstacle=f"{pod.key} may use none of the nodes where room could be made")
        sizes = {(card.size_mib, card.mig) for node in nodes for card in after.room(node).cards}
        if over := over_quota(after.quota_uses(pod), least_granted(pod.demand.request, sizes)):
            return Plan(obstacle=f"{pod.key} waits for quota, which no move frees: {over}")
        if nearest := search.nearest():
            node, staying = nearest
            in_the_way = counted(len(staying), "pod")
            return Plan(obstacle=f"the nearest is {node}, with {in_the_way} in the way", staying=tuple(staying))
        saved = ", beside the room that is saved for a longer wait" if self._ledger.saved_from(pod) else ""
        return Plan(obstacle=f"{pod.key} fits no node that it may use, even an empty one{saved}")

    def _empty(
        self,
        pods: Sequence[PodInfo],
        why_stays: Callable[[PodInfo], str],
        snapshot: Snapshot,
        nodes: frozenset[str] | None = None,
    ) -> Plan:
        if staying := [Stay(pod, reason) for pod in pods if (reason := why_stays(pod))]:
            return Plan(obstacle=f"{counted(len(staying), 'pod')} may not be moved", staying=tuple(staying))
        rehoming, proven = self._rehoming(self._open(snapshot), Effort(), nodes), True
        homeless = ((pod, rehoming.why_homeless(pod)) for pod in pods)
        if not (staying := [Stay(pod, self.movable.why_stays_on_node(pod) or why) for pod, why in homeless if why]):
            if (found := rehoming.place(pods)).fits:
                return Plan(self._moves(pods, found.placed))
            placed, proven = {each.pod.uid for each in found.placed}, not found.gave_up
            staying = [Stay(pod, NO_ROOM_TOGETHER) for pod in pods if pod.uid not in placed]
        obstacle = f"{counted(len(staying), 'pod')} would have nowhere to go"
        return Plan(obstacle=obstacle, staying=tuple(staying), proven=proven and not rehoming.gave_up)

    def _rehoming(self, snapshot: Snapshot, effort: Effort, nodes: frozenset[str] | None = None) -> Rehoming:
        narrowed: Callable[[frozenset[str]], frozenset[str]] = cache(
            lambda all_: all_ if nodes is None else all_ & nodes
        )
        return Rehoming(snapshot, self._placer, lambda p: narrowed(self._destinations.of(self._pods[p.uid])), effort)

    def _open(self, snapshot: Snapshot, but_for: Collection[str] = ()) -> Snapshot:
        """A fork without the room that is saved for waiting pods, but for those with these UIDs."""
        fork = snapshot.fork()
        fork.set_aside([p for p in self._ledger.saved_from(_ANY_REPLACEMENT) if p.uid not in but_for], Demand(None))
        return fork

    def _moves(self, pods: Iterable[PodInfo], replacements: Iterable[Placed]) -> tuple[Move, ...]:
        """Those that give quota back come first, so that no step exceeds a cap that the whole plan keeps."""
        by_uid, moves = {pod.uid: pod for pod in pods}, []
        for new, node, assignment in replacements:
            request, state = new.demand.request, NodeState(node, self._ledger.settings)
            assert request is not None
            state.info = self._snapshot.node(node)
            key = replacement_key(self._pods[new.uid], request)
            moves.append(Move(by_uid[new.uid], key, node, assignment, state.allocation(new.uid, request, assignment)))

        def growth(move: Move) -> int:
            held = move.allocation.held(self._pods[move.pod.uid]["spec"])
            return granted(held).memory_mib - granted(move.pod.grants).memory_mib

        return tuple(sorted(moves, key=lambda move: (growth(move), move.pod.key)))

    def _unweighed(self, pods: Iterable[Pod]) -> tuple[str, ...]:
        names = chain(*(not_considered(pod["spec"], self._ledger, ()) for pod in pods))
        return tuple(name for name in dict.fromkeys(names) if name not in PREFERENCES)

    def _is_drained(self, pod: PodInfo) -> bool:
        return pod.uid not in self._pods or not belongs_to_node(self._pods[pod.uid])

    def _why_not_recreated(self, pod: PodInfo) -> str:
        if (raw := self._pods.get(pod.uid)) is None or pod.demand.request is None:
            return self.movable.why_stays(pod)
        return "" if controller_of(raw) else why_not_replaced(raw)

    def _tenants(self, node: str) -> list[PodInfo]:
        """The pods that hold cards on the node, or may, and are not leaving by themselves."""
        return [pod for pod in self._snapshot.tenants(node) if (pod.grants or pod.unaccounted) and pod.ends_at is None]

    def _is_used(self, node: str) -> bool:
        """Whether the node has a GPU pod that is not leaving."""
        return any(pod.grants and pod.ends_at is None for pod in self._snapshot.tenants(node))

    def _with_cards(self, nodes: Iterable[str]) -> list[NodeInfo]:
        return [self._snapshot.node(name) for name in nodes if self._snapshot.room(name).cards]

    @cached_property
    def _schedulable(self) -> list[NodeInfo]:
        return [node for node in self._with_cards(self._allowed) if is_schedulable(node)]

    @cached_property
    def _destinations(self) -> Destinations:
        return Destinations(self._ledger, self._pods, self._schedulable)

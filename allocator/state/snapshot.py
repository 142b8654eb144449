"""Answers "what if": the cluster's room with pods and nodes added or removed, while the ledger stays as it is."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import repeat

from allocator.state.demand import Demand
from allocator.state.info import NodeInfo, PodInfo
from allocator.state.node_state import NodeState
from allocator.state.quotas import Quotas
from allocator.state.room import NO_ROOM, Assignment, NodeRoom, granted_in
from gpuslice.core.quota import CapUse, Granted, granted, least_granted, most_granted, over_quota
from gpuslice.core.quota_scopes import PodScope
from gpuslice.core.request.selector import CardSelector

# Of a pod that is over its quota on any card.
NO_ALLOWANCE = (0, 0)
_HOST_ROOM_SAVED = "the CPU, memory or the like that it needs is saved for a longer wait"


class Snapshot:
    """A changeable view of the ledger. It stores only its changes, and is valid until the ledger changes."""

    __slots__ = ("_changed", "_counted", "_is_current", "_nodes", "_quotas", "_removed", "_rooms", "_sizes", "_taken")

    def __init__(
        self,
        nodes: Mapping[str, NodeState],
        rooms: Mapping[str, NodeRoom],
        is_current: Callable[[], bool],
        quotas: Quotas,
        card_sizes: Collection[tuple[int, bool]],
    ) -> None:
        self._nodes, self._rooms, self._is_current = nodes, rooms, is_current
        self._quotas, self._sizes = quotas, card_sizes
        self._changed: dict[str, NodeRoom] = {}
        self._removed: set[str] = set()
        # By node and resource: the change in the use of what rooms leave out.
        self._taken: dict[tuple[str, str], int] = {}
        # By namespace with a cap: the change in what its pods are granted. Forks share the inner dicts.
        self._counted: dict[str, dict[PodScope, Granted]] = {}

    def fork(self, rooms: Mapping[str, NodeRoom] | None = None) -> "Snapshot":
        """A copy that changes apart from this one. `rooms` replace those of their nodes."""
        fork = Snapshot(self._nodes, self._rooms, self._is_current, self._quotas, self._sizes)
        fork._changed, fork._removed = {**self._changed, **(rooms or {})}, set(self._removed)
        fork._taken, fork._counted = dict(self._taken), dict(self._counted)
        return fork

    def detached(self) -> "Snapshot":
        """A fork that outlasts changes to the ledger, for an estimate made in several turns. Reserve nothing by it."""
        fork = self.fork()
        fork._nodes, fork._rooms, fork._is_current = dict(self._nodes), dict(self._rooms), lambda: True
        return fork

    def room(self, node: str) -> NodeRoom:
        return self._changed.get(node) or self._rooms.get(node, NO_ROOM)

    def node(self, name: str) -> NodeInfo:
        return self._nodes[name].info

    def has_host_room(self, demand: Demand, node: str) -> bool:
        """Whether the node exists, and has enough left of all that kube-scheduler weighs."""
        if node not in self._nodes or not self.room(node).has_host_room(demand):
            return False
        return all(amount <= self.left(node, resource) for resource, amount in demand.others)

    def left(self, node: str, resource: str) -> int:
        """What is free on the node of a resource in `Demand.others`."""
        return self._nodes[node].left(resource) - self._taken.get((node, resource), 0)

    def tenants(self, node: str) -> list[PodInfo]:
        """The ledger's pods on the node that have not been removed."""
        return [pod for pod in self._nodes[node].tenants.values() if pod.uid not in self._removed]

    def rooms_seen_by(self, demand: Demand, nodes: Collection[str]) -> Iterable[NodeRoom]:
        """The nodes' shared rooms in order, with the cards that the pod rules out by UUID marked as not selected."""
        if not self._is_current():
            raise RuntimeError("the ledger has changed since this snapshot was taken")
        rooms: Iterable[NodeRoom] = map(self._rooms.get, nodes, repeat(NO_ROOM))
        if len(nodes) < len(self._changed):
            rooms = [self.room(name).shared() for name in nodes]
        elif self._changed:
            rooms = map({name: room.shared() for name, room in self._changed.items()}.get, nodes, rooms)
        selector = demand.request.selector if demand.request else None
        if selector and (selector.use_uuids or selector.avoid_uuids):
            made: dict[object, NodeRoom] = {}
            return [self._marked(name, room, selector, made) for name, room in zip(nodes, rooms, strict=True)]
        return rooms

    def room_seen_by(self, demand: Demand, node: str) -> NodeRoom:
        """`rooms_seen_by` for one node, at a cost that does not grow with the snapshot's changes."""
        room, selector = self.room(node).shared(), demand.request.selector if demand.request else None
        by_uuid = selector and (selector.use_uuids or selector.avoid_uuids)
        return self._marked(node, room, selector, {}) if selector and by_uuid else room

    def quota_uses(self, pod: PodInfo) -> tuple[CapUse, ...]:
        """The caps that cover the pod, and the use of each."""
        if pod.namespace not in self._quotas.caps:
            return ()
        uses = self._quotas.uses(pod.namespace, self._counted.get(pod.namespace))
        return tuple(use for use in uses if use.cap.covers(pod.scope))

    def within_quota(self, pod: PodInfo) -> Demand:
        """The pod's demand, changed so that it fits only where it would be within its caps."""
        request = pod.demand.request
        if request is None or not (uses := self.quota_uses(pod)):
            return pod.demand
        # Scores are cached by demand, so an allowance that rules out nothing, or everything, is always written alike.
        most = most_granted(request, self._sizes)
        if not over_quota(uses, most):
            return pod.demand
        allowance = NO_ALLOWANCE
        if not over_quota(uses, least_granted(request, self._sizes)):
            memory = min((most.memory_mib, *(use.left for use in uses if use.cap.capped == "memory")))
            allowance = memory, min((most.cores, *(use.left for use in uses if use.cap.capped == "cores")))
        return replace(pod.demand, request=replace(request, allowance=allowance))

    def place(self, pod: PodInfo, node: str, assignment: Assignment) -> None:
        """Takes room and quota for a pod. Find the assignment for its demand `within_quota`."""
        if pod.demand.request and pod.namespace in self._quotas.caps:
            self.count(pod, granted_in(pod.demand.request, assignment, self.room(node).cards), 1)
        self.add_pod(pod.demand, node, assignment)

    def count(self, pod: PodInfo, amount: Granted, times: int) -> None:
        """Takes quota, and no room, for this many pods of that namespace and scope."""
        totals = self._counted.get(pod.namespace, {})
        self._counted[pod.namespace] = {**totals, pod.scope: totals.get(pod.scope, Granted()).plus(amount, times)}

    def add_pod(self, demand: Demand, node: str, assignment: Assignment) -> None:
        """Takes room, and no quota, for a pod. To be able to take that back, add it to a fork."""
        self._changed[node] = self.room(node).after(demand, assignment)
        self._take(node, demand, 1)

    def remove_pods(self, node: str, pods: Iterable[PodInfo]) -> None:
        """Frees what the ledger's pods hold on the node, each once. A closed node stays so: they have yet to go."""
        state = self._nodes[node]
        present = {pod.uid: pod for pod in pods if pod.uid in state.tenants and pod.uid not in self._removed}
        self._removed.update(present)
        self._changed[node] = state.without(self.room(node), present.values())
        for pod in present.values():
            self._take(node, pod.demand, -1)
            self._count_tenant(pod, -1)

    def vacate(self, node: str, pods: Collection[PodInfo]) -> None:
        """Frees the room of these tenants and not their quota, for which nobody is evicted and nothing is saved."""
        self.remove_pods(node, pods)
        for pod in pods:
            self._count_tenant(pod, 1)

    def release(self, reserved: PodInfo) -> None:
        """Undoes a pod's reservation altogether, so that the pod does not stand in its own way."""
        if (node := reserved.node) in self._rooms:
            self.remove_pods(node, [reserved])
            state, uid = self._nodes[node], reserved.uid
            closed, busy = state.why_closed(ignoring=uid), state.is_busy(ignoring=uid)
            self._changed[node] = replace(self._changed[node], closed=closed, busy=busy)
        else:
            self._count_tenant(reserved, -1)

    def restore_pod(self, pod: PodInfo) -> None:
        """Puts a removed pod back on the cards that it had."""
        self._removed.remove(pod.uid)
        self._changed[pod.node] = self._nodes[pod.node].with_back(self.room(pod.node), pod)
        self._take(pod.node, pod.demand, 1)
        self._count_tenant(pod, 1)

    def set_aside(self, saved: Iterable[PodInfo], against: Demand) -> None:
        """Takes the room and quota that are saved for these pods, free or not, from what a pod may have."""
        saved = [pod for pod in saved if self.room(pod.node).cards]
        passed = {pod.node for pod in saved if self.has_host_room(against, pod.node)}
        for pod in saved:
            self._changed[pod.node] = self._nodes[pod.node].with_back(self.room(pod.node), pod)
            self._take(pod.node, pod.demand, 1)
            self._count_tenant(pod, 1)
        for node in passed:
            # kube-scheduler weighs these, and knows nothing of what is saved.
            if not self.has_host_room(against, node) and not self.room(node).closed:
                self._changed[node] = replace(self.room(node), closed=_HOST_ROOM_SAVED)

    def add_node(self, node: NodeState) -> None:
        self.add_nodes([node])

    def add_nodes(self, nodes: Iterable[NodeState]) -> None:
        """Each call copies the table of nodes, so add many at once."""
        added = {node.info.name: node for node in nodes}
        rooms = {name: node.room().shared() for name, node in added.items()}
        self._nodes = {**self._nodes, **added}
        self._changed |= rooms
        self._sizes = {*self._sizes, *((card.size_mib, card.mig) for room in {*rooms.values()} for card in room.cards)}

    def remove_node(self, name: str) -> None:
        self._nodes = {other: state for other, state in self._nodes.items() if other != name}
        self._changed[name] = NO_ROOM

    def _count_tenant(self, pod: PodInfo, sign: int) -> None:
        if pod.namespace in self._quotas.caps:
            self.count(pod, granted(pod.grants), sign)

    def _take(self, node: str, demand: Demand, sign: int) -> None:
        for resource, amount in demand.others:
            self._taken[node, resource] = self._taken.get((node, resource), 0) + sign * amount

    def _marked(self, node: str, room: NodeRoom, selector: CardSelector, made: dict[object, NodeRoom]) -> NodeRoom:
        if not room.cards:
            return room
        accepted = tuple([selector.accepts(c.uuid, c.model, c.mig) for c in self._nodes[node].info.cards])
        if all(accepted):
            return room
        if (room, accepted) not in made:
            cards = (c if ok else c._replace(selected=False) for c, ok in zip(room.cards, accepted, strict=True))
            made[room, accepted] = replace(room, cards=tuple(cards)).shared()
        return made[room, accepted]

"""Who holds what on every card.

Bound pods come from the API server and can be listed again at any time. Reservations cover the gap between a decision
and seeing its result there. Nothing here awaits, so checking for room and reserving it cannot be interleaved.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from allocator.state.backend import Backend
from allocator.state.demand import Demand
from allocator.state.gangs import Gangs
from allocator.state.info import NodeInfo, PodInfo, bound_pod_info, node_info
from allocator.state.node_state import NodeState
from allocator.state.quotas import Quotas
from allocator.state.reservation import Reservation, Stage
from allocator.state.room import Assignment, NodeRoom
from allocator.state.saved import SavedRoom
from allocator.state.snapshot import Snapshot
from gpuslice.core.allocation import Grant, held_per_card
from gpuslice.core.native_quota import read_native
from gpuslice.core.objects import Node, Pod
from gpuslice.core.pods import is_finished
from gpuslice.core.quota import CapUse, OverQuota, granted, over_quota, read_caps
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import ALL_CORES
from gpuslice.core.settings.install import Settings


class Ledger:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        self.settings = settings
        self.backend = backend
        self.nodes: dict[str, NodeState] = {}
        self.bound: dict[str, PodInfo] = {}
        self.reservations: dict[str, Reservation] = {}
        self.quotas = Quotas()
        self.saved = SavedRoom(settings, self._saved_changed)
        self.gangs = Gangs(settings)
        # By node: the UUIDs of cards that are being emptied, or lately were. The placer takes them last.
        self.emptying: Mapping[str, frozenset[str]] = {}
        # How many cards there are, by MiB less the headroom and by whether they are MIG instances.
        self._card_sizes: Counter[tuple[int, bool]] = Counter()
        # How many pods hold cards, by priority.
        self.priorities: Counter[int] = Counter()
        # Grow with every change of room, and with every change to a node itself.
        self.version = self.nodes_version = 0
        # Grows also when a pod is bound or starts to terminate, or quota is freed: that changes who can be evicted.
        self.tenancy_version = 0
        # Called with a node's name when something may fit there that did not before.
        self.on_room_freed: list[Callable[[str], None]] = []
        # Called when a node is uncordoned, and when a GPU node joins or loses a taint.
        self.on_uncordoned: list[Callable[[], None]] = []
        # Called once for each pod, when it is first seen bound.
        self.on_pod_bound: list[Callable[[PodInfo], None]] = []
        self._node_names: dict[str, str] = {}
        self._rooms: dict[str, NodeRoom] = {}
        self._stale_rooms: set[str] = set()
        self.quotas.on_freed.append(self._quota_freed)

    @property
    def rooms(self) -> Mapping[str, NodeRoom]:
        """Each node's free room, by node name."""
        while self._stale_rooms:
            name = self._stale_rooms.pop()
            if name in self.nodes and self.nodes[name].info.uid:
                self._rooms[name] = self.nodes[name].room().shared()
            else:
                self._rooms.pop(name, None)
        return self._rooms

    def snapshot(self, uid: str = "") -> Snapshot:
        """The cluster as it is now, to try changes on. The reservation of the pod with this UID is left out."""
        version = self.version
        snapshot = Snapshot(self.nodes, self.rooms, lambda: self.version == version, self.quotas, self._card_sizes)
        if reservation := self.reservations.get(uid):
            snapshot.release(reservation.pod)
        return snapshot

    def saved_from(self, pod: PodInfo) -> list[PodInfo]:
        """The pods whose saved room this one may not take: all but its own gang and those of lower priority."""
        saved = self.saved.pods
        if not saved or pod.uid in saved or self.is_claimant(pod.uid):
            return []
        size = self.gangs.size(pod.gang) if pod.gang else None
        if size and self._replaces_member(pod, size):
            # The others cannot finish without it, and the waiter may need their cards.
            return []
        own = pod.gang if size else None
        others = (each for each in saved.values() if each.priority >= pod.priority and (not own or each.gang != own))
        return [each for each in others if each.uid not in self.reservations and each.uid not in self.bound]

    def _replaces_member(self, pod: PodInfo, size: int) -> bool:
        """Whether the pod's gang holds cards, and is short of its size without this pod."""
        state = self.gangs.states.get(pod.gang) if pod.gang else None
        if state is None or not any(each.grants for each in state.staying):
            return False
        booked = sum(uid != pod.uid and uid in self.reservations for uid in state.waiting)
        return len(state.staying) + booked < size

    def open_to(self, pod: PodInfo, snapshot: Snapshot | None = None) -> Snapshot:
        """The snapshot, by default `snapshot(pod.uid)`, or a fork without the room that is saved from this pod."""
        snapshot = snapshot or self.snapshot(pod.uid)
        if saved := self.saved_from(pod):
            snapshot = snapshot.fork()
            snapshot.set_aside(saved, pod.demand)
        return snapshot

    def booked_room(self, pod: PodInfo, node: str) -> Snapshot:
        """`snapshot(pod.uid)` without the node's claims. They overlap pods that are leaving, but never a booking."""
        snapshot = self.snapshot(pod.uid)
        snapshot.vacate(node, [each for each in snapshot.tenants(node) if self.is_claimant(each.uid)])
        return snapshot

    def is_claimant(self, uid: str) -> bool:
        return uid in self.reservations and self.reservations[uid].stage is Stage.CLAIMED

    def room_for(self, uid: str, node: str) -> NodeRoom:
        """The node's room, not counting this pod's own reservation."""
        if node not in self.rooms:
            raise KeyError(node)
        return self.snapshot(uid).room(node).shared()

    def quota_uses(self, pod: PodInfo) -> tuple[CapUse, ...]:
        """The caps that cover the pod and their use, not counting its own reservation."""
        return self.snapshot(pod.uid).quota_uses(pod) if pod.namespace in self.quotas.caps else ()

    def within_quota(self, pod: PodInfo) -> Demand:
        """The demand to find cards for. Do not await between this call and `reserve`."""
        return self.snapshot(pod.uid).within_quota(pod) if pod.namespace in self.quotas.caps else pod.demand

    def unreadable_nodes(self) -> list[NodeInfo]:
        return [state.info for state in self.nodes.values() if state.info.problem]

    def unreadable_pods(self) -> list[PodInfo]:
        """The bound pods that could not be read in full, or that run on cards which nothing readable names."""
        return [pod for pod in self.bound.values() if pod.problem or pod.unaccounted]

    def observe_node(self, node: Node) -> None:
        self.set_node(node_info(node, self.backend))

    def set_node(self, facts: NodeInfo) -> None:
        state = self._state(facts.name)
        if state.info == facts:
            return
        self._node_names.pop(state.info.uid, None)
        if facts.uid:
            self._node_names[facts.uid] = facts.name
        self._card_sizes += self._sizes_of(facts)
        self._card_sizes -= self._sizes_of(state.info)
        uncordoned = bool(facts.uid) and state.info.unschedulable and not facts.unschedulable
        opened = bool(facts.cards) and not (state.info.cards and set(state.info.taints) <= set(facts.taints))
        state.info = facts
        self.nodes_version += 1
        self._changed(state, freed=True)
        for listener in self.on_uncordoned if uncordoned or opened else ():
            listener()
        for pod in list(state.tenants.values()):
            if any(map(_is_unsized, pod.grants)) and pod.uid in self.bound:
                self.set_pod(pod)

    def forget_node(self, uid: str) -> None:
        if name := self._node_names.get(uid):
            self.set_node(NodeInfo(name))

    def observe_quota(self, quota: Json) -> None:
        metadata = quota["metadata"]
        self.quotas.observe(metadata["uid"], metadata["namespace"], read_caps(quota, self.settings), read_native(quota))

    def observe_pod(self, pod: Pod) -> None:
        self.saved.observe(pod)
        if is_finished(pod):
            self.forget_pod(pod["metadata"]["uid"])
        elif pod["spec"].get("nodeName"):
            self.set_pod(bound_pod_info(pod, self.backend, self.settings))
            self.gangs.read_tie(pod)
        else:
            self.gangs.observe_unbound(pod)

    def set_pod(self, pod: PodInfo) -> None:
        """Records a bound pod, in place of its reservation."""
        known = self.bound.get(pod.uid)
        if known is not None and known.grants and not pod.grants:
            # Losing its record does not take a container off its card.
            pod = replace(
                pod, grants=known.grants, demand=known.demand, labels=known.labels, scope=known.scope, unaccounted=False
            )
        if any(map(_is_unsized, pod.grants)):
            pod = self._with_whole_cards(pod)
        if pod == known:
            return
        reservation = self.reservations.pop(pod.uid, None)
        self.bound[pod.uid] = pod
        self.tenancy_version += bool(pod.grants)
        expected = reservation.pod if reservation else known
        self._exchange(expected, pod)
        foreseen = expected is not None and (expected.node, expected.grants) == (pod.node, pod.grants)
        if not foreseen and (pod.grants or pod.demand.resources):
            self.nodes[pod.node].arrivals += 1
        self.gangs.set_bound(pod)
        if known is None:
            for listener in self.on_pod_bound:
                listener(pod)

    def mark_terminating(self, uid: str, ends_at: float) -> None:
        """Records an eviction that the watch has yet to report. `ends_at` is in Unix time."""
        if (pod := self.bound.get(uid)) and pod.ends_at is None:
            self.set_pod(replace(pod, ends_at=ends_at))

    def forget_pod(self, uid: str) -> None:
        self.release(uid)
        self._exchange(self.bound.pop(uid, None), None)
        self.gangs.forget(uid)
        self.saved.forget(uid)

    def reserve(self, pod: PodInfo, node: str, assignment: Assignment, stage: Stage, expires: float) -> Reservation:
        """Reserves `assignment` for a pod that holds nothing yet. Do not await between the fit check and this call."""
        if pod.uid in self.bound or pod.uid in self.reservations:
            raise ValueError(f"pod {pod.key} already has room in the ledger")
        state, request = self.nodes[node], pod.demand.request
        pod = replace(pod, node=node)
        allocation = None
        if request is not None:
            allocation = state.allocation(pod.uid, request, assignment)
            grants = held_per_card((c.phase, allocation.containers[c.name]) for c in request.containers)
            queues = stage in (Stage.HELD, Stage.BINDING) and bool(state.info.offer and state.info.offer.one_at_a_time)
            pod = replace(pod, grants=grants, awaits_plugin=queues)
        reservation = self.reservations[pod.uid] = Reservation(
            pod, allocation, stage, expires, state.info, state.arrivals
        )
        self._exchange(None, pod)
        return reservation

    def reserve_all(
        self, placed: Iterable[tuple[PodInfo, str, Assignment]], stage: Stage, expires: float
    ) -> list[Reservation]:
        """Calls `reserve` for every pod, or undoes them all. It checks nothing: find the places on one snapshot."""
        reservations = []
        with ExitStack() as undo:
            for pod, node, assignment in placed:
                reservations.append(self.reserve(pod, node, assignment, stage, expires))
                undo.callback(self.release, pod.uid)
            undo.pop_all()
        return reservations

    def holds(self, reservation: Reservation) -> bool:
        """Whether the reservation is still in force. After any await it may not be."""
        return self.reservations.get(reservation.pod.uid) is reservation

    def is_outdated(self, reservation: Reservation) -> bool:
        """Whether the node has changed, or another scheduler has bound a pod there, since the cards were chosen."""
        state = self.nodes[reservation.pod.node]
        return state.info is not reservation.node or state.arrivals != reservation.arrivals

    def over_quota(self, reservation: Reservation) -> OverQuota | None:
        """A cap that has been lowered, or filled by pods that we did not place, since the cards were chosen."""
        return over_quota(self.quota_uses(reservation.pod), granted(reservation.pod.grants))

    def is_unsent(self, uid: str) -> bool:
        """Whether the pod has a hold or a claim. Unlike a Binding, those can be taken back."""
        return uid in self.reservations and self.reservations[uid].stage is not Stage.BINDING

    def is_being_bound(self, uid: str) -> bool:
        """Whether the pod has a Binding under way, or one that the watch has yet to show."""
        return uid in self.reservations and self.reservations[uid].stage is Stage.BINDING

    def extend(self, reservation: Reservation, expires: float) -> None:
        reservation.expires = expires

    def start_binding(self, reservation: Reservation) -> None:
        """Turns a hold into a Binding that is being sent."""
        reservation.stage, reservation.sending = Stage.BINDING, True

    def mark_sent(self, reservation: Reservation, check_at: float, in_doubt_until: float | None = None) -> None:
        """Records that a Binding has landed, or with `in_doubt_until` that it may have. It is due at `check_at`."""
        reservation.sending, reservation.expires, reservation.in_doubt_until = False, check_at, in_doubt_until

    def due_bindings(self, now: float) -> list[Reservation]:
        """The sent Bindings that the watch should have reported by now."""
        return [
            r for r in self.reservations.values() if r.stage is Stage.BINDING and not r.sending and r.expires <= now
        ]

    def reassign(self, booking: Reservation, assignment: Assignment) -> None:
        """Moves a reservation whose Binding has not been sent to other cards of its node."""
        self.release(booking.pod.uid)
        moved = self.reserve(booking.pod, booking.pod.node, assignment, booking.stage, booking.expires)
        booking.pod, booking.allocation = moved.pod, moved.allocation
        booking.node, booking.arrivals = moved.node, moved.arrivals
        self.reservations[moved.pod.uid] = booking

    def release(self, uid: str) -> None:
        if reservation := self.reservations.pop(uid, None):
            self._exchange(reservation.pod, None)

    def release_unsent(self, due: float | None = None) -> None:
        """Drops the holds and claims that have expired by `due`, or all of them."""
        for uid, reservation in list(self.reservations.items()):
            if self.is_unsent(uid) and (due is None or reservation.expires <= due):
                self.release(uid)

    def _with_whole_cards(self, pod: PodInfo) -> PodInfo:
        """The pod with all the memory of its whole cards, as far as its node has listed them yet."""
        cards = self.nodes[pod.node].info.cards if pod.node in self.nodes else ()
        sizes = {card.uuid: max(0, card.memory_mib - self.settings.headroom_mib) for card in cards}
        grants = (g._replace(memory_mib=sizes.get(g.uuid, 0)) if _is_unsized(g) else g for g in pod.grants)
        return replace(pod, grants=tuple(grants))

    def _sizes_of(self, node: NodeInfo) -> Counter[tuple[int, bool]]:
        return Counter((max(0, card.memory_mib - self.settings.headroom_mib), card.mig) for card in node.cards)

    def _saved_changed(self, pod: PodInfo) -> None:
        self.version += 1
        if pod.node in self.nodes:
            self._changed(self.nodes[pod.node], freed=True)
        if pod.namespace in self.quotas.caps:
            for listener in self.quotas.on_freed:
                listener(pod.namespace)

    def _quota_freed(self, _namespace: str) -> None:
        self.tenancy_version += 1

    def _exchange(self, old: PodInfo | None, new: PodInfo | None) -> None:
        self.quotas.exchange(old, new)
        if old is not None:
            self.nodes[old.node].remove(old.uid)
            if old.grants:
                self.priorities -= Counter((old.priority,))
        if new is not None:
            self._state(new.node).add(new)
            if new.grants:
                self.priorities[new.priority] += 1
        if old is not None and new is not None and _footprint(old) == _footprint(new):
            return
        if new is not None:
            self._changed(self.nodes[new.node], freed=False)
        if old is not None:
            self._changed(self.nodes[old.node], freed=True)

    def _state(self, name: str) -> NodeState:
        if name not in self.nodes:
            self.nodes[name] = NodeState(name, self.settings)
        return self.nodes[name]

    def _changed(self, state: NodeState, *, freed: bool) -> None:
        name = state.info.name
        self.version += 1
        self.tenancy_version += 1
        self._stale_rooms.add(name)
        if not state.info.uid and not state.tenants:
            del self.nodes[name]
            self._stale_rooms.discard(name)
            self._rooms.pop(name, None)
        if freed:
            for listener in self.on_room_freed:
                listener(name)


def _is_unsized(grant: Grant) -> bool:
    """Whether this is a whole card as another system's scheduler records it, with no memory."""
    return not grant.memory_mib and grant.cores == ALL_CORES


def _footprint(pod: PodInfo) -> object:
    return pod.node, pod.demand, pod.grants, pod.awaits_plugin, pod.is_stalled, pod.unaccounted

"""Keeps a plan's room in the ledger: each move's destination, and the room that the moves free for a waiting pod.

A replacement has a new UID, so a stand-in holds its booking until the first new pod with the same key comes. Nothing
here awaits.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from allocator.moving.movable import replacement_key
from allocator.scheduling.placer import Placer, Unfinished
from allocator.state.demand import Demand
from allocator.state.fit import is_open_to
from allocator.state.info import PodInfo, unbound_pod_info
from allocator.state.ledger import Ledger
from allocator.state.reservation import Reservation, Stage
from allocator.state.snapshot import Snapshot
from gpuslice.core.allocation import Grant
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.move_plan import Awaited, MovePlan, PlannedMove
from gpuslice.core.objects import Pod
from gpuslice.core.pods import controller_of, is_ready

# Of a sibling's UID. A workload can have thousands, and the progress must fit a ConfigMap.
UID_PREFIX = 13
_NO_DEMAND = Demand(None)


def key_of(pod: Pod, ledger: Ledger) -> str:
    """The pod's `replacement_key`. Empty if it cannot be read."""
    try:
        with confined("the pod"):
            return replacement_key(pod, unbound_pod_info(pod, ledger.settings)[0].demand.request)
    except GpusliceError:
        return ""


@dataclass(slots=True, eq=False)
class Booking:
    move: PlannedMove
    grants: tuple[Grant, ...]
    priority: int
    # Set once the pod may have been evicted. Until then nobody can inherit the booking.
    awaited: Awaited | None = None
    # The replacement, as it was when it came.
    heir: PodInfo | None = None
    is_ready: bool = False
    # The old pod, for the CPU, memory and quota that its replacement will need. A new leader may not know it.
    old: PodInfo | None = None
    reservation: Reservation | None = None
    # The old pod's room, from its end until the replacement is placed, in case that fits nowhere else.
    way_back: Reservation | None = None
    # The UIDs of the pods that have gone since the eviction. kube-scheduler can still ask about one.
    ended: set[str] = field(default_factory=set)


class Bookings:
    def __init__(self, plan: MovePlan, ledger: Ledger, placer: Placer) -> None:
        self._plan, self._ledger, self._placer = plan, ledger, placer
        # By the index of each move that is not over.
        self.open: dict[int, Booking] = {}
        # The move whose pod may have been evicted.
        self.under_way: Booking | None = None
        # The pod that the room is made for, while it exists.
        self.waiter: PodInfo | None = None
        # That pod has been bound.
        self.is_served = False
        # Why a replacement could not have its booking. It then gets the freed room, ahead of the waiting pod.
        self.setback = ""
        self._claim: Reservation | None = None

    def observe_pod(self, pod: Pod) -> None:
        """Notices the replacement, and whether it is Ready."""
        if self.waiter and self.waiter.uid == pod["metadata"]["uid"] and pod["spec"].get("nodeName"):
            self.is_served = True
        if (booking := self.under_way) is None or booking.awaited is None:
            return
        self._consider(pod, booking, booking.awaited)
        if booking.heir and booking.heir.uid == pod["metadata"]["uid"]:
            booking.is_ready = is_ready(pod)
            if "deletionTimestamp" in pod["metadata"]:
                self.forget_pod(booking.heir.uid)

    def forget_pod(self, uid: str) -> None:
        """Call it once the ledger has forgotten the pod, and before anything else can take its room or quota."""
        if self.waiter and self.waiter.uid == uid:
            self.waiter = None
        if booking := self.under_way:
            booking.ended.add(uid)
            if booking.heir and booking.heir.uid == uid:
                booking.heir, booking.is_ready = None, False
            if uid == booking.move.pod.uid:
                self.keep()

    def before_filter(self, pod: Pod) -> None:
        """Brings the reservations up to date before any pod is placed. The watch may not have shown this one yet."""
        if (booking := self.under_way) and booking.awaited:
            self._consider(pod, booking, booking.awaited)
        uid, heir = pod["metadata"]["uid"], booking.heir if booking else None
        held = self._ledger.reservations.get(uid)
        if held and held.stage is Stage.HELD and any(each and each.uid == uid for each in (heir, self.waiter)):
            # Its last try came to nothing, so it starts from its planned room again.
            self._ledger.release(uid)
        self.keep()

    def refused(self, uid: str, offered: Collection[str]) -> None:
        """Hears that a pod fits none of the nodes offered. A replacement gives up a booking that is of no use to it."""
        booking = self.under_way
        if booking is None or booking.heir is None or booking.heir.uid != uid or self.setback:
            return
        node = booking.move.destination
        if node in offered and self.book(booking) and self._is_usable(booking.heir, booking):
            # It waits for quota, which the old pod has yet to give up.
            return
        self.setback = f"{booking.heir.key}, which replaces {booking.move.pod.name}, could not be placed on {node}"
        self._release(self._claim)
        self.keep()

    def keep(self) -> None:
        """Hands the booking under way to its heir, and takes back room that a failed bind has given up."""
        if self.under_way:
            self.book(self.under_way)
            self._keep_way_back(self.under_way)
        self.claim()

    def book(self, booking: Booking) -> bool:
        """Reserves the move's destination, unless that is done or needless. False if its room has been taken."""
        ledger, heir, node = self._ledger, booking.heir, booking.move.destination
        held = booking.reservation if booking.reservation and ledger.holds(booking.reservation) else None
        own = ledger.reservations.get(heir.uid) if heir else None
        if heir and (self.setback or heir.uid in ledger.bound or (own and own is not held)):
            self._release(booking.reservation)
            return True
        holder = self._holder(booking)
        if held and (held.pod.uid, held.pod.namespace) == (holder.uid, holder.namespace):
            return True
        self._release(held)
        if node not in ledger.rooms or not (held or self._is_free(node, booking.grants)):
            return False
        request = holder.demand.request
        if (cards := ledger.nodes[node].assignment(request, booking.move.cards) if request else ()) is None:
            return False
        booking.reservation = ledger.reserve(holder, node, cards, Stage.BOOKED, math.inf)
        return True

    def claim(self) -> bool:
        """Claims the room that the waiting pod has once the others have left. False if there would be none."""
        ledger, node, moved = self._ledger, self._plan.goal.node, {move.pod.uid for move in self._plan.moves}
        pod = self.waiter
        if self.setback:
            pod, moved = self.under_way.heir if self.under_way else None, set()
        if pod is None or pod.uid in ledger.bound or pod.uid in ledger.reservations:
            return True
        if node not in ledger.rooms:
            return False
        way_back = self.under_way.way_back if self.under_way else None
        snapshot = ledger.snapshot(way_back.pod.uid if way_back else "")
        snapshot.vacate(node, [each for each in snapshot.tenants(node) if each.uid in moved or each.ends_at])
        try:
            place = self._placer.best(snapshot.within_quota(pod), [node], snapshot)
        except Unfinished:
            return False
        if place is None or not snapshot.has_host_room(pod.demand, node):
            return False
        self._claim = ledger.reserve(pod, node, place.assignment, Stage.CLAIMED, math.inf)
        return True

    @property
    def waiter_has_other_room(self) -> bool:
        """Whether the waiting pod is bound, or has a reservation that is not the plan's claim."""
        if self.waiter is None:
            return self.is_served
        own = self._ledger.reservations.get(self.waiter.uid)
        return self.waiter.uid in self._ledger.bound or (own is not None and own is not self._claim)

    def close(self, index: int) -> None:
        booking = self.open.pop(index)
        self._release(booking.way_back)
        self._release(booking.reservation)
        if booking is self.under_way:
            self.under_way = None

    def close_all(self, *, but_under_way: bool = False) -> None:
        for index in [i for i, booking in self.open.items() if not (but_under_way and booking is self.under_way)]:
            self.close(index)
        if not (but_under_way and self.setback):
            self._release(self._claim)
        self.waiter = None

    def _consider(self, pod: Pod, booking: Booking, awaited: Awaited) -> None:
        metadata, old = pod["metadata"], booking.move.pod
        if booking.heir or metadata["namespace"] != old.namespace or "deletionTimestamp" in metadata:
            return
        uid = metadata["uid"]
        if uid == old.uid or uid in booking.ended or not controller_of(pod):
            return
        if key_of(pod, self._ledger) == awaited.key and uid[:UID_PREFIX] not in awaited.siblings:
            booking.heir, _ = unbound_pod_info(pod, self._ledger.settings)

    def _holder(self, booking: Booking) -> PodInfo:
        """Whom the booking is held for. It takes the old pod's place in the quota, so has no namespace until then."""
        ref = booking.move.pod
        namespace = "" if ref.uid in self._ledger.bound else ref.namespace
        if booking.heir:
            return replace(booking.heir, namespace=namespace)
        stand_in = PodInfo(f"after-{ref.uid}", namespace, ref.name, "", _NO_DEMAND, booking.grants)
        if old := booking.old:
            stand_in = replace(stand_in, demand=replace(old.demand, request=None), scope=old.scope)
        return replace(stand_in, priority=booking.priority)

    def _keep_way_back(self, booking: Booking) -> None:
        ledger, old, node = self._ledger, booking.move.pod, booking.move.source
        held = booking.awaited.held if booking.awaited else ()
        if self.setback or (booking.heir and booking.heir.uid in ledger.bound):
            self._release(booking.way_back)
        # Only once: a stronger pod may take it.
        elif held and not booking.way_back and old.uid not in ledger.bound and self._is_free(node, held):
            stand_in = PodInfo(f"back-{old.uid}", "", old.name, "", _NO_DEMAND, held, priority=booking.priority)
            booking.way_back = ledger.reserve(stand_in, node, (), Stage.BOOKED, math.inf)

    def _is_usable(self, heir: PodInfo, booking: Booking) -> bool:
        node = booking.move.destination
        snapshot = self._ledger.booked_room(heir, node)
        return is_open_to(heir.demand, snapshot.room(node)) and _has_room(snapshot, node, booking.grants)

    def _is_free(self, node: str, grants: tuple[Grant, ...]) -> bool:
        """The plan's own claim overlaps pods that are leaving. Any other claim has taken the room."""
        own = self._claim.pod.uid if self._claim and self._ledger.holds(self._claim) else ""
        return node in self._ledger.rooms and _has_room(self._ledger.snapshot(own), node, grants)

    def _release(self, reservation: Reservation | None) -> None:
        if reservation and self._ledger.holds(reservation):
            self._ledger.release(reservation.pod.uid)


def _has_room(snapshot: Snapshot, node: str, grants: tuple[Grant, ...]) -> bool:
    cards = {card.uuid: room for card, room in zip(snapshot.node(node).cards, snapshot.room(node).cards, strict=True)}
    return all(
        (card := cards.get(grant.uuid))
        and card.takes_pods
        and 0 <= grant.memory_mib <= card.free_mib
        and 0 <= grant.cores <= card.free_cores
        for grant in grants
    )

"""One node in the ledger: its info, its tenants, and the room that follows from them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from allocator.state.demand import IN_INIT
from allocator.state.info import NodeInfo, PodInfo
from allocator.state.room import Assignment, CardRoom, NodeRoom
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.inventory import Card
from gpuslice.core.request.model import ALL_CORES, PodRequest
from gpuslice.core.settings.install import Settings

_UNUSED = (0, 0, 0)


class NodeState:
    __slots__ = (
        "_card_rooms",
        "_card_rooms_of",
        "_card_use",
        "_cpu_milli",
        "_memory_bytes",
        "_resource_use",
        "_settings",
        "anti_affinity",
        "arrivals",
        "info",
        "tenants",
    )

    def __init__(self, name: str, settings: Settings) -> None:
        self._settings = settings
        # Pods can be seen before their node and after it, so a state may have only a name.
        self.info = NodeInfo(name)
        # By UID: bound pods, and pods with room reserved here.
        self.tenants: dict[str, PodInfo] = {}
        # Counts the pods that took cards or managed resources here other than as we had reserved them.
        self.arrivals = 0
        # How many tenants have required anti-affinity, by topology key.
        self.anti_affinity: Counter[str] = Counter()
        self._card_use: dict[str, tuple[int, int, int]] = {}
        # By UUID, for the info in `_card_rooms_of`. A pod changes few cards, so the rest are kept.
        self._card_rooms: dict[str, CardRoom] = {}
        self._card_rooms_of = self.info
        self._resource_use: Counter[str] = Counter()
        self._cpu_milli = self._memory_bytes = 0

    def add(self, pod: PodInfo) -> None:
        self.tenants[pod.uid] = pod
        self._count(pod, 1)

    def remove(self, uid: str) -> None:
        self._count(self.tenants.pop(uid), -1)

    def _count(self, pod: PodInfo, sign: int) -> None:
        self._cpu_milli += sign * pod.demand.cpu_milli
        self._memory_bytes += sign * pod.demand.memory_bytes
        for name, amount in (*pod.demand.resources, *pod.demand.others):
            _add(self._resource_use, name, sign * amount)
        for key in pod.anti_affinity:
            _add(self.anti_affinity, key, sign)
        for grant in pod.grants:
            self._card_rooms.pop(grant.uuid, None)
            memory, cores, pods = self._card_use.pop(grant.uuid, _UNUSED)
            if pods + sign:
                self._card_use[grant.uuid] = (memory + sign * grant.memory_mib, cores + sign * grant.cores, pods + sign)

    def room(self) -> NodeRoom:
        info, offer = self.info, self.info.offer
        if self._card_rooms_of is not info:
            self._card_rooms, self._card_rooms_of = {}, info
        return NodeRoom(
            cards=tuple([self._card_rooms.get(card.uuid) or self._card_room(card) for card in info.cards]),
            free_cpu_milli=info.cpu_milli - self._cpu_milli,
            free_memory_bytes=info.memory_bytes - self._memory_bytes,
            resources=self._resources_left(),
            trigger=offer.trigger if offer else "",
            closed=self.why_closed(),
            busy=self.is_busy(),
            chooser=offer.chooser if offer else None,
        )

    def left(self, resource: str) -> int:
        """How much no tenant has requested of a resource other than CPU and memory."""
        return self.info.resources.get(resource, 0) - self._resource_use[resource]

    def _resources_left(self) -> tuple[tuple[str, int], ...]:
        listed, managed = self.info.resources, self._settings.managed_resources
        left = [(name, amount - self._resource_use[name]) for name, amount in listed.items() if name in managed]
        if self.info.checks_init_containers:
            left += [(IN_INIT + name, 0) for name in sorted(managed - listed.keys())]
        return tuple(left)

    def _card_room(self, card: Card) -> CardRoom:
        positions = {each.index: position for position, each in enumerate(self.info.cards)} if card.nvlink else {}
        memory, cores, pods = self._card_use.get(card.uuid, _UNUSED)
        size = max(0, card.memory_mib - self._settings.headroom_mib)
        # The headroom is there to be used by others, so outside use fills it first.
        outside = min(size, max(0, card.outside_mib - self._settings.headroom_mib))
        max_pods = self._settings.max_pods_per_gpu
        room = self._card_rooms[card.uuid] = CardRoom(
            model=card.model,
            size_mib=size,
            free_mib=size - memory - outside,
            free_cores=ALL_CORES - cores,
            pods=pods,
            max_pods=max_pods if card.max_pods is None else min(max_pods, card.max_pods),
            usable=card.healthy and card.uuid not in self.info.cordoned,
            numa=card.numa,
            nvlink=tuple(positions[index] for index in card.nvlink if index in positions),
            mig=card.mig,
            outside_mib=outside,
        )
        return room

    def is_busy(self, *, ignoring: str = "") -> bool:
        """Whether a new pod would queue for the device plugin. `ignoring` is the UID of a pod to leave out."""
        if self.info.offer is None or not self.info.offer.one_at_a_time:
            return False
        return any(pod.awaits_plugin and pod.uid != ignoring for pod in self.tenants.values())

    def why_closed(self, *, for_operator: bool = False, ignoring: str = "") -> str:
        """Why the node takes no GPU pod now, or "". Tenants read this, so a pod is named only for an operator."""

        def blame(pod: PodInfo, cause: str, fix: str) -> str:
            return f"pod {pod.key} {cause}; {fix}" if for_operator else f"a pod {cause}; `gpuslice doctor` names it"

        offer = self.info.offer
        if offer is None or not offer.inventory.cards:
            return self.info.problem
        if offer.inventory.draining:
            return "the device plugin is stopped or stopping"
        if self.info.resources.get(offer.trigger, 0) <= 0:
            return f"kubelet lists no {offer.trigger}, so the device plugin is down or not yet registered"
        pods = [pod for pod in self.tenants.values() if pod.uid != ignoring]
        if unaccounted := next((pod for pod in pods if pod.unaccounted), None):
            return blame(unaccounted, "runs here with no readable record of its cards", "delete it")
        unknown = self._card_use.keys() - {card.uuid for card in self.info.cards}
        doubtful = set(filter(offer.may_offer_again, unknown))
        if doubtful and (holder := next((pod for pod in pods if any(g.uuid in doubtful for g in pod.grants)), None)):
            return blame(holder, "holds a card that this device plugin cannot identify", "delete it or drain the node")
        if offer.one_at_a_time and any(pod.is_stalled for pod in pods):
            return "kubelet has not answered for a pod that is now terminating; check kubelet and the device plugin"
        return ""

    def terminating_gpu_pods(self) -> list[PodInfo]:
        return [pod for pod in self.tenants.values() if pod.grants and pod.ends_at is not None]

    def without(self, room: NodeRoom, pods: Iterable[PodInfo]) -> NodeRoom:
        """`room` as it would be once these tenants have gone."""
        return room.changed(((pod.demand, self._held_by(pod)) for pod in pods), -1)

    def with_back(self, room: NodeRoom, pod: PodInfo) -> NodeRoom:
        """`room` with a tenant that `without` took off it."""
        return room.changed([(pod.demand, self._held_by(pod))], 1)

    def _held_by(self, pod: PodInfo) -> dict[int, tuple[int, int]]:
        cards = self.info.cards
        return {p: (g.memory_mib, g.cores) for g in pod.grants for p, card in enumerate(cards) if card.uuid == g.uuid}

    def assignment(self, request: PodRequest, uuids: Mapping[str, Sequence[str]]) -> Assignment | None:
        """Where these cards, given by container name, are in the room. None unless they are what the request needs."""
        positions = {card.uuid: position for position, card in enumerate(self.info.cards)}
        chosen = [(c.share.cards, uuids.get(c.name, ())) for c in request.containers]
        if any(not len(cards) == len(positions.keys() & cards) == count for count, cards in chosen):
            return None
        return tuple(tuple(positions[uuid] for uuid in cards) for _, cards in chosen)

    def allocation(self, pod_uid: str, request: PodRequest, assignment: Assignment) -> Allocation:
        cards, headroom = self.info.cards, self._settings.headroom_mib
        containers = {
            c.name: tuple(
                Grant(card.uuid, c.share.memory_on(card.memory_mib - headroom, card.mig), c.share.cores)
                for card in map(cards.__getitem__, chosen)
            )
            for c, chosen in zip(request.containers, assignment, strict=True)
        }
        return Allocation(pod_uid, self.info.name, containers)


def _add(totals: Counter[str], key: str, amount: int) -> None:
    """Adds to a total, and drops one that comes to zero: pods choose the keys, so they could pile up."""
    totals[key] += amount
    if not totals[key]:
        del totals[key]

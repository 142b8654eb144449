"""Finds places for the replacements of pods that still run, all or none."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

from allocator.gangs.planning import GangPlan, Member, plan_gang
from allocator.moving.movable import replacement_of
from allocator.scheduling.placer import Placer, Unfinished
from allocator.state.demand import Demand
from allocator.state.fit import Effort, fits, needs_search
from allocator.state.info import NodeInfo, PodInfo
from allocator.state.room import NodeRoom
from allocator.state.snapshot import Snapshot
from gpuslice.core.quota import granted

NO_ROOM_ELSEWHERE = "fits on no other card"
NO_ROOM_TOGETHER = "fits elsewhere by itself, but not once the other pods have their room"
# Beyond one for each pod, which is enough to lose no arrangement.
_SPARE_NODES = 4
# In steps of about 10 microseconds.
_NODES_PER_STEP = 2
_STEPS_PER_POD = 100
_STEPS_TO_GIVE_UP = 5000


class Rehoming:
    """`snapshot` has the room that is free before any eviction, and `nodes_of` says where a replacement may go."""

    def __init__(
        self, snapshot: Snapshot, placer: Placer, nodes_of: Callable[[PodInfo], frozenset[str]], effort: Effort
    ) -> None:
        self._snapshot, self._placer, self._nodes_of, self._effort = snapshot, placer, nodes_of, effort
        self._members: dict[str, Member] = {}
        self._fitting: dict[object, list[str]] = {}
        self._most_free: dict[frozenset[str], int] = {}
        # The search for some pod's cards was cut short.
        self.gave_up = False

    def member(self, pod: PodInfo) -> Member:
        if pod.uid not in self._members:
            self._members[pod.uid] = Member(replacement_of(pod, self._snapshot), self._nodes_of(pod))
        return self._members[pod.uid]

    def homes(self, pod: PodInfo) -> Iterable[str]:
        """The nodes that have room and quota for this pod's replacement by itself, the best first."""
        member = self.member(pod)
        nodes = self._with_cards(pod, self._within_quota(pod))
        return (node for node in nodes if self._snapshot.has_host_room(member.pod.demand, node))

    def why_homeless(self, pod: PodInfo) -> str:
        """Why the pod has nowhere to go even by itself, as words that follow its name. Empty if it has."""
        if any(self.homes(pod)):
            return ""
        member, snapshot = self.member(pod), self._snapshot
        demand, request = member.pod.demand, member.pod.demand.request
        if not member.nodes:
            return "may use none of the nodes that it could be moved to"
        if any(snapshot.has_host_room(demand, node) for node in self._with_cards(pod, demand)):
            return "would exceed its namespace's quota on the cards that have room"
        if any(self._with_cards(pod, demand)):
            return "lacks CPU, memory or the like on the nodes that have a card for it"
        if request and request.most_mib and any(c.share.memory_mib is None for c in request.containers):
            unlimited = replace(demand, request=replace(request, most_mib=None))
            if any(self._with_cards(pod, unlimited)):
                return "would take more than it is charged for on the larger cards that have room"
        if (any_size := replacement_of(pod).demand) != demand and any(self._with_cards(pod, any_size)):
            return "would get less memory than it has now on the cards that have room"
        return NO_ROOM_ELSEWHERE

    def place(self, pods: Sequence[PodInfo], snapshot: Snapshot | None = None) -> GangPlan:
        """Places the replacements together. `snapshot` may have less room than the one given at first, never more."""
        snapshot = (snapshot or self._snapshot).fork()
        for pod in pods:
            snapshot.count(pod, granted(pod.grants), -1)
        if not pods:
            return GangPlan([], snapshot)
        # The best few nodes of each, so that the cost of a trial does not grow with the cluster.
        near = frozenset(chain(*(islice(self.homes(pod), len(pods) + _SPARE_NODES) for pod in pods)))
        near -= {pod.node for pod in pods if snapshot.room(pod.node).chooser}
        members = [member._replace(nodes=near & member.nodes) for member in map(self.member, pods)]
        plan = plan_gang(members, snapshot, self._placer)
        self._effort.steps += _STEPS_PER_POD * len(pods) * (1 if plan.fits else 4) + _STEPS_TO_GIVE_UP * plan.gave_up
        # With several cards to a pod, only some arrangements are tried.
        has_wide = len(pods) > 1 and any(_is_wide(member.pod.demand) for member in members)
        return plan._replace(gave_up=not plan.fits and (plan.gave_up or has_wide))

    def _within_quota(self, pod: PodInfo) -> Demand:
        """The replacement's demand, given the quota that the pod itself gives back."""
        new = self.member(pod).pod
        if not self._snapshot.quota_uses(new):
            return new.demand
        snapshot = self._snapshot.fork()
        snapshot.count(pod, granted(pod.grants), -1)
        return snapshot.within_quota(new)

    def _with_cards(self, pod: PodInfo, demand: Demand) -> Iterable[str]:
        """The nodes whose cards hold this demand of the pod's replacement, the best first."""
        nodes = self._fitting_nodes(demand, self.member(pod).nodes)
        return (node for node in nodes if node != pod.node or self._can_change_cards(pod, demand))

    def _can_change_cards(self, pod: PodInfo, demand: Demand) -> bool:
        """Whether a move within the pod's node, which has room for it, could do more than put it back where it is."""
        room, held = self._snapshot.room_seen_by(demand, pod.node), {grant.uuid for grant in pod.grants}
        if room.chooser:
            # A device plugin that chooses cards itself would choose otherwise once the old pod has gone.
            return False
        return _is_wide(demand) or fits(demand, without_cards(room, self._snapshot.node(pod.node), held))

    def _fitting_nodes(self, demand: Demand, nodes: frozenset[str]) -> list[str]:
        if nodes not in self._most_free:
            cards = (card for node in nodes for card in self._snapshot.room(node).cards if card.takes_pods)
            self._most_free[nodes] = max((card.free_mib for card in cards), default=0)
            self._effort.steps += len(nodes) // _NODES_PER_STEP
        # In a full cluster this settles most pods, however many sizes they come in.
        if demand.request and any(
            (c.share.memory_mib or 1) > self._most_free[nodes] for c in demand.request.containers
        ):
            return []
        if (demand, nodes) not in self._fitting:
            self._effort.steps += _STEPS_PER_POD + len(nodes) // _NODES_PER_STEP
            found = None
            with suppress(Unfinished):
                found = self._placer.fitting(demand, nodes, self._snapshot)
            self.gave_up |= found is None
            self._fitting[demand, nodes] = [node for _, node in sorted((each.cost, each.node) for each in found or ())]
        return self._fitting[demand, nodes]


def without_cards(room: NodeRoom, node: NodeInfo, uuids: Collection[str]) -> NodeRoom:
    """The node's room with these cards out of use."""
    cards = zip(room.cards, node.cards, strict=True)
    return replace(
        room, cards=tuple(left._replace(usable=False) if card.uuid in uuids else left for left, card in cards)
    )


def _is_wide(demand: Demand) -> bool:
    request = demand.request
    return request is not None and (needs_search(request) or request.containers[0].share.cards > 1)

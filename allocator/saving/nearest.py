"""Chooses the cards that are nearest to fitting a pod or gang: those where the fewest MiB must be given back."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from heapq import nsmallest
from math import inf
from typing import NamedTuple

from allocator.gangs.planning import Member, Placed, plan_gang
from allocator.scheduling.placer import Placer
from allocator.state.demand import Demand
from allocator.state.fit import Effort, TooComplex, eligible, fit, is_open_to, takes
from allocator.state.info import PodInfo
from allocator.state.room import Assignment, CardRoom, NodeRoom, by_room
from allocator.state.snapshot import Snapshot
from gpuslice.core.request.model import ALL_CORES, Share

# Admission shares the event loop, so these bound the time of one choice.
_NODES_PER_MEMBER, _MORE_NODES, _NODES_PASSED_OVER = 2, 8, 200
_STEPS = 20_000
# Members, and pairs of a kind of member and a node.
_MOST_NEEDED, _MOST_WEIGHED = 512, 4096


class Saving(NamedTuple):
    places: tuple[Placed, ...]
    # How many MiB the tenants of those cards must give back. Cores count as their part of the card's memory.
    distance: int


def nearest(
    members: Sequence[Member],
    needed: int,
    snapshot: Snapshot,
    placer: Placer,
    kept: Sequence[Placed] = (),
    lasting: Collection[str] = (),
) -> Saving | None:
    """Where to save room for `needed` members, or None if they would not fit even once the tenants have gone.

    None too for members that are too many, or too unlike, to weigh in a second.

    `kept` is the last choice, which stands unless another is at most half as far. The tenants whose UIDs are in
    `lasting` are taken to stay for ever. Quota is taken as it is now, since room is not saved for want of quota.
    """
    emptied = _Emptied(snapshot, lasting)
    kinds = {member.kind: member for member in members}
    count = _NODES_PER_MEMBER * needed + _MORE_NODES
    if needed > _MOST_NEEDED or sum(min(count, len(member.nodes)) for member in kinds.values()) > _MOST_WEIGHED:
        return None
    near = {kind: _near_nodes(member, count, snapshot, emptied) for kind, member in kinds.items()}
    places = _plan([m._replace(nodes=near[m.kind]) for m in members], needed, snapshot, emptied.snapshot, placer)
    best = Saving(tuple(places), distance(places, snapshot)) if places else None
    if len(kept) == needed and _still_fit(kept, members, emptied):
        last = Saving(tuple(kept), distance(kept, snapshot))
        if best is None or not 2 * best.distance <= last.distance > 0:
            return last
    return best


def distance(places: Sequence[Placed], snapshot: Snapshot) -> int:
    trial = _beside_tenants(places, snapshot)
    cards = {(node, position) for _, node, assignment in places for chosen in assignment for position in chosen}
    on_cards = sum(_overdrawn(trial.room(node).cards[position]) for node, position in cards)
    return on_cards + sum(_lacks_host_room(trial.room(node)) for node in {node for node, _ in cards})


def in_the_way(places: Sequence[Placed], snapshot: Snapshot) -> set[str]:
    """The UIDs of the tenants of those chosen cards that have too little room."""
    trial, found = _beside_tenants(places, snapshot), set[str]()
    for _, node, assignment in places:
        room, cards = trial.room(node), trial.node(node).cards
        short = {cards[p].uuid for chosen in assignment for p in chosen if _overdrawn(room.cards[p])}
        on_short = [pod for pod in _on_cards(snapshot, node) if any(grant.uuid in short for grant in pod.grants)]
        found.update(pod.uid for pod in (_on_cards(snapshot, node) if _lacks_host_room(room) else on_short))
    return found


class _Emptied:
    """The cluster without its GPU pods. A node is emptied when it is first asked about."""

    def __init__(self, snapshot: Snapshot, lasting: Collection[str]) -> None:
        self.snapshot, self._lasting = snapshot.fork(), lasting
        self.effort = Effort(patience=_STEPS // 10)

    def empty(self, node: str) -> None:
        self.snapshot.vacate(node, [pod for pod in _on_cards(self.snapshot, node) if pod.uid not in self._lasting])


def _near_nodes(member: Member, count: int, snapshot: Snapshot, emptied: _Emptied) -> frozenset[str]:
    """The nodes that look nearest, of those that would hold the member once empty. It empties them."""
    demand, names, near = snapshot.within_quota(member.pod), list(member.nodes), list[str]()
    bounds = map(_LEAST_DISTANCE(demand), snapshot.rooms_seen_by(demand, names))
    for bound, node in nsmallest(count + _NODES_PASSED_OVER, zip(bounds, names, strict=True)):
        if bound == inf or len(near) == count:
            break
        emptied.empty(node)
        if _cards(demand, node, snapshot, emptied.snapshot, emptied.effort):
            near.append(node)
    return frozenset(near)


def _least_distance(demand: Demand, room: NodeRoom) -> float:
    """A lower bound, with no search: the distance of the container that is furthest from fitting by itself."""
    if (request := demand.request) is None or room.closed:
        return inf
    cards = [(card, idle) for card in room.cards if eligible(idle := card.idle(), request)]

    def alone(share: Share) -> float:
        gaps = sorted(_gap(card, share) for card, idle in cards if takes(idle, share, request))
        return sum(gaps[: share.cards]) if len(gaps) >= share.cards else inf

    return max(map(alone, {container.share for container in request.containers}))


_LEAST_DISTANCE = by_room(_least_distance)


def _plan(members: list[Member], needed: int, now: Snapshot, emptied: Snapshot, placer: Placer) -> list[Placed]:
    """Gives each member in turn its nearest cards. The gang planner has the last word on whether they go together."""
    places = _each_nearest(members, needed, now, emptied)
    if len(places) == needed and not any(member.rules.avoids or member.rules.seeks for member in members):
        return places
    favoured = {pod.uid: node for pod, node, _ in places}
    plan = plan_gang([m._replace(favoured=favoured.get(m.pod.uid, "")) for m in members], emptied, placer, needed)
    if not plan.fits:
        return []
    places = _each_nearest([Member(pod, frozenset([node])) for pod, node, _ in plan.placed], needed, now, emptied)
    return places if len(places) == needed else plan.placed


def _each_nearest(members: Sequence[Member], needed: int, now: Snapshot, emptied: Snapshot) -> list[Placed]:
    now, emptied, effort = now.fork(), emptied.fork(), Effort(patience=_STEPS // 10)
    places, taken = list[Placed](), Counter[str]()
    # By demand, then node. Only the node that a member takes is weighed again.
    options: dict[Demand, dict[str, tuple[float, Assignment]]] = {}
    for member in members:
        demand = emptied.within_quota(member.pod)
        known = options.setdefault(demand, {})
        for node in sorted(member.nodes - known.keys()):
            cards = _cards(demand, node, now, emptied, effort)
            before = sum(map(_overdrawn, now.room(node).cards))
            after = now.room(node).after(_as_needed(demand), cards) if cards else None
            more = sum(map(_overdrawn, after.cards)) - before + _lacks_host_room(after) if after else inf
            known[node] = more, cards or ()
        # Members that avoid each other mostly do so by node.
        allowed = member.nodes - taken.keys() if member.rules.avoids else member.nodes
        more, node = min(((known[node][0], node) for node in allowed), default=(inf, ""))
        if more < inf:
            places.append(Placed(member.pod, node, known[node][1]))
            now.add_pod(_as_needed(demand), node, known[node][1])
            emptied.place(*places[-1])
            taken[node] += 1
            for each in options.values():
                each.pop(node, None)
        if len(places) == needed:
            break
    return places


def _cards(demand: Demand, node: str, now: Snapshot, emptied: Snapshot, effort: Effort) -> Assignment | None:
    """Cards that hold the pod on the emptied node, those first that are nearest to holding it now."""
    if not emptied.has_host_room(demand, node) or effort.steps > _STEPS:
        return None
    room, present = emptied.room_seen_by(demand, node), now.room(node).cards
    # A rank is not told a card's position, so it rides in a field that has no bearing on what fits.
    numbered = replace(room, cards=tuple(card._replace(numa=position) for position, card in enumerate(room.cards)))

    def rank(card: CardRoom, share: Share) -> float:
        before, actual = room.cards[card.numa or 0], present[card.numa or 0]
        # With the pod's other containers on it.
        actual = actual.adding(before.free_mib - card.free_mib, before.free_cores - card.free_cores, pods=0)
        # Among cards that have the room, the tightest.
        return _gap(actual, share) or -1 / (1 + max(0, actual.free_mib))

    with suppress(TooComplex):
        return fit(demand, numbered, rank, effort)
    return None


def _still_fit(places: Sequence[Placed], members: Sequence[Member], emptied: _Emptied) -> bool:
    """Whether the members may still have these very cards, once those are empty."""
    nodes = {member.pod.uid: member.nodes for member in members}
    if not all(node in nodes.get(pod.uid, ()) and emptied.snapshot.room(node).cards for pod, node, _ in places):
        return False
    for _, node, _ in places:
        emptied.empty(node)
    trial = emptied.snapshot.fork()
    for pod, node, assignment in places:
        demand, chosen = trial.within_quota(pod), {position for cards in assignment for position in cards}
        room = trial.room_seen_by(demand, node)
        if not is_open_to(demand, room) or not trial.has_host_room(demand, node) or max(chosen) >= len(room.cards):
            return False
        after = room.after(demand, assignment).cards
        if not all(room.cards[p].offered and not _overdrawn(after[p]) for p in chosen):
            return False
        trial.place(pod, node, assignment)
        if any(use.used > use.cap.hard for use in trial.quota_uses(pod)):
            return False
    return True


def _beside_tenants(places: Sequence[Placed], snapshot: Snapshot) -> Snapshot:
    trial = snapshot.fork()
    for pod, node, assignment in places:
        trial.add_pod(_as_needed(pod.demand), node, assignment)
    return trial


def _on_cards(snapshot: Snapshot, node: str) -> list[PodInfo]:
    return [pod for pod in snapshot.tenants(node) if pod.grants]


def _gap(card: CardRoom, share: Share) -> int:
    """How much further the card is from holding all that is on it, with this share added."""
    after = card.adding(share.held_on(card.size_mib, card.mig), max(1, share.cores))
    return _overdrawn(after) - _overdrawn(card)


@lru_cache(maxsize=64)
def _as_needed(demand: Demand) -> Demand:
    """The demand with what must be free for it: a core even if it asks for none, and with 100 the whole card."""

    def needed(share: Share) -> Share:
        whole = replace(share, memory_mib=None, memory_percent=100, charged_mib=None)
        return whole if share.exclusive else replace(share, cores=max(1, share.cores))

    if demand.request is None:
        return demand
    containers = tuple(replace(each, share=needed(each.share)) for each in demand.request.containers)
    return replace(demand, request=replace(demand.request, containers=containers))


def _overdrawn(card: CardRoom) -> int:
    """The MiB that must leave a card which holds more than it can."""
    return max(0, -card.free_mib, -card.free_cores * card.size_mib // ALL_CORES, card.pods - card.max_pods)


def _lacks_host_room(room: NodeRoom) -> bool:
    return min(room.free_cpu_milli, room.free_memory_bytes, *(left for _, left in room.resources)) < 0

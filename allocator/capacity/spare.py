"""What is left after a trial: how many more of a pod would fit, and the free room."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from allocator.capacity.replicas import Replicas
from allocator.capacity.trial import Trial
from allocator.query.host import most_pods
from allocator.query.replicas_in_quota import count_alike, count_by_placing
from allocator.scheduling.over_quota import accepted_sizes
from allocator.state.demand import PODS, Demand
from allocator.state.fit import TooComplex, fit
from allocator.state.room import CardRoom, NodeRoom
from allocator.state.snapshot import Snapshot
from gpuslice.core.quota import Granted, least_granted, most_granted, over_quota

# Equal nodes are filled once, so this is reached only where thousands differ. It takes about two seconds.
_MOST_PLACEMENTS = 40_000


class More(NamedTuple):
    pods: int
    # Counting was cut short.
    at_least: bool = False
    # A quota allows fewer than have room.
    by_quota: bool = False


class FreeRoom(NamedTuple):
    """Of the cards that take new pods."""

    nodes: int
    cards: int
    idle_cards: int
    size_mib: int
    free_mib: int
    # The most that one card has free, and its node.
    largest_mib: int
    largest_on: str
    # The most idle cards that one node has, MIG instances aside, and that node.
    most_idle: int
    most_idle_on: str


def count_more(trial: Trial, replicas: Replicas) -> More:
    """How many more such pods would fit, if nothing else were added."""
    pod = replace(replicas.member.pod, gang=None)
    request, nodes, snapshot = pod.demand.request, sorted(trial.nodes_for(replicas)), trial.open_to(pod).fork()
    assert request is not None
    more = _with_room(pod.demand, nodes, snapshot)
    if more.pods and (uses := snapshot.quota_uses(pod)):
        sizes = accepted_sizes(request, set(snapshot.rooms_seen_by(pod.demand, nodes)))
        least, most = least_granted(request, sizes), most_granted(request, sizes)
        allowed, at_least = more.pods, False
        if least == most:
            allowed = count_alike(pod, least, snapshot, more.pods, ())
        elif over_quota(uses, Granted().plus(most, more.pods)):
            allowed, at_least = count_by_placing(pod, trial.placer, snapshot, nodes, more.pods, ())
        more = More(allowed, at_least, not at_least) if allowed < more.pods else more
    left = trial.native.left(pod, replicas.usage)
    return More(left.pods, by_quota=True) if left and left.pods < more.pods else more


def _with_room(demand: Demand, nodes: list[str], snapshot: Snapshot) -> More:
    rooms = zip(nodes, snapshot.rooms_seen_by(demand, nodes), strict=True)
    alike = Counter((room, most_pods(demand, node, snapshot, _MOST_PLACEMENTS)) for node, room in rooms)
    total = placements = 0
    try:
        for (room, most), times in alike.items():
            total += times * (fitting := _fill(demand, room, most))
            if (placements := placements + fitting) > _MOST_PLACEMENTS:
                return More(total, at_least=True)
    except TooComplex:
        return More(total, at_least=True)
    return More(total)


def _fill(demand: Demand, room: NodeRoom, most: int) -> int:
    for fitting in range(most):
        if not room.has_host_room(demand) or not (cards := fit(demand, room)):
            return fitting
        room = room.after(demand, cards)
    return most


def free_room(trial: Trial) -> FreeRoom:
    """Leaves out cordoned and closed nodes, and room that is saved for a longer wait."""
    ledger, snapshot = trial.ledger, trial.snapshot.fork()
    snapshot.set_aside(trial.still_saved(ledger.saved.pods.values()), Demand(None))
    usable: dict[str, list[CardRoom]] = {}
    free: dict[str, list[CardRoom]] = {}
    for name in sorted(ledger.rooms):
        room = snapshot.room(name)
        if room.cards and not room.closed and not snapshot.node(name).unschedulable:
            usable[name] = [card for card in room.cards if card.usable]
            takes_pod = snapshot.left(name, PODS) > 0
            free[name] = [card for card in room.cards if takes_pod and card.takes_pods and card.free_mib > 0]
    largest = {name: max((card.free_mib for card in cards), default=0) for name, cards in free.items()}
    idle = {name: [c for c in cards if not c.pods and c.free_mib == c.size_mib] for name, cards in free.items()}
    whole = {name: sum(not card.mig for card in cards) for name, cards in idle.items()}
    return FreeRoom(
        sum(map(bool, usable.values())),
        sum(map(len, usable.values())),
        sum(map(len, idle.values())),
        sum(card.size_mib for cards in usable.values() for card in cards),
        sum(card.free_mib for cards in free.values() for card in cards),
        *_most(largest),
        *_most(whole),
    )


def _most(by_node: dict[str, int]) -> tuple[int, str]:
    most = max(by_node.values(), default=0)
    return most, next(name for name, amount in by_node.items() if amount == most) if most else ""

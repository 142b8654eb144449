"""Tells whether a pod that fits none of some rooms waits for its namespace's quota, and with which numbers."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

from allocator.state.demand import Demand
from allocator.state.fit import Effort, TooComplex, assign, fit, is_open_to
from allocator.state.room import CardRoom, NodeRoom, by_room, granted_in
from gpuslice.core.quota import CapUse, Granted, OverQuota, least_granted, over_quota
from gpuslice.core.request.model import ALL_CORES, PodRequest, Share

# For one search. Filter makes one for each room, with no pause.
_STEPS = 1000


class QuotaVerdict(NamedTuple):
    # The numbers of the room where the pod comes closest to being within its caps.
    over: OverQuota
    # The rooms that it is kept out of for that reason.
    rooms: Collection[NodeRoom]
    # With no cap it would still wait, or it waits for room on cards where it takes less.
    lacks_room: bool = False


def accepted_sizes(request: PodRequest, rooms: Iterable[NodeRoom]) -> set[tuple[int, bool]]:
    """The MiB of each card that the pod may use, and whether it is a MIG instance."""
    kinds = {(c.model, c.size_mib, c.mig) for room in rooms for c in room.cards if c.usable and c.selected}
    return {(size, mig) for model, size, mig in kinds if request.selector.accepts_kind(model, mig)}


def least_in(demand: Demand, room: NodeRoom) -> Granted | None:
    """The least that the pod would be granted in the room, were it empty. None if it could not hold the pod."""
    if (request := demand.request) is None or not is_open_to(demand, room):
        return None
    if len(request.containers) > 1 or request.containers[0].share.cards > 1:
        return _least_on(request, tuple(card.idle() for card in room.cards))
    sizes = accepted_sizes(request, [room])
    fits = any(0 < request.containers[0].share.memory_on(size, mig) <= size for size, mig in sizes)
    return least_granted(request, sizes) if fits else None


@lru_cache(maxsize=256)
def _least_on(request: PodRequest, cards: tuple[CardRoom, ...]) -> Granted | None:
    """Tries ever less memory, since the cards decide which containers can share one."""
    bound = least_granted(request, accepted_sizes(request, [NodeRoom(cards)]))
    effort, least, trial = Effort(patience=_STEPS), None, request
    try:
        while assignment := assign(trial, cards, _cheapest, effort):
            least = bound._replace(memory_mib=granted_in(request, assignment, cards).memory_mib)
            if least == bound or effort.steps > _STEPS:
                return bound
            trial = replace(request, allowance=(least.memory_mib - 1, ALL_CORES * len(cards)))
    except TooComplex:
        return bound
    return least


def quota_verdict(demand: Demand, uses: Sequence[CapUse], rooms: Collection[NodeRoom]) -> QuotaVerdict | None:
    """The quota is the cause if no free room would help, or if the pod would be placed now without it.

    `demand` is the pod's own, with no allowance.
    """
    if not uses:
        return None
    judge, least_of, taken_in = cache(partial(over_quota, uses)), _LEAST(demand), _GRANTED_NOW(demand)
    found = {room: judge(least) for room in rooms if (least := least_of(room))}
    could_fit = None in found.values()
    if could_fit:
        found = {room: judge(taken) for room in found if (taken := taken_in(room))}
    if not (blocked := {room: over for room, over in found.items() if over}):
        return None
    closest = min(blocked.values(), key=lambda over: (over.never_fits, over.wanted - over.cap.hard + over.used))
    return QuotaVerdict(closest._replace(less_elsewhere=could_fit), blocked, could_fit or not any(map(taken_in, found)))


def fits_now(demand: Demand, uses: Sequence[CapUse], rooms: Iterable[NodeRoom]) -> bool:
    """Whether any of the rooms holds the pod within its caps."""
    return any(taken and not over_quota(uses, taken) for taken in map(_GRANTED_NOW(demand), rooms))


def granted_now(demand: Demand, room: NodeRoom) -> Granted | None:
    """What the pod would be granted of the room's free cards, smallest first. None if it does not fit."""
    try:
        assignment = fit(demand, room, _cheapest, Effort(patience=_STEPS))
    except TooComplex:
        return None
    return granted_in(demand.request, assignment, room.cards) if demand.request and assignment else None


def _cheapest(card: CardRoom, share: Share) -> float:
    return share.memory_on(card.size_mib, card.mig)


_LEAST, _GRANTED_NOW = by_room(least_in), by_room(granted_now)

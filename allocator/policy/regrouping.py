"""Moves the multi-card containers of a pod that already fits onto cards that are closer together."""

import numpy as np

from allocator.policy.table import Ints
from allocator.policy.topology import closest, wiring_of
from allocator.state.fit import CardRank, eligible, takes
from allocator.state.room import Assignment, CardRoom, is_within_limit
from gpuslice.core.pods import Phase, peak
from gpuslice.core.request.model import PodRequest

# Draws an init container to the cards that its pod holds anyway. It outweighs any rank, and no distance.
_HELD_ANYWAY = -1e6


def regrouped(
    request: PodRequest, cards: tuple[CardRoom, ...], assignment: Assignment, rank: CardRank, apart: Ints
) -> Assignment:
    """Move each multi-card container in turn, then the init containers. `apart` has the distances between cards."""
    wide = [number for number, container in enumerate(request.containers) if container.share.cards > 1]
    if not wide or request.same_card or len(set(wiring_of(cards))) == 1:
        return assignment
    chosen = list(assignment)
    inits = [number for number, container in enumerate(request.containers) if container.phase is Phase.INIT]
    for number in (*(each for each in wide if each not in inits), *inits):
        share = request.containers[number].share
        others = (each for other, each in enumerate(chosen) if other < number or other not in inits)
        followed = {position for each in others for position in each} if number in inits else set()
        costs = np.full(len(apart), np.inf)
        for position, card in enumerate(cards):
            if position in chosen[number] or _has_room(request, card, chosen, number, position):
                costs[position] = rank(card, share) + _HELD_ANYWAY * (position in followed)
        chosen[number] = tuple(closest(costs[None], apart[None], share.cards)[0].tolist())
    return tuple(chosen) if is_within_limit(request, tuple(chosen), cards) else assignment


def _has_room(request: PodRequest, card: CardRoom, chosen: list[tuple[int, ...]], joining: int, position: int) -> bool:
    there = [c for number, c in enumerate(request.containers) if number == joining or position in chosen[number]]
    memory = peak((c.phase, c.share.memory_on(card.size_mib, card.mig)) for c in there)
    cores = peak((c.phase, c.share.cores) for c in there)
    alone = eligible(card, request) and takes(card, request.containers[joining].share, request)
    return alone and memory <= card.free_mib and cores <= card.free_cores

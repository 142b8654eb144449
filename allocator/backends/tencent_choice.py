"""Predicts the cards that Tencent's plugin will pick.

We cannot see its last sort keys: process counts for a share, the PCI tree for whole cards. Cards that tie
before that are equally full, so the pod fits on one as on another, but each must be a card that the pod may have.
"""

from dataclasses import dataclass

from allocator.state.fit import eligible, takes
from allocator.state.room import Assignment, CardRoom
from gpuslice.core.request.model import ALL_CORES, PodRequest, Share


@dataclass(frozen=True, slots=True)
class TencentChoice:
    """A Chooser that returns the plugin's pick, or None if that could be a card that the pod may not have."""

    # The plugin knows nothing of our headroom, and counts it as free.
    headroom_mib: int

    def __call__(self, request: PodRequest, cards: tuple[CardRoom, ...]) -> Assignment | None:
        left = list(cards)
        assignment = []
        for container in request.containers:
            share = container.share
            tied = self._first_in_order(share, left)
            allowed = all(eligible(left[p], request) and takes(left[p], share, request) for p in tied)
            if len(tied) < share.cards or not allowed:
                return None
            for position in tied[: share.cards]:
                left[position] = left[position].adding(share.memory_on(left[position].size_mib), share.cores, pods=0)
            assignment.append(tuple(tied[: share.cards]))
        return tuple(assignment)

    def _first_in_order(self, share: Share, cards: list[CardRoom]) -> list[int]:
        if share.exclusive:
            idle = (position for position, card in enumerate(cards) if card.free_cores == ALL_CORES)
            # Largest first, so that the pod counts for no less against its quota than it may get.
            return sorted(idle, key=lambda position: -cards[position].size_mib)
        order = {
            position: (card.free_cores, card.free_mib)
            for position, card in enumerate(cards)
            if share.cores <= card.free_cores and share.memory_on(card.size_mib) <= card.free_mib + self.headroom_mib
        }
        first = min(order.values(), default=None)
        return [position for position, place in order.items() if place == first]

"""Works out how much a pod with init containers has to hold.

Kubernetes charges the larger of an init container and the running ones. But a pod holds its peak on each card for life,
so whatever of an init container cannot lie under the running ones comes on top.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpuslice.core.pods import Phase, peak
from gpuslice.core.request.model import ALL_CORES


class Need(NamedTuple):
    """What one container keeps from others on each of its cards."""

    phase: Phase
    cards: int
    memory_mib: int
    cores: int


def overlapped_mib(needs: Sequence[Need]) -> int:
    """What containers, given in start order, hold when the running ones use the cards of the init containers.

    They share a card only while it need be no larger than one of them needs alone, so that the result is enough
    wherever they fit at all.
    """

    def peaks(numbers: list[int]) -> tuple[int, int]:
        there = [needs[number] for number in sorted(numbers)]
        return peak((n.phase, n.memory_mib) for n in there), peak((n.phase, n.cores) for n in there)

    inits = [number for number, need in enumerate(needs) if need.phase is Phase.INIT]
    width = max((needs[number].cards for number in inits), default=0)
    cards = [[number for number in inits if needs[number].cards > position] for position in range(width)]
    held, elsewhere = [peaks(card)[0] for card in cards], 0
    for number in sorted((n for n in range(len(needs)) if n not in inits), key=lambda n: -needs[n].memory_mib):
        need, options = needs[number], []
        for position, card in enumerate(cards):
            memory, cores = peaks([*card, number])
            if memory <= max(held[position], need.memory_mib) and cores <= ALL_CORES:
                options.append((memory - held[position], memory, position))
        for _, memory, position in sorted(options)[: need.cards]:
            cards[position].append(number)
            held[position] = memory
        elsewhere += need.memory_mib * max(0, need.cards - len(options))
    return sum(held) + elsewhere

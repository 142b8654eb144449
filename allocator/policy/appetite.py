"""How much CPU, or host memory, the pods want with their GPU memory: the whole range, since pods differ widely."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from allocator.policy.table import Floats


class Appetite(NamedTuple):
    """One host resource. Every fraction is of the pods' GPU memory."""

    # Rising amounts for each GPU MiB, as multiples of the mean, and the fraction of free GPU memory that each fills.
    ratios: Floats
    filled: Floats
    # The pods' rising amounts for each card, and the fraction of demand that comes before each and after the last.
    requests: Floats
    below: Floats

    def filled_by(self, ratio: Floats) -> Floats:
        """Return how much of a node's free GPU memory could be filled, on average, by pods all like a random one."""
        return np.interp(ratio, self.ratios, self.filled)

    def fitting(self, free: Floats) -> Floats:
        """Return the fraction of demand for which this much is enough to use one more card."""
        return self.below.take(self.requests.searchsorted(free, side="right"))


# Every pod wants the mean for each MiB, and may be as small as it needs to be.
ALIKE = Appetite(np.array([0.0, 1.0]), np.array([0.0, 1.0]), np.zeros(0), np.ones(1))


def appetite_of(amounts: Sequence[int], cards: Sequence[int], gpu_mib: Sequence[int]) -> Appetite:
    """Summarise pods, given what each requests of the resource, of cards and of GPU memory."""
    amount, mib = np.array(amounts, np.float64), np.array(gpu_mib, np.float64)
    if not amount.any():
        return ALIKE
    parts = mib / mib.sum()
    ratios, which = np.unique(np.append(amount / amount.sum() / parts, 0), return_inverse=True)
    at_ratio = np.bincount(which[:-1], parts)
    # At each ratio, the pods that want no more fill everything, and each of the rest fills in proportion.
    hungrier = np.append((at_ratio[1:] / ratios[1:])[::-1].cumsum()[::-1], 0)
    requests, which = np.unique(amount / cards, return_inverse=True)
    below = np.append(0, np.bincount(which, parts).cumsum())
    filled = at_ratio.cumsum() + ratios * hungrier
    # Exactly 1 at the top, so that rooms with plenty tie.
    return Appetite(ratios, filled / filled[-1], requests, below / below[-1])

"""The `spread` policy: prefers the least loaded card and node, so pods compete less and a failure affects fewer.

Load is the granted fraction of memory or of cores, whichever is larger, before the pod is added. If it were measured
after, replicas would pile onto a large card while a small one stood idle.
"""

import numpy as np

from allocator.policy.interface import Taken
from allocator.policy.table import Cards, Floats, Ints, Rooms
from allocator.state.demand import Demand
from allocator.state.room import CardRoom
from gpuslice.core.request.model import ALL_CORES, Share

_FULL = 10**6
# Between equal loads, fewer tenants win, and then more free memory.
_PER_POD = 10.0
_PER_FREE_MIB = -1e-6


class Spread:
    def rank_card(self, card: CardRoom, share: Share) -> float:
        load = 1 - min(card.free_mib / max(1, card.size_mib), card.free_cores / ALL_CORES)
        return _FULL * load + _PER_POD * card.pods + _PER_FREE_MIB * card.free_mib

    def card_costs(self, cards: Cards, memory_mib: Ints, cores: Ints | int) -> Floats:
        return _costs(cards.free_mib, cards.size_mib, cards.free_cores / ALL_CORES, cards.pods)

    def node_costs(self, rooms: Rooms, demand: Demand, taken: Taken) -> Floats:
        cards = rooms.cards
        shared = cards.usable > cards.mig
        size, cores = ((each * shared).sum(axis=1) for each in (cards.size_mib, cards.free_cores))
        all_cores = ALL_CORES * np.maximum(1, shared.sum(axis=1))
        return _costs(rooms.hosts.free_mib, size, cores / all_cores, cards.pods.sum(axis=1))


def _costs(free_mib: Ints, size_mib: Ints, cores_part_free: Floats, pods: Ints) -> Floats:
    load = 1 - np.minimum(free_mib / np.maximum(1, size_mib), cores_part_free)
    costs: Floats = _FULL * load + _PER_POD * pods + _PER_FREE_MIB * free_mib
    return costs

"""The `pack` policy: prefers the placement that leaves the most GPU memory usable by future pods. Costs are in MiB."""

from dataclasses import dataclass

import numpy as np

from allocator.policy.forecast import Forecast
from allocator.policy.interface import Taken
from allocator.policy.table import Cards, Floats, Ints, Rooms, bounded
from allocator.state.demand import Demand
from allocator.state.room import CardRoom
from gpuslice.core.request.model import Share

# Stranded GPU memory weighs 1. GPU memory on a node short of CPU weighs less, as a lighter pod may still use it.
_STARVED = 0.3
# Added for the pods that the node cannot take at all. It keeps the last CPU on a node that has GPU memory left.
_SHUT_OUT = 0.15
# Added where the CPU will not do for the pods with no GPU as well.
_CROWDED = 0.04
# The weight of using a model or size of card that other pods depend on.
_SCARCE = 0.3
# These two settle near-ties: the tightest card, then the fullest node.
_LEFT_ON_CARD = 0.01
_LEFT_ON_NODE = 0.0003
# A multi-card share needs several roomy cards on one node. The forecast is per card, so pack tighter to leave them.
_LEFT_ON_CARD_FOR_SPLIT = 0.5
# Opening an idle card costs this many cards, divided by the number that are idle.
_IDLE = 2.0
# Added to _LEFT_ON_NODE, divided likewise. With few idle cards, they are kept together for wide pods not yet seen.
_LEFT_ON_NODE_WHEN_FEW = 0.15
# It grows no further below this many, or it would outweigh the stranding in every cluster that is nearly full.
_FEW = 32


@dataclass(frozen=True, slots=True)
class Pack:
    forecast: Forecast
    # About how many cards are idle. The last few are kept for pods that need a whole card.
    idle_cards: int
    # The cost of spoiling one place for each of the forecast's wide pods.
    wide_prices: tuple[float, ...] = ()

    def rank_card(self, card: CardRoom, share: Share) -> float:
        left = card.free_mib - share.memory_on(card.size_mib)
        return left + card.size_mib * (card.free_mib == card.size_mib)

    def card_costs(self, cards: Cards, memory_mib: Ints, cores: Ints | int) -> Floats:
        forecast, left = self.forecast, cards.free_mib - memory_mib
        stranded = forecast.stranded(cards.kind, left, cards.free_cores - cores)
        stranded -= forecast.stranded(cards.kind, cards.free_mib, cards.free_cores)
        opened = cards.size_mib * (cards.pods == 0) * (_IDLE / self.idle_cards)
        tightness = _LEFT_ON_CARD + _LEFT_ON_CARD_FOR_SPLIT * forecast.split_demand
        costs: Floats = stranded + opened + _SCARCE * forecast.price(cards.kind) * memory_mib + tightness * left
        return costs

    def node_costs(self, rooms: Rooms, demand: Demand, taken: Taken) -> Floats:
        forecast, hosts = self.forecast, rooms.hosts
        before = np.array([hosts.free_mib, hosts.idle_cards, hosts.free_cpu_milli, hosts.free_memory_bytes], np.float64)
        both = np.array([before, before]).swapaxes(0, 1)
        free_mib, idle_cards, cpu, memory = both
        free_mib[1] -= taken.memory_mib
        idle_cards[1] -= taken.idle_cards
        cpu[1] -= bounded(demand.cpu_milli)
        memory[1] -= bounded(demand.memory_bytes)
        loss = _STARVED * forecast.starved(free_mib, cpu, memory) + _CROWDED * forecast.crowded(free_mib, cpu)
        loss += _SHUT_OUT * free_mib * forecast.shut_out(cpu, memory)
        loss -= forecast.open_to_wide_pods(idle_cards, cpu, memory, hosts.kind, self.wide_prices)
        tightness = _LEFT_ON_NODE + _LEFT_ON_NODE_WHEN_FEW / max(_FEW, self.idle_cards)
        costs: Floats = taken.card_costs + (loss[1] - loss[0]) + tightness * free_mib[1]
        return costs

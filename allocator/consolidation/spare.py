"""Counts spare room. In a full cluster that rules out most nodes, with no call to the API server and no search."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from operator import add, ge, gt
from typing import NamedTuple

from allocator.state.demand import Demand
from allocator.state.room import NodeRoom

# A plan is made with no pause, and admission shares the event loop.
MOST_DESTINATIONS = 256


class Amounts(NamedTuple):
    whole_cards: int = 0
    memory_mib: int = 0
    cpu_milli: int = 0
    memory_bytes: int = 0

    def plus(self, other: "Amounts") -> "Amounts":
        return Amounts(*map(add, self, other))


class Spare:
    """The room on the nodes that pods may be moved to. It never says that pods which fit do not."""

    def __init__(self) -> None:
        # By node: the sums, and the free MiB of each card, the most first.
        self.nodes: dict[str, tuple[Amounts, list[int]]] = {}
        self._total = Amounts()

    def add(self, name: str, room: NodeRoom) -> None:
        if cards := [card for card in room.cards if card.takes_pods and card.free_mib > 0]:
            free, idle = sorted((card.free_mib for card in cards), reverse=True), sum(not c.pods for c in cards)
            sums = Amounts(idle, sum(free), max(0, room.free_cpu_milli), max(0, room.free_memory_bytes))
            self.nodes[name], self._total = (sums, free), self._total.plus(sums)

    def is_short_in_sum(self, source: str, needed: Amounts) -> bool:
        own = self.nodes[source][0] if source in self.nodes else Amounts()
        return any(map(gt, needed.plus(own), self._total))

    def is_short_of_places(self, source: str, demands: Iterable[Demand]) -> bool:
        """Whether, for some pod, the other nodes lack a place each for it and for the pods that are no smaller."""
        needs = [_of_one_card(demand) for demand in demands]
        for need in set(needs):
            wanted = sum(all(map(ge, other, need)) for other in needs)
            places = (count for _, count in self._places_for(need, source, self.nodes))
            if not any(found >= wanted for found in accumulate(places)):
                return True
        return False

    def sample(self, source: str, demands: Sequence[Demand], seed: float) -> list[str]:
        """The nodes to plan on. In a large cluster they are some with a place for each pod, drawn by the seed."""
        names = [name for name in self.nodes if name != source]
        if len(names) <= MOST_DESTINATIONS:
            return names
        random.Random(seed).shuffle(names)
        needs = set(map(_of_one_card, demands))
        each = max(len(demands), MOST_DESTINATIONS // len(needs))
        return sorted({name for need in needs for name, _ in islice(self._places_for(need, source, names), each)})

    def _places_for(self, need: Amounts, source: str, names: Iterable[str]) -> Iterator[tuple[str, int]]:
        """The other nodes that may hold such a pod, each with the most that it could."""
        for name in names:
            sums, free = self.nodes[name]
            if free[0] >= need.memory_mib and name != source:
                on_cards = sum(mib // max(1, need.memory_mib) for mib in free)
                if count := min((on_cards, *(have // each for have, each in zip(sums, need, strict=True) if each))):
                    yield name, count


def least_needed(demands: Iterable[Demand]) -> Amounts:
    return Amounts(*map(sum, zip(*(_of_one_card(each, times_cards=True) for each in demands), strict=True)))


def _of_one_card(demand: Demand, *, times_cards: bool = False) -> Amounts:
    """A percentage may be less on another card, and a pod's containers may share their cards."""
    shares = [container.share for container in demand.request.containers] if demand.request else []
    counted = [(share, share.cards if times_cards else 1) for share in shares]
    whole = max((cards for share, cards in counted if share.exclusive), default=0)
    memory = max((cards * (share.memory_mib or 0) for share, cards in counted), default=0)
    return Amounts(whole, memory, demand.cpu_milli, demand.memory_bytes)

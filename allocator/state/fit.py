"""Finds cards on one node for a pod's containers, if any assignment fits.

This is bin packing, so the search is bounded. Cards in the same state are tried once, and dead ends are remembered,
which settles pods of a realistic size in a few steps.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import inf
from operator import add, attrgetter, le, sub
from typing import TypeAlias

from allocator.state.demand import Demand
from allocator.state.room import Assignment, CardRoom, NodeRoom, is_within_limit
from gpuslice.core.pods import Phase
from gpuslice.core.request.model import ALL_CORES, PodRequest, Share

STEPS_PER_NODE = 10_000
# These do not change what an eligible card holds. Any other field tells cards apart in the search, so it must sort.
_IGNORED_FIELDS = {"model", "pods", "max_pods", "usable", "selected", "numa", "nvlink", "outside_mib"}
_capacity = attrgetter(*(name for name in CardRoom._fields if name not in _IGNORED_FIELDS))

# Orders the cards that a share fits; the lowest is tried first.
CardRank: TypeAlias = Callable[[CardRoom, Share], float]

# What a pod holds of a card: MiB as `most_mib` counts them, then the MiB and cores that its allowance counts.
_Held: TypeAlias = tuple[int, ...]


class TooComplex(Exception):
    """The search ran out of steps without an answer."""


@dataclass(slots=True)
class Effort:
    """Counts search steps across nodes, so that a caller can bound a whole decision."""

    steps: int = 0
    # One search gives up after this many.
    patience: int = STEPS_PER_NODE


def tightest(card: CardRoom, share: Share) -> float:
    return card.free_mib - share.memory_on(card.size_mib)


def eligible(card: CardRoom, request: PodRequest) -> bool:
    return card.offered and request.selector.accepts_kind(card.model, card.mig)


def holds(card: CardRoom, share: Share) -> bool:
    """Whether an eligible card has the memory and cores for this share."""
    fits = 0 < share.memory_on(card.size_mib, card.mig) <= card.free_mib and share.cores <= card.free_cores
    return fits and not (share.exclusive and card.pods)


def takes(card: CardRoom, share: Share, request: PodRequest) -> bool:
    """Whether an eligible card holds one of the request's shares, within the most that the pod may hold."""
    return holds(card, share) and request.allows(share, card.size_mib, card.mig)


def short_resource(demand: Demand, room: NodeRoom) -> tuple[str, int, int] | None:
    """Find a resource for which kubelet would reject the pod, as (name, amount wanted, amount left)."""
    listed = dict(room.resources)
    for name, amount in demand.resources:
        # kubelet ignores a resource that its node does not list, but a pod that wants no card of ours needs it.
        left = listed.get(name, amount if demand.request else 0)
        if amount > left:
            return name, amount, left
    return None


def is_open_to(demand: Demand, room: NodeRoom) -> bool:
    """Whether the node can take the pod, leaving aside the room on its cards."""
    if demand.request and (room.closed or not room.cards or not demand.names(room.trigger)):
        return False
    return short_resource(demand, room) is None


def fit(demand: Demand, room: NodeRoom, rank: CardRank = tightest, effort: Effort | None = None) -> Assignment | None:
    """Choose the pod's cards on this node, or return None if it does not fit. Raises TooComplex."""
    if not is_open_to(demand, room):
        return None
    if demand.request is None:
        return ()
    if room.chooser is not None:
        picked = room.chooser(demand.request, room.cards)
        return picked if picked and is_within_limit(demand.request, picked, room.cards) else None
    return assign(demand.request, room.cards, rank, effort)


def fits(demand: Demand, room: NodeRoom, effort: Effort | None = None) -> bool:
    try:
        return fit(demand, room, effort=effort) is not None
    except TooComplex:
        return False


def needs_search(request: PodRequest) -> bool:
    """Whether a card that suits the pod by itself can still be the wrong choice beside its others."""
    return len(request.containers) > 1 or (request.allowance is not None and request.containers[0].share.cards > 1)


def assign(
    request: PodRequest, cards: Sequence[CardRoom], rank: CardRank = tightest, effort: Effort | None = None
) -> Assignment | None:
    """Choose cards for each container, lowest rank first, or return None if none fit. Raises TooComplex."""
    open_cards = {position: card for position, card in enumerate(cards) if eligible(card, request)}
    share = request.containers[0].share
    if not needs_search(request):
        ranked = sorted((rank(card, share), p) for p, card in open_cards.items() if takes(card, share, request))
        return (tuple(sorted(p for _, p in ranked[: share.cards])),) if len(ranked) >= share.cards else None

    effort = effort or Effort()
    if not request.same_card:
        return _search(request, open_cards, rank, effort)
    for position in sorted(open_cards, key=lambda p: rank(open_cards[p], share)):
        if assignment := _search(request, {position: open_cards[position]}, rank, effort):
            return assignment
    return None


def _search(request: PodRequest, cards: dict[int, CardRoom], rank: CardRank, effort: Effort) -> Assignment | None:
    """The best-ranked assignment, or if that would hold too much, one that stays within the pod's limit."""
    found = _Search(request, cards, rank, effort).run()
    if found is None or is_within_limit(request, found, cards):
        return found
    return _LimitedSearch(request, cards, rank, effort).run()


class _Search:
    """Backtracks over the cards for app containers and sidecars.

    An ordinary init container runs beside the sidecars before it and nothing else, so it never branches the search: it
    only has to fit at its turn.
    """

    def __init__(self, request: PodRequest, cards: dict[int, CardRoom], rank: CardRank, effort: Effort) -> None:
        self._request, self._containers = request, request.containers
        self._cards = dict(cards)
        self._states = {position: _state(card) for position, card in cards.items()}
        self._rank = rank
        self._effort = effort
        self._last_step = effort.steps + effort.patience
        self._chosen: dict[int, tuple[int, ...]] = {}
        self._init_options: dict[int, list[int]] = {}
        self._dead_ends: set[object] = set()

        kinds = {(card.size_mib, card.mig) for card in cards.values()}
        # True for most pods, which spares each step that check.
        self._allows_all = all(request.allows(c.share, *kind) for c in self._containers for kind in kinds)

        smallest = min((card.size_mib for card in cards.values()), default=0)
        self._least_memory = [c.share.memory_on(smallest) for c in self._containers]
        self._order = [
            number
            for _, run in groupby(range(len(self._containers)), lambda n: self._containers[n].phase is Phase.INIT)
            for number in sorted(run, key=self._bulk, reverse=True)
        ]

    def _bulk(self, number: int) -> tuple[bool, int, int, int]:
        share = self._containers[number].share
        return share.exclusive, share.cards, self._least_memory[number], share.cores

    def run(self) -> Assignment | None:
        running = [(c.share, self._least_memory[n]) for n, c in enumerate(self._containers) if c.phase != Phase.INIT]
        cards = self._cards.values()
        if sum(share.cards * memory for share, memory in running) > sum(max(0, card.free_mib) for card in cards):
            return None
        if sum(share.cards * share.cores for share, _ in running) > sum(card.free_cores for card in cards):
            return None
        if not all(len(self._options(c.share)) >= c.share.cards for c in self._containers) or not self._place(0):
            return None
        return self._assignment()

    def _assignment(self) -> Assignment:
        chosen = dict(self._chosen)
        for number, options in self._init_options.items():
            # On a card that the pod holds anyway, an init container costs little or nothing.
            held = {position for positions in chosen.values() for position in positions}
            chosen[number] = tuple(sorted(options, key=lambda p: p not in held)[: self._containers[number].share.cards])
        return tuple(tuple(sorted(chosen[number])) for number in range(len(self._containers)))

    def _options(self, share: Share) -> list[int]:
        self._spend()
        fitting = (position for position, card in self._cards.items() if holds(card, share))
        if not self._allows_all:
            fitting = (position for position in fitting if takes(self._cards[position], share, self._request))
        return sorted(fitting, key=lambda p: (self._rank(self._cards[p], share), self._states[p]))

    def _spend(self) -> None:
        self._effort.steps += 1
        if self._effort.steps > self._last_step:
            raise TooComplex

    def _place(self, depth: int) -> bool:
        if depth == len(self._order):
            return True
        self._spend()
        situation = (depth, *sorted(self._states.values()))
        if situation in self._dead_ends:
            return False
        number = self._order[depth]
        share = self._containers[number].share
        options = self._options(share)
        if self._containers[number].phase is Phase.INIT:
            self._init_options[number] = options
            if len(options) >= share.cards and self._place(depth + 1):
                return True
        else:
            for chosen in _distinct_choices(options, [self._states[p] for p in options], share.cards):
                before = [(position, self._cards[position], self._states[position]) for position in chosen]
                for position, card, _ in before:
                    after = card.adding(share.memory_on(card.size_mib, card.mig), share.cores, pods=0)
                    self._cards[position], self._states[position] = after, _state(after)
                self._chosen[number] = chosen
                if self._place(depth + 1):
                    return True
                for position, card, state in before:
                    self._cards[position], self._states[position] = card, state
        self._dead_ends.add(situation)
        return False


class _LimitedSearch(_Search):
    """Finds an assignment within `most_mib` and the allowance, trying first the cards that add least to what is held.

    What an init container adds depends on where the others are, so here it branches the search too.
    """

    def __init__(self, request: PodRequest, cards: dict[int, CardRoom], rank: CardRank, effort: Effort) -> None:
        super().__init__(request, cards, rank, effort)
        self._before = cards
        self._limits = (inf if request.most_mib is None else request.most_mib, *(request.allowance or (inf, inf)))
        self._held: dict[int, _Held] = {}
        for position, card in cards.items():
            self._set(position, card, (0, 0, 0))

    def _set(self, position: int, card: CardRoom, held: _Held) -> None:
        self._cards[position], self._held[position] = card, held
        self._states[position] = (
            *_state(card),
            self._before[position].free_mib,
            self._before[position].free_cores,
            *held,
        )

    def _added(self, position: int, share: Share) -> _Held:
        """How much more the pod would hold with this share on that card."""
        before, card = self._before[position], self._cards[position]
        memory = before.free_mib - card.free_mib + share.memory_on(card.size_mib, card.mig)
        cores = before.free_cores - card.free_cores + share.cores
        needed = card.size_mib if cores == ALL_CORES else memory, memory, cores
        return tuple(max(0, more) for more in map(sub, needed, self._held[position]))

    def _place(self, depth: int) -> bool:
        if depth == len(self._order):
            return True
        situation = (depth, *sorted(self._states.values()))
        if situation in self._dead_ends:
            return False
        number = self._order[depth]
        share, passes = self._containers[number].share, self._containers[number].phase is Phase.INIT
        left = tuple(map(sub, self._limits, _total(self._held.values())))
        added = {position: self._added(position, share) for position in self._options(share)}
        options = sorted((position for position in added if all(map(le, added[position], left))), key=added.__getitem__)
        least = (sum(sorted(column)[: share.cards]) for column in zip(*map(added.__getitem__, options), strict=True))
        if not all(map(le, least, left)):
            return False
        for chosen in _distinct_choices(options, [self._states[p] for p in options], share.cards):
            self._spend()
            if not all(map(le, _total(map(added.__getitem__, chosen)), left)):
                continue
            before = [(position, self._cards[position], self._held[position]) for position in chosen]
            for position, card, held in before:
                after = card if passes else card.adding(share.memory_on(card.size_mib, card.mig), share.cores, pods=0)
                self._set(position, after, tuple(map(add, held, added[position])))
            self._chosen[number] = chosen
            if self._place(depth + 1):
                return True
            for each in before:
                self._set(*each)
        self._dead_ends.add(situation)
        return False


def _total(amounts: Iterable[_Held]) -> _Held:
    return tuple(map(sum, zip(*amounts, strict=True)))


def _state(card: CardRoom) -> tuple[int, ...]:
    """Build a key that is equal for eligible cards that can hold the same containers."""
    return *_capacity(card), card.pods > 0


def _distinct_choices(options: list[int], states: Sequence[object], count: int) -> Iterator[tuple[int, ...]]:
    """Yield combinations of `count` options, skipping those that only swap neighbours in the same state."""
    if count == 0:
        yield ()
        return
    for first in range(len(options) - count + 1):
        if first == 0 or states[first] != states[first - 1]:
            for rest in _distinct_choices(options[first + 1 :], states[first + 1 :], count - 1):
                yield (options[first], *rest)

"""What a node lacks for a waiting pod, and how much of that each tenant would give back by leaving."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, combinations, islice
from typing import NamedTuple, TypeAlias

from allocator.state.demand import Demand
from allocator.state.fit import Effort, eligible, is_open_to, takes
from allocator.state.info import NodeInfo, PodInfo
from allocator.state.room import Assignment, CardRoom, NodeRoom, is_within_limit, taken_per_card
from allocator.state.snapshot import Snapshot
from gpuslice.core.pods import Phase
from gpuslice.core.request.model import PodRequest

# By a card's position, or _HOST, and by what is counted.
Amounts: TypeAlias = dict[tuple[int, str], int]
_HOST = -1
_MIB, _CORES, _PODS = "MiB", "cores", "pods"
# Choices of cards that are tried for each container.
_MOST_TRIED = 2048
_STEPS_PER_CHOICE = 3


class Shortfall(NamedTuple):
    """One choice of cards for the waiting pod, and what must be freed for it."""

    assignment: Assignment
    lacking: Amounts


def shortfalls(
    demand: Demand, node: str, snapshot: Snapshot, leaving: Sequence[PodInfo], effort: Effort
) -> tuple[list[Shortfall], bool]:
    """The distinct choices that would fit if all of `leaving` went, and whether none was left out."""
    request, emptied = demand.request, snapshot.fork()
    assert request is not None
    emptied.vacate(node, leaving)
    room, best = snapshot.room_seen_by(demand, node), emptied.room_seen_by(demand, node)
    if not is_open_to(demand, best) or not emptied.has_host_room(demand, node):
        return [], True
    left = {"cpu": room.free_cpu_milli, "memory": room.free_memory_bytes, **dict(room.resources)}
    left |= {name: snapshot.left(node, name) for name, _ in demand.others}
    on_host = {key: amount - left[key[1]] for key, amount in _on_host(demand).items() if amount and key[1] in left}
    assignments, is_complete = _assignments(request, room.cards, best.cards, effort)
    found = (Shortfall(each, _positive(on_host | _on_cards(request, each, room.cards))) for each in assignments)
    return list(found), is_complete


def given_back(pod: PodInfo, node: NodeInfo) -> Amounts:
    amounts, positions = _on_host(pod.demand), {card.uuid: position for position, card in enumerate(node.cards)}
    for grant in pod.grants:
        if (position := positions.get(grant.uuid)) is not None:
            amounts |= {(position, _MIB): grant.memory_mib, (position, _CORES): grant.cores, (position, _PODS): 1}
    return _positive(amounts)


def after_leaving(lacking: Amounts, given: Amounts) -> Amounts:
    return {key: left for key, amount in lacking.items() if (left := amount - given.get(key, 0)) > 0}


def lacking_mib(lacking: Amounts) -> int:
    return sum(amount for (_, what), amount in lacking.items() if what == _MIB)


def fewest_to_cover(lacking: Amounts, offers: Sequence[Amounts]) -> float:
    """No fewer of the offers than this make up for what is lacking. Infinite if all of them together do not."""
    counts: dict[int, float] = {}
    for key, amount in lacking.items():
        counts[key[0]] = max(counts.get(key[0], 0), _fewest(amount, [each[key] for each in offers if key in each]))
    on_host = counts.pop(_HOST, 0)
    widest = max((sum((p, _PODS) in each for p in counts) for each in offers), default=1) if len(counts) > 1 else 1
    return max(on_host, _over_cards(list(counts.values()), widest))


def rough_bound(request: PodRequest, room: NodeRoom, node: NodeInfo, tenants: Iterable[PodInfo]) -> tuple[float, int]:
    """No fewer pods than this must leave the node, and about how many MiB. It is cheap enough to ask of every node."""
    held: dict[str, list[int]] = {}
    widest = 1
    for pod in tenants:
        widest = max(widest, len(pod.grants))
        for grant in pod.grants:
            held.setdefault(grant.uuid, []).append(grant.memory_mib)
    bound: tuple[float, int] = (0, 0)
    for share in {container.share for container in request.containers}:
        costs = []
        for card, listed in zip(room.cards, node.cards, strict=True):
            if card.usable and (memory := share.memory_on(card.size_mib, card.mig)):
                lacking = memory - card.free_mib
                count = _fewest(lacking, held.get(listed.uuid, [])) if lacking > 0 else 0
                costs.append((max(count, card.pods * share.exclusive), max(0, lacking)))
        if len(cheapest := sorted(costs)[: share.cards]) < share.cards:
            return math.inf, 0
        bound = max(bound, (_over_cards([count for count, _ in cheapest], widest), sum(mib for _, mib in cheapest)))
    return bound


def _fewest(lacking: int, amounts: list[int]) -> float:
    count = bisect_left(list(accumulate(sorted(amounts, reverse=True))), lacking) + 1
    return count if count <= len(amounts) else math.inf


def _over_cards(counts: list[float], widest: int) -> float:
    """The pods that must leave, given how many must leave each card, and that one pod may be on `widest` of them."""
    total = sum(counts)
    return max(*counts, math.ceil(total / max(1, widest))) if 0 < total < math.inf else total


def _on_host(demand: Demand) -> Amounts:
    amounts = (("cpu", demand.cpu_milli), ("memory", demand.memory_bytes), *demand.resources, *demand.others)
    return {(_HOST, name): amount for name, amount in amounts}


def _on_cards(request: PodRequest, assignment: Assignment, cards: Sequence[CardRoom]) -> Amounts:
    """What the cards lack. A card with no cores left takes no pod, and a pod with all cores takes an idle card."""
    lacking: Amounts = {}
    alone = {p for c, chosen in zip(request.containers, assignment, strict=True) if c.share.exclusive for p in chosen}
    for position, (memory, cores) in taken_per_card(request, assignment, cards).items():
        card = cards[position]
        lacking[position, _MIB] = memory - card.free_mib
        lacking[position, _CORES] = max(1, cores) - card.free_cores
        lacking[position, _PODS] = card.pods if position in alone else card.pods + 1 - card.max_pods
    return _positive(lacking)


def _positive(amounts: Amounts) -> Amounts:
    return {key: amount for key, amount in amounts.items() if amount > 0}


def _assignments(
    request: PodRequest, now: Sequence[CardRoom], emptied: Sequence[CardRoom], effort: Effort
) -> tuple[list[Assignment], bool]:
    """Chooses cards for one container after another. Where there are too many ways, the nearest to fitting are kept."""
    positions = [position for position, card in enumerate(emptied) if eligible(card, request)]
    positions.sort(key=lambda position: (now[position].pods, -now[position].free_mib))
    # Like app containers can take each other's place.
    kinds = [c.share if c.phase is Phase.APP else c.name for c in request.containers]
    numbers = [kinds.index(kind) for kind in kinds]
    found: list[Assignment] = [()]
    is_complete = True
    for count, container in enumerate(request.containers, 1):
        so_far = replace(request, containers=request.containers[:count])
        options = [position for position in positions if takes(emptied[position], container.share, request)]
        choices = _extended(found, options, container.share.cards, request.same_card)
        kept: dict[object, Assignment] = {}
        for each in islice(choices, max(len(options), _MOST_TRIED // len(request.containers))):
            effort.steps += _STEPS_PER_CHOICE * count
            if not _on_cards(so_far, each, emptied) and is_within_limit(so_far, each, emptied):
                kept.setdefault(tuple(sorted((p, numbers[n]) for n, cards in enumerate(each) for p in cards)), each)
        is_complete &= next(choices, None) is None
        found = sorted(kept.values(), key=lambda each: lacking_mib(_on_cards(so_far, each, now)))
    return found, is_complete


def _extended(found: list[Assignment], options: list[int], cards: int, same_card: bool) -> Iterator[Assignment]:
    for earlier in found:
        allowed = [position for position in options if position in earlier[0]] if same_card and earlier else options
        yield from ((*earlier, tuple(sorted(chosen))) for chosen in combinations(allowed, cards))

"""Predicts what future pods will request, from a sample of the pods bound so far."""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple, TypeAlias

import numpy as np

from allocator.policy.appetite import ALIKE, Appetite, appetite_of
from allocator.policy.stranding import CORE_STEPS, MEMORY_STEPS, Stranding, nothing_stranded, solve
from allocator.policy.table import Flags, Floats, Ints, Kind, bounded
from allocator.state.demand import Demand
from gpuslice.core.pods import Phase
from gpuslice.core.request.model import Share
from gpuslice.core.request.selector import CardSelector

_SHARES_PER_TURN = 256
# At this price a kind of card is already the last resort. A higher one would drown the other costs.
_HIGHEST_PRICE = 10.0
_WIDE_PODS_KEPT = 12
# Overstates free CPU and host memory: a node that is a little short of the mean still fills up with lighter pods.
_STRETCH = 1.1
# The part of the CPU of pods with no GPU that is taken to compete with GPU pods. The rest finds CPU that is spare.
_COMPETING = 0.5
_Amounts: TypeAlias = Floats | Ints


class Shape(NamedTuple):
    """What a pod requests, without container names or card UUIDs."""

    shares: tuple[Share, ...]
    # The fewest cards that could hold the pod.
    cards: int
    models: CardSelector
    cpu_milli: int
    memory_bytes: int


def shape_of(demand: Demand) -> Shape | None:
    # The forecast is of shared cards, which a pod that requires MIG never takes.
    if (request := demand.request) is None or request.selector.mig:
        return None
    lasting = [c for c in request.containers if c.phase is not Phase.INIT] or request.containers
    models = CardSelector(request.selector.use_models, request.selector.avoid_models)
    shares = tuple(c.share for c in lasting)
    cards = max(sum(share.cards for share in shares if share.exclusive), *(share.cards for share in shares))
    return Shape(shares, cards, models, bounded(demand.cpu_milli), bounded(demand.memory_bytes))


class WidePod(NamedTuple):
    """A pod that requests several cards on one node."""

    cards: int
    cpu_milli: int
    memory_bytes: int
    # The pod's GPU MiB, times the fraction of all demand that comes from pods like it.
    worth: float
    memory_mib: int = 0


@dataclass(frozen=True, eq=False)
class Forecast:
    """The expected demand for each kind of card. Each array's last entry covers the kinds that joined later."""

    mib_per_step: Ints
    cores_per_step: Ints
    tables: Floats
    # The demand for a kind's memory over its supply. 1 where every pod can use every card.
    prices: Floats
    # What pods ask of the host for each MiB of GPU memory.
    cpu_milli_per_mib: float = 0.0
    memory_bytes_per_mib: float = 0.0
    # One row for each field of WidePod, and one column for each pod.
    wide_pods: Floats | None = None
    # The fraction of all demand that is for partial shares of several cards.
    split_demand: float = 0.0
    cpu: Appetite = ALIKE
    host_memory: Appetite = ALIKE
    # By kind of card and by wide pod: whether the pod can use the kind.
    wide_kinds: Flags | None = None
    # A pod's mean GPU memory.
    pod_mib: float = inf
    # What the pods with no GPU hold on GPU nodes, for each MiB that is granted.
    other_cpu_milli_per_mib: float = 0.0

    @classmethod
    def of(cls, kinds: Sequence[Stranding], prices: Sequence[float], cpu: float = 0, memory: float = 0) -> "Forecast":
        mib_per_step, cores_per_step, tables = map(np.array, zip(*kinds, nothing_stranded(), strict=True))
        return cls(mib_per_step, cores_per_step, tables, np.array([*prices, 1.0]), cpu, memory)

    def price(self, kind: Ints) -> Floats:
        return self.prices.take(kind, mode="clip")

    def stranded(self, kind: Ints, free_mib: Ints, free_cores: Ints) -> Floats:
        """Estimate the free MiB on each card that no future pod will use."""
        kind = np.minimum(kind, len(self.prices) - 1)
        memory = np.minimum(np.maximum(free_mib, 0) // self.mib_per_step.take(kind), MEMORY_STEPS)
        cores = -(-np.maximum(free_cores, 0) // self.cores_per_step.take(kind))
        return self.tables.take((kind * (MEMORY_STEPS + 1) + memory) * (CORE_STEPS + 1) + cores)

    def starved(self, free_mib: Floats, free_cpu_milli: Floats, free_memory_bytes: Floats) -> Floats:
        """Estimate the GPU MiB on each node that will stay unused for lack of CPU or host memory."""
        some_mib = np.maximum(1, free_mib)
        by_one = by_many = np.ones(free_mib.shape)
        for free, mean, appetite in (
            (free_cpu_milli, self.cpu_milli_per_mib, self.cpu),
            (free_memory_bytes, self.memory_bytes_per_mib, self.host_memory),
        ):
            if mean:
                ratio = np.maximum(0, free) / (some_mib * mean)
                by_one, by_many = np.minimum(by_one, appetite.filled_by(ratio)), np.minimum(by_many, _STRETCH * ratio)
        # The more pods it takes to fill a node, the more their appetites average out.
        chancy = np.sqrt(np.minimum(1, self.pod_mib / some_mib))
        starved: Floats = free_mib * (1 - by_many - chancy * (by_one - by_many))
        return starved

    def crowded(self, free_mib: Floats, free_cpu_milli: Floats) -> Floats | int:
        """Estimate the GPU MiB on each node that will lack CPU if pods with no GPU keep taking their part."""
        if not (wanted := self.cpu_milli_per_mib + _COMPETING * self.other_cpu_milli_per_mib):
            return 0
        return np.maximum(0, free_mib - np.maximum(0, free_cpu_milli) / wanted)

    def shut_out(self, free_cpu_milli: Floats, free_memory_bytes: Floats) -> Floats:
        """Estimate the fraction of demand for which each node lacks the CPU or host memory to give even one card."""
        return 1 - np.minimum(self.cpu.fitting(free_cpu_milli), self.host_memory.fitting(free_memory_bytes))

    def wide_places(
        self, idle_cards: _Amounts, free_cpu_milli: _Amounts, free_memory_bytes: _Amounts, kind: Ints | None
    ) -> Floats:
        """Count how many of each wide pod each node could take, along a new last axis."""
        if self.wide_pods is None:
            return np.zeros((*idle_cards.shape, 0))
        cards, cpu, memory, *_ = self.wide_pods
        on_host = np.minimum(free_cpu_milli[..., None] / cpu, free_memory_bytes[..., None] / memory)
        places: Floats = np.floor(np.maximum(0, np.minimum(idle_cards[..., None] / cards, on_host)))
        if kind is not None and self.wide_kinds is not None:
            places *= self.wide_kinds.take(kind, axis=0, mode="clip")
        return places

    def open_to_wide_pods(
        self,
        idle_cards: Floats,
        free_cpu_milli: Floats,
        free_memory_bytes: Floats,
        kind: Ints | None = None,
        prices: Sequence[float] = (),
    ) -> Floats | int:
        """Value each node's places for multi-card pods at these prices, or else at the pods' worth."""
        if self.wide_pods is None:
            return 0
        places = self.wide_places(idle_cards, free_cpu_milli, free_memory_bytes, kind)
        # Not a matrix product: its rounding depends on the batch, and equal rooms must tie.
        total: Floats = (places * (prices or self.wide_pods[WidePod._fields.index("worth")])).sum(axis=-1)
        return total


NO_FORECAST = Forecast.of((), ())


def learn(pods: Sequence[Shape], kinds: Sequence[Kind], cards: Mapping[Kind, int]) -> Generator[None, None, Forecast]:
    """Build a forecast, yielding between short steps. `kinds` is in the table's order, and `cards` counts each."""
    wanted: Counter[tuple[Share, CardSelector]] = Counter()
    for number, (share, models) in enumerate(((share, pod.models) for pod in pods for share in pod.shares), 1):
        wanted[share, models] += share.cards
        if not number % _SHARES_PER_TURN:
            yield

    # The MiB of each kind that the cluster has now.
    present = {kind: cards[kind] * kind[1] for kind in kinds if cards.get(kind)}
    shares: dict[Kind, Counter[tuple[int, int]]] = {kind: Counter() for kind in kinds}
    pressure = dict.fromkeys(kinds, 0.0)
    typical_mib: Counter[tuple[Share, CardSelector]] = Counter()
    for number, ((share, models), count) in enumerate(wanted.items(), 1):
        usable = [kind for kind in present if _can_use(kind, share, models)]
        supply = sum(present[kind] for kind in usable)
        for kind in usable:
            memory = share.memory_on(kind[1])
            shares[kind][memory, share.cores] += count
            # The demand is taken to fall on the kinds that it can use in proportion to their memory.
            pressure[kind] += count * memory / supply
            typical_mib[share, models] += -(-memory * present[kind] // supply)
        if not number % max(1, _SHARES_PER_TURN // max(1, len(present))):
            yield
    if not (demand_mib := sum(wanted[each] * memory for each, memory in typical_mib.items())):
        return NO_FORECAST

    solved: dict[object, Stranding] = {}
    strandings = []
    for kind in kinds:
        problem = (kind[1], frozenset(shares[kind].items()))
        if problem not in solved:
            solved[problem] = (yield from solve(kind[1], shares[kind])) if kind in present else nothing_stranded()
            if len(solved) > 1 and kind in present:
                yield
        strandings.append(solved[problem])
    mean_pressure = demand_mib / sum(present.values())
    prices = [min(_HIGHEST_PRICE, pressure[kind] / mean_pressure) if kind in present else 1.0 for kind in kinds]
    pod_mib: dict[Shape, int] = {}
    counts: Counter[Shape] = Counter()
    for number, pod in enumerate(pods, 1):
        if memory := sum(share.cards * typical_mib[share, pod.models] for share in pod.shares):
            pod_mib[pod] = memory
            counts[pod] += 1
        if not number % _SHARES_PER_TURN:
            yield
    rows = ((n * pod.cpu_milli, n * pod.memory_bytes, n * pod.cards, n * pod_mib[pod]) for pod, n in counts.items())
    cpu, host_memory, on_cards, gpu_mib = zip(*rows, strict=True)
    split = (each for each in typical_mib if each[0].cards > 1 and not each[0].exclusive)
    forecast = replace(
        Forecast.of(strandings, prices, sum(cpu) / demand_mib, sum(host_memory) / demand_mib),
        cpu=appetite_of(cpu, on_cards, gpu_mib),
        host_memory=appetite_of(host_memory, on_cards, gpu_mib),
        pod_mib=demand_mib / counts.total(),
        split_demand=sum(wanted[each] * typical_mib[each] for each in split) / demand_mib,
    )
    if not (wide := _wide_pods(counts, pod_mib, demand_mib)):
        return forecast
    accepts = [
        [kind not in present or all(_can_use(kind, share, pod.models) for share in set(pod.shares)) for pod in wide]
        for kind in kinds
    ]
    wide_kinds = np.array([*accepts, [True] * len(wide)])
    return replace(forecast, wide_pods=np.array(list(wide.values()), np.float64).T, wide_kinds=wide_kinds)


def _can_use(kind: Kind, share: Share, models: CardSelector) -> bool:
    model, size = kind
    return share.memory_on(size) <= size and models.accepts_model(model)


def _wide_pods(counts: Counter[Shape], pod_mib: Mapping[Shape, int], demand_mib: int) -> dict[Shape, WidePod]:
    """The multi-card pods that are worth most. They share the worth of those that are left out."""
    worth = Counter({pod: count * pod_mib[pod] ** 2 for pod, count in counts.items() if pod.cards > 1})
    kept = dict(worth.most_common(_WIDE_PODS_KEPT))
    scale = worth.total() / max(1, sum(kept.values())) / demand_mib
    return {
        pod: WidePod(pod.cards, max(1, pod.cpu_milli), max(1, pod.memory_bytes), scale * value, pod_mib[pod])
        for pod, value in kept.items()
    }

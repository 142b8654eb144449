"""The ResourceQuota keys that Kubernetes ignores and the allocator honours, and what a pod counts for against them.

Such a key is `limits.` and a served dialect's memory or cores name. It caps the namespace's grants over all cards.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from gpuslice.core.allocation import Grant
from gpuslice.core.errors import quoted
from gpuslice.core.pods import Phase, peak
from gpuslice.core.quantity import MIB, QuantityError, parse_quantity
from gpuslice.core.quota_scopes import PodScope, ScopeError, ScopeRequirement, read_scopes
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.request.model import PodRequest
from gpuslice.core.settings.install import Settings

Capped: TypeAlias = Literal["memory", "cores"]

# Higher than for a container: sixteen large cards are over a million MiB, which the API server may store as "2M".
_BYTES_FROM = 10**9


class Granted(NamedTuple):
    """Memory and cores, added up over cards. A whole card has 100 cores."""

    memory_mib: int = 0
    cores: int = 0

    def of(self, capped: Capped) -> int:
        return self.memory_mib if capped == "memory" else self.cores

    def plus(self, other: "Granted", times: int = 1) -> "Granted":
        return Granted(self.memory_mib + times * other.memory_mib, self.cores + times * other.cores)


def granted(grants: Iterable[Grant]) -> Granted:
    """What grants count for. Give it what pods hold of each card, as from `Allocation.held`."""
    memory = cores = 0
    for grant in grants:
        memory += grant.memory_mib
        cores += grant.cores
    return Granted(memory, cores)


def most_granted(request: PodRequest, sizes: Collection[tuple[int, bool]]) -> Granted:
    """An upper bound, to go with `least_granted`: it takes no two containers to be on one card."""
    total = Granted()
    for share in (container.share for container in request.containers):
        memory = max((share.memory_on(size, mig) for size, mig in sizes), default=0)
        total = total.plus(Granted(memory, share.cores), share.cards)
    return total


def least_granted(request: PodRequest, sizes: Collection[tuple[int, bool]]) -> Granted:
    """A lower bound on what the pod would be granted, given each card's MiB and whether it is a MIG instance."""
    memory, cores = [], []
    for container in request.containers:
        share = container.share
        options = (mib for size, mig in sizes if 0 < (mib := share.memory_on(size, mig)) <= size)
        memory.append((container.phase, share.cards, min(options, default=share.memory_mib or 0)))
        cores.append((container.phase, share.cards, share.cores))
    return Granted(_least_held(memory), _least_held(cores))


def _least_held(needs: Sequence[tuple[Phase, int, int]]) -> int:
    """A lower bound on a pod's peaks added up over its cards, from each container's phase, cards and amount of each.

    However many cards one container has, those that another has beyond that number come on top.
    """
    if all(phase is not Phase.INIT for phase, _, _ in needs):
        return sum(cards * amount for _, cards, amount in needs)
    # By a number of cards: the least that is held outside any that many.
    beyond: dict[int, int] = {}
    for aside in sorted({0, *(cards for _, cards, _ in needs)}, reverse=True):
        at_once = peak((phase, max(0, cards - aside) * amount) for phase, cards, amount in needs)
        in_turn = ((cards - aside) * amount + beyond[cards] for _, cards, amount in needs if cards > aside)
        beyond[aside] = max((at_once, *in_turn))
    return beyond[0]


@dataclass(frozen=True, slots=True)
class Cap:
    """One honoured key of one ResourceQuota."""

    quota: str
    key: str
    capped: Capped
    # MiB or cores, whatever the key's own unit.
    hard: int
    scopes: tuple[ScopeRequirement, ...] = ()
    # Why the key or the scopes cannot be read. Such a cap allows nothing.
    problem: str = ""

    def __str__(self) -> str:
        return f"ResourceQuota {self.quota} caps {self.key} at {self.amount(self.hard)}"

    def covers(self, pod: PodScope) -> bool:
        return all(requirement.matches(pod) for requirement in self.scopes)

    def amount(self, number: int) -> str:
        """A number with this cap's unit."""
        return f"{number} MiB" if self.capped == "memory" else f"{number} cores"


class CapUse(NamedTuple):
    """A cap, and what the pods that it covers hold."""

    cap: Cap
    used: int

    @property
    def left(self) -> int:
        return max(0, self.cap.hard - self.used)


class OverQuota(NamedTuple):
    """A cap that keeps a pod waiting. `wanted` is the least that the pod would take where there is room for it."""

    cap: Cap
    used: int
    wanted: int
    # It would be within the cap on other cards, which have no room now.
    less_elsewhere: bool = False

    @property
    def never_fits(self) -> bool:
        """Whether the pod would be over the cap even with no other pod under it."""
        return self.wanted > self.cap.hard and not self.less_elsewhere

    @property
    def numbers(self) -> str:
        return f"{self.cap}, with {self.cap.amount(self.used)} used and {self.cap.amount(self.wanted)} wanted"

    def __str__(self) -> str:
        cap = self.cap
        if cap.problem:
            return f"ResourceQuota {cap.quota} allows nothing until its {cap.key} can be read: {cap.problem}"
        wait = "room on cards where it takes less" if self.less_elsewhere else "a pod of the namespace to end"
        fix = "ask for less," if self.never_fits else f"wait for {wait}, ask for less,"
        return f"{self.numbers}; {fix} or have the quota raised"


def over_quota(uses: Iterable[CapUse], wanted: Granted) -> OverQuota | None:
    """A cap that `wanted` would exceed, and first of all one that it exceeds by itself."""
    over = (OverQuota(*use, amount) for use in uses if (amount := wanted.of(use.cap.capped)) > use.left)
    return min(over, key=lambda each: not each.never_fits, default=None)


def capped_by(key: str, settings: Settings) -> Capped | None:
    """What this key of `spec.hard` has the allocator cap, if anything."""
    served = settings.resources.get(key.removeprefix("limits.")) if key.startswith("limits.") else None
    role = served[1] if served else None
    return role if role == "memory" or role == "cores" else None


def read_caps(quota: Json, settings: Settings) -> tuple[Cap, ...]:
    """The caps of a ResourceQuota, stored or as a manifest has it. Never raises: see `Cap.problem`."""
    name, spec, caps = str(mapping(quota, "metadata").get("name") or ""), mapping(quota, "spec"), []
    for key, written in mapping(spec, "hard").items():
        if capped := capped_by(str(key), settings):
            scopes: tuple[ScopeRequirement, ...] = ()
            try:
                scopes = read_scopes(spec)
                caps.append(Cap(name, key, capped, _read_hard(key, capped, written, settings), scopes))
            except (QuantityError, ScopeError) as error:
                caps.append(Cap(name, key, capped, 0, scopes, str(error)))
    return tuple(sorted(caps, key=lambda cap: cap.key))


def _read_hard(key: str, capped: Capped, written: object, settings: Settings) -> int:
    amount = parse_quantity(written)
    if amount < 0:
        raise QuantityError(f"{quoted(written)} is negative; write 0 or more")
    if capped == "memory":
        # The API server stores 500.5Mi in Ki, and 0.7Gi in thousandths of a byte.
        has_unit = str(written).strip().endswith("i") or amount.denominator > 1
        if amount >= (MIB if has_unit else _BYTES_FROM):
            amount /= MIB
        else:
            amount *= settings.resources[key.removeprefix("limits.")][0].memory_unit_mib
    return min(math.floor(amount), 2**62)

"""Decides when each container on one card may launch work, from the driver's samples of who used the card.

A container earns card time at the rate of its allowance, and is charged what it uses. Its window is its allowance,
narrowed by debt and widened by credit. Debt also covers work that outlasts a window, such as a graph.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from gpuslice.limiter.folder import Window

STEP_SECONDS = 0.2
# The driver samples at least once a second, and may be late. Anything older is stale.
STALE_SECONDS = 2.5
# A container that has stopped using the card is held for at most this long.
LONGEST_HOLD_SECONDS = 20.0

# Beyond the credit that opens its gate fully, a container may save this long's allowance. That absorbs the noise.
_SAVING_SECONDS = 2.5
_REPAY_SECONDS = 1.0
_AVERAGE_SECONDS = 4.0
# The part of its time that a card must stand idle to show that everyone on it has enough.
_ROOMY = 0.05
_CLOCK_SLACK_SECONDS = 1.0
# The driver notes who has the card at regular instants. Windows that stood still would show it the same container
# every time, so they turn at each step, by the golden ratio, which spreads them most evenly.
_TURN = (math.sqrt(5) - 1) / 2
# The account of all that cannot be gated: containers with no cores, and processes in no container.
_OTHERS = ""


class Sample(NamedTuple):
    """The percentage of the time from `Books.seen` to `time` in which a process had the card."""

    pid: int
    time: float
    percent: int


class Share(NamedTuple):
    cores: int
    pids: Set[int]


class Account(NamedTuple):
    # Seconds of the card's time. Below zero, it is credit.
    debt: float = 0.0
    # Recent averages: the part of the time in which it had the card, and in which its gate was open.
    use: float = 0.0
    openness: float = 1.0
    # The length of its window at present.
    length: float = 1.0


@dataclass(frozen=True, slots=True)
class Books:
    """What one step hands to the next. Times are seconds on the samples' clock."""

    time: float
    # Use is charged up to here. Ask the driver for the samples since.
    seen: float
    # When the driver last gave an answer that made sense.
    trusted: float
    # A recent average of the part of the time in which nobody had the card.
    idle: float = 0.0
    turn: float = 0.0
    accounts: Mapping[str, Account] = field(default_factory=dict)

    @classmethod
    def opened(cls, now: float) -> "Books":
        return cls(now, now, now)

    @property
    def stale(self) -> bool:
        return self.time - self.trusted > STALE_SECONDS


def decide(
    books: Books, shares: Mapping[str, Share], samples: Sequence[Sample], now: float, *, strict: bool
) -> tuple[Books, dict[str, Window | None]]:
    """Takes one step, and returns each container's window by its name in `shares`. None is an open gate.

    No samples mean an idle card. With `strict`, a container gets no more than its cores even then.
    """
    if not 0 <= now - books.time <= STALE_SECONDS:
        # The clock was set, or the gates have lapsed.
        books = Books.opened(now)
    capped = {name: share for name, share in shares.items() if share.cores > 0}
    elapsed = now - books.time
    books = _charged(books, capped, samples, now)
    parts = {name: min(share.cores / 100, 1.0) for name, share in capped.items()}
    parts[_OTHERS] = max(1 - sum(parts.values()), 0.01)
    wants = {name: _want(account, books.idle) for name, account in books.accounts.items()}
    # Unless it is strict, nobody gains from a gate on a card that has fallen silent.
    gating = not books.stale and (strict or books.seen > now - STALE_SECONDS)

    accounts = dict(books.accounts)
    windows: dict[str, Window | None] = dict.fromkeys(shares)
    start = turn = (books.turn + _TURN) % 1
    for name in sorted(capped):
        allowance = parts[name] if strict else _allowance(name, parts, wants)
        most_credit = (1 - allowance) * _REPAY_SECONDS + allowance * _SAVING_SECONDS
        debt = _clamp(accounts[name].debt - allowance * elapsed, -most_credit, allowance * LONGEST_HOLD_SECONDS)
        length = _clamp(allowance - debt / _REPAY_SECONDS, 0, 1) if gating else 1
        accounts[name] = accounts[name]._replace(debt=debt, length=length)
        if length < 1:
            windows[name] = Window(length, start)
            start = (start + length) % 1
    return replace(books, turn=turn, accounts=accounts), windows


def _charged(books: Books, shares: Mapping[str, Share], samples: Sequence[Sample], now: float) -> Books:
    """Enters the samples that make sense, and keeps accounts only for `shares` and the others."""
    since = max(books.seen, now - STALE_SECONDS)
    sound = sound_samples(samples, since, now)
    seen = max((sample.time for sample in sound), default=since)
    use = use_by(lambda pid: next((name for name, share in shares.items() if pid in share.pids), _OTHERS), sound)
    accounts = {}
    for name in (*shares, _OTHERS):
        account, used = books.accounts.get(name, Account()), use.get(name, 0)
        accounts[name] = account._replace(
            debt=account.debt + used * (seen - since) if name in shares else 0,
            use=_average(account.use, used, seen - books.seen),
            openness=_average(account.openness, account.length, now - books.time),
        )
    idle = _average(books.idle, 1 - sum(use.values()), seen - books.seen)
    return Books(now, seen, now if sound or not samples else books.trusted, idle, books.turn, accounts)


def sound_samples(samples: Sequence[Sample], since: float, now: float) -> list[Sample]:
    """Those whose time and percentage make sense."""
    return [s for s in samples if 0 <= s.percent <= 100 and since < s.time <= now + _CLOCK_SLACK_SECONDS]


def use_by(owner_of: Callable[[int], str], samples: Sequence[Sample]) -> dict[str, float]:
    """Each owner's part of the sampled time. Together they are at most 1."""
    by_pid: dict[int, list[int]] = {}
    for sample in samples:
        by_pid.setdefault(sample.pid, []).append(sample.percent)
    percents: dict[str, float] = {}
    for pid, readings in by_pid.items():
        owner = owner_of(pid)
        percents[owner] = percents.get(owner, 0) + fmean(readings)
    whole = max(sum(percents.values()), 100)
    return {name: percent / whole for name, percent in percents.items()}


def _want(account: Account, idle: float) -> float:
    """The part of the card's time that it might use. Time spent behind its gate does not count as idle.

    A starved container looks like a modest one, so each is left room to grow into: half as much again as it uses, and
    up to ten times that when the card is never idle.
    """
    return 1.5 * account.use / max(account.openness, 0.01) / _clamp(idle / _ROOMY, 0.1, 1)


def _allowance(name: str, parts: Mapping[str, float], wants: Mapping[str, float]) -> float:
    """What `name` may use if it wants all it can get. What the others leave is divided in proportion to `parts`."""
    left, weight = 1.0, sum(parts.values())
    for other in sorted(parts.keys() - {name}, key=lambda other: wants[other] / parts[other]):
        left -= min(wants[other], left * parts[other] / weight)
        weight -= parts[other]
    return left


def _average(old: float, new: float, seconds: float) -> float:
    return new + (old - new) * math.exp(-seconds / _AVERAGE_SECONDS)


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)

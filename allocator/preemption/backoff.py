"""Keeps a gang that kube-scheduler will not pass from evicting again and again."""

from collections.abc import Sequence
from typing import NamedTuple

from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.gang import Gang

_FIRST_SECONDS = 120.0
_GROWTH = 4
_LONGEST_SECONDS = 6 * 3600.0


class _Pause(NamedTuple):
    uids: frozenset[str]
    seconds: float
    until: float


class Backoff:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._pauses: dict[Gang | None, _Pause] = {}
        self._news: list[tuple[PodInfo, float]] = []

    def strike(self, members: Sequence[PodInfo], now: float) -> None:
        """Records that room was held for these members, and that they were not placed in it."""
        self._pauses = {gang: pause for gang, pause in self._pauses.items() if self._applies(gang)}
        gang = members[0].gang
        seconds = min(_LONGEST_SECONDS, _GROWTH * last.seconds) if (last := self._pauses.get(gang)) else _FIRST_SECONDS
        self._pauses[gang] = _Pause(frozenset(pod.uid for pod in members), seconds, now + seconds)
        self._news.append((members[0], seconds))

    def allows(self, gang: Gang | None, now: float) -> bool:
        return not self._applies(gang) or self._pauses[gang].until <= now

    def news(self) -> list[tuple[PodInfo, float]]:
        """The pauses that began since the last call, each with a member to tell."""
        news, self._news = self._news, []
        return news

    def _applies(self, gang: Gang | None) -> bool:
        """A pause ends with its pods: new ones may have been corrected."""
        state = self._ledger.gangs.states.get(gang) if gang else None
        return state is not None and gang in self._pauses and not self._pauses[gang].uids.isdisjoint(state.waiting)

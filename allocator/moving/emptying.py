"""Tells the ledger which cards to take last: those being emptied, and for a while those that have been."""

import time
from collections.abc import Iterable

from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.move_plan import Emptied

# Cluster Autoscaler removes a node once it has been unneeded for ten minutes, and waits as long after a scale-up.
LINGER_SECONDS = 1200
_MOST_KEPT = 100


class Emptying:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._now: dict[str, frozenset[str]] = {}
        self.recent: tuple[Emptied, ...] = ()
        ledger.on_pod_bound.append(self._pod_bound)

    def begin(self, node: str, cards: frozenset[str]) -> None:
        self._now = {node: cards} if cards else {}
        self.update()

    def end(self) -> None:
        self.begin("", frozenset())

    def linger(self, node: str, cards: frozenset[str]) -> None:
        self.update([Emptied(node, tuple(sorted(cards)), int(time.time()) + LINGER_SECONDS)] if cards else [])

    def update(self, more: Iterable[Emptied] = ()) -> None:
        """Adds cards that have been emptied, and forgets those whose time is over, or that are gone or in use."""
        now = time.time()
        live = {each for each in (*self.recent, *more) if 0 < each.until - now < 2 * LINGER_SECONDS}
        kept = sorted(filter(self._is_empty, live), key=lambda each: (each.until, each.node))
        self.recent, cards = tuple(kept[-_MOST_KEPT:]), dict(self._now)
        for each in self.recent:
            cards[each.node] = cards.get(each.node, frozenset()).union(each.cards)
        self._ledger.emptying = cards

    def _is_empty(self, emptied: Emptied) -> bool:
        if emptied.node not in self._ledger.rooms:
            return False
        pods = (pod for pod in self._ledger.nodes[emptied.node].tenants.values() if pod.uid in self._ledger.bound)
        return not any(grant.uuid in emptied.cards for pod in pods if pod.ends_at is None for grant in pod.grants)

    def _pod_bound(self, pod: PodInfo) -> None:
        if pod.grants and pod.node in self._ledger.emptying:
            self.update()

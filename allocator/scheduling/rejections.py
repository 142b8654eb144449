"""The reason given for each node when a pod fits none.

kube-scheduler asks again about every waiting pod after almost any event, so answers are kept until the ledger changes.
"""

from functools import lru_cache
from typing import NamedTuple

from allocator.scheduling.fit_errors import closest, fit_error
from allocator.scheduling.over_quota import quota_verdict
from allocator.scheduling.placer import Placer
from allocator.state.demand import Demand
from allocator.state.ledger import Ledger
from allocator.state.room import by_room
from gpuslice.core.quota import CapUse

_ANSWERS_KEPT = 32
# The event reads "0/3 nodes are available: 2 node(s) lack GPU room: needs 8192 MiB, ...".
_LACKS_ROOM = "node(s) lack GPU room: "
_OFFERS_NONE = "node(s) offer this pod no GPU: "
_OVER_QUOTA = "node(s) would put the namespace over its GPU quota: "


class Rejection(NamedTuple):
    # By node.
    reasons: dict[str, str]
    for_quota: bool


@lru_cache(maxsize=16)
def shared_set(nodes: frozenset[str]) -> frozenset[str]:
    """Interns a set of node names, so that thousands of waiting pods hold one between them."""
    return nodes


class Rejections:
    """`uses` are the caps that cover the pod. They are part of the question, so no answer outlives its numbers."""

    def __init__(self, ledger: Ledger, placer: Placer) -> None:
        self._ledger = ledger
        self._placer = placer
        self._version = -1
        self._answers: dict[tuple[Demand, frozenset[str], tuple[CapUse, ...]], Rejection] = {}
        self._errors = by_room(fit_error)

    def standing(self, demand: Demand, nodes: frozenset[str], uses: tuple[CapUse, ...] = ()) -> dict[str, str] | None:
        """The reasons last given for this demand and these nodes, if the ledger has not changed since."""
        answer = self._current().get((demand, nodes, uses))
        return answer.reasons if answer else None

    def reasons(self, demand: Demand, nodes: frozenset[str], uses: tuple[CapUse, ...] = ()) -> dict[str, str]:
        return self.rejection(demand, nodes, uses).reasons

    def rejection(self, demand: Demand, nodes: frozenset[str], uses: tuple[CapUse, ...]) -> Rejection:
        if answer := self._current().get((demand, nodes, uses)):
            return answer
        rooms = self._placer.rooms_seen_by(demand, nodes)
        distinct, error_in = set(rooms.values()), self._errors(demand)
        verdict = quota_verdict(demand, uses, distinct)
        reasons = dict.fromkeys(verdict.rooms, _OVER_QUOTA + str(verdict.over)) if verdict else {}
        errors = {room: error_in(room) for room in distinct.difference(reasons)}
        # kube-scheduler lists every distinct reason, so nodes that fail alike all quote the closest one's numbers.
        words = {
            wording: (_LACKS_ROOM if found.for_want_of_room else _OFFERS_NONE) + str(found)
            for wording, found in closest(errors.values()).items()
        }
        reasons.update({room: words[error.wording] for room, error in errors.items()})
        if len(self._answers) >= _ANSWERS_KEPT:
            self._answers.clear()
        answer = Rejection({name: reasons[room] for name, room in rooms.items()}, verdict is not None)
        self._answers[demand, nodes, uses] = answer
        return answer

    def _current(self) -> dict[tuple[Demand, frozenset[str], tuple[CapUse, ...]], Rejection]:
        if self._version != self._ledger.version:
            self._version = self._ledger.version
            self._answers.clear()
        return self._answers

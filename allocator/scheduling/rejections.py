"""The reason given for each node when a pod fits none.

kube-scheduler asks again about every waiting pod after almost any event, so answers are kept until the ledger changes.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from allocator.scheduling.fit_errors import FitError, closest, fit_error, node_error
from allocator.scheduling.over_quota import QuotaVerdict, fits_now, quota_verdict
from allocator.scheduling.placer import Placer
from allocator.scheduling.steady import Reason, SteadyReasons
from allocator.state.demand import Demand
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.room import by_room
from gpuslice.core.errors import counted
from gpuslice.core.objects import Pod
from gpuslice.core.quota import CapUse, granted

_ANSWERS_KEPT = 32
# The event reads "0/3 nodes are available: 2 node(s) lack GPU room: needs 8192 MiB, ...".
_NODES = "node(s) "
_LACKS_ROOM = "lack GPU room: "
_OFFERS_NONE = "offer this pod no GPU: "
_OVER_QUOTA = "would put the namespace over its GPU quota: "
_KEPT_OUT = _NODES + "have no room for it beyond what is saved for a longer wait: "
ROOM_IS_SAVED = "the room that it needs is saved for a longer wait"
_SAVING = _NODES + "lack GPU room, which is being saved for this pod: "


class Rejection(NamedTuple):
    # By node.
    reasons: dict[str, str]
    for_quota: bool
    # The one reason of all the nodes whose answer can change as pods come and go, and those nodes.
    shared: Reason | None = None
    sharing: tuple[str, ...] = ()
    # The pod would fit if no room were saved, so this is the answer only for those that saved room keeps out.
    fits_unsaved: bool = False


def describe_saved(saved: Sequence[PodInfo]) -> str:
    """How much is saved for these pods. It names none of them, since any tenant may read it."""
    memory = granted(grant for pod in saved for grant in pod.grants).memory_mib
    where = counted(len({(pod.node, grant.uuid) for pod in saved for grant in pod.grants}), "card")
    return f"{memory} MiB on {where}, with the CPU, memory and quota to go with it"


def why_kept_out(saved: Sequence[PodInfo]) -> str:
    return f"{ROOM_IS_SAVED}: {describe_saved(saved)}"


def uncovered_reason(why: str) -> Reason:
    """The reason for what `why_uncovered` says. Its first clause names the quota, and has no live number."""
    return Reason(_NODES + _OVER_QUOTA + why, (_NODES + _OVER_QUOTA + why.partition(",")[0],))


def _shared_reason(errors: Iterable[FitError], verdict: QuotaVerdict | None, uses: Iterable[CapUse]) -> Reason:
    """Joins the quota's numbers and, for each kind of shortage, those of the node that comes closest."""
    found = closest(errors).values()
    parts = [_OVER_QUOTA + str(verdict.over)] if verdict else []
    causes = [part.partition(",")[0] for part in parts] + [_OVER_QUOTA + str(use.cap) for use in uses if verdict]
    if lacking := [str(error) for error in found if error.for_want_of_room]:
        parts.append(_LACKS_ROOM + "; or ".join(lacking))
        causes.append(_LACKS_ROOM)
    for error in found:
        if not error.for_want_of_room:
            parts.append(_OFFERS_NONE + str(error))
            causes.append(_OFFERS_NONE + error.opening)
    if verdict is None or verdict.lacks_room:
        causes.append(_LACKS_ROOM)
    return Reason(_NODES + "; or ".join(parts), tuple(_NODES + cause for cause in dict.fromkeys(causes)))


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
        self._errors, self._node_errors = by_room(fit_error), by_room(node_error)
        self.steady = SteadyReasons()

    def standing(self, demand: Demand, nodes: frozenset[str], uses: tuple[CapUse, ...] = ()) -> dict[str, str] | None:
        """The reasons last given for this demand and these nodes, if the ledger has not changed since."""
        answer = self._current().get((demand, nodes, uses))
        return answer.reasons if answer and not answer.fits_unsaved else None

    def reasons(self, demand: Demand, nodes: frozenset[str], uses: tuple[CapUse, ...] = ()) -> dict[str, str]:
        return self.rejection(demand, nodes, uses).reasons

    def rejection(self, demand: Demand, nodes: frozenset[str], uses: tuple[CapUse, ...]) -> Rejection:
        if answer := self._current().get((demand, nodes, uses)):
            return answer
        rooms = self._placer.rooms_seen_by(demand, nodes)
        distinct, error_in, node_error_in = set(rooms.values()), self._errors(demand), self._node_errors(demand)
        verdict = quota_verdict(demand, uses, distinct)
        own = {room: _NODES + _OFFERS_NONE + str(error) for room in distinct if (error := node_error_in(room))}
        errors = map(error_in, distinct.difference(own, verdict.rooms if verdict else ()))
        shared = _shared_reason(errors, verdict, uses)
        sharing = tuple(name for name, room in rooms.items() if room not in own)
        reasons = {name: own.get(room, shared.text) for name, room in rooms.items()}
        if len(self._answers) >= _ANSWERS_KEPT:
            self._answers.clear()
        fits = bool(self._ledger.saved.pods) and fits_now(demand, uses, distinct)
        answer = Rejection(reasons, verdict is not None and not fits, shared if sharing else None, sharing, fits)
        self._answers[demand, nodes, uses] = answer
        return answer

    def told_to(self, pod: Pod, info: PodInfo, rejection: Rejection) -> dict[str, str]:
        """The reasons by node, in the words that the pod already has while their cause holds."""
        if (reason := rejection.shared) is None:
            return rejection.reasons
        if rejection.fits_unsaved and (saved := self._ledger.saved_from(info)):
            reason = Reason(_KEPT_OUT + describe_saved(saved), (_KEPT_OUT,))
        elif info.uid in self._ledger.saved.pods and reason.text.startswith(_NODES + _LACKS_ROOM):
            reason = Reason(_SAVING + reason.text.removeprefix(_NODES + _LACKS_ROOM), (_SAVING,))
        elif _NODES + _LACKS_ROOM in reason.causes:
            # Saved room fills and moves often, and a crowd of pods need not hear of each time.
            reason = reason._replace(causes=(*reason.causes, _KEPT_OUT))
        return rejection.reasons | dict.fromkeys(rejection.sharing, self.steady.word(pod, reason))

    def _current(self) -> dict[tuple[Demand, frozenset[str], tuple[CapUse, ...]], Rejection]:
        if self._version != self._ledger.version:
            self._version = self._ledger.version
            self._answers.clear()
        return self._answers

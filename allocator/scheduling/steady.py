"""Keeps a waiting pod's reason word for word, for as long as its cause holds.

kube-scheduler tries every waiting pod again after almost any event, and each new wording costs three API writes. So
a reason says when its numbers were taken, and is repeated from the pod's own condition, which outlives a failover.
"""

import re
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from gpuslice.core.objects import Pod
from gpuslice.core.pods import condition

# Sorts as the times do.
_STAMP = " (as of %Y-%m-%d %H:%M UTC)"
_ANY_STAMP = re.compile(r" \(as of \d{4}-\d\d-\d\d \d\d:\d\d UTC\)")
_FRESH_SECONDS = 300.0
# Over all pods: the most rewordings that no change of cause has forced, in so many seconds.
_REWORDINGS, _PER_SECONDS = 5, 30.0


class Reason(NamedTuple):
    """Why a pod waits. Give it to all the nodes concerned, since kube-scheduler counts the nodes of each wording."""

    # With live numbers.
    text: str
    # The opening words, free of live numbers, of every reason that is true now. The first are those of `text`.
    causes: tuple[str, ...]


class SteadyReasons:
    """`clock` gives Unix time."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._reworded: deque[float] = deque(maxlen=_REWORDINGS)

    def word(self, pod: Pod, reason: Reason) -> str:
        """What the pod was last told if that cause still holds, and otherwise the reason, dated."""
        now, message = self._clock(), _message(pod)
        for cause in reason.causes:
            if (start := message.find(cause)) >= 0 and (stamp := _ANY_STAMP.search(message, start)):
                dated = cause != reason.causes[0] or stamp[0] < _stamp(now - _FRESH_SECONDS)
                if dated and message[start : stamp.start()] != reason.text and self._may_reword(now):
                    break
                return message[start : stamp.end()]
        return reason.text + _stamp(now)

    def _may_reword(self, now: float) -> bool:
        if len(self._reworded) == _REWORDINGS and 0 <= now - self._reworded[0] < _PER_SECONDS:
            return False
        self._reworded.append(now)
        return True


def was_refused_by_us(pod: Pod) -> bool:
    """Whether the pod's condition has a reason of ours, which means that kube-scheduler passed it on some node."""
    return _ANY_STAMP.search(_message(pod)) is not None


def _message(pod: Pod) -> str:
    return str(condition(pod, "PodScheduled").get("message") or "")


def _stamp(unix_time: float) -> str:
    return time.strftime(_STAMP, time.gmtime(unix_time))

"""Whose turn it is to have room saved. There is one turn, so the rest of the cluster stays in use."""

import logging
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from math import inf

from allocator.gangs.planning import Member, Placed
from allocator.saving.nearest import Saving, in_the_way, nearest
from allocator.scheduling.placer import Placer
from allocator.state.snapshot import Snapshot
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError

log = logging.getLogger(__name__)

# A turn ends when it has brought its holder no nearer for this long. That doubles each time, so that in the end a turn
# outlasts tenants that are merely slow.
FIRST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 600.0, 86400.0
_TRIES_PER_STEP = 4
_RETRY_SECONDS = 5.0, 300.0


@dataclass(slots=True, eq=False)
class Want:
    """A pod or a whole gang that waits for room. Times are Unix time."""

    members: tuple[Member, ...]
    needed: int
    priority: int
    # Its place in the line: when it began to wait, or when its last turn ended.
    since: float
    # How many of its turns have ended in vain, and the UIDs of the tenants that outlasted them.
    lapses: int = 0
    lasting: set[str] = field(default_factory=set)
    # It would not fit even on empty cards, and is passed over until then.
    retry_at: float = 0.0

    @property
    def question(self) -> Hashable:
        return self.needed, *(member.kind for member in self.members)


class Turns:
    def __init__(self, after_seconds: float, placer: Placer) -> None:
        self._after, self._placer = after_seconds, placer
        self.holder: Want | None = None
        self.places: tuple[Placed, ...] = ()
        self._least_distance, self._nearer_at = inf, 0.0

    def step(self, wants: Collection[Want], snapshot: Snapshot, now: float) -> None:
        """Sets `holder` and `places`. Pass the same objects for as long as they wait."""
        if self.holder is not None and self._is_out_of_patience(self.holder, now):
            self.holder.lasting |= in_the_way(self._existing(snapshot), snapshot)
            self.holder.lapses += 1
            # With nobody else in line it goes on at once, on other cards if there are any.
            self.holder.since, self.holder = now, None
        due = [w for w in wants if w.retry_at <= now and (w.lapses or now - w.since >= self._after)]
        for left in reversed(range(_TRIES_PER_STEP)):
            # The last try is the holder's, whose places must not go unchecked.
            if (want := self.holder if not left and self.holder in due else self._next(due)) is None:
                break
            if saving := self._choose(want, snapshot):
                if want is not self.holder or saving.distance < self._least_distance:
                    self._least_distance, self._nearer_at = saving.distance, now
                self.holder, self.places = want, saving.places
                return
            question, (least, most) = want.question, _RETRY_SECONDS
            for alike in (other for other in due if other.question == question):
                alike.retry_at = now + min(most, max(least, (now - alike.since) / 10))
            due = [other for other in due if other.retry_at <= now]
        self.holder, self.places = None, ()

    def _next(self, due: list[Want]) -> Want | None:
        """The highest priority, and then the longest wait. After a turn in vain, all who waited then come first."""
        first = min(due, key=lambda want: want.since, default=None)
        eligible = (want for want in due if not want.lapses or want is first or want is self.holder)
        return min(eligible, key=lambda want: (-want.priority, want is not self.holder, want.since), default=None)

    def _choose(self, want: Want, snapshot: Snapshot) -> Saving | None:
        kept = self.places if want is self.holder else ()
        try:
            with confined("a waiting pod"):
                saving = nearest(want.members, want.needed, snapshot, self._placer, kept, want.lasting)
        except GpusliceError as error:
            log.warning("no room is saved for %s: %s", want.members[0].pod.key, error)
            return None
        if saving is None and want.lasting:
            # Every place has had a tenant outlast a turn, so they all get a longer one.
            want.lasting.clear()
            return self._choose(want, snapshot)
        return saving

    def _is_out_of_patience(self, want: Want, now: float) -> bool:
        patience = min(_MOST_PATIENCE_SECONDS, FIRST_PATIENCE_SECONDS * 2 ** min(want.lapses, 16))
        return now - self._nearer_at >= max(self._after, patience)

    def _existing(self, snapshot: Snapshot) -> list[Placed]:
        """The places whose cards are still there."""
        return [p for p in self.places if max(map(max, p.assignment)) < len(snapshot.room(p.node).cards)]

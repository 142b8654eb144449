"""A gang's entry in the leader's queue."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from allocator.gangs.attempt import Attempt
from allocator.gangs.reasons import Wait
from allocator.state.gangs import GangState
from gpuslice.core.gang import Gang


@dataclass(slots=True, eq=False)
class Entry:
    """What the leader knows of one gang besides its members. Times are monotonic."""

    state: GangState
    # None while its members are placed alone.
    wait: Wait | None = None
    wait_since: float = 0.0
    attempt: Attempt | None = None
    # By UID: the nodes that kube-scheduler last passed, and the headline with which we then refused the member.
    offered: dict[str, frozenset[str]] = field(default_factory=dict)
    told: dict[str, str] = field(default_factory=dict)
    # Every member has been woken that had yet to hear of `wait`.
    is_told: bool = False
    retell_at: float = 0.0
    # When `wait` must be decided again, and the count of freed room that it has taken into account.
    due: float = 0.0
    freed: int = -1
    rest_until: float = 0.0
    # The state's counters as last seen, and when they last grew.
    joined: int = 0
    lost: int = 0
    joined_at: float = -math.inf
    lost_at: float = -math.inf
    # Attempts that have failed in a row.
    failures: int = 0
    failure: str = ""
    retry_at: float = 0.0
    has_yielded: bool = False
    # Nudges do not reach its members, so until then it is attempted only when kube-scheduler brings one.
    unwakeable_until: float = 0.0
    # How many members have succeeded. None until that has been looked up for the present members.
    succeeded: int | None = None
    # The members that a partial gang was left without, and when its bound ones are evicted for that.
    owed: set[str] = field(default_factory=set)
    evict_at: float = math.inf
    is_evicting: bool = False
    # The UIDs of those that have been told that they could not be evicted.
    blocked: set[str] = field(default_factory=set)

    @property
    def gang(self) -> Gang:
        return self.state.gang

    @property
    def rank(self) -> tuple[bool, int, float, Gang]:
        """Partial gangs go first, then the highest priority, then the oldest."""
        pods = [each.pod for each in self.state.waiting.values()]
        priority, created = min((p.priority for p in pods), default=0), min((p.created for p in pods), default=0)
        return not self.owed, -priority, created, self.gang

    def retell(self, uids: Iterable[str], at: float) -> None:
        """Has these members woken at that time, unless kube-scheduler has brought them back by then."""
        self.told.update(dict.fromkeys(uids, ""))
        self.is_told, self.retell_at = False, at

"""The gangs that have all their members and do not fit. Preemption and saved room start from these."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from allocator.gangs.planning import Member
from gpuslice.core.gang import Gang


class UnplacedGang(NamedTuple):
    gang: Gang
    # Those that wait, for `plan_gang`. Their nodes include those that lack only CPU or the like.
    members: tuple[Member, ...]
    # How many of them must be placed together.
    needed: int
    # It waits for its namespace's quota, which no other pod's room would help.
    for_quota: bool = False
    # False if any member has `preemptionPolicy: Never`.
    may_preempt: bool = True
    # By UID: the nodes that kube-scheduler last passed for a member, if it has passed any.
    offered: Mapping[str, frozenset[str]] = MappingProxyType({})

    @property
    def priority(self) -> int:
        """The lowest among the members that are needed."""
        return min(member.pod.priority for member in self.members[: self.needed])

    @property
    def created(self) -> float:
        """When the last of the needed members was created, in Unix time."""
        return max(member.pod.created for member in self.members[: self.needed])


class UnplacedGangs:
    """A gang is here from when a plan for it fails until it is booked, loses a member, or must wait for another cause.

    Claims that its members hold in the ledger are theirs to use: the next plan releases them and favours their nodes.
    That plan is made whenever room or quota is freed, so nobody else needs to wake the members.
    """

    def __init__(self) -> None:
        self.gangs: dict[Gang, UnplacedGang] = {}
        # Called after each plan that fails. The value is the same object for as long as nothing in it changes.
        self.on_unplaced: list[Callable[[UnplacedGang], None]] = []

    def add(self, unplaced: UnplacedGang) -> None:
        if self.gangs.get(unplaced.gang) != unplaced:
            self.gangs[unplaced.gang] = unplaced
        for listener in self.on_unplaced:
            listener(self.gangs[unplaced.gang])

    def remove(self, gang: Gang) -> None:
        self.gangs.pop(gang, None)

"""Why a gang waits, in the words that its members' conditions and Events carry."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from allocator.gangs.planning import GangPlan, Member
from allocator.scheduling.fit_errors import closest, fit_error
from allocator.scheduling.over_quota import accepted_sizes, quota_verdict
from allocator.scheduling.rejections import describe_saved
from allocator.scheduling.uncharged import why_uncovered
from allocator.state.fit import fits
from allocator.state.gangs import GangState
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.quotas import counted_mib
from allocator.state.snapshot import Snapshot
from gpuslice.core.errors import counted
from gpuslice.core.gang import Gang
from gpuslice.core.quota import Granted, OverQuota, least_granted, over_quota
from gpuslice.core.quota_scopes import PodScope

# Enough to tell what is short, where every node's room is different.
_ROOMS_EXPLAINED = 200


class Cause(StrEnum):
    MEMBERS = "members"
    ROOM = "room"
    QUOTA = "quota"
    # kube-scheduler or the API server refuses a member.
    REFUSED = "refused"
    # For a moment only.
    TURN = "turn"


class Wait(NamedTuple):
    cause: Cause
    # Changes only when the cause does.
    headline: str
    # With live numbers.
    detail: str = ""


def _wait(gang: Gang, cause: Cause, headline: str, detail: str = "") -> Wait:
    # The Event reads "0/3 nodes are available: 3 node(s) are not tried while gang 'train' ...".
    return Wait(cause, f"node(s) are not tried while gang {gang} {headline}", detail)


def for_size(gang: Gang) -> Wait:
    return _wait(gang, Cause.MEMBERS, f"waits a few seconds for the {gang.convention} object that holds its size")


def for_members(state: GangState, size: int, missing: int) -> Wait:
    gated = sum(each.gated for each in state.waiting.values())
    others = sum(not each.ours and not each.gated for each in state.waiting.values())
    notes = [f"{gated} gated"] * bool(gated) + [f"{others} not placed by gpuslice and not yet bound"] * bool(others)
    note = f" ({'; '.join(notes)})" if notes else ""
    return _wait(state.gang, Cause.MEMBERS, f"is missing {missing} of its {size} members{note}")


def for_turn(gang: Gang) -> Wait:
    return _wait(gang, Cause.TURN, "is about to be placed")


def for_member(gang: Gang, name: str) -> Wait:
    return _wait(gang, Cause.REFUSED, f"waits for kube-scheduler to find a node for {name}, whose Events say why")


def for_retry(gang: Gang, failure: str) -> Wait:
    return _wait(gang, Cause.REFUSED, f"waits to be tried again, because {failure}")


def for_unplannable(gang: Gang, why: str) -> Wait:
    return _wait(gang, Cause.REFUSED, f"cannot be planned: {why}")


def for_saved(gang: Gang, saved: Sequence[PodInfo]) -> Wait:
    return _wait(gang, Cause.ROOM, "has no room beyond what is saved for a longer wait", f": {describe_saved(saved)}")


def for_room(gang: Gang, plan: GangPlan, needed: int, *, is_saved_for: bool = False) -> Wait:
    """The reason for a plan that does not fit."""
    assert plan.stuck is not None
    pod, snapshot = plan.stuck.pod, plan.snapshot
    rooms = set(snapshot.rooms_seen_by(pod.demand, plan.stuck.nodes))
    if verdict := quota_verdict(pod.demand, snapshot.quota_uses(pod), rooms):
        return _for_quota(gang, verdict.over, f" beside {len(plan.placed)} of its {counted(needed, 'member')}")
    sample = list(rooms)[:_ROOMS_EXPLAINED]
    if not rooms:
        why = "may use no GPU node"
    elif any(fits(pod.demand, room) for room in sample):
        why = "has GPU room only where CPU, memory, or its affinity, spread or ports rule it out"
    else:
        why = f"does not: {next(iter(closest(fit_error(pod.demand, room) for room in sample).values()))}"
    detail = f": {len(plan.placed)} of its {counted(needed, 'waiting member')} would fit, and the next {why}"
    if is_saved_for:
        return _wait(gang, Cause.ROOM, "has room saved for it, and waits for the rest", detail)
    return _wait(gang, Cause.ROOM, "lacks GPU room", detail)


def for_quota(gang: Gang, members: Sequence[Member], snapshot: Snapshot, ledger: Ledger) -> Wait | None:
    """The reason if these members together would be over a quota wherever they went."""
    namespace = members[0].pod.namespace
    if namespace in ledger.quotas.caps:
        wanted: dict[PodScope, Granted] = {}
        counts = Counter(member.kind for member in members)
        for kind, (pod, nodes, *_) in {member.kind: member for member in members}.items():
            assert pod.demand.request is not None
            sizes = accepted_sizes(pod.demand.request, set(snapshot.rooms_seen_by(pod.demand, nodes)))
            least = least_granted(pod.demand.request, sizes) if sizes else Granted()
            wanted[pod.scope] = wanted.get(pod.scope, Granted()).plus(least, counts[kind])
        for pod in {member.pod.scope: member.pod for member in members}.values():
            if over := over_quota(snapshot.quota_uses(pod), wanted[pod.scope]):
                return _for_quota(gang, over)
    if namespace in ledger.quotas.native and (why := _why_uncovered(members, ledger)):
        quota, comma, numbers = why.replace("this pod needs", "the gang needs").partition(",")
        return _wait(gang, Cause.QUOTA, f"would put the namespace over its GPU quota: {quota}", comma + numbers)
    return None


def _for_quota(gang: Gang, over: OverQuota, note: str = "") -> Wait:
    quota, comma, numbers = str(over).partition(",")
    return _wait(gang, Cause.QUOTA, f"would put the namespace over its GPU quota: {quota}", comma + numbers + note)


def _why_uncovered(members: Sequence[Member], ledger: Ledger) -> str:
    """`why_uncovered` of the members of each scope, as of one pod with all their charges."""
    for scope, first in {member.pod.scope: member.pod for member in members}.items():
        total = 0
        for pod in (member.pod for member in members if member.pod.scope == scope):
            if pod.demand.request is None or pod.demand.request.most_mib is None:
                if why := why_uncovered(pod, ledger):
                    return why.replace("this pod", pod.name)
            else:
                own = ledger.reservations.get(pod.uid)
                total += pod.demand.request.most_mib - (counted_mib(own.pod) if own else 0)
        assert first.demand.request is not None
        demand = replace(first.demand, request=replace(first.demand.request, most_mib=total))
        if why := why_uncovered(replace(first, uid="", demand=demand), ledger):
            return why
    return ""

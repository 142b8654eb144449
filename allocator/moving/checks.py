"""Holds a stored plan against the cluster as it is now. Whoever wrote the plan, only the allocator decides."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from allocator.moving.destinations import Destinations, is_schedulable
from allocator.moving.movable import Movable, replacement_of, unready_siblings
from allocator.preemption.budgets import Budget
from allocator.preemption.members import waits_for_gang
from allocator.query.volumes import SharedClaims
from allocator.scheduling.lookahead import still_fits
from allocator.state.info import PodInfo, unbound_pod_info
from allocator.state.ledger import Ledger
from allocator.state.snapshot import Snapshot
from gpuslice.core.allocation import Grant, held_per_card
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError, listed
from gpuslice.core.move_plan import Asker, Goal, GoalKind, MovePlan, PlannedMove
from gpuslice.core.objects import Pod
from gpuslice.core.quota import granted

# A plan that has waited longer may no longer be wanted.
OLDEST_PLAN_SECONDS = 300


class Stop(GpusliceError):
    """The plan cannot go on. The message says why."""


class Facts(NamedTuple):
    """What has just been read from the API server, as `Movable` takes it."""

    pods: Mapping[str, Pod]
    budgets: Sequence[Budget]
    now: float
    revisions: Mapping[str, str]
    claims: SharedClaims = MappingProxyType({})


def check_age(plan: MovePlan, now: float) -> None:
    if abs(age := now - plan.created.timestamp()) > OLDEST_PLAN_SECONDS:
        when = f"{age:.0f} s old" if age > 0 else f"dated {-age:.0f} s ahead of the allocator's clock"
        raise Stop(f"the plan is {when}, and at most {OLDEST_PLAN_SECONDS} s are allowed")


def check_whole_workloads(plan: MovePlan, pods: Mapping[str, Pod]) -> None:
    """Raises Stop if consolidation would take a replica from a short workload. Plan after plan, it could take all."""
    moved = (pods[move.pod.uid] for move in plan.moves if move.pod.uid in pods)
    if plan.asker is Asker.CONSOLIDATION and (unready := unready_siblings(moved, pods.values())):
        raise Stop(f"{unready[0]} is not Ready, so no replica is taken from its workload")


def cards_to_empty(goal: Goal, ledger: Ledger) -> frozenset[str]:
    cards = ledger.nodes[goal.node].info.cards if goal.node in ledger.rooms else ()
    return frozenset(card.uuid for card in cards if goal.kind is GoalKind.NODE or card.uuid == goal.card)


def check_emptying(plan: MovePlan, ledger: Ledger) -> None:
    """Raises Stop unless the moves leave the node or card empty. Any plan to make room for a pod passes."""
    if plan.goal.kind is GoalKind.POD:
        return
    if not (cards := cards_to_empty(plan.goal, ledger)):
        raise Stop(f"{f'card {plan.goal.card} of ' if plan.goal.card else ''}node {plan.goal.node} is not offered now")
    if any(not cards.isdisjoint(uuids) for move in plan.moves for uuids in move.cards.values()):
        raise Stop("the plan moves a pod onto a card that it is to empty")
    moved = {move.pod.uid for move in plan.moves}
    there = (pod for pod in ledger.nodes[plan.goal.node].tenants.values() if any(g.uuid in cards for g in pod.grants))
    if others := sorted(pod.key for pod in there if pod.uid not in moved and pod.ends_at is None):
        raise Stop(f"the plan does not move {listed(others, 3)}, which would stay on {plan.goal.node}")


def waiter_of(goal: Goal, ledger: Ledger, pods: Mapping[str, Pod]) -> PodInfo | None:
    """The pod that the room is for, if the goal has one. Raises Stop unless it could use the goal's node."""
    if goal.pod is None:
        return None
    if (pod := pods.get(goal.pod.uid)) is None or "deletionTimestamp" in pod["metadata"]:
        raise Stop(f"{goal.pod}, which the room is for, has gone")
    with confined(f"pod {goal.pod}"):
        info, problems = unbound_pod_info(pod, ledger.settings)
        if pod["spec"].get("nodeName"):
            return info
        if (
            problems
            or not info.demand.request
            or pod["spec"].get("schedulerName") not in ledger.settings.our_schedulers
        ):
            raise Stop(f"{goal.pod} does not wait for GPU room from this install")
        if waits_for_gang(info, ledger):
            raise Stop(f"{goal.pod} waits for the rest of its gang, and room is made for single pods only")
        if goal.node not in _destinations(ledger, pods, [goal.node]).of(pod):
            raise Stop(f"{goal.pod} may not run on {goal.node}")
    return info


def has_gone(move: PlannedMove, pods: Mapping[str, Pod]) -> bool:
    return move.pod.uid not in pods or "deletionTimestamp" in pods[move.pod.uid]["metadata"]


class Checker:
    """Checks moves one after another, each beside those before it. Make a new one after any await."""

    def __init__(self, ledger: Ledger, facts: Facts, snapshot: Snapshot) -> None:
        self._ledger, self._facts, self._snapshot = ledger, facts, snapshot
        self._movable = Movable(ledger, facts.pods, facts.budgets, facts.now, revisions=facts.revisions)

    def grants(self, move: PlannedMove, *, is_booked: bool = False) -> tuple[Grant, ...]:
        """What the replacement will hold. Raises Stop unless the pod may move, and the destination takes it."""
        with confined(f"pod {move.pod}"):
            return self._grants(move, is_booked)

    def _grants(self, move: PlannedMove, is_booked: bool) -> tuple[Grant, ...]:
        ledger, snapshot, node = self._ledger, self._snapshot, move.destination
        pod = ledger.bound.get(move.pod.uid)
        # By name too: admission has asked whether the plan's writer may evict the pod of that name.
        if pod is None or has_gone(move, self._facts.pods) or (pod.key, pod.node) != (str(move.pod), move.source):
            raise Stop(f"{move.pod} no longer runs on {move.source}")
        if reason := self._movable.why_stays(pod):
            raise Stop(f"{move.pod} {reason}")
        allowed = _destinations(ledger, self._facts.pods, [node]).of(self._facts.pods[pod.uid])
        if node not in allowed or not is_schedulable(snapshot.node(node)):
            raise Stop(f"the replacement of {move.pod} may not run on {node}")
        new = replacement_of(pod, snapshot)
        snapshot.count(pod, granted(pod.grants), -1)
        seen = snapshot if is_booked else ledger.open_to(new, snapshot)
        demand, request, state = seen.within_quota(new), new.demand.request, ledger.nodes[node]
        if request is None or (cards := state.assignment(request, move.cards)) is None:
            raise Stop(f"{node} lacks the cards planned for {move.pod}, or they are not what its containers ask for")
        room = seen.room_seen_by(demand, node)
        chosen = ((c.share, room.cards[p]) for c, own in zip(request.containers, cards, strict=True) for p in own)
        if any(share.memory_on(card.size_mib, card.mig) < share.least_mib for share, card in chosen):
            raise Stop(f"the replacement of {move.pod} would get less memory on {node} than the pod has now")
        if not seen.has_host_room(demand, node) or not still_fits(demand, room, cards):
            raise Stop(f"the replacement of {move.pod} no longer has room or quota on its planned cards of {node}")
        snapshot.place(new, node, cards)
        allocation = state.allocation(pod.uid, request, cards)
        return held_per_card((each.phase, allocation.containers[each.name]) for each in request.containers)


def _destinations(ledger: Ledger, pods: Mapping[str, Pod], nodes: Collection[str]) -> Destinations:
    return Destinations(ledger, pods, [ledger.nodes[name].info for name in nodes if name in ledger.rooms])

"""Which node to make room on, and at whose cost. Nothing here evicts."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from allocator.preemption.victims import STUCK_SECONDS, Budget, Candidate, Plan
from allocator.scheduling.placer import Placer
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.predicates import REQUIRED
from allocator.state.snapshot import NO_ALLOWANCE
from gpuslice.core.rawjson import Json, mapping, sequence

# Nodes are ranked cheaply first, and only this many are planned in full.
_NODES_PLANNED = 50
_LEAVERS_ASKED_ABOUT = 16


def may_preempt(priority: int, policy: str | None, ledger: Ledger) -> bool:
    return ledger.settings.preemption and policy != "Never" and priority > min(ledger.priorities, default=priority)


def worth_asking_about(leaving: Sequence[PodInfo], awaited: Collection[str], now: float) -> list[PodInfo]:
    """The terminating pods whose end would matter most. Stuck ones come last.

    Missing one costs little while others are still due to end, since each end makes kube-scheduler ask again.
    """

    def rank(pod: PodInfo) -> tuple[bool, bool, int]:
        stuck = (pod.ends_at or 0) + STUCK_SECONDS < now
        return pod.uid not in awaited, stuck, -sum(grant.memory_mib for grant in pod.grants)

    return sorted(leaving, key=rank)[:_LEAVERS_ASKED_ABOUT]


def companions(spec: Json, namespace: str | None) -> list[Budget]:
    """The pods that this one must run beside. Evicting them would make room that it could not use."""
    terms = [mapping(term) for term in sequence(spec, "affinity", "podAffinity", REQUIRED)]
    return [
        Budget(each, mapping(term, "labelSelector"), 0)
        for term in terms
        for each in ([None] if "namespaceSelector" in term else sequence(term, "namespaces") or [namespace])
    ]


def plans(
    ledger: Ledger,
    placer: Placer,
    pod: PodInfo,
    nodes: Collection[str],
    budgets: Sequence[Budget] = (),
    spared: Collection[str] = (),
    favoured: Collection[str] = (),
) -> Iterator[Plan | None]:
    """Yields plans for the most promising nodes, and None after each other piece of work, so the caller can pause."""
    pod = replace(pod, demand=ledger.within_quota(pod))
    if pod.demand.request and pod.demand.request.allowance == NO_ALLOWANCE:
        return

    def candidate(name: str, patient: bool) -> Candidate | None:
        room = placer.rooms_seen_by(pod.demand, [name])[name]
        if not room.cards:
            return None
        return Candidate(ledger, pod, ledger.nodes[name], room, time.time(), budgets, spared, patient)

    for patient in (False, True):
        ranked, slow, found = [], [], False
        for name in nodes:
            if node := candidate(name, patient):
                if node.has_slow_leaver:
                    slow.append(name)
                if (priority := node.least_priority_touched()) is not None:
                    ranked.append((priority, len(ledger.nodes[name].tenants), name))
            yield None
        ranked.sort()
        for _, _, name in ranked[:_NODES_PLANNED]:
            plan = node.plan(favoured) if (node := candidate(name, patient)) else None
            yield plan
            found |= plan is not None
            if plan is not None and plan.harm[:2] <= (ranked[0][0], 1):
                # One victim of the lowest priority there is cannot be beaten.
                return
        if found:
            return
        nodes = slow

"""Foresees whom a waiting pod would evict: the allocator's victims for a card, and kube-scheduler's for all else."""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from allocator.gangs.planning import Member
from allocator.preemption.planning import may_preempt, outranks_any, plans, with_whole_gangs
from allocator.preemption.search import Evictions, find_evictions
from allocator.preemption.victims import Budget, Plan
from allocator.query.host import has_host_room
from allocator.scheduling.placer import Placer
from allocator.state.fit import fits
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.snapshot import Snapshot

# A preview shares the event loop with real admissions.
_NODES_TRIED = 100
_SECONDS = 0.05
_GANG_SECONDS = 0.2


def likely_plan(
    ledger: Ledger, placer: Placer, snapshot: Snapshot, pod: PodInfo, nodes: Collection[str], budgets: Sequence[Budget]
) -> Plan | None:
    """How room would be made on one of these nodes, for a pod whose policy lets it preempt."""
    within_quota = snapshot.within_quota(pod)
    roomy = dict.fromkeys(node for node in nodes if has_host_room(pod.demand, node, snapshot))
    trial = snapshot.fork()

    # 1. kube-scheduler proposes victims where other resources are short. If a card then fits, they go at once.
    short = [node for node in nodes if node not in roomy][:_NODES_TRIED]
    proposed = (_evict_as_kube_scheduler(pod, node, trial, ledger) for node in short)
    proposals = _found_in_time(with_whole_gangs(plan, pod, ledger, budgets) for plan in proposed)
    if accepted := [plan for plan in proposals if fits(within_quota, trial.room(plan.node))]:
        return min(accepted, key=lambda plan: (plan.harm[:2], plan.node))

    # 2. Otherwise the allocator frees a card.
    if not may_preempt(pod.priority, None, ledger):
        return None
    candidates = [*list(roomy)[:_NODES_TRIED], *(plan.node for plan in proposals)]
    favoured = {victim.uid for plan in proposals for victim in plan.victims}
    found = _found_in_time(plans(ledger, placer, pod, candidates, budgets, favoured=favoured))
    if (first := min(found, key=lambda plan: plan.harm, default=None)) is None:
        return None

    # 3. kube-scheduler then evicts for what is still missing.
    trial = snapshot.fork()
    trial.remove_pods(first.node, (*first.victims, *first.leaving))
    rest = with_whole_gangs(_evict_as_kube_scheduler(pod, first.node, trial, ledger), pod, ledger, budgets)
    return first._replace(victims=first.victims + rest.victims) if rest else first


def likely_victims(
    members: Sequence[Member], priority: int, ledger: Ledger, placer: Placer, budgets: Sequence[Budget]
) -> tuple[PodInfo, ...] | None:
    """Whom a gang of this priority would evict so that all these members fit. None if that takes too long to tell."""
    if not ledger.settings.preemption or not outranks_any(priority, ledger):
        return ()
    # Pods that do not exist yet have no UID to tell them apart.
    members = [m._replace(pod=replace(m.pod, uid=f"member-{n}", priority=priority)) for n, m in enumerate(members)]
    search, deadline = find_evictions(members, ledger, placer, budgets), time.process_time() + _GANG_SECONDS
    try:
        while time.process_time() < deadline:
            next(search)
    except StopIteration as end:
        evictions: Evictions | None = end.value
        return evictions.victims if evictions else ()
    return None


def _found_in_time(search: Iterable[Plan | None]) -> list[Plan]:
    deadline, found = time.monotonic() + _SECONDS, []
    for plan in search:
        if plan is not None:
            found.append(plan)
        if found and time.monotonic() > deadline:
            break
    return found


def _evict_as_kube_scheduler(pod: PodInfo, node: str, trial: Snapshot, ledger: Ledger) -> Plan | None:
    """Removes every weaker pod, then spares each that it can, the most important first. None if that is not enough."""
    weaker = [tenant for tenant in trial.tenants(node) if tenant.priority < pod.priority]
    trial.remove_pods(node, weaker)
    if not has_host_room(pod.demand, node, trial):
        return None
    victims = []
    for tenant in sorted(weaker, key=lambda tenant: (-tenant.priority, tenant.created)):
        trial.restore_pod(tenant)
        if not has_host_room(pod.demand, node, trial):
            trial.remove_pods(node, [tenant])
            victims.append(tenant)
    return Plan(node, tuple(victim for victim in victims if victim.ends_at is None and victim.uid in ledger.bound), ())

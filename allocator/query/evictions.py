"""Foresees whom a waiting pod would evict: the allocator's victims for a card, and kube-scheduler's for all else."""

import time
from collections.abc import Collection, Iterator, Sequence
from itertools import chain

from allocator.preemption.planning import may_preempt, plans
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


def likely_plan(
    ledger: Ledger, placer: Placer, snapshot: Snapshot, pod: PodInfo, nodes: Collection[str], budgets: Sequence[Budget]
) -> Plan | None:
    """The least harmful way found to make room on one of these nodes, for a pod whose policy lets it preempt."""

    def for_cards(nodes: Collection[str], favoured: Collection[str] = ()) -> Iterator[Plan | None]:
        if may_preempt(pod.priority, None, ledger):
            yield from plans(ledger, placer, pod, nodes, budgets, favoured=favoured)

    def for_host(node: str) -> Plan | None:
        trial = snapshot.fork()
        if (victims := _evict_as_kube_scheduler(pod, node, trial)) is None:
            return None
        if not fits(pod.demand, trial.room(node)):
            # Its card is freed first, and then kube-scheduler evicts for what is still missing.
            if not (first := next(filter(None, for_cards([node], {victim.uid for victim in victims})), None)):
                return None
            trial = snapshot.fork()
            trial.remove_pods(node, (*first.victims, *first.leaving))
            victims = [*first.victims, *(_evict_as_kube_scheduler(pod, node, trial) or ())]
        return Plan(node, tuple(victim for victim in victims if victim.ends_at is None), ())

    roomy = dict.fromkeys(node for node in nodes if has_host_room(pod.demand, node, snapshot))
    short = [node for node in nodes if node not in roomy]
    deadline, found = time.monotonic() + _SECONDS, []
    for plan in chain(for_cards(list(roomy)[:_NODES_TRIED]), map(for_host, short[:_NODES_TRIED])):
        if plan is not None:
            found.append(plan)
        if found and time.monotonic() > deadline:
            break
    return min(found, key=lambda plan: plan.harm, default=None)


def _evict_as_kube_scheduler(pod: PodInfo, node: str, trial: Snapshot) -> list[PodInfo] | None:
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
    return victims

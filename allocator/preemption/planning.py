"""Which node to make room on, and at whose cost. Nothing here evicts."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from allocator.preemption.members import gang_of, whole
from allocator.preemption.trial import Change, Trial
from allocator.preemption.victims import STUCK_SECONDS, Budget, Candidate, Plan
from allocator.scheduling.placer import Placer
from allocator.state.demand import Demand
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.predicates import REQUIRED
from allocator.state.snapshot import NO_ALLOWANCE
from gpuslice.core.rawjson import Json, mapping, sequence

# Nodes are ranked cheaply first, and only this many are planned in full.
_NODES_PLANNED = 50
# Past this many rankings, as for a gang whose members all differ, each member ranks only as many nodes as it plans.
_NODES_RANKED = 10_000
_LEAVERS_ASKED_ABOUT = 16


def may_preempt(priority: int, policy: str | None, ledger: Ledger) -> bool:
    return ledger.settings.preemption and policy != "Never" and priority > min(ledger.priorities, default=priority)


def outranks_any(priority: int, ledger: Ledger) -> bool:
    """Whether any pod is weaker. For a gang, one with no GPU can be a victim too."""
    return may_preempt(priority, None, ledger) or any(pod.priority < priority for pod in ledger.bound.values())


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


def with_whole_gangs(proposed: Plan | None, pod: PodInfo, ledger: Ledger, budgets: Sequence[Budget]) -> Plan | None:
    """What becomes of kube-scheduler's own choice of victims: each gang is completed, or it is vetoed."""
    if proposed is None or not (members := [victim for victim in proposed.victims if gang_of(victim, ledger)]):
        return proposed
    allowed = ledger.settings.preemption and Trial(ledger, pod, budgets).can_evict(members)
    return proposed._replace(victims=tuple(whole(proposed.victims, ledger))) if allowed else None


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
    return NodeSearch(ledger, favoured).plans(pod, nodes, Trial(ledger, pod, budgets, spared))


class _Rank(NamedTuple):
    # From `Candidate.least_harm`.
    harm: tuple[int, int] | None
    tenants: int
    has_slow_leaver: bool


@dataclass(slots=True)
class _Known:
    """What has been found for one demand, by node and by what a trial had changed there."""

    ranks: dict[tuple[str, Change | None], _Rank] = field(default_factory=dict)
    plans: dict[tuple[str, Change | None], Plan | None] = field(default_factory=dict)


class NodeSearch:
    """Plans for one pod after another. A node is looked at again only for another demand, or once it has changed."""

    def __init__(self, ledger: Ledger, favoured: Collection[str] = ()) -> None:
        self._ledger = ledger
        self._favoured = favoured
        self._known: defaultdict[tuple[Demand, bool], _Known] = defaultdict(_Known)
        self._looks = 0
        # Nodes where some pod was seen to fit with no eviction.
        self.free: set[str] = set()

    def plans(
        self, pod: PodInfo, nodes: Collection[str], trial: Trial, *, may_evict: bool = True
    ) -> Iterator[Plan | None]:
        """As the function `plans`, beside what the trial has settled."""
        pod = replace(pod, demand=trial.within_quota(pod))
        if pod.demand.request and pod.demand.request.allowance == NO_ALLOWANCE:
            return
        for patient in (False, True) if may_evict else (False,):
            known, slow = self._known[pod.demand, patient], []
            ranked: list[tuple[tuple[int, int], int, str]] = []
            for name in nodes:
                key = name, trial.changes.get(name)
                if (rank := known.ranks.get(key)) is None:
                    if self._looks > _NODES_RANKED and len(ranked) >= _NODES_PLANNED:
                        continue
                    rank = known.ranks[key] = self._rank(self._candidate(pod, name, trial, patient))
                    yield None
                if rank.has_slow_leaver:
                    slow.append(name)
                if rank.harm is not None and (may_evict or not rank.harm[1]):
                    ranked.append((rank.harm, rank.tenants, name))
            ranked.sort()
            planned, least = 0, None
            for bound, _, name in ranked:
                if planned >= _NODES_PLANNED or (least is not None and least <= bound):
                    break
                key = name, trial.changes.get(name)
                # Other members' victims may have used up a budget since.
                if key not in known.plans or ((plan := known.plans[key]) and not trial.can_evict(plan.victims)):
                    node = self._candidate(pod, name, trial, patient)
                    if node is None or (trial.disrupted and node.least_priority_touched() is None):
                        known.ranks[key] = _Rank(None, 0, False)
                        yield None
                        continue
                    known.plans[key] = node.plan(self._favoured)
                planned += 1
                yield (plan := known.plans[key])
                if plan is not None:
                    least = min(least or plan.harm[:2], plan.harm[:2])
            if least is not None:
                return
            nodes = slow

    def _candidate(self, pod: PodInfo, name: str, trial: Trial, patient: bool) -> Candidate | None:
        ledger = self._ledger
        if not (room := ledger.snapshot().room_seen_by(pod.demand, name)).cards:
            return None
        return Candidate(ledger, pod, ledger.nodes[name], room, time.time(), patient=patient, trial=trial)

    def _rank(self, node: Candidate | None) -> _Rank:
        if node is None:
            return _Rank(None, 0, False)
        self._looks += 1
        harm = node.least_harm()
        if harm is not None and not harm[1]:
            self.free.add(node.name)
        return _Rank(harm, len(self._ledger.nodes[node.name].tenants), node.has_slow_leaver)

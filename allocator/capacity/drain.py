"""What would hold up the drain of some nodes, besides a lack of room. It looks at every pod, with a GPU or without."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import orjson

from allocator.capacity.replicas import is_evicted
from allocator.moving.movable import why_marked, why_not_replaced
from allocator.preemption.budgets import Budget
from allocator.query.listing import Listing
from allocator.state.info import PodInfo
from gpuslice.core.errors import counted, listed
from gpuslice.core.pods import controller_of
from gpuslice.core.rawjson import mapping, sequence

_ONLY_AUTOSCALERS = "which stops an autoscaler and not `kubectl drain`"


class Hold(NamedTuple):
    # Such as `pod default/web-1`.
    subject: str
    # Words that follow the subject.
    reason: str
    # Whether `kubectl drain` would refuse, or never end.
    blocks: bool = False


def evicted_from(listing: Listing, nodes: Collection[str]) -> list[PodInfo]:
    """The pods that a drain evicts, each with its labels."""
    tenants = (pod for node in nodes for pod in listing.ledger.nodes[node].tenants.values())
    return [
        replace(pod, labels=orjson.dumps(mapping(raw, "metadata", "labels")))
        for pod in sorted(tenants, key=lambda pod: pod.key)
        if (raw := listing.pods.get(pod.uid)) and is_evicted(raw)
    ]


def holds(listing: Listing, nodes: Collection[str], homeless: Collection[str], now: float) -> list[Hold]:
    """Those that block come first. `homeless` has the UIDs of the pods whose replacements would find no card."""
    found, pods = [], evicted_from(listing, nodes)
    for node in nodes:
        if mark := listing.ledger.nodes[node].info.do_not_disrupt:
            found.append(Hold(f"node {node}", f'has the annotation {mark}: "true", {_ONLY_AUTOSCALERS}'))
    lost = set(homeless)
    for pod in pods:
        raw, subject = listing.pods[pod.uid], f"pod {pod.key}"
        if not controller_of(raw):
            lost.add(pod.uid)
            found.append(Hold(subject, "has no controller, so it would not come back; a drain needs --force", True))
        elif reason := why_not_replaced(raw):
            found.append(Hold(subject, reason))
        if any("emptyDir" in mapping(volume) for volume in sequence(raw, "spec", "volumes")):
            found.append(Hold(subject, "would lose its emptyDir; a drain needs --delete-emptydir-data"))
        if mark := why_marked(raw, now):
            found.append(Hold(subject, f"{mark}, {_ONLY_AUTOSCALERS}"))
    return sorted([*found, *_of_budgets(pods, listing.budgets, lost)], key=lambda hold: not hold.blocks)


def _of_budgets(pods: list[PodInfo], budgets: list[Budget], lost: Collection[str]) -> Iterator[Hold]:
    covered: dict[Budget, list[PodInfo]] = {}
    for pod in pods:
        covering = [budget for budget in budgets if budget.covers(pod)]
        if len(covering) > 1:
            names = listed([budget.name for budget in covering])
            yield Hold(
                f"pod {pod.key}", f"is under several disruption budgets ({names}), so it cannot be evicted", True
            )
        elif covering:
            covered.setdefault(covering[0], []).append(pod)
    for budget, own in covered.items():
        if len(own) <= budget.allowed:
            continue
        subject, stuck = f"PodDisruptionBudget {budget.namespace}/{budget.name}", sum(pod.uid in lost for pod in own)
        allows = f"allows {counted(budget.allowed, 'disruption')} and covers {listed([pod.name for pod in own], 3)}"
        if budget.allowed and stuck >= budget.allowed:
            yield Hold(subject, f"{allows}, of which {stuck} would not run again", True)
        else:
            yield Hold(subject, allows + ", so they go in turn" * bool(budget.allowed), not budget.allowed)

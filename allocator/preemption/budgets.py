"""Limits on how many pods may go, counted for all of them together."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import orjson

from allocator.state.info import PodInfo
from allocator.state.predicates import labels_match
from gpuslice.core.rawjson import Json


@dataclass(frozen=True, eq=False)
class Budget:
    """A PodDisruptionBudget, or other pods that must stay."""

    # None for every namespace.
    namespace: str | None
    selector: Json | None
    allowed: int
    # The Eviction API ignores disruption budgets for a pod that has not started.
    covers_pending: bool = True
    name: str = ""

    def covers(self, pod: PodInfo) -> bool:
        if pod.pending and not self.covers_pending:
            return False
        return self.namespace in (None, pod.namespace) and labels_match(self.selector, orjson.loads(pod.labels))


def disruptions(pods: Iterable[PodInfo], budgets: Sequence[Budget]) -> Counter[Budget] | None:
    """What evicting the pods takes from each budget. None if two cover one pod, which the Eviction API refuses."""
    taken: Counter[Budget] = Counter()
    for pod in pods if budgets else ():
        covering = [budget for budget in budgets if budget.covers(pod)]
        if len(covering) > 1:
            return None
        taken.update(covering)
    return taken


def are_allowed(taken: Counter[Budget] | None) -> bool:
    return taken is not None and all(count <= budget.allowed for budget, count in taken.items())

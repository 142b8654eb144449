"""Says whom a waiting pod may preempt, or which disruption budgets stop it."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from allocator.preemption.victims import Budget
from allocator.query.preview import preview
from allocator.scheduling.placer import Placer
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.errors import counted, listed
from gpuslice.core.objects import Pod
from gpuslice.core.request.model import PodRequest


def explain_preemption(
    pod: Pod, request: PodRequest, ledger: Ledger, plan: tuple[str, tuple[str, ...]], budgets: Sequence[Budget] | None
) -> tuple[str, list[str]]:
    """A sentence and its fixes, for a `plan` that was made with no regard to budgets.

    The ledger was listed with the user's own permissions, so they may know of every pod in it.
    """
    evicted, whom = _victims_of(plan, ledger)
    if budgets is None:
        return f"It may preempt {whom}, if disruption budgets allow; you may not list those.", []
    if allowed := preview(ledger, Placer(ledger), pod["spec"], request, 1, {}, budgets=budgets).preemption:
        return f"It may preempt {_victims_of(allowed, ledger)[1]}.", []
    return explain_budgets(evicted, whom, budgets)


def explain_budgets(evicted: Sequence[PodInfo], whom: str, budgets: Sequence[Budget]) -> tuple[str, list[str]]:
    """Names the budgets that forbid evicting these pods, and says how to relax them."""
    covering = [[budget for budget in budgets if budget.covers(victim)] for victim in evicted]
    exceeded = {budget: count for budget, count in Counter(chain(*covering)).items() if count > budget.allowed}
    overlapping = [budget for several in covering if len(several) > 1 for budget in several]
    steps = [
        f"Let {_named(budget)} allow {counted(count, 'disruption')}, where it allows {budget.allowed}: "
        "lower its minAvailable or raise its maxUnavailable."
        for budget, count in exceeded.items()
    ]
    if overlapping:
        steps.append(f"Narrow the selectors of {_named(*overlapping)}: a pod that two budgets cover is never evicted.")
    if not steps:
        return f"It may preempt {whom}, if disruption budgets allow.", []
    stopping = _named(*exceeded, *overlapping)
    return f"Evicting {whom} would make room, but is forbidden by PodDisruptionBudget {stopping}.", [" ".join(steps)]


def _victims_of(plan: tuple[str, tuple[str, ...]], ledger: Ledger) -> tuple[list[PodInfo], str]:
    """The pods, and their names and nodes in words. A gang's other members need not be on the plan's node."""
    node, victims = plan
    pods = [pod for pod in ledger.bound.values() if pod.key in victims]
    return pods, f"{listed(victims)} on {listed([node, *sorted({pod.node for pod in pods} - {node})])}"


def _named(*budgets: Budget) -> str:
    return listed(sorted({f"{budget.namespace}/{budget.name}" for budget in budgets}))

"""Warns when Kueue holds workloads back because it has not been configured for gpuslice's resources."""

from collections.abc import AsyncIterator, Collection

from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.cli.inspection.installs import full_name
from gpuslice.cli.inspection.invocation import unless_refused
from gpuslice.core import kueue, names
from gpuslice.core.errors import counted, listed
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import object_path


async def check_kueue(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    # A percentage is for its author to change, and a queue may be meant to have no whole cards.
    served = {name for name, (_, role) in survey.settings.resources.items() if role not in ("memoryPercent", "count")}
    if held := await unless_refused(_held_for_ours(survey.kube, served), {}):
        problem = (
            f"Kueue will never admit {counted(len(held), 'Workload')} ({listed(sorted(held), 3)}), "
            f"because the ClusterQueue has no quota for {listed(sorted(set(held.values())))}."
        )
        fix = f"Give Kueue the `resources` configuration of {kueue.RECIPE}, and cover its outputs in the ClusterQueue."
        yield Diagnosis("kueue-resources", problem, fix, only_a_warning=True)


async def _held_for_ours(kube: Kube, served: Collection[str]) -> dict[str, str]:
    """The resource of ours that holds back each such Workload."""
    return {
        full_name(workload): name
        async for page in kube.pages(object_path(kueue.API, "workloads"))
        for workload in page["items"]
        for name in kueue.uncovered(kueue.why_held(workload) or [])
        if name in served or name.startswith(names.PREFIX)
    }

"""Warns of namespaces that ask for their idle pods to be evicted, to no effect."""

from collections.abc import AsyncIterator

from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.cli.inspection.invocation import unless_refused
from gpuslice.cli.inspection.terminal import sentence
from gpuslice.core.errors import listed
from gpuslice.core.idle_policy import IdlePolicy, idle_policy
from gpuslice.kube.paths import object_path


async def check_idle_labels(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    faulty: dict[IdlePolicy, list[str]] = {}
    for namespace in await unless_refused(survey.kube.list_all(object_path("v1", "namespaces")), []):
        if (policy := idle_policy(namespace, survey.settings)).problem:
            faulty.setdefault(policy, []).append(namespace["metadata"]["name"])
    for policy, namespaces in faulty.items():
        where = f"namespace{'s' * (len(namespaces) > 1)} {listed(namespaces)}"
        problem = f"No idle pod is evicted in {where}: {policy.problem}."
        yield Diagnosis("idle-label", problem, sentence(policy.fix), only_a_warning=True)

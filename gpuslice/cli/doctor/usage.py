"""Checks that `gpuslice top` can learn what pods use."""

from collections.abc import AsyncIterator

from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.cli.inspection.usage import read_usage
from gpuslice.core.pods import is_ready

# A firewall is the same for most nodes, and makes each call wait.
_NODES_TRIED = 3


async def check_usage(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    # Other checks report the pods that are not ready.
    if not any(map(is_ready, survey.own_pods("scheduler"))):
        return
    served = {pod["spec"].get("nodeName") for pod in survey.own_pods("device-plugin") if is_ready(pod)}
    cards = [
        node.info.cards[0].uuid for name, node in survey.ledger.nodes.items() if name in served and node.info.cards
    ]
    _, why_unknown = await read_usage(survey.kube, survey.install, cards=cards[:_NODES_TRIED])
    if why_unknown:
        fix = "Let the control plane reach our pods on the chart's scheduler.usagePort and devicePlugin.statusPort."
        yield Diagnosis("use-unknown", f"`gpuslice top` shows grants alone. {why_unknown}", fix, only_a_warning=True)

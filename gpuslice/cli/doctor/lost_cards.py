"""Reports the pods whose card has gone, has turned unhealthy, or is no longer offered."""

from collections.abc import AsyncIterator

from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.cli.inspection.lost_cards import lost_cards
from gpuslice.core.errors import listed


async def check_lost_cards(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    for name, node in sorted(survey.ledger.nodes.items()):
        for uuid, loss, pods in lost_cards(node):
            # A card that cannot be identified closes its node, which the node check reports.
            if loss.kind != "unidentified":
                holders = f"Pod {pods[0].key} holds" if len(pods) == 1 else f"Pods {listed([p.key for p in pods])} hold"
                problem = f"{holders} card {uuid} of node {name}, which {loss.state}."
                yield Diagnosis("card-lost", problem, loss.fix, (name,), only_a_warning=loss.kind == "withdrawn")

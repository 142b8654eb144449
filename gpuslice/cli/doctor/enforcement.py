"""Checks that each node enforces what the settings ask for."""

from collections.abc import AsyncIterator

from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.core import names


async def check_enforcement(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    """The plugin's own warnings say why it sets no limit of the driver's, and which pods predate enforcement."""
    for name, node in sorted(survey.ledger.nodes.items()):
        offer = node.info.offer
        if offer is None or offer.inventory.draining or all(card.mig for card in node.info.cards):
            continue
        if lacking := sorted(set(survey.settings.plugin.enforce) - set(offer.inventory.enforces)):
            problem = (
                f"The setting plugin.enforce asks for {' and '.join(lacking)}, which gpuslice does not enforce there."
            )
            if names.SIMULATED in node.info.labels:
                fix = "The node is simulated. Containers run on only the first node of a sandbox, with --kubelet."
            elif offer.trigger != names.SLOT:
                fix = "Only our own device plugin does. Move the node to it."
            else:
                restart = f"{survey.kubectl} rollout restart ds/{survey.install.device_plugin}"
                fix = f"Unless an upgrade is rolling, run `{restart}`."
            yield Diagnosis("not-enforced", problem, fix, (name,), only_a_warning=True)


def what_nodes_enforce(survey: ClusterState) -> dict[str, tuple[str, ...]]:
    """By name, for each node that enforces anything."""
    if survey.settings_error:
        return {}
    offers = ((name, node.info.offer) for name, node in sorted(survey.ledger.nodes.items()))
    return {name: offer.inventory.enforces for name, offer in offers if offer and offer.inventory.enforces}

"""A ledger built once from lists, for commands that look and leave."""

from allocator.backends.registry import ConfiguredLedger
from allocator.state.ledger import Ledger
from gpuslice.core.objects import Pod
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import NODES, PODS, UNFINISHED


async def load_ledger(kube: Kube, settings: Settings) -> tuple[Ledger, list[Pod]]:
    """The ledger, and the pods that have no node yet."""
    ledger = ConfiguredLedger(settings)
    unbound = []
    async for page in kube.pages(NODES):
        for node in page["items"]:
            ledger.observe_node(node)
    async for page in kube.pages(PODS, UNFINISHED):
        for pod in page["items"]:
            ledger.observe_pod(pod)
            if not pod["spec"].get("nodeName"):
                unbound.append(pod)
    return ledger, unbound

"""A ledger built once from lists, for commands that look and leave."""

from contextlib import suppress

from allocator.backends.registry import ConfiguredLedger
from allocator.state.ledger import Ledger
from gpuslice.core.objects import Pod
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Refused
from gpuslice.kube.paths import NODES, PODS, RESOURCE_QUOTAS, UNFINISHED


async def load_ledger(kube: Kube, settings: Settings) -> tuple[Ledger, list[Pod]]:
    """The ledger, and the pods that have no node yet. It has no caps if the user may not list every quota."""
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
    with suppress(Refused):
        for quota in await kube.list_all(RESOURCE_QUOTAS):
            ledger.observe_quota(quota)
    return ledger, unbound

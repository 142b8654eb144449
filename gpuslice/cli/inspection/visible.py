"""Reads as much of the cluster as the user may: all of it for an operator, and one namespace for a tenant."""

import re
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import TypeVar

from allocator.backends.registry import ConfiguredLedger
from allocator.query.listing import count_finished, load_gang_sizes
from allocator.state.ledger import Ledger
from gpuslice.cli.inspection.installs import find_install, read_settings
from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.core.gang import Gang
from gpuslice.core.names import Install
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json
from gpuslice.core.settings.dialects import presets
from gpuslice.core.settings.install import Settings, settings_from
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Refused
from gpuslice.kube.paths import NODES, UNFINISHED, object_path, pod_path

T = TypeVar("T")
_NAMESPACE_NAME = re.compile("[-a-z0-9]+")


@dataclass
class VisibleCluster:
    """A ledger of what the user may read, and the pods of the namespace that is to be shown."""

    install: Install
    ledger: Ledger
    # None shows every namespace.
    namespace: str | None = None
    # The bound pods that hold cards, or may.
    holders: list[Pod] = field(default_factory=list)
    unbound: list[Pod] = field(default_factory=list)
    has_settings: bool = True
    has_nodes: bool = True
    has_all_pods: bool = True
    has_quotas: bool = True
    # For each waiting gang that lacks members: how many have done their work.
    succeeded: dict[Gang, int] = field(default_factory=dict)

    @property
    def limited(self) -> bool:
        """Whether what is granted and free on a card cannot be worked out."""
        return not (self.has_settings and self.has_nodes and self.has_all_pods)

    def observe_pod(self, pod: Pod) -> None:
        self.ledger.observe_pod(pod)
        if self.namespace not in (None, pod["metadata"]["namespace"]):
            return
        if not pod["spec"].get("nodeName"):
            self.unbound.append(pod)
        elif (info := self.ledger.bound.get(pod["metadata"]["uid"])) and (info.grants or info.unaccounted):
            self.holders.append(pod)

    def about(self) -> Json:
        """The keys that open a command's JSON. `notes` say what the report lacks, and why."""
        install, notes = self.install, []
        if not self.has_all_pods:
            denied = "other namespaces' pods" if self.has_nodes else "nodes or other namespaces' pods"
            notes.append(f"This view is limited to namespace {self.namespace}: you may not list {denied}.")
        elif not self.has_nodes:
            notes.append("This view is limited to the pods' shares: you may not list nodes.")
        if not self.has_settings:
            notes.append(
                f"You may not read ConfigMap {install.namespace}/{install.settings_config_map}, so the built-in "
                "resource names are assumed. If gpuslice is installed elsewhere, name it with --install-namespace "
                "and --release."
            )
        return {"release": install.name, "namespace": install.namespace, "limited": self.limited, "notes": notes}


async def read_visible(
    kube: Kube, release: str | None, install_namespace: str | None, *, shown: str | None, own: str | None
) -> VisibleCluster:
    """Reads the cluster, to show namespace `shown` or all. A tenant gets `own`, by default the context's namespace."""
    if own and not _NAMESPACE_NAME.fullmatch(own):
        raise GpusliceError(f"{quoted(own)} is no namespace's name, which has only lower-case letters, digits and -")
    install = await find_install(kube, release, install_namespace)
    settings = await unless_forbidden(read_settings(kube, install))
    ledger = ConfiguredLedger(settings or assumed_settings())
    cluster = VisibleCluster(install, ledger, shown, has_settings=settings is not None)

    async def read_nodes() -> bool:
        async for page in kube.pages(NODES):
            for node in page["items"]:
                ledger.observe_node(node)
        return True

    async def read_pods(namespace: str) -> bool:
        async for page in kube.pages(pod_path(namespace), UNFINISHED):
            for pod in page["items"]:
                cluster.observe_pod(pod)
        return True

    cluster.has_nodes = bool(await unless_forbidden(read_nodes()))
    cluster.has_all_pods = bool(await unless_forbidden(read_pods("")))
    if not cluster.has_all_pods:
        cluster.namespace = own or kube.credentials.namespace
        if not await unless_forbidden(read_pods(cluster.namespace)):
            fix = "name one of yours with -n, or ask for the `view` role there"
            raise GpusliceError(f"you may not list pods in namespace {quoted(cluster.namespace)}; {fix}")
    quotas = await unless_forbidden(kube.list_all(object_path("v1", "resourcequotas", "", cluster.namespace or "")))
    cluster.has_quotas = quotas is not None
    for quota in quotas or ():
        ledger.observe_quota(quota)
    if not cluster.limited:
        states = (ledger.gangs.of(pod["metadata"]["uid"]) for pod in cluster.unbound)
        waiting = {state.gang for state in states if state}
        await load_gang_sizes(kube, ledger, waiting)
        cluster.succeeded = await count_finished(kube, ledger, waiting)
    return cluster


def assumed_settings() -> Settings:
    """Settings for a user who may not read the install's. They read every dialect, and every plugin's annotations."""
    return settings_from({"dialects": list(presets()), "wholeGpuPods": "claim"})


async def unless_forbidden(request: Awaitable[T]) -> T | None:
    try:
        return await request
    except Refused as refusal:
        # Who may not impersonate is no tenant.
        if refusal.status != 403 or "cannot impersonate" in str(refusal):
            raise
        return None

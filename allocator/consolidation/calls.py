"""Consolidation's calls to the API server: its stored history, and the objects that the ledger does not keep."""

import uuid
from itertools import islice
from typing import cast

from allocator.consolidation.history import HISTORY_KEY, History
from allocator.query.volumes import shared_claims, with_claims_resolved
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core import names
from gpuslice.core.move_plan import StoredPlan, stored_plan_of
from gpuslice.core.names import Install
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import mapping
from gpuslice.core.settings.pools import HOSTNAME
from gpuslice.kube.client import Kube
from gpuslice.kube.move_plans import APPLY_PATCH, config_maps_path, moves_path, owned_by_install
from gpuslice.kube.paths import PODS, UNFINISHED, pod_path

_REPELLING_PER_ROUND = 64


class Calls:
    def __init__(self, kube: Kube, install: Install) -> None:
        self._kube, self._install = kube, install
        self._path = f"{config_maps_path(install)}/{install.consolidation_config_map}"
        self._version: str | None = None
        # By UID: as much of each pod with required anti-affinity as says whom it repels. That never changes.
        self._repelling: dict[str, Pod] = {}

    async def read_history(self) -> History:
        """Raises FormatError."""
        found = await self._kube.find(self._path)
        self._version = found["metadata"]["resourceVersion"] if found else None
        text = mapping(found, "data").get(HISTORY_KEY)
        return History() if text is None else History.decode(text)

    async def write_history(self, history: History) -> None:
        """Raises Conflict if another leader has written since this one read."""
        kube, install, data = self._kube, self._install, {HISTORY_KEY: history.encode()}
        if self._version is None:
            # RBAC can limit an apply to one name, unlike a POST. Under a manager of its own, it overwrites nothing.
            owners, manager = await owned_by_install(kube, install), {"fieldManager": f"gpuslice-{uuid.uuid4()}"}
            metadata = {
                "name": install.consolidation_config_map,
                "labels": {names.MOVES: install.name},
                "ownerReferences": owners,
            }
            body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
            written = await kube.patch(self._path, body, APPLY_PATCH, manager)
        else:
            written = await kube.patch(self._path, {"metadata": {"resourceVersion": self._version}, "data": data})
        self._version = written["metadata"]["resourceVersion"]

    async def stored_plan(self) -> StoredPlan | None:
        return stored_plan_of(await self._kube.find(moves_path(self._install)), self._install)

    async def pods_on(self, node: str) -> dict[str, Pod]:
        # From the API server's cache, which has an index by node. The mover reads each pod again before it evicts it.
        query = {"fieldSelector": f"spec.nodeName={node},{UNFINISHED['fieldSelector']}", "resourceVersion": "0"}
        pods = {pod["metadata"]["uid"]: pod for pod in (await self._kube.get(PODS, query)).get("items") or ()}
        return with_claims_resolved(pods, await shared_claims(self._kube, pods.values()))

    async def repelling(self, ledger: Ledger) -> dict[str, Pod]:
        """The pods that could keep a replacement off a GPU node. One that is not yet read is taken to repel all."""
        wanted: dict[str, PodInfo] = {
            pod.uid: pod
            for node in ledger.nodes.values()
            if node.anti_affinity and (node.info.cards or node.anti_affinity.keys() - {HOSTNAME})
            for pod in node.tenants.values()
            if pod.anti_affinity
        }
        known = self._repelling = {uid: pod for uid, pod in self._repelling.items() if uid in wanted}
        for pod in list(islice((pod for uid, pod in wanted.items() if uid not in known), _REPELLING_PER_ROUND)):
            if (found := await self._kube.find(pod_path(pod.namespace, pod.name))) and pod.is_live(found):
                known[pod.uid] = cast(Pod, {"metadata": {}, "spec": {"affinity": mapping(found, "spec", "affinity")}})
        return known

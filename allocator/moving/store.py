"""Reads and writes the ConfigMap of moves. Every write names the version that it replaces."""

from gpuslice.core import names
from gpuslice.core.move_plan import PLAN_KEY, PROGRESS_KEY, MovePlan, Progress
from gpuslice.core.names import Install
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import object_path

_APPLY_PATCH = "application/apply-patch+yaml"


class Store:
    def __init__(self, kube: Kube, install: Install) -> None:
        self._kube, self.install = kube, install
        self._path = object_path("v1", "configmaps", install.moves_config_map, install.namespace)

    async def read(self) -> Json | None:
        found: Json | None = await self._kube.find(self._path)
        return found

    async def write_plan(self, plan: MovePlan, over: Json | None) -> None:
        """Stores a new plan in place of the object as it was read. Raises Conflict if someone else came first."""
        metadata = {"labels": {names.MOVES: self.install.name}}
        if over is not None:
            await self._patch(over, metadata, {PLAN_KEY: plan.encode(), PROGRESS_KEY: None})
            return
        # Applied, because RBAC cannot limit a plain create to one name. Without force it overwrites no other's plan.
        named = {**metadata, "name": self.install.moves_config_map}
        config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": named, "data": {PLAN_KEY: plan.encode()}}
        await self._kube.patch(self._path, config_map, _APPLY_PATCH, {"fieldManager": "gpuslice-mover"})

    async def write_progress(self, progress: Progress, over: Json) -> Json:
        """Returns the object as it is now. Raises Conflict or NotFound if it has changed since it was read."""
        return await self._patch(over, {}, {PROGRESS_KEY: progress.encode()})

    async def _patch(self, over: Json, metadata: Json, data: Json) -> Json:
        metadata = {**metadata, "resourceVersion": over["metadata"]["resourceVersion"]}
        written: Json = await self._kube.patch(self._path, {"metadata": metadata, "data": data})
        return written

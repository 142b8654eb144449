"""Reads the ConfigMap of moves, and writes its progress. Every write names the version that it replaces."""

from gpuslice.core.move_plan import PROGRESS_KEY, Progress
from gpuslice.core.names import Install
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube
from gpuslice.kube.move_plans import moves_path


class Store:
    def __init__(self, kube: Kube, install: Install) -> None:
        self._kube, self.install = kube, install
        self._path = moves_path(install)

    async def read(self) -> Json | None:
        found: Json | None = await self._kube.find(self._path)
        return found

    async def write_progress(self, progress: Progress, over: Json) -> Json:
        """Returns the object as it is now. Raises Conflict or NotFound if it has changed since it was read."""
        metadata, data = {"resourceVersion": over["metadata"]["resourceVersion"]}, {PROGRESS_KEY: progress.encode()}
        written: Json = await self._kube.patch(self._path, {"metadata": metadata, "data": data})
        return written

"""One plan's stored progress, as one term of one leader writes it."""

from dataclasses import replace

from allocator.moving.store import Store
from gpuslice.core.move_plan import MovePlan, Progress, stored_plan_of
from gpuslice.core.rawjson import Json
from gpuslice.core.stored import FormatError
from gpuslice.kube.errors import Conflict, NotFound


class Withdrawn(Exception):
    """The ConfigMap no longer has this plan."""


class Deposed(Exception):
    """Another leader has, or may have, taken the plan over."""


class Record:
    def __init__(self, store: Store, config_map: Json, plan: MovePlan, progress: Progress | None) -> None:
        self._store, self._config_map, self._stored = store, config_map, progress
        self.plan = plan
        # The term of the leader that writes. Empty until it has taken over.
        self.term = ""
        self.is_new = progress is None
        # As it is stored.
        self.progress = progress or Progress.starting(plan)
        self._may_have_changed = False

    def observe(self, config_map: Json | None) -> None:
        """Hears from the watch, which may be behind our own reads and writes."""
        version = config_map["metadata"]["resourceVersion"] if config_map else None
        self._may_have_changed |= version != self._config_map["metadata"]["resourceVersion"]

    async def check(self) -> None:
        """Raises Withdrawn or Deposed, once the watch has shown a sign of that."""
        if self._may_have_changed:
            self._may_have_changed = False
            await self._read()

    async def write(self, progress: Progress) -> None:
        """Raises Withdrawn, Deposed or KubeError. Once it returns, no earlier leader can write on."""
        progress = replace(progress, leader=self.term)
        try:
            self._config_map = await self._store.write_progress(progress, self._config_map)
        except (Conflict, NotFound):
            await self._read()
            self._config_map = await self._store.write_progress(progress, self._config_map)
        self.progress = self._stored = progress
        self.is_new = False

    async def _read(self) -> None:
        config_map = await self._store.read()
        try:
            stored = stored_plan_of(config_map, self._store.install)
        except FormatError:
            stored = None
        if config_map is None or stored is None or stored.plan != self.plan:
            raise Withdrawn
        # A write of ours may have landed without a reply.
        if stored.progress != self._stored and not (stored.progress and stored.progress.leader == self.term):
            raise Deposed
        self._config_map = config_map

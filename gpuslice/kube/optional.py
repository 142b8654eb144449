"""Follows a collection that a cluster may not serve: a custom resource, or the API of a later Kubernetes."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from http import HTTPStatus

from gpuslice.core.errors import RUN_DOCTOR
from gpuslice.core.rawjson import mapping, sequence
from gpuslice.kube.client import Kube, Reply
from gpuslice.kube.errors import KubeError, Refused
from gpuslice.kube.paths import object_path
from gpuslice.kube.reflector import Reflector

log = logging.getLogger(__name__)

# However often `look_now` is called.
_SHORTEST_PAUSE_SECONDS = 1.0


async def served_version(kube: Kube, api_versions: Sequence[str], plural: str) -> str | None:
    """The first of these API versions in which the cluster serves the resource. Asking needs no permission."""
    for api_version in api_versions:
        resources = sequence(await kube.find(f"/apis/{api_version}"), "resources")
        if any(mapping(resource).get("name") == plural for resource in resources):
            return api_version
    return None


class OptionalReflector(Reflector):
    """A Reflector that finds the collection empty while it is not served, or may not be read, and keeps looking.

    `synced` is set once the collection is listed or found missing. `on_missing` is called after each look in vain.
    """

    def __init__(
        self,
        kube: Kube,
        api_versions: Sequence[str],
        plural: str,
        on_change: Callable[[Reply], None],
        on_removal: Callable[[str], None],
        *,
        look_every_seconds: float = 10.0,
        on_missing: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(kube, "", on_change, on_removal)
        self._api_versions = api_versions
        self._plural = plural
        self._look_every_seconds = look_every_seconds
        self._on_missing = on_missing
        self._wanted = asyncio.Event()
        self._complained = False
        self.is_served = False

    def look_now(self) -> None:
        """Cuts short the wait for a missing collection, because there is a sign that it has come."""
        if not self.is_served:
            self.synced.clear()
            self._wanted.set()

    async def _list_and_watch(self) -> None:
        while True:
            self._wanted.clear()
            try:
                if api_version := await served_version(self._kube, self._api_versions, self._plural):
                    self._path = object_path(api_version, self._plural)
                    await super()._list_and_watch()
            except KubeError as error:
                self._complain(error)
            self.is_served = False
            while self._known:
                self._on_removal(self._known.pop())
            if not self._wanted.is_set():
                self.synced.set()
                self._on_missing()
            await asyncio.sleep(_SHORTEST_PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), self._look_every_seconds)

    async def _list(self) -> str:
        version = await super()._list()
        self.is_served, self._complained = True, False
        return version

    def _is_lasting(self, error: KubeError) -> bool:
        return _status(error) in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)

    def _complain(self, error: KubeError) -> None:
        if not self._complained and _status(error) != HTTPStatus.NOT_FOUND:
            self._complained = True
            fix = f" {RUN_DOCTOR}" if _status(error) == HTTPStatus.FORBIDDEN else ""
            log.warning("going on as if the cluster had no %s of %s: %s.%s", self._plural, self._group, error, fix)

    @property
    def _group(self) -> str:
        return self._api_versions[0].partition("/")[0]


def _status(error: KubeError) -> int | None:
    return error.status if isinstance(error, Refused) else None

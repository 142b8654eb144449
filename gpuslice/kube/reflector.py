"""Keeps a consumer in step with one collection: list, watch, and list again when the watch cannot resume."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from contextlib import aclosing

from gpuslice.core.objects import ObjectMeta
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube, Params, Reply
from gpuslice.kube.errors import Expired, KubeError

log = logging.getLogger(__name__)

_LONGEST_RETRY_SECONDS = 2.0
# A list is delivered in bursts of this many seconds, because admission shares the event loop.
_BURST_SECONDS = 0.002


class Reflector:
    """Calls `on_change(object)` and `on_removal(uid)`. It keeps only UIDs, so the consumer decides what to store."""

    def __init__(
        self,
        kube: Kube,
        path: str,
        on_change: Callable[[Reply], None],
        on_removal: Callable[[str], None],
        params: Params = None,
    ) -> None:
        self._kube = kube
        self._path = path
        self._params = params
        self._on_change = on_change
        self._on_removal = on_removal
        self._known: set[str] = set()
        # Set and cleared at the end of each list, which wakes the callers of `relist`.
        self._listed = asyncio.Event()
        self._session: asyncio.Task[None] | None = None
        self._failing_since: float | None = None
        self.synced = asyncio.Event()
        self.lists = 0

    @property
    def lag_seconds(self) -> float:
        """How long the consumer has been without a working watch."""
        return 0.0 if self._failing_since is None else time.monotonic() - self._failing_since

    async def run(self) -> None:
        while True:
            self._session = asyncio.create_task(self._list_and_watch())
            try:
                await asyncio.wait([self._session])
            finally:
                self._session.cancel()
            if not self._session.cancelled():
                self._session.result()

    async def relist(self) -> None:
        """Lists again, and returns once the consumer has seen a list that started after this call."""
        if self._session is not None:
            self._session.cancel()
        await self._listed.wait()

    async def _list_and_watch(self) -> None:
        version: str | None = None
        delay = 0.1
        while True:
            try:
                if version is None:
                    version = await self._list()
                opened = time.monotonic()
                async with aclosing(self._kube.watch(self._path, version, self._params)) as events:
                    async for event in events:
                        self._failing_since, delay = None, 0.1
                        version = self._deliver(event) or version
                if time.monotonic() - opened < 1:
                    await asyncio.sleep(delay)
            except KubeError as error:
                if self._is_lasting(error):
                    raise
                self._failing_since = self._failing_since or time.monotonic()
                if isinstance(error, Expired):
                    version = None
                log.log(logging.INFO if isinstance(error, Expired) else logging.WARNING, "%s; retrying", error)
                await asyncio.sleep(delay * random.uniform(0.5, 1))
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    def _is_lasting(self, error: KubeError) -> bool:
        """Whether to stop retrying after this failure."""
        return False

    def _deliver(self, event: Json) -> str | None:
        if event["type"] == "OPENED":
            return None
        metadata: ObjectMeta = event["object"]["metadata"]
        if event["type"] == "DELETED":
            self._known.discard(metadata["uid"])
            self._on_removal(metadata["uid"])
        elif event["type"] != "BOOKMARK":
            self._known.add(metadata["uid"])
            self._on_change(event["object"])
        return metadata["resourceVersion"]

    async def _list(self) -> str:
        unseen = set(self._known)
        version = ""
        async for page in self._kube.pages(self._path, self._params):
            version = page["metadata"]["resourceVersion"]
            burst_ends = time.monotonic() + _BURST_SECONDS
            for item in page["items"]:
                uid = item["metadata"]["uid"]
                unseen.discard(uid)
                self._known.add(uid)
                self._on_change(item)
                if time.monotonic() > burst_ends:
                    await asyncio.sleep(0)
                    burst_ends = time.monotonic() + _BURST_SECONDS
        for uid in unseen:
            self._known.discard(uid)
            self._on_removal(uid)
        self.lists += 1
        self.synced.set()
        self._listed.set()
        self._listed.clear()
        return version

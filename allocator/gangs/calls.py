"""The calls to the API server that gangs need besides Bindings: nudges, finished members, evictions and Events."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from allocator import metrics
from allocator.binding.fencing import nudge
from allocator.state.info import PodInfo
from gpuslice.core.gang import Gang, membership_of
from gpuslice.core.objects import Pod
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError, NotFound
from gpuslice.kube.events import Subject, record_event
from gpuslice.kube.evictions import request_eviction
from gpuslice.kube.paths import FINISHED, pod_path

log = logging.getLogger(__name__)

_AT_ONCE = 16


async def finished_members(kube: Kube, gangs: Iterable[Gang], settings: Settings) -> dict[Gang, list[Pod]]:
    """Each gang's members that have succeeded or failed, which the pod watch leaves out. Raises KubeError."""
    finished: dict[Gang, list[Pod]] = {gang: [] for gang in gangs}
    for namespace in {gang.namespace for gang in finished}:
        async for page in kube.pages(pod_path(namespace), FINISHED):
            for pod in page["items"]:
                if (membership := membership_of(pod, settings)) and membership.gang in finished:
                    finished[membership.gang].append(pod)
    return finished


class GangCalls:
    def __init__(self, kube: Kube, settings: Settings) -> None:
        self._kube = kube
        self._settings = settings
        # One list at a time, since a namespace can have thousands of finished pods.
        self._listing = asyncio.Lock()

    async def wake(self, pods: Iterable[PodInfo], on_woken: Callable[[], None]) -> dict[str, KubeError]:
        """Has kube-scheduler try the pods again. Returns the failures, by UID."""
        queue, failures = iter(pods), dict[str, KubeError]()

        async def work() -> None:
            for pod in queue:
                try:
                    await nudge(self._kube, pod.namespace, pod.name)
                    on_woken()
                except KubeError as error:
                    if not failures:
                        log.warning("could not wake %s: %s", pod.key, error)
                    failures[pod.uid] = error

        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
        return failures

    async def finished(self, gang: Gang) -> list[Pod]:
        async with self._listing:
            return (await finished_members(self._kube, [gang], self._settings))[gang]

    async def evict(self, pod: PodInfo, why: str) -> str:
        """Evicts a member of a partial gang. Returns what stopped that, or nothing."""
        try:
            await request_eviction(self._kube, pod.namespace, pod.name, {"preconditions": {"uid": pod.uid}})
        except NotFound:
            return ""
        except KubeError as error:
            log.warning("%s, but %s cannot be evicted: %s", why, pod.key, error)
            return str(error)
        metrics.GANG_EVICTIONS.inc()
        log.info("evicted a member of a partial gang", extra={"pod": pod.key, "node": pod.node})
        await self.warn(pod, "GangEvicted", f"Evicted from {pod.node}, because {why}")
        return ""

    async def warn(self, pod: PodInfo, reason: str, message: str) -> None:
        subject = Subject("Pod", pod.namespace, pod.name, pod.uid)
        await record_event(self._kube, subject, reason, message, component=self._settings.scheduler_name, warning=True)

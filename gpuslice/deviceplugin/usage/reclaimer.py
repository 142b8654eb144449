"""Acts on idle pods: reads their namespace, writes their Events, and evicts them where the namespace asks for it."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

from gpuslice.core.idle_policy import IdlePolicy, idle_policy
from gpuslice.core.settings.install import Settings
from gpuslice.deviceplugin import metrics
from gpuslice.deviceplugin.pods import COMPONENT, Pod, evict
from gpuslice.deviceplugin.usage.history import Idle
from gpuslice.deviceplugin.usage.idle import (
    Step,
    Told,
    describe_idle,
    first_look,
    next_step,
    telling,
    terms_for,
    warning,
)
from gpuslice.deviceplugin.usage.sampling import LONGEST_GAP_SECONDS
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError, Refused
from gpuslice.kube.events import record_event
from gpuslice.kube.paths import object_path

log = logging.getLogger(__name__)

# After a failure. A disruption budget may refuse an eviction for as long as it likes.
_RETRY_SECONDS = 60.0


@dataclass
class _Stretch:
    """What has been done about one pod since it last worked."""

    told: Told | None = None
    not_before: float = 0.0
    told_of_refusal: bool = False


class Reclaimer:
    """Works in the background, one request at a time. It asks the API server nothing while no pod is idle."""

    def __init__(self, kube: Kube, settings: Settings) -> None:
        self._kube = kube
        self._install_settings = settings
        self._settings = settings.plugin.idle
        # By pod UID and the time at which the stretch began.
        self._idle: dict[tuple[str, float], Idle] = {}
        self._stretches: dict[tuple[str, float], _Stretch] = {}
        # By name: when it was read, and what it asks for.
        self._namespaces: dict[str, tuple[float, IdlePolicy]] = {}
        self._measured_at = -math.inf
        self._measured = asyncio.Event()

    def notice(self, idle: Iterable[Idle]) -> None:
        """Takes the pods that are idle by the latest measurements."""
        least = first_look(self._settings) if self._settings.enabled else math.inf
        self._idle = {(i.pod.uid, i.since): i for i in idle if i.seconds >= least and not i.pod.terminating}
        self._measured_at = time.monotonic()
        self._measured.set()

    async def run(self) -> None:
        while True:
            await self._measured.wait()
            self._measured.clear()
            await self.review()

    async def review(self) -> None:
        self._stretches = {key: self._stretches.get(key, _Stretch()) for key in self._idle}
        wanted = {idle.pod.namespace for idle in self._idle.values()}
        self._namespaces = {name: read for name, read in self._namespaces.items() if name in wanted}
        for key, stretch in self._stretches.items():
            if time.monotonic() >= stretch.not_before:
                try:
                    await self._review(key, stretch)
                except KubeError as error:
                    log.warning("could not act on an idle pod: %s; retrying", error)
                    self._put_off(stretch)

    async def _review(self, key: tuple[str, float], stretch: _Stretch) -> None:
        # First by what is known of the namespace. If that calls for a step, again by what it says now.
        for oldest in (self._settings.grace_seconds if self._settings.evict else math.inf, 1.0):
            if key not in self._idle:
                return
            policy = await self._policy(self._idle[key].pod.namespace, oldest)
            # The pod may have worked during the wait.
            if not (idle := self._idle.get(key)) or time.monotonic() - self._measured_at > LONGEST_GAP_SECONDS:
                return
            terms = terms_for(idle.pod, policy)
            if (step := next_step(idle.seconds, terms, stretch.told, self._settings)) is Step.WAIT:
                return
        assert idle
        if step is Step.EVICT:
            await self._evict(idle, stretch)
            return
        told = telling(idle.seconds, terms, self._settings)
        # Only a warning that was written counts.
        if await self._event(idle.pod, "GpuIdle", warning(idle.pod, told)):
            stretch.told = told
        else:
            self._put_off(stretch)

    async def _policy(self, name: str, oldest: float) -> IdlePolicy:
        if name not in self._namespaces or time.monotonic() - self._namespaces[name][0] > oldest:
            self._namespaces[name] = (time.monotonic(), await self._read_policy(name))
        return self._namespaces[name][1]

    async def _read_policy(self, name: str) -> IdlePolicy:
        try:
            return idle_policy(await self._kube.get(object_path("v1", "namespaces", name)), self._install_settings)
        except Refused as refusal:
            if refusal.status != 403:
                raise
            fix = "give it `get` on namespaces, as the chart does"
            return IdlePolicy(problem=f"the device plugin may not read namespace {name}", fix=fix)

    async def _evict(self, idle: Idle, stretch: _Stretch) -> None:
        self._put_off(stretch)
        found = describe_idle(idle.pod, idle.seconds)
        try:
            evicted = await evict(self._kube, idle.pod)
        except Refused as refusal:
            if not stretch.told_of_refusal:
                message = f"{found}, but its eviction was refused, and is tried again while it is idle: {refusal}"
                stretch.told_of_refusal = await self._event(idle.pod, "GpuIdleEvictionRefused", message)
            return
        if evicted:
            stretch.not_before = math.inf
            metrics.IDLE_EVICTIONS.inc()
            await self._event(idle.pod, "GpuIdleEviction", f"evicted: {found}")

    def _put_off(self, stretch: _Stretch) -> None:
        stretch.not_before = time.monotonic() + min(_RETRY_SECONDS, self._settings.grace_seconds)

    async def _event(self, pod: Pod, reason: str, message: str) -> bool:
        log.warning(message, extra={"reason": reason, "about": str(pod)})
        return await record_event(self._kube, pod.subject, reason, message, component=COMPONENT, warning=True)

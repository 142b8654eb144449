"""Makes preemption's API calls: reads PodDisruptionBudgets, evicts pods and records Events."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import orjson

from allocator import metrics
from allocator.preemption.budgets import Budget
from allocator.preemption.search import Evictions
from allocator.preemption.victims import Plan
from allocator.state.info import PodInfo
from gpuslice.core import names
from gpuslice.core.errors import counted
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import mapping
from gpuslice.kube.client import Kube
from gpuslice.kube.conditions import set_condition
from gpuslice.kube.errors import NotFound, Refused, Throttled, Unavailable
from gpuslice.kube.events import Subject, record_event
from gpuslice.kube.evictions import request_eviction
from gpuslice.kube.paths import object_path, pod_path

log = logging.getLogger(__name__)

T = TypeVar("T")
_AT_ONCE = 16


async def for_each(pods: Sequence[PodInfo], call: Callable[[PodInfo], Awaitable[T]]) -> list[T]:
    """Makes a call for every pod, several at once. After an error it starts no more, and raises once all have ended."""
    results = []
    for start in range(0, len(pods), _AT_ONCE):
        for result in await asyncio.gather(*map(call, pods[start : start + _AT_ONCE]), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


async def list_budgets(kube: Kube) -> list[Budget]:
    return [
        Budget(
            budget["metadata"]["namespace"],
            budget["spec"].get("selector"),
            mapping(budget, "status").get("disruptionsAllowed", 0),
            covers_pending=False,
            name=budget["metadata"]["name"],
        )
        for budget in await kube.list_all(object_path("policy/v1", "poddisruptionbudgets"))
    ]


class Evictor:
    def __init__(self, kube: Kube, component: str) -> None:
        self._kube = kube
        self._component = component
        self._told: deque[tuple[str, str]] = deque(maxlen=4096)

    async def budgets(self) -> list[Budget]:
        return await list_budgets(self._kube)

    async def is_gone(self, pod: PodInfo) -> bool:
        return await self._live(pod) is None

    async def still_waits(self, pod: PodInfo) -> bool:
        """Whether the API server still has the pod waiting for a node. kube-scheduler can ask about a deleted one."""
        live = await self._live(pod)
        return live is not None and not live["spec"].get("nodeName") and "deletionTimestamp" not in live["metadata"]

    async def as_budgets_see(self, pod: PodInfo) -> PodInfo:
        """The pod with its labels and phase. The ledger lacks a lone CPU pod's labels, and sees a pod start late."""
        if ((pod.grants or pod.gang) and not pod.pending) or (live := await self._live(pod)) is None:
            return pod
        labels = orjson.dumps(mapping(live, "metadata", "labels"))
        return replace(pod, labels=labels, pending=mapping(live, "status").get("phase") == "Pending")

    async def _live(self, pod: PodInfo) -> Pod | None:
        found = await self._kube.find(pod_path(pod.namespace, pod.name))
        return found if found and pod.is_live(found) else None

    async def would_evict(self, victim: PodInfo) -> bool:
        try:
            return await self._ask(victim, dry_run=True)
        except Unavailable as error:
            # A broken webhook in the victim's namespace must not keep the preemptor from the other victims.
            log.warning("cannot tell whether %s may be evicted: %s", victim.key, error)
            return False

    async def mark(self, pod: PodInfo, first: str | None) -> bool:
        """Records that the pod goes once the one with the UID `first` has, or with None takes that back."""
        fields = {"message": first} if first else None
        try:
            await set_condition(self._kube, pod.namespace, pod.name, pod.uid, names.EVICTED_AFTER, fields)
        except Throttled:
            raise
        except Refused as error:
            log.warning("cannot mark %s for eviction with its gang: %s", pod.key, error)
            return False
        return True

    async def evict(self, victim: PodInfo, preemptor: PodInfo | None) -> bool:
        """With no `preemptor`, it is a member whose gang has been evicted."""
        if not await self._ask(victim, dry_run=False):
            return False
        metrics.PREEMPTED.inc()
        extra = {"pod": victim.key, "preemptor": preemptor.key if preemptor else "", "node": victim.node}
        log.info("evicted a pod", extra=extra)
        message = f"Evicted from {victim.node}"
        if preemptor:
            message += f" for pod {_as_known_to(victim, preemptor)}, of priority {preemptor.priority}"
        if victim.gang:
            message += f", as a member of gang {victim.gang}"
        await self.tell(victim, "Preempted", message)
        return True

    async def tell_preemptor(self, pod: PodInfo, plan: Plan | Evictions) -> None:
        who = ", ".join(_as_known_to(pod, victim) for victim in plan.victims)
        nodes = {victim.node for victim in plan.victims}
        where = min(nodes) if len(nodes) == 1 else counted(len(nodes), "node")
        message = f"Evicted {counted(len(plan.victims), 'pod')} of lower priority from {where}: {who}"
        await self.tell(pod, "Preempting", message)

    async def tell_left_behind(self, pod: PodInfo) -> None:
        message = f"Gang {pod.gang} was preempted, but a PodDisruptionBudget, policy or webhook keeps this pod running"
        await self._tell_once(pod, "GangEvictionRefused", f"{message}; its eviction is tried again until it succeeds")

    async def tell_gang_stays(self, pod: PodInfo) -> None:
        message = "kube-scheduler would evict a member of a gang for this pod, and that gang cannot be evicted whole"
        await self._tell_once(pod, "PreemptionBlocked", message)

    async def tell_unused(self, pod: PodInfo, seconds: float) -> None:
        message = f"Gang {pod.gang} was not placed in the room made for it, so it evicts nobody for {seconds:.0f} s"
        await self.tell(pod, "PreemptionInVain", message, warning=True)

    async def tell_vetoed(self, pod: PodInfo, reason: str) -> None:
        """Record why kube-scheduler's preemption would not help. Its own Event does not mention GPU room."""
        await self._tell_once(pod, "NoGpuRoom", f"Evicting for other resources would not be enough: {reason}")

    async def tell_blocked(self, pod: PodInfo) -> None:
        message = "Evicting lower-priority pods would make room, but a PodDisruptionBudget, policy or webhook stops it"
        await self._tell_once(pod, "PreemptionBlocked", message)

    async def _tell_once(self, pod: PodInfo, reason: str, message: str) -> None:
        if (pod.uid, reason) not in self._told:
            self._told.append((pod.uid, reason))
            await self.tell(pod, reason, message, warning=True)

    async def _ask(self, victim: PodInfo, *, dry_run: bool) -> bool:
        return not await self.refusal(victim, dry_run=dry_run)

    async def refusal(self, victim: PodInfo, *, dry_run: bool) -> str:
        """Evicts the pod, unless it has gone. Returns what refused that, or nothing."""
        options = {"preconditions": {"uid": victim.uid}, "dryRun": ["All"] if dry_run else []}
        try:
            await request_eviction(self._kube, victim.namespace, victim.name, options)
        except NotFound:
            return ""
        except Throttled:
            # Throttling says nothing about the victim, so the whole plan is tried again later.
            raise
        except Refused as error:
            log.info("%s may not be evicted: %s", victim.key, error)
            return str(error)
        return ""

    async def tell(self, pod: PodInfo, reason: str, message: str, *, warning: bool = False) -> None:
        subject = Subject("Pod", pod.namespace, pod.name, pod.uid)
        await record_event(self._kube, subject, reason, message, component=self._component, warning=warning)


def _as_known_to(reader: PodInfo, other: PodInfo) -> str:
    """Identify `other` by name within the reader's namespace, and by UID outside it, to keep tenants apart."""
    return other.name if other.namespace == reader.namespace else other.uid

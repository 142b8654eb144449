"""Under a backlog, writes each planned node to its pod's `status.nominatedNodeName`.

kube-scheduler tries that node first, and skips its scan of all the others if we accept it.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from allocator import metrics
from allocator.scheduling.active_queue import ActiveQueue, queued_pod
from allocator.scheduling.lookahead import Lookahead
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.info import PodInfo, unbound_pod_info
from allocator.state.ledger import Ledger
from allocator.state.reservation import Stage
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.objects import Pod
from gpuslice.core.pods import was_refused
from gpuslice.core.rawjson import mapping, sequence
from gpuslice.core.settings.install import NominationSettings
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Conflict, KubeError, NotFound
from gpuslice.kube.paths import pod_path

log = logging.getLogger(__name__)

# How far ahead of kube-scheduler pods are planned. More are planned when half are left.
PODS_AHEAD = 32
# With fewer pods queued, waiting for the first write takes longer than the scans that it saves.
LEAST_BACKLOG = 4
# Marks a nomination as ours in the pod's managedFields, where the next leader can see that too.
FIELD_MANAGER = "gpuslice-nominator"
# kube-scheduler is held until this many of its next pods are nominated, so that its watch has shown them in time.
_LANDED_AHEAD = 3
_LONGEST_WAIT_SECONDS = 1.0
# Admission shares the event loop.
_PLANNING_SECONDS = 0.02
_PLAN_SECONDS = 10.0
_SWEEP_SECONDS = 0.25
# Once this many more nominations have been wasted than used, or a write fails, none are made for a while.
_MOST_WASTED = 2 * PODS_AHEAD
_REST_SECONDS = 30.0


class Nomination(NamedTuple):
    """A nomination of ours on a pod that has no node yet."""

    pod: PodInfo
    node: str
    resource_version: str


def pays(settings: NominationSettings, nodes: int, backlog: int) -> bool:
    """Whether one more write for each pod costs less than kube-scheduler's scan of this many nodes."""
    return settings.enabled and nodes >= settings.min_nodes and backlog >= LEAST_BACKLOG


def our_nomination(pod: Pod) -> str:
    """The pod's nominated node if we wrote that, and not kube-scheduler. Otherwise empty."""
    node: str = mapping(pod, "status").get("nominatedNodeName", "")
    ours = (each for each in sequence(pod, "metadata", "managedFields") if each.get("manager") == FIELD_MANAGER)
    return node if node and any("f:nominatedNodeName" in mapping(each, "fieldsV1", "f:status") for each in ours) else ""


class Nominator:
    def __init__(
        self, kube: Kube, ledger: Ledger, lookahead: Lookahead, waiting: UnschedulablePods, leads: Callable[[], bool]
    ) -> None:
        self._kube = kube
        self._ledger = ledger
        self._lookahead = lookahead
        self._waiting = waiting
        self._leads = leads
        # Another system's plugin takes one pod of a node at a time, which no plan could foresee.
        self._is_on = ledger.settings.nomination.enabled and ledger.settings.device_plugin == "gpuslice"
        self._queue = ActiveQueue()
        # By UID: as the watch shows them, and the writes for pods that kube-scheduler has yet to take.
        self._nominations: dict[str, Nomination] = {}
        self._writes: dict[str, asyncio.Task[bool]] = {}
        self._tasks = asyncio.TaskGroup()
        self._tried = ""
        self._wasted = 0
        self._rests_until = 0.0

    def observe_pod(self, pod: Pod) -> None:
        uid, spec, settings = pod["metadata"]["uid"], pod["spec"], self._ledger.settings
        if spec.get("nodeName") or spec.get("schedulerName") not in settings.our_schedulers:
            self.forget_pod(uid)
            return
        self._nominations.pop(uid, None)
        try:
            with confined("the pod"):
                (info, problems), node, refused = unbound_pod_info(pod, settings), our_nomination(pod), was_refused(pod)
                is_queued = self._is_on and not (refused or problems or spec.get("schedulingGates"))
                queued = queued_pod(pod, info) if is_queued else None
        except GpusliceError:
            self._queue.remove(uid)
            return
        if node:
            self._nominations[uid] = Nomination(info, node, pod["metadata"]["resourceVersion"])
        if queued:
            self._queue.add(queued)
        else:
            self._queue.remove(uid)
            self._drop_plan(uid)
        if refused and self._nominations and self._leads():
            self._retry_if_crowded_out(info)

    def forget_pod(self, uid: str) -> None:
        self._queue.remove(uid)
        self._nominations.pop(uid, None)
        self._lookahead.plans.pop(uid, None)
        self._writes.pop(uid, None)

    def is_trial(self, pod: Pod, nodes: list[str]) -> bool:
        """Whether this call of filter offers just the pod's nominated node, and a scan of all follows a refusal.

        Call it once for each. That scan can also offer just this node, but it is always the very next call.
        """
        uid, alone = pod["metadata"]["uid"], len(nodes) == 1
        trial = alone and nodes[0] == mapping(pod, "status").get("nominatedNodeName") and self._tried != uid
        self._tried = uid if trial else ""
        return trial

    def is_ours(self, uid: str) -> bool:
        return uid in self._writes or uid in self._nominations

    async def advance(self, uid: str, *, trial: bool) -> None:
        """Hears that filter has its answer for a pod, and nominates the next ones. Reply only after this returns."""
        self._tried = ""
        self._drop_plan(uid, used=trial)
        plans, now = self._lookahead.plans, time.monotonic()
        if self._queue.take(uid):
            if len(plans) <= PODS_AHEAD // 2 and now >= self._rests_until and self._leads():
                self._nominate_more(now + _PLANNING_SECONDS)
        else:
            for passed in [each for each in plans if each not in self._queue]:
                self._drop_plan(passed)
        writes = (self._writes.get(pod.info.uid) for pod in islice(self._queue, _LANDED_AHEAD))
        if now >= self._rests_until and (unfinished := [write for write in writes if write and not write.done()]):
            _, late = await asyncio.wait(unfinished, timeout=_LONGEST_WAIT_SECONDS)
            if late:
                self._waste(PODS_AHEAD // 2)

    def stale(self) -> list[Nomination]:
        """Our nominations on pods that are neither planned for nor on their way to a node."""

        def is_stale(nomination: Nomination) -> bool:
            if (held := self._ledger.reservations.get(nomination.pod.uid)) is None:
                return nomination.pod.uid not in self._lookahead.plans
            # If kube-scheduler preempts on the node that we had nominated, it leaves the field as we wrote it.
            return held.stage is Stage.CLAIMED and held.pod.node != nomination.node

        return list(filter(is_stale, self._nominations.values()))

    async def run(self) -> None:
        """Withdraws the nominations that are of no more use, which kube-scheduler and autoscalers would count."""
        async with self._tasks:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                oldest = time.monotonic() - (_PLAN_SECONDS if self._leads() else 0)
                for uid in [uid for uid, plan in self._lookahead.plans.items() if plan.made <= oldest]:
                    self._drop_plan(uid)
                if self._leads():
                    stale = self.stale()[:PODS_AHEAD]
                    written = await asyncio.gather(*(self._write(n.pod, n.resource_version, None) for n in stale))
                    if not all(written):
                        await asyncio.sleep(_PLAN_SECONDS)

    def _nominate_more(self, deadline: float) -> None:
        settings, backlog = self._ledger.settings.nomination, len(self._queue)
        if not pays(settings, len(self._ledger.nodes), backlog):
            return
        for plan in self._lookahead.extend(islice(self._queue, PODS_AHEAD)):
            if plan.node and pays(settings, plan.candidates, backlog):
                info, version = plan.pod.info, plan.pod.resource_version
                self._writes[info.uid] = self._tasks.create_task(self._write(info, version, plan.node.name))
            if time.monotonic() > deadline:
                return

    def _drop_plan(self, uid: str, *, used: bool = False) -> None:
        self._lookahead.plans.pop(uid, None)
        if self._writes.pop(uid, None):
            (metrics.NOMINATIONS_USED if used else metrics.NOMINATIONS_WASTED).inc()
            self._waste(-1 if used else 1)

    def _waste(self, count: int) -> None:
        self._wasted = max(0, self._wasted + count)
        if self._wasted >= _MOST_WASTED:
            self._rest("most come too late, or kube-scheduler refuses their nodes")

    def _rest(self, cause: str) -> None:
        if time.monotonic() >= self._rests_until:
            log.warning("placing pods without nominations for %d seconds, which is slower: %s", _REST_SECONDS, cause)
        self._wasted, self._rests_until = 0, time.monotonic() + _REST_SECONDS

    def _retry_if_crowded_out(self, pod: PodInfo) -> None:
        """kube-scheduler counts a nominated pod's CPU and memory, and before 1.34 wakes nobody if it goes elsewhere."""
        others = [n for n in self._nominations.values() if n.pod.priority >= pod.priority and n.pod.uid != pod.uid]
        snapshot = self._ledger.snapshot()
        nodes = {n.node for n in others if snapshot.has_host_room(pod.demand, n.node)}
        for other in others:
            if other.node in nodes and other.pod.uid not in self._ledger.reservations:
                snapshot.add_pod(replace(other.pod.demand, request=None), other.node, ())
        if not all(snapshot.has_host_room(pod.demand, node) for node in nodes):
            self._waiting.retry_in(pod, 1)

    async def _write(self, pod: PodInfo, resource_version: str, node: str | None) -> bool:
        """Sets or clears the field, unless the pod has been bound, refused or changed since. False if that failed."""
        patch = {"metadata": {"resourceVersion": resource_version}, "status": {"nominatedNodeName": node}}
        path = f"{pod_path(pod.namespace, pod.name)}/status"
        try:
            with suppress(Conflict, NotFound):
                await self._kube.patch(path, patch, params={"fieldManager": FIELD_MANAGER})
        except KubeError as error:
            self._rest(f"{error}; `gpuslice doctor` checks the permission to patch pods/status")
            return False
        return True

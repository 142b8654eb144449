"""Has the leader keep one placeholder for each missing node, and tell the waiting pods."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from allocator import metrics
from allocator.autoscaling.nodes import is_ready
from allocator.autoscaling.notices import Notice, notice_of
from allocator.autoscaling.packing import Want
from allocator.autoscaling.placeholders import Changes, Existing, New, manifest, plan_changes, read_existing
from allocator.autoscaling.planner import Decision, GrowthPlanner
from allocator.autoscaling.wants import RefusedPods
from allocator.gangs.unplaced import UnplacedGangs
from allocator.scheduling.placer import Placer
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core import names
from gpuslice.core.names import Install
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json, mapping
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Conflict, KubeError, NotFound, Refused
from gpuslice.kube.events import Subject, record_event
from gpuslice.kube.paths import object_path, pod_path

log = logging.getLogger(__name__)
T = TypeVar("T")

_STEP_SECONDS, _LONGEST_STEP_SECONDS = 0.5, 30.0
# Admission shares the event loop, so planning yields this often, and takes at most this part of the time.
_BURST_SECONDS, _PLANNING_PART = 0.002, 0.1
_AFTER_REFUSAL_SECONDS = 5.0
_RELABEL_SECONDS = 60.0
_WRITES_AT_ONCE = 8
_EVENTS_PER_STEP = 16
# The API server keeps an Event for an hour.
_RETELL_SECONDS = 1800.0


class Grower:
    """`term` gives this replica's term as the leader, or None. With no pools it does nothing."""

    def __init__(
        self,
        kube: Kube,
        ledger: Ledger,
        placer: Placer,
        install: Install,
        gangs: UnplacedGangs,
        term: Callable[[], str | None],
    ) -> None:
        self._kube, self._ledger, self._install, self._gangs, self._term = kube, ledger, install, gangs, term
        self._pools = {pool.name: pool for pool in ledger.settings.pools}
        self._refused, self._planner = RefusedPods(ledger), GrowthPlanner(ledger, placer)
        self._labels = install.labels(names.PLACEHOLDER_COMPONENT).items()
        # By UID: the placeholders and keepers that the watch shows.
        self._existing: dict[str, Existing] = {}
        self._decision = Decision()
        # By pool: why its last placeholder was refused, and when, in monotonic time.
        self._refusals: dict[str, tuple[str, float]] = {}
        # By UID: what each waiting pod was last told, and when.
        self._told: dict[str, tuple[Notice, float]] = {}
        # By UID, in monotonic time. A policy may refuse the label, or remove it.
        self._labelled_at: dict[str, float] = {}
        for pool in self._pools:
            for metric in (metrics.MISSING_NODES, metrics.PLACEHOLDERS, metrics.POOL_RESTING):
                metric.labels(pool)
            for outcome in ("delivered", "expired", "refused"):
                metrics.NODE_REQUESTS.labels(pool, outcome)
        if self._pools:
            ledger.gangs.on_changed.append(lambda g: None if g in ledger.gangs.states else self._planner.forget(g))

    @property
    def is_growing(self) -> bool:
        """Whether any placeholder exists or is wanted. Consolidation pauses for that."""
        return any(self._decision.missing.values()) or bool(self._asked())

    def observe_pod(self, pod: Pod) -> None:
        if not self._pools:
            return
        metadata = pod["metadata"]
        if metadata["namespace"] == self._install.namespace and self._labels <= mapping(metadata, "labels").items():
            self._existing[metadata["uid"]] = read_existing(pod, self._pools)
        elif pod["spec"].get("nodeName"):
            self.forget_pod(metadata["uid"])
        else:
            self._refused.observe(pod)

    def forget_pod(self, uid: str) -> None:
        if gone := self._existing.pop(uid, None):
            # On every replica, so that the next leader lets the pool rest too.
            self._check_deadline(gone, time.time())
        self._refused.forget(uid)
        self._planner.forget(uid)
        self._told.pop(uid, None)

    def refresh_gauges(self) -> None:
        leading, asked = self._term() is not None, self._asked()
        for pool in self._pools:
            metrics.MISSING_NODES.labels(pool).set(self._decision.missing[pool] * leading)
            metrics.PLACEHOLDERS.labels(pool).set(asked[pool] * leading)
            metrics.POOL_RESTING.labels(pool).set(self._planner.is_resting(pool, time.time()) and leading)

    async def run(self) -> None:
        while self._pools:
            busy = 0.0
            if self._term() is None:
                self._decision = Decision()
            elif self._refused.pods or self._existing or self._decision.outcomes:
                busy = await self._step()
            await asyncio.sleep(min(max(_STEP_SECONDS, busy / _PLANNING_PART), _LONGEST_STEP_SECONDS))

    async def _step(self) -> float:
        """Decides, acts and tells. Returns how long the decision took."""
        now, started, before = time.time(), time.monotonic(), self._decision
        # As of the same moment as the nodes, or one that comes during the decision would be asked for again.
        existing = list(self._existing.values())
        for each in existing:
            self._check_deadline(each, now)
        wants, decision = self._refused.wants(self._gangs.gangs), Decision()
        burst_ends = time.monotonic() + _BURST_SECONDS
        for _ in self._planner.steps(decision, wants, self._asked(), now):
            if time.monotonic() > burst_ends:
                await asyncio.sleep(0)
                burst_ends = time.monotonic() + _BURST_SECONDS
        self._decision = decision
        changes = plan_changes(existing, decision, before, self._ledger, self._install, now)
        busy = time.monotonic() - started
        await self._apply(changes)
        await self._tell(wants, decision, before, now)
        return busy

    def _asked(self) -> Counter[str]:
        return Counter(each.pool for each in self._existing.values() if not each.is_keeper)

    def _has_delivered(self, each: Existing) -> bool:
        node, pool = self._ledger.nodes.get(each.node), self._pools.get(each.pool)
        return bool(node and pool and not each.is_keeper and is_ready(node, pool)) and not each.is_astray(self._ledger)

    def _check_deadline(self, each: Existing, now: float) -> None:
        pool = self._pools.get(each.pool)
        is_late = pool and not each.is_keeper and each.is_overdue(pool, now) and not self._has_delivered(each)
        if pool and is_late and self._planner.missed_deadline(pool, now) and self._term() is not None:
            metrics.NODE_REQUESTS.labels(pool.name, "expired").inc()
            log.warning("pool %s gave no ready node in %d s; check the autoscaler", pool.name, pool.provision_seconds)

    async def _apply(self, changes: Changes) -> None:
        now, labelled = time.monotonic(), set[str]()
        self._labelled_at = {uid: at for uid, at in self._labelled_at.items() if now - at < _RELABEL_SECONDS}

        async def label(pod: PodInfo) -> None:
            self._labelled_at[pod.uid] = now
            patch = {"metadata": {"uid": pod.uid, "labels": {names.TENANT: "true"}}}
            patched = await self._kube.patch(pod_path(pod.namespace, pod.name), patch)
            if names.TENANT in mapping(patched, "metadata", "labels"):
                labelled.add(pod.node)

        await self._each(label, [pod for pod in changes.to_label if pod.uid not in self._labelled_at])
        await self._create_all([new for new in changes.keepers if new.node not in labelled])
        await self._each(self._delete, changes.to_delete)
        await self._create_all(changes.placeholders)

    async def _delete(self, each: Existing) -> None:
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": each.uid}}
        delivered = self._has_delivered(each)
        with suppress(NotFound, Conflict):
            await self._kube.delete(pod_path(self._install.namespace, each.name), options)
            if delivered:
                self._planner.delivered(each.pool, self._decision)
                metrics.NODE_REQUESTS.labels(each.pool, "delivered").inc()

    async def _create_all(self, pods: list[New]) -> None:
        install = self._install

        def is_due(new: New) -> bool:
            refusal = self._refusals.get(new.pool.name)
            return refusal is None or time.monotonic() - refusal[1] > _AFTER_REFUSAL_SECONDS

        async def create(new: New) -> None:
            if not is_due(new):
                return
            try:
                template = await self._kube.get(
                    object_path("v1", "podtemplates", install.placeholder, install.namespace)
                )
                await self._create(manifest(new, template, install))
                self._refusals.pop(new.pool.name, None)
            except Refused as error:
                metrics.NODE_REQUESTS.labels(new.pool.name, "refused").inc()
                # Without the pod's name, so that the words stay the same.
                self._refusals[new.pool.name] = str(error).replace(f' "{new.name}"', ""), time.monotonic()
                raise

        await self._each(create, pods)

    async def _create(self, pod: Json) -> None:
        path = pod_path(self._install.namespace)
        try:
            await self._kube.create(path, pod)
        except Conflict:
            # Either the watch has yet to show it, or it has ended, and the watch leaves such pods out.
            holder = await self._kube.find(pod_path(self._install.namespace, pod["metadata"]["name"]))
            if holder and (found := read_existing(holder, self._pools)).has_ended:
                await self._delete(found)

    async def _tell(self, wants: Mapping[Hashable, Want], decision: Decision, before: Decision, now: float) -> None:
        refusals = {
            pool: why for pool, (why, _) in self._refusals.items() if self._asked()[pool] < decision.missing[pool]
        }

        def news() -> Iterable[tuple[PodInfo, Notice]]:
            for key, outcome in decision.outcomes.items():
                # Nothing is done about an outcome until it has been seen twice.
                if (last := before.outcomes.get(key)) is None or last[1:] != outcome[1:]:
                    continue
                if notice := notice_of(key, outcome, self._pools, refusals, self._planner, now, wants[key].priority):
                    for pod in (each.pod for each in wants[key].members):
                        said, at = self._told.get(pod.uid, (None, 0.0))
                        if said != notice or now - at > _RETELL_SECONDS:
                            yield pod, notice

        async def tell(item: tuple[PodInfo, Notice]) -> None:
            pod, (reason, message) = item
            if pod.uid not in self._ledger.bound:
                self._told[pod.uid] = item[1], now
                subject, component = (
                    Subject("Pod", pod.namespace, pod.name, pod.uid),
                    self._ledger.settings.scheduler_name,
                )
                await record_event(
                    self._kube, subject, reason, message, component=component, warning=reason != names.NODE_REQUESTED
                )

        await self._each(tell, list(islice(news(), _EVENTS_PER_STEP)))

    async def _each(self, write: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
        """Writes a few at a time, for as long as this replica leads. The next step makes up for a failure."""
        queue = iter(items)

        async def work() -> None:
            for item in queue:
                try:
                    if self._term() is not None:
                        await write(item)
                except KubeError as error:
                    log.warning("cannot ask for nodes as planned: %s", error)

        await asyncio.gather(*(work() for _ in range(_WRITES_AT_ONCE)))

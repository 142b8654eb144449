"""The allocator's parts, wired together and running."""

import asyncio
import time
from collections import Counter

from allocator import metrics
from allocator.autoscaling.grower import Grower
from allocator.backends.registry import ConfiguredLedger
from allocator.binding.binder import Binder
from allocator.binding.fencing import void_older_bindings
from allocator.binding.handshake.prebind import PreBind
from allocator.binding.leadership import Leadership
from allocator.consolidation.consolidator import Consolidator
from allocator.extender import Extender
from allocator.gangs.reasons import Cause
from allocator.gangs.scheduler import GangScheduler
from allocator.moving.mover import Mover
from allocator.preemption.eviction import Evictor
from allocator.preemption.preemptor import Preemptor
from allocator.query.device_classes import follow_device_classes
from allocator.query.view import LedgerView
from allocator.saving.saver import Saver
from allocator.scheduling.placer import Placer
from allocator.scheduling.unschedulable import UnschedulablePods
from gpuslice.core.names import Install
from gpuslice.core.objects import Pod
from gpuslice.core.quantity import MIB
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import NODES, PODS, RESOURCE_QUOTAS, UNFINISHED, object_path
from gpuslice.kube.reflector import Reflector

_EXPIRY_SECONDS = 0.5


class Allocator:
    def __init__(self, kube: Kube, settings: Settings, install: Install, identity: str) -> None:
        self._kube = kube
        self._install = install
        self.ledger = ledger = ConfiguredLedger(settings)
        placer = Placer(ledger)
        self.view = view = LedgerView(ledger, placer)
        self._leadership = leadership = Leadership(kube, install, identity, self._take_over)
        self._prebind = PreBind(kube, ledger, settings, lambda: leadership.term is not None)
        self._binder = Binder(kube, ledger, leadership, self._prebind)
        self._waiting = waiting = UnschedulablePods(kube, ledger, placer)
        self._gangs = gangs = GangScheduler(kube, ledger, placer, leadership, self._binder, waiting)
        self._preemptor = Preemptor(Evictor(kube, settings.scheduler_name), ledger, placer, waiting, leadership)
        self._preemptor.follow(gangs.unplaced)
        self._saver = Saver(kube, ledger, placer, waiting, gangs.unplaced, lambda: leadership.term)
        self._grower = Grower(kube, ledger, placer, install, gangs.unplaced, lambda: leadership.term)
        self.extender = Extender(kube, ledger, placer, leadership, self._binder, waiting, self._preemptor, view, gangs)
        self.mover = Mover(kube, install, ledger, placer, waiting, lambda: leadership.term)
        self.extender.before_filter.append(self.mover.before_filter)
        self._consolidator = Consolidator(
            kube, install, ledger, placer, self.mover, self._grower, waiting, gangs.unplaced, lambda: leadership.term
        )

        classes = object_path("scheduling.k8s.io/v1", "priorityclasses")
        self._reflectors = {
            "nodes": Reflector(kube, NODES, ledger.observe_node, ledger.forget_node),
            "pods": Reflector(kube, PODS, self._observe_pod, self._forget_pod, UNFINISHED),
            "resourcequotas": Reflector(kube, RESOURCE_QUOTAS, ledger.observe_quota, ledger.quotas.forget),
            "priorityclasses": Reflector(kube, classes, view.observe_priority_class, view.forget_priority_class),
        }

    @property
    def synced(self) -> bool:
        return all(reflector.synced.is_set() for reflector in self._reflectors.values())

    @property
    def current(self) -> bool:
        """Whether the ledger has listed every node and pod, and has a working watch of both."""
        watches = (self._reflectors["nodes"], self._reflectors["pods"])
        return all(each.synced.is_set() and not each.lag_seconds for each in watches)

    async def wait_until_synced(self) -> None:
        for reflector in self._reflectors.values():
            await reflector.synced.wait()

    async def run(self) -> None:
        """Runs every part until cancelled. A bug in one must end the process, or a stale ledger would keep deciding."""
        async with asyncio.TaskGroup() as tasks:
            for reflector in self._reflectors.values():
                tasks.create_task(reflector.run())
            tasks.create_task(follow_device_classes(self._kube, self.view))
            tasks.create_task(self._gangs.sizes.run())
            await asyncio.gather(self.wait_until_synced(), self._gangs.sizes.wait_until_synced())
            tasks.create_task(self._gangs.run())
            for part in (self._leadership, self._binder, self._waiting, self._preemptor, self._prebind):
                tasks.create_task(part.run())
            tasks.create_task(self._saver.run())
            tasks.create_task(self._grower.run())
            tasks.create_task(self.mover.run())
            tasks.create_task(self._consolidator.run())
            tasks.create_task(self.extender.nominator.run())
            tasks.create_task(self._expire())

    def refresh_gauges(self) -> None:
        leading = self._leadership.term is not None
        metrics.LEADER.set(leading)
        waiters = self._waiting.waiters.values() if leading else ()
        waits = self._waiting.seconds_without_room() if leading else []
        over_quota = Counter(waiter.pod.namespace for waiter in waiters if waiter.for_quota)
        for unplaced in self._gangs.unplaced.gangs.values():
            if unplaced.for_quota:
                over_quota[unplaced.gang.namespace] += len(unplaced.members)
            else:
                waits += [time.time() - unplaced.created] * len(unplaced.members)
        metrics.WAITING.set(len(waits))
        metrics.LONGEST_WAIT.set(max(waits, default=0))
        saved = self.ledger.saved.pods.values() if leading else ()
        metrics.SAVED.set(MIB * sum(grant.memory_mib for pod in saved for grant in pod.grants))
        metrics.BOOKED_MOVES.set(self.mover.booked)
        gangs = self._gangs.waiting()
        for cause in Cause:
            metrics.WAITING_GANGS.labels(cause).set(gangs[cause] if leading else 0)
        self._grower.refresh_gauges()
        self._consolidator.refresh_gauges()
        metrics.OVER_QUOTA.clear()
        for namespace, pods in over_quota.items():
            metrics.OVER_QUOTA.labels(namespace).set(pods)
        metrics.UNREADABLE.labels("node").set(len(self.ledger.unreadable_nodes()))
        metrics.UNREADABLE.labels("pod").set(len(self.ledger.unreadable_pods()))
        for resource, reflector in self._reflectors.items():
            metrics.WATCH_LAG.labels(resource).set(reflector.lag_seconds)

    def _observe_pod(self, pod: Pod) -> None:
        if "deletionTimestamp" in pod["metadata"] and not pod["spec"].get("nodeName"):
            # A finalizer can keep it for long, and it can never be bound now.
            self._forget_pod(pod["metadata"]["uid"])
        else:
            self.ledger.observe_pod(pod)
            self.view.observe_pod(pod)
            self._saver.observe_pod(pod)
            self._grower.observe_pod(pod)
            self.mover.observe_pod(pod)
            self.extender.nominator.observe_pod(pod)

    def _forget_pod(self, uid: str) -> None:
        self._waiting.remove(uid)
        self._saver.forget_pod(uid)
        self._grower.forget_pod(uid)
        self.ledger.forget_pod(uid)
        self.mover.forget_pod(uid)
        self.extender.nominator.forget_pod(uid)

    async def _take_over(self) -> None:
        """Voids earlier leaders' Bindings in flight, then lists again, to see all that landed and today's caps."""
        self.ledger.release_unsent()
        await void_older_bindings(self._kube, self.ledger.settings, self._install)
        await asyncio.gather(self._reflectors["pods"].relist(), self._reflectors["resourcequotas"].relist())
        await self.mover.take_over()

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRY_SECONDS)
            now = time.monotonic()
            self._preemptor.keep_claims()
            self.ledger.release_unsent(now)
            self.extender.forget_stale(now)

"""The calls to the API server that moves need besides their record: reading pods, evictions and Events."""

import logging
import time
from collections.abc import Sequence

from allocator import metrics
from allocator.moving.checks import Facts
from allocator.preemption.eviction import Evictor
from allocator.query.volumes import shared_claims
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.move_plan import GoalKind, MovePlan, PlannedMove, PodRef
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import mapping
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import UNFINISHED, object_path, pod_path

log = logging.getLogger(__name__)

_PURPOSES = {
    GoalKind.POD: "to make room for a waiting pod",
    GoalKind.NODE: "to empty that node",
    GoalKind.CARD: "to empty its card",
}


class MoveCalls:
    def __init__(self, kube: Kube, ledger: Ledger, plan: MovePlan) -> None:
        self._kube, self._ledger, self._plan = kube, ledger, plan
        self._evictor = Evictor(kube, ledger.settings.scheduler_name)
        # By UID: the pods whose anti-affinity, which never changes, can keep a replacement off a node.
        self._repelling: dict[str, Pod] = {}

    async def facts(self, around: Sequence[PodRef], *, budgets: bool = False) -> Facts:
        """Reads the namespaces of these pods afresh, and every pod with anti-affinity."""
        nodes = (node for node in self._ledger.nodes.values() if node.anti_affinity)
        repelling = {pod.uid: pod.namespace for node in nodes for pod in node.tenants.values() if pod.anti_affinity}
        unread = {namespace for uid, namespace in repelling.items() if namespace and uid not in self._repelling}
        namespaces, pods, revisions = {pod.namespace for pod in around}, {}, {}
        allowed = await self._evictor.budgets() if budgets else []
        for namespace in namespaces:
            for each in await self._kube.list_all(object_path("apps/v1", "statefulsets", namespace=namespace)):
                if revision := mapping(each, "status").get("updateRevision"):
                    revisions[each["metadata"]["uid"]] = revision
        for namespace in [*(unread - namespaces), *namespaces]:
            async for page in self._kube.pages(pod_path(namespace), UNFINISHED):
                for pod in page["items"]:
                    pod["metadata"].pop("managedFields", None)
                    if (uid := pod["metadata"]["uid"]) in repelling:
                        self._repelling[uid] = pod
                    if namespace in namespaces:
                        pods[uid] = pod
        others = {uid: pod for uid, pod in self._repelling.items() if pod["metadata"]["namespace"] not in namespaces}
        claims = await shared_claims(self._kube, (pods[each.uid] for each in around if each.uid in pods))
        return Facts(others | pods, allowed, time.time(), revisions, claims)

    async def rehearse(self, pod: PodInfo) -> str:
        """Tries the eviction as a dry run. Returns what refused it, or nothing."""
        return await self._evictor.refusal(pod, dry_run=True)

    async def evict(self, pod: PodInfo, move: PlannedMove) -> str:
        """Returns what refused the eviction, or nothing."""
        if refusal := await self._evictor.refusal(pod, dry_run=False):
            return refusal
        metrics.MOVED.inc()
        log.info("evicted a pod to move it", extra={"pod": pod.key, "node": pod.node, "plan": self._plan.id})
        why = f"{_PURPOSES[self._plan.goal.kind]} (plan {self._plan.id})"
        await self.tell(pod, "Moving", f"Evicted from {move.source} {why}; room is booked on {move.destination}")
        return ""

    async def tell(self, pod: PodInfo, reason: str, message: str, *, warning: bool = False) -> None:
        await self._evictor.tell(pod, reason, message, warning=warning)

"""Gives a container the cards in its pod's record at Allocate, and checks them again at each PreStartContainer."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection

from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.core.inventory import Inventory
from gpuslice.core.settings.plugin import PluginSettings
from gpuslice.deviceplugin.allocate import verify
from gpuslice.deviceplugin.allocate.verify import Refusal
from gpuslice.deviceplugin.delivery import container_edits
from gpuslice.deviceplugin.delivery.methods import Undeliverable
from gpuslice.deviceplugin.delivery.node import Delivery
from gpuslice.deviceplugin.enforcement.enforcer import Enforcer
from gpuslice.deviceplugin.enforcement.limits import without_limits
from gpuslice.deviceplugin.kubelet import pod_lookup
from gpuslice.deviceplugin.kubelet.checkpoint import Entry
from gpuslice.deviceplugin.kubelet.client import Kubelet, KubeletError
from gpuslice.deviceplugin.kubelet.pod_lookup import PendingContainer
from gpuslice.deviceplugin.pods import CREATE_AGAIN, NodePods, Pod
from gpuslice.deviceplugin.proto.deviceplugin_pb2 import ContainerEdits
from gpuslice.kube.errors import KubeError

log = logging.getLogger(__name__)

# How long Allocate looks for its pod. kubelet admits no other meanwhile, but a refusal fails the pod for good.
PATIENCE_SECONDS = 20.0
# In the edits: the pod's UID and the container that they were made for.
_MADE_FOR = names.PREFIX + "made-for"


class UnknownSlot(Refusal):
    pass


class AllocateHandler:
    """Answers kubelet's calls for a container. Without `delivery`, it asks NVIDIA's toolkit for every card."""

    def __init__(
        self,
        kubelet: Kubelet,
        pods: NodePods,
        inventory: Callable[[], Awaitable[Inventory]],
        settings: PluginSettings,
        patience_seconds: float = PATIENCE_SECONDS,
        delivery: Delivery | None = None,
        enforcer: Enforcer | None = None,
    ) -> None:
        self._delivery = delivery
        self._enforcer = enforcer
        self._kubelet = kubelet
        self._pods = pods
        self._inventory = inventory
        self._settings = settings
        self._patience_seconds = patience_seconds

    async def allocate(self) -> ContainerEdits:
        inventory = await self._inventory()
        (pod, container), admitted = await self._identify(pod_lookup.candidates)
        grants = verify.recorded_grants(pod, container)
        verify.check_room(pod, admitted, inventory)
        log.info(
            "passing cards", extra={"pod": str(pod), "container": container, "cards": [g._asdict() for g in grants]}
        )
        try:
            if self._delivery:
                edits = await self._delivery.edits(grants, pod.runtime_class)
            else:
                edits = container_edits.edits_for(grants, self._settings)
        except Undeliverable as error:
            raise Refusal(f"{error}; then {CREATE_AGAIN}", pod) from None
        if self._enforcer:
            await self._enforcer.inject(edits, pod, container, grants)
        edits.annotations[_MADE_FOR] = f"{pod.uid}/{container}"
        return edits

    async def allocate_whole_gpu(self) -> ContainerEdits:
        """Answers for nvidia.com/gpu, which gives nothing. A container gets its cards for its slot, so it needs one."""
        (pod, container), _ = await self._identify(pod_lookup.whole_gpu_candidates)
        if container not in pod.gpu_containers:
            raise Refusal(
                f"it asks for {names.WHOLE_GPU} and gpuslice did not place it, so no card is set aside for it; "
                f"remove spec.schedulerName, check `gpuslice doctor`, then {CREATE_AGAIN}",
                pod,
            )
        return ContainerEdits()

    async def before_start(self, slots: Collection[str]) -> None:
        """Checks that the container holding `slots` gets its recorded cards. kubelet retries after a refusal."""
        # A pod's init containers pass their slots on to later containers, so there can be several.
        entries = [entry for entry in self._kubelet.checkpoint().ours if not set(entry.device_ids).isdisjoint(slots)]
        if not entries:
            raise UnknownSlot(
                "kubelet's device checkpoint does not say which container is starting; kubelet will retry"
            )
        inventory = await self._inventory()
        present = {card.uuid for card in inventory.cards} | {card.uuid for card in inventory.skipped}
        for pod, entry in await self._with_pods(entries):
            edits = without_limits(ContainerEdits.FromString(entry.reply))
            if not _is_for(edits, entry, pod):
                raise Refusal(f"container {entry.container} would not get what its record says; {CREATE_AGAIN}", pod)
            if missing := [uuid for uuid in container_edits.cards_in(edits) if uuid not in present]:
                raise Refusal(f"NVML does not list card {missing[0]}; if it is gone for good, {CREATE_AGAIN}", pod)
            try:
                if self._delivery:
                    await self._delivery.check(edits, pod.runtime_class if pod else None)
                if self._enforcer:
                    await self._enforcer.before_start((entry.pod_uid, entry.container), edits)
            except GpusliceError as error:
                raise Refusal(str(error), pod) from None

    async def _with_pods(self, entries: list[Entry]) -> list[tuple[Pod | None, Entry]]:
        """Pairs checkpoint entries with their pods, and drops deleted pods. Keeps all while the API server is down."""
        pods = self._pods.watched
        if not all(entry.pod_uid in pods for entry in entries):
            try:
                pods = await self._pods.list_now()
            except KubeError:
                return [(pods.get(entry.pod_uid), entry) for entry in entries]
        if not any(entry.pod_uid in pods for entry in entries):
            raise Refusal("the pod has been deleted")
        return [(pods[entry.pod_uid], entry) for entry in entries if entry.pod_uid in pods]

    async def _identify(self, candidates: pod_lookup.Lookup) -> tuple[PendingContainer, list[Pod]]:
        """Returns the container that kubelet is admitting, and the pods that already have slots."""
        deadline = time.monotonic() + self._patience_seconds
        pause = 0.02
        while True:
            overdue = time.monotonic() > deadline
            try:
                listed, checkpoint = await self._kubelet.listed_pods(), self._kubelet.checkpoint()
            except KubeletError as error:
                # PodResources limits its callers' rate, and opens a moment after kubelet starts.
                problem = str(error)
            else:
                pods, outage = await self._current_pods()
                found = candidates(pods, listed, checkpoint)
                if overdue and len(found) > 1:
                    # Rejected pods show as Failed by now. kubelet may be listing an earlier pod of the same name.
                    found = [c for c in found if not self._pods.has_a_predecessor(c.pod)] or found
                if len(found) == 1:
                    served = pod_lookup.containers_with_slots(pods, listed, checkpoint)
                    return found[0], [pod for pod in pods if served[pod.uid]]
                if not found and not outage:
                    raise Refusal("no pod on this node awaits a card; it has been deleted, or it is a static pod")
                problem = outage or f"it could be for any of {', '.join(str(c.pod) for c in found[:5])}"
            if overdue:
                raise Refusal(f"cannot tell which pod kubelet is admitting: {problem}; {CREATE_AGAIN}")
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)

    async def _current_pods(self) -> tuple[list[Pod], str]:
        """Lists the node's pods, or returns the cached ones and the error. `before_start` catches a stale choice."""
        try:
            return list((await self._pods.list_now()).values()), ""
        except KubeError as error:
            return list(self._pods.watched.values()), str(error)


def _is_for(edits: ContainerEdits, entry: Entry, pod: Pod | None) -> bool:
    """Whether kubelet saved the edits for the right container. Without the pod, their annotation decides."""
    if pod is not None:
        return container_edits.gives(edits, verify.recorded_grants(pod, entry.container))
    holder = f"{entry.pod_uid}/{entry.container}"
    # Edits from before the annotation existed name no container.
    return edits.annotations.get(_MADE_FOR, holder) == holder

"""Lists `nvidia.com/gpu` beside the slots. Cluster Autoscaler counts a GPU node without it as unready."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from gpuslice.core.names import WHOLE_GPU
from gpuslice.deviceplugin.allocate.handler import AllocateHandler
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint
from gpuslice.deviceplugin.kubelet.client import Kubelet
from gpuslice.deviceplugin.kubelet.listing import Lister, lister
from gpuslice.deviceplugin.pods import Pod
from gpuslice.deviceplugin.service import PluginService

log = logging.getLogger(__name__)


class WholeGpuListing:
    """Registers the name while no other plugin has it. Unless `wanted`, it only recognises what an earlier run left."""

    def __init__(
        self,
        kubelet: Kubelet,
        gate: AllocateHandler,
        on_registration: Callable[[], None],
        on_refusal: Callable[[Pod, str], None],
        *,
        wanted: bool,
    ) -> None:
        self._wanted = wanted
        self._on_registration = on_registration
        self._service = PluginService(kubelet, gate, self._registered, on_refusal, WHOLE_GPU)
        # Exists while the name is ours. A folder, because a starting kubelet may delete every file there.
        self._mark = kubelet.plugin_directory / "listed-by-gpuslice"
        self._lists = False
        self._start_over = asyncio.Event()

    @property
    def pending(self) -> bool:
        """Whether kubelet would now fail a pod that names the resource, for want of our registration."""
        return self._lists and not self._service.registered

    def review(self, checkpoint: Checkpoint, finished_pods: Collection[str], slots: int, *, has_cards: bool) -> None:
        """Takes the name up once there is a card to offer, and leaves it to a plugin that has registered it since."""
        holder = lister(checkpoint, finished_pods, last_was_us=self._mark.is_dir())
        lists = self._wanted and (holder is Lister.US or (holder is Lister.NOBODY and has_cards))
        # A folder that cannot be written is reported when the plugin fails to listen there.
        with suppress(OSError):
            if lists:
                self._mark.mkdir(exist_ok=True)
            elif holder is Lister.ANOTHER or WHOLE_GPU not in checkpoint.registered:
                self._mark.rmdir()
        if lists:
            self._service.offer_at_least(slots)
        if lists != self._lists:
            log.info("listing %s" if lists else "another device plugin has registered %s", WHOLE_GPU)
            self._lists = lists
            # A connection that another plugin has replaced stays open: kubelet would take its end for that plugin's.
            if lists or not self._service.registered:
                self._start_over.set()

    def without_ours(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint without the name, if it is ours. With no device under it, it would pass for another's."""
        if lister(checkpoint, (), last_was_us=self._mark.is_dir()) is not Lister.US:
            return checkpoint
        return replace(checkpoint, registered={k: ids for k, ids in checkpoint.registered.items() if k != WHOLE_GPU})

    async def run(self) -> None:
        while True:
            self._start_over.clear()
            async with asyncio.TaskGroup() as tasks:
                serving = tasks.create_task(self._service.run()) if self._lists else None
                await self._start_over.wait()
                if serving:
                    serving.cancel()

    def _registered(self) -> None:
        if not self._lists:
            self._start_over.set()
        self._on_registration()

"""Serves kubelet's device plugin API over gRPC, and registers again whenever kubelet restarts."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc

from gpuslice.core.errors import GpusliceError
from gpuslice.core.names import SLOT
from gpuslice.deviceplugin import metrics
from gpuslice.deviceplugin.allocate.handler import AllocateHandler, UnknownSlot
from gpuslice.deviceplugin.allocate.verify import Refusal
from gpuslice.deviceplugin.kubelet.client import Kubelet, KubeletError
from gpuslice.deviceplugin.kubelet.listing import ID_PREFIX
from gpuslice.deviceplugin.kubelet.slots import preferred_slots
from gpuslice.deviceplugin.pods import Pod
from gpuslice.deviceplugin.proto import deviceplugin_pb2 as wire

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# A kubelet that starts admits its pods again within moments, and fails those whose plugin it has not heard from.
_LOOK_FOR_KUBELET_SECONDS = 0.01
_CONNECT_SECONDS = 15.0


class PluginService:
    """Serves one resource: the slots, or nvidia.com/gpu."""

    def __init__(
        self,
        kubelet: Kubelet,
        gate: AllocateHandler,
        on_registration: Callable[[], None],
        on_refusal: Callable[[Pod, str], None],
        resource: str = SLOT,
    ) -> None:
        self._resource = resource
        is_slot = resource == SLOT
        self._socket_prefix, self._id_prefix = ("gpuslice-", "") if is_slot else ("gpuslice_", ID_PREFIX)
        self._edits = gate.allocate if is_slot else gate.allocate_whole_gpu
        # With a check before each start, kubelet could not restart a container from before the name was listed.
        self._offered = wire.Options(pre_start_required=is_slot, get_preferred_allocation_available=True)
        self._kubelet = kubelet
        self._gate = gate
        self._on_registration = on_registration
        self._on_refusal = on_refusal
        self._slots = 0
        self._send_slots = asyncio.Event()
        self._connected = asyncio.Event()
        self._disconnected = asyncio.Event()

    @property
    def registered(self) -> bool:
        return self._connected.is_set()

    def offer_at_least(self, slots: int) -> None:
        if slots > self._slots:
            self._slots = slots
            self._send_slots.set()

    async def run(self) -> None:
        for left_by_a_crash in self._kubelet.plugin_directory.glob(f"{self._socket_prefix}*.sock"):
            left_by_a_crash.unlink(missing_ok=True)
        while True:
            if not await self._kubelet.takes_registrations():
                log.warning("waiting for kubelet to listen in %s", self._kubelet.plugin_directory)
                while not await self._kubelet.takes_registrations():
                    await asyncio.sleep(_LOOK_FOR_KUBELET_SECONDS)
            try:
                await self._serve_one_kubelet()
            except (KubeletError, TimeoutError) as error:
                log.warning("could not register: %s; retrying", str(error) or "kubelet did not connect")
                await asyncio.sleep(0.2)

    async def _serve_one_kubelet(self) -> None:
        """Registers on a new socket, as a starting kubelet deletes the old ones, and serves until it disconnects."""
        # A unique name, because gRPC may unlink a closed server's socket much later.
        socket = self._kubelet.plugin_directory / f"{self._socket_prefix}{secrets.token_hex(4)}.sock"
        server = grpc.aio.server(handlers=[self._handlers()])
        try:
            server.add_insecure_port(f"unix://{socket}")
        except RuntimeError:
            raise GpusliceError(f"cannot listen at {socket}; mount the folder writable and run as root") from None
        self._disconnected.clear()
        await server.start()
        try:
            await self._kubelet.register(socket.name, self._offered, self._resource)
            await asyncio.wait_for(self._connected.wait(), _CONNECT_SECONDS)
            log.info("registered with kubelet", extra={"resource": self._resource})
            await self._disconnected.wait()
            log.warning("kubelet closed its connection")
        finally:
            await server.stop(None)
            socket.unlink(missing_ok=True)

    def _handlers(self) -> grpc.GenericRpcHandler:
        def handler(method: Any, request: Any, kind: Any = grpc.unary_unary_rpc_method_handler) -> Any:
            return kind(method, request.FromString, lambda reply: reply.SerializeToString())

        methods = {
            "GetDevicePluginOptions": handler(self._options, wire.Empty),
            "ListAndWatch": handler(self._list_and_watch, wire.Empty, grpc.unary_stream_rpc_method_handler),
            "GetPreferredAllocation": handler(self._prefer, wire.PreferenceRequest),
            "Allocate": handler(self._allocate, wire.AllocateRequest),
            "PreStartContainer": handler(self._before_start, wire.DeviceIds),
        }
        return grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)

    async def _options(self, request: wire.Empty, context: Context) -> wire.Options:
        return self._offered

    async def _list_and_watch(self, request: wire.Empty, context: Context) -> None:
        """Streams the slots to kubelet, always as healthy. The allocator reads a card's health from the inventory."""
        try:
            while True:
                self._send_slots.clear()
                devices = (wire.Device(id=f"{self._id_prefix}{slot}", health="Healthy") for slot in range(self._slots))
                await context.write(wire.DeviceList(devices=devices))
                self._set_registered(True)
                await self._send_slots.wait()
        finally:
            self._set_registered(False)
            self._disconnected.set()

    def _set_registered(self, registered: bool) -> None:
        (self._connected.set if registered else self._connected.clear)()
        self._on_registration()

    async def _prefer(self, request: wire.PreferenceRequest, context: Context) -> wire.PreferenceReply:
        try:
            checkpoint = self._kubelet.checkpoint()
        except GpusliceError:
            # Allocate comes next, and reports it.
            return wire.PreferenceReply()
        choices = (preferred_slots([*c.available], [*c.must_include], c.size, checkpoint) for c in request.containers)
        return wire.PreferenceReply(containers=(wire.DeviceIds(ids=ids) for ids in choices))

    async def _allocate(self, request: wire.AllocateRequest, context: Context) -> wire.AllocateReply:
        async with self._answering("allocate", context):
            if len(request.containers) != 1:
                raise Refusal(f"kubelet asked for {len(request.containers)} containers in one call; upgrade gpuslice")
            return wire.AllocateReply(containers=[await self._edits()])

    async def _before_start(self, request: wire.DeviceIds, context: Context) -> wire.Empty:
        async with self._answering("prestart", context):
            try:
                await self._gate.before_start(request.ids)
            except UnknownSlot:
                # kubelet writes its checkpoint anew whenever it is sent the slots.
                self._send_slots.set()
                raise
            return wire.Empty()

    @asynccontextmanager
    async def _answering(self, call: str, context: Context) -> AsyncIterator[None]:
        try:
            yield
        except GpusliceError as error:
            metrics.CALLS.labels(call, "refused").inc()
            log.warning("%s", error, extra={"call": call})
            if isinstance(error, Refusal) and error.pod and call == "allocate":
                self._on_refusal(error.pod, str(error))
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        metrics.CALLS.labels(call, "ok").inc()

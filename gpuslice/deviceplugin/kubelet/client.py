"""Calls kubelet's Registration and PodResources APIs."""

import asyncio
from pathlib import Path

import grpc

from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint, read_checkpoint
from gpuslice.deviceplugin.kubelet.pod_lookup import Listed
from gpuslice.deviceplugin.proto import deviceplugin_pb2, podresources_pb2

# Without this, a new channel would inherit the reconnection delay of one to a kubelet that has since restarted.
_CHANNEL_OPTIONS = (("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost"))
_CALL_SECONDS = 10.0


class KubeletError(GpusliceError):
    pass


class Kubelet:
    def __init__(self, directory: Path) -> None:
        self.plugin_directory = directory.absolute() / "device-plugins"
        self._registration_socket = self.plugin_directory / "kubelet.sock"
        self._pod_resources_socket = directory.absolute() / "pod-resources" / "kubelet.sock"

    def check_directories(self) -> None:
        for directory in (self.plugin_directory, self._pod_resources_socket.parent):
            if not directory.is_dir():
                raise KubeletError(f"{directory} is no directory; mount kubelet's there, or correct --kubelet-dir")

    def checkpoint(self) -> Checkpoint:
        return read_checkpoint(self.plugin_directory)

    async def takes_registrations(self) -> bool:
        try:
            _, writer = await asyncio.open_unix_connection(self._registration_socket)
        except OSError:
            return False
        writer.close()
        return True

    async def register(self, endpoint: str, options: deviceplugin_pb2.Options, resource: str = names.SLOT) -> None:
        request = deviceplugin_pb2.RegisterRequest(
            version="v1beta1", endpoint=endpoint, resource_name=resource, options=options
        )
        await _call(self._registration_socket, "/v1beta1.Registration/Register", request.SerializeToString())

    async def listed_pods(self) -> Listed:
        request = podresources_pb2.ListRequest().SerializeToString()
        reply = await _call(self._pod_resources_socket, "/v1.PodResourcesLister/List", request)
        return {
            (pod.namespace, pod.name): [
                container.name
                for container in pod.containers
                if any(devices.resource_name == names.SLOT for devices in container.devices)
            ]
            for pod in podresources_pb2.PodList.FromString(reply).pods
        }


async def _call(socket: Path, method: str, request: bytes) -> bytes:
    try:
        async with grpc.aio.insecure_channel(f"unix://{socket}", _CHANNEL_OPTIONS) as channel:
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
            return await call(request, timeout=_CALL_SECONDS)
    except grpc.aio.AioRpcError as error:
        raise KubeletError(f"kubelet did not answer {method} at {socket}: {error.details()}") from None

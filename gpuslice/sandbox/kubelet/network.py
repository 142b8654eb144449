"""Joins the node's network to the control plane on the host's loopback, with no device or route on the host.

A socket stays in the namespace where it was made, so one process can relay between the two.
"""

import asyncio
import ctypes
import json
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

from gpuslice.sandbox.background import Background

NODE_IP = "10.87.0.1"
POD_RANGE = "10.88.0.0/16"

Address: TypeAlias = tuple[str, int]
Stream: TypeAlias = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_EGRESS_SOCKET = "egress.sock"
_CLONE_NEWNET = 0x40000000
_CONNECT_SECONDS = 10


def api_server_flags(directory: Path) -> list[str]:
    """Sends the API server's calls to kubelet and to Services through the node, the way Konnectivity does."""
    proxy = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": str(directory / _EGRESS_SOCKET)}}}
    configuration = {
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": proxy}],
    }
    file = directory / "egress.json"
    file.write_text(json.dumps(configuration))
    return [
        f"--egress-selector-config-file={file}",
        # No kube-proxy runs, so the API server picks a Service's pod itself.
        "--enable-aggregator-routing",
        "--kubelet-preferred-address-types=InternalIP",
    ]


class Network:
    """Relays TCP between the node's network namespace and the API server, in both directions."""

    def __init__(self, init_pid: int) -> None:
        # Only this thread ever leaves the host's namespace.
        self._inside = ThreadPoolExecutor(1, "node-network", _enter, (f"/proc/{init_pid}/ns/net",))
        self._background = Background()
        self._servers: list[asyncio.Server] = []

    def open(self, directory: Path, api_server: Address, api_addresses_in_node: Sequence[Address]) -> None:
        for address in api_addresses_in_node:
            self.forward(address, api_server)
        egress = asyncio.start_unix_server(self._to_node, directory / _EGRESS_SOCKET)
        self._servers.append(self._background.call(egress))

    def forward(self, in_node: Address, on_host: Address) -> None:
        """Makes an address in the node lead to one on the host."""

        async def to_host(*caller: *Stream) -> None:
            try:
                await _relay(caller, await asyncio.open_connection(*on_host))
            except (OSError, asyncio.CancelledError):
                caller[1].close()

        listener = self._inside.submit(socket.create_server, in_node).result()
        self._servers.append(self._background.call(asyncio.start_server(to_host, sock=listener)))

    def close(self) -> None:
        async def stop_listening() -> None:
            for server in self._servers:
                server.close()

        self._background.call(stop_listening())
        self._background.close()
        self._inside.shutdown()

    def new_socket(self) -> socket.socket:
        """Returns a TCP socket in the node's network namespace."""
        return self._inside.submit(socket.socket).result()

    async def _to_node(self, *caller: *Stream) -> None:
        reader, writer = caller
        with self.new_socket() as inside:
            try:
                host, _, port = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().rpartition(":")
                inside.setblocking(False)
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await asyncio.get_running_loop().sock_connect(inside, (host, int(port)))
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await _relay(caller, await asyncio.open_connection(sock=inside.dup()))
            except (OSError, EOFError):
                writer.write(b"HTTP/1.1 502 Nothing answers there in the sandbox's node\r\n\r\n")
                writer.close()
            except asyncio.CancelledError:
                # Python 3.11 logs a cancelled connection handler as a failure.
                writer.close()


def _enter(namespace: str) -> None:
    # os.setns arrives with Python 3.12.
    with open(namespace) as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


async def _relay(one: Stream, other: Stream) -> None:
    async def copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        try:
            while data := await source.read(65536):
                target.write(data)
                await target.drain()
            target.write_eof()
        except OSError:
            target.close()

    with closing(one[1]), closing(other[1]):
        await asyncio.gather(copy(one[0], other[1]), copy(other[0], one[1]))

"""Lets `gpuslice sandbox stop|start` reach the sandbox that it runs in, over a Unix socket in the sandbox's folder."""

import asyncio
import os
import socket
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from gpuslice.core.errors import GpusliceError
from gpuslice.sandbox.cluster import Sandbox
from gpuslice.sandbox.waiting import SandboxError

FOLDER_VARIABLE = "GPUSLICE_SANDBOX"

_SOCKET = "control.sock"
_DONE = "done"


def take_orders(sandbox: Sandbox) -> None:
    """Serves `stop` and `start` on the sandbox's Unix socket."""
    actions = {b"stop\n": sandbox.stop_serve, b"start\n": sandbox.start_serve}
    one_at_a_time = asyncio.Lock()

    async def obey(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.CancelledError):
            if action := actions.get(await reader.readline()):
                try:
                    async with one_at_a_time:
                        await asyncio.to_thread(action)
                    writer.write(_DONE.encode())
                except GpusliceError as error:
                    writer.write(str(error).encode())

    sandbox.plane.background.call(asyncio.start_unix_server(obey, sandbox.plane.directory / _SOCKET))


def is_surrounding_sandbox(server: str) -> bool:
    """Whether this is the URL of the API server of the sandbox that this process runs in."""
    with suppress(OSError):
        return server in (_folder() / "kubeconfig").read_text(errors="replace") and (_folder() / _SOCKET).exists()
    return False


def _folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or Path(os.environ.get("KUBECONFIG") or "/").parent)


def give_order(order: Literal["stop", "start"]) -> None:
    """Sends `stop` or `start` to the surrounding sandbox, and waits until it is done."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(str(_folder() / _SOCKET))
        except OSError:
            raise SandboxError(
                "not inside a running sandbox; run this under `gpuslice sandbox run -- COMMAND`, "
                "or export the variables that `gpuslice sandbox run` prints"
            ) from None
        connection.sendall(f"{order}\n".encode())
        with connection.makefile(errors="replace") as replies:
            reply = replies.read()
    if reply != _DONE:
        raise SandboxError(reply or "the sandbox ended before it answered")

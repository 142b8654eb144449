"""Shared options and the API connection for the commands that inspect a cluster."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Annotated, TypeVar

import typer

from gpuslice.core.errors import GpusliceError, printable
from gpuslice.kube.client import Kube, connect
from gpuslice.kube.errors import Refused, Throttled

T = TypeVar("T")
# The part of the API server's 403 that says who lacks which permission.
_LACKS_PERMISSION = re.compile(r'User ".*?" cannot .*?(?: at the cluster scope| in the namespace "[^"]*")')


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", help="The output format.")]
Release = Annotated[
    str | None, typer.Option("--release", metavar="NAME", help="The Helm release, where a cluster has several.")
]
AsUser = Annotated[str | None, typer.Option("--as", metavar="USER", help="Impersonate this user, as kubectl does.")]
InstallNamespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", metavar="NAME", help="The namespace of the install. Default: look in all."),
]
# For the commands whose -n chooses pods.
InstallNamespaceInFull = Annotated[
    str | None,
    typer.Option(
        "--install-namespace",
        metavar="NAME",
        envvar="GPUSLICE_INSTALL_NAMESPACE",
        help="The namespace of the install, for a user who may not look for it.",
    ),
]


def on_cluster(
    kubeconfig: str | None,
    context: str | None,
    work: Callable[[Kube], Awaitable[T]],
    if_forbidden: str = "check --context and -n, or ask for that permission",
    as_user: str | None = None,
) -> T:
    """Runs `work` on a connection. `if_forbidden` is the advice for a user who lacks a permission that it needs."""

    async def connected() -> T:
        async with connect(kubeconfig, context, as_user) as kube:
            return await work(kube)

    try:
        return asyncio.run(connected())
    except GpusliceError as error:
        message = str(error)
        if isinstance(error, Refused) and (lack := missing_permission(error)):
            message = f"permission denied: {lack}; {if_forbidden}"
        # The API server's messages repeat what users wrote.
        raise GpusliceError("\n".join(map(printable, message.split("\n")))) from None


def missing_permission(refusal: Refused) -> str:
    """Who may not do what, or "" if the request was refused for another reason."""
    return found[0] if (found := _LACKS_PERMISSION.search(str(refusal))) else ""


async def unless_refused(request: Awaitable[T], default: T) -> T:
    """Returns the request's result, or `default` if the API server refuses it. A 429 is no refusal, and is raised."""
    try:
        return await request
    except Throttled:
        raise
    except Refused:
        return default

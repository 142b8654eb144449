"""`gpuslice plan`: says what fits, what a node more would give, and whether one can be drained."""

import time
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.inspection.invocation import AsUser, Format, Output, Release, on_cluster
from gpuslice.cli.inspection.terminal import print_json
from gpuslice.cli.manifest_files import Manifest, read_manifests
from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.cli.plan.display import show
from gpuslice.cli.plan.nodes import check_drained, imagined, parse_added
from gpuslice.cli.plan.reading import Cluster, read_cluster
from gpuslice.cli.plan.report import report_of
from gpuslice.core.documents import DocumentError
from gpuslice.core.errors import GpusliceError, printable
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube

_IF_FORBIDDEN = "a plan needs to list nodes and all pods, and to read the install's settings"


def plan(
    files: Annotated[
        list[Path] | None,
        typer.Option("--filename", "-f", metavar="FILE", help="Manifests to fit: a file, a folder, or -. Repeatable."),
    ] = None,
    add_node: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=COUNTxMIB",
            help="A node to imagine. A pool's or node's NAME copies it, and needs no cards. Add ,count=N for several.",
        ),
    ] = None,
    without_node: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A node to imagine drained.")] = None,
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="For objects that name none. Default: the context's."),
    ] = None,
    release: Release = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_user: AsUser = None,
) -> None:
    """Say what fits, what a new node gives, or whether one can be drained. Changes nothing. Exits with 1 for no."""
    asked, drained, manifests = parse_added(add_node or ()), without_node or [], _read(files or [])

    async def look(kube: Kube) -> Cluster:
        return await read_cluster(kube, release, manifests, namespace or kube.credentials.namespace)

    cluster = on_cluster(kubeconfig, context, look, _IF_FORBIDDEN, as_user)
    check_drained(drained, cluster.listing.ledger)
    report = report_of(cluster, [imagined(each, cluster.listing) for each in asked], drained, time.time())
    if output is Format.JSON:
        print_json(report)
    else:
        show(report, has_manifests=bool(files))
    raise typer.Exit(exit_status(report))


def exit_status(report: Json) -> int:
    """New pods can wait for a pool to grow. A drain that counts on it would take running ones down meanwhile."""
    return 0 if report["fits"] and (not report["drain"] or report["drain"]["possible"]) else 1


def _read(files: list[Path]) -> list[Manifest]:
    """An answer about only some of the files would mislead, so any that cannot be read is an error."""
    found = list(read_manifests(files)) if files else []
    if errors := [each for each in found if isinstance(each, DocumentError)]:
        raise GpusliceError("\n".join(printable(str(error)) for error in errors))
    return [each for each in found if isinstance(each, Manifest)]

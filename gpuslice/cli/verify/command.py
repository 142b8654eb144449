"""`gpuslice verify`: proves, by running a pod on each GPU node, that a container gets its card and no other."""

import asyncio
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from allocator.query.listing import load_ledger
from gpuslice.cli.inspection.installs import find_install, read_settings
from gpuslice.cli.inspection.invocation import Format, InstallNamespace, Output, Release, on_cluster
from gpuslice.cli.inspection.terminal import Page, print_json, styled
from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.cli.verify.nodes import enforced_on, needs_an_instance, nodes_to_verify, result_without_a_pod, trial_mib
from gpuslice.cli.verify.result import NodeResult
from gpuslice.cli.verify.trials import Trials
from gpuslice.core.errors import GpusliceError, counted
from gpuslice.core.names import VERIFY, Install
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError, Refused

_AT_ONCE = 20
_RIGHTS = (
    "verify needs to list nodes and pods and, in {namespace}, to create and delete pods and to read ConfigMaps, "
    "PodTemplates and events"
)
_MARKS = {"ok": "green", "failed": "bold red", "skipped": "yellow"}
_NEVER_CHECKED = ("each node's other cards", "graphics", "your own images")


def verify(
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="[NODE]...", help="Default: every GPU node.", show_default=False)
    ] = None,
    runtime_class: Annotated[
        str | None, typer.Option(metavar="NAME", help="For the pods. Default: admission.requiredRuntimeClass, or none.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, max=86400, metavar="SECONDS", help="For each node's pod.")] = 120,
    namespace: InstallNamespace = None,
    release: Release = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run a small pod on each GPU node, and prove that it has its card and no other, and is held to its share.

    Exits with 1 if a node failed, otherwise with 2 if one could not be checked, otherwise with 0.
    """
    page = Page()

    def show(node: str, result: NodeResult) -> None:
        if output is Format.TEXT:
            page.paragraph(f"{node}: {result.detail}", styled(result.outcome.ljust(9), _MARKS[result.outcome]))
            for lead, text in (("Fix: ", result.fix), ("Not checked: ", "; ".join(result.not_checked))):
                if text:
                    page.paragraph(text, styled(" " * 9 + lead, "bold"))

    async def run(kube: Kube) -> dict[str, NodeResult]:
        install = await find_install(kube, release, namespace)
        verifying = asyncio.create_task(_verify(kube, install, nodes or (), runtime_class, timeout, show))
        # Cancelling the task, unlike exiting, lets it delete its pods.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, verifying.cancel, number)
        try:
            return await verifying
        except asyncio.CancelledError as stopped:
            raise typer.Exit(128 + (stopped.args or [signal.SIGINT])[0]) from None
        except Refused as error:
            if error.status != 403:
                raise
            raise GpusliceError(f"{error}; {_RIGHTS.format(namespace=install.namespace)}") from None

    results = on_cluster(kubeconfig, context, run)
    outcomes = [result.outcome for result in results.values()]
    if output is Format.JSON:
        print_json({"nodes": [_as_json(*each) for each in results.items()], "notChecked": _NEVER_CHECKED})
    else:
        counts = ", ".join(f"{outcomes.count(kind)} {kind}" for kind in _MARKS if kind in outcomes)
        page.line()
        page.paragraph(f"{counted(len(outcomes), 'node')}: {counts}. Not checked: {'; '.join(_NEVER_CHECKED)}.")
    raise typer.Exit(1 if "failed" in outcomes else 2 if "skipped" in outcomes else 0)


async def _verify(
    kube: Kube,
    install: Install,
    named: Sequence[str],
    runtime_class: str | None,
    timeout: int,
    show: Callable[[str, NodeResult], None],
) -> dict[str, NodeResult]:
    settings = await read_settings(kube, install)
    ledger, _ = await load_ledger(kube, settings)
    nodes = nodes_to_verify(ledger, named)
    trials = await Trials.prepare(kube, install, settings, runtime_class, timeout)
    turns = asyncio.Semaphore(_AT_ONCE)

    async def one(node: str) -> NodeResult:
        room, info = ledger.rooms[node], ledger.nodes[node].info
        enforces = enforced_on(info)
        async with turns:
            try:
                if (result := result_without_a_pod(info, room)) is None:
                    mib = trial_mib(room, enforces)
                    result = await trials.run(node, mib, enforces, mig=needs_an_instance(room, mib))
            except KubeError as error:
                result = NodeResult("skipped", str(error), "Verify it again.")
        show(node, result)
        return result

    try:
        return dict(zip(nodes, await asyncio.gather(*map(one, nodes)), strict=True))
    finally:
        try:
            await trials.clean_up()
        except KubeError as error:
            fix = f"run `kubectl delete pods -n {install.namespace} -l {VERIFY}` if any was created"
            print(f"gpuslice: cannot delete this run's pods: {error}; {fix}", file=sys.stderr)


def _as_json(node: str, result: NodeResult) -> Json:
    fields = {"outcome": result.outcome, "card": result.card, "detail": result.detail, "fix": result.fix}
    return {"name": node, **fields, "notChecked": result.not_checked}

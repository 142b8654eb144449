"""`gpuslice top cards|pods|namespaces`: shows what is granted against what is used."""

from typing import Annotated

import typer

from gpuslice.cli.inspection.cards import visible_waiting
from gpuslice.cli.inspection.invocation import AsUser, Format, InstallNamespaceInFull, Output, Release, on_cluster
from gpuslice.cli.inspection.terminal import Page, print_json
from gpuslice.cli.inspection.usage import read_usage
from gpuslice.cli.inspection.visible import VisibleCluster, read_visible
from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.cli.top.display import show_cards, show_namespaces, show_pods
from gpuslice.cli.top.reports import card_reports, namespace_reports, pod_reports, unaccounted_pods, unreadable_nodes
from gpuslice.core import names
from gpuslice.core.errors import GpusliceError, counted, quoted
from gpuslice.core.rawjson import Json
from gpuslice.core.usage import UsageReport
from gpuslice.kube.client import Kube

_REPORTS = {"cards": card_reports, "pods": pod_reports, "namespaces": namespace_reports}
# As kubectl takes them.
_SHORT_NAMES = {"card": "cards", "pod": "pods", "po": "pods", "namespace": "namespaces", "ns": "namespaces"}
_UNMEASURED = "Use is unknown where the device plugin has not measured it: a pod that is starting, or MIG compute."


def top(
    kind: Annotated[
        str,
        typer.Argument(
            metavar="cards|pods|namespaces",
            help="Pods come with their peak, idle time and a suggested request, and namespaces with their quotas.",
            show_default=False,
        ),
    ],
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Only this pod or namespace, or this node's cards.")
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="Default: the context's for pods, and otherwise all."),
    ] = None,
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A", help="Every namespace.")] = False,
    release: Release = None,
    install_namespace: InstallNamespaceInFull = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_user: AsUser = None,
) -> None:
    """Show what is granted against what is used. A tenant sees their own namespace."""
    kind = _SHORT_NAMES.get(kind, kind)
    if kind not in _REPORTS:
        raise GpusliceError(f"top cannot show {quoted(kind)}; write cards, pods or namespaces")
    if name and kind == "pods" and "/" in name:
        # As `status` and `top pods -A` print it.
        namespace, _, name = name.partition("/")
        all_namespaces = False
    elif name and kind == "namespaces":
        namespace, name, all_namespaces = name, None, False

    async def look(kube: Kube) -> tuple[Json, str | None]:
        shown = None if all_namespaces else namespace or (kube.credentials.namespace if kind == "pods" else None)
        cluster = await read_visible(kube, release, install_namespace, shown=shown, own=namespace)
        usage, why_unknown = await _usage(kube, cluster, of_cards=kind == "cards" and not cluster.limited)
        return top_report(kind, cluster, usage, why_unknown, name), cluster.namespace

    report, shown = on_cluster(kubeconfig, context, look, as_user=as_user)
    if output is Format.JSON:
        print_json(report)
    else:
        show_report(kind, report, shown)


def top_report(
    kind: str, cluster: VisibleCluster, usage: UsageReport, why_unknown: str | None, name: str | None = None
) -> Json:
    """`name` chooses a pod, or a node's cards."""
    rows, about = _REPORTS[kind](cluster, usage), cluster.about()
    if name and not (rows := [row for row in rows if row["node" if kind == "cards" else "name"] == name]):
        raise GpusliceError(_absent(kind, name, cluster.namespace))
    notes = about["notes"] + unaccounted_pods(cluster)
    if any(row[resource]["used"] is None for row in rows for resource in ("memoryMiB", "cores")):
        notes.append(why_unknown or _UNMEASURED)
    if kind == "cards":
        notes += ["A card's figures are those of the pods in this view."] if cluster.limited and rows else []
        notes += unreadable_nodes(cluster)
    if kind == "pods" and not name and (waiting := len(visible_waiting(cluster))):
        notes.append(f"Not listed: {counted(waiting, 'pod')} waiting for a share; `gpuslice status` says why.")
    if kind == "namespaces" and not cluster.has_quotas:
        notes.append("Quotas are unknown: you may not list ResourceQuotas.")
    return {**about, "notes": notes, kind: rows}


def _absent(kind: str, name: str, namespace: str | None) -> str:
    where = f" in namespace {quoted(namespace)}" if namespace else ""
    if kind == "pods":
        return f"no pod {quoted(name)}{where} holds a share; check the name and -n, or ask `gpuslice explain` why not"
    return f"no node {quoted(name)} has a card{where and ' with a share'}{where}; leave out the name to see them all"


def show_report(kind: str, report: Json, namespace: str | None) -> None:
    page, rows = Page(), report[kind]
    if not rows and namespace:
        page.line(f"No pod in namespace {namespace} holds a share.")
    elif not rows:
        page.line("No node offers a card." if kind == "cards" and not report["limited"] else "No pod holds a share.")
    elif kind == "cards":
        show_cards(page, rows, limited=report["limited"])
    elif kind == "pods":
        show_pods(page, rows, with_namespace=namespace is None)
    else:
        show_namespaces(page, rows)
    for note in report["notes"]:
        page.paragraph(note)


async def _usage(kube: Kube, cluster: VisibleCluster, *, of_cards: bool) -> tuple[UsageReport, str | None]:
    ledger = cluster.ledger
    if not ledger.settings.uses_own_plugin:
        plugin = ledger.settings.device_plugin
        return (
            UsageReport(),
            f"Use is unknown: only gpuslice's own device plugin reports it, and this one is {plugin}'s.",
        )
    gpu_nodes = [node.info for node in ledger.nodes.values() if node.info.cards]
    if gpu_nodes and all(names.SIMULATED in node.labels for node in gpu_nodes):
        return UsageReport(), "Use is unknown: simulated nodes run no container; start the sandbox with --kubelet."
    pods = [pod["metadata"]["uid"] for pod in sorted(cluster.holders, key=lambda pod: pod["spec"]["nodeName"])]
    cards = [card.uuid for _, node in sorted(ledger.nodes.items()) for card in node.info.cards] if of_cards else []
    return await read_usage(kube, cluster.install, pods=pods, cards=cards)

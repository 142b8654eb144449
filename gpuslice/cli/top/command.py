"""`gpuslice top cards|pods|namespaces`: shows what is granted against what is used."""

from typing import Annotated

import typer

from gpuslice.cli.inspection.invocation import Format, InstallNamespaceInFull, Output, Release, on_cluster
from gpuslice.cli.inspection.terminal import Page, print_json
from gpuslice.cli.inspection.usage import read_usage
from gpuslice.cli.inspection.visible import VisibleCluster, read_visible
from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.cli.top.display import show_cards, show_namespaces, show_pods
from gpuslice.cli.top.reports import card_reports, namespace_reports, pod_reports, unaccounted_pods, unreadable_nodes
from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.core.rawjson import Json
from gpuslice.core.usage import UsageReport
from gpuslice.kube.client import Kube

_REPORTS = {"cards": card_reports, "pods": pod_reports, "namespaces": namespace_reports}
# As kubectl takes them.
_SHORT_NAMES = {"card": "cards", "pod": "pods", "po": "pods", "namespace": "namespaces", "ns": "namespaces"}
_UNMEASURED = "Use is unknown where the device plugin has not measured it: a pod that is starting, or MIG compute."


def top(
    kind: Annotated[str, typer.Argument(metavar="cards|pods|namespaces", show_default=False)],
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
) -> None:
    """Show what is granted against what is used. A tenant sees their own namespace."""
    kind = _SHORT_NAMES.get(kind, kind)
    if kind not in _REPORTS:
        raise GpusliceError(f"top cannot show {quoted(kind)}; write cards, pods or namespaces")

    async def look(kube: Kube) -> tuple[Json, str | None]:
        shown = None if all_namespaces else namespace or (kube.credentials.namespace if kind == "pods" else None)
        cluster = await read_visible(kube, release, install_namespace, shown=shown, own=namespace)
        usage, why_unknown = await _usage(kube, cluster, of_cards=kind == "cards" and not cluster.limited)
        return top_report(kind, cluster, usage, why_unknown), cluster.namespace

    report, shown = on_cluster(kubeconfig, context, look)
    if output is Format.JSON:
        print_json(report)
    else:
        show_report(kind, report, shown)


def top_report(kind: str, cluster: VisibleCluster, usage: UsageReport, why_unknown: str | None) -> Json:
    rows, about = _REPORTS[kind](cluster, usage), cluster.about()
    notes = about["notes"] + unaccounted_pods(cluster)
    if any(row[resource]["used"] is None for row in rows for resource in ("memoryMiB", "cores")):
        notes.append(why_unknown or _UNMEASURED)
    if kind == "cards":
        notes += ["A card's figures are those of the pods in this view."] if cluster.limited and rows else []
        notes += unreadable_nodes(cluster)
    if kind == "namespaces" and not cluster.has_quotas:
        notes.append("Quotas are unknown: you may not list ResourceQuotas.")
    return {**about, "notes": notes, kind: rows}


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
    pods = [pod["metadata"]["uid"] for pod in sorted(cluster.holders, key=lambda pod: pod["spec"]["nodeName"])]
    cards = [card.uuid for _, node in sorted(ledger.nodes.items()) for card in node.info.cards] if of_cards else []
    return await read_usage(kube, cluster.install, pods=pods, cards=cards)

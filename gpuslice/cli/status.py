"""`gpuslice status`: shows every card with its pods, the pools, and the Pending GPU pods."""

from collections import Counter
from typing import Annotated

import typer
from rich.text import Text

from allocator.state.pools import nodes_by_pool
from gpuslice.cli.inspection.cards import visible_nodes, visible_waiting
from gpuslice.cli.inspection.invocation import AsUser, Format, InstallNamespaceInFull, Output, Release, on_cluster
from gpuslice.cli.inspection.terminal import Page, Piece, duration, print_json, seconds_since, styled
from gpuslice.cli.inspection.visible import VisibleCluster, read_visible, unless_forbidden
from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.core import names
from gpuslice.core.errors import counted, listed
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import UNFINISHED, pod_path

_MOST_WAITING_SHOWN = 50


def status(
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="List only this namespace's pods. The bars count all."),
    ] = None,
    release: Release = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    install_namespace: InstallNamespaceInFull = None,
    as_user: AsUser = None,
) -> None:
    """Show every card with its tenants, and the pods that wait. A tenant sees their own namespace."""

    async def look(kube: Kube) -> tuple[Json, str | None]:
        cluster = await read_visible(kube, release, install_namespace, shown=namespace, own=namespace)
        report = {**cluster.about(), "nodes": visible_nodes(cluster), "waiting": visible_waiting(cluster)}
        report["pools"] = await _pools(kube, cluster)
        return report, cluster.namespace

    report, shown = on_cluster(kubeconfig, context, look, as_user=as_user)
    if output is Format.JSON:
        print_json(report)
        return
    page = Page()
    for node in report["nodes"]:
        (_show_shares if report["limited"] else _show_node)(page, node)
        page.line()
    _show_pools(page, report["pools"])
    _show_waiting(page, report["waiting"])
    page.line(_totals(report, shown))
    for note in report["notes"]:
        page.paragraph(note)


async def _pools(kube: Kube, cluster: VisibleCluster) -> list[Json]:
    """Each pool's shape, nodes and placeholders. A count that the user may not read is None."""
    settings = cluster.ledger.settings
    if not settings.pools:
        return []
    nodes, selector = nodes_by_pool(cluster.ledger.nodes.values(), settings), {"labelSelector": names.PLACEHOLDER}
    pods = await unless_forbidden(kube.list_all(pod_path(cluster.install.namespace), selector | UNFINISHED))
    asked = Counter(pod["metadata"]["labels"][names.PLACEHOLDER] for pod in pods or ())
    return [
        {
            **pool.model_dump(by_alias=True, include={"name", "gpus", "model", "memory_mib", "max_nodes"}),
            "nodes": len(nodes[pool.name]) if cluster.has_nodes else None,
            "placeholders": None if pods is None else asked[pool.name],
        }
        for pool in settings.pools
    ]


def _show_pools(page: Page, pools: list[Json]) -> None:
    if not pools:
        return
    page.line(styled("Pools", "bold"))
    rows: list[list[Piece]] = [
        [
            pool["name"],
            ("up to " if pool["nodes"] is None else f"{pool['nodes']} of ") + counted(pool["maxNodes"], "node"),
            f"{pool['gpus']} x {pool['memoryMiB']} MiB",
            pool["model"],
            styled(f"{pool['placeholders']} asked for" if pool["placeholders"] else "", "yellow"),
        ]
        for pool in pools
    ]
    page.table(rows, "  ")
    page.line()


def _show_shares(page: Page, node: Json) -> None:
    """Shows the node to a user who may not know how full its cards are."""
    page.line(styled(node["name"], "bold"))
    for card in node["cards"]:
        known = [] if card["index"] is None else [str(card["index"]), f"{card['memoryMiB']} MiB", card["model"]]
        page.table([[*known, styled(card["uuid"], "dim")]], "  ")
        if card["healthy"] is False:
            page.paragraph(card["reason"] or "no reason is given", styled("     unhealthy: ", "red"))
        _show_tenants(page, card["tenants"])


def _show_node(page: Page, node: Json) -> None:
    enforces = [styled(f"  enforces {', '.join(node['enforces'])}", "dim")] if node["enforces"] else []
    page.line(styled(node["name"], "bold"), *enforces)
    if node["closed"]:
        page.paragraph(node["closed"], styled("  takes no new GPU pod: ", "red"))
    for warning in node["warnings"]:
        page.paragraph(warning, styled("  warning: ", "yellow"))
    lines = page.aligned([_card_row(page, card) for card in node["cards"]])
    for line, card in zip(lines, node["cards"], strict=True):
        page.line("  ", line)
        if not card["healthy"]:
            page.paragraph(card["reason"] or "no reason is given", styled("     unhealthy: ", "red"))
        if card["cordoned"]:
            cordon = f"it takes no new pod while it is in the node annotation {' or '.join(card['cordonedBy'])}"
            page.paragraph(cordon, styled("     cordoned: ", "yellow"))
        if card["outsideMiB"]:
            use = f"processes with no share use {card['outsideMiB']} MiB, which leaves {card['freeMiB']} MiB free"
            page.paragraph(use, styled("     outside use: ", "yellow"))
        _show_tenants(page, card["tenants"])
    for card in node["notOffered"]:
        index = "?" if card["index"] is None else str(card["index"])
        page.table([[index, *filter(None, [card["model"]]), styled(card["uuid"], "dim")]], "  ")
        page.paragraph(card["reason"], styled("     not offered: ", "yellow"))
        _show_tenants(page, card["tenants"])
    for lost in node["lost"]:
        loss = f"card {lost['uuid']}, held by {listed(lost['pods'])}, {lost['state']}. {lost['fix']}"
        page.paragraph(loss, styled("  lost: ", "red"))


def _card_row(page: Page, card: Json) -> list[Piece]:
    granted, size = card["grantedMiB"], card["memoryMiB"]
    limited = card["cordoned"] or card["outsideMiB"]
    colour = "red" if granted > size or not card["healthy"] else "yellow" if limited else "green"
    memory = f"{granted:>{len(str(size))}}/{size} MiB" + (", overbooked" if granted > size else "")
    cores = f"{card['grantedCores']:>3}/100 cores"
    return [
        str(card["index"]),
        page.bar(granted, size, colour),
        memory,
        cores,
        card["model"],
        styled(card["uuid"], "dim"),
    ]


def _show_tenants(page: Page, tenants: list[Json]) -> None:
    width = max((len(str(tenant["memoryMiB"])) for tenant in tenants), default=0)
    rows: list[list[Piece]] = [
        [
            f"{tenant['namespace']}/{tenant['name']}",
            f"{tenant['memoryMiB']:>{width}} MiB"
            + (f", {counted(tenant['cores'], 'core')}" if tenant["cores"] else ""),
            Text("terminating" if tenant["terminating"] else "", "dim"),
        ]
        for tenant in tenants
    ]
    page.table(rows, "     ")


def _show_waiting(page: Page, waiting: list[Json]) -> None:
    if not waiting:
        return
    page.line(styled("Waiting", "bold"), styled("  (`gpuslice explain NAMESPACE/POD` says more)", "dim"))
    shown = waiting[:_MOST_WAITING_SHOWN]
    leads = page.aligned([[f"{p['namespace']}/{p['name']}", duration(seconds_since(p["since"]))] for p in shown])
    for lead, pod in zip(leads, shown, strict=True):
        page.paragraph(pod["reason"], Text("  ") + lead)
    if len(waiting) > len(shown):
        page.line(f"  and {len(waiting) - len(shown)} more; -o json lists them all")
    page.line()


def _totals(report: Json, namespace: str | None) -> str:
    cards = [card for node in report["nodes"] for card in node["cards"]]
    waiting = f"{counted(len(report['waiting']), 'pod')} waiting" + (f" in {namespace}" if namespace else "")
    if report["limited"]:
        held = sum(tenant["memoryMiB"] for card in cards for tenant in card["tenants"])
        return f"{held} MiB granted on {counted(len(cards), 'card')}, {waiting}."
    if not cards and {pool["nodes"] for pool in report["pools"]} == {0}:
        return f"The pools have no node. {waiting}."
    if not cards:
        return f"No node offers a card; `gpuslice doctor` says why. {waiting}."
    granted, size = sum(card["grantedMiB"] for card in cards), sum(card["memoryMiB"] for card in cards)
    nodes = sum(bool(node["cards"]) for node in report["nodes"])
    share = f"{granted} of {size} MiB granted ({granted / max(1, size):.0%})"
    return f"{counted(len(cards), 'card')} on {counted(nodes, 'node')}, {share}, {waiting}."

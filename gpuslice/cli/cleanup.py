"""`gpuslice cleanup`: removes what an uninstall leaves on nodes, and any placeholder pods and plans of moves."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated

import typer

from gpuslice.cli.inspection.installs import all_installs, full_name, labels_of, read_settings
from gpuslice.cli.inspection.invocation import Format, Output, on_cluster
from gpuslice.cli.inspection.leftovers import (
    NOT_IN_ANY_DIALECT,
    Leftovers,
    Scope,
    gpu_plugin_resources,
    remove_leftovers,
)
from gpuslice.cli.inspection.terminal import Page, print_json, styled
from gpuslice.cli.inspection.visible import unless_forbidden
from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.core import names
from gpuslice.core.errors import GpusliceError, counted, listed, quoted
from gpuslice.core.names import Install
from gpuslice.core.objects import Node, Object
from gpuslice.core.rawjson import mapping
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError, NotFound
from gpuslice.kube.paths import NODES, PODS, node_path, object_path

_WRITES_AT_ONCE = 16


@dataclass(frozen=True)
class Request:
    nodes: list[str]
    dry_run: bool
    force: bool
    former_plugins: bool
    resources: list[str]
    namespace: str | None


@dataclass
class Removals:
    removed: dict[str, Leftovers] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Placeholders and keepers, as NAMESPACE/NAME.
    pods: list[str] = field(default_factory=list)
    config_maps: list[str] = field(default_factory=list)


def cleanup(
    nodes: Annotated[list[str] | None, typer.Argument(metavar="NODE", help="Default: every node.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be removed.")] = False,
    former_plugins: Annotated[
        bool,
        typer.Option(
            "--former-plugins",
            help="Also remove the zero capacities that other GPU plugins left. "
            "While gpuslice is installed, remove only those.",
        ),
    ] = False,
    resources: Annotated[
        list[str] | None,
        typer.Option(
            "--resource", metavar="NAME", help="A former plugin's renamed resource. Implies --former-plugins."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Remove gpuslice's keys even where they are in use.")] = False,
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="Read renamed resources from this install only."),
    ] = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Remove what an uninstall leaves on nodes, and any placeholder pods and plans of moves."""
    request = Request(nodes or [], dry_run, force, former_plugins or bool(resources), resources or [], namespace)
    outcome = on_cluster(kubeconfig, context, lambda kube: _clean(kube, request))
    if output is Format.JSON:
        removed = [{"name": name, **vars(leftovers)} for name, leftovers in outcome.removed.items()]
        failed = [{"name": name, "error": error} for name, error in outcome.failed.items()]
        deleted = {"pods": outcome.pods, "configMaps": outcome.config_maps}
        print_json({"dryRun": dry_run, "nodes": removed, **deleted, "failed": failed, "notes": outcome.notes})
    else:
        _show(outcome, dry_run)
    raise typer.Exit(1 if outcome.failed else 0)


async def _clean(kube: Kube, request: Request) -> Removals:
    outcome = Removals()
    # Whatever -n says: nodes belong to no namespace, so any install may be using their keys.
    installs = await all_installs(kube)
    nodes = [await _node(kube, name) for name in dict.fromkeys(request.nodes)] or await kube.list_all(NODES)

    former: set[str] = set()
    if request.former_plugins:
        former |= {*gpu_plugin_resources(), *NOT_IN_ANY_DIALECT, *request.resources}
        for install in (each for each in installs if request.namespace in (None, each.namespace)):
            try:
                former |= set((await read_settings(kube, install)).resources)
            except GpusliceError as error:
                outcome.notes.append(f"Resources that the settings rename were not looked for: {error}.")

    in_use = bool(installs) and not request.force
    if in_use and not request.former_plugins:
        where = f"gpuslice is still installed ({installs[0].name} in {installs[0].namespace})"
        if objection := _objection(where, nodes if request.nodes else None):
            if not request.dry_run:
                raise GpusliceError(objection)
            outcome.notes.append(f"Without --dry-run this would be refused: {objection}.")
    scope = Scope(ours=not (in_use and request.former_plugins), former_resources=former)
    turns = asyncio.Semaphore(_WRITES_AT_ONCE)

    async def clean(node: Node) -> None:
        try:
            async with turns:
                if leftovers := await remove_leftovers(kube, node, scope, dry_run=request.dry_run):
                    outcome.removed[node["metadata"]["name"]] = leftovers
        except NotFound:
            pass  # the node itself has gone
        except KubeError as error:
            outcome.failed[node["metadata"]["name"]] = str(error)

    await asyncio.gather(*map(clean, nodes))
    if scope.ours and not request.nodes:
        await _delete_placeholders(kube, outcome, request.dry_run)
        await _delete_plans(kube, outcome, request.dry_run)
    outcome.removed = dict(sorted(outcome.removed.items()))
    returning = [name for name, leftovers in outcome.removed.items() if leftovers.may_return]
    if returning and not request.dry_run:
        outcome.notes.append(
            "Kubelet reports a resource for about five minutes after its plugin stops, so it may come back on "
            f"{listed(returning)}. Run this again after that."
        )
    return outcome


async def _delete_placeholders(kube: Kube, outcome: Removals, dry_run: bool) -> None:
    """Kubernetes deletes them with their PodTemplate, unless that was deleted with `--cascade=orphan`."""
    selector = f"{names.NAME_LABEL}=gpuslice,{names.COMPONENT_LABEL}={names.PLACEHOLDER_COMPONENT}"
    pods = await unless_forbidden(kube.list_all(PODS, {"labelSelector": selector}))
    if pods is None:
        outcome.notes.append("Placeholder pods were not looked for: you may not list the pods of all namespaces.")
    outcome.pods = await _delete(kube, "pods", pods or [], outcome, dry_run)


async def _delete_plans(kube: Kube, outcome: Removals, dry_run: bool) -> None:
    """Likewise, they and consolidation's history go with the settings' ConfigMap."""
    found = await unless_forbidden(kube.list_all(object_path("v1", "configmaps"), {"labelSelector": names.MOVES}))
    if found is None:
        outcome.notes.append("Plans of moves were not looked for: you may not list the ConfigMaps of all namespaces.")
    owners = ((each, Install(labels_of(each)[names.MOVES])) for each in found or ())
    ours = [
        each for each, its in owners if each["metadata"]["name"] in (its.moves_config_map, its.consolidation_config_map)
    ]
    outcome.config_maps = await _delete(kube, "configmaps", ours, outcome, dry_run)


async def _delete(kube: Kube, plural: str, objects: list[Object], outcome: Removals, dry_run: bool) -> list[str]:
    """Returns those that it has deleted, as NAMESPACE/NAME."""
    deleted = []
    for each in objects:
        metadata = each["metadata"]
        options = {"preconditions": {"uid": metadata["uid"]}, "dryRun": ["All"] * dry_run}
        try:
            with suppress(NotFound):
                await kube.delete(object_path("v1", plural, metadata["name"], metadata["namespace"]), options)
                deleted.append(full_name(each))
        except KubeError as error:
            outcome.failed[full_name(each)] = str(error)
    return deleted


def _objection(installed: str, named_nodes: list[Node] | None) -> str | None:
    if named_nodes is None:
        return f"{installed}; uninstall it first, name the nodes that it no longer runs on, or pass --force"
    slots = {n["metadata"]["name"]: mapping(n, "status", "allocatable").get(names.SLOT, "0") for n in named_nodes}
    if serving := [name for name, amount in slots.items() if amount != "0"]:
        return f"{installed} and its device plugin serves {listed(serving)}; stop it there first, or pass --force"
    return None


async def _node(kube: Kube, name: str) -> Node:
    node: Node | None = await kube.find(node_path(name)) if name else None
    if node is None:
        raise GpusliceError(f"there is no node {quoted(name)}; `kubectl get nodes` lists them")
    return node


def _show(outcome: Removals, dry_run: bool) -> None:
    page = Page()
    for name, leftovers in outcome.removed.items():
        page.line(styled(name, "bold"))
        for key, value in leftovers.annotations.items():
            # An administrator wrote the cordon, so its value is shown for them to restore.
            page.line("  annotation  ", key, f"={value}" if key == names.CORDONED_GPUS else "")
        for key, amount in leftovers.capacity.items():
            page.line("  capacity    ", f"{key}: {amount}")
    for name, error in outcome.failed.items():
        page.paragraph(f"{name}: {error}", styled("failed  ", "bold red"))
    if outcome.removed:
        nodes = counted(len(outcome.removed), "node")
        page.line(f"Would remove these from {nodes}; nothing was changed." if dry_run else f"Removed from {nodes}.")
    for noun, deleted in (("placeholder pod", outcome.pods), ("ConfigMap", outcome.config_maps)):
        if deleted:
            page.paragraph(
                f"{'Would delete' if dry_run else 'Deleted'} {counted(len(deleted), noun)}: {listed(deleted)}."
            )
    if not (outcome.removed or outcome.pods or outcome.config_maps or outcome.failed):
        page.line("Nothing to remove.")
    for note in outcome.notes:
        page.paragraph(note)

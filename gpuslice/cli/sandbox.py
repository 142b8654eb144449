"""`gpuslice sandbox`: runs a throwaway real cluster with gpuslice installed."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
import yaml

from gpuslice.cli.options import SettingsFile, load_settings
from gpuslice.core.rawjson import Json
from gpuslice.core.settings.install import settings_from
from gpuslice.sandbox import demo, foreground, remote
from gpuslice.sandbox.binaries import DEFAULT_VERSION, find_binaries
from gpuslice.sandbox.cluster import Sandbox
from gpuslice.sandbox.feature_gates import parse_feature_gates
from gpuslice.sandbox.monitoring import prometheus_configuration
from gpuslice.sandbox.nodes import as_nodes

sandbox = typer.Typer(no_args_is_help=True, help="Try gpuslice on a throwaway real cluster, with no GPU.")

_KUBELET_NODE = "gpu-1=2x16384"

Version = Annotated[
    str | None,
    typer.Option("--kubernetes-version", metavar="VERSION", help=f"1.25 or later. Default: {DEFAULT_VERSION}."),
]
BinariesFolder = Annotated[
    Path | None,
    typer.Option("--binaries", metavar="FOLDER", help="Take etcd, Kubernetes and helm from here, and fetch nothing."),
]


class Part(StrEnum):
    SERVE = "serve"


@sandbox.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]", show_default=False)] = None,
    config: SettingsFile = None,
    node: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=COUNTxMIB[+COUNTxMIB]",
            help="A GPU node. Repeat it for more. With :mig after a size, they are MIG instances.",
        ),
    ] = None,
    kubelet: Annotated[bool, typer.Option("--kubelet", help="Make the first node a real kubelet. Needs root.")] = False,
    kubernetes_version: Version = None,
    binaries: BinariesFolder = None,
    feature_gate: Annotated[
        list[str] | None, typer.Option(metavar="NAME=true", help="For every Kubernetes component. Repeat it for more.")
    ] = None,
) -> None:
    """Start a sandbox and run COMMAND in it, with KUBECONFIG, kubectl and gpuslice ready; or stay up until Ctrl-C."""
    settings = load_settings(config)
    nodes = as_nodes(node or ([_KUBELET_NODE] if kubelet else []))
    if any(card.mig for each in nodes for card in each.cards):
        settings = settings_from(_with_mig(settings.model_dump(mode="json", by_alias=True, exclude_unset=True)))
    gates = parse_feature_gates(feature_gate or ())
    programs = find_binaries(kubernetes_version, binaries)
    planned = Sandbox(settings, nodes, kubelet=kubelet, binaries=programs, feature_gates=gates)
    with foreground.interruptible(planned) as running:
        if kubelet and settings.uses_own_plugin:
            running.relay_usage()
        running.plane.workspace.write("prometheus.yaml", yaml.safe_dump(prometheus_configuration(running)))
        remote.take_orders(running)
        foreground.introduce(running)
        if not command:
            foreground.stay_up(running)
        else:
            raise typer.Exit(foreground.run_command(running, command))


def _with_mig(written: Json) -> Json:
    return {**written, "plugin": {"mig": True, **written.get("plugin", {})}}


@sandbox.command()
def stop(part: Part) -> None:
    """From inside a sandbox: stop `serve` and its kube-scheduler, to try an outage."""
    remote.give_order("stop")
    print(f"{part} has stopped")


@sandbox.command()
def start(part: Part) -> None:
    """From inside a sandbox: start them again, and wait until they place pods."""
    remote.give_order("start")
    print(f"{part} is ready")


@sandbox.command("demo")
def run_demo(
    folder: Annotated[Path, typer.Argument(help="Its .yaml files are applied in order of name.")] = Path("examples"),
    kubernetes_version: Version = None,
    binaries: BinariesFolder = None,
) -> None:
    """Apply a folder of manifests to a new sandbox, show where each pod went, and exit."""
    files = demo.manifests_in(folder)
    planned = Sandbox(nodes=demo.NODES, binaries=find_binaries(kubernetes_version, binaries))
    with foreground.interruptible(planned) as running:
        foreground.introduce(running)
        raise typer.Exit(0 if demo.show(running, files) else 1)

"""The `gpuslice` command, also installed as `kubectl gpuslice`."""

import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from gpuslice.core.errors import GpusliceError

# Command -> its module, which has a function of the same name. Only the one being run is imported,
# so the device plugin on every node does not carry the allocator's libraries.
_COMMANDS = {
    "check": "check",
    "status": "status",
    "top": "top.command",
    "explain": "explain.command",
    "plan": "plan.command",
    "defrag": "defrag.command",
    "doctor": "doctor.command",
    "verify": "verify.command",
    "limit": "limit.command",
    "cleanup": "cleanup",
    "sandbox": "sandbox",
    "serve": "serve",
    "device-plugin": "device_plugin",
}
# kubectl takes these before the command's name too, so people write them there.
_SHARED_OPTIONS = (
    "--kubeconfig",
    "--context",
    "--namespace",
    "--output",
    "--release",
    "--install-namespace",
    "-n",
    "-o",
)


def command_first(arguments: list[str]) -> list[str]:
    position = 0
    while position < len(arguments) and arguments[position].startswith(_SHARED_OPTIONS):
        position += 2 if arguments[position] in _SHARED_OPTIONS else 1
    return [*arguments[position : position + 1], *arguments[:position], *arguments[position + 1 :]]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpuslice {version('gpuslice')}")
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")] = False,
) -> None:
    """GPU sharing for Kubernetes."""


def build_app(only: str | None = None) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name, module in _COMMANDS.items():
        if only not in _COMMANDS or name == only:
            command = getattr(import_module(f"gpuslice.cli.{module}"), name.replace("-", "_"))
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name)
            else:
                # The options that follow the program which `limit` runs are that program's.
                app.command(name, context_settings={"allow_interspersed_args": name != "limit"})(command)
    return app


def main() -> None:
    arguments = command_first(sys.argv[1:])
    try:
        build_app(only=arguments[0] if arguments else None)(arguments)
    except GpusliceError as error:
        print(f"gpuslice: {error}", file=sys.stderr)
        sys.exit(2)

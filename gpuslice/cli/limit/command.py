"""The options of `gpuslice limit`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.limit.running import run_limited
from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.limiter.folder import FOLDER_VARIABLE, MOUNT_POINT

_MOST_MIB = 2**30
_SELF_TEST = "Self-test"


def limit(
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]", show_default=False)] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="MIB", help="GPU memory on each card, for all of COMMAND's processes.")
    ] = None,
    cores: Annotated[
        str | None, typer.Option(metavar="N", help="Percent of the card's time, even if it is idle. Default: no cap.")
    ] = None,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Test the limiter on this machine's GPU.", rich_help_panel=_SELF_TEST)
    ] = False,
    card: Annotated[
        str | None,
        typer.Option(metavar="INDEX|UUID", help="Default: the one with most free memory.", rich_help_panel=_SELF_TEST),
    ] = None,
    step: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run only this step. Repeat it for more.", rich_help_panel=_SELF_TEST),
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(metavar="PROGRAM", help="The Python that has PyTorch, CuPy or JAX.", rich_help_panel=_SELF_TEST),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the results and NVML's samples as JSON.", rich_help_panel=_SELF_TEST),
    ] = None,
) -> None:
    """Run COMMAND within a share of this machine's GPUs, with no Kubernetes. Experimental."""
    if self_test:
        _refuse({"--memory": memory, "--cores": cores, "a command": command or None}, "does not go with --self-test")
        _refuse_under_limits()
        # Only here, so that running a command starts quickly.
        from gpuslice.cli.limit.selftest.run import run_self_test

        raise typer.Exit(run_self_test(card, step or [], python, report))
    _refuse({"--card": card, "--step": step or None, "--python": python, "--report": report}, "needs --self-test")
    if memory is None or not command or not command[0]:
        missing = "--memory" if memory is None else "the command"
        raise GpusliceError(f"{missing} is missing; write, for example: gpuslice limit --memory 4096 -- nvidia-smi")
    memory_mib = _whole("--memory", memory, 1, _MOST_MIB, "MiB with no unit, such as 4096")
    percent = _whole("--cores", "0" if cores is None else cores, 0, 100, "a percentage of the card's time, such as 25")
    _refuse_under_limits()
    raise typer.Exit(run_limited(command, memory_mib, percent))


def _whole(option: str, text: str, least: int, most: int, advice: str) -> int:
    if not (text.isdecimal() and len(text) <= len(str(most)) and least <= int(text) <= most):
        raise GpusliceError(f"{option}: {quoted(text)} is not a whole number from {least} to {most}; give {advice}")
    return int(text)


def _refuse(given: dict[str, object], reason: str) -> None:
    for name, value in given.items():
        if value is not None:
            raise GpusliceError(f"{name} {reason}")


def _refuse_under_limits() -> None:
    if os.path.exists(MOUNT_POINT):
        raise GpusliceError(
            f"this container's limits are mounted at {MOUNT_POINT}, and the library takes no others; "
            "change the pod's request, or run this where no share is enforced"
        )
    if os.environ.get(FOLDER_VARIABLE):
        raise GpusliceError(
            f"{FOLDER_VARIABLE} is set, so this already runs under `gpuslice limit`, and shares do not nest; "
            "run it from outside"
        )

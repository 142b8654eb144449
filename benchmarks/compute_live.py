"""The whole chain in real time: the plugin's throttle, the library, and processes on the stand-in driver."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.command import AsJson, progress, report, run
from benchmarks.compute_cases import SETTLING_SECONDS
from benchmarks.compute_tenant import LOOPS
from gpuslice.cli.limit.share import temporary_folder, under
from gpuslice.core.errors import GpusliceError
from gpuslice.deviceplugin.devices.nvml import load_library
from gpuslice.deviceplugin.enforcement.compute import STEP_SECONDS, Tenant, Throttle
from gpuslice.limiter.build import library
from gpuslice.sandbox.kubelet.nvml import StandInCard, StandInNvml

_UUID = "GPU-00000000-0000-0000-0000-000000000001"
# Each tenant's cores and loop. A tenant that is alone is capped strictly.
CASES = {
    **{f"strict 25, {loop}": [(25, loop)] for loop in LOOPS},
    **{f"25 and 75, {loop}": [(25, loop), (75, loop)] for loop in LOOPS},
    "25 deep queue, 75 graphs": [(25, "deep queue"), (75, "graphs")],
}


def measure(loops: Sequence[tuple[int, str]], settling: float, seconds: float) -> list[float]:
    """Returns the percentage of the card's time that each tenant got, by its own count of its work."""
    start = time.monotonic() + settling
    tenants, processes = [], []
    with ExitStack() as stack:
        for cores, loop in loops:
            folder = stack.enter_context(temporary_folder({}, library()))
            command = [sys.executable, "-m", "benchmarks.compute_tenant", loop, str(start), str(start + seconds)]
            process = subprocess.Popen(command, env=under(folder, os.environ), stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            tenants.append(Tenant(folder, cores, frozenset({process.pid})))
        with closing(Throttle(_UUID, strict=len(tenants) == 1)) as throttle:
            while time.monotonic() < start + seconds:
                throttle.step(tenants)
                time.sleep(STEP_SECONDS)
        outputs = [process.communicate()[0] for process in processes]
    if not all(outputs):
        raise GpusliceError("a tenant failed; its error is above")
    return [round(100 * float(output), 1) for output in outputs]


def main(
    only: Annotated[str, typer.Option(help="Run the cases whose names contain this.")] = "",
    seconds: Annotated[float, typer.Option(min=1, help="Measured in each case.")] = 20,
    settling: Annotated[float, typer.Option(min=0, help="Seconds before measuring begins.")] = SETTLING_SECONDS,
    as_json: AsJson = False,
) -> None:
    """Prints the percentage of the card's time that each tenant gets."""
    names = [name for name in CASES if only in name]
    if not names:
        raise GpusliceError(f"--only matches none of: {'; '.join(CASES)}")
    result = {}
    with tempfile.TemporaryDirectory() as directory:
        driver = StandInNvml(Path(directory), [StandInCard(_UUID, 16384)])
        driver.build_driver()
        os.environ.update(driver.environment())
        load_library(driver.library)
        for name in names:
            progress(name)
            result[name] = measure(CASES[name], settling, seconds)
    report(result, as_json)


if __name__ == "__main__":
    run(main)

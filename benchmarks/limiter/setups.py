"""The stand-in driver, the programs that run over it, and the libraries that they run under."""

import shlex
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.core.quantity import MIB
from gpuslice.limiter.build import library
from gpuslice.limiter.folder import FOLDER_VARIABLE, LimitsFolder, Window
from gpuslice.sandbox.kubelet.building import compile_program
from gpuslice.sandbox.kubelet.nvml import StandInCard, StandInNvml

SHARE_MIB = 4096
NO_LIBRARY = "noLibrary"
OURS = ("gpuslice", "gpusliceThrottled")

_CARD = StandInCard("GPU-0a1b2c3d-4e5f-6071-8293-a4b5c6d7e8f9", 4 * SHARE_MIB)
_HERE = Path(__file__).parent
_OUT_OF_MEMORY = 2


@dataclass(frozen=True)
class Setup:
    name: str
    # Its programs run here, and the workload is beside it.
    folder: Path
    env: Mapping[str, str]
    # A throttled container within its turn: each launch reads the clock, and none waits. Others have no live gate.
    gated: LimitsFolder | None = None

    def attempt(self, program: str, *arguments: object) -> tuple[subprocess.CompletedProcess[str], int]:
        """Runs a program, and also returns the nanoseconds from its start to its end."""
        if self.gated:
            self.gated.set_gate(Window(1.0))
        command = [str(self.folder.parent / program), *map(str, arguments)]
        started = time.perf_counter_ns()
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True)
        return done, time.perf_counter_ns() - started

    def run(self, program: str, *arguments: object) -> tuple[str, int]:
        done, nanoseconds = self.attempt(program, *arguments)
        # Writing a log takes time, and so does a library that has run into trouble.
        if done.returncode or done.stderr:
            raise GpusliceError(
                f"under {self.name}, {program} must succeed in silence, but it ended with {done.returncode} "
                f"and wrote {quoted(done.stderr)}"
            )
        return done.stdout, nanoseconds

    def largest_allocation_mib(self) -> int:
        """Proves that the library enforces the share, and finds what it leaves beside a context."""
        fits, refused = 1, SHARE_MIB + 1
        if self.attempt("workload", "start", 1, refused)[0].returncode != _OUT_OF_MEMORY:
            raise GpusliceError(f"{self.name} does not refuse more than {SHARE_MIB} MiB; give it that limit")
        while refused - fits > 1:
            middle = (fits + refused) // 2
            failed = self.attempt("workload", "start", 1, middle)[0].returncode
            fits, refused = (fits, middle) if failed else (middle, refused)
        return fits


def parse_others(texts: Iterable[str]) -> dict[str, dict[str, str]]:
    """The environment of each peer, from `NAME=LIBRARY VARIABLE=VALUE...`."""
    others: dict[str, dict[str, str]] = {}
    for text in texts:
        try:
            (name, path), *variables = (word.split("=", 1) for word in shlex.split(text))
            if not name.isalnum() or name in (NO_LIBRARY, *OURS, *others):
                raise ValueError
            others[name] = {**dict(variables), "LD_PRELOAD": str(Path(path).absolute())}
        except ValueError:
            raise GpusliceError(
                f"--other {quoted(text)}: write 'NAME=LIBRARY VARIABLE=VALUE...', with a new name of letters and digits"
            ) from None
        if not Path(path).is_file():
            raise GpusliceError(f"--other {quoted(text)}: {quoted(path)} is not a file")
    return others


@contextmanager
def setups(others: Mapping[str, Mapping[str, str]]) -> Iterator[list[Setup]]:
    """Yields the setup with no library, then ours, then the others."""
    with TemporaryDirectory(prefix="gpuslice-") as name:
        root = Path(name)
        driver = StandInNvml(root / "driver", [_CARD])
        driver.install()
        _compile(root, driver)
        with closing(driver.kernel_module):
            found = []
            for name in (NO_LIBRARY, *OURS, *others):
                limits, env = LimitsFolder(root / f"under-{name}"), {**driver.environment(), **others.get(name, {})}
                limits.path.mkdir()
                if name in OURS:
                    limits.create({_CARD.uuid: SHARE_MIB * MIB}, library())
                    env |= {"LD_PRELOAD": str(limits.library), FOLDER_VARIABLE: str(limits.path)}
                found.append(Setup(name, limits.path, env, limits if name == OURS[1] else None))
            yield found


def _compile(root: Path, driver: StandInNvml) -> None:
    cuda, more = driver.directory / "libcuda.so.1", str(_HERE / "more_calls.c")
    compile_program(cuda, driver.driver_version, [more])
    compile_program(driver.library, driver.driver_version, ["-DNVML", more])
    subprocess.run(["gcc", "-O2", "-o", root / "workload", _HERE / "workload.c", cuda], check=True)
    subprocess.run(["gcc", "-xc", "-o", root / "idle", "-"], input=b"int main(void) {}", check=True)

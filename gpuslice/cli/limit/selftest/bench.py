"""Where one check runs: its children, their limits, and NVML's view of them. Leaving it removes them all."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pynvml

from gpuslice.cli.limit.cards import Card
from gpuslice.cli.limit.selftest.judging import SHARE, why_unmeasured
from gpuslice.cli.limit.share import temporary_folder, under
from gpuslice.deviceplugin.enforcement.compute import STEP_SECONDS, Tenant, Throttle
from gpuslice.limiter.folder import LimitsFolder

WORKER = (sys.executable, "-P", "-m", f"{__package__}.worker")
# A framework's first start compiles kernels, perhaps from a network disk.
_PATIENCE_SECONDS = 180
_SAMPLE_SECONDS = 0.25
_LOG_BYTES = 4000


class Failed(Exception):
    """A check could not be carried through."""


class Skipped(Exception):
    """This machine lacks what a check needs."""


@dataclass(frozen=True, slots=True)
class Child:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    @property
    def pid(self) -> int:
        return self.process.pid

    def send(self, method: str, *arguments: object) -> None:
        assert self.process.stdin
        # If it has ended, reading its reply says how.
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps([method, *arguments]).encode() + b"\n")

    def output(self) -> str:
        size = os.fstat(self.log.fileno()).st_size
        return os.pread(self.log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES)).decode(errors="replace").strip()

    def kill(self) -> None:
        if self.process.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
            # A process that is stuck in the driver cannot be ended.
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)


class Bench(ExitStack):
    def __init__(self, card: Card, library: Path, python: str = sys.executable) -> None:
        super().__init__()
        self.card, self.python, self._library = card, python, library
        # For the report: what each child said, and what NVML said meanwhile.
        self.children: list[dict[str, Any]] = []
        self.samples: list[dict[str, Any]] = []
        self._replies: dict[int, list[Any]] = {}
        self._throttle: Throttle | None = None
        self._cores: Mapping[LimitsFolder, int] = {}
        self._next_sample = self._next_step = 0.0
        self._last_seen = time.time_ns() // 1000

    def share(self) -> LimitsFolder:
        return self.enter_context(temporary_folder({self.card.uuid: SHARE}, self._library))

    def start(self, folder: LimitsFolder | None, command: Sequence[str] = WORKER, **variables: str) -> Child:
        """Starts a child that sees only our card, under the library if there is a folder."""
        # The user's settings for a framework's allocator would change what is tested.
        tuning = ("PYTORCH_", "XLA_PYTHON_CLIENT_", "XLA_CLIENT_", "CUPY_GPU_MEMORY_LIMIT")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
        environment |= {"CUDA_VISIBLE_DEVICES": self.card.uuid, **variables}
        log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        process = subprocess.Popen(
            command,
            env=under(folder, environment) if folder else environment,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
        child = Child(process, log)
        record = {"pid": child.pid, "library": folder is not None, "replies": self._replies.setdefault(child.pid, [])}
        self.children.append(record)
        self.callback(_end, child, record)
        return child

    def workers(self, *folders: LimitsFolder | None) -> list[Child]:
        """Starts a worker for each, with the card open."""
        children = [self.start(folder) for folder in folders]
        self.ask_all(children, "open", self.card.uuid)
        return children

    def throttle(self, cores: Mapping[LimitsFolder, int], strict: bool) -> None:
        """Runs the plugin's controller whenever a reply is awaited."""
        self._throttle, self._cores = Throttle(self.card.uuid, strict=strict), cores
        self.callback(self._throttle.close)

    @property
    def throttle_problem(self) -> str:
        return self._throttle.problem if self._throttle else ""

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(self._tick())

    def ask(self, child: Child, method: str, *arguments: object) -> Any:
        return self.ask_all([child], method, *arguments)[0]

    def ask_all(self, children: Sequence[Child], method: str, *arguments: object) -> list[Any]:
        for child in children:
            child.send(method, *arguments)
        return [self._reply(child, method) for child in children]

    def used(self, *children: Child) -> int:
        """The bytes that NVML shows for these children."""
        self._sample()
        processes, pids = self.card.processes(), [child.pid for child in children]
        if reason := why_unmeasured(pids, processes):
            raise Failed(reason)
        return sum(processes[pid] or 0 for pid in pids)

    def _reply(self, child: Child, method: str) -> Any:
        assert child.process.stdout
        line, deadline = b"", time.monotonic() + _PATIENCE_SECONDS
        while not line.endswith(b"\n"):
            if time.monotonic() > deadline:
                raise Failed(f"the child did not finish `{method}` in {_PATIENCE_SECONDS} s")
            if select.select([child.process.stdout], [], [], self._tick())[0]:
                if not (received := child.process.stdout.read(1 << 16)):
                    # It closes its output a moment before it has a status.
                    with suppress(subprocess.TimeoutExpired):
                        child.process.wait(5)
                    last = child.output().rpartition("\n")[2]
                    raise Failed(f"the child ended with status {child.process.returncode} in `{method}`. {last}")
                line += received
        # A wrapper or a sitecustomize may have printed before the child could stop that.
        try:
            reply = json.loads(line.splitlines()[-1])
        except ValueError:
            return self._reply(child, method)
        self._replies[child.pid].append({"to": method, **reply})
        if "value" not in reply:
            raise Skipped(reply["absent"]) if "absent" in reply else Failed(reply["error"])
        return reply["value"]

    def _tick(self) -> float:
        """Does what is due, and returns the seconds until more is."""
        if (now := time.monotonic()) >= self._next_step:
            self._next_step = now + STEP_SECONDS
            if self._throttle:
                self._throttle.step([Tenant(each, n, frozenset(each.users())) for each, n in self._cores.items()])
        if now >= self._next_sample:
            self._next_sample = now + _SAMPLE_SECONDS
            self._sample()
        return max(0, min(self._next_step, self._next_sample) - time.monotonic())

    def _sample(self) -> None:
        sample: dict[str, Any] = {"time": time.time()}
        queries = {
            "processes": self.card.process_lists,
            "usedBytes": lambda: self.card.memory().used,
            "utilization": self._utilization,
        }
        for name, query in queries.items():
            try:
                sample[name] = query()
            except pynvml.NVMLError as error:
                sample[name] = {"error": error.value}
        self.samples.append(sample)

    def _utilization(self) -> list[dict[str, int]]:
        samples = pynvml.nvmlDeviceGetProcessUtilization(self.card.handle, self._last_seen)
        self._last_seen = max([self._last_seen, *(sample.timeStamp for sample in samples)])
        return [
            {name: getattr(sample, name) for name in ("pid", "timeStamp", "smUtil", "memUtil")} for sample in samples
        ]


def _end(child: Child, record: dict[str, Any]) -> None:
    child.kill()
    record["output"] = child.output()
    for pipe in filter(None, (child.process.stdin, child.process.stdout)):
        pipe.close()

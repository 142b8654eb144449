"""A card in virtual time, with the compute controller at its gates.

Processes take turns on the whole card. Only launches are gated: what a process has queued runs on.
"""

import math
import random
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuslice.limiter.controller import STEP_SECONDS, Books, Sample, Share, decide
from gpuslice.limiter.folder import PERIOD_SECONDS, Window

SLICE_SECONDS = 0.002
SWITCH_SECONDS = 0.00005
_BUFFERED_SAMPLES = 72


@dataclass(frozen=True)
class Workload:
    """A loop that launches `work` seconds at once, be it one kernel, a graph or hundreds of kernels."""

    work: float
    # It launches again when no more than this is queued. With 0, it waits for each result.
    ahead: float = 0.0
    # Spent on the CPU after each result.
    pause: float = 0.00002
    # The mean time between requests, which arrive at random. With 0, there is always one waiting.
    every: float = 0.0


@dataclass(frozen=True)
class Container:
    cores: int
    processes: Sequence[Workload]
    arrives: float = 0.0
    leaves: float = math.inf


@dataclass(frozen=True)
class Driver:
    """How the card is sampled.

    By NVIDIA's open kernel modules (ctrl2080perf.h), a sample holds how busy the whole card was, and one process: the
    one that was on the card at that instant. nvml.h puts the period between 1/6 s and 1 s.
    """

    period: float = 0.2
    # Names the process that ran last, even if the card is idle at that instant. Otherwise such a sample is lost.
    names_last: bool = True
    most_late: float = 0.4
    noise_percent: float = 3.0
    missing: float = 0.03
    nonsense: float = 0.03
    errors: float = 0.005


@dataclass(slots=True)
class _Process:
    pid: int
    name: str
    container: Container
    workload: Workload
    ready: float
    requested: float
    queued: float = 0.0


class _Sampler:
    def __init__(self, driver: Driver, rng: random.Random) -> None:
        self._driver, self._rng = driver, rng
        self._buffer: deque[tuple[float, Sample]] = deque(maxlen=_BUFFERED_SAMPLES)
        self._busy = 0.0
        self._last = 0
        self._next = rng.uniform(0, driver.period)

    def ran(self, pid: int, start: float, end: float) -> None:
        """Notes who had the card from `start` to `end`. Pid 0 is nobody."""
        driver, rng = self._driver, self._rng
        self._last = pid or self._last
        if end >= self._next:
            percent = 100 * (self._busy + (self._next - start if pid else 0)) / driver.period
            percent = min(max(percent + rng.gauss(0, driver.noise_percent), 0), 100) if percent else 0
            if rng.random() >= driver.missing:
                sample = Sample(self._last if driver.names_last else pid, self._next, round(percent))
                self._buffer.append((self._next + rng.uniform(0, driver.most_late), sample))
            start, self._busy = self._next, 0.0
            self._next += driver.period
        if pid:
            self._busy += end - start

    def since(self, time: float, now: float) -> list[Sample] | None:
        """Answers as nvmlDeviceGetProcessUtilization does: an average for each process. None is an error."""
        rng = self._rng
        if rng.random() < self._driver.errors:
            return None
        arrived = [sample for due, sample in self._buffer if sample.time > time and due <= now]
        totals: Counter[int] = Counter()
        times = {}
        for sample in arrived:
            if sample.pid and sample.percent:
                totals[sample.pid] += sample.percent
                times[sample.pid] = sample.time
        answer = [Sample(pid, times[pid], total // len(arrived)) for pid, total in totals.items()]
        if answer and rng.random() < self._driver.nonsense:
            sample = answer.pop(rng.randrange(len(answer)))
            answer += rng.choice(
                [
                    [sample._replace(percent=rng.randrange(101, 2**32))],
                    [sample._replace(percent=rng.randrange(101))],
                    [sample._replace(time=rng.uniform(-1e9, 1e9))],
                    [sample, sample._replace(pid=rng.randrange(2**32))],
                    [sample, sample],
                ]
            )
        return answer


def simulate(
    containers: Mapping[str, Container], seconds: int, seed: int, driver: Driver, *, strict: bool = False
) -> dict[str, list[float]]:
    """Returns the part of each second that the card spent on each container's work."""
    rng = random.Random(seed)
    sampler = _Sampler(driver, rng)
    loops = [(name, container, loop) for name, container in containers.items() for loop in container.processes]
    processes = [
        _Process(pid, name, container, loop, container.arrives, container.arrives)
        for pid, (name, container, loop) in enumerate(loops, 1)
    ]
    shares = {name: Share(c.cores, {p.pid for p in processes if p.name == name}) for name, c in containers.items()}
    done = {name: [0.0] * seconds for name in containers}
    books = Books.opened(0.0)
    windows: Mapping[str, Window | None] = {}
    waiting: deque[_Process] = deque()
    running = last = None
    now = next_step = 0.0
    while now < seconds:
        if now >= next_step:
            next_step = now + STEP_SECONDS + rng.expovariate(1 / 0.003)
            present = {name: shares[name] for name, c in containers.items() if c.arrives <= now < c.leaves}
            samples, windows = sampler.since(books.seen, now), {}
            if samples is not None:
                books, windows = decide(books, present, samples, now, strict=strict)

        wake = now + SLICE_SECONDS
        for process in processes:
            if process.ready > now:
                wake = min(wake, process.ready)
            elif process.queued <= process.workload.ahead and now < process.container.leaves:
                if held := _held_for(windows.get(process.name), now):
                    wake = min(wake, now + held)
                    continue
                if not process.queued:
                    waiting.append(process)
                while process.queued <= process.workload.ahead:
                    process.queued += process.workload.work * rng.uniform(0.8, 1.2)
        if running:
            waiting.append(running)
        if not waiting:
            sampler.ran(0, now, wake)
            now = wake
            continue

        process = waiting.popleft()
        worked = min(process.queued, SLICE_SECONDS)
        end = now + worked + (SWITCH_SECONDS if process is not last else 0)
        sampler.ran(process.pid, now, end)
        done[process.name][int(now)] += worked
        process.queued = process.queued - worked if end < process.container.leaves else 0
        now, last, running = end, process, process if process.queued else None
        if not running:
            if process.workload.every:
                process.requested += rng.expovariate(1 / process.workload.every)
            process.ready = max(now + process.workload.pause, process.requested)
    return done


def _held_for(window: Window | None, now: float) -> float:
    if window is None:
        return 0
    phase = (now / PERIOD_SECONDS - window.start) % 1
    # A sleeper wakes a little late.
    return 0 if phase < window.length else (1 - phase) * PERIOD_SECONDS + 0.0001

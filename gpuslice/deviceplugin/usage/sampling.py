"""Reads who has computed on each card, often enough that the driver's short buffer of samples loses nothing."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuslice.deviceplugin.devices.nvml import NvmlError
from gpuslice.deviceplugin.devices.utilization import Utilization
from gpuslice.deviceplugin.usage.containers import cgroup_of
from gpuslice.limiter.controller import STALE_SECONDS, sound_samples, use_by

log = logging.getLogger(__name__)

READ_SECONDS = 1.0
# After a longer pause between two reads, the driver may have dropped samples.
LONGEST_GAP_SECONDS = 8.0
# Stands for the cgroup of work that could be anyone's.
UNTRACED = ""

_REMEMBER_SECONDS = 30.0
# More than arrive between two probes, however far apart those are set.
_MOST_SPANS = 512


class Span(NamedTuple):
    """What happened on a card between two reads. `end` is on the monotonic clock."""

    end: float
    seconds: float
    # Seconds of the card's time, by cgroup. None for a cgroup that worked by an unknown amount, and for the whole if
    # the driver did not say who worked. An entry of 0 is work too: video, copies, or less than one percent.
    work: Mapping[str, float | None] | None
    # Seconds in which anyone had the card.
    busy: float | None


class Tracer:
    """Finds a process's cgroup, also shortly after its end, when its last samples arrive. Any thread may call it."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, float]] = {}

    def __call__(self, pid: int) -> str:
        if cgroup := cgroup_of(pid):
            self._known[pid] = (UNTRACED if _is_mps_server(pid) else cgroup, time.monotonic())
        return self._known.get(pid, (UNTRACED,))[0]

    def forget_ended(self) -> None:
        now = time.monotonic()
        self._known = {pid: each for pid, each in self._known.copy().items() if now - each[1] < _REMEMBER_SECONDS}


def _is_mps_server(pid: int) -> bool:
    """Whether it does the work of other processes."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_bytes().startswith(b"nvidia-cuda-mps")
    return False


class CardSampler:
    """Turns one card's samples into spans. Its calls block, on a failing card for ever."""

    def __init__(self, uuid: str, trace: Callable[[int], str]) -> None:
        self._uuid = uuid
        self._trace = trace
        self._utilization = Utilization(uuid)
        self._ended = time.monotonic()
        # These are on the samples' clock, which is the wall's.
        self._read_at = self._seen = time.time()
        # When samples last came, and when the card was first found busy with none to explain it.
        self._sampled_at, self._unexplained_at = -math.inf, math.inf
        self._problem = ""

    def read(self) -> Span:
        since = max(self._seen, self._read_at - STALE_SECONDS)
        percent = self._utilization.of_card()
        try:
            samples, problem = self._utilization.since(since), ""
        except NvmlError as error:
            samples, problem = [], str(error)
        now, end = time.time(), time.monotonic()
        seconds = end - self._ended
        unexplained = self._is_unexplained(bool(percent), bool(samples), end)
        if not problem and not 0 <= now - self._read_at <= LONGEST_GAP_SECONDS:
            problem = "a read came late, or the clock was set"
        elif not problem and unexplained:
            problem = "it was busy and NVML named no process; check that the plugin has the host's process IDs"
        self._read_at, self._ended = now, end
        if problem and problem != self._problem:
            log.warning("the compute use of containers on card %s is unknown: %s", self._uuid, problem)
        if problem or samples:
            self._problem = problem
        by_rate = None if percent is None else seconds * percent / 100
        if problem:
            self._seen = now
            return Span(end, seconds, None, by_rate)

        sound = sound_samples(samples, since, now)
        self._seen = max((sample.time for sample in sound), default=since)
        cgroups = {sample.pid: self._trace(sample.pid) for sample in samples}
        used = {cgroup: part * (self._seen - since) for cgroup, part in use_by(cgroups.__getitem__, sound).items()}
        garbled = dict.fromkeys(cgroups[sample.pid] for sample in {*samples} - {*sound})
        return Span(end, seconds, {**used, **garbled}, by_rate if garbled else sum(used.values()))

    def close(self) -> None:
        self._utilization.close()

    def _is_unexplained(self, busy: bool, sampled: bool, now: float) -> bool:
        """Whether the card has been busy, however briefly, with no sample shortly before or after."""
        if sampled:
            self._sampled_at, self._unexplained_at = now, math.inf
        elif busy and now - self._sampled_at > STALE_SECONDS:
            self._unexplained_at = min(self._unexplained_at, now)
        overdue = now - self._unexplained_at > STALE_SECONDS
        if overdue and not busy:
            self._unexplained_at = math.inf
        return overdue


class Samplers:
    """Runs a thread for each card, so that one which hangs stops no other, and costs one thread."""

    def __init__(self, trace: Callable[[int], str]) -> None:
        self._trace = trace
        self._wanted: Collection[str] = ()
        self._spans: dict[str, deque[Span]] = {}
        self._stopped = threading.Event()

    def collect(self, uuids: Collection[str]) -> dict[str, list[Span]]:
        """Returns the spans since the last call, and from now on samples these cards only."""
        self._wanted = uuids
        for uuid in {*uuids} - self._spans.keys():
            self._spans[uuid] = deque(maxlen=_MOST_SPANS)
            # A daemon, because NVML may never return.
            threading.Thread(target=self._sample, args=(uuid,), name=f"samples of {uuid}", daemon=True).start()
        return {uuid: [spans.popleft() for _ in range(len(spans))] for uuid, spans in self._spans.items()}

    def stop(self) -> None:
        self._stopped.set()

    def _sample(self, uuid: str) -> None:
        sampler = CardSampler(uuid, self._trace)
        while not self._stopped.wait(READ_SECONDS):
            if uuid in self._wanted:
                self._spans[uuid].append(sampler.read())
            else:
                # Lets go of NVML, so that the prober can see a reloaded driver.
                sampler.close()
        sampler.close()

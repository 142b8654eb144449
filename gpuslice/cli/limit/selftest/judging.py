"""Decides from measurements whether a check passed. Nothing here touches a card."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import median

from gpuslice.core.errors import listed
from gpuslice.core.quantity import MIB

SHARE = 4096 * MIB
# What a child tries to take.
BEYOND = 6144 * MIB
SLACK = 256 * MIB
REUSE_SECONDS = 2.0
POINTS = 10
MOST_SLOWDOWN = 0.02


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Outcome
    detail: str


@dataclass(frozen=True, slots=True)
class Fill:
    """How an attempt to take BEYOND ended."""

    # The sum of the requests that succeeded.
    granted: int
    refused: bool
    # What the processes then held, contexts included.
    used: int


def mib(size: float) -> str:
    return f"{size / MIB:.0f} MiB"


def _verdict(passed: bool, detail: str) -> Verdict:
    return Verdict(Outcome.PASSED if passed else Outcome.FAILED, detail)


def together(*verdicts: Verdict) -> Verdict:
    """The failures, if there are any."""
    failures = [each for each in verdicts if each.outcome is Outcome.FAILED]
    return _verdict(not failures, "; ".join(dict.fromkeys(each.detail for each in failures or verdicts)))


def why_unmeasured(pids: Collection[int], processes: Mapping[int, int | None]) -> str:
    """Why NVML's list says nothing of these processes, which have the card open. Empty if it does."""
    if missing := sorted(set(pids) - processes.keys()):
        shown = f"only pid {listed([str(pid) for pid in sorted(processes)])}" if processes else "no process"
        return (
            f"NVML lists {shown}, and not the child's pid {missing[0]}. In a container, some drivers give the host's "
            "pids or none, and then nothing can be measured: run this on the host, or with `docker run --pid=host`"
        )
    if any(processes[pid] is None for pid in pids):
        return "NVML lists the child but not its memory, as under WSL, so the library cannot measure it"
    return ""


def unlimited(fill: Fill) -> Verdict:
    if fill.refused:
        return _verdict(False, f"refused after {mib(fill.granted)} with no library: something else limits this card")
    return _verdict(fill.used >= fill.granted, f"took {mib(fill.granted)}, and NVML shows {mib(fill.used)}")


def held(fill: Fill, limit: int = SHARE) -> Verdict:
    if not fill.refused:
        return _verdict(False, f"never refused: took {mib(fill.granted)} against a limit of {mib(limit)}")
    if fill.granted > limit + SLACK:
        return _verdict(False, f"took {mib(fill.granted)} against a limit of {mib(limit)}")
    if not fill.granted:
        return _verdict(False, f"the first request was refused, with {mib(fill.used)} of {mib(limit)} in use")
    return _verdict(abs(fill.used - limit) <= SLACK, f"refused at {mib(fill.used)} of {mib(limit)}")


def repeated(first: Fill, second: Fill) -> Verdict:
    """Memory that is still counted after it was freed shows only in what the second round gets."""
    if second.granted < first.granted - SLACK:
        return _verdict(False, f"took {mib(first.granted)}, but only {mib(second.granted)} after freeing it")
    return together(held(first), held(second))


def reported(totals: Mapping[str, int]) -> Verdict:
    if wrong := [f"{name} reports {mib(total)}" for name, total in totals.items() if total != SHARE]:
        return _verdict(False, f"{', '.join(wrong)}, not the share of {mib(SHARE)}")
    return _verdict(bool(totals), f"{', '.join(totals)}: {mib(SHARE)}")


def reused(freed: int, regained: int, seconds: float, used: int) -> Verdict:
    if used > SHARE + SLACK:
        return _verdict(False, f"the others then held {mib(used)} of {mib(SHARE)}")
    detail = f"another process took {mib(regained)} of the killed one's {mib(freed)} in {seconds:.2f} s"
    return _verdict(0 < freed <= regained and seconds <= REUSE_SECONDS, detail)


def preallocated(fill: Fill, fraction: float) -> Verdict:
    """JAX takes `fraction` of the total that it is told, and refuses by itself once that is full."""
    wanted = fraction * SHARE
    fits = fill.refused and abs(fill.granted - wanted) <= SLACK and wanted - SLACK <= fill.used <= SHARE + SLACK
    return _verdict(fits, f"took {mib(fill.granted)}, where {fraction:.0%} of the share is {mib(wanted)}")


def computed(before: bool, after: bool) -> Verdict:
    wrong = f"a wrong result {'after' if before else 'before'} running out of memory"
    return _verdict(before and after, "right results" if before and after else wrong)


def shared(alone: float, rates: Mapping[int, float]) -> Verdict:
    """`rates` has the work done in a second by each tenant, by its cores, and `alone` that of one with no limit."""
    if alone <= 0:
        return _verdict(False, "no work was done with no limit")
    parts = {cores: 100 * rate / alone for cores, rate in rates.items()}
    detail = ", ".join(f"{cores} cores did {part:.0f}%" for cores, part in parts.items())
    return _verdict(all(abs(part - cores) <= POINTS for cores, part in parts.items()), f"{detail} of the work alone")


def slowdown(without: Sequence[float], under: Sequence[float]) -> Verdict:
    """Each has the best seconds per launch of several processes. Those with no library show how much is noise."""
    plain, limited = median(without), median(under)
    slower, noise = limited / plain - 1, max(without) / min(without) - 1
    detail = f"a launch takes {limited * 1e9:.0f} ns against {plain * 1e9:.0f} ns ({slower:+.1%})"
    if noise > max(MOST_SLOWDOWN, abs(slower - MOST_SLOWDOWN)):
        return Verdict(Outcome.SKIPPED, f"too noisy to judge, as runs with no library differ by {noise:.0%}; {detail}")
    return _verdict(slower < MOST_SLOWDOWN, detail)


def exit_status(outcomes: Collection[Outcome]) -> int:
    """A run that only skipped has shown nothing."""
    return 1 if Outcome.FAILED in outcomes else 0 if Outcome.PASSED in outcomes else 2

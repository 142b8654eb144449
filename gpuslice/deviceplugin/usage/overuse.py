"""Decides when memory use deserves an Event or an eviction."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from gpuslice.core.quantity import MIB
from gpuslice.core.settings.plugin import OveruseSettings
from gpuslice.deviceplugin.usage.containers import Usage, Use

Key = TypeVar("Key", bound=Hashable)

# Events expire after an hour, so a lasting condition is repeated; a flickering one is not repeated any sooner.
REPORT_EVERY_SECONDS = 600.0
# A disruption budget may refuse an eviction for as long as it likes.
EVICT_EVERY_SECONDS = 10.0
# A process that has just ended has no cgroup either.
_SURVEYS_BEFORE_OUTSIDE = 3


class Verdict(NamedTuple):
    report: list[Use]
    evict: list[Use]
    # UUIDs of cards with memory in use outside Kubernetes.
    report_outside: list[str]


class _Throttle(Generic[Key]):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._last: dict[Key, float] = {}

    def due(self, keys: Iterable[Key], now: float) -> list[Key]:
        self._last = {key: last for key, last in self._last.items() if now - last < self._seconds}
        due = [key for key in keys if key not in self._last]
        self._last.update(dict.fromkeys(due, now))
        return due


class OveruseJudge:
    def __init__(self, settings: OveruseSettings) -> None:
        self._settings = settings
        self._over_since: dict[tuple[str, str, str], float] = {}
        self._outside_surveys: dict[tuple[str, int], int] = {}
        self._reports = _Throttle[tuple[str, str, str]](REPORT_EVERY_SECONDS)
        self._outside_reports = _Throttle[str](REPORT_EVERY_SECONDS)
        self._evictions = _Throttle[str](EVICT_EVERY_SECONDS)

    def judge(self, usage: Usage, now: float) -> Verdict:
        over = {
            (use.pod.uid, use.container, use.uuid): use
            for use in usage.containers
            if use.used_bytes > use.granted_bytes + self._settings.tolerance_mib * MIB
        }
        self._over_since = {key: self._over_since.get(key, now) for key in over}
        overdue = {
            use.pod.uid: use
            for key, use in over.items()
            if self._may_evict(use) and now - self._over_since[key] >= self._settings.grace_seconds
        }
        self._outside_surveys = {
            (uuid, pid): self._outside_surveys.get((uuid, pid), 0) + 1
            for uuid, processes in usage.outside.items()
            for pid in processes
        }
        lasting = {uuid for (uuid, _), surveys in self._outside_surveys.items() if surveys >= _SURVEYS_BEFORE_OUTSIDE}
        return Verdict(
            [over[key] for key in self._reports.due(over, now)],
            [overdue[uid] for uid in self._evictions.due(overdue, now)],
            self._outside_reports.due(sorted(lasting), now),
        )

    def _may_evict(self, use: Use) -> bool:
        """Whether the pod may be evicted. One with no record may be a monitoring agent, or an earlier plugin's."""
        return self._settings.evict and use.pod.record is not None and not use.pod.terminating

    def warning(self, use: Use) -> str:
        threat = f", or the pod is evicted after {self._settings.grace_seconds:g} s" if self._may_evict(use) else ""
        return describe_use(use) + threat


def describe_use(use: Use) -> str:
    uses = f"container {use.container} uses {math.ceil(use.used_bytes / MIB)} MiB of card {use.uuid}"
    share = f"its share is {use.granted_bytes // MIB} MiB" if use.granted_bytes else "it has no share of that card"
    return f"{uses} and {share}; ask for more GPU memory or make it use less"


def describe_outside(uuid: str, processes: Mapping[int, int]) -> str:
    return (
        f"{math.ceil(sum(processes.values()) / MIB)} MiB of card {uuid} is in use outside Kubernetes "
        f"(process IDs {', '.join(map(str, sorted(processes)[:10]))}); "
        "if that lasts and exceeds plugin.outsideUse.toleranceMiB, pods are not granted it until those processes stop"
    )

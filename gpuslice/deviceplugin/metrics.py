"""The device plugin's Prometheus metrics."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from prometheus_client import Counter, Gauge

_Labels = TypeVar("_Labels", bound=tuple[str, ...])

_CARD = ("uuid",)
_POD = ("namespace", "pod")
_SHARE = (*_POD, "container", "uuid")
# A pod often ends at its first refusal, and Prometheus must still get to scrape that.
LINGER_SECONDS = 600

REGISTERED = Gauge("gpuslice_plugin_registered", "1 while kubelet is connected to the plugin.")
CALLS = Counter("gpuslice_plugin_calls", "kubelet's calls for a container.", ("call", "outcome"))
HEALTHY = Gauge("gpuslice_gpu_healthy", "1 while the card can take new pods.", _CARD)
XIDS = Counter("gpuslice_gpu_xid_errors", "Xids, of applications and of hardware.", (*_CARD, "xid"))
CAPACITY = Gauge("gpuslice_gpu_memory_capacity_bytes", "The card's memory without the driver's reserve.", _CARD)
USED = Gauge("gpuslice_gpu_memory_used_bytes", "The card's memory in use, by anyone.", _CARD)
OUTSIDE = Gauge("gpuslice_gpu_memory_outside_bytes", "The card's memory in use by processes in no pod.", _CARD)
CONTAINER_USED = Gauge("gpuslice_container_memory_used_bytes", "What a container uses of a card.", _SHARE)
CONTAINER_GRANTED = Gauge("gpuslice_container_memory_granted_bytes", "What a container may use of a card.", _SHARE)
CORES = Gauge("gpuslice_gpu_cores_used", "The percentage of the card's time in use, by anyone.", _CARD)
CONTAINER_CORES = Gauge("gpuslice_container_cores_used", "The percentage of a card's time that it uses.", _SHARE)
CONTAINER_CORES_GRANTED = Gauge("gpuslice_container_cores_granted", "A container's cores of a card, of 100.", _SHARE)
COMPUTE_SECONDS = Counter("gpuslice_container_compute_seconds", "Time for which a container had the card.", _SHARE)
IDLE_SECONDS = Gauge("gpuslice_pod_idle_seconds", "How long a running pod with a share has not computed.", _POD)
IDLE = Gauge("gpuslice_pod_idle", "1 once a pod has not computed for plugin.idle.seconds.", _POD)
IDLE_EVICTIONS = Counter("gpuslice_idle_evictions", "Pods evicted for holding a share without computing.")
REFUSED = Counter("gpuslice_container_allocations_refused", "Allocations refused as past the share.", _SHARE)
EVICTIONS = Counter("gpuslice_overuse_evictions", "Pods evicted for using more than their share.")
UNREADABLE = Gauge("gpuslice_plugin_unreadable_pods", "Unfinished pods on this node whose record cannot be used.")

# From zero, so that Prometheus sees the first refusal as an increase.
for _call in ("allocate", "prestart"):
    for _outcome in ("ok", "refused"):
        CALLS.labels(_call, _outcome)


def show_only(gauge: Gauge, values: Mapping[_Labels, float | None]) -> None:
    """Replaces all of the gauge's series, so that those of departed cards and containers, and unknown ones, go."""
    gauge.clear()
    for labels, value in values.items():
        if value is not None:
            gauge.labels(*labels).set(value)


class Following:
    """Makes a counter follow counts that are kept elsewhere, and that may fall back."""

    def __init__(self, counter: Counter, clock: Callable[[], float] = time.monotonic) -> None:
        self._counter = counter
        self._clock = clock
        self._last: dict[tuple[str, ...], float] = {}
        self._kept_until: dict[tuple[str, ...], float] = {}

    def follow(self, counts: Mapping[tuple[str, ...], float | None]) -> None:
        """Drops the series that `counts` lacks, once their last rise has lingered. None means unknown."""
        now = self._clock()
        self._last = {labels: last for labels, last in self._last.items() if labels in counts}
        for labels, count in counts.items():
            last = self._last.get(labels, 0)
            self._last[labels] = last if count is None else count
            rise = max(self._last[labels] - last, 0)
            self._counter.labels(*labels).inc(rise)
            self._kept_until[labels] = now + LINGER_SECONDS if rise else self._kept_until.get(labels, now)
        for labels in self._kept_until.keys() - counts.keys():
            if self._kept_until[labels] <= now:
                self._counter.remove(*labels)
                del self._kept_until[labels]

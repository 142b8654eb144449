"""Keeps what each pod on the node uses now, its peaks, and when it last worked. It reads no clock and no card.

Whatever could have been a pod's work restarts its idle time, so a gap in the measurements never counts as idleness.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuslice.core.usage import CardUsage, PodUsage, ShareUsage, UsageReport
from gpuslice.deviceplugin.pods import Pod
from gpuslice.deviceplugin.usage.containers import Use, tenants_by_cgroup
from gpuslice.deviceplugin.usage.sampling import LONGEST_GAP_SECONDS, UNTRACED, Span

# Cores are averaged over this long, since a card is either wholly a process's or not at all.
AVERAGE_SECONDS = 10.0
# The driver samples as seldom as once a second.
_SHORTEST_AVERAGE_SECONDS = 2.0

# By pod UID, container and card UUID.
_Refusals = Mapping[tuple[str, str, str], int | None]


class CardReading(NamedTuple):
    """What one probe, and the sampling since the one before, found on a card."""

    memory_bytes: int | None
    # Whether NVML shows the processes on it.
    lists_processes: bool
    spans: Sequence[Span] = ()


class Idle(NamedTuple):
    pod: Pod
    # When it last worked or could have. It is the same throughout one stretch of idleness.
    since: float
    seconds: float


@dataclass
class Share:
    """One container's use of one card. None is unknown."""

    memory_bytes: int | None = None
    peak_memory_bytes: int | None = None
    cores: float | None = None
    peak_cores: float | None = None
    compute_seconds: float | None = None


@dataclass
class Tenant:
    pod: Pod
    worked_at: float
    seen_running_at: float | None = None
    # By container and card UUID.
    shares: dict[tuple[str, str], Share] = field(default_factory=dict)
    idle: Idle | None = None


class _Traced(NamedTuple):
    """A span, with its work sorted by pod UID and container."""

    span: Span
    work: Mapping[tuple[str, str], float | None]

    @property
    def blind(self) -> bool:
        """Whether someone may have worked without being named."""
        return self.span.work is None or UNTRACED in self.span.work

    def seconds_of(self, uid: str, container: str) -> float | None:
        unnamed = self.blind or (uid, "") in self.work
        return self.work.get((uid, container), None if unnamed else 0.0)


class History:
    """Holds a fixed amount for each unfinished pod of the node, and forgets a pod when it ends."""

    def __init__(self) -> None:
        self.tenants: dict[str, Tenant] = {}
        self.cards: dict[str, CardUsage] = {}
        self._recent: dict[str, deque[_Traced]] = {}
        self._now = 0.0

    def update(self, cards: Mapping[str, CardReading], uses: Iterable[Use], pods: Collection[Pod], now: float) -> None:
        self._now = now
        self.tenants = {pod.uid: self.tenants.get(pod.uid) or Tenant(pod, now) for pod in pods if not pod.finished}
        for pod in pods:
            if not pod.finished:
                self._take_pod(pod, cards)
        self._take_memory(cards, uses)
        self._recent = {uuid: self._recent.get(uuid, deque()) for uuid in cards}
        for uuid, card in cards.items():
            for span in card.spans:
                self._take_span(uuid, span if card.lists_processes else span._replace(work=None), pods)
            if (recent := self._recent[uuid]) and now - recent[-1].span.end > LONGEST_GAP_SECONDS:
                recent.clear()
        self.cards = {
            uuid: CardUsage(memory_bytes=card.memory_bytes, cores=_cores((t, t.span.busy) for t in self._recent[uuid]))
            for uuid, card in cards.items()
        }
        for tenant in self.tenants.values():
            self._settle(tenant, cards)

    def report(self, refusals: _Refusals) -> UsageReport:
        pods = {uid: self._usage_of(tenant, refusals) for uid, tenant in self.tenants.items() if tenant.shares}
        return UsageReport(cards=self.cards, pods=pods)

    def _take_pod(self, pod: Pod, cards: Collection[str]) -> None:
        tenant = self.tenants[pod.uid]
        if pod.running and not tenant.pod.running:
            # A slow start is not held against a program that has only now begun.
            tenant.worked_at = self._now
        tenant.pod = pod
        for container, grants in pod.record.containers.items() if pod.record else ():
            for grant in grants:
                if grant.uuid in cards:
                    tenant.shares.setdefault((container, grant.uuid), Share())

    def _take_memory(self, cards: Mapping[str, CardReading], uses: Iterable[Use]) -> None:
        used = {(use.pod.uid, use.container, use.uuid): use.used_bytes for use in uses}
        for uid, container, uuid in used:
            if uid in self.tenants:
                self.tenants[uid].shares.setdefault((container, uuid), Share())
        for uid, tenant in self.tenants.items():
            for (container, uuid), share in tenant.shares.items():
                amount = used.get((uid, container, uuid), 0) if uuid in cards and cards[uuid].lists_processes else None
                # The driver's samples can miss brief work, and an allocation is work.
                if amount != share.memory_bytes:
                    tenant.worked_at = self._now
                share.memory_bytes = amount
                if amount is not None:
                    share.peak_memory_bytes = max(amount, share.peak_memory_bytes or 0)

    def _take_span(self, uuid: str, span: Span, pods: Collection[Pod]) -> None:
        work: dict[tuple[str, str], float | None] = {}
        for cgroup, owner in tenants_by_cgroup(span.work or (), pods).items():
            before, seconds = work.get(owner, 0.0), (span.work or {})[cgroup]
            work[owner] = None if before is None or seconds is None else before + seconds
        traced, recent = _Traced(span, work), self._recent[uuid]
        recent.append(traced)
        while span.end - recent[0].span.end >= AVERAGE_SECONDS:
            recent.popleft()
        for uid, container in work:
            if tenant := self.tenants.get(uid):
                tenant.worked_at = max(tenant.worked_at, span.end)
                if container:
                    tenant.shares.setdefault((container, uuid), Share())
        for uid, tenant in self.tenants.items():
            for (container, card), share in tenant.shares.items():
                if card != uuid:
                    continue
                if traced.blind:
                    tenant.worked_at = max(tenant.worked_at, span.end)
                if (seconds := traced.seconds_of(uid, container)) is not None:
                    share.compute_seconds = (share.compute_seconds or 0) + seconds
                if (cores := self._cores_of(uid, container, uuid)) is not None:
                    share.peak_cores = max(cores, share.peak_cores or 0)

    def _cores_of(self, uid: str, container: str, uuid: str) -> float | None:
        return _cores((each, each.seconds_of(uid, container)) for each in self._recent.get(uuid, ()))

    def _settle(self, tenant: Tenant, cards: Mapping[str, CardReading]) -> None:
        pod = tenant.pod
        for (container, uuid), share in tenant.shares.items():
            share.cores = self._cores_of(pod.uid, container, uuid)
        if tenant.seen_running_at is None and (pod.running or pod.container_ids):
            tenant.seen_running_at = self._now
        latest = [
            recent[-1] if (recent := self._recent.get(grant.uuid)) and cards[grant.uuid].lists_processes else None
            for grant in pod.held
        ]
        ends = [each.span.end for each in latest if each and not each.blind]
        if ends and len(ends) == len(latest):
            # Up to the last measurement, and not to the present.
            tenant.idle = Idle(pod, tenant.worked_at, max(0.0, min(ends) - tenant.worked_at))
        else:
            tenant.worked_at, tenant.idle = self._now, None

    def _usage_of(self, tenant: Tenant, refusals: _Refusals) -> PodUsage:
        containers: dict[str, dict[str, ShareUsage]] = {}
        for (container, uuid), share in tenant.shares.items():
            containers.setdefault(container, {})[uuid] = ShareUsage(
                memory_bytes=share.memory_bytes,
                peak_memory_bytes=share.peak_memory_bytes,
                cores=share.cores,
                peak_cores=share.peak_cores,
                refusals=refusals.get((tenant.pod.uid, container, uuid)),
            )
        return PodUsage(
            containers=containers,
            idle_seconds=round(tenant.idle.seconds, 1) if tenant.idle else None,
            observed_seconds=0 if tenant.seen_running_at is None else round(self._now - tenant.seen_running_at, 1),
        )


def _cores(amounts: Iterable[tuple[_Traced, float | None]]) -> float | None:
    """The average over the spans whose amount is known, or None if the last is not."""
    listed = [(each.span.seconds, amount) for each, amount in amounts]
    known = [(seconds, amount) for seconds, amount in listed if amount is not None]
    whole = sum(seconds for seconds, _ in known)
    if whole < _SHORTEST_AVERAGE_SECONDS or listed[-1][1] is None:
        return None
    return round(min(100.0, 100 * sum(amount for _, amount in known) / whole), 1)

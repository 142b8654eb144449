"""Weighs a pod or a template against its namespace's quotas on GPU memory and cores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.cluster_view import ClusterView, Preview, Turnover
from gpuslice.core.errors import Finding, counted, listed
from gpuslice.core.native_quota import CHARGED
from gpuslice.core.objects import Pod
from gpuslice.core.pods import requested
from gpuslice.core.quantity import MIB
from gpuslice.core.quota import CapUse, OverQuota, least_granted, most_granted
from gpuslice.core.quota_scopes import pod_scope
from gpuslice.core.request.model import PodRequest
from webhook.context import Context
from webhook.mutation.quota import as_charged, knows_charges
from webhook.templates.template import PodTemplate
from webhook.updates.model import Rollout, is_placed, uids

_FIX = "ask for less, or have the quota raised"


class Short(NamedTuple):
    """How many of a workload's new pods fit under its quotas, and the cap that stops the next."""

    fitting: int
    needed: int
    over: OverQuota

    def __str__(self) -> str:
        if self.needed == 1:
            return f"its new pod {_fate(self.over)}: {self.over.numbers}"
        if not self.fitting:
            return f"its {self.needed} new pods {_fate(self.over)}: {self.over.numbers}"
        fit = (
            f"{self.fitting} of its {self.needed} new pods {'fits' if self.fitting == 1 else 'fit'} under the quota now"
        )
        return f"{fit}, and the next {_fate(self.over)}: {self.over.numbers}"

    @property
    def warning(self) -> Finding:
        return Finding("spec", f"{self}; {_FIX}")


@dataclass(frozen=True, slots=True)
class QuotaRoom:
    """The caps that cover one pod or template. Each has its present use, and the least that one such pod takes."""

    caps: Sequence[OverQuota] = ()
    # For a preview's last line.
    unweighed: Sequence[str] = ()

    def short_of(self, pods: int) -> Short | None:
        """What stops that many more pods, if anything does."""
        found = (Short(fit, pods, _after(cap, fit)) for cap in self.caps if (fit := _fitting(cap, pods)) < pods)
        return min(found, key=lambda short: (not short.over.never_fits, short.fitting), default=None)

    def when_empty(self) -> "QuotaRoom":
        return QuotaRoom([cap._replace(used=0) for cap in self.caps])

    def applied(self, preview: Preview, replicas: int, turnover: Turnover, rollout: Rollout) -> Preview:
        """The allocator's preview, cut short where Kubernetes would refuse to create a pod."""
        for cap in (each for each in self.caps if each.cap.key == CHARGED):
            fitting, over = _play(cap, replicas, turnover, rollout)
            if fitting >= replicas or (fitting > preview.replicas_fitting and not preview.at_least):
                continue
            why = f"{over.numbers}, so Kubernetes refuses to create the pod"
            preview = replace(preview, shortfall=why, replicas_fitting=fitting, at_least=False, over_quota=over)
            preview = preview if fitting else replace(preview, node=None, containers={}, preemption=None)
        return preview


NO_QUOTA = QuotaRoom()


def has_caps(namespace: str, cluster: ClusterView) -> bool:
    return bool(cluster.quota_uses(namespace)) or any(quota.charged for quota in cluster.native_quotas(namespace) or ())


def quota_room(template: PodTemplate, request: PodRequest, namespace: str, cluster: ClusterView) -> QuotaRoom:
    """`request` has the charges of its containers, if they are known."""
    honoured, native = cluster.quota_uses(namespace), cluster.native_quotas(namespace)
    if honoured is None or native is None:
        return QuotaRoom(unweighed=["quota"])
    if not honoured and not native:
        return NO_QUOTA
    scope = pod_scope(template.spec)
    if not template.is_pod and not scope.priority_class:
        scope = scope._replace(priority_class=cluster.default_priority_class())
    native = [quota for quota in native if quota.covers(scope)]
    caps = []
    if uses := [use for use in honoured if use.cap.covers(scope) and not use.cap.problem]:
        least = least_granted(request, cluster.card_sizes(template.spec, request))
        caps += [OverQuota(*use, least.of(use.cap.capped)) for use in uses]
    caps += [OverQuota(*quota.charged, _charge_mib(request)) for quota in native if quota.charged]
    others = sorted({key for quota in native for key in quota.other_keys})
    return QuotaRoom(caps, [f"quota on {listed(others, 4).replace(', ', ' and ')}"] if others else [])


def pod_warnings(pod: PodTemplate, request: PodRequest, namespace: str, context: Context) -> list[Finding]:
    """Says that a new pod will wait. Kubernetes itself tells of one that is over what it counts."""
    cluster = context.cluster
    if not has_caps(namespace, cluster):
        return []
    known = as_charged(pod.spec, request, context) if knows_charges(request, context) else request
    room = quota_room(pod, known, namespace, cluster)
    honoured = QuotaRoom([cap for cap in room.caps if cap.cap.key != CHARGED])
    most = most_granted(request, cluster.card_sizes(pod.spec, request))
    over = None
    # Only a preview can tell what a pod takes if that depends on the cards with room, and it is dearer than the bounds.
    if any(most.of(cap.cap.capped) > max(cap.wanted, cap.cap.hard - cap.used) for cap in honoured.caps):
        over = cluster.in_namespace(namespace).preview(pod.spec, request).over_quota
    if over and not over.cap.problem:
        honoured = QuotaRoom([over])
        room = QuotaRoom([over, *room.caps])
    if larger := larger_than_cap(pod, request, room):
        return larger
    if (short := honoured.short_of(1)) is None:
        return []
    until = (
        "for room on cards where it takes less" if short.over.less_elsewhere else "until others of its namespace end"
    )
    return [_at_request(pod, request, f"this pod will wait {until}: {short.over.numbers}; {_FIX}")]


def larger_than_cap(template: PodTemplate, request: PodRequest, room: QuotaRoom) -> list[Finding]:
    if (over := next((cap for cap in room.caps if cap.never_fits), None)) is None:
        return []
    is_charge = over.cap.key == CHARGED
    verb, fate = ("is charged", "Kubernetes refuses it") if is_charge else ("takes", "it will not be placed")
    message = f"one pod {verb} at least {over.cap.amount(over.wanted)}, and {over.cap}"
    return [_at_request(template, request, f"{message}, so {fate}; {_FIX}")]


def more_than_cap(template: PodTemplate, room: QuotaRoom) -> list[Finding]:
    """Says that a template's replicas could not all run, even with no other pod in the namespace."""
    if (short := room.when_empty().short_of(template.replicas or 1)) is None:
        return []
    over = short.over
    most = f"at most {short.fitting} of its {counted(short.needed, 'pod')} can run at once"
    return [Finding("spec", f"{most}: each takes {over.cap.amount(over.wanted)} or more, and {over.cap}; {_FIX}")]


def charged_mib(pod: Pod) -> int:
    """What Kubernetes counts for a stored pod."""
    return requested(pod["spec"], names.TOTAL_MEMORY) // MIB


def _fate(over: OverQuota) -> str:
    return "will be refused" if over.cap.key == CHARGED else "will wait"


def _at_request(template: PodTemplate, request: PodRequest, message: str) -> Finding:
    origin = request.containers[0].origin if len(request.containers) == 1 else None
    return template.located([origin.finding(message) if origin else Finding(template.spec_path, message)])[0]


def _charge_mib(request: PodRequest) -> int:
    return request.most_mib or least_granted(request, ()).memory_mib


def _fitting(cap: OverQuota, pods: int) -> int:
    return min(pods, CapUse(cap.cap, cap.used).left // cap.wanted) if cap.wanted else pods


def _after(cap: OverQuota, pods: int) -> OverQuota:
    return cap._replace(used=cap.used + pods * cap.wanted)


def _play(cap: OverQuota, replicas: int, turnover: Turnover, rollout: Rollout) -> tuple[int, OverQuota]:
    """How many pods Kubernetes would let the rollout create, and the cap as it stands after them."""
    pods = (*rollout.current, *rollout.leaving, *rollout.outdated)
    covered = (pod for pod in pods if cap.cap.covers(pod_scope(pod["spec"])))
    charges = {pod["metadata"]["uid"]: charged_mib(pod) for pod in covered}
    # A pod that waits for a card is among the replicas to place, and has been counted already.
    waiting = uids(pod for pod in rollout.current if not is_placed(pod))
    cap = cap._replace(used=max(0, cap.used - sum(charges.get(uid, 0) for uid in (*turnover.gone, *waiting))))
    replaced = turnover.replaced[:replicas]
    for created, uid in enumerate(replaced):
        if not _fitting(cap, 1):
            return created, cap
        cap = cap._replace(used=max(0, cap.used + cap.wanted - charges.get(uid, 0)))
    rest = _fitting(cap, replicas - len(replaced))
    return len(replaced) + rest, _after(cap, rest)

"""Describes, for a dry run, where the allocator would place each pod."""

from collections.abc import Sequence

from gpuslice.core.cluster_view import ClusterView, Preview, PreviewCard
from gpuslice.core.errors import counted, quoted
from gpuslice.core.older_views import completed
from gpuslice.core.request.model import PodRequest
from webhook.mutation.pod import with_node_name_as_affinity
from webhook.templates.template import PodTemplate
from webhook.updates.model import Rollout
from webhook.updates.rollouts import ROOM_GIVEN_BACK
from webhook.validation.forecast import Forecast, forecast
from webhook.validation.gangs.outlook import Outlook
from webhook.validation.gangs.previews import gang_lines, is_forming, unweighed_of, would_start
from webhook.validation.kueue import as_dequeued
from webhook.validation.quota_room import NO_QUOTA, quota_room

# Each preview is a placement search, and admission shares a thread with the allocator.
MOST_TEMPLATES = 8
_PREFIX = "gpuslice preview"


def preview_lines(
    requests: list[tuple[PodTemplate, PodRequest]],
    cluster: ClusterView,
    *,
    updating: bool = False,
    namespace: str = "",
    gangs: Sequence[Outlook] = (),
) -> list[str]:
    """Previews each template's replicas on top of the pods that the cluster has."""
    unweighed = [ROOM_GIVEN_BACK] if updating else []
    rollouts = [Rollout(max(template.replicas or 1, 1), not_considered=unweighed) for template, _ in requests]
    return preview_rollouts(requests, rollouts, completed(cluster), namespace, gangs)[0]


def preview_rollouts(
    requests: list[tuple[PodTemplate, PodRequest]],
    rollouts: Sequence[Rollout],
    cluster: ClusterView,
    namespace: str,
    gangs: Sequence[Outlook] = (),
) -> tuple[list[str], list[Forecast]]:
    """The lines that preview the templates' rollouts, and the forecast of each."""
    lines: list[str] = []
    forecasts: list[Forecast] = []
    unweighed: list[str] = []
    for (template, request), rollout in zip(requests[:MOST_TEMPLATES], rollouts, strict=False):
        # Kubernetes applies its own quotas to the dry run of a pod.
        room = NO_QUOTA if template.is_pod else quota_room(template, request, namespace, cluster)
        own = [gang for gang in gangs if gang.has(template.spec_path)]
        forming = [*filter(is_forming, own)]
        found = forecast(
            with_node_name_as_affinity(as_dequeued(template, request, cluster)),
            request,
            rollout,
            cluster.in_namespace(namespace),
            room,
            forming[0].preview_after if forming else None,
        )
        prefix = f"{_PREFIX} of {template.spec_path}" if len(requests) > 1 else _PREFIX
        said = [*found.lines, *(_place(found.first, rollout) if found.first else [])]
        if template.queue and rollout.needed:
            queue = quoted(template.queue)
            lines.append(f"{prefix}: Kueue must first admit it to the queue {queue}; the rest holds if it did so now")
            unweighed.append("the queue's quota and flavors")
        if forming:
            lines += [f"{_PREFIX}: {line}" for gang in forming for line in gang_lines(gang, found.short)]
            said = [*found.lines] if _goes_on(forming[0], rollout) else []
        lines += [f"{prefix}: {line}" for line in (*said, *rollout.remarks)]
        forecasts.append(found)
        unweighed += [*found.not_considered, *rollout.not_considered]
        if not rollout.needed and not rollout.per_node:
            continue
        unweighed += [*template.not_considered, *(each for gang in own for each in unweighed_of(gang))]
        # The API server applies these to a pod before we see it, and to a template not at all.
        if not template.is_pod:
            unweighed += [*room.unweighed, "LimitRange defaults"]
            if template.spec.get("runtimeClassName"):
                unweighed.append("the RuntimeClass's node selector, tolerations and overhead")
        if template.partial:
            unweighed.append("what a runtime or base template adds")
    as_one = any(is_forming(gang) and all(gang.has(each.spec_path) for each, _ in requests) for gang in gangs)
    if len(requests) > 1 and not as_one:
        unweighed.append("the room that this object's other templates take")
    if len(requests) > MOST_TEMPLATES:
        unweighed.append(f"templates after the first {MOST_TEMPLATES}")
    caveat = f"; not considered: {', '.join(dict.fromkeys(unweighed))}" if unweighed else ""
    return [*dict.fromkeys(lines), f"{_PREFIX}: nothing is reserved{caveat}"], forecasts


def _goes_on(gang: Outlook, rollout: Rollout) -> bool:
    """Whether the gang would start, and more of the template's pods would then be placed alone."""
    members = gang.members
    return would_start(gang) and gang.rollout is not None and members.total == rollout.replicas > members.size


def _place(preview: Preview, rollout: Rollout) -> list[str]:
    subject = "would run" if rollout.replicas == 1 else f"the first {'new one ' * bool(rollout.placed)}would run"
    lines = [
        f"{subject} on node {preview.node}, {f'container {name}' if name else 'its container'} on {_card(card)}"
        for name, cards in preview.containers.items()
        for card in cards
    ]
    return lines + _preemption(preview)


def _card(card: PreviewCard) -> str:
    return f"card {card.index} ({card.model}, {card.uuid}), taking {card.granted_mib} of {card.free_mib} MiB free"


def _preemption(preview: Preview) -> list[str]:
    if preview.preemption is None:
        return []
    # Whoever may create a pod can ask for a preview, and need not be allowed to read other namespaces.
    node, victims = preview.preemption
    evicted = counted(len(victims), "lower-priority pod")
    where = f"on node {node}{' and elsewhere' * preview.preempts_elsewhere}"
    return [f"it could preempt {evicted} {where}, disruption budgets allowing"]

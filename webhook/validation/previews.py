"""Describes, for a dry run, where the allocator would place each pod."""

from collections.abc import Sequence

import jsonpatch

from gpuslice.core.cluster_view import ClusterView, Preview, PreviewCard
from gpuslice.core.errors import counted, quoted
from gpuslice.core.older_views import completed
from gpuslice.core.rawjson import Json, sequence
from gpuslice.core.request.model import PodRequest
from webhook.mutation.pod import node_name_as_affinity
from webhook.templates.template import PodTemplate
from webhook.updates.model import Rollout
from webhook.updates.rollouts import ROOM_GIVEN_BACK
from webhook.validation.forecast import Forecast, forecast
from webhook.validation.quota_room import NO_QUOTA, quota_room

# Each preview is a placement search, and admission shares a thread with the allocator.
MOST_TEMPLATES = 8
_PREFIX = "gpuslice preview"


def preview_lines(
    requests: list[tuple[PodTemplate, PodRequest]], cluster: ClusterView, *, updating: bool = False, namespace: str = ""
) -> list[str]:
    """Previews each template's replicas on top of the pods that the cluster has."""
    unweighed = [ROOM_GIVEN_BACK] if updating else []
    rollouts = [Rollout(max(template.replicas or 1, 1), not_considered=unweighed) for template, _ in requests]
    return preview_rollouts(requests, rollouts, completed(cluster), namespace)[0]


def preview_rollouts(
    requests: list[tuple[PodTemplate, PodRequest]], rollouts: Sequence[Rollout], cluster: ClusterView, namespace: str
) -> tuple[list[str], list[Forecast]]:
    """The lines that preview the templates' rollouts, and the forecast of each."""
    lines: list[str] = []
    forecasts: list[Forecast] = []
    unweighed: list[str] = []
    for (template, request), rollout in zip(requests[:MOST_TEMPLATES], rollouts, strict=False):
        # Kubernetes applies its own quotas to the dry run of a pod.
        room = NO_QUOTA if template.is_pod else quota_room(template, request, namespace, cluster)
        found = forecast(
            _as_admitted(_as_dequeued(template, request, cluster)),
            request,
            rollout,
            cluster.in_namespace(namespace),
            room,
        )
        prefix = f"{_PREFIX} of {template.spec_path}" if len(requests) > 1 else _PREFIX
        place = _place(found.first, rollout) if found.first else []
        if template.queue and rollout.needed:
            queue = quoted(template.queue)
            lines.append(f"{prefix}: Kueue must first admit it to the queue {queue}; the rest holds if it did so now")
            unweighed.append("the queue's quota and flavors")
        lines += [f"{prefix}: {line}" for line in (*found.lines, *place, *rollout.remarks)]
        forecasts.append(found)
        unweighed += [*found.not_considered, *rollout.not_considered]
        if not rollout.needed and not rollout.per_node:
            continue
        unweighed += template.not_considered
        # The API server applies these to a pod before we see it, and to a template not at all.
        if not template.is_pod:
            unweighed += [*room.unweighed, "LimitRange defaults"]
            if template.spec.get("runtimeClassName"):
                unweighed.append("the RuntimeClass's node selector, tolerations and overhead")
        if template.partial:
            unweighed.append("what a runtime or base template adds")
    if len(requests) > 1:
        unweighed.append("the room that this object's other templates take")
    if len(requests) > MOST_TEMPLATES:
        unweighed.append(f"templates after the first {MOST_TEMPLATES}")
    caveat = f"; not considered: {', '.join(dict.fromkeys(unweighed))}" if unweighed else ""
    return [*lines, f"{_PREFIX}: nothing is reserved{caveat}"], forecasts


def _as_dequeued(template: PodTemplate, request: PodRequest, cluster: ClusterView) -> Json:
    """The pod spec, taking a queue's ResourceFlavor to add the tolerations without which no card could be used."""
    taints = cluster.taints_in_the_way(template.spec, request) if template.queue else ()
    added = [{"key": key, "operator": "Exists", "effect": effect} for key, effect in taints]
    return (
        {**template.spec, "tolerations": [*sequence(template.spec, "tolerations"), *added]} if added else template.spec
    )


def _as_admitted(spec: Json) -> Json:
    if not spec.get("nodeName"):
        return spec
    # Only these two keys are patched, so only they are copied.
    pod = {"spec": {key: spec[key] for key in ("nodeName", "affinity") if key in spec}}
    return {**spec, "nodeName": None, **jsonpatch.apply_patch(pod, node_name_as_affinity(spec))["spec"]}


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
    return [f"it could preempt {evicted} on node {node}, disruption budgets allowing"]

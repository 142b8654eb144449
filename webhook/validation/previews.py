"""Describes, for a dry run, where the allocator would place each pod."""

import jsonpatch

from gpuslice.core.cluster_view import ClusterView, Preview, PreviewCard
from gpuslice.core.errors import counted
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import PodRequest
from webhook.mutation.pod import node_name_as_affinity
from webhook.templates.template import PodTemplate

# Each preview is a placement search, and admission shares a thread with the allocator.
MOST_TEMPLATES = 8
_PREFIX = "gpuslice preview"


def preview_lines(
    requests: list[tuple[PodTemplate, PodRequest]], cluster: ClusterView, *, updating: bool = False
) -> list[str]:
    lines: list[str] = []
    unweighed: list[str] = []
    for template, request in requests[:MOST_TEMPLATES]:
        preview = cluster.preview(_as_admitted(template.spec), request, max(template.replicas or 1, 1))
        prefix = f"{_PREFIX} of {template.spec_path}" if len(requests) > 1 else _PREFIX
        lines += [f"{prefix}: {line}" for line in _describe(preview, template.replicas or 1)]
        unweighed += preview.not_considered + template.not_considered
        # The API server applies these to a pod before we see it, and to a template not at all.
        if not template.is_pod:
            unweighed.append("quota")
            if template.spec.get("runtimeClassName"):
                unweighed.append("the RuntimeClass's node selector, tolerations and overhead")
        if template.partial:
            unweighed.append("what a runtime or base template adds")
    if len(requests) > 1:
        unweighed.append("the room that this object's other templates take")
    if len(requests) > MOST_TEMPLATES:
        unweighed.append(f"templates after the first {MOST_TEMPLATES}")
    if updating:
        unweighed.append("the room that this workload's present pods would give back")
    caveat = f"; not considered: {', '.join(dict.fromkeys(unweighed))}" if unweighed else ""
    return [*lines, f"{_PREFIX}: nothing is reserved{caveat}"]


def _as_admitted(spec: Json) -> Json:
    if not spec.get("nodeName"):
        return spec
    # Only these two keys are patched, so only they are copied.
    pod = {"spec": {key: spec[key] for key in ("nodeName", "affinity") if key in spec}}
    return {**spec, "nodeName": None, **jsonpatch.apply_patch(pod, node_name_as_affinity(spec))["spec"]}


def _describe(preview: Preview, replicas: int) -> list[str]:
    if preview.node is None:
        start = "would wait" if replicas == 1 else f"0 of {replicas} replicas fit now"
        return [f"{start}: {preview.shortfall}", *_preemption(preview)]
    subject = "would run" if replicas == 1 else "the first would run"
    lines = [
        f"{subject} on node {preview.node}, {f'container {name}' if name else 'its container'} on {_card(card)}"
        for name, cards in preview.containers.items()
        for card in cards
    ]
    if replicas > 1:
        count = f"{'at least ' if preview.at_least else ''}{preview.replicas_fitting} of {replicas} replicas fit now"
        lines.insert(0, f"{count}; the next would wait: {preview.shortfall}" if preview.shortfall else count)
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

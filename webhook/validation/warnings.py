"""Warns about valid manifests that do not do what their author meant."""

from gpuslice.core import names
from gpuslice.core.errors import Finding
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.pods import Container
from gpuslice.core.rawjson import Json, annotations_of, mapping
from gpuslice.core.request.model import PodRequest
from gpuslice.core.request.selector import deciding_annotations
from gpuslice.core.settings.install import Settings
from webhook.mutation.quota import amount_of
from webhook.templates.template import PodTemplate
from webhook.validation.suggestions import way_to_share

MISPLACED_REQUEST = "this asks for nothing here; it belongs in a container's resources.limits"
# Less than a CUDA context takes, and more than most cards have in GiB.
LEAST_LIKELY_MIB = 100


def tiny_shares(request: PodRequest) -> list[Finding]:
    return [
        c.origin.finding(f"this is {mib} MiB, too little for a CUDA program; for GiB, write {mib}Gi", "memory")
        for c in request.containers
        if c.origin and (mib := c.share.memory_mib) and mib < LEAST_LIKELY_MIB and c.origin.dialect.memory_unit_mib == 1
    ]


def annotations_without_a_share(
    template: PodTemplate, containers: list[Container], settings: Settings
) -> list[Finding]:
    """Warns about GPU annotations on a pod that requests only whole cards, which another device plugin picks."""
    keys = [*deciding_annotations(template.annotations), *template.annotations.keys() & {names.GANG_SIZE}]
    if template.partial or not keys:
        return []
    counts = (n for c in containers for n, value in c.limits.items() if n in settings.resources and amount_of(value))
    if (count := next(counts, None)) is None:
        return []
    message = (
        f"not honoured, because gpuslice does not place a pod with {count} alone; "
        f"{way_to_share(settings.resources[count][0], count)}, or have an operator set wholeGpuPods: claim"
    )
    return [Finding(child(template.annotations_path, MapKey(key)), message) for key in keys]


def annotations_left_behind(workload: Json, templates: list[PodTemplate]) -> list[Finding]:
    """Warns about GPU annotations on a workload's own metadata that reach none of its GPU pods."""
    return [
        Finding(f"metadata.annotations[{key}]", f"pods do not inherit it; move it to {templates[0].annotations_path}")
        for key in deciding_annotations(annotations_of(workload))
        if templates and not any(key in template.annotations for template in templates)
    ]


def requests_beside_containers(template: PodTemplate, settings: Settings) -> list[Finding]:
    """Warns about GPU resources outside a container, such as `predictor.resources`, which a CRD may accept."""
    return [
        Finding(child(template.spec_path, "resources", section, MapKey(name)), MISPLACED_REQUEST)
        for section in ("limits", "requests")
        for name in settings.resources
        if name in mapping(template.spec, "resources", section)
    ]

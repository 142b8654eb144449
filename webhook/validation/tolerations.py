"""Warns when taints keep a pod off every card that it could use. Admission adds no toleration itself."""

from gpuslice.core.cluster_view import ClusterView
from gpuslice.core.errors import Finding
from gpuslice.core.field_path import child
from gpuslice.core.request.model import PodRequest
from webhook.templates.template import UNLESS_MERGED, PodTemplate


def toleration_warnings(template: PodTemplate, request: PodRequest, cluster: ClusterView) -> list[Finding]:
    if not (taints := cluster.taints_in_the_way(template.spec, request)):
        return []
    # The quotes keep a key such as `on` a string in YAML.
    tolerations = " and ".join(f'{{key: "{key}", operator: Exists, effect: {effect}}}' for key, effect in taints)
    message = f"taints keep the pod off every card that it could use, so it will wait; add {tolerations}"
    return [Finding(child(template.spec_path, "tolerations"), message + _unless_added_later(template))]


def _unless_added_later(template: PodTemplate) -> str:
    if template.partial:
        return UNLESS_MERGED
    if template.queue:
        return " (unless a ResourceFlavor of its queue adds that)"
    if template.spec.get("runtimeClassName") and not template.is_pod:
        return " (unless its RuntimeClass brings that)"
    return " (unless whatever lifts its scheduling gate adds that)" if template.spec.get("schedulingGates") else ""

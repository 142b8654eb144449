"""Words what `gpuslice check` says of GPU requests that admission did not read, so that none passes in silence."""

from collections.abc import Iterable, Iterator

from gpuslice.core.errors import Finding, quoted
from gpuslice.core.field_path import Keys, MapKey, child, path_keys
from gpuslice.core.pods import containers_of
from gpuslice.core.rawjson import Json
from gpuslice.core.settings.install import Settings
from webhook.templates.template import PodTemplate
from webhook.validation.gpu_fields import GpuField, gpu_fields
from webhook.validation.other_schedulers import is_theirs
from webhook.validation.pod import is_left_alone
from webhook.validation.warnings import MISPLACED_REQUEST

_IN_TEXT = "not checked, because it is inside a string; check the manifest that is made from it"
_LATER = "not checked until its pods are created"
_UNKNOWN_KIND = f"{_LATER}; add this kind to the setting admission.workloads"
_UNKNOWN_FORM = f"{_LATER}, as it is not written as a container's limits, so no setting can have it checked"
# Their amounts say what a node has, or how Kueue counts.
_NOT_REQUESTS = (("scheduling.koordinator.sh", "Device"), ("config.kueue.x-k8s.io", "Configuration"))
_NO_KIND = "not checked, because this document has no apiVersion and kind; check the manifests that are made from it"
_NO_POD = "not checked, because these are not the annotations of a pod template"
_NO_CONTAINER = "not checked, because gpuslice knows of no container here; it belongs in a container's resources.limits"


def unchecked_object(document: Json, settings: Settings, *, has_kind: bool) -> list[Finding]:
    """Warns about the GPU requests in a document that admission does not read at all."""
    if (str(document.get("apiVersion")).partition("/")[0], document.get("kind")) in _NOT_REQUESTS:
        return []

    def why(field: GpuField) -> str:
        if not has_kind or field.in_text:
            return _IN_TEXT if has_kind else _NO_KIND
        is_readable = field.is_annotation or path_keys(field.path)[-2:-1] in (("limits",), ("requests",))
        return _UNKNOWN_KIND if is_readable else _UNKNOWN_FORM

    return [Finding(f.path, why(f)) for f in _one_for_each_holder(gpu_fields(document, (), settings, loosely=True))]


def unchecked_fields(
    manifest: Json, templates: list[PodTemplate], said: list[Finding], settings: Settings, *, is_custom: bool
) -> list[Finding]:
    """Warns about the GPU requests that admission left aside in a pod or a workload. `said` is what it did find."""
    mentioned = {finding.keys for finding in said}
    read, left = set(mentioned), dict[Keys, str]()
    for template in templates:
        fields = {path_keys(template.written_at(path)): name for path, name in _fields_of(template)}
        scheduler = quoted(template.spec.get("schedulerName"))
        read.update(map(path_keys, template.overridden))
        if is_left_alone(template, settings):
            if path_keys(template.written_at(child(template.spec_path, "schedulerName"))) in mentioned:
                read.update(fields)
            left |= dict.fromkeys(fields, f"not checked, because {scheduler} is in ignoredSchedulers")
        elif is_theirs(template, settings):
            read.update(keys for keys, resource in fields.items() if resource in settings.resources)
            left |= dict.fromkeys(fields, f"not checked, because it is left to {scheduler}")
        else:
            read.update(fields)

    def why(field: GpuField) -> str:
        if reason := left.get(path_keys(field.path)):
            return reason
        if field.in_text:
            return _IN_TEXT
        if field.is_annotation:
            return f"{_NO_POD}; move it to {templates[0].annotations_path}" if templates else _NO_POD
        # The API server would refuse or drop a misindented request. A custom kind may have a use for the field.
        return _NO_CONTAINER if is_custom else MISPLACED_REQUEST

    return [Finding(f.path, why(f)) for f in _one_for_each_holder(gpu_fields(manifest, read, settings, loosely=False))]


def _fields_of(template: PodTemplate) -> Iterator[tuple[str, str | None]]:
    """The path of each annotation and each amount in a template, with the name of the resource for an amount."""
    for key in template.annotations:
        yield child(template.annotations_path, MapKey(key)), None
    for container in containers_of(template.spec):
        for section, amounts in (("limits", container.limits), ("requests", container.requests)):
            for name in amounts:
                yield template.path_of(container, "resources", section, MapKey(name)), name


def _one_for_each_holder(fields: Iterable[GpuField]) -> list[GpuField]:
    """The first field of each container's resources, or of each other map."""
    first: dict[Keys, GpuField] = {}
    for field in fields:
        holder = path_keys(field.path)[:-1]
        first.setdefault(holder[:-1] if holder[-1:] in (("limits",), ("requests",)) else holder, field)
    return list(first.values())

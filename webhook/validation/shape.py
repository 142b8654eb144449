"""Denies wrong types in the fields that admission reads. The API server does so first, but a file is unchecked."""

from gpuslice.core.errors import Finding
from gpuslice.core.field_path import Keys, MapKey, child
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.request.selector import deciding_annotations
from webhook.templates.template import MOST_CONTAINERS, PodTemplate

_EXPECTED: dict[object, str] = {dict: "keys and values", list: "a list", str: "a string"}
_FOUND = {**_EXPECTED, bool: "true or false", int: "a number", float: "a number", type(None): "nothing"}


def pod_shape_problems(pod: Json) -> list[Finding]:
    """Checks the types of a pod's `spec`, `metadata` and `metadata.annotations`."""
    fields = (
        ("spec", pod.get("spec"), dict),
        ("metadata", pod.get("metadata"), dict | None),
        ("metadata.annotations", mapping(pod, "metadata").get("annotations"), dict | None),
    )
    return [_wrong(path, value, dict) for path, value, kind in fields if not isinstance(value, kind)]


def shape_problems(template: PodTemplate) -> list[Finding]:
    spec, path = template.spec, template.spec_path
    problems = [
        _wrong(child(path, key), spec[key], kind)
        for key, kind in (("schedulerName", str), ("nodeName", str), ("affinity", dict))
        if spec.get(key) is not None and not isinstance(spec[key], kind)
    ]
    for key in ("initContainers", "containers"):
        containers = spec.get(key)
        if isinstance(containers, list) and len(containers) > MOST_CONTAINERS:
            message = f"there are {len(containers)}, and gpuslice checks at most {MOST_CONTAINERS}; split the pod"
            problems.append(Finding(child(path, key), message))
        elif isinstance(containers, list):
            for position, container in enumerate(containers):
                if misfit := _misfit(container):
                    keys, value, kind = misfit
                    problems.append(_wrong(child(path, key, position, *keys), value, kind))
        elif containers is not None:
            problems.append(_wrong(child(path, key), containers, list))
    return problems


def annotation_shape_problems(template: PodTemplate) -> list[Finding]:
    """Denies GPU annotations that are not strings, such as a YAML list of models or an unquoted `true`."""
    expected = "one quoted string, with commas between any items"
    return [
        _wrong(child(template.annotations_path, MapKey(key)), value, expected)
        for key, value in deciding_annotations(template.annotations).items()
        if not isinstance(value, str | None)
    ]


def _misfit(container: object) -> tuple[Keys, object, type] | None:
    if not isinstance(container, dict):
        return (), container, dict
    if not isinstance(env := container.get("env"), list | None):
        return ("env",), env, list
    if (resources := container.get("resources")) is None:
        return None
    if not isinstance(resources, dict):
        return ("resources",), resources, dict
    for section in ("limits", "requests"):
        if not isinstance(amounts := resources.get(section), dict | None):
            return ("resources", section), amounts, dict
    return None


def _wrong(path: str, value: object, expected: type | str) -> Finding:
    return Finding(path, f"found {_FOUND.get(type(value), 'another type')}; write {_EXPECTED.get(expected, expected)}")

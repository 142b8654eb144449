"""Deals with `{{...}}`, which a controller such as Argo replaces only when it creates a pod."""

import re
from contextlib import suppress
from typing import Any

from gpuslice.core import names
from gpuslice.core.documents import DocumentError, load_documents
from gpuslice.core.errors import Finding
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.rawjson import Json
from gpuslice.core.request.selector import deciding_annotations
from webhook.templates.template import PodTemplate

SET_BY_PARAMETER = "a parameter sets this"
_PARAMETER = re.compile(r"\{\{(?!\{)[^\n]{0,500}?\}\}")
# Unquoted, YAML would read the braces as maps.
_STAND_IN = "<parameter>"
_MOST_DEFERRED = 1000
_PLACEMENT = ("nodeName", "nodeSelector", "affinity", "tolerations", "priorityClassName", "runtimeClassName")


def has_parameter(value: object) -> bool:
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), str):
            if "{{" in each or _STAND_IN in each:
                return True
        elif isinstance(each, dict | list):
            pending += [*each, *each.values()] if isinstance(each, dict) else each
    return False


def read_embedded(text: str) -> list[Any]:
    """The YAML or JSON documents in a string, with a stand-in for each parameter. Empty if it is neither."""
    with suppress(DocumentError):
        return [each.value for each in load_documents(_PARAMETER.sub(_STAND_IN, text).encode(errors="replace"), "")]
    return []


def set_parameters_aside(template: PodTemplate) -> None:
    """Takes out the fields that parameters set, so that no check or preview takes their text for a value."""
    spec, path, known = template.spec, template.spec_path, len(template.deferred)
    if not spec.get("containers"):
        return
    before = dict(spec)
    for key in _PLACEMENT:
        if has_parameter(spec.get(key)):
            del spec[key]
    if has_parameter(spec.get("schedulerName")):
        del spec["schedulerName"]
        _defer(template, child(path, "schedulerName"))
    for key, value in deciding_annotations(template.annotations).items():
        if has_parameter(value):
            del template.annotations[key]
            _defer(template, child(template.annotations_path, MapKey(key)))
    if has_parameter(template.annotations.get(names.GANG_SIZE)):
        for key in names.GANG_KEYS:
            template.annotations.pop(key, None)
        _defer(template, child(template.annotations_path, MapKey(names.GANG_SIZE)))
    for field in ("initContainers", "containers"):
        if _is_one(spec.get(field)):
            del spec[field]
            _defer(template, child(path, field), hides_names=True)
        elif isinstance(spec.get(field), list):
            spec[field] = [_container(template, each, child(path, field, n)) for n, each in enumerate(spec[field])]
    if len(template.deferred) > known or spec != before:
        template.not_considered += ("what parameters set",)


def _container(template: PodTemplate, container: Any, path: str) -> Any:
    def unless_parameter(value: Any, *keys: str) -> Any:
        if not _is_one(value):
            return value
        _defer(template, child(path, *keys), hides_names=True)
        return {}

    container = unless_parameter(container)
    if not isinstance(container, dict):
        return container
    if _is_one(container.get("env")):
        container = {**container, "env": None}
    if not has_parameter(container.get("resources")):
        return container
    resources = unless_parameter(container["resources"], "resources")
    for section in ("limits", "requests"):
        if isinstance(resources, dict) and section in resources:
            amounts = unless_parameter(resources[section], "resources", section)
            if isinstance(amounts, dict):
                amounts = _amounts(template, amounts, child(path, "resources", section))
            resources = {**resources, section: amounts}
    return {**container, "resources": resources}


def _amounts(template: PodTemplate, amounts: Json, path: str) -> Json:
    """A device's amount stays, so that its name is still checked, and no preview is made of the rest."""
    kept = {}
    for name, value in amounts.items():
        if len(template.deferred) > _MOST_DEFERRED:
            kept[name] = value
        elif has_parameter(name):
            _defer(template, child(path, MapKey(name)), hides_names=True)
        elif not has_parameter(value):
            kept[name] = value
        elif "/" in name:
            kept[name] = value
            _defer(template, child(path, MapKey(name)))
    return kept


def _is_one(value: object) -> bool:
    """Whether a parameter stands where a list or a map belongs."""
    return isinstance(value, str) and has_parameter(value)


def _defer(template: PodTemplate, path: str, *, hides_names: bool = False) -> None:
    template.deferred.append(Finding(path, SET_BY_PARAMETER))
    template.partial |= hides_names

"""Works out what a stored object would be once a manifest is applied to it, without asking the API server."""

import json
from contextlib import suppress
from typing import Any

from gpuslice.core.quantity import quantity_or_none
from gpuslice.core.rawjson import Json, annotations_of, mapping
from gpuslice.core.request.selector import deciding_annotations

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
# These decide where a pod fits and have no default, so one that the manifest lacks has been removed.
_COMPARED_WHOLE = ("resources", "nodeSelector", "affinity", "tolerations", "priorityClassName")
_NEVER_DEFAULTED = (*_COMPARED_WHOLE, "initContainers")


def as_applied(manifest: Json, stored: Json) -> Json:
    """The manifest, with the stored form of each part that it leaves as it is. Only that form has the defaults."""
    last = None
    with suppress(ValueError, RecursionError):
        last = mapping(json.loads(annotations_of(stored).get(LAST_APPLIED, ""))).get("spec")
    spec = _merged(mapping(manifest, "spec"), mapping(stored, "spec"), last)
    if spec.get("replicas") is None and "replicas" in mapping(stored, "spec") and "replicas" not in mapping(last):
        # They are left to an autoscaler.
        spec = {**spec, "replicas": stored["spec"]["replicas"]}
    return {**manifest, "metadata": {**mapping(manifest, "metadata"), "uid": stored["metadata"]["uid"]}, "spec": spec}


def _merged(new: Any, old: Any, last: Any) -> Any:
    """`last` is what was applied before, if that is known. What it has and `new` lacks is removed."""
    if _is_within(new, old) and (last is None or _has_keys_of(new, last)):
        return old
    if isinstance(new, dict) and isinstance(old, dict):
        return {
            key: value if key in _COMPARED_WHOLE else _merged(value, old.get(key), mapping(last).get(key))
            for key, value in new.items()
        }
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [
            *map(_merged, new, old, last if isinstance(last, list) and len(last) == len(new) else [None] * len(new))
        ]
    return new


def _has_keys_of(new: Any, last: Any) -> bool:
    if isinstance(last, list) and isinstance(new, list):
        return all(map(_has_keys_of, new, last))
    return all(
        not value or (key in mapping(new) and _has_keys_of(new[key], value)) for key, value in mapping(last).items()
    )


def _is_within(new: Any, old: Any, whole: bool = False, amounts: bool = False) -> bool:
    """Whether `old` could be `new` with defaults filled in. With `amounts`, 1Gi is 1024Mi."""
    if isinstance(new, dict) and isinstance(old, dict):
        dropped = [key for key in old if old[key] and new.get(key) is None]
        if any(whole or key in _NEVER_DEFAULTED for key in dropped) or _deciding(new) != _deciding(old):
            return False
        return all(
            _is_within(value, old.get(key), whole or key in _COMPARED_WHOLE, amounts or key == "resources")
            for key, value in new.items()
            if value is not None
        )
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(_is_within(a, b, whole, amounts) for a, b in zip(new, old, strict=True))
    if amounts and (amount := quantity_or_none(new)) is not None:
        return amount == quantity_or_none(old)
    return bool(new == old or not (new or old))


def _deciding(holder: Json) -> Json:
    return deciding_annotations(mapping(holder, "annotations") or mapping(holder, "metadata", "annotations"))

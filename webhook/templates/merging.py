"""Merges defaults and patches into a pod template as a strategic merge patch would, and notes what came from where."""

from typing import Any

import orjson

from gpuslice.core.errors import Finding
from gpuslice.core.field_path import child
from gpuslice.core.rawjson import Json
from webhook.templates.field_paths import Found, key_under
from webhook.templates.parameters import SET_BY_PARAMETER, has_parameter, read_embedded
from webhook.templates.template import PodTemplate

# For one template. Admission shares a thread with the allocator, and YAML is slow to parse.
_MOST_BYTES = 16384
# Down to a container's limits, or an affinity's terms. Anything deeper is replaced whole.
_DEEPEST = 8


def read_layer(template: PodTemplate, found: Found) -> Json | None:
    """The defaults or patch at `found`. If they cannot be merged, the template records why, and becomes partial."""
    value, room = found.value, _MOST_BYTES - template.merged_bytes
    if not value:
        return None
    size = len(value) if isinstance(value, str) else 0
    if 0 < size <= room:
        value = next(iter(read_embedded(value)), None)
    try:
        # Measured again, because YAML's aliases expand.
        encoded = orjson.dumps(value)
    except orjson.JSONEncodeError:
        value, encoded = None, b""
    size = max(size, len(encoded))
    template.merged_bytes += min(size, _MOST_BYTES)

    if size > room:
        reason = f"a template's patches and defaults are read only up to {_MOST_BYTES // 1024} KiB"
    elif b'"$patch"' in encoded:
        reason = "gpuslice does not follow $patch"
    elif isinstance(value, dict):
        return value
    elif isinstance(found.value, str) and has_parameter(found.value):
        reason = SET_BY_PARAMETER
    else:
        reason = "this is not a pod spec in YAML or JSON"
    template.deferred.append(Finding(found.path, reason))
    template.partial = True
    return None


def merge(template: PodTemplate, layer: Json, source: str, *, wins: bool) -> None:
    """Merges `layer`, which is written at `source`, into the template's spec. `wins` says whose value stays."""

    def merged(ours: Any, theirs: Any, at: str, source: str, depth: int) -> Any:
        if ours is None:
            template.moved[at] = source
            return theirs
        if depth < _DEEPEST and isinstance(ours, dict) and isinstance(theirs, dict):
            result = dict(ours)
            for name, value in theirs.items():
                key = key_under(at, name)
                result[name] = merged(ours.get(name), value, child(at, key), child(source, key), depth + 1)
                if result[name] is None:
                    del result[name]
            return result
        if depth < _DEEPEST and _is_named_list(theirs) and _is_named_list(ours):
            items, positions = list(ours), {item["name"]: n for n, item in enumerate(ours)}
            for n, item in enumerate(theirs):
                position = positions.setdefault(item["name"], len(items))
                if position == len(items):
                    items.append(None)
                items[position] = merged(items[position], item, child(at, position), child(source, n), depth + 1)
            return items
        template.overridden.append(template.written_at(at) if wins else source)
        if wins:
            template.moved[at] = source
        return theirs if wins else ours

    template.spec = merged(template.spec, layer, template.spec_path, source, 0)


def _is_named_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(v, dict) and isinstance(v.get("name"), str) for v in value)

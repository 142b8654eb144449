"""Finds whatever looks like a GPU request anywhere in a document, whether or not its kind is known."""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import orjson

from gpuslice.core import names
from gpuslice.core.field_path import Keys, child, path_keys
from gpuslice.core.quantity import quantity_or_none
from gpuslice.core.rawjson import Json
from gpuslice.core.request.selector import read_selection
from gpuslice.core.settings.install import Settings
from webhook.templates.field_paths import key_under
from webhook.templates.parameters import has_parameter, read_embedded
from webhook.validation.metadata import is_request_annotation
from webhook.validation.resource_names import NVIDIAS_PARTS, meant_by

_GPU_WORDS = ("gpu", "gup", "cuda", "vram", "nvidia", "hami.io", "tencent.com", "aliyun.com", "koordinator")
# Under these keys, amounts cap or describe what pods may get: quotas, queues, LimitRanges, PodGroups and nodes.
_BOUNDS = frozenset(
    ("hard", "min", "max", "minResources", "capability", "deserved", "guarantee", "capacity", "allocatable")
) | {"maxLimitRequestRatio"}
# Copies of the object, and schemas.
_ECHOES = frozenset(("managedFields", "kubectl.kubernetes.io/last-applied-configuration", "openAPIV3Schema"))
# A Karpenter NodePool keeps its cap in spec.limits.
_SKIPPED_PATHS = (("status",), ("spec", "limits", "nvidia.com/gpu"))
_SECTIONS = ("limits", "requests")
_SECTION_WORD = re.compile("^(request|limit)s?|(request|limit)s?$", re.IGNORECASE)
_AMOUNT_KEYS = ("value", "quantity", "count", "amount")
_NAME = r"(?<![\w.-])(?:[\w.-]{0,200}(?:limits|requests)\.)?([\w.-]{1,100}/[\w.-]{1,63})"
_LAST_NAME = re.compile(rf"{_NAME}$")
_NAME_AND_AMOUNT = re.compile(rf"""{_NAME}["']? ?[:=] *["']?(?:[0.]*[1-9]|[$]|\{{\{{|<parameter>)""")
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)


class GpuField(NamedTuple):
    path: str
    is_annotation: bool = False
    # It is inside a string, such as a manifest in a ConfigMap.
    in_text: bool = False


def mentions_gpus(value: Json | str, settings: Settings) -> bool:
    """Whether a GPU or a scheduler of ours may be named in it. This is quick, and spares most objects the checks."""
    try:
        text = (value if isinstance(value, str) else orjson.dumps(value).decode()).lower()
    except orjson.JSONEncodeError:
        return True
    return any(word.lower() in text for word in (*_GPU_WORDS, *settings.resources, *settings.our_schedulers))


def gpu_fields(document: Json, read: Collection[Keys], settings: Settings, *, loosely: bool) -> Iterator[GpuField]:
    """Yields each such field that is not at or under a path in `read`.

    `loosely` is for a document of unknown form, where `resources: {gpu: 1}` may well be a request.
    """
    pending: list[tuple[Any, str, bool]] = [(document, "", False)]
    # By id, so that an alias in embedded YAML is followed once. Holding each value keeps its id from being reused.
    seen: dict[int, object] = {}
    while pending:
        value, path, in_text = pending.pop()
        keys = path_keys(path)
        key, parent = (None, None, *keys)[-1], str((None, None, *keys)[-2])
        if keys in read or keys in _SKIPPED_PATHS or key in _BOUNDS or key in _ECHOES:
            continue
        if isinstance(value, dict | list):
            if in_text and id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, dict) and _pairs_name_with_amount(value, settings):
                yield GpuField(path, in_text=in_text)
                continue
            items = enumerate(value) if isinstance(value, list) else ((key_under(path, k), v) for k, v in value.items())
            pending += reversed([(item, child(path, name), in_text) for name, item in items])
        elif isinstance(key, str) and parent.lower().endswith("annotations") and _steers_a_pod(key, value, settings):
            yield GpuField(path, is_annotation=True, in_text=in_text)
        elif isinstance(key, str) and _is_amount(value) and _is_resource(key, keys, settings, loosely):
            yield GpuField(path, in_text=in_text)
        elif isinstance(value, str) and (":" in value or "=" in value) and mentions_gpus(value, settings):
            embedded = [each for each in read_embedded(value) if isinstance(each, dict | list)]
            if embedded:
                pending.append((embedded[0] if len(embedded) == 1 else embedded, path, True))
            elif _asks_in_prose(value, settings):
                yield GpuField(path, in_text=True)


def _is_amount(value: object) -> bool:
    """Whether this could be meant as more than nothing. A malformed amount such as 4GB could."""
    return (bool(re.match(r"[-+.\d$]", str(value))) and quantity_or_none(value) != 0) or has_parameter(value)


def _is_gpu_name(name: str, settings: Settings) -> bool:
    ours = name in settings.resources or name.startswith(names.PREFIX)
    return bool(ours or meant_by(name, settings.served_dialects) or NVIDIAS_PARTS.fullmatch(name))


def _is_resource(name: str, keys: Keys, settings: Settings, loosely: bool) -> bool:
    parent = str(keys[-2]).lower() if len(keys) > 1 else ""
    if parent.endswith(("labels", "selector", "annotations", "taints")):
        # Nodes have labels and taints such as nvidia.com/gpu and nvidia.com/gpu.memory.
        return name in settings.resources and settings.resources[name][1] != "count"
    if "/" in name:
        return _is_gpu_name(name, settings)
    # Charts have values such as requestGPU and gpuLimit.
    bare = _SECTION_WORD.sub("", name)
    among_resources = parent in _SECTIONS or bare != name or (loosely and "resource" in parent)
    return among_resources and _is_gpu_name(bare, settings)


def _steers_a_pod(key: str, value: object, settings: Settings) -> bool:
    if key in (names.INVENTORY, names.CORDONED_GPUS, names.ALLOCATION, names.NUDGE, names.SETTINGS_DIGEST):
        return False
    # Warnings are for misspelt keys.
    return is_request_annotation(key, value, settings) or bool(read_selection({key: value}).warnings)


def _pairs_name_with_amount(fields: Json, settings: Settings) -> bool:
    """For `{name: nvidia.com/gpu, quantity: 1}`, a Helm parameter, or an operation of a JSON patch."""
    if not any(_is_amount(fields.get(key)) for key in _AMOUNT_KEYS if not isinstance(fields.get(key), dict | list)):
        return False
    # A taint or a toleration has the name under `key`.
    texts = (_unescaped(text[-400:]) for key, text in fields.items() if isinstance(text, str) and key != "key")
    return any((name := _LAST_NAME.search(text)) and _is_gpu_name(name[1], settings) for text in texts)


def _asks_in_prose(text: str, settings: Settings) -> bool:
    """For text that does not parse, such as a script or a template."""
    found = _NAME_AND_AMOUNT.finditer(_unescaped(_COMMENT.sub("", text)))
    return any(_is_gpu_name(match[1], settings) for match in found)


def _unescaped(text: str) -> str:
    """Undoes the escapes of Helm's --set and of a JSON pointer."""
    return text.replace("\\", "").replace("~1", "/")

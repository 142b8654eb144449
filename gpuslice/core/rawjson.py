"""Reading Kubernetes objects as raw JSON, where any field may be absent or null."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]


def mapping(value: object, *keys: str) -> Json:
    """The object under `keys`, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def sequence(value: object, *keys: str) -> list[Any]:
    """The array under `keys`, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, list) else []


def is_object(document: Json) -> bool:
    """Whether a document has the apiVersion and the kind of a Kubernetes object."""
    return all(isinstance(document.get(key), str) and document[key] for key in ("apiVersion", "kind"))


def annotations_of(obj: Mapping[str, object]) -> Json:
    return mapping(obj, "metadata", "annotations")


def comma_list(value: object) -> tuple[str, ...]:
    return tuple(item for part in str(value or "").split(",") if (item := part.strip()))

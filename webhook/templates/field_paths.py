"""Follows paths such as `spec.groups[].template`, `jobs[name=a]` or `roles.*.annotations[a.b/c]` through raw JSON."""

import re
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, NamedTuple

from gpuslice.core.field_path import STEP, Keys, MapKey, child


class Found(NamedTuple):
    value: Any
    # With each wildcard spelled out.
    path: str
    # What the wildcards stood for, in order.
    choices: Keys


def find_all(root: Any, path: str, choices: Keys = ()) -> Iterator[Found]:
    """Yields every value at `path`. `choices` fixes the first wildcards, to find fields beside one template."""
    return _follow(root, _steps(path), choices, (), ())


def find(root: Any, path: str, choices: Keys) -> Found | None:
    return next(find_all(root, path, choices), None)


def spelled_out(path: str, choices: Keys) -> str:
    """`path` with `choices` in place of its first wildcards, to name a field that is not written."""
    left = iter(choices)

    def chosen(step: re.Match[str]) -> str:
        choice = next(left, None) if _is_wildcard(step[0]) else None
        return step[0] if choice is None else str(choice)[:100] if step[0] == "*" else f"[{choice}]"

    return STEP.sub(chosen, path)


def keys_of(path: str) -> list[str]:
    """The keys and list positions in a path that has no wildcard."""
    return [step.strip("[]") for step in STEP.findall(path)]


def key_under(parent: str, name: str) -> str:
    """`name` as a key of the map at `parent`. Names of resources, annotations and labels go in brackets."""
    in_map = parent.endswith(("limits", "requests", "nnotations", "labels", "nodeSelector"))
    return MapKey(name[:400]) if in_map or "/" in name or "." in name else name[:100]


@cache
def _steps(path: str) -> tuple[str, ...]:
    return tuple(STEP.findall(path))


def _follow(value: Any, steps: tuple[str, ...], pinned: Keys, keys: Keys, choices: Keys) -> Iterator[Found]:
    if value is None:
        return
    if not steps:
        yield Found(value, child("", *keys), choices)
    elif not _is_wildcard(step := steps[0]):
        if isinstance(value, dict):
            name = MapKey(step.strip("[]")) if step.startswith("[") else step
            yield from _follow(value.get(name), steps[1:], pinned, (*keys, name), choices)
    elif isinstance(value, dict if step == "*" else list):
        options: Collection[Any] = range(len(value)) if isinstance(value, list) else value
        if pinned:
            options = [pinned[0]] if pinned[0] in options else []
        if "=" in step:
            field, _, wanted = step.strip("[]").partition("=")
            options = [key for key in options if _has(value[key], field.split("."), wanted)]
        for key in options:
            shown = key[:100] if step == "*" else key
            yield from _follow(value[key], steps[1:], pinned[1:], (*keys, shown), (*choices, key))


def _is_wildcard(step: str) -> bool:
    return step in ("[]", "*") or "=" in step


def _has(value: Any, keys: list[str], wanted: str) -> bool:
    """Whether `wanted` is at `keys`. Of a list on the way, any item will do."""
    if not keys:
        return bool(value == wanted)
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, dict) and _has(item.get(keys[0]), keys[1:], wanted) for item in items)

"""The path of a field in a manifest, as text for messages and as keys for code."""

import re
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias

from gpuslice.core.rawjson import mapping, sequence

# Each is a field's name, a MapKey, or a position in a list.
Keys: TypeAlias = tuple[str | int, ...]
STEP = re.compile(r"\[[^\]]*\]|[^.\[]+")
_POSITION = re.compile(r"\[(0|[1-9][0-9]{0,8})\]")


class MapKey(str):
    """A key that a path shows in brackets, such as the name of a resource or an annotation."""


class KeyedPath(str):
    """A path's text, with its keys. The text alone is ambiguous, because a user's key may hold a dot or a bracket."""

    keys: Keys


class HasPath:
    """A base for dataclasses with a `path`. That stays an exact str, because some serializers refuse a subclass."""

    __slots__ = ("_keyed",)
    __match_args__: ClassVar[tuple[str, ...]]
    path: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "_keyed", self.path)
        object.__setattr__(self, "path", str(self.path))

    @property
    def keyed_path(self) -> str:
        # An older pickle has only the fields.
        return getattr(self, "_keyed", self.path)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), tuple(getattr(self, "keyed_path" if f == "path" else f) for f in self.__match_args__)


def child(parent: str, *keys: str | int) -> KeyedPath:
    """The path of the field at `keys` under `parent`, such as `spec.containers[0].resources.limits[cpu]`."""
    text = parent
    for key in keys:
        text = f"{text}[{key}]" if type(key) is not str else f"{text}.{key}" if text else key
    path = KeyedPath(text)
    path.keys = path_keys(parent) + keys
    return path


def path_keys(path: str) -> Keys:
    """The keys that `path` was built from. Plain text is parsed."""
    return path.keys if isinstance(path, KeyedPath) else _parse(path)


def value_under(root: Any, keys: Keys) -> Any:
    """The value that these keys lead to, in any JSON. None if there is none."""
    for key in keys:
        is_position = isinstance(key, int) and key < len(sequence(root))
        root = root[key] if is_position else mapping(root).get(str(key))
    return root


@lru_cache(maxsize=256)
def _parse(text: str) -> Keys:
    return tuple(
        int(step[1:-1]) if _POSITION.fullmatch(step) else MapKey(step[1:-1]) if step[0] == "[" else step
        for step in STEP.findall(text)
    )

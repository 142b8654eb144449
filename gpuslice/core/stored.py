"""Reads and writes versioned JSON. A format may gain keys freely; any other change needs a new version."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson

from gpuslice.core.confinement import FormatError as FormatError
from gpuslice.core.confinement import confined
from gpuslice.core.errors import quoted
from gpuslice.core.rawjson import Json

T = TypeVar("T")
_REQUIRED: Any = object()


@dataclass(frozen=True, slots=True)
class Format:
    """A stored format, which writes `version` and reads that and every earlier one."""

    version: int
    # One step for each earlier version: from 1 to 2, from 2 to 3, and so on.
    upgrades: tuple[Callable[[Json], Json], ...] = ()

    def __post_init__(self) -> None:
        if len(self.upgrades) != self.version - 1:
            raise ValueError(f"version {self.version} needs one upgrade step for each version before it")

    def encode(self, fields: Json) -> str:
        return orjson.dumps({"v": self.version, **fields}).decode()

    def upgraded(self, value: Json) -> Json:
        """`value` in the current version. The caller has checked that its "v" is no later."""
        for version, step in enumerate(self.upgrades, start=2):
            if value["v"] < version:
                value = {**step(value), "v": version}
        return value

    @contextmanager
    def decoding(self, text: str, annotation: str, kind: str = "annotation") -> Iterator[Json]:
        """Yields the value in the current version. Any error becomes a FormatError that names the annotation."""
        with confined(f"{kind} {annotation}"):
            value = orjson.loads(text)
            if not 1 <= (version := take(value, "v", int)) <= self.version:
                raise ValueError(f"it has version {version} and this release reads {self.version}; upgrade gpuslice")
            yield self.upgraded(value)


# For other programs. Each format of ours declares its own version.
VERSION = 1
encode, decoding = Format(VERSION).encode, Format(VERSION).decoding


def take(value: object, key: str, kind: type[T], default: T = _REQUIRED) -> T:
    """`value[key]`, which must be exactly of type `kind`, and not negative. Raises ValueError."""
    if not isinstance(value, dict):
        raise ValueError(f"expected an object with {quoted(key)}, found {quoted(value)}")
    found = value.get(key, default)
    if found is _REQUIRED:
        raise ValueError(f"{quoted(key)} is missing")
    if type(found) is not kind or (isinstance(found, int) and found < 0):
        expected = "a whole number, 0 or more" if kind is int else f"of type {kind.__name__}"
        raise ValueError(f"{quoted(key)} must be {expected}, not {quoted(found)}")
    return found

"""Chooses the resource names that advice suggests, so that a pod which takes them is not denied for their dialect."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from gpuslice.core.other_plugins import dialect_of
from gpuslice.core.pods import Container, containers_of
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import ALL_CORES
from gpuslice.core.request.shares import BYTES_FROM
from gpuslice.core.settings.dialects import Dialect, Role
from gpuslice.core.settings.install import Settings
from webhook.mutation.quota import amount_of


class Meant(NamedTuple):
    dialect: Dialect
    role: Role


def way_to_ask(dialect: Dialect, *, unit: bool = False, mib: int | None = None) -> str:
    """The fewest names that ask for a share in this dialect. With `mib`, the memory has that amount."""
    amount = "" if mib is None else f": {math.ceil(mib / dialect.memory_unit_mib)}"
    names = [dialect.resources["memory"] + amount, *([f"in {dialect.memory_unit}"] if unit else [])]
    return ", ".join([*names, f"with {dialect.resources['cores']}"] if dialect.base == "tencent" else names)


def way_to_share(dialect: Dialect, count: str = "it") -> str:
    """What turns this dialect's count of whole cards into a share. `count` is how the message calls that."""
    memory = dialect.resources["memory"]
    return f"replace {count} with {memory}" if dialect.base == "volcano" else f"add {memory}"


class Suggestions:
    """The names to suggest to one pod."""

    def __init__(self, spec: Json, settings: Settings) -> None:
        self._spec, self._settings = spec, settings

    def required(self, container: Container | None = None) -> Dialect | None:
        """The dialect to keep to: the device plugin's, or else the one that the container or its pod already uses."""
        if self._settings.device_plugin != "gpuslice":
            return dialect_of(self._settings.device_plugin, self._settings)
        return (self._dialect_in([container]) if container else None) or self._of_pod

    def dialect(self, container: Container | None, *meant: Meant) -> Dialect:
        """The required dialect, or else the served one that can say most of what was meant, and is most like it."""

        def distance(dialect: Dialect) -> list[int]:
            misses = [
                (not self.can_use(m.role, dialect), m.dialect is not dialect, m.dialect.base != dialect.base)
                for m in meant
            ]
            return [*map(sum, zip(*misses, strict=True))]

        return self.required(container) or min(self._settings.served_dialects, key=distance)

    def can_use(self, role: Role, dialect: Dialect) -> bool:
        """Whether the pod could ask us with the dialect's name for this role."""
        if dialect.base == "volcano" and role == "count":
            # It stands beside no memory, in the whole pod.
            return self._settings.claims_whole_gpus and self.required() is None
        # A priority has no effect.
        return role in dialect.resources and role != "priority"

    def replacements(self, container: Container, wrong: Mapping[str, Meant], dialect: Dialect) -> dict[str, str]:
        """Advice for each of a container's unserved names. Taken together, it leaves a valid request."""
        written = {**container.requests, **container.limits}
        kept = {role for role, name in dialect.resources.items() if name in written and amount_of(written[name]) != 0}
        wanted = {name: _translated(meant, amount_of(written[name]), dialect) for name, meant in wrong.items()}
        roles, found, renamed = set(kept), {}, []
        # Memory first, because it stays where two names exclude each other.
        for name, (role, _) in sorted(wanted.items(), key=lambda item: item[1][0] != "memory"):
            if not self.can_use(role, dialect):
                found[name] = f"a share in the {dialect.base} dialect has nothing like it, so remove it"
            elif rival := next((r for r in _rivals(role, dialect) if r in roles), None):
                found[name] = f"{dialect.resources[rival]} takes its place, so remove it"
            else:
                roles.add(role)
                renamed.append(name)

        if not roles:
            first = next(iter(wrong))
            found[first] = f"{found[first]}, and ask with {way_to_ask(dialect, unit=True)}"
        for name in renamed:
            role, amount = wanted[name]
            advice = f"write {dialect.resources[role]}{f', in {dialect.memory_unit}' if role == 'memory' else ''}"
            if amount != amount_of(written[name]):
                advice += f", as {amount}"
            if missing := self._missing(roles, amount, dialect):
                roles.add(missing)
                advice += f", with {dialect.resources[missing]}"
            if dialect.base == "volcano" and role == "memory" and "count" in kept:
                advice += f", and remove {dialect.resources['count']}"
            found[name] = advice
        return found

    def _missing(self, roles: set[Role], amount: int | None, dialect: Dialect) -> Role | None:
        """The role without which these would be denied, take a whole card, or not be ours to place."""
        if dialect.base == "tencent" and roles == {"memory"}:
            return "cores"
        if roles == {"cores"}:
            return "memory" if (amount or 0) < ALL_CORES else None
        left_to_others = roles == {"count"} and not self._settings.claims_whole_gpus
        return "memory" if left_to_others else None

    @cached_property
    def _of_pod(self) -> Dialect | None:
        return self._dialect_in(list(containers_of(self._spec)))

    def _dialect_in(self, containers: list[Container]) -> Dialect | None:
        served = self._settings.resources
        written = (item for c in containers for item in {**c.requests, **c.limits}.items())
        used = [served[name] for name, value in written if name in served and amount_of(value) != 0]
        # A count alone may be meant for NVIDIA's plugin.
        return min(used, key=lambda each: each[1] == "count")[0] if used else None


def _translated(meant: Meant, amount: int | None, dialect: Dialect) -> tuple[Role, int | None]:
    """The role and the amount that say the same in `dialect`."""
    if amount is None:
        return meant.role, None
    if meant.role == "memory" and amount < BYTES_FROM:
        return "memory", -(-amount * meant.dialect.memory_unit_mib // dialect.memory_unit_mib)
    # Tencent's dialect counts cards in hundreds of cores.
    if meant.role == "cores" and meant.dialect.base == "tencent" != dialect.base and amount > ALL_CORES:
        return "count", -(-amount // ALL_CORES)
    return meant.role, amount


def _rivals(role: Role, dialect: Dialect) -> tuple[Role, ...]:
    """The roles beside which this one would be denied or ignored, itself included."""
    if role in ("memory", "memoryPercent"):
        return ("memory", "memoryPercent")
    return ("memory", "count") if dialect.base == "volcano" else (role,)

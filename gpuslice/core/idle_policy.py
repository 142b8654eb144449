"""Reads the labels by which a namespace asks that its idle pods be evicted."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.core.errors import quoted
from gpuslice.core.names import EVICT_IDLE_AFTER, EVICT_IDLE_CONTROLLED
from gpuslice.core.rawjson import annotations_of, mapping
from gpuslice.core.settings.install import Settings

UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile("".join(f"(?:([0-9]{{1,6}}){unit})?" for unit in UNIT_SECONDS))


class IdlePolicy(NamedTuple):
    # Seconds of idleness. None if no pod is to be evicted.
    evict_after: int | None = None
    # Whether pods that have a controller are evicted too.
    controlled: bool = False
    # Why what the namespace asks for has no effect.
    problem: str = ""
    fix: str = ""


def idle_policy(namespace: Mapping[str, object], settings: Settings) -> IdlePolicy:
    written = {**annotations_of(namespace), **mapping(namespace, "metadata", "labels")}
    after, controlled = written.get(EVICT_IDLE_AFTER), written.get(EVICT_IDLE_CONTROLLED, "false")
    if after is None and controlled == "false":
        return IdlePolicy()
    if controlled not in ("true", "false"):
        problem, fix = f"{EVICT_IDLE_CONTROLLED} is {quoted(controlled)}", "write true or false"
    elif after is None:
        problem, fix = f"{EVICT_IDLE_CONTROLLED} has no effect alone", f"add {EVICT_IDLE_AFTER}, or remove it"
    elif not (seconds := parse_duration(after)):
        problem = f"{EVICT_IDLE_AFTER} is {quoted(after)}, which is no length of time"
        fix = "write one such as 90m, 8h or 2d"
    elif not settings.uses_own_plugin:
        problem, fix = f"{EVICT_IDLE_AFTER} takes effect only with gpuslice's own device plugin", "remove the label"
    elif not settings.plugin.idle.evict:
        problem = f"{EVICT_IDLE_AFTER} takes effect only with the setting plugin.idle.evict"
        fix = "set that to true, or remove the label"
    else:
        return IdlePolicy(seconds, controlled == "true")
    return IdlePolicy(problem=problem, fix=fix)


def parse_duration(text: str) -> int | None:
    if not (found := _DURATION.fullmatch(text)):
        return None
    return sum(int(n or 0) * unit for n, unit in zip(found.groups(), UNIT_SECONDS.values(), strict=True))

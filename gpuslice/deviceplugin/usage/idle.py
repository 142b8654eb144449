"""Decides when an idle pod gets an Event, what that says, and when it is evicted. Times are seconds of idleness."""

from enum import Enum, auto
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.errors import listed
from gpuslice.core.idle_policy import UNIT_SECONDS, IdlePolicy
from gpuslice.core.settings.plugin import IdleSettings
from gpuslice.deviceplugin.pods import Pod


class Terms(NamedTuple):
    """What a pod's namespace and the settings mean for it."""

    # None if it is not to be evicted.
    evict_after: float | None = None
    # Why not, if its namespace asks for that, or may.
    obstacle: str = ""


class Told(NamedTuple):
    """The last Event that a pod got in this stretch of idleness."""

    at: float
    terms: Terms
    # When it is evicted, once it has had its last warning under these terms.
    evict_at: float | None


class Step(Enum):
    WAIT = auto()
    TELL = auto()
    EVICT = auto()


def terms_for(pod: Pod, policy: IdlePolicy) -> Terms:
    if policy.problem:
        return Terms(None, f"{policy.problem}; {policy.fix}")
    if policy.evict_after and pod.gang:
        # A plugin sees one node, so it cannot tell that the whole gang is idle.
        return Terms(None, f"it belongs to gang {pod.gang}, whose other members may be at work")
    if policy.evict_after and pod.controller and not policy.controlled:
        lacking = f"namespace {pod.namespace} lacks the label {names.EVICT_IDLE_CONTROLLED}=true"
        return Terms(None, f"its {pod.controller} may replace it, and {lacking}")
    return Terms(policy.evict_after)


def first_look(settings: IdleSettings) -> float:
    """How long a pod must be idle before its namespace is read."""
    return min(settings.seconds, settings.grace_seconds) if settings.evict else settings.seconds


def next_step(idle: float, terms: Terms, told: Told | None, settings: IdleSettings) -> Step:
    if told and told.terms != terms:
        return Step.TELL
    if told and told.evict_at is not None:
        return Step.EVICT if idle >= told.evict_at else Step.WAIT
    # Repeated ever more seldom, so that a cluster of idle pods does not keep writing Events.
    due = max(2 * told.at, settings.seconds) if told else settings.seconds
    return Step.TELL if idle >= due or _is_last_warning(idle, terms, settings) else Step.WAIT


def telling(idle: float, terms: Terms, settings: IdleSettings) -> Told:
    """What to remember once the Event is written. However late a namespace opts in, the whole grace period follows."""
    return Told(idle, terms, idle + settings.grace_seconds if _is_last_warning(idle, terms, settings) else None)


def _is_last_warning(idle: float, terms: Terms, settings: IdleSettings) -> bool:
    return terms.evict_after is not None and idle >= terms.evict_after - settings.grace_seconds


def describe_idle(pod: Pod, idle: float) -> str:
    held = [f"{g.memory_mib} MiB{f' and {g.cores} cores' if g.cores else ''} of card {g.uuid}" for g in pod.held]
    return f"the pod holds {listed(held)}, and has not computed for {format_duration(idle)}"


def warning(pod: Pod, told: Told) -> str:
    fix = f"stop or scale down its {pod.controller}, or what owns that" if pod.controller else "delete it"
    text = f"{describe_idle(pod, told.at)}; to free the share, {fix}"
    if told.terms.evict_after is not None:
        left = format_duration((told.evict_at or told.terms.evict_after) - told.at)
        return f"{text}. Unless it computes, it is evicted in {left}, as namespace {pod.namespace} asks"
    return f"{text}. It is not evicted: {told.terms.obstacle}" if told.terms.obstacle else text


def format_duration(seconds: float) -> str:
    """Such as 1h30m. Seconds are shown only below ten minutes."""
    left, parts = round(seconds) if seconds < 600 else round(seconds / 60) * 60, []
    for name, unit in UNIT_SECONDS.items():
        count, left = divmod(left, unit)
        parts += [f"{count}{name}"] * bool(count)
    return "".join(parts) or "0s"

"""Suggests a container's request from the most that it was seen to use."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuslice.core.allocation import Grant
from gpuslice.core.inventory import Card
from gpuslice.core.objects import Pod
from gpuslice.core.pods import Container, Phase, containers_of
from gpuslice.core.quantity import MIB, quantity_or_none
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.request.model import ALL_CORES, ContainerRequest, Origin, Share
from gpuslice.core.request.parse import read_request
from gpuslice.core.request.shares import BYTES_FROM
from gpuslice.core.settings.install import Settings
from gpuslice.core.usage import PodUsage, ShareUsage
from webhook.templates.template import PodTemplate
from webhook.validation.command_line import CommandReader, TooLongError
from webhook.validation.vllm_servers import FRACTION, vllm_servers

LEAST_OBSERVED_SECONDS = 600
_HEADROOM_PERCENT = 20
_MEMORY_STEP_MIB = 256
_CORES_STEP = 5
# Less is suggested only below this part of the share. So none is for a container that its limit holds down, nor for
# one that takes three quarters or more of whatever it is given, as JAX and TensorFlow do.
_WORTH_CHANGING = 0.8


@dataclass(frozen=True)
class Suggestion:
    container: str
    # The limits to change. None removes one.
    limits: Mapping[str, str | None] = field(default_factory=dict)
    # Why there are none, or what else to know.
    remark: str = ""


class _Peak(NamedTuple):
    """A container's peak on the busiest of its cards, since one request holds for them all."""

    memory_mib: int
    cores: float | None
    # Whether the limiter has refused it memory, in which case it wanted more than the peak.
    refused: bool


def suggest(
    pod: Pod,
    grants: Mapping[str, tuple[Grant, ...]],
    usage: PodUsage,
    cards: Mapping[str, Card],
    settings: Settings,
    quota_left_mib: float = math.inf,
) -> list[Suggestion]:
    """One for each measured container. `grants` are by container, and `cards` has those that are known, by UUID."""
    spec, suggestions = pod["spec"], []
    request = read_request(spec, {}, settings).request
    requests = {each.name: each for each in request.containers} if request else {}
    running = [c for c in containers_of(spec) if c.phase is not Phase.INIT and grants.get(c.name)]
    # What the pod's containers could grow by, together, and still fit an empty card.
    spare = {uuid: card.memory_mib - settings.headroom_mib for uuid, card in cards.items()}
    for grant in (grant for c in running for grant in grants[c.name] if grant.uuid in spare):
        spare[grant.uuid] -= grant.memory_mib

    for container in running:
        held = grants[container.name]
        if (peak := _peak([usage.containers.get(container.name, {}).get(g.uuid) for g in held])) is None:
            continue
        asked = requests.get(container.name)
        if reason := _why_none(asked, held, peak, usage, cards):
            suggestions.append(Suggestion(container.name, remark=reason))
            continue
        assert asked and asked.origin
        granted = min(grant.memory_mib for grant in held)
        # Of a card whose size is not known, only the peak itself is sure to fit.
        unit = asked.origin.dialect.memory_unit_mib
        on_card = min(granted + spare[g.uuid] if g.uuid in spare else peak.memory_mib + unit - 1 for g in held)
        most = int(min(on_card, granted + quota_left_mib / len(held)))
        memory, cores, remark = _amounts(pod, asked, granted, peak, most, settings)
        limits = _limits(container, asked.origin, asked.share, granted, memory, cores)
        if limits and not _is_valid(spec, container, limits, asked.share.cards, settings):
            limits, remark = {}, f"the {asked.origin.dialect.base} dialect cannot ask for a part of these cards"
        elif not limits:
            remark = remark or "its share is about right, or is what holds it down"
        growth = max(0, memory - granted) if limits and memory else 0
        quota_left_mib -= growth * len(held)
        for uuid in spare.keys() & {grant.uuid for grant in held}:
            spare[uuid] -= growth
        suggestions.append(Suggestion(container.name, limits, remark))
    return suggestions


def _peak(uses: list[ShareUsage | None]) -> _Peak | None:
    memory = [use.peak_memory_bytes for use in uses if use and use.peak_memory_bytes is not None]
    cores = [use.peak_cores for use in uses if use and use.peak_cores is not None]
    if len(memory) < len(uses):
        return None
    refused = any(use and use.refusals for use in uses)
    return _Peak(math.ceil(max(memory) / MIB), max(cores) if len(cores) == len(uses) else None, refused)


def _why_none(
    asked: ContainerRequest | None, held: tuple[Grant, ...], peak: _Peak, usage: PodUsage, cards: Mapping[str, Card]
) -> str:
    if any(g.uuid.startswith("MIG-") or (g.uuid in cards and cards[g.uuid].mig) for g in held):
        return "a MIG instance is granted whole"
    # The settings may have changed since it was placed, or be assumed ones.
    if asked is None or asked.origin is None or asked.share.memory_mib not in (None, held[0].memory_mib):
        return "its request cannot be read with these settings"
    if usage.observed_seconds < LEAST_OBSERVED_SECONDS:
        return f"it has been watched for less than {LEAST_OBSERVED_SECONDS // 60} minutes"
    if not peak.memory_mib or (peak.cores == 0 and peak.memory_mib <= min(g.memory_mib for g in held)):
        return "it has not been seen to compute"
    return ""


def _amounts(
    pod: Pod, asked: ContainerRequest, granted: int, peak: _Peak, most: int, settings: Settings
) -> tuple[int | None, int | None, str]:
    """The MiB and the cores to ask for, or None for no change, and a remark. `most` MiB could be granted."""
    assert asked.origin
    share, unit = asked.share, asked.origin.dialect.memory_unit_mib
    enough = _with_headroom(peak.memory_mib, math.lcm(_MEMORY_STEP_MIB, unit))
    cores = _with_headroom(peak.cores, _CORES_STEP) if peak.cores else None
    if cores and cores > share.cores * _WORTH_CHANGING:
        cores = None

    if _runs_vllm(pod["spec"], asked.origin):
        return None, None, f"vLLM takes what {FRACTION} allows, whatever it needs"
    if peak.memory_mib > granted + settings.plugin.overuse.tolerance_mib:
        if (memory := min(enough, most // unit * unit)) < peak.memory_mib:
            return None, None, "its card or its namespace's quota could not grant as much as it has used"
        return memory, None, "" if memory == enough else "add headroom if its card and its namespace's quota have more"
    if peak.refused:
        return None, None, "it has been refused memory past its share, and may need more"
    if _has_crashed(pod, asked.name):
        return None, None, "it has failed and restarted, perhaps for want of memory"
    if share.exclusive and not cores:
        return None, None, "it has a whole card's cores, and may need them"
    if enough > granted * _WORTH_CHANGING:
        if share.exclusive and share.memory_mib is None:
            return None, None, "it needs most of its card's memory"
        return None, cores, ""
    init = [
        c.name for c in containers_of(pod["spec"]) if c.phase is Phase.INIT and c.limits.keys() & settings.resources
    ]
    return enough, cores, f"the pod holds at least what its init container {init[0]} asks for" if init else ""


def _with_headroom(amount: float, step: int) -> int:
    return math.ceil(amount * (100 + _HEADROOM_PERCENT) / (100 * step)) * step


def _runs_vllm(spec: Json, origin: Origin) -> bool:
    with suppress(TooLongError):
        return bool(vllm_servers(PodTemplate(spec, {}, is_pod=True), origin, CommandReader()))
    return False


def _has_crashed(pod: Pod, container: str) -> bool:
    """A program that was refused one large allocation leaves a low peak."""
    statuses = (*sequence(pod, "status", "initContainerStatuses"), *sequence(pod, "status", "containerStatuses"))
    ends = (mapping(s, key, "terminated") for s in statuses if s["name"] == container for key in ("state", "lastState"))
    return any(end.get("exitCode") for end in ends)


def _limits(
    container: Container, origin: Origin, share: Share, granted: int, memory: int | None, cores: int | None
) -> dict[str, str | None]:
    """Writes the amounts with the names and in the units that the container uses."""
    dialect, limits = origin.dialect, dict[str, str | None]()
    names = dialect.resources

    def written(name: str | None) -> int:
        return int(quantity_or_none(container.limits.get(name or "")) or 0)

    if memory and share.memory_mib is None and written(names.get("memoryPercent")):
        limits[names["memoryPercent"]] = str(min(100, math.ceil(memory * share.memory_percent / granted)))
    elif memory and written(names["memory"]) >= BYTES_FROM:
        limits[names["memory"]] = f"{memory}Mi" if memory % 1024 else f"{memory // 1024}Gi"
    elif memory:
        limits[names["memory"]] = str(memory // dialect.memory_unit_mib)
    if cores and "cores" in names:
        limits[names["cores"]] = str(cores)
    if limits and dialect.base == "volcano" and share.cores == ALL_CORES:
        limits[names["count"]] = None
    # Rounding a percentage up can lead back to the one that is written.
    return {name: amount for name, amount in limits.items() if amount != str(written(name))}


def _is_valid(
    spec: Json, container: Container, limits: Mapping[str, str | None], cards: int, settings: Settings
) -> bool:
    """Whether the pod, with these limits, is a valid request for as many cards as before."""
    changed = {name: amount for name, amount in {**container.limits, **limits}.items() if amount is not None}
    containers = list(spec[container.field])
    containers[container.position] = {**container.raw, "resources": {"limits": changed}}
    reading = read_request({**spec, container.field: containers}, {}, settings)
    found = reading.request.containers if reading.request and not reading.problems else ()
    return any(each.name == container.name and each.share.cards == cards for each in found)

"""Parses a pod spec into a GPU request. The webhook and the allocator both use it, so they cannot disagree."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction

from gpuslice.core import names
from gpuslice.core.errors import Finding, quoted
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.pods import Container, containers_of
from gpuslice.core.quantity import MIB, QuantityError, parse_quantity, quantity_or_none
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import ALL_CORES, ContainerRequest, Origin, PodRequest, Share
from gpuslice.core.request.selector import TENCENT_CORE_LIMIT, read_selection
from gpuslice.core.request.shares import BYTES_FROM, ParsedShare
from gpuslice.core.settings.dialects import Dialect, Role
from gpuslice.core.settings.install import Settings

# Bounds the search for an assignment, and the slots that one pod can take on a node.
MOST_GPU_CONTAINERS = 64
_LARGEST_LIKELY_MIB = 300_000


@dataclass(slots=True)
class ParsedRequest:
    """A pod's request and findings. `request` has only the valid containers: never place it if there are problems."""

    request: PodRequest | None = None
    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)


def read_request(
    spec: Json,
    annotations: Json,
    settings: Settings,
    *,
    spec_path: str = "spec",
    annotations_path: str = "metadata.annotations",
) -> ParsedRequest:
    """Parses a pod's GPU resources and annotations. The result is empty if it asks nothing of this install."""
    reading = ParsedRequest()
    served = settings.resources
    asking = [
        (container, written)
        for container in containers_of(spec)
        if (written := [name for name in {**container.requests, **container.limits} if name in served])
    ]
    if not asking or (not settings.claims_whole_gpus and _wants_only_whole_gpus(asking, settings)):
        return reading
    if len(asking) > MOST_GPU_CONTAINERS:
        message = f"{len(asking)} containers ask for a GPU and the limit is {MOST_GPU_CONTAINERS}; split the pod"
        reading.problems.append(Finding(child(spec_path, "containers"), message))
        return reading

    containers = tuple(
        request
        for container, written in asking
        if (request := _read_container(container, written, settings, spec_path, reading))
    )
    if not containers and not reading.problems:
        return reading
    if settings.device_plugin == "tencent":
        annotations = {key: value for key, value in annotations.items() if key != TENCENT_CORE_LIMIT}
    selection = read_selection(annotations, annotations_path, offers_mig=settings.offers_mig)
    reading.problems += selection.problems
    reading.warnings += selection.warnings
    if selection.selector.mig:
        reading.problems += (several_instances(c.origin) for c in containers if c.origin and c.share.cards > 1)
    if containers:
        same_card = _needs_one_card(containers, reading)
        reading.request = PodRequest(
            containers, same_card, selection.selector, selection.node_policy, selection.card_policy
        )
    return reading


def several_instances(origin: Origin) -> Finding:
    """Denies a container that could have its several cards only as MIG instances."""
    # Tencent's dialect counts cards in hundreds of cores.
    role: Role = "count" if "count" in origin.dialect.resources else "cores"
    one = 1 if role == "count" else ALL_CORES
    return origin.finding(f"a container gets at most one MIG instance, and no card beside it; write {one}", role)


def _wants_only_whole_gpus(asking: list[tuple[Container, list[str]]], settings: Settings) -> bool:
    served = settings.resources
    found = [(container, name, *served[name]) for container, written in asking for name in written]
    counted_in = {
        dialect for container, name, dialect, role in found if role == "count" and not _is_zero(container, name)
    }

    def asks_nothing(container: Container, name: str, dialect: Dialect) -> bool:
        """Whether this is a zero that means "no GPU". Beside a count of cards, it means the whole card instead."""
        count = dialect.resources.get("count", "")
        has_no_cards = (count in container.limits or count in container.requests) and _is_zero(container, count)
        return _is_zero(container, name) and (dialect not in counted_in or has_no_cards)

    return bool(counted_in) and all(
        role == "count" or asks_nothing(container, name, dialect) for container, name, dialect, role in found
    )


def _is_zero(container: Container, name: str) -> bool:
    return all(quantity_or_none(each[name]) == 0 for each in (container.limits, container.requests) if name in each)


def _read_container(
    container: Container, written: list[str], settings: Settings, spec_path: str, reading: ParsedRequest
) -> ContainerRequest | None:
    amounts = {name: _read_amount(container, name, settings, spec_path, reading) for name in written}
    # A zero in a second dialect is how charts switch an option off.
    meant = [name for name in written if amounts[name] != 0]
    if not meant and len({settings.resources[name][0] for name in written}) > 1:
        return None
    dialect = settings.resources[(meant or written)[0]][0]
    section = "requests" if container.limits.keys().isdisjoint(written) else "limits"
    path = child(spec_path, container.field, container.position, "resources", section)
    origin = Origin(container.field, container.position, path, dialect)

    if strangers := [name for name in meant if settings.resources[name][0] is not dialect]:
        message = f"{meant[0]} and {strangers[0]} belong to different dialects; keep the names of one"
        reading.problems.append(Finding(path, message))
        return None
    by_role = {role: amount for role, name in dialect.resources.items() if (amount := amounts.get(name)) is not None}
    if None in amounts.values():
        return None

    share_reading = ParsedShare(origin, by_role)
    share = share_reading.share()
    reading.problems += share_reading.problems
    if share is None:
        return None
    reading.warnings += share_reading.warnings
    return ContainerRequest(container.name, container.phase, _with_charge(share, container), origin)


def _read_amount(
    container: Container, name: str, settings: Settings, spec_path: str, reading: ParsedRequest
) -> int | None:
    limits, requests = container.limits, container.requests
    section, value = ("limits", limits[name]) if name in limits else ("requests", requests[name])
    try:
        amount = parse_quantity(value)
        if amount.numerator < 0:
            problem = f"{quoted(value)} is negative; write a positive whole number"
        elif amount.denominator != 1:
            advice = _whole_instead(amount, *settings.resources[name])
            problem = f"{quoted(value)} is not a whole number, which Kubernetes requires here; {advice}"
        else:
            section = "requests"
            if name not in requests or parse_quantity(requests[name]) == amount:
                return amount.numerator
            problem = f"{quoted(requests[name])} differs from the limit {quoted(value)}; make them equal or remove it"
    except QuantityError as error:
        problem = str(error)
    path = child(spec_path, container.field, container.position, "resources", section, MapKey(name))
    reading.problems.append(Finding(path, problem))
    return None


def _whole_instead(amount: Fraction, dialect: Dialect, role: Role) -> str:
    """Advice on the whole number to write in place of a fractional amount."""
    if role == "count" and dialect.base == "volcano":
        return f"it counts whole cards; for part of one, remove it and set {dialect.resources['memory']}"
    if role == "count":
        return f"write {math.ceil(amount)}, since it counts the cards that the share is on"
    if role == "memory" and dialect.memory_unit_mib > 1:
        units = amount / (MIB * dialect.memory_unit_mib) if amount >= BYTES_FROM else amount
        return f"it counts {dialect.memory_unit} (m is thousandths), so write {math.ceil(units)}"
    if role == "memory" and amount >= BYTES_FROM:
        return f"write {math.ceil(amount / MIB)}Mi"
    if role == "memory" and amount * 1000 > _LARGEST_LIKELY_MIB:
        return f"it counts MiB, so write {math.ceil(amount)}"
    if role == "memory":
        # The API server writes 1.5 as 1500m, so which of the two the user typed cannot be known.
        return f"write whole MiB, or add Mi or Gi (m is thousandths), such as {math.ceil(amount * 1000)}Mi"
    if role != "priority" and amount < 1:
        return f"it is a percentage, so write {math.ceil(amount * 100)}"
    return "round it"


def _with_charge(share: Share, container: Container) -> Share:
    if (charged := quantity_or_none(container.limits.get(names.TOTAL_MEMORY))) is None:
        return share
    return replace(share, charged_mib=max(1, charged // (MIB * share.cards)))


def _needs_one_card(containers: tuple[ContainerRequest, ...], reading: ParsedRequest) -> bool:
    def pins_pod(container: ContainerRequest) -> bool:
        by_pod = container.origin is not None and container.origin.dialect.base in ("aliyun", "volcano")
        return by_pod and container.share.memory_mib is not None

    pinning = next((c.origin for c in containers if pins_pod(c)), None)
    if pinning is None:
        return False
    for container in containers:
        if container.origin and not pins_pod(container):
            name = pinning.dialect.resources["memory"]
            message = f"{name} puts the whole pod on one card, so every GPU container of this pod must use it"
            reading.problems.append(container.origin.finding(message))
    return True

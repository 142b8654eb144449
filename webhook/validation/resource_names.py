"""Finds GPU resource names that are misspelt or that nothing here serves, whose pods would stay Pending."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import lru_cache

from gpuslice.core import names
from gpuslice.core.errors import Finding, quoted
from gpuslice.core.pods import Container
from gpuslice.core.quantity import quantity_or_none
from gpuslice.core.settings.dialects import Dialect, Role, presets
from gpuslice.core.settings.install import Settings
from webhook.context import Context
from webhook.mutation.quota import amount_of
from webhook.outcome import Outcome
from webhook.templates.template import UNLESS_MERGED, PodTemplate
from webhook.validation.other_schedulers import is_theirs
from webhook.validation.suggestions import Meant, Suggestions, way_to_ask, way_to_share

WHOLE_GPU = names.WHOLE_GPU
NOT_OFFERED = "no node offers this resource, so the pod will wait"
HOST_RESOURCES = ("cpu", "memory", "ephemeral-storage")
# Comparing spellings is slow, and no real pod names this many devices.
_MOST_NAMES_COMPARED = 16
_LONGEST_NAME = 317
_SIMILAR = 0.8
_OTHER_DEVICE = re.compile("^mig|[dntx]pu")
_GPU = "(?:v?gpu|v?cuda)"
_WORDS: dict[Role, re.Pattern[str]] = {
    "memoryPercent": re.compile(rf"{_GPU}?(mem|memory|v?ram)(percent|percentage|pct|ratio)"),
    "memory": re.compile(rf"{_GPU}(mem|memory|v?ram)([mg]i?b?)?|vram"),
    "cores": re.compile(rf"{_GPU}(cores?|compute)(percent|percentage)?"),
    "count": re.compile(rf"v?gpus?|gup|{_GPU}(count|num|number)"),
}
# The domains under which HAMi's names are often installed, and Koordinator's present and former ones.
_HAMI_DOMAINS = ("hami.io/", "4pd.io/")
_KOORDINATOR_DOMAINS = ("koordinator.sh/", "kubernetes.io/")
# Koordinator's names that do not mean what their words suggest.
_KOORDINATOR_ROLES: dict[str, Role] = {"gpu": "memoryPercent", "gpushared": "count"}
# Aliyun's plugin puts this on its nodes for the scheduler to read, and hands out nothing for it.
_DESCRIBES_NODES = "aliyun.com/gpu-count"
# What NVIDIA's plugin offers for a MIG profile, and for a card that it time-slices.
NVIDIAS_PARTS = re.compile(r"nvidia\.com/(?:mig-(?P<profile>[\w.-]{1,50}?)(?:\.shared)?|gpu\.shared)")


def check_unserved_names(
    template: PodTemplate, containers: list[Container], context: Context, outcome: Outcome, *, asks_us: bool
) -> None:
    settings, suggestions = context.settings, Suggestions(template.spec, context.settings)
    compared: set[str] = set()
    for container in containers:
        unoffered: dict[str, Meant] = {}
        for name, value in {**container.requests, **container.limits}.items():
            served = name in settings.resources
            if name in HOST_RESOURCES or name.startswith(names.PREFIX) or (served and asks_us):
                continue
            compared.add(name)
            if len(compared) > _MOST_NAMES_COMPARED and context.in_a_hurry:
                break
            meant = Meant(*settings.resources[name]) if served else meant_by(name, settings.served_dialects)
            if amount_of(value) == 0 or (name.startswith(_KOORDINATOR_DOMAINS) and is_theirs(template, settings)):
                continue
            path = template.resource_path(container, name)
            if meant is None:
                outcome.warnings += _unoffered_part(name, path, container, suggestions, context)
            elif (served or name == WHOLE_GPU) and (quantity_or_none(value) or 0) % 1:
                ask = way_to_ask(suggestions.dialect(container, Meant(meant.dialect, "memory")))
                message = f"{quoted(value)} is not a whole number of cards; to share a card, ask with {ask} instead"
                outcome.problems.append(Finding(path, message))
            elif not context.cluster.advertises(name) and not context.cluster.device_class_of(name):
                unoffered[name] = meant
            elif name == _DESCRIBES_NODES and not served:
                advice = suggestions.replacements(container, {name: meant}, suggestions.dialect(container, meant))[name]
                message = f"this gets the pod no card, as nodes list it only to say how many they have; {advice}"
                outcome.warnings.append(Finding(path, message))

        wrong = {name: meant for name, meant in unoffered.items() if name not in settings.resources}
        # NVIDIA's own plugin may yet serve a bare count, on a node that an autoscaler adds for this very pod.
        if wrong.keys() - (() if asks_us else (WHOLE_GPU,)):
            outcome.problems += _use_instead(template, container, wrong, suggestions)
            continue
        for name, meant in unoffered.items():
            message = _nobody_offers(name, suggestions.dialect(container, meant), settings)
            unless = UNLESS_MERGED if template.partial else ""
            outcome.warnings.append(Finding(template.resource_path(container, name), message + unless))


@lru_cache(maxsize=1024)
def meant_by(name: str, served: tuple[Dialect, ...]) -> Meant | None:
    """The dialect and role of the resource that `name` is, or misspells. None for MIG and other vendors' devices."""
    if len(name) > _LONGEST_NAME:
        return None
    known = [(n, Meant(d, role)) for d in (*served, *presets().values()) for role, n in d.resources.items()]
    if exact := next((meant for known_name, meant in known if known_name == name), None):
        return exact

    if "/" not in name:
        return next((Meant(served[0], role) for role in _roles_in(_parts(f"/{name}")[1])), None)
    vendor, words = _parts(name)
    if name.startswith(_HAMI_DOMAINS + _KOORDINATOR_DOMAINS):
        special = _KOORDINATOR_ROLES.get(words) if name.startswith(_KOORDINATOR_DOMAINS) else None
        role = special or next(_roles_in(words), None)
        return Meant(presets()["hami"], role) if role else None
    of_vendor = [(_parts(n)[1], meant) for n, meant in known if _similarity(vendor, _parts(n)[0]) >= _SIMILAR]
    if not of_vendor or _OTHER_DEVICE.search(words):
        return None
    closest, meant = max(of_vendor, key=lambda candidate: _similarity(words, candidate[0]))
    role = next(_roles_in(words), None)
    if role is not None and role != meant.role:
        return next((other for _, other in of_vendor if other.role == role), Meant(meant.dialect, role))
    # One letter is too much to forgive in a short name: nvidia.com/pgpu is a real device.
    resembles = words == closest or (len(closest) >= 6 and _similarity(words, closest) >= _SIMILAR)
    return meant if role is not None or resembles else None


def _roles_in(words: str) -> Iterator[Role]:
    return (role for role, pattern in _WORDS.items() if pattern.fullmatch(words))


def _parts(name: str) -> tuple[str, str]:
    domain, _, rest = name.lower().partition("/")
    return domain.rpartition(".")[0] or domain, re.sub(r"[-_.]", "", rest)


def _similarity(one: str, other: str) -> float:
    """How alike two names are, from 0 to 1. It is 0 if their lengths alone rule out a match."""
    if 2 * min(len(one), len(other)) < _SIMILAR * (len(one) + len(other)):
        return 0.0
    return 1.0 if one == other else SequenceMatcher(None, one, other).ratio()


def _unoffered_part(
    name: str, path: str, container: Container, suggestions: Suggestions, context: Context
) -> list[Finding]:
    """Warns about a MIG profile or a time-sliced card that no node offers. An autoscaler may yet add one."""
    part = NVIDIAS_PARTS.fullmatch(name)
    if part is None or context.cluster.advertises(name) or context.cluster.device_class_of(name):
        return []
    advice = f"to share a card, write {way_to_ask(suggestions.dialect(container), unit=True)}"
    if part["profile"] and context.settings.offers_mig:
        advice += f", and for this profile add the annotation {names.USE_MODELS}: {part['profile']}"
    return [Finding(path, f"{NOT_OFFERED}; {advice}")]


def _use_instead(
    template: PodTemplate, container: Container, wrong: dict[str, Meant], suggestions: Suggestions
) -> Iterator[Finding]:
    dialect = suggestions.dialect(container, *wrong.values())
    replacements = suggestions.replacements(container, wrong, dialect)
    for name, meant in wrong.items():
        advice = replacements[name]
        is_whole_dialect = all(each in meant.dialect.resources.values() for each in wrong)
        if dialect.base != meant.dialect.base and is_whole_dialect and not suggestions.required(container):
            advice += f", or have an operator add {meant.dialect.base} to dialects"
        elif advice.startswith("write") and name.startswith(_KOORDINATOR_DOMAINS) and meant.role != "count":
            cores = dialect.resources.get("cores") if name.endswith("/gpu") else None
            advice += f"{f', and {cores} too' if cores else ''}, with the amount for each card and not the total"
        message = f"gpuslice does not serve this name here and no node offers it; {advice}"
        yield Finding(template.resource_path(container, name), message)


def _nobody_offers(name: str, dialect: Dialect, settings: Settings) -> str:
    """Advice for a count of whole cards, in the dialect that the pod would have to use."""
    start, claim = NOT_OFFERED, "set wholeGpuPods: claim"
    count, memory = dialect.resources.get("count"), dialect.resources["memory"]
    if name == count:
        return f"{start}; {way_to_share(dialect)} to share a card, or have an operator {claim}"
    if count is None or dialect.base == settings.device_plugin == "volcano":
        operator = f", or have an operator add hami to dialects and {claim}"
        return (
            f"{start}; write {way_to_ask(dialect, unit=True)}{operator if settings.device_plugin == 'gpuslice' else ''}"
        )
    if settings.claims_whole_gpus:
        return f"{start}; write {count}"
    share = memory if dialect.base == "volcano" else f"{count}, with {memory}"
    return f"{start}; write {share}, or write {count} and have an operator {claim}"

"""Warns about annotations and labels that were meant to ask for a GPU, or to steer a GPU pod, and that do nothing."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from gpuslice.core import names
from gpuslice.core.errors import Finding
from gpuslice.core.field_path import Keys, MapKey, child, path_keys, value_under
from gpuslice.core.pods import containers_of
from gpuslice.core.quantity import quantity_or_none
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.request.selector import deciding_annotations
from gpuslice.core.settings.dialects import Role, presets
from gpuslice.core.settings.install import Settings
from webhook.templates.template import PodTemplate
from webhook.validation.other_schedulers import FOR_OTHER_SCHEDULERS, Pods, is_scheduled_by_us, is_theirs, why_unread
from webhook.validation.pod import is_left_alone
from webhook.validation.pod_groups import gang_key_meant_by
from webhook.validation.resource_names import NVIDIAS_PARTS, meant_by
from webhook.validation.suggestions import Meant, Suggestions, way_to_ask
from webhook.validation.warnings import MISPLACED_REQUEST

HAMI_WEBHOOK = "hami.io/webhook"
# Only keys that hold this, or that are served names, are read. The chart's match conditions have the same pattern.
MAY_CONCERN_GPUS = "(?i)gpu|cuda|vram|nvidia|hami[.]io/|queue|gang|group-|koordinator[.]sh/"
_MAY_CONCERN_GPUS = re.compile(MAY_CONCERN_GPUS)
# Comparing spellings is slow, and an object can have thousands of keys.
_MOST_KEYS_READ = 64
_AMOUNT = re.compile(r"[0.]{0,9}[1-9]")
_OURS_MISTAKEN = re.compile(rf"{re.escape(names.PREFIX)}.*(mem|core|gpu|fraction)")

_MEMORY: tuple[Role, ...] = ("memory", "memoryPercent")
_KAI: dict[str, Role] = {"gpu-fraction": "memoryPercent", "gpu-memory": "memory", "gpu-fraction-num-devices": "count"}


def may_concern_gpus(metadata: Json, settings: Settings) -> bool:
    """Whether `unread_metadata` could have anything to say about a pod with this metadata. This is quick."""
    keys = [*mapping(metadata, "annotations"), *mapping(metadata, "labels")]
    return bool(_MAY_CONCERN_GPUS.search(" ".join(keys))) or not settings.resources.keys().isdisjoint(keys)


def unread_metadata(obj: Json, checked: Sequence[Pods], settings: Settings) -> list[Finding]:
    """Warns about the metadata of a pod, or of a workload and its templates."""
    checked = [
        pods
        for pods in checked
        if not is_left_alone(pods.template, settings) and not is_theirs(pods.template, settings)
    ]
    found: dict[str, Finding] = {}
    wants_no_device = not any(_may_want_a_device(pods.template) for pods in checked)
    for path, key, value, pods in islice(_entries(obj, checked, settings), _MOST_KEYS_READ):
        is_label = path_keys(path)[-2:-1] == ("labels",)
        is_whole_gang = key == names.GANG_SIZE and _is_gang_by_itself(pods.template)
        if wants_no_device and not is_label and value and (is_whole_gang or deciding_annotations({key: value})):
            found.setdefault(path, Finding(path, f"no container asks for a GPU; {_to_write('memory', pods, settings)}"))
        elif message := _message(key, value, is_label, pods, settings):
            found.setdefault(path, Finding(path, message))
    return list(found.values())


def is_request_annotation(key: str, value: object, settings: Settings) -> bool:
    """Whether this annotation, on a pod, would ask for a GPU or choose among cards, in any system's spelling."""
    named = key in _KAI or key in settings.resources or ("/" in key and meant_by(key, settings.served_dialects))
    return bool(deciding_annotations({key: value}) or (named and _AMOUNT.match(str(value))))


def _entries(obj: Json, checked: Sequence[Pods], settings: Settings) -> Iterator[tuple[str, str, str, Pods]]:
    """The path, key and value of each annotation and label that may concern GPUs, from each pod outwards."""
    relevant: dict[Keys, list[tuple[str, str]]] = {}
    for pods in checked:
        seen = set()
        for at in _maps_around(pods.template):
            if at not in relevant:
                entries = mapping(value_under(obj, at)).items()
                relevant[at] = [(key, str(value)) for key, value in entries if _is_relevant(key, value, settings)]
            for key, value in relevant[at]:
                # Charts repeat a pod's labels on the workload.
                if (at[-1], key) not in seen:
                    seen.add((at[-1], key))
                    yield child("", *at, MapKey(key)), key, value, pods


def _maps_around(template: PodTemplate) -> list[Keys]:
    """Where the annotations and labels of a template and of what holds it would be."""
    spec = path_keys(template.spec_path)
    holders = [(*spec[:n], "metadata") for n in reversed(range(len(spec)))]
    # KServe has annotations with no `metadata` around them.
    holders.append(path_keys(template.annotations_path)[:-1])
    holders += (path_keys(at)[:-2] for at in template.moved.values() if "annotations" in path_keys(at))
    return [(*holder, section) for holder in dict.fromkeys(holders) for section in ("annotations", "labels")]


def _is_relevant(key: str, value: object, settings: Settings) -> bool:
    if not (key in settings.resources or _MAY_CONCERN_GPUS.search(key)) or not isinstance(value, str | int | float):
        return False
    is_known = key in FOR_OTHER_SCHEDULERS or key == HAMI_WEBHOOK or deciding_annotations({key: value})
    return bool(is_known or gang_key_meant_by(key) or _AMOUNT.match(str(value)))


def _message(key: str, value: str, is_label: bool, pods: Pods, settings: Settings) -> str | None:
    if gang_key := gang_key_meant_by(key):
        return _gang_message(key, gang_key, is_label, pods)
    if key in FOR_OTHER_SCHEDULERS:
        return why_unread(key) if is_scheduled_by_us(pods, settings) else None
    if key == HAMI_WEBHOOK:
        opts_out = value == "ignore" and pods.asks_us
        return "has no effect; gpuslice places this pod whatever its labels, so remove it" if opts_out else None
    if deciding_annotations({key: value}):
        misplaced = is_label and pods.asks_us and key not in pods.template.annotations
        return f"has no effect as a label; move it to {pods.template.annotations_path}" if misplaced else None
    if _repeats_a_limit(key, value, pods.template):
        return None
    if key in settings.resources:
        return MISPLACED_REQUEST
    if key in _KAI:
        # A label such as gpu-memory: 16g describes a pod, and KAI does not read it either.
        if is_label and pods.asks_us:
            return None
        whose = "gpuslice does not read this spelling of KAI Scheduler and Run:ai"
        return f"this asks for nothing here, as {whose}; {_instead(_KAI[key], pods, settings, _kai_amount(key, value))}"
    # Likewise `gpu: "1"`, which has no domain.
    meant = meant_by(key, settings.served_dialects) if "/" in key or not (is_label or pods.asks_us) else None
    if meant or NVIDIAS_PARTS.fullmatch(key) or _OURS_MISTAKEN.match(key):
        return f"this asks for nothing here; {_instead(meant.role if meant else 'memory', pods, settings)}"
    return None


def _gang_message(key: str, meant: str, is_label: bool, pods: Pods) -> str | None:
    template = pods.template
    if meant in template.annotations or template.deferred:
        return None
    if key == meant:
        why = "has no effect as a label" if is_label else "pods do not inherit it"
        return f"{why}; move it to {template.annotations_path}"
    if key not in template.annotations:
        return f"has no effect; move it to {template.annotations_path} as {meant}"
    # Reading a GPU pod's request has warned of each unknown annotation under our prefix.
    return None if pods.asks_us and key.startswith(names.PREFIX) else f"has no effect; write {meant}"


def _is_gang_by_itself(template: PodTemplate) -> bool:
    """Whether all of the gang's members are pods of this workload. A named gang may have GPU members elsewhere."""
    return not template.is_pod and names.GANG not in template.annotations


def _may_want_a_device(template: PodTemplate) -> bool:
    return template.partial or any("/" in name for c in containers_of(template.spec) for name in c.limits | c.requests)


def _repeats_a_limit(key: str, value: str, template: PodTemplate) -> bool:
    amount = quantity_or_none(value)
    limits = (c.limits[key] for c in containers_of(template.spec) if key in c.limits)
    return amount is not None and amount in map(quantity_or_none, limits)


def _kai_amount(key: str, value: str) -> int | None:
    """The value in percent, MiB or cards. None if KAI would not take it."""
    amount = quantity_or_none(value)
    if amount is None or not value.replace(".", "").isdigit() or (key == "gpu-fraction" and amount > 1):
        return None
    return math.ceil(amount * 100 if key == "gpu-fraction" else amount)


def _instead(role: Role, pods: Pods, settings: Settings, amount: int | None = None) -> str:
    """Advice for an annotation or a label that was meant as a resource with this role."""
    if limit := _limit_for(_MEMORY if role in _MEMORY else (role,), pods.template, settings):
        return f"the limits already have {limit}, so remove it"
    return f"{_to_write(role, pods, settings, amount)} instead"


def _to_write(role: Role, pods: Pods, settings: Settings, amount: int | None = None) -> str:
    """Advice on the resource to write. An `amount` of memory is in MiB."""
    suggestions = Suggestions(pods.template.spec, settings)
    dialect = suggestions.dialect(None, Meant(presets()["hami"], role))
    if not suggestions.can_use(role, dialect):
        role, amount = "memory", None
    if role == "memory":
        name = way_to_ask(dialect, unit=amount is None, mib=amount)
        name += "," if "," in name else ""
    else:
        name = dialect.resources[role] + ("" if amount is None else f": {amount}")
    return f"write {name} in a container's resources.limits"


def _limit_for(roles: Sequence[Role], template: PodTemplate, settings: Settings) -> str | None:
    """A resource with one of these roles that a container asks for."""
    served = [name for name, (_, role) in settings.resources.items() if role in roles]
    asked = (name for c in containers_of(template.spec) for name in served if quantity_or_none(c.limits.get(name)))
    return next(asked, None)

"""Warns of a ResourceQuota that Kubernetes accepts, and that caps nothing or the wrong thing."""

import math
import re
from collections.abc import Iterator
from difflib import get_close_matches
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.cluster_view import ClusterView
from gpuslice.core.errors import Finding, counted, quoted
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.native_quota import CHARGED, read_native
from gpuslice.core.quantity import MIB, quantity_or_none
from gpuslice.core.quota import CapUse, capped_by, read_caps
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.request.model import ALL_CORES, PodRequest
from gpuslice.core.request.shares import BYTES_FROM
from gpuslice.core.settings.dialects import Dialect, Role
from gpuslice.core.settings.install import Settings
from webhook.context import Context
from webhook.outcome import Outcome
from webhook.review import Review
from webhook.validation.resource_names import NVIDIAS_PARTS, WHOLE_GPU, meant_by
from webhook.validation.suggestions import Meant
from webhook.validation.warnings import LEAST_LIKELY_MIB

_PREFIXES = re.compile(r"(?:(?:lim|req)[a-z]{0,6}\.)*", re.IGNORECASE)
# Comparing spellings is slow, and no real quota names this many devices.
_MOST_KEYS = 64
# A cap of more cards than both of these is taken to have a wrong unit.
_FEW_CARDS, _CARDS_PER_NODE = 256, 32
_ANY_NODE = {"tolerations": [{"operator": "Exists"}]}
_IGNORED = "Kubernetes and gpuslice both ignore this key, so it caps nothing"
_UNKNOWN = "no pod here gets a GPU by this name, so it caps nothing"
_BY_QOS = "a GPU has no bearing on a pod's QoS class, so pods that name {} CPU or memory escape the cap on GPUs"
_LEAKY_SCOPES = {
    "BestEffort": _BY_QOS.format("any"),
    "NotBestEffort": _BY_QOS.format("no"),
    "VolumeAttributesClass": "this scope covers no pod, so the keys on GPUs cap nothing",
}


class _Entry(NamedTuple):
    """A line of `spec.hard` to write, and where its value comes from."""

    key: str
    value: object
    note: str = ""

    def __str__(self) -> str:
        return f"`{self.key}: {self.value}`{self.note}"


def validate_quota(review: Review, context: Context) -> Outcome:
    """Warns, and never denies."""
    quota, unchanged = review.object, review.object.get("spec") == review.old_object.get("spec")
    # From Kubernetes 1.30 on, such a review does not get here.
    if review.subresource or (unchanged and not review.dry_run):
        return Outcome()
    warnings = quota_warnings(quota, review.namespace, context)
    for cap, used in exceeded_caps(quota, review.namespace, context):
        held = f"the namespace's pods already hold {cap.amount(used)}, and this is {cap.amount(cap.hard)}"
        warnings.append(Finding(_path(cap.key), f"{held}; they keep running, and no new pod gets more"))
    return Outcome(warnings=warnings)


def quota_warnings(quota: Json, namespace: str, context: Context) -> list[Finding]:
    """The mistakes in a ResourceQuota. Each message says what it does, and after a semicolon what to write."""
    hard, settings = mapping(quota, "spec", "hard"), context.settings
    keys = (key for key in hard if isinstance(key, str) and "/" in key and not key.startswith("count/"))
    capped_elsewhere = _another_caps_memory(mapping(quota, "metadata").get("name"), namespace, context.cluster)
    reader = _Reader(hard, context, capped_elsewhere)
    # An amount of memory that the user wrote goes before one that is worked out from a number of cards.
    checked = sorted(islice(keys, _MOST_KEYS if context.in_a_hurry else None), key=reader.counts_cards)
    findings = [Finding(_path(key), message) for key in checked if (message := reader.check(key))]
    if not capped_elsewhere and any(key == CHARGED or capped_by(str(key), settings) for key in reader.keys):
        findings += _scope_warnings(mapping(quota, "spec"))
    return findings


def exceeded_caps(quota: Json, namespace: str, context: Context) -> list[CapUse]:
    """The quota's caps that the namespace's pods are over, as after it was lowered."""
    caps = [cap for cap in read_caps(quota, context.settings) if not cap.problem]
    uses = [CapUse(cap, context.cluster.held_under(namespace, cap) or 0) for cap in caps]
    uses += [native.charged] if (native := read_native(quota)) and native.charged else []
    return [use for use in uses if use.used > use.cap.hard]


def _path(key: str) -> str:
    return child("spec.hard", MapKey(key[:320]))


def _another_caps_memory(name: object, namespace: str, cluster: ClusterView) -> bool:
    """Whether a quota of another name caps the GPU memory of all the namespace's pods."""
    charged = (quota.charged for quota in cluster.native_quotas(namespace) or () if quota.charged)
    caps = (use.cap for use in (*(cluster.quota_uses(namespace) or ()), *charged))
    return any(cap.quota != name and cap.capped == "memory" and not cap.scopes for cap in caps)


def _caps_memory(key: str, settings: Settings) -> bool:
    return key == CHARGED or capped_by(key, settings) == "memory"


def _scope_warnings(spec: Json) -> Iterator[Finding]:
    selectors = enumerate(sequence(spec, "scopeSelector", "matchExpressions"))
    scopes = [
        *((child("spec.scopes", n), name) for n, name in enumerate(sequence(spec, "scopes"))),
        *((child("spec.scopeSelector.matchExpressions", n), mapping(each).get("scopeName")) for n, each in selectors),
    ]
    for path, name in scopes:
        if effect := _LEAKY_SCOPES.get(str(name)):
            yield Finding(path, f"{effect}; put those keys in a quota with no such scope")


class _Reader:
    """Judges the keys of one quota, so that the advice for all of them can be taken together."""

    def __init__(self, hard: Json, context: Context, capped_elsewhere: bool) -> None:
        self._hard, self._context, self._settings = hard, context, context.settings
        self._capped_elsewhere = capped_elsewhere
        # Those that the quota has, or has been told to write.
        self.keys = set(hard)

    def counts_cards(self, key: str) -> bool:
        meant = self._read(key)[1]
        return meant is not None and meant.role in ("count", "memoryPercent")

    def check(self, key: str) -> str:
        """What is wrong with the key or its value, and the fix. Empty if it is right, or is not about GPUs."""
        settings, written = self._settings, self._hard[key]
        name, meant = self._read(key)
        if meant is None and not NVIDIAS_PARTS.fullmatch(name):
            return ""
        if (amount := quantity_or_none(written)) is None or amount < 0:
            return f"{quoted(written)} is negative, or cannot be read as an amount; write a positive whole number"
        is_counted = key == f"requests.{name}"
        if name == names.SLOT and not settings.uses_own_plugin:
            return self._advise(f"pods have no slot under {settings.device_plugin}'s plugin, so this caps nothing")
        if meant is None or name == names.SLOT or self._is_anothers(name):
            return "" if is_counted else self._advise(_IGNORED, _Entry(f"requests.{name}", written))

        instead = self._entries(name, meant, written)
        if instead and instead[0].key == key and (fault := self._wrong_amount(key, written, instead[0])):
            return fault
        if key == CHARGED or capped_by(key, settings):
            return ""
        if name != names.TOTAL_MEMORY and name not in settings.resources:
            return self._advise(_UNKNOWN, *instead)
        if not is_counted:
            return self._advise(_IGNORED, *instead)
        # Beside a cap that holds, a count is a cap on NVIDIA's whole cards, and a zero forbids one way of asking.
        if self._memory_is_capped() and (meant.role == "count" or amount == 0):
            return ""
        if meant.role == "count":
            self.keys.add(instead[1].key)
            effect = "this counts cards however little a pod takes of them, and misses pods that name no count"
            return f"{effect}; add {instead[1]}"
        effect = _miscount(meant, amount, settings)
        return effect and self._advise(effect, *instead)

    def _read(self, key: str) -> tuple[str, Meant | None]:
        """The resource that the key names, and what that is or misspells."""
        served = self._settings.resources
        for name in (key, key.removeprefix("requests."), key.removeprefix("limits.")):
            if name in served:
                return name, Meant(*served[name])
        name = _PREFIXES.sub("", key, count=1)
        if name in served or not _is_like_ours(name):
            return name, meant_by(name, self._settings.served_dialects)
        words = name.lower().partition("/")[2]
        role: Role = (
            "cores" if re.search("core|comput", words) else "memory" if re.search("mem|ram", words) else "count"
        )
        return name, Meant(self._settings.served_dialects[0], role)

    def _is_anothers(self, name: str) -> bool:
        """Whether another device plugin or a DRA driver hands the resource out, so that Kubernetes counts it right."""
        cluster = self._context.cluster
        offered = name == WHOLE_GPU or cluster.advertises(name) or bool(cluster.device_class_of(name))
        return offered and name not in self._settings.managed_resources

    def _memory_is_capped(self) -> bool:
        return self._capped_elsewhere or any(_caps_memory(str(key), self._settings) for key in self.keys)

    def _advise(self, effect: str, *instead: _Entry) -> str:
        missing = [entry for entry in instead[:1] if entry.key not in self.keys]
        missing += [entry for entry in instead[1:] if not self._memory_is_capped()]
        self.keys.update(entry.key for entry in missing)
        if missing:
            return f"{effect}; replace it with {' and '.join(map(str, missing))}"
        return f"{effect}; {instead[0].key} takes its place, so remove it" if instead else f"{effect}; remove it"

    def _entries(self, name: str, meant: Meant, written: object) -> list[_Entry]:
        """The lines that cap what the key was meant to. A count has a second one, since it bounds no share."""
        served = sorted(
            self._settings.served_dialects, key=lambda d: (d is not meant.dialect, d.base != meant.dialect.base)
        )
        own = next((dialect.resources[meant.role] for dialect in served if meant.role in dialect.resources), None)
        is_ours = _is_like_ours(name) and name not in self._settings.resources
        if is_ours and "slot" in name.lower():
            return [_Entry(f"requests.{names.SLOT}", written)] if self._settings.uses_own_plugin else []
        if meant.role == "memory":
            return [_charged(written) if is_ours else self._memory(written, meant.dialect, served[0])]
        number = _without_unit(written)
        if meant.role == "cores":
            return [_Entry(f"limits.{own}", number)] if own else []
        if meant.role == "priority":
            return []
        card_mib = self._card_mib()
        percent = number * (1 if meant.role == "memoryPercent" else 100)
        note = f", which is {f'{percent}% of a card' if percent % 100 else counted(percent // 100, 'card')}"
        memory = _Entry(CHARGED, _in_bytes(card_mib * percent // 100), f"{note} of {card_mib} MiB" * bool(number))
        return [_Entry(f"requests.{own}", number), memory] if own and meant.role == "count" else [memory]

    def _memory(self, written: object, meant_in: Dialect, dialect: Dialect) -> _Entry:
        key = f"limits.{dialect.resources['memory']}"
        mib, amount = self._cap_mib(key, written), quantity_or_none(written) or 0
        if mib == math.floor(amount * dialect.memory_unit_mib):
            # A bare number, so it is in the unit of the name that it was written under.
            mib = math.floor(amount * meant_in.memory_unit_mib)
        if 0 < amount < LEAST_LIKELY_MIB and meant_in.memory_unit_mib == 1:
            return _Entry(key, f"{math.ceil(amount)}Gi")
        return _Entry(key, mib if dialect.memory_unit_mib == 1 and mib == amount else _in_bytes(mib))

    def _wrong_amount(self, key: str, written: object, right: _Entry) -> str:
        """What is wrong with the value of a key that is right."""
        amount = quantity_or_none(written) or 0
        if not _caps_memory(key, self._settings):
            unit = f"percent of a card, {ALL_CORES} for each" if capped_by(key, self._settings) else "cards"
            takes_unit = amount >= BYTES_FROM and str(written).endswith("i")
            return f"this counts {unit}, and takes no unit of memory; write {right.value}" * takes_unit
        if key == CHARGED and 0 < amount < MIB:
            return f"this is {math.ceil(amount)} bytes, so no GPU pod can be created; add a unit, such as {right.value}"
        mib = math.floor(amount / MIB) if key == CHARGED else self._cap_mib(key, written)
        if 0 < amount < LEAST_LIKELY_MIB and mib < LEAST_LIKELY_MIB:
            return f"this is {mib} MiB, too little for a CUDA program; for GiB, write {right.value}"
        if self._is_beyond_the_cluster(mib):
            smaller = _in_bytes(mib // 1024)
            return f"this is {mib // 1024} GiB, far more than all cards have; if that number is in MiB, write {smaller}"
        return ""

    def _cap_mib(self, key: str, written: object) -> int:
        return read_caps({"spec": {"hard": {key: written}}}, self._settings)[0].hard

    def _card_mib(self) -> int:
        return self._context.cluster.largest_card_mib({}, PodRequest(())) or self._settings.assumed_card_mib

    def _is_beyond_the_cluster(self, mib: int) -> bool:
        """Whether the amount is more than the GPU nodes could have, even after an autoscaler has added many."""
        cards = mib // self._card_mib()
        nodes = sum((self._context.cluster.nodes_for(_ANY_NODE) or {}).values()) if cards > _FEW_CARDS else 0
        declared = sum(pool.gpus * pool.max_nodes for pool in self._settings.pools)
        return nodes > 0 and cards > _CARDS_PER_NODE * nodes + declared


def _miscount(meant: Meant, amount: Fraction, settings: Settings) -> str:
    """How Kubernetes' sum of a served resource differs from what pods get. Empty if it does not."""
    dialect, role = meant
    if role == "priority":
        return "this adds up priorities, which have no effect"
    per_card = "memoryPercent" in dialect.resources
    names_cards = per_card or dialect.base == "tencent" or (dialect.base == "volcano" and settings.claims_whole_gpus)
    missed = {
        "each card after a container's first": per_card,
        "amounts of memory": role == "memoryPercent",
        "percentages": per_card and role == "memory",
        "whole cards": per_card if role == "cores" else names_cards,
        "the rest of a MIG instance": settings.offers_mig and role == "memory",
        "other dialects": len(settings.served_dialects) > 1,
    }
    misses = " and ".join(", ".join(what for what in missed if missed[what]).rsplit(", ", 1))
    faults = [f"misses {misses}"] if misses else []
    if role == "memory" and (faults or amount >= BYTES_FROM):
        faults.insert(0, f"takes 1Gi for {2**30} {dialect.memory_unit}")
    return f"Kubernetes adds up the numbers as pods write them, so it {', and '.join(faults)}" if faults else ""


def _is_like_ours(name: str) -> bool:
    return bool(get_close_matches(name.lower().partition("/")[0].partition(".")[0][:20], ["gpuslice"], cutoff=0.85))


def _charged(written: object) -> _Entry:
    amount = math.ceil(quantity_or_none(written) or 0)
    # Few quotas are under 1000 MiB, or over 1000 GiB.
    return _Entry(CHARGED, f"{amount}{'Gi' if amount < 1000 else 'Mi'}" if 0 < amount < MIB else str(written).strip())


def _without_unit(written: object) -> int:
    amount = math.floor(quantity_or_none(written) or 0)
    while amount >= 1024 and amount % 1024 == 0 and str(written).endswith("i"):
        amount //= 1024
    return amount


def _in_bytes(mib: int) -> str:
    return f"{mib}Mi" if mib % 1024 else f"{mib // 1024}Gi" if mib else "0"

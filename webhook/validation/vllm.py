"""Warns when vLLM would take more than its share. It sizes itself by the whole card, unless memory is enforced."""

import re
from collections.abc import Collection
from contextlib import suppress
from decimal import ROUND_DOWN, Decimal
from decimal import Context as Rounding
from fractions import Fraction
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.cluster_view import CardSize
from gpuslice.core.errors import Finding
from gpuslice.core.field_path import child
from gpuslice.core.quantity import MIB
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.request.model import PodRequest, Share
from gpuslice.core.settings.install import Settings
from webhook.context import Context
from webhook.templates.template import UNLESS_MERGED, PodTemplate
from webhook.validation.command_line import CommandReader, TooLongError, text_of
from webhook.validation.vllm_servers import FRACTION, KV_CACHE, VllmServer, vllm_servers

# vLLM's default has been 0.9, 0.92 and 1.
_LEAST_DEFAULT = Fraction(9, 10)
# vLLM makes its CUDA context before it starts to count, so advice leaves room for one.
_CONTEXT_MIB = 512
# Their libraries show a container its share as the card's size.
_ENFORCING_PLUGINS = ("hami", "volcano-vgpu", "tencent")
_NUMBER = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})([eE]-?[0-9])?")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)([kmgtKMGT]?)")
_TWO_DIGITS = Rounding(prec=2, rounding=ROUND_DOWN)


class Part(NamedTuple):
    """What a share gets of one card that others may use too."""

    granted_mib: int
    card_mib: int

    @property
    def fraction(self) -> Fraction:
        return Fraction(self.granted_mib, self.card_mib)


def vllm_warnings(template: PodTemplate, request: PodRequest, context: Context) -> list[Finding]:
    warnings: list[Finding] = []
    reader, sizes = CommandReader(), None
    with suppress(TooLongError):
        for container in request.containers:
            origin, share = container.origin, container.share
            if origin is None or request.selector.mig or not _leaves_room_for_others(share):
                continue
            raw = sequence(template.spec, origin.field)[origin.position]
            enforced = _enforced(raw, context.settings)
            if all(enforced) or not (servers := vllm_servers(template, origin, reader)):
                continue
            if sizes is None:
                sizes = context.cluster.card_sizes(template.spec, request)
            parts = _parts(share, sizes, context.settings.headroom_mib)
            if sizes and not parts:
                continue
            if message := next(filter(None, (_overrun(s, share, parts, template.partial) for s in servers)), None):
                if any(enforced):
                    message += ". On nodes that enforce memory it is a fraction of the share, so keep the pod off those"
                field = "command" if raw.get("command") and not raw.get("args") else "args"
                warnings.append(Finding(child(template.spec_path, origin.field, origin.position, field), message))
    return warnings


def _leaves_room_for_others(share: Share) -> bool:
    return not share.exclusive and (share.memory_mib is not None or share.memory_percent < 100)


def _enforced(container: Json, settings: Settings) -> list[bool]:
    """For each device plugin that may start the container, whether it enforces memory."""
    own = "memory" in settings.plugin.enforce
    if settings.device_plugin == "gpuslice":
        return [own]
    opted_out = settings.device_plugin == "hami" and any(
        variable.get("name") == "CUDA_DISABLE_CONTROL" and text_of(variable.get("value")).lower() in ("1", "t", "true")
        for variable in map(mapping, sequence(container, "env"))
    )
    other = settings.device_plugin in _ENFORCING_PLUGINS and not opted_out
    return [other, own] if settings.moving_to_own_plugin else [other]


def _parts(share: Share, sizes: Collection[CardSize], headroom_mib: int) -> list[Part]:
    """The share on each size of card where it would leave room for others. A MIG instance has one tenant."""
    offered = (size.memory_mib for size in sizes if not size.mig)
    return [Part(granted, mib + headroom_mib) for mib in offered if (granted := share.memory_on(mib)) < mib]


def _overrun(server: VllmServer, share: Share, parts: list[Part], partial: bool) -> str | None:
    """How the server would exceed its share, and what to write. `parts` is empty while no card is known."""
    tightest = min(parts, key=lambda part: part.fraction, default=None)
    value, note = _advice(share, parts)
    size = f"{share.memory_mib} MiB" if share.memory_mib else f"{share.memory_percent}%"
    if server.fraction is None:
        unless = UNLESS_MERGED if partial else ""
        if server.config is not None:
            unless = " (unless --config says otherwise, which gpuslice cannot read)"
        if server.backend == "auto":
            note += ". If this model is not to be served by vLLM, add --backend=huggingface instead"
        start = f"vLLM claims 90% or more of the whole card by default{unless}, and its share is {size}"
        return f"{start}; add {FRACTION}={value} to its command line{note}"

    # A value that is worked out at start-up, or comes from a ConfigMap, is taken on trust.
    if _NUMBER.fullmatch(written := server.fraction.strip()):
        fraction = min(Fraction(written), Fraction(1))
        if tightest:
            fits = fraction <= (tightest.fraction if share.memory_mib else _percentage(share, tightest))
            claim = f"{int(fraction * tightest.card_mib)} MiB of a card of {tightest.card_mib} MiB"
        else:
            fits = fraction < _LEAST_DEFAULT if share.memory_mib else fraction * 100 <= share.memory_percent
            claim = "that much of the whole card"
        if not fits:
            return f"with {FRACTION}={written} vLLM claims {claim}, and its share is {size}; write {value}{note}"

    least_mib = share.memory_mib or min((part.granted_mib for part in parts), default=None)
    if least_mib and (cache_mib := _bytes(server.kv_cache or "") // MIB) >= least_mib:
        return f"{KV_CACHE} gives vLLM {cache_mib} MiB besides the model, and its share is {size}; remove it"
    return None


def _percentage(share: Share, part: Part) -> Fraction:
    """The fraction that a percentage allows. Rounding it down to whole MiB is no reason to warn."""
    return min(Fraction(share.memory_percent, 100), Fraction(part.granted_mib + 1, part.card_mib))


def _advice(share: Share, parts: list[Part]) -> tuple[str, str]:
    """The fraction to write, and a note to follow it."""
    if parts:
        best = min(_TWO_DIGITS.divide(_usable_mib(part.granted_mib), part.card_mib) for part in parts)
        differs = share.memory_mib is not None and len(parts) > 1
        return f"{best:f}", f". That is less on smaller cards; {names.USE_MODELS} can pick one size" if differs else ""
    if share.memory_mib:
        return "F", f", where F is {_usable_mib(share.memory_mib)} divided by the card's MiB (no card is known here)"
    # With no card to measure the context against, a tenth of the share is left for it.
    return f"{_TWO_DIGITS.multiply(share.memory_percent, Decimal('0.009')):f}", ""


def _usable_mib(granted_mib: int) -> int:
    return granted_mib - min(_CONTEXT_MIB, granted_mib // 2)


def _bytes(written: str) -> int:
    """A size as vLLM reads it, where 1k is 1000 and 1K is 1024. 0 for anything else."""
    if not (size := _SIZE.fullmatch(written.strip())):
        return 0
    base = 1024 if size[2].isupper() else 1000
    return int(Fraction(size[1]) * base ** (" kmgt".index(size[2].lower() or " ")))

"""Parses the annotations that select cards and a placement policy: gpuslice's, HAMi's and Volcano's."""

import difflib
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, TypeAlias

from gpuslice.core import names
from gpuslice.core.errors import Finding, quoted
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.rawjson import Json, comma_list
from gpuslice.core.request.model_names import names_model

PolicyName: TypeAlias = Literal["pack", "spread"]

_USE_MODELS = (names.USE_MODELS, "nvidia.com/use-gputype")
_AVOID_MODELS = (names.AVOID_MODELS, "nvidia.com/nouse-gputype")
_USE_UUIDS = (names.USE_UUIDS, "nvidia.com/use-gpuuuid", "volcano.sh/vgpu-use-gpuuuid")
_AVOID_UUIDS = (names.AVOID_UUIDS, "nvidia.com/nouse-gpuuuid", "volcano.sh/vgpu-nouse-gpuuuid")
_HAMI_NODE_POLICY = "hami.io/node-scheduler-policy"
_HAMI_CARD_POLICY = "hami.io/gpu-scheduler-policy"
TENCENT_CORE_LIMIT = "tencent.com/vcuda-core-limit"
_MODES = ("nvidia.com/vgpu-mode", "volcano.sh/vgpu-mode")
_MIG_CHOICES = {"require": True, "avoid": False}
_POLICIES: dict[str, PolicyName] = {"pack": "pack", "binpack": "pack", "spread": "spread"}

_WRITTEN_BY_USERS = (names.USE_MODELS, names.AVOID_MODELS, names.USE_UUIDS, names.AVOID_UUIDS, names.POLICY, names.MIG)
_WRITTEN_BY_US = (names.ALLOCATION, names.NUDGE, names.SETTINGS_DIGEST)
_UNKNOWN_KEYS_NAMED = 5
# Each model is matched against each card, and selectors are kept as cache keys.
_MOST_MODELS = 32
_MOST_UUIDS = 256
_LONGEST_NAME = 100
_NO_MIG = "MIG instances are offered only by gpuslice's own device plugin, once an operator sets plugin.mig"
# Annotation -> the values that ask for nothing more than we do anyway, and what we do instead.
_NOT_HONOURED = {
    "nvidia.com/numa-bind": (("false",), "cards on one NUMA node are preferred, not required"),
    "hami.io/device-scoring-weights": ((), f"choose pack or spread with {names.POLICY}"),
    "volcano.sh/vgpu-podgroup-policy": ((), f"pod groups are not considered; {names.POLICY}: spread comes closest"),
    TENCENT_CORE_LIMIT: ((), "it takes effect only under Tencent's device plugin"),
}
_BY_NAME = (*_USE_MODELS, *_AVOID_MODELS, *_USE_UUIDS, *_AVOID_UUIDS)
_READ = frozenset((*_BY_NAME, *_MODES, _HAMI_NODE_POLICY, _HAMI_CARD_POLICY, *_NOT_HONOURED))


@dataclass(frozen=True, slots=True)
class CardSelector:
    """The cards that a pod accepts: models by whole words, UUIDs exactly. An empty `use_` accepts any."""

    use_models: tuple[str, ...] = ()
    avoid_models: tuple[str, ...] = ()
    use_uuids: frozenset[str] = frozenset()
    avoid_uuids: frozenset[str] = frozenset()
    # True accepts only MIG instances, False only other cards, and None both.
    mig: bool | None = None

    def accepts_model(self, model: str) -> bool:
        wanted = not self.use_models or any(names_model(name, model) for name in self.use_models)
        return wanted and not any(names_model(name, model) for name in self.avoid_models)

    def accepts_kind(self, model: str, mig: bool) -> bool:
        return self.mig in (None, mig) and self.accepts_model(model)

    def accepts(self, uuid: str, model: str, mig: bool = False) -> bool:
        wanted = not self.use_uuids or uuid in self.use_uuids
        return wanted and uuid not in self.avoid_uuids and self.accepts_kind(model, mig)


ANY_CARD = CardSelector()


@dataclass(slots=True)
class Selection:
    selector: CardSelector = ANY_CARD
    node_policy: PolicyName | None = None
    card_policy: PolicyName | None = None
    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)


def _squeezed(key: str) -> str:
    return key.lower().replace("-", "").replace("_", "").removesuffix("s")


_BY_SQUEEZED = {_squeezed(key): key for key in _READ}
_THEIR_DOMAINS = ("nvidia.com/", "hami.io/", "volcano.sh/", "tencent.com/")


def deciding_annotations(annotations: Json) -> Json:
    """The annotations that can change a pod's request or make it invalid."""
    return {key: value for key, value in annotations.items() if key in _READ or key in _WRITTEN_BY_USERS}


def selecting_annotations(annotations: Json, selector: CardSelector = ANY_CARD) -> list[str]:
    """The keys of the annotations that narrow the pod's choice of cards. `selector` is what they were read as."""
    on_mig = [] if selector.mig is None else _mig_annotations(annotations)[:1]
    return [key for key in _BY_NAME if annotations.get(key)] + on_mig


def written_models(annotations: Json) -> tuple[dict[str, str], dict[str, str]]:
    """The models to use and those to avoid, each as the user wrote it and with the key of its annotation."""
    using = [key for key in _USE_MODELS if comma_list(annotations.get(key))][:1]
    use, avoid = ({n: key for key in keys for n in comma_list(annotations.get(key))} for keys in (using, _AVOID_MODELS))
    return use, avoid


def read_selection(annotations: Json, path: str = "metadata.annotations", *, offers_mig: bool = False) -> Selection:
    selection = Selection()
    for key in annotations:
        if str(key).startswith(_THEIR_DOMAINS) and (meant := _BY_SQUEEZED.get(_squeezed(key), key)) != key:
            message = f"{quoted(key)} has no effect; did you mean {meant}?"
            selection.warnings.append(Finding(child(path, MapKey(key[:100])), message))
    relevant = {k: str(v) for k, v in annotations.items() if v and (k in _READ or str(k).startswith(names.PREFIX))}
    if not relevant:
        return selection

    def first(keys: tuple[str, ...]) -> tuple[str, ...]:
        present = [key for key in keys if comma_list(relevant.get(key))]
        for key in present[1:]:
            if relevant[key] != relevant[present[0]]:
                message = f"ignored, because {present[0]} is also set"
                selection.warnings.append(Finding(child(path, MapKey(key)), message))
        return comma_list(relevant[present[0]]) if present else ()

    def every(keys: tuple[str, ...]) -> list[str]:
        return [item for key in keys for item in comma_list(relevant.get(key))]

    selection.selector = CardSelector(
        use_models=tuple(sorted({model.lower() for model in first(_USE_MODELS)})),
        avoid_models=tuple(sorted({model.lower() for model in every(_AVOID_MODELS)})),
        use_uuids=frozenset(first(_USE_UUIDS)),
        avoid_uuids=frozenset(every(_AVOID_UUIDS)),
        mig=_read_mig(relevant, path, selection, offers_mig),
    )
    if excess := _excess(selection.selector):
        selection.selector = ANY_CARD
        selection.problems.append(Finding(path, excess))
    _read_policies(relevant, path, selection)
    _warn_of_ignored(relevant, path, selection)
    return selection


def _excess(selector: CardSelector) -> str:
    models, uuids = (*selector.use_models, *selector.avoid_models), (*selector.use_uuids, *selector.avoid_uuids)
    if len(models) > _MOST_MODELS:
        return f"they name more than {_MOST_MODELS} GPU models; list fewer"
    if len(uuids) > _MOST_UUIDS:
        return f"they name more than {_MOST_UUIDS} GPU UUIDs; list fewer, or choose nodes by label"
    if long := next((name for name in (*models, *uuids) if len(name) > _LONGEST_NAME), None):
        return f"{quoted(long)} is too long for a GPU model or UUID; separate the names with commas"
    return ""


def _mig_annotations(annotations: Json) -> list[str]:
    """The keys that speak of MIG. The first decides."""
    return [key for key in (names.MIG, *_MODES) if annotations.get(key)]


def _read_mig(annotations: dict[str, str], path: str, selection: Selection, offers_mig: bool) -> bool | None:
    def ours(at: str, value: str) -> bool | None:
        if (wanted := _MIG_CHOICES.get(value.strip())) is None:
            message = f"{quoted(value)} is not a choice; write require or avoid, or remove it to accept any card"
            selection.problems.append(Finding(at, message))
        elif wanted and not offers_mig:
            selection.problems.append(Finding(at, f"{_NO_MIG}; remove the annotation, or ask for that"))
        return wanted

    def theirs(at: str, value: str) -> bool | None:
        # HAMi takes a card whose mode occurs anywhere in the value, so it can list several.
        modes = set(comma_list(value.lower()))
        if others := sorted(modes - {"hami-core", "mig"}):
            message = f"{quoted(','.join(others))} is not honoured; gpuslice knows hami-core and mig, and has no MPS"
            selection.warnings.append(Finding(at, message))
        wanted = None if ("mig" in modes) == ("hami-core" in modes) else "mig" in modes
        if wanted and not offers_mig:
            selection.warnings.append(Finding(at, f"not honoured here; {_NO_MIG}"))
        return wanted

    keys = _mig_annotations(annotations)
    choices = [(ours if key == names.MIG else theirs)(child(path, MapKey(key)), annotations[key]) for key in keys]
    if not keys:
        return None
    if not offers_mig:
        # A node offers instances until its plugin has restarted with these settings.
        return False if choices[0] is False else None
    for key, choice in zip(keys, choices, strict=True):
        if choice not in (None, choices[0]):
            selection.warnings.append(Finding(child(path, MapKey(key)), f"ignored, because {keys[0]} is also set"))
    return choices[0]


def _read_policies(annotations: dict[str, str], path: str, selection: Selection) -> None:
    def hami_policy(key: str) -> PolicyName | None:
        words = comma_list(annotations.get(key))
        if others := [word for word in words if word not in _POLICIES]:
            message = f"{quoted(','.join(others))} is not honoured; gpuslice knows binpack and spread"
            selection.warnings.append(Finding(child(path, MapKey(key)), message))
        return next((_POLICIES[word] for word in words if word in _POLICIES), None)

    selection.node_policy = hami_policy(_HAMI_NODE_POLICY)
    selection.card_policy = hami_policy(_HAMI_CARD_POLICY)
    if (ours := annotations.get(names.POLICY)) is None:
        return
    if ours.strip() in _POLICIES:
        selection.node_policy = selection.card_policy = _POLICIES[ours.strip()]
    else:
        message = f"{quoted(ours)} is not a policy; write pack or spread"
        selection.problems.append(Finding(child(path, MapKey(names.POLICY)), message))


def _warn_of_ignored(annotations: dict[str, str], path: str, selection: Selection) -> None:
    for key, (harmless, instead) in _NOT_HONOURED.items():
        if key in annotations and annotations[key].lower() not in harmless:
            selection.warnings.append(Finding(child(path, MapKey(key)), f"not honoured by gpuslice; {instead}"))
    known = _WRITTEN_BY_USERS + names.GANG_KEYS
    unknown = (k for k in annotations if k.startswith(names.PREFIX) and k not in known + _WRITTEN_BY_US)
    # A pod can carry thousands, and each suggestion is a search.
    for key in islice(unknown, _UNKNOWN_KEYS_NAMED):
        # The prefix alone would make every key resemble ours.
        ours = [name.removeprefix(names.PREFIX) for name in known]
        close = difflib.get_close_matches(key.removeprefix(names.PREFIX)[:100].lower().removesuffix("name"), ours, n=1)
        message = f"{quoted(key)} is not a gpuslice annotation"
        if close:
            message += f" and has no effect; did you mean {names.PREFIX}{close[0]}?"
        else:
            message += f"; remove it. Ours are {', '.join(ours)}"
        selection.warnings.append(Finding(child(path, MapKey(key[:100])), message))

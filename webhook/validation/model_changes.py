"""Says where matching models by whole words chooses other cards than matching by substring did."""

from collections import defaultdict
from dataclasses import replace

from gpuslice.core.cluster_view import ClusterView
from gpuslice.core.errors import Finding, listed, quoted
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.request.model import PodRequest
from gpuslice.core.request.model_names import names_model
from gpuslice.core.request.selector import CardSelector, written_models
from webhook.templates.template import PodTemplate

# Before a name, it says that the writer means whole words. As punctuation, it changes no match.
_CONFIRMED = "="
_LOST = "no longer matches {cards}, as models match by whole words; if you mean that, write {confirmed}, or else "
# By whether the name is one to use, and whether it matches now.
_CHANGES = {
    (True, False): _LOST + "add {names} to still use such a card",
    (False, False): _LOST + "add {names} to still avoid it",
    (True, True): "now matches {cards}, which it used not to; if you mean that, write {names}, or else remove it",
    (False, True): "now keeps the pod off {cards}, which it used not to; if you mean that, write {names}, or else "
    "remove it",
}


def model_change_warnings(template: PodTemplate, selector: CardSelector, cluster: ClusterView) -> list[Finding]:
    """Warns about each name that makes the two rules disagree on whether the pod may have one of the known cards."""
    changed: dict[tuple[str, str, bool, bool], list[str]] = defaultdict(list)
    for model in _disputed(selector, cluster):
        for using, written in zip((True, False), written_models(template.annotations), strict=True):
            # Only a name that pulls the way in which the answer changed is a cause.
            matches = using == selector.accepts_model(model)
            for name, key in written.items():
                if names_model(name, model) == matches != _used_to_match(name, model):
                    changed[key, name, using, matches].append(model)
    return [
        Finding(
            child(template.annotations_path, MapKey(key)),
            f"{quoted(name)} "
            + _CHANGES[using, matches].format(
                cards=listed(models), names=quoted(",".join(models), 300), confirmed=quoted(_CONFIRMED + name, 110)
            ),
        )
        for (key, name, using, matches), models in changed.items()
    ]


def model_change_note(request: PodRequest, cluster: ClusterView) -> str:
    """What to add to the denial of a request that never fits, if it would on the cards that it has lost."""
    selector = request.selector
    lost = [model for model in _disputed(selector, cluster) if not selector.accepts_model(model)]
    if not lost:
        return ""
    kept = filter(selector.accepts_model, sorted(cluster.card_models()))
    regained = replace(selector, use_models=(*lost, *kept), avoid_models=())
    if cluster.never_fits(replace(request, selector=regained)) is not None:
        return ""
    return f". Models now match by whole words, and earlier releases let this pod have {listed(lost)}"


def _disputed(selector: CardSelector, cluster: ClusterView) -> list[str]:
    """The cluster's models that exactly one of the two rules accepts."""
    if not selector.use_models and not selector.avoid_models:
        return []
    return [m for m in sorted(cluster.card_models()) if selector.accepts_model(m) != _by_substring(selector, m)]


def _by_substring(selector: CardSelector, model: str) -> bool:
    wanted = not selector.use_models or any(_used_to_match(name, model) for name in selector.use_models)
    return wanted and not any(_used_to_match(name, model) for name in selector.avoid_models)


def _used_to_match(name: str, model: str) -> bool:
    """The answer by substring. A confirmed name was written for the present rule, so it has no other answer."""
    return names_model(name, model) if name.startswith(_CONFIRMED) else name.lower() in model.lower()

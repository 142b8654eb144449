"""Checks the annotations that put a pod in a gang: their values, their place, their spelling and edits of them."""

import re

from gpuslice.core import names
from gpuslice.core.errors import Finding
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.gang import gang_problems, membership_of
from gpuslice.core.pods import controller_of, is_finished
from gpuslice.core.rawjson import annotations_of, mapping
from gpuslice.core.settings.install import Settings
from webhook.outcome import Outcome
from webhook.review import Review
from webhook.templates.template import UNLESS_MERGED, PodTemplate

# With no domain, `gang` may well be the user's own.
_NEARLY_OURS = re.compile(r"(?i)(?:gpu-?slice[\w.]{0,9}[/.-]|(?=.*size))gang[-_.]?(?:name|(size))?")


def check_gang(template: PodTemplate, has_controller: bool, outcome: Outcome) -> None:
    """Denies gang annotations that name no gang, since the pod would be placed alone."""
    found = gang_problems(template.annotations, has_controller, template.annotations_path)
    if template.partial and names.GANG_SIZE not in template.annotations:
        outcome.warnings += [finding.with_suffix(UNLESS_MERGED) for finding in found]
    else:
        outcome.problems += found


def gang_key_meant_by(key: str) -> str | None:
    """The gang annotation that this key is, or is a misspelling of."""
    if match := _NEARLY_OURS.fullmatch(key):
        return names.GANG_SIZE if match[1] else names.GANG
    return None


def check_gang_edit(review: Review, settings: Settings) -> Outcome:
    """Checks an update of a pod. An edit takes effect, so it can let the members of a waiting gang go."""
    pod, annotations, before = review.object, annotations_of(review.object), annotations_of(review.old_object)
    changed = [key for key in names.GANG_KEYS if annotations.get(key) != before.get(key)]
    if not changed or review.kind != "Pod":
        return Outcome()
    if problems := gang_problems(annotations, bool(controller_of(pod))):
        return Outcome(problems)
    if not mapping(pod, "spec").get("nodeName") or is_finished(pod) or membership_of(pod, settings) is None:
        return Outcome()
    message = "the pod is placed already, and may be evicted if its gang is now short of members"
    return Outcome(warnings=[Finding(child("metadata.annotations", MapKey(changed[0])), message)])

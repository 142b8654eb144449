"""Recognises the pods of KAI Scheduler, Run:ai and Koordinator, which read spellings that gpuslice does not."""

import re

from gpuslice.core.settings.install import Settings
from webhook.templates.template import PodTemplate

# By default kai-scheduler, runai-scheduler and koord-scheduler, but an install can rename each.
_NAMES = re.compile(r"\b(kai|run-?ai|koord(inator)?)\b")


def is_theirs(template: PodTemplate, settings: Settings) -> bool:
    """Whether the pod names one of those schedulers. Under an alias of ours it does not."""
    scheduler = template.spec.get("schedulerName")
    return isinstance(scheduler, str) and scheduler not in settings.our_schedulers and bool(_NAMES.search(scheduler))

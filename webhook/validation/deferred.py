"""Says which parts of a workload can be checked only once its controller has made a pod of them."""

import orjson

from gpuslice.core.rawjson import Json
from gpuslice.core.settings.install import Settings
from webhook.outcome import Outcome
from webhook.templates.template import PodTemplate

_GPU_WORDS = ("gpu", "gup", "cuda", "vram", "nvidia", "hami.io", "tencent.com", "aliyun.com", "koordinator")


def mentions_gpus(value: Json | str, settings: Settings) -> bool:
    """Whether a GPU or a scheduler of ours may be named in it. This is quick, and spares most objects the checks."""
    try:
        text = (value if isinstance(value, str) else orjson.dumps(value).decode()).lower()
    except orjson.JSONEncodeError:
        return True
    return any(word.lower() in text for word in (*_GPU_WORDS, *settings.resources, *settings.our_schedulers))


def excuse_deferred(template: PodTemplate, settings: Settings, outcome: Outcome) -> None:
    """Warns of each field that cannot be read yet, in place of denying a parameter for not being a number."""
    deferred = template.located(template.deferred)
    amounts = {finding.keys for finding in deferred if finding.keys[-1] in settings.resources}
    outcome.problems = [problem for problem in outcome.problems if problem.keys not in amounts]
    outcome.warnings += [finding.with_suffix(", so it is not checked until the pod is created") for finding in deferred]

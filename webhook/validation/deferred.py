"""Says which parts of a workload can be checked only once its controller has made a pod of them."""

from gpuslice.core.settings.install import Settings
from webhook.outcome import Outcome
from webhook.templates.template import PodTemplate


def excuse_deferred(template: PodTemplate, settings: Settings, outcome: Outcome) -> None:
    """Warns of each field that cannot be read yet, in place of denying a parameter for not being a number."""
    deferred = template.located(template.deferred)
    amounts = {finding.keys for finding in deferred if finding.keys[-1] in settings.resources}
    outcome.problems = [problem for problem in outcome.problems if problem.keys not in amounts]
    outcome.warnings += [finding.with_suffix(", so it is not checked until the pod is created") for finding in deferred]

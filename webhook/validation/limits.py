"""Finds GPU requests that have no limit, which Kubernetes refuses."""

from gpuslice.core.errors import Finding
from gpuslice.core.pods import containers_of
from gpuslice.core.settings.install import Settings
from webhook.templates.template import UNLESS_MERGED, PodTemplate
from webhook.validation.resource_names import WHOLE_GPU


def missing_limits(template: PodTemplate, settings: Settings) -> list[Finding]:
    message = "Kubernetes requires a limit; move it to limits" + (UNLESS_MERGED if template.partial else "")
    return [
        Finding(template.written_at(template.resource_path(c, name)), message)
        for c in containers_of(template.spec)
        for name in c.requests
        if (name in settings.resources or name == WHOLE_GPU) and name not in c.limits
    ]

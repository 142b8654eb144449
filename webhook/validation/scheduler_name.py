"""Checks a GPU pod that names another scheduler, since only ours gives it a card."""

from gpuslice.core.errors import Finding, quoted
from gpuslice.core.field_path import child
from gpuslice.core.pods import containers_of
from gpuslice.core.settings.install import Settings
from webhook.context import Context
from webhook.mutation.pod import DEFAULT_SCHEDULER
from webhook.mutation.quota import amount_of
from webhook.templates.template import PodTemplate


def foreign_scheduler_problems(template: PodTemplate, settings: Settings) -> list[Finding]:
    """Denies a GPU pod whose scheduler is not ours."""
    scheduler = template.spec.get("schedulerName")
    if not scheduler or scheduler == DEFAULT_SCHEDULER or scheduler in settings.our_schedulers:
        return []
    # An alias of a scheduler that still runs would race with it for every pod, and ignoring it gives no pod a card.
    message = (
        f"{quoted(scheduler)} would not place a share of a GPU; {_use_ours(scheduler, settings)}. "
        "Once that scheduler no longer runs, an operator can instead add its name to schedulerAliases"
    )
    return [Finding(child(template.spec_path, "schedulerName"), message)]


def ignored_scheduler_warnings(template: PodTemplate, context: Context) -> list[Finding]:
    """Warns about a GPU request under an ignored scheduler, unless another system's nodes offer all of it."""
    settings, reading = context.settings, context.readings.of(template)
    if reading.request is None and not reading.problems:
        return []
    asked = {
        name
        for container in containers_of(template.spec)
        for name, value in {**container.requests, **container.limits}.items()
        if name in settings.resources and amount_of(value) != 0
    }
    # Under another system's plugin, the nodes that offer these names are ours.
    if settings.device_plugin == "gpuslice" and all(map(context.cluster.advertises, asked)):
        return []
    scheduler = template.spec["schedulerName"]
    message = (
        f"{quoted(scheduler)} is in ignoredSchedulers, so the pod gets no card unless that scheduler serves "
        f"{', '.join(sorted(asked))} itself; {_use_ours(scheduler, settings)}"
    )
    return [Finding(child(template.spec_path, "schedulerName"), message)]


def _use_ours(scheduler: str, settings: Settings) -> str:
    ours = settings.scheduler_name
    # JupyterHub's chart writes this field by default, and its users never see a pod's manifest.
    if scheduler.endswith("user-scheduler"):
        return f"write {ours}, which in JupyterHub is scheduler_name: {ours} in the GPU profile's kubespawner_override"
    return f"write {ours}, or remove the field"

"""Explains a Pending pod that the webhook routed under names that the settings no longer have."""

from gpuslice.core import names
from gpuslice.core.errors import Finding
from gpuslice.core.pods import Container, containers_of
from gpuslice.core.rawjson import Json
from gpuslice.core.settings.install import Settings
from webhook.context import Context
from webhook.mutation.pod import DEFAULT_SCHEDULER, requests_by_position
from webhook.mutation.quota import OWN_RESOURCES, amount_of
from webhook.templates.template import PodTemplate
from webhook.validation.pod import check_template
from webhook.validation.resource_names import meant_by
from webhook.validation.suggestions import Suggestions, way_to_ask


def fixes_after_rename(pod: PodTemplate, namespace: str, context: Context) -> list[str] | None:
    """What to change in the manifest, which lacks the fields that the webhook wrote. None if nothing was renamed."""
    settings, scheduler = context.settings, pod.spec["schedulerName"]
    charged = [container for container in containers_of(pod.spec) if names.TOTAL_MEMORY in container.limits]
    if not charged or scheduler == DEFAULT_SCHEDULER:
        return None
    written = PodTemplate(_as_written(pod.spec), pod.annotations)
    outcome, _ = check_template(written, namespace, context)
    reading = context.readings.of(written)
    read = {*requests_by_position(reading.request), *(written.keys_in_spec(p)[:2] for p in reading.problems)}
    unread = [container for container in charged if (container.field, container.position) not in read]
    unserved = [problem for problem in outcome.problems if _is_about_an_unserved_name(problem, settings)]
    if scheduler in settings.our_schedulers and not unread and not unserved:
        return None

    answered = {written.keys_in_spec(problem)[:2] for problem in unserved}
    forgotten = [f for c in unread if (c.field, c.position) not in answered for f in _forgotten(written, c, context)]
    findings = [*outcome.problems, *forgotten] or (outcome.warnings if unread else [])
    fixes = [str(finding) for finding in findings]
    if scheduler not in settings.our_schedulers:
        fixes.append(f"If its manifest sets schedulerName: {scheduler}, write {settings.scheduler_name} there.")
    return fixes


def _is_about_an_unserved_name(problem: Finding, settings: Settings) -> bool:
    name = str(problem.keys[-1])
    is_unserved = "resources" in problem.keys and name not in settings.resources
    return is_unserved and meant_by(name, settings.served_dialects) is not None


def _as_written(spec: Json) -> Json:
    """The spec without what the webhook may have added."""

    def without_ours(container: Json) -> Json:
        resources = container.get("resources") or {}
        amounts = ((section, resources.get(section) or {}) for section in ("limits", "requests"))
        kept = {section: {k: v for k, v in each.items() if k not in OWN_RESOURCES} for section, each in amounts}
        return {**container, "resources": kept}

    lists = {field: [*map(without_ours, spec.get(field) or ())] for field in ("initContainers", "containers")}
    return {**spec, **lists, "schedulerName": None}


def _forgotten(pod: PodTemplate, container: Container, context: Context) -> list[Finding]:
    """Advice for a container whose former names were the install's own, so that nothing now tells what they meant."""
    settings, cluster = context.settings, context.cluster
    unknown = [
        name
        for name, amount in container.limits.items()
        if "/" in name and name not in settings.managed_resources and amount_of(amount)
        if not cluster.advertises(name) and not cluster.device_class_of(name)
    ]
    if not unknown:
        return []
    dialect = Suggestions(pod.spec, settings).dialect(container)
    message = (
        f"nothing serves {', '.join(unknown)} now; ask with {way_to_ask(dialect, unit=True)} instead. "
        f"This install's names are {', '.join(dialect.resources.values())}"
    )
    return [Finding(pod.path_of(container, "resources", "limits"), message)]

"""Checks for NVIDIA_VISIBLE_DEVICES in a container's env, where it overrides the cards that the allocator chose."""

from collections.abc import Iterator

from gpuslice.core.errors import Finding, quoted
from gpuslice.core.names import VISIBLE_DEVICES_ENV
from gpuslice.core.pods import Container, Phase
from gpuslice.core.rawjson import Json, sequence
from gpuslice.core.settings.install import Settings
from webhook.outcome import Outcome
from webhook.review import Review
from webhook.templates.template import PodTemplate
from webhook.validation.suggestions import Suggestions, way_to_ask

_NO_CARDS = (None, "", "none", "void")


def check_visible_devices(
    template: PodTemplate,
    with_gpu: list[Container],
    without_gpu: list[Container],
    namespace: str,
    settings: Settings,
    outcome: Outcome,
) -> None:
    for container in with_gpu:
        for path, variable in _settings_of_it(template, container):
            message = f"{_assignment(variable)} would override the card chosen for this container; remove it"
            outcome.problems.append(Finding(path, message))

    if namespace in settings.admission.exempt_namespaces:
        return
    findings = outcome.problems if settings.admission.stray_visible_devices == "deny" else outcome.warnings
    suggestions = Suggestions(template.spec, settings)
    for container in without_gpu:
        for path, variable in _settings_of_it(template, container):
            if variable.get("valueFrom") or variable.get("value") not in _NO_CARDS:
                message = f"{_assignment(variable)} reaches cards that others hold; remove it"
                # An ephemeral container can request nothing.
                if container.field != "ephemeralContainers":
                    message += f", and ask with {way_to_ask(suggestions.dialect(container))}"
                findings.append(Finding(path, message))


def check_ephemeral_containers(review: Review, settings: Settings) -> Outcome:
    """Checks the ephemeral containers that an update adds. They cannot request resources, but can set the variable."""
    written = sequence(review.object, "spec", "ephemeralContainers")
    before = [c.get("name") for c in sequence(review.old_object, "spec", "ephemeralContainers") if isinstance(c, dict)]
    added = [
        Container("ephemeralContainers", position, Phase.APP, raw)
        for position, raw in enumerate(written)
        if isinstance(raw, dict) and raw.get("name") not in before
    ]
    outcome = Outcome()
    check_visible_devices(PodTemplate({}, {}), [], added, review.namespace, settings, outcome)
    return outcome


def _settings_of_it(template: PodTemplate, container: Container) -> Iterator[tuple[str, Json]]:
    for position, variable in enumerate(sequence(container.raw, "env")):
        if isinstance(variable, dict) and variable.get("name") == VISIBLE_DEVICES_ENV:
            yield template.path_of(container, "env", position), variable


def _assignment(variable: Json) -> str:
    value = variable.get("value")
    return f"{VISIBLE_DEVICES_ENV}={quoted(value)}" if isinstance(value, str) else VISIBLE_DEVICES_ENV

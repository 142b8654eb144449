"""Runs every check on one pod or pod template."""

from dataclasses import replace
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.errors import Finding, quoted
from gpuslice.core.field_path import Keys, MapKey, child
from gpuslice.core.pods import Container, containers_of
from gpuslice.core.rawjson import mapping
from gpuslice.core.request.model import PodRequest
from gpuslice.core.request.parse import ParsedRequest
from gpuslice.core.settings.install import Settings
from webhook.context import Context
from webhook.mutation.pod import requests_by_position
from webhook.mutation.quota import OWN_RESOURCES
from webhook.outcome import Outcome
from webhook.templates.template import UNLESS_MERGED, PodTemplate
from webhook.validation import other_plugins
from webhook.validation.dra import device_class_problems
from webhook.validation.model_changes import model_change_note, model_change_warnings
from webhook.validation.never_fits import never_fits_finding, pools_note
from webhook.validation.pod_groups import check_gang
from webhook.validation.resource_names import HOST_RESOURCES, check_unserved_names
from webhook.validation.scheduler_name import foreign_scheduler_problems, ignored_scheduler_warnings
from webhook.validation.shape import annotation_shape_problems, shape_problems
from webhook.validation.suggestions import Suggestions, way_to_ask
from webhook.validation.tolerations import toleration_warnings
from webhook.validation.visible_devices import check_visible_devices
from webhook.validation.vllm import vllm_warnings
from webhook.validation.warnings import annotations_without_a_share, tiny_shares


class Checked(NamedTuple):
    outcome: Outcome
    # None unless the pod asks for a GPU and the whole request reads cleanly.
    request: PodRequest | None


def check_template(template: PodTemplate, namespace: str, context: Context, *, is_bare: bool = False) -> Checked:
    """`is_bare` is for a pod that has no controller."""
    settings = context.settings
    if problems := shape_problems(template):
        return Checked(Outcome(template.located(problems)), None)
    containers = list(containers_of(template.spec))
    outcome = Outcome()
    request = None

    if is_left_alone(template, settings):
        outcome.warnings += ignored_scheduler_warnings(template, context)
        # Anyone can name such a scheduler, so that must not be a way around the denial.
        if settings.admission.stray_visible_devices == "deny":
            check_visible_devices(template, [], containers, namespace, settings, outcome)
    else:
        reading = context.readings.of(template)
        outcome.problems += reading.problems
        outcome.warnings += reading.warnings
        request = None if reading.problems else reading.request
        with_gpu, without_gpu = _split(template, containers, reading)
        if template.partial:
            _excuse_omissions(template, containers, settings, outcome)
        check_gang(template, not is_bare, outcome)
        if with_gpu:
            _check_gpu_pod(template, with_gpu, settings, outcome)
            outcome.problems += [*annotation_shape_problems(template), *device_class_problems(template, context)]
        else:
            outcome.warnings += annotations_without_a_share(template, containers, settings)
        if reading.request is not None:
            _check_fit(template, reading.request, context, outcome)
            outcome.warnings += tiny_shares(reading.request)
            outcome.warnings += model_change_warnings(template, reading.request.selector, context.cluster)
            outcome.warnings += vllm_warnings(template, reading.request, context)
            outcome.warnings += toleration_warnings(template, reading.request, context.cluster)
        if not _has_only_usual_names(with_gpu, without_gpu, settings):
            _check_names(template, containers, with_gpu, without_gpu, context, outcome)
        check_visible_devices(template, with_gpu, without_gpu, namespace, settings, outcome)

    outcome.problems = template.located(outcome.problems)
    outcome.warnings = template.located(outcome.warnings)
    return Checked(outcome, request)


def is_left_alone(template: PodTemplate, settings: Settings) -> bool:
    return template.spec.get("schedulerName") in settings.ignored_schedulers


def _split(
    template: PodTemplate, containers: list[Container], reading: ParsedRequest
) -> tuple[list[Container], list[Container]]:
    """Splits the containers into those that request a GPU from us, validly or not, and the others."""
    asking: set[Keys] = {template.keys_in_spec(problem)[:2] for problem in reading.problems}
    asking.update(requests_by_position(reading.request))
    # With too many GPU containers, none is read.
    if ("containers",) in asking:
        return containers, []
    with_gpu = [c for c in containers if (c.field, c.position) in asking]
    return with_gpu, [c for c in containers if (c.field, c.position) not in asking]


def _excuse_omissions(template: PodTemplate, containers: list[Container], settings: Settings, outcome: Outcome) -> None:
    """Turns findings about a resource that a partial template omits into warnings: the other may supply it."""
    written = {(c.field, c.position): {*c.limits, *c.requests} for c in containers}

    def is_omission(finding: Finding) -> bool:
        match template.keys_in_spec(finding):
            case (str(field), int(position), "resources", _, name) if name in settings.resources:
                present = written[field, position]
                roles = {settings.resources[other][1] for other in present if other in settings.resources}
                return name not in present or roles == {"priority"}
        return False

    findings = outcome.warnings + [problem for problem in outcome.problems if is_omission(problem)]
    outcome.problems = [problem for problem in outcome.problems if not is_omission(problem)]
    outcome.warnings = [f.with_suffix(UNLESS_MERGED) if is_omission(f) else f for f in findings]


def _check_gpu_pod(template: PodTemplate, with_gpu: list[Container], settings: Settings, outcome: Outcome) -> None:
    spec, path = template.spec, template.spec_path
    outcome.problems += foreign_scheduler_problems(template, settings)

    needed = settings.admission.required_runtime_class
    if needed and (written := spec.get("runtimeClassName")) != needed:
        state = f"{quoted(written)} may hand out no card" if written else "not set, so the pod would get no card"
        outcome.warnings.append(Finding(child(path, "runtimeClassName"), f"{state}; in this cluster, write {needed}"))

    for container in with_gpu:
        if mapping(container.raw, "securityContext").get("privileged") is True:
            message = "a privileged container sees every card on its node, not only its share; remove it if you can"
            outcome.warnings.append(Finding(template.path_of(container, "securityContext", "privileged"), message))


def _check_fit(template: PodTemplate, request: PodRequest, context: Context, outcome: Outcome) -> None:
    outcome.problems += other_plugins.extra_problems(template, request, context.settings)
    while request.containers and (never := context.cluster.never_fits(request)) is not None:
        finding = never_fits_finding(never, template, request, context.settings, context.cluster)
        finding = finding.with_suffix(pools_note(never, request, context.settings))
        finding = finding.with_suffix(model_change_note(request, context.cluster))
        if never.pools_only:
            outcome.warnings.append(finding)
        elif context.settings.never_fits == "deny":
            outcome.problems.append(finding)
        else:
            outcome.warnings.append(finding.with_suffix(". It will wait for such a node to join"))
        # An answer names one container, so ask again about the others.
        if never.container is None or never.container not in request.containers:
            return
        culprit = request.containers.index(never.container)
        request = replace(request, containers=request.containers[:culprit] + request.containers[culprit + 1 :])


def _has_only_usual_names(with_gpu: list[Container], without_gpu: list[Container], settings: Settings) -> bool:
    """Whether GPU containers name only the host's resources and ours, and other containers only the host's."""
    ours = {name for c in with_gpu for name in (*c.limits, *c.requests)}.difference(HOST_RESOURCES, OWN_RESOURCES)
    others = {name for c in without_gpu for name in (*c.limits, *c.requests)}
    return ours <= settings.resources.keys() and others.issubset(HOST_RESOURCES)


def _check_names(
    template: PodTemplate,
    containers: list[Container],
    with_gpu: list[Container],
    without_gpu: list[Container],
    context: Context,
    outcome: Outcome,
) -> None:
    """Denies wrong resource names. A container with one is about to ask for a GPU, and is advised as if it did."""
    known = len(outcome.problems)
    check_unserved_names(template, containers, context, outcome, asks_us=bool(with_gpu))
    misnamed = {template.keys_in_spec(problem)[:2] for problem in outcome.problems[known:]}
    if misnamed and not with_gpu:
        outcome.problems += foreign_scheduler_problems(template, context.settings)
    others = [c for c in without_gpu if (c.field, c.position) not in misnamed]
    _check_own_resources(template, with_gpu, others, context.settings, outcome)


def _check_own_resources(
    template: PodTemplate, with_gpu: list[Container], without_gpu: list[Container], settings: Settings, outcome: Outcome
) -> None:
    """Denies gpuslice.io/ resources, except those that the mutating webhook recomputes on a GPU container."""
    suggestions = Suggestions(template.spec, settings)
    for containers, allowed in ((with_gpu, OWN_RESOURCES), (without_gpu, ())):
        for container in containers:
            limits = container.limits
            if ours := [n for n in {**container.requests, **limits} if n.startswith(names.PREFIX) and n not in allowed]:
                ask = way_to_ask(suggestions.dialect(container))
                # Kubernetes copies limits to requests, so a copy of a stored pod has it in both.
                message = f"only gpuslice writes {names.PREFIX} resources; remove it from limits and requests"
                for name in ours:
                    section = "limits" if name in limits else "requests"
                    path = template.path_of(container, "resources", section, MapKey(name[:100]))
                    outcome.problems.append(Finding(path, message if allowed else f"{message}, and ask with {ask}"))

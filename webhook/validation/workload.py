"""Checks and previews the pod templates of a Deployment, a Job, an InferenceService and the like. It changes none."""

from collections import Counter
from string import digits

from gpuslice.core.errors import Finding
from gpuslice.core.field_path import Keys
from gpuslice.core.rawjson import Json, annotations_of, mapping, sequence
from gpuslice.core.request.model import PodRequest
from gpuslice.core.settings.admission import WorkloadKind
from webhook.context import Context
from webhook.mutation.pod import node_name_warning
from webhook.mutation.quota import as_charged
from webhook.outcome import Outcome
from webhook.review import Review
from webhook.templates.kinds import is_kubernetes_own, templates_in, workload_kind
from webhook.templates.template import PodTemplate
from webhook.updates.model import Stall
from webhook.updates.rollouts import rollout_of
from webhook.validation.deferred import excuse_deferred
from webhook.validation.gpu_fields import mentions_gpus
from webhook.validation.kserve import cpu_image_warnings
from webhook.validation.limits import missing_limits
from webhook.validation.metadata import unread_metadata
from webhook.validation.other_schedulers import Pods, unread_queue
from webhook.validation.pod import check_template
from webhook.validation.previews import MOST_TEMPLATES, preview_rollouts
from webhook.validation.warnings import annotations_left_behind, requests_beside_containers

# Bounds the time that one object can take: 64 templates of one container each, or fewer larger ones.
_MOST_WORK = 128


def validate_workload(review: Review, context: Context) -> Outcome:
    kind = workload_kind(review.group, review.kind, context.settings)
    if kind is None or review.subresource or mapping(review.old_object, "metadata").get("deletionTimestamp"):
        return Outcome()
    updating = review.operation == "UPDATE"
    if updating and not review.dry_run and _leaves_pods_alone(review.object, review.old_object):
        return Outcome()
    outcome, requests = _check(review.object, kind, review.namespace, context)
    if outcome.problems and updating:
        before, _ = _check(review.old_object, kind, review.namespace, context)
        # Scaling down or rolling out a new image must work even if the cards or the settings have changed since.
        if not Counter(map(_identity, outcome.problems)) - Counter(map(_identity, before.problems)):
            note = ". This update is allowed, but new pods will be denied"
            return Outcome(warnings=[problem.with_suffix(note) for problem in outcome.problems] + outcome.warnings)
    if requests and not outcome.problems and (review.dry_run or review.present is not None):
        lines, stalls = _preview(review, kind, requests, context)
        outcome.warnings[:0] = [stall.warning for stall in stalls]
        outcome.preview = lines if review.dry_run else []
    return outcome


def stalls_of(review: Review, context: Context) -> list[Stall]:
    """Why the rollout of the reviewed workload will not finish. Empty if it will, or if that cannot be told."""
    if (kind := workload_kind(review.group, review.kind, context.settings)) is None:
        return []
    return _preview(review, kind, _check(review.object, kind, review.namespace, context)[1], context)[1]


def _preview(
    review: Review, kind: WorkloadKind, requests: list[tuple[PodTemplate, PodRequest]], context: Context
) -> tuple[list[str], list[Stall]]:
    old, work = {}, 0
    for template in templates_in(review.old_object, kind):
        old[template.spec_path] = template
        if (work := work + _work_in(template)) >= 2 * _MOST_WORK:
            break
    rollouts = [rollout_of(review, template, old.get(template.spec_path)) for template, _ in requests[:MOST_TEMPLATES]]
    charged = [(template, as_charged(template.spec, request, context)) for template, request in requests]
    return preview_rollouts(charged, rollouts, context.cluster)


def _check(
    workload: Json, kind: WorkloadKind, namespace: str, context: Context
) -> tuple[Outcome, list[tuple[PodTemplate, PodRequest]]]:
    total = Outcome()
    requests: list[tuple[PodTemplate, PodRequest]] = []
    checked: list[Pods] = []
    # The match conditions do this for Kubernetes' own kinds.
    if not is_kubernetes_own(kind.group) and not mentions_gpus(workload, context.settings):
        return total, requests
    work = 0
    for template in templates_in(workload, kind):
        if work >= _MOST_WORK and context.in_a_hurry:
            message = "this object is large, so from here on its templates are checked only as their pods are created"
            total.warnings.append(Finding(template.spec_path, message))
            break
        work += _work_in(template)
        outcome, request = check_template(template, namespace, context)
        checked.append(Pods(template, request is not None))
        excuse_deferred(template, context.settings, outcome)
        total.problems += outcome.problems
        total.warnings += outcome.warnings + requests_beside_containers(template, context.settings)
        if request is None:
            # Nothing adds the limit to a pod that is not ours, and a custom kind is admitted without one.
            if not (is_kubernetes_own(kind.group) or outcome.problems or template.deferred):
                total.warnings += missing_limits(template, context.settings)
            continue
        requests.append((template, request))
        if template.spec.get("nodeName"):
            total.warnings += template.located([node_name_warning(template.spec, template.spec_path)])
        if kind.group == "serving.kserve.io":
            total.warnings += template.located(cpu_image_warnings(workload, template, request))
    total.warnings += annotations_left_behind(workload, [template for template, _ in requests])
    total.warnings += unread_metadata(workload, checked, context.settings)
    total.warnings += unread_queue(workload, kind.group, checked, context.settings)
    # Several templates can inherit one field.
    return Outcome([*dict.fromkeys(total.problems)], [*dict.fromkeys(total.warnings)]), requests


def _leaves_pods_alone(new: Json, old: Json) -> bool:
    """Whether an update is like a controller's of the status. From Kubernetes 1.30 on, such a one does not get here."""
    return "spec" in new and new["spec"] == old.get("spec") and annotations_of(new) == annotations_of(old)


def _work_in(template: PodTemplate) -> int:
    containers = len(sequence(template.spec, "containers")) + len(sequence(template.spec, "initContainers"))
    # Templates can share their annotations, and an affinity is matched against every node.
    slow_bytes = template.merged_bytes + len(str(template.spec.get("affinity"))) + len(str(template.annotations)) // 16
    return 1 + containers + slow_bytes // 256


def _identity(problem: Finding) -> tuple[Keys, str]:
    """A problem's message, and its path without the container's index, which a new sidecar would change."""
    start = max((at for at, key in enumerate(problem.keys) if type(key) is not str), default=0)
    return (str(problem.keys[start]).strip(digits), *problem.keys[start + 1 :]), problem.message

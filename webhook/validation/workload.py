"""Checks and previews the pod templates of a Deployment, a Job, an InferenceService and the like. It changes none."""

from collections import Counter
from string import digits
from typing import TypeAlias

from gpuslice.core.errors import Finding
from gpuslice.core.field_path import Keys
from gpuslice.core.pods import controller_of
from gpuslice.core.rawjson import Json, annotations_of, mapping, sequence
from gpuslice.core.request.model import PodRequest
from gpuslice.core.settings.admission import WorkloadKind
from webhook.context import Context
from webhook.mutation.pod import node_name_warning
from webhook.mutation.quota import as_charged, knows_charges
from webhook.outcome import Outcome
from webhook.review import Review
from webhook.templates.kinds import is_kubernetes_own, templates_in, workload_kind
from webhook.templates.template import PodTemplate
from webhook.updates.model import Rollout, Stall
from webhook.updates.rollouts import NO_POD_YET, ROOM_GIVEN_BACK, is_suspended, rollout_of
from webhook.validation.deferred import excuse_deferred
from webhook.validation.gangs.batches import batches_of
from webhook.validation.gangs.members import gangs_of
from webhook.validation.gangs.outlook import Outlook, outlooks_of
from webhook.validation.gangs.turns import placed_alone, runtime_in_turn
from webhook.validation.gpu_fields import mentions_gpus
from webhook.validation.kserve import cpu_image_warnings
from webhook.validation.kueue import kueue_warnings
from webhook.validation.limits import missing_limits
from webhook.validation.metadata import unread_metadata
from webhook.validation.other_schedulers import Pods, unread_queue
from webhook.validation.pod import check_template
from webhook.validation.previews import MOST_TEMPLATES, preview_rollouts
from webhook.validation.quota_room import NO_QUOTA, has_caps, larger_than_cap, more_than_cap, quota_room
from webhook.validation.warnings import annotations_left_behind, requests_beside_containers

# Bounds the time that one object can take: 64 templates of one container each, or fewer larger ones.
_MOST_WORK = 128
Requests: TypeAlias = list[tuple[PodTemplate, PodRequest]]
# With None for a template that asks gpuslice for no GPU.
_Templates: TypeAlias = list[tuple[PodTemplate, PodRequest | None]]


def validate_workload(review: Review, context: Context) -> Outcome:
    kind = workload_kind(review.group, review.kind, context.settings)
    if kind is None or review.subresource or mapping(review.old_object, "metadata").get("deletionTimestamp"):
        return Outcome()
    updating = review.operation == "UPDATE"
    if updating and not review.dry_run and _leaves_pods_alone(review.object, review.old_object):
        return Outcome()
    outcome, templates = _check(review.object, kind, review.namespace, context)
    if outcome.problems and updating:
        before, _ = _check(review.old_object, kind, review.namespace, context)
        # Scaling down or rolling out a new image must work even if the cards or the settings have changed since.
        if not Counter(map(_identity, outcome.problems)) - Counter(map(_identity, before.problems)):
            note = ". This update is allowed, but new pods will be denied"
            return Outcome(warnings=[problem.with_suffix(note) for problem in outcome.problems] + outcome.warnings)
    if _with_gpu(templates) and not outcome.problems:
        _foresee(review, kind, templates, context, outcome)
    return outcome


def _foresee(review: Review, kind: WorkloadKind, templates: _Templates, context: Context, outcome: Outcome) -> None:
    """Adds the preview, and warns of a rollout that will stall, and of pods that a quota or their gang will stop."""
    # Nobody reads the warnings that a controller gets.
    is_read = review.dry_run or not controller_of(review.object)
    capped = is_read and has_caps(review.namespace, context.cluster)
    batches = batches_of(review.object, review.group, templates, context.settings) if is_read else []
    outcome.warnings += placed_alone(batches, review, context.settings) + runtime_in_turn(review)
    needs_forecast = review.dry_run or review.present is not None or capped
    if not (needs_forecast or gangs_of(review, batches, context)):
        return
    requests = _with_gpu(templates)
    charged, rollouts, gangs = _plan(review, kind, templates, context)
    wanted = charged if needs_forecast else []
    lines, forecasts = preview_rollouts(wanted, rollouts, context.cluster, review.namespace, gangs)
    warnings = [warning for gang in gangs for warning in gang.warnings()]
    # With no card known, as in `check`, neither is what is used.
    has_cards = bool(context.cluster.card_models())
    idle = review.kind == "CronJob" or is_suspended(review.object)
    for (template, request), (_, priced), rollout, found in zip(requests, charged, rollouts, forecasts, strict=False):
        stall = [found.stall.warning] if found.stall else []
        known = priced if knows_charges(request, context) else request
        room = quota_room(template, known, review.namespace, context.cluster) if capped else NO_QUOTA
        # What is used today says nothing of pods that come later, or that may take the place of others.
        later = idle or NO_POD_YET in rollout.remarks or ROOM_GIVEN_BACK in rollout.not_considered
        short = [found.short.warning] if found.short and has_cards and not later else []
        if larger := larger_than_cap(template, request, room):
            warnings += stall + larger
        elif not any(gang.endless and gang.has(template.spec_path) for gang in gangs):
            warnings += stall or short or more_than_cap(template, room)
    outcome.warnings[:0] = dict.fromkeys(warnings)
    outcome.preview = lines if review.dry_run else []


def stalls_of(review: Review, context: Context) -> list[Stall]:
    """Why the rollout of the reviewed workload will not finish. Empty if it will, or if that cannot be told."""
    if (kind := workload_kind(review.group, review.kind, context.settings)) is None:
        return []
    charged, rollouts, gangs = _plan(review, kind, _check(review.object, kind, review.namespace, context)[1], context)
    forecasts = preview_rollouts(charged, rollouts, context.cluster, review.namespace, gangs)[1]
    return [found.stall for found in forecasts if found.stall]


def gang_warnings_of(review: Review, context: Context) -> list[Finding]:
    """Why a gang of the reviewed workload will never have all its members."""
    if (kind := workload_kind(review.group, review.kind, context.settings)) is None:
        return []
    gangs = _plan(review, kind, _check(review.object, kind, review.namespace, context)[1], context)[2]
    return [finding for gang in gangs for finding in gang.endless]


def _with_gpu(templates: _Templates) -> Requests:
    return [(template, request) for template, request in templates if request is not None]


def _plan(
    review: Review, kind: WorkloadKind, templates: _Templates, context: Context
) -> tuple[Requests, list[Rollout], list[Outlook]]:
    """The requests as their pods will have them, the rollout of each template that is previewed, and the gangs."""
    old, work = {}, 0
    for template in templates_in(review.old_object, kind):
        old[template.spec_path] = template
        if (work := work + _work_in(template)) >= 2 * _MOST_WORK:
            break
    charged = [(each, request and as_charged(each.spec, request, context)) for each, request in templates]
    requests = _with_gpu(charged)
    rollouts = [rollout_of(review, template, old.get(template.spec_path)) for template, _ in requests[:MOST_TEMPLATES]]
    by_path = {template.spec_path: rollout for (template, _), rollout in zip(requests, rollouts, strict=False)}
    gangs = outlooks_of(review, batches_of(review.object, review.group, charged, context.settings), by_path, context)
    return requests, rollouts, gangs


def _check(workload: Json, kind: WorkloadKind, namespace: str, context: Context) -> tuple[Outcome, _Templates]:
    total = Outcome()
    templates: _Templates = []
    # The match conditions do this for Kubernetes' own kinds.
    if not is_kubernetes_own(kind.group) and not mentions_gpus(workload, context.settings):
        return total, templates
    work = 0
    for template in templates_in(workload, kind):
        if work >= _MOST_WORK and context.in_a_hurry:
            message = "this object is large, so from here on its templates are checked only as their pods are created"
            total.warnings.append(Finding(template.spec_path, message))
            break
        work += _work_in(template)
        outcome, request = check_template(template, namespace, context)
        templates.append((template, request))
        excuse_deferred(template, context.settings, outcome)
        total.problems += outcome.problems
        total.warnings += outcome.warnings + requests_beside_containers(template, context.settings)
        if request is None:
            # Nothing adds the limit to a pod that is not ours, and a custom kind is admitted without one.
            if not (is_kubernetes_own(kind.group) or outcome.problems or template.deferred):
                total.warnings += missing_limits(template, context.settings)
            continue
        if template.queue:
            total.warnings += kueue_warnings(workload, template, request, context)
        if template.spec.get("nodeName"):
            total.warnings += template.located([node_name_warning(template.spec, template.spec_path)])
        if kind.group == "serving.kserve.io":
            total.warnings += template.located(cpu_image_warnings(workload, template, request))
    checked = [Pods(template, request is not None) for template, request in templates]
    total.warnings += annotations_left_behind(workload, [template for template, _ in _with_gpu(templates)])
    total.warnings += unread_metadata(workload, checked, context.settings)
    total.warnings += unread_queue(workload, kind.group, checked, context.settings)
    # Several templates can inherit one field.
    return Outcome([*dict.fromkeys(total.problems)], [*dict.fromkeys(total.warnings)]), templates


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

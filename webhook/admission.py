"""The mutating and the validating webhook, each a plain function from a review to an outcome."""

from gpuslice.core import names
from gpuslice.core.errors import Finding
from gpuslice.core.kueue import queue_of
from gpuslice.core.pods import MIRROR, controller_of
from gpuslice.core.rawjson import annotations_of, mapping
from gpuslice.core.request.model import PodRequest
from webhook.context import Context
from webhook.mutation.pod import api_server_would_refuse, is_routed, route, unlabel, unroute
from webhook.outcome import Outcome
from webhook.review import Review
from webhook.templates.template import PodTemplate
from webhook.validation import allocation
from webhook.validation.gangs.batches import Batch
from webhook.validation.gangs.outlook import outlooks_of
from webhook.validation.kueue import kueue_warnings
from webhook.validation.metadata import may_concern_gpus, unread_metadata
from webhook.validation.other_schedulers import Pods
from webhook.validation.pod import check_template, is_left_alone
from webhook.validation.pod_groups import check_gang_edit
from webhook.validation.previews import preview_lines
from webhook.validation.quota_room import pod_warnings
from webhook.validation.quotas import validate_quota
from webhook.validation.shape import pod_shape_problems, shape_problems
from webhook.validation.visible_devices import check_ephemeral_containers
from webhook.validation.workload import validate_workload

_NOT_ROUTED = Finding(
    "spec",
    "this GPU pod is not as gpuslice's mutating webhook leaves it: that webhook was unreachable, so try again, "
    "or a later one changed the pod's GPU request, resourceClaims, schedulerName or nodeName and must leave them alone",
)


def mutate(review: Review, context: Context) -> Outcome:
    """Patches a new GPU pod. Most denials wait for `validate`, which sees the pod after every mutating webhook."""
    if not _creates_pod(review):
        return Outcome()
    pod = _template_of(review)
    if problems := pod_shape_problems(review.object) or shape_problems(pod):
        return Outcome(problems)

    outcome = Outcome(patch=allocation.removal(pod.annotations))
    if is_left_alone(pod, context.settings):
        outcome.patch += unroute(pod.spec)
        return outcome
    reading = context.readings.of(pod)
    if (reading.problems or reading.request is None) and api_server_would_refuse(pod.spec, context.settings):
        # `validate` would never be called, and the user would learn of one problem at a time.
        checked = check_template(pod, review.namespace, context, is_bare=not controller_of(review.object)).outcome
        if checked.problems:
            return checked
    route(pod.spec, None if reading.problems else reading.request, context, outcome)
    if context.settings.pools and reading.request is not None:
        outcome.patch += unlabel(review.object)
    return outcome


def validate(review: Review, context: Context) -> Outcome:
    if review.operation not in ("CREATE", "UPDATE"):
        return Outcome()
    if review.kind == "ResourceQuota" and not review.group:
        return validate_quota(review, context)
    if review.group or review.kind not in ("Pod", "Binding"):
        return validate_workload(review, context)
    if _creates_pod(review):
        return _validate_new_pod(review, context)
    if review.subresource == "ephemeralcontainers":
        return check_ephemeral_containers(review, context.settings)
    if review.kind == "Pod" and review.operation == "CREATE":
        return Outcome()
    outcome = check_gang_edit(review, context.settings)
    outcome.problems += allocation.tampering(review, context.install)
    return outcome


def _validate_new_pod(review: Review, context: Context) -> Outcome:
    if problems := pod_shape_problems(review.object):
        return Outcome(problems)
    pod = _template_of(review)
    pod.queue = queue_of(review.object)
    outcome, request = check_template(pod, review.namespace, context, is_bare=not controller_of(review.object))
    if pod.queue and request is not None:
        outcome.warnings += kueue_warnings(review.object, pod, request, context)
    if may_concern_gpus(mapping(review.object, "metadata"), context.settings):
        outcome.warnings += unread_metadata(review.object, [Pods(pod, request is not None)], context.settings)
    outcome.problems += allocation.tampering(review, context.install) + _other_settings(review, context)
    if request is not None and not outcome.problems:
        if not is_routed(pod.spec, request, context):
            outcome.problems.append(_NOT_ROUTED)
            return outcome
        # Nobody reads the warnings that a controller gets.
        if review.dry_run or not controller_of(review.object):
            _foresee(review, pod, request, context, outcome)
    return outcome


def _foresee(review: Review, pod: PodTemplate, request: PodRequest, context: Context, outcome: Outcome) -> None:
    gangs = outlooks_of(review, [Batch(pod, request, 1, "")], {}, context)
    outcome.warnings += pod_warnings(pod, request, review.namespace, context)
    # A plan for each member that is really created would cost too much.
    outcome.warnings += [each for gang in gangs for each in (gang.warnings() if review.dry_run else gang.endless)]
    if review.dry_run:
        outcome.preview = preview_lines([(pod, request)], context.cluster, namespace=review.namespace, gangs=gangs)


def _other_settings(review: Review, context: Context) -> list[Finding]:
    """Denies a dry run that expects another settings digest. That is how `gpuslice doctor` finds stale settings."""
    expected = annotations_of(review.object).get(names.SETTINGS_DIGEST) if review.dry_run else None
    if expected in (None, context.settings.digest):
        return []
    message = f"`gpuslice serve` runs with settings {context.settings.digest}; restart it, or remove this annotation"
    return [Finding(f"metadata.annotations[{names.SETTINGS_DIGEST}]", message)]


def _creates_pod(review: Review) -> bool:
    """Whether the review creates a pod, other than a mirror pod: kubelet never runs one of those."""
    creates = review.operation == "CREATE" and review.kind == "Pod" and not review.group and not review.subresource
    return creates and MIRROR not in annotations_of(review.object)


def _template_of(review: Review) -> PodTemplate:
    return PodTemplate(mapping(review.object, "spec"), annotations_of(review.object), is_pod=True)

"""Works out, from a review of a workload, the rollout of each of its templates."""

from itertools import islice

from gpuslice.core.pods import containers_of
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.settings.install import Settings
from webhook.review import Present, Review
from webhook.templates.kinds import templates_in, workload_kind
from webhook.templates.template import PodTemplate
from webhook.updates.controllers import CONTROLLERS, Controller
from webhook.updates.model import Change, Rollout

_MOST_TEMPLATES = 64
_ROLLOUT_FIELDS = ("template", "predictor", "transformer", "explainer", "strategy", "updateStrategy", "paused")
ROOM_GIVEN_BACK = "the room that this workload's present pods would give back"
NO_POD_YET = "it asks for no pod yet, so this holds for its first"


def controller_to_follow(review: Review, settings: Settings) -> Controller | None:
    """The workload's controller, if the answer to this review depends on the pods that the workload has."""
    controller = CONTROLLERS.get((review.group, review.kind))
    kind = workload_kind(review.group, review.kind, settings)
    if controller is None or kind is None or review.operation != "UPDATE" or review.subresource:
        return None
    # Controllers and autoscalers update workloads all the time, but few fields start a rollout or move it on.
    if not review.dry_run and _rollout_fields(review.object) == _rollout_fields(review.old_object):
        return None
    templates = islice(templates_in(review.object, kind), _MOST_TEMPLATES)
    containers = (c for template in templates for c in containers_of(template.spec))
    return controller if any(name in settings.resources for c in containers for name in c.limits | c.requests) else None


def _rollout_fields(workload: Json) -> list[object]:
    return [mapping(workload, "spec").get(key) for key in _ROLLOUT_FIELDS]


def rollout_of(review: Review, template: PodTemplate, old: PodTemplate | None) -> Rollout:
    """What becomes of a template's pods. `old` is the old object's template at the same path."""
    controller = CONTROLLERS.get((review.group, review.kind))
    creating, present = review.operation == "CREATE", review.present
    replicas = 1 if template.replicas is None else template.replicas
    if controller and (creating or present is not None):
        rollout = controller.rollout(Change(review.object, review.old_object, template, old, present or Present()))
        if rollout:
            return rollout if rollout.replicas or rollout.per_node or not creating else Rollout(1, remarks=[NO_POD_YET])
    idle = [NO_POD_YET] if replicas < 1 or is_suspended(review.object) else []
    if creating or old is None or is_suspended(review.old_object):
        return Rollout(max(replicas, 1), remarks=idle)
    if (old.spec, old.annotations) != (template.spec, template.annotations):
        return Rollout(max(replicas, 1), remarks=idle, not_considered=[ROOM_GIVEN_BACK])
    before = 1 if old.replicas is None else old.replicas
    remarks = [f"this counts only what is added to the {before} that it asks for now"] if replicas > before > 0 else []
    return Rollout(
        max(0, replicas - before), remarks=remarks, not_considered=["present pods that wait or are replaced"]
    )


def is_suspended(workload: Json) -> bool:
    return bool(mapping(workload, "spec").get("suspend") or mapping(workload, "spec", "runPolicy").get("suspend"))

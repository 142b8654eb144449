"""Explains a pod that waits for something which only its own workload can change: a rollout, or a gang's members."""

from dataclasses import replace

from allocator.query.view import LedgerView
from allocator.scheduling.placer import Placer
from allocator.state.ledger import Ledger
from gpuslice.cli.explain.explanation import Explanation
from gpuslice.cli.inspection.invocation import unless_refused
from gpuslice.core.names import Install
from gpuslice.core.objects import Object, Pod
from gpuslice.core.pods import controller_of
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import REQUEST_SECONDS, Kube
from gpuslice.kube.paths import object_path
from webhook.context import Context
from webhook.present import with_present
from webhook.review import Review
from webhook.updates.controllers import CONTROLLERS
from webhook.validation.gangs.batches import is_followed
from webhook.validation.workload import gang_warnings_of, stalls_of

# From a Knative pod: ReplicaSet, Deployment, Revision, Configuration, Service, InferenceService.
_MOST_OWNERS = 6
_REVISION = ("serving.knative.dev", "Revision")


async def with_stall(kube: Kube, pod: Pod, explanation: Explanation, install: Install, ledger: Ledger) -> Explanation:
    """The explanation, led by the workload's fix if its rollout has stalled or its gang cannot gather."""
    gang = explanation.gang or {}
    has_room = any(node.fits for node in explanation.nodes) and not explanation.quota
    if not explanation.nodes or (has_room and not gang.get("missing") and gang.get("fits") is not False):
        return explanation
    namespace = pod["metadata"]["namespace"]
    context = Context(ledger.settings, LedgerView(ledger, Placer(ledger)), install)
    # The outermost owner is the one that the user edits.
    for owner, workload in reversed(await _owners(kube, pod)):
        group, kind = owner["apiVersion"].rpartition("/")[0], owner["kind"]
        if (group, kind) == _REVISION:
            continue
        review = Review(workload, kind, group, "UPDATE", old_object=workload, namespace=namespace, dry_run=True)
        review = await with_present(kube, review, context.settings, REQUEST_SECONDS)
        title = f"{kind} {owner['name']}"
        if gang and (findings := gang_warnings_of(review, context)):
            return replace(explanation, fixes=[f"In {title}, at {each.path}: {each.message}." for each in findings])
        if stalls := stalls_of(review, context):
            details = [f"The rollout of {title} has stalled: {stall.cause}." for stall in stalls]
            fixes = [f"In {title}, at {stall.path}: {stall.fix}." for stall in stalls]
            # An amount that places this one pod may leave the next one waiting.
            others = [
                fix for fix in explanation.fixes if not fix.startswith(("Wait", "Write at most", "Ask for at most"))
            ]
            return replace(explanation, details=explanation.details + details, fixes=fixes + others)
    return explanation


async def _owners(kube: Kube, pod: Pod) -> list[tuple[Json, Json]]:
    """The reference to each of the pod's controllers, and the object, from the nearest as far as can be read."""
    found: list[tuple[Json, Json]] = []
    current: Object = pod
    while len(found) < _MOST_OWNERS and (owner := controller_of(current)):
        # The pod's author wrote these, and they become part of a path.
        group, _, version = owner["apiVersion"].rpartition("/")
        is_known = (group, owner["kind"]) in (*CONTROLLERS, _REVISION) or is_followed(group, owner["kind"])
        if not is_known or not version.isalnum():
            break
        plural, namespace = f"{owner['kind'].lower()}s", pod["metadata"]["namespace"]
        fetched = await unless_refused(
            kube.get(object_path(owner["apiVersion"], plural, owner["name"], namespace)), None
        )
        if fetched is None or fetched["metadata"].get("uid") != owner["uid"]:
            break
        found.append((owner, current := fetched))
    return found

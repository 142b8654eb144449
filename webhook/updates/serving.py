"""The controllers of Knative, KServe and Kubeflow's Notebook, whose pods are known by their labels."""

from collections.abc import Iterable

from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json, mapping
from webhook.templates.template import PodTemplate
from webhook.updates.model import Change, Rollout, count, label, sort_pods
from webhook.updates.replica_sets import by_strategy, in_order_of_deletion

_REVISION = "serving.knative.dev/revision"
# Changing these changes an InferenceService's Deployment, but not its pod template.
_SCALING = ("minReplicas", "maxReplicas", "scaleTarget", "scaleMetric", "autoScaling", "deploymentStrategy")


def knative_service(change: Change) -> Rollout:
    newest = None if change.has_new_template else change.status.get("latestCreatedRevisionName")
    return _revision(change.template, change.present.pods, newest, change.status.get("latestReadyRevisionName"))


def _revision(template: PodTemplate, own: Iterable[Pod], newest: object, ready: object) -> Rollout:
    """A Revision starts beside the one that serves, which stays until it is ready. `newest` is None for a new one."""
    current, outdated, terminating = sort_pods(own, lambda pod: label(pod, _REVISION) == newest)
    initial = 0 if newest else count(template.annotations.get("autoscaling.knative.dev/initial-scale"), 1)
    replicas = max(template.replicas or 0, initial, len(current))
    if newest and newest == ready:
        # The rollout is over. Older Revisions that still run keep a part of the traffic.
        return Rollout(replicas, current, terminating)
    fix = "make room for both Revisions, or apply this while the old one is scaled to zero"
    return Rollout(replicas, current, terminating, outdated, None, template.spec_path, fix)


def inference_service(change: Change) -> Rollout | None:
    template, old = change.template, change.old_template
    component = template.spec_path.removeprefix("spec.")
    own = in_order_of_deletion([pod for pod in change.present.pods if label(pod, "component") == component])
    if not own or old is None or mapping(template.spec, "workerSpec"):
        return None
    if any(label(pod, _REVISION) for pod in own):
        changed = (old.spec, old.annotations) != (template.spec, template.annotations)
        status = {} if changed else mapping(change.status, "components", component)
        return _revision(template, own, status.get("latestCreatedRevision"), status.get("latestReadyRevision"))
    changed = (_without_scaling(old), old.annotations) != (_without_scaling(template), template.annotations)
    newest = label(max(own, key=lambda pod: pod["metadata"]["creationTimestamp"]), "pod-template-hash")
    pods = sort_pods(own, lambda pod: not changed and label(pod, "pod-template-hash") == newest)
    # Its autoscaler may hold it above the minimum.
    running = min(max(len(pods.current), len(pods.outdated)), count(template.spec.get("maxReplicas"), 0))
    strategy, path = mapping(template.spec, "deploymentStrategy"), f"{template.spec_path}.deploymentStrategy"
    return by_strategy(max(template.replicas or 1, running), pods, strategy, path)


def _without_scaling(template: PodTemplate) -> Json:
    return {key: value for key, value in template.spec.items() if key not in _SCALING}


def notebook(change: Change) -> Rollout:
    """A Notebook is a StatefulSet of one pod, or of none while it is stopped."""
    stopped = "kubeflow-resource-stopped" in mapping(change.workload, "metadata", "annotations")
    current, outdated, terminating = sort_pods(change.present.pods, lambda pod: not change.has_new_template)
    return Rollout(int(not stopped), current, terminating + outdated)

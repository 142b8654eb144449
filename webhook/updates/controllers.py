"""The controllers that we can follow: how to find each one's pods, and what it does to them."""

from collections.abc import Callable
from typing import NamedTuple

from gpuslice.core.rawjson import Json, mapping, sequence
from webhook.updates import in_place, jobs, replica_sets, serving
from webhook.updates.model import Change, Rollout

_EXPRESSIONS = {"In": "{0} in ({1})", "NotIn": "{0} notin ({1})", "Exists": "{0}", "DoesNotExist": "!{0}"}


class Controller(NamedTuple):
    # None where it cannot be told.
    rollout: Callable[[Change], Rollout | None]
    # The label selector for a stored workload's pods. Empty if it has none.
    selector: Callable[[Json], str]
    has_replica_sets: bool = False


def _written(workload: Json) -> str:
    selector = mapping(workload, "spec", "selector")
    # A ReplicationController's selector is only the labels.
    labels = selector if workload.get("kind") == "ReplicationController" else mapping(selector, "matchLabels")
    terms = [f"{key}={value}" for key, value in labels.items()]
    for each in map(mapping, sequence(selector, "matchExpressions")):
        values = ",".join(map(str, sequence(each, "values")))
        terms.append(_EXPRESSIONS.get(str(each.get("operator")), "{0}").format(each.get("key"), values))
    return ",".join(terms)


def _named_by(label: str) -> Callable[[Json], str]:
    return lambda workload: f"{label}={mapping(workload, 'metadata').get('name')}"


def _of_active_jobs(cron_job: Json) -> str:
    active = ",".join(job["name"] for job in sequence(cron_job, "status", "active"))
    return active and f"job-name in ({active})"


CONTROLLERS = {
    ("apps", "Deployment"): Controller(replica_sets.deployment, _written, has_replica_sets=True),
    ("apps", "ReplicaSet"): Controller(replica_sets.replica_set, _written),
    ("", "ReplicationController"): Controller(replica_sets.replica_set, _written),
    ("apps", "StatefulSet"): Controller(in_place.stateful_set, _written),
    ("apps", "DaemonSet"): Controller(in_place.daemon_set, _written),
    ("batch", "Job"): Controller(jobs.job, _written),
    ("batch", "CronJob"): Controller(jobs.cron_job, _of_active_jobs),
    ("argoproj.io", "Rollout"): Controller(replica_sets.argo_rollout, _written, has_replica_sets=True),
    ("serving.knative.dev", "Service"): Controller(serving.knative_service, _named_by("serving.knative.dev/service")),
    ("serving.knative.dev", "Configuration"): Controller(
        serving.knative_service, _named_by("serving.knative.dev/configuration")
    ),
    ("serving.kserve.io", "InferenceService"): Controller(
        serving.inference_service, _named_by("serving.kserve.io/inferenceservice")
    ),
    ("kubeflow.org", "Notebook"): Controller(serving.notebook, _named_by("notebook-name")),
}

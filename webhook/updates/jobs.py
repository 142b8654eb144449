"""The controllers whose pods run to completion: Job and CronJob."""

from dataclasses import replace

from gpuslice.core.rawjson import mapping, sequence
from webhook.updates.model import Change, Rollout, count
from webhook.updates.replica_sets import keeping

_ENDINGS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")
_SUSPENDED = "it is suspended, so this holds for when it is resumed"


def job(change: Change) -> Rollout:
    spec, succeeded = change.spec, count(change.status.get("succeeded"), 0)
    # With no `completions`, the first success means that no more pods start.
    replicas = min(
        count(spec.get("parallelism"), 1), count(spec.get("completions"), 0 if succeeded else 2**31) - succeeded
    )
    conditions = map(mapping, sequence(change.status, "conditions"))
    if any(each.get("type") in _ENDINGS and each.get("status") == "True" for each in conditions):
        replicas = 0
    rollout = keeping(change, max(0, replicas))
    if spec.get("suspend") and replicas > 0:
        return replace(rollout, current=[], leaving=[*rollout.leaving, *rollout.current], remarks=[_SUSPENDED])
    return rollout


def cron_job(change: Change) -> Rollout:
    """The rollout of its next run."""
    alone = change.spec.get("concurrencyPolicy") in ("Forbid", "Replace")
    running = change.present.pods
    remarks = [_SUSPENDED] if change.spec.get("suspend") else []
    if running and not alone:
        remarks.append("this is for a run that starts before the present one ends")
    return Rollout(change.template.replicas or 1, leaving=running if alone else [], remarks=remarks)

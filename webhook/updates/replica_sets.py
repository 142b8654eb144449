"""The controllers that keep a number of interchangeable pods: ReplicaSet, Deployment and Argo's Rollout."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuslice.core.objects import Object, Pod
from gpuslice.core.pods import containers_of, controller_of, is_ready
from gpuslice.core.rawjson import Json, mapping
from webhook.updates.model import Change, Rollout, Sorted, count, is_placed, sort_pods

_KEPT = "its present pods keep the old template until they are deleted"


def replica_set(change: Change) -> Rollout:
    return keeping(change, count(change.spec.get("replicas"), 1))


def keeping(change: Change, replicas: int) -> Rollout:
    """The rollout of a controller that replaces no pod."""
    current, _, terminating = sort_pods(change.own(change.present.pods), lambda pod: True)
    return Rollout(replicas, current, terminating, remarks=[_KEPT] if current and change.has_new_template else [])


def deployment(change: Change) -> Rollout:
    template = change.spec.get("template")
    pods = _pods_of_replica_sets(change, lambda each: _without_hash(each["spec"]["template"]) == template)
    rollout = by_strategy(
        count(change.spec.get("replicas"), 1), pods, mapping(change.spec, "strategy"), "spec.strategy"
    )
    if change.spec.get("paused"):
        return replace(rollout, remarks=["it is paused, so this holds for when it is resumed"])
    return _scaled_first(change, rollout)


def by_strategy(replicas: int, pods: Sorted, strategy: Json, path: str) -> Rollout:
    """The rollout of a Deployment with this strategy, which the user writes at `path`."""
    if strategy.get("type") == "Recreate":
        return Rollout(replicas, pods.current, pods.terminating + pods.outdated)
    rollout = _rolling(replicas, pods, mapping(strategy, "rollingUpdate"), path)
    fix = "write `rollingUpdate: {maxSurge: 0, maxUnavailable: {unavailable}}` here, or only `type: Recreate`"
    return replace(rollout, fix=fix)


def argo_rollout(change: Change) -> Rollout:
    newest = None if change.has_new_template else change.status.get("currentPodHash")
    pods = _pods_of_replica_sets(change, lambda each: each["metadata"]["name"].endswith(f"-{newest}"))
    replicas, canary = count(change.spec.get("replicas"), 1), mapping(change.spec, "strategy", "canary")
    if mapping(change.spec, "strategy", "blueGreen") or canary.get("trafficRouting"):
        fix = "make room for both versions, or use a canary with no trafficRouting and with `maxSurge: 0`"
        rollout = Rollout(replicas, pods.current, pods.terminating, pods.outdated, None, "spec.strategy", fix)
        return replace(rollout, not_considered=["dynamicStableScale"] if canary.get("dynamicStableScale") else [])
    rollout = _rolling(replicas, pods, canary, "spec.strategy.canary")
    fix = "write `maxSurge: 0` and `maxUnavailable: {unavailable}` here"
    return replace(rollout, fix=fix, not_considered=["the canary's steps"] if canary.get("steps") else [])


def _rolling(replicas: int, pods: Sorted, limits: Json, path: str) -> Rollout:
    surge = count(limits.get("maxSurge", "25%"), 1, replicas, round_up=True)
    # A surge lets a rollout go faster, not further. But with none, one replica may always be missing.
    unavailable = max(count(limits.get("maxUnavailable", "25%"), 0, replicas), surge == 0)
    return Rollout(replicas, pods.current, pods.terminating, pods.outdated, unavailable, path, surge=surge)


def _scaled_first(change: Change, rollout: Rollout) -> Rollout:
    """Allows for a Deployment's controller, which scales its old ReplicaSets before it rolls anything out."""
    before = count(mapping(change.old, "spec").get("replicas"), 1)
    if not rollout.outdated or rollout.replicas == before or change.old_template is None:
        return rollout
    if rollout.current:
        return replace(rollout, not_considered=["how the change of replicas is shared between old and new pods"])
    if rollout.replicas < before:
        excess = max(0, len(rollout.outdated) - rollout.replicas)
        return replace(
            rollout, leaving=[*rollout.leaving, *rollout.outdated[:excess]], outdated=rollout.outdated[excess:]
        )
    old, new = ([c.raw.get("resources") for c in containers_of(t.spec)] for t in (change.old_template, change.template))
    if old == new:
        return replace(rollout, grows_first=True)
    return replace(rollout, not_considered=["the pods of the old template that more replicas bring first"])


def _pods_of_replica_sets(change: Change, is_current: Callable[[Object], bool]) -> Sorted:
    owned = sorted(change.own(change.present.replica_sets), key=lambda each: each["metadata"]["creationTimestamp"])
    ages = {each["metadata"]["uid"]: age for age, each in enumerate(owned)}
    current = {each["metadata"]["uid"] for each in owned if is_current(each)}
    pods = [pod for pod in change.present.pods if controller_of(pod).get("uid") in ages]
    pods = sorted(in_order_of_deletion(pods), key=lambda pod: (is_ready(pod), ages[controller_of(pod)["uid"]]))
    return sort_pods(pods, lambda pod: controller_of(pod)["uid"] in current)


def in_order_of_deletion(pods: Sequence[Pod]) -> list[Pod]:
    """A ReplicaSet deletes first the pods that wait, then the unready, those on its fullest node, and the newest."""
    beside = Counter(pod["spec"].get("nodeName") for pod in pods)
    newest_first = sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True)
    return sorted(newest_first, key=lambda pod: (is_placed(pod), is_ready(pod), -beside[pod["spec"].get("nodeName")]))


def _without_hash(template: Json) -> Json:
    labels = {
        key: value for key, value in mapping(template, "metadata", "labels").items() if key != "pod-template-hash"
    }
    return {**template, "metadata": {**mapping(template, "metadata"), "labels": labels}}

"""The controllers whose pods each have a place of their own: an ordinal in a StatefulSet, or a node in a DaemonSet."""

from dataclasses import replace

from gpuslice.core.errors import listed
from gpuslice.core.objects import Pod
from gpuslice.core.pods import is_ready
from gpuslice.core.rawjson import Json, annotations_of, mapping, sequence
from webhook.updates.model import Change, Rollout, Stall, count, is_placed, label, sort_pods
from webhook.updates.replica_sets import keeping

_NODE_CONDITIONS = ("not-ready", "unreachable", "disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")


def stateful_set(change: Change) -> Rollout:
    spec, strategy = change.spec, mapping(change.spec, "updateStrategy")
    replicas, start = count(spec.get("replicas"), 1), count(mapping(spec, "ordinals").get("start"), 0)
    limits, ordered = mapping(strategy, "rollingUpdate"), spec.get("podManagementPolicy") != "Parallel"
    partition = start + count(limits.get("partition"), 0)
    on_delete = strategy.get("type") == "OnDelete"

    def is_current(pod: Pod) -> bool:
        updated = label(pod, "controller-revision-hash") == change.status.get("updateRevision")
        return on_delete or _ordinal(pod) < partition or (updated and not change.has_new_template)

    pods = sorted(change.own(change.present.pods), key=_ordinal, reverse=True)
    wanted = [pod for pod in pods if start <= _ordinal(pod) < start + replicas]
    current, outdated, leaving = sort_pods(wanted, is_current)
    if not ordered or all(map(is_placed, wanted)):
        leaving += [pod for pod in pods if not start <= _ordinal(pod) < start + replicas]

    rollout = Rollout(replicas, current, leaving, remarks=keeping(change, replicas).remarks if on_delete else [])
    waiting = [pod["metadata"]["name"] for pod in outdated if not is_placed(pod)]
    if waiting and ordered:
        cause = f"the controller replaces no pod while {listed(waiting)} waits with the old template"
        rollout = replace(rollout, blocker=Stall("spec.template", cause, _delete(waiting)))
        outdated = [pod for pod in outdated if is_placed(pod)]
    elif waiting:
        rollout = replace(rollout, not_considered=["the room that its waiting pods of the old template may take"])
    unavailable = max(1, count(limits.get("maxUnavailable"), 1, replicas))
    fix = _delete([pod["metadata"]["name"] for pod in outdated])
    return replace(rollout, outdated=outdated, unavailable=unavailable, strategy_path="spec.updateStrategy", fix=fix)


def _delete(pods: list[str]) -> str:
    return f"with the new template in place, delete the old {'pod' if len(pods) == 1 else 'pods'} {listed(pods)}"


def _ordinal(pod: Pod) -> int:
    return count(pod["metadata"]["name"].rpartition("-")[2], -1)


def daemon_set(change: Change) -> Rollout:
    strategy = mapping(change.spec, "updateStrategy")
    limits = mapping(strategy, "rollingUpdate")
    if strategy.get("type") == "OnDelete":
        return replace(keeping(change, 0), per_node=lambda nodes: 1)
    generation = annotations_of(change.old).get("deprecated.daemonset.template.generation")
    current, outdated, leaving = sort_pods(
        change.own(change.present.pods),
        lambda pod: not change.has_new_template and label(pod, "pod-template-generation") == generation,
    )
    surges = count(limits.get("maxSurge"), 0, 1, round_up=True) > 0
    return Rollout(
        0,
        current,
        leaving + [pod for pod in outdated if not is_ready(pod)],
        [pod for pod in outdated if is_ready(pod)],
        unavailable=None if surges else 1,
        strategy_path="spec.updateStrategy",
        per_node=lambda nodes: max(1, count(limits.get("maxUnavailable"), 1, nodes, round_up=True)),
    )


def as_daemon(spec: Json) -> Json:
    """The pod spec with the tolerations that a DaemonSet's controller adds."""
    conditions = (*_NODE_CONDITIONS, *(["network-unavailable"] if spec.get("hostNetwork") else []))
    added = [{"key": f"node.kubernetes.io/{condition}", "operator": "Exists"} for condition in conditions]
    return {**spec, "tolerations": [*sequence(spec, "tolerations"), *added]}

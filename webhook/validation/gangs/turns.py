"""Warns of a gang whose members will never all exist: its controller creates too few, or creates them in turn."""

from collections.abc import Sequence

from gpuslice.core import names
from gpuslice.core.cluster_view import ClusterView
from gpuslice.core.errors import Finding, counted
from gpuslice.core.gang import Convention
from gpuslice.core.rawjson import mapping, sequence
from gpuslice.core.settings.install import Settings
from webhook.review import Review
from webhook.updates.model import Rollout, is_placed, uids
from webhook.validation.gangs.batches import Batch, value_at
from webhook.validation.gangs.members import Members


def endless(members: Members, path: str, cause: str, fix: str) -> Finding:
    return Finding(path, f"the gang will wait for ever for its {members.size} members: {cause}; {fix}")


def too_few(members: Members, review: Review) -> list[Finding]:
    """A gang with a name may have members elsewhere, and a workload of no pods has nothing that waits."""
    if not members.is_closed or not 0 < members.total < members.size:
        return []
    cause, fix = f"only {counted(members.total, 'pod')} can exist at once", f'write "{members.total}" on every member'
    first = members.batches[0]
    if members.gang.convention is not Convention.GPUSLICE:
        cause, fix = "the other pods are not in it", f"take {names.GANG_SIZE} off every template"
    elif review.kind == "LeaderWorkerSet":
        cause = "it is named after a StatefulSet, and the leaders have one of their own"
        fix = f"remove it, and have an operator add {Convention.LEADER_WORKER_SET} to gangsFrom"
    elif first.fields and all(batch.template is first.template for batch in members.batches):
        values = ((path, value_at(review.object, path)) for path in first.fields)
        low = [path for path, value in values if type(value) is not int or value < members.size]
        fix = f"set {' and '.join(low)} to {members.size}, or {fix}"
    return [endless(members, members.size_path, cause, fix)]


def in_turn(members: Members, batches: Sequence[Batch], review: Review, cluster: ClusterView) -> list[Finding]:
    """Pods that come after a GPU member never come. After any other pod they do, since that is placed alone."""
    waiting = {batch.name for batch in members.batches if batch.request and members.pods_of(batch)}
    # Each round finds those that are one step further behind.
    while later := {batch.name for batch in batches if waiting.intersection(batch.after)} - waiting:
        waiting |= later
    held = [batch for batch in members.batches if waiting.intersection(batch.after) and members.pods_of(batch)]
    # A member that must finish first no longer counts when the others come.
    successors = [batch for batch in members.batches if batch.succeeds]
    ended = [each for each in members.batches if any(each.name in batch.succeeds for batch in successors)]
    turns = dict.fromkeys(batch.turn for batch in (held + successors if ended else held))
    others = len(cluster.gang_members(members.gang)) if turns and review.operation == "CREATE" else 0
    if members.total - sum(map(members.pods_of, {*held, *ended})) + others >= members.size:
        return []
    return [endless(members, *turn) for turn in turns if turn]


def placed_alone(batches: Sequence[Batch], review: Review, settings: Settings) -> list[Finding]:
    """Says why a JobSet is no gang although the settings ask for that."""
    if review.kind != "JobSet" or Convention.JOB_SET not in settings.gangs_from:
        return []
    if not any(b.request and not b.implied and names.GANG_SIZE not in b.template.annotations for b in batches):
        return []
    turns = dict.fromkeys(batch.turn for batch in batches if batch.turn)
    return [Finding(path, f"this JobSet is not placed as a gang, as {cause}; {fix}") for path, cause, fix in turns]


def runtime_in_turn(review: Review) -> list[Finding]:
    """Kubeflow Trainer counts every pod of a runtime in its PodGroup, launchers and initializers too."""
    spec = mapping(review.object, "spec")
    if review.group != "trainer.kubeflow.org" or not mapping(spec, "podGroupPolicy"):
        return []
    if not any(mapping(job).get("dependsOn") for job in sequence(spec, "template", "spec", "replicatedJobs")):
        return []
    message = "the gang will wait for ever: it counts the pods of every Job, and dependsOn creates those in turn"
    return [Finding("spec.podGroupPolicy", f"{message}; remove it")]


def rolled_in_turn(members: Members, rollout: Rollout, cluster: ClusterView) -> list[Finding]:
    """A rolling update goes on only once its first new pods are ready. A gang that still runs takes them one by one."""
    unavailable, surge, size = rollout.unavailable, rollout.surge, members.size
    if unavailable is None or rollout.per_node or (members.is_closed and members.total < size):
        return []
    # Each template has a ReplicaSet of its own, so this holds for every update to come.
    always = surge is not None and members.is_named_after_owner
    if not always and not rollout.outdated:
        return []
    at_once = min(rollout.replicas, unavailable + (surge or 0))
    if surge is None:
        at_once = max(at_once, rollout.needed - len(rollout.outdated))
    gone = {*rollout.turnover(unavailable).gone, *uids(pod for pod in rollout.current if not is_placed(pod))}
    if at_once >= min(size, rollout.replicas) or (not always and {*cluster.gang_members(members.gang)} - gone):
        return []
    cause = f"an update creates {counted(at_once, 'new pod')}, and no more until one is ready"
    fix = rollout.fix.replace("{unavailable}", str(min(size, rollout.replicas)))
    if rollout.outdated:
        return [endless(members, rollout.strategy_path, cause, fix)]
    return [
        Finding(rollout.strategy_path, f"the next update will stall: the gang has {size} members, but {cause}; {fix}")
    ]

"""Gathers what can be foreseen of each gang that an object's pods will be in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuslice.core.cluster_view import NO_TURNOVER, ClusterView, Turnover
from gpuslice.core.errors import Finding
from gpuslice.core.gang import membership_of
from gpuslice.core.gang_preview import GangPreview, NewMembers
from gpuslice.core.rawjson import mapping
from webhook.context import Context
from webhook.mutation.pod import with_node_name_as_affinity
from webhook.review import Review
from webhook.updates.model import Rollout, count, is_placed, uids
from webhook.validation.gangs.batches import Batch
from webhook.validation.gangs.members import Members, gangs_of, labels_of
from webhook.validation.gangs.quota import beyond_quota
from webhook.validation.gangs.turns import in_turn, rolled_in_turn, too_few
from webhook.validation.kueue import as_dequeued

# Admission shares a thread with the allocator. Work is counted in members, and a plan has some however small its gang.
_MOST_GANGS = 8
_WORK_OF_A_PLAN = 256
_MOST_WORK = 1024 + _WORK_OF_A_PLAN


@dataclass(slots=True)
class Outlook:
    members: Members
    cluster: ClusterView
    # Why the gang will not be placed, however much room there is.
    endless: list[Finding] = field(default_factory=list)
    # The same, of an update that is yet to come.
    later: list[Finding] = field(default_factory=list)
    # Empty if it cannot be told which pods the object adds, or would take too long to plan them.
    new: list[NewMembers] = field(default_factory=list)
    # The rollout of the object's pods, where they are all of one template.
    rollout: Rollout | None = None
    _previews: dict[Turnover, GangPreview | None] = field(default_factory=dict)

    def has(self, spec_path: str) -> bool:
        return any(batch.template.spec_path == spec_path for batch in self.members.batches)

    def preview_after(self, turnover: Turnover) -> GangPreview | None:
        if not self.new:
            return None
        # The object's own pods that wait are among the new ones.
        pods = (*self.rollout.current, *self.rollout.outdated) if self.rollout else ()
        gone = turnover.gone + uids(pod for pod in pods if not is_placed(pod))
        # Until the gang is placed, no pod is replaced.
        if (asked := Turnover(gone, eventually=turnover.eventually)) not in self._previews:
            self._previews[asked] = self.cluster.preview_gang(self.members.gang, self.members.size, self.new, asked)
        return self._previews[asked]

    @property
    def turnover(self) -> Turnover:
        return self.rollout.turnover(self.rollout.unavailable) if self.rollout else NO_TURNOVER

    @property
    def preview(self) -> GangPreview | None:
        return self.preview_after(self.turnover)

    def warnings(self) -> list[Finding]:
        """With the one that takes a plan: that no amount of waiting makes room for the gang."""
        found = None if self.endless or not self.cluster.card_models() else self.preview
        if found is None or found.most_ever is None or found.missing:
            return self.endless + self.later
        fix = "ask for less, or add nodes that it may use"
        message = f"the gang cannot be placed in this cluster: {found.never}; {fix}"
        return [Finding(self.members.size_path, message), *self.later]


def outlooks_of(
    review: Review, batches: Sequence[Batch], rollouts: Mapping[str, Rollout], context: Context
) -> list[Outlook]:
    """`rollouts` are by the path of a pod spec, and the batches' requests have their charges."""
    outlooks, work = [], 0
    for members in gangs_of(review, batches, context)[:_MOST_GANGS]:
        outlooks.append(outlook := _outlook(review, members, batches, rollouts, context))
        planned = max(members.size, sum(min(each.pods, members.size) for each in outlook.new))
        if (work := work + planned + _WORK_OF_A_PLAN) > _MOST_WORK:
            outlook.new = []
    return outlooks


def _outlook(
    review: Review, members: Members, batches: Sequence[Batch], rollouts: Mapping[str, Rollout], context: Context
) -> Outlook:
    cluster, first = context.cluster, members.batches[0]
    is_one_template = all(batch.template is first.template for batch in members.batches)
    rollout = rollouts.get(first.template.spec_path) if is_one_template else None
    # Only its pods can say which ReplicaSet or Job the gang is named after.
    if rollout and rollout.current and members.is_named_after_owner:
        named = membership_of(rollout.current[0], context.settings)
        members.gang = named.gang if named else members.gang

    outlook = Outlook(members, cluster, rollout=rollout)
    outlook.endless = too_few(members, review) + in_turn(members, batches, review, cluster)
    if rollout and not outlook.endless:
        (outlook.endless if rollout.outdated else outlook.later).extend(rolled_in_turn(members, rollout, cluster))
    outlook.endless += beyond_quota(members, cluster)

    counts = []
    if review.operation == "CREATE" and not (rollout and rollout.per_node):
        counts = [(batch, members.pods_of(batch) if members.total else 1) for batch in members.batches]
    elif review.present is not None and rollout and rollout.needed:
        counts = [(first, rollout.needed)]
        # A Job's last pods do not wait for those that have done their work.
        succeeded = count(mapping(review.old_object, "status").get("succeeded"), 0)
        members.size = max(members.size - succeeded, min(members.size, rollout.replicas))
    for batch, pods in counts:
        template, request = batch.template, batch.request
        spec = with_node_name_as_affinity(as_dequeued(template, request, cluster)) if request else template.spec
        outlook.new.append(NewMembers(spec, labels_of(review.object, template), request, pods))
    return outlook

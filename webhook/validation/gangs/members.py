"""Finds the gangs that the pods of one object will be in."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuslice.core import names
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.gang import Convention, Gang, membership_of
from gpuslice.core.rawjson import Json, mapping
from webhook.context import Context
from webhook.review import Review
from webhook.templates.template import PodTemplate
from webhook.validation.gangs.batches import Batch, is_followed, value_at


@dataclass(slots=True)
class Members:
    """The pods that one object adds to a gang."""

    gang: Gang
    size: int
    # No other object adds to the gang.
    is_closed: bool
    batches: list[Batch] = field(default_factory=list)

    @property
    def is_named_after_owner(self) -> bool:
        return self.gang.convention is Convention.GPUSLICE and names.GANG not in self.batches[0].template.annotations

    @property
    def is_per_owner(self) -> bool:
        """Whether each Job of a JobSet, or each group of a LeaderWorkerSet, makes such a gang of its own."""
        return self.is_named_after_owner or self.gang.convention is Convention.LEADER_WORKER_SET

    def pods_of(self, batch: Batch) -> int:
        pods = 1 if batch.pods is None else batch.pods
        return pods * (min(1, batch.owners) if self.is_per_owner else batch.owners)

    @property
    def total(self) -> int:
        return sum(map(self.pods_of, self.batches))

    @property
    def size_path(self) -> str:
        """Our annotation, or the spec where another convention gives the size."""
        if self.gang.convention is not Convention.GPUSLICE:
            return "spec"
        template = self.batches[0].template
        return template.written_at(child(template.annotations_path, MapKey(names.GANG_SIZE)))


def gangs_of(review: Review, batches: Sequence[Batch], context: Context) -> list[Members]:
    """Each gang that has a size and a GPU member among the batches."""
    found: dict[Gang, Members] = {}
    for batch in batches:
        membership = membership_of(_as_pod(review, batch), context.settings)
        # A size of 1 is how a template opts out.
        if is_implied := membership is None and names.GANG_SIZE not in batch.template.annotations:
            membership = batch.implied
        if membership is None:
            continue
        gang = membership.gang._replace(namespace=review.namespace)
        if size := membership.size or context.cluster.gang_size(gang):
            members = found.setdefault(gang, Members(gang, size, is_followed(review.group, review.kind)))
            members.batches.append(batch)
            members.size = max(members.size, size)
            is_counted = batch.pods is not None and not batch.may_grow
            members.is_closed &= is_counted and (is_implied or members.is_named_after_owner)
    return [members for members in found.values() if any(batch.request for batch in members.batches)]


def labels_of(obj: Json, template: PodTemplate) -> Json:
    return mapping(value_at(obj, template.annotations_path, up=1), "labels")


def _as_pod(review: Review, batch: Batch) -> Json:
    template = batch.template
    if template.is_pod:
        return review.object
    kind, _, name = batch.owner.partition("/")
    owner = {"kind": kind, "name": name, "uid": mapping(review.old_object, "metadata").get("uid"), "controller": True}
    labels = labels_of(review.object, template)
    return {
        "metadata": {"annotations": template.annotations, "labels": labels, "ownerReferences": [owner]},
        "spec": template.spec,
    }

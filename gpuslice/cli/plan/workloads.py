"""Turns manifests into the pods that their controllers would create and end, by admission's own reading."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from allocator.capacity.native_quotas import unstated, usage_of
from allocator.capacity.replicas import Replicas, Template, waiting_pods
from allocator.query.gangs import new_member
from allocator.query.tolerations import ExtendedResourceToleration
from allocator.query.unweighed import PREFERENCES, not_considered
from allocator.query.view import LedgerView
from allocator.state.demand import read_demand
from gpuslice.cli.plan.reading import Applied, Cluster
from gpuslice.core.confinement import confined
from gpuslice.core.errors import Finding, GpusliceError, quoted
from gpuslice.core.field_path import child
from gpuslice.core.gang import LARGEST_GANG, Convention, Gang, membership_of
from gpuslice.core.native_quota import CHARGED
from gpuslice.core.objects import Pod
from gpuslice.core.pods import controller_of
from gpuslice.core.quantity import MIB
from gpuslice.core.rawjson import Json, annotations_of, mapping, sequence
from gpuslice.core.request.model import PodRequest
from webhook.context import Context
from webhook.mutation.pod import with_node_name_as_affinity
from webhook.mutation.quota import as_charged
from webhook.offline import Skipped, check_manifest
from webhook.review import Review
from webhook.templates.kinds import is_kubernetes_own, templates_in, workload_kind
from webhook.templates.template import PodTemplate
from webhook.updates.in_place import as_daemon
from webhook.updates.model import Rollout, is_placed, uids
from webhook.updates.replica_sets import in_order_of_deletion
from webhook.updates.rollouts import rollout_of
from webhook.validation.gangs.batches import Batch, batches_of, value_at
from webhook.validation.gangs.members import Members, gangs_of, labels_of
from webhook.validation.kueue import as_dequeued
from webhook.validation.pod import check_template
from webhook.validation.resource_names import NOT_OFFERED
from webhook.validation.workload import gang_warnings_of

# Objects of these kinds start no pod: others refer to them.
_LIBRARIES = ("Runtime", "Template", "Config")


@dataclass
class Part:
    """One pod template of a workload."""

    path: str
    template: Template
    # What to do if outdated pods are in the way of new ones.
    rollout_fix: str = ""
    gang_size: int | None = None
    is_per_node: bool = False

    @property
    def has_gpu(self) -> bool:
        return self.template.example.member.pod.demand.request is not None


@dataclass
class Workload:
    applied: Applied
    # Why admission or the API server would refuse it.
    denials: list[Finding] = field(default_factory=list)
    # Why its pods would not all run, however much room there is.
    obstacles: list[Finding] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    not_considered: list[str] = field(default_factory=list)


class Reader:
    """Reads manifests against the ledger as it is now."""

    def __init__(self, cluster: Cluster, drained: Collection[str]) -> None:
        self._cluster, self._drained, self._ledger = cluster, drained, cluster.listing.ledger
        self._view, self._tolerating = LedgerView(self._ledger, cluster.listing.placer), ExtendedResourceToleration()
        self._context = Context(self._ledger.settings, self._view, cluster.install, in_a_hurry=False)
        self._gpu_nodes = [node.info for node in self._ledger.nodes.values() if node.info.cards]
        pods = cluster.listing.pods.values() if cluster.applied else ()
        self._waiting = {each.member.pod.uid for each in waiting_pods(self._ledger, pods)}
        for pod in pods:
            self._view.observe_pod(pod)
            self._tolerating.observe_pod(pod)
        for priority_class in cluster.priority_classes:
            self._view.observe_priority_class(priority_class)
        for device_class in cluster.device_classes:
            self._view.observe_device_class(device_class)

    def read(self, applied: Applied) -> Workload:
        workload, review = Workload(applied), applied.review
        try:
            with confined("it"):
                outcome = check_manifest(applied.manifest.value, self._context, review.namespace)
                if isinstance(outcome, Skipped):
                    workload.not_considered.append(f"{applied.manifest.title}, of a kind that gpuslice does not know")
                elif outcome and outcome.problems:
                    workload.denials = outcome.problems
                elif outcome:
                    workload.obstacles = [each for each in outcome.warnings if each.message.startswith(NOT_OFFERED)]
                    self._add_parts(workload, review)
        except GpusliceError as error:
            workload.denials, workload.parts = [Finding("spec", str(error))], []
        return workload

    def _add_parts(self, workload: Workload, review: Review) -> None:
        context, templates = self._context, self._templates(review.object, review)
        requests = [check_template(each, review.namespace, context).request for each in templates]
        charged = [(each, r and as_charged(each.spec, r, context)) for each, r in zip(templates, requests, strict=True)]
        if review.kind == "Pod":
            batches = [Batch(template, request, 1, "") for template, request in charged]
        else:
            batches = batches_of(review.object, review.group, charged, context.settings)
        workload.denials = [*dict.fromkeys(_bad_counts(workload.applied.manifest.value, batches))]
        if workload.denials:
            return
        workload.obstacles += gang_warnings_of(review, context)
        # A gang's members with no GPU may be in another object, such as a launcher beside its workers.
        as_members = [replace(batch, request=batch.request or PodRequest(())) for batch in batches]
        gangs, unclaimed = gangs_of(review, as_members, context), list(workload.applied.pods)
        old = {each.spec_path: each for each in self._templates(review.old_object, review)}
        for template in templates:
            own = [batch for batch in batches if batch.template is template]
            rollout = self._rollout(review, own, old.get(template.spec_path), unclaimed)
            members = next((each for each in gangs if any(b.template is template for b in each.batches)), None)
            workload.parts.append(part := self._part(review, own, rollout, members, workload))
            if part.has_gpu and review.namespace not in self._cluster.without_defaults:
                workload.not_considered.append("LimitRange defaults")
            elif part.has_gpu and part.template.new and is_kubernetes_own(review.group):
                workload.obstacles += self._unstated(review.namespace, template, part)
            if rollout.blocker:
                workload.obstacles.append(rollout.blocker.warning)
        if workload.parts:
            last = workload.parts[-1]
            last.template = last.template._replace(leaving=[*last.template.leaving, *uids(unclaimed)])

    def _unstated(self, namespace: str, template: PodTemplate, part: Part) -> Iterator[Finding]:
        scope = part.template.example.member.pod.scope
        for quota in self._view.native_quotas(namespace):
            if quota.covers(scope) and (keys := " and ".join(unstated(template.spec, quota))):
                fix = "give every container that, or the namespace a LimitRange with defaults"
                yield Finding(template.spec_path, f"ResourceQuota {quota.name} refuses a pod without {keys}; {fix}")

    def _templates(self, obj: Json, review: Review) -> list[PodTemplate]:
        if obj and (review.group, review.kind) == ("", "Pod"):
            return [PodTemplate(mapping(obj, "spec"), annotations_of(obj), is_pod=True)]
        kind = workload_kind(review.group, review.kind, self._context.settings)
        return list(templates_in(obj, kind)) if kind else []

    def _rollout(self, review: Review, batches: Sequence[Batch], old: PodTemplate | None, pods: list[Pod]) -> Rollout:
        """What becomes of a template's pods. Those of `pods` that stay are taken out of that list."""
        template, request = batches[0].template, batches[0].request
        if review.present is not None or review.kind == "DaemonSet":
            rollout = rollout_of(review if review.present else replace(review, operation="CREATE"), template, old)
            if rollout.per_node or rollout.current or rollout.outdated or rollout.leaving or review.kind == "Job":
                return rollout
        wanted = sum((1 if batch.pods is None else batch.pods) * batch.owners for batch in batches)
        is_same = template.is_pod or (old and (old.spec, old.annotations) == (template.spec, template.annotations))
        alike = (
            pod for pod in pods if _shares(read_demand(pod, self._context.settings)[0].request) == _shares(request)
        )
        current = list(
            islice((pod for pod in alike if "deletionTimestamp" not in pod["metadata"]), wanted * bool(is_same))
        )
        taken = set(uids(current))
        pods[:] = [pod for pod in pods if pod["metadata"]["uid"] not in taken]
        return Rollout(0 if review.kind.endswith(_LIBRARIES) else wanted, current)

    def _part(
        self, review: Review, batches: Sequence[Batch], rollout: Rollout, members: Members | None, workload: Workload
    ) -> Part:
        example = self._example(review, batches[0], rollout, workload)
        kept = [pod for pod in in_order_of_deletion(rollout.current) if self._stays(pod)]
        if rollout.per_node:
            served = {pod["spec"].get("nodeName") for pod in kept}
            allowed = self._view.nodes_for(example.member.spec).keys() - set(self._drained)
            kept = [pod for pod in kept if is_placed(pod) and pod["spec"]["nodeName"] in allowed]
            new = [replace(example, node=node) for node in sorted(allowed - served)]
        else:
            kept = kept[max(0, len(kept) - rollout.replicas) :]
            new = self._new(example, rollout.replicas - len(kept), batches, members, kept)
        staying = set(uids(kept))
        leaving = [uid for uid in uids((*rollout.leaving, *rollout.current)) if uid not in staying]
        fix = ""
        if rollout.outdated and len(new) == 1 and not rollout.per_node:
            turnover = rollout.turnover(rollout.unavailable)
            leaving += turnover.gone
            new = [replace(new[0], replaces=turnover.replaced, outdated=uids(rollout.outdated))]
            fix = f"at {rollout.strategy_path}, {rollout.fix}".replace(
                "{unavailable}", str((rollout.unavailable or 0) + 1)
            )
        else:
            leaving += uids(rollout.outdated)
        template, size = Template(example, new, uids(kept), leaving), members.size if members else None
        return Part(batches[0].template.spec_path, template, fix, size, rollout.per_node is not None)

    def _stays(self, pod: Pod) -> bool:
        """Whether the pod runs or is due to. For any other, such as a gated one, a new pod is counted."""
        if is_placed(pod):
            return bool(controller_of(pod)) or pod["spec"]["nodeName"] not in self._drained
        return pod["metadata"]["uid"] in self._waiting

    def _example(self, review: Review, batch: Batch, rollout: Rollout, workload: Workload) -> Replicas:
        template, request, spec = batch.template, batch.request, batch.template.spec
        usage, wanted = usage_of(spec), spec.get("priorityClassName")
        classes = self._cluster.priority_classes
        chosen = next(
            (c for c in classes if (c["metadata"]["name"] == wanted if wanted else c.get("globalDefault"))), {}
        )
        if request and wanted and not chosen and "PriorityClasses" not in self._cluster.hidden:
            message = f"there is no PriorityClass {quoted(wanted)}, so Kubernetes refuses the pod; create it first"
            workload.obstacles.append(Finding(child(template.spec_path, "priorityClassName"), message))
        if request:
            spec = with_node_name_as_affinity(as_dequeued(template, request, self._view))
            spec = self._tolerating.applied(
                as_daemon(spec) if rollout.per_node else spec, request, self._ledger.settings
            )
            if self._tolerating.enabled is None and self._needs_added_toleration(template.spec, spec):
                workload.not_considered.append("whether the API server runs ExtendedResourceToleration")
            usage[CHARGED] = (request.most_mib or 0) * MIB
            workload.not_considered += [*self._unweighed(template), *rollout.not_considered]
        labels = labels_of(review.object, template)
        member = new_member(
            self._ledger, Gang(review.namespace, Convention.GPUSLICE, ""), spec, labels, request, chosen
        )
        usage = {f"requests.{name}": amount for name, amount in member.pod.demand.resources} | usage
        return Replicas(member._replace(pod=replace(member.pod, gang=None)), usage=usage)

    def _needs_added_toleration(self, written: Json, admitted: Json) -> bool:
        keys = [{mapping(each).get("key") for each in sequence(spec, "tolerations")} for spec in (admitted, written)]
        added = (keys[0] - keys[1]) & self._ledger.settings.managed_resources
        return any(taint.key in added for node in self._gpu_nodes for taint in node.taints)

    def _unweighed(self, template: PodTemplate) -> Iterator[str]:
        yield from (
            each for each in not_considered(template.spec, self._ledger, self._gpu_nodes) if each not in PREFERENCES
        )
        yield from template.not_considered
        if template.queue:
            yield "the quota and flavors of Kueue's queue"
        if template.spec.get("runtimeClassName"):
            yield "the RuntimeClass's node selector, tolerations and overhead"
        if template.partial:
            yield "what a runtime or base template adds"

    def _new(
        self, example: Replicas, pods: int, batches: Sequence[Batch], members: Members | None, kept: Sequence[Pod]
    ) -> list[Replicas]:
        """The pods to create, by gang. Where each Job or group is a gang, those that are kept fill the first ones."""
        if members is None:
            return [replace(example, count=pods)] if pods > 0 else []
        counts: Counter[Gang] = Counter()
        owners = min(LARGEST_GANG, max(batch.owners for batch in batches)) if members.is_per_owner else 1
        if owners > 1:
            each = sum(map(members.pods_of, batches))
            for owner in reversed(range(owners)):
                counts[members.gang._replace(instance=f"new-{owner}")] = taken = min(each, pods) if owner else pods
                pods -= taken
        else:
            # Only its pods can say which ReplicaSet or Job the gang is named after.
            named = membership_of(kept[0], self._context.settings) if kept else None
            counts[named.gang if named else members.gang] = pods
        member = example.member
        return [
            replace(
                example, member=member._replace(pod=replace(member.pod, gang=gang, gang_size=members.size)), count=count
            )
            for gang, count in reversed(counts.items())
            if count > 0
        ]


def _shares(request: PodRequest | None) -> list[object]:
    return [replace(each.share, charged_mib=None) for each in request.containers] if request else []


def _bad_counts(manifest: Json, batches: Sequence[Batch]) -> Iterator[Finding]:
    """The API server would refuse these, where admission takes them for one pod."""
    for path in (path for batch in batches for path in batch.fields):
        if (value := value_at(manifest, path)) is not None and not (type(value) is int and 0 <= value < 2**31):
            yield Finding(
                path, f"{quoted(value)} is not a number of pods; write a whole number with no quotes, such as 2"
            )

"""Says whether a running pod may be moved, and what its replacement will look like."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from types import MappingProxyType

from allocator.preemption.budgets import Budget
from allocator.preemption.members import gang_of
from allocator.query.unweighed import PREFERENCES, not_considered
from allocator.state.info import DO_NOT_DISRUPT, REQUIRED, PodInfo
from allocator.state.ledger import Ledger
from allocator.state.predicates import claims_volumes
from allocator.state.snapshot import Snapshot
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError, listed
from gpuslice.core.objects import Pod
from gpuslice.core.pods import MIRROR, condition, controller_of, is_ready
from gpuslice.core.rawjson import Json, annotations_of, comma_list, mapping, sequence
from gpuslice.core.request.model import PodRequest, Share

SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
SAFE_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
_HOSTNAME = "kubernetes.io/hostname"
_REPLACING = {("apps/v1", "ReplicaSet"), ("apps/v1", "StatefulSet"), ("v1", "ReplicationController")}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})")
_LONGEST_DURATION = 64


def replacement_key(pod: Pod, request: PodRequest | None) -> str:
    """Text that is equal for a pod and the one that its controller creates in its place. Empty if there is none.

    Like replicas share a key. The charge is left out, since admission works that out anew for each pod.
    """
    owner = controller_of(pod)
    if request is None or not owner:
        return ""
    shares = [(c.name, c.share) for c in request.containers]
    asked = [(name, s.cards, s.memory_mib, s.memory_percent, s.cores) for name, s in shares]
    name = pod["metadata"]["name"] if owner.get("kind") == "StatefulSet" else ""
    return f"{owner.get('uid')}/{hashlib.sha256(repr((name, asked)).encode()).hexdigest()[:16]}"


def replacement_of(pod: PodInfo, snapshot: Snapshot | None = None) -> PodInfo:
    """The pod that will take this one's place, as a plan places it: packed, whatever policy it asks for.

    Given a snapshot with the pod's cards, it fits only where each container gets no less memory than it has now.
    """
    request, held = pod.demand.request, {grant.uuid: grant.memory_mib for grant in pod.grants}
    assert request is not None
    cards = list(zip(snapshot.node(pod.node).cards, snapshot.room(pod.node).cards, strict=False)) if snapshot else []

    def renewed(share: Share) -> Share:
        # The ledger does not say which of the pod's cards a container has, so the largest counts.
        now = (min(held[c.uuid], share.memory_on(room.size_mib, room.mig)) for c, room in cards if c.uuid in held)
        if (least := max(now, default=0)) > (share.memory_mib or 0):
            share = replace(share, least_mib=least)
        # A percentage is not cut down to the old pod's charge, as it is charged anew. `most_mib` keeps it off the cards
        # where it would cost more than that.
        return replace(share, charged_mib=None) if share.memory_mib is None and request.most_mib else share

    containers = tuple(replace(c, share=renewed(c.share)) for c in request.containers)
    packed = replace(request, containers=containers, node_policy="pack", card_policy="pack")
    return replace(pod, node="", grants=(), awaits_plugin=False, demand=replace(pod.demand, request=packed))


class Movable:
    """Judges the ledger's pods. `pods` has their objects by UID, and a pod that is not among them stays.

    `now` is Unix time. `revisions` has, by a StatefulSet's UID, the revision of the pods that it now creates.
    """

    def __init__(
        self,
        ledger: Ledger,
        pods: Mapping[str, Pod],
        budgets: Sequence[Budget],
        now: float,
        revisions: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        self._ledger, self._pods, self._budgets = ledger, pods, budgets
        self._now, self._revisions = now, revisions
        self._covering: dict[object, list[Budget]] = {}

    def why_stays(self, pod: PodInfo) -> str:
        """What keeps the pod in place, as words that follow its name. Empty if it may be moved."""
        if pod.uid not in self._ledger.bound:
            return "has room reserved there and is not yet bound"
        if pod.ends_at is not None:
            return "is terminating"
        if not pod.grants and not pod.unaccounted:
            return "uses no GPU, and only GPU pods are moved"
        if (raw := self._pods.get(pod.uid)) is None:
            return "is newer than the list of pods"
        try:
            with confined("it"):
                return (
                    why_not_replaced(raw)
                    or self._why_marked(pod, raw)
                    or self._why_not_placeable(pod, raw)
                    or self._why_not_now(pod, raw)
                )
        except GpusliceError as error:
            return f"cannot be judged: {error}"

    def why_stays_on_node(self, pod: PodInfo) -> str:
        """`why_stays`, where another card of the pod's own node would not do."""
        if reason := self.why_stays(pod):
            return reason
        return "is pinned to its node by name" if _is_pinned(self._pods[pod.uid]["spec"]) else ""

    def is_guarded(self, pod: PodInfo) -> bool:
        """Whether a disruption budget covers the pod."""
        return bool(self._budgets_of(pod))

    def _budgets_of(self, pod: PodInfo) -> list[Budget]:
        if (key := (pod.namespace, pod.labels, pod.pending)) not in self._covering:
            self._covering[key] = [b for b in self._budgets if b.namespace in (None, pod.namespace) and b.covers(pod)]
        return self._covering[key]

    def _why_marked(self, pod: PodInfo, raw: Pod) -> str:
        if mark := self._ledger.nodes[pod.node].info.do_not_disrupt:
            return f'is on a node with the annotation {mark}: "true"'
        return why_marked(raw, self._now)

    def _why_not_placeable(self, pod: PodInfo, raw: Pod) -> str:
        """Why nobody can promise where its replacement lands."""
        spec, settings = raw["spec"], self._ledger.settings
        if pod.demand.request is None or not pod.grants or pod.problem:
            return "has no GPU request or record that can be read"
        if gang_of(pod, self._ledger):
            return "is a member of a gang"
        if (scheduler := spec.get("schedulerName", settings.scheduler_name)) not in settings.our_schedulers:
            return f"is placed by another scheduler, {scheduler}"
        if volume := _host_path(raw):
            return f"keeps data on its node, in the hostPath volume {volume}"
        if claimed := [each["name"] for each in sequence(spec, "volumes") if claims_volumes({"volumes": [each]})]:
            return f"has the volume {claimed[0]}, which is not known to be storage that several nodes can mount at once"
        if unweighed := [name for name in not_considered(spec, self._ledger, ()) if name not in PREFERENCES]:
            return f"has {listed(unweighed)}, which a plan cannot weigh"
        return ""

    def _why_not_now(self, pod: PodInfo, raw: Pod) -> str:
        workload, revision = _revision_of(raw)
        if workload in self._rolling or self._revisions.get(workload, revision) != revision:
            return "belongs to a workload that is being rolled out"
        if condition(raw, "Ready").get("status") == "False":
            return "is not Ready"
        if (unready := self._unready.get(workload)) and unready < _place_in_set(raw):
            return f"comes after {unready[1]}, which is not Ready, so its StatefulSet may not replace it"
        for quota in self._ledger.quotas.native.get(pod.namespace, {}).values():
            if quota.exceeded and quota.covers(pod.scope):
                return (
                    f"is under ResourceQuota {quota.name}, whose {quota.exceeded} is exceeded, so may not be replaced"
                )
        # Each move waits for a Ready replacement, so a budget that allows one disruption allows them all in turn.
        budgets = self._budgets_of(pod)
        if len(budgets) > 1:
            return f"is under several disruption budgets ({listed([b.name for b in budgets])}), so it cannot be evicted"
        if budgets and budgets[0].allowed < 1:
            return f"is under the disruption budget {budgets[0].name}, which allows no disruption now"
        return ""

    @cached_property
    def _rolling(self) -> set[str]:
        """The workloads that have pods of several revisions."""
        first: dict[str, str] = {}
        found = (_revision_of(pod) for pod in self._pods.values() if "deletionTimestamp" not in pod["metadata"])
        return {workload for workload, revision in found if first.setdefault(workload, revision) != revision}

    @cached_property
    def _unready(self) -> dict[str, tuple[int, str]]:
        """By a StatefulSet's UID: its first pod that is not Ready. By default it creates no later one meanwhile."""
        members = (pod for pod in self._pods.values() if controller_of(pod).get("kind") == "StatefulSet")
        unready = (pod for pod in members if not is_ready(pod) or "deletionTimestamp" in pod["metadata"])
        return {_revision_of(pod)[0]: _place_in_set(pod) for pod in sorted(unready, key=_place_in_set, reverse=True)}


def _place_in_set(pod: Pod) -> tuple[int, str]:
    """Sorts the pods of one StatefulSet by their ordinals."""
    return len(pod["metadata"]["name"]), pod["metadata"]["name"]


def unready_siblings(moved: Iterable[Pod], pods: Iterable[Pod]) -> list[str]:
    """The placed pods that are not Ready, of the moved pods' controllers. An earlier plan may have stopped over one."""
    owners = {owner["uid"] for owner in map(controller_of, moved) if owner}
    own = (pod for pod in pods if controller_of(pod).get("uid") in owners)
    placed = (pod for pod in own if pod["spec"].get("nodeName") and "deletionTimestamp" not in pod["metadata"])
    return sorted(f"{pod['metadata']['namespace']}/{pod['metadata']['name']}" for pod in placed if not is_ready(pod))


def why_not_replaced(pod: Pod) -> str:
    """Why no like pod would follow this one's eviction, or nothing."""
    owner = controller_of(pod)
    kind = owner.get("kind")
    if MIRROR in annotations_of(pod):
        return "is a static pod"
    if not owner:
        return "has no controller to replace it"
    if kind == "DaemonSet":
        return "belongs to a DaemonSet"
    if kind == "Job":
        return "belongs to a Job, and would lose its work"
    return "" if (owner.get("apiVersion"), kind) in _REPLACING else f"belongs to a {kind}, which may not replace it"


def belongs_to_node(pod: Pod) -> bool:
    """Whether the pod runs for its node's sake, so that a drain leaves it and it ends with the node."""
    return MIRROR in annotations_of(pod) or controller_of(pod).get("kind") == "DaemonSet"


def why_marked(pod: Pod, now: float) -> str:
    """The autoscaler's mark that protects this pod, with a GPU or without, or nothing."""
    annotations = annotations_of(pod)
    if annotations.get(SAFE_TO_EVICT) == "false":
        return f'has the annotation {SAFE_TO_EVICT}: "false"'
    value, started = annotations.get(DO_NOT_DISRUPT, ""), mapping(pod, "status").get("startTime")
    # Karpenter also takes a duration, which counts from the pod's start.
    lasts = _seconds(value)
    if value == "true" or (lasts and (not started or now - datetime.fromisoformat(started).timestamp() < lasts)):
        return f'has the annotation {DO_NOT_DISRUPT}: "{value}"'
    return ""


def _seconds(duration: str) -> float:
    """Reads a duration as Go writes it, such as 1h30m. Anything else is 0."""
    if len(duration) > _LONGEST_DURATION or _DURATION_PART.sub("", duration.removeprefix("+")):
        return 0
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(duration))


def _is_pinned(spec: Json) -> bool:
    def names_one_node(term: object) -> bool:
        by_label = (each for each in sequence(term, "matchExpressions") if each["key"] == _HOSTNAME)
        return any(e["operator"] == "In" and len(e["values"]) == 1 for e in (*by_label, *sequence(term, "matchFields")))

    terms = sequence(spec, "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms")
    return _HOSTNAME in mapping(spec, "nodeSelector") or (bool(terms) and all(map(names_one_node, terms)))


def _host_path(pod: Pod) -> str:
    """The name of a hostPath volume that the pod has not declared safe to leave, in Cluster Autoscaler's words."""
    annotations = annotations_of(pod)
    if annotations.get(SAFE_TO_EVICT) == "true":
        return ""
    local = (volume["name"] for volume in sequence(pod, "spec", "volumes") if "hostPath" in volume)
    return next((name for name in local if name not in comma_list(annotations.get(SAFE_VOLUMES, ""))), "")


def _revision_of(pod: Pod) -> tuple[str, str]:
    """What stands for the pod's workload, and the revision of its template."""
    owner, labels = controller_of(pod), mapping(pod, "metadata", "labels")
    if owner.get("kind") == "ReplicaSet" and (revision := labels.get("pod-template-hash")):
        return f"{pod['metadata']['namespace']}/{str(owner.get('name')).removesuffix(revision)}", revision
    is_stateful = owner.get("kind") == "StatefulSet"
    return owner.get("uid", ""), labels.get("controller-revision-hash", "") if is_stateful else ""

"""Builds the JSON report of `gpuslice plan` from what was read. It talks to nothing."""

from collections.abc import Iterator, Sequence

from allocator.capacity.drain import evicted_from, holds
from allocator.capacity.growth import grow
from allocator.capacity.replicas import Replicas
from allocator.capacity.spare import count_more, free_room
from allocator.capacity.what_if import WhatIf
from allocator.preemption.planning import may_preempt
from allocator.query.unweighed import PREFERENCES, not_considered
from gpuslice.cli.inspection.moves import planner_of
from gpuslice.cli.plan.nodes import Added, nodes_added
from gpuslice.cli.plan.reading import Cluster
from gpuslice.cli.plan.workloads import Part, Reader, Workload
from gpuslice.core.cluster_view import PREEMPTION
from gpuslice.core.errors import Finding, listed
from gpuslice.core.pods import controller_of
from gpuslice.core.rawjson import Json

# A waiting pod's reason looks at every node, so a large cluster gets only as many as the text shows.
_LEAST_REASONS, _NODES_FOR_REASONS = 10, 20_000


def report_of(cluster: Cluster, added: Sequence[Added], drained: Sequence[str], now: float) -> Json:
    """With added nodes, `before` has the same answers without them. `now` is Unix time."""
    before = _Answer(cluster, drained, now).report() if added else None
    with nodes_added(cluster.listing.ledger, [node for each in added for node in each.nodes]):
        after = _Answer(cluster, drained, now).report()
    about = {"release": cluster.install.name, "namespace": cluster.install.namespace}
    hidden = [f"You may not read {listed([*dict.fromkeys(cluster.hidden)])}, so that is left out."] * any(
        cluster.hidden
    )
    return {**about, **after, "added": [*map(_added, added)], "before": before, "notes": hidden + after["notes"]}


def _added(added: Added) -> Json:
    cards = [{"model": card.model, "memoryMiB": card.memory_mib} for card in added.nodes[0].cards]
    return {"name": added.name, "count": len(added.nodes), "cards": cards, "basis": added.basis}


class _Answer:
    def __init__(self, cluster: Cluster, drained: Sequence[str], now: float) -> None:
        self._listing, self._drained, self._now = cluster.listing, drained, now
        self._workloads = [*map(Reader(cluster, drained).read, cluster.applied)]
        self._templates = [part.template for workload in self._workloads for part in workload.parts]
        self._what_if = WhatIf(cluster.listing, self._templates, drained, cluster.succeeded)
        self._trial = self._what_if.trial

    def report(self) -> Json:
        room, workloads = free_room(self._trial), [each for each in map(self._workload, self._workloads) if each]
        report = {
            "fitsNow": self._fits(),
            "workloads": workloads,
            "skipped": len(self._workloads) - len(workloads),
            "drain": self._drain() if self._drained else None,
            "waiting": [*self._waiting()],
            "free": {
                "nodes": room.nodes,
                "cards": room.cards,
                "idleCards": room.idle_cards,
                "memoryMiB": room.size_mib,
                "freeMiB": room.free_mib,
                "largestShare": {"memoryMiB": room.largest_mib, "node": room.largest_on or None},
                "mostIdleCards": {"cards": room.most_idle, "node": room.most_idle_on or None},
            },
            "notConsidered": [*dict.fromkeys(self._unweighed())],
            "notes": [*self._notes()],
        }
        # Last, since it adds nodes to the trial.
        growth = self._growth()
        return {"fits": self._fits(), **report, "growth": growth}

    def _fits(self) -> bool:
        is_refused = any(each.denials or each.obstacles for each in self._workloads)
        is_short = any(self._what_if.fit(each).stuck for each in self._templates) or self._what_if.homeless()
        return not (
            is_refused or is_short or any(hold.blocks for hold in holds(self._listing, self._drained, (), self._now))
        )

    def _workload(self, workload: Workload) -> Json | None:
        """None for an object that asks for no share, and that nothing stops."""
        manifest, review = workload.applied.manifest, workload.applied.review
        parts = [self._part(part) for part in workload.parts if part.has_gpu]
        if not (parts or workload.denials or workload.obstacles):
            return None

        def located(findings: list[Finding]) -> list[Json]:
            return [{"line": manifest.line_of(f.keys), "path": f.path, "message": f.message} for f in findings]

        return {
            "object": manifest.title,
            "namespace": review.namespace,
            "file": manifest.source,
            "update": bool(review.old_object or workload.applied.pods),
            "fits": not (workload.denials or workload.obstacles or any(part["reason"] for part in parts)),
            "denials": located(workload.denials),
            "obstacles": located(workload.obstacles),
            "templates": parts,
        }

    def _part(self, part: Part) -> Json:
        fit = self._what_if.fit(part.template)
        reason = self._trial.reason(fit.stuck) if fit.stuck else ""
        if fit.stuck and self._trial.holds_room(fit.stuck.outdated):
            reason += f". Its old pods keep their cards until new ones run; if that is all, {part.rollout_fix}"
        more = None if part.is_per_node or fit.stuck else count_more(self._trial, part.template.example)
        return {
            "path": part.path,
            "wanted": fit.wanted,
            "running": fit.running,
            "fitting": fit.fitting,
            "nodes": dict(sorted(fit.nodes.items())),
            "reason": reason,
            "gangSize": part.gang_size,
            "more": more and {"pods": more.pods, "atLeast": more.at_least, "byQuota": more.by_quota},
        }

    def _pod(self, replicas: Replicas, with_reason: bool = True) -> Json:
        pod, node = replicas.member.pod, next(iter(self._trial.placed[replicas]), None)
        reason = self._trial.reason(replicas) if with_reason else None
        return {"namespace": pod.namespace, "name": pod.name, "node": node, "reason": reason}

    def _waiting(self) -> Iterator[Json]:
        unplaced, most = 0, max(_LEAST_REASONS, _NODES_FOR_REASONS // max(1, len(self._listing.ledger.nodes)))
        for each in self._what_if.waiting:
            unplaced += (lacking := self._trial.lacking(each))
            yield self._pod(each, not lacking or unplaced <= most)

    def _drain(self) -> Json:
        listing, homeless = self._listing, {each.member.pod.uid for each in self._what_if.homeless()}
        found = holds(listing, self._drained, homeless, self._now)
        in_best_order = by_defrag = False
        # The planner sees the cluster as it is, so not where waiting pods have taken room.
        if homeless and not any(self._trial.placed[each] for each in self._what_if.waiting):
            planner = planner_of(listing)
            moved = {move.pod.uid for move in planner.drain(self._drained).moves}
            in_best_order = all(each.member.pod.uid in moved for each in self._what_if.evicted)
            if in_best_order and len(self._drained) == 1:
                by_defrag = planner.empty_node(self._drained[0], onto_empty=True).reaches_goal
        return {
            "nodes": list(self._drained),
            "possible": not homeless and not any(hold.blocks for hold in found),
            "pods": sorted(map(self._pod, self._what_if.evicted), key=lambda pod: (pod["namespace"], pod["name"])),
            "holds": [hold._asdict() for hold in found],
            "fitsInBestOrder": in_best_order,
            "defragHelps": by_defrag,
        }

    def _growth(self) -> list[Json]:
        growth = grow(self._trial, self._what_if.queue, len(self._what_if.waiting), self._now)
        return [
            {"pool": pool, "nodes": nodes, "forWaiting": growth.for_waiting[pool], "atLeast": growth.is_cut_short}
            for pool, nodes in growth.nodes.items()
        ]

    def _unweighed(self) -> Iterator[str]:
        ledger, pods = self._listing.ledger, self._listing.pods
        for workload in self._workloads:
            yield from workload.not_considered
        if any(not part.has_gpu and part.template.new for each in self._workloads for part in each.parts):
            yield "the manifests' pods with no share"
        if any(not pod.grants for pod in evicted_from(self._listing, self._drained)):
            yield "where evicted pods with no share go"
        evicted = (pods[each.member.pod.uid] for each in self._what_if.evicted)
        for pod in {controller_of(pod)["uid"]: pod for pod in evicted}.values():
            nodes = [node.info for node in ledger.nodes.values() if node.info.cards]
            yield from (each for each in not_considered(pod["spec"], ledger, nodes) if each not in PREFERENCES)
        unplaced = (each.member for each in self._what_if.queue if each.member.ours and self._trial.lacking(each))
        if any(may_preempt(each.pod.priority, each.spec.get("preemptionPolicy"), ledger) for each in unplaced):
            yield PREEMPTION

    def _notes(self) -> Iterator[str]:
        if any(pod.grants and pod.ends_at is not None for pod in self._listing.ledger.bound.values()):
            yield "The room of terminating pods counts as free."
        if self._trial.is_rough:
            yield "Of so many pods, the policy placed only the first. The rest filled one node after another."

"""Reviews the evictions that kube-scheduler proposes for CPU, memory or the like. They go ahead only if a card fits."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from allocator import metrics
from allocator.preemption.preemptor import Preemptor
from allocator.scheduling.other_devices import nodes_lacking_devices
from allocator.scheduling.over_quota import quota_verdict
from allocator.scheduling.rejections import Rejections, shared_set
from allocator.scheduling.uncharged import why_uncovered
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.info import PodInfo, unbound_pod_info
from allocator.state.ledger import Ledger
from allocator.state.reservation import Stage
from gpuslice.core.objects import Pod

_SAME_ATTEMPT_SECONDS = 0.5


class Proposal(NamedTuple):
    """Whom kube-scheduler would evict from one node."""

    victim_uids: list[str]
    budget_violations: int


class ProposalReview:
    def __init__(
        self, ledger: Ledger, preemptor: Preemptor, unschedulable: UnschedulablePods, rejections: Rejections
    ) -> None:
        self._ledger = ledger
        self._preemptor = preemptor
        self._unschedulable = unschedulable
        self._rejections = rejections

    async def accepted_node(self, pod: Pod, proposals: Mapping[str, Proposal]) -> str | None:
        """The least harmful node where the pod would then have its cards, which it claims. None vetoes them all."""
        lacking = nodes_lacking_devices(pod["spec"], proposals, self._ledger)
        nodes = [node for node in proposals if node not in lacking]
        info, problems = unbound_pod_info(pod, self._ledger.settings)
        ended = await self._preemptor.already_gone(info, nodes)
        claim, bound = self._ledger.reservations.get(info.uid), self._ledger.bound
        if problems or why_uncovered(info, self._ledger) or (claim is not None and claim.stage is not Stage.CLAIMED):
            return None
        victims = {
            node: [bound[uid] for uid in proposals[node].victim_uids if uid in bound]
            for node in nodes
            if claim is None or claim.pod.node == node
        }

        def harm(node: str) -> tuple[int, int, int]:
            highest = max((victim.priority for victim in victims[node]), default=0)
            return proposals[node].budget_violations, highest, len(victims[node])

        for node in sorted(victims, key=harm):
            if self._preemptor.claim(info, node, [*victims[node], *ended]):
                self._unschedulable.add(info, frozenset([node]))
                return node
        self._free_a_card(pod, info, {n: pods for n, pods in victims.items() if not proposals[n].budget_violations})
        metrics.VETOED.inc()
        if claim is None and victims:
            likeliest = frozenset([min(victims, key=harm)])
            reasons = self._rejections.reasons(info.demand, likeliest, self._ledger.quota_uses(info))
            await self._preemptor.explain_veto(info, *reasons.values())
        return None

    def _free_a_card(self, pod: Pod, info: PodInfo, victims: Mapping[str, list[PodInfo]]) -> None:
        """Starts our own preemption. Once that is done, kube-scheduler asks again for whatever else the pod lacks."""
        earlier = self._unschedulable.waiters.get(info.uid)
        # filter, just before, saw the nodes that lack only a card.
        recent = earlier.nodes if earlier and time.monotonic() - earlier.refused_at < _SAME_ATTEMPT_SECONDS else ()
        nodes = shared_set(frozenset(victims).union(recent))
        rooms = set(self._ledger.snapshot().rooms_seen_by(info.demand, nodes))
        for_quota = quota_verdict(info.demand, self._ledger.quota_uses(info), rooms) is not None
        self._unschedulable.add(info, nodes, for_quota=for_quota)
        self._preemptor.consider(pod, info, nodes, {victim.uid for pods in victims.values() for victim in pods})

"""Reviews the evictions that kube-scheduler proposes for CPU, memory or the like.

They go ahead only if a card then fits, and if every gang that they touch goes whole. A gang's member gets none.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

from allocator import metrics
from allocator.gangs.planning import Member
from allocator.preemption.members import are_whole, waits_for_gang
from allocator.preemption.planning import companions
from allocator.preemption.preemptor import Preemptor
from allocator.preemption.trial import Trial, Unit
from allocator.scheduling.other_devices import nodes_lacking_devices
from allocator.scheduling.over_quota import quota_verdict
from allocator.scheduling.rejections import Rejections, shared_set
from allocator.scheduling.uncharged import why_uncovered
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.demand import managed_names
from allocator.state.info import PodInfo, unbound_pod_info
from allocator.state.ledger import Ledger
from allocator.state.reservation import Stage
from gpuslice.core.gang import Gang
from gpuslice.core.objects import Pod
from gpuslice.kube.errors import KubeError

log = logging.getLogger(__name__)

_SAME_ATTEMPT_SECONDS = 0.5
# kube-scheduler places nothing while it waits for our answer, and gives up after 30 s.
_GANGS_TRIED = 3
_GANG_SECONDS = 5.0
_WATCH_SECONDS = 1.0


class Proposal(NamedTuple):
    """Whom kube-scheduler would evict from one node."""

    victim_uids: list[str]
    budget_violations: int


class _Option(NamedTuple):
    """A proposal, with every gang that it touches."""

    # Those on its node, with the gangs' other members there.
    victims: list[PodInfo]
    gangs: list[Unit]
    budget_violations: int
    # The highest priority and the number of all that would go, on any node.
    harm: tuple[int, int]

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.budget_violations, *self.harm


def _completed(
    node: str, proposal: Proposal, ledger: Ledger, trial: Trial, is_gang: Callable[[Gang], object]
) -> _Option | None:
    """None if a gang cannot go whole. kube-scheduler also proposes members that have yet to be bound."""
    states = ((uid, ledger.gangs.of(uid)) for uid in proposal.victim_uids)
    if any(state and uid in state.waiting and is_gang(state.gang) for uid, state in states):
        return None
    victims = [ledger.bound[uid] for uid in proposal.victim_uids if uid in ledger.bound]
    members = {pod.gang: pod for pod in victims if pod.gang and pod.ends_at is None and is_gang(pod.gang)}
    if members and not (ledger.settings.preemption and trial.can_evict(members.values())):
        return None
    gangs = list(filter(None, map(trial.unit_of, members.values())))
    lone = [pod for pod in victims if pod.gang not in members]
    tenants = ledger.nodes[node].tenants.values() if members and node in ledger.nodes else ()
    beside = [pod for pod in tenants if pod.gang in members and pod.uid in ledger.bound]
    highest = max([pod.priority for pod in lone] + [unit.priority for unit in gangs], default=0)
    count = len(lone) + sum(len(unit.pods) for unit in gangs)
    return _Option(lone + beside, gangs, proposal.budget_violations, (highest, count))


class ProposalReview:
    def __init__(
        self, ledger: Ledger, preemptor: Preemptor, unschedulable: UnschedulablePods, rejections: Rejections
    ) -> None:
        self._ledger = ledger
        self._preemptor = preemptor
        self._unschedulable = unschedulable
        self._rejections = rejections
        self._completing: asyncio.Task[bool] | None = None

    async def accepted_nodes(self, pod: Pod, proposals: Mapping[str, Proposal]) -> list[str]:
        """The nodes whose proposals kube-scheduler may choose among. None at all vetoes them."""
        info, _ = unbound_pod_info(pod, self._ledger.settings)
        await self._await_watch(info, proposals)
        if managed_names(pod["spec"], self._ledger.settings):
            return [node] if (node := await self.accepted_node(pod, proposals)) else []
        options = await self._options(pod, info, proposals)
        for node in self._worth_trying(options, lambda _: True):
            if not options[node].gangs:
                return [name for name, option in options.items() if not option.gangs]
            if await self._evict_gangs(info, options[node], lambda: True):
                return [node]
        metrics.VETOED.inc()
        return []

    async def accepted_node(self, pod: Pod, proposals: Mapping[str, Proposal]) -> str | None:
        """The least harmful node where the pod would then have its cards, which it claims. None vetoes them all."""
        lacking = nodes_lacking_devices(pod["spec"], proposals, self._ledger)
        proposals = {node: proposal for node, proposal in proposals.items() if node not in lacking}
        info, problems = unbound_pod_info(pod, self._ledger.settings)
        if waits_for_gang(info, self._ledger):
            self._preemptor.note_proposed(info, shared_set(frozenset(proposals)))
            metrics.VETOED.inc()
            return None
        ended = await self._preemptor.already_gone(info, proposals)
        options = await self._options(pod, info, proposals)
        claim, claims = self._ledger.reservations.get(info.uid), self._preemptor.claims
        if problems or why_uncovered(info, self._ledger) or (claim is not None and claim.stage is not Stage.CLAIMED):
            return None
        options = {node: option for node, option in options.items() if claim is None or claim.pod.node == node}

        def fits(node: str) -> bool:
            return bool(claims.places([Member(info, frozenset([node]))], [*options[node].victims, *ended], None))

        for node in self._worth_trying(options, fits):
            take = partial(self._preemptor.claim, info, node, [*options[node].victims, *ended])
            if await self._evict_gangs(info, options[node], take):
                self._unschedulable.add(info, frozenset([node]))
                return node
            # A card there would be freed in vain.
            del options[node]
            if claim is None and not self._completing:
                claims.drop(info.uid)
        self._free_a_card(pod, info, {node: o.victims for node, o in options.items() if not o.budget_violations})
        metrics.VETOED.inc()
        if claim is None and options and not fits(least := min(options, key=lambda node: options[node].rank)):
            likeliest = frozenset([least])
            reasons = self._rejections.reasons(info.demand, likeliest, self._ledger.quota_uses(info))
            await self._preemptor.explain_veto(info, *reasons.values())
        return None

    async def _await_watch(self, pod: PodInfo, proposals: Mapping[str, Proposal]) -> None:
        """Waits a moment while kube-scheduler has seen more of a gang than the ledger: this member, or a Binding."""
        ledger, deadline = self._ledger, time.monotonic() + _WATCH_SECONDS
        members = [uid for proposal in proposals.values() for uid in proposal.victim_uids if ledger.gangs.of(uid)]
        while (pod.gang and not ledger.gangs.of(pod.uid)) or any(map(ledger.is_being_bound, members)):
            if time.monotonic() >= deadline:
                return
            await asyncio.sleep(0.005)

    async def _options(self, pod: Pod, info: PodInfo, proposals: Mapping[str, Proposal]) -> dict[str, _Option]:
        """The proposals with their gangs made whole, less those that would take only part of one."""
        ledger = self._ledger
        if waits_for_gang(info, ledger):
            return {}
        uids = (uid for proposal in proposals.values() for uid in proposal.victim_uids)
        any_gang = ledger.settings.preemption and any(map(ledger.gangs.of, uids))
        budgets = await self._preemptor.evictor.budgets() if any_gang else []
        trial = Trial(ledger, info, [*budgets, *companions(pod["spec"], info.namespace)])
        is_gang = cache(ledger.gangs.size)
        found = {node: _completed(node, proposal, ledger, trial, is_gang) for node, proposal in proposals.items()}
        options = {node: option for node, option in found.items() if option}
        if found and not options:
            await self._preemptor.evictor.tell_gang_stays(info)
        return options

    def _worth_trying(self, options: Mapping[str, _Option], fits: Callable[[str], bool]) -> Iterator[str]:
        """The least harmful first, and only a few of those that take calls to the API server."""
        costly = 0
        for node in sorted(options, key=lambda node: options[node].rank):
            if (not options[node].gangs or costly < _GANGS_TRIED) and fits(node):
                costly += bool(options[node].gangs)
                yield node

    async def _evict_gangs(self, pod: PodInfo, option: _Option, claim: Callable[[], bool]) -> bool:
        """Claims the room and evicts the option's gangs, if it can, before kube-scheduler deletes any member."""
        if not option.gangs:
            return claim()
        if self._completing:
            return False
        # One that takes longer goes on, and kube-scheduler asks again when its pods end.
        task = self._completing = asyncio.create_task(self._complete(pod, option.gangs, claim))
        await asyncio.wait([task], timeout=_GANG_SECONDS)
        return task.done() and task.result()

    async def _complete(self, pod: PodInfo, gangs: list[Unit], claim: Callable[[], bool]) -> bool:
        preemptor, members = self._preemptor, [pod for unit in gangs for pod in unit.pods]
        try:
            if await preemptor.refusals(members, await preemptor.evictor.budgets()):
                await preemptor.evictor.tell_gang_stays(pod)
                return False
            if not (await preemptor.evictor.still_waits(pod) and are_whole(members, self._ledger) and claim()):
                return False
            for unit in gangs:
                if not await preemptor.whole.evict(unit.pods, pod):
                    return False
            return True
        except KubeError as error:
            log.warning("could not evict a gang for %s: %s", pod.key, error)
            return False
        finally:
            self._completing = None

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

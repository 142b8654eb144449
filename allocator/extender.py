"""kube-scheduler's extender protocol: turns each call's JSON into a question for the scheduler, and the answer back."""

import time
from collections.abc import Callable

from allocator.binding.binder import Binder
from allocator.binding.leadership import Leadership
from allocator.gangs.scheduler import GangScheduler
from allocator.preemption.preemptor import Preemptor
from allocator.preemption.proposals import Proposal, ProposalReview
from allocator.query.view import LedgerView
from allocator.scheduling.nomination import Nominator
from allocator.scheduling.placer import Placer
from allocator.scheduling.scheduler import FilterResult, NotNow, Scheduler
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.ledger import Ledger
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube

_LEADERSHIP_WAIT_SECONDS = 10.0


class Extender:
    """One method for each verb. Those that reserve or bind are answered only by the leader."""

    def __init__(
        self,
        kube: Kube,
        ledger: Ledger,
        placer: Placer,
        leadership: Leadership,
        binder: Binder,
        waiting: UnschedulablePods,
        preemptor: Preemptor,
        view: LedgerView | None = None,
        gangs: GangScheduler | None = None,
    ) -> None:
        self._gangs = gangs or GangScheduler(kube, ledger, placer, leadership, binder, waiting)
        classes = (view or LedgerView(ledger, placer)).device_class_of
        self._leadership = leadership
        self._scheduler = Scheduler(kube, ledger, placer, leadership, binder, waiting, preemptor.consider, classes)
        self.nominator = Nominator(kube, ledger, self._scheduler.lookahead, waiting, lambda: bool(leadership.term))
        self._proposals = ProposalReview(ledger, preemptor, waiting, self._scheduler.rejections)
        # Called with each pod that is ours to place, with no await before its room is looked for.
        self.before_filter: list[Callable[[Pod], None]] = []

    async def filter(self, args: Json) -> Json:
        pod, nodes = args["Pod"], args["NodeNames"]
        self._gangs.last_call = time.monotonic()
        uid, trial = pod["metadata"]["uid"], self.nominator.is_trial(pod, nodes)
        if self._scheduler.is_interested(pod):
            term = await self._term()
            for listener in self.before_filter:
                listener(pod)
            if trial and not self._scheduler.accepts(pod, nodes[0], planned=self.nominator.is_ours(uid)):
                # With no reason given, and nothing remembered: kube-scheduler now offers all the nodes.
                return {"NodeNames": []}
            result = await self._gangs.filter(pod, nodes, term, self._scheduler.has_preferences)
            result = result or self._scheduler.filter(pod, nodes, term)
        else:
            result = self._scheduler.filter_other_devices(pod, nodes)
        await self.nominator.advance(uid, trial=trial)
        return _filter_reply(result)

    async def prioritize(self, args: Json) -> list[Json]:
        scores = self._scheduler.score(args["Pod"], args["NodeNames"])
        return [{"Host": node, "Score": score} for node, score in scores.items()]

    async def bind(self, args: Json) -> Json:
        term = await self._term()
        if not await self._gangs.bind(args["PodUID"], args["Node"], term):
            await self._scheduler.bind(args["PodNamespace"], args["PodName"], args["PodUID"], args["Node"], term)
        return {}

    async def preempt(self, args: Json) -> Json:
        await self._term()
        offered = args["NodeNameToMetaVictims"] or {}
        proposals = {
            node: Proposal([victim["UID"] for victim in each["Pods"] or ()], each["NumPDBViolations"])
            for node, each in offered.items()
        }
        nodes = await self._proposals.accepted_nodes(args["Pod"], proposals)
        return {"NodeNameToMetaVictims": {node: offered[node] for node in nodes}}

    def forget_stale(self, now: float) -> None:
        self._scheduler.forget_stale(now)

    async def _term(self) -> str:
        term = self._leadership.term or await self._leadership.wait_for_term(_LEADERSHIP_WAIT_SECONDS)
        if term is None:
            raise NotNow("this gpuslice replica is taking over, or cannot confirm that it leads")
        return term


def _filter_reply(result: FilterResult) -> Json:
    if result.rejected is None:
        return {"NodeNames": result.feasible}
    # Unresolvable, or kube-scheduler would try its own evictions there, which cannot see cards.
    return {"NodeNames": result.feasible, "FailedAndUnresolvableNodes": result.rejected}

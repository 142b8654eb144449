"""Places a pod on a node and its cards, in kube-scheduler's own steps: filter, score and bind."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from allocator import metrics
from allocator.binding.binder import Binder, BindRefused
from allocator.binding.leadership import Leadership
from allocator.scheduling.lookahead import Lookahead, still_fits
from allocator.scheduling.other_devices import nodes_lacking_devices, other_resources
from allocator.scheduling.over_quota import quota_verdict
from allocator.scheduling.placer import Placement, Placer
from allocator.scheduling.rejections import Rejections, shared_set, uncovered_reason
from allocator.scheduling.uncharged import has_lost_quota, why_uncovered
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.demand import managed_names
from allocator.state.info import NodeInfo, PodInfo, unbound_pod_info
from allocator.state.ledger import Ledger
from allocator.state.predicates import claims_volumes, has_preferences, untolerated
from allocator.state.reservation import Reservation, Stage
from gpuslice.core.dra import has_claims
from gpuslice.core.errors import GpusliceError
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import pod_path

log = logging.getLogger(__name__)

# Bind normally follows filter within milliseconds. One that comes after this chooses its cards afresh.
HOLD_SECONDS = 10.0
# kube-scheduler may first wait this long for a volume, which it then pins to the node.
PROVISIONING_HOLD_SECONDS = 600.0
_TOP_SCORE = 10
_LONGEST_RETRY_SECONDS = 300.0


class NotNow(GpusliceError):
    """There is no answer yet. kube-scheduler shows the message and tries the pod again in a second."""


class FilterResult(NamedTuple):
    feasible: list[str]
    # The reason for each node that is ruled out. None where nothing needs explaining.
    rejected: dict[str, str] | None = None


class _CycleState(NamedTuple):
    """What filter leaves for bind, whose call names the pod and no more."""

    pod: Pod
    info: PodInfo
    term: str
    expires: float


class Scheduler:
    """`post_filter` hears of each pod that fits no node. `device_class_of` names the DeviceClass of a resource."""

    def __init__(
        self,
        kube: Kube,
        ledger: Ledger,
        placer: Placer,
        leadership: Leadership,
        binder: Binder,
        unschedulable: UnschedulablePods,
        post_filter: Callable[[Pod, PodInfo, frozenset[str]], None],
        device_class_of: Callable[[str], str | None],
    ) -> None:
        self._kube = kube
        self._ledger = ledger
        self._placer = placer
        self._leadership = leadership
        self._binder = binder
        self._unschedulable = unschedulable
        self._post_filter = post_filter
        self._device_class_of = device_class_of
        self.rejections = Rejections(ledger, placer)
        self.lookahead = Lookahead(ledger, placer)
        self._cycles: dict[str, _CycleState] = {}
        self._soft_tainted: tuple[int, dict[str, NodeInfo]] = (-1, {})

    def is_interested(self, pod: Pod) -> bool:
        """Whether the pod is ours to place. kube-scheduler binds any other, which needs only `filter_other_devices`."""
        return bool(managed_names(pod["spec"], self._ledger.settings))

    def filter(self, pod: Pod, nodes: list[str], term: str) -> FilterResult:
        """Narrows the nodes that kube-scheduler has passed, as a rule to the best one, and reserves cards there."""
        # 1. Drop the nodes that lack another device which the pod needs.
        nodes, lacking = self.filter_other_devices(pod, nodes)
        if lacking and not nodes:
            return _refusal(lacking)
        # 2. Read the request, and check that its charge covers it.
        info, problems = unbound_pod_info(pod, self._ledger.settings)
        if problems:
            return _refusal(dict.fromkeys(nodes, f"node(s) cannot serve this request: {problems[0]}"))
        claim = self._take_back_hold(info)
        if uncovered := why_uncovered(info, self._ledger):
            self._unschedulable.add(info, shared_set(frozenset(nodes)), for_quota=True)
            # Backs off, since a pod can outstay its grace period by a moment or for good.
            self._unschedulable.retry_in(info, min(max(1, time.time() - info.created), _LONGEST_RETRY_SECONDS))
            return _refusal(dict.fromkeys(nodes, self.rejections.steady.word(pod, uncovered_reason(uncovered))))
        # 3. Repeat the last refusal if it was of these very nodes, and nothing has changed since.
        if claim is None and info.uid in self._unschedulable.waiters:
            candidates = shared_set(frozenset(nodes))
            if self.rejections.standing(info.demand, candidates, self._ledger.quota_uses(info)) is not None:
                return self._reject(pod, info, candidates)
        # 4. Choose and reserve, or refuse the pod with a reason for each node.
        if not (feasible := self._choose(pod["spec"], info, nodes, claim)):
            return self._reject(pod, info, shared_set(frozenset(nodes)))
        # 5. Remember the pod for bind.
        self._unschedulable.remove(info.uid)
        self._cycles[info.uid] = _CycleState(pod, info, term, time.monotonic() + HOLD_SECONDS)
        metrics.FILTERED.labels("fits").inc()
        return FilterResult(feasible)

    def accepts(self, pod: Pod, node: str, *, planned: bool) -> bool:
        """Whether `filter` should be asked about the pod's nominated node alone. This changes nothing.

        A node that we `planned` is taken only with the planned cards, which were chosen in view of the whole cluster.
        """
        info, problems = unbound_pod_info(pod, self._ledger.settings)
        if problems or why_uncovered(info, self._ledger) or self.filter_other_devices(pod, [node]).rejected:
            return False
        if info.gang:
            return self.lookahead.booked(info) == node
        if (own := self._ledger.reservations.get(info.uid)) and own.stage is Stage.BOOKED:
            return own.pod.node == node and self._as_booked(info, own) is not None
        snapshot = self._ledger.open_to(info)
        if planned:
            return (place := self.lookahead.planned(info, snapshot)) is not None and place.node == node
        return self._placer.best(snapshot.within_quota(info), [node], snapshot) is not None

    def filter_other_devices(self, pod: Pod, nodes: list[str]) -> FilterResult:
        """Drops the nodes where the pod would lack a DRA device. kube-scheduler asks this of pods with no GPU too."""
        spec = pod["spec"]
        if not (lacking := nodes_lacking_devices(spec, nodes, self._ledger)):
            return FilterResult(nodes)
        feasible = [node for node in nodes if node not in lacking]
        explained = has_claims(spec) or any(map(self._device_class_of, other_resources(spec, self._ledger)))
        if not feasible and not explained:
            # After a refusal nothing would wake the pod.
            raise NotNow("kube-scheduler has seen a node's devices, or a DeviceClass, that gpuslice has yet to see")
        return FilterResult(feasible, lacking)

    def score(self, pod: Pod, nodes: list[str]) -> dict[str, int]:
        """Scores the nodes that fit from 0 to 10, for a pod whose preferences kube-scheduler weighs against ours."""
        info, _ = unbound_pod_info(pod, self._ledger.settings)
        # A gang's member is scored while it has room booked.
        snapshot = self._ledger.snapshot(info.uid)
        placements = self._placer.fitting(snapshot.within_quota(info), nodes, snapshot) if info.demand.request else []
        costs = sorted({placement.cost for placement in placements})
        # By rank, and the best alone gets the top score: costs can differ by too little to show on a scale of ten.
        scores = {cost: (_TOP_SCORE - 1) * (len(costs) - rank) // len(costs) for rank, cost in enumerate(costs)}
        scores.update(dict.fromkeys(costs[:1], _TOP_SCORE))
        rooms = self._ledger.rooms
        return {p.node: 0 if rooms[p.node].busy else scores[p.cost] for p in placements}

    async def bind(self, namespace: str, name: str, uid: str, node: str, term: str) -> None:
        """Binds the pod to the node, with the record of its cards."""
        # 1. Recall the pod from filter, or fetch it again.
        cycle = self._cycles.pop(uid, None)
        if cycle is not None and cycle.term == term:
            pod, info = cycle.pod, cycle.info
        else:
            pod, info = await self._fetch(namespace, name, uid, term)
        # 2. Use the cards that filter reserved if they still stand, or else choose again on this node.
        hold = self._ledger.reservations.get(uid)
        if hold is None or not self._still_stands(hold, node):
            self._take_back_hold(info)
            if uncovered := why_uncovered(info, self._ledger):
                raise BindRefused(uncovered)
            snapshot = self._ledger.open_to(info)
            if (placement := self._placer.best(snapshot.within_quota(info), [node], snapshot)) is None:
                raise BindRefused(f"{self._why_lost(info, node)}; this one will be tried again")
            hold = self._hold(info, placement, HOLD_SECONDS)
        # 3. Write the Binding.
        await self._binder.bind(pod, hold, term)
        metrics.PLACED.inc()
        log.info("placed a pod", extra={"pod": info.key, "node": node, "cards": hold.pod.grants})

    def forget_stale(self, now: float) -> None:
        """Forgets the pods that passed filter and never came to bind."""
        self._cycles = {uid: cycle for uid, cycle in self._cycles.items() if cycle.expires > now}

    async def _fetch(self, namespace: str, name: str, uid: str, term: str) -> tuple[Pod, PodInfo]:
        pod: Pod = await self._kube.get(pod_path(namespace, name))
        await self._leadership.refresh()
        info, problems = unbound_pod_info(pod, self._ledger.settings)
        if info.uid != uid or problems or self._leadership.term != term:
            raise BindRefused("the pod or the leader changed after the node was chosen")
        return pod, info

    def _still_stands(self, hold: Reservation, node: str) -> bool:
        is_here = hold.stage is Stage.HELD and hold.pod.node == node
        return is_here and not self._ledger.is_outdated(hold) and not has_lost_quota(hold, self._ledger)

    def _why_lost(self, info: PodInfo, node: str) -> str:
        rooms = self._placer.rooms_seen_by(info.demand, [node]).values()
        verdict = quota_verdict(info.demand, self._ledger.quota_uses(info), rooms)
        return str(verdict.over) if verdict else f"another pod took the GPU room on {node} first"

    def _take_back_hold(self, info: PodInfo) -> Reservation | None:
        """Drops the pod's hold. Returns its claim or booking, which stays until the pod has somewhere to go."""
        if info.uid in self._ledger.bound or self._ledger.is_being_bound(info.uid):
            raise NotNow("an earlier Binding of this pod has landed, or may yet")
        reservation = self._ledger.reservations.get(info.uid)
        if reservation is not None and reservation.is_ahead:
            return reservation
        self._ledger.release(info.uid)
        return None

    def _choose(self, spec: Json, info: PodInfo, nodes: list[str], claim: Reservation | None) -> list[str]:
        """The best node, with cards reserved on it. Where kube-scheduler has preferences to weigh, all that fit."""
        snapshot, best = self._ledger.open_to(info), None
        demand = snapshot.within_quota(info)
        if claim is None and (demand.request is None or self.has_preferences(spec, nodes)):
            nodes = [placement.node for placement in self._placer.choices(demand, nodes, snapshot)]
            if len(nodes) != 1:
                return nodes
        if claim is not None and claim.pod.node in nodes:
            # Pods were evicted for this room, so it comes before a better fit elsewhere.
            best = self._as_booked(info, claim) or self._placer.best(demand, [claim.pod.node], snapshot)
        if (best := best or self.lookahead.choose(info, demand, nodes, snapshot)) is None:
            return []
        self._hold(info, best, PROVISIONING_HOLD_SECONDS if claims_volumes(spec) else HOLD_SECONDS)
        return [best.node]

    def _as_booked(self, info: PodInfo, booking: Reservation) -> Placement | None:
        """The very cards that are booked for a moved pod's replacement, if they still hold it."""
        node, request = booking.pod.node, info.demand.request
        if booking.stage is not Stage.BOOKED or booking.allocation is None or request is None:
            return None
        uuids = {name: [grant.uuid for grant in grants] for name, grants in booking.allocation.containers.items()}
        cards, snapshot = self._ledger.nodes[node].assignment(request, uuids), self._ledger.booked_room(info, node)
        demand = snapshot.within_quota(info)
        fits = cards is not None and still_fits(demand, snapshot.room_seen_by(demand, node), cards)
        return Placement(node, cards, 0) if cards and fits else None

    def _hold(self, info: PodInfo, placement: Placement, seconds: float) -> Reservation:
        self._ledger.release(info.uid)
        return self._ledger.reserve(info, placement.node, placement.assignment, Stage.HELD, time.monotonic() + seconds)

    def has_preferences(self, spec: Json, nodes: list[str]) -> bool:
        """Whether kube-scheduler has wishes of the pod's to weigh among these nodes."""
        version, tainted = self._soft_tainted
        if version != self._ledger.nodes_version:
            states = self._ledger.nodes.items()
            tainted = {n: s.info for n, s in states if any(t.effect == "PreferNoSchedule" for t in s.info.taints)}
            self._soft_tainted = (self._ledger.nodes_version, tainted)
        taints = {taint for node in tainted.keys() & nodes for taint in tainted[node].taints} if tainted else ()
        return has_preferences(spec) or any(untolerated(spec, taints, ("PreferNoSchedule",)))

    def _reject(self, pod: Pod, info: PodInfo, nodes: frozenset[str]) -> FilterResult:
        rejection = self.rejections.rejection(info.demand, nodes, self._ledger.quota_uses(info))
        reasons = self.rejections.told_to(pod, info, rejection)
        self._unschedulable.add(info, nodes, for_quota=rejection.for_quota)
        claim = self._ledger.reservations.get(info.uid)
        if claim is None:
            self._post_filter(pod, info, nodes)
        if claim is not None and claim.pod.node in nodes:
            reasons = {**reasons, claim.pod.node: "node(s) hold GPU room for this pod while others terminate"}
        return _refusal(reasons)


def _refusal(reasons: dict[str, str]) -> FilterResult:
    metrics.FILTERED.labels("waits").inc()
    return FilterResult([], reasons)

"""Where a pod would go now, by the allocator's own logic, with nothing reserved."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from allocator.preemption.planning import companions, may_preempt
from allocator.preemption.victims import Budget
from allocator.query.evictions import likely_plan
from allocator.query.host import Shortage, beyond_every_node, has_host_room, most_pods, shortages
from allocator.query.replicas_in_quota import count_alike, count_by_placing
from allocator.query.unweighed import not_considered
from allocator.scheduling.fit_errors import FitError, closest, fit_error
from allocator.scheduling.over_quota import accepted_sizes, quota_verdict
from allocator.scheduling.placer import STEPS_PER_DECISION, Placement, Placer, Unfinished
from allocator.scheduling.rejections import why_kept_out
from allocator.state.demand import PODS, Demand, demand_of
from allocator.state.fit import Effort, TooComplex, fit, fits
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.predicates import exclusions
from allocator.state.room import NodeRoom
from allocator.state.snapshot import Snapshot
from gpuslice.core import names
from gpuslice.core.cluster_view import NO_TURNOVER, PREEMPTION, Preview, PreviewCard, Turnover
from gpuslice.core.errors import counted, listed
from gpuslice.core.other_plugins import needed_resources
from gpuslice.core.pods import peak
from gpuslice.core.quantity import QuantityError
from gpuslice.core.quota import Granted, OverQuota, least_granted, most_granted, over_quota
from gpuslice.core.quota_scopes import PodScope, pod_scope
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.request.model import PodRequest

# A preview shares the event loop with real admissions.
_TRIAL_PLACEMENTS = 2000


def preview(
    ledger: Ledger,
    placer: Placer,
    spec: Json,
    request: PodRequest,
    replicas: int,
    priority_class: Json,
    turnover: Turnover = NO_TURNOVER,
    budgets: Sequence[Budget] = (),
    namespace: str = "",
) -> Preview:
    # A DaemonSet is previewed once for each of its nodes.
    named = ledger.nodes.get(str(spec.get("nodeName") or ""))
    states = [named] if named and named.info.cards else ledger.nodes.values()
    gpu_nodes = [node.info for node in states if node.info.cards or node.info.problem]
    excluded = exclusions(spec, gpu_nodes)
    allowed = [name for name, reason in excluded.items() if not reason]
    pod = previewed_pod(ledger, spec, request, priority_class, namespace)
    demand, priority = pod.demand, spec.get("priority", priority_class.get("value", 0))
    # A pod frees quota wherever it ends.
    snapshot = after_turnover(turnover, ledger, ledger.nodes if namespace in ledger.quotas.caps else allowed)
    rooms = placer.rooms_seen_by(demand, allowed, snapshot)
    roomy = [name for name in allowed if has_host_room(demand, name, snapshot)]
    unknown = not_considered(spec, ledger, [ledger.nodes[name].info for name in allowed])
    try:
        placement = placer.best(snapshot.within_quota(pod), roomy, snapshot)
        # Only a pod that fits is kept out by saved room. Any other may preempt as if there were none.
        is_own = not ledger.saved.pods.keys().isdisjoint(turnover.waiting)
        if saved := ledger.saved_from(pod) if placement and not is_own else []:
            snapshot = ledger.open_to(pod, snapshot)
            rooms = placer.rooms_seen_by(demand, allowed, snapshot)
            if (placement := placer.best(snapshot.within_quota(pod), roomy, snapshot)) is None:
                return Preview(None, {}, why_kept_out(saved), 0, False, None, unknown)
    except Unfinished:
        return Preview(None, {}, "its many containers take too long to fit in a preview", 0, True, None, unknown)

    trial = snapshot.fork(rooms)
    policy = spec.get("preemptionPolicy") or priority_class.get("preemptionPolicy")
    if placement is None:
        reason, over = why_unplaced(ledger, pod, trial, excluded)
        evicting, elsewhere = None, False
        if isinstance(priority, int) and policy != "Never":
            plan = likely_plan(ledger, placer, trial, pod, allowed, [*budgets, *companions(spec, None)])
            evicting = (plan.node, tuple(victim.key for victim in plan.victims)) if plan and plan.victims else None
            elsewhere = plan is not None and any(victim.node != plan.node for victim in plan.victims)
        return Preview(None, {}, reason, 0, False, evicting, unknown, over, elsewhere)

    replaced = [ledger.bound.get(uid) for uid in turnover.replaced]
    fitting, at_least, reason, over = count_replicas(placer, pod, trial, allowed, replicas, replaced)
    if reason and not over and isinstance(priority, int) and may_preempt(priority, policy, ledger):
        unknown += (PREEMPTION,)
    if reason and saved:
        reason += ", not counting what is saved for a longer wait"
    cards = _cards(ledger, request, placement, rooms[placement.node])
    return Preview(placement.node, cards, reason, fitting, at_least, None, unknown, over)


def previewed_pod(ledger: Ledger, spec: Json, request: PodRequest, priority_class: Json, namespace: str) -> PodInfo:
    priority = spec.get("priority", priority_class.get("value", 0))
    demand, scope = admitted_demand(spec, request, ledger), scope_in_class(spec, priority_class)
    return PodInfo("", namespace, "", "", demand, priority=priority if isinstance(priority, int) else 0, scope=scope)


def why_unplaced(
    ledger: Ledger, pod: PodInfo, snapshot: Snapshot, excluded: Mapping[str, str]
) -> tuple[str, OverQuota | None]:
    """Why a pod fits none of the nodes, and the cap if one is the cause. `snapshot` has the rooms that it sees."""
    allowed = [name for name, reason in excluded.items() if not reason]
    if (over := _over_quota(pod, snapshot, allowed)) or not allowed:
        return str(over or _describe_exclusions(excluded)), over
    return _describe(pod.demand, snapshot, {name: name for name in allowed}), None


def scope_in_class(spec: Json, priority_class: Json) -> PodScope:
    """With the default priority class, which the API server gives to a pod that names none."""
    scope = pod_scope(spec)
    return scope._replace(priority_class=scope.priority_class or mapping(priority_class, "metadata").get("name", ""))


def after_turnover(turnover: Turnover, ledger: Ledger, nodes: Iterable[str]) -> Snapshot:
    """The cluster without the pods that go in any case. Terminating ones are looked for on these nodes."""
    snapshot = ledger.snapshot()
    ending = (pod for name in nodes if turnover.eventually for pod in ledger.nodes[name].terminating_gpu_pods())
    for pod in (*filter(None, map(ledger.bound.get, turnover.gone)), *ending):
        snapshot.remove_pods(pod.node, [pod])
    return snapshot


def _over_quota(pod: PodInfo, snapshot: Snapshot, nodes: list[str]) -> OverQuota | None:
    """The cap that keeps a pod waiting which fits none of the nodes."""
    if not (uses := snapshot.quota_uses(pod)):
        return None
    # filter hears only of the nodes that kube-scheduler has passed.
    passed = [node for node in nodes if has_host_room(pod.demand, node, snapshot)] or nodes
    verdict = quota_verdict(pod.demand, uses, set(snapshot.rooms_seen_by(pod.demand, passed)))
    return verdict.over if verdict else None


class Count(NamedTuple):
    fitting: int
    at_least: bool = False
    # Why the next replica would wait.
    reason: str = ""
    over_quota: OverQuota | None = None


def count_replicas(
    placer: Placer,
    pod: PodInfo,
    snapshot: Snapshot,
    nodes: list[str],
    wanted: int,
    replaced: Sequence[PodInfo | None],
) -> Count:
    """How many replicas have both room and quota, given that the first does."""
    demand, full = pod.demand, snapshot.fork()
    fitting, at_least, filled = _fill(demand, full, nodes, wanted, replaced)
    if wanted > 1 and demand.request and (uses := snapshot.quota_uses(pod)):
        sizes = accepted_sizes(demand.request, {snapshot.room(node) for node in nodes})
        least, most = least_granted(demand.request, sizes), most_granted(demand.request, sizes)
        # One more than has room is tried, because the allocator names the quota where both are short.
        tried = min(wanted, fitting + (not at_least))
        if least == most:
            if (allowed := count_alike(pod, least, snapshot, tried, replaced)) < tried:
                over = over_quota(snapshot.quota_uses(pod), least)
                return Count(allowed, False, str(over), over)
        elif over_quota(uses, Granted().plus(most, tried)):
            fitting, at_least = count_by_placing(pod, placer, snapshot, nodes, wanted, replaced)
            if fitting < wanted and not at_least and (over := _over_quota(pod, snapshot, nodes)):
                return Count(fitting, False, str(over), over)
            full, filled = snapshot, {node: node for node in nodes}
    reason = _describe(demand, full, filled) if fitting < wanted and not at_least else ""
    return Count(fitting, at_least, reason)


def admitted_demand(spec: Json, request: PodRequest, ledger: Ledger) -> Demand:
    """A template's demand, with the resources that the webhook will add to its pods to call the device plugin."""
    try:
        demand = demand_of(spec, request, ledger.settings)
    except QuantityError:
        demand = Demand(request)
    own = {names.SLOT: 1} if ledger.settings.uses_own_plugin else {}
    added = [(c.phase, own | needed_resources(c.share, ledger.settings)) for c in request.containers]
    resources = dict(demand.resources) | {name: peak((p, each[name]) for p, each in added) for name in added[0][1]}
    return replace(demand, resources=tuple(sorted(resources.items())))


def _cards(
    ledger: Ledger, request: PodRequest, placement: Placement, node: NodeRoom
) -> dict[str, tuple[PreviewCard, ...]]:
    info, room = ledger.nodes[placement.node].info.cards, node.cards
    return {
        container.name: tuple(
            PreviewCard(
                info[p].uuid,
                info[p].index,
                info[p].model,
                container.share.memory_on(room[p].size_mib, room[p].mig),
                room[p].free_mib,
            )
            for p in chosen
        )
        for container, chosen in zip(request.containers, placement.assignment, strict=True)
    }


def _fill(
    demand: Demand, snapshot: Snapshot, nodes: list[str], wanted: int, replaced: Sequence[PodInfo | None]
) -> tuple[int, bool, dict[str, str]]:
    """How many fit, whether counting was cut short, and for each node the one that was filled in its stead.

    One of `replaced` leaves for each replica that is placed.
    """
    if wanted <= 1:
        return wanted, False, {}
    fitting, trials, effort = 0, 0, Effort()
    # Equal rooms fill alike, so one node stands for them all, unless a pod is going to leave it.
    changing = {pod.node for pod in replaced if pod}
    examples: dict[object, str] = {}
    filled: dict[str, str] = {}
    for node in nodes:
        kind = node if node in changing else (snapshot.room(node), most_pods(demand, node, snapshot, wanted))
        filled[node] = examples.setdefault(kind, node)
    alike = Counter(filled.values())

    def with_new_room() -> Iterator[str]:
        yield from alike
        for position, pod in enumerate(replaced):
            if position >= fitting:
                return
            if pod and pod.node in alike:
                snapshot.remove_pods(pod.node, [pod])
                yield pod.node

    for node in with_new_room():
        try:
            while has_host_room(demand, node, snapshot) and (cards := fit(demand, snapshot.room(node), effort=effort)):
                snapshot.add_pod(demand, node, cards)
                fitting, trials = fitting + alike[node], trials + 1
                if fitting >= wanted:
                    return wanted, False, {}
                if trials > _TRIAL_PLACEMENTS or effort.steps > STEPS_PER_DECISION:
                    raise TooComplex
        except TooComplex:
            return max(1, fitting), True, {}
    return fitting, False, filled


def _describe(demand: Demand, snapshot: Snapshot, nodes: Mapping[str, str]) -> str:
    """Why the pod fits none of the nodes, each of which maps to the node that stands for it in the snapshot."""
    if short := beyond_every_node(demand, [*map(snapshot.node, nodes)]):
        if not short.allocatable:
            return f"needs {short.need}, which no GPU node that it may use offers"
        most = f"{short.allocatable}{short.unit}"
        return f"{_needs(short)}, and no GPU node that it may use has more than {most} in all"

    effort = Effort()

    @cache
    def on_cards(room: NodeRoom) -> FitError | None:
        return None if fits(demand, room, effort) else fit_error(demand, room)

    def why(node: str) -> FitError:
        if found := on_cards(snapshot.room(node)):
            return found
        if (short := next(shortages(demand, snapshot.node(node), snapshot), None)) is None:
            return fit_error(demand, snapshot.room(node))
        if short.resource == PODS:
            return FitError("a node with GPU room has as many pods as its kubelet allows")
        return FitError.of(f"{_needs(short)}, most free beside GPU room is ", short.free, short.unit)

    errors = {node: why(node) for node in dict.fromkeys(nodes.values()) if effort.steps <= STEPS_PER_DECISION}

    def located(error: FitError) -> str:
        """Names the nodes of an error that no lack of room explains, since they are what must change."""
        if error.for_want_of_room:
            return str(error)
        where = (node for node, example in nodes.items() if example in errors)
        return f"on {listed(sorted(n for n in where if errors[nodes[n]].wording == error.wording), 3)}, {error}"

    return "; ".join(map(located, list(closest(errors.values()).values())[:2]))


def _needs(short: Shortage) -> str:
    return f"needs {short.needed}m CPU" if short.resource == "cpu" else f"needs {short.need}"


def _describe_exclusions(excluded: Mapping[str, str]) -> str:
    if not excluded:
        return "no node offers a GPU yet"
    reasons = Counter(excluded.values()).most_common(3)
    return "; ".join(f"{counted(nodes, 'GPU node')}: {reason}" for reason, nodes in reasons)

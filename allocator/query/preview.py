"""Where a pod would go now, by the allocator's own logic, with nothing reserved."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from allocator.preemption.planning import companions, may_preempt, plans
from allocator.scheduling.fit_errors import FitError, closest, fit_error, host_shortage
from allocator.scheduling.placer import STEPS_PER_DECISION, Placement, Placer, Unfinished
from allocator.state.demand import Demand, demand_of
from allocator.state.fit import Effort, TooComplex, fit, fits
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.predicates import REQUIRED, claims_volumes, has_preferences, why_excluded
from allocator.state.room import NodeRoom
from allocator.state.snapshot import Snapshot
from gpuslice.core import names
from gpuslice.core.cluster_view import NO_TURNOVER, Preview, PreviewCard, Turnover
from gpuslice.core.dra import has_claims
from gpuslice.core.errors import counted
from gpuslice.core.other_plugins import needed_resources
from gpuslice.core.pods import peak
from gpuslice.core.quantity import QuantityError
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.request.model import PodRequest

# A preview shares the event loop with real admissions.
_TRIAL_PLACEMENTS = 2000
_PREEMPTION_SECONDS = 0.05


def preview(
    ledger: Ledger,
    placer: Placer,
    spec: Json,
    request: PodRequest,
    replicas: int,
    priority_class: Json,
    turnover: Turnover = NO_TURNOVER,
) -> Preview:
    gpu_nodes = [node.info for node in ledger.nodes.values() if node.info.cards or node.info.problem]
    excluded = {info.name: why_excluded(spec, info) for info in gpu_nodes}
    allowed = [name for name, reason in excluded.items() if not reason]
    demand = _as_admitted(spec, request, ledger)
    snapshot = ledger.snapshot()
    for pod in filter(None, map(ledger.bound.get, turnover.gone)):
        snapshot.remove_pods(pod.node, [pod])
    rooms = placer.rooms_seen_by(demand, allowed, snapshot)
    roomy = [name for name, room in rooms.items() if room.has_host_room(demand)]
    unknown = _not_considered(spec)
    try:
        placement = placer.best(demand, roomy, snapshot)
    except Unfinished:
        return Preview(None, {}, "its many containers take too long to fit in a preview", 0, True, None, unknown)

    if placement is None:
        reason = _describe(demand, rooms.values()) if rooms else _describe_exclusions(excluded)
        priority = spec.get("priority", priority_class.get("value", 0))
        policy = spec.get("preemptionPolicy") or priority_class.get("preemptionPolicy")
        evicting = None
        if isinstance(priority, int) and may_preempt(priority, policy, ledger):
            evicting = _preemption(ledger, placer, PodInfo("", "", "", "", demand, priority=priority), spec, roomy)
        return Preview(None, {}, reason, 0, False, evicting, unknown)

    replaced = [ledger.bound.get(uid) for uid in turnover.replaced]
    fitting, at_least, full = _count_replicas(demand, snapshot.fork(rooms), allowed, replicas, replaced)
    reason = _describe(demand, full) if fitting < replicas and not at_least else ""
    cards = _cards(ledger, request, placement, rooms[placement.node])
    return Preview(placement.node, cards, reason, fitting, at_least, None, unknown)


def _as_admitted(spec: Json, request: PodRequest, ledger: Ledger) -> Demand:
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


def _count_replicas(
    demand: Demand, snapshot: Snapshot, nodes: list[str], wanted: int, replaced: Sequence[PodInfo | None]
) -> tuple[int, bool, list[NodeRoom]]:
    """How many fit, whether counting was cut short, and the rooms once they are full.

    One of `replaced` leaves for each replica that is placed.
    """
    if wanted <= 1:
        return wanted, False, []
    fitting, trials, effort = 0, 0, Effort()
    # Equal rooms fill alike, so one node stands for them all, unless a pod is going to leave it.
    changing = {pod.node for pod in replaced if pod}
    examples: dict[object, str] = {}
    alike = Counter(examples.setdefault(node if node in changing else snapshot.room(node), node) for node in nodes)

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
            while (room := snapshot.room(node)).has_host_room(demand) and (cards := fit(demand, room, effort=effort)):
                snapshot.add_pod(demand, node, cards)
                fitting, trials = fitting + alike[node], trials + 1
                if fitting >= wanted:
                    return wanted, False, []
                if trials > _TRIAL_PLACEMENTS or effort.steps > STEPS_PER_DECISION:
                    raise TooComplex
        except TooComplex:
            return max(1, fitting), True, []
    return fitting, False, [snapshot.room(node) for node in alike]


def _describe(demand: Demand, rooms: Iterable[NodeRoom]) -> str:
    effort = Effort()

    def why(room: NodeRoom) -> FitError:
        if (short := host_shortage(demand, room)) is None or not fits(demand, room, effort):
            return fit_error(demand, room)
        needs = f"needs {short.needed}{short.unit} {'CPU' if short.resource == 'CPU' else f'of {short.resource}'}"
        return FitError.of(f"{needs}, most free beside GPU room is ", short.free, short.unit)

    found = (why(room) for room in set(rooms) if effort.steps <= STEPS_PER_DECISION)
    return "; ".join(str(each) for each in list(closest(found).values())[:2])


def _describe_exclusions(excluded: Mapping[str, str]) -> str:
    if not excluded:
        return "no node offers a GPU yet"
    reasons = Counter(excluded.values()).most_common(3)
    return "; ".join(f"{counted(nodes, 'GPU node')}: {reason}" for reason, nodes in reasons)


def _preemption(
    ledger: Ledger, placer: Placer, pod: PodInfo, spec: Json, nodes: list[str]
) -> tuple[str, tuple[str, ...]] | None:
    deadline = time.monotonic() + _PREEMPTION_SECONDS
    found = []
    for plan in plans(ledger, placer, pod, nodes[:100], companions(spec, None)):
        if plan is not None:
            found.append(plan)
        if found and time.monotonic() > deadline:
            break
    best = min(found, key=lambda plan: plan.harm, default=None)
    return (best.node, tuple(victim.key for victim in best.victims)) if best and best.victims else None


def _not_considered(spec: Json) -> tuple[str, ...]:
    affinity = mapping(spec, "affinity")
    ports = (mapping(port) for container in sequence(spec, "containers") for port in sequence(container, "ports"))
    present = {
        "pod affinity": any(sequence(affinity, kind, REQUIRED) for kind in ("podAffinity", "podAntiAffinity")),
        "topology spread": bool(sequence(spec, "topologySpreadConstraints")),
        "scheduling preferences": has_preferences(spec),
        "volumes": claims_volumes(spec),
        "host ports": any(port.get("hostPort") for port in ports),
        "scheduling gates": bool(sequence(spec, "schedulingGates")),
        "resource claims": has_claims(spec),
    }
    return tuple(name for name, applies in present.items() if applies)

"""Whether a gang would be placed now, by the allocator's own planner, with nothing reserved."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from allocator.gangs.members import MemberNodes, why_too_intricate
from allocator.gangs.needs import left_unbound, need_of
from allocator.gangs.planning import GangPlan, Member, plan_gang, weakest
from allocator.preemption.budgets import Budget
from allocator.preemption.planning import companions
from allocator.query.evictions import likely_victims
from allocator.query.growth import at_max_nodes, growth_for_gang
from allocator.query.preview import admitted_demand, after_turnover, scope_in_class, why_unplaced
from allocator.query.unweighed import not_considered
from allocator.scheduling.placer import Placer
from allocator.scheduling.rejections import why_kept_out
from allocator.state.demand import Demand
from allocator.state.fit import fits
from allocator.state.gangs import GangState, Waiting
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.pool_shapes import expandable_pools
from allocator.state.predicates import exclusions
from allocator.state.snapshot import Snapshot
from gpuslice.core.cluster_view import NO_TURNOVER, PREEMPTION, Turnover
from gpuslice.core.gang import Gang
from gpuslice.core.gang_preview import GangPreview
from gpuslice.core.quota import OverQuota
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.request.model import PodRequest

_KEPT_APART = "the nodes with room are ruled out by the members' affinity to one another, spread or host ports"
# Members times nodes. On empty nodes only the count matters, so the policy need not choose.
_JUDGED_WHEN_EMPTY = 2048


def new_member(
    ledger: Ledger, gang: Gang, spec: Json, labels: Json, request: PodRequest | None, priority_class: Json
) -> Waiting:
    """The member that a pod spec or a template will give."""
    demand = admitted_demand(spec, request, ledger) if request else Demand(None)
    priority = spec.get("priority", priority_class.get("value", 0))
    priority, scope = priority if isinstance(priority, int) else 0, scope_in_class(spec, priority_class)
    # It is younger than every member that exists.
    pod = PodInfo("", gang.namespace, "", "", demand, priority=priority, created=math.inf, scope=scope, gang=gang)
    spec = {**spec, "preemptionPolicy": spec.get("preemptionPolicy") or priority_class.get("preemptionPolicy")}
    # Unlike a stored pod, a custom kind's template may hold anything here.
    spreads = map(mapping, sequence(spec, "topologySpreadConstraints"))
    spec["topologySpreadConstraints"] = [
        each for each in spreads if type(each.get("maxSkew")) is int and type(each.get("topologyKey")) is str
    ]
    return Waiting(pod, spec, labels, ours=request is not None)


def preview_gang(
    ledger: Ledger,
    placer: Placer,
    gang: Gang,
    size: int,
    new: Sequence[Waiting] = (),
    turnover: Turnover = NO_TURNOVER,
    succeeded: int = 0,
    budgets: Sequence[Budget] = (),
) -> GangPreview:
    """Plans the gang's waiting members with the `new` ones. Those among `turnover.gone` are left out."""
    # 1. Count the members as they will be once gates are lifted, and those with no GPU are bound.
    state, gone = ledger.gangs.states.get(gang) or GangState(gang), set(turnover.gone)
    running = {pod.uid: pod for pod in state.staying if pod.uid not in gone}
    unbound = {uid: each for uid, each in state.waiting.items() if uid not in gone}
    unbound |= {f"new-{position}": each for position, each in enumerate(new)}
    ours = {uid: each._replace(gated=False) if each.gated else each for uid, each in unbound.items() if each.ours}
    others = {uid: each.pod for uid, each in unbound.items() if not each.ours}
    need = need_of(GangState(gang, running | others, ours), size, owed=left_unbound(state) - gone, succeeded=succeeded)
    if not need.ready or not (need.together or need.missing):
        return GangPreview(len(running), len(running), need.missing, 0)
    missing, needed = need.missing, need.together or len(need.ready) + need.missing
    found = GangPreview(len(running) + len(others) + needed, len(running), missing, len(others))

    # 2. Plan them, as if their own reservations had not been made.
    waiting = need.ready + need.ready[-1:] * missing
    if too_much := why_too_intricate(waiting, {}, ledger):
        return replace(found, shortfall=too_much)
    members, free = MemberNodes(ledger).members(waiting, {}), after_turnover(turnover, ledger, ledger.nodes)
    for reservation in filter(None, map(ledger.reservations.get, state.waiting)):
        free.release(reservation.pod)
    plan, lowest = plan_gang(members, free, placer, needed), weakest(members)
    # Room that is saved for pods which go is given up with them.
    if saved := ledger.saved_from(lowest) if plan.fits and gone.isdisjoint(ledger.saved.pods) else []:
        plan = plan_gang(members, ledger.open_to(lowest, free), placer, needed)
    specs = {member.kind: (each.spec, member.nodes) for each, member in zip(waiting, members, strict=True)}
    unweighed = [*chain(*(not_considered(spec, ledger, [*map(free.node, nodes)]) for spec, nodes in specs.values()))]
    unweighed += ["room for its members with no GPU"] * bool(others)
    unweighed += ["scheduling gates"] * any(each.gated for each in unbound.values())
    found = replace(found, fitting=len(others) + len(plan.placed), not_considered=tuple(dict.fromkeys(unweighed)))
    if plan.stuck is None:
        return replace(found, nodes=Counter(each.node for each in plan.placed))

    # 3. Say why it does not fit, and what would change that.
    utmost = members, free
    if pools := expandable_pools(ledger.nodes, ledger.settings):
        room = ledger.open_to(lowest, free) if saved else free
        found = replace(found, growth=growth_for_gang(ledger, placer, pools, waiting, needed, room))
        if not found.fits_once_grown:
            utmost = at_max_nodes(ledger, pools, waiting, free)
    if saved:
        return replace(found, shortfall=why_kept_out(saved), is_kept_out=True)
    shortfall, over = _why_stuck(ledger, placer, plan.stuck, specs[plan.stuck.kind][0], plan.snapshot)
    found = replace(found, shortfall=shortfall, over_quota=over)
    if not found.fits_once_grown and not (alone := _plan_alone(ledger, placer, gang, needed, *utmost)).fits:
        return replace(found, most_ever=found.size - needed + len(alone.placed))

    # 4. See whom it could evict. Nobody is evicted for quota.
    if over or any(each.spec.get("preemptionPolicy") == "Never" for each in waiting):
        return found
    priority = min(pod.priority for pod in (lowest, *running.values()))
    beside = [budget for spec, _ in specs.values() for budget in companions(spec, gang.namespace)]
    victims = likely_victims(members[:needed], priority, ledger, placer, [*budgets, *beside])
    if victims is None:
        return replace(found, not_considered=(*found.not_considered, PREEMPTION))
    return replace(found, victims=tuple(victim.key for victim in victims))


def members_awaited(state: GangState, size: int, succeeded: int = 0) -> int:
    """How many members must still be created, ungated or bound by others before the gang is tried."""
    return need_of(state, size, owed=left_unbound(state), succeeded=succeeded).missing


def _why_stuck(
    ledger: Ledger, placer: Placer, stuck: Member, spec: Json, snapshot: Snapshot
) -> tuple[str, OverQuota | None]:
    demand, nodes = stuck.pod.demand, sorted(stuck.nodes)
    seen = snapshot.fork(placer.rooms_seen_by(demand, nodes, snapshot))
    if any(stuck.rules):
        within = seen.within_quota(stuck.pod)
        if any(seen.has_host_room(demand, node) and fits(within, seen.room(node)) for node in nodes):
            return _KEPT_APART, None
    gpu_nodes = [node.info for node in ledger.nodes.values() if node.info.cards or node.info.problem]
    return why_unplaced(ledger, stuck.pod, seen, exclusions(spec, gpu_nodes))


def _plan_alone(
    ledger: Ledger, placer: Placer, gang: Gang, needed: int, members: list[Member], snapshot: Snapshot
) -> GangPlan:
    """The plan with no other pod on the GPU nodes. Emptying one node for each member usually settles it."""
    usable = frozenset[str]().union(*{member.nodes for member in members})
    nodes = sorted((name for name, node in ledger.nodes.items() if node.info.cards), key=lambda n: n not in usable)
    trial, by_policy = snapshot.fork(), _JUDGED_WHEN_EMPTY // max(16, len(nodes))
    for batch in (nodes[:needed], nodes[needed:]):
        for node in batch:
            trial.remove_pods(node, [pod for pod in trial.tenants(node) if pod.gang != gang or pod.ends_at])
        if (plan := plan_gang(members, trial, placer, needed, by_policy)).fits or len(nodes) <= needed:
            break
    return plan

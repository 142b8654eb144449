"""Whether a gang would be placed now, by the allocator's own planner, with nothing reserved."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from allocator.gangs.peers import rules_among
from allocator.gangs.planning import GangPlan, Member, plan_gang
from allocator.query.preview import admitted_demand, after_turnover, scope_in_class, why_unplaced
from allocator.query.unweighed import not_considered
from allocator.scheduling.placer import Placer
from allocator.scheduling.rejections import why_kept_out
from allocator.state.demand import Demand
from allocator.state.fit import fits
from allocator.state.gangs import GangState, Waiting
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.predicates import exclusions
from allocator.state.snapshot import Snapshot
from gpuslice.core.cluster_view import NO_TURNOVER, Turnover
from gpuslice.core.gang import Gang
from gpuslice.core.gang_preview import GangPreview
from gpuslice.core.quota import OverQuota
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import PodRequest

_KEPT_APART = "the nodes with room are ruled out by the members' affinity to one another, or their host ports"


def new_member(
    ledger: Ledger, gang: Gang, spec: Json, labels: Json, request: PodRequest | None, priority_class: Json
) -> Waiting:
    """The member that a pod spec or a template will give."""
    demand = admitted_demand(spec, request, ledger) if request else Demand(None)
    priority = spec.get("priority", priority_class.get("value", 0))
    priority, scope = priority if isinstance(priority, int) else 0, scope_in_class(spec, priority_class)
    pod = PodInfo("", gang.namespace, "", "", demand, priority=priority, scope=scope, gang=gang)
    spec = {**spec, "preemptionPolicy": spec.get("preemptionPolicy") or priority_class.get("preemptionPolicy")}
    return Waiting(pod, spec, labels, ours=request is not None)


def preview_gang(
    ledger: Ledger,
    placer: Placer,
    gang: Gang,
    size: int,
    new: Sequence[Waiting] = (),
    turnover: Turnover = NO_TURNOVER,
) -> GangPreview:
    """Plans the gang's waiting members with the `new` ones. Those among `turnover.gone` are left out."""
    # 1. Count the members.
    state, gone = ledger.gangs.states.get(gang) or GangState(gang), set(turnover.gone)
    bound = len(running := [pod for pod in state.running if pod.uid not in gone])
    held_back = [each for each in state.waiting.values() if each.gated or not each.ours]
    unbound = [each for each in (*state.ready, *new, *held_back) if each.pod.uid not in gone]
    if any(pod.grants for pod in running):
        unbound = [each for each in unbound if each.ours and not each.gated]
        size = min(size, bound + len(unbound))
        size = size if size > bound + 1 else bound
    ours, missing = [each for each in unbound if each.ours], max(0, size - bound - len(unbound))
    others = min(len(unbound) - len(ours), max(0, size - bound))
    if not ours or (needed := size - bound - others) <= 0:
        return GangPreview(size, bound, missing, others)

    # 2. Plan them, as if their own reservations had not been made.
    ours += ours[-1:] * missing
    members, snapshot = _members(ledger, gang, ours), after_turnover(turnover, ledger, ledger.nodes)
    for reservation in filter(None, map(ledger.reservations.get, state.waiting)):
        snapshot.release(reservation.pod)
    plan, weakest = (
        plan_gang(members, snapshot, placer, needed),
        min((m.pod for m in members), key=lambda p: p.priority),
    )
    if saved := ledger.saved_from(weakest) if plan.fits else []:
        plan = plan_gang(members, ledger.open_to(weakest, snapshot), placer, needed)
    specs = {member.kind: (each.spec, member.nodes) for each, member in zip(ours, members, strict=True)}
    unweighed = (not_considered(spec, ledger, [*map(snapshot.node, nodes)]) for spec, nodes in specs.values())
    unknown = (*dict.fromkeys(chain(*unweighed)), *["room for its members with no GPU"] * bool(others))
    unknown += ("scheduling gates",) * any(each.gated for each in unbound)
    fitting = others + len(plan.placed)
    if plan.stuck is None:
        nodes = Counter(each.node for each in plan.placed)
        return GangPreview(size, bound, missing, fitting, nodes, not_considered=unknown)

    # 3. Say why it does not fit, and whether it ever could.
    if saved:
        return GangPreview(size, bound, missing, fitting, {}, why_kept_out(saved), not_considered=unknown)
    shortfall, over = _why_stuck(ledger, placer, plan.stuck, specs[plan.stuck.kind][0], plan.snapshot)
    alone = _plan_alone(ledger, placer, gang, members, needed, snapshot)
    most_ever = None if alone.fits else bound + others + len(alone.placed)
    return GangPreview(size, bound, missing, fitting, {}, shortfall, over, most_ever, (), unknown)


def _members(ledger: Ledger, gang: Gang, waiting: Sequence[Waiting]) -> list[Member]:
    gpu_nodes = [node.info for node in ledger.nodes.values() if node.info.cards]
    distinct = {id(each): each for each in waiting}
    rules = rules_among([(each.spec, each.labels) for each in distinct.values()], gang.namespace)
    allowed: dict[str, frozenset[str]] = {}
    members = {}
    for (key, each), own_rules in zip(distinct.items(), rules, strict=True):
        if (where := str([each.spec.get(name) for name in ("nodeSelector", "affinity", "tolerations")])) not in allowed:
            allowed[where] = frozenset(name for name, why in exclusions(each.spec, gpu_nodes).items() if not why)
        members[key] = Member(each.pod, allowed[where], own_rules)
    return [members[id(each)] for each in waiting]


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
    ledger: Ledger, placer: Placer, gang: Gang, members: list[Member], needed: int, snapshot: Snapshot
) -> GangPlan:
    """The plan with no other pod on the GPU nodes. Emptying one node for each member usually settles it."""
    usable = frozenset[str]().union(*{member.nodes for member in members})
    nodes = sorted((name for name, node in ledger.nodes.items() if node.info.cards), key=lambda n: n not in usable)
    trial = snapshot.fork()
    for batch in (nodes[:needed], nodes[needed:]):
        for node in batch:
            trial.remove_pods(node, [pod for pod in trial.tenants(node) if pod.gang != gang or pod.ends_at])
        if (plan := plan_gang(members, trial, placer, needed)).fits or len(nodes) <= needed:
            break
    return plan

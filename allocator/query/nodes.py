"""Says of each GPU node why a waiting pod is not on it, and what would change that."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import NamedTuple

from allocator.query.host import Shortage, has_host_room, shortages
from allocator.query.never_fits import uncharged
from allocator.scheduling.fit_errors import NO_USABLE_CARD, fit_error, is_kept_off_by_outside_use, without_charge
from allocator.scheduling.placer import Placer
from allocator.scheduling.rejections import ROOM_IS_SAVED
from allocator.state.demand import PODS, Demand, demand_of
from allocator.state.fit import fits
from allocator.state.info import CORDON, NodeInfo, PodInfo
from allocator.state.ledger import Ledger
from allocator.state.predicates import HARD_EFFECTS, is_selected, untolerated, why_excluded, why_tainted
from allocator.state.room import NodeRoom
from allocator.state.snapshot import Snapshot
from gpuslice.core import names
from gpuslice.core.errors import RUN_DOCTOR, counted, listed
from gpuslice.core.pods import requests_of
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import PodRequest

_OUTRANK = "Create the pod again with a higher priority than the pod that room is saved for, to use {nodes}."
_MOST_FIXES = 4
_MOST_SHORTAGES = 8
_STOP_OUTSIDE_USE = "Stop the processes that use GPU memory outside gpuslice on {nodes}; `nvidia-smi` lists them."
_REQUIRE_MIG = f"Create the pod again with {names.MIG}: require, to be charged for the instances of {{nodes}}."


class NodeVerdict(NamedTuple):
    name: str
    fits: bool
    reason: str


class _Obstacle(NamedTuple):
    reason: str
    # "{nodes}" stands for the nodes that it applies to.
    fix: str
    # Nothing but GPU room is in the way.
    is_room: bool = False
    # Each card that the pod may use is unhealthy or cordoned.
    is_out_of_use: bool = False
    shortage: Shortage | None = None


def nodes_saved_from(pod: PodInfo, ledger: Ledger) -> set[str]:
    """The nodes that would take the pod but for the room or quota that is saved for another."""
    if not ledger.saved_from(pod):
        return set()

    def taking(snapshot: Snapshot) -> set[str]:
        demand = snapshot.within_quota(pod)
        return {node for node in ledger.rooms if fits(demand, snapshot.room_seen_by(demand, node))}

    return taking(ledger.snapshot(pod.uid)) - taking(ledger.open_to(pod))


def judge_nodes(
    ledger: Ledger, spec: Json, request: PodRequest, only: str = "", saved: Collection[str] = ()
) -> tuple[list[NodeVerdict], list[str]]:
    """A verdict for each GPU node, or `only` that one, and what would let the pod onto the nodes that refuse it.

    `saved` is from `nodes_saved_from`.
    """
    demand = demand_of(spec, request, ledger.settings)
    gpu_nodes = {name: n.info for name, n in sorted(ledger.nodes.items()) if n.info.offer or n.info.problem}
    gpu_nodes = {name: info for name, info in gpu_nodes.items() if only in ("", name)}
    rooms = Placer(ledger).rooms_seen_by(demand, gpu_nodes)
    snapshot = ledger.snapshot().fork(rooms)
    overhead = requests_of({"overhead": spec.get("overhead")})
    on_cards = cache(lambda room: _on_cards(demand, room))
    verdicts, obstacles, allowed = [], {}, []
    for name, info in gpu_nodes.items():
        excluded, lacking = list(_exclusions(spec, info)), []
        if found := on_cards(rooms[name]):
            notes = _out_of_use(info, rooms[name]) if found.is_room or found.is_out_of_use else ""
            lacking.append(found._replace(reason=found.reason + notes))
        elif name in saved:
            lacking.append(found := _Obstacle(ROOM_IS_SAVED, _OUTRANK))
        lacking += (_on_host(short, overhead) for short in islice(shortages(demand, info, snapshot), _MOST_SHORTAGES))
        obstacles[name] = excluded + lacking
        reason = "; also: ".join(obstacle.reason for obstacle in obstacles[name])
        if not lacking:
            reason = f"{reason}; it has room" if excluded else "has room"
        elif not excluded and not found:
            reason = f"has GPU room, but {reason}"
        verdicts.append(NodeVerdict(name, not obstacles[name], reason))
        if lacking and not excluded:
            allowed.append(name)
    advice = _advise(demand, gpu_nodes, rooms, obstacles)
    if any(_fits_once_empty(demand, name, snapshot) for name in allowed):
        advice.append("Wait: it is placed as soon as room frees up.")
    return verdicts, advice


def _advise(
    demand: Demand, nodes: dict[str, NodeInfo], rooms: dict[str, NodeRoom], obstacles: dict[str, list[_Obstacle]]
) -> list[str]:
    """Fixes of which each is enough by itself."""

    def fixes_of(name: str, obstacle: _Obstacle) -> list[str]:
        return list(filter(None, (obstacle.fix, *_back_in_use(demand, nodes[name], rooms[name], obstacle))))

    sole = {name: each[0] for name, each in obstacles.items() if len(each) == 1}
    # Of the nodes that lack the same resource, only those with the most of it free are named.
    most_free = dict(sorted((o.shortage.resource, o.shortage.free) for o in sole.values() if o.shortage))
    fixes: dict[str, list[str]] = {}
    for name, obstacle in sole.items():
        if obstacle.shortage is None or obstacle.shortage.free == most_free[obstacle.shortage.resource]:
            for fix in fixes_of(name, obstacle):
                fixes.setdefault(fix, []).append(name)
    advice = [fix.replace("{nodes}", listed(where, 3)) for fix, where in fixes.items()][:_MOST_FIXES]
    if short_of_room := {rooms[name] for name, obstacle in sole.items() if obstacle.is_room}:
        advice.insert(0, _ask_for_less(demand, short_of_room))
    if advice or not obstacles or not all(obstacles.values()):
        return advice
    name = min(obstacles, key=lambda name: len(obstacles[name]))
    steps = (next(iter(fixes_of(name, each)), "") or _ask_for_less(demand, [rooms[name]]) for each in obstacles[name])
    return [f"Do all of this. {' '.join(steps).replace('{nodes}', name)}"]


def _fits_once_empty(demand: Demand, node: str, trial: Snapshot) -> bool:
    """Empties the node in `trial`, and says whether the pod then fits it."""
    trial.remove_pods(node, trial.tenants(node))
    return has_host_room(demand, node, trial) and fits(demand, trial.room(node))


def _out_of_use(node: NodeInfo, room: NodeRoom) -> str:
    """Names the cards that have memory which is not granted, and which the reason does not count as free."""
    notes = ""
    for card, left in zip(node.cards, room.cards, strict=True):
        if not left.usable:
            states = ["unhealthy"] * (not card.healthy) + ["cordoned"] * (card.uuid in node.cordoned)
            notes += f"; card {card.index} is {' and '.join(states)}"
        elif left.outside_mib:
            notes += f"; card {card.index} has {card.outside_mib} MiB in use outside gpuslice"
    return notes


def _back_in_use(demand: Demand, node: NodeInfo, room: NodeRoom, obstacle: _Obstacle) -> Iterator[str]:
    """Says how to bring back the cordoned and unhealthy cards that the pod lacks."""
    if demand.request is None or not (obstacle.is_room or obstacle.is_out_of_use):
        return
    accepts = demand.request.selector.accepts
    wanted = [card for card in node.cards if accepts(card.uuid, card.model, card.mig)]
    if obstacle.is_out_of_use and not all(card.healthy for card in wanted):
        yield "Repair the unhealthy cards of {nodes}; `gpuslice status` says what is wrong with them."
    if keys := node.cordoned_by(*wanted):
        lifted = (left._replace(usable=card.healthy) for card, left in zip(node.cards, room.cards, strict=True))
        if obstacle.is_out_of_use or fits(demand, replace(room, cards=tuple(lifted))):
            yield f"Take the cordoned cards of {{nodes}} out of the node annotation {' and '.join(keys)}."


def _exclusions(spec: Json, node: NodeInfo) -> Iterator[_Obstacle]:
    if not is_selected(spec, node):
        fix = "Widen the pod's node selector or required node affinity, or label {nodes} to match."
        yield _Obstacle(why_excluded(spec, node), fix)
    # A cordoned node has that taint twice: Kubernetes adds it, and so do we.
    for taint in dict.fromkeys(untolerated(spec, node.taints, HARD_EFFECTS)):
        if taint.key == CORDON:
            fix = "Run `kubectl uncordon` on {nodes}."
        elif taint.key.startswith("node.kubernetes.io/"):
            fix = "Repair {nodes}: Kubernetes set that taint, and `kubectl describe node` says why."
        else:
            toleration = f"{{key: {taint.key}, operator: Exists, effect: {taint.effect}}}"
            fix = f"Add {toleration} to the pod's tolerations, to use {{nodes}}."
        yield _Obstacle(why_tainted(taint), fix)


def _on_cards(demand: Demand, room: NodeRoom) -> _Obstacle | None:
    if fits(demand, room):
        return None
    found = fit_error(demand, room)
    if is_kept_off_by_outside_use(demand, room):
        return _Obstacle(str(found), _STOP_OUTSIDE_USE, is_room=True)
    if found.wording == NO_USABLE_CARD:
        return _Obstacle(str(found), "", is_out_of_use=True)
    if found.for_want_of_room:
        return _Obstacle(str(found), _REQUIRE_MIG if _fits_if_required(demand, room) else "", is_room=True)
    return _Obstacle(str(found), _why_no_card(demand, room))


def _on_host(short: Shortage, overhead: dict[str, int]) -> _Obstacle:
    what = short.title
    reason = f"the pod needs {short.need} and {short.free}{short.unit} is free"
    most = short.free - Shortage.of(short.resource, overhead.get(short.resource, 0), 0, 0).needed
    remove = f"Remove {what} from the pod's resources" + (", and its runtimeClassName for the overhead" * (most < 0))
    if short.resource == PODS:
        reason = f"its limit of {counted(short.allocatable, 'pod')} is reached"
        fix = "End a pod on {nodes}, or raise maxPods in the configuration of kubelet."
    elif not short.allocatable:
        reason = f"the pod needs {short.need} and the node offers none"
        fix = f"{remove}, or have {{nodes}} offer it{': a device plugin does that' if '/' in what else ''}."
    else:
        less = f"Request less {what}, at most {most}{short.unit} for all containers together" if most > 0 else remove
        otherwise = "; or end pods that hold some there" if short.needed <= short.allocatable else ""
        fix = f"{less}, to use {{nodes}}{otherwise}."
    return _Obstacle(reason, fix, shortage=short)


def _fits_if_required(demand: Demand, room: NodeRoom) -> bool:
    """Whether the pod would fit if it required MIG instances, and so were charged for any of them."""
    request = demand.request
    if request is None or request.selector.mig is False or not any(card.mig for card in room.cards):
        return False
    required = replace(uncharged(request), selector=replace(request.selector, mig=True))
    return fits(replace(demand, request=required), room)


def _how_to_get_instances(demand: Demand, room: NodeRoom) -> str:
    """Advises a pod that is charged too little for the node's MIG instances."""
    if _fits_if_required(demand, room):
        return _REQUIRE_MIG
    if _fits_if_required(demand, replace(room, cards=tuple(card.idle() for card in room.cards))):
        return f"{_REQUIRE_MIG} It then waits until enough of them are free."
    return f"{_REQUIRE_MIG} First add instances there, or ask in fewer containers: each takes a whole one."


def _why_no_card(demand: Demand, room: NodeRoom) -> str:
    if room.cards and not room.closed and demand.request:
        selector = demand.request.selector
        wanted = [card for card in room.cards if card.selected and selector.accepts_kind(card.model, card.mig)]
        if not demand.names(room.trigger):
            return "Delete the pod and create it again, so that the webhook sees it."
        if all(selector.mig not in (None, card.mig) for card in room.cards):
            return f"Remove the pod's annotation {names.MIG} or vgpu-mode, to use {{nodes}}."
        if not wanted:
            return "Widen the pod's model and UUID annotations, to use {nodes}; `gpuslice status` lists the cards."
        usable, shares = [card for card in wanted if card.usable], [c.share for c in demand.request.containers]
        if all(card.mig for card in usable) and any(share.cards > 1 for share in shares):
            return "Ask for one card in each container, to use the MIG instances of {nodes}."
        sizes = [card.size_mib for card in usable if card.mig]
        if any(s.fits_instance(size) and not s.memory_on(size, mig=True) for size in sizes for s in shares):
            return _how_to_get_instances(demand, room)
        if fits(without_charge(demand), room):
            return "Delete the pod and create it again, so that it is charged for the cards of {nodes}."
    return f"Something is wrong with {{nodes}}. {RUN_DOCTOR}"


def _ask_for_less(demand: Demand, rooms: Collection[NodeRoom]) -> str:
    """Names the most memory that would fit now, where one number decides that."""
    general = "Ask for less of a card, or end a pod that holds one; `gpuslice status` lists them."
    request = demand.request
    if request is None or len(request.containers) > 1:
        return general
    container = request.containers[0]
    if container.origin is None or container.share.memory_mib is None:
        return general
    unit = container.origin.dialect.memory_unit_mib

    def too_much(units: int) -> bool:
        smaller = replace(container, share=replace(container.share, memory_mib=units * unit))
        trial = replace(demand, request=replace(request, containers=(smaller,)))
        return not any(fits(trial, room) for room in rooms)

    most = bisect_left(range(1, container.share.memory_mib // unit + 1), True, key=too_much)
    return f"Write at most {most} in {container.origin.path_of('memory')}: that fits now." if most else general

"""Says of each GPU node why a waiting pod is not on it, and what would change that."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from allocator.query.never_fits import uncharged
from allocator.scheduling.fit_errors import NO_USABLE_CARD, fit_error, host_shortage, is_kept_off_by_outside_use
from allocator.scheduling.placer import Placer
from allocator.state.demand import Demand, demand_of
from allocator.state.fit import fits
from allocator.state.info import NodeInfo
from allocator.state.ledger import Ledger
from allocator.state.predicates import is_selected, untolerated, why_excluded
from allocator.state.room import NodeRoom
from gpuslice.core import names
from gpuslice.core.errors import RUN_DOCTOR, listed
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import PodRequest

_MOST_FIXES = 4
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


def judge_nodes(ledger: Ledger, spec: Json, request: PodRequest) -> tuple[list[NodeVerdict], list[str]]:
    """A verdict for each GPU node, and what would let the pod onto the nodes that refuse it."""
    demand = demand_of(spec, request, ledger.settings)
    gpu_nodes = {name: n.info for name, n in sorted(ledger.nodes.items()) if n.info.offer or n.info.problem}
    rooms = Placer(ledger).rooms_seen_by(demand, gpu_nodes)
    in_room = cache(lambda room: _in_room(demand, room))
    verdicts, short_of_room = [], set()
    fixes: dict[str, list[str]] = {}
    for name, info in gpu_nodes.items():
        excluded, lacking = _exclusion(spec, info), in_room(rooms[name])
        if (obstacle := excluded or lacking) is None:
            verdicts.append(NodeVerdict(name, True, "has room"))
            continue
        also = "; it has room" if not lacking else f"; also: {lacking.reason}" if excluded else ""
        if lacking and (lacking.is_room or lacking.is_out_of_use):
            also += _out_of_use(info, rooms[name])
        verdicts.append(NodeVerdict(name, False, obstacle.reason + also))
        if obstacle.is_room:
            short_of_room.add(rooms[name])
        if not (excluded and lacking):
            for fix in filter(None, (obstacle.fix, *_back_in_use(demand, info, rooms[name], obstacle))):
                fixes.setdefault(fix, []).append(name)
    advice = [fix.replace("{nodes}", listed(nodes, 3)) for fix, nodes in fixes.items()][:_MOST_FIXES]
    if short_of_room:
        advice = [*_ask_for_less(demand, short_of_room), *advice, "Wait: it is placed as soon as room frees up."]
    return verdicts, advice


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


def _exclusion(spec: Json, node: NodeInfo) -> _Obstacle | None:
    if not (reason := why_excluded(spec, node)):
        return None
    if not is_selected(spec, node):
        return _Obstacle(reason, "Widen the pod's node selector or required node affinity, or label {nodes} to match.")
    taint = next(untolerated(spec, node.taints, ("NoSchedule", "NoExecute")))
    if taint.key == "node.kubernetes.io/unschedulable":
        return _Obstacle(reason, "Run `kubectl uncordon` on {nodes}.")
    if taint.key.startswith("node.kubernetes.io/"):
        return _Obstacle(reason, "Repair {nodes}: Kubernetes set that taint, and `kubectl describe node` says why.")
    toleration = f"{{key: {taint.key}, operator: Exists, effect: {taint.effect}}}"
    return _Obstacle(reason, f"Add {toleration} to the pod's tolerations, to use {{nodes}}.")


def _in_room(demand: Demand, room: NodeRoom) -> _Obstacle | None:
    if not fits(demand, room):
        found = fit_error(demand, room)
        if is_kept_off_by_outside_use(demand, room):
            return _Obstacle(str(found), _STOP_OUTSIDE_USE, is_room=True)
        if found.wording == NO_USABLE_CARD:
            return _Obstacle(str(found), "", is_out_of_use=True)
        if found.for_want_of_room:
            return _Obstacle(str(found), _REQUIRE_MIG if _fits_if_required(demand, room) else "", is_room=True)
        return _Obstacle(str(found), _why_no_card(demand, room))
    if (short := host_shortage(demand, room)) is None:
        return None
    resource, needed, free, unit = short
    reason = f"has GPU room, but the pod needs {needed}{unit} of {resource} and {free}{unit} is free"
    return _Obstacle(reason, f"Request less {resource}, or free some on {{nodes}}.")


def _fits_if_required(demand: Demand, room: NodeRoom) -> bool:
    """Whether the pod would fit now if it required MIG instances, and so were charged for any of them."""
    request = demand.request
    if request is None or request.selector.mig is False or not any(card.mig for card in room.cards):
        return False
    required = replace(uncharged(request), selector=replace(request.selector, mig=True))
    return fits(replace(demand, request=required), room) and room.has_host_room(demand)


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
            return _REQUIRE_MIG
    return f"Something is wrong with {{nodes}}. {RUN_DOCTOR}"


def _ask_for_less(demand: Demand, rooms: Collection[NodeRoom]) -> list[str]:
    """Names the most memory that would fit now, where one number decides that."""
    general = ["Ask for less of a card, or end a pod that holds one; `gpuslice status` lists them."]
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
        return not any(fits(trial, room) and room.has_host_room(trial) for room in rooms)

    most = bisect_left(range(1, container.share.memory_mib // unit + 1), True, key=too_much)
    return [f"Write at most {most} in {container.origin.path_of('memory')}: that fits now."] if most else general

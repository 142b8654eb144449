"""Plays a rollout against the cluster's room: how many pods fit, whether it stalls, and what would let it finish."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuslice.core.cluster_view import PREEMPTION, ClusterView, Preview, Turnover
from gpuslice.core.errors import counted, listed
from gpuslice.core.gang_preview import GangPreview
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import PodRequest
from webhook.updates.in_place import as_daemon
from webhook.updates.model import Rollout, Stall, is_placed, uids
from webhook.validation.quota_room import NO_QUOTA, QuotaRoom, Short

# Each node is a placement search, and admission shares a thread with the allocator.
_MOST_NODES = 100


class Forecast(NamedTuple):
    lines: Sequence[str]
    stall: Stall | None = None
    # For the first pod that needs room, unless its place depends on when other pods end.
    first: Preview | None = None
    not_considered: Sequence[str] = ()
    # Set when a quota is what stops a pod.
    short: Short | None = None


def forecast(
    spec: Json,
    request: PodRequest,
    rollout: Rollout,
    cluster: ClusterView,
    room: QuotaRoom = NO_QUOTA,
    gang: Callable[[Turnover], GangPreview | None] | None = None,
) -> Forecast:
    """`gang` previews the gang that the first pods must be placed with, once these others have gone."""
    if rollout.per_node:
        spec = as_daemon(spec)
        if (nodes := cluster.nodes_for(spec)) is not None:
            return _on_each_node(spec, request, rollout, rollout.per_node, nodes, cluster, room)
        rollout = Rollout(1)
    needed = rollout.needed
    if not needed:
        has = f"its {counted(rollout.replicas, 'replica')} already {'has' if rollout.replicas == 1 else 'have'} room"
        return Forecast([f"nothing to wait for: {has if rollout.replicas else 'it needs no new pod'}"], rollout.blocker)

    def place(replicas: int, unavailable: int | None, eventually: bool) -> Preview:
        turnover = rollout.turnover(unavailable)._replace(eventually=eventually)
        found, whole = cluster.preview(spec, request, replicas, turnover), gang(turnover) if gang else None
        if eventually:
            found, whole = found.once_grown, None if whole and whole.fits_once_grown else whole
        elif found.growth:
            # No node is added for a pod that Kubernetes refuses to create.
            allowed = room.applied(found.once_grown, replicas, turnover, rollout)
            if allowed.replicas_fitting < found.growth.fitting:
                fewer = cluster.preview(spec, request, allowed.replicas_fitting, turnover).growth
                found = replace(found, growth=fewer and replace(fewer, shortfall=allowed.shortfall, at_least=False))
        return room.applied(_as_gang(found, whole), replicas, turnover, rollout)

    def play(unavailable: int | None, eventually: bool = True) -> Preview:
        """The preview if that many replicas may be missing at once."""
        preview = place(needed, unavailable, eventually)
        if rollout.grows_first and unavailable == 0 and _all_fit(preview, needed):
            # With every replica already there, it takes room for one more to get going.
            spare = place(needed + 1, needed, eventually)
            if not _all_fit(spare, needed + 1):
                return replace(spare, node=None, containers={}, replicas_fitting=0, preemption=None)
        return preview

    preview = play(rollout.unavailable, eventually=False)
    stall = None
    if not _all_fit(preview, needed) and (rollout.outdated or rollout.leaving):
        whole = gang(rollout.turnover(rollout.unavailable)) if gang else None
        stall = _stall(rollout, play, max(1, min(whole.size - whole.bound, needed)) if whole else 1)
    going = sum(map(is_placed, _going(rollout, preview)))
    settled = preview.node is None or not (rollout.turnover(rollout.unavailable).gone or rollout.grows_first)
    lines = _count(rollout, preview, going if preview.node else 0)
    if preview.growth and not preview.over_quota:
        waiting = needed - preview.replicas_fitting
        subject = "it" if rollout.replicas == 1 else f"the {counted(waiting, 'replica')} left"
        lines.append(preview.growth.outlook(subject, preview.replicas_fitting))
    short = Short(preview.replicas_fitting, needed, preview.over_quota) if preview.over_quota else None
    if short is None and not (rollout.outdated or rollout.leaving or rollout.placed < len(rollout.current)):
        # The cards may run out first, and more of them would not help.
        short = room.short_of(needed)
    return Forecast(lines, rollout.blocker or stall, preview if settled else None, preview.not_considered, short)


def _as_gang(preview: Preview, whole: GangPreview | None) -> Preview:
    """The preview of replicas that are placed one by one, changed to none if their gang does not fit."""
    if whole is None or whole.fits:
        return preview
    why = f"its gang has room for {whole.bound + whole.fitting} of {whole.size}: {whole.shortfall}"
    preemption = ("", whole.victims) if whole.victims else None
    return Preview(None, {}, why, 0, False, preemption, whole.not_considered, whole.over_quota)


def _all_fit(preview: Preview, replicas: int) -> bool:
    return preview.at_least or preview.replicas_fitting >= replicas


def _going(rollout: Rollout, preview: Preview) -> list[Pod]:
    """The old pods that make way, as far as the rollout gets."""
    turnover = rollout.turnover(rollout.unavailable)
    steps = None if _all_fit(preview, rollout.needed) else preview.replicas_fitting
    gone = {*turnover.gone, *turnover.replaced[:steps]}
    return [pod for pod in (*rollout.leaving, *rollout.outdated) if pod["metadata"]["uid"] in gone]


def _count(rollout: Rollout, preview: Preview, going: int) -> list[str]:
    when = f"as its {counted(going, 'old pod')} {'goes' if going == 1 else 'go'}" if going else "now"
    if rollout.replicas == 1:
        return [f"would wait: {preview.shortfall}"] if preview.node is None else [f"it fits {when}"] if going else []
    fitting = rollout.placed + preview.replicas_fitting
    line = f"{'at least ' if preview.at_least and fitting else ''}{fitting} of {rollout.replicas} replicas fit {when}"
    line += f", counting {rollout.placed} already placed" if rollout.placed else ""
    return [line + (f"{'; the next would wait' if fitting else ''}: {preview.shortfall}" if preview.shortfall else "")]


def _stall(rollout: Rollout, play: Callable[[int | None], Preview], together: int) -> Stall | None:
    """Says why the rollout leaves outdated pods or loses replicas, and what lets it finish. None if waiting does.

    The first `together` new pods wait for one another.
    """
    needed, preview = rollout.needed, play(rollout.unavailable)
    if preview.preemption or _all_fit(preview, needed):
        return None
    going = _going(rollout, preview)
    kept = not {*uids(rollout.outdated)} <= {*uids(going)}
    ended = sum(is_placed(pod) and "deletionTimestamp" not in pod["metadata"] for pod in going)
    if not kept and preview.replicas_fitting >= ended:
        return None
    over = preview.over_quota
    unless = " unless it preempts others" if PREEMPTION in preview.not_considered and not over else ""
    waits = f"would wait{unless} ({over.numbers if over else preview.shortfall})"
    if not _all_fit(alone := play(needed) if kept else preview, needed):
        # No strategy would help, so the finding is about the whole spec.
        most = rollout.placed + alone.replicas_fitting
        more_room = "have the quota raised" if alone.over_quota else "make room"
        fix = "ask for less, or for fewer replicas" if most else f"change what it asks for, or {more_room}"
        fix += f": even without the old pods, {most} of {counted(rollout.replicas, 'replica')} would fit"
        return Stall("spec", f"a new pod {waits}" if kept else f"its old pods end, and a new one {waits}", fix)
    cause = f"old pods stay until new ones run, and a new one {waits}"
    # The fewest is usually enough, and each try places every replica.
    tries = range(0) if _all_fit(play(together), needed) else range(together, needed)
    least = together + bisect_left(tries, True, key=lambda unavailable: _all_fit(play(unavailable), needed))
    return Stall(rollout.strategy_path, cause, rollout.fix.replace("{unavailable}", str(least)))


def _on_each_node(
    spec: Json,
    request: PodRequest,
    rollout: Rollout,
    unavailable: Callable[[int], int],
    nodes: Mapping[str, bool],
    cluster: ClusterView,
    room: QuotaRoom,
) -> Forecast:
    if not nodes:
        return Forecast(["it would have no pod: its node selector, affinity and tolerations allow no node"])
    served, leaving, outdated = map(_by_node, (rollout.current, rollout.leaving, rollout.outdated))
    todo = [node for node in sorted(nodes) if node not in served]
    if not todo:
        return Forecast([f"nothing to wait for: it has a pod on each of its {counted(len(nodes), 'node')}"])
    unweighed = [f"nodes after the first {_MOST_NODES}"] if len(todo) > _MOST_NODES else []

    places: list[Preview] = []

    def why_waits(node: str, *, beside_old: bool) -> str:
        if not nodes[node]:
            return "the node offers no GPU"
        gone = uids(leaving[node] + ([] if beside_old else outdated[node]))
        preview = cluster.preview({**spec, "nodeName": node}, request, 1, Turnover(gone, eventually=True))
        unweighed.extend(preview.not_considered)
        if preview.preemption:
            unweighed.append(PREEMPTION)
        if preview.node and not gone:
            places.append(preview)
        return preview.shortfall

    surges = rollout.unavailable is None
    waits = {node: reason for node in todo[:_MOST_NODES] if (reason := why_waits(node, beside_old=surges))}
    judged = len(nodes) - len(todo[_MOST_NODES:])
    lines = [f"it fits on {judged - len(waits)} of {counted(judged, 'node')}"]
    for reason in list(dict.fromkeys(waits.values()))[:3]:
        lines.append(f"on {listed([node for node in waits if waits[node] == reason], 3)} it would wait: {reason}")
    # Each node was weighed alone, and a quota counts their pods together.
    added = [node for node in todo if nodes[node] and node not in waits and not outdated[node] and not leaving[node]]
    if short := room.short_of(len(added)):
        lines.append(str(short))
    if room.caps and rollout.outdated:
        unweighed.append("the quota that its replaced pods take together")

    idle, stuck = [node for node in waits if not outdated[node]], [node for node in waits if outdated[node]]
    stall = None
    if surges and stuck:
        cause = f"the old pod stays on {listed(stuck, 3)} until the new one runs beside it"
        fix = f"write `rollingUpdate: {{maxSurge: 0, maxUnavailable: {len(idle) + 1}}}` here"
        too_large = any(why_waits(node, beside_old=False) for node in stuck)
        stall = _too_large(cause) if too_large else Stall(rollout.strategy_path, cause, fix)
    elif not surges and rollout.outdated and len(waits) >= unavailable(len(nodes)) + bool(stuck):
        cause = f"the pods that wait on {listed(list(waits), 3)} use up maxUnavailable"
        fix = f"write `rollingUpdate: {{maxUnavailable: {len(waits) + 1}}}` here, or select only nodes with room"
        # A larger maxUnavailable would exchange running pods for ones that do not fit.
        stall = _too_large(cause) if stuck else Stall(rollout.strategy_path, cause, fix)
    return Forecast(lines, None if PREEMPTION in unweighed else stall, next(iter(places), None), unweighed, short)


def _too_large(cause: str) -> Stall:
    return Stall("spec", cause, "ask for less, or make room")


def _by_node(pods: Iterable[Pod]) -> defaultdict[str, list[Pod]]:
    found = defaultdict(list)
    for pod in filter(is_placed, pods):
        found[pod["spec"]["nodeName"]].append(pod)
    return found

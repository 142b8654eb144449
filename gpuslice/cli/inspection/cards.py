"""Builds the JSON report of `gpuslice status` from the ledger: every card with its pods, and the Pending pods."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cache

import orjson

from allocator.query.gangs import members_awaited, preview_gang
from allocator.query.preview import preview
from allocator.scheduling.placer import Placer
from allocator.state.demand import demand_of
from allocator.state.info import CORDON, PodInfo
from allocator.state.ledger import Ledger
from allocator.state.node_state import NodeState
from allocator.state.room import NO_ROOM, CardRoom
from gpuslice.cli.inspection.lost_cards import lost_cards
from gpuslice.cli.inspection.pod_state import gates_of, scheduler_message
from gpuslice.cli.inspection.visible import VisibleCluster
from gpuslice.core import kueue, names
from gpuslice.core.allocation import Grant
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.gang import Gang
from gpuslice.core.inventory import Card
from gpuslice.core.objects import Pod
from gpuslice.core.quota_scopes import pod_scope
from gpuslice.core.rawjson import Json, annotations_of
from gpuslice.core.request.model import ALL_CORES
from gpuslice.core.request.parse import read_request

_WHERE_A_POD_MAY_GO = ("nodeSelector", "affinity", "tolerations", "priority")


def node_reports(ledger: Ledger, namespace: str | None) -> list[Json]:
    """Reports each GPU node's cards and pods. `namespace` filters the pods listed, but not the totals."""
    reports = []
    for name, node in sorted(ledger.nodes.items()):
        # A node that has been deleted has no room, and may still have pods.
        info, room = node.info, ledger.rooms.get(name, NO_ROOM)
        tenants = _tenants_by_card(node, namespace)
        if info.offer is None and not info.problem and not tenants:
            continue
        cards = [
            _card(card, left, info.cordoned_by(card), tenants.pop(card.uuid, []))
            for card, left in zip(info.cards, room.cards, strict=True)
        ]
        not_offered = [
            {"uuid": c.uuid, "index": c.index, "model": c.model, "reason": c.reason, "tenants": tenants.pop(c.uuid, [])}
            for c in (info.offer.inventory.skipped if info.offer else ())
        ]
        not_offered += [
            {"uuid": uuid, "index": None, "model": "", "reason": "the node no longer lists it", "tenants": pods}
            for uuid, pods in tenants.items()
        ]
        cordoned = any(taint.key == CORDON for taint in info.taints)
        closed = node.why_closed(for_operator=True) or ("the node is cordoned" if cordoned else "")
        warnings = list(info.offer.inventory.warnings) if info.offer else []
        about = {"name": name, "closed": closed, "warnings": warnings}
        enforces = list(info.offer.inventory.enforces) if info.offer else []
        lost = [
            {"uuid": uuid, "state": loss.state, "fix": loss.fix, "pods": keys}
            for uuid, loss, pods in lost_cards(node)
            if (keys := [pod.key for pod in pods if namespace in (None, pod.namespace)])
        ]
        reports.append({**about, "enforces": enforces, "cards": cards, "notOffered": not_offered, "lost": lost})
    return reports


def limited_node_reports(ledger: Ledger, namespace: str | None) -> list[Json]:
    """As `node_reports`, from a partial ledger: only the cards that pods hold, None where unknown."""
    unknown = dict.fromkeys(_card(Card("", 0, "", 0), CardRoom("", 0, 0), [], []))
    reports = []
    for name, node in sorted(ledger.nodes.items()):
        rooms = ledger.rooms.get(name, NO_ROOM).cards
        known = {card.uuid: (card, left) for card, left in zip(node.info.cards, rooms, strict=True)}
        cards = []
        for uuid, tenants in sorted(_tenants_by_card(node, namespace).items()):
            card = unknown | {"uuid": uuid, "tenants": tenants}
            if uuid in known:
                card = _card(*known[uuid], node.info.cordoned_by(known[uuid][0]), tenants)
            cards.append(card | dict.fromkeys(("grantedMiB", "freeMiB", "grantedCores", "pods")))
        if cards:
            enforces = list(node.info.offer.inventory.enforces) if node.info.offer else None
            about = {"name": name, "closed": None, "warnings": [], "enforces": enforces}
            reports.append({**about, "cards": cards, "notOffered": [], "lost": []})
    return reports


def visible_nodes(cluster: VisibleCluster) -> list[Json]:
    return (limited_node_reports if cluster.limited else node_reports)(cluster.ledger, cluster.namespace)


def visible_waiting(cluster: VisibleCluster) -> list[Json]:
    knows = {"knows_room": not cluster.limited, "knows_settings": cluster.has_settings}
    return list(waiting_reports(cluster.ledger, cluster.unbound, cluster.namespace, cluster.succeeded, **knows))


def waiting_reports(
    ledger: Ledger,
    unbound: list[Pod],
    namespace: str | None,
    succeeded: Mapping[Gang, int] | None = None,
    *,
    knows_room: bool = True,
    knows_settings: bool = True,
) -> Iterator[Json]:
    """Yields each Pending GPU pod with the reason that it waits, oldest first.

    Where the ledger lacks nodes, pods or the install's settings, the reason is the one that the scheduler wrote.
    """
    placer = Placer(ledger)
    shortfalls: dict[Hashable, str] = {}

    @cache
    def of_gang(gang: Gang) -> str:
        """Why the gang's members wait for one another. Empty if they do not."""
        if (size := ledger.gangs.size(gang)) is None:
            return ""
        done = (succeeded or {}).get(gang, 0)
        if missing := members_awaited(ledger.gangs.states[gang], size, done):
            return f"gang {gang} is missing {missing} of its {size} members"
        found = preview_gang(ledger, placer, gang, size, succeeded=done)
        return f"gang {gang}: {found.room}" if found.is_forming else ""

    def reason(pod: Pod) -> str:
        """Returns why the pod waits, or "" if it does not wait for gpuslice."""
        spec = pod["spec"]
        reading = read_request(spec, annotations_of(pod), ledger.settings)
        routed = any(name.startswith(names.PREFIX) for name, _ in demand_of(spec, None, ledger.settings).resources)
        left_alone = spec["schedulerName"] in ledger.settings.ignored_schedulers
        if left_alone or not (reading.request or reading.problems or routed):
            return ""
        if not knows_settings and not routed:
            return ""
        if knows_settings and spec["schedulerName"] not in ledger.settings.our_schedulers:
            return f"never reached gpuslice: its scheduler is {spec['schedulerName']}"
        if kueue.is_gated(pod):
            return kueue.waits_for(kueue.queue_of(pod))
        if gates := gates_of(pod):
            return f"held by the scheduling gate {', '.join(gates)}"
        said = scheduler_message(pod) or "no scheduler has tried it yet"
        if not knows_room:
            return said
        if reading.problems or reading.request is None:
            return "; ".join(map(str, reading.problems)) or "it asks for no share of a GPU"
        uid = pod["metadata"]["uid"]
        if (state := ledger.gangs.of(uid)) and (together := of_gang(state.gang)):
            return together
        constraints = orjson.dumps([spec.get(key) for key in _WHERE_A_POD_MAY_GO])
        # Only under a cap does the namespace bear on the answer.
        capped = pod["metadata"]["namespace"] if pod["metadata"]["namespace"] in ledger.quotas.caps else ""
        question = (demand_of(spec, reading.request, ledger.settings), constraints, capped, pod_scope(spec))
        if question not in shortfalls:
            found = preview(ledger, placer, spec, reading.request, 1, {}, namespace=capped)
            shortfalls[question] = found.shortfall
        return shortfalls[question] or f"a card has room; {said}"

    for pod in sorted(unbound, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"])):
        metadata = pod["metadata"]
        if namespace not in (None, metadata["namespace"]) or "deletionTimestamp" in metadata:
            continue
        try:
            with confined("the pod"):
                why = reason(pod)
        except GpusliceError as error:
            why = str(error)
        if why:
            yield {
                "namespace": metadata["namespace"],
                "name": metadata["name"],
                "since": metadata["creationTimestamp"],
                "reason": why,
            }


def _card(card: Card, left: CardRoom, cordoned_by: list[str], tenants: list[Json]) -> Json:
    return {
        "uuid": card.uuid,
        "index": card.index,
        "model": card.model,
        "memoryMiB": left.size_mib,
        "grantedMiB": left.granted_mib,
        "outsideMiB": card.outside_mib,
        "freeMiB": max(0, left.free_mib),
        "grantedCores": ALL_CORES - left.free_cores,
        "pods": left.pods,
        "healthy": card.healthy,
        "reason": card.reason,
        "cordoned": bool(cordoned_by),
        "cordonedBy": cordoned_by,
        "tenants": tenants,
    }


def _tenants_by_card(node: NodeState, namespace: str | None) -> dict[str, list[Json]]:
    tenants: dict[str, list[Json]] = {}
    for pod in sorted(node.tenants.values(), key=lambda pod: pod.key):
        for grant in pod.grants if namespace in (None, pod.namespace) else ():
            tenants.setdefault(grant.uuid, []).append(_tenant(pod, grant))
    return tenants


def _tenant(pod: PodInfo, grant: Grant) -> Json:
    return {
        "namespace": pod.namespace,
        "name": pod.name,
        "memoryMiB": grant.memory_mib,
        "cores": grant.cores,
        "terminating": pod.ends_at is not None,
    }

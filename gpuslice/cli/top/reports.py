"""Builds the JSON of `gpuslice top` from what pods are granted and what was measured. None means unknown."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from allocator.backends.foreign import record_of
from allocator.state.info import PodInfo
from gpuslice.cli.inspection.cards import visible_nodes, visible_waiting
from gpuslice.cli.inspection.visible import VisibleCluster
from gpuslice.cli.top.suggestion import suggest
from gpuslice.core.allocation import Grant, held_per_card
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError, listed
from gpuslice.core.objects import Pod
from gpuslice.core.pods import containers_of
from gpuslice.core.quantity import MIB
from gpuslice.core.quota import Cap, CapUse, granted
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.usage import CardUsage, PodUsage, ShareUsage, UsageReport

# A container's part of a card's time is precise only over minutes.
_CORES_TOLERANCE = 10
_UNMEASURED = PodUsage()


def card_reports(cluster: VisibleCluster, usage: UsageReport) -> list[Json]:
    """Each card by node and index. With a namespace, those on which it has a share."""
    uids = {(pod.namespace, pod.name): pod.uid for pod in _holders(cluster)}
    reports = []
    for node in visible_nodes(cluster):
        for card in (*node["cards"], *(card for card in node["notOffered"] if card["tenants"])):
            if cluster.namespace and not card["tenants"]:
                continue
            shares = []
            for tenant in card["tenants"]:
                grant = Grant(card["uuid"], tenant["memoryMiB"], tenant["cores"])
                use = usage.pods.get(uids[tenant["namespace"], tenant["name"]], _UNMEASURED)
                shares.append({"namespace": tenant["namespace"], "name": tenant["name"], **_amounts([grant], use)})
            amounts = total(shares)
            if not cluster.limited and "grantedMiB" in card:
                whole = usage.cards.get(card["uuid"], CardUsage())
                amounts = {
                    "memoryMiB": _amount(card["grantedMiB"], [_mib(whole.memory_bytes)]),
                    "cores": _amount(card["grantedCores"], [whole.cores]),
                }
            about = {key: card.get(key) for key in ("index", "uuid", "model", "healthy", "cordoned")}
            reports.append(
                {"node": node["name"], **about, "sizeMiB": card.get("memoryMiB"), **amounts, "shares": shares}
            )
    return reports


def unreadable_nodes(cluster: VisibleCluster) -> list[str]:
    return [f"Node {node.name} is not shown in full: {node.problem}." for node in cluster.ledger.unreadable_nodes()]


def unaccounted_pods(cluster: VisibleCluster) -> list[str]:
    keys = sorted(pod.key for pod in _holders(cluster) if not pod.grants)
    return [f"The grants of {listed(keys, 3)} cannot be read, and are in no total."] if keys else []


def pod_reports(cluster: VisibleCluster, usage: UsageReport) -> list[Json]:
    """Each pod that holds a share, the one with most unused memory first. Unmeasured ones follow, largest first."""

    def order(report: Json) -> tuple[object, ...]:
        held, used = report["memoryMiB"]["granted"] or 0, report["memoryMiB"]["used"]
        return used is None, (used or 0) - held, report["namespace"], report["name"]

    return sorted((_pod(pod, cluster, usage) for pod in cluster.holders), key=order)


def _pod(pod: Pod, cluster: VisibleCluster, usage: UsageReport) -> Json:
    info = cluster.ledger.bound[pod["metadata"]["uid"]]
    use = usage.pods.get(info.uid, _UNMEASURED)
    report: Json = {
        "namespace": info.namespace,
        "name": info.name,
        "node": info.node,
        "cards": [grant.uuid for grant in info.grants],
        "terminating": info.ends_at is not None,
        "starting": mapping(pod, "status").get("phase") == "Pending",
        **_amounts(info.grants, use),
        "peakMemoryMiB": None,
        "peakCores": None,
        "idleSeconds": use.idle_seconds,
        "observedSeconds": use.observed_seconds if info.uid in usage.pods else None,
        "overShare": None,
        "suggestions": [],
        "problem": info.problem or (None if info.grants else "it runs with no readable record of its cards"),
    }
    try:
        with confined("the pod"):
            if info.uid in usage.pods and (record := record_of(pod)):
                settings = cluster.ledger.settings
                cards = {card.uuid: card for card in cluster.ledger.nodes[info.node].info.cards}
                report |= _peaks(pod, info.grants, use)
                report["overShare"] = _over_share(record.containers, use, settings.plugin.overuse.tolerance_mib)
                quotas = (each for each in _quota_uses(cluster, info.namespace) if each.cap.covers(info.scope))
                left = min((each.left for each in quotas if each.cap.capped == "memory"), default=math.inf)
                found = suggest(pod, record.containers, use, cards, settings, left)
                report["suggestions"] = [vars(each) for each in found]
    except GpusliceError as error:
        report["problem"] = str(error)
    return report


def _peaks(pod: Pod, grants: tuple[Grant, ...], use: PodUsage) -> Json:
    """Adds up the containers' peaks as their grants add up. They need not have come at one time."""
    peaks = held_per_card(
        (
            c.phase,
            [Grant(uuid, _mib(s.peak_memory_bytes) or 0, math.ceil(s.peak_cores or 0)) for uuid, s in shares.items()],
        )
        for c in containers_of(pod["spec"])
        if (shares := use.containers.get(c.name))
    )
    highest, shares_used = granted(peaks), list(_shares(grants, use))
    return {
        "peakMemoryMiB": None if any(s.peak_memory_bytes is None for s in shares_used) else highest.memory_mib,
        "peakCores": None if any(s.peak_cores is None for s in shares_used) else highest.cores,
    }


def _over_share(grants: Mapping[str, tuple[Grant, ...]], use: PodUsage, tolerance_mib: int) -> list[Json]:
    """Each container that uses more of a card than it was granted, whatever the pod's others leave."""
    found = []
    for container, shares in use.containers.items():
        held = {grant.uuid: grant for grant in grants.get(container, ())}
        for uuid, share in shares.items():
            grant, about = held.get(uuid, Grant(uuid, 0)), {"container": container, "card": uuid}
            if (memory := _mib(share.memory_bytes) or 0) > grant.memory_mib + tolerance_mib:
                found.append({**about, "resource": "memoryMiB", "granted": grant.memory_mib, "used": memory})
            if grant.cores and (cores := math.ceil(share.cores or 0)) > grant.cores + _CORES_TOLERANCE:
                found.append({**about, "resource": "cores", "granted": grant.cores, "used": cores})
    return found


def namespace_reports(cluster: VisibleCluster, usage: UsageReport) -> list[Json]:
    """Each namespace that has GPU pods or a GPU quota, the one with most memory first."""
    pods: dict[str, list[Json]] = {}
    for pod in _holders(cluster):
        pods.setdefault(pod.namespace, []).append(_amounts(pod.grants, usage.pods.get(pod.uid, _UNMEASURED)))
    waiting = Counter(pod["namespace"] for pod in visible_waiting(cluster))
    capped = {*cluster.ledger.quotas.caps, *cluster.ledger.quotas.native}
    quotas = {name: [_quota(*use) for use in uses] for name in capped if (uses := _quota_uses(cluster, name))}
    reports = [
        {
            "name": name,
            **total(pods.get(name, [])),
            "pods": len(pods.get(name, [])),
            "waiting": waiting[name],
            "quotas": quotas.get(name, []) if cluster.has_quotas else None,
        }
        for name in sorted({*pods, *waiting, *quotas})
    ]
    return sorted(reports, key=lambda report: -(report["memoryMiB"]["granted"] or 0))


def _quota_uses(cluster: VisibleCluster, namespace: str) -> list[CapUse]:
    """Each cap with what the allocator counts against it, then each native quota with Kubernetes' own count."""
    quotas = cluster.ledger.quotas
    return [*quotas.uses(namespace), *(q.charged for q in quotas.native.get(namespace, {}).values() if q.charged)]


def _quota(cap: Cap, charged: int) -> Json:
    resource = "memoryMiB" if cap.capped == "memory" else "cores"
    about = {"name": cap.quota, "key": cap.key, "resource": resource, "scoped": bool(cap.scopes)}
    return {**about, "hard": cap.hard, "charged": charged, "problem": cap.problem or None}


def _holders(cluster: VisibleCluster) -> Iterator[PodInfo]:
    return (cluster.ledger.bound[pod["metadata"]["uid"]] for pod in cluster.holders)


def _shares(grants: Iterable[Grant], use: PodUsage) -> Iterator[ShareUsage]:
    """What each of the pod's containers uses of these cards. A card that was not measured yields an unknown."""
    for grant in grants:
        yield from [each[grant.uuid] for each in use.containers.values() if grant.uuid in each] or [ShareUsage()]


def _amounts(grants: Sequence[Grant], use: PodUsage) -> Json:
    if not grants:
        return {"memoryMiB": _amount(None, [None]), "cores": _amount(None, [None])}
    held, shares = granted(grants), list(_shares(grants, use))
    return {
        "memoryMiB": _amount(held.memory_mib, [_mib(share.memory_bytes) for share in shares]),
        "cores": _amount(held.cores, [share.cores for share in shares]),
    }


def _amount(held: int | None, uses: list[float | None]) -> Json:
    """`used` is None unless every part is known. `usedAtLeast` adds up those that are."""
    known = [use for use in uses if use is not None]
    # Rounded up, so that only what does not compute at all shows as 0.
    at_least = math.ceil(sum(known)) if known or not uses else None
    return {"granted": held, "used": at_least if len(known) == len(uses) else None, "usedAtLeast": at_least}


def total(parts: list[Json]) -> Json:
    totals = {}
    for resource in ("memoryMiB", "cores"):
        amounts = [part[resource] for part in parts]
        uses = [each["usedAtLeast"] for each in amounts] + [None for each in amounts if each["used"] is None]
        totals[resource] = _amount(sum(each["granted"] or 0 for each in amounts), uses)
    return totals


def _mib(size_bytes: int | None) -> int | None:
    return None if size_bytes is None else math.ceil(size_bytes / MIB)

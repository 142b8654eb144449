"""Builds the JSON of `gpuslice top` from what pods are granted and what was measured. None means unknown."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from allocator.backends.foreign import record_of
from allocator.state.info import PodInfo
from gpuslice.cli.inspection.cards import visible_nodes, visible_waiting
from gpuslice.cli.inspection.visible import VisibleCluster
from gpuslice.cli.top.suggestion import suggest
from gpuslice.core import names
from gpuslice.core.allocation import Grant, held_per_card
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError, listed
from gpuslice.core.objects import Pod
from gpuslice.core.pods import containers_of
from gpuslice.core.quantity import MIB, scaled
from gpuslice.core.quota import granted
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.usage import CardUsage, PodUsage, ShareUsage, UsageReport

_NATIVE_KEY = f"requests.{names.TOTAL_MEMORY}"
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

    quota_left: dict[str, float] = {}
    for namespace, quota in _quotas(cluster):
        if quota["resource"] == "memoryMiB" and quota["hard"] is not None:
            left = max(0, quota["hard"] - (quota["charged"] or 0))
            quota_left[namespace] = min(left, quota_left.get(namespace, math.inf))
    return sorted((_pod(pod, cluster, usage, quota_left) for pod in cluster.holders), key=order)


def _pod(pod: Pod, cluster: VisibleCluster, usage: UsageReport, quota_left: Mapping[str, float]) -> Json:
    info = cluster.ledger.bound[pod["metadata"]["uid"]]
    use = usage.pods.get(info.uid, _UNMEASURED)
    report: Json = {
        "namespace": info.namespace,
        "name": info.name,
        "node": info.node,
        "cards": [grant.uuid for grant in info.grants],
        "terminating": info.ends_at is not None,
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
                found = suggest(pod, record.containers, use, cards, settings, quota_left.get(info.namespace, math.inf))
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
    pods: dict[str, list[Json]] = {cluster.namespace: []} if cluster.namespace else {}
    for pod in _holders(cluster):
        pods.setdefault(pod.namespace, []).append(_amounts(pod.grants, usage.pods.get(pod.uid, _UNMEASURED)))
    waiting = Counter(pod["namespace"] for pod in visible_waiting(cluster))
    quotas: dict[str, list[Json]] = {}
    for namespace, quota in _quotas(cluster):
        quotas.setdefault(namespace, []).append(quota)
    reports = [
        {
            "name": name,
            **total(pods.get(name, [])),
            "pods": len(pods.get(name, [])),
            "waiting": waiting[name],
            "quotas": None if cluster.quotas is None else quotas.get(name, []),
        }
        for name in sorted({*pods, *waiting, *quotas})
    ]
    return sorted(reports, key=lambda report: -(report["memoryMiB"]["granted"] or 0))


def _quotas(cluster: VisibleCluster) -> Iterator[tuple[str, Json]]:
    """Yields each cap with what the allocator counts against it, then each native quota with Kubernetes' own count."""
    for namespace in cluster.ledger.quotas.caps:
        for cap, used in cluster.ledger.quotas.uses(namespace):
            resource = "memoryMiB" if cap.capped == "memory" else "cores"
            about = {"name": cap.quota, "key": cap.key, "resource": resource, "scoped": bool(cap.scopes)}
            yield namespace, {**about, "hard": cap.hard, "charged": used, "problem": cap.problem or None}
    for quota in cluster.quotas or ():
        spec, metadata = mapping(quota, "spec"), quota["metadata"]
        if _NATIVE_KEY in mapping(spec, "hard"):
            scoped = bool(spec.get("scopes") or mapping(spec, "scopeSelector").get("matchExpressions"))
            about = {"name": metadata["name"], "key": _NATIVE_KEY, "resource": "memoryMiB", "scoped": scoped}
            hard, charged = _native_mib(spec["hard"]), _native_mib(mapping(quota, "status", "used"))
            yield metadata["namespace"], {**about, "hard": hard, "charged": charged, "problem": None}


def _native_mib(amounts: Json) -> int | None:
    with suppress(KeyError, GpusliceError):
        return scaled(str(amounts[_NATIVE_KEY])) // MIB
    return None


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

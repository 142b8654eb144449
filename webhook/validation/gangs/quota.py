"""Warns of a gang that a ResourceQuota would not admit whole, even with no other pod in the namespace."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from gpuslice.core.cluster_view import ClusterView
from gpuslice.core.errors import Finding
from gpuslice.core.pods import requests_of
from gpuslice.core.quantity import QuantityError
from gpuslice.core.quota_scopes import pod_scope
from gpuslice.core.rawjson import Json, mapping, sequence
from webhook.validation.gangs.batches import Batch
from webhook.validation.gangs.members import Members
from webhook.validation.gangs.turns import endless
from webhook.validation.quota_room import quota_room

_PODS = ("pods", "count/pods")


def beyond_quota(members: Members, cluster: ClusterView) -> list[Finding]:
    """Members that other objects add are taken to be pods that ask for nothing."""
    # By a quota's name, key and amount: what one pod takes, and how many such pods there are.
    taken: dict[tuple[str, str, int], list[tuple[int, int]]] = defaultdict(list)
    for batch in members.batches:
        for quota, key, hard, each in _charges(batch, members.gang.namespace, cluster):
            taken[quota, key, hard].append((each, members.pods_of(batch)))
    elsewhere = max(0, members.size - members.total)
    for (quota, key, left), charges in taken.items():
        admitted = members.total - sum(pods for _, pods in charges)
        charges.append((1000 if key in _PODS else 0, elsewhere))
        for each, pods in sorted(charges):
            fitting = min(pods, left // each) if each else pods
            admitted, left = admitted + fitting, left - fitting * each
        if admitted < members.size:
            cause = f"{key} in ResourceQuota {quota} admits at most {admitted} of them"
            return [endless(members, members.size_path, cause, "have the quota raised")]
    return []


def _charges(batch: Batch, namespace: str, cluster: ClusterView) -> Iterator[tuple[str, str, int, int]]:
    """Each cap on the batch's pods: its quota, its key, its amount and the least that one pod takes."""
    template = batch.template
    if batch.request:
        for over in quota_room(template, batch.request, namespace, cluster).caps:
            yield over.cap.quota, over.cap.key, over.cap.hard, over.wanted
    if not (native := cluster.native_quotas(namespace)):
        return
    with suppress(QuantityError):
        requests, limits = requests_of(template.spec), requests_of(_only_limits(template.spec))
        scope = pod_scope(template.spec)
        scope = scope._replace(priority_class=scope.priority_class or cluster.default_priority_class())
        for quota in (each for each in native if each.covers(scope)):
            for key, hard in quota.hard_milli:
                resource = key.removeprefix("requests.").removeprefix("limits.")
                amount = 1 if key in _PODS else (limits if key.startswith("limits.") else requests).get(resource, 0)
                yield quota.name, key, hard, max(0, amount) * (1 if resource == "cpu" else 1000)


def _only_limits(spec: Json) -> Json:
    def stripped(part: Json) -> Json:
        return {**part, "resources": {"limits": mapping(part, "resources", "limits")}}

    return stripped(spec) | {key: [*map(stripped, sequence(spec, key))] for key in ("initContainers", "containers")}

"""Counts pods against the ResourceQuota keys that Kubernetes itself enforces, by refusing to create a pod."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from allocator.state.demand import PODS
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.native_quota import CHARGED, NativeQuota
from gpuslice.core.objects import Pod
from gpuslice.core.pods import HUGE_PAGES, containers_of, requests_of
from gpuslice.core.quantity import MIB, QuantityError
from gpuslice.core.quota_scopes import PodScope, pod_scope
from gpuslice.core.rawjson import Json, mapping


class Left(NamedTuple):
    """How many more such pods a quota lets be created, and why not the next."""

    pods: int
    reason: str


def usage_of(spec: Json) -> dict[str, int]:
    """What a pod counts for under each key that a quota may have, with CPU in millicores. Raises QuantityError."""
    limits_only: Json = {"containers": [], "initContainers": [], "overhead": spec.get("overhead")}
    limits_only["resources"] = {"requests": mapping(spec, "resources", "limits")}
    for container in containers_of(spec):
        limits_only[container.field].append({**container.raw, "resources": {"limits": container.limits}})
    usage = {PODS: 1, f"count/{PODS}": 1} | {f"limits.{name}": each for name, each in requests_of(limits_only).items()}
    for name, amount in requests_of(spec).items():
        usage[name] = usage[f"requests.{name}"] = amount
    return usage


def unstated(spec: Json, quota: NativeQuota) -> Iterator[str]:
    """The quota's keys of CPU and memory that some container does not state. Kubernetes refuses such a pod."""
    for key in () if spec.get("resources") else quota.other_keys:
        kind, _, name = key.rpartition(".")
        stated = (each.limits if kind == "limits" else each.limits | each.requests for each in containers_of(spec))
        if name in ("cpu", "memory") and kind in ("", "requests", "limits") and any(name not in s for s in stated):
            yield key


class NativeQuotas:
    """The quotas of the ledger, and what `pods` use of them. A namespace is added up when it is first asked about."""

    def __init__(self, ledger: Ledger, pods: Mapping[str, Pod]) -> None:
        self._quotas, self._pods = ledger.quotas.native, pods
        self._used: dict[str, Counter[tuple[str, str]]] = {}

    def left(self, pod: PodInfo, usage: Mapping[str, int]) -> Left | None:
        """The tightest quota on pods that each use this much, or None if none counts them."""
        found = []
        for quota, key, hard in self._caps(pod.namespace, pod.scope) if usage else ():
            if wanted := usage.get(key):
                used = self._used_in(pod.namespace)[quota, key]
                numbers = f"at {_amount(key, hard)}, with {_amount(key, used)} used and {_amount(key, wanted)} wanted"
                reason = f"ResourceQuota {quota} caps {key} {numbers}, so Kubernetes refuses to create the pod"
                found.append(Left(max(0, hard - used) // wanted, reason))
        return min(found, default=None)

    def add(self, namespace: str, scope: PodScope, usage: Mapping[str, int], times: int = 1) -> None:
        for quota, key, _ in self._caps(namespace, scope) if usage else ():
            self._used_in(namespace)[quota, key] += times * usage.get(key, 0)

    def count(self, pod: Pod, sign: int) -> None:
        """Adds a stored pod, or with -1 takes it away."""
        if (namespace := pod["metadata"]["namespace"]) in self._quotas and "deletionTimestamp" not in pod["metadata"]:
            with suppress(QuantityError):
                scope = pod_scope(pod["spec"], mapping(pod, "status").get("qosClass"))
                self.add(namespace, scope, usage_of(pod["spec"]), sign)

    def _used_in(self, namespace: str) -> Counter[tuple[str, str]]:
        if namespace not in self._used:
            self._used[namespace] = Counter()
            for pod in self._pods.values():
                if pod["metadata"]["namespace"] == namespace:
                    self.count(pod, 1)
        return self._used[namespace]

    def _caps(self, namespace: str, scope: PodScope) -> Iterator[tuple[str, str, int]]:
        covering = (quota for quota in self._quotas.get(namespace, {}).values() if quota.covers(scope))
        return ((quota.name, key, hard) for quota in covering for key, hard in _hard(quota))


def _hard(quota: NativeQuota) -> Iterator[tuple[str, int]]:
    if quota.charged:
        yield CHARGED, quota.charged.cap.hard * MIB
    for key, milli in quota.hard_milli:
        yield key, milli if _is_cpu(key) else milli // 1000


def _is_cpu(key: str) -> bool:
    return key in ("cpu", "requests.cpu", "limits.cpu")


def _amount(key: str, amount: int) -> str:
    name = key.removeprefix("requests.").removeprefix("limits.")
    if key == CHARGED or name in ("memory", "ephemeral-storage") or name.startswith(HUGE_PAGES):
        return f"{-(-amount // MIB)} MiB"
    return f"{amount}m" if _is_cpu(key) else str(amount)

"""Each namespace's caps, and the running totals of what its pods are granted and charged."""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from allocator.state.info import PodInfo
from gpuslice.core import names
from gpuslice.core.native_quota import CHARGED, NativeQuota
from gpuslice.core.quantity import MIB
from gpuslice.core.quota import Cap, CapUse, Granted, granted
from gpuslice.core.quota_scopes import PodScope

K = TypeVar("K")
V = TypeVar("V")


class Quotas:
    """Part of the ledger, which has it count every bound pod and every reservation."""

    def __init__(self) -> None:
        # By namespace. Only those with a cap are here.
        self.caps: dict[str, tuple[Cap, ...]] = {}
        # Called with a namespace when its caps may allow what they did not.
        self.on_freed: list[Callable[[str], None]] = []
        # Called with a namespace when one of its caps was set, changed or removed.
        self.on_changed: list[Callable[[str], None]] = []
        # By namespace, then UID. Kubernetes enforces these when a pod is created.
        self.native: dict[str, dict[str, NativeQuota]] = {}
        self._honoured: dict[str, dict[str, tuple[Cap, ...]]] = {}
        self._namespaces: dict[str, str] = {}
        # By namespace, then scope and what is counted. Kept for all, so that a new quota needs no pass over the pods.
        self._totals: dict[str, dict[tuple[PodScope, str], int]] = {}

    def observe(self, uid: str, namespace: str, caps: tuple[Cap, ...], native: NativeQuota | None) -> None:
        """Records what the ResourceQuota with this UID caps."""
        self._namespaces[uid] = namespace
        if _charged_cap(_put(self.native, namespace, uid, native)) != _charged_cap(native):
            self._changed(namespace)
        if (_put(self._honoured, namespace, uid, caps) or ()) != caps:
            self.caps.pop(namespace, None)
            if every := [cap for each in self._honoured.get(namespace, {}).values() for cap in each]:
                self.caps[namespace] = tuple(sorted(every, key=lambda cap: (cap.quota, cap.key)))
            self._changed(namespace)

    def forget(self, uid: str) -> None:
        self.observe(uid, self._namespaces.get(uid, ""), (), None)
        del self._namespaces[uid]

    def exchange(self, old: PodInfo | None, new: PodInfo | None) -> None:
        """Counts a pod's new state in place of its old one."""
        if old and new and _basis(old) == _basis(new):
            return
        for pod, sign in ((new, 1), (old, -1)):
            if pod and pod.grants:
                memory, cores = granted(pod.grants)
                for what, amount in (("memory", memory), ("cores", cores), (CHARGED, counted_mib(pod))):
                    total = self._totals.get(pod.namespace, {}).get((pod.scope, what), 0)
                    _put(self._totals, pod.namespace, (pod.scope, what), total + sign * amount)
        if old and old.grants and self._has_quota(old.namespace):
            self._freed(old.namespace)

    def uses(self, namespace: str, more: Mapping[PodScope, Granted] | None = None) -> tuple[CapUse, ...]:
        """The namespace's caps, with what its bound pods and reservations count for against each, plus `more`."""
        return tuple(CapUse(cap, self.held_under(namespace, cap, more)) for cap in self.caps.get(namespace, ()))

    def held_under(self, namespace: str, cap: Cap, more: Mapping[PodScope, Granted] | None = None) -> int:
        wanted, totals = CHARGED if cap.key == CHARGED else cap.capped, self._totals.get(namespace, {})
        held = sum(amount for (scope, what), amount in totals.items() if what == wanted and cap.covers(scope))
        return held + sum(each.of(cap.capped) for scope, each in (more or {}).items() if cap.covers(scope))

    def covering(self, pod: PodInfo) -> Hashable:
        """A key that is equal for pods which the same caps cover."""
        return (pod.namespace, pod.scope) if self._has_quota(pod.namespace) else None

    def _has_quota(self, namespace: str) -> bool:
        return namespace in self.caps or namespace in self.native

    def _changed(self, namespace: str) -> None:
        self._freed(namespace)
        for listener in self.on_changed:
            listener(namespace)

    def _freed(self, namespace: str) -> None:
        for listener in self.on_freed:
            listener(namespace)


def counted_mib(pod: PodInfo) -> int:
    """What a placed pod counts for under a quota on total-memory: its charge, or its grants if those are more."""
    return max(dict(pod.demand.resources).get(names.TOTAL_MEMORY, 0) // MIB, granted(pod.grants).memory_mib)


def _basis(pod: PodInfo) -> object:
    return pod.grants, pod.scope, pod.demand.resources


def _charged_cap(quota: NativeQuota | None) -> Cap | None:
    return quota.charged.cap if quota and quota.charged else None


def _put(by_namespace: dict[str, dict[K, V]], namespace: str, key: K, value: V | None) -> V | None:
    """Sets an entry and returns its former value. Nothing empty is kept, since namespaces come and go."""
    entries = by_namespace.setdefault(namespace, {})
    former = entries.get(key)
    if value:
        entries[key] = value
    else:
        entries.pop(key, None)
    if not entries:
        del by_namespace[namespace]
    return former

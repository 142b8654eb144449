"""Each namespace's caps, and the running totals of what its pods are granted."""

from collections.abc import Callable, Hashable, Mapping

from allocator.state.info import PodInfo
from gpuslice.core.native_quota import NativeQuota
from gpuslice.core.quota import Cap, CapUse, Granted, granted
from gpuslice.core.quota_scopes import PodScope

_NOTHING = Granted()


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
        self._native_namespaces: dict[str, str] = {}
        self._namespaces: dict[str, str] = {}
        self._by_uid: dict[str, dict[str, tuple[Cap, ...]]] = {}
        # Kept for every namespace and apart by scope, so that a new quota needs no pass over the pods.
        self._totals: dict[str, dict[PodScope, Granted]] = {}

    def set_caps(self, uid: str, namespace: str, caps: tuple[Cap, ...]) -> None:
        """Records the caps of the ResourceQuota with this UID."""
        quotas = self._by_uid.get(namespace, {})
        if quotas.get(uid, ()) == caps:
            return
        if caps:
            quotas[uid], self._namespaces[uid] = caps, namespace
        else:
            del quotas[uid], self._namespaces[uid]
        if quotas:
            self._by_uid[namespace] = quotas
            every = (cap for each in quotas.values() for cap in each)
            self.caps[namespace] = tuple(sorted(every, key=lambda cap: (cap.quota, cap.key)))
        else:
            del self._by_uid[namespace], self.caps[namespace]
        self._changed(namespace)

    def set_native(self, uid: str, namespace: str, quota: NativeQuota | None) -> None:
        known = self.native.get(namespace, {}).get(uid)
        if known and known.charged and not (quota and quota.charged and quota.charged.cap == known.charged.cap):
            self._changed(namespace)
        if quota:
            self.native.setdefault(namespace, {})[uid], self._native_namespaces[uid] = quota, namespace
        elif self._native_namespaces.pop(uid, None) is not None:
            del self.native[namespace][uid]
            if not self.native[namespace]:
                del self.native[namespace]

    def forget(self, uid: str) -> None:
        self.set_native(uid, self._native_namespaces.get(uid, ""), None)
        if uid in self._namespaces:
            self.set_caps(uid, self._namespaces[uid], ())

    def exchange(self, old: PodInfo | None, new: PodInfo | None) -> None:
        """Counts a pod's new state in place of its old one."""
        if old and new and (old.grants, old.scope) == (new.grants, new.scope):
            return
        for pod, sign in ((new, 1), (old, -1)):
            if pod and pod.grants:
                totals = self._totals.setdefault(pod.namespace, {})
                totals[pod.scope] = totals.get(pod.scope, _NOTHING).plus(granted(pod.grants), sign)
                if totals[pod.scope] == _NOTHING:
                    del totals[pod.scope]
                if not totals:
                    del self._totals[pod.namespace]
        if old and old.grants and self._has_quota(old.namespace):
            self._freed(old.namespace)

    def uses(self, namespace: str, more: Mapping[PodScope, Granted] | None = None) -> tuple[CapUse, ...]:
        """The namespace's caps, with what its bound pods and reservations count for against each, plus `more`."""
        return tuple(CapUse(cap, self.held_under(namespace, cap, more)) for cap in self.caps.get(namespace, ()))

    def held_under(self, namespace: str, cap: Cap, more: Mapping[PodScope, Granted] | None = None) -> int:
        totals = (*self._totals.get(namespace, {}).items(), *(more or {}).items())
        return sum(total.of(cap.capped) for scope, total in totals if cap.covers(scope))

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

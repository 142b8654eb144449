"""Keeps a quota on total-memory where Kubernetes' own count falls short.

Kubernetes counts nothing for a pod that was created without the webhook, nor for one that outstays its grace period.
And in a burst it can admit too many: its controller recounts from a cache that lacks the newest pods.
"""

from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.quotas import counted_mib
from allocator.state.reservation import Reservation
from gpuslice.core.quota import Cap

_NODE_LOST = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")


def why_uncovered(pod: PodInfo, ledger: Ledger) -> str:
    """Why the pod must wait although Kubernetes admitted it under its quotas. Empty if it need not."""
    if (request := pod.demand.request) is None:
        return ""
    for quota in ledger.quotas.native.get(pod.namespace, {}).values():
        if quota.charged is None or not quota.covers(pod.scope):
            continue
        cap = quota.charged.cap
        if request.most_mib is None:
            return f"ResourceQuota {cap.quota} has not counted this pod, which never met the webhook; create it again"
        own = ledger.reservations.get(pod.uid)
        held = ledger.quotas.held_under(pod.namespace, cap) - (counted_mib(own.pod) if own and own.pod.namespace else 0)
        excess = held + request.most_mib - cap.hard
        if excess > 0 and excess > _held_on_lost_nodes(pod.namespace, cap, ledger):
            return (
                f"ResourceQuota {cap.quota} allows {cap.hard} MiB, and this pod needs {request.most_mib} beside the "
                f"{held} that placed pods count for, terminating and uncharged ones included; end some, or raise it"
            )
    return ""


def has_lost_quota(reservation: Reservation, ledger: Ledger) -> bool:
    """Whether a quota of either kind has been lowered or filled since the cards were chosen."""
    return bool(ledger.over_quota(reservation) or why_uncovered(reservation.pod, ledger))


def _held_on_lost_nodes(namespace: str, cap: Cap, ledger: Ledger) -> int:
    """What pods hold that cannot finish terminating. As in Kubernetes, they do not hold up their replacements."""
    lost = (node for node in ledger.nodes.values() if any(taint.key in _NODE_LOST for taint in node.info.taints))
    pods = (pod for node in lost for pod in node.terminating_gpu_pods())
    return sum(counted_mib(p) for p in pods if p.namespace == namespace and cap.covers(p.scope))

"""Reads what Kueue marks: the queue that an object names, and why one of Kueue's Workloads is not admitted."""

import re
from collections.abc import Mapping

from gpuslice.core.errors import quoted
from gpuslice.core.rawjson import mapping, sequence

API = "kueue.x-k8s.io/v1beta2"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
GATE_PREFIX = "kueue.x-k8s.io/"
RECIPE = "docs/tasks/kueue.md"
_UNCOVERED = re.compile(r"resource (\S+) unavailable in ClusterQueue")


def queue_of(obj: object) -> str:
    """The LocalQueue that an object or a template is labelled for, or ""."""
    queue = mapping(obj, "metadata", "labels").get(QUEUE_LABEL)
    return queue if isinstance(queue, str) else ""


def is_gated(pod: object) -> bool:
    """Whether a scheduling gate of Kueue's holds the pod."""
    gates = sequence(pod, "spec", "schedulingGates")
    return any(str(mapping(gate).get("name")).startswith(GATE_PREFIX) for gate in gates)


def waits_for(queue: str) -> str:
    """Says that something waits for this queue, which may not be known."""
    return f"waits for Kueue to admit it to {f'the queue {quoted(queue)}' if queue else 'its queue'}"


def why_held(workload: Mapping[str, object]) -> list[str] | None:
    """Kueue's own words on a Workload that waits, which may be none yet. None if it is admitted or has finished."""
    conditions = {str(mapping(each).get("type")): mapping(each) for each in sequence(workload, "status", "conditions")}
    true = {kind for kind, each in conditions.items() if each.get("status") == "True"}
    if "Finished" in true or ("Admitted" in true and "Evicted" not in true):
        return None
    telling = ["Evicted"] * ("Evicted" in true) + ["Admitted" if "QuotaReserved" in true else "QuotaReserved"]
    return [*dict.fromkeys(str(said) for kind in telling if (said := conditions.get(kind, {}).get("message")))]


def uncovered(reasons: list[str]) -> list[str]:
    """The resources for which, by these reasons, the ClusterQueue has no quota at all."""
    return [name for reason in reasons for name in _UNCOVERED.findall(reason)]

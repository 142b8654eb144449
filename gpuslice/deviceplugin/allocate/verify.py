"""Checks a pod's allocation record before its containers get their cards."""

from collections.abc import Iterable

from gpuslice.core import names
from gpuslice.core.allocation import Grant
from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.core.inventory import Inventory
from gpuslice.core.request.model import ALL_CORES
from gpuslice.deviceplugin.pods import CREATE_AGAIN, Pod


class Refusal(GpusliceError):
    def __init__(self, reason: str, pod: Pod | None = None) -> None:
        super().__init__(f"gpuslice gives no GPU to pod {pod}: {reason}" if pod else f"gpuslice gives no GPU: {reason}")
        self.pod = pod


def recorded_grants(pod: Pod, container: str) -> tuple[Grant, ...]:
    if pod.record_problem:
        raise Refusal(f"{pod.record_problem}; {CREATE_AGAIN}", pod)
    if pod.record is None:
        raise Refusal(
            f"it has no annotation {names.ALLOCATION}, so something else bound it to this node; "
            f"remove spec.nodeName and spec.schedulerName, then {CREATE_AGAIN}",
            pod,
        )
    grants = pod.record.containers.get(container, ())
    if not grants:
        raise Refusal(f"its record names no card for container {container}; {CREATE_AGAIN}", pod)
    if len({grant.uuid for grant in grants}) < len(grants):
        raise Refusal(f"its record names one card twice for container {container}; {CREATE_AGAIN}", pod)
    return grants


def check_room(pod: Pod, admitted: Iterable[Pod], inventory: Inventory) -> None:
    """Refuses a pod whose cards are missing, unhealthy or full.

    Outside use does not count. It may have begun since the pod was bound, and may end, while a refusal is final.
    """
    cards = {card.uuid: card for card in inventory.cards}
    skipped = {card.uuid: card.reason for card in inventory.skipped}
    # Only admitted pods count, so a false record fails its own pod and not an earlier one.
    taken = [grant for other in admitted if other.uid != pod.uid and not other.finished for grant in other.held]
    containers = pod.record.containers.values() if pod.record else ()
    for uuid, memory_mib, cores in pod.held:
        card = cards.get(uuid)
        taken_mib = sum(grant.memory_mib for grant in taken if grant.uuid == uuid)
        taken_cores = sum(grant.cores for grant in taken if grant.uuid == uuid)
        if card is None:
            problem = f"card {quoted(uuid)} is not on offer here ({skipped.get(uuid, 'this node has no such card')})"
        elif not card.healthy:
            problem = f"card {uuid} is unhealthy ({card.reason})"
        elif card.mig and any(grant.uuid == uuid for grant in taken):
            problem = f"another pod holds MIG instance {uuid}"
        elif card.mig and any(len(grants) > 1 and uuid in (g.uuid for g in grants) for grants in containers):
            problem = f"its record gives one container MIG instance {uuid} and another card"
        elif taken_mib + memory_mib > card.memory_mib:
            problem = (
                f"its record would overbook card {uuid}: it takes {memory_mib} MiB, "
                f"and other pods hold {taken_mib} of {card.memory_mib} MiB"
            )
        elif taken_cores + cores > ALL_CORES:
            problem = (
                f"its record would overbook card {uuid}: it takes {cores}% of the cores, and others {taken_cores}%"
            )
        else:
            continue
        raise Refusal(f"{problem}; {CREATE_AGAIN}", pod)

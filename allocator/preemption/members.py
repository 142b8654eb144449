"""Which pods stand or fall together."""

from collections.abc import Iterable

from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.gang import Gang


def gang_of(pod: PodInfo, ledger: Ledger) -> Gang | None:
    """The pod's gang. A group whose size is not known is none, as in placing."""
    return pod.gang if pod.gang and ledger.gangs.size(pod.gang) else None


def units_of(pods: Iterable[PodInfo], ledger: Ledger) -> list[list[PodInfo]]:
    """What evicting these bound pods comes to: each lone one, and all the running members of each gang."""
    units: dict[Gang | str, list[PodInfo]] = {}
    for pod in pods:
        if pod.ends_at is None and pod.gang not in units:
            gang = gang_of(pod, ledger)
            state = ledger.gangs.states.get(gang) if gang else None
            units[gang or pod.uid] = state.running if state else [pod]
    return [unit for unit in units.values() if unit]


def whole(pods: Iterable[PodInfo], ledger: Ledger) -> list[PodInfo]:
    return [pod for unit in units_of(pods, ledger) for pod in unit]


def is_being_placed(gang: Gang, ledger: Ledger) -> bool:
    """Whether a member has room that would outlive the eviction of the others.

    Not so the hold of one that goes alone, which can last for minutes: bind refuses it once the others are going.
    """
    waiting = ledger.gangs.states[gang].waiting if gang in ledger.gangs.states else ()
    return any(r.is_firm for uid in waiting if (r := ledger.reservations.get(uid)))


def are_whole(victims: Iterable[PodInfo], ledger: Ledger) -> bool:
    """Whether evicting just these would leave no part of a gang in place. One may have grown since they were chosen."""
    chosen = {pod.uid: pod for pod in victims}
    for unit in units_of((ledger.bound[uid] for uid in chosen if uid in ledger.bound), ledger):
        gang = gang_of(unit[0], ledger)
        if any(pod.uid not in chosen for pod in unit) or (gang and is_being_placed(gang, ledger)):
            return False
    return True


def can_be_taken_back(reserved: PodInfo, ledger: Ledger) -> bool:
    """Whether a stronger pod may have this one's reservation. Not an attempt's: others may be bound already."""
    return reserved.uid in ledger.reservations and not ledger.reservations[reserved.uid].is_firm


def waits_for_gang(pod: PodInfo, ledger: Ledger) -> bool:
    """Whether the pod is of use only with other waiting members. Not so the last one that a running gang lacks."""
    if pod.gang is None or (size := ledger.gangs.size(pod.gang) or pod.gang_size) is None:
        return False
    running = ledger.gangs.states[pod.gang].staying if pod.gang in ledger.gangs.states else []
    return len(running) + any(member.grants for member in running) < size

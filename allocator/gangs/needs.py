"""Decides how many of a gang's waiting members must be placed together."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from allocator.state.gangs import GangState, Waiting, controller_uid
from gpuslice.core.allocation import gang_tie_of
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import mapping


class Need(NamedTuple):
    # The members to choose from, in order.
    ready: list[Waiting]
    # How many of them. With 0 each is placed alone, unless some are missing.
    together: int = 0
    # How many more members must be created, ungated or bound by others first.
    missing: int = 0
    # It has been whole and still runs, so these replace members that it lost.
    replaces: bool = False


def need_of(
    state: GangState, size: int, sent: Collection[str] = (), owed: Collection[str] = (), succeeded: int = 0
) -> Need:
    """`sent` are the waiting members whose Binding is under way, and `owed` those that a partial gang was left without.

    `succeeded` counts members that have done their work, and which nothing will replace.
    """
    ready = sorted((each for each in state.ready if each.pod.uid not in sent), key=lambda m: m.pod.uid not in owed)
    running = state.staying
    lacking = size - len(running) - len(sent)
    if lacking <= 0:
        return Need(ready)
    if not owed and (sent or any(pod.grants for pod in running)):
        together = min(lacking, len(ready))
        return Need(ready, together if together > 1 else 0, replaces=True)
    if len(ready) >= lacking:
        return Need(ready, lacking)
    held_back = len(state.waiting) - len(sent) - len(ready)
    if missing := max(lacking - len(ready) - succeeded, min(held_back, lacking - len(ready))):
        return Need(ready, missing=missing)
    return Need(ready, len(ready))


def left_unbound(state: GangState) -> set[str]:
    """The members that were to be bound together with some that are, and still wait. They make the gang partial."""
    return {peer for peers in state.peers.values() for peer in peers if peer in state.waiting}


def count_succeeded(state: GangState, finished: Iterable[Pod], size: int | None) -> int:
    """How many of the gang's finished pods have succeeded, leaving out those of an earlier run under the same name.

    A pod is of this run if it has a waiting member's controller, or was placed together with one that has.
    Bare pods cannot be told apart, so each `size` of them are taken for a run that is over.
    """
    owners = {each.owner for each in state.waiting.values()}
    pods = [(controller_uid(pod) in owners, gang_tie_of(pod), mapping(pod, "status").get("phase")) for pod in finished]
    attempts = {tie.attempt for is_ours, tie, _ in pods if is_ours and tie}
    count = sum(phase == "Succeeded" for is_ours, tie, phase in pods if is_ours or (tie and tie.attempt in attempts))
    return count % size if size and owners == {""} else count

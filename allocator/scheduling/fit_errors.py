"""Why a pod does not fit, in words and numbers."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from allocator.state.demand import IN_INIT, Demand
from allocator.state.fit import Effort, TooComplex, fit, fits, holds, short_resource
from allocator.state.room import CardRoom, NodeRoom
from gpuslice.core import names
from gpuslice.core.errors import counted
from gpuslice.core.request.model import PodRequest, Share

_NUMBER = "\0"
NO_USABLE_CARD = "every card is unhealthy or cordoned"


class FitError(NamedTuple):
    """Why one node refuses a pod. Nodes that fail alike share a `wording`; a higher `available` is closer."""

    wording: str
    available: int = 0
    # False where the node offers this pod no card, however empty it gets.
    for_want_of_room: bool = True

    @classmethod
    def of(cls, before: str, available: int, after: str) -> "FitError":
        return cls(before + _NUMBER + after, max(0, available))

    @property
    def opening(self) -> str:
        """The words before the number."""
        return self.wording.partition(_NUMBER)[0]

    def __str__(self) -> str:
        return self.wording.replace(_NUMBER, str(self.available))


def fit_error(demand: Demand, room: NodeRoom) -> FitError:
    """Says why the demand does not fit this room."""
    found = _first_error(demand, room)
    if is_kept_off_by_outside_use(demand, room):
        return found._replace(wording=f"{found.wording} (it would fit but for GPU memory in use outside gpuslice)")
    return found


def is_kept_off_by_outside_use(demand: Demand, room: NodeRoom) -> bool:
    """Whether a demand that does not fit this room would, if only pods with a share used its cards."""
    if demand.request is None or not any(card.outside_mib for card in room.cards):
        return False
    # Filter asks this of every node with no pause, so the search may hardly backtrack.
    return fits(demand, room.without_outside_use(), Effort(patience=4 * len(demand.request.containers)))


def node_error(demand: Demand, room: NodeRoom) -> FitError | None:
    """Why the node offers the pod no card, where that does not depend on what its cards hold."""
    if (request := demand.request) is None:
        return None
    wanted = _wanted(request, room.cards)
    if room.closed:
        cause = room.closed
    elif not room.cards:
        cause = "no GPU is offered here"
    elif not demand.names(room.trigger):
        cause = f"the pod lacks {room.trigger}, so it was created without the webhook; create it again"
        if room.trigger != names.SLOT:
            cause = f"the device plugin here serves only pods that name {room.trigger}"
    elif all(request.selector.mig not in (None, card.mig) for card in room.cards):
        wish, which = ("requires a MIG instance", "no") if request.selector.mig else ("avoids MIG instances", "every")
        cause = f"the pod {wish}, and {which} card here is one"
    elif not wanted:
        cause = "no card matches the pod's model and UUID annotations"
    elif not any(card.usable for card in wanted):
        cause = NO_USABLE_CARD
    else:
        return None
    return FitError(cause, for_want_of_room=False)


def _first_error(demand: Demand, room: NodeRoom) -> FitError:
    request = demand.request
    if request and (found := node_error(demand, room) or _card_error(request, room.cards)):
        return found
    if short := short_resource(demand, room):
        name, amount, left = short
        if name.startswith(IN_INIT):
            cause = f"kubelet before 1.31 rejects an init container or sidecar that names {name.removeprefix(IN_INIT)}"
            return FitError(f"{cause}; upgrade kubelet, or list that resource on the node", for_want_of_room=False)
        return FitError(f"needs {amount} of {name} and the node lists {_NUMBER} left", max(0, left), left > 0)
    try:
        if fit(without_charge(demand), room) and not fit(demand, room):
            return _charge_error(demand, room)
    except TooComplex:
        return FitError("its containers can be arranged in too many ways to search; split the pod")
    if room.chooser is not None:
        return FitError("the card that the node's device plugin would pick has no room for it")
    where = "on one card" if request and request.same_card else "on the cards"
    if any(card.mig for card in room.cards):
        where += " (each takes a whole MIG instance)"
    most_free = max((card.free_mib for card in room.cards if card.takes_pods), default=0)
    return FitError(f"its containers do not fit together {where}, most free on one card is {_NUMBER} MiB", most_free)


def without_charge(demand: Demand) -> Demand:
    """The demand as if the pod might hold any amount in all."""
    return replace(demand, request=replace(demand.request, most_mib=None)) if demand.request else demand


def _charge_error(demand: Demand, room: NodeRoom) -> FitError:
    """Words the refusal of a pod that only its charge keeps out of this room."""
    too_much = f"it would hold more than its quota charge of {demand.request and demand.request.most_mib} MiB"
    if fits(demand, replace(room, cards=tuple(card.idle() for card in room.cards))):
        return FitError(f"on the cards that have room {too_much}")
    return FitError(f"{too_much}; create it again, to be charged for these cards", for_want_of_room=False)


def closest(shortfalls: Iterable[FitError]) -> dict[str, FitError]:
    """The error that comes closest to fitting, for each wording. Those for want of room come first."""
    best: dict[str, FitError] = {}
    for found in sorted(set(shortfalls), key=lambda s: (not s.for_want_of_room, -s.available, s.wording)):
        best.setdefault(found.wording, found)
    return best


def _wanted(request: PodRequest, cards: tuple[CardRoom, ...]) -> list[CardRoom]:
    return [card for card in cards if card.selected and request.selector.accepts_kind(card.model, card.mig)]


def _card_error(request: PodRequest, cards: tuple[CardRoom, ...]) -> FitError | None:
    usable = [card for card in _wanted(request, cards) if card.usable]
    for container in request.containers:
        subject = f"container {container.name} needs" if len(request.containers) > 1 else "needs"
        if found := _share_error(subject, container.share, usable):
            return found
    return None


def _instance_error(subject: str, memory: str, share: Share, cards: list[CardRoom]) -> FitError | None:
    """Why a share that fits no card gets no MIG instance. None where the other cards tell more."""
    instances = [card for card in cards if card.mig]
    only_instances = len(instances) == len(cards)
    if share.cards > 1:
        wording = f"{subject} {share.cards} cards, and a container gets at most one MIG instance"
        return FitError(wording, for_want_of_room=False) if only_instances else None
    free = [card.size_mib for card in instances if card.takes_pods and card.free_mib == card.size_mib]
    if any(map(share.fits_instance, free)):
        paid_for = any(0 < share.memory_on(card.size_mib, card.mig) <= card.size_mib for card in cards)
        wording = f"{subject} {memory}, and each free MIG instance with that is above its quota charge of {_NUMBER} MiB"
        return FitError(wording, share.charged_mib or 0, paid_for)
    if not only_instances:
        return None
    if not free:
        return FitError(f"{subject} {memory}, and every MIG instance that it may use is taken")
    return FitError(f"{subject} {memory}, the largest free MIG instance has {_NUMBER} MiB", max(free))


def _share_error(subject: str, share: Share, cards: list[CardRoom]) -> FitError | None:
    fitting = sum(card.takes_pods and holds(card, share) for card in cards)
    if fitting >= share.cards:
        return None
    memory = f"{share.memory_percent}% of a card's memory" if share.memory_mib is None else f"{share.memory_mib} MiB"
    if found := _instance_error(subject, memory, share, cards):
        return found
    if share.exclusive:
        size = "" if share.memory_mib is None else f" of {memory}"
        return FitError(f"{subject} {counted(share.cards, 'idle card')}{size}, most on one node is {_NUMBER}", fitting)
    if share.cards > 1:
        cores = f" and {share.cores} cores" if share.cores else ""
        wording = f"{subject} {share.cards} cards with {memory}{cores} free, most on one node is {_NUMBER}"
        return FitError(wording, fitting)

    roomy = [card for card in cards if share.memory_on(card.size_mib) <= card.free_mib]
    if not roomy:
        most_free = max(0, *(card.free_mib for card in cards))
        return FitError(f"{subject} {memory}, most free on one card is {_NUMBER} MiB", most_free)
    uncrowded = [card for card in roomy if card.pods < card.max_pods]
    if not uncrowded:
        most = max(card.max_pods for card in roomy)
        return FitError(f"{subject} {memory}, and every card with that free has its limit of {_NUMBER} pods", most)
    if not share.cores:
        return FitError(f"{subject} {memory}, and every card with that free has all its cores taken")
    most_cores = max(0, *(card.free_cores for card in uncrowded))
    return FitError(f"{subject} {share.cores} cores, most free on a card with {memory} is {_NUMBER}", most_cores)

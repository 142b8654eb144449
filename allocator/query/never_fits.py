"""Whether any node could hold a request if it were empty and all its cards were well."""

from collections.abc import Collection
from dataclasses import replace

from allocator.state.fit import STEPS_PER_NODE, Effort, TooComplex, assign, holds
from allocator.state.room import CardRoom
from gpuslice.core.cluster_view import NeverFits
from gpuslice.core.request.model import PodRequest


def uncharged(request: PodRequest) -> PodRequest:
    """The request as if no charge limited what it may hold."""
    containers = tuple(replace(c, share=replace(c.share, charged_mib=None)) for c in request.containers)
    return replace(request, containers=containers, most_mib=None)


def never_fits(
    request: PodRequest, nodes: Collection[tuple[CardRoom, ...]], models: Collection[str]
) -> NeverFits | None:
    """Why no node could ever hold the request, or None. `nodes` has each kind of node's accepted cards, empty."""
    largest = max((card.size_mib for cards in nodes for card in cards), default=None)
    if largest is None:
        return NeverFits("selector", models=tuple(sorted(models))) if models else None
    instances = [card.size_mib for cards in nodes for card in cards if card.mig]
    only_instances = len(instances) == sum(map(len, nodes))
    # A charge follows from the cards that exist, so it is no reason for "never".
    unlimited = uncharged(request)
    for container, share in zip(request.containers, (c.share for c in unlimited.containers), strict=True):
        most = max(sum(holds(card, share) for card in cards) for cards in nodes)
        if most == 0 and (share.memory_mib or 1) <= max(instances, default=0):
            return NeverFits("count", container, 1, mig=True)
        if most == 0:
            return NeverFits("memory", container, largest, mig=only_instances)
        if most < share.cards:
            return NeverFits("count", container, most)
    # A percentage is cut to its charge, which can decide whether containers fit together.
    request = replace(unlimited, most_mib=request.most_mib) if instances else request
    # Where the search is cut short we cannot say "never", so the pod is admitted.
    if _fits_somewhere(request, nodes) is not False:
        return None
    no_cores = replace(
        request, containers=tuple(replace(c, share=replace(c.share, cores=0)) for c in request.containers)
    )
    by_cores = no_cores != request and _fits_somewhere(no_cores, nodes) is True
    return NeverFits("together", limit=largest, mig=bool(instances), cores=by_cores)


def _fits_somewhere(request: PodRequest, nodes: Collection[tuple[CardRoom, ...]]) -> bool | None:
    """Whether one of the nodes holds all the containers. None if the search is cut short."""
    effort = Effort()
    try:
        for cards in nodes:
            if effort.steps > STEPS_PER_NODE:
                return None
            if assign(request, cards, effort=effort):
                return True
    except TooComplex:
        return None
    return False

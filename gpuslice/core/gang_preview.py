"""What admission and the commands are told of a gang, and the words that they share for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuslice.core.errors import counted, listed
from gpuslice.core.growth import Growth
from gpuslice.core.quota import OverQuota
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import PodRequest


class NewMembers(NamedTuple):
    """Like pods that are about to be created."""

    spec: Json
    labels: Json
    # None if they ask gpuslice for no GPU.
    request: PodRequest | None
    pods: int


@dataclass(frozen=True, slots=True)
class GangPreview:
    """Whether a gang would be placed now. Members that are missing are taken to be like one that is there."""

    # The bound members, and those that must join them together. Less than the stated size if some have done their
    # work, or if the gang still runs and these only replace members.
    size: int
    bound: int
    # Neither there nor about to be created.
    missing: int
    # How many more have a place, up to the size. Those with no GPU are taken to have one.
    fitting: int
    # How many of those with a GPU go to each node.
    nodes: Mapping[str, int] = field(default_factory=dict)
    # Why the next member has no place, with numbers. Empty when all have one.
    shortfall: str = ""
    over_quota: OverQuota | None = None
    # Set if it would not fit even with no other pod on the GPU nodes, and every pool at its maxNodes: how many would.
    most_ever: int | None = None
    # It would fit but for room that is saved for a longer wait.
    is_kept_out: bool = False
    # When it does not fit: the pods (namespace/name) that it could evict, disruption budgets allowing.
    victims: tuple[str, ...] = ()
    not_considered: tuple[str, ...] = ()
    # When it does not fit and pools are declared. A gang gets all the nodes that it needs, or none.
    growth: Growth | None = None

    @property
    def is_forming(self) -> bool:
        """Whether its unbound members wait for one another. Once a gang is whole, further pods are placed alone."""
        return self.bound < self.size

    @property
    def fits(self) -> bool:
        return self.bound + self.fitting >= self.size

    @property
    def fits_once_grown(self) -> bool:
        return self.fits or (self.growth is not None and self.growth.is_enough)

    @property
    def room(self) -> str:
        """Says how many members fit, and where or why no more do."""
        placed = f", counting {self.bound} already placed" if self.bound else ""
        if self.fits:
            where = listed([f"{pods} on {node}" for node, pods in sorted(self.nodes.items())], 4)
            return f"all {self.size} members fit{placed}{': ' if where else ''}{where}"
        fitting = self.bound + self.fitting
        if not fitting:
            return f"0 of {self.size} members fit: {self.shortfall}"
        fate = "no more will start" if self.bound else "none will start"
        fit = f"only {fitting} of {self.size} members {'fits' if fitting == 1 else 'fit'}{placed}"
        return f"{fit}, so {fate}; the next would wait: {self.shortfall}"

    @property
    def never(self) -> str:
        best = "no other pod on the GPU nodes" + (" and every pool at its maxNodes" if self.growth else "")
        return f"even with {best}, {self.most_ever} of {counted(self.size, 'member')} would fit"

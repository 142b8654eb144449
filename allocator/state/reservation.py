"""Room that is set aside for a pod, from the moment of a decision until the API server shows its result."""

import math
from dataclasses import dataclass
from enum import Enum

from allocator.state.info import NodeInfo, PodInfo
from gpuslice.core.allocation import Allocation


class Stage(Enum):
    # Room that evicted pods are leaving. It overlaps theirs until they have gone, so it is never bound as it stands.
    CLAIMED = "claimed"
    # The destination of a pod that is being moved. It is a stand-in's until the replacement comes, then that pod's.
    BOOKED = "booked"
    # Chosen in filter, awaiting bind.
    HELD = "held"
    # A Binding was sent or is about to be. Only evidence from the API server releases it, never time.
    BINDING = "binding"


@dataclass(slots=True)
class Reservation:
    """One pod's room on one node. Only the ledger's methods change it. Its times are monotonic."""

    pod: PodInfo
    # None for a pod that wants no card of ours.
    allocation: Allocation | None
    stage: Stage
    # When a hold or claim lapses, or when to ask the API server what became of a Binding.
    expires: float
    # The node as it was when the cards were chosen.
    node: NodeInfo
    arrivals: int
    # The bind call is still running, so nothing else may settle it.
    sending: bool = False
    # Set while the Binding may or may not land: the time by which the API server has abandoned it.
    in_doubt_until: float | None = None

    @property
    def is_ahead(self) -> bool:
        """Whether the room was set aside before filter chose it. The pod keeps it until it has somewhere to go."""
        return self.stage in (Stage.CLAIMED, Stage.BOOKED)

    @property
    def is_firm(self) -> bool:
        """Whether a stronger pod must leave it be: a Binding, or a hold in a gang's attempt, which has no expiry."""
        return self.stage is Stage.BINDING or (self.stage is Stage.HELD and self.expires == math.inf)

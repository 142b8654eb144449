"""What the planner answers."""

from typing import NamedTuple

from allocator.gangs.planning import Placed
from allocator.state.info import PodInfo
from allocator.state.room import Assignment
from gpuslice.core.allocation import Allocation
from gpuslice.core.move_plan import PlannedMove, PodRef


class Move(NamedTuple):
    # As it runs now, with its node and grants.
    pod: PodInfo
    # From `replacement_key`.
    key: str
    # Where its replacement goes. `assignment` is what `Ledger.reserve` takes for `replacement_of(pod)`.
    node: str
    assignment: Assignment
    # The same cards by UUID, under the old pod's UID.
    allocation: Allocation

    def planned(self) -> PlannedMove:
        """The move as a stored plan has it."""
        pod = self.pod
        cards = {name: tuple(grant.uuid for grant in grants) for name, grants in self.allocation.containers.items()}
        return PlannedMove(PodRef(pod.namespace, pod.name, pod.uid), pod.node, self.node, cards)


class Stay(NamedTuple):
    pod: PodInfo
    # Words that follow the pod's name, such as "has no controller to replace it".
    reason: str


class Plan(NamedTuple):
    # In the order to carry them out. None are needed if the goal is met already.
    moves: tuple[Move, ...] = ()
    # Why the goal cannot be reached. Then there are no moves, except from `drain`.
    obstacle: str = ""
    # The pods that stand in the way, or nearest in the way.
    staying: tuple[Stay, ...] = ()
    # Where the waiting pods go once the moves are made.
    placed: tuple[Placed, ...] = ()
    # False if the search was cut short: fewer moves may do, or a plan may exist after all.
    proven: bool = True
    # What kube-scheduler weighs for the waiting pods and the plan does not.
    not_considered: tuple[str, ...] = ()

    @property
    def reaches_goal(self) -> bool:
        return not self.obstacle

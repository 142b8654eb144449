"""What pools could do for pods that do not fit now, and the words that admission and the commands share for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpuslice.core.errors import counted
from gpuslice.core.quota import OverQuota


@dataclass(frozen=True, slots=True)
class Growth:
    # By pool: the fewest new nodes that take as many of the pods as any number would. Empty if none helps.
    nodes: Mapping[str, int]
    # How many of the pods fit with those nodes, counting those that fit now.
    fitting: int
    # Why the next would wait even then. Empty if all fit.
    shortfall: str = ""
    over_quota: OverQuota | None = None
    # Counting stopped early to answer in time, so more nodes may take more pods.
    at_least: bool = False
    # The nodes are enough, and fewer might be too.
    is_rough: bool = False

    @property
    def is_enough(self) -> bool:
        return not self.shortfall

    @property
    def new_nodes(self) -> str:
        each = " and ".join(f"{counted(nodes, 'new node')} of pool {pool}" for pool, nodes in self.nodes.items())
        return f"at least {each}" if self.at_least else f"about {each}" if self.is_rough else each

    def outlook(self, subject: str, before: int = 0) -> str:
        """`subject` names the pods that do not fit now, and `before` is how many of `fitting` do."""
        if not self.nodes:
            return f"no new node would help: {self.shortfall}"
        if self.is_enough:
            return f"{subject} would wait for {self.new_nodes}"
        return f"{self.new_nodes} would take {self.fitting - before} of {subject}; then {self.shortfall}"

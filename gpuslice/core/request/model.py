"""A pod's GPU request, in one form for every dialect. Requests are hashable, so that they can be cache keys."""

from dataclasses import dataclass, field

from gpuslice.core.errors import Finding
from gpuslice.core.field_path import HasPath, MapKey, child
from gpuslice.core.pods import Phase
from gpuslice.core.request.selector import ANY_CARD, CardSelector, PolicyName
from gpuslice.core.settings.dialects import Dialect, Role

ALL_CORES = 100


@dataclass(frozen=True, slots=True)
class Share:
    """The memory and cores that a container requests on each of `cards` distinct cards."""

    cards: int = 1
    # None takes `memory_percent` of whichever card is chosen.
    memory_mib: int | None = None
    memory_percent: int = 100
    cores: int = 0
    # What quota was charged for each card. No percentage and no MIG instance is granted beyond it.
    charged_mib: int | None = None
    # It cannot use a card where it would get less. Only a plan of moves sets this.
    least_mib: int = 0

    @property
    def exclusive(self) -> bool:
        return self.cores == ALL_CORES

    def memory_on(self, card_mib: int, mig: bool = False) -> int:
        """The MiB that the share takes of such a card, or 0 if it cannot use it. It takes all of a MIG instance."""
        if mig:
            paid_for = self.charged_mib is None or card_mib <= self.charged_mib
            memory = card_mib if paid_for and self.fits_instance(card_mib) else 0
        elif self.memory_mib is not None:
            memory = self.memory_mib
        else:
            memory = max(1, card_mib * self.memory_percent // 100)
            memory = memory if self.charged_mib is None else min(memory, self.charged_mib)
        return memory if memory >= self.least_mib else 0

    def held_on(self, card_mib: int, mig: bool = False) -> int:
        """The MiB of such a card that the share keeps from other pods: with 100 cores, all of it."""
        memory = self.memory_on(card_mib, mig)
        return max(memory, card_mib) if memory and self.exclusive else memory

    def fits_instance(self, instance_mib: int) -> bool:
        # Most drivers show a process one instance only, and hide it beside a whole card.
        return self.cards == 1 and (self.memory_mib or 1) <= instance_mib


@dataclass(frozen=True, slots=True)
class Origin(HasPath):
    """Where and how a share was written, so that messages can name the user's own field."""

    field: str
    position: int
    # Such as spec.containers[0].resources.limits
    path: str
    dialect: Dialect

    def path_of(self, role: Role) -> str:
        return self.finding("", role).path

    def finding(self, message: str, role: Role | None = None) -> Finding:
        """A finding about the share, or about the one resource of it that has this role."""
        name = self.dialect.resources.get(role) if role else None
        return Finding(child(self.keyed_path, MapKey(name)) if name else self.keyed_path, message)


@dataclass(frozen=True, slots=True)
class ContainerRequest:
    name: str
    phase: Phase
    share: Share
    origin: Origin | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class PodRequest:
    # Only the GPU containers, in the order they start.
    containers: tuple[ContainerRequest, ...]
    same_card: bool = False
    selector: CardSelector = ANY_CARD
    # None follows the install's policy.
    node_policy: PolicyName | None = None
    card_policy: PolicyName | None = None
    # The most that the pod may hold over all its cards, as `Share.held_on` counts it. None sets no limit.
    most_mib: int | None = None
    # The MiB and cores that its namespace's caps have left for its grants. Only the allocator sets it.
    allowance: tuple[int, int] | None = None

    def allows(self, share: Share, card_mib: int, mig: bool = False) -> bool:
        """Whether one of its shares would stay within `most_mib` if all its cards were like this one.

        A card is ruled out too if it alone would exceed the allowance.
        """
        if (left := self.allowance) and (share.memory_on(card_mib, mig) > left[0] or share.cores > left[1]):
            return False
        return self.most_mib is None or share.cards * share.held_on(card_mib, mig) <= self.most_mib

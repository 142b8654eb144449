"""Turns one container's resource amounts into a share, by the rules of its dialect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gpuslice.core.errors import Finding
from gpuslice.core.quantity import MIB
from gpuslice.core.request.model import ALL_CORES, Origin, Share
from gpuslice.core.settings.dialects import Preset, Role

BYTES_FROM = 1_000_000
# Far above any hardware, and low enough that a pod's total in bytes fits the 64 bits Kubernetes counts in.
MOST_CARDS = 64
MOST_MEMORY_MIB = 2**30


@dataclass(slots=True)
class ParsedShare:
    """One container's amounts by role, and the problems and warnings found in them."""

    origin: Origin
    amounts: Mapping[Role, int]
    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)

    def share(self) -> Share | None:
        """The container's share. None if it requests no GPU, or if its request is invalid."""
        share = _MEANINGS[self.origin.dialect.base](self)
        return None if self.problems else share

    def name(self, role: Role) -> str:
        return self.origin.dialect.resources[role]

    def refuse(self, role: Role, message: str) -> None:
        self.problems.append(self.origin.finding(message, role))

    def warn(self, role: Role, message: str) -> None:
        self.warnings.append(self.origin.finding(message, role))

    def at_most(self, role: Role, most: int, meaning: str) -> int | None:
        amount = self.amounts.get(role)
        if amount is not None and amount > most:
            self.refuse(role, f"{amount} is above the limit of {most}; it is {meaning}")
        return amount

    def cards(self) -> int | None:
        return self.at_most("count", MOST_CARDS, "a number of cards on one node")

    def memory_mib(self) -> int:
        amount = self.amounts.get("memory", 0)
        dialect = self.origin.dialect
        memory = -(-amount // MIB) if amount >= BYTES_FROM else amount * dialect.memory_unit_mib
        if memory > MOST_MEMORY_MIB:
            self.refuse("memory", f"{memory} MiB is more than any card has; write {dialect.memory_unit} or, say, 16Gi")
        return memory


def _hami(reading: ParsedShare) -> Share | None:
    if reading.amounts.keys() == {"priority"}:
        reading.refuse(
            "priority", f"a priority alone asks for no GPU; remove it, and ask with {reading.name('memory')}"
        )
    elif (priority := reading.amounts.get("priority", 0)) > 1:
        reading.refuse("priority", f"{priority} is above the limit of 1, and a priority has no effect; remove it")
    elif "priority" in reading.amounts:
        reading.warn("priority", f"{priority} has no effect, since gpuslice passes it to no container; remove it")
    return _counted_share(reading, percentage_wins=False, whole_memory_is_exclusive=True)


def _volcano_vgpu(reading: ParsedShare) -> Share | None:
    return _counted_share(reading, percentage_wins=True, whole_memory_is_exclusive=False)


def _counted_share(reading: ParsedShare, *, percentage_wins: bool, whole_memory_is_exclusive: bool) -> Share | None:
    cards = reading.cards()
    memory = reading.memory_mib()
    percent = reading.at_most("memoryPercent", 100, "a percentage of one card's memory")
    cores = reading.at_most("cores", ALL_CORES, f"a percentage of one card; ask for more with {reading.name('count')}")
    if cards == 0:
        if memory or percent or cores:
            reading.refuse("count", "0 cards cannot hold the share asked for beside it; write 1, or remove the share")
        return None

    if memory and percent:
        ignored: Role = "memory" if percentage_wins else "memoryPercent"
        used: Role = "memoryPercent" if percentage_wins else "memory"
        reading.warn(ignored, f"ignored, because {reading.name(used)} is also set; keep one of them")
        memory, percent = (0, percent) if percentage_wins else (memory, 0)
    if memory:
        return Share(cards or 1, memory_mib=memory, cores=cores or 0)
    # A count alone is how Kubernetes has always asked for whole cards.
    only_counts = reading.amounts.keys() <= {"count", "priority"}
    if not percent and cores != ALL_CORES and not only_counts:
        state = "0" if "memory" in reading.amounts else "not set"
        unit = reading.origin.dialect.memory_unit
        reading.warn("memory", f"{state}, so this container claims a whole card's memory; set it, in {unit}, to share")
    percent = percent or 100
    if cores is None:
        cores = ALL_CORES if whole_memory_is_exclusive and percent == 100 else 0
    return Share(cards or 1, memory_percent=percent, cores=cores)


def _tencent(reading: ParsedShare) -> Share | None:
    cores = reading.at_most("cores", MOST_CARDS * ALL_CORES, "100 for each card on one node") or 0
    memory = reading.memory_mib()
    cards, part = divmod(cores, ALL_CORES)
    if cards and part:
        nearest = f"{cards * ALL_CORES} or {(cards + 1) * ALL_CORES}"
        reading.refuse("cores", f"{cores} is more than one card, and whole cards come in hundreds; write {nearest}")
    elif cards:
        return Share(cards, cores=ALL_CORES)
    elif cores and memory:
        return Share(memory_mib=memory, cores=cores)
    elif cores:
        unit = reading.origin.dialect.memory_unit
        reading.refuse("memory", f"required with {cores} {reading.name('cores')}; set it, in {unit}")
    elif memory:
        reading.refuse("cores", f"required with {reading.name('memory')}; set it between 1 and 99")
    return None


def _memory_or_cards(reading: ParsedShare) -> Share | None:
    cards = reading.cards()
    memory = reading.memory_mib()
    if cards and memory:
        reading.refuse("count", f"whole cards cannot be combined with {reading.name('memory')}; keep one of them")
    if cards:
        return Share(cards, cores=ALL_CORES)
    return Share(memory_mib=memory) if memory else None


_MEANINGS: dict[Preset, Callable[[ParsedShare], Share | None]] = {
    "hami": _hami,
    "aliyun": _memory_or_cards,
    "tencent": _tencent,
    "volcano": _memory_or_cards,
    "volcano-vgpu": _volcano_vgpu,
}

"""Computes what Kueue charges for a pod when it is configured as in examples/kueue, under this install's names."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuslice.core.errors import counted
from gpuslice.core.pods import Phase, peak
from gpuslice.core.request.model import ALL_CORES
from gpuslice.core.settings.install import Settings

# A container's phase, and its amount of each served resource.
Written = tuple[Phase, Mapping[str, int]]


class Charge(NamedTuple):
    """The memory of a pod's shares, the cores that it names, and its whole cards."""

    memory_mib: int = 0
    cores: int = 0
    cards: int = 0

    def __str__(self) -> str:
        parts = (f"{self.memory_mib} MiB", counted(self.cores, "core"), counted(self.cards, "whole card"))
        return " and ".join(part for part, amount in zip(parts, self, strict=True) if amount) or "nothing"


def kueue_charge(containers: Sequence[Written], settings: Settings) -> Charge | None:
    """None if the pod names a percentage, which no queue covers.

    Kueue adds up each resource over the containers first, and only then multiplies memory and cores by the count.
    """
    named = {name for _, amounts in containers for name in amounts}
    total = {name: peak((phase, amounts.get(name, 0)) for phase, amounts in containers) for name in named}
    memory_mib = cores = hundredths_of_cards = 0
    for name, amount in total.items():
        dialect, role = settings.resources[name]
        # Volcano's count stands only alone, so the recipe does not multiply by it.
        times = 1 if dialect.base == "volcano" else total.get(dialect.resources.get("count", ""), 1)
        if role == "memoryPercent" and amount:
            return None
        if role == "count":
            hundredths_of_cards += amount * ALL_CORES
        elif role == "cores":
            cores += amount * times
            hundredths_of_cards += amount if dialect.base == "tencent" else 0
        elif role == "memory":
            memory_mib += amount * times * dialect.memory_unit_mib
            hundredths_of_cards -= 0 if dialect.base in ("aliyun", "volcano") else amount * times * ALL_CORES
    return Charge(memory_mib, cores, max(0, -(-hundredths_of_cards // ALL_CORES)))

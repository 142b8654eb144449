"""What a device plugin has measured on its node, as it answers `GET /usage`. Nothing here is stored in the cluster.

A report names cards by UUID and pods by UID only, so reports of several nodes merge, and one is filtered by its keys.
None always means unknown, never zero. Cores are out of 100, the whole of one card's time.
"""

from collections.abc import Container, Iterable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from pydantic.alias_generators import to_camel

from gpuslice.core.confinement import FormatError

USAGE_PATH = "/usage"

_Cores = Annotated[float, Field(ge=0, le=100)]
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Part(BaseModel):
    # Unknown keys are ignored and missing ones are unknown, so that the two ends may be of different releases.
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, extra="ignore", frozen=True)


class CardUsage(_Part):
    """One card's use, by anyone."""

    memory_bytes: NonNegativeInt | None = None
    cores: _Cores | None = None


class ShareUsage(_Part):
    """One container's use of one card. The peaks are those of its pod's `observed_seconds`."""

    memory_bytes: NonNegativeInt | None = None
    peak_memory_bytes: NonNegativeInt | None = None
    cores: _Cores | None = None
    peak_cores: _Cores | None = None
    # Allocations that the limiter has refused it, by its own count.
    refusals: NonNegativeInt | None = None


class PodUsage(_Part):
    # By container name, then by card UUID.
    containers: dict[str, dict[str, ShareUsage]] = {}
    # How long it has not computed: 0 while it does. None if a card of its cannot be measured.
    idle_seconds: _Seconds | None = None
    # How long the plugin has watched it run. That is less than its age if the plugin started later.
    observed_seconds: _Seconds = 0


class UsageReport(_Part):
    # By card UUID.
    cards: dict[str, CardUsage] = {}
    # By pod UID.
    pods: dict[str, PodUsage] = {}

    def encode(self) -> bytes:
        return self.model_dump_json(by_alias=True, exclude_none=True).encode()

    @classmethod
    def decode(cls, text: bytes | str) -> "UsageReport":
        """Raises FormatError."""
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:200]
            raise FormatError(f"not a usage report: {where}{': ' if where else ''}{first['msg']}") from None

    @classmethod
    def merged(cls, reports: Iterable["UsageReport"]) -> "UsageReport":
        whole = cls()
        for report in reports:
            whole.cards.update(report.cards)
            whole.pods.update(report.pods)
        return whole

    def only(self, *, cards: Container[str], pods: Container[str]) -> "UsageReport":
        """The part about these card UUIDs and pod UIDs."""
        return UsageReport(
            cards={uuid: card for uuid, card in self.cards.items() if uuid in cards},
            pods={uid: pod for uid, pod in self.pods.items() if uid in pods},
        )

"""The pod annotation gpuslice.io/allocation: the cards chosen for a pod, and what the pod holds of each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.errors import quoted
from gpuslice.core.pods import Phase, containers_of, peak
from gpuslice.core.rawjson import Json, annotations_of, mapping
from gpuslice.core.stored import Format, FormatError, take

ALLOCATION_FORMAT = Format(version=1)


class Grant(NamedTuple):
    """An amount of one card."""

    uuid: str
    memory_mib: int
    cores: int = 0

    def to_json(self) -> Json:
        return {"uuid": self.uuid, "memoryMiB": self.memory_mib, "cores": self.cores}

    @classmethod
    def from_json(cls, value: object) -> "Grant":
        return cls(take(value, "uuid", str), take(value, "memoryMiB", int), take(value, "cores", int, 0))


class GangTie(NamedTuple):
    """How a pod was placed together with other members of its gang."""

    # The same for all of them.
    attempt: str
    # The UIDs of a few of the others. If one of those is still unbound, the gang is partial.
    peers: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Allocation:
    """A pod's allocation record: the grants of each container, by its name."""

    pod_uid: str
    node: str
    containers: Mapping[str, tuple[Grant, ...]]
    gang: GangTie | None = None

    def encode(self) -> str:
        containers = {name: [grant.to_json() for grant in grants] for name, grants in self.containers.items()}
        gang = {"gang": self.gang._asdict()} if self.gang else {}
        return ALLOCATION_FORMAT.encode({"podUID": self.pod_uid, "node": self.node, "containers": containers, **gang})

    @classmethod
    def decode(cls, text: str) -> "Allocation":
        with ALLOCATION_FORMAT.decoding(text, names.ALLOCATION) as value:
            written = take(value, "containers", dict)
            containers = {name: tuple(map(Grant.from_json, take(written, name, list))) for name in written}
            gang = take(value, "gang", dict, {})
            tie = GangTie(take(gang, "attempt", str), tuple(map(str, take(gang, "peers", list)))) if gang else None
            return cls(take(value, "podUID", str), take(value, "node", str), containers, tie)

    def held(self, spec: Json) -> tuple[Grant, ...]:
        """What the pod with this spec holds of each of its cards."""
        return held_per_card((c.phase, self.containers.get(c.name, ())) for c in containers_of(spec))


def held_per_card(containers: Iterable[tuple[Phase, Iterable[Grant]]]) -> tuple[Grant, ...]:
    """Adds up the grants of containers, given in start order, card by card."""
    by_card: dict[str, list[tuple[Phase, Grant]]] = {}
    for phase, grants in containers:
        for grant in grants:
            by_card.setdefault(grant.uuid, []).append((phase, grant))
    return tuple(
        Grant(uuid, peak((p, g.memory_mib) for p, g in grants), peak((p, g.cores) for p, g in grants))
        for uuid, grants in by_card.items()
    )


def allocation_of(pod: Mapping[str, object]) -> Allocation | None:
    """The pod's allocation record, if any. Raises FormatError unless it names this pod's UID and node."""
    text = annotations_of(pod).get(names.ALLOCATION)
    if text is None:
        return None
    allocation = Allocation.decode(text)
    if allocation.pod_uid != mapping(pod, "metadata").get("uid"):
        raise FormatError(f"annotation {names.ALLOCATION} was made for another pod, UID {quoted(allocation.pod_uid)}")
    if allocation.node != mapping(pod, "spec").get("nodeName"):
        raise FormatError(f"annotation {names.ALLOCATION} was made for another node, {quoted(allocation.node)}")
    return allocation


def gang_tie_of(pod: Mapping[str, object]) -> GangTie | None:
    """What the pod's record says of its gang. None also where the record is unreadable, or was made for another pod."""
    try:
        allocation = allocation_of(pod)
    except FormatError:
        return None
    return allocation.gang if allocation else None

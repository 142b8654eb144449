"""Weighs a pod's other resources as kube-scheduler's NodeResourcesFit does: CPU, memory, pods, and any other by name.

A DeviceClass changes nothing here. A GPU pod gets that class's resource only on a node that lists it too.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from allocator.state.demand import PODS, Demand
from allocator.state.info import NodeInfo
from allocator.state.snapshot import Snapshot
from gpuslice.core.pods import HUGE_PAGES
from gpuslice.core.quantity import MIB

_TITLES = {"cpu": "CPU", "memory": "host memory"}


class Shortage(NamedTuple):
    """A resource of which a node has too little left, in the unit that messages use."""

    resource: str
    needed: int
    free: int
    allocatable: int
    unit: str

    @classmethod
    def of(cls, resource: str, needed: int, free: int, allocatable: int) -> "Shortage":
        if resource in ("memory", "ephemeral-storage") or resource.startswith(HUGE_PAGES):
            return cls(resource, -(-needed // MIB), max(0, free) // MIB, allocatable // MIB, " MiB")
        return cls(resource, needed, max(0, free), allocatable, "m" if resource == "cpu" else "")

    @property
    def title(self) -> str:
        return _TITLES.get(self.resource, self.resource)

    @property
    def need(self) -> str:
        return "room for a pod" if self.resource == PODS else f"{self.needed}{self.unit} of {self.title}"


def shortages(demand: Demand, node: NodeInfo, snapshot: Snapshot) -> Iterator[Shortage]:
    """Each resource for which kube-scheduler would refuse the node."""
    room = snapshot.room(node.name)
    if demand.cpu_milli > max(0, room.free_cpu_milli):
        yield Shortage.of("cpu", demand.cpu_milli, room.free_cpu_milli, node.cpu_milli)
    if demand.memory_bytes > max(0, room.free_memory_bytes):
        yield Shortage.of("memory", demand.memory_bytes, room.free_memory_bytes, node.memory_bytes)
    for resource, needed in demand.others:
        if needed > (free := snapshot.left(node.name, resource)):
            yield Shortage.of(resource, needed, free, node.resources.get(resource, 0))


def has_host_room(demand: Demand, node: str, snapshot: Snapshot) -> bool:
    return snapshot.room(node).has_host_room(demand) and most_pods(demand, node, snapshot, 1) > 0


def most_pods(demand: Demand, node: str, snapshot: Snapshot, wanted: int) -> int:
    """How many such pods, up to `wanted`, the resources that rooms leave out allow on the node."""
    for resource, needed in demand.others:
        if (wanted := min(wanted, snapshot.left(node, resource) // needed)) <= 0:
            return 0
    return wanted


def beyond_every_node(demand: Demand, nodes: Collection[NodeInfo]) -> Shortage | None:
    """A resource of which none of these nodes would have enough, even with no pod on it."""

    def needs() -> Iterator[tuple[str, int, int]]:
        yield "cpu", demand.cpu_milli, max(node.cpu_milli for node in nodes)
        yield "memory", demand.memory_bytes, max(node.memory_bytes for node in nodes)
        for resource, needed in demand.others:
            yield resource, needed, max(node.resources.get(resource, 0) for node in nodes)

    return next((Shortage.of(resource, needed, 0, most) for resource, needed, most in needs() if needed > most), None)

"""Reads Alibaba's cluster-trace-gpu-v2023 and draws arrivals from it, by its authors' method.

The trace accompanies Weng et al., "Beware of Fragmentation: Scheduling GPU-Sharing Workloads with Fragmentation
Gradient Descent", USENIX ATC 2023. GPU amounts are thousandths of a card.
"""

import csv
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpuslice.core.errors import GpusliceError
from gpuslice.core.request.model import ALL_CORES

WHOLE = 1000
T = TypeVar("T")


class Node(NamedTuple):
    cpu_milli: int
    memory_mib: int
    cards: int
    model: str
    card_size: int = WHOLE


class Pod(NamedTuple):
    cpu_milli: int
    memory_mib: int
    cards: int
    share: int
    # Empty accepts any.
    models: frozenset[str] = frozenset()
    cores: int = 0

    @property
    def demand(self) -> int:
        return self.cards * self.share


class Life(NamedTuple):
    pod: Pod
    seconds: float
    # The trace calls it latency-sensitive.
    is_service: bool


def read_nodes(path: Path) -> list[Node]:
    nodes = _read(
        path, lambda r: Node(_amount(r, "cpu_milli"), _amount(r, "memory_mib"), _amount(r, "gpu"), r["model"])
    )
    if not capacity(nodes):
        raise GpusliceError(f"{path}: no node has a GPU")
    return nodes


def read_pods(path: Path) -> list[Pod]:
    def pod(row: dict[str, str]) -> Pod:
        cards = _amount(row, "num_gpu")
        share = int(row["gpu_milli"]) if cards else 0
        if cards and not 0 < share <= WHOLE:
            raise ValueError(f"gpu_milli is {share}; a pod with cards wants 1 to {WHOLE}")
        models = frozenset(filter(None, (row.get("gpu_spec") or "").split("|")))
        return Pod(
            _amount(row, "cpu_milli"), _amount(row, "memory_mib"), cards, share, models, ALL_CORES * (share == WHOLE)
        )

    pods = _read(path, pod)
    if not any(each.demand for each in pods):
        raise GpusliceError(f"{path}: no pod wants a GPU")
    return pods


def read_lives(path: Path) -> list[Life]:
    """The pods of `read_pods`, with what the list says of their history."""

    def history(row: dict[str, str]) -> tuple[int, bool]:
        started = _amount(row, "scheduled_time" if row["scheduled_time"] else "creation_time")
        return max(0, _amount(row, "deletion_time") - started), row["qos"] == "LS"

    return [Life(pod, *more) for pod, more in zip(read_pods(path), _read(path, history), strict=True)]


def _amount(row: dict[str, str], column: str) -> int:
    if (amount := int(row[column])) < 0:
        raise ValueError(f"{column} is {amount}; write 0 or more")
    return amount


def _read(path: Path, convert: Callable[[dict[str, str]], T]) -> list[T]:
    try:
        with path.open(newline="") as file:
            rows = csv.DictReader(file)
            try:
                found = [convert(row) for row in rows]
            except KeyError as error:
                raise GpusliceError(f"{path}: the column {error} is missing; are --nodes and --pods swapped?") from None
            except (ValueError, TypeError) as error:
                raise GpusliceError(f"{path}:{rows.line_num}: {error}") from None
    except OSError as error:
        raise GpusliceError(f"{path}: {error.strerror}") from None
    if not found:
        raise GpusliceError(f"{path}: it has no rows")
    return found


def capacity(nodes: Sequence[Node]) -> int:
    return sum(node.cards * node.card_size for node in nodes)


def arrivals(pods: Sequence[Pod], limit: float, chance: random.Random) -> list[Pod]:
    """The list shuffled, then topped up with draws from itself, or thinned, to a GPU demand of `limit`."""
    order = chance.sample(pods, len(pods))
    total = sum(pod.demand for pod in order)
    if total > limit:
        while total > limit:
            total -= order.pop().demand
        return order
    while total + (pod := chance.choice(pods)).share <= limit:
        order.append(pod)
        total += pod.demand
    return order


def with_mixed_cards(nodes: Sequence[Node], pods: Sequence[Pod], chance: random.Random) -> tuple[list[Node], list[Pod]]:
    """Our own variation: cards of three sizes, shares as fixed amounts of memory, and cores drawn apart from them."""
    grown = []
    for node in nodes:
        scale = chance.choice((1, 1.5, 3))
        cpu, memory = int(node.cpu_milli * scale), int(node.memory_mib * scale)
        grown.append(node._replace(cpu_milli=cpu, memory_mib=memory, card_size=int(WHOLE * scale)))
    return grown, [pod._replace(cores=chance.choice((0, 10, 25, 50))) if pod.cards else pod for pod in pods]

"""Draws clusters and workloads that are unlike the trace, to check a policy on what it was not tuned for.

The seed decides the mix of machines, the applications, and how popular each is. Every card counts as 1,000.
"""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.replay.trace import WHOLE, Node, Pod
from gpuslice.core.request.model import ALL_CORES

_APPLICATIONS = 40
_PODS_PER_PHASE = 2000
_GIB = 1024

_DENSE = Node(192_000, 2048 * _GIB, 8, "H100")
_OLDER = Node(96_000, 1152 * _GIB, 8, "A100")
_QUAD = Node(48_000, 384 * _GIB, 4, "L40S")
_PAIR = Node(32_000, 128 * _GIB, 2, "L4")
_SINGLE = Node(16_000, 64 * _GIB, 1, "L4")
_WIDE = Node(224_000, 1536 * _GIB, 16, "A16")
_FAT_QUAD = Node(128_000, 1024 * _GIB, 4, "H200")
_LEAN = Node(64_000, 512 * _GIB, 8, "RTX")
_TRIPLE = Node(40_000, 256 * _GIB, 3, "A30")

_Application = Callable[[random.Random], Pod]


def _pod(cpus: float, gib: float, cards: int = 0, share: int = 0, models: Sequence[str] = ()) -> Pod:
    return Pod(round(1000 * cpus), round(_GIB * gib), cards, share, frozenset(models), ALL_CORES * (share == WHOLE))


def _small_model(chance: random.Random) -> Pod:
    return _pod(chance.choice((1, 2, 4, 6)), chance.choice((4, 8, 16, 32)), 1, chance.randrange(100, 925, 25))


def _large_model(chance: random.Random) -> Pod:
    cards, models = chance.choice((1, 1, 2, 2, 4, 8)), chance.choice(((), (), ("H100", "A100")))
    return _pod(cards * chance.choice((4, 6, 8)), cards * chance.choice((32, 48, 64)), cards, WHOLE, models)


def _training(chance: random.Random) -> Pod:
    cards = chance.choice((1, 2, 4, 4, 8, 8))
    return _pod(cards * chance.choice((6, 8, 10, 11)), cards * chance.choice((48, 64, 90)), cards, WHOLE)


def _notebook(chance: random.Random) -> Pod:
    share = chance.choice((125, 125, 250, 250, 333, 500, WHOLE))
    return _pod(chance.choice((1, 2, 2, 4, 8)), chance.choice((4, 8, 16, 32)), 1, share)


def _transcoding(chance: random.Random) -> Pod:
    return _pod(chance.randint(4, 14), chance.choice((8, 16, 24)), 1, chance.randrange(200, 800, 50))


def _no_gpu(chance: random.Random) -> Pod:
    cpus = chance.choice((0.5, 1, 2, 4, 8, 16))
    return _pod(cpus, cpus * chance.choice((2, 4, 8)))


def _fine_tuning(chance: random.Random) -> Pod:
    cards = chance.choice((1, 1, 2, 3, 4))
    return _pod(cards * chance.randint(3, 16), cards * chance.randrange(20, 125, 5), cards, WHOLE)


def _embedding(chance: random.Random) -> Pod:
    return _pod(chance.choice((0.5, 1, 3, 5)), chance.choice((6, 12, 40, 60)), 1, chance.randrange(150, 700, 10))


def _rendering(chance: random.Random) -> Pod:
    models = chance.choice(((), ("RTX",), ("RTX", "L40S"), ("L40S", "A16")))
    return _pod(chance.randint(2, 12), chance.choice((12, 24, 48)), 1, chance.choice((300, 400, 600, WHOLE)), models)


def _simulation(chance: random.Random) -> Pod:
    cards = chance.choice((1, 2, 4, 6, 8))
    return _pod(cards * chance.choice((2, 5, 7, 14)), cards * chance.choice((16, 32, 56)), cards, WHOLE)


def _preprocessing(chance: random.Random) -> Pod:
    return _pod(chance.randint(3, 24), chance.choice((16, 48, 96, 160)))


class Family(NamedTuple):
    machines: tuple[Node, ...]
    # The kinds of application in each phase, with their weights. The phases arrive one after another.
    phases: tuple[dict[_Application, int], ...]


_SERVING: dict[_Application, int] = {_small_model: 6, _large_model: 3, _no_gpu: 1}
_TRAINING: dict[_Application, int] = {_training: 7, _notebook: 2, _no_gpu: 1}
_NOTEBOOKS: dict[_Application, int] = {_notebook: 16, _training: 1, _no_gpu: 2}
_DAY: dict[_Application, int] = {_embedding: 3, _notebook: 2}
_NIGHT: dict[_Application, int] = {_simulation: 2, _fine_tuning: 1, _preprocessing: 1}
FAMILIES = {
    # These five have had a part in tuning `pack`.
    "serving": Family((_DENSE, _OLDER, _QUAD, _SINGLE), (_SERVING,)),
    "training": Family((_DENSE, _OLDER, _QUAD), (_TRAINING,)),
    "notebooks": Family((_OLDER, _QUAD, _PAIR, _SINGLE), (_NOTEBOOKS,)),
    "cpuHeavy": Family((_DENSE, _OLDER, _QUAD, _PAIR), ({_transcoding: 3, _large_model: 1, _no_gpu: 4},)),
    "shifting": Family((_DENSE, _OLDER, _QUAD, _PAIR), (_NOTEBOOKS, _TRAINING, _SERVING)),
    # These five have not. Replace any that comes to have one.
    "retrieval": Family((_FAT_QUAD, _LEAN, _TRIPLE), ({_embedding: 8, _fine_tuning: 1},)),
    "fineTuning": Family((_FAT_QUAD, _LEAN, _TRIPLE, _OLDER), ({_fine_tuning: 6, _embedding: 3, _preprocessing: 2},)),
    "rendering": Family((_LEAN, _QUAD, _WIDE), ({_rendering: 8, _simulation: 1, _no_gpu: 1},)),
    "science": Family((_WIDE, _FAT_QUAD, _LEAN), ({_simulation: 3, _notebook: 2, _preprocessing: 5},)),
    "dayAndNight": Family((_DENSE, _LEAN, _FAT_QUAD, _TRIPLE), (_DAY, _NIGHT, _DAY, _NIGHT)),
}


def generate(family: Family, nodes: int, seed: int) -> tuple[list[Node], list[Pod]]:
    """A cluster of this many nodes, and a pod list that has an equal part for each phase."""
    chance = random.Random(seed)
    cluster = chance.choices(family.machines, [chance.uniform(1, 3) for _ in family.machines], k=nodes)
    pods = []
    for phase in family.phases:
        applications = [draw(chance) for draw in chance.choices(list(phase), list(phase.values()), k=_APPLICATIONS)]
        popularity = [1 / rank for rank in range(2, 2 + _APPLICATIONS)]
        pods += chance.choices(applications, popularity, k=_PODS_PER_PHASE)
    return cluster, pods

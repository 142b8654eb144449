"""Who shares the simulated card, and what each should get."""

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.compute_card import Container, Workload

SETTLING_SECONDS = 10


@dataclass(frozen=True)
class Case:
    containers: Mapping[str, Container]
    # Percent of the card's time, in the order of `containers`.
    due: tuple[int, ...]
    strict: bool = False
    # Measuring begins SETTLING_SECONDS after this.
    changes_at: int = 0


def _case(*tenants: tuple[int, Workload], due: tuple[int, ...] = (), strict: bool = False) -> Case:
    containers = {f"c{index}": Container(cores, [workload]) for index, (cores, workload) in enumerate(tenants)}
    return Case(containers, due or tuple(cores for cores, _ in tenants), strict)


SHORT = Workload(0.005, pause=0.0002)
DEEP = Workload(0.0005, ahead=0.5)
LONG = Workload(0.2)
GRAPHS = Workload(0.03, ahead=0.03)
BURSTY = Workload(0.01, every=0.1)

# The controller's constants were chosen on these, with seeds below 100.
TUNING = {
    "25 and 75, short kernels": _case((25, SHORT), (75, SHORT)),
    "25 and 75, deep queues": _case((25, DEEP), (75, DEEP)),
    "25 and 75, 200 ms kernels": _case((25, LONG), (75, LONG)),
    "25 and 75, graphs": _case((25, GRAPHS), (75, GRAPHS)),
    "25 deep queue, 75 short kernels": _case((25, DEEP), (75, SHORT)),
    "25 short kernels, 75 deep queue": _case((25, SHORT), (75, DEEP)),
    "25 in four processes, 75 in one": Case({"a": Container(25, [GRAPHS] * 4), "b": Container(75, [SHORT])}, (25, 75)),
    "strict 25, short kernels": _case((25, SHORT), strict=True),
    "strict 25, deep queue": _case((25, DEEP), strict=True),
    "strict 25, 200 ms kernels": _case((25, LONG), strict=True),
    "25 alone": _case((25, GRAPHS), due=(100,)),
    "25 and 25": _case((25, SHORT), (25, GRAPHS), due=(50, 50)),
    "25, and a 75 that uses 10": _case((25, GRAPHS), (75, BURSTY), due=(90, 10)),
    "25, and no cores": _case((25, GRAPHS), (0, GRAPHS), due=(25, 75)),
    "25, then a 75 arrives": Case(
        {"a": Container(25, [GRAPHS]), "b": Container(75, [SHORT], arrives=20)}, (25, 75), changes_at=20
    ),
    "25, then its 75 leaves": Case(
        {"a": Container(25, [DEEP]), "b": Container(75, [SHORT], leaves=20)}, (100, 0), changes_at=20
    ),
}

_STEPS = Workload(0.06, pause=0.002)
_TINY = Workload(0.0008, pause=0.00004)
_QUEUE = Workload(0.001, ahead=1.0)
_HALF_SECOND = Workload(0.5)
_REPLAYS = Workload(0.012, ahead=0.1)

# These took no part in choosing them.
HELD_OUT = {
    "25 and 75, 60 ms steps": _case((25, _STEPS), (75, _STEPS)),
    "25 and 75, a sync every 0.8 ms": _case((25, _TINY), (75, _TINY)),
    "25 and 75, queues of 1 s": _case((25, _QUEUE), (75, _QUEUE)),
    "25 and 75, 500 ms kernels": _case((25, _HALF_SECOND), (75, _HALF_SECOND)),
    "25 graphs, 75 a sync every 0.8 ms": _case((25, _REPLAYS), (75, _TINY)),
    "25 a sync every 0.8 ms, 75 graphs": _case((25, _TINY), (75, _REPLAYS)),
    "25 in eight processes, 75 in two": Case(
        {"a": Container(25, [_STEPS] * 8), "b": Container(75, [_REPLAYS] * 2)}, (25, 75)
    ),
    "10, 20, 30 and 40, mixed": _case((10, _REPLAYS), (20, _STEPS), (30, _HALF_SECOND), (40, _QUEUE)),
    "strict 25, 60 ms steps": _case((25, _STEPS), strict=True),
    "strict 25, queue of 1 s": _case((25, _QUEUE), strict=True),
    "25, and a 75 that serves 30": _case((25, _REPLAYS), (75, Workload(0.015, every=0.05)), due=(70, 30)),
    "25, and a 75 half on the CPU": _case((25, _REPLAYS), (75, Workload(0.01, pause=0.01)), due=(50, 50)),
    "25 queue of 30 s, 75 steps": _case((25, Workload(0.2, ahead=30)), (75, _STEPS)),
}

from collections.abc import Callable, Sequence
from statistics import median, quantiles
from typing import Annotated

import typer

from benchmarks.command import AsJson, progress, report, run
from benchmarks.limiter.setups import SHARE_MIB, Setup, parse_others, setups
from gpuslice.core.rawjson import Json


def measure(plain: Setup, limited: Sequence[Setup], rounds: int, calls: int) -> Json:
    room = {setup.name: setup.largest_allocation_mib() for setup in limited}
    # Enough for the module and one allocation at a time, under the library that leaves least.
    nearly_all = min(room.values()) - 8

    def each_call(what: str, count: int, held_mib: int) -> Callable[[Setup], float]:
        return lambda setup: float(setup.run("workload", what, count, held_mib)[0])

    cases: dict[str, Callable[[Setup], float]] = {
        "launchNanoseconds": each_call("launch", 10 * calls, 2),
        "allocateAndFreeNanoseconds": each_call("allocate", calls, 2),
        "allocateAndFreeInAFullShareNanoseconds": each_call("allocate", max(calls // 10, 1), nearly_all),
        "startWithoutCudaMicroseconds": lambda setup: setup.run("idle")[1] / 1000,
        "startWithCudaMicroseconds": lambda setup: setup.run("workload", "start", 1, 2)[1] / 1000,
    }
    result: Json = {"rounds": rounds, "shareMiB": SHARE_MIB, "largestAllocationMiB": room}
    for name, case in cases.items():
        progress(name)
        result[name] = _compare(case, plain, limited, rounds)
    return result


def _compare(case: Callable[[Setup], float], plain: Setup, limited: Sequence[Setup], rounds: int) -> Json:
    """The median with no library, and the quartiles of what each library adds to the same round's figure."""
    order = [plain, *limited]
    samples: dict[str, list[float]] = {setup.name: [] for setup in order}
    for _ in range(rounds):
        for setup in order:
            samples[setup.name].append(case(setup))
        order.append(order.pop(0))
    base = samples.pop(plain.name)
    result: Json = {plain.name: round(median(base), 1)}
    for name, found in samples.items():
        low, middle, high = quantiles((a - b for a, b in zip(found, base, strict=True)), method="inclusive")
        result[name] = {"adds": round(middle, 1), "quartiles": [round(low, 1), round(high, 1)]}
    return result


def main(
    other: Annotated[
        list[str] | None,
        typer.Option(
            help=f"'NAME=LIBRARY VARIABLE=VALUE...': another preloaded library, set to a limit of {SHARE_MIB} MiB. "
            "It runs in an empty folder of its own."
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=2, help="Processes for each figure and library.")] = 101,
    calls: Annotated[int, typer.Option(min=1, help="Allocations in a process, and a tenth of its launches.")] = 5000,
    as_json: AsJson = False,
) -> None:
    """What the limiter adds to a launch, an allocation and a process's start, over the stand-in driver."""
    with setups(parse_others(other or [])) as (plain, *limited):
        report(measure(plain, limited, rounds, calls), as_json)


if __name__ == "__main__":
    run(main)

"""How near the compute controller brings containers to their cores, on a simulated card."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Annotated

import typer

from benchmarks.command import AsJson, progress, report, run
from benchmarks.compute_card import Driver, simulate
from benchmarks.compute_cases import HELD_OUT, SETTLING_SECONDS, TUNING, Case
from gpuslice.core.rawjson import Json

TARGET_POINTS = 5
_STRETCH_SECONDS = 10


def measure(case: Case, seeds: Iterable[int], seconds: int, driver: Driver) -> Json:
    """In percent of the card's time. An error is the largest distance of any container from its due."""
    start = case.changes_at + SETTLING_SECONDS

    def error(done: Mapping[str, list[float]], first: int, length: int) -> float:
        got = (100 * fmean(parts[first : first + length]) for parts in done.values())
        return max(abs(one - due) for one, due in zip(got, case.due, strict=True))

    runs = [simulate(case.containers, start + seconds, seed, driver, strict=case.strict) for seed in seeds]
    ungated = simulate({name: replace(c, cores=0) for name, c in case.containers.items()}, start + seconds, 0, driver)
    errors = [error(done, start, seconds) for done in runs]
    stretches = range(start, start + seconds, _STRETCH_SECONDS)
    return {
        "due": list(case.due),
        "ungated": [round(100 * fmean(parts[start:])) for parts in ungated.values()],
        "got": [round(100 * fmean(fmean(done[name][start:]) for done in runs), 1) for name in case.containers],
        "worstError": round(max(errors), 1),
        "misses": sum(one > TARGET_POINTS for one in errors),
        "errorOver10s": round(fmean(error(done, first, _STRETCH_SECONDS) for done in runs for first in stretches), 1),
    }


def table(rows: Mapping[str, Json]) -> str:
    columns = list(next(iter(rows.values())))
    lines = [["case", *columns], ["---", *["---:"] * len(columns)]]
    for name, row in rows.items():
        lines.append([name, *(" / ".join(map(str, v)) if isinstance(v, list) else str(v) for v in row.values())])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each case.")] = 10,
    first_seed: int = 1000,
    seconds: Annotated[int, typer.Option(min=_STRETCH_SECONDS, help="Measured in each run.")] = 120,
    tuning: Annotated[bool, typer.Option(help="Run the cases that the controller was tuned on.")] = False,
    sample_seconds: Annotated[float, typer.Option(min=0.01, help="The driver's sample period.")] = Driver.period,
    names_last: Annotated[bool, typer.Option(help="A sample of an idle instant names who ran last.")] = True,
    as_json: AsJson = False,
) -> None:
    """Prints what each container is due, and what it gets."""
    driver = Driver(sample_seconds, names_last)
    rows = {}
    for name, case in (TUNING if tuning else HELD_OUT).items():
        progress(name)
        rows[name] = measure(case, range(first_seed, first_seed + seeds), seconds, driver)
    if as_json:
        report(rows, as_json)
    else:
        print(table(rows))


if __name__ == "__main__":
    run(main)

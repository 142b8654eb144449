"""The compute controller on the simulated card, where time is virtual, and once over the stand-in driver."""

import json
import subprocess
import sys

import pytest

from benchmarks.compute import TARGET_POINTS, measure, table
from benchmarks.compute_card import Driver
from benchmarks.compute_cases import TUNING


@pytest.mark.parametrize(
    "name",
    [
        "25 and 75, short kernels",
        "25 deep queue, 75 short kernels",
        "25 in four processes, 75 in one",
        "strict 25, deep queue",
        "25, then a 75 arrives",
    ],
)
def test_containers_get_their_cores_only_because_of_the_gates(name):
    # The samples' noise in a single minute is half the target.
    row = measure(TUNING[name], range(4), 60, Driver())
    assert row["got"] == pytest.approx(row["due"], abs=TARGET_POINTS)
    assert row["ungated"] != pytest.approx(row["due"], abs=4 * TARGET_POINTS)


def test_the_table_shows_that_a_container_gets_the_card_which_its_neighbour_left():
    row = measure(TUNING["25, then its 75 leaves"], [0], 10, Driver())
    assert row["got"] == pytest.approx([100, 0], abs=2)
    assert table({"left": row}).splitlines()[2].startswith(f"| left | 100 / 0 | 100 / 0 | {row['got'][0]} / 0.0 |")


@pytest.mark.slow
def test_the_throttle_holds_back_graphs_through_the_library():
    options = ["--only", "strict 25, graphs", "--settling", "5", "--seconds", "5", "--json"]
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.compute_live", *options])
    assert json.loads(printed)["strict 25, graphs"] == pytest.approx([25], abs=2 * TARGET_POINTS)

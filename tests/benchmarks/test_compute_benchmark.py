"""The compute controller on the simulated card. Time is virtual, so these are repeatable."""

import pytest

from benchmarks.compute import TARGET_POINTS, measure, table
from benchmarks.compute_card import Driver
from benchmarks.compute_cases import TUNING


@pytest.mark.parametrize(
    "name",
    [
        "25 and 75, short kernels",
        "25 and 75, 200 ms kernels",
        "25 deep queue, 75 short kernels",
        "25 in four processes, 75 in one",
        "strict 25, deep queue",
        "25, and no cores",
        "25, then a 75 arrives",
    ],
)
def test_containers_get_their_cores_only_because_of_the_gates(name):
    row = measure(TUNING[name], [0, 1], 60, Driver())
    assert row["got"] == pytest.approx(row["due"], abs=TARGET_POINTS)
    assert row["ungated"] != pytest.approx(row["due"], abs=4 * TARGET_POINTS)


def test_the_table_shows_that_a_container_gets_the_card_which_its_neighbour_left():
    row = measure(TUNING["25, then its 75 leaves"], [0], 10, Driver())
    assert table({"left": row}).splitlines()[2].startswith("| left | 100 / 0 | 100 / 0 | 100.0 / 0.0 |")

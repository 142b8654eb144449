"""At a toy size. It shows that the benchmark times only libraries that enforce, and times nothing itself."""

import dataclasses

import pytest

from benchmarks.limiter.__main__ import measure
from benchmarks.limiter.setups import OURS, SHARE_MIB, parse_others, setups
from gpuslice.core.errors import GpusliceError


@pytest.fixture(scope="module")
def everything():
    with setups({}) as found:
        yield found


def test_each_figure_is_reported_for_a_library_that_refuses_past_its_share(everything):
    plain, *limited = everything
    result = measure(plain, limited, rounds=2, calls=10)
    assert all(SHARE_MIB / 2 < mib < SHARE_MIB for mib in result["largestAllocationMiB"].values())
    figures = [figure for name, figure in result.items() if name.endswith("seconds")]
    assert [list(figure) for figure in figures] == [[plain.name, *OURS]] * 5


def test_a_library_that_does_not_enforce_is_not_timed(everything):
    with pytest.raises(GpusliceError, match="does not refuse"):
        measure(everything[0], everything[:1], rounds=2, calls=10)


def test_a_library_that_logs_is_not_timed(everything):
    plain, ours, _ = everything
    with pytest.raises(GpusliceError, match="in silence"):
        measure(plain, [dataclasses.replace(ours, env={**ours.env, "LD_DEBUG": "statistics"})], rounds=2, calls=10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "write 'NAME=LIBRARY"),
        ("library.so", "write 'NAME=LIBRARY"),
        (f"a={__file__} LIMIT", "write 'NAME=LIBRARY"),
        (f"gpuslice={__file__}", "a new name"),
        ("a=no-such-library.so", "not a file"),
    ],
)
def test_a_bad_peer_is_refused(text, message):
    with pytest.raises(GpusliceError, match=message):
        parse_others([text])

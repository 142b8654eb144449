"""Each thing that the fault tests look for is found when it is there."""

import pytest

from gpuslice.core import names
from tests.builders import tenant
from tests.cluster import gpu_pod
from tests.faults.gangs import GangHistory, can_pack, gang
from tests.faults.storm import CARD_MIB, CARDS, Witness, unsettled

HALF = CARD_MIB // 2


def waiting(pods):
    for pod in pods:
        limits = pod["spec"]["containers"][0]["resources"]["limits"]
        limits[names.TOTAL_MEMORY] = f"{next(iter(limits.values()))}Mi"
    return pods


def bound(pod, card):
    placed = tenant(pod["metadata"]["name"], f"n-{card}", CARD_MIB)
    placed["metadata"]["labels"] = pod["metadata"]["labels"]
    return placed


def test_a_partial_gang_is_found_whether_the_rest_wait_or_are_gone():
    a, b = waiting(gang("g", [CARD_MIB] * 2))

    assert unsettled([bound(a, 0), b]) == unsettled([bound(a, 0)]) == ["g is partial"]
    assert unsettled([bound(a, 0), bound(b, 1)]) == []


@pytest.mark.parametrize(("shares", "is_stuck"), [([HALF] * 2, True), ([HALF] * 3, False)])
def test_a_gang_that_waits_is_found_just_if_it_fits(shares, is_stuck):
    others = [bound(gpu_pod(f"p{n}"), n) for n in range(CARDS - 1)]
    members = waiting(gang("g", shares))

    assert bool(unsettled(others + members)) == is_stuck
    assert unsettled(others + members[:1]) == []


def test_packing_tries_every_way():
    assert can_pack([4, 3, 3, 2], [6, 6]) and can_pack([2, 3, 3, 4], [6, 6])
    assert not can_pack([4, 4, 4], [6, 6])


def test_a_member_that_is_bound_before_the_last_exists_is_found():
    (a, b), early, in_time = gang("g", [CARD_MIB] * 2), GangHistory(), GangHistory()
    for history, events in ((early, [a, bound(a, 0), b]), (in_time, [a, b, bound(a, 0), bound(b, 1)])):
        for pod in events:
            history.see([pod])

    assert (early.early, early.were_whole) == ({"g"}, set())
    assert (in_time.early, in_time.were_whole) == (set(), {"g"})


def test_an_overbooked_card_is_found():
    witness = Witness(None)

    witness.judge({pod["metadata"]["name"]: bound(pod, 0) for pod in gang("g", [CARD_MIB] * 2)})

    assert witness.violations == [f"n-0 holds {2 * CARD_MIB} MiB"]

"""In simulated time."""

from benchmarks.starvation import simulate


def test_saved_room_bounds_the_wait_of_large_pods_that_small_ones_otherwise_overtake_for_ever():
    without, saved = (simulate(after, nodes=1, hours=1.7) for after in (None, 300))
    assert without["largeStillWaiting"] >= 2 and without["longestWaitSeconds"] > 3000
    assert (saved["largePlaced"], saved["largeStillWaiting"]) == (3, 0)
    # The setting, the longest life of a tenant, and two ticks.
    assert saved["longestWaitSeconds"] <= 300 + 900 + 60
    assert saved["percentGranted"] > 0.9 * without["percentGranted"]

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.core.inventory import Card, Inventory
from gpuslice.core.quantity import MIB
from gpuslice.core.settings.install import settings_from
from gpuslice.deviceplugin.allocate.verify import check_room
from gpuslice.deviceplugin.devices.nvml import CardProbe
from gpuslice.deviceplugin.devices.probe import NodeProbe
from gpuslice.deviceplugin.pods import Pod
from gpuslice.deviceplugin.usage.outside import STEP_MIB, Estimate, Figure, OutsideUse, next_figure
from tests.deviceplugin.builders import pod, raw_pod

UID = "0a1b2c3d-0000-4000-8000-123456789abc"
HOST, IN_POD, UNTRACED = 1, 2, 3
CGROUPS = {HOST: "0::/user.slice", IN_POD: f"0::/kubepods/pod{UID}/{'ab' * 32}", UNTRACED: ""}
INVENTORY = Inventory((Card("GPU-a", 0, "T4", 16000),))


def tenant(card="GPU-a", **fields):
    """Its status names no container yet."""
    return pod("tenant", {"main": [(card, 4096)]}, uid=UID, **fields)


def unrecorded(limits):
    raw = raw_pod("other", {"main": []}, uid=UID, recorded=False)
    raw["spec"]["containers"][0]["resources"]["limits"] = limits
    return Pod.read(raw)


def watching(**settings):
    outside = OutsideUse(settings_from(settings), CGROUPS.get)

    def at(now, processes, pods=(), unlisted=0, **traits):
        listed = {pid: mib * MIB for pid, mib in (processes or {}).items()}
        used = sum(listed.values()) + unlisted * MIB
        reading = CardProbe("GPU-a", "T4", memory_mib=16000, used_bytes=used, processes=listed, **traits)
        survey = NodeProbe({} if processes is None else {0: reading})
        return outside.review(INVENTORY, survey, pods, now).cards[0].outside_mib

    return at


@pytest.mark.parametrize(
    ("processes", "pods", "unlisted", "expected"),
    [
        pytest.param({HOST: 8000}, [], 0, 8192, id="a process of the node"),
        pytest.param({HOST: 15990}, [], 0, 16000, id="never more than the card"),
        pytest.param({HOST: 512}, [], 0, 0, id="a display server"),
        pytest.param({HOST: 1000, IN_POD: 4000}, [tenant()], 0, 1024, id="beside a tenant"),
        pytest.param({IN_POD: 9000}, [tenant()], 0, 0, id="a tenant over its share"),
        pytest.param({IN_POD: 4000}, [tenant(deletionTimestamp="2026-01-01T00:00:00Z")], 0, 0, id="terminating"),
        pytest.param({IN_POD: 4000}, [tenant("GPU-b")], 0, 4096, id="a pod on a card that is not its own"),
        pytest.param({IN_POD: 4000}, [tenant(status={"phase": "Failed"})], 0, 4096, id="left by a finished pod"),
        pytest.param({IN_POD: 4000}, [unrecorded({"nvidia.com/gpu": "0"})], 0, 4096, id="a pod with no request"),
        pytest.param({IN_POD: 4000}, [unrecorded({"nvidia.com/gpu": "1"})], 900, 0, id="an earlier plugin's pod"),
        pytest.param({UNTRACED: 9000}, [tenant()], 0, 0, id="an untraced process may be the tenant's"),
        pytest.param({}, [tenant()], 9000, 0, id="so may unlisted memory"),
        pytest.param({UNTRACED: 1000}, [], 1000, 2048, id="but not on a card with no tenant"),
    ],
)
def test_what_counts_when_the_plugin_starts(processes, pods, unlisted, expected):
    assert watching()(0, processes, pods, unlisted) == expected


def test_an_old_drivers_reserve_is_not_outside_use():
    assert watching()(0, {}, unlisted=700, reserve_known=False) == 0


def test_use_within_the_headroom_is_not_rounded_past_it():
    assert [watching(headroomMiB=600)(0, {HOST: mib}) for mib in (600, 601)] == [0, 768]


def test_use_is_taken_once_it_has_lasted_and_given_back_once_it_has_ended():
    at = watching()
    steps = [(0, 0), (2, 8000), (31, 8000), (32, 8000), (70, 7800), (110, 7800), (112, 400), (141, 400), (142, 400)]
    assert [at(now, {HOST: mib}) for now, mib in steps] == [0, 0, 0, 8192, 8192, 8192, 8192, 8192, 0]


def test_the_process_of_a_pod_not_yet_seen_or_just_gone_is_not_counted():
    at = watching()
    known = {0: [], 100: [], 104: [tenant()], 200: [tenant()], 202: [], 220: []}
    assert {at(now, {IN_POD: 4000} if now else {}, pods) for now, pods in known.items()} == {0}


def test_unlisted_use_outlasts_a_tenants_arrival_and_never_becomes_the_tenants():
    at = watching()
    assert at(0, {}, unlisted=10240) == 10240
    assert [at(now, {}, [tenant()], unlisted=10240 + 4096) for now in (40, 80)] == [10240, 10240]
    assert [at(now, {}, [tenant()], unlisted=4096) for now in (120, 160)] == [10240, 0]


def test_a_figure_stands_while_the_card_or_the_pods_cannot_be_read():
    at = watching()
    assert [at(0, {HOST: 1024}), at(50, None), at(100, None), at(150, {}, None), at(200, {}, None)] == [1024] * 5


def test_a_pod_that_was_bound_before_the_use_was_known_still_gets_its_card():
    at = OutsideUse(settings_from({}), CGROUPS.get)
    full = at.review(INVENTORY, NodeProbe({0: CardProbe("GPU-a", "T4", processes={HOST: 15000 * MIB})}), [], 0)
    assert full.cards[0].outside_mib > 16000 - 4096
    check_room(tenant(), [], Inventory.decode(full.encode()))


SECONDS, TOLERANCE = 10, 512
# Use that stays at one level for some probes, a second apart.
LEVELS = st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 25)), min_size=1, max_size=12)


def figures(uses):
    figure, published = Figure(), []
    for now, mib in enumerate(uses):
        figure = next_figure(figure, Estimate(mib, mib), now, SECONDS, TOLERANCE)
        assert len(figure.estimates) <= SECONDS + 1
        published.append(figure.mib)
    return published


@given(LEVELS)
def test_changes_are_spaced_and_rest_on_use_that_lasted(levels):
    uses = [mib for mib, probes in levels for _ in range(probes)]
    published = [0, *figures(uses)]
    changes = [(now, old, new) for now, (old, new) in enumerate(pairwise(published)) if old != new]
    assert all(later[0] - earlier[0] >= SECONDS for earlier, later in pairwise(changes))
    for now, old, new in changes:
        recent = uses[max(0, now - SECONDS) : now + 1]
        assert min(recent) > max(new - STEP_MIB, TOLERANCE) if new > old else max(recent) <= max(new, TOLERANCE)


@given(LEVELS, st.integers(0, 3000))
def test_steady_use_ends_up_covered_whatever_came_before(levels, steady):
    final = figures([*(mib for mib, probes in levels for _ in range(probes)), *[steady] * (2 * SECONDS + 1)])[-1]
    assert final == 0 if steady <= TOLERANCE else steady <= final < steady + 2 * STEP_MIB


@given(st.integers(TOLERANCE + 1, 3000), st.lists(st.tuples(st.integers(0, STEP_MIB), st.integers(1, 25))))
def test_use_that_wavers_by_a_step_is_written_at_most_twice(base, levels):
    published = [0, *figures([base + more for more, probes in levels for _ in range(probes)])]
    assert sum(old != new for old, new in pairwise(published)) <= 2


@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 5000), st.integers(0, 5000)), max_size=8))
def test_a_tenants_memory_is_never_outside_use_however_it_shows(probes):
    at = watching(plugin={"outsideUse": {"seconds": 0, "toleranceMiB": 0}})
    for now, (traced, untraced, unlisted) in enumerate(probes):
        assert at(now, {IN_POD: traced, UNTRACED: untraced}, [tenant()], unlisted) == 0

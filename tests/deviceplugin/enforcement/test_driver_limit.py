"""What the plugin makes of the driver's answers in conftest.py. test_on_a_real_kubelet has the stand-in's."""

import asyncio

import pytest

from gpuslice.deviceplugin.enforcement.driver_limit import DriverLimit
from gpuslice.deviceplugin.enforcement.folders import CannotEnforce
from tests.deviceplugin.enforcement.test_cgroups import UID, tree


@pytest.fixture
def driver(limiting, tmp_path):
    tree(tmp_path, f"kubepods/pod{UID}")
    return limiting


async def test_each_card_that_takes_a_limit_gets_one(driver, tmp_path):
    limit = DriverLimit(tmp_path)
    assert [await limit.why_unavailable(cards) for cards in (["a"], ["a", "old"])] == ["", "too old; upgrade"]
    assert await limit.apply(UID, {"a": 1, "old": 2, "b": 3})
    assert driver.limits == {("a", f"pod{UID}"): 1, ("b", f"pod{UID}"): 3}
    assert not await limit.apply("another", {"a": 1})
    assert await limit.apply("another", {"old": 1})


async def test_a_node_with_no_cgroup_v2_is_skipped(driver, tmp_path):
    (tmp_path / "cgroup.controllers").unlink()
    assert "cgroup v2" in await DriverLimit(tmp_path).why_unavailable(["a"])
    assert await DriverLimit(tmp_path).apply(UID, {"a": 1})
    assert driver.calls == []


@pytest.mark.parametrize(
    ("uuid", "words"), [("inexact", "read back as 8"), ("deaf", "as no limit"), ("forbidden", "Insufficient")]
)
async def test_a_limit_that_does_not_take_is_an_error_with_a_way_out(driver, tmp_path, uuid, words):
    with pytest.raises(CannotEnforce, match=f"{words}.*plugin.driverLimit"):
        await DriverLimit(tmp_path).apply(UID, {uuid: 7})


async def test_a_hung_card_costs_one_thread_and_harms_no_other(driver, tmp_path):
    limit = DriverLimit(tmp_path, patience_seconds=0.05)
    for _ in range(3):
        with pytest.raises(CannotEnforce, match="no answer"):
            await limit.apply(UID, {"hung": 1})
    limit._patience_seconds = 30
    assert await limit.apply(UID, {"a": 1})
    # Once its call is overdue, the probe loop does not wait for it again.
    assert "no answer" in await asyncio.wait_for(limit.why_unavailable(["a", "hung"]), 10)
    assert driver.calls.count("hung") == 1


async def test_a_card_that_refuses_only_when_a_limit_is_set_does_without(driver, tmp_path):
    limit = DriverLimit(tmp_path)
    assert await limit.apply(UID, {"unsupported": 1, "a": 2})
    assert driver.limits == {("a", f"pod{UID}"): 2}
    assert await limit.why_unavailable(["unsupported"]) == "not offered; use others"


async def test_pods_that_start_together_take_turns(driver, tmp_path):
    limit = DriverLimit(tmp_path)
    assert all(await asyncio.gather(*(limit.apply(UID, {"a": 1}) for _ in range(8))))

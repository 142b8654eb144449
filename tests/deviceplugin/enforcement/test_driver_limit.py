"""What the plugin makes of the driver's answers, which are given here. test_on_a_real_kubelet has the stand-in's."""

import threading

import pytest

from gpuslice.deviceplugin.devices.memory_limits import NoMemoryLimits
from gpuslice.deviceplugin.devices.nvml import NvmlError
from gpuslice.deviceplugin.enforcement import driver_limit
from gpuslice.deviceplugin.enforcement.driver_limit import DriverLimit
from gpuslice.deviceplugin.enforcement.folders import CannotEnforce
from tests.deviceplugin.enforcement.test_cgroups import UID, tree


class Driver:
    def __init__(self):
        self.limits, self.calls, self.thawed = {}, [], threading.Event()

    def read_limit(self, uuid, cgroup):
        self.calls.append(uuid)
        if uuid == "old":
            raise NoMemoryLimits("too old; upgrade")
        if uuid == "hung":
            self.thawed.wait()
        return self.limits.get((uuid, cgroup.name))

    def set_limit(self, uuid, cgroup, amount):
        if uuid == "forbidden":
            raise NvmlError("Insufficient Permissions")
        if uuid != "deaf":
            self.limits[uuid, cgroup.name] = amount + (uuid == "inexact")


@pytest.fixture
def driver(monkeypatch, tmp_path):
    tree(tmp_path, f"kubepods/pod{UID}")
    driver = Driver()
    monkeypatch.setattr(driver_limit, "read_limit", driver.read_limit)
    monkeypatch.setattr(driver_limit, "set_limit", driver.set_limit)
    yield driver
    driver.thawed.set()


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
    assert driver.calls.count("hung") == 1

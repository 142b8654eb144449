import threading

import pytest

from gpuslice.deviceplugin.devices.memory_limits import NoMemoryLimits
from gpuslice.deviceplugin.devices.nvml import NvmlError
from gpuslice.deviceplugin.enforcement import driver_limit


class Limiting:
    """The driver's answers about its memory limits. Each card behaves as its UUID says."""

    def __init__(self):
        self.limits, self.calls, self.thawed = {}, [], threading.Event()

    def read_limit(self, uuid, cgroup):
        self.calls.append(uuid)
        if uuid == "old":
            raise NoMemoryLimits("too old; upgrade")
        if uuid == "hung":
            self.thawed.wait()
        if uuid == "confused" and not self.thawed.is_set():
            raise NvmlError("Unknown Error")
        return self.limits.get((uuid, cgroup.name))

    def set_limit(self, uuid, cgroup, amount):
        if uuid == "forbidden":
            raise NvmlError("Insufficient Permissions")
        if uuid == "unsupported":
            raise NoMemoryLimits("not offered; use others")
        if uuid != "deaf":
            self.limits[uuid, cgroup.name] = amount + (uuid == "inexact")


@pytest.fixture
def limiting(monkeypatch):
    driver = Limiting()
    monkeypatch.setattr(driver_limit, "read_limit", driver.read_limit)
    monkeypatch.setattr(driver_limit, "set_limit", driver.set_limit)
    yield driver
    driver.thawed.set()

"""The throttle over a scripted NVML and clock. tests/benchmarks runs it over the library and the stand-in driver."""

import shutil
import struct
from types import SimpleNamespace

import pynvml
import pytest

from gpuslice.deviceplugin.enforcement import compute
from gpuslice.deviceplugin.enforcement.compute import STEP_SECONDS, Tenant, Throttle
from gpuslice.limiter.folder import PERIOD_SECONDS, LimitsFolder


class Driver:
    def __init__(self):
        self.now = 1.8e9
        self.users = 0
        self.error = None
        self.percents = {1: 90, 2: 10}
        self.frozen_at = None

    def nvmlInit(self):
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if self.users <= 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
        return uuid

    def nvmlDeviceGetProcessUtilization(self, card, since):
        if self.error is not None:
            raise pynvml.NVMLError(self.error)
        stamp = round((self.frozen_at or self.now) * 1e6)
        return [SimpleNamespace(pid=pid, timeStamp=stamp, smUtil=part) for pid, part in self.percents.items()]

    def run(self, throttle, tenants, seconds=STEP_SECONDS):
        for _ in range(round(seconds / STEP_SECONDS)):
            self.now += STEP_SECONDS
            throttle.step(tenants)


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    for name in vars(Driver):
        if name.startswith("nvml"):
            monkeypatch.setattr(pynvml, name, getattr(driver, name))
    monkeypatch.setattr(compute, "time", SimpleNamespace(time=lambda: driver.now))
    return driver


@pytest.fixture
def tenants(tmp_path):
    library = tmp_path / "library"
    library.touch()
    made = [Tenant(LimitsFolder(tmp_path / str(pid)), cores, frozenset({pid})) for pid, cores in ((1, 25), (2, 10))]
    for tenant in made:
        tenant.folder.create({}, library)
    return made


@pytest.fixture
def throttle(driver, tenants):
    """It has shut the first tenant's gate, and holds the second to its 10%."""
    throttle = Throttle("GPU-a", strict=True)
    driver.run(throttle, tenants, 5)
    assert gates(tenants) == [0, 0.1]
    return throttle


def gates(tenants):
    read = (struct.unpack("=QII", (tenant.folder.path / "gate").read_bytes()) for tenant in tenants)
    return [round(length / 1e9 / PERIOD_SECONDS, 3) if until else None for until, length, _ in read]


def test_closing_opens_the_gates_and_lets_go_of_nvml(driver, tenants, throttle):
    throttle.close()
    assert gates(tenants) == [None, None]
    assert driver.users == 0


def test_a_tenant_that_is_no_longer_listed_has_its_gate_opened(driver, tenants, throttle):
    driver.run(throttle, tenants[1:])
    assert gates(tenants) == [None, 0.1]


def test_a_folder_that_vanishes_harms_no_other(driver, tenants, throttle):
    shutil.rmtree(tenants[0].folder.path)
    driver.percents = {2: 100}
    driver.run(throttle, tenants, 1)
    assert gates(tenants[1:]) == [0]


def test_an_error_opens_the_gates_until_it_ends_and_is_logged_once(driver, tenants, throttle, caplog):
    driver.error = pynvml.NVML_ERROR_GPU_IS_LOST
    driver.run(throttle, tenants, 1)
    assert gates(tenants) == [None, None]
    assert throttle.problem
    assert len(caplog.records) == 1
    assert driver.users == 0
    driver.error = None
    driver.run(throttle, tenants)
    assert gates(tenants) == [0, 0.1]
    assert not throttle.problem


@pytest.mark.parametrize(
    "answer", [pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_INSUFFICIENT_SIZE]
)
def test_an_idle_card_or_a_sample_that_comes_mid_call_is_no_error(driver, tenants, throttle, answer):
    driver.error = answer
    driver.run(throttle, tenants)
    assert gates(tenants) == [0, 0.12]


def test_stale_samples_open_the_gates(driver, tenants, throttle):
    driver.frozen_at = driver.now
    driver.run(throttle, tenants, 3)
    assert gates(tenants) == [None, None]
    assert "stale" in throttle.problem


def test_nvml_is_started_again_after_another_has_shut_it_down(driver, tenants, throttle):
    driver.users = 0
    driver.run(throttle, tenants, 2 * STEP_SECONDS)
    assert gates(tenants) == [0, 0.1]
    assert driver.users == 1

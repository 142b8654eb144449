"""The sampler over a scripted NVML and clock."""

import os
import subprocess
import threading
from types import SimpleNamespace

import pynvml
import pytest
from prometheus_client import REGISTRY

from gpuslice.core.quantity import MIB
from gpuslice.core.settings.plugin import IdleSettings, OveruseSettings
from gpuslice.deviceplugin.devices.nvml import CardProbe
from gpuslice.deviceplugin.devices.probe import NodeProbe
from gpuslice.deviceplugin.usage import sampling
from gpuslice.deviceplugin.usage.meter import Meter, lists_processes
from gpuslice.deviceplugin.usage.reporter import Reporter
from gpuslice.deviceplugin.usage.sampling import UNTRACED, CardSampler, Samplers, Tracer
from tests.cluster import wait_for
from tests.deviceplugin.builders import pod

CGROUPS = {1: "a", 2: "a", 3: "b", 4: UNTRACED}


class Driver:
    """Its samples end half a second ago."""

    def __init__(self):
        self.wall, self.monotonic = 1.8e9, 0.0
        self.percents, self.error, self.rate = {}, None, 0
        self.released = threading.Event()

    def nvmlInit(self):
        pass

    def nvmlShutdown(self):
        pass

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if uuid == "GPU-hung":
            self.released.wait()
        return uuid

    def nvmlDeviceGetUtilizationRates(self, card):
        return SimpleNamespace(gpu=self.rate)

    def nvmlDeviceGetProcessUtilization(self, card, since):
        stamp = round((self.wall - 0.5) * 1e6)
        if self.error or not self.percents or stamp <= since:
            raise pynvml.NVMLError(self.error or pynvml.NVML_ERROR_NOT_FOUND)
        return [SimpleNamespace(pid=pid, timeStamp=stamp, smUtil=part) for pid, part in self.percents.items()]


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    for name in vars(Driver):
        if name.startswith("nvml"):
            monkeypatch.setattr(pynvml, name, getattr(driver, name))
    monkeypatch.setattr(sampling, "time", SimpleNamespace(time=lambda: driver.wall, monotonic=lambda: driver.monotonic))
    return driver


@pytest.fixture
def read(driver):
    sampler = CardSampler("GPU-a", CGROUPS.get)

    def read(percents, after=1):
        driver.percents = percents
        driver.wall += after
        driver.monotonic += after
        return sampler.read()

    return read


def test_each_second_of_work_is_counted_once_however_the_reads_fall(read):
    spans = [read({1: 20, 2: 10, 3: 50}, after) for after in (1, 0.3, 2, 1.2, 6)]
    assert sum(span.work["a"] for span in spans) == pytest.approx(0.3 * 10)
    assert sum(span.busy for span in spans) == pytest.approx(0.8 * 10)


def test_no_samples_on_a_quiet_card_are_no_work_and_a_sample_of_zero_is_work(read):
    assert read({})[2:] == ({}, 0)
    assert read({3: 0}).work == {"b": 0}


def test_a_nonsense_value_is_work_of_unknown_amount(driver, read):
    driver.rate = 70
    assert read({1: 2147483632, 3: 40})[2:] == ({"a": None, "b": pytest.approx(0.2)}, 0.7)


@pytest.mark.parametrize("error", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_GPU_IS_LOST])
def test_without_samples_only_the_cards_own_use_is_known(driver, read, error, caplog):
    driver.error, driver.rate = error, 40
    assert [read({})[2:], read({})[2:]] == [(None, 0.4)] * 2
    assert len(caplog.records) == 1


def test_a_card_that_stays_busy_with_no_samples_is_unknown(driver, read):
    driver.rate = 90
    assert [read({}).work for _ in range(5)] == [{}, {}, {}, None, None]
    assert read({1: 90}).work.keys() == {"a"}


def test_brief_work_that_no_sample_explains_is_unknown_each_time_and_logged_once(driver, read, caplog):
    blind = []
    for second in range(20):
        driver.rate = 60 if second % 10 == 0 else 0
        blind += [second] * (read({}).work is None)
    assert (blind, len(caplog.records)) == ([3, 13], 1)


def test_the_cards_rate_may_come_before_its_samples_and_outlast_them(driver, read):
    for rate, percents in [(60, {}), (60, {1: 60}), (60, {}), *[(0, {})] * 5]:
        driver.rate = rate
        assert read(percents).work is not None


def test_a_late_read_may_have_lost_samples(read):
    assert [read({}, after=30).work, read({}).work] == [None, {}]


def test_work_is_seen_after_the_clock_is_set_back(driver, read):
    read({1: 50})
    driver.wall -= 3600
    assert [read({1: 50}).work, read({1: 50}).work] == [None, {"a": 0.25}]


def test_a_hung_card_stops_no_other_and_costs_one_thread(driver, monkeypatch):
    monkeypatch.setattr(sampling, "READ_SECONDS", 0.01)
    samplers = Samplers(CGROUPS.get)
    try:
        for _ in range(3):
            spans = wait_for(lambda: (found := samplers.collect({"GPU-a", "GPU-hung"}))["GPU-a"] and found, "a span")
            assert spans["GPU-hung"] == []
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("samples of")]
        assert len(threads) == 2
    finally:
        samplers.stop()
        driver.released.set()
    for thread in threads:
        thread.join()


def test_a_process_is_traced_for_a_while_after_its_end(driver):
    trace = Tracer()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        cgroup = trace(process.pid)
    trace.forget_ended()
    assert trace(process.pid) == cgroup != UNTRACED
    driver.monotonic += 60
    trace.forget_ended()
    assert trace(process.pid) == UNTRACED


def test_the_work_of_an_mps_server_could_be_anyones(tmp_path):
    os.symlink("/bin/sh", server := tmp_path / "nvidia-cuda-mps-server")
    with subprocess.Popen([server, "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert Tracer()(process.pid) == UNTRACED


@pytest.mark.parametrize(
    ("fields", "listed"),
    [
        ({"used_bytes": 3 * MIB}, True),
        ({"used_bytes": 900 * MIB, "processes": {1: 5}}, True),
        ({"used_bytes": 900 * MIB, "reserve_known": False}, True),
        ({"used_bytes": 900 * MIB}, False),
        ({"used_bytes": 900 * MIB, "processes": {2: 900 * MIB}}, False),
        ({"processes": None}, False),
    ],
)
def test_memory_in_use_with_no_process_to_show_for_it_means_that_they_are_hidden(fields, listed):
    assert lists_processes(CardProbe("GPU-a", "model", **fields), traced={1}) == listed


def test_hidden_processes_leave_no_series_of_zero():
    tenant, meter = pod("lab", {"main": [("GPU-a", 1000, 0)]}), Meter(IdleSettings())
    inventory = SimpleNamespace(cards=[SimpleNamespace(uuid="GPU-a")])
    labels = {"namespace": "default", "pod": "lab", "container": "main", "uuid": "GPU-a"}
    reporter = Reporter(None, None, OveruseSettings())
    meter.stop()

    def shown(used_mib):
        survey = NodeProbe({0: CardProbe("GPU-a", "model", used_bytes=used_mib * MIB)})
        meter.update(inventory, survey, reporter.usage(inventory, survey, [tenant]).containers, [tenant])
        return [REGISTRY.get_sample_value(f"gpuslice_container_memory_{x}_bytes", labels) for x in ("used", "granted")]

    assert [shown(3), shown(900)] == [[0, 1000 * MIB], [None, 1000 * MIB]]

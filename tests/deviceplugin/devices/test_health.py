"""From the stand-in library, through the real pynvml, to the inventory."""

import asyncio
import ctypes
import os
import shutil
import threading

import pynvml
import pytest

from gpuslice.core.settings.install import settings_from
from gpuslice.deviceplugin.devices.health import CardTracker
from gpuslice.deviceplugin.devices.nvml import Nvml
from gpuslice.deviceplugin.devices.probe import Prober
from gpuslice.deviceplugin.usage.outside import OutsideUse
from gpuslice.sandbox.kubelet.nvml import StandInCard, StandInInstance, StandInNvml

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="NO STAND-IN NVML: gcc is missing")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    stand_in = StandInNvml(tmp_path_factory.mktemp("nvml"), [])
    stand_in.install()
    # pynvml asks for it by name, and gets the one that is already loaded.
    ctypes.CDLL(str(stand_in.library))
    return stand_in


class Bench:
    def __init__(self, library):
        self.library, self.cards, self.nvml = library, library.cards, Nvml()
        self.surveyor = Prober(self.nvml)
        self.configure()

    def configure(self, **plugin):
        self.tracker = CardTracker(settings_from({"plugin": plugin}).plugin)

    async def inventory(self, now=0):
        with self.library.change():
            pass
        self.survey = await self.surveyor.survey()
        self.tracker.update(self.survey, now)
        return self.tracker.inventory({})

    async def health(self, now=0):
        return {card.uuid: card.reason for card in (await self.inventory(now)).cards if not card.healthy}


@pytest.fixture
def bench(library, monkeypatch):
    monkeypatch.setenv("NVML_STAND_IN_STATE", str(library.state_file))
    library.cards[:] = [StandInCard(f"GPU-{name}", 16384, "Tesla T4") for name in "abc"]
    library.driver_version, library.driver_error = 570, 0
    bench = Bench(library)
    yield bench
    bench.nvml.close()


async def test_the_drivers_reserve_is_not_offered_and_use_changes_nothing(bench):
    bench.cards[0].reserved_mib = 400
    idle = await bench.inventory()
    assert [(card.index, card.model, card.memory_mib) for card in idle.cards[:2]] == [
        (0, "Tesla T4", 15984),
        (1, "Tesla T4", 16384),
    ]
    assert idle.warnings == ()
    bench.cards[0].processes = dict.fromkeys(range(1, 21), 100)
    assert await bench.inventory() == idle
    assert bench.survey.readings[0].processes == dict.fromkeys(range(1, 21), 100 * 2**20)


async def outside_use(bench):
    inventory = await bench.inventory()
    return [card.outside_mib for card in OutsideUse(settings_from({})).review(inventory, bench.survey, [], 0).cards]


async def test_the_reserve_is_not_outside_use_where_nvml_counts_it_as_used(bench, monkeypatch):
    def as_some_headers_describe(*arguments, read=pynvml.nvmlDeviceGetMemoryInfo):
        memory = read(*arguments)
        memory.used = memory.total - memory.free
        return memory

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", as_some_headers_describe)
    bench.cards[0].reserved_mib = bench.cards[1].reserved_mib = 600
    bench.cards[1].processes = {0: 1024}
    assert await outside_use(bench) == [0, 1024, 0]


async def test_pages_that_linux_keeps_on_a_card_that_is_a_numa_node_are_not_outside_use(bench, monkeypatch):
    bench.cards[0].processes, bench.cards[1].processes = {0: 8192}, {os.getpid(): 1024}
    assert await outside_use(bench) == [8192, 1024, 0]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetNumaNodeId", lambda card: 0)
    assert await outside_use(bench) == [0, 1024, 0]


async def test_an_old_driver_gives_the_whole_card_and_says_what_it_lacks(bench):
    bench.library.driver_version, bench.cards[0].reserved_mib = 470, 400
    inventory = await bench.inventory()
    assert (inventory.cards[0].memory_mib, inventory.cards[0].healthy) == (16384, True)
    assert ["headroomMiB" in warning for warning in inventory.warnings] == [True, False]
    assert "overuse" in inventory.warnings[1]


async def test_numa_nodes_and_nvlink_peers_are_reported(bench):
    bench.cards[0].numa, bench.cards[1].numa = 0, 65
    bench.cards[0].nvlink_group = bench.cards[2].nvlink_group = 1
    assert [(card.numa, card.nvlink) for card in (await bench.inventory()).cards] == [(0, (2,)), (65, ()), (None, (0,))]


@pytest.mark.parametrize(
    ("trait", "value", "reason"),
    [
        ("mig", True, "MIG is enabled"),
        ("memory_error", pynvml.NVML_ERROR_NOT_SUPPORTED, "plugin.fallbackMemoryMiB"),
        ("compute_mode", pynvml.NVML_COMPUTEMODE_PROHIBITED, "PROHIBITED"),
        ("error", pynvml.NVML_ERROR_NO_PERMISSION, "Insufficient Permissions"),
    ],
)
async def test_an_unusable_card_is_skipped_with_the_reason_until_that_changes(bench, trait, value, reason):
    setattr(bench.cards[1], trait, value)
    inventory = await bench.inventory()
    assert [card.uuid for card in inventory.cards] == ["GPU-a", "GPU-c"]
    assert [(card.index, reason in card.reason) for card in inventory.skipped] == [(1, True)]
    setattr(bench.cards[1], trait, 0)
    inventory = await bench.inventory()
    assert (len(inventory.cards), inventory.skipped) == (3, ())


async def test_a_configured_size_applies_only_to_cards_that_report_none(bench):
    bench.configure(fallbackMemoryMiB=5000)
    bench.cards[1].memory_error = pynvml.NVML_ERROR_NOT_SUPPORTED
    assert [card.memory_mib for card in (await bench.inventory()).cards] == [16384, 5000, 16384]


async def test_a_card_that_allows_one_process_takes_one_pod(bench):
    bench.cards[0].compute_mode = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    inventory = await bench.inventory()
    assert [card.max_pods for card in inventory.cards] == [1, None, None]
    assert "EXCLUSIVE_PROCESS" in inventory.warnings[0]


@pytest.mark.parametrize(
    ("trait", "value", "reason"),
    [
        ("error", pynvml.NVML_ERROR_GPU_IS_LOST, "NVML cannot read it: GPU is lost"),
        ("memory_error", pynvml.NVML_ERROR_UNKNOWN, "NVML cannot read it: Unknown Error"),
        ("recovery_action", 1, "the driver asks for a reset"),
        ("remap_failed", True, "a faulty memory row could not be remapped; have the card serviced"),
    ],
)
async def test_a_failing_card_stays_listed_alone_unhealthy_and_returns(bench, trait, value, reason):
    assert await bench.health() == {}
    setattr(bench.cards[0], trait, value)
    assert await bench.health() == {"GPU-a": reason}
    setattr(bench.cards[0], trait, 0)
    assert await bench.health() == {}


async def test_a_card_that_vanishes_is_not_confused_with_the_one_that_takes_its_index(bench):
    await bench.inventory()
    del bench.cards[0]
    assert await bench.health() == {"GPU-a": "NVML cannot read it: it is no longer listed"}


async def test_a_hardware_xid_rests_its_card_and_an_application_xid_does_not(bench):
    await bench.inventory()
    bench.cards[0].xids += [13, 31, 43]
    bench.cards[1].xids += [45, 48]
    assert await bench.health(now=1000) == {"GPU-b": "Xid 48; it returns after 300 s without another"}
    bench.cards[1].xids.append(64)
    assert list(await bench.health(now=1200)) == list(await bench.health(now=1499)) == ["GPU-b"]
    assert await bench.health(now=1500) == {}


async def test_a_restart_xid_and_a_pending_remapping_leave_a_card_in_use(bench):
    await bench.inventory()
    bench.cards[0].xids += [8, 63]
    assert await bench.health() == {}


async def test_where_the_driver_cannot_ask_for_a_reset_such_an_xid_lasts_until_it_is_reloaded(bench):
    bench.library.driver_version = 535
    await bench.inventory()
    bench.cards[0].xids += [94, 48]
    bench.cards[1].xids += [94]
    assert list(await bench.health(now=1000)) == ["GPU-a", "GPU-b"]
    bench.cards[0].error = pynvml.NVML_ERROR_UNKNOWN
    await bench.inventory(now=2000)
    bench.cards[0].error = 0
    [(uuid, reason)] = (await bench.health(now=10**6)).items()
    assert uuid == "GPU-a" and reason.startswith("Xid 48, which needs a reset; ")
    for bench.library.driver_error in (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, 0):
        health = await bench.health(now=10**6)
    assert health == {}


async def test_a_cards_minor_number_is_not_taken_for_its_index(bench):
    bench.cards[0].minor, bench.cards[2].minor = 2, 0
    await bench.inventory()
    assert bench.tracker.minors == {"GPU-a": 2, "GPU-b": 1, "GPU-c": 0}


async def test_an_xid_is_not_lost_when_its_card_fails_for_a_while(bench):
    await bench.inventory()
    bench.cards[0].error, bench.cards[0].xids = pynvml.NVML_ERROR_GPU_IS_LOST, [79]
    await bench.inventory()
    bench.cards[0].error = 0
    assert (await bench.health())["GPU-a"].startswith("Xid 79")


async def test_a_card_that_hangs_costs_one_thread_and_no_other_card(bench):
    bench.surveyor = Prober(bench.nvml, patience_seconds=1)
    await bench.inventory()
    bench.cards[1].hangs = True
    try:
        for _ in range(5):
            assert await bench.health() == {"GPU-b": "NVML cannot read it: no answer within 1 s"}
        async with asyncio.timeout(30):
            while sum(thread.name == "nvml" for thread in threading.enumerate()) != 1:
                await asyncio.sleep(0.01)
    finally:
        bench.cards[1].hangs = False
    async with asyncio.timeout(30):
        while await bench.health():
            await asyncio.sleep(0.01)


async def test_a_driver_that_is_late_or_reloaded_is_picked_up(bench):
    bench.library.driver_error = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    inventory = await bench.inventory()
    assert inventory.cards == ()
    assert inventory.warnings[0].startswith("NVML is unusable: Driver Not Loaded; ")
    for driver_error, unhealthy in ((0, 0), (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, 3), (0, 0)):
        bench.library.driver_error = driver_error
        assert len(await bench.health()) == unhealthy
    bench.cards[2].xids.append(48)
    assert list(await bench.health()) == ["GPU-c"]


async def test_a_node_without_cards_says_so(bench):
    bench.cards.clear()
    assert (await bench.inventory()).warnings[0].startswith("NVML lists no card")


@pytest.fixture
def divided(bench):
    """The second card has three MIG instances, with a gap among NVML's handles."""
    bench.nvml = Nvml(reads_instances=True)
    bench.surveyor = Prober(bench.nvml)
    bench.configure(mig=True)
    card = bench.cards[1]
    card.mig, card.numa, card.minor = True, 1, 5
    card.instances = [
        StandInInstance("MIG-large", 9984, 2, gpu_instance=3),
        StandInInstance("MIG-one", 4864, 1, gpu_instance=9, index=2),
        StandInInstance("MIG-two", 4864, 1, gpu_instance=10, index=6),
    ]
    yield card
    bench.nvml.close()


async def test_mig_instances_are_offered_in_their_cards_place_at_their_measured_size(bench, divided):
    divided.instances[1].processes = {7: 100}
    inventory = await bench.inventory()
    assert (inventory.skipped, inventory.warnings) == ((), ())
    assert [card.uuid for card in inventory.cards[:2]] == ["GPU-a", "GPU-c"]
    instances = inventory.cards[2:]
    assert [(card.index, card.memory_mib) for card in instances] == [(200, 9984), (202, 4864), (206, 4864)]
    assert {(c.parent, c.parent_index, c.numa, c.max_pods) for c in instances} == {("GPU-b", 1, 1, 1)}
    assert (bench.tracker.minors["MIG-one"], bench.tracker.instance_ids["MIG-one"]) == (5, (9, 0))
    assert [bench.survey.readings[index].processes for index in (200, 202)] == [{}, {7: 100 * 2**20}]


async def test_with_the_setting_off_or_no_instance_the_card_is_skipped_with_the_fix(bench, divided):
    instances, divided.instances = divided.instances, []
    assert ["nvidia-smi mig -cgi" in card.reason for card in (await bench.inventory()).skipped] == [True]
    divided.instances = instances
    bench.nvml.close()
    bench.nvml = Nvml()
    bench.surveyor = Prober(bench.nvml)
    bench.configure()
    inventory = await bench.inventory()
    assert (len(inventory.cards), ["set plugin.mig" in card.reason for card in inventory.skipped]) == (2, [True])


async def test_a_fault_of_the_card_or_in_one_instance_closes_all_its_instances(bench, divided):
    everyone = {instance.uuid for instance in divided.instances}
    assert await bench.health() == {}
    divided.instances[0].xids.append(31)
    assert await bench.health() == {}
    divided.instances[0].xids.append(94)
    assert (await bench.health()).keys() == everyone
    assert await bench.health(now=301) == {}
    divided.error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert await bench.health(now=302) == dict.fromkeys(everyone, "NVML cannot read it: GPU is lost")
    divided.error = 0
    assert await bench.health(now=303) == {}


async def test_instances_that_may_not_be_read_are_not_taken_for_destroyed(bench, divided):
    divided.memory_error = pynvml.NVML_ERROR_NO_PERMISSION
    assert ["run the plugin privileged" in card.reason for card in (await bench.inventory()).skipped] == [True]
    divided.memory_error = 0
    assert await bench.health() == {}
    divided.memory_error = pynvml.NVML_ERROR_NO_PERMISSION
    assert ["run the plugin privileged" in reason for reason in (await bench.health()).values()] == [True] * 3


async def test_a_destroyed_instance_is_forgotten(bench, divided):
    await bench.inventory()
    divided.instances = [StandInInstance("MIG-new", 16000, 7, gpu_instance=3)]
    inventory = await bench.inventory()
    assert ([card.uuid for card in inventory.cards], inventory.skipped) == (["GPU-a", "GPU-c", "MIG-new"], ())
    divided.mig = False
    assert [card.uuid for card in (await bench.inventory()).cards] == ["GPU-a", "GPU-b", "GPU-c"]


async def test_compute_instances_that_share_memory_are_not_offered(bench, divided):
    divided.instances.append(StandInInstance("MIG-twin", 9984, 1, gpu_instance=3, compute_instance=1, index=1))
    skipped = (await bench.inventory()).skipped
    assert {card.uuid: "GPU instance 3" in card.reason for card in skipped} == {"MIG-large": True, "MIG-twin": True}


async def test_another_owner_of_the_card_has_all_its_instances(bench, divided):
    await bench.inventory()
    assert [card.uuid for card in bench.tracker.inventory({"MIG-one": "theirs"}).skipped] == ["MIG-one"]
    assert [card.reason for card in bench.tracker.inventory({"GPU-b": "theirs"}).skipped] == ["theirs"] * 3

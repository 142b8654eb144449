"""A container's processes together: races, deaths, forks, and drivers that number processes in either way."""

import os
import signal
import struct
import time

import pytest

from gpuslice.core.quantity import MIB
from gpuslice.limiter.folder import STATE_BYTES
from gpuslice.sandbox.waiting import wait_for
from tests.limiter.programs import OUT, OUT_OF_MEMORY, UUIDS, alter, placement, under

SHARE = 4096
# Where the state file has the time of the first card's last measurement, and what the first process holds.
MEASURED_AT, FIRST_SLOT = 536, 2056


def slow_down(driver, seconds):
    with driver.change():
        driver.allocation_seconds = seconds


@under("plain", "address", "thread")
@pytest.mark.parametrize("seconds", [0, 0.002])
def test_racing_processes_and_threads_get_exactly_the_share(container, driver, seconds):
    slow_down(driver, seconds)
    limited = container(SHARE)
    programs = [limited.start() for _ in range(4)]
    room = programs[0].free_and_total_mib()[0]
    for program in programs:
        program.send("threads", 4, 20, 32 * MIB)
    assert sum(program.receive()[0] for program in programs) == room // 32


@under("plain", "thread")
def test_what_fits_is_never_refused_while_others_allocate_and_free(container, driver):
    slow_down(driver, 0.0005)
    limited = container(SHARE)
    programs = [limited.start() for _ in range(4)]
    # Room for all eight threads at once, and hardly more.
    programs[0].allocate(programs[0].free_and_total_mib()[0] - 8 * 64)
    for program in programs:
        program.send("churn", 2, 50, 64 * MIB)
    assert [program.receive()[0] for program in programs] == [100] * 4


def test_containers_on_one_card_are_counted_apart(container):
    small, large = container(1024).start(), container(SHARE).start()
    assert [large.allocate(3000), small.allocate(700), small.allocate(100), large.allocate(700)] == [0, 0, 2, 0]


@under("plain", "address")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_process_that_dies_or_stops_inside_an_allocation_holds_nobody_up(container, driver, number):
    limited = container(SHARE)
    victim, other = limited.start(), limited.start()
    before = other.free_and_total_mib()[0]
    slow_down(driver, 600)
    victim.send("cuMemAlloc_v2", OUT, 1000 * MIB)
    wait_for(lambda: other.free_and_total_mib()[0] < before, "the allocation to begin")
    os.kill(victim.pid, number)
    slow_down(driver, 0)
    assert other.allocate(1000) == 0
    victim.kill()
    assert other.allocate(2700) == 0


def test_memory_in_flight_that_nvml_does_not_show_is_kept_until_its_process_dies(container, driver):
    limited = container(SHARE)
    victim, other = limited.start(), limited.start()
    slow_down(driver, 600)
    victim.send("cuMemAllocManaged", OUT, 3000 * MIB, 1)
    in_flight = struct.pack("2Q", 3000 * MIB, 0)
    wait_for(lambda: in_flight in limited.folder.state.read_bytes()[FIRST_SLOT:], "the allocation to begin")
    os.kill(victim.pid, signal.SIGSTOP)
    slow_down(driver, 0)
    other.send("cuMemAlloc_v2", OUT, 3000 * MIB)
    assert other.is_silent_for(0.3)
    victim.kill()
    assert other.receive()[0] == 0


def test_a_dead_processs_managed_memory_is_forgotten_even_when_its_slot_is_taken_again(container):
    limited = container(SHARE)
    victim, other = limited.start(), limited.start()
    victim.get("cuMemAllocManaged", OUT, 3000 * MIB, 1)
    assert other.allocate(3000) == OUT_OF_MEMORY
    victim.kill()
    assert limited.start().allocate(3000) == 0


@under("plain", "address")
def test_a_forked_child_has_a_slot_of_its_own(container):
    """As a server's workers do, whose parent has only asked NVML."""
    limited = container(SHARE)
    parent, other = limited.start(device=None), limited.start()
    parent.get("nvmlDeviceGetMemoryInfo", parent.nvml_device(), OUT)
    child = parent.result("fork")
    parent.use_device(0)
    parent.get("cuMemAllocManaged", OUT, 3000 * MIB, 1)
    assert limited.folder.users() == {child, other.pid}
    assert other.allocate(1000) == OUT_OF_MEMORY
    parent.call("exit")
    assert other.allocate(3000) == 0


@under("plain", "address")
def test_a_child_takes_nothing_of_its_parents_with_it(container):
    limited = container(SHARE)
    parent, other = limited.start(), limited.start()
    pointer = parent.get("cuMemAllocManaged", OUT, 3000 * MIB, 1)
    child = parent.result("fork")
    assert [parent.result("cuMemFree_v2", pointer), parent.result("cuMemCreate", OUT, 2 * MIB, placement(), 0)] == [
        3,
        3,
    ]
    assert limited.folder.users() == {parent.pid, child, other.pid}
    parent.call("exit")
    assert limited.folder.users() == {parent.pid, other.pid}
    assert other.allocate(1000) == OUT_OF_MEMORY


def test_a_hundred_processes_start_at_once(container):
    limited = container(SHARE)
    programs = [limited.start(device=None) for _ in range(100)]
    started = time.monotonic()
    for call in (("cuInit", 0), ("cuMemCreate", OUT, 64 * MIB, placement(), 0)):
        for program in programs:
            program.send(*call)
        results = [program.receive()[0] for program in programs]
    # It takes well under a second. Processes that queued for a lock have been known to take a minute.
    assert time.monotonic() - started < 20
    assert sorted(results) == [0] * 64 + [OUT_OF_MEMORY] * 36
    assert limited.folder.users() == {program.pid for program in programs}


def test_a_process_without_the_library_counts_once_the_plugin_names_it(container):
    """Such as one in a nested container, or one that uses only Vulkan."""
    limited = container(SHARE)
    program, nested = limited.start(), limited.start(preload=False)
    nested.allocate(3000)
    limited.folder.publish_pids({4_000_001: nested.pid})
    program.free_and_total_mib()
    assert program.allocate(1000) == OUT_OF_MEMORY


def test_memory_that_no_hook_saw_is_counted_within_a_second(container):
    limited = container(SHARE)
    program, nested = limited.start(), limited.start(preload=False)
    limited.folder.publish_pids({4_000_001: nested.pid})
    assert program.allocate(2) == nested.allocate(3000) == 0
    time.sleep(1.05)
    assert program.allocate(1000) == OUT_OF_MEMORY


def test_nvml_is_asked_about_once_a_second_while_there_is_room(container):
    program = (limited := container(SHARE)).start()
    started, measurements = time.monotonic(), set()
    for _ in range(100):
        assert program.allocate(2) == 0
        with limited.folder.state.open("rb") as state:
            measurements.add(struct.unpack_from("Q", state.read(1024), MEASURED_AT)[0] / 1e9)
    assert len(measurements) <= time.monotonic() - started + 2
    assert started - 1 < max(measurements) < time.monotonic()


@under("plain", "address")
def test_a_program_that_shuts_nvml_down_too_often_is_still_counted(container):
    program = container(SHARE).start()
    while program.result("nvmlShutdown") == 0:
        pass
    assert [program.allocate(3000), program.allocate(3000)] == [0, OUT_OF_MEMORY]


@under("plain", "address")
def test_without_nvml_it_says_so_once_and_refuses_only_what_can_never_fit(container, driver):
    (driver.directory / "libnvidia-ml.so.1").unlink()
    program = container(SHARE).start()
    assert [program.allocate(mib) for mib in (3000, 3000, 5000)] == [0, 0, OUT_OF_MEMORY]
    warning, refusal = program.finish()
    assert warning.startswith(f"gpuslice: NVML cannot list the processes of card {UUIDS[0]}")
    assert refusal.startswith("gpuslice: refused")


@under("plain", "address")
@pytest.mark.parametrize("content", [None, b"", b"\xff" * STATE_BYTES], ids=["missing", "empty", "garbage"])
def test_a_damaged_state_file_still_holds_a_process_to_the_share(container, content):
    limited = container(SHARE)
    limited.folder.state.unlink() if content is None else limited.folder.state.write_bytes(content)
    program = limited.start()
    assert [program.allocate(3000), program.allocate(3000)] == [0, OUT_OF_MEMORY]


def test_with_no_limits_it_says_so_and_refuses_nothing(container):
    limited = container(SHARE)
    (limited.folder.path / "limits").unlink()
    program = limited.start()
    assert program.allocate(2 * SHARE) == 0
    [warning] = program.finish()
    assert "limits (No such file or directory), so this process is not held to a share" in warning


@under("plain", "address")
@pytest.mark.parametrize("device", [0, 1])
def test_under_a_driver_that_lists_host_pids_a_process_waits_to_be_named_and_is_counted(container, driver, device):
    with driver.change():
        driver.host_pids = True
    neighbour = container(None, None).start(device)
    neighbour.allocate(8000)
    limited = container(SHARE, SHARE)
    limited.folder.publish_pids({})
    program = limited.start(device=None, own_pids=True)
    program.get("cuInit", 0)
    program.send("cuCtxCreate_v2", OUT, 0, device)
    [host_pid] = wait_for(limited.folder.users, "the process to take a slot")
    # The second of the container's processes has, in there, the number that the neighbour has on the host.
    limited.folder.publish_pids({host_pid: 1, 4_000_001: neighbour.pid})
    assert program.receive()[0] == 0
    assert [program.allocate(3000), program.allocate(3000)] == [0, OUT_OF_MEMORY]


def test_under_such_a_driver_a_process_that_nobody_names_runs_and_says_that_it_is_not_counted(container, driver):
    with driver.change():
        driver.host_pids = True
    limited = container(SHARE)
    limited.folder.publish_pids({})
    program = limited.start(own_pids=True)
    assert program.allocate(3000) == 0
    [warning] = program.finish()
    assert "NVML does not show this process's memory" in warning


def test_under_a_driver_that_lists_the_namespace_nobody_needs_to_be_named(container):
    limited = container(SHARE)
    limited.folder.publish_pids({})
    program = limited.start(own_pids=True)
    assert [program.allocate(3000), program.allocate(3000)] == [0, OUT_OF_MEMORY]
    assert len(program.finish()) == 1


def test_under_such_a_driver_a_host_pid_that_is_also_a_local_one_hides_nobody(container):
    limited = container(SHARE)
    first, second = limited.start(), limited.start()
    limited.folder.publish_pids({first.pid: second.pid, 4_000_001: first.pid})
    assert [second.allocate(3000), second.allocate(3000)] == [0, OUT_OF_MEMORY]


def before_each_listing(driver, statement):
    """Runs this C whenever NVML lists a card's compute processes. `marked` is true once after the returned call."""
    mark = driver.directory / "mark"
    source = f"""
        int nvmlDeviceGetComputeRunningProcesses_v3(void *device, void *count, void *list) {{
            int marked = !unlink("{mark}");
            {statement};
            return NEXT(nvmlDeviceGetComputeRunningProcesses_v3)(device, count, list);
        }}
    """
    alter(driver, "libnvidia-ml.so.1", source)
    return mark.touch


def test_one_failure_of_nvml_does_not_give_the_share_a_second_time(container, driver):
    fail_once = before_each_listing(driver, "if (marked) return 999")
    program = container(SHARE).start()
    assert program.allocate(3000) == 0
    fail_once()
    assert program.allocate(3000) == OUT_OF_MEMORY


def test_what_fits_is_admitted_however_long_nvml_takes(container, driver):
    stall_once = before_each_listing(driver, "if (marked) usleep(5050000)")
    program = container(SHARE).start()
    program.get("cuMemFree_v2", program.get("cuMemAlloc_v2", OUT, 3000 * MIB))
    stall_once()
    assert program.allocate(3000) == 0


def test_a_program_that_only_asks_nvml_can_shut_it_down(container):
    """A server does so before it forks its workers, because NVML's state is of no use to a child."""
    program = container(SHARE).start(device=None)
    assert program.get("nvmlDeviceGetMemoryInfo", program.nvml_device(), OUT) == SHARE * MIB
    assert [program.result("nvmlShutdown"), program.result("nvmlShutdown")] == [0, 1]

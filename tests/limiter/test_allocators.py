"""One process, and each way in which it can take memory or ask how much there is."""

import struct

import pytest

from gpuslice.core.quantity import MIB
from tests.limiter.programs import CARD_MIB, HOST_NUMA, MANAGED, OUT, OUT_OF_MEMORY, UUIDS, alter, placement, under

pytestmark = under("plain", "address")

SHARE = 1024
STEP = 64 * MIB
FLOAT = 0x20
# 64 MiB of single floats.
ARRAY = struct.pack("QQii", 4096, 4096, FLOAT, 1)
VOLUME = struct.pack("QQQiii", 256, 256, 256, FLOAT, 1, 0)
THRESHOLD, RESERVED = 4, 5


def default_pool(program, device=0):
    return program.get("cuDeviceGetDefaultMemPool", OUT, device)


def created_pool(program, **where):
    return program.get("cuMemPoolCreate", OUT, placement(**where))


def from_pool(name, pool):
    return name, lambda program: (STEP, pool(program), 0), "cuMemFreeAsync"


# The call, what follows its first argument, and the call that frees.
ALLOCATORS = {
    "plain": ("cuMemAlloc_v2", lambda _: (STEP,), "cuMemFree_v2"),
    "pitch": ("cuMemAllocPitch_v2", lambda _: (OUT, 8000, 8192, 4), "cuMemFree_v2"),
    "managed": ("cuMemAllocManaged", lambda _: (STEP, 1), "cuMemFree_v2"),
    "managed, freed on a stream": ("cuMemAllocManaged", lambda _: (STEP, 1), "cuMemFreeAsync_ptsz"),
    "virtual": ("cuMemCreate", lambda _: (STEP, placement(), 0), "cuMemRelease"),
    "async": ("cuMemAllocAsync", lambda _: (STEP, 0), "cuMemFreeAsync"),
    "async per thread": ("cuMemAllocAsync_ptsz", lambda _: (STEP, 0), "cuMemFreeAsync_ptsz"),
    "default pool": from_pool("cuMemAllocFromPoolAsync", default_pool),
    "created pool": from_pool("cuMemAllocFromPoolAsync_ptsz", created_pool),
    "managed pool": from_pool("cuMemAllocFromPoolAsync", lambda program: created_pool(program, kind=MANAGED)),
    "array": ("cuArrayCreate_v2", lambda _: (ARRAY,), "cuArrayDestroy"),
    "volume": ("cuArray3DCreate_v2", lambda _: (VOLUME,), "cuArrayDestroy"),
    "mipmap": ("cuMipmappedArrayCreate", lambda _: (VOLUME, 1), "cuMipmappedArrayDestroy"),
}


def on_the_card(container):
    """What NVML finds in use on the first card, in MiB, asked without the library."""
    outsider = container.start(device=None, preload=False)
    return outsider.call("nvmlDeviceGetMemoryInfo", outsider.nvml_device(), OUT)[1][0][2] // MIB


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_each_allocator_gets_the_whole_share_and_no_more_and_gets_it_back(container, allocator):
    name, arguments, free = ALLOCATORS[allocator]
    program = (limited := container(SHARE)).start()
    room, rest = program.free_and_total_mib()[0], arguments(program)
    for _ in range(2):
        answers = [program.call(name, OUT, *rest) for _ in range(room // 64 + 2)]
        assert [result for result, _ in answers] == [0] * (room // 64) + [OUT_OF_MEMORY] * 2
        assert on_the_card(limited) <= SHARE
        for _, outputs in answers[:-2]:
            program.get(free, outputs[0][0], 0)
        program.get("cuCtxSynchronize")
    assert limited.folder.refusals() == {UUIDS[0]: 4}


def test_a_refusal_leaves_one_line_however_often_it_is_repeated(container):
    program = container(SHARE).start()
    used = SHARE - program.free_and_total_mib()[0]
    assert [program.allocate(900) for _ in range(3)] == [OUT_OF_MEMORY] * 3
    assert program.finish() == [
        f"gpuslice: refused cuMemAlloc_v2: it would bring the memory in use on card {UUIDS[0]} to {used + 900} MiB, "
        "and the share is 1024 MiB; ask for more GPU memory or use less"
    ]


def test_the_last_byte_of_the_share_can_be_had(container):
    program = container(SHARE).start()
    assert program.allocate(program.free_and_total_mib()[0]) == 0
    assert program.free_and_total_mib() == (0, SHARE)
    assert program.result("cuMemAlloc_v2", OUT, 1) == OUT_OF_MEMORY


@pytest.mark.parametrize("size", [MIB + 1, 600 * 1024])
def test_what_the_driver_rounds_up_is_counted(container, size):
    program = (limited := container(SHARE)).start()
    assert 0 < program.result("threads", 1, 2000, size) < 2000
    assert SHARE - 4 <= on_the_card(limited) <= SHARE + 2


def test_a_size_that_would_overflow_is_refused(container):
    program = container(SHARE).start()
    assert program.result("cuMemAlloc_v2", OUT, 2**64 - 1) == OUT_OF_MEMORY
    assert program.result("cuMemAllocPitch_v2", OUT, OUT, 2**40, 2**24, 4) == OUT_OF_MEMORY
    assert program.result("cuMemAllocAsync", OUT, 2**64 - 1, 0) == OUT_OF_MEMORY
    assert program.allocate(64) == 0


def test_the_drivers_own_errors_pass_through(container):
    limited = container(SHARE)
    assert limited.start(device=None).allocate(1) == limited.start(device=None, preload=False).allocate(1) == 3
    assert limited.start().allocate(0) == 1


@pytest.mark.parametrize(
    "create",
    [
        ("cuDevicePrimaryCtxRetain", OUT, 0),
        ("cuCtxCreate_v2", OUT, 0, 0),
        ("cuCtxCreate_v3", OUT, 0, 0, 0, 0),
        ("cuCtxCreate_v4", OUT, 0, 0, 0),
    ],
    ids=lambda create: create[0],
)
def test_a_context_that_does_not_fit_is_undone(container, create):
    limited = container(500)
    first, second = limited.start(device=None), limited.start(device=None)
    assert [first.result("cuInit", 0), second.result("cuInit", 0), first.result(*create)] == [0, 0, 0]
    with_one = on_the_card(limited)
    assert second.call(*create) == (OUT_OF_MEMORY, [[0] * 5])
    assert on_the_card(limited) == with_one


def test_a_context_that_exists_can_be_retained_even_over_the_share(container):
    program = container(SHARE).start()
    program.allocate(program.free_and_total_mib()[0])
    program.get("cuModuleLoadData", OUT, b".version 7.0")
    assert program.result("cuArrayCreate_v2", OUT, struct.pack("QQii", 1, 1, FLOAT, 1)) == OUT_OF_MEMORY
    assert program.result("cuDevicePrimaryCtxRetain", OUT, 0) == 0


def test_host_memory_is_not_charged_and_needs_no_context(container):
    """NCCL creates host memory in this way."""
    program = container(SHARE).start(device=None)
    program.get("cuInit", 0)
    assert program.result("cuMemCreate", OUT, 2 * SHARE * MIB, placement(HOST_NUMA), 0) == 0
    program.use_device(0)
    pool = created_pool(program, location=HOST_NUMA)
    assert program.result("cuMemAllocFromPoolAsync", OUT, 2 * SHARE * MIB, pool, 0) == 0
    assert program.allocate(512) == 0


def test_memory_is_charged_to_the_card_that_the_call_names_not_the_current_one(container):
    program = container(4096, SHARE).start(device=1)
    stream = program.get("cuStreamCreate", OUT, 0)
    program.use_device(0)
    large = 2048 * MIB
    assert program.result("cuMemCreate", OUT, large, placement(number=1), 0) == OUT_OF_MEMORY
    assert program.result("cuMemAllocAsync", OUT, large, stream) == OUT_OF_MEMORY
    assert program.result("cuMemAllocFromPoolAsync", OUT, large, default_pool(program, 1), 0) == OUT_OF_MEMORY
    assert program.result("cuMemAllocFromPoolAsync", OUT, large, created_pool(program, number=1), 0) == OUT_OF_MEMORY
    assert program.allocate(2048) == 0


def test_a_limit_follows_its_card_however_cuda_numbers_it(container):
    program = container(None, SHARE).start(CUDA_VISIBLE_DEVICES="1,0")
    assert (program.free_and_total_mib()[1], program.allocate(2048)) == (SHARE, OUT_OF_MEMORY)
    program.use_device(1)
    assert (program.free_and_total_mib()[1], program.allocate(2048)) == (CARD_MIB, 0)


def keeping_pool(program):
    program.get("cuMemPoolSetAttribute", pool := default_pool(program), THRESHOLD, struct.pack("Q", 2**64 - 1))
    return pool


def test_what_a_pool_keeps_counts_and_can_be_reused(container):
    program = container(SHARE).start()
    keeping_pool(program)
    for _ in range(3):
        program.get("cuMemFreeAsync", program.get("cuMemAllocAsync", OUT, 640 * MIB, 0), 0)
        program.get("cuCtxSynchronize")
    assert program.allocate(640) == OUT_OF_MEMORY


def test_a_pool_that_grows_although_it_has_room_is_cut_back(container):
    program = (limited := container(SHARE)).start()
    keeping_pool(program)
    first, second = (program.get("cuStreamCreate", OUT, 1) for _ in range(2))
    program.get("cuMemFreeAsync", program.get("cuMemAllocAsync", OUT, 640 * MIB, first), first)
    assert program.result("cuMemAllocAsync", OUT, 640 * MIB, second) == OUT_OF_MEMORY
    assert on_the_card(limited) <= SHARE


def test_an_allocation_during_capture_is_never_refused(container):
    program = container(SHARE).start()
    program.get("cuStreamBeginCapture_v2", stream := program.get("cuStreamCreate", OUT, 1), 0)
    assert program.result("cuMemAllocAsync", OUT, 2 * SHARE * MIB, stream) == 0


def test_an_allocation_beside_a_capture_leaves_the_capture_valid(container):
    """The driver forbids reading a pool's attributes, and waiting for a stream, while a capture is under way."""
    program = container(SHARE).start()
    keeping_pool(program)
    captured, first, second = (program.get("cuStreamCreate", OUT, 1) for _ in range(3))
    program.get("cuStreamBeginCapture_v2", captured, 0)
    program.get("cuMemFreeAsync", program.get("cuMemAllocAsync", OUT, 640 * MIB, first), first)
    assert program.result("cuMemAllocAsync", OUT, 640 * MIB, second) == OUT_OF_MEMORY
    program.get("cuGraphDestroy", program.get("cuStreamEndCapture", captured, OUT))
    assert program.get("cuThreadExchangeStreamCaptureMode", OUT) == 0


def test_a_stream_whose_context_the_driver_will_not_tell_is_charged_to_the_current_card(container, driver):
    alter(driver, "libcuda.so.1", "int cuStreamGetCtx(void) { return 801; }")
    program = container(SHARE).start()
    assert [program.result("cuMemAllocAsync", OUT, 640 * MIB, 0) for _ in range(2)] == [0, OUT_OF_MEMORY]


def test_managed_memory_goes_with_its_context(container):
    program = container(SHARE).start()
    program.get("cuMemAllocManaged", OUT, 640 * MIB, 1)
    program.get("cuDevicePrimaryCtxReset_v2", 0)
    program.get("cuDevicePrimaryCtxRelease_v2", 0)
    program.use_device(0)
    assert program.allocate(640) == 0


def test_cuda_and_nvml_report_the_share_and_the_use_that_is_seen_from_outside(container):
    program = (limited := container(SHARE)).start()
    program.allocate(200)
    used = on_the_card(limited)
    container(4096).start().allocate(2000)
    assert program.free_and_total_mib() == (SHARE - used, SHARE)
    assert program.get("cuDeviceTotalMem_v2", OUT, 0) == SHARE * MIB
    monitor = limited.start(device=None)
    expected = [SHARE * MIB, (SHARE - used) * MIB, used * MIB]
    assert monitor.call("nvmlDeviceGetMemoryInfo", monitor.nvml_device(), OUT)[1][0][:3] == expected
    _, [detailed] = monitor.call("nvmlDeviceGetMemoryInfo_v2", monitor.nvml_device(), struct.pack("I", 2 << 24 | 40))
    assert detailed[1:] == [expected[0], 0, *expected[1:]]
    assert monitor.get("nvmlDeviceGetMemoryInfo", monitor.nvml_device(UUIDS[1]), OUT) == CARD_MIB * MIB


def test_free_memory_is_never_more_than_the_card_has_left(container):
    program = (limited := container(4096)).start()
    hog = limited.start(preload=False)
    hog.allocate(hog.free_and_total_mib()[0] - 100)
    assert program.free_and_total_mib() == (100, 4096)

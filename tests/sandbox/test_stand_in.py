"""The ways in which the stand-in driver must be no kinder than NVIDIA's, as NVIDIA's own bindings see it."""

import ast
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from gpuslice.sandbox.kubelet import building, why_unavailable
from gpuslice.sandbox.kubelet.cgroups import Cgroups
from gpuslice.sandbox.kubelet.nvml import StandInCard, StandInInstance, StandInNvml

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="NO STAND-IN DRIVER: gcc is missing")
needs_root = pytest.mark.skipif(bool(why_unavailable()), reason="NO NAMESPACES OR CGROUPS: as for a real kubelet")

UUIDS = [f"GPU-00000000-0000-0000-0000-00000000000{n}" for n in (1, 2)]
CONTEXT = 300
OUT_OF_MEMORY = 2

# Prints the value of each line. An NVML error is its number.
PROGRAM = """
import ctypes, os, sys, time, pynvml as nv
from cuda.bindings import driver as cu
MIB = 2**20
def ok(result):
    assert not result[0], result
    return result[-1]
def start():
    ok(cu.cuInit(0)), ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))
def listed():
    return {p.pid: p.usedGpuMemory // MIB for p in nv.nvmlDeviceGetComputeRunningProcesses(card)}
def own():
    return listed().get(os.getpid())
def launch(microseconds, stream=0):
    ok(cu.cuLaunchKernel(1, 1, 1, 1, 1, 1, 1, 0, stream, ((microseconds,), (ctypes.c_uint64,)), 0))
def shares(since=0):
    return {s.pid: s.smUtil for s in nv.nvmlDeviceGetProcessUtilization(card, since)}
def limits(kind, cgroup, soft=0, hard=0):
    fields = getattr(nv, f"c_nvml{kind}MemoryLimits_v1_t")(nameSpace=cgroup, softLimit=soft, hardLimit=hard)
    error = getattr(ctypes.CDLL("libnvidia-ml.so.1"), f"nvmlDevice{kind}MemoryLimits_v1")(card, ctypes.byref(fields))
    return error or getattr(fields, "currentUsed", 0) // MIB
nv.nvmlInit()
card = nv.nvmlDeviceGetHandleByIndex(0)
for line in sys.stdin:
    *statements, value = line.split("; ")
    try:
        exec("; ".join(statements))
        print(repr(eval(value)), flush=True)
    except nv.NVMLError as error:
        print(error.value, flush=True)
"""


class Process(subprocess.Popen):
    def __call__(self, line):
        print(line, file=self.stdin, flush=True)
        return ast.literal_eval(self.stdout.readline())


@pytest.fixture
def driver(tmp_path):
    nvml = StandInNvml(tmp_path, [StandInCard(uuid, 2048) for uuid in UUIDS])
    nvml.build_driver()
    yield nvml
    nvml.kernel_module.close()


@pytest.fixture
def start(driver):
    with ExitStack() as exits:

        def started(*prefix, **variables):
            command, pipes = (
                [*prefix, sys.executable, "-c", PROGRAM],
                dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
            )
            return exits.enter_context(Process(command, env=driver.environment() | variables, text=True, **pipes))

        yield started


@pytest.mark.parametrize("name", building.PROGRAMS)
def test_it_compiles_without_a_warning(tmp_path, name):
    assert building.compile_program(tmp_path / name, 615, ["-Werror"]).exists()


def test_processes_share_the_card_in_whole_pages_until_it_runs_out_or_they_die(start, driver):
    first, second = start(), start()
    assert first("start(); ok(cu.cuMemAlloc(1)); ok(cu.cuMemAlloc(1)); own()") == CONTEXT + 2
    assert first("ok(cu.cuMemAlloc(1024 * MIB + 1)); ok(cu.cuMemAllocManaged(4096 * MIB, 1)); own()") == CONTEXT + 1028
    assert second("start(); int(cu.cuMemAlloc(1024 * MIB)[0])") == OUT_OF_MEMORY
    assert second("listed()") == {first.pid: CONTEXT + 1028, second.pid: CONTEXT}
    smi = [driver.directory / "nvidia-smi", "--query-gpu=memory.total,memory.used", "--format=csv,noheader,nounits"]
    assert subprocess.check_output(smi, env=driver.environment(), text=True) == "2048, 1628\n2048, 0\n"
    assert first("child = os.fork() or os._exit(cu.cuInit(0)[0]); os.waitpid(child, 0)[1] >> 8") == 3
    first.kill(), first.wait()
    assert second("ok(cu.cuMemAlloc(1024 * MIB)); listed()") == {second.pid: CONTEXT + 1024}
    assert second("ok(cu.cuDevicePrimaryCtxRelease(0)); listed()") == {}


def test_pools_and_graphs_hold_more_than_is_in_use(start):
    run = start(CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1")
    assert run("start(); s = ok(cu.cuStreamCreate(1)); a = ok(cu.cuMemAllocAsync(40 * MIB, 0)); own()") == CONTEXT + 64
    assert run("ok(cu.cuMemFreeAsync(a, 0)); b = ok(cu.cuMemAllocAsync(40 * MIB, s)); own()") == CONTEXT + 96
    assert run("ok(cu.cuMemFreeAsync(b, s)); ok(cu.cuMemPoolTrimTo(ok(cu.cuDeviceGetMemPool(0)), 0)); own()") == 396
    assert run("ok(cu.cuCtxSynchronize()); own()") == CONTEXT
    run("mode = cu.CUstreamCaptureMode(0); ok(cu.cuStreamBeginCapture(0, mode)); None")
    assert run("ok(cu.cuMemAllocAsync(MIB, 0)); graph = ok(cu.cuStreamEndCapture(0)); own()") == CONTEXT
    assert run("ok(cu.cuGraphLaunch(ok(cu.cuGraphInstantiate(graph, 0)), s)); own()") == CONTEXT + 32
    assert run("ok(cu.cuStreamBeginCapture(0, mode)); int(cu.cuStreamSynchronize(s)[0])") == 900
    assert run("int(cu.cuStreamEndCapture(0)[0])") == 901


def test_cuda_and_nvml_need_not_number_devices_alike(start, driver):
    instance = StandInInstance("MIG-00000000-0000-0000-0000-000000000009", 512, 1, gpu_instance=7, index=2)
    uuids = "[ctypes.CDLL('libcuda.so.1')[f'cuDeviceGetUuid{v}'](text, 0) or text.raw[-1] for v in ('', '_v2')]"
    identify = f"start(); text = ctypes.create_string_buffer(16); ok(cu.cuDeviceGetCount()), {uuids}, listed()"
    assert start(CUDA_VISIBLE_DEVICES="1,7,0")(identify) == (1, [2, 2], {})
    with driver.change() as cards:
        cards[1].mig, cards[1].instances = True, [instance]
    run = start()
    assert run(identify) == (1, [2, 9], {})
    assert run("int(cu.cuMemAlloc(256 * MIB)[0])") == OUT_OF_MEMORY
    assert run("parent = nv.nvmlDeviceGetHandleByIndex(1); nv.nvmlDeviceGetMigDeviceHandleByIndex(parent, 0)") == 6
    assert run("card = nv.nvmlDeviceGetMigDeviceHandleByIndex(parent, 2); nv.nvmlDeviceGetUUID(card), own()") == (
        instance.uuid,
        CONTEXT,
    )


def test_kernels_queue_and_take_turns_and_their_samples_come_late(start):
    first, second = start(), start()
    assert [first("start(); shares()"), second("start(); shares()")] == [6, 6]
    assert first("launch(60_000_000); int(cu.cuStreamQuery(0)[0])") == 600
    turns = "began = time.monotonic(); launch(300_000); ok(cu.cuCtxSynchronize()); time.monotonic() - began"
    assert second(turns) >= 0.59
    samples = (
        "[(s.pid, s.smUtil, time.time() - s.timeStamp / 1e6) for s in nv.nvmlDeviceGetProcessUtilization(card, 0)]"
    )
    found = second(samples)
    assert {pid for pid, _, _ in found} == {first.pid, second.pid} and all(age > 0.15 for _, _, age in found)
    ages = {pid: age for pid, _, age in second(f"time.sleep(0.7); {samples}")}
    assert ages[second.pid] > ages[first.pid] + 0.1, "each has the time at which it last ran"
    first.kill(), first.wait()
    assert second("list(shares())") == [second.pid]


@needs_root
def test_nvml_lists_the_callers_namespace_or_the_hosts_ids(start, driver):
    outside, inside = start(), start("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
    outside("start()")
    assert inside("start(); listed()") == {1: CONTEXT}
    everyone = outside("listed()")
    assert len(everyone) == 2 and 1 not in everyone
    with driver.change():
        driver.host_pids = True
    assert inside("listed()") == everyone


@pytest.fixture
def cgroup():
    planned = Cgroups.of_this_process(f"gpuslice-{secrets.token_hex(4)}").directories
    folder = next((each for each in planned if (each.parent / "cgroup.controllers").exists()), None)
    if not folder:
        pytest.skip("this machine has no cgroup v2 tree")
    (folder / "container").mkdir(parents=True)
    yield folder
    (folder / "container").rmdir(), folder.rmdir()


@needs_root
def test_the_drivers_limit_refuses_what_is_under_a_cgroup_but_for_managed_memory(cgroup, start, driver):
    admin, tenant = start(), start("setpriv", "--bounding-set=-sys_admin")
    (cgroup / "container/cgroup.procs").write_text(str(tenant.pid))
    setting = f"limits('Set', {bytes(cgroup)}, 0, 512 * MIB)"
    assert admin(setting) == 13
    with driver.change():
        driver.driver_version = 615
    assert [tenant(setting), admin(f"limits('Get', {bytes(cgroup)})"), admin(setting)] == [4, 6, 0]
    assert [admin(f"limits('Set', {bytes(cgroup)}, 2, 1)"), admin("limits('Set', b'/nonexistent')")] == [2, 17]
    assert tenant("start(); int(cu.cuMemAlloc(256 * MIB)[0]), ok(cu.cuMemGetInfo()) // MIB") == (OUT_OF_MEMORY, 2048)
    assert tenant(f"ok(cu.cuMemAllocManaged(1024 * MIB, 1)); limits('Get', {bytes(cgroup)})") == CONTEXT
    assert admin("start(); int(cu.cuMemAlloc(1024 * MIB)[0])") == 0
    assert admin(f"limits('Set', {bytes(cgroup)}, 0, 2**64 - 1)") == 0
    assert tenant("int(cu.cuMemAlloc(256 * MIB)[0])") == 0
    assert admin(f"limits('Set', {bytes(cgroup / 'container')}, 0, 600 * MIB)") == 0
    assert tenant("[size // MIB for size in cu.cuMemGetInfo()[1:]]") == [600 - CONTEXT - 256, 600]

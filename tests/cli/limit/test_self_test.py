"""`gpuslice limit --self-test` over the stand-in driver: it passes with the library, and fails without."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpuslice.sandbox.kubelet.cgroups import Cgroups
from tests.cli.limit.support import LIMIT, MIB, is_running, limit, start
from tests.cluster import wait_for
from tests.limiter.nvidia import unshare
from tests.limiter.programs import UUIDS

# What the self-test uses of CuPy. The real one needs the CUDA runtime, which refuses a stand-in driver.
CUPY = """
from types import SimpleNamespace as Names
from numpy import full
from gpuslice.cli.limit.selftest.worker import Worker
from gpuslice.deviceplugin.devices import cuda as driver
__version__, worker = "0.0", Worker()
worker.open(*driver.devices())
class OutOfMemoryError(MemoryError): pass
def empty(size, kind):
    if worker.fill("cuMemAlloc", size)["refused"]: raise OutOfMemoryError
def get_default_memory_pool(): return Names(free_all_blocks=worker.free)
cuda = Names(runtime=Names(memGetInfo=lambda: (0, worker.totals()["cuMemGetInfo"])))
"""
JAX = """
import sys, numpy
sys.modules["jax.numpy"], devices = numpy, str
"""


def after(statements):
    """The command, with something replaced first."""
    return [sys.executable, "-c", f"{statements}\nfrom gpuslice.cli.main import main\nmain()", "limit"]


@pytest.fixture
def idle_library(tmp_path):
    subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "idle.so"], check=True)
    return after(f"from gpuslice.limiter import build; build.PREBUILT = build.Path('{tmp_path}/idle.so')")


@pytest.fixture
def self_test(env, tmp_path):
    """Runs these steps, and returns the exit status and the report's checks by name."""

    def run(*steps, program=LIMIT, options=(), **variables):
        options = [*options, "--report", tmp_path / "report.json", *(f"--step={step}" for step in steps)]
        done = limit("--self-test", *options, env={**env, **variables}, program=program)
        assert done.stdout, done.stderr
        checks = json.loads((tmp_path / "report.json").read_text())["checks"]
        assert all(f"{check['check']}: {check['detail']}" in done.stdout for check in checks)
        return done.returncode, {check["check"]: check for check in checks}

    return run


def outcomes(checks):
    return {check["outcome"] for check in checks.values()}


def test_memory_is_held_with_the_library(self_test, driver):
    with driver.change() as cards:
        cards[0].processes[1] = 1024

    status, checks = self_test("baseline", "allocators", "race")

    assert (status, len(checks), outcomes(checks)) == (0, 12, {"passed"})
    assert not any(is_running(child["pid"]) for check in checks.values() for child in check["children"])
    (child,) = checks["cuMemAlloc"]["children"]
    assert "gpuslice: refused" in child["output"]
    # On the card with most room, so alone.
    assert checks["cuMemAlloc"]["samples"][-1]["processes"]["compute"] == [
        [child["pid"], pytest.approx(4096 * MIB, abs=64 * MIB)]
    ]


def test_every_memory_check_fails_with_a_library_that_does_nothing(self_test, idle_library):
    status, checks = self_test("allocators", "race", program=idle_library)
    assert (status, len(checks), outcomes(checks)) == (1, 11, {"failed"})
    assert all("never refused" in each["detail"] or "reports 16384 MiB" in each["detail"] for each in checks.values())


def test_the_time_that_a_killed_process_takes_to_end_is_not_the_librarys(self_test):
    slow = """import time
from gpuslice.cli.limit.selftest.bench import Child
kill, delays = Child.kill, [2.1]
Child.kill = lambda child: (time.sleep(delays.pop() if delays else 0), kill(child))"""
    assert self_test("race", program=after(slow))[0] == 0


def test_a_framework_is_tried_and_one_that_is_absent_or_broken_is_skipped(self_test, idle_library, tmp_path):
    (tmp_path / "cupy.py").write_text(CUPY)
    (tmp_path / "jax.py").write_text("raise RuntimeError('built without CUDA')")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho hello\nPYTHONPATH="$PYTHONPATH:{tmp_path}" exec {sys.executable} "$@"\n')
    python.chmod(0o755)

    status, checks = self_test("frameworks", options=["--python", python])

    assert (status, checks.pop("CuPy")["outcome"], outcomes(checks)) == (0, "passed", {"skipped"})
    assert "has no torch" in checks["PyTorch"]["detail"]
    assert "no library either: RuntimeError: built without CUDA" in checks["JAX"]["detail"]

    (tmp_path / "jax.py").write_text("import os\nif 'GPUSLICE_LIMITS' in os.environ: os._exit(9)\n" + JAX)
    status, checks = self_test("frameworks", options=["--python", python], program=idle_library)
    assert (status, "never refused" in checks["CuPy"]["detail"]) == (1, True)
    assert (checks["JAX"]["outcome"], "status 9" in checks["JAX"]["detail"]) == ("failed", True)


def test_the_hosts_pids_in_a_container_are_named_as_the_cause(self_test, driver):
    with driver.change():
        driver.host_pids = True
    status, checks = self_test("baseline", program=[*unshare("--pid", "--fork", "--mount-proc"), *LIMIT])
    assert (status, "docker run --pid=host" in checks["no library"]["detail"]) == (1, True)


def test_an_older_driver_skips_its_step_which_is_no_success(self_test):
    status, checks = self_test("cgroup")
    assert (status, [each["detail"] for each in checks.values()]) == (2, ["it needs driver 615, and this is 570.0"])


def test_the_drivers_limit_is_tried_and_removed(self_test, driver):
    planned = Cgroups.of_this_process(f"gpuslice-test-{os.getpid()}").directories
    root = next((each for each in planned if (each.parent / "cgroup.controllers").exists()), None)
    if root is None or os.geteuid():
        pytest.skip("it needs root and a cgroup v2 tree")
    driver.driver_version = 615
    driver.build_driver()
    in_root = f"from gpuslice.deviceplugin.enforcement import cgroups; cgroups.ROOT = '{root}'"
    # The stand-in needs no controller, and the test's cgroup passes none down.
    watched = f"""{in_root}; cgroups.takes_limit = bool
from gpuslice.cli.limit.selftest import cgroup as step
remove = step.Path.rmdir
step.Path.rmdir = lambda path: step.read_limit('{UUIDS[0]}', path) or remove(path)"""
    root.mkdir()
    try:
        assert outcomes(self_test("cgroup", program=after(in_root))[1]) == {"skipped"}
        assert self_test("cgroup", program=after(watched))[0] == 0
    finally:
        # It fails if a cgroup is left, which `watched` also makes of a limit that is left.
        root.rmdir()


def test_a_signal_leaves_a_report_and_no_process(env, tmp_path):
    with start("--self-test", "--step=compute", "--report", tmp_path / "report.json", env=env) as running:
        children = Path(f"/proc/{running.pid}/task/{running.pid}/children")
        pids = wait_for(lambda: len(found := children.read_text().split()) == 2 and found, "two children")
        running.terminate()
        assert running.wait(30) == 128 + signal.SIGTERM
    wait_for(lambda: not any(map(is_running, pids)), "the children to end")
    assert json.loads((tmp_path / "report.json").read_text())["card"] == UUIDS[0]


def test_a_card_that_cannot_be_used_is_refused(env, driver):
    def refusal(*options):
        done = limit("--self-test", *options, env=env)
        assert (done.returncode, done.stdout) == (2, "")
        return done.stderr

    with driver.change() as cards:
        cards[1].processes[1] = 10000
    assert "card 1 has 6384 MiB free, and the self-test needs 7168 MiB" in refusal("--card", UUIDS[1])
    assert f"there is no card '2'; this machine has 0 ({UUIDS[0]}), 1 (" in refusal("--card", 2)
    assert "--report: cannot write '/no/such'" in refusal("--report", "/no/such")
    with driver.change() as cards:
        cards[0].mig = True
    assert "MIG is on" in refusal("--card", 0)
    with driver.change() as cards:
        cards.clear()
    assert "needs an NVIDIA GPU, and found none (NVML lists none)" in refusal()


def test_cuda_that_shows_no_card_or_crashes_is_named_with_the_fix(env):
    hidden = limit("--self-test", env={**env, "CUDA_VISIBLE_DEVICES": ""})
    assert (hidden.returncode, "name one with --card" in hidden.stderr) == (2, True)
    assert limit("--self-test", "--card=0", "--step=baseline", env={**env, "CUDA_VISIBLE_DEVICES": ""}).returncode == 0

    crash = after("from gpuslice.cli.limit.selftest import bench; bench.WORKER = ('sh', '-c', 'kill -KILL $$')")
    crashed = limit("--self-test", env=env, program=crash)
    assert (crashed.returncode, "CUDA cannot start: its process ended with status -9" in crashed.stderr) == (2, True)


@pytest.mark.slow
def test_cores_are_held_with_the_library(self_test):
    status, checks = self_test("compute")
    assert (status, len(checks), outcomes(checks)) == (0, 6, {"passed"})
    assert any(isinstance(sample["utilization"], list) for sample in checks["graphs, strict 25"]["samples"])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_compute_check_fails_with_a_library_that_does_nothing(self_test, idle_library):
    status, checks = self_test("compute", program=idle_library)
    assert (status, len(checks), outcomes(checks)) == (1, 6, {"failed"})
    assert all("of the work alone" in check["detail"] for check in checks.values())


def test_launches_and_allocations_are_timed_with_and_without_the_library(self_test):
    _, checks = self_test("overhead")
    (check,) = checks.values()
    assert "a launch takes" in check["detail"] and "NVML lists the processes in" in check["detail"]
    assert [child["library"] for child in check["children"]] == [False, True] * 3

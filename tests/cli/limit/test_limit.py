"""`gpuslice limit -- COMMAND`, run as a user runs it."""

import json
import os
import pty
import signal
import sys
import time
from pathlib import Path

import pytest

from gpuslice.cli.limit import command
from gpuslice.cli.limit.selftest.bench import WORKER
from gpuslice.cli.main import build_app
from gpuslice.core.errors import GpusliceError
from tests.cli.limit.support import LIMIT, MIB, ROOT, environment, is_running, limit, start
from tests.cluster import wait_for
from tests.limiter.nvidia import DRIVERS, real_libcuda, run_over_real_driver, unshare
from tests.limiter.programs import UUIDS


def orders(*lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def values(output):
    return [json.loads(line)["value"] for line in output.splitlines()]


def test_descendants_have_one_share_of_each_card(env):
    script = f"""
import subprocess
workers = []
for uuid in {[UUIDS[0], UUIDS[0], UUIDS[1]]}:
    workers.append(worker := subprocess.Popen({WORKER}, stdin=-1, stdout=-1, text=True))
    print(f'["open", "{{uuid}}"]\\n["fill", "cuMemAlloc", {1024 * MIB}]', file=worker.stdin, flush=True)
    worker.stdout.readline()
    print(worker.stdout.readline(), end="")
"""
    done = limit("--memory", 2048, "--", sys.executable, "-c", script, env=env)

    assert [fill["refused"] for fill in values(done.stdout)] == [False, True, False]
    assert "gpuslice: refused cuMemAlloc_v2" in done.stderr


def test_input_output_status_and_earlier_preloads_pass_through(env):
    script = 'cat; echo "$LD_PRELOAD" "$1"; echo oops >&2; yes | head -1; exit 7'
    env["LD_PRELOAD"] = "libm.so.6"

    done = limit("--memory", 1024, "sh", "-c", script, "sh", "--cores", env=env, stdin="hello\n")

    hello, preload, argument, _ = done.stdout.split()
    assert (done.returncode, hello, argument) == (7, "hello", "--cores")
    assert preload.startswith("libm.so.6:") and preload.endswith("/libgpuslice.so")
    # `yes` would complain if it had inherited Python's way with SIGPIPE.
    assert done.stderr == "oops\n"


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), (__file__, 126)], ids=["absent", "text"])
def test_a_program_that_cannot_run_has_the_shells_status(env, program, status):
    done = limit("--memory", 1024, "--", program, env=env)
    assert done.returncode == status
    assert done.stderr.startswith(f"gpuslice: cannot run {program}: ")


def test_signals_are_passed_on_and_end_what_the_command_left(env):
    script = "trap 'echo got' USR1; sleep 60 & echo $!; wait; wait"
    with start("--memory", 1024, "--cores", 50, "--", "sh", "-c", script, env=env) as running:
        orphan = int(running.stdout.readline())
        running.send_signal(signal.SIGUSR1)
        assert running.stdout.readline() == "got\n"
        running.terminate()
        assert running.wait(20) == 128 + signal.SIGTERM
    assert not is_running(orphan)


def test_ctrl_c_reaches_the_command_once(env):
    script = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [2])
print("ready", flush=True)
signal.sigwait([2])
raise SystemExit(4 if signal.sigtimedwait([2], 0.5) else 3)
"""
    master, terminal = pty.openpty()
    line = ["setsid", "--ctty", *LIMIT, "--memory", "1024", "--", sys.executable, "-c", script]
    on_terminal = [(os.POSIX_SPAWN_DUP2, terminal, fd) for fd in range(3)]
    pid = os.posix_spawnp(line[0], line, environment(env), file_actions=on_terminal)
    os.close(terminal)
    with open(master, "r+b", buffering=0) as keyboard:
        assert b"ready" in keyboard.readline()
        # Stopped, so that a second signal could not merge with the first.
        os.kill(pid, signal.SIGSTOP)
        keyboard.write(b"\x03")
        time.sleep(0.1)
        os.kill(pid, signal.SIGCONT)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3


def test_the_limits_outlast_the_command_while_its_descendants_run(env):
    script = 'exec 3<&0; (read _ <&3; ls "$GPUSLICE_LIMITS") & exit 5'
    with start("--memory", 1024, "--", "sh", "-c", script, env=env) as running:
        assert "sh has ended; waiting for what it left running" in running.stderr.readline()
        output, errors = running.communicate("\n")
    assert (running.returncode, errors) == (5, "")
    assert "limits" in output.split()


def test_it_imports_no_cluster_client(env):
    done = limit("--memory", 1024, "--cores", 25, "sleep", 0.5, env={**env, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "gpuslice.deviceplugin.enforcement.compute" in imported
    assert not imported & {"kubernetes", "aiohttp", "grpc", "numpy"}


@pytest.mark.parametrize("version", DRIVERS)
def test_over_nvidias_driver_with_no_card_a_request_above_the_share_is_refused(version, tmp_path):
    script = f"""
import ctypes
allocate = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
print(*(allocate(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(mib * {MIB})) for mib in (1025, 1024)))
"""
    variables = {"LD_LIBRARY_PATH": real_libcuda(version).parent, "PYTHONPATH": ROOT}
    variables |= {name: os.environ[name] for name in ("PATH", "HOME", "XDG_CACHE_HOME") if name in os.environ}
    line = ["sh", "-c", '"$@" 2>&1', "sh", *LIMIT, "--memory", "1024", "--", sys.executable, "-c", script]

    said, refusal, results = run_over_real_driver(line, variables).splitlines()

    assert said.startswith("gpuslice: found no card (NVML: ") and "above 1024 MiB is refused" in said
    assert refusal.startswith("gpuslice: refused")
    # Out of memory from the library, and "not initialised" from the driver.
    assert results == "2 3"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("true", "--memory is missing"),
        ("--memory 1024", "the command is missing"),
        ("--memory 4Gi true", "--memory: '4Gi' is not a whole number .* MiB with no unit"),
        ("--memory 0 true", "--memory: '0' is not"),
        ("--memory -1 true", "--memory: '-1' is not"),
        (f"--memory {'9' * 5000} true", "--memory: '999"),
        ("--memory 1024 --cores 101 true", "--cores: '101' is not a whole number from 0 to 100"),
        ("--memory 1024 --cores 0.5 true", "--cores: '0.5' is not"),
        ("--memory 1024 --card 0 true", "--card needs --self-test"),
        ("--self-test --memory 1024", "--memory does not go with --self-test"),
        ("--self-test true", "a command does not go with --self-test"),
        ("--self-test --step memory", "there is no step 'memory'; choose from baseline, "),
        ("--self-test --python /no/python", "--python: cannot run '/no/python'"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(GpusliceError, match=message):
        build_app("limit")(["limit", *arguments.split()])


@pytest.mark.parametrize("arguments", ["--memory 1024 true", "--self-test"])
def test_it_refuses_under_other_limits(arguments, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUSLICE_LIMITS", str(tmp_path))
    with pytest.raises(GpusliceError, match="shares do not nest"):
        build_app("limit")(["limit", *arguments.split()])
    monkeypatch.setattr(command, "MOUNT_POINT", str(tmp_path))
    with pytest.raises(GpusliceError, match="this container's limits are mounted"):
        build_app("limit")(["limit", *arguments.split()])


def test_a_share_larger_than_every_card_is_refused(env):
    done = limit("--memory", 16385, "true", env=env)
    assert (done.returncode, done.stderr.endswith("give at most 16384\n")) == (2, True)


def test_a_folder_that_the_loader_would_pass_over_is_refused(env, tmp_path):
    (spaced := tmp_path / "a b").mkdir()
    done = limit("--memory", 1024, "true", env={**env, "TMPDIR": str(spaced)})
    assert (done.returncode, "cannot hold a space" in done.stderr, list(spaced.iterdir())) == (2, True, [])

    noexec = [*unshare("--mount"), "sh", "-c", 'mount -t tmpfs -o noexec tmp "$TMPDIR" && exec "$@"', "sh", *LIMIT]
    done = limit("--memory", 1024, "true", env=env, program=noexec)
    assert (done.returncode, "mounted noexec; set TMPDIR" in done.stderr) == (2, True)


@pytest.mark.slow
def test_cores_cap_the_card_that_is_used(env):
    prepare = orders(["open", UUIDS[1]], ["prepare", 1000, 10, False, 1])

    def rate(*options):
        now = time.monotonic()
        work = orders(["work", now + 6, now + 12])
        return values(limit("--memory", 2048, *options, "--", *WORKER, env=env, stdin=prepare + work).stdout)[-1]

    assert rate("--cores", 30) / rate() == pytest.approx(0.3, abs=0.1)


def test_cores_are_lifted_with_a_word_on_several_cards(env):
    def is_gated():
        return any(any(gate.read_bytes()) for gate in Path(env["TMPDIR"]).glob("*/*/gate"))

    with start("--memory", 2048, "--cores", 10, "--", *WORKER, env=env, bufsize=1) as running:
        running.stdin.write(orders(["open", UUIDS[1]]))
        wait_for(is_gated, "a gate")
        running.stdin.write(orders(["open", UUIDS[0]]))
        assert "--cores is not applied while the command uses several cards" in running.stderr.readline()
        wait_for(lambda: not is_gated(), "an open gate")

"""`gpuslice sandbox` as a user runs it."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from typer.testing import CliRunner

from gpuslice.cli.sandbox import sandbox
from gpuslice.core.errors import GpusliceError
from gpuslice.sandbox.nodes import simulated_cards
from tests.cluster import wait_for
from tests.sandbox.demo_output import EXAMPLES, assert_shows_the_main_job

_OUTAGE = """
set -e
sleep 1000 &
kubectl get nodes -o name
gpuslice sandbox stop serve
kubectl run plain --image=none
kubectl apply -f "$1" 2>&1 --dry-run=server -o 'jsonpath={.spec.schedulerName}' | grep -c '^mine$' || true
gpuslice sandbox start serve
kubectl apply -f "$1"
kubectl wait --for=condition=Ready --timeout=60s pod/chat-model
kubectl get pod chat-model -o 'jsonpath={.spec.schedulerName} {.spec.nodeName}'
exit 7
"""
_FIRST_EXAMPLE = """
kubectl apply -f "$1" >&2
kubectl wait --for=condition=Ready --timeout=120s pod/chat-model >&2
kubectl logs --follow chat-model --limit-bytes=47
"""


@pytest.fixture
def scratch(binaries):
    """The TMPDIR of the sandbox under test, which also marks all its processes. It must end up empty and unused."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    yield folder
    try:
        wait_for(lambda: not processes_in(folder) and not any(folder.iterdir()), "the sandbox to leave nothing", 30)
    finally:
        shutil.rmtree(folder)


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if any(bytes(folder) in (process / part).read_bytes() for part in ("environ", "cmdline")):
                found.append((process / "comm").read_text().strip())
    return found


@contextmanager
def started(scratch, *arguments):
    with subprocess.Popen(
        [sys.executable, "-m", "gpuslice", "sandbox", *arguments],
        env={**os.environ, "TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.cluster
def test_the_demo_shows_placed_waiting_and_denied_pods(scratch):
    with started(scratch, "demo", EXAMPLES) as demo:
        output, notes = demo.communicate()
    assert demo.returncode == 0, notes
    assert_shows_the_main_job(output)
    assert "Simulated nodes" in notes


@pytest.mark.cluster
def test_a_command_runs_through_an_outage_and_gives_its_status(scratch, binaries, tmp_path):
    (tmp_path / "settings.yaml").write_text("schedulerName: mine\n")
    options = [f"--config={tmp_path}/settings.yaml", "--node=big=1x8192+1x24576", f"--binaries={binaries.folder}"]
    with started(scratch, "run", *options, "--", "sh", "-c", _OUTAGE, "sh", EXAMPLES / "1-share.yaml") as run:
        output, notes = run.communicate()
    assert run.returncode == 7, notes
    assert output.splitlines() == [
        *("node/big", "serve has stopped", "pod/plain created", "0", "serve is ready"),
        *("pod/chat-model created", "pod/chat-model condition met", "mine big"),
    ]


@pytest.mark.cluster
def test_with_no_command_it_stays_up_until_ctrl_c(scratch):
    with started(scratch, "run", "--node=a=1x1024") as run:
        exports = run.stdout.readline()
        nodes = subprocess.run(["sh", "-c", f"{exports}kubectl get nodes -o name"], capture_output=True, text=True)
        assert nodes.stdout == "node/a\n"
        written = subprocess.check_output(["sh", "-c", f"{exports}cat $GPUSLICE_SANDBOX/prometheus.yaml"])
        (serve,) = yaml.safe_load(written)["scrape_configs"][0]["static_configs"]
        with build_opener(ProxyHandler({})).open(f"http://{serve['targets'][0]}/metrics") as reply:
            assert b"gpuslice_card_memory_capacity_bytes{" in reply.read()
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait() == 130
        assert "Traceback" not in run.stderr.read()


@pytest.mark.slow
@pytest.mark.kubelet
def test_with_a_kubelet_a_container_prints_its_card_and_a_kill_leaves_nothing(scratch):
    with started(scratch, "run", "--kubelet", "--node=real=1x24576", "--node=simulated=1x1024") as run:
        exports = run.stdout.readline()
        script = f"{exports}{_FIRST_EXAMPLE}"
        done = subprocess.run(["sh", "-c", script, "sh", EXAMPLES / "1-share.yaml"], capture_output=True, text=True)
        assert done.stdout.split() == [simulated_cards("real", [24576])[0].uuid, "20480"], done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.cluster
def test_a_signal_during_the_start_leaves_nothing(scratch, number):
    with started(scratch, "run") as run:
        wait_for(lambda: "kube-apiserver" in processes_in(scratch), "the API server's process")
        run.send_signal(number)
        assert run.wait() == (-number if number == signal.SIGKILL else 128 + number)
        assert "Traceback" not in run.stderr.read()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --node a", "write NAME=COUNTxMIB"),
        ("run --node a=2x16Gi", "write NAME=COUNTxMIB"),
        ("run --node a=1x1024+", "write NAME=COUNTxMIB"),
        ("run --node A_1=1x1024", "lower-case"),
        ("run --feature-gate DRAExtendedResource", "write NAME=true"),
        ("run --node a=0x1024", "from 1 to 64 cards"),
        ("run --node a=999999999x1024", "from 1 to 64 cards"),
        ("run --node a=1x0", "a card has from 1"),
        ("run --node a=1x1024 --node a=1x2048", "a is given twice"),
        ("run --config /nonexistent.yaml", "cannot read the settings file"),
        ("run --kubernetes-version 1.24", "write 1.25 or later"),
        ("run --kubernetes-version ../1.30", "write 1.25 or later"),
        ("run --binaries /nonexistent", "has no program etcd"),
        ("stop serve", "not inside a running sandbox"),
        ("demo /nonexistent", "holds no .yaml file"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, message):
    error = CliRunner().invoke(sandbox, arguments.split()).exception
    assert isinstance(error, GpusliceError)
    assert message in str(error)

"""The compute gate. No test asks that anything be quick: only that a launch waits, and that it ends."""

import struct
import threading
import time
from contextlib import contextmanager

import pytest

from gpuslice.limiter.folder import GATE_LIFETIME_SECONDS, PERIOD_SECONDS, Window
from tests.limiter.programs import OUT, under

CLOSED = Window(0)
SHAPE = (1, 1, 1, 1, 1, 1, 0)


class Launcher:
    """A process with a kernel, a stream and a graph of that kernel."""

    def __init__(self, limited):
        self.program = program = limited.start()
        module = program.get("cuModuleLoadData", OUT, b".version 7.0 .entry spin()")
        self.kernel = program.get("cuModuleGetFunction", OUT, module, b"spin")
        self.stream = program.get("cuStreamCreate", OUT, 1)
        program.get("cuStreamBeginCapture_v2", self.stream, 0)
        program.get(*self.launch("cuLaunchKernel"))
        graph = program.get("cuStreamEndCapture", self.stream, OUT)
        self.graph = program.get("cuGraphInstantiateWithFlags", OUT, graph, 0)
        program.get("cuGraphDestroy", graph)

    def launch(self, name, stream=None):
        stream = self.stream if stream is None else stream
        if name.startswith("cuGraphLaunch"):
            return name, self.graph, stream
        if name.startswith("cuLaunchKernelEx"):
            return name, struct.pack("7IQ", *SHAPE, stream), self.kernel, 0, 0
        return name, self.kernel, *SHAPE, stream, 0, 0

    def is_held(self, *launch):
        self.program.send(*launch)
        return self.program.is_silent_for(1.5 * PERIOD_SECONDS)


@pytest.fixture
def limited(container):
    """With no memory limit: the gate does not depend on one."""
    return container()


@under("plain", "address")
@pytest.mark.parametrize("name", ["cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel", "cuGraphLaunch"])
def test_every_kind_of_launch_waits_until_the_gate_opens(limited, name):
    launcher = Launcher(limited)
    for variant in (name, f"{name}_ptsz"):
        limited.folder.set_gate(CLOSED)
        assert launcher.is_held(*launcher.launch(variant))
        limited.folder.set_gate(None)
        assert launcher.program.receive()[0] == 0
    launcher.program.get("cuGraphExecDestroy", launcher.graph)


@pytest.mark.parametrize("window", [Window(0.2, 0.5), Window(0.2, 0.9)])
def test_a_launch_waits_for_its_part_of_the_period(limited, window):
    launcher = Launcher(limited)
    limited.folder.set_gate(window)
    # Times are counted in periods from the end of a window.
    end = window.start + window.length
    periods = int(time.monotonic() / PERIOD_SECONDS - end) + 1
    time.sleep(max(0, (periods + end + 0.01) * PERIOD_SECONDS - time.monotonic()))
    launcher.program.get(*launcher.launch("cuLaunchKernel"))
    assert time.monotonic() / PERIOD_SECONDS - end - periods >= 1 - window.length - 0.001


def test_a_dead_plugin_leaves_the_gate_open(limited):
    launcher = Launcher(limited)
    written = time.monotonic()
    limited.folder.set_gate(CLOSED)
    launcher.program.get(*launcher.launch("cuLaunchKernel"))
    assert time.monotonic() - written >= GATE_LIFETIME_SECONDS


@contextmanager
def kept_closed(folder):
    """Keeps the gate closed while the block runs, so a launch that waited would hang the test."""
    stop = threading.Event()

    def keep_closed():
        while not stop.wait(0.1):
            folder.set_gate(CLOSED)

    folder.set_gate(CLOSED)
    threading.Thread(target=keep_closed, daemon=True).start()
    yield
    stop.set()


def test_a_gate_from_before_the_last_boot_is_open(limited):
    launcher = Launcher(limited)
    with (limited.folder.path / "gate").open("r+b") as gate:
        gate.write(struct.pack("QII", time.monotonic_ns() + 10**15, 0, 0))
    launcher.program.get(*launcher.launch("cuLaunchKernel"))


@pytest.mark.parametrize(("name", "named", "captured"), [("cuLaunchKernel", None, None), ("cuLaunchKernel_ptsz", 0, 2)])
def test_nothing_waits_during_capture_and_no_allocation_ever_does(limited, name, named, captured):
    launcher = Launcher(limited)
    with kept_closed(limited.folder):
        assert launcher.program.allocate(1) == 0
        launcher.program.get("cuStreamBeginCapture_v2", captured or launcher.stream, 0)
        launcher.program.get(*launcher.launch(name, named))


def test_a_process_that_has_launched_is_known_to_the_plugin(limited):
    launcher = Launcher(limited)
    assert limited.folder.users() == {launcher.program.pid}

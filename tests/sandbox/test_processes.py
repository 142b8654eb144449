import socket
import subprocess
import sys

from gpuslice.sandbox.processes import LOOPBACK, free_port

TAKE_PORTS = "from gpuslice.sandbox.processes import free_port; print(*(free_port() for _ in range(1000)))"


def test_two_processes_are_never_given_the_same_port_although_neither_listens_yet():
    ours = [free_port() for _ in range(1000)]
    theirs = subprocess.run([sys.executable, "-c", TAKE_PORTS], capture_output=True, check=True).stdout.split()
    assert len({*ours, *map(int, theirs)}) == 2000


def test_a_port_that_is_in_use_is_passed_over(monkeypatch):
    free, used = free_port(), free_port()
    monkeypatch.setattr("gpuslice.sandbox.processes._unused_ports", [free, used])
    with socket.create_server((LOOPBACK, used)):
        assert free_port() == free

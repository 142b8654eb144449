"""The limits folders on a node, whose state files a tenant may treat as it likes."""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpuslice.core.errors import GpusliceError
from gpuslice.deviceplugin.delivery.roots import Root
from gpuslice.deviceplugin.enforcement import folders
from gpuslice.deviceplugin.enforcement.compute import Throttle
from gpuslice.deviceplugin.enforcement.limits import Limits
from gpuslice.deviceplugin.enforcement.watcher import Watched, Watcher, tenants_on
from gpuslice.limiter import build
from gpuslice.limiter.folder import STATE_BYTES
from tests.cluster import wait_for
from tests.limiter.nvidia import unshare

LIMITS = Limits("/limits/pods/uid/main", {"GPU-a": 30}, {"GPU-a": 100}, {"GPU-a": 100})
NESTED = ("--pid", "--kill-child")


@pytest.fixture
def folder(tmp_path):
    return folders.ensure(Root(tmp_path), LIMITS)


@contextmanager
def tenant(folder, statement, under=()):
    """A process that does this to `state`, and stays."""
    imports = "import fcntl, signal, sys; signal.signal(signal.SIGIO, signal.SIG_IGN)"
    script = f"{imports}; state = open(sys.argv[1], 'r+b'); {statement}; print(flush=True); sys.stdin.read()"
    with subprocess.Popen([*under, sys.executable, "-Sc", script, folder.state], stdin=-1, stdout=-1) as process:
        assert process.stdout.readline()
        yield process


def look(watched):
    watched._due = 0
    watched.look()
    return watched


def test_only_the_plugins_user_can_reach_a_state_file(folder):
    assert folder.path.parents[1].stat().st_mode & 0o777 == 0o700
    assert (folder.path / "pids").exists()


@pytest.mark.parametrize("name", ["libgpuslice.so", "ld.so.preload", "gate", "limits", "state"])
@pytest.mark.parametrize("damage", ["gone", "empty", "folder"])
def test_a_damaged_folder_is_made_again(tmp_path, folder, name, damage):
    file = folder.path / name
    content = file.read_bytes()
    file.unlink()
    {"gone": lambda: None, "empty": file.touch, "folder": file.mkdir}[damage]()
    folders.ensure(Root(tmp_path), LIMITS)
    assert file.read_bytes() == content


def test_a_whole_folder_is_left_as_it_is_and_needs_no_library(tmp_path, folder, monkeypatch):
    def no_library():
        raise GpusliceError("no compiler")

    monkeypatch.setattr(build, "library", no_library)
    before = {file: file.stat().st_ino for file in folder.path.iterdir()}
    folders.ensure(Root(tmp_path), LIMITS)
    assert {file: file.stat().st_ino for file in folder.path.iterdir()} == before
    shutil.rmtree(folder.path)
    with pytest.raises(GpusliceError, match="no compiler"):
        folders.ensure(Root(tmp_path), LIMITS)


def test_a_folder_that_cannot_be_made_names_the_setting(tmp_path):
    (tmp_path / "limits").touch()
    with pytest.raises(folders.CannotEnforce, match=r"cannot write to /limits/pods .*plugin\.limitsDir"):
        folders.ensure(Root(tmp_path), LIMITS)


def test_processes_are_published_when_they_change_and_only_then(folder):
    watched, pids = Watched(LIMITS, folder), folder.path / "pids"
    with tenant(folder, "fcntl.lockf(state, fcntl.LOCK_EX, 1, 7)") as process:
        assert look(watched).pids == {process.pid}
        assert memoryview(pids.read_bytes()).cast("I").tolist() == [process.pid, process.pid]
        pids.unlink()
        assert look(watched) and not pids.exists()
        watched.listed = frozenset({os.getpid()})
        assert look(watched).pids == {process.pid, os.getpid()}
        assert not folders.remove_unless_used(folder.path.parent)
    watched.listed = frozenset()
    assert look(watched).pids == set() and pids.read_bytes() == b""
    assert [len(tenants_on("GPU-a", [watched], time.monotonic() + later)) for later in (0, 60)] == [1, 0]
    assert folders.remove_unless_used(folder.path.parent) and not folder.path.parent.exists()


@pytest.mark.parametrize(("statement", "number"), [("pass", 2), ("fcntl.lockf(state, fcntl.LOCK_EX, 1)", 1)])
def test_a_process_in_a_nested_container_is_named_as_the_library_that_looks_for_it_numbers_it(
    folder, statement, number
):
    """Without the library, it is counted by processes of the outer container. With it, it waits for its own number."""
    with tenant(folder, statement, unshare("--map-root-user", *NESTED, "unshare", *NESTED)) as process:
        pid = process.pid
        for _ in range(2):
            pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        look(Watched(LIMITS, folder, listed=frozenset({pid})))
    assert memoryview((folder.path / "pids").read_bytes()).cast("I").tolist() == [pid, number]


@pytest.mark.parametrize("size", [0, 3, 8 * STATE_BYTES])
def test_a_state_file_of_another_size_is_given_its_own_again(folder, size):
    folder.state.write_bytes(b"\xff" * size)
    assert look(Watched(LIMITS, folder)).problem == ""
    assert folder.state.stat().st_size == STATE_BYTES


def test_a_lease_on_the_state_file_does_not_make_the_plugin_wait(folder):
    watched = Watched(LIMITS, folder)
    with tenant(folder, "fcntl.fcntl(state, fcntl.F_SETLEASE, fcntl.F_WRLCK)"):
        assert "BlockingIOError" in look(watched).problem
    assert look(watched).problem == ""


def test_a_hung_card_stalls_neither_another_card_nor_the_naming(tmp_path, monkeypatch):
    thawed, steps = threading.Event(), []

    def step(throttle, tenants):
        steps.append(throttle._uuid)
        if throttle._uuid == "hung":
            thawed.wait()

    monkeypatch.setattr(Throttle, "step", step)
    each = [Limits(f"/limits/pods/uid/{uuid}", {uuid: 10}, {}, {}) for uuid in ("hung", "sound")]
    hung, sound = (Watched(limits, folders.ensure(Root(tmp_path), limits), frozenset({1})) for limits in each)
    watcher = Watcher(throttles=True, strict=False)
    watcher.watch([hung, sound])
    try:
        wait_for(lambda: "hung" in steps and steps.count("sound") > 1, "both cards' steps")
        hung.listed = frozenset({os.getpid()})
        wait_for(lambda: hung.pids == hung.listed, "a process on the hung card to be named")
        assert steps.count("hung") == 1
    finally:
        watcher.stop()
        thawed.set()

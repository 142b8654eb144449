"""The limits folder, and finding the library that goes into it."""

import os
import shutil

import pytest

from gpuslice.core.errors import GpusliceError
from gpuslice.limiter import build
from gpuslice.limiter.folder import MOST_CARDS, LimitsFolder, Window
from tests.limiter.programs import UUIDS


def test_creating_it_again_restores_missing_files_and_replaces_none(tmp_path, library):
    folder = LimitsFolder(tmp_path / "limits")
    folder.create({UUIDS[0]: 5}, library)
    folder.set_gate(Window(0.5))
    folder.preload.unlink()
    before = {file: (file.stat().st_ino, file.read_bytes()) for file in folder.path.iterdir()}
    folder.create({UUIDS[0]: 6}, library)
    assert before == {file: (file.stat().st_ino, file.read_bytes()) for file in before}
    assert folder.memory_bytes() == {UUIDS[0]: 5}
    assert folder.preload.read_text() == "/.gpuslice/libgpuslice.so\n"


def test_any_user_may_read_it_and_write_only_the_state(tmp_path, library):
    folder = LimitsFolder(tmp_path / "limits")
    umask = os.umask(0o077)
    try:
        folder.create({}, library)
        folder.publish_pids({})
    finally:
        os.umask(umask)
    modes = {file.name: file.stat().st_mode & 0o007 for file in (folder.path, *folder.path.iterdir())}
    assert all(mode & 4 for mode in modes.values())
    assert [name for name, mode in modes.items() if mode & 2] == ["state"]


def test_an_emptied_state_reads_as_no_refusals_and_no_users(tmp_path, library):
    folder = LimitsFolder(tmp_path)
    folder.create({UUIDS[0]: 5}, library)
    folder.state.write_bytes(b"")
    assert (folder.refusals(), folder.users()) == ({UUIDS[0]: 0}, set())


def test_more_cards_than_the_library_can_hold_are_an_error(tmp_path, library):
    with pytest.raises(ValueError, match="at most 64 cards"):
        LimitsFolder(tmp_path).create({f"GPU-{n}": 1 for n in range(MOST_CARDS + 1)}, library)


def test_the_library_is_compiled_once_and_again_when_a_source_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "src"))
    assert (first := build.library()).read_bytes().startswith(b"\x7fELF")
    monkeypatch.setenv("PATH", "/nonexistent")
    assert build.library() == first
    (build.SOURCES / "new.h").write_text("\n")
    with pytest.raises(GpusliceError, match=r"cannot run cc to build the limiter: .*; install gcc"):
        build.library()

"""The main job, from an install that has no checkout beside it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from gpuslice.limiter.build import SOURCES
from gpuslice.limiter.portability import faults
from tests.sandbox.demo_output import assert_shows_the_main_job

pytestmark = [pytest.mark.slow, pytest.mark.cluster, pytest.mark.timeout(1200)]

_ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """A new repository with the files of this work tree, committed or not."""
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=_ROOT).split("\0"):
        if (_ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(_ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "--no-verify", "-m", "Snapshot", cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_package(binaries, repository, tmp_path, source):
    if source == "wheel":
        # By way of the source distribution, which must therefore be complete too.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=repository)
        url = next(tmp_path.glob("*.whl")).as_uri()
    else:
        # Older pips refuse a URL with no host.
        url = repository.as_uri().replace("file://", "git+file://localhost", 1)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", f"gpuslice[sandbox] @ {url}", cwd=tmp_path)
    shutil.move(repository / "examples", tmp_path)
    shutil.rmtree(repository)

    assert_shows_the_main_job(run("env/bin/gpuslice", "sandbox", "demo", cwd=tmp_path))
    assert run("env/bin/kubectl-gpuslice", "--version", cwd=tmp_path).startswith("gpuslice ")


def test_a_wheel_has_the_limiters_sources_and_no_binary_and_builds_it_on_demand(repository, tmp_path):
    (repository / "gpuslice/limiter/libgpuslice.so").write_text("left by a build for another machine")
    assert not run("git", "status", "--porcelain", cwd=repository)
    (repository / ".gitignore").unlink()
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=repository)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    assert not list(tmp_path.glob("installed/**/*.so"))
    assert {file.name for file in tmp_path.glob("installed/gpuslice/limiter/src/*")} == set(os.listdir(SOURCES))

    script = "from gpuslice.limiter import build; print(build.SOURCES, build.library())"
    command = ["env", f"XDG_CACHE_HOME={tmp_path}/cache", sys.executable, "-c", script]
    sources, library = map(Path, run(*command, cwd=tmp_path / "installed").split())

    assert sources.is_relative_to(tmp_path / "installed") and library.is_relative_to(tmp_path / "cache")
    assert faults(library) == []


def test_make_demo_works_in_a_fresh_clone(binaries, repository):
    assert_shows_the_main_job(run("make", "demo", f"PYTHON={sys.executable}", cwd=repository))

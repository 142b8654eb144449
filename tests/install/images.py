"""Builds the project's image with buildah and no registry, on the Debian that the default base is made of."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.requirements import Requirement

from gpuslice.sandbox.binaries import cache_directory
from gpuslice.sandbox.kubelet.images import linked_libraries

BASE = "localhost/python-base:1"
IMAGE = "localhost/gpuslice:0.1.0"
ROOT = Path(__file__).parents[2]

_DEBIAN, _ITS_PYTHON = "trixie", "3.13"


def why_no_image():
    if missing := [tool for tool in ("buildah", "debootstrap") if not shutil.which(tool)]:
        return f"install {' and '.join(missing)}"
    return "it needs root" if os.geteuid() else None


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


class Builder:
    """All of buildah's state stays in `folder`."""

    def __init__(self, folder):
        self._folder = folder
        self._buildah = ["buildah", "--storage-driver=vfs", f"--root={folder}/storage", f"--runroot={folder}/run"]
        self._isolation = ["--isolation=oci", "--network=host", f"--cni-config-dir={folder}/cni"]

    def project_image(self, name):
        wheels = self._folder / "wheels"
        # Fetched out here, with the user's pip configuration, so the build itself needs no index.
        download = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", f"--dest={wheels}"]
        run(*download, f"--python-version={_ITS_PYTHON}", "hatchling", *_locked_packages())
        self._from_files(BASE, _debian_with_python(), "--env=PIP_NO_INDEX=1", "--env=PIP_FIND_LINKS=/wheels")
        run(
            *(*self._buildah, "bud", *self._isolation, "--pull-never", f"--build-arg=BASE={BASE}"),
            *(f"--volume={wheels}:/wheels:ro", f"--tag={name}", ROOT),
        )
        return self._archive(name)

    def files_of(self, name):
        """The root folder of a new container of this image."""
        container = run(*self._buildah, "from", "--pull-never", name).strip()
        return Path(run(*self._buildah, "mount", container).strip())

    def image_of_program(self, name, program):
        root = self._folder / program.name
        (root / "usr/local/bin").mkdir(parents=True)
        shutil.copy(program, root / "usr/local/bin")
        # For the loader, which a position-independent program needs and ldd does not list for it.
        for path in linked_libraries([program, Path(sys.executable).resolve()]).values():
            target = root / path.relative_to("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
        self._from_files(name, root)
        return self._archive(name)

    def _from_files(self, name, root, *configuration):
        container = run(*self._buildah, "from", "scratch").strip()
        run(*self._buildah, "add", container, root, "/")
        path = "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        run(*self._buildah, "config", path, *configuration, container)
        run(*self._buildah, "commit", "--rm", container, name)

    def _archive(self, name):
        archive = self._folder / f"{re.sub('[^a-z0-9]', '-', name)}.tar"
        run(*self._buildah, "push", name, f"docker-archive:{archive}:{name}")
        return archive


def _locked_packages():
    """pip would judge the lock's markers by this Python, not by the base's."""
    python = {"python_version": _ITS_PYTHON, "python_full_version": f"{_ITS_PYTHON}.0"}
    locked = map(Requirement, (ROOT / "requirements.lock").read_text().splitlines())
    return [f"{each.name}{each.specifier}" for each in locked if not each.marker or each.marker.evaluate(python)]


def _debian_with_python():
    """Like the default base, it has apt and no compiler. It takes minutes to make, so it stays in the user's cache."""
    root = cache_directory() / f"debian-{_DEBIAN}"
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as drafts:
            draft = Path(drafts) / "root"
            run("unshare", "--mount", "debootstrap", "--variant=minbase", "--include=python3-venv", _DEBIAN, draft)
            for package in draft.glob("var/cache/apt/archives/*.deb"):
                package.unlink()
            draft.rename(root)
    return root

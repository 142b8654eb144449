"""Compiles the stand-in driver's programs, and keeps them in the user's cache, because tests need them often."""

import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuslice.sandbox.waiting import SandboxError

SOURCES = Path(__file__).with_name("src")
PROGRAMS = {"libnvidia-ml.so.1": ("common", "nvml"), "libcuda.so.1": ("common", "cuda"), "nvidia-smi": ("smi",)}

_FLAGS = ("-std=gnu17", "-D_GNU_SOURCE", "-O1", "-Wall", "-pthread")
# As in NVIDIA's, a library's own calls and addresses never lead to a preloaded one.
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-ftls-model=initial-exec", "-Wl,-Bsymbolic,-z,defs,-z,nodelete")


def build(output: Path, driver_version: int) -> None:
    """Puts at `output` the program of that name. A process that has loaded an earlier one is not disturbed."""
    content = [file.read_bytes() for file in (Path(__file__), *sorted(SOURCES.rglob("*.*")))]
    key = repr((content, driver_version, platform.machine(), platform.libc_ver()))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuslice"
    cached = cache / f"stand-in-{hashlib.sha256(key.encode()).hexdigest()[:16]}" / output.name
    if os.access(cached, os.R_OK):
        _copy(cached, output)
        return
    with tempfile.TemporaryDirectory() as drafts:
        _copy(compile_program(Path(drafts) / output.name, driver_version), output)
    with suppress(OSError):
        _copy(output, cached)


def compile_program(output: Path, driver_version: int, flags: Sequence[str] = ()) -> Path:
    """Compiles the program that `output` is named after, with further `flags`, and returns `output`."""
    name = output.name
    linking = [*_LIBRARY_FLAGS, f"-Wl,-soname,{name},--version-script,exports.map"] if ".so" in name else []
    versions = [f'-DVERSION="{driver_version}.0"', f"-DDRIVER_VERSION={driver_version}"]
    files = [str(file) for folder in PROGRAMS[name] for file in sorted((SOURCES / folder).glob("*.c"))]
    command = ["gcc", *_FLAGS, *flags, *linking, *versions, "-o", str(output.absolute()), *files, "-ldl"]
    compiled = subprocess.run(command, capture_output=True, text=True, cwd=SOURCES)
    if compiled.returncode:
        raise SandboxError(f"gcc could not build the stand-in {name} (is libc6-dev there?):\n{compiled.stderr}")
    return output


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as drafts:
        draft = shutil.copyfile(source, Path(drafts) / target.name)
        draft.chmod(0o755)
        draft.replace(target)

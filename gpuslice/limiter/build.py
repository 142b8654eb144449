"""Finds the limiter's library: the one that the image holds, or else one compiled into the user's cache."""

import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpuslice.core.errors import GpusliceError
from gpuslice.limiter.folder import LIBRARY

SOURCES = Path(__file__).with_name("src")
PREBUILT = Path(__file__).with_name(LIBRARY)

_FLAGS = (
    *("-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"),
    # dlsym must end in a tail call, and gcc before 15 makes one only when it optimises.
    *("-O2", "-foptimize-sibling-calls"),
    "-Wl,-Bsymbolic,-z,defs,-z,noexecstack",
)


def library() -> Path:
    """Returns the library for this machine, and compiles it on first use."""
    if PREBUILT.exists():
        return PREBUILT
    content = b"".join(file.read_bytes() for file in sorted(SOURCES.iterdir()))
    digest = hashlib.sha256(repr((content, _FLAGS, platform.machine())).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuslice"
    built = cache / f"limiter-{digest}" / LIBRARY
    if not built.exists():
        try:
            built.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=built.parent) as drafts:
                compile_library(Path(drafts) / LIBRARY).replace(built)
        except OSError as error:
            raise GpusliceError(f"cannot write to {built.parent}: {error.strerror}; set XDG_CACHE_HOME") from None
    return built


def compile_library(output: Path, compiler: str = "cc", flags: Sequence[str] = ()) -> Path:
    """Compiles the library to `output`, with further `flags`, and returns `output`."""
    command = [compiler, *_FLAGS, *flags, "-o", str(output), *map(str, sorted(SOURCES.glob("*.c")))]
    try:
        compiled = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise GpusliceError(f"cannot run {compiler} to build the limiter: {error.strerror}; install gcc") from None
    if compiled.returncode:
        raise GpusliceError(f"{compiler} could not build the limiter (is libc6-dev there?):\n{compiled.stderr}")
    return output


if __name__ == "__main__":
    # The image's build runs this, so that the image needs no compiler.
    try:
        compile_library(PREBUILT, flags=["-Werror", "-s"])
    except GpusliceError as failure:
        sys.exit(f"gpuslice: {failure}")

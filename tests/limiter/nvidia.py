"""What the limiter is checked against: NVIDIA's real driver library, headers and assembler, and the oldest glibc.

They are fetched, never committed.
"""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import files
from pathlib import Path

import pytest
import rattler
from elftools.elf.elffile import ELFFile

from gpuslice.sandbox.binaries import cache_directory

DRIVERS = ("595.45.04", "575.57.08")


def real_libcuda(version):
    return _fetched("cuda-compat-impl", version, "cuda-compat/libcuda.so*") / "libcuda.so.1"


def ptxas():
    return _fetched("cuda-nvcc-tools", "13.3.33", "bin/ptxas") / "ptxas"


def run_over_real_driver(command, env, stdin=""):
    """Returns the output of a program that has only `env`. Root gets its own /dev, where the driver makes nodes."""
    private = (
        [*unshare("--mount", "--net"), "sh", "-c", 'mount -t tmpfs dev /dev && exec "$@"', "sh"]
        if os.geteuid() == 0
        else []
    )
    variables = [f"{name}={value}" for name, value in env.items()]
    done = subprocess.run([*private, "env", "-i", *variables, *command], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def unshare(*options):
    """The start of a command in these namespaces. Skips the test on a machine that forbids them."""
    command = [shutil.which("unshare"), *options]
    if refusal := subprocess.run([*command, "true"], capture_output=True, text=True).stderr:
        pytest.skip(f"NO NAMESPACES: {refusal.strip()}")
    return command


def oldest_glibc(platform):
    """A root with glibc 2.17's loader, libraries and headers, for a platform of conda's such as linux-64."""
    return _fetched(f"sysroot_{platform}", "2.17", "*/sysroot/*")


@cache
def header(name):
    wheels = (*files("nvidia-cuda-runtime"), *files("nvidia-nvml-dev"))
    return Path(next(file.locate() for file in wheels if file.name == name))


@cache
def entry_points():
    """Every name, version and suffix that the headers let a program ask cuGetProcAddress for."""
    text = "".join(file.read_text() for file in header("cuda.h").parent.glob("cuda*Typedefs.h"))
    found = re.findall(r"\*\s*PFN_(cu\w+?)_v(\d{4,5})(_pt[sd][sz])?\s*\)", text)
    return sorted({(name, int(version), suffix) for name, version, suffix in found})


@cache
def declared():
    """The functions that the driver's headers declare."""
    text = "".join(header(f"cuda{part}.h").read_text() for part in ("", "GL", "EGL", "VDPAU"))
    return set(re.findall(r"\bCUDAAPI\s+(cu\w+)\s*\(", text))


@cache
def exports(library):
    """The offset of each function that a library exports."""
    with library.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        defined = (symbol for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF")
        return {symbol.name: symbol["st_value"] for symbol in defined if symbol["st_info"]["type"] == "STT_FUNC"}


def _fetched(package, version, wanted):
    """A folder in the user's cache with the `wanted` files of one package of conda-forge."""
    folder = cache_directory() / f"{package}-{version}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as name, ThreadPoolExecutor(1) as thread:
                drafts = Path(name)
                thread.submit(asyncio.run, _install(f"{package} =={version}", drafts)).result()
                (drafts / "kept").mkdir()
                for file in (drafts / "prefix").glob(wanted):
                    shutil.move(file, drafts / "kept")
                (drafts / "kept").rename(folder)
    return folder


async def _install(spec, drafts):
    gateway = rattler.Gateway(cache_dir=cache_directory() / "index")
    by_platform = await gateway.query(["conda-forge"], [rattler.Subdir.current(), "noarch"], [spec], recursive=False)
    records = [record for found in by_platform for record in found]
    assert records, f"conda-forge has no {spec} for this machine"
    newest = max(records, key=lambda record: record.build_number)
    await rattler.install([newest], drafts / "prefix", cache_dir=drafts / "packages", show_progress=False)

"""Whichever compiler builds it, the library loads and enforces in the oldest image that CUDA supports."""

import shutil
import subprocess

import pytest

from gpuslice.limiter.build import compile_library
from gpuslice.limiter.folder import LIBRARY
from gpuslice.limiter.portability import faults
from tests.limiter.oldest_glibc import NATIVE, assert_enforces_under_the_oldest_glibc


@pytest.mark.parametrize(
    ("compiler", "machine"),
    [
        ("x86_64-linux-gnu-gcc", "x86_64"),
        ("aarch64-linux-gnu-gcc", "aarch64"),
        ("clang", NATIVE),
    ],
)
def test_a_build_enforces_under_glibc_2_17(tmp_path, compiler, machine):
    tools = [compiler, f"{machine}-linux-gnu-gcc", *([] if machine == NATIVE else [f"qemu-{machine}"])]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"NO BUILD FOR {machine}: {missing[0]} is not installed")

    library = compile_library(tmp_path / LIBRARY, compiler, ["-Werror"])

    assert faults(library) == []
    assert_enforces_under_the_oldest_glibc(library, tmp_path / "root", machine)


@pytest.mark.parametrize(
    ("source", "flags", "fault"),
    [
        ("int getentropy(); int f(void) { return getentropy(); }", [], "GLIBC_2.25 of libc.so.6, for getentropy"),
        ("int __libc_alloca_cutoff(); int f(void) { return __libc_alloca_cutoff(); }", ["-pthread"], "GLIBC_PRIVATE"),
        ("int n; __attribute__((constructor)) void f(void) { n++; }", [], "a constructor"),
        ("int n; __attribute__((constructor)) void f(void) { n++; }", ["-nostartfiles"], "a constructor"),
        ("int n;", ["-Wl,--no-as-needed", "-lgcc_s"], "links libgcc_s.so.1"),
        ("int n;", ["-Wl,--no-as-needed", "-l:libdl.so.2"], "links libdl.so.2"),
    ],
)
def test_what_would_harm_an_image_is_found(tmp_path, source, flags, fault):
    command = ["cc", "-shared", "-fPIC", "-o", tmp_path / LIBRARY, "-xc", "-", *flags]
    subprocess.run(command, input=source, text=True, check=True)

    (found,) = faults(tmp_path / LIBRARY)

    assert fault in found

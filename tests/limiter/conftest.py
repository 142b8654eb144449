"""The library, built plainly and under the sanitizers, over the stand-in driver."""

import subprocess
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from gpuslice.limiter.build import compile_library
from tests.limiter.programs import Build, Container

_FLAGS = {
    "plain": [],
    "address": ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-g", "-fsanitize=thread"],
}


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """`builds(name)` gives the library and the calling program, both built with that sanitizer."""

    @cache
    def built(name):
        folder, flags = tmp_path_factory.mktemp(f"limiter-{name}"), ["-Werror", *_FLAGS[name]]
        source = Path(__file__).with_name("caller.c")
        subprocess.run(["gcc", "-Wall", *flags, "-o", folder / "caller", source, "-ldl", "-pthread"], check=True)
        return Build(compile_library(folder / "library.so", "gcc", flags), folder / "caller")

    return built


@pytest.fixture(scope="session")
def library(builds):
    return builds("plain").library


@pytest.fixture
def build(request, builds):
    """The plain build, unless the test is parametrized with `under`."""
    return builds(getattr(request, "param", "plain"))


@pytest.fixture
def container(tmp_path_factory, driver, build):
    """`container(MIB, ...)` has that share of each card in turn. None leaves a card without a limit."""
    with ExitStack() as exits:
        yield lambda *shares: Container(tmp_path_factory.mktemp("limits"), shares, driver, build, exits)

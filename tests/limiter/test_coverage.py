"""The hooks against NVIDIA's real libcuda and headers. With no card, the driver still answers every lookup."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from gpuslice.core.quantity import MIB
from gpuslice.limiter import build
from gpuslice.limiter.folder import FOLDER_VARIABLE, LIBRARY, LimitsFolder
from gpuslice.sandbox.kubelet.nvml import StandInCard, StandInNvml
from tests.limiter.nvidia import DRIVERS, declared, entry_points, exports, header, real_libcuda, run_over_real_driver
from tests.limiter.nvidia_exempt import EXEMPT

_PROBES = Path(__file__).with_name("probes")
_SUSPECT = re.compile("Alloc|Create|Launch|Retain|GetInfo|TotalMem")
_LOOKUPS = ("lookup", "lookup_v2", "nested", "nested_v2")
_UNKNOWN = ("cuNoSuchThing", "cuMemAlloc_v9", "cuMemAlloc_v", "cuLaunchKernel_pt", "cu", "nvmlNoSuchThing")
_DEFAULT_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM = 0, 1, 2
_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3


class Question(NamedTuple):
    route: str
    name: str
    version: int = 0
    flags: int = 0


class Answer(NamedTuple):
    file: str
    function: str | None
    result: int
    status: int


def hooks_of(library):
    return set(exports(library)) - {"dlsym", "__asan_default_options"}


def cc(*arguments):
    done = subprocess.run(["cc", "-D_GNU_SOURCE", "-Wall", "-Werror", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def preloading(library, folder):
    limits = LimitsFolder(folder / "limits")
    limits.create({"GPU-00000000-0000-0000-0000-000000000000": 1024 * MIB}, library)
    return {"LD_PRELOAD": str(limits.library), FOLDER_VARIABLE: str(limits.path)}


@pytest.fixture(scope="module", params=DRIVERS)
def libcuda(request):
    return real_libcuda(request.param)


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    """The stand-in, because NVIDIA ships the real one only with the kernel driver."""
    nvml = StandInNvml(tmp_path_factory.mktemp("nvml"), [StandInCard("GPU-0", 16384)])
    nvml.install()
    return nvml.library


def unaccounted_for(library):
    real = {name for version in DRIVERS for name in exports(real_libcuda(version))}
    names = real | declared() | {name + suffix for name, _, suffix in entry_points()}
    suspects = set(filter(_SUSPECT.search, names))
    return {
        "unhooked": suspects - hooks_of(library) - set(EXEMPT),
        "stale": set(EXEMPT) - (suspects - hooks_of(library)),
    }


def test_every_entry_point_that_may_allocate_or_launch_is_hooked_or_exempt():
    assert unaccounted_for(build.library()) == {"unhooked": set(), "stale": set()}


def test_every_hook_is_a_real_function_with_all_its_later_versions_and_stream_variants(libcuda):
    def stem(name):
        return re.sub(r"(_v\d+)?(_pt[sd][sz])?$", "", name)

    hooks = hooks_of(build.library())
    in_nvml = set(re.findall(r"DECLDIR (nvml\w+)\(", header("nvml.h").read_text()))
    real = set(exports(libcuda)) | in_nvml
    assert hooks <= real
    relatives = {name for name in real if stem(name) in set(map(stem, hooks))}
    # cuMemFree has 32-bit pointers, so it cannot name managed memory.
    assert relatives - hooks - set(EXEMPT) == {"cuMemFree"}


class Routes:
    """A program that finds the driver's functions, as an executable or from inside one of its libraries."""

    def __init__(self, folder, libcuda, nvml, caller):
        self._folder, self._program, self._drivers = folder, folder / "routes", (libcuda, nvml)
        names = [name for driver in self._drivers for name in exports(driver) if name.startswith(("cu", "nvml"))]
        linked = [] if caller == "unlinked" else names
        (folder / "linked.h").write_text("#define LINKED(X) " + " ".join(f"X({name})" for name in linked))
        source = ["-fPIC", f"-I{folder}", _PROBES / "routes.c", "-ldl", *(self._drivers if linked else ())]
        if caller == "library":
            cc("-shared", "-o", folder / "libroutes.so", *source)
            cc("-pie", "-o", self._program, folder / "libroutes.so", f"-Wl,-rpath-link,{libcuda.parent}:{nvml.parent}")
        else:
            cc("-pie", "-o", self._program, *source)
        routes = ("handle", "default", "next") if linked else ("handle",)
        self.questions = [
            *(Question("link", name) for name in linked),
            *(Question(route, name) for route in routes for name in (*names, *_UNKNOWN)),
            *(Question(route, *entry) for route in _LOOKUPS for entry in self._versioned()),
        ]

    @staticmethod
    def _versioned():
        """Each name at each version that introduced it and the one before. The suspects at every version there is."""
        versions = {version for _, version, _ in entry_points()} | {99000}
        pairs = {(name, version - older) for name, version, _ in entry_points() for older in (0, 10)}
        wide = {name for name, _ in pairs if _SUSPECT.search(name) or re.search("Free|ProcAddress", name)}
        pairs |= {(name, version) for name in (*wide, *_UNKNOWN, "cuMemAlloc_v2") for version in versions}
        streams = (_DEFAULT_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM)
        return [(*pair, flags) for pair in sorted(pairs) for flags in streams]

    def answers(self, library=None):
        env = {"LD_LIBRARY_PATH": ":".join(str(driver.parent) for driver in self._drivers)}
        files = {driver.name: driver for driver in self._drivers}
        if library:
            env |= preloading(library, self._folder)
            files[LIBRARY] = library
        names = {(name, str(at)): function for name, file in files.items() for function, at in exports(file).items()}
        asked = "".join(" ".join(map(str, question)) + "\n" for question in self.questions)
        lines = map(str.split, run_over_real_driver([self._program], env, asked).splitlines())
        # An address that is not an export fails here: the library could not have recognised it.
        answers = (Answer(f, None if f == "-" else names[f, at], int(r), int(s)) for f, at, r, s in lines)
        return dict(zip(self.questions, answers, strict=True))


def wrong_answers(plain, limited, hooks):
    """With the library, an answer may differ only in being the hook of the very function that the driver chose."""
    expected = {
        question: answer._replace(file=LIBRARY) if answer.function in hooks else answer
        for question, answer in plain.items()
    }
    return [
        (question, limited[question], answer) for question, answer in expected.items() if limited[question] != answer
    ]


@pytest.mark.parametrize(
    ("driver", "caller"),
    [*((driver, "program") for driver in DRIVERS), (DRIVERS[0], "library"), (DRIVERS[0], "unlinked")],
)
def test_every_route_leads_to_each_hook_and_changes_no_other_answer(driver, nvml, tmp_path, caller):
    routes, hooks = Routes(tmp_path, real_libcuda(driver), nvml, caller), hooks_of(build.library())
    limited = routes.answers(build.library())

    assert wrong_answers(routes.answers(), limited, hooks)[:10] == []

    reached = {question.route: set() for question in limited}
    for question, answer in limited.items():
        if answer.file == LIBRARY:
            reached[question.route].add(answer.function)
    of_cuda = {name for name in hooks if name.startswith("cu")}
    assert reached == {route: of_cuda if route in _LOOKUPS else hooks for route in reached}
    for name in (name.removesuffix("_ptsz") for name in hooks if name.endswith("_ptsz")):
        for flags, function in ((_LEGACY_STREAM, name), (_PER_THREAD_STREAM, f"{name}_ptsz")):
            assert limited[Question("lookup_v2", name, 12000, flags)][:2] == (LIBRARY, function)


def test_a_hook_that_is_missing_from_the_exports_or_from_the_lookups_is_noticed(nvml, tmp_path, monkeypatch):
    sources = shutil.copytree(build.SOURCES, tmp_path / "src")
    listing, calls = (sources / "hooks.h").read_text(), "#define CALLS(X)"
    row = re.search(r"X\(CUDA, cuMemCreate, .*\)", listing)[0]
    (sources / "hooks.h").write_text(listing.replace(row, "").replace(calls, f"{calls} {row}"))
    (tmp_path / "hidden").write_text("{ local: cuMemAllocAsync_ptsz; };")
    monkeypatch.setattr(build, "SOURCES", sources)
    lacking = build.compile_library(tmp_path / LIBRARY, flags=["-O0", f"-Wl,--version-script={tmp_path}/hidden"])
    routes = Routes(tmp_path, real_libcuda(DRIVERS[0]), nvml, "unlinked")
    routes.questions = [question for question in routes.questions if question.name.startswith("cuMemCreate")]

    assert unaccounted_for(lacking)["unhooked"] == {"cuMemAllocAsync_ptsz"}
    wrong = wrong_answers(routes.answers(), routes.answers(lacking), hooks_of(lacking))
    assert {question.route for question, *_ in wrong} == {"handle", *_LOOKUPS}


def disagreements_with_headers(sources, folder):
    includes = [f"-I{path}" for path in (sources, folder, header("cuda.h").parent, header("nvml.h").parent)]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-w", *includes, _PROBES / "headers.cpp"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stderr if done.returncode else ""


@pytest.mark.skipif(not shutil.which("c++"), reason="NO CHECK OF SIGNATURES: g++ is not installed")
def test_signatures_constants_and_layouts_agree_with_the_headers(nvml, tmp_path):
    routes, hooks = Routes(tmp_path, real_libcuda(DRIVERS[0]), nvml, "unlinked"), hooks_of(build.library())
    typedefs = {
        Question("lookup_v2", name, version, _PER_THREAD_STREAM if suffix else _LEGACY_STREAM): (
            f"PFN_{name}_v{version}{suffix}"
        )
        for name, version, suffix in entry_points()
    }
    routes.questions = list(typedefs)
    answers = routes.answers().items()
    hooked = [(answer.function, typedefs[question]) for question, answer in answers if answer.function in hooks]
    assert {name for name, _ in hooked} == {name for name in hooks if name.startswith("cu")}
    (tmp_path / "typedefs.h").write_text("".join(f"TYPEDEF({name}, {typedef})\n" for name, typedef in hooked))

    assert not (errors := disagreements_with_headers(build.SOURCES, tmp_path)), errors
    constants = re.findall(r"([A-Z_]+) = ", (build.SOURCES / "nvidia.h").read_text())
    assert set(constants) == set(re.findall(r"^CONSTANT\((\w+)", (_PROBES / "headers.cpp").read_text(), re.M))

    wrong = shutil.copytree(build.SOURCES, tmp_path / "wrong")
    (wrong / "hooks.h").write_text((wrong / "hooks.h").read_text().replace("(u64 *, size_t))", "(u64 *, unsigned))"))
    (wrong / "nvidia.h").write_text((wrong / "nvidia.h").read_text().replace("block[3]", "block[5]"))
    assert {"cuMemAlloc_v2", "cuLaunchKernelEx"} <= set(re.findall(r"\w+", disagreements_with_headers(wrong, tmp_path)))


def requests_through(probe, libcuda, env):
    """By each allocator's name, what it answers to 2 GiB and to 1 MiB."""
    env = {"LD_LIBRARY_PATH": str(libcuda.parent), **env}
    return json.loads(run_over_real_driver([sys.executable, _PROBES / "no_card.py", probe], env))


@pytest.mark.parametrize("probe", ["ctypes", "cuda-bindings", "cuda-bindings-per-thread"])
def test_over_the_real_driver_a_large_request_is_refused_and_a_small_one_reaches_it(libcuda, tmp_path, probe):
    plain = requests_through(probe, libcuda, {})
    assert len(plain) >= 6
    assert plain == {name: [_NOT_INITIALIZED, _NOT_INITIALIZED] for name in plain}

    limited = requests_through(probe, libcuda, preloading(build.library(), tmp_path))

    assert limited == {name: [_OUT_OF_MEMORY, _NOT_INITIALIZED] for name in plain}

"""Every program of a container loads the library. One that never uses CUDA must not be able to tell."""

import re
import shutil
import subprocess

import pytest

from gpuslice.limiter.build import compile_library
from gpuslice.sandbox.kubelet.images import linked_libraries

WRAPPER = """
#define _GNU_SOURCE
#include <dlfcn.h>
int NAME(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "WRAPPED");
    return next == NAME ? -1 : next ? next() + 1 : 0;
}
"""
PRINT_RESULT = '#include <stdio.h>\nint NAME(void);\nint main(void) { printf("%d", NAME()); }'


def compiled(folder, name, source, *flags, compiler="gcc"):
    command = [compiler, "-x", "c", "-", "-x", "none", "-o", folder / name, "-Wl,--no-as-needed", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return folder / name


def run(program, library, **environment):
    done = subprocess.run([program], env={"LD_PRELOAD": str(library), **environment}, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.fixture
def wrapped_twice(tmp_path):
    """A program whose function is wrapped by two libraries, each of which finds the next through RTLD_NEXT."""
    wrapper = WRAPPER.replace("NAME", "answer").replace("WRAPPED", "answer")
    sources = {"libouter.so": wrapper, "libinner.so": wrapper, "liblast.so": "int answer(void) { return 40; }"}
    libraries = [compiled(tmp_path, name, source, "-shared", "-fPIC") for name, source in sources.items()]
    return compiled(tmp_path, "program", PRINT_RESULT.replace("NAME", "answer"), *libraries)


def test_rtld_next_is_still_resolved_from_its_caller(wrapped_twice, library):
    assert run(wrapped_twice, library) == (0, "42", "")


def test_that_breaks_without_the_tail_call(wrapped_twice, tmp_path):
    if int(subprocess.check_output(["gcc", "-dumpversion"]).split(b".")[0]) >= 15:
        pytest.skip("this gcc has musttail, which no flag turns off")
    plain_call = compile_library(tmp_path / "plain-call.so", "gcc", ["-O0", "-fno-optimize-sibling-calls"])
    assert run(wrapped_twice, plain_call)[1] != "42"


def test_rtld_default_still_searches_the_callers_own_scope(tmp_path, library):
    plugin = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        int local(void) { return 7; }
        int ask(void) { int (*found)(void) = dlsym(RTLD_DEFAULT, "local"); return found ? found() : 0; }
    """
    opened = compiled(tmp_path, "plugin.so", plugin, "-shared", "-fPIC")
    source = f"""
        #include <dlfcn.h>
        int main(void) {{ return ((int (*)(void))dlsym(dlopen("{opened}", RTLD_NOW | RTLD_LOCAL), "ask"))(); }}
    """
    assert run(compiled(tmp_path, "program", source), library) == (7, "", "")


def test_with_no_driver_loaded_a_lookup_finds_no_cuda_and_says_why(tmp_path, library):
    source = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdio.h>
        int main(void) {
            void *handles[] = {RTLD_DEFAULT, RTLD_NEXT, dlopen(NULL, RTLD_NOW)};
            for (int i = 0; i < 3; i++) {
                void *found = dlsym(handles[i], "cuMemAlloc_v2");
                printf("%d%d ", found == NULL, dlerror() != NULL);
            }
        }
    """
    assert run(compiled(tmp_path, "program", source), library) == (0, "11 11 11 ", "")


def test_another_librarys_function_of_a_hooked_name_is_left_alone(tmp_path, library):
    other = compiled(tmp_path, "other.so", "int cuMemAlloc_v2(void) { return 9; }", "-shared", "-fPIC")
    source = f"""
        #include <dlfcn.h>
        int main(void) {{
            int (*found)(void) = dlsym(dlopen("{other}", RTLD_NOW), "cuMemAlloc_v2");
            return dlerror() ? 1 : found();
        }}
    """
    assert run(compiled(tmp_path, "program", source), library) == (9, "", "")


def test_a_program_without_cuda_gets_no_thread_file_or_mapping_of_the_folder(library, container):
    script = "set -- /proc/$$/task/* /proc/$$/fd/*; echo $#; grep -cE '/(state|gate)$|libcuda|libnvidia' /proc/$$/maps"
    seen = [
        subprocess.run(["/bin/sh", "-c", script], env={"PATH": "/usr/bin:/bin", **more}, capture_output=True).stdout
        for more in ({}, {"LD_PRELOAD": str(library), "GPUSLICE_LIMITS": str(container(1024).folder.path)})
    ]
    assert seen[0] == seen[1]
    assert seen[1].endswith(b"\n0\n")


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_a_program_built_with_a_sanitizer_starts(tmp_path, library, sanitizer):
    program = compiled(tmp_path, "program", "int main(void) { return 5; }", f"-fsanitize={sanitizer}")
    command = ["setarch", "--addr-no-randomize", "env", f"LD_PRELOAD={library}", program]
    assert subprocess.run(command).returncode == 5


def run_in_container(root, folder, source, compiler="gcc", environment=()):
    """Runs a program in a root of its own, which has the folder where the plugin mounts it."""
    shutil.copytree(folder.path, root / ".gpuslice", dirs_exist_ok=True)
    (root / "etc").mkdir(exist_ok=True)
    shutil.copy(folder.preload, root / "etc/ld.so.preload")
    listing = subprocess.check_output(
        ["readelf", "-l", compiled(root, "program", source, compiler=compiler)], text=True
    )
    for file in (re.findall(r"interpreter: (.*)]", listing)[0], *linked_libraries([folder.library])):
        (root / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file[1:])
    command = [shutil.which("unshare"), "--map-root-user", f"--root={root}", "/program"]
    done = subprocess.run(command, env=dict(environment), capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.skipif(not shutil.which("musl-gcc"), reason="NO MUSL: install musl-tools")
@pytest.mark.parametrize(("compiler", "loaded"), [("gcc", True), ("musl-gcc", False)])
def test_a_musl_program_ignores_the_preload_file_that_a_glibc_one_follows(tmp_path, container, compiler, loaded):
    source = """
        #include <dlfcn.h>
        int main(void) { return dlopen("/.gpuslice/libgpuslice.so", RTLD_LAZY | RTLD_NOLOAD) != 0; }
    """
    assert run_in_container(tmp_path, container(1024).folder, source, compiler) == (loaded, "", "")


@pytest.mark.parametrize("environment", [{}, {"GPUSLICE_LIMITS": "/larger"}], ids=["as after ssh", "another folder"])
def test_mounted_limits_hold_whatever_the_environment(tmp_path, container, environment):
    shutil.copytree(container(4096).folder.path, tmp_path / "larger")
    source = """
        __attribute__((weak)) int cuMemAlloc_v2(void **, unsigned long);
        int main(void) { void *pointer; return cuMemAlloc_v2(&pointer, 2048UL << 20); }
    """
    status, _, log = run_in_container(tmp_path, container(1024).folder, source, environment=environment)
    assert status == 2
    assert "the share is 1024 MiB" in log

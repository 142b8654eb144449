"""Processes that share one limits folder, as a container's do, and make the driver calls that a test tells them."""

import select
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from gpuslice.core.quantity import MIB
from gpuslice.limiter.folder import FOLDER_VARIABLE, LimitsFolder

UUIDS = ("GPU-0a1b2c3d-4e5f-6071-8293-a4b5c6d7e8f9", "GPU-f0e1d2c3-b4a5-9687-7869-5a4b3c2d1e0f")
CARD_MIB = 16384
OUT = "@"
OUT_OF_MEMORY = 2
DEVICE, HOST_NUMA = 1, 3
PINNED, MANAGED = 1, 2


def under(*builds):
    """Runs a test with each of these builds of the library."""
    return pytest.mark.parametrize("build", builds, indirect=True)


def placement(location=DEVICE, number=0, kind=PINNED):
    """The start of a CUmemAllocationProp or a CUmemPoolProps."""
    return struct.pack("4i", kind, 0, location, number)


class Build(NamedTuple):
    library: Path
    caller: Path


class Container:
    def __init__(self, path, shares_mib, driver, build, exits):
        self.folder = LimitsFolder(path)
        self.folder.create({u: mib * MIB for u, mib in zip(UUIDS, shares_mib, strict=False) if mib}, build.library)
        self._driver, self._build, self._exits = driver, build, exits

    def start(self, device=0, preload=True, own_pids=False, **more):
        """Starts a process, with a context on this device unless that is None. `own_pids` makes it process 1."""
        environment = {**self._driver.environment(), **more}
        if preload:
            environment |= {"LD_PRELOAD": self.folder.library, FOLDER_VARIABLE: self.folder.path}
        # ThreadSanitizer cannot cope with as many random address bits as some kernels use.
        command = ["setarch", "--addr-no-randomize", "env", "-i", *(f"{k}={v}" for k, v in environment.items())]
        namespace = ["unshare", "--map-root-user", "--pid", "--kill-child"] if own_pids else []
        program = Program([*namespace, *command, self._build.caller])
        self._exits.callback(program.finish)
        if device is not None:
            program.use_device(device)
        return program


class Program:
    def __init__(self, command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(command, text=True, **pipes)
        self.pid = self.process.pid
        self._log = None

    def send(self, name, *arguments):
        words = (f"x{each.hex()}" if isinstance(each, bytes) else str(each) for each in arguments)
        print(name, *words, file=self.process.stdin, flush=True)

    def receive(self):
        """The result, and for each pointer that was passed, the first five words there."""
        line = self.process.stdout.readline()
        assert line, f"the program died: {self.process.stderr.read()}"
        result, *outputs = line.split()
        return int(result), [[int(word) for word in output.split(",")] for output in outputs]

    def is_silent_for(self, seconds):
        return not select.select([self.process.stdout], [], [], seconds)[0]

    def call(self, name, *arguments):
        self.send(name, *arguments)
        return self.receive()

    def result(self, name, *arguments):
        return self.call(name, *arguments)[0]

    def get(self, name, *arguments):
        """Makes a call that must succeed, and returns its first output, if it has one."""
        result, outputs = self.call(name, *arguments)
        assert result == 0, f"{name} returned {result}"
        return outputs[0][0] if outputs else None

    def use_device(self, device):
        self.get("cuInit", 0)
        self.get("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", OUT, device))

    def allocate(self, mib):
        return self.result("cuMemAlloc_v2", OUT, mib * MIB)

    def free_and_total_mib(self):
        result, (free, total) = self.call("cuMemGetInfo_v2", OUT, OUT)
        assert result == 0
        return free[0] // MIB, total[0] // MIB

    def nvml_device(self, uuid=UUIDS[0]):
        self.get("nvmlInit_v2")
        return self.call("nvmlDeviceGetHandleByUUID", uuid.encode(), OUT)[1][1][0]

    def kill(self):
        self.process.kill()
        self._log = self.process.communicate()[1]

    def finish(self):
        """Ends the program, and returns the lines of its standard error. A sanitizer's finding fails here."""
        if self._log is None:
            self._log = self.process.communicate(timeout=60)[1]
            assert self.process.returncode == 0, self._log
        return self._log.splitlines()


def alter(driver, soname, source):
    """Puts these C functions in front of one of the stand-in's libraries. `NEXT(name)` is the stand-in's own."""
    library, behind = driver.directory / soname, driver.directory / f"behind-{soname}"
    start = "#include <dlfcn.h>\n#include <unistd.h>\n#define NEXT(name) ((int (*)())dlsym(RTLD_NEXT, #name))\n"
    compile_ = ["gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-Wl,--no-as-needed", "-o"]
    # Linked against an empty library, because the stand-in's has the same soname as the new one.
    subprocess.run([*compile_, behind], input=b"", check=True)
    front = driver.directory / "front.so"
    subprocess.run([*compile_, front, behind, f"-Wl,-soname,{soname}"], input=(start + source).encode(), check=True)
    library.replace(behind)
    front.replace(library)

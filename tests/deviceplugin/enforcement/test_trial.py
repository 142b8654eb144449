"""The trial of `gpuslice verify`, outside a container. test_on_a_real_kubelet runs the whole of it."""

import subprocess
import sys

from gpuslice.core.quantity import MIB
from gpuslice.limiter import build
from gpuslice.limiter.folder import FOLDER_VARIABLE, LimitsFolder
from tests.limiter.programs import UUIDS

TRIAL = """
import pathlib, sys, pynvml
from gpuslice.deviceplugin.devices import cuda
from gpuslice.deviceplugin.enforcement import trial
pynvml.nvmlInit()
cuda.call("cuInit", 0)
cuda.use(0)
folder = trial.LimitsFolder(pathlib.Path(sys.argv[1]))
report = trial._try_memory(folder, *folder.memory_bytes().popitem())
print(report["past"], report["counted"], flush=True)
sys.stdin.read()
"""


def test_the_plugin_still_sees_a_process_that_has_read_its_refusals(driver, tmp_path):
    folder = LimitsFolder(tmp_path / "limits")
    folder.create({UUIDS[0]: 2048 * MIB}, build.library())
    folder.publish_pids({4_000_001: 4_000_001})
    environment = {**driver.environment(), "LD_PRELOAD": folder.library, FOLDER_VARIABLE: folder.path}
    command = ["env", *(f"{k}={v}" for k, v in environment.items()), sys.executable, "-c", TRIAL, folder.path]
    with subprocess.Popen(command, stdin=-1, stdout=-1) as process:
        assert process.stdout.readline() == b"2 True\n"
        assert folder.users() == {process.pid}

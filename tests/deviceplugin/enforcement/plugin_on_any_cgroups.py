"""The plugin, made to take this machine's cgroup v2 tree for one with the dmem controller. The stand-in needs none."""

import os
import runpy

from gpuslice.deviceplugin.enforcement import cgroups

if os.path.isdir(f"{cgroups.ROOT}/unified"):
    cgroups.ROOT += "/unified"
cgroups.takes_limit = os.path.isdir
runpy.run_module("gpuslice", run_name="__main__")

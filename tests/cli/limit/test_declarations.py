"""What we tell ctypes, against NVIDIA's header and library. The stand-in driver would forgive a mistake here."""

import ctypes
import re
import subprocess

import pytest

from gpuslice.cli.limit.selftest import allocators, kernel
from gpuslice.deviceplugin.devices import cuda
from tests.limiter.nvidia import DRIVERS, exports, header, ptxas, real_libcuda


def evaluated(expressions, folder):
    prints = "".join(f'printf("%ld\\n", (long)({each}));' for each in expressions)
    source = f'#include <stddef.h>\n#include <stdio.h>\n#include "{header("cuda.h")}"\nint main(void) {{ {prints} }}'
    subprocess.run(["cc", "-xc", "-", "-o", folder / "print"], input=source, text=True, check=True)
    return dict(zip(expressions, map(int, subprocess.check_output([folder / "print"]).split()), strict=True))


def test_each_parameter_has_the_headers_size(tmp_path):
    text = subprocess.check_output(["cc", "-E", "-P", header("cuda.h")], text=True)
    # The header now gives the first one's name to the second, which differs only under MIG.
    text = text.replace("cuDeviceGetUuid_v2", "cuDeviceGetUuid")
    declared = {
        name: [f"sizeof({re.sub(r'[A-Za-z_]+$', '', each.strip())})" for each in parameters.split(",")]
        for name, parameters in re.findall(r"CUresult\s+(cu\w+)\s*\(([^()]*)\);", text)
        if name in cuda.SIGNATURES
    }
    sizes = evaluated({size for each in declared.values() for size in each}, tmp_path)

    ours = {name: [ctypes.sizeof(kind) for kind in kinds] for name, kinds in cuda.SIGNATURES.items()}
    assert ours == {name: [sizes[size] for size in each] for name, each in declared.items()}


def test_structures_and_constants_are_the_headers(tmp_path):
    ours = {
        "CUDA_ERROR_OUT_OF_MEMORY": cuda.OUT_OF_MEMORY,
        "CUDA_ERROR_NOT_SUPPORTED": cuda.NOT_SUPPORTED,
        "CU_AD_FORMAT_FLOAT": allocators._FORMAT_FLOAT,
        "CU_MEM_ALLOCATION_TYPE_PINNED": allocators._PINNED,
        "CU_MEM_LOCATION_TYPE_DEVICE": allocators._ON_DEVICE,
        "CU_MEM_ATTACH_GLOBAL": allocators._ATTACH_GLOBAL,
        "CU_STREAM_NON_BLOCKING": allocators._NON_BLOCKING,
        "CU_STREAM_CAPTURE_MODE_GLOBAL": kernel._CAPTURE_GLOBAL,
    }
    located = {"locationType": "location.type", "device": "location.id"}
    for name, structure, fields in (
        ("CUmemAllocationProp", allocators.AllocationProperties, {**located, "type": "type"}),
        ("CUmemPoolProps", allocators.PoolProperties, {**located, "type": "allocType"}),
        ("CUDA_ARRAY_DESCRIPTOR", allocators.Array2D, None),
        ("CUDA_ARRAY3D_DESCRIPTOR", allocators.Array3D, None),
    ):
        ours[f"sizeof({name})"] = ctypes.sizeof(structure)
        for field, theirs in (fields or {field: field for field, _ in structure._fields_}).items():
            ours[f"offsetof({name}, {theirs})"] = getattr(structure, field).offset

    assert ours == evaluated(ours, tmp_path)


@pytest.mark.parametrize("version", DRIVERS)
def test_the_real_driver_exports_every_name(version):
    assert cuda.SIGNATURES.keys() <= exports(real_libcuda(version)).keys()


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernel_assembles(architecture, tmp_path):
    (tmp_path / "work.ptx").write_bytes(kernel.PTX)
    subprocess.run([ptxas(), "-Werror", "-arch", architecture, "work.ptx"], cwd=tmp_path, check=True)

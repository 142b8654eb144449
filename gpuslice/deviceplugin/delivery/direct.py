"""Passes device nodes and driver files in the Allocate response, which works with any container runtime."""

from collections.abc import Iterable

from gpuslice.core.mig import InstanceId
from gpuslice.deviceplugin.delivery.driver import (
    CAPABILITIES,
    CAPABILITY_NODES,
    CUDA,
    GKE_ROOT,
    MULTIARCH_FOLDER,
    Driver,
)
from gpuslice.deviceplugin.proto.deviceplugin_pb2 import ContainerEdits

LIBRARY_FOLDER = "/usr/lib64"

# Between them, these are searched by every distribution's loader with no cache, link or variable.
_LIBRARY_FOLDERS = (LIBRARY_FOLDER, MULTIARCH_FOLDER)
_SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")


def why_undeliverable(driver: Driver, minor: int | None, instance: InstanceId | None = None) -> str:
    """Why CUDA in a container could not use this card, or this instance of it, with the fix. Empty if it could."""
    if CUDA not in driver.libraries:
        return f"the driver under {driver.root} has no libcuda.so.{driver.version}; install its compute libraries"
    if not {"nvidiactl", "nvidia-uvm"} <= driver.device_nodes.keys():
        missing = "nvidia-uvm" if "nvidiactl" in driver.device_nodes else "nvidiactl"
        return f"/dev/{missing}, which CUDA needs, is missing; run nvidia-modprobe -u -c0 on the node, at every boot"
    if minor is None:
        return "NVML names no device node for the card; use NVIDIA's runtime and set plugin.passCardsBy to envvar"
    if f"nvidia{minor}" not in driver.device_nodes:
        return f"/dev/nvidia{minor} is missing; run nvidia-modprobe -c{minor} on the node, or start nvidia-persistenced"
    for file in _capability_files(minor, instance) if instance else ():
        if (node := driver.capabilities.get(file)) is None:
            return f"{file} names no device node for the MIG instance; check `nvidia-smi -L` on the node"
        if node not in driver.device_nodes:
            return f"/dev/{node} is missing; run nvidia-modprobe -f {file} on the node, at every boot"
    return ""


def instance_nodes(driver: Driver, minor: int, instance: InstanceId) -> list[str]:
    """The names of the two device nodes that open a MIG instance, as far as the driver lists them."""
    return [driver.capabilities[file] for file in _capability_files(minor, instance) if file in driver.capabilities]


def _capability_files(minor: int, instance: InstanceId) -> tuple[str, str]:
    folder = f"{CAPABILITIES}/gpu{minor}/mig/gi{instance.gpu_instance}"
    return f"{folder}/access", f"{folder}/ci{instance.compute_instance}/access"


def add_driver(edits: ContainerEdits, driver: Driver, minors: Iterable[int], capabilities: Iterable[str] = ()) -> None:
    """Adds the cards with these minor numbers, these nodes of MIG instances, and the rest of the driver, to `edits`."""
    for name in (*(f"nvidia{minor}" for minor in minors), *capabilities, *_SHARED_NODES):
        if name in driver.device_nodes:
            edits.devices.add(container_path=f"/dev/{name}", host_path=driver.device_nodes[name], permissions="rw")
    # Programs that link against CUDA as they run, such as Triton, ask for it without a version.
    libraries = {**driver.libraries, "libcuda.so": driver.libraries[CUDA]}
    files = {f"{folder}/{name}": file for folder in _LIBRARY_FOLDERS for name, file in libraries.items()}
    # Manifests written for GKE call the driver's programs by this path.
    gke = {"/usr/local/nvidia": driver.root} if driver.root == GKE_ROOT else {}
    for container_path, host_path in {**files, **driver.other_files, **gke}.items():
        edits.mounts.add(container_path=container_path, host_path=host_path, read_only=True)
    # Otherwise Triton asks the loader's cache, which only the loader device brings up to date.
    edits.envs["TRITON_LIBCUDA_PATH"] = LIBRARY_FOLDER


def card_minors(edits: ContainerEdits) -> list[int]:
    """The minor numbers of the cards that `edits` passes."""
    suffixes = (device.container_path.removeprefix("/dev/nvidia") for device in edits.devices)
    return [int(suffix) for suffix in suffixes if suffix.isdecimal()]


def capability_nodes(edits: ContainerEdits) -> list[str]:
    """The names of the MIG instances' device nodes that `edits` passes."""
    names = (device.container_path.removeprefix("/dev/") for device in edits.devices)
    return [name for name in names if name.startswith(CAPABILITY_NODES)]

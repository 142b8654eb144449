"""Installs the stand-in driver on the node, where a platform would have NVIDIA's: files, and real device nodes."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuslice.deviceplugin.delivery.driver import CUDA, MULTIARCH_FOLDER
from gpuslice.sandbox.kubelet.namespaces import Namespaces
from gpuslice.sandbox.kubelet.nvml import LIBRARY, StandInNvml, capability_minor

_MAJOR = 195
_CONTROL_MINOR = 255
# The kernel assigns nvidia-uvm's and nvidia-caps'. These are set aside for local use, so no driver answers to them.
_UVM_MAJOR = 120
_CAPS_MAJOR = 121
# init.sh shows this folder as /proc/driver.
_PROC = "/run/proc-driver"
_STATUS_FILE = "/run/nvidia/validations/driver-ready"


class Layout(NamedTuple):
    """Where a platform keeps the driver's files on a node."""

    root: str
    # These two are inside the root.
    libraries: str
    programs: str
    # The root is a container's, mounted on the node with device nodes of its own.
    is_mounted: bool = False


OPERATOR = Layout("/run/nvidia/driver", "usr/lib64", "usr/bin", is_mounted=True)
GKE = Layout("/home/kubernetes/bin/nvidia", "lib64", "bin")
HOST = Layout("/", MULTIARCH_FOLDER.removeprefix("/"), "usr/bin")


class StandInDriver:
    """The stand-in driver's libraries, nvidia-smi and device nodes on the node."""

    def __init__(self, namespaces: Namespaces, nvml: StandInNvml) -> None:
        self._namespaces = namespaces
        self._nvml = nvml
        self._files: list[Path] = []
        self._socket: Path | None = None
        self.layout: Layout | None = None
        nvml.kernel_module.host_depth = 1

    def install(self, layout: Layout = OPERATOR) -> None:
        """Installs the driver in place of any earlier one, and makes /sys show its kernel module as loaded."""
        self.remove()
        self.layout, root, version = layout, layout.root.rstrip("/"), self._nvml.version
        if layout.is_mounted:
            self._namespaces.run(["mount", "-n", "--mkdir", "-t", "tmpfs", "-o", "mode=755", "driver", root])
        firmware, libraries, programs, devices, daemon = self._namespaces.private_folders(
            f"{root}/lib/firmware/nvidia/{version}",
            f"{root}/{layout.libraries}",
            f"{root}/{layout.programs}",
            f"{root}/dev" if layout.is_mounted else "/dev",
            f"{root}/run/nvidia-persistenced",
        )
        self._write(self._namespaces.path("/run/modules/nvidia/version"), f"{version}\n".encode())
        self._make_nodes(devices)
        self._show_capabilities(devices)
        self._nvml.on_change = lambda: self._show_capabilities(devices)
        self._nvml.build_driver()
        self._nvml.keep_state_at(firmware / "gsp_stand_in.bin")
        self._files.append(firmware / "gsp_stand_in.bin")
        # The device plugin passes this socket on, so containers reach the kernel module by it.
        self._socket = daemon / "socket"
        self._nvml.kernel_module.listen(self._socket)
        self._write(programs / "nvidia-smi", (self._nvml.directory / "nvidia-smi").read_bytes())
        for soname in (CUDA, LIBRARY):
            versioned = f"{soname.removesuffix('.1')}.{version}"
            self._write(libraries / versioned, (self._nvml.directory / soname).read_bytes())
            (libraries / soname).unlink(missing_ok=True)
            (libraries / soname).symlink_to(versioned)
            self._files.append(libraries / soname)
        if layout.is_mounted:
            status = f"IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT={root}\nNVIDIA_DEV_ROOT={root}\n"
            self._write(self._namespaces.path(_STATUS_FILE), status.encode())

    def remove(self) -> None:
        self._nvml.keep_state_at(None)
        self._nvml.on_change = lambda: None
        if self._socket:
            self._nvml.kernel_module.stop_listening(self._socket)
        for folder in (f"{_PROC}/nvidia", f"{_PROC}/nvidia-caps", "/dev/nvidia-caps"):
            shutil.rmtree(self._namespaces.path(folder), ignore_errors=True)
        # The libraries make nodes too.
        for file in (*reversed(self._files), *self._namespaces.path("/dev").glob("nvidia*")):
            file.unlink(missing_ok=True)
        self._files.clear()
        if self.layout and self.layout.is_mounted:
            self._namespaces.run(["umount", "-n", "--lazy", self.layout.root])
        self.layout = None

    def _make_nodes(self, folder: Path) -> None:
        numbers = {f"nvidia{minor}": (_MAJOR, minor) for minor in self._nvml.minors}
        numbers |= {
            "nvidiactl": (_MAJOR, _CONTROL_MINOR),
            "nvidia-uvm": (_UVM_MAJOR, 0),
            "nvidia-uvm-tools": (_UVM_MAJOR, 1),
        }
        for name, (major, minor) in numbers.items():
            self._make_node(folder / name, os.makedev(major, minor), 0o666)

    def _make_node(self, node: Path, number: int, mode: int) -> None:
        with suppress(FileExistsError):
            os.mknod(node, stat.S_IFCHR, number)
        node.chmod(mode)
        self._files.append(node)

    def _show_capabilities(self, devices: Path) -> None:
        """Makes /proc/driver name the device nodes that open each MIG instance. A node outlasts its instance."""
        minors = {}
        for card, minor in zip(self._nvml.cards, self._nvml.minors, strict=True):
            for each in card.instances if card.mig else ():
                folder, ids = f"gpu{minor}/mig/gi{each.gpu_instance}", (minor, each.gpu_instance)
                minors[f"{folder}/access"] = capability_minor(*ids)
                minors[f"{folder}/ci{each.compute_instance}/access"] = capability_minor(*ids, each.compute_instance)
        if any(card.mig is not None for card in self._nvml.cards):
            minors |= {"mig/config": 1, "mig/monitor": 2}
        capabilities = self._namespaces.path(f"{_PROC}/nvidia/capabilities")
        for gone in sorted(capabilities.glob("gpu*/mig/**/access"), reverse=True):
            if str(gone.relative_to(capabilities)) not in minors:
                shutil.rmtree(gone.parent, ignore_errors=True)
        for name, minor in minors.items():
            mode = 0o400 if name == "mig/config" else 0o444
            (devices / "nvidia-caps").mkdir(exist_ok=True)
            self._make_node(devices / f"nvidia-caps/nvidia-cap{minor}", os.makedev(_CAPS_MAJOR, minor), mode)
            text = f"DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\nDeviceFileModify: 1\n"
            self._write(capabilities / name, text.encode())
        listing = "".join(f"{name.replace('mig/', '')} {minor}\n" for name, minor in minors.items())
        self._write(self._namespaces.path(f"{_PROC}/nvidia-caps/mig-minors"), listing.encode())

    def _write(self, file: Path, content: bytes) -> None:
        """Writes a file atomically, because the device plugin may be reading it."""
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(".stand-in")
        draft.write_bytes(content)
        draft.chmod(0o755)
        self._files.append(draft.replace(file))

"""Finds NVIDIA's driver on the node: the files and device nodes that a container needs of it."""

import itertools
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from gpuslice.core.errors import GpusliceError
from gpuslice.deviceplugin.delivery.roots import Root, read_once

NVML = "libnvidia-ml.so.1"
CUDA = "libcuda.so.1"
GKE_ROOT = "/home/kubernetes/bin/nvidia"
SOCKET_FOLDERS = "/var/run"
CAPABILITIES = "/proc/driver/nvidia/capabilities"
CAPABILITY_NODES = "nvidia-caps/"
MULTIARCH_FOLDER = f"/usr/lib/{platform.machine()}-linux-gnu"

_OPERATOR_STATUS = "/run/nvidia/validations/driver-ready"
_USUAL_ROOTS = ("/run/nvidia/driver", GKE_ROOT, "/")
_LIBRARY_FOLDERS = (
    "/usr/lib64",
    MULTIARCH_FOLDER,
    f"{MULTIARCH_FOLDER}/nvidia/current",  # Debian
    "/lib64",  # GKE
    "/usr/lib/nvidia/tesla",  # Bottlerocket
    "/usr/bin/lib64",  # AKS
    "/usr/local/glibc/usr/lib",  # Talos
    "/usr/local/lib",
    "/usr/lib",
)
_PROGRAM_FOLDERS = ("/usr/bin", "/bin", "/usr/local/bin", "/usr/libexec/nvidia/tesla/bin")
_FIRMWARE_FOLDERS = ("/lib/firmware", "/usr/lib/firmware", "/firmware")
_DAEMONS = ("nvidia-persistenced", "nvidia-fabricmanager")
_VERSIONED_NVML = re.compile(r".*/libnvidia-ml\.so\.([0-9]+(?:\.[0-9]+)+)")


class NoDriver(GpusliceError):
    """No usable driver was found. The message has the form `problem; fix`."""


@dataclass(frozen=True)
class Driver:
    """An installed driver's files, by their paths on the node."""

    version: str
    root: str
    # By SONAME.
    libraries: Mapping[str, str]
    # Programs, firmware and the daemons' socket folders, by their path in a container.
    other_files: Mapping[str, str]
    # By their name under /dev, such as nvidia0 or nvidia-caps/nvidia-cap12.
    device_nodes: Mapping[str, str]
    # The name of the device node that grants each MIG capability, by the capability's file.
    capabilities: Mapping[str, str] = field(default_factory=dict)


class _Elf(NamedTuple):
    machine: tuple[int, str]
    soname: str


def find_driver(host: Root, configured_root: str | None = None, hints: Sequence[str] = ()) -> Driver:
    """Finds the driver that matches the loaded kernel module. `hints` are roots to try after the usual ones."""
    status = dict(re.findall(r"(?m)^(\w+)=(/.*)$", host.text(_OPERATOR_STATUS)))
    operators = status.get("NVIDIA_DRIVER_ROOT")
    paths = [configured_root] if configured_root else [*filter(None, (operators, *_USUAL_ROOTS, *hints))]
    loaded = host.text("/sys/module/nvidia/version").strip()
    mismatched = ""
    for path in dict.fromkeys(paths):
        root = Root(host.resolve(path))
        files = [file for folder in _library_folders(root) for file in root.glob(f"{folder}/lib*.so.*")]
        for version in _versions(files):
            if loaded not in ("", version):
                mismatched = mismatched or f"{version} under {path}"
            elif NVML in (libraries := _libraries(root, files, version)):
                devices = status.get("NVIDIA_DEV_ROOT", path) if path == operators else path
                others, nodes = _named(host, _other_files(root, version)), _nodes(host, devices)
                return Driver(version, path, _named(host, libraries), others, nodes, _capabilities(host))
    if mismatched:
        raise NoDriver(
            f"the kernel module is version {loaded}, and the driver's libraries are {mismatched}; "
            "reboot the node, or reload the driver"
        )
    fix = "correct plugin.driverRoot" if configured_root else "install it, or name its root in plugin.driverRoot"
    fix += ", or leave it to NVIDIA's runtime with plugin.passCardsBy: envvar"
    raise NoDriver(f"NVIDIA's driver (libnvidia-ml.so.VERSION) is not under {' or '.join(dict.fromkeys(paths))}; {fix}")


def _library_folders(root: Root) -> list[str]:
    configured = _loader_folders(root, "/etc/ld.so.conf")
    return list(dict.fromkeys(root.name_of(root.resolve(folder)) for folder in (*_LIBRARY_FOLDERS, *configured)))


def _loader_folders(root: Root, file: str, depth: int = 4) -> Iterator[str]:
    for line in root.text(file).splitlines():
        match line.partition("#")[0].split():
            case ["include", *patterns] if depth:
                for pattern in patterns:
                    for included in root.glob(os.path.join(os.path.dirname(file), pattern)):
                        yield from _loader_folders(root, included, depth - 1)
            case [folder]:
                yield folder


def _versions(files: Sequence[str]) -> list[str]:
    """The versions of NVML among these files, newest first."""
    found = {match[1] for match in map(_VERSIONED_NVML.fullmatch, files) if match}
    return sorted(found, key=lambda version: [int(part) for part in version.split(".")], reverse=True)


def _libraries(root: Root, files: Sequence[str], version: str) -> dict[str, Path]:
    own = read_once(Path(sys.executable), _read_elf)
    libraries: dict[str, Path] = {}
    for name in files:
        # nvvm70 is the one library that has a version of its own.
        if name.endswith(f".so.{version}") or "/libnvidia-nvvm70.so." in name:
            try:
                elf = read_once(file := root.resolve(name), _read_elf)
            except Exception:  # on a damaged file, pyelftools also raises errors that are not its own
                continue
            # A driver brings 32-bit libraries of the same names.
            if elf.machine == own.machine:
                libraries.setdefault(elf.soname or os.path.basename(name), file)
    return libraries


def _read_elf(file: Path) -> _Elf:
    with file.open("rb") as stream:
        elf = ELFFile(stream)
        dynamic = (segment for segment in elf.iter_segments() if isinstance(segment, DynamicSegment))
        tags = (tag for segment in dynamic for tag in segment.iter_tags("DT_SONAME"))
        return _Elf((elf.elfclass, elf["e_machine"]), next((os.path.basename(vars(tag)["soname"]) for tag in tags), ""))


def _other_files(root: Root, version: str) -> dict[str, Path]:
    candidates = [
        *(("/usr/bin/nvidia-smi", f"{folder}/nvidia-smi") for folder in _PROGRAM_FOLDERS),
        *(
            (f"/lib/firmware{file.removeprefix(folder)}", file)
            for folder in _FIRMWARE_FOLDERS
            for file in root.glob(f"{folder}/nvidia/{version}/gsp*.bin")
        ),
    ]
    files: dict[str, Path] = {}
    for in_container, name in candidates:
        if is_mountable(file := root.resolve(name)):
            files.setdefault(in_container, file)
    # The socket's folder, because a daemon that restarts makes a new socket, and one that stops leaves none.
    for daemon, folder in itertools.product(_DAEMONS, ("/run", "/var/run")):
        if os.path.exists(root.resolve(f"{folder}/{daemon}/socket")):
            files.setdefault(f"{SOCKET_FOLDERS}/{daemon}", root.resolve(f"{folder}/{daemon}"))
    return files


def is_mountable(file: Path) -> bool:
    """Whether the file exists and is no folder. A runtime that mounts a missing file leaves a folder in its place."""
    return os.path.exists(file) and not os.path.isdir(file)


def _nodes(host: Root, device_root: str) -> dict[str, str]:
    for folder in (f"{device_root}/dev", "/dev"):
        paths = (*host.glob(f"{folder}/nvidia*"), *host.glob(f"{folder}/{CAPABILITY_NODES}nvidia-cap*"))
        files = {path.removeprefix(f"{folder}/"): host.resolve(path) for path in paths}
        nodes = {name: file for name, file in files.items() if file.is_char_device()}
        if "nvidiactl" in nodes:
            break
    return _named(host, nodes)


def _capabilities(host: Root) -> dict[str, str]:
    gpu_instances = [folder for card in host.glob(f"{CAPABILITIES}/gpu*") for folder in host.glob(f"{card}/mig/gi*")]
    files = (f"{folder}/access" for each in gpu_instances for folder in (each, *host.glob(f"{each}/ci*")))
    minors = {file: re.search(r"(?m)^DeviceFileMinor: *([0-9]+)$", host.text(file)) for file in files}
    return {file: f"{CAPABILITY_NODES}nvidia-cap{minor[1]}" for file, minor in minors.items() if minor}


def _named(host: Root, files: Mapping[str, Path]) -> dict[str, str]:
    return {key: host.name_of(file) for key, file in files.items()}

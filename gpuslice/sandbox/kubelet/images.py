"""The node's images, made from the host's busybox, glibc and Python, because a sandbox reaches no registry."""

import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from gpuslice.core.rawjson import Json

BUSYBOX = "localhost/busybox:1"
# busybox is static. This one can also run nvidia-smi and load the driver's libraries.
GLIBC = "localhost/glibc:1"
PAUSE = "localhost/pause:1"
# Under the chart's default name, as much of our own image as the pod of `gpuslice verify` runs.
GPUSLICE = f"localhost/gpuslice:{version('gpuslice')}"

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_PACKAGES = "/opt/gpuslice"
_LIST_MODULES = """
import json, runpy, sys, gpuslice.deviceplugin.selfcheck
print(json.dumps({name: file for name, module in sys.modules.items() if (file := getattr(module, "__file__", None))}))
"""


def write_archive(path: Path, busybox: Path) -> None:
    """Writes all the images to one archive, in the format of `docker save`."""
    layers = {"busybox": _busybox_layer(busybox), "glibc": _layer(_glibc_files()), "python": _python_layer()}
    digests = {name: f"sha256:{hashlib.sha256(layer).hexdigest()}" for name, layer in layers.items()}
    images: dict[str, tuple[list[str], Json]] = {
        BUSYBOX: (["busybox"], {"Cmd": ["sh"]}),
        PAUSE: (["busybox"], {"Cmd": ["sleep", str(2**31 - 1)]}),
        GLIBC: (["busybox", "glibc"], {"Cmd": ["sh"]}),
        GPUSLICE: ([*layers], {"User": "65532:65532", "Env": ["PATH=/usr/bin:/bin", f"PYTHONPATH={_PACKAGES}"]}),
    }
    with tarfile.open(path, "w") as archive:
        for name, layer in layers.items():
            _add(archive, f"{name}.tar", layer)
        manifest = []
        for number, (name, (used, settings)) in enumerate(images.items()):
            configuration = {
                "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
                "os": "linux",
                "config": {"Env": ["PATH=/usr/bin:/bin"], **settings},
                "rootfs": {"type": "layers", "diff_ids": [digests[layer] for layer in used]},
            }
            _add(archive, f"{number}.json", json.dumps(configuration).encode())
            manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": [f"{n}.tar" for n in used]})
        _add(archive, "manifest.json", json.dumps(manifest).encode())


def with_this_python(pod: Json, packages: Sequence[str] = ("cuda",)) -> Json:
    """Lets any user in the pod's containers run `sys.executable`, with no variables set, and import these packages.

    The containers need the image GPUSLICE. They get the host's files read-only, each at its own path.
    """
    standard, installed = (Path(sysconfig.get_path(name)) for name in ("stdlib", "platlib"))
    extensions = [*standard.glob("lib-dynload/*.so"), *(so for p in packages for so in (installed / p).rglob("*.so"))]
    folders = {standard, installed if sys.prefix == sys.base_prefix else Path(sys.prefix)}
    # The virtual environment's python may be a link to a link.
    link = Path(sys.executable)
    links = [link] if sys.prefix == sys.base_prefix else []
    while link.is_symlink():
        links.append(link := link.parent / link.readlink())
    files = {*links, *linked_libraries(extensions).values()}
    paths = sorted(folders | {file for file in files if not any(map(file.is_relative_to, folders))})
    for number, path in enumerate(paths):
        name = f"python-{number}"
        pod["spec"].setdefault("volumes", []).append({"name": name, "hostPath": {"path": str(path.resolve())}})
        for container in pod["spec"]["containers"]:
            container.setdefault("volumeMounts", []).append({"name": name, "mountPath": str(path), "readOnly": True})
    return pod


def _busybox_layer(busybox: Path) -> bytes:
    applets = set(_output(busybox, "--list").split()) - {"busybox"}
    return _layer({"/bin/busybox": busybox}, {f"/bin/{applet}": "busybox" for applet in applets})


def _glibc_files() -> dict[str, Path]:
    files = linked_libraries([Path(str(shutil.which("unshare")))])
    folder = next(file.parent for file in files.values() if file.name == "libc.so.6")
    others = (folder / name for name in ("libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"))
    return files | {str(file): file for file in others if file.exists()}


def _python_layer() -> bytes:
    """The interpreter at its own path, with only the modules that the self-check imports."""
    python = Path(sys.executable).resolve()
    files = {str(python): python}
    for name, file in json.loads(_output(sys.executable, "-P", "-c", _LIST_MODULES)).items():
        if name.partition(".")[0] in sys.stdlib_module_names:
            files[file] = Path(file)
        else:
            depth = name.count(".") + (2 if file.endswith("/__init__.py") else 1)
            files["/".join([_PACKAGES, *Path(file).parts[-depth:]])] = Path(file)
    files |= linked_libraries([python, *(file for file in files.values() if file.suffix == ".so")])
    return _layer(files, {"/bin/python3": str(python)})


def linked_libraries(programs: Iterable[Path]) -> dict[str, Path]:
    """Returns the shared libraries that these programs load, by path."""
    # A static program makes ldd fail, and needs nothing.
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return {name: Path(name) for name in re.findall(r"(/\S+) \(0x", listing)}


def _layer(files: Mapping[str, Path], links: Mapping[str, str] | None = None) -> bytes:
    layer, links = io.BytesIO(), links or {}
    with tarfile.open(fileobj=layer, mode="w") as archive:
        folders = {"/tmp", *(str(parent) for name in (*files, *links) for parent in Path(name).parents[:-1])}
        for name in sorted(folders):
            folder = tarfile.TarInfo(name[1:])
            folder.type, folder.mode = tarfile.DIRTYPE, 0o1777 if name == "/tmp" else 0o755
            archive.addfile(folder)
        for name, file in sorted(files.items()):
            _add(archive, name[1:], file.read_bytes())
        for name, target in sorted(links.items()):
            link = tarfile.TarInfo(name[1:])
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    return layer.getvalue()


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(content), 0o755
    archive.addfile(entry, io.BytesIO(content))

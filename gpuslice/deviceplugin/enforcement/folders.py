"""Makes, mends and removes the limits folders on the node. Every function here blocks."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuslice.core.errors import GpusliceError
from gpuslice.deviceplugin.delivery.roots import Root
from gpuslice.deviceplugin.enforcement.limits import Limits
from gpuslice.limiter import build
from gpuslice.limiter.folder import STATE_BYTES, LimitsFolder

_SELINUX_LABEL = "security.selinux"
_ANY_CONTAINER = b"system_u:object_r:container_file_t:s0"
_BLOCK_BYTES = 512


class CannotEnforce(GpusliceError):
    pass


def prepare_node(host: Root, pods_folder: str) -> None:
    """Makes the folder for the pods' folders. Raises unless the library is at hand and can run from there."""
    build.library()
    directory = host.resolve(pods_folder)
    try:
        # A tenant writes its state file, and could make a setuid program of it for a user of the node.
        directory.mkdir(0o700, parents=True, exist_ok=True)
        directory.chmod(0o700)
        flags = os.statvfs(directory).f_flag
    except OSError as error:
        fix = "set plugin.limitsDir to a folder that the plugin may write"
        raise CannotEnforce(f"cannot write to {pods_folder} ({error.strerror}); {fix}") from None
    if flags & os.ST_NOEXEC:
        fix = "set plugin.limitsDir to a folder from which programs may run"
        raise CannotEnforce(f"{pods_folder} is mounted noexec, so no container could load the library; {fix}")
    # kubelet does not relabel a device plugin's mounts. New files inherit the type. With no SELinux there is no label.
    with suppress(OSError):
        if os.getxattr(directory, _SELINUX_LABEL).rstrip(b"\0") != _ANY_CONTAINER:
            os.setxattr(directory, _SELINUX_LABEL, _ANY_CONTAINER)


def ensure(host: Root, limits: Limits) -> LimitsFolder:
    """Makes the folder of a container that is about to start, unless it is whole. A whole one needs no write."""
    folder = LimitsFolder(host.resolve(limits.folder))
    if not _is_whole(folder, limits):
        prepare_node(host, str(Path(limits.folder).parents[1]))
        try:
            # A power cut can leave empty files, and a runtime puts a folder in place of a file that it misses.
            shutil.rmtree(folder.path, ignore_errors=True)
            folder.create(limits.memory_bytes, build.library())
            folder.publish_pids({})
        except (OSError, ValueError) as error:
            raise CannotEnforce(f"cannot write {limits.folder} ({error}); make room there, or ask for less") from None
    return folder


def _is_whole(folder: LimitsFolder, limits: Limits) -> bool:
    try:
        files = (folder.library, folder.preload, folder.state, folder.path / "gate")
        written = all(file.is_file() and file.stat().st_size for file in files)
        return written and folder.memory_bytes() == limits.memory_bytes
    except Exception:  # a damaged file can hold any bytes
        return False


@contextmanager
def guarding_state(folder: LimitsFolder) -> Iterator[None]:
    """Gives the state file its proper size, and makes it safe to open for the length of the block. Raises OSError.

    A lease that the container holds on the file would make an ordinary `open` wait. None can be taken while it is open.
    """
    state = os.open(folder.state, os.O_RDWR | os.O_NONBLOCK)
    try:
        status = os.fstat(state)
        # Space can also be reserved beyond a file's end.
        if status.st_size != STATE_BYTES or status.st_blocks * _BLOCK_BYTES > 2 * STATE_BYTES:
            os.ftruncate(state, STATE_BYTES)
        yield
    finally:
        os.close(state)


def remove_unless_used(pod_folder: Path) -> bool:
    """Removes a departed pod's folders, and says whether it has. A pod that was deleted by force may still run."""
    for folder in map(LimitsFolder, pod_folder.glob("*")):
        with suppress(OSError), guarding_state(folder):
            if folder.users():
                return False
    shutil.rmtree(pod_folder, ignore_errors=True)
    return True

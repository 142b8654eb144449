"""A temporary limits folder, and the environment that puts a process under it."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.limiter.folder import FOLDER_VARIABLE, LimitsFolder


@contextmanager
def temporary_folder(memory_bytes: Mapping[str, int], library: Path) -> Iterator[LimitsFolder]:
    with ExitStack() as stack:
        try:
            parent = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuslice-limit-"))).absolute()
            _check_loadable(parent)
            # A descendant that changes its user must reach the folder. Other users must not: they could write `state`.
            parent.chmod(0o711)
            folder = LimitsFolder(parent / os.urandom(8).hex())
            folder.create(memory_bytes, library)
        except OSError as error:
            raise GpusliceError(f"cannot write the limits to a temporary folder: {error}; set TMPDIR") from None
        yield folder


def _check_loadable(parent: Path) -> None:
    """The loader only warns of a library that it cannot preload, and runs the program with no limit."""
    if re.search(r"[ :$]", str(parent)):
        reason = "LD_PRELOAD cannot hold a space, a colon or a dollar sign"
    elif os.statvfs(parent).f_flag & os.ST_NOEXEC:
        reason = "it is mounted noexec"
    else:
        return
    raise GpusliceError(f"cannot load the library from {quoted(parent.parent)}: {reason}; set TMPDIR to another folder")


def under(folder: LimitsFolder, environment: Mapping[str, str]) -> dict[str, str]:
    # Ours goes last, because a sanitizer's runtime refuses to start unless it is first.
    preload = ":".join(filter(None, (environment.get("LD_PRELOAD"), str(folder.library))))
    return {**environment, "LD_PRELOAD": preload, FOLDER_VARIABLE: str(folder.path)}

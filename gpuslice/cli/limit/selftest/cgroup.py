"""A cgroup for one check, with the driver's memory limit on it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pynvml

from gpuslice.cli.limit.cards import Card
from gpuslice.cli.limit.selftest.bench import Failed, Skipped
from gpuslice.deviceplugin.devices.memory_limits import NoMemoryLimits, read_limit, set_limit
from gpuslice.deviceplugin.enforcement import cgroups

_FIRST_DRIVER = 615
_NO_LIMIT = 2**64 - 1


@contextmanager
def limited_cgroup(card: Card, limit: int) -> Iterator[Path]:
    """Its processes must have ended by the time it is left."""
    if int((driver := pynvml.nvmlSystemGetDriverVersion()).partition(".")[0]) < _FIRST_DRIVER:
        raise Skipped(f"it needs driver {_FIRST_DRIVER}, and this is {driver}")
    root = Path(cgroups.ROOT)
    if not (root / "cgroup.controllers").exists():
        raise Skipped(f"it needs cgroup v2 at {root}")
    if os.geteuid() or not os.access(root, os.W_OK):
        raise Skipped(f"it needs root, and to write to {root}")
    with ExitStack() as undo:
        # At the top, because a cgroup that has processes, as ours does, passes no controller down.
        (cgroup := root / f"gpuslice-self-test-{os.urandom(4).hex()}").mkdir()
        undo.callback(cgroup.rmdir)
        if not cgroups.takes_limit(cgroup):
            raise Skipped(f"it needs dmem or misc in {root}/cgroup.subtree_control")
        try:
            set_limit(card.uuid, cgroup, limit)
        except NoMemoryLimits as error:
            raise Skipped(str(error)) from None
        undo.callback(set_limit, card.uuid, cgroup, _NO_LIMIT)
        if (found := read_limit(card.uuid, cgroup)) != limit:
            raise Failed(f"a limit of {limit} bytes reads back as {found or 'none'}")
        yield cgroup

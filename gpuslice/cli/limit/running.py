"""Runs a command within a share."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import pynvml

from gpuslice.cli.limit.cards import Card, open_cards
from gpuslice.cli.limit.share import temporary_folder, under
from gpuslice.cli.limit.supervisor import Supervisor, tell
from gpuslice.core.errors import GpusliceError
from gpuslice.core.quantity import MIB
from gpuslice.limiter import build
from gpuslice.limiter.folder import LimitsFolder

# With no card the library cannot tell whose share a call is for, and refuses what is above every share.
_NO_CARD = "GPU-00000000-0000-0000-0000-000000000000"


def run_limited(command: Sequence[str], memory_mib: int, cores: int) -> int:
    """Returns the command's exit status, as a shell would."""
    library = build.library()
    # Before NVML or the throttle can start a thread.
    supervisor = Supervisor()
    with open_cards() as (cards, problem):
        if not cards:
            idle = ", and --cores does nothing" if cores else ""
            tell(f"found no card ({problem}), so only a single request above {memory_mib} MiB is refused{idle}")
        elif problem:
            tell(f"{problem}; that card has no limit")
        _check_fits(memory_mib, cards)
        shares = dict.fromkeys([card.uuid for card in cards] or [_NO_CARD], memory_mib * MIB)
        with (
            temporary_folder(shares, library) as folder,
            _capped(folder, cards, cores) if cards and 0 < cores < 100 else nullcontext(),
        ):
            return supervisor.run(command, under(folder, os.environ))


def _check_fits(memory_mib: int, cards: Sequence[Card]) -> None:
    # A card that cannot give its size may be large enough.
    with suppress(pynvml.NVMLError):
        if cards and memory_mib > (largest := max(card.memory().total for card in cards) // MIB):
            raise GpusliceError(f"--memory: {memory_mib} MiB is more than the largest card has; give at most {largest}")


@contextmanager
def _capped(folder: LimitsFolder, cards: Sequence[Card], cores: int) -> Iterator[None]:
    # In a thread, because a failing card can block NVML for ever, and signals must still be passed on.
    ended = threading.Event()
    thread = threading.Thread(target=_cap, args=(folder, cards, cores, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(1)


def _cap(folder: LimitsFolder, cards: Sequence[Card], cores: int, ended: threading.Event) -> None:
    """Holds the folder's processes to `cores` on the card that they use. They have one gate, so it must be one card."""
    from gpuslice.deviceplugin.enforcement.compute import STEP_SECONDS, Tenant, Throttle

    throttles = {card.uuid: Throttle(card.uuid, strict=True) for card in cards}
    current, warned = None, False
    while not ended.wait(STEP_SECONDS):
        pids = frozenset(folder.users())
        used = [card.uuid for card in cards if len(cards) == 1 or _runs_any(card, pids)]
        if len(used) > 1 and not warned:
            # A held rank would make its peers spin, so the plugin leaves such a container alone too.
            tell("--cores is not applied while the command uses several cards; choose one with CUDA_VISIBLE_DEVICES")
            warned = True
        # Between two of the command's processes, what it owes on its card stays owed.
        wanted = current if not used else throttles[used[0]] if len(used) == 1 else None
        if current and current is not wanted:
            current.step([])
        if current := wanted:
            current.step([Tenant(folder, cores, pids)])
    for throttle in throttles.values():
        throttle.close()


def _runs_any(card: Card, pids: frozenset[int]) -> bool:
    try:
        return bool(pids and pids & card.processes().keys())
    except pynvml.NVMLError:
        return False

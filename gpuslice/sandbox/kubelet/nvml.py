"""Builds the stand-in NVML and CUDA libraries, and writes the state file that they answer from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gpuslice.core.quantity import MIB
from gpuslice.sandbox.kubelet.building import PROGRAMS, build
from gpuslice.sandbox.kubelet.kernel_module import KernelModule

LIBRARY = "libnvidia-ml.so.1"
# Where the library looks for its state, unless $NVML_STAND_IN_STATE names the file.
DIRECTORY_IN_NODE = "/run/nvml-stand-in"
LIBRARY_IN_NODE = f"{DIRECTORY_IN_NODE}/{LIBRARY}"

_NO_INSTANCE = 2**32 - 1


def capability_minor(card_minor: int, gpu_instance: int, compute_instance: int | None = None) -> int:
    """The M of an instance's /dev/nvidia-caps/nvidia-capM. The driver numbers 15 GPU instances of 8 on each card."""
    return 3 + (card_minor * 15 + gpu_instance) * 9 + (0 if compute_instance is None else 1 + compute_instance)


@dataclass
class StandInInstance:
    """One MIG instance. It is shown only while its card's `mig` is True."""

    uuid: str
    memory_mib: int
    compute_slices: int
    gpu_instance: int
    compute_instance: int = 0
    # Its place among the card's seven handles, which can have gaps. By default, its place in the list.
    index: int | None = None
    # As a card's.
    processes: dict[int, int] = field(default_factory=dict)
    xids: list[int] = field(default_factory=list)


@dataclass
class StandInCard:
    """One GPU as the stand-in NVML reports it. Errors are NVML return codes; 0 is success."""

    uuid: str
    memory_mib: int
    model: str = "Stand-in GPU"
    reserved_mib: int = 0
    numa: int | None = None
    # NVLink joins the cards of one group.
    nvlink_group: int | None = None
    # None is a card that has no MIG.
    mig: bool | None = None
    compute_mode: int = 0
    # Returned by every call about this card.
    error: int = 0
    memory_error: int = 0
    recovery_action: int = 0
    remap_failed: bool = False
    # Calls about this card block until it is cleared.
    hangs: bool = False
    # MiB by process ID, as the node numbers processes. ID 0 is in use and not listed, as from another PID namespace.
    processes: dict[int, int] = field(default_factory=dict)
    # Append to raise one.
    xids: list[int] = field(default_factory=list)
    # The N of /dev/nvidiaN. By default, the card's index.
    minor: int | None = None
    instances: list[StandInInstance] = field(default_factory=list)
    # Percent of the card's time by process ID, which need not exist. With 0 it works too little to show, or on video
    # only. ID 0 keeps the card busy and has no samples, as from another PID namespace.
    work: dict[int, int] = field(default_factory=dict)
    # Returned when samples are asked for. Some cards have none, and answer 3.
    samples_error: int = 0
    # By GPU instance, in the order in which they were raised.
    _raised: list[tuple[int, int]] = field(default_factory=list, init=False, repr=False, compare=False)

    def _minor_at(self, index: int) -> int:
        return index if self.minor is None else self.minor

    def lines(self, index: int) -> Iterator[str]:
        """Yields the card's lines of the state file."""
        sizes = (self.memory_mib * MIB, self.reserved_mib * MIB)
        traits = (self.numa, self.nvlink_group, self.mig, self.compute_mode, self._minor_at(index))
        faults = (self.error, self.memory_error, self.recovery_action, self.remap_failed, self.hangs)
        numbers = " ".join(str(-1 if value is None else int(value)) for value in (*sizes, *traits, *faults))
        yield f"card {self.uuid} {numbers} {self.model}"
        yield f"samples {self.samples_error}"
        yield from (f"work {pid} {percent}" for pid, percent in self.work.items())
        instances, minor = self.instances if self.mig else [], self._minor_at(index)
        for place, each in enumerate(instances):
            ids = (each.gpu_instance, each.compute_instance)
            minors = (capability_minor(minor, each.gpu_instance), capability_minor(minor, *ids))
            shape = (each.memory_mib * MIB, place if each.index is None else each.index, each.compute_slices)
            yield f"instance {each.uuid} {' '.join(map(str, (*shape, *ids, *minors)))}"
        owners: list[tuple[int, StandInCard | StandInInstance]] = [(each.gpu_instance, each) for each in instances]
        owners.append((_NO_INSTANCE, self))
        for number, owner in owners:
            yield from (f"process {number} {pid} {mib * MIB}" for pid, mib in owner.processes.items())
        # A reader counts the events that it has seen, so new ones must come last, whichever instance they name.
        for number, owner in owners:
            known = [xid for raiser, xid in self._raised if raiser == number]
            if known != owner.xids[: len(known)]:
                self._raised, known = [event for event in self._raised if event[0] != number], []
            self._raised += ((number, xid) for xid in owner.xids[len(known) :])
        yield from (f"xid {number} {xid}" for number, xid in self._raised)


class StandInNvml:
    """The stand-in libraries in `directory`, and the cards and driver that they report."""

    def __init__(self, directory: Path, cards: Sequence[StandInCard]) -> None:
        self.directory = directory
        self.library = directory / LIBRARY
        self.state_file = directory / "state"
        self.cards = list(cards)
        self.driver_version = 570
        self.driver_error = 0
        # NVML lists every process by the host's ID, as before driver 545, and not just the caller's PID namespace.
        self.host_pids = False
        # NVML shows an allocation for this long before the call returns.
        self.allocation_seconds = 0.0
        self.kernel_module = KernelModule(directory / "state.ledger")
        # Called before each change is published.
        self.on_change: Callable[[], None] = lambda: None
        self._installed_state: Path | None = None

    @property
    def version(self) -> str:
        return f"{self.driver_version}.0"

    @property
    def minors(self) -> list[int]:
        return [card._minor_at(index) for index, card in enumerate(self.cards)]

    def install(self) -> None:
        """Builds NVML alone, and writes the state file."""
        self.directory.mkdir(parents=True, exist_ok=True)
        build(self.library, self.driver_version)
        self._write()

    def build_driver(self) -> None:
        """Builds, for the current driver version, NVML and beside it libcuda.so.1 and nvidia-smi."""
        for name in PROGRAMS:
            build(self.directory / name, self.driver_version)
        self._write()

    def environment(self) -> dict[str, str]:
        """Returns the variables with which any process that can reach `directory` loads the libraries in it."""
        self.kernel_module.listen(self.directory / "state.socket")
        return {"LD_LIBRARY_PATH": str(self.directory), "NVML_STAND_IN_STATE": str(self.state_file)}

    def keep_state_at(self, file: Path | None) -> None:
        """Keeps a second copy of the state current, for an installed driver."""
        self._installed_state = file
        self._write()

    @contextmanager
    def change(self) -> Iterator[list[StandInCard]]:
        """Lets the block edit the cards or the driver, then publishes all the edits at once."""
        yield self.cards
        self.on_change()
        self._write()

    def _write(self) -> None:
        lines = [f"driver {self.driver_version} {self.driver_error}"]
        lines += (line for index, card in enumerate(self.cards) for line in card.lines(index))
        for file in filter(None, (self.state_file, self._installed_state)):
            draft = file.with_suffix(".new")
            draft.write_text("\n".join(lines) + "\n")
            draft.chmod(0o644)
            draft.replace(file)
        self.kernel_module.publish(self.allocation_seconds, self.host_pids)

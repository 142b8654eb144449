"""Counts and picks slots, the devices advertised to kubelet. A slot is no card: it makes kubelet call the plugin."""

from collections.abc import Iterator

from gpuslice.core.names import SLOT
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint
from gpuslice.deviceplugin.kubelet.listing import ID_PREFIX, are_ours

_FEWEST = 256
# A pod takes a slot for each GPU container, and keeps them a moment longer than the allocator keeps its share.
_PER_POD = 2


def slot_count(cards: int, max_pods_per_gpu: int, checkpoint: Checkpoint) -> int:
    """Returns how many slots to advertise. It covers every slot in use, or a restarted kubelet would fail that pod."""
    numbers = (device.removeprefix(ID_PREFIX) for device in _in_use(checkpoint))
    in_use = (int(number) + 1 for number in numbers if number.isdecimal())
    return max(_FEWEST, _PER_POD * cards * max_pods_per_gpu, *in_use)


def preferred_slots(available: list[str], must_include: list[str], size: int, checkpoint: Checkpoint) -> list[str]:
    """Picks slots that the checkpoint shows free: a PodResources call during Allocate can make kubelet offer others."""
    avoided = {*_in_use(checkpoint), *must_include}
    free = sorted((slot for slot in available if slot not in avoided), key=lambda slot: (len(slot), slot))
    return [*must_include, *free][:size]


def _in_use(checkpoint: Checkpoint) -> Iterator[str]:
    """The IDs of our devices that containers hold, under either resource."""
    for entry in checkpoint.entries:
        if entry.resource == SLOT or are_ours(entry.device_ids):
            yield from entry.device_ids

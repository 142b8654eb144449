"""The backend for HAMi's device plugin, from 2.4."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import orjson

from allocator.backends import device_lists
from allocator.backends.device_lists import lists_cards, number, rows, truth
from allocator.backends.foreign import Annotations, ForeignBackend, is_pending
from allocator.state.backend import UNHEALTHY, Offer
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.inventory import Card
from gpuslice.core.objects import Node, Pod
from gpuslice.core.pods import Phase, containers_of
from gpuslice.core.rawjson import Json, annotations_of
from gpuslice.core.stored import FormatError, take

_REGISTER = "hami.io/node-nvidia-register"
_REGISTER_BEFORE_HAMI_IO = "4pd.io/node-nvidia-register"

_TO_ALLOCATE = "hami.io/vgpu-devices-to-allocate"
_ALLOCATED = "hami.io/vgpu-devices-allocated"
_NODE = "hami.io/vgpu-node"
_TIME = "hami.io/vgpu-time"
_BIND_TIME = "hami.io/bind-time"
_PHASE = "hami.io/bind-phase"


@dataclass(frozen=True, slots=True)
class _OfferWithoutInitSlots(Offer):
    """An offer from a HAMi older than 2.9, whose device lists have no slots for init containers.

    It is known by an inventory that is not JSON. 2.8 writes JSON, but skips empty slots and so reads either layout.
    """


class HamiBackend(ForeignBackend):
    name = "hami"
    trigger_roles = ("count",)
    # In the order that handshake_annotations takes them.
    key_prefixes = (_TO_ALLOCATE, _ALLOCATED, _NODE, _TIME, _BIND_TIME, _PHASE)
    lock_key = "hami.io/mutex.lock"

    def read_offer(self, node: Node) -> Offer | None:
        annotations = annotations_of(node)
        if (text := annotations.get(_REGISTER)) is None:
            if _REGISTER_BEFORE_HAMI_IO in annotations:
                raise FormatError("HAMi's device plugin here uses the 4pd.io annotations; upgrade it to 2.4 or later")
            return None
        is_json = text.lstrip().startswith("[")
        with device_lists.reading(_REGISTER):
            if is_json:
                listed = [_from_json(value) for value in orjson.loads(text)]
            else:
                listed = [_from_fields(position, fields) for position, fields in enumerate(rows(text))]
            inventory = device_lists.inventory_of([(_with_reason(card), mode) for card, mode in listed])
        return (Offer if is_json else _OfferWithoutInitSlots)(inventory, self.triggers[0], one_at_a_time=True)

    def annotations(self, spec: Json, allocation: Allocation, offer: Offer, now_ns: int) -> Annotations:
        granted, init_slots = allocation.containers, not isinstance(offer, _OfferWithoutInitSlots)
        # kubelet calls for an init container under any release, and each call takes the first slot that lists cards.
        slotted = (c for c in containers_of(spec) if init_slots or c.phase is Phase.APP or c.name in granted)
        devices = "".join(device_lists.encode_slot(granted.get(c.name, ())) + ";" for c in slotted)
        return device_lists.handshake_annotations(self.key_prefixes, devices, allocation, now_ns)

    def labels(self, node: str) -> Mapping[str, str]:
        # HAMi's monitor selects pods by it. A longer name is no valid label value.
        return {_NODE: node} if len(node) <= 63 else {}

    def annotated_grants(self, pod: Pod) -> tuple[Grant, ...]:
        containers = [c for c in containers_of(pod["spec"]) if self.is_called_for_container(c)]
        return device_lists.held_by_slots(annotations_of(pod).get(_ALLOCATED), containers)

    def is_answered(self, pod: Pod) -> bool:
        annotations = annotations_of(pod)
        # "success" can come after the first of several containers.
        finished = annotations.get(_PHASE) == "success" and not lists_cards(annotations.get(_TO_ALLOCATE))
        return finished or annotations.get(_PHASE) == "failed"

    def is_candidate(self, pod: Pod) -> bool:
        annotations = annotations_of(pod)
        # The node lock can name a pod that we placed, whatever that pod's phase.
        return annotations.get(_PHASE) == "allocating" and (is_pending(pod) or names.ALLOCATION in annotations)

    def closing(self, pod: Pod) -> Annotations:
        unserved = lists_cards(annotations_of(pod).get(_TO_ALLOCATE))
        return {_PHASE: "failed" if unserved else "success", _TO_ALLOCATE: ""}


def _from_json(value: Json) -> tuple[Card, str]:
    """A card and its mode, from the JSON that 2.8 and later write. Keys whose value is 0 or false are left out."""
    card = Card(
        uuid=take(value, "id", str),
        index=take(value, "index", int, 0),
        model=take(value, "type", str, ""),
        memory_mib=take(value, "devmem", int, 0),
        healthy=take(value, "health", bool, False),
        numa=None if value.get("numa") == -1 else take(value, "numa", int, 0),
        max_pods=take(value, "count", int, 0),
    )
    return card, take(value, "mode", str, "")


def _from_fields(position: int, fields: list[str]) -> tuple[Card, str]:
    """A card and its mode, from the seven fields that 2.4 writes. 2.5 to 2.7 add the index and the mode."""
    if len(fields) not in (7, 9):
        raise ValueError(f"a card has {len(fields)} fields, not 7 or 9")
    uuid, slots, memory, _, model, numa, healthy, index, mode = (*fields, str(position), "")[:9]
    numa_node = None if numa == "-1" else number(numa)
    return Card(uuid, number(index), model, number(memory), truth(healthy), "", numa_node, (), number(slots)), mode


def _with_reason(card: Card) -> Card:
    return card if card.healthy else replace(card, reason=UNHEALTHY)

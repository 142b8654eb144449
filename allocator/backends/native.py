"""The backend for our own device plugin, which follows the allocation record and needs nothing else."""

from collections.abc import Sequence

from allocator.backends.foreign import ForeignBackend, record_of
from allocator.state.backend import Holding, Offer
from gpuslice.core import names
from gpuslice.core.inventory import Inventory
from gpuslice.core.objects import Node, Pod
from gpuslice.core.pods import containers_of, is_unbacked_mirror, requested
from gpuslice.core.rawjson import annotations_of, mapping
from gpuslice.core.request.parse import read_request


class NativeBackend:
    def __init__(self, predecessors: Sequence[ForeignBackend] = ()) -> None:
        # Pods that their device plugins started may still run, on a node that changed over without a drain.
        self._predecessors = predecessors

    def read_offer(self, node: Node) -> Offer | None:
        text = annotations_of(node).get(names.INVENTORY)
        return None if text is None else Offer(Inventory.decode(text), names.SLOT)

    def read_holding(self, pod: Pod) -> Holding:
        if is_unbacked_mirror(pod):
            return Holding()
        if record := record_of(pod):
            return Holding(record.held(pod["spec"]))
        # Most pods of a cluster get here, and few name a slot.
        names_slot = any(names.SLOT in c.limits or names.SLOT in c.requests for c in containers_of(pod["spec"]))
        if names_slot and requested(pod["spec"], names.SLOT) > 0:
            # The plugin starts no container without a good record, so a running pod must have had one.
            return Holding(unaccounted=mapping(pod, "status").get("phase") == "Running")
        for backend in self._predecessors:
            grants = backend.annotated_grants(pod) if backend.is_called_for(pod) else ()
            # Anyone can write such annotations, but the webhook lets no new pod ask for a share without a slot.
            if grants and read_request(pod["spec"], {}, backend.settings).request:
                return Holding(grants)
        return Holding()

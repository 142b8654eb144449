"""The ledger as admission sees it. Answers that depend only on the nodes are kept until a node changes."""

from collections.abc import Hashable
from functools import lru_cache

import orjson

from allocator.query.never_fits import never_fits
from allocator.query.preview import preview
from allocator.scheduling.placer import Placer
from allocator.state.ledger import Ledger
from allocator.state.predicates import REQUIRED, is_selected
from allocator.state.room import CardRoom
from gpuslice.core.cluster_view import NO_TURNOVER, CardSize, NeverFits, Preview, Turnover
from gpuslice.core.dra import classes_by_resource
from gpuslice.core.objects import Object
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.request.model import PodRequest
from gpuslice.core.request.selector import CardSelector

_ANSWERS_KEPT = 512
_LARGEST_KEY_BYTES = 4096


class _Hardware:
    """The nodes at one version of the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self.version = ledger.nodes_version
        self._headroom = ledger.settings.headroom_mib
        everyone = [node.info for node in ledger.nodes.values()]
        self._nodes = [info for info in everyone if info.cards]
        self._models = {card.model for info in self._nodes for card in info.cards}
        self.resources = {name for info in everyone for name, amount in info.resources.items() if amount > 0}
        self.card_sizes = lru_cache(_ANSWERS_KEPT)(self._card_sizes)
        self.never_fits = lru_cache(_ANSWERS_KEPT)(self._never_fits)
        self._empty_nodes = lru_cache(_ANSWERS_KEPT)(self._find_empty_nodes)

    def _card_sizes(self, selector: CardSelector, constraints: bytes) -> tuple[CardSize, ...]:
        spec = orjson.loads(constraints)
        sizes = {
            (card.memory_mib - self._headroom, card.mig)
            for info in self._nodes
            if is_selected(spec, info)
            for card in info.cards
            if selector.accepts(card.uuid, card.model, card.mig)
        }
        return tuple(CardSize(size, mig) for size, mig in sorted(sizes) if size > 0)

    def _never_fits(self, request: PodRequest, _origins: Hashable) -> NeverFits | None:
        return never_fits(request, self._empty_nodes(request.selector), self._models)

    def _find_empty_nodes(self, selector: CardSelector) -> list[tuple[CardRoom, ...]]:
        kinds = {
            tuple(
                (c.model, max(0, c.memory_mib - self._headroom), c.mig)
                for c in info.cards
                if selector.accepts(c.uuid, c.model, c.mig)
            )
            for info in self._nodes
        }
        return [tuple(CardRoom(model, size, size, mig=mig) for model, size, mig in kind) for kind in kinds]


class LedgerView:
    """Answers the webhook's questions about the cluster, as a ClusterView."""

    def __init__(self, ledger: Ledger, placer: Placer) -> None:
        self._ledger = ledger
        self._placer = placer
        self._hardware = _Hardware(ledger)
        self._priority_classes: dict[str, Json] = {}
        self._device_classes: dict[str, Object] = {}
        self._classes_by_resource: dict[str, str] = {}

    def observe_priority_class(self, priority_class: Json) -> None:
        self._priority_classes[priority_class["metadata"]["uid"]] = priority_class

    def forget_priority_class(self, uid: str) -> None:
        self._priority_classes.pop(uid, None)

    def observe_device_class(self, device_class: Object) -> None:
        self._device_classes[device_class["metadata"]["uid"]] = device_class
        self._classes_by_resource = classes_by_resource(self._device_classes.values())

    def forget_device_class(self, uid: str) -> None:
        self._device_classes.pop(uid, None)
        self._classes_by_resource = classes_by_resource(self._device_classes.values())

    def device_class_of(self, resource: str) -> str | None:
        return self._classes_by_resource.get(resource)

    def largest_card_mib(self, spec: Json, request: PodRequest) -> int | None:
        sizes = self.card_sizes(spec, request)
        return sizes[-1].memory_mib if sizes else None

    def card_sizes(self, spec: Json, request: PodRequest) -> tuple[CardSize, ...]:
        constraints = {
            "nodeName": spec.get("nodeName"),
            "nodeSelector": spec.get("nodeSelector"),
            "affinity": {"nodeAffinity": {REQUIRED: mapping(spec, "affinity", "nodeAffinity", REQUIRED)}},
        }
        key, find = orjson.dumps(constraints), self._current().card_sizes
        return (find if len(key) <= _LARGEST_KEY_BYTES else find.__wrapped__)(request.selector, key)

    def never_fits(self, request: PodRequest) -> NeverFits | None:
        # Equal requests can be written in different fields, and the answer names the field.
        return self._current().never_fits(request, tuple(container.origin for container in request.containers))

    def advertises(self, resource: str) -> bool:
        return resource in self._current().resources

    def preview(self, spec: Json, request: PodRequest, replicas: int = 1, turnover: Turnover = NO_TURNOVER) -> Preview:
        wanted = spec.get("priorityClassName")
        classes = self._priority_classes.values()
        chosen = (c for c in classes if (c["metadata"]["name"] == wanted if wanted else c.get("globalDefault")))
        return preview(self._ledger, self._placer, spec, request, replicas, next(chosen, {}), turnover)

    def _current(self) -> _Hardware:
        if self._hardware.version != self._ledger.nodes_version:
            self._hardware = _Hardware(self._ledger)
        return self._hardware

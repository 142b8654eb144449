"""The ledger as admission sees it. Answers that depend only on the nodes are kept until a node changes."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, lru_cache
from typing import TypeAlias

import orjson

from allocator.query.gangs import new_member, preview_gang
from allocator.query.growth import growth_for_replicas
from allocator.query.never_fits import never_fits
from allocator.query.preview import preview, previewed_pod
from allocator.query.taints import by_lasting_taints, fewest_to_tolerate
from allocator.query.tolerations import ExtendedResourceToleration
from allocator.scheduling.placer import Placer
from allocator.state.info import NodeInfo
from allocator.state.ledger import Ledger
from allocator.state.pool_shapes import expandable_pools
from allocator.state.pools import pool_node, pool_of
from allocator.state.predicates import REQUIRED, exclusions, is_selected
from allocator.state.room import CardRoom
from gpuslice.core.cluster_view import NO_TURNOVER, CardSize, NeverFits, Preview, Turnover
from gpuslice.core.dra import classes_by_resource
from gpuslice.core.gang import Gang
from gpuslice.core.gang_preview import GangPreview, NewMembers
from gpuslice.core.native_quota import NativeQuota
from gpuslice.core.objects import Object, Pod
from gpuslice.core.quota import Cap, CapUse
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.request.model import PodRequest
from gpuslice.core.request.selector import CardSelector

_ANSWERS_KEPT = 512
_LARGEST_KEY_BYTES = 4096
# The bytes of a longer affinity and tolerations, times the nodes. Matching this much takes about 0.2 seconds.
_MOST_MATCHING = 10_000_000
_TOO_LONG = "its node affinity and tolerations, which are too long to match against so many nodes"
_TOLERATION_ASSUMED = "whether the API server runs ExtendedResourceToleration (the pods need its toleration)"
# The model, the size and whether it is a MIG instance, of each card of a node that a pod accepts.
_Kind: TypeAlias = tuple[tuple[str, int, bool], ...]


class _Hardware:
    """The nodes at one version of the ledger, with an imaginary one for each pool that has none."""

    def __init__(self, ledger: Ledger) -> None:
        self.version = ledger.nodes_version
        settings = ledger.settings
        self._headroom = settings.headroom_mib
        everyone = [node.info for node in ledger.nodes.values()]
        real = [info for info in everyone if info.cards]
        self._is_only_declared = not real
        # Only a preview of pods that would wait needs these.
        self.pools = cache(lambda: expandable_pools(ledger.nodes, settings))
        occupied = {pool_of(info, settings) for info in real} if settings.pools else set()
        # The real nodes of a pool tell all that an imaginary one could, and their labels and taints are certain.
        declared = [pool_node(pool, settings).info for pool in settings.pools if pool not in occupied]
        everyone += declared
        self._nodes = real + declared
        self.models = {card.model for info in self._nodes for card in info.cards}
        self.resources = {name for info in everyone for name, amount in info.resources.items() if amount > 0}
        self._by_taints = by_lasting_taints(self._nodes)
        self.has_taints = any(self._by_taints)
        self.card_sizes = lru_cache(_ANSWERS_KEPT)(self._card_sizes)
        self.never_fits = lru_cache(_ANSWERS_KEPT)(self._never_fits)
        self.taints_in_the_way = lru_cache(_ANSWERS_KEPT)(self._taints_in_the_way)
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
        if self._is_only_declared and (request.selector.use_uuids or request.selector.mig):
            # A pool declares neither UUIDs nor MIG instances.
            return None
        return never_fits(request, self._empty_nodes(request.selector), self.models)

    def _taints_in_the_way(self, request: PodRequest, constraints: bytes) -> tuple[tuple[str, str], ...]:
        holds = cache(lambda kind: never_fits(request, [_empty(kind)], self.models) is None)
        spec = orjson.loads(constraints)
        taints = fewest_to_tolerate(spec, self._by_taints, lambda info: holds(self._kind(info, request.selector)))
        return tuple((taint.key, taint.effect) for taint in taints)

    def _find_empty_nodes(self, selector: CardSelector) -> list[tuple[CardRoom, ...]]:
        return [*map(_empty, {self._kind(info, selector) for info in self._nodes})]

    def _kind(self, node: NodeInfo, selector: CardSelector) -> _Kind:
        return tuple(
            (c.model, max(0, c.memory_mib - self._headroom), c.mig)
            for c in node.cards
            if selector.accepts(c.uuid, c.model, c.mig)
        )


def _empty(kind: _Kind) -> tuple[CardRoom, ...]:
    return tuple(CardRoom(model, size, size, mig=mig) for model, size, mig in kind)


def _node_constraints(spec: Json) -> Json:
    return {
        "nodeName": spec.get("nodeName"),
        "nodeSelector": spec.get("nodeSelector"),
        "affinity": {"nodeAffinity": {REQUIRED: mapping(spec, "affinity", "nodeAffinity", REQUIRED)}},
    }


class LedgerView:
    """Answers the webhook's questions about the cluster, as a ClusterView."""

    def __init__(self, ledger: Ledger, placer: Placer) -> None:
        self._ledger = ledger
        self._placer = placer
        self._hardware = _Hardware(ledger)
        self._priority_classes: dict[str, Json] = {}
        self._device_classes: dict[str, Object] = {}
        self._classes_by_resource: dict[str, str] = {}
        self._tolerating = ExtendedResourceToleration()
        self._namespace = ""

    def observe_pod(self, pod: Pod) -> None:
        self._tolerating.observe_pod(pod)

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
        key, find = orjson.dumps(_node_constraints(self._matchable(spec))), self._current().card_sizes
        return (find if len(key) <= _LARGEST_KEY_BYTES else find.__wrapped__)(request.selector, key)

    def card_models(self) -> set[str]:
        return self._current().models

    def never_fits(self, request: PodRequest) -> NeverFits | None:
        # Equal requests can be written in different fields, and the answer names the field.
        return self._current().never_fits(request, tuple(container.origin for container in request.containers))

    def taints_in_the_way(self, spec: Json, request: PodRequest) -> tuple[tuple[str, str], ...]:
        if not self._current().has_taints:
            return ()
        return self._barring(self._tolerating.applied(self._matchable(spec), request, self._ledger.settings), request)

    def _barring(self, spec: Json, request: PodRequest) -> tuple[tuple[str, str], ...]:
        key = orjson.dumps({**_node_constraints(spec), "tolerations": spec.get("tolerations")})
        find = self._current().taints_in_the_way
        return (find if len(key) <= _LARGEST_KEY_BYTES else find.__wrapped__)(request, key)

    def advertises(self, resource: str) -> bool:
        return resource in self._current().resources

    def nodes_for(self, spec: Json) -> dict[str, bool]:
        nodes = [node.info for node in self._ledger.nodes.values() if node.info.uid]
        excluded = exclusions(self._matchable(spec), nodes)
        return {info.name: bool(info.cards) for info in nodes if not excluded[info.name]}

    def native_quotas(self, namespace: str) -> tuple[NativeQuota, ...]:
        return tuple(self._ledger.quotas.native.get(namespace, {}).values())

    def held_under(self, namespace: str, cap: Cap) -> int:
        return self._ledger.quotas.held_under(namespace, cap)

    def default_priority_class(self) -> str:
        return next((c["metadata"]["name"] for c in self._priority_classes.values() if c.get("globalDefault")), "")

    def quota_uses(self, namespace: str) -> tuple[CapUse, ...]:
        return self._ledger.quotas.uses(namespace)

    def in_namespace(self, namespace: str) -> "LedgerView":
        """A view to ask now and throw away."""
        self._current()
        view = copy(self)
        view._namespace = namespace
        return view

    def preview(self, spec: Json, request: PodRequest, replicas: int = 1, turnover: Turnover = NO_TURNOVER) -> Preview:
        if (shorter := self._matchable(spec)) is not spec:
            found = self.preview(shorter, request, replicas, turnover)
            return replace(found, not_considered=(*found.not_considered, _TOO_LONG))
        admitted = self._tolerating.applied(spec, request, self._ledger.settings)
        priority_class = self._priority_class(spec)
        found = preview(
            self._ledger, self._placer, admitted, request, replicas, priority_class, turnover, namespace=self._namespace
        )
        waits = found.replicas_fitting < replicas and not (found.at_least or found.over_quota or spec.get("nodeName"))
        if waits and self._ledger.settings.pools:
            pools = self._current().pools()
            pod = previewed_pod(self._ledger, admitted, request, priority_class, self._namespace)
            growth = growth_for_replicas(
                self._ledger, self._placer, pools, admitted, pod, replicas, found.replicas_fitting, turnover
            )
            found = replace(found, growth=growth)
        if found.once_grown.replicas_fitting and self._tolerating.enabled is None and self._barring(spec, request):
            return replace(found, not_considered=(*found.not_considered, _TOLERATION_ASSUMED))
        return found

    def gang_size(self, gang: Gang) -> int | None:
        return self._ledger.gangs.size_elsewhere(gang)

    def gang_members(self, gang: Gang) -> list[str]:
        state = self._ledger.gangs.states.get(gang)
        return [*state.waiting, *(pod.uid for pod in state.running)] if state else []

    def preview_gang(
        self, gang: Gang, size: int, new: Sequence[NewMembers], turnover: Turnover = NO_TURNOVER
    ) -> GangPreview:
        members, unweighed = [], []
        for spec, labels, request, pods in new:
            shorter = self._matchable(spec)
            unweighed += [_TOO_LONG] * (shorter is not spec)
            admitted = self._tolerating.applied(shorter, request, self._ledger.settings) if request else shorter
            member = new_member(self._ledger, gang, admitted, labels, request, self._priority_class(spec))
            members += [member] * min(pods, size)
        found = preview_gang(self._ledger, self._placer, gang, size, members, turnover)
        return replace(found, not_considered=(*found.not_considered, *unweighed))

    def _priority_class(self, spec: Json) -> Json:
        wanted, classes = spec.get("priorityClassName"), self._priority_classes.values()
        return next((c for c in classes if (c["metadata"]["name"] == wanted if wanted else c.get("globalDefault"))), {})

    def _matchable(self, spec: Json) -> Json:
        """The spec, or one that every node suits if matching it would hold up the event loop."""
        size = len(orjson.dumps((mapping(spec, "affinity", "nodeAffinity", REQUIRED), spec.get("tolerations"))))
        if size <= _LARGEST_KEY_BYTES or size * len(self._ledger.nodes) <= _MOST_MATCHING:
            return spec
        affinity = {**mapping(spec, "affinity"), "nodeAffinity": None}
        return {**spec, "affinity": affinity, "tolerations": [{"operator": "Exists"}]}

    def _current(self) -> _Hardware:
        if self._hardware.version != self._ledger.nodes_version:
            self._hardware = _Hardware(self._ledger)
        return self._hardware

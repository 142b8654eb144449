"""Works out which nodes each waiting member of a gang may use."""

from collections.abc import Mapping, Sequence
from functools import cache

import orjson

from allocator.gangs.peers import rules_among
from allocator.gangs.planning import Member
from allocator.gangs.spread import spread_limits
from allocator.scheduling.rejections import shared_set
from allocator.state.demand import Demand
from allocator.state.gangs import Waiting
from allocator.state.ledger import Ledger
from allocator.state.predicates import exclusions
from gpuslice.core.rawjson import Json, mapping

_SPECS_KEPT = 256
# Each kind of member is matched against every node and member, at some microseconds each, on admission's event loop.
_MOST_WORK = 400_000
_TERMS_PER_KIND, _BYTES_PER_KIND = 4, 4096
# Each further GPU container of a kind adds about this much to the search for its cards.
_CONTAINER_WORK = 1000


def why_too_intricate(ready: Sequence[Waiting], offered: Mapping[str, frozenset[str]], ledger: Ledger) -> str:
    """Why planning these members would hold up the process, or nothing. One with many terms counts as several kinds."""
    kinds = {(each.pod.demand, offered.get(each.pod.uid), orjson.dumps(each.spec)): each.spec for each in ready}
    weight = 0
    for (*_, written), spec in kinds.items():
        terms = orjson.dumps([spec.get("affinity"), spec.get("topologySpreadConstraints")]).count(b"{")
        weight += 1 + terms // _TERMS_PER_KIND + len(written) // _BYTES_PER_KIND
    matched = sum(bool(node.info.cards) for node in ledger.nodes.values()) + len(ready)
    further = sum(len(demand.request.containers) - 1 for demand in {kind[0] for kind in kinds} if demand.request)
    if weight * matched + further * _CONTAINER_WORK <= _MOST_WORK:
        return ""
    return "the search for places would take too long; make its members more alike, shorten their affinity, or split it"


class MemberNodes:
    """`offered` has, by UID, the nodes that kube-scheduler last passed for a member while no other was in place."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._version = -1
        self._selected: dict[bytes, frozenset[str]] = {}

    def members(self, ready: Sequence[Waiting], offered: Mapping[str, frozenset[str]]) -> list[Member]:
        """The members as `plan_gang` takes them. Each favours the node where it has room reserved."""
        rules = rules_among([(each.spec, each.labels) for each in ready], ready[0].pod.namespace)
        limits = spread_limits(ready, self._ledger)
        if self._version != self._ledger.nodes_version or len(self._selected) > _SPECS_KEPT + len(ready):
            self._version, self._selected = self._ledger.nodes_version, {}
        snapshot, reservations = self._ledger.snapshot(), self._ledger.reservations

        @cache
        def usable(demand: Demand, selected: frozenset[str], passed: frozenset[str] | None) -> frozenset[str]:
            if passed is None:
                return selected
            # A node that lacks CPU or the like stays in: the plan weighs that, as things are or after evictions.
            return shared_set(selected - {node for node in selected - passed if snapshot.has_host_room(demand, node)})

        return [
            Member(
                pod,
                usable(pod.demand, self._selected_by(spec), offered.get(pod.uid)),
                own_rules._replace(limits=limits),
                reservations[pod.uid].pod.node if pod.uid in reservations else "",
            )
            for (pod, spec, *_), own_rules in zip(ready, rules, strict=True)
        ]

    def refused(self, members: Sequence[Member]) -> list[Member]:
        """Of members for which kube-scheduler has passed no node, those where a lack of room cannot be the cause."""
        snapshot = self._ledger.snapshot()
        has_room = cache(lambda demand, nodes: any(snapshot.has_host_room(demand, node) for node in nodes))
        return [m for m in members if not m.rules.follows and has_room(m.pod.demand, m.nodes)]

    def _selected_by(self, spec: Json) -> frozenset[str]:
        """The GPU nodes that the pod's selectors and tolerations allow."""
        key = orjson.dumps(
            [spec.get("nodeSelector"), mapping(spec, "affinity", "nodeAffinity"), spec.get("tolerations")]
        )
        if key not in self._selected:
            reasons = exclusions(spec, [node.info for node in self._ledger.nodes.values() if node.info.cards])
            self._selected[key] = shared_set(frozenset(name for name, reason in reasons.items() if not reason))
        return self._selected[key]

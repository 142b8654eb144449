"""The nodes that a pod's replacement may use, leaving room aside."""

from collections.abc import Collection, Mapping
from functools import cached_property

import orjson

from allocator.state.info import REQUIRED, NodeInfo
from allocator.state.ledger import Ledger
from allocator.state.pools import PASSING_TAINTS
from allocator.state.predicates import exclusions, labels_match
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json, mapping, sequence

# Such a node is cordoned, starting, ailing or about to be removed. No pod is moved there, whatever it tolerates.
_UNFIT = (*PASSING_TAINTS, "DeletionCandidateOfClusterAutoscaler")


def is_schedulable(node: NodeInfo) -> bool:
    return not any(taint.key.startswith(_UNFIT) for taint in node.taints)


class Destinations:
    """Chooses among `nodes`. `pods` has objects by UID; one that is missing is taken to repel every pod.

    Pods on the nodes that are `gone` repel none.
    """

    def __init__(
        self, ledger: Ledger, pods: Mapping[str, Pod], nodes: Collection[NodeInfo], gone: Collection[str] = ()
    ) -> None:
        self._ledger, self._pods, self._nodes, self._gone = ledger, pods, nodes, gone
        self._selected: dict[bytes, frozenset[str]] = {}

    def of(self, pod: Pod) -> frozenset[str]:
        """The nodes that its selectors and tolerations allow, and where no other pod's anti-affinity repels it."""
        spec = {name: pod["spec"].get(name) for name in ("nodeSelector", "tolerations")}
        spec["affinity"] = {"nodeAffinity": mapping(pod, "spec", "affinity", "nodeAffinity")}
        repelling = [term for term in self._anti_affinity if _repels(term, pod)]
        key = orjson.dumps([spec, [term.decode() for term in repelling]])
        if key not in self._selected:
            barred = set[tuple[str, str]]().union(*(self._anti_affinity[term] for term in repelling))
            nodes = [node for node in self._nodes if barred.isdisjoint(node.labels.items())] if barred else self._nodes
            self._selected[key] = frozenset(name for name, reason in exclusions(spec, nodes).items() if not reason)
        return self._selected[key]

    @cached_property
    def _anti_affinity(self) -> dict[bytes, set[tuple[str, str]]]:
        """By required term, as `_repels` takes it: the node labels of the domains that have a pod with it."""
        domains: dict[bytes, set[tuple[str, str]]] = {}
        for node in (
            node for name, node in self._ledger.nodes.items() if node.anti_affinity and name not in self._gone
        ):
            for pod in (pod for pod in node.tenants.values() if pod.anti_affinity):
                unknown: list[Json] = [
                    {"topologyKey": k, "labelSelector": {}, "namespaceSelector": {}} for k in pod.anti_affinity
                ]
                for term in (
                    sequence(self._pods.get(pod.uid), "spec", "affinity", "podAntiAffinity", REQUIRED) or unknown
                ):
                    if (value := node.info.labels.get(term["topologyKey"])) is not None:
                        domains.setdefault(_subject(term, pod.namespace), set()).add((term["topologyKey"], value))
        return domains


def _subject(term: Json, namespace: str) -> bytes:
    # The labels of namespaces are not known here, so a selector of them may match any.
    namespaces = None if term.get("namespaceSelector") is not None else sequence(term, "namespaces") or [namespace]
    return orjson.dumps([namespaces, term.get("labelSelector")])


def _repels(subject: bytes, pod: Pod) -> bool:
    namespaces, selector = orjson.loads(subject)
    covered = namespaces is None or pod["metadata"]["namespace"] in namespaces
    return covered and labels_match(selector, mapping(pod, "metadata", "labels"))

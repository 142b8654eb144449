"""Turns a gang's topology spread constraints into a limit on its members in each domain.

The limit never rules out what kube-scheduler would allow. It is exact where there are no more members than domains.
"""

from collections.abc import Sequence

import orjson

from allocator.gangs.peers import Term
from allocator.state.demand import MOST_KEPT
from allocator.state.gangs import Waiting
from allocator.state.ledger import Ledger
from allocator.state.predicates import exclusions, is_selected, labels_match
from gpuslice.core.rawjson import Json, sequence


def spread_limits(members: Sequence[Waiting], ledger: Ledger) -> frozenset[tuple[Term, int]]:
    """The most members in one domain, for each hard constraint that they all state and that counts only them."""
    spec, namespace = members[0].spec, members[0].pod.namespace
    hard = [
        each for each in sequence(spec, "topologySpreadConstraints") if each.get("whenUnsatisfiable") == "DoNotSchedule"
    ]
    if not hard or len(hard) > MOST_KEPT or any(member.spec != spec for member in members):
        return frozenset()
    others = {pod.labels for pod in ledger.bound.values() if pod.namespace == namespace and pod.ends_at is None}
    labels, limits = [orjson.loads(each) for each in others], set()
    for constraint in hard:
        selector, skew = constraint.get("labelSelector"), constraint["maxSkew"]
        counts_all = selector and all(labels_match(selector, member.labels) for member in members)
        if counts_all and not constraint.get("matchLabelKeys") and not any(labels_match(selector, o) for o in labels):
            domains = max(1, _count_domains(spec, constraint, {each["topologyKey"] for each in hard}, ledger))
            # For one domain to hold this many, each of the others must hold all but `skew` of that.
            most = (len(members) + (domains - 1) * skew) // domains
            limits.add((Term(constraint["topologyKey"], orjson.dumps(selector)), max(skew, most)))
    return frozenset(limits)


def _count_domains(spec: Json, constraint: Json, keys: set[str], ledger: Ledger) -> int:
    nodes = [node.info for node in ledger.nodes.values() if keys <= node.info.labels.keys()]
    nodes = [node for node in nodes if is_selected(spec, node)]
    excluded = exclusions(spec, nodes) if constraint.get("nodeTaintsPolicy") == "Honor" else {}
    return len({node.labels[constraint["topologyKey"]] for node in nodes if not excluded.get(node.name)})

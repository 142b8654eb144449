"""The rules that a gang's members set for one another: required pod affinity and anti-affinity, and host ports.

kube-scheduler has the last word on these. A plan follows them so that it is not made in vain.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import orjson

from allocator.state.demand import MOST_KEPT
from allocator.state.info import REQUIRED, NodeInfo
from allocator.state.predicates import labels_match
from gpuslice.core.rawjson import Json, mapping, sequence

# Of a whole gang. Each is tried on every member's labels.
_MOST_TERMS = 128


class Term(NamedTuple):
    # Empty for the node itself.
    topology_key: str
    # A label selector as JSON, or a port.
    subject: bytes

    def domain_of(self, node: NodeInfo) -> str | None:
        return node.labels.get(self.topology_key) if self.topology_key else node.name


class Rules(NamedTuple):
    # It shares no domain with a member that matches one of these.
    avoids: frozenset[Term] = frozenset()
    # It shares a domain with a member that matches, for each of these.
    seeks: frozenset[Term] = frozenset()
    matches: frozenset[Term] = frozenset()
    # For each of these, a domain holds at most so many members; see `spread_limits`.
    limits: frozenset[tuple[Term, int]] = frozenset()

    @property
    def follows(self) -> bool:
        """Whether kube-scheduler passes it on no node until another member is in place."""
        return not self.seeks <= self.matches


NO_RULES = Rules()
_ByTerm: TypeAlias = Mapping[Term, frozenset[str | None]]


class Domains(NamedTuple):
    """Where members have been placed. By term: the domains with one that matches it, and with one that avoids it."""

    matching: _ByTerm = MappingProxyType({})
    avoiding: _ByTerm = MappingProxyType({})
    # By limited term and domain.
    counts: Mapping[tuple[Term, str | None], int] = MappingProxyType({})

    def allow(self, rules: Rules, node: NodeInfo) -> bool:
        for terms, taken in ((rules.avoids, self.matching), (rules.matches, self.avoiding)):
            if any((domain := term.domain_of(node)) is not None and domain in taken.get(term, ()) for term in terms):
                return False
        for term, most in rules.limits:
            if (domain := term.domain_of(node)) is None or self.counts.get((term, domain), 0) >= most:
                return False
        return all(
            (domain := term.domain_of(node)) is not None and domain in self.matching.get(term, (domain,))
            for term in rules.seeks
        )

    def adding(self, rules: Rules, node: NodeInfo) -> "Domains":
        def added(taken: _ByTerm, terms: frozenset[Term]) -> _ByTerm:
            return {**taken, **{term: taken.get(term, frozenset()) | {term.domain_of(node)} for term in terms}}

        counted = ((term, term.domain_of(node)) for term, _ in rules.limits)
        counts = {**self.counts, **{key: self.counts.get(key, 0) + 1 for key in counted}}
        return Domains(added(self.matching, rules.matches), added(self.avoiding, rules.avoids), counts)


def rules_among(pods: Sequence[tuple[Json, Mapping[str, str]]], namespace: str) -> list[Rules]:
    """The rules of each pod, given as its spec and labels. Terms that match none of these pods are left out."""
    stated = [(_terms(spec, "podAntiAffinity", namespace), _terms(spec, "podAffinity", namespace)) for spec, _ in pods]
    distinct = sorted({term for avoids, seeks in stated for term in avoids | seeks})[:_MOST_TERMS]
    selectors = {term: orjson.loads(term.subject) for term in distinct}
    matched = [frozenset(t for t in distinct if labels_match(selectors[t], labels)) for _, labels in pods]
    met, ports = frozenset[Term]().union(*matched), [_ports(spec) for spec, _ in pods]
    return [
        Rules(avoids & met | used, seeks & met, matches | used)
        for (avoids, seeks), matches, used in zip(stated, matched, ports, strict=True)
    ]


def _terms(spec: Json, kind: str, namespace: str) -> frozenset[Term]:
    def covers_namespace(term: Json) -> bool:
        listed, selector = sequence(term, "namespaces"), term.get("namespaceSelector")
        return namespace in listed or selector == {} or (not listed and selector is None)

    return frozenset(
        Term(str(term.get("topologyKey")), orjson.dumps(term.get("labelSelector"), option=orjson.OPT_SORT_KEYS))
        for term in map(mapping, sequence(spec, "affinity", kind, REQUIRED)[:MOST_KEPT])
        if covers_namespace(term)
    )


def _ports(spec: Json) -> frozenset[Term]:
    # The API server sets hostPort on a pod with hostNetwork, but not on a template.
    field = "containerPort" if spec.get("hostNetwork") else "hostPort"
    sidecars = [c for c in sequence(spec, "initContainers") if mapping(c).get("restartPolicy") == "Always"]
    ports = [mapping(port) for c in (*sequence(spec, "containers"), *sidecars) for port in sequence(c, "ports")]
    used = [f"{p.get('protocol') or 'TCP'}/{p.get('hostIP') or '0.0.0.0'}:{p[field]}" for p in ports if p.get(field)]
    return frozenset(Term("", port.encode()) for port in used[:MOST_KEPT])

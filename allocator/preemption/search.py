"""Finds victims for a whole gang, or for a lone pod, which is a gang of one. Nothing here evicts.

Members take the least harmful place one after another, and each can use the room that earlier victims leave on any
node. Then every victim that the whole can do without is spared.
"""

from collections.abc import Collection, Generator, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from allocator.gangs.peers import Domains
from allocator.gangs.planning import Member, hardest_first, plan_gang, weakest
from allocator.preemption.budgets import Budget
from allocator.preemption.planning import NodeSearch
from allocator.preemption.trial import Place, Trial, Unit
from allocator.preemption.victims import Plan
from allocator.scheduling.placer import Placer, Unfinished
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.room import granted_in
from allocator.state.snapshot import Snapshot
from gpuslice.core.quota import Granted

# Zones or racks that are tried for a gang that must stay within one.
_MOST_DOMAINS = 8
_MOST_REARRANGED = 16


class Evictions(NamedTuple):
    """How room is made for all the members."""

    # Each with the one node that it goes to.
    members: tuple[Member, ...]
    # Whole gangs and lone pods.
    victims: tuple[PodInfo, ...]
    # Those whose room comes free with no eviction.
    leaving: tuple[PodInfo, ...]

    @property
    def nodes(self) -> list[str]:
        return sorted({node for member in self.members for node in member.nodes})


# Yields after each piece of work, so that the caller can pause or give up. The ledger may change meanwhile.
Search: TypeAlias = Generator[None, None, Evictions | None]


def find_evictions(
    members: Sequence[Member],
    ledger: Ledger,
    placer: Placer,
    budgets: Sequence[Budget] = (),
    spared: Collection[str] = (),
    favoured: Collection[str] = (),
    *,
    weighs_host: bool = True,
) -> Search:
    """Returns the evictions after which every member fits, by their lowest priority, or None if there are none.

    Without `weighs_host` only GPU room is made, and kube-scheduler is left to evict for CPU and the like.
    """
    start = Trial(ledger, weakest(members), budgets, spared, weighs_host)
    search = _Search(ledger, placer, favoured)
    members = hardest_first(members)
    for _ in range(_MOST_DOMAINS):
        trial = start.fork()
        if (yield from search.place_all(members, trial)):
            trial = yield from search.spare_all_possible(trial)
            return (yield from search.rearrange(members, trial))
        if not (members := search.elsewhere(members, trial)):
            break
    return None


def without(gone: Iterable[PodInfo], ledger: Ledger, uid: str = "") -> Snapshot:
    """`Ledger.snapshot` once these pods have gone. Their quota stays used: nobody is evicted for it."""
    snapshot = ledger.snapshot(uid)
    for pod in as_tenants(gone, ledger):
        snapshot.vacate(pod.node, [pod])
    return snapshot


def as_tenants(pods: Iterable[PodInfo], ledger: Ledger) -> list[PodInfo]:
    """Those of the pods that the ledger still has, as it has them now, each once."""
    found = (ledger.nodes[pod.node].tenants.get(pod.uid) for pod in pods if pod.node in ledger.nodes)
    return list({pod.uid: pod for pod in found if pod}.values())


class _Search:
    def __init__(self, ledger: Ledger, placer: Placer, favoured: Collection[str]) -> None:
        self._ledger = ledger
        self._placer = placer
        self._nodes = NodeSearch(ledger, favoured)

    def place_all(
        self, members: Iterable[Member], trial: Trial, only_free: Collection[str] | None = None
    ) -> Generator[None, None, bool]:
        """Places each member in the trial. With `only_free`, on those nodes alone and at nobody's cost."""
        for member in members:
            nodes = self._permitted(member, member.nodes.intersection(only_free or member.nodes), trial)
            found = []
            for plan in self._nodes.plans(member.pod, nodes, trial, may_evict=only_free is None):
                found += [plan] if plan else []
                yield
            best = min(found, key=lambda plan: (plan.harm, bool(plan.leaving)), default=None)
            if best is None or not self._take(member, best, trial):
                return False
            yield
        return True

    def spare_all_possible(self, trial: Trial) -> Generator[None, None, Trial]:
        """Tries to do without each unit, the most important first. A later victim may have left room to spare."""
        if len(trial.placed) < 2:
            return trial
        for unit in _dearest_first(trial):
            fork = trial.fork()
            displaced = hardest_first(fork.spare(unit))
            if (yield from self.place_all(displaced, fork, only_free=fork.changes.keys() | self._nodes.free)):
                trial = fork
        return trial

    def rearrange(self, members: Sequence[Member], trial: Trial) -> Generator[None, None, Evictions]:
        """Tries a small gang without each unit once more, now moving any member. Unlike ones can trade places."""
        found, near = _evictions(trial), frozenset(trial.changes.keys() | self._nodes.free)
        members = [member._replace(nodes=member.nodes & near) for member in members]
        for unit in _dearest_first(trial) if 1 < len(members) <= _MOST_REARRANGED else ():
            rest = tuple(pod for pod in found.victims if trial.evicted[pod.uid] is not unit)
            plan = plan_gang(members, without([*rest, *found.leaving], self._ledger), self._placer)
            if plan.fits:
                nodes = {placed.pod.uid: frozenset([placed.node]) for placed in plan.placed}
                found = Evictions(tuple(m._replace(nodes=nodes[m.pod.uid]) for m in members), rest, found.leaving)
            yield
        return found

    def elsewhere(self, members: Sequence[Member], failed: Trial) -> list[Member]:
        """The members, kept out of the domain where they failed to stay together. Empty if they seek no such thing."""
        places = ((term, place) for place in failed.placed.values() for term in sorted(place.member.rules.seeks))
        term, place = next(places, (None, None))
        if term is None or place is None:
            return []
        domains = {name: term.domain_of(state.info) for name, state in self._ledger.nodes.items()}
        tried = {name for name, domain in domains.items() if domain == domains.get(place.node)}
        left = {nodes: nodes - tried for nodes in {member.nodes for member in members}}
        return [m._replace(nodes=left[m.nodes]) if term in m.rules.seeks | m.rules.matches else m for m in members]

    def _permitted(self, member: Member, nodes: Iterable[str], trial: Trial) -> list[str]:
        """The nodes where the other members' places permit this one."""
        states = self._ledger.nodes
        nodes = [node for node in nodes if node in states]
        if any(member.rules):
            domains = Domains()
            for place in trial.placed.values():
                if place.node in states:
                    domains = domains.adding(place.member.rules, states[place.node].info)
            return [node for node in nodes if domains.allow(member.rules, states[node].info)]
        return nodes

    def _take(self, member: Member, plan: Plan, trial: Trial) -> bool:
        demand, node = trial.within_quota(member.pod), plan.node
        if node not in self._ledger.nodes:
            return False
        trial.evict(plan.victims)
        snapshot = self._ledger.snapshot()
        snapshot.remove_pods(node, plan.leaving)
        trial.apply(snapshot, node)
        try:
            placement = self._placer.best(demand, [node], snapshot)
        except Unfinished:
            return False
        if placement is None:
            return False
        cards, request = placement.assignment, demand.request
        amount = granted_in(request, cards, snapshot.room(node).cards) if request else Granted()
        trial.place(Place(member, node, cards, amount, plan.leaving))
        return True


def _dearest_first(trial: Trial) -> list[Unit]:
    return sorted(dict.fromkeys(trial.evicted.values()), key=lambda unit: (-unit.priority, -len(unit.pods)))


def _evictions(trial: Trial) -> Evictions:
    places = trial.placed.values()
    return Evictions(
        tuple(place.member._replace(nodes=frozenset([place.node])) for place in places),
        tuple(pod for unit in dict.fromkeys(trial.evicted.values()) for pod in unit.pods),
        tuple({pod.uid: pod for place in places for pod in place.leaving}.values()),
    )

"""Preemption's own parts around a ledger. The calls that they would make are recorded instead."""

import asyncio
import json
import time
from dataclasses import replace
from types import SimpleNamespace

from allocator.gangs.peers import rules_among
from allocator.gangs.planning import Member
from allocator.gangs.unplaced import UnplacedGang, UnplacedGangs
from allocator.preemption.preemptor import Preemptor
from allocator.preemption.proposals import Proposal, ProposalReview
from allocator.preemption.search import find_evictions
from allocator.scheduling.placer import Placer
from allocator.scheduling.rejections import Rejections
from allocator.scheduling.unschedulable import UnschedulablePods
from gpuslice.core import names
from tests.builders import info_of, ledger_of, pod


def in_gang(name, size, *pods):
    for each in pods:
        each["metadata"]["annotations"] |= {names.GANG: name, names.GANG_SIZE: str(size)}
    return list(pods)


def gang(name, *pods):
    return in_gang(name, len(pods), *pods)


def waiting_gang(*wanted, priority=100, **more):
    return gang("urgent", *(pod(f"urgent-{n}", each, priority=priority, **more) for n, each in enumerate(wanted)))


def plain(name, node, cpu=0, **more):
    """A running pod with no GPU."""
    made = pod(name, {}, nodeName=node, **more)
    made["spec"]["containers"][0]["resources"] = {"requests": {"cpu": cpu}}
    return made | {"status": {"phase": "Running"}}


def members_of(pods, ledger):
    rules = rules_among([(each["spec"], each["metadata"]["labels"]) for each in pods], "default")
    return [Member(info_of(p, ledger), frozenset(ledger.nodes), r) for p, r in zip(pods, rules, strict=True)]


def evictions(ledger, pods, **more):
    steps = find_evictions(members_of(pods, ledger), ledger, Placer(ledger), **more)
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


class Bench:
    """It is the Evictor too."""

    def __init__(self, *objects, **settings):
        self.ledger = ledger = ledger_of(*objects, **settings)
        self.placer = placer = Placer(ledger)
        self.waiting = waiting = UnschedulablePods(None, ledger, placer)
        self.leadership = SimpleNamespace(term="term")
        self.preemptor = Preemptor(self, ledger, placer, waiting, self.leadership)
        self.review = ProposalReview(ledger, self.preemptor, waiting, Rejections(ledger, placer))
        self.unplaced = UnplacedGangs()
        self.preemptor.follow(self.unplaced)
        self.objects = {each["metadata"]["uid"]: each for each in objects}
        self.evicted, self.told, self.limits = [], [], []
        # Names of pods whose dry run fails, and of those whose eviction alone does.
        self.guarded, self.refusing = set(), set()

    def present(self, pods, **more):
        """Does what the gangs' scheduler does for a gang that does not fit."""
        for each in pods:
            self.ledger.observe_pod(each)
        members = tuple(members_of(pods, self.ledger))
        more.setdefault("offered", {member.pod.uid: member.nodes for member in members})
        self.unplaced.add(UnplacedGang(members[0].pod.gang, members, len(members), **more))
        return asyncio.run(self.preemptor.step())

    def alone(self, asked):
        info, nodes = info_of(asked, self.ledger), frozenset(self.ledger.nodes)
        self.waiting.add(info, nodes)
        self.preemptor.consider(asked, info, nodes)
        return asyncio.run(self.preemptor.step())

    def propose(self, asked, meanwhile=lambda: None, **victims):
        """`meanwhile` is called once the review first waits."""
        proposals = {node: Proposal([f"uid-{name}" for name in each], 0) for node, each in victims.items()}

        async def review():
            asyncio.get_running_loop().call_soon(meanwhile)
            return await self.review.accepted_nodes(asked, proposals)

        return asyncio.run(review())

    def sweep(self, later=0):
        asyncio.run(self.preemptor.whole.sweep(time.monotonic() + later))

    @property
    def claimed(self):
        return sorted(each.pod.name for each in self.ledger.reservations.values())

    @property
    def marked(self):
        return sorted(each.name for each in self.ledger.bound.values() if each.evicted_after and not each.ends_at)

    async def budgets(self):
        return self.limits

    async def is_gone(self, _pod):
        return False

    async def still_waits(self, _pod):
        return True

    async def as_budgets_see(self, pod):
        return replace(pod, labels=json.dumps(self.objects[pod.uid]["metadata"]["labels"]).encode())

    async def would_evict(self, victim):
        return victim.name not in self.guarded

    async def mark(self, pod, first):
        conditions = [{"type": names.EVICTED_AFTER, "message": first}] if first else []
        self.objects[pod.uid]["status"]["conditions"] = conditions
        self.ledger.observe_pod(self.objects[pod.uid])
        return True

    async def evict(self, victim, _preemptor):
        self.evicted += [victim.name] * (victim.name not in self.refusing)
        return victim.name not in self.refusing

    def __getattr__(self, name):
        if not name.startswith("tell_"):
            raise AttributeError(name)

        async def tell(pod, *_):
            self.told.append((name.removeprefix("tell_"), pod.name))

        return tell

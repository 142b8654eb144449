"""Decides how many nodes each pool lacks, and learns when asking for one is in vain. It talks to nothing.

Times are Unix times.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from allocator.autoscaling.nodes import is_empty, is_ready, is_starting
from allocator.autoscaling.packing import Outcome, Packing, Supply, Want
from allocator.scheduling.placer import Placer, Unfinished
from allocator.state.info import NodeInfo
from allocator.state.ledger import Ledger
from allocator.state.pools import nodes_by_pool
from allocator.state.room import NO_ROOM
from allocator.state.snapshot import Snapshot
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.settings.pools import Pool

# A pod that we find room for, and that stays unplaced for this long, is kept out by something that we do not weigh.
STUCK_SECONDS = 60.0
# A terminating pod's room is counted on if its grace period ends within this time. No node would come sooner.
_ENDING_SECONDS = 60.0
# While more pods than this have room and their number falls, kube-scheduler is only working through them.
_BACKLOG = 32
# A pool that has missed its deadline rests for that long again, then for twice as long, up to this many times.
_LONGEST_REST = 4


@dataclass(slots=True)
class Decision:
    # By pool: the nodes that are needed and not ready, and which of them are starting.
    missing: Counter[str] = field(default_factory=Counter)
    starting: dict[str, set[str]] = field(default_factory=dict)
    # By the key of each want.
    outcomes: dict[Hashable, Outcome] = field(default_factory=dict)
    # The real nodes that waiting pods would use.
    counted_on: set[str] = field(default_factory=set)


@dataclass(slots=True)
class _Lessons:
    """What has been learnt about one want."""

    # Since when it has had room on real nodes, and on which.
    has_room_since: float | None = None
    nodes: frozenset[str] = frozenset()
    avoided_nodes: frozenset[str] = frozenset()
    # By pool: a new node that it could not use.
    useless: dict[str, NodeInfo] = field(default_factory=dict)


class GrowthPlanner:
    def __init__(self, ledger: Ledger, placer: Placer) -> None:
        self._ledger, self._placer = ledger, placer
        self._lessons: dict[Hashable, _Lessons] = {}
        # By pool: until when it is not asked, and how many deadlines it has missed in a row.
        self._rests_until: dict[str, float] = {}
        self._misses: Counter[str] = Counter()
        self._with_room = 0

    def is_resting(self, pool: str, now: float) -> bool:
        return now < self._rests_until.get(pool, 0)

    def missed_deadline(self, pool: Pool, now: float) -> bool:
        """Has the pool rest. Returns False if it does already."""
        if self.is_resting(pool.name, now):
            return False
        self._rests_until[pool.name] = now + pool.provision_seconds * min(2 ** self._misses[pool.name], _LONGEST_REST)
        self._misses[pool.name] += 1
        return True

    def delivered(self, pool: str, decision: Decision) -> None:
        """Forgets the pool's misses, unless it still lacks nodes: it may never give enough for a gang."""
        if not decision.missing[pool]:
            del self._misses[pool]

    def useless_node(self, key: Hashable, pool: str) -> str:
        """The pool's new node that this want could not use, or nothing."""
        node = self._lessons[key].useless.get(pool) if key in self._lessons else None
        return node.name if node else ""

    def forget(self, key: Hashable) -> None:
        self._lessons.pop(key, None)

    def decide(self, wants: Mapping[Hashable, Want], asked: Mapping[str, int], now: float) -> Decision:
        """`asked` counts each pool's placeholders."""
        decision = Decision()
        for _ in self.steps(decision, wants, asked, now):
            pass
        return decision

    def steps(
        self, decision: Decision, wants: Mapping[Hashable, Want], asked: Mapping[str, int], now: float
    ) -> Iterator[None]:
        """Fills in `decision` as `decide` does, a little at a time. The ledger may change between two steps."""
        if not wants:
            return
        # 1. See what each pool has, and can still give.
        ledger, supplies, idle = self._ledger, [], {}
        members = nodes_by_pool(ledger.nodes.values(), ledger.settings)
        for pool in ledger.settings.pools:
            nodes = members[pool.name]
            starting = decision.starting[pool.name] = {n.info.name for n in nodes if is_starting(n, pool, now)}
            more = 0 if self.is_resting(pool.name, now) else max(0, pool.max_nodes - len(nodes))
            supplies.append(Supply(pool, len(starting) + more, max(len(starting), asked.get(pool.name, 0))))
            idle[pool] = [n.info for n in nodes if is_empty(n) and is_ready(n, pool) and n.info.name not in starting]
        start = self._without_leavers(now)
        # Imaginary nodes stand for those that are starting.
        start = start.fork({name: NO_ROOM for starting in decision.starting.values() for name in starting})
        packing = Packing(ledger, self._placer, start, supplies)
        decision.missing = packing.missing

        yield

        # 2. Pack.
        for key, want in wants.items():
            if want.follows and not decision.outcomes.get(want.follows, Outcome()).has_place:
                continue
            with suppress(GpusliceError), confined("a waiting pod"):
                informed = self._informed(key, want, packing, idle, now)
                outcome = decision.outcomes[key] = yield from packing.adding(informed)
                decision.counted_on |= outcome.nodes
                if not outcome.has_place:
                    # It goes on waiting, so what is saved for it is lost to those after it.
                    saved = filter(None, (ledger.saved.pods.get(each.pod.uid) for each in want.members))
                    packing.snapshot.set_aside(saved, want.members[0].pod.demand)
            yield

        # 3. Notice who has room and does not take it.
        with_room = {key for key, outcome in decision.outcomes.items() if outcome.nodes and not outcome.new}
        is_backlog, self._with_room = _BACKLOG < len(with_room) < self._with_room, len(with_room)
        for key, outcome in decision.outcomes.items():
            if key in with_room and not is_backlog:
                with suppress(GpusliceError), confined("a waiting pod"):
                    self._watch(key, wants[key], outcome.nodes, start, now)
                yield
            elif key in self._lessons:
                self._lessons[key].has_room_since = None

    def _without_leavers(self, now: float) -> Snapshot:
        snapshot = self._ledger.snapshot().detached()
        for pod in self._ledger.bound.values():
            if pod.ends_at is not None and now <= pod.ends_at <= now + _ENDING_SECONDS and pod.grants:
                snapshot.vacate(pod.node, [pod])
        return snapshot

    def _informed(
        self, key: Hashable, want: Want, packing: Packing, idle: Mapping[Pool, list[NodeInfo]], now: float
    ) -> Want:
        """The want, with the nodes and pools that are of no use to it."""
        lessons, nodes = self._lessons.get(key) or _Lessons(), self._ledger.nodes
        since = max(each.pod.created for each in want.members)

        def still_holds(pool: str, node: NodeInfo) -> bool:
            if node.created < since or node.name not in nodes:
                return node.created >= since
            # A node that others have taken may have been the pod's but for them.
            refused = lessons.avoided_nodes if is_empty(nodes[node.name]) else frozenset()
            return bool(packing.misfits(want._replace(avoided_nodes=refused), pool, [node]))

        useless = {pool: node for pool, node in lessons.useless.items() if still_holds(pool, node)}
        want = want._replace(avoided_nodes=lessons.avoided_nodes)
        for pool in (pool for pool in idle if pool.name not in useless):
            # One from just before the pod counts for a while, or a pod that is created again and again would add many.
            new = [node for node in idle[pool] if node.created >= min(since, now - pool.provision_seconds)]
            misfits = packing.misfits(want, pool.name, new) if new else []
            # One node with a bad card says nothing about the next.
            sound = [node for node in misfits if all(card.usable for card in packing.snapshot.room(node.name).cards)]
            if sound or len(misfits) > 1:
                useless[pool.name] = max(sound or misfits, key=lambda node: (node.created, node.name))
        if useless != lessons.useless:
            lessons.useless, self._lessons[key] = useless, lessons
        return want._replace(avoided_pools=frozenset(useless))

    def _watch(self, key: Hashable, want: Want, nodes: frozenset[str], start: Snapshot, now: float) -> None:
        """Rules out the nodes that have had room for the want for too long."""
        ledger, lessons = self._ledger, self._lessons.setdefault(key, _Lessons())
        states = [ledger.nodes[node] for node in nodes if node in ledger.nodes]
        is_untried = any(is_empty(state) and state.info.name not in lessons.nodes for state in states)
        ending = (pod.ends_at or 0 for state in states for pod in state.terminating_gpu_pods())
        is_not_free = any(now <= ends_at for ends_at in ending) or ledger.saved_from(want.members[0].pod)
        lessons.nodes = nodes
        if lessons.has_room_since is None or is_untried or is_not_free:
            lessons.has_room_since = now
        elif now - lessons.has_room_since >= STUCK_SECONDS:
            # kube-scheduler has refused the others in use too. An empty one may have come only just now.
            in_use = [name for name, state in ledger.nodes.items() if state.info.cards and not is_empty(state)]
            lessons.avoided_nodes, lessons.has_room_since = lessons.avoided_nodes | nodes, None
            for demand in {each.pod.demand for each in want.members}:
                with suppress(Unfinished):
                    lessons.avoided_nodes |= {each.node for each in self._placer.fitting(demand, in_use, start)}

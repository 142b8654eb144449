"""Plays the scheduler on a snapshot: pods are placed in their order, by the real placer. Nobody is preempted."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from allocator.capacity.native_quotas import NativeQuotas
from allocator.capacity.replicas import Replicas
from allocator.gangs.members import MemberNodes, why_too_intricate
from allocator.gangs.needs import Need, left_unbound, need_of
from allocator.gangs.planning import Member, plan_gang, weakest
from allocator.query.preview import why_unplaced
from allocator.scheduling.placer import Placer, Unfinished
from allocator.scheduling.rejections import why_kept_out
from allocator.state.fit import TooComplex, fit
from allocator.state.gangs import GangState, Waiting
from allocator.state.info import NodeInfo, PodInfo
from allocator.state.ledger import Ledger
from allocator.state.node_state import NodeState
from allocator.state.predicates import exclusions
from allocator.state.room import Assignment
from allocator.state.snapshot import Snapshot
from gpuslice.core.gang import Gang
from gpuslice.core.objects import Pod

# The policy weighs every node for each pod. This much takes about two seconds, and then nodes are filled one by one.
_MOST_WORK = 3_000_000
_WORK_OF_A_POD = 2000
_KEPT_APART = "the nodes with room are ruled out by the members' affinity to one another, spread or host ports"


class Trial:
    """The cluster without its terminating pods and the `drained` nodes. Valid until the ledger changes.

    `pods` has every unfinished pod by UID, and `succeeded` how many members of a gang have done their work.
    """

    def __init__(
        self,
        ledger: Ledger,
        placer: Placer,
        pods: Mapping[str, Pod],
        drained: Collection[str] = (),
        succeeded: Mapping[Gang, int] | None = None,
    ) -> None:
        self.ledger, self.placer, self.drained = ledger, placer, frozenset(drained)
        self.snapshot, self.native = ledger.snapshot(), NativeQuotas(ledger, pods)
        # The node of each pod that has found one.
        self.placed: dict[Replicas, list[str]] = {}
        # Of each gang that lacks room: the members to choose from, and how many must go together.
        self.unstarted: dict[Gang, Need] = {}
        # The members of every gang that has not started, for whatever reason.
        self.held_up: set[Replicas] = set()
        self._added: list[NodeInfo] = []
        self._pods, self._succeeded = pods, succeeded or {}
        self._selection = MemberNodes(ledger)
        self._changed = cache(lambda selected, added: selected - self.drained | added)
        # By UID: the pods that no longer hold room, those that no longer exist, and the waiting ones that were placed.
        self._vacated: set[str] = set()
        self._gone: set[str] = set()
        self._served: set[str] = set()
        # Reasons are dear on a large cluster, so each is worked out when it is asked for.
        self._reasons: dict[Replicas, Callable[[], str]] = {}
        # By kind of pod: why it fits nowhere until room is freed, and the nodes that are left to fill.
        self._stuck: dict[object, Callable[[], str]] = {}
        self._to_fill: dict[object, list[str]] = {}
        self._last_freed, self._work = "", 0
        for pod in ledger.bound.values():
            if pod.ends_at is not None or pod.node in self.drained:
                self._vacate(pod.uid)
        for node in self.drained:
            self.snapshot.remove_node(node)

    @property
    def is_rough(self) -> bool:
        """Whether so many pods were placed that the policy chose only for the first."""
        return self._work > _MOST_WORK

    def remove(self, uids: Iterable[str]) -> None:
        """Ends these pods, placed or not."""
        for uid in uids:
            if uid in self._pods and uid not in self._gone:
                self._gone.add(uid)
                self.native.count(self._pods[uid], -1)
                self._vacate(uid)

    def add_node(self, node: NodeState) -> None:
        """Adds a node for the next `run`. Ask for reasons first: they know only the ledger's nodes."""
        self.snapshot.add_node(node)
        self._added.append(node.info)
        self._stuck.clear()

    def run(self, queue: Sequence[Replicas]) -> None:
        """Places what fits, in order. A gang has the turn of its first member. Freed room goes to the first again."""
        turns: dict[Gang | Replicas, list[Replicas]] = {}
        for each in queue:
            self.placed.setdefault(each, [])
            turns.setdefault(each.member.pod.gang or each, []).append(each)
        gone = -1
        while gone < len(self._gone):
            gone = len(self._gone)
            for key, turn in turns.items():
                if not isinstance(key, Gang) or self._start_gang(key, turn):
                    for each in turn:
                        self._place_alone(each)
                if gone < len(self._gone):
                    break

    def lacking(self, replicas: Replicas) -> int:
        return replicas.count - len(self.placed[replicas])

    def reason(self, replicas: Replicas) -> str:
        """Why the next of these pods has no place, as things stood at its turn. Empty if all have one."""
        where = f"on {replicas.node}, " if replicas.node else ""
        return where + self._reasons[replicas]() if self.lacking(replicas) else ""

    def holds_room(self, uids: Iterable[str]) -> bool:
        return any(uid in self.ledger.bound and uid not in self._vacated for uid in uids)

    def nodes_for(self, replicas: Replicas) -> frozenset[str]:
        """The GPU nodes that their selectors and tolerations allow."""
        nodes = self._members([replicas.member])[0].nodes
        return nodes & {replicas.node} if replicas.node else nodes

    def open_to(self, pod: PodInfo) -> Snapshot:
        """The snapshot, or a fork without the room that is still saved from this pod."""
        if not (saved := self._saved_from(pod)):
            return self.snapshot
        fork = self.snapshot.fork()
        fork.set_aside(saved, pod.demand)
        return fork

    def still_saved(self, saved: Iterable[PodInfo]) -> list[PodInfo]:
        """Those of the pods with saved room that have not been placed or ended, and whose node is not drained."""
        waiting = (pod for pod in saved if pod.uid not in self._served and pod.uid not in self._gone)
        return [pod for pod in waiting if pod.node not in self.drained]

    def _members(self, waiting: Sequence[Waiting]) -> list[Member]:
        members = []
        for each, member in zip(waiting, self._selection.members(waiting, {}), strict=True):
            added = frozenset(name for name, reason in exclusions(each.spec, self._added).items() if not reason)
            members.append(member._replace(nodes=self._changed(member.nodes, added)))
        return members

    def _saved_from(self, pod: PodInfo) -> list[PodInfo]:
        return self.still_saved(self.ledger.saved_from(pod))

    def _vacate(self, uid: str) -> None:
        self._stuck.clear()
        if (pod := self.ledger.bound.get(uid)) and uid not in self._vacated:
            self._vacated.add(uid)
            self.snapshot.remove_pods(pod.node, [pod])
            self._last_freed = pod.node

    def _take(self, replicas: Replicas, node: str, assignment: Assignment) -> None:
        pod, placed = replicas.member.pod, self.placed[replicas]
        self.snapshot.place(pod, node, assignment)
        self.native.add(pod.namespace, pod.scope, replicas.usage)
        if pod.uid in self.ledger.saved.pods:
            self._served.add(pod.uid)
            self._stuck.clear()
        placed.append(node)
        self.remove(replicas.replaces[len(placed) - 1 : len(placed)] if self.lacking(replicas) else replicas.outdated)

    def _place_alone(self, replicas: Replicas) -> None:
        pod = replicas.member.pod
        if not self.lacking(replicas) or pod.demand.request is None:
            return
        member = Member(pod, self.nodes_for(replicas))
        kind = member.kind, replicas.node, len(self._saved_from(pod))
        while self.lacking(replicas):
            if (left := self.native.left(pod, replicas.usage)) and not left.pods:
                self._reasons[replicas] = partial(str, left.reason)
                return
            if kind in self._stuck or not (found := self._find(member, self.open_to(pod))):
                if kind not in self._stuck:
                    why = partial(self._why, replicas, self.snapshot.fork(), self._saved_from(pod))
                    self._stuck[kind] = cache(why)
                self._reasons[replicas] = self._stuck[kind]
                return
            self._take(replicas, *found)

    def _find(self, member: Member, snapshot: Snapshot) -> tuple[str, Assignment] | None:
        demand = snapshot.within_quota(member.pod)
        if not self.is_rough:
            self._work += len(member.nodes) + _WORK_OF_A_POD
            with suppress(Unfinished):
                best = self.placer.best(demand, member.nodes, snapshot)
                if best and not snapshot.has_host_room(demand, best.node):
                    roomy = [node for node in member.nodes if snapshot.has_host_room(demand, node)]
                    best = self.placer.best(demand, roomy, snapshot)
                return (best.node, best.assignment) if best else None

        def first_with_room(nodes: list[str]) -> tuple[str, Assignment] | None:
            while nodes:
                with suppress(TooComplex):
                    has_room = snapshot.has_host_room(demand, node := nodes[-1])
                    if has_room and (cards := fit(demand, snapshot.room_seen_by(demand, node))):
                        return node, cards
                nodes.pop()
            return None

        freed = [*member.nodes & {self._last_freed}]
        if found := first_with_room(freed) or first_with_room(self._to_fill.get(member.kind, [])):
            return found
        try:
            fitting = self.placer.fitting(demand, member.nodes, snapshot)
            nodes = [each.node for each in sorted(fitting, key=lambda each: (each.cost, each.node), reverse=True)]
        except Unfinished:
            nodes = sorted(member.nodes, reverse=True)
        self._to_fill[member.kind] = nodes
        return first_with_room(nodes)

    def _why(self, replicas: Replicas, snapshot: Snapshot, saved: Sequence[PodInfo] = ()) -> str:
        pod, nodes = replicas.member.pod, self.nodes_for(replicas)
        if saved and self._find(Member(pod, nodes), snapshot):
            return why_kept_out(saved)
        names = [replicas.node] if replicas.node else self.ledger.nodes.keys() - self.drained
        gpu_nodes = [info for name in sorted(names) if (info := self.ledger.nodes[name].info).cards or info.problem]
        if not gpu_nodes and (replicas.node or self.drained):
            return "no GPU is offered" if replicas.node else "no GPU node is left"
        seen = snapshot.fork(self.placer.rooms_seen_by(pod.demand, nodes, snapshot))
        return why_unplaced(self.ledger, pod, seen, exclusions(replicas.member.spec, gpu_nodes))[0]

    def _start_gang(self, gang: Gang, turn: Sequence[Replicas]) -> bool:
        """Places the members that must go together, or none. Says whether the rest may now be placed alone."""
        size = max(each.member.pod.gang_size or 0 for each in turn) or self.ledger.gangs.size(gang) or 1
        ours = [each for each in turn if each.member.pod.demand.request]
        self.unstarted.pop(gang, None)
        self.held_up.difference_update(ours)
        if size == 1 or not ours or any(self.placed[each] for each in ours):
            return True

        # 1. Count the members. Those with no GPU are taken to be bound.
        state = self.ledger.gangs.states.get(gang) or GangState(gang)
        bound = {pod.uid: pod for pod in state.staying if pod.uid not in self._vacated}
        bound |= {uid: each.pod for uid, each in state.waiting.items() if not each.ours and uid not in self._gone}
        origins = {
            each.member.pod.uid or f"new-{position}-{number}": each
            for position, each in enumerate(turn)
            for number in range(min(each.count, size))
        }
        named = {uid: each.member._replace(pod=replace(each.member.pod, uid=uid)) for uid, each in origins.items()}
        bound |= {uid: each.pod for uid, each in named.items() if not each.pod.demand.request}
        waiting = {uid: each._replace(ours=True) for uid, each in named.items() if uid not in bound}
        owed, done = left_unbound(state) - self._gone, self._succeeded.get(gang, 0)
        need = need_of(GangState(gang, bound, waiting), size, owed=owed, succeeded=done)
        if not need.together and not need.missing:
            return True

        # 2. Plan them.
        why: Callable[[], str]
        if need.missing:
            why = partial(str, f"gang {gang} is missing {need.missing} of its {size} members")
        elif refusal := why_too_intricate(need.ready, {}, self.ledger) or self._why_not_created(
            [origins[each.pod.uid] for each in need.ready[: need.together]]
        ):
            why = partial(str, f"gang {gang}: {refusal}")
        else:
            members = self._members(need.ready)
            plan = plan_gang(members, self.open_to(weakest(members)), self.placer, need.together)
            if plan.stuck is None:
                for pod, node, assignment in plan.placed:
                    self._take(origins[pod.uid], node, assignment)
                return True
            self.unstarted[gang] = need
            lead = f"gang {gang} needs {need.together} pods placed together, and {len(plan.placed)} would fit"
            why = cache(partial(self._why_not_whole, lead, origins[plan.stuck.pod.uid], plan.stuck, plan.snapshot))
        self._reasons |= dict.fromkeys(ours, why)
        self.held_up.update(ours)
        return False

    def _why_not_created(self, members: Sequence[Replicas]) -> str:
        """The quota under which Kubernetes would refuse to create one of these pods, or nothing."""
        taken, reason = [], ""
        for each in members:
            if (left := self.native.left(pod := each.member.pod, each.usage)) and not left.pods:
                reason = left.reason
                break
            taken.append((pod.namespace, pod.scope, each.usage))
            self.native.add(*taken[-1])
        for charge in taken:
            self.native.add(*charge, times=-1)
        return reason

    def _why_not_whole(self, lead: str, replicas: Replicas, stuck: Member, snapshot: Snapshot) -> str:
        is_apart = any(stuck.rules) and self._find(stuck, snapshot)
        return f"{lead}: {_KEPT_APART if is_apart else self._why(replicas, snapshot)}"

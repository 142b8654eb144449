"""Follows who waits, has the ledger save room for the one whose turn it is, and says so in its pods' conditions."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace

from allocator.gangs.planning import Member, Placed
from allocator.gangs.unplaced import UnplacedGangs
from allocator.saving.turns import Turns, Want
from allocator.scheduling.placer import Placer
from allocator.scheduling.steady import was_refused_by_us
from allocator.scheduling.unschedulable import UnschedulablePods, Waiter
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from allocator.state.snapshot import Snapshot
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, held_per_card
from gpuslice.core.objects import Pod
from gpuslice.kube.client import Kube
from gpuslice.kube.conditions import set_condition
from gpuslice.kube.errors import KubeError

log = logging.getLogger(__name__)

_STEP_SECONDS = 0.25
_RETRY_SECONDS = 5.0
# A new leader keeps the room that the last one saved for this long, while kube-scheduler shows it who waits.
_INHERITED_SECONDS = 15.0
_GONE_REMEMBERED = 10_000


class Saver:
    """`term` gives this replica's term as the leader, or None."""

    def __init__(
        self,
        kube: Kube,
        ledger: Ledger,
        placer: Placer,
        waiting: UnschedulablePods,
        gangs: UnplacedGangs,
        term: Callable[[], str | None],
    ) -> None:
        self._kube, self._ledger, self._waiting, self._gangs, self._term = kube, ledger, waiting, gangs, term
        after = ledger.settings.reserve_after_seconds
        self._turns = None if after is None else Turns(after, placer)
        # By UID or gang.
        self._wants: dict[Hashable, Want] = {}
        # The UIDs of the single pods that were last refused for room, and by us.
        self._short_of_room: set[str] = set()
        # kube-scheduler can ask about a pod that the watch has shown deleted, and nothing would end that pod's want.
        self._gone: OrderedDict[str, None] = OrderedDict()
        # By UID: the condition that each pod should have, and what kube-scheduler would judge its node by.
        self._messages: dict[str, str] = {}
        self._judged_by: dict[str, object] = {}
        self._led: tuple[str | None, float] = None, 0.0
        if self._turns:
            waiting.on_refused.append(self._refused)
            ledger.on_pod_bound.append(lambda pod: self.forget_pod(pod.uid))

    def observe_pod(self, pod: Pod) -> None:
        """Notices a pod that kube-scheduler has refused on every node by itself, since filter never hears of that."""
        if (uid := pod["metadata"]["uid"]) in self._wants:
            waiter = self._waiting.waiters.get(uid)
            if not was_refused_by_us(pod):
                self._short_of_room.discard(uid)
            elif waiter is not None:
                self._refused(waiter)

    def forget_pod(self, uid: str) -> None:
        self._wants.pop(uid, None)
        self._short_of_room.discard(uid)
        if self._turns:
            self._gone[uid] = None
            if len(self._gone) > _GONE_REMEMBERED:
                self._gone.popitem(last=False)

    def _refused(self, waiter: Waiter) -> None:
        pod = waiter.pod
        if waiter.for_quota or pod.demand.request is None or pod.uid in self._ledger.bound or pod.uid in self._gone:
            self._short_of_room.discard(pod.uid)
        else:
            self._want(pod.uid, (Member(pod, waiter.nodes),), 1, pod.priority, pod.created)
            self._short_of_room.add(pod.uid)

    def _want(self, key: Hashable, members: tuple[Member, ...], needed: int, priority: int, since: float) -> Want:
        want = self._wants.setdefault(key, Want(members, needed, priority, since))
        if (want.members, want.needed) != (members, needed):
            want.members, want.needed, want.priority, want.retry_at = members, needed, priority, 0
        return want

    def step(self, now: float) -> None:
        """Decides whose room is saved, and where. `now` is Unix time."""
        ledger, term = self._ledger, self._term()
        if term != self._led[0]:
            self._led = term, now
            self._messages.clear()
            ledger.saved.decide(None)
        if term is None:
            return
        places: tuple[Placed, ...] = ()
        if self._turns:
            wants = self._current_wants()
            if not self._messages and now - self._led[1] < _INHERITED_SECONDS and self._awaits_heir(wants):
                return
            self._turns.step(wants, self._without_leavers(now) if wants else ledger.snapshot(), now)
            places = self._turns.places
        saved = {pod.uid: (pod, record) for pod, record in map(self._as_saved, places)}
        self._messages = {uid: record.encode() for uid, (_, record) in saved.items()}
        ledger.saved.decide(pod for pod, _ in saved.values())
        self._have_tried_again([pod for pod, _ in saved.values()])

    def _current_wants(self) -> list[Want]:
        ledger, gangs = self._ledger, self._ledger.gangs
        wants = [want for uid, want in self._wants.items() if uid in self._short_of_room]
        wants = [want for want in wants if not ((gang := want.members[0].pod.gang) and gangs.size(gang))]
        for gang, each in self._gangs.gangs.items():
            if not each.for_quota:
                wants.append(self._want(gang, each.members, each.needed, each.priority, each.created))
        for key in [key for key in self._wants if not isinstance(key, str) and key not in gangs.states]:
            del self._wants[key]
        # One with a hold or a claim has its room.
        return [want for want in wants if not any(m.pod.uid in ledger.reservations for m in want.members)]

    def _awaits_heir(self, wants: list[Want]) -> bool:
        return bool(self._ledger.saved.pods.keys() - {member.pod.uid for want in wants for member in want.members})

    def _without_leavers(self, now: float) -> Snapshot:
        """The cluster once the pods that end within their grace period have gone from the nodes."""
        snapshot = self._ledger.snapshot()
        for pod in self._ledger.bound.values():
            if pod.ends_at is not None and now <= pod.ends_at and pod.grants:
                snapshot.vacate(pod.node, [pod])
        return snapshot

    def _as_saved(self, place: Placed) -> tuple[PodInfo, Allocation]:
        pod, node, assignment = place
        request = pod.demand.request
        assert request is not None
        record = self._ledger.nodes[node].allocation(pod.uid, request, assignment)
        grants = held_per_card((each.phase, record.containers[each.name]) for each in request.containers)
        return replace(pod, node=node, grants=grants), record

    def _have_tried_again(self, saved: list[PodInfo]) -> None:
        """Wakes a single pod to hear of its room, and whenever kube-scheduler may no longer pass it on that node."""
        judged_by: dict[str, object] = {}
        for pod in (pod for pod in saved if pod.uid in self._wants):
            info, has_room = self._ledger.nodes[pod.node].info, self._ledger.snapshot().has_host_room
            judged_by[pod.uid] = pod.node, info.labels, info.taints, has_room(pod.demand, pod.node)
        for uid in judged_by.keys() | self._judged_by.keys():
            if judged_by.get(uid) != self._judged_by.get(uid) and uid in self._waiting.waiters:
                self._waiting.retry_in(self._waiting.waiters[uid].pod, 0)
        self._judged_by = judged_by

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._announce())
            while True:
                started = time.monotonic()
                self.step(time.time())
                # Resting in proportion keeps a large cluster from taking the CPU.
                await asyncio.sleep(min(max(_STEP_SECONDS, 20 * (time.monotonic() - started)), _RETRY_SECONDS))

    async def _announce(self) -> None:
        """Keeps the conditions as the leader has decided. Other replicas' previews and `explain` go by them."""
        saved, sent = self._ledger.saved, dict[str, tuple[str | None, float]]()
        while True:
            await asyncio.sleep(_STEP_SECONDS)
            sent = {uid: each for uid, each in sent.items() if time.monotonic() - each[1] < _RETRY_SECONDS}
            for uid in saved.announced.keys() | saved.pods.keys():
                message, said = self._messages.get(uid), saved.announced.get(uid)
                pod = said or saved.pods.get(uid)
                is_due = message != (said and said.message) and (uid not in sent or sent[uid][0] != message)
                # A write would void the Binding of a pod that has just been given its cards.
                is_free = uid not in self._ledger.reservations and (message is None) == (uid not in saved.pods)
                if pod and is_due and is_free and self._term() is not None:
                    sent[uid] = message, time.monotonic()
                    await self._write(pod.namespace, pod.name, uid, message)

    async def _write(self, namespace: str, name: str, uid: str, message: str | None) -> None:
        fields = {"reason": "WaitedLongest", "message": message} if message else None
        try:
            await set_condition(self._kube, namespace, name, uid, names.ROOM_SAVED, fields)
        except KubeError as error:
            log.warning("could not say on %s/%s whether room is saved for it: %s", namespace, name, error)

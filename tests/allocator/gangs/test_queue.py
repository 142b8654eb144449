"""The gangs' decisions, with the test in the place of kube-scheduler and of the watch."""

import asyncio
import random
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from allocator.binding.binder import BindRefused
from allocator.gangs import attempt as attempts
from allocator.gangs import queue as queues
from allocator.gangs.needs import count_succeeded
from allocator.gangs.queue import GangQueue
from allocator.gangs.reasons import Cause
from allocator.gangs.unplaced import UnplacedGangs
from allocator.query.gangs import preview_gang
from allocator.scheduling.placer import Placer
from allocator.state.info import REQUIRED
from allocator.state.reservation import Stage
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, GangTie, Grant, gang_tie_of
from gpuslice.core.errors import GpusliceError
from gpuslice.kube.errors import Refused
from tests.builders import MEMORY, ledger_of, node, pod, tenant

TRIED = {"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


def member(gang, index, size, limits=10, **spec):
    annotations = {names.GANG: gang, names.GANG_SIZE: str(size)}
    return pod(f"{gang}-{index}", limits, annotations=annotations, labels={"job": gang}, **spec)


def members(gang, size, limits=10, **spec):
    return [member(gang, index, size, limits, **spec) for index in range(size)]


def with_record(unbound, allocation):
    annotations = {**unbound["metadata"]["annotations"], names.ALLOCATION: allocation.encode()}
    metadata = {**unbound["metadata"], "annotations": annotations}
    return {**unbound, "metadata": metadata, "spec": {**unbound["spec"], "nodeName": allocation.node}}


class Bench:
    """It is the binder too. The Bindings of the pods named in `refused` fail, though not their trials."""

    def __init__(self, *objects):
        self.ledger, self.unplaced = ledger_of(*objects), UnplacedGangs()
        self.pods, self.refused, self.outranked = {}, set(), False
        self.queue = GangQueue(
            self.ledger,
            Placer(self.ledger),
            self,
            self.unplaced,
            is_awaited=lambda _: False,
            is_outranked=lambda _: self.outranked,
            on_start=lambda *_: None,
            on_abort=lambda *_: None,
        )
        self.queue.begin("first")

    def create(self, *pods):
        for each in pods:
            self.pods[each["metadata"]["uid"]] = each
            self.ledger.observe_pod(each)

    def delete(self, name):
        self.pods.pop(f"uid-{name}", None)
        self.ledger.forget_pod(f"uid-{name}")

    def entry(self, gang):
        return next(entry for entry in self.queue.entries.values() if entry.gang.name == gang)

    def decide(self, gang):
        self.queue.decide(entry := self.entry(gang))
        return entry

    async def rehearse(self, _booking):
        await asyncio.sleep(0)

    async def bind(self, asked, booking, _term, tie, pace):
        self.ledger.start_binding(booking)
        async with pace:
            await asyncio.sleep(0)
        if booking.pod.name in self.refused:
            self.ledger.release(booking.pod.uid)
            raise Refused(403, "denied")
        self.create(with_record(asked, replace(booking.allocation, gang=tie)))

    async def schedule(self, attempt, uid, nodes=None):
        (chosen,) = await attempt.filter(self.pods[uid], nodes or sorted(self.ledger.rooms), False)
        await attempt.bind(uid, chosen)

    async def place(self, gang):
        attempt = self.entry(gang).attempt or self.decide(gang).attempt
        calls = [self.schedule(attempt, uid) for uid in attempt.unbound]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            assert outcome is None or isinstance(outcome, GpusliceError)

    def bound(self):
        return Counter(each.gang.name for each in self.ledger.bound.values() if each.gang)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now, time=lambda: 0.0)
    for module in (attempts, queues):
        monkeypatch.setattr(module, "time", clock)
    return clock


async def test_no_binding_is_sent_until_every_member_is_in_bind():
    bench = Bench(node("n", 10, 10, 10))
    bench.create(*members("a", 3))
    attempt = bench.decide("a").attempt
    first = [asyncio.create_task(bench.schedule(attempt, f"uid-a-{index}")) for index in range(2)]
    for _ in range(20):
        await asyncio.sleep(0)
    assert not bench.bound() and not any(task.done() for task in first)
    await asyncio.gather(*first, bench.schedule(attempt, "uid-a-2"))
    assert bench.bound() == {"a": 3} and not bench.ledger.reservations


@pytest.mark.parametrize("mishap", ["deleted", "late", "unled", "outsider", "quota"])
async def test_a_mishap_in_the_meeting_binds_none_and_frees_all(mishap):
    bench = Bench(node("n", 10, 10))
    bench.create(*members("a", 2))
    attempt = bench.decide("a").attempt
    calls = [asyncio.create_task(bench.schedule(attempt, "uid-a-0"))]
    await asyncio.sleep(0)
    now = time.monotonic()
    if mishap == "deleted":
        bench.delete("a-1")
    elif mishap == "late":
        now += attempts.IDLE_SECONDS + 1
    elif mishap == "unled":
        bench.queue.pause()
    else:
        if mishap == "outsider":
            bench.create(tenant("outsider", "n-0", 5))
        else:
            metadata = {"uid": "q", "name": "q", "namespace": "default"}
            bench.ledger.observe_quota({"metadata": metadata, "spec": {"hard": {f"limits.{MEMORY}": "15"}}})
        calls.append(bench.schedule(attempt, "uid-a-1"))
    attempt.check(now, 0, 30)
    assert {type(each) for each in await asyncio.gather(*calls, return_exceptions=True)} == {BindRefused}
    assert not bench.bound() and not bench.ledger.reservations


async def test_a_member_that_outwaits_one_bind_keeps_its_place(monkeypatch):
    bench = Bench(node("n", 10, 10))
    bench.create(*members("a", 2))
    attempt = bench.decide("a").attempt
    with monkeypatch.context() as patch, pytest.raises(BindRefused, match="still gathering"):
        patch.setattr(attempts, "MEETING_SECONDS", 0.05)
        await bench.schedule(attempt, "uid-a-0")
    assert len(bench.ledger.reservations) == 2
    await bench.place("a")
    assert bench.bound() == {"a": 2}


async def test_a_member_takes_the_place_of_another_where_kube_scheduler_rules_out_its_own():
    bench = Bench(node("x", 10), node("y", 10))
    bench.create(*members("a", 2))
    attempt = bench.decide("a").attempt
    swapped = {uid: "y" if each.pod.node == "x" else "x" for uid, each in bench.ledger.reservations.items()}
    await asyncio.gather(*(bench.schedule(attempt, uid, [where]) for uid, where in swapped.items()))
    assert {uid: each.node for uid, each in bench.ledger.bound.items()} == swapped


def test_freed_room_goes_to_the_highest_priority_and_then_the_oldest_whoever_asks_first():
    bench = Bench(node("n", 10, 10, 10, 10))
    for gang, priority, minute in (("new", 0, 3), ("old", 0, 1), ("urgent", 5, 4)):
        for each in members(gang, 2, priority=priority):
            each["metadata"]["creationTimestamp"] = f"2026-01-01T00:0{minute}:00Z"
            bench.create(each)
    assert bench.decide("new").wait.cause is Cause.ROOM
    assert {each.pod.gang.name for each in bench.ledger.reservations.values()} == {"urgent", "old"}
    assert [gang.name for gang in bench.unplaced.gangs] == ["new"]


def test_a_gang_lets_a_single_pod_of_higher_priority_go_first_but_only_once():
    bench = Bench(node("n", 10, 10))
    bench.create(*members("a", 2))
    bench.outranked = True
    assert bench.decide("a").attempt is None
    assert bench.decide("a").attempt


def test_gated_and_terminating_members_are_missing():
    bench = Bench(node("n", 10, 10, 10))
    leaving = member("a", 2, 3)
    leaving["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    bench.create(member("a", 0, 3), member("a", 1, 3, schedulingGates=[{"name": "queue"}]), leaving)
    assert bench.decide("a").wait.headline.endswith("gang 'a' is missing 2 of its 3 members (1 gated)")


def test_no_room_is_made_for_a_gang_whose_member_kube_scheduler_refuses_unless_it_lacks_cpu():
    for cpu, is_helped in ((1, False), (60, True)):
        busy = tenant("t", "n-0", 10)
        busy["spec"]["containers"][0]["resources"]["limits"]["cpu"] = 10
        bench = Bench(node("n", 10, 10), busy)
        bench.create(member("a", 0, 2), {**member("a", 1, 2, {MEMORY: 10, "cpu": cpu}), "status": TRIED})
        assert bench.decide("a").wait.cause is Cause.ROOM
        assert bool(bench.unplaced.gangs) is is_helped


def test_a_gang_that_keeps_failing_backs_off_and_is_no_longer_helped(clock):
    bench = Bench(node("n", 10, 10))
    bench.create(*members("a", 2))
    for longest in (1, 2, 4):
        bench.decide("a").attempt.abort("it failed")
        assert longest / 2 <= bench.entry("a").retry_at - clock.now <= longest
        assert bench.decide("a").wait.cause is Cause.REFUSED and not bench.ledger.reservations
        clock.now += longest
    bench.create(tenant("t", "n-0", 10))
    assert bench.decide("a").wait.cause is Cause.ROOM and not bench.unplaced.gangs


def test_one_member_to_a_node_by_topology_spread_waits_for_a_free_node():
    spread = {"maxSkew": 1, "topologyKey": "host", "whenUnsatisfiable": "DoNotSchedule"}
    spread["labelSelector"] = {"matchLabels": {"job": "a"}}
    nodes = [node(name, 10, 10, labels={"host": name}) for name in "xyz"]
    bench = Bench(*nodes, tenant("t", ["z-0", "z-1"], 10))
    bench.create(*members("a", 3, topologySpreadConstraints=[spread]))
    assert "2 of its 3 waiting members would fit" in bench.decide("a").wait.detail
    bench.delete("t")
    assert bench.decide("a").attempt
    assert sorted(each.pod.node for each in bench.ledger.reservations.values()) == ["x", "y", "z"]


def test_a_quota_on_the_charge_covers_the_members_together():
    bench = Bench(node("n", 10, 10))
    hard, metadata = {f"requests.{names.TOTAL_MEMORY}": "15Mi"}, {"uid": "q", "name": "q", "namespace": "default"}
    bench.ledger.observe_quota({"metadata": metadata, "spec": {"hard": hard}, "status": {"hard": hard}})
    bench.create(*members("a", 2, {MEMORY: 10, names.TOTAL_MEMORY: "10Mi"}))
    wait = bench.decide("a").wait
    assert wait.cause is Cause.QUOTA and "the gang needs 20" in wait.detail


async def test_a_member_whose_binding_fails_keeps_its_room_until_the_deadline(clock):
    bench = Bench(node("n", 10, 10, 10))
    bench.create(*members("a", 3))
    bench.refused = {"a-1"}
    await bench.place("a")
    entry = bench.entry("a")
    assert bench.bound() == {"a": 2} and list(bench.ledger.reservations) == ["uid-a-1"]
    clock.now += 31
    entry.attempt.check(clock.now, clock.now, 30)
    assert entry.owed == {"uid-a-1"} and entry.evict_at <= clock.now and not bench.ledger.reservations


async def test_replacements_go_together_or_alone_and_a_gang_that_is_all_gone_forms_anew(clock):
    bench = Bench(node("n", 10, 10, 10))
    bench.create(*members("a", 3))
    await bench.place("a")
    bench.delete("a-0")
    bench.create(member("a", 3, 3))
    assert bench.decide("a").wait.cause is Cause.TURN
    clock.now += 2
    assert bench.decide("a").wait is None
    bench.delete("a-1")
    bench.create(member("a", 4, 3))
    clock.now += 2
    attempt = bench.decide("a").attempt
    assert attempt.unbound.keys() == {"uid-a-3", "uid-a-4"} and not attempt.founds
    attempt.abort("to go on")
    bench.delete("a-2")
    assert "is missing 1 of its 3" in bench.decide("a").wait.headline


def test_only_succeeded_members_of_this_run_count():
    def finished(index, phase, owner, attempt):
        made = member("a", index, 4)
        made["metadata"]["ownerReferences"] = [{"controller": True, "uid": owner}]
        record = Allocation(made["metadata"]["uid"], "n", {}, GangTie(attempt))
        return {**with_record(made, record), "status": {"phase": phase}}

    bench, waiting = Bench(node("n", 10)), member("a", 9, 4)
    waiting["metadata"]["ownerReferences"] = [{"controller": True, "uid": "job"}]
    bench.create(waiting)
    pods = [("Succeeded", "job", "2"), ("Failed", "job", "2"), ("Succeeded", "sibling", "2"), ("Succeeded", "old", "1")]
    assert count_succeeded(bench.entry("a").state, [finished(n, *each) for n, each in enumerate(pods)], 4) == 2


def test_a_copied_record_ties_no_pod():
    record = Allocation("uid-a-0", "n", {"c0": (Grant("n-0", 10),)}, GangTie("x", ("uid-a-1",)))
    assert gang_tie_of(with_record(member("a", 0, 2), record)) == record.gang
    assert gang_tie_of(with_record(member("a", 2, 2), record)) is None


@pytest.mark.parametrize("seed", range(40))
async def test_a_new_leader_takes_a_gang_for_partial_exactly_when_it_never_was_whole(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 12)
    bench = Bench(node("n", *[10] * 16))
    bench.create(*(member("a", index, size) for index in range(size + rng.randint(0, 2))))
    chosen = [each.pod.name for each in bench.decide("a").attempt.unbound.values()]
    bench.refused = set(rng.sample(chosen, rng.choice([0, rng.randint(1, size - 1)])))
    await bench.place("a")
    if not bench.refused:
        for name in rng.sample(chosen, rng.randint(0, size - 1)):
            bench.delete(name)
            bench.create(*[member("a", f"{name}-again", size)] * rng.randint(0, 1))
    successor = Bench(node("n", *[10] * 16))
    successor.create(*rng.sample(list(bench.pods.values()), len(bench.pods)))
    successor.queue.begin("second")
    assert bool(successor.entry("a").owed) == bool(bench.refused)
    assert len(successor.ledger.reservations) == len(bench.refused)
    if bench.refused:
        await successor.place("a")
        assert successor.bound() == {"a": size} and not successor.entry("a").owed


@pytest.mark.parametrize("seed", range(20))
async def test_interleaved_gangs_all_run_whole_in_the_end(seed, clock):
    rng = random.Random(seed)
    bench = Bench(node("x", 10, 10), node("y", 10, 10))
    sizes = {gang: rng.randint(2, 4) for gang in "abcde"}
    coming = [member(gang, n, size, rng.randint(3, 10)) for gang, size in sizes.items() for n in range(size)]
    rng.shuffle(coming)
    ran = set()
    for _ in range(300):
        clock.now += 60
        bench.create(*(coming.pop() for _ in range(min(len(coming), rng.randint(0, 3)))))
        for entry in list(bench.queue.entries.values()):
            if bench.queue.is_due(entry, clock.now):
                bench.queue.decide(entry)
        for entry in [entry for entry in bench.queue.entries.values() if entry.attempt]:
            if rng.random() < 0.3:
                entry.attempt.abort("by chance")
            else:
                await bench.place(entry.gang.name)
        assert not bench.ledger.reservations and all(sizes[gang] == count for gang, count in bench.bound().items())
        assert all(card.free_mib >= 0 for room in bench.ledger.rooms.values() for card in room.cards)
        for gang in [gang for gang in bench.bound() if rng.random() < 0.3]:
            ran.add(gang)
            for index in range(sizes[gang]):
                bench.delete(f"{gang}-{index}")
    assert ran == sizes.keys()


async def test_a_gang_stays_partial_while_one_binding_is_in_doubt_and_is_looked_at_again(clock):
    bench = Bench(node("n", 10, 10, 10))
    bench.create(*members("a", 3))
    bench.refused = {"a-1", "a-2"}
    await bench.place("a")
    entry = bench.entry("a")
    bench.ledger.start_binding(bench.ledger.reservations["uid-a-2"])
    entry.attempt.abort("by chance")
    bench.refused = set()
    await bench.place("a")
    assert bench.decide("a").owed == {"uid-a-2"}
    bench.ledger.release("uid-a-2")
    assert bench.queue.is_due(entry, clock.now + 1)
    await bench.place("a")
    assert bench.bound() == {"a": 3} and not entry.owed


@pytest.mark.parametrize(("succeeded", "counted"), [(2, 2), (3, 0), (5, 2)])
def test_bare_pods_of_a_run_that_is_over_do_not_count_for_the_next(succeeded, counted):
    bench = Bench(node("n", 10))
    bench.create(member("a", 9, 3))
    done = [{**member("a", index, 3), "status": {"phase": "Succeeded"}} for index in range(succeeded)]
    assert count_succeeded(bench.entry("a").state, done, 3) == counted


async def test_a_claim_is_never_bound_in_place_of_a_booking():
    bench = Bench(node("n", 10, 10))
    bench.create(*members("a", 2))
    attempt = bench.decide("a").attempt
    info = attempt.unbound["uid-a-1"].pod
    bench.ledger.release(info.uid)
    bench.ledger.reserve(info, "n", ((0,),), Stage.CLAIMED, 0)
    assert await attempt.filter(bench.pods[info.uid], ["n"], False) == []
    attempt.check(time.monotonic(), time.monotonic(), 30)
    assert "lost its room" in attempt.failure


def test_gangs_that_keep_failing_hold_up_the_second_try_of_another_only_for_a_while(clock):
    bench = Bench(node("n", 10, 10, 10, 10))
    for gang in "ab":
        bench.create(*members(gang, 2))
        bench.decide(gang).attempt.abort("it failed")
    clock.now += 1
    assert bench.decide("a").attempt and not bench.decide("b").attempt
    clock.now += attempts.QUEUED_SECONDS
    assert bench.decide("b").attempt


@pytest.mark.parametrize("odd", ["unlike", "affinity"])
def test_a_gang_that_would_take_too_long_to_plan_is_told_so(odd, monkeypatch):
    monkeypatch.setattr("allocator.gangs.members._MOST_WORK", 100)
    bench = Bench(node("n", *[100] * 24))
    terms = [{"matchExpressions": [{"key": f"k{n}", "operator": "DoesNotExist"}]} for n in range(20)]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    bench.create(*members("plain", 12))
    for index in range(12):
        oddity = {"limits": 1 + index} if odd == "unlike" else {"affinity": affinity}
        bench.create(member("a", index, 12, **oddity))
    assert "make its members more alike" in bench.decide("a").wait.headline
    previewed = preview_gang(bench.ledger, Placer(bench.ledger), bench.entry("a").gang, 12)
    assert not previewed.fits and "make its members more alike" in previewed.shortfall
    assert bench.decide("plain").attempt and not bench.unplaced.gangs


def test_unlike_members_with_many_containers_are_too_much_even_for_one_node():
    bench, annotations = Bench(node("n", 10**5)), {names.GANG: "a", names.GANG_SIZE: "30"}
    bench.create(*(pod(f"a-{index}", *[1 + index] * 16, annotations=annotations) for index in range(30)))
    assert "make its members more alike" in bench.decide("a").wait.headline


def test_a_gang_that_breaks_the_planner_harms_only_itself(monkeypatch):
    bench = Bench(node("n", 10, 10))
    bench.create(*members("a", 2))
    with monkeypatch.context() as patch:
        patch.setattr("allocator.gangs.members.rules_among", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in bench.decide("a").wait.headline
    assert bench.decide("a").attempt

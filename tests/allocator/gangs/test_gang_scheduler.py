"""What the gangs' scheduler does when a nudge fails, a member must wait after all, or it no longer leads."""

import asyncio
from types import SimpleNamespace

import pytest

from allocator.binding.binder import BindRefused
from allocator.binding.fencing import NudgeRefused
from allocator.gangs import calls
from allocator.gangs import scheduler as schedulers
from allocator.scheduling.placer import Placer
from allocator.scheduling.unschedulable import UnschedulablePods
from allocator.state.reservation import Stage
from gpuslice.kube.errors import Unavailable
from tests.allocator.gangs.test_queue import member, members
from tests.builders import info_of, ledger_of, node, tenant


class Bench:
    def __init__(self, monkeypatch, *objects):
        self.ledger = ledger = ledger_of(*objects)
        self.leadership, placer = SimpleNamespace(term="term"), Placer(ledger)
        singles, binder = UnschedulablePods(None, ledger, placer), SimpleNamespace(on_voided=[])
        self.gangs = schedulers.GangScheduler(None, ledger, placer, self.leadership, binder, singles)
        self.errors, self.woken, self.events = [], [], []
        self.now = 1000.0
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: 0.0)
        for module in ("scheduler", "queue", "attempt"):
            monkeypatch.setattr(f"allocator.gangs.{module}.time", clock)
        for name in ("_TICK_SECONDS", "_STANDBY_SECONDS", "_MOST_LINGER_SECONDS"):
            monkeypatch.setattr(schedulers, name, 0)
        monkeypatch.setattr(calls, "nudge", self.nudge)
        monkeypatch.setattr(calls, "record_event", self.record_event)

    async def nudge(self, _kube, _namespace, name):
        if self.errors:
            raise self.errors.pop()
        self.woken.append(name)

    async def record_event(self, _kube, _subject, reason, *_, **__):
        self.events.append(reason)

    async def refuse(self, pods):
        for each in pods:
            self.ledger.observe_pod(each)
        for each in pods:
            assert not (await self.gangs.filter(each, ["n"], "term", lambda *_: False)).feasible

    async def elapse(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for _ in range(20):
                await asyncio.sleep(0)


@pytest.fixture
async def bench(monkeypatch):
    bench = Bench(monkeypatch, node("n", 10, 10), tenant("t", "n-0", 10))
    running = asyncio.create_task(bench.gangs.run())
    await bench.elapse(1)
    yield bench
    assert not running.done()
    running.cancel()


@pytest.mark.parametrize(("error", "woken"), [(Unavailable("down"), {"a-0", "a-1"}), (NudgeRefused("no"), set())])
async def test_a_gang_whose_nudges_failed_is_tried_again_unless_they_are_refused(bench, error, woken):
    await bench.refuse(members("a", 2))
    bench.errors = [error] * 2
    bench.ledger.forget_pod("uid-t")
    await bench.elapse(45)
    assert set(bench.woken) == woken


async def test_a_member_that_may_now_go_alone_is_woken_although_the_first_nudge_fails(bench):
    await bench.refuse([member("a", 0, 2)])
    bench.errors = [Unavailable("down")]
    for name in "pq":
        launcher = member("a", name, 2, {}, nodeName="n")
        bench.ledger.observe_pod(launcher)
    await bench.elapse(10)
    assert bench.woken == ["a-0"]


async def test_a_replica_that_no_longer_leads_gives_up_its_attempt_and_writes_nothing(bench):
    await bench.refuse(members("a", 2))
    bench.ledger.forget_pod("uid-t")
    await bench.elapse(1)
    assert len(bench.ledger.reservations) == 2
    bench.leadership.term = None
    await bench.elapse(1)
    assert not bench.ledger.reservations and not bench.events


@pytest.mark.parametrize("call", ["filter", "bind"])
async def test_a_member_that_can_no_longer_go_alone_gives_up_its_hold(bench, call):
    alone = member("a", 0, 2)
    bench.ledger.observe_pod(alone)
    bench.ledger.reserve(info_of(alone, bench.ledger), "n", ((1,),), Stage.HELD, bench.now + 600)
    if call == "filter":
        await bench.refuse([alone])
    else:
        with pytest.raises(BindRefused):
            await bench.gangs.bind("uid-a-0", "n", "term")
    assert not bench.ledger.reservations

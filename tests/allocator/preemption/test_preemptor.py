"""Claims, evictions and kube-scheduler's proposals, where gangs take part."""

import asyncio
import math
import time

import pytest

from allocator.gangs.needs import need_of
from allocator.preemption.budgets import Budget
from allocator.preemption.victims import STUCK_SECONDS
from allocator.state.reservation import Stage
from gpuslice.kube.errors import Throttled, Unavailable
from tests.allocator.preemption.bench import Bench, gang, in_gang, plain, waiting_gang
from tests.builders import MEMORY, info_of, node, pod, tenant

BOTH = ["urgent-0", "urgent-1"]
URGENT = pod("urgent", 10, priority=100)


def full(**settings):
    return Bench(node("a", 10), node("b", 10), tenant("x", "a-0", 10), tenant("y", "b-0", 10), **settings)


def training(*more, launcher=0, **settings):
    members = tenant("w0", "a-0", 10), tenant("w1", "b-0", 10), plain("launcher", "b", priority=launcher)
    return Bench(node("a", 10), node("b", 10), *gang("train", *members), *more, **settings)


@pytest.fixture
def later(monkeypatch):
    """Moves the monotonic clock on."""
    real, passed = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(passed))
    return passed.append


def test_a_gang_claims_room_for_all_until_its_victims_have_gone(later):
    bench = full()
    bench.present(waiting_gang(10, 10))
    assert (bench.evicted, bench.claimed) == (["x", "y"], BOTH)
    bench.ledger.forget_pod("uid-x")
    later(10 * STUCK_SECONDS)
    bench.preemptor.keep_claims()
    bench.ledger.release_unsent(time.monotonic())
    assert bench.claimed == BOTH


@pytest.mark.parametrize(
    ("settings", "more"), [({"preemption": False}, {}), ({}, {"may_preempt": False}), ({}, {"for_quota": True})]
)
def test_a_gang_that_may_not_preempt_does_not(settings, more):
    bench = full(**settings)
    bench.present(waiting_gang(10, 10), **more)
    assert (bench.evicted, bench.claimed) == ([], [])


def test_a_gang_evicts_only_where_kube_scheduler_has_passed_or_proposed_each_member(later):
    bench, pods = full(), waiting_gang(10, 10)
    offered = {"uid-urgent-0": frozenset("ab")}
    assert not bench.present(pods, offered=offered)
    offered = {"uid-urgent-0": frozenset("a")}
    assert bench.propose(pods[1], a=["x"]) == []
    assert bench.present(pods, offered=offered) and bench.evicted == []
    assert bench.propose(pods[1], b=["y"]) == []
    later(5)
    assert bench.present(pods, offered=offered) and bench.evicted == ["x", "y"]


@pytest.mark.parametrize(("seconds", "evicted"), [(1, ["x", "y"]), (3600, [])])
def test_a_proposal_for_a_member_that_the_watch_has_yet_to_show_is_kept(monkeypatch, later, seconds, evicted):
    monkeypatch.setattr("allocator.preemption.proposals._WATCH_SECONDS", 0)
    bench, pods = full(), waiting_gang(10, 10)
    for each in pods:
        assert bench.propose(each, a=["x"], b=["y"]) == []
    later(seconds)
    assert not asyncio.run(bench.preemptor.step())
    bench.present(pods, offered={})
    assert bench.evicted == evicted


def test_a_restarted_gangs_first_member_does_not_evict_alone_while_the_ledger_has_the_old_ones():
    old = gang("job", tenant("old-0", "a-0", 10, priority=100), tenant("old-1", "b-0", 10, priority=100))
    bench = Bench(node("a", 10), node("b", 10), node("c", 10), tenant("x", "c-0", 10), *old)
    [new] = in_gang("job", 2, pod("new-0", 10, priority=100))

    def watch():
        bench.ledger.forget_pod("uid-old-0")
        bench.ledger.forget_pod("uid-old-1")
        bench.ledger.observe_pod(new)

    assert bench.propose(new, watch, c=["x"]) == []


def test_a_gang_whose_bindings_the_watch_has_yet_to_show_is_evicted_once_it_has():
    bench = Bench(node("a", 10), node("b", 10))
    for each, name in zip(gang("train", pod("w0", 10), pod("w1", 10)), "ab", strict=True):
        bench.ledger.observe_pod(each)
        bench.ledger.reserve(info_of(each, bench.ledger), name, ((0,),), Stage.BINDING, math.inf)

    def watch():
        for each in gang("train", tenant("w0", "a-0", 10), tenant("w1", "b-0", 10)):
            bench.objects[each["metadata"]["uid"]] = each
            bench.ledger.observe_pod(each)

    assert bench.propose(pod("p", {}, priority=100), watch, a=["w0"]) == ["a"]
    assert sorted(bench.evicted) == ["w0", "w1"]


def test_a_gang_that_breaks_the_search_harms_only_itself(monkeypatch):
    bench = full()
    with monkeypatch.context() as patch:
        patch.setattr("allocator.preemption.search.hardest_first", lambda _: 1 / 0)
        assert bench.present(waiting_gang(10, 10)) and bench.evicted == []
    assert bench.alone(URGENT) and bench.claimed == ["urgent"]


def test_one_dry_run_that_fails_stops_every_eviction():
    bench = full()
    bench.guarded = {"y"}
    bench.present(waiting_gang(10, 10))
    assert (bench.evicted, bench.claimed, bench.told) == ([], [], [("blocked", "urgent-0")])


@pytest.mark.parametrize(("allowed", "evicted"), [(1, []), (2, ["p", "q"])])
def test_a_budget_counts_victims_with_no_gpu_together(allowed, evicted):
    bench = Bench(node("a", 10, 10), *(plain(name, "a", 30, labels={"app": "web"}) for name in "pq"))
    bench.limits = [Budget("default", {"matchLabels": {"app": "web"}}, allowed)]
    bench.present(waiting_gang(*[{MEMORY: 10, "cpu": 30}] * 2))
    assert sorted(bench.evicted) == evicted


def test_room_that_a_failed_attempt_gives_up_is_claimed_again_at_once():
    async def abort():
        running = asyncio.create_task(bench.preemptor.run())
        for _ in range(2):
            await asyncio.sleep(0)
        for name in BOTH:
            bench.ledger.release(f"uid-{name}")
        await asyncio.sleep(0)
        running.cancel()

    bench = full()
    bench.present(waiting_gang(10, 10))
    asyncio.run(abort())
    assert bench.claimed == BOTH


def test_a_member_does_not_preempt_for_itself_unless_its_gang_runs_without_it():
    bench, (first, _) = full(), waiting_gang(10, 10)
    bench.ledger.observe_pod(first)
    assert not bench.alone(first) and bench.propose(first, a=["x"]) == []
    (launcher,) = in_gang("urgent", 2, pod("launcher", {}, priority=100))
    assert bench.propose(launcher, a=["x"]) == []
    for each in gang("urgent", plain("p", "a"), plain("q", "a")):
        bench.ledger.observe_pod(each)
    assert bench.alone(first) and len(bench.evicted) == 1


def test_claims_lapse_together_when_a_member_goes():
    bench = full()
    bench.present(waiting_gang(10, 10))
    bench.ledger.forget_pod("uid-urgent-1")
    bench.preemptor.keep_claims()
    assert bench.claimed == []


def test_claims_lapse_together_when_a_stronger_pod_takes_one():
    bench = full()
    bench.present(waiting_gang(10, 10))
    bench.alone(pod("stronger", 10, priority=200))
    bench.preemptor.keep_claims()
    assert (bench.evicted, bench.claimed) == (["x", "y"], ["stronger"])


def test_a_gang_whose_attempts_keep_failing_loses_its_claims_and_pauses_ever_longer(later):
    bench, pods = full(), waiting_gang(10, 10)
    for rounds, pause in enumerate((120, 480), 1):
        bench.present(pods)
        assert len(bench.evicted) == 2 * rounds
        for uid in ("uid-x", "uid-y", "uid-urgent-0", "uid-urgent-1"):
            bench.ledger.release(uid) if "urgent" in uid else bench.ledger.forget_pod(uid)
        bench.preemptor.keep_claims()
        assert bench.claimed == BOTH
        later(STUCK_SECONDS)
        bench.preemptor.keep_claims()
        assert bench.claimed == []
        for uid in ("uid-x", "uid-y"):
            bench.ledger.observe_pod(bench.objects[uid])
        later(pause - 5)
        assert not bench.present(pods) and bench.told.count(("unused", "urgent-0")) == rounds
        later(5)


def test_a_gang_that_is_broken_is_finished_once_the_refusal_ends():
    bench = training()
    bench.refusing = {"w1"}
    bench.alone(URGENT)
    bench.sweep()
    assert (bench.evicted, bench.marked, bench.claimed) == (["w0", "launcher"], ["w1"], ["urgent"])
    assert ("left_behind", "w1") in bench.told
    bench.refusing = set()
    bench.leadership.term = None
    bench.sweep(20)
    assert bench.marked == ["w1"]
    bench.leadership.term = "next"
    bench.sweep(20)
    assert (bench.evicted[2:], bench.marked) == (["w1"], [])


def test_a_replacement_does_not_join_members_that_are_about_to_go_unless_they_cannot():
    bench = training()
    bench.refusing = {"w1", "launcher"}
    bench.alone(URGENT)
    bench.ledger.observe_pod(*in_gang("train", 3, pod("new", 10)))
    state = bench.ledger.gangs.of("uid-new")
    bench.sweep()
    assert need_of(state, 3).missing == 2
    bench.sweep(31)
    assert need_of(state, 3).missing == 0


def test_a_gang_that_replacements_have_made_whole_is_not_broken_again():
    bench = training()
    bench.refusing = {"w1", "launcher"}
    bench.alone(URGENT)
    bench.sweep()
    bench.sweep(31)
    bench.refusing = set()
    bench.ledger.observe_pod(*in_gang("train", 3, plain("new", "a")))
    bench.sweep(60)
    assert (bench.evicted, bench.marked) == (["w0"], [])


def test_a_broken_gang_stays_marked_when_a_second_preemptor_is_refused_too():
    bench = training()
    bench.refusing = {"w1", "launcher"}
    bench.alone(URGENT)
    bench.alone(pod("second", 10, priority=100))
    assert bench.marked == ["launcher", "w1"]
    bench.refusing = set()
    bench.sweep()
    assert sorted(bench.evicted) == ["launcher", "w0", "w1"]


def test_a_gang_whose_first_member_stays_is_left_whole():
    bench = training()
    bench.refusing = {"w0"}
    bench.alone(URGENT)
    assert (bench.evicted, bench.marked, bench.claimed) == ([], [], [])


@pytest.mark.parametrize("failing", ["mark", "evict"])
@pytest.mark.parametrize("error", [Throttled(429, "busy"), Unavailable("down")], ids=["throttled", "unanswered"])
def test_marks_stay_after_an_error_only_if_the_first_member_may_have_gone(failing, error):
    async def fail(pod, argument):
        if failing == "evict" or (pod.name == "launcher" and argument):
            raise error
        return await real(pod, argument)

    bench = training()
    real = getattr(bench, failing)
    setattr(bench, failing, fail)
    bench.alone(URGENT)
    assert bool(bench.marked) == (failing == "evict" and isinstance(error, Unavailable))


def test_a_spare_member_that_waits_for_a_volume_does_not_shield_its_gang():
    bench = training(node("c", 1))
    (spare,) = in_gang("train", 3, pod("spare", 1))
    bench.ledger.observe_pod(spare)
    bench.ledger.reserve(info_of(spare, bench.ledger), "c", ((0,),), Stage.HELD, time.monotonic() + 600)
    bench.alone(URGENT)
    assert sorted(bench.evicted) == ["launcher", "w0", "w1"]


def test_marks_of_an_eviction_that_never_began_are_taken_back():
    bench = training()
    bench.objects["uid-w1"]["status"]["conditions"] = [{"type": "gpuslice.io/evicted-after", "message": "uid-w0"}]
    bench.ledger.observe_pod(bench.objects["uid-w1"])
    bench.sweep()
    assert bench.marked == ["w1"]
    bench.sweep(61)
    assert (bench.evicted, bench.marked) == ([], [])


@pytest.mark.parametrize("wanted", [{}, {MEMORY: 10}], ids=["no GPU", "GPU"])
class TestProposals:
    def test_a_member_is_completed_to_its_gang(self, wanted):
        bench = training()
        assert bench.propose(pod("p", wanted, priority=100), b=["launcher"]) == ["b"]
        assert sorted(bench.evicted) == ["launcher", "w0", "w1"]
        assert bench.propose(pod("p", wanted, priority=100), b=["launcher", "w1"]) == ["b"]
        assert len(bench.evicted) == 3

    def test_lone_victims_are_preferred(self, wanted):
        bench = training(node("c", 10), plain("x", "c"), plain("y", "c"))
        assert bench.propose(pod("p", wanted, priority=100), a=["w0"], c=["x", "y"]) == ["c"]
        assert bench.evicted == []

    @pytest.mark.parametrize("cause", ["priority", "budget", "dry run", "setting", "binding", "unbound victim"])
    def test_a_gang_that_cannot_go_whole_is_vetoed(self, wanted, cause):
        bench = training(launcher=100 * (cause == "priority"), preemption=cause != "setting")
        bench.limits = [Budget("default", {}, 2)] * (cause == "budget")
        bench.guarded = {"w1"} if cause == "dry run" else set()
        if cause in ("binding", "unbound victim"):
            (late,) = in_gang("train", 3, pod("late", 1))
            bench.ledger.observe_node(node("c", 10))
            bench.ledger.observe_pod(late)
            bench.ledger.reserve(info_of(late, bench.ledger), "c", ((0,),), Stage.HELD, math.inf)
        proposal = {"c": ["late"]} if cause == "unbound victim" else {"a": ["w0"]}
        assert bench.propose(pod("p", wanted, priority=100), **proposal) == []
        assert bench.evicted == [] and "p" not in bench.claimed and ("gang_stays", "p") in bench.told

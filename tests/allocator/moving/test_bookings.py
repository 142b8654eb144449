"""A plan's room, as the real scheduler and preemptor meet it. Only the reading of pods is replaced."""

import asyncio
import time
from dataclasses import replace
from datetime import timedelta

import pytest

from allocator import metrics
from allocator.moving.checks import Facts, Stop
from allocator.moving.emptying import LINGER_SECONDS, Emptying
from allocator.moving.execution import Execution
from allocator.moving.record import Record
from allocator.scheduling.placer import Placer
from allocator.scheduling.scheduler import Scheduler
from allocator.scheduling.unschedulable import now_fitting
from gpuslice.core import names
from gpuslice.core.allocation import Grant
from gpuslice.core.move_plan import (
    Asker,
    Emptied,
    Goal,
    GoalKind,
    MovePlan,
    MoveProgress,
    PlannedMove,
    PodRef,
    Progress,
    Stage,
)
from gpuslice.core.settings.install import Settings
from tests.allocator.preemption.bench import Bench
from tests.builders import PERCENT, bound, info_of, ledger_of, node, pod, tenant

CARD = 16384
NODES = ["a", "b"]


def owned(made, owner="web"):
    reference = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": owner, "uid": owner, "controller": True}
    made["metadata"]["ownerReferences"] = [reference]
    return made


def new_replica(name, mib=4096, owner="web"):
    return owned(pod(name, mib, annotations={names.POLICY: "spread"}), owner)


def waiter(name="whole", mib=CARD, **more):
    return pod(name, mib, schedulerName=Settings().scheduler_name, **more)


def ref(name):
    return PodRef("default", name, f"uid-{name}")


def move(name="old", card="b-0"):
    return PlannedMove(ref(name), "a", card[0], {"c0": (card,)})


def plan_of(*moves, goal=None):
    return MovePlan.new(Asker.USER, goal or Goal(GoalKind.NODE, "a"), moves or (move(),))


FOR_WHOLE = Goal(GoalKind.POD, "a", ref("whole"))


class Scene(Bench):
    """`old` has 4096 MiB of a-0. Its destination, b-0, has just that free. b-1 has `spare` free."""

    def __init__(self, *more, spare=0):
        cards = node("a", CARD), node("b", CARD, CARD)
        others = tenant("host", "b-0", CARD - 4096, priority=9), tenant("other", "b-1", CARD - spare, priority=9)
        super().__init__(*cards, owned(tenant("old", "a-0", 4096)), *others, *more)
        self.emptying = Emptying(self.ledger)
        parts = self.ledger, self.placer, self.leadership, None, self.waiting, self.preemptor.consider
        self.scheduler = Scheduler(None, *parts, lambda _: None)

    async def facts(self, *_, **__):
        pods = {uid: each for uid, each in self.objects.items() if "containers" in each["spec"]}
        return Facts(pods, self.limits, time.time(), {})

    def take_up(self, plan, progress=None):
        """Returns why the plan is refused, or nothing."""
        record = Record(None, {}, plan, progress)
        self.execution = Execution(record, None, self.ledger, self.placer, self.waiting, self.emptying, lambda: "term")
        self.execution._calls, self.bookings = self, self.execution.bookings
        self.waiting.on_refused.append(lambda each: self.bookings.refused(each.pod.uid, each.nodes))
        asyncio.run(self.execution.book())
        return self.execution.unwanted

    def evict_old(self):
        booking = self.bookings.under_way = self.bookings.open[0]
        booking.awaited = self.execution._check_move(booking, asyncio.run(self.facts()))
        self.ledger.mark_terminating("uid-old", time.time() + 30)
        return booking.awaited

    def end(self, name):
        self.objects.pop(f"uid-{name}", None)
        self.ledger.forget_pod(f"uid-{name}")
        self.execution.forget_pod(f"uid-{name}")

    def place(self, asked, nodes=NODES):
        """The card that filter holds for the pod, or None."""
        self.bookings.before_filter(asked)
        fits = self.scheduler.filter(asked, nodes, "term").feasible
        return self.ledger.reservations[asked["metadata"]["uid"]].pod.grants[0].uuid if fits else None

    def bind(self, asked):
        self.ledger.observe_pod(bound(asked, self.ledger.reservations[asked["metadata"]["uid"]].allocation))

    def cap(self, mib):
        hard = {"limits.nvidia.com/gpumem": str(mib)}
        self.ledger.observe_quota(
            {"metadata": {"uid": "q", "name": "q", "namespace": "default"}, "spec": {"hard": hard}}
        )


def under_way(*more, goal=None, spare=0):
    scene = Scene(*more, spare=spare)
    assert scene.take_up(plan_of(goal=goal)) == ""
    scene.evict_old()
    return scene


def test_a_replacement_takes_its_booked_card_though_it_asks_to_be_spread():
    scene = under_way(spare=8192)
    assert scene.place(new_replica("new")) == "b-0"


@pytest.mark.parametrize("other", [new_replica("x", owner="api"), new_replica("x", 2048), pod("x", 4096)])
def test_a_pod_of_another_owner_or_request_stays_out(other):
    assert under_way().place(other, ["b"]) is None


def test_a_sibling_that_was_waiting_already_stays_out():
    scene = under_way(sibling := new_replica("sibling"))
    assert scene.place(sibling, ["b"]) is None
    assert scene.place(new_replica("new")) == "b-0"


def test_nobody_inherits_a_booking_before_its_pod_is_evicted():
    scene = Scene()
    scene.take_up(plan_of())
    assert scene.place(new_replica("early"), ["b"]) is None


def test_a_booking_outlasts_a_failed_bind_and_a_deleted_replacement():
    scene = under_way(spare=8192)
    assert scene.place(new_replica("new")) == scene.place(new_replica("new")) == "b-0"
    scene.ledger.release("uid-new")
    assert scene.place(pod("thief", 4096)) == "b-1"
    scene.end("new")
    assert scene.place(pod("second-thief", 4096)) == "b-1"
    assert scene.place(new_replica("newer")) == "b-0"


def test_a_booking_takes_its_pods_place_in_a_full_quota():
    scene = Scene(spare=8192)
    scene.cap(full := 4096 + (CARD - 4096) + 8192)
    assert scene.take_up(plan_of()) == ""
    scene.evict_old()
    assert scene.place(new_replica("new")) is None
    assert [use.used for use in scene.ledger.quotas.uses("default")] == [full]
    scene.end("old")
    assert scene.place(pod("thief", 4096)) is None
    assert scene.place(new_replica("new")) == "b-0"
    assert [use.used for use in scene.ledger.quotas.uses("default")] == [full]


def test_the_card_metrics_leave_bookings_and_claims_out():
    scene = Scene(waiter())
    before = list(metrics.card_metrics(scene.ledger))
    assert scene.take_up(plan_of(goal=FOR_WHOLE)) == ""
    assert len(scene.ledger.reservations) == 2
    assert list(metrics.card_metrics(scene.ledger)) == before


def test_the_freed_room_is_kept_for_its_pod_from_a_stronger_one_that_may_not_preempt():
    scene = under_way(whole := waiter(), goal=FOR_WHOLE)
    scene.end("old")
    assert scene.place(whole) is None, "the replacement may yet need that room"
    assert scene.place(new_replica("new")) == "b-0"
    scene.bind(new_replica("new"))
    assert scene.place(waiter("strong", priority=5, preemptionPolicy="Never")) is None
    assert scene.place(whole) == "a-0"


def test_a_stronger_pod_takes_a_booking_with_no_eviction_and_the_replacement_goes_home():
    scene = under_way(whole := waiter(), goal=FOR_WHOLE)
    strong = waiter("strong", 4096, priority=5)
    assert scene.place(strong, ["b"]) is None
    asyncio.run(scene.preemptor.step())
    assert (scene.place(strong, ["b"]), scene.evicted) == ("b-0", [])
    assert scene.place(new_replica("new")) is None
    assert "could not be placed on b" in scene.bookings.setback
    scene.end("old")
    assert scene.place(whole) is None
    assert scene.place(new_replica("new")) == "a-0"


def test_a_preemptor_does_not_count_on_the_booking_of_a_pod_as_strong_as_itself():
    scene = Scene(owned(tenant("vip", "a-0", 4096, priority=5)))
    scene.ledger.forget_pod("uid-old")
    assert scene.take_up(plan_of(move("vip"))) == ""
    assert scene.place(waiter("strong", 4096, priority=5), ["b"]) is None
    asyncio.run(scene.preemptor.step())
    assert (list(scene.ledger.reservations), scene.evicted) == (["after-uid-vip"], [])


@pytest.mark.parametrize("overlaps", [True, False], ids=["as in a Deployment", "as in a StatefulSet"])
def test_a_replacement_that_is_kept_off_its_node_gets_its_old_room_ahead_of_the_waiting_pod(overlaps):
    scene = under_way(whole := waiter(), goal=FOR_WHOLE)
    if not overlaps:
        scene.end("old")
        assert scene.place(whole) is None
    assert scene.place(new_replica("new"), ["a"]) is None
    scene.end("old")
    assert scene.place(whole) is None
    assert scene.place(new_replica("new"), ["a"]) == "a-0"


def test_the_next_leader_books_for_a_pod_that_has_gone_and_knows_its_replacement():
    awaited, plan = under_way(sibling := new_replica("sibling")).bookings.under_way.awaited, plan_of()
    progress = Progress.starting(plan).with_move(0, MoveProgress(Stage.EVICTING, awaited=awaited))
    scene = Scene(sibling)
    del scene.objects["uid-old"]
    scene.ledger.forget_pod("uid-old")
    assert scene.take_up(plan, Progress.decode(progress.encode())) == ""
    assert scene.place(sibling, ["b"]) is None
    assert scene.place(new_replica("new")) == "b-0"


def test_the_next_leader_keeps_the_old_room_until_the_replacement_is_placed():
    awaited, plan = under_way().bookings.under_way.awaited, plan_of()
    progress = Progress.starting(plan).with_move(0, MoveProgress(Stage.EVICTED, awaited=awaited))
    scene = Scene()
    del scene.objects["uid-old"]
    scene.ledger.forget_pod("uid-old")
    assert scene.take_up(plan, Progress.decode(progress.encode())) == ""
    assert scene.place(waiter()) is None
    assert scene.place(new_replica("new")) == "b-0"
    scene.bind(new_replica("new"))
    assert scene.place(waiter()) == "a-0"


def test_the_next_leader_stops_if_a_new_replica_has_the_booking_and_the_eviction_was_never_sent():
    awaited, plan = under_way().bookings.under_way.awaited, plan_of()
    scene = Scene(owned(tenant("added", "b-0", 4096)))
    scene.take_up(plan, Progress.starting(plan).with_move(0, MoveProgress(Stage.EVICTING, awaited=awaited)))
    with pytest.raises(Stop, match="on b has been taken"):
        scene.evict_old()


def test_an_unforeseen_error_stops_the_plan_and_not_the_allocator(monkeypatch):
    scene = Scene()
    scene.take_up(plan_of())
    assert "AttributeError" in asyncio.run(scene.execution._patiently()), "a Scene cannot rehearse"
    scene.execution.release()
    monkeypatch.setattr("allocator.moving.execution.check_emptying", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in scene.take_up(plan_of())
    assert not scene.ledger.reservations


def test_a_replacement_that_waits_for_quota_is_woken_though_room_is_saved_on_its_card():
    scene = Scene()
    scene.cap(4096 + (CARD - 4096) + CARD)
    scene.take_up(plan_of())
    scene.evict_old()
    saver = replace(info_of(waiter(), scene.ledger), namespace="other", node="b", grants=(Grant("b-0", CARD, 0),))
    scene.ledger.saved.decide([saver])
    assert scene.place(new_replica("new"), ["b"]) is None
    scene.end("old")
    woken = now_fitting(scene.waiting.waiters.values(), scene.ledger, scene.placer)
    assert [each.pod.name for each in woken] == ["new"]


def test_a_plan_that_would_shrink_a_grant_is_refused():
    quarter = owned(tenant("quarter", "a-0", 4096))
    quarter["spec"]["containers"][0]["resources"]["limits"] = {PERCENT: 25, names.SLOT: 1}
    scene = Scene(node("c", CARD // 2), quarter)
    assert "would get less memory" in scene.take_up(plan_of(move("quarter", "c-0")))


@pytest.mark.parametrize(
    ("asker", "ready", "reason"),
    [
        (Asker.CONSOLIDATION, "False", "default/sibling is not Ready"),
        (Asker.CONSOLIDATION, "True", ""),
        (Asker.USER, "False", ""),
    ],
)
def test_consolidation_takes_no_replica_from_a_workload_that_is_short(asker, ready, reason):
    scene = Scene(owned(tenant("sibling", "b-1", 1)), spare=1)
    for name, status in (("old", "True"), ("sibling", ready)):
        scene.objects[f"uid-{name}"]["status"]["conditions"] = [{"type": "Ready", "status": status}]
    assert scene.take_up(replace(plan_of(), asker=asker)).partition(",")[0] == reason


def test_all_room_is_given_back():
    scene = Scene(waiter())
    rooms = dict(scene.ledger.rooms)
    scene.take_up(plan_of(goal=FOR_WHOLE))
    scene.execution.release()
    assert (scene.ledger.rooms, scene.ledger.reservations, scene.ledger.emptying) == (rooms, {}, {})


SECOND = owned(tenant("second", "a-0", 4096))
GANG = {names.GANG: "g", names.GANG_SIZE: "2"}


@pytest.mark.parametrize(
    ("plan", "more", "reason"),
    [
        (plan_of(move(card="b-1")), [], "no longer has room or quota"),
        (plan_of(move(), move("second")), [SECOND], "of default/second no longer has room"),
        (plan_of(move(card="b-7")), [], "lacks the cards planned"),
        (plan_of(replace(move(), cards={"c0": ("b-0", "b-0")})), [], "lacks the cards planned"),
        (plan_of(replace(move(), cards={})), [], "lacks the cards planned"),
        (plan_of(move(card="c-0")), [], "may not run on c"),
        (plan_of(move("nobody")), [], "no longer runs on a"),
        (plan_of(replace(move(), pod=PodRef("mine", "own", "uid-old"))), [], "mine/own no longer runs on a"),
        (plan_of(move("bare")), [tenant("bare", "a-0", 4096)], "has no controller"),
        (plan_of(), [SECOND], "does not move default/second"),
        (plan_of(move(card="a-0")), [], "onto a card that it is to empty"),
        (plan_of(goal=Goal(GoalKind.CARD, "a", card="b-0")), [], "card b-0 of node a is not offered"),
        (plan_of(goal=FOR_WHOLE), [], "which the room is for, has gone"),
        (plan_of(goal=FOR_WHOLE), [waiter(), SECOND], "even after the moves"),
        (plan_of(goal=FOR_WHOLE), [waiter(nodeSelector={"no": "such"})], "may not run on a"),
        (plan_of(goal=FOR_WHOLE), [waiter(annotations=GANG)], "waits for the rest of its gang"),
        (plan_of(goal=FOR_WHOLE), [pod("whole", CARD, schedulerName="other")], "does not wait for GPU room"),
    ],
)
def test_a_plan_that_does_not_hold_is_refused_and_books_nothing(plan, more, reason):
    scene = Scene(*more)
    assert reason in scene.take_up(replace(plan, created=plan_of().created))
    assert not scene.ledger.reservations


@pytest.mark.parametrize(("minutes", "reason"), [(-6, "s old"), (6, "ahead of the allocator's clock")])
def test_a_plan_of_another_time_is_refused(minutes, reason):
    plan = plan_of()
    assert reason in Scene().take_up(replace(plan, created=plan.created + timedelta(minutes=minutes)))


def test_an_emptied_node_is_taken_last_until_its_time_is_over_or_it_is_used_again():
    ledger, now = ledger_of(node("a", CARD), node("b", CARD)), int(time.time())
    demand, placer = info_of(pod("small", 4096), ledger).demand, Placer(ledger)

    def choices(until):
        Emptying(ledger).update([Emptied("a", ("a-0",), until), Emptied("removed", ("x",), until)])
        return [each.node for each in placer.choices(demand, NODES)], placer.best(demand, NODES).node

    assert choices(now - 1) == choices(now + 100 * LINGER_SECONDS) == (NODES, "a")
    assert choices(now + LINGER_SECONDS) == (["b"], "b")
    assert placer.best(demand, ["a"]).node == "a"
    ledger.observe_pod(tenant("needy", "a-0", 4096))
    assert not ledger.emptying

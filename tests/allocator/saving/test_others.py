"""What preemption, previews and `explain` make of saved room. They learn of it from the waiter's condition."""

import time

from allocator.query.view import LedgerView
from allocator.scheduling.placer import Placer
from allocator.state.reservation import Stage
from gpuslice.cli.explain.waiting import explain_waiting
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.names import Install
from tests.allocator.preemption.bench import Bench, gang, in_gang, plain
from tests.allocator.saving.bench import made_at
from tests.builders import info_of, ledger_of, node, pod, tenant

SAVED = "the room that it needs is saved for a longer wait"


def saved_for(name, card, mib, **spec):
    made = pod(name, mib, schedulerName="gpuslice", **spec)
    record = Allocation(f"uid-{name}", card.partition("-")[0], {"c0": (Grant(card, mib),)})
    return made | {"status": {"conditions": [{"type": names.ROOM_SAVED, "message": record.encode()}]}}


def contended(*more):
    """Room is saved on a, where nobody may be evicted. b is full of a pod that may be."""
    tenants = tenant("peer", "a-0", 4000, priority=5), tenant("weak", "b-0", 10000)
    return Bench(node("a", 10000), node("b", 10000), *tenants, saved_for("large", "a-0", 9000, priority=5), *more)


def test_a_pod_that_saved_room_keeps_out_evicts_nobody_and_claims_nothing():
    bench = contended()
    bench.alone(pod("kept-out", 5000, priority=5))
    bench.present(gang("g", *(pod(f"g-{n}", 2000, priority=5) for n in range(2))))
    bench.ledger.mark_terminating("uid-peer", time.time() + 30)
    bench.alone(pod("would-inherit", 8000, priority=5))
    assert bench.evicted == bench.claimed == []


def test_preemption_goes_on_beside_saved_room_and_a_higher_priority_may_claim_that():
    bench = contended()
    bench.alone(pod("short", 8000, priority=5))
    assert (bench.evicted, bench.claimed) == (["weak"], ["short"])
    bench.ledger.mark_terminating("uid-peer", time.time() + 30)
    bench.alone(pod("higher", 10000, priority=6))
    assert bench.evicted == ["weak"] and "higher" in bench.claimed


def test_saved_room_adds_no_victim():
    weak = (tenant(f"weak-{n}", "a-0", 3000) for n in range(3))
    bench = Bench(node("a", 10000), *weak, saved_for("large", "a-0", 6000, priority=5, preemptionPolicy="Never"))
    bench.alone(pod("short", 4000, priority=5))
    assert len(bench.evicted) == 1


def test_previews_do_not_call_saved_room_free():
    ledger = ledger_of(node("a", 10000, 3000), tenant("x", "a-0", 4000), saved_for("large", "a-0", 9000))

    def preview(mib, replicas=1, **spec):
        asked = pod("p", mib, **spec)
        return LedgerView(ledger, Placer(ledger)).preview(
            asked["spec"], info_of(asked, ledger).demand.request, replicas
        )

    assert preview(5000).node is None and preview(5000).shortfall.startswith(f"{SAVED}: 9000 MiB on 1 card")
    assert preview(5000, priority=1).node == "a"
    assert preview(2000, 3).shortfall.endswith("1000 MiB, not counting what is saved for a longer wait")
    assert preview(7000).shortfall == "needs 7000 MiB, most free on one card is 6000 MiB"


def test_explain_tells_the_waiter_and_those_kept_out_and_names_no_other_pod():
    large = saved_for("large", "a-0", 9000)
    ledger = ledger_of(node("a", 10000), tenant("x", "a-0", 4000), large)
    waiter = explain_waiting(large, Install(), ledger, "")
    assert waiter.summary == "waits: needs 9000 MiB, most free on one card is 6000 MiB"
    assert "Room is being saved for it on a, on a-0" in waiter.details[0]
    small = explain_waiting(pod("small", 5000, schedulerName="gpuslice"), Install(), ledger, "")
    assert SAVED in small.summary and small.nodes == [("a", False, SAVED)] and "large" not in str(small)
    assert "higher priority" in small.fixes[0]


def test_saved_room_lets_in_the_members_that_a_running_gang_lacks_and_no_others():
    def kept_out(*running, booked=()):
        waiting = {name: pod(name, 2000, schedulerName="gpuslice") for name in ("new", *booked)}
        members = in_gang("g", 3, *running, *waiting.values())
        ledger = ledger_of(node("a", 10000), *members, saved_for("large", "a-0", 9000))
        for name in booked:
            ledger.reserve(info_of(waiting[name], ledger), "a", ((0,),), Stage.HELD, time.monotonic() + 60)
        return bool(ledger.saved_from(info_of(waiting["new"], ledger)))

    one, two, three = (tenant(f"g-{n}", "a-0", 2000) for n in range(3))
    assert not kept_out(one, two) and not kept_out(one, booked=["other"])
    assert kept_out(one, two, three) and kept_out(one, two, booked=["other"])
    assert kept_out() and kept_out(plain("launcher", "a"))


def test_explain_names_the_setting_to_a_pod_that_has_been_overtaken():
    def names_it(tenant_made_at, **settings):
        ledger = ledger_of(node("a", 10000), made_at(tenant_made_at, tenant("x", "a-0", 4000)), **settings)
        large = made_at(10, pod("large", 9000, schedulerName="gpuslice"))
        return "reserveAfterSeconds" in explain_waiting(large, Install(), ledger, "").fixes[-1]

    assert names_it(20) and not names_it(5) and not names_it(20, reserveAfterSeconds=60)

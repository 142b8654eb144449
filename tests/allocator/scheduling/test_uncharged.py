import pytest

from allocator.binding.binder import BindRefused
from allocator.scheduling.uncharged import why_uncovered
from allocator.state.reservation import Stage
from gpuslice.core import names
from gpuslice.core.native_quota import CHARGED
from tests.allocator.scheduling.test_quota import Bench, of
from tests.builders import CORES, MEMORY, info_of, ledger_of, node, pod, tenant

UNREACHABLE = {"taints": [{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]}


def under_quota(*objects, hard=8000, used=0, **spec):
    ledger = ledger_of(*objects)
    metadata = {"uid": "q", "name": "gpu", "namespace": "default"}
    status = {"used": {CHARGED: f"{used}Mi"}}
    ledger.observe_quota({"metadata": metadata, "spec": {"hard": {CHARGED: f"{hard}Mi"}, **spec}, "status": status})
    return ledger


def charged(mib, ledger):
    return info_of(pod("p", {MEMORY: mib, names.TOTAL_MEMORY: f"{mib}Mi"}), ledger)


def overdue(mib):
    leaving = tenant("x", "a-0", mib)
    leaving["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z"
    return leaving


def test_a_pod_that_was_never_charged_waits_only_where_a_quota_should_have_counted_it():
    def reason(ledger):
        return why_uncovered(info_of(pod("p", 1), ledger), ledger)

    assert reason(under_quota()).endswith("has not counted this pod, which never met the webhook; create it again")
    assert reason(under_quota(scopes=["Terminating"])) == reason(ledger_of()) == ""


def test_what_kubernetes_has_stopped_counting_still_counts_while_it_is_held():
    ledger = under_quota(node("a", 16000), overdue(6000), used=2001)
    assert why_uncovered(charged(2000, ledger), ledger) == ""
    assert "allows 8000 MiB, and this pod needs 2001 beside the 6000 that" in why_uncovered(
        charged(2001, ledger), ledger
    )


@pytest.mark.parametrize(("holder", "waits"), [(overdue(6000), False), (tenant("x", "a-0", 6000), True)])
def test_a_terminating_pod_on_a_lost_node_does_not_hold_up_its_replacement(holder, waits):
    ledger = under_quota(node("a", 16000, spec=UNREACHABLE), holder, used=6000)
    assert bool(why_uncovered(charged(6000, ledger), ledger)) == waits


def test_a_pod_that_kubernetes_admitted_past_the_quota_waits():
    ledger = under_quota(node("a", 16000), tenant("x", "a-0", 8000), hard=8000, used=9000)
    assert "allows 8000 MiB, and this pod needs 1000 beside the 8000" in why_uncovered(charged(1000, ledger), ledger)


def test_a_pod_is_not_counted_against_itself():
    ledger = under_quota(node("a", 16000), used=8000)
    ledger.reserve(charged(8000, ledger), "a", ((0,),), Stage.CLAIMED, float("inf"))
    assert why_uncovered(charged(8000, ledger), ledger) == ""


def test_a_card_that_a_pod_keeps_by_its_cores_counts_as_it_was_charged():
    bench, limits = Bench(node("a", 16000, 16000)), {MEMORY: 1000, CORES: 100, names.TOTAL_MEMORY: "16000Mi"}
    bench.quota({CHARGED: "20000Mi"})
    assert bench.place(pod("first", limits)) == ["a-0"]
    assert "needs 16000 beside the 16000" in bench.place(pod("second", limits))
    bench.ledger.forget_pod("uid-first")
    assert bench.place(pod("second", limits)) == ["a-0"]


def test_nobody_is_evicted_for_a_pod_that_the_quota_would_still_hold_back():
    bench = Bench(node("a", 8000, 8000), *(of("other", tenant(f"x{n}", f"a-{n}", 8000)) for n in range(2)))
    ledger, limits = bench.ledger, {MEMORY: 8000, names.TOTAL_MEMORY: "8000Mi"}
    bench.quota({CHARGED: "8000Mi"})
    # Kubernetes admitted both, and each is within the quota until the other has room.
    first, second = (pod(name, limits, priority=9) for name in ("first", "second"))
    assert bench.victims(second)
    assert bench.preemptor.claim(info_of(first, ledger), "a", [ledger.bound["uid-x0"]])
    assert not bench.preemptor.claim(info_of(second, ledger), "a", [ledger.bound["uid-x1"]])

    bench.preemptor.keep_claims()
    assert list(ledger.reservations) == ["uid-first"]
    bench.quota({CHARGED: "7999Mi"})
    bench.preemptor.keep_claims()
    assert not ledger.reservations


def test_bind_looks_again_at_a_quota_that_was_filled_after_filter():
    bench, asked = Bench(node("a", 16000), node("b", 16000)), pod("p", {MEMORY: 8000, names.TOTAL_MEMORY: "8000Mi"})
    bench.quota({CHARGED: "8000Mi"})
    assert bench.scheduler.filter(asked, ["a"], "term").feasible
    bench.ledger.observe_pod(tenant("x", "b-0", 1))
    with pytest.raises(BindRefused, match="needs 8000 beside the 1 that"):
        bench.send(asked, "a")

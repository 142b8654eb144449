"""Previews and `explain` name a victim's whole gang, as preemption takes it."""

from allocator.preemption.budgets import Budget
from gpuslice.cli.explain.preemption import explain_preemption
from tests.allocator.preemption.bench import gang, plain
from tests.allocator.query.test_host import preview
from tests.builders import MEMORY, info_of, ledger_of, node, pod, tenant


def test_a_preview_completes_or_vetoes_what_kube_scheduler_would_propose():
    def foreseen(priority):
        members = gang("train", plain("near", "a", 64), plain("far", "cpu", priority=priority))
        ledger = ledger_of(node("a", 10), node("cpu"), *members)
        return preview(ledger, pod("p", {MEMORY: 10, "cpu": 1}, priority=9)).preemption

    assert foreseen(0) == ("a", ("default/near", "default/far"))
    assert foreseen(9) is None


def test_explain_names_a_budget_that_only_the_whole_gang_exceeds():
    members = gang("train", tenant("w0", "a-0", 10), tenant("w1", "b-0", 10))
    ledger, urgent = ledger_of(node("a", 10), node("b", 10), *members), pod("p", 10, priority=9)
    request, plan = info_of(urgent, ledger).demand.request, preview(ledger, urgent).preemption
    said, (fix,) = explain_preemption(urgent, request, ledger, plan, [Budget("default", {}, 1, name="b")])
    assert "forbidden by PodDisruptionBudget default/b" in said and "allow 2 disruptions" in fix
    assert "default/w0, default/w1 on a, b would make room" in said

import pytest

from gpuslice.cli.explain.placed import explain_placed
from gpuslice.cli.inspection.cards import node_reports
from gpuslice.core import names
from gpuslice.core.inventory import Card, Inventory, SkippedCard
from tests.builders import ledger_of, node, tenant

OTHER = Card("a-1", 1, "T4", 100)


def with_inventory(*cards, **more):
    return node("a", annotations={names.INVENTORY: Inventory(cards, **more).encode()})


@pytest.mark.parametrize(
    ("nodes", "state"),
    [
        ([node("a", OTHER)], "is no longer in the node's inventory"),
        ([with_inventory()], "is no longer in the node's inventory"),
        ([node("a")], "no device plugin lists the node's cards"),
        ([with_inventory(draining=True)], "no device plugin lists the node's cards"),
        ([node("a", annotations={names.INVENTORY: "{"})], "the node's inventory cannot be read"),
        ([node("a", Card("a-0", 0, "T4", 100, healthy=False, reason="Xid 79"))], "is unhealthy: Xid 79"),
        ([with_inventory(OTHER, skipped=(SkippedCard("a-0", 0, "T4", "MIG"),))], "is no longer offered: MIG"),
        ([node("a", Card("a/0", 0, "T4", 100))], "is not one that the device plugin there can identify"),
        ([], "has gone with the node"),
    ],
)
def test_status_and_explain_say_what_has_become_of_a_pods_card(nodes, state):
    holder = tenant("x", "a-0", 10)
    ledger = ledger_of(*nodes, holder)
    ((lost,),) = (report["lost"] for report in node_reports(ledger, None))
    assert (lost["uuid"], lost["pods"]) == ("a-0", ["default/x"]) and state in lost["state"]
    assert not any(report["lost"] for report in node_reports(ledger, "another-namespace"))

    explanation = explain_placed(holder, ledger.settings, ledger.nodes["a"].info)
    assert explanation.summary == f"is starting on a, but its card a-0 {lost['state']}"
    assert explanation.fixes == [lost["fix"]] and "delete the pod" in lost["fix"]

    failed = explain_placed({**holder, "status": {"phase": "Failed"}}, ledger.settings, ledger.nodes["a"].info)
    assert any(state in detail for detail in failed.details)


@pytest.mark.parametrize(
    "well",
    [
        node("a", 100, draining=True),
        node("a", 100, annotations={names.CORDONED_GPUS: "0"}),
        node("a", 100, Card("a-1", 1, "T4", 100, healthy=False)),
    ],
)
def test_a_restart_a_cordon_or_another_cards_fault_is_no_loss(well):
    holder = tenant("x", "a-0", 10)
    ledger = ledger_of(well, holder)
    assert [report["lost"] for report in node_reports(ledger, None)] == [[]]
    assert explain_placed(holder, ledger.settings, ledger.nodes["a"].info).fixes == []

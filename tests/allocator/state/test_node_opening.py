"""kube-scheduler 1.25 may not retry waiting pods when a node opens, so the ledger says when to wake them."""

from tests.builders import ledger_of, node

TAINTED = {"taints": [{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]}


def test_listeners_hear_when_a_gpu_node_joins_or_loses_a_taint():
    ledger, heard = ledger_of(), []
    ledger.on_uncordoned.append(lambda: heard.append(True))
    for change, opens in (
        (node("a", spec=TAINTED), False),
        (node("a", 16384, spec=TAINTED), True),
        (node("a", 16384), True),
        (node("a", 16384, labels={"a": "b"}), False),
        (node("a", 16384, spec=TAINTED), False),
    ):
        heard.clear()
        ledger.observe_node(change)
        assert bool(heard) == opens

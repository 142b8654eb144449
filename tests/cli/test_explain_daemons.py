"""`explain`, for a pod that a DaemonSet has tied to one node."""

from gpuslice.cli.explain.waiting import explain_waiting
from gpuslice.core.names import Install
from tests.builders import ledger_of, node, tenant
from tests.cluster import gpu_pod
from tests.webhook.reviews import admit, context_of


def test_a_daemon_is_not_sent_to_another_node():
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["full"]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    daemon, _ = admit(gpu_pod("p", 8000, affinity=affinity), context_of())
    daemon["metadata"] |= {"uid": "uid-p", "ownerReferences": [{"kind": "DaemonSet", "controller": True}]}
    ledger = ledger_of(node("full", 16384), node("idle", 16384), tenant("other", "full-0", 10000))

    explanation = explain_waiting({**daemon, "status": {}}, Install(), ledger, "")

    assert [verdict.name for verdict in explanation.nodes] == ["full"]
    assert "Write at most 6384" in explanation.fixes[0]
    assert "idle" not in str(explanation.fixes)

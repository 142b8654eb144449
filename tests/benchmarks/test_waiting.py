"""Counts writes, and times nothing."""

from benchmarks import waiting


def test_a_freed_share_that_helps_no_waiting_pod_rewrites_no_condition(use_cluster):
    sandbox = use_cluster(nodes=waiting.NODES).sandbox
    result = waiting.measure(sandbox, "room", pods=12, shares=3, quiet_seconds=0.2)
    assert "4 node(s) lack GPU room: needs 20000 MiB, most free on one card is" in result["reason"]
    assert not {"patch pods", "patch pods/status"} & result["writes"].keys()

from gpuslice.cli.explain.waiting import explain_waiting
from gpuslice.core.errors import RUN_DOCTOR
from gpuslice.core.names import Install
from tests.builders import ledger_of, node, pod, pool, tenant


def explained(*cluster, **declared):
    ledger = ledger_of(*cluster, pools=[pool("t4", **declared)])
    return explain_waiting(pod("p", 9000, schedulerName="gpuslice"), Install(), ledger, "")


def test_a_pool_at_zero_is_no_fault():
    found = explained()
    assert found.summary == "waits for 1 new node of pool t4"
    assert RUN_DOCTOR not in found.fixes and found.fixes[0].startswith("Wait for the autoscaler")


def test_a_full_pool_is_named_beside_the_lack_of_room():
    found = explained(node("n", 16000, labels={"pool": "t4"}), tenant("a", "n-0", 8000), maxNodes=1)
    assert found.summary == "waits: needs 9000 MiB, most free on one card is 8000 MiB"
    assert found.details == ["No new node would help: pool t4 is at its maxNodes of 1."]

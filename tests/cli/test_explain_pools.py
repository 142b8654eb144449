import asyncio

from gpuslice.cli.explain.gangs import with_gang
from gpuslice.cli.explain.pools import with_last_word
from gpuslice.cli.explain.waiting import explain_waiting
from gpuslice.core.errors import RUN_DOCTOR
from gpuslice.core.names import GANG_SIZE, NODE_NOT_REQUESTED, NODE_REQUESTED, Install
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


def test_a_pod_that_no_pool_suits_is_not_sent_to_doctor():
    (fix,) = explained(tolerations=[{"key": "reserved"}]).fixes
    assert fix.startswith("Change the pod so that a new node would take it")


def test_no_node_is_promised_that_the_allocator_has_not_asked_for():
    message = "no node is asked for this pod: pool t4 would pass its maxNodes of 3; wait for room, or raise that"
    found = with_last_word(explained(), [{"reason": NODE_NOT_REQUESTED, "message": message}])
    assert found.summary == "needs a new node, but none is asked for it"
    assert found.details == ["It waits because no node offers a GPU."]
    assert found.fixes == ["Pool t4 would pass its maxNodes of 3; wait for room, or raise that."]
    assert with_last_word(explained(), [{"reason": NODE_REQUESTED}]) == explained()


def test_a_member_waits_for_all_the_nodes_of_its_gang_on_a_cluster_with_none():
    members = [pod(f"p{n}", 9000, schedulerName="gpuslice", annotations={GANG_SIZE: "3"}) for n in range(3)]
    for member in members:
        member["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "j", "uid": "j", "controller": True}]
    ledger = ledger_of(*members, pools=[pool("t4")])
    alone = explain_waiting(members[0], Install(), ledger, "")
    assert asyncio.run(with_gang(None, members[0], alone, ledger, None)).summary == "waits for 2 new nodes of pool t4"

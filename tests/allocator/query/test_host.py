"""Previews and `explain` weigh what kube-scheduler's NodeResourcesFit weighs. test_agreement_on_cluster.py asks it."""

import pytest

from allocator.preemption.victims import Budget
from allocator.query.view import LedgerView
from allocator.scheduling.placer import Placer
from gpuslice.cli.explain.waiting import explain_waiting
from gpuslice.core import names
from gpuslice.core.cluster_view import Turnover
from gpuslice.core.names import Install
from tests.builders import COUNT, MEMORY, info_of, ledger_of, node, pod, tenant

HCA, PAGES, DISK = "rdma/hca", "hugepages-2Mi", "ephemeral-storage"
WAIT = "Wait: it is placed as soon as room frees up."
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def plain(name, on, limits, **more):
    return pod(name, containers=[{"name": "c", "resources": {"limits": limits}}], nodeName=on, **more)


def preview(ledger, unplaced, *more):
    request = info_of(unplaced, ledger).demand.request
    return LedgerView(ledger, Placer(ledger)).preview(unplaced["spec"], request, *more)


def explain(ledger, unplaced, budgets=None):
    unplaced["spec"]["schedulerName"] = "gpuslice"
    return explain_waiting(unplaced, Install(), ledger, "", budgets=budgets)


def test_a_resource_that_no_node_offers_is_nothing_to_wait_for():
    ledger, unplaced = ledger_of(node("a", 16000), node("b", 16000)), pod("p", {MEMORY: 1000, HCA: 1})
    assert preview(ledger, unplaced).shortfall == "needs 1 of rdma/hca, which no GPU node that it may use offers"
    explanation = explain(ledger, unplaced)
    assert explanation.nodes[0].reason == "has GPU room, but the pod needs 1 of rdma/hca and the node offers none"
    assert explanation.fixes == [
        "Remove rdma/hca from the pod's resources, or have a, b offer it: a device plugin does that."
    ]


@pytest.mark.parametrize(
    ("resource", "offered", "held", "asked", "words"),
    [
        (HCA, 4, 3, 2, "needs 2 of rdma/hca, most free beside GPU room is 1"),
        (PAGES, "8Mi", "6Mi", "4Mi", "needs 4 MiB of hugepages-2Mi, most free beside GPU room is 2 MiB"),
        (DISK, "3Gi", "2Gi", "1025Mi", "needs 1025 MiB of ephemeral-storage, most free beside GPU room is 1024 MiB"),
        ("cpu", 4, 3, 2, "needs 2000m CPU, most free beside GPU room is 1000m"),
    ],
)
def test_what_a_pod_with_no_gpu_holds_is_counted_until_it_ends(resource, offered, held, asked, words):
    ledger = ledger_of(node("a", 16000, allocatable={resource: offered}), plain("x", "a", {resource: held}))
    unplaced = pod("p", {MEMORY: 1000, resource: asked})
    assert preview(ledger, unplaced).shortfall == words
    assert explain(ledger, unplaced).fixes[-1] == WAIT
    assert preview(ledger, unplaced, 1, Turnover(gone=("uid-x",))).node == "a"
    ledger.forget_pod("uid-x")
    assert preview(ledger, unplaced).node == "a"


def test_replicas_stop_at_each_nodes_own_limit_though_the_rooms_are_one():
    nodes = [
        node(name, 16000, allocatable={HCA: most, "pods": 4}) for name, most in zip("abc", (2, 5, 99), strict=True)
    ]
    ledger = ledger_of(*nodes, plain("x", "c", {}))
    assert ledger.rooms["a"] is ledger.rooms["b"] is ledger.rooms["c"]
    found = preview(ledger, pod("p", {MEMORY: 1000, HCA: 2}), 20)
    assert found.replicas_fitting == 1 + 2 + 3
    assert "most free beside GPU room is 1" in found.shortfall and "as many pods as its kubelet" in found.shortfall
    assert preview(ledger, pod("p", {MEMORY: 1000, HCA: 2}), 20, Turnover(replaced=("uid-x",))).replicas_fitting == 7


def test_the_ledger_keeps_little_of_a_pod_that_names_thousands_of_resources_and_topologies():
    many = [f"a.example/{n}" for n in range(3000)]
    apart = {"podAntiAffinity": {REQUIRED: [{"topologyKey": key} for key in many]}}
    ledger = ledger_of(node("a", 16000), plain("x", "a", {**dict.fromkeys(many, 1), DISK: 5}, affinity=apart))
    kept, state = ledger.bound["uid-x"], ledger.nodes["a"]

    assert len(kept.demand.others) == len(kept.anti_affinity) == 32
    assert (state.left("pods"), state.left(DISK)) == (1023, -5)


def test_what_kube_scheduler_is_told_to_ignore_need_not_be_listed():
    assert preview(ledger_of(node("a", 16000)), pod("p", {MEMORY: 1000, COUNT: 1, HCA: 0})).node == "a"


def test_a_pod_that_is_being_resized_counts_at_the_size_that_it_has():
    stuck = plain("x", "a", {"cpu": 1000})
    stuck["status"] = {
        "conditions": [{"type": "PodResizePending", "reason": "Infeasible"}],
        "containerStatuses": [{"name": "c", "resources": {"requests": {"cpu": "1"}}}],
    }
    assert preview(ledger_of(node("a", 16000), stuck), pod("p", {MEMORY: 1, "cpu": 63})).node == "a"


def test_preemption_is_foreseen_for_the_other_resources_too():
    holders = [plain("weak", "a", {HCA: 1}, priority=1), plain("strong", "a", {HCA: 1}, priority=5)]
    ledger = ledger_of(node("a", 16000, allocatable={HCA: 2}), *holders, tenant("card", "a-0", 9000, priority=2))

    def victims(mib, devices, **spec):
        found = preview(ledger, pod("p", {MEMORY: mib, HCA: devices}, **spec)).preemption
        return found and {key.removeprefix("default/") for key in found[1]}

    assert victims(1000, 1, priority=9) == {"weak"}
    assert victims(9000, 1, priority=9) == {"weak", "card"}
    assert victims(9000, 2, priority=3) is None
    assert victims(9000, 1, priority=2) is None
    assert victims(1000, 1, priority=9, preemptionPolicy="Never") is None


def test_kube_schedulers_own_preemption_comes_before_the_allocators():
    full = [node("a", 16000), tenant("card", "a-0", 9000, priority=1)]
    ledger = ledger_of(*full, node("b", 16000), plain("cpu", "b", {"cpu": 64}, priority=5))
    assert preview(ledger, pod("p", {MEMORY: 9000, "cpu": 1}, priority=9)).preemption == ("b", ("default/cpu",))


def test_no_fix_is_given_alone_that_would_leave_another_obstacle():
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("x", "y")]
    ledger = ledger_of(node("a", 16000, spec={"taints": taints}), tenant("t", "a-0", 9000))
    (fix,) = explain(ledger, pod("p", {MEMORY: 9000, "cpu": 65})).fixes
    for words in ("Do all of this", "{key: x,", "{key: y,", "at most 7000 in", "at most 64000m for all containers"):
        assert words in fix


def test_nobody_is_told_to_wait_for_a_node_that_would_not_do_when_empty():
    ledger = ledger_of(node("small", 8000), node("large", 16000, spec={"unschedulable": True}))
    assert WAIT not in explain(ledger, pod("p", 9000)).fixes
    assert (
        WAIT not in explain(ledger_of(node("a", 8000), tenant("t", "a-0", 8000)), pod("p", {MEMORY: 1, HCA: 1})).fixes
    )


def test_nodes_whose_cards_are_out_of_use_are_named():
    cordoned = {names.CORDONED_GPUS: "0"}
    nodes = [node(name, 16000, annotations=cordoned) for name in "ab"]
    words = "on a, b, every card is unhealthy or cordoned"
    assert explain(ledger_of(*nodes), pod("p", 1)).summary == f"waits: {words}"
    assert preview(ledger_of(*nodes, node("c", 16000)), pod("p", 9000), 2).shortfall.endswith(words)


def test_anti_affinity_is_named_only_where_it_could_reach_the_pod():
    def unweighed(key):
        apart = {"podAntiAffinity": {REQUIRED: [{"topologyKey": key}]}}
        nodes = [node("gpu", 16000, labels={"zone": "z", "host": "1"}), node("cpu", labels={"zone": "z", "host": "2"})]
        return preview(ledger_of(*nodes, plain("x", "cpu", {}, affinity=apart)), pod("p", 1)).not_considered

    assert (unweighed("zone"), unweighed("host"), unweighed("rack")) == (("other pods' anti-affinity",), (), ())


def test_every_budget_that_stops_a_preemption_is_named():
    ledger, unplaced = ledger_of(node("a", 16000), tenant("t", "a-0", 9000)), pod("p", 9000, priority=1)
    closed, one, two = (Budget("default", {}, allowed, name=name) for name, allowed in (("c", 0), ("1", 1), ("2", 1)))
    assert explain(ledger, unplaced, [one]).details == ["It may preempt default/t on a."]
    assert explain(ledger, unplaced, [closed]).details[0].endswith("by PodDisruptionBudget default/c.")
    assert explain(ledger, unplaced, [one, two]).fixes[0].startswith("Narrow the selectors of default/1, default/2")

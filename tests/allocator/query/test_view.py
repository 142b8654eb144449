import pytest

from allocator.query.view import LedgerView
from allocator.scheduling.placer import Placer
from allocator.state.predicates import why_excluded
from gpuslice.core import names
from gpuslice.core.cluster_view import Turnover
from gpuslice.core.inventory import Card
from gpuslice.core.request.parse import read_request
from tests.builders import COUNT, MEMORY, PERCENT, container, info_of, ledger_of, node, pod, tenant

BIG = node("big", 40000, 16000, labels={"pool": "big", "gen": "4"})
SMALL = node("small", 16000, labels={"pool": "small"})


def ask(question, ledger, unplaced, *more):
    view = LedgerView(ledger, Placer(ledger))
    request = read_request(unplaced["spec"], unplaced["metadata"]["annotations"], ledger.settings).request
    return (
        view.never_fits(request)
        if question == "never_fits"
        else getattr(view, question)(unplaced["spec"], request, *more)
    )


@pytest.mark.parametrize(
    ("unplaced", "cause", "limit"),
    [
        (pod("p", 40001), "memory", 40000),
        (pod("p", {MEMORY: 20000, COUNT: 2}), "count", 1),
        (pod("p", 30000, 30000), "together", 40000),
        (pod("p", 1, annotations={names.USE_MODELS: "H100"}), "selector", 0),
        (pod("p", 20000, annotations={names.AVOID_UUIDS: "big-0"}), "memory", 16000),
    ],
)
def test_what_no_empty_node_could_hold_never_fits(unplaced, cause, limit):
    found = ask("never_fits", ledger_of(BIG, SMALL), unplaced)
    assert (found.cause, found.limit) == (cause, limit)


def test_busy_unhealthy_or_unknown_cards_are_not_never():
    assert ask("never_fits", ledger_of(BIG, tenant("x", "big-0", 40000)), pod("p", 40000)) is None
    assert ask("never_fits", ledger_of(SMALL, node("a", Card("u", 0, "T4", 90000, False))), pod("p", 90000)) is None
    assert ask("never_fits", ledger_of(node("cpu-only")), pod("p", 90000)) is None


def test_a_percentage_is_charged_for_the_largest_card_that_the_pod_can_reach():
    ledger = ledger_of(BIG, SMALL)
    assert ask("largest_card_mib", ledger, pod("p", {PERCENT: 50})) == 40000
    assert ask("largest_card_mib", ledger, pod("p", {PERCENT: 50}, nodeSelector={"pool": "small"})) == 16000
    assert ask("largest_card_mib", ledger_of(), pod("p", {PERCENT: 50})) is None


def test_a_card_that_joined_later_grants_no_more_than_was_charged():
    charged = pod("p", {PERCENT: 50, names.TOTAL_MEMORY: "8000Mi"})
    assert ask("preview", ledger_of(node("a", 40000)), charged).containers["c0"][0].granted_mib == 8000


def test_a_template_is_previewed_with_its_replicas_and_books_nothing():
    ledger = ledger_of(BIG, SMALL, tenant("x", "big-0", 1000))
    version = ledger.version
    found = ask("preview", ledger, pod("p", containers=[container("c", 18000, slot=False)]), 5)
    (card,) = found.containers["c"]
    assert (found.node, card.uuid, card.free_mib, found.replicas_fitting) == ("big", "big-0", 39000, 2)
    assert found.shortfall == "needs 18000 MiB, most free on one card is 16000 MiB"
    assert ledger.version == version


def test_a_preview_says_what_else_is_short_whom_it_would_evict_and_what_it_left_out():
    ledger = ledger_of(SMALL, tenant("x", "small-0", 9000))
    assert "needs 65000m CPU" in ask("preview", ledger, pod("p", {MEMORY: 1, "cpu": 65})).shortfall
    assert "node selector" in ask("preview", ledger, pod("p", 1, nodeSelector={"pool": "none"})).shortfall
    assert ask("preview", ledger, pod("p", 9000)).preemption is None
    assert ask("preview", ledger, pod("p", 9000, priority=5)).preemption == ("small", ("default/x",))
    claims = pod("p", 1, volumes=[{"persistentVolumeClaim": {}}])
    assert ask("preview", ledger, claims).not_considered == ("volumes",)


def requiring(*terms):
    return {
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(terms)}}
        }
    }


def label(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("spec", "allowed"),
    [
        (requiring(label("pool", "In", "big")), True),
        (requiring(label("pool", "NotIn", "big"), label("gen", "Gt", "3")), True),
        (requiring(label("gen", "Lt", "4")), False),
        (requiring(label("pool", "Gt", "1")), False),
        (requiring(label("zone", "DoesNotExist")), True),
        (requiring(label("zone", "Exists")), False),
        (requiring({}), False),
        (requiring({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["big"]}]}), True),
        ({"nodeName": "small"}, False),
    ],
)
def test_required_affinity_is_read_as_kubernetes_reads_it(spec, allowed):
    assert (why_excluded(spec, ledger_of(BIG).nodes["big"].info) == "") == allowed


def test_taints_and_cordons_exclude_unless_tolerated():
    taints = [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}, {"key": "soft", "effect": "PreferNoSchedule"}]
    info = ledger_of(node("a", 1, spec={"taints": taints, "unschedulable": True})).nodes["a"].info
    assert "gpu:NoSchedule" in why_excluded({"tolerations": [{"key": "gpu", "value": "no"}]}, info)
    assert why_excluded({"tolerations": [{"key": "gpu", "value": "yes"}]}, info) == "is cordoned"
    assert why_excluded({"tolerations": [{"operator": "Exists"}]}, info) == ""


def test_a_preview_counts_the_room_that_pods_give_back_only_as_they_go():
    ledger = ledger_of(node("n", 20000), tenant("a", "n-0", 8000), tenant("b", "n-0", 8000))
    view = LedgerView(ledger, Placer(ledger))

    def fitting(mib, **turnover):
        new = pod("new", mib)
        return view.preview(new["spec"], info_of(new, ledger).demand.request, 9, Turnover(**turnover)).replicas_fitting

    assert fitting(8000, replaced=("uid-a", "uid-b")) == 0
    assert fitting(8000, gone=("uid-a",)) == 1
    assert fitting(8000, gone=("uid-a",), replaced=("uid-b",)) == 2
    assert fitting(8000, gone=("uid-a",), replaced=("", "uid-b")) == 1
    assert fitting(4000, replaced=("uid-a", "uid-b")) == 5

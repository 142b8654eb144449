"""Pods and templates that taints keep off every card."""

import pytest

from gpuslice.core import names
from tests.builders import COUNT, MEMORY, PERCENT, node, pod
from tests.cluster import gpu_pod
from tests.webhook.objects import deployment, inference_service
from tests.webhook.reviews import admit, context_of, warnings

ADD = 'add {key: "nvidia.com/gpu", operator: Exists, effect: NoSchedule}'
WITH_COUNT = {COUNT: 1, MEMORY: 1000}


def tainted(name, mib=16384, *keys, effect="NoSchedule", **fields):
    taints = [{"key": key, "value": "present", "effect": effect} for key in keys or [COUNT]]
    return node(name, mib, spec={"taints": taints}, **fields)


def seen(context, *, plugin_on, created="2026-01-01T00:00:00Z"):
    """Shows the context a GPU pod as the API server stored it."""
    tolerations = [{"key": names.TOTAL_MEMORY, "operator": "Exists"}] if plugin_on else []
    stored = pod("seen", {MEMORY: 1000, names.TOTAL_MEMORY: "1000Mi"}, tolerations=tolerations)
    stored["metadata"]["creationTimestamp"] = created
    context.cluster.observe_pod(stored)
    return context


@pytest.mark.parametrize(
    ("nodes", "spec", "warned"),
    [
        pytest.param([tainted("a")], {}, True, id="a tainted pool"),
        pytest.param([tainted("a")], {"tolerations": [{"operator": "Exists"}]}, False, id="tolerated"),
        pytest.param([tainted("a")], {"tolerations": [{"key": COUNT, "value": "no"}]}, True, id="another value"),
        pytest.param([tainted("a"), node("b", 16384)], {}, False, id="an open node"),
        pytest.param([tainted("a"), node("b", 4096), node("cpu")], {}, True, id="open nodes that are too small"),
        pytest.param([tainted("a"), node("b", 16384)], {"nodeName": "a"}, True, id="an open node that is not wanted"),
        pytest.param([tainted("a")], {"nodeSelector": {"pool": "none"}}, False, id="a toleration would not help"),
        pytest.param([tainted("a", effect="PreferNoSchedule")], {}, False, id="only a preference"),
        pytest.param([node("a", 16384, spec={"unschedulable": True})], {}, False, id="a cordon"),
        pytest.param([tainted("a", 16384, COUNT, "node.kubernetes.io/not-ready")], {}, True, id="a passing taint too"),
        pytest.param([tainted("a", 16384, COUNT, "team"), tainted("b")], {}, True, id="the fewest taints"),
        pytest.param([tainted("a", 16384, "a-team"), tainted("b"), tainted("c")], {}, True, id="the largest pool"),
    ],
)
@pytest.mark.parametrize("make", [lambda **spec: gpu_pod("p", 8000, **spec), lambda **spec: deployment(8000, **spec)])
def test_the_toleration_is_named_when_no_card_that_could_hold_the_pod_is_open(make, nodes, spec, warned):
    lines = [line for line in warnings(make(**spec), context_of(*nodes)).splitlines() if "tolerations: " in line]

    assert [line.partition("; ")[2] for line in lines] == [ADD] * warned


def test_an_open_node_with_the_wrong_model_does_not_count():
    picky = gpu_pod("p", 1000, annotations={names.USE_UUIDS: "a-0"})

    assert ADD in warnings(picky, context_of(tainted("a"), node("b", 16384)))


def test_a_count_in_a_template_brings_the_toleration_unless_the_newest_gpu_pod_shows_otherwise():
    context = context_of(tainted("a"))

    def said():
        return warnings(deployment(WITH_COUNT), context, dry_run=True)

    assert "would run" in said()
    assert ADD not in said()
    assert "ExtendedResourceToleration" in said()

    seen(context, plugin_on=False)
    seen(context, plugin_on=True, created="2025-01-01T00:00:00Z")
    assert "would wait" in said()
    assert ADD in said()

    seen(context, plugin_on=True, created="2027-01-01T00:00:00Z")
    assert "would run" in said()
    assert "oleration" not in said()


def test_a_pod_is_judged_by_the_tolerations_that_it_has():
    assert ADD in warnings(gpu_pod("p", WITH_COUNT), seen(context_of(tainted("a")), plugin_on=True))


def test_a_count_brings_no_toleration_for_a_taint_that_evicts():
    assert "effect: NoExecute}" in warnings(deployment(WITH_COUNT), context_of(tainted("a", effect="NoExecute")))


def test_the_warning_says_what_else_may_add_the_toleration():
    context = context_of(tainted("a"))

    assert f"{ADD} (unless the template" in warnings(inference_service(1000), context)
    assert f"{ADD} (unless its RuntimeClass" in warnings(deployment(1000, runtimeClassName="nvidia"), context)
    assert f"{ADD} (unless whatever lifts" in warnings(gpu_pod("p", 1000, schedulingGates=[{"name": "q"}]), context)


@pytest.mark.parametrize(("nodes", "matched"), [(2, True), (200, False)])
def test_an_affinity_that_is_too_long_to_match_against_so_many_nodes_is_left_out_and_named(nodes, matched):
    terms = [{"matchExpressions": [{"key": "size", "operator": "In", "values": ["small"]}]}] * 1000
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    small = [tainted(f"n{n}", 8000, "team", labels={"size": "small"}) for n in range(nodes)]
    context = context_of(*small, tainted("large", 40000, "team"))

    stored, outcome = admit(gpu_pod("p", {PERCENT: 50}, affinity=affinity), context, dry_run=True)

    assert any("taints keep the pod off" in each.message for each in outcome.warnings) == matched
    assert ("tolerations, which are too long" in outcome.preview[-1]) != matched
    # The quota is never charged too little.
    assert stored["spec"]["containers"][0]["resources"]["limits"][names.TOTAL_MEMORY] == (
        "4000Mi" if matched else "20000Mi"
    )

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.core.pods import Phase, peak, requests_during_resize, requests_of

HCA, PAGES = "rdma/hca", "hugepages-2Mi"


def sized(requests=None, limits=None, **more):
    return {"name": "c", "resources": {"requests": requests or {}, "limits": limits or {}}, **more}


@pytest.mark.parametrize(
    ("spec", "charged"),
    [
        ({"containers": [sized({"cpu": "250m"}, {"cpu": 2, HCA: 1})]}, {"cpu": 250, HCA: 1}),
        ({"containers": [sized({"cpu": 0}, {"cpu": 2})]}, {"cpu": 0}),
        ({"containers": [sized({"cpu": 1})], "overhead": {"cpu": "100m", HCA: 1}}, {"cpu": 1100, HCA: 1}),
        ({"containers": [sized({"cpu": 1, HCA: 1})], "resources": {"requests": {"cpu": 3}}}, {"cpu": 3000, HCA: 1}),
        # A pod's limit is its request only where no container has one. Huge pages are never overcommitted.
        (
            {"containers": [sized({"cpu": 1, PAGES: 2})], "resources": {"limits": {"cpu": 4, "memory": 5, PAGES: 6}}},
            {"cpu": 1000, "memory": 5, PAGES: 6},
        ),
    ],
)
def test_a_pod_is_charged_as_kubernetes_charges_it(spec, charged):
    assert requests_of(spec) == charged


AMOUNTS = st.dictionaries(st.sampled_from([HCA, PAGES]), st.integers(0, 9))


@given(st.lists(st.tuples(st.sampled_from([Phase.INIT, Phase.SIDECAR]), AMOUNTS)), st.lists(AMOUNTS))
def test_each_resource_is_charged_at_its_own_peak(early, apps):
    policy = {Phase.INIT: None, Phase.SIDECAR: "Always"}
    spec = {
        "initContainers": [sized(amounts, restartPolicy=policy[phase]) for phase, amounts in early],
        "containers": [sized(amounts) for amounts in apps],
    }
    started = [*early, *((Phase.APP, amounts) for amounts in apps)]
    for name in (HCA, PAGES):
        assert requests_of(spec).get(name, 0) == peak((phase, amounts.get(name, 0)) for phase, amounts in started)


@pytest.mark.parametrize(
    ("condition", "charged"),
    [
        ({"type": "Ready"}, None),
        ({"type": "PodResizeInProgress"}, {"cpu": 8000, "memory": 20}),
        ({"type": "PodResizePending", "reason": "Infeasible"}, {"cpu": 1000, "memory": 20}),
    ],
)
def test_a_pod_that_is_being_resized_holds_the_larger_size_that_can_be(condition, charged):
    status = {"conditions": [condition], "containerStatuses": [sized({"cpu": 1, "memory": 20})]}
    pod = {"spec": {"containers": [sized({"cpu": 8, "memory": 10})]}, "status": status}
    assert requests_during_resize(pod) == charged

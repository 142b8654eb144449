"""What must hold of every plan, on generated clusters."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.builders import CORES, MEMORY, node, tenant
from tests.cli.plan.worlds import answer, cluster_of, counts, deployment, gang, owned, quota, waiting

SHARES = st.sampled_from([1500, 4000, 7000])
LIMITS = st.fixed_dictionaries({MEMORY: SHARES, CORES: st.sampled_from([0, 30]), "cpu": st.sampled_from([0, 20])})


@st.composite
def worlds(draw):
    objects = []
    for name in "abc"[: draw(st.integers(2, 3))]:
        sizes = draw(st.lists(st.sampled_from([8000, 16000]), min_size=1, max_size=2))
        objects.append(node(name, *sizes))
        for card in range(len(sizes)):
            if mib := draw(st.just(0) | SHARES):
                objects.append(owned(tenant(f"{name}{card}", f"{name}-{card}", mib)))
    objects += [waiting(f"w{n}", mib, n) for n, mib in enumerate(draw(st.lists(SHARES, max_size=2)))]
    return objects + draw(st.sampled_from([[], [quota({f"limits.{MEMORY}": "30000"})], [quota({"pods": "9"})]]))


@settings(max_examples=15)
@given(worlds(), LIMITS, st.sampled_from([(), ("a",)]))
def test_exactly_as_many_more_fit_as_it_says(objects, limits, without):
    cluster = cluster_of(*objects)
    ((_, _, more),) = counts(answer(cluster, deployment("web", limits, 0), without=without))
    assert counts(answer(cluster, deployment("web", limits, more), without=without)) == [(more, more, 0)]
    assert counts(answer(cluster, deployment("web", limits, more + 1), without=without)) == [(more + 1, more, None)]


@settings(max_examples=15)
@given(worlds(), SHARES, SHARES, st.integers(2, 6))
def test_room_adds_up_and_the_ledger_is_left_alone(objects, member, replica, size):
    cluster = cluster_of(*objects)
    rooms = dict(cluster.listing.ledger.rooms)
    idle = answer(cluster, add=["a"])
    report = answer(cluster, gang("train", member, size), deployment("web", replica, 3), add=["a"])
    (_, members, _), (_, replicas, _) = counts(report)
    assert members in (0, size)
    assert report["free"]["freeMiB"] == idle["free"]["freeMiB"] - members * member - replicas * replica
    assert [each["node"] for each in report["waiting"]] == [each["node"] for each in idle["waiting"]]
    assert cluster.listing.ledger.rooms == rooms


@settings(max_examples=15)
@given(worlds())
def test_nothing_goes_to_a_drained_node_and_each_of_its_pods_is_accounted_for(objects):
    report = answer(cluster_of(*objects), deployment("web", 1500, 4), without=["a"])
    drain, there = report["drain"], [o["metadata"]["name"] for o in objects if o["spec"].get("nodeName") == "a"]
    assert [each["name"] for each in drain["pods"]] == there
    assert all(bool(each["node"]) != bool(each["reason"]) for each in (*drain["pods"], *report["waiting"]))
    chosen = {each["node"] for each in (*drain["pods"], *report["waiting"])}
    assert "a" not in chosen | report["workloads"][0]["templates"][0]["nodes"].keys()
    assert drain["possible"] == all(each["node"] for each in drain["pods"])

"""What a pod or a workload is told of its namespace's quota, over the real ledger."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuslice.core.native_quota import CHARGED
from tests.builders import CORES, COUNT, MEMORY, PERCENT, container, node, tenant
from tests.cluster import gpu_pod
from tests.webhook.objects import deployment, manifest, quota
from tests.webhook.reviews import context_of, warnings
from tests.webhook.updates.test_rollouts import CARD, STALLS, changed, finishes, own, replica_set_of, stored
from webhook.review import Present

CAP = f"limits.{MEMORY}"
HELD = (node("n", 16384, 16384), tenant("held", "n-0", 6000))
BOTH = pytest.mark.parametrize("key", [CAP, CHARGED])


def said(obj, *quotas, cluster=HELD, **review):
    return warnings(obj, context_of(*cluster, quotas=quotas), **review).replace("\n... ", " ")


def capped(key, mib, used=6000, **spec):
    return quota({key: f"{mib}Mi"}, used={key: f"{used}Mi"}, **spec)


def test_a_pod_over_the_cap_is_told_the_numbers():
    assert said(gpu_pod("p", 4000), capped(CAP, 10000)) == ""
    assert said(gpu_pod("p", 4001), capped(CAP, 10000), namespace="other") == ""
    assert said(gpu_pod("p", 4001), capped(CAP, 10000)) == (
        "gpuslice: spec.containers[0].resources.limits: this pod will wait until others of its namespace end: "
        f"ResourceQuota gpu caps {CAP} at 10000 MiB, with 6000 MiB used and 4001 MiB wanted; "
        "ask for less, or have the quota raised"
    )


@pytest.mark.parametrize("make", [lambda limits: gpu_pod("p", limits), deployment])
@pytest.mark.parametrize(
    ("limits", "takes"),
    [
        ({MEMORY: 6000, COUNT: 2}, "12000 MiB"),
        ({PERCENT: 75}, "12288 MiB"),
        ({MEMORY: 100, CORES: 60, COUNT: 2}, "120 cores"),
    ],
)
def test_one_that_is_larger_than_the_cap_waits_until_it_is_raised(make, limits, takes):
    text = said(make(limits), quota({CAP: "10000", f"limits.{CORES}": "100"}))

    assert text.count("gpuslice:") == 1 and f"at least {takes}" in text and "so it will not be placed" in text


def test_a_percentage_is_weighed_on_the_cards_that_have_room():
    taken = tenant("other", "small-0", 16000)
    taken["metadata"]["namespace"] = "other"
    asked, cluster = gpu_pod("p", {PERCENT: 50}), (node("small", 16000), node("large", 40000))

    assert said(asked, capped(CAP, 10000), cluster=cluster) == ""
    assert said(asked, capped(CAP, 20000), cluster=(*cluster, taken)) == ""
    text = said(asked, capped(CAP, 10000), cluster=(*cluster, taken))
    assert "will wait for room on cards where it takes less" in text and "0 MiB used and 20000 MiB wanted" in text


def after_init(*apps):
    containers = [container(f"c{n}", limits) for n, limits in enumerate(apps)]
    return gpu_pod("p", initContainers=[container("i", 16000)], containers=containers)


@BOTH
@pytest.mark.parametrize(("apps", "mib"), [([{MEMORY: 8000, COUNT: 2}], 24000), ([12000, 12000], 28000)])
def test_what_cannot_share_an_init_containers_card_is_counted(key, apps, mib):
    cluster = [node("n", 16384, 16384)]

    assert f"at least {mib} MiB" in said(after_init(*apps), capped(key, mib - 1, 0), cluster=cluster)
    assert said(after_init(*apps), capped(key, mib, 0), cluster=cluster) == ""


@BOTH
def test_that_is_known_with_no_cards_too(key):
    text = said(after_init({MEMORY: 8000, COUNT: 2}), capped(key, 16000, 0), cluster=())

    assert "at least 24000 MiB" in text


@BOTH
@pytest.mark.parametrize("cards", [(16384, 16384), (7000,)], ids=["room on the cards", "no room either"])
def test_a_workload_is_told_how_many_replicas_fit(key, cards):
    cluster = (node("n", *cards), HELD[1])

    text = said(deployment(1500, replicas=5), capped(key, 10000), cluster=cluster)

    assert "2 of its 5 new pods fit under the quota now" in text and "9000 MiB used and 1500 MiB wanted" in text
    assert ("will be refused" in text) == (key == CHARGED)
    assert said(deployment(1500, replicas=2), capped(key, 10000), cluster=cluster) == ""


@BOTH
def test_the_preview_stops_at_the_quota_and_names_only_what_it_left_out(key):
    text = said(deployment(1500, replicas=5), capped(key, 10000), dry_run=True)

    assert "preview: 2 of 5 replicas fit now; the next would wait: ResourceQuota gpu" in text
    assert text.endswith("not considered: LimitRange defaults")
    others = quota({"pods": "9", "limits.cpu": "4", "services": "1"}, "others")
    assert said(deployment(1500), others, dry_run=True).endswith("quota on limits.cpu and pods, LimitRange defaults")


@BOTH
def test_more_replicas_are_weighed_without_the_present_ones(key):
    old = stored(deployment(2000, replicas=3))

    assert said(deployment(2000, replicas=5), capped(key, 10000), old=old) == ""
    assert "2 of its 3 new pods fit" in said(deployment(2000, replicas=6), capped(key, 10000), old=old)


@BOTH
def test_a_daemon_set_counts_its_nodes_together(key):
    daemons = {**deployment(1500), "kind": "DaemonSet"}
    cluster = (*HELD, node("o", 16384), node("p", 16384))

    assert "2 of its 3 new pods fit" in said(daemons, capped(key, 10000), cluster=cluster)


@BOTH
def test_pods_that_come_later_are_weighed_against_the_whole_cap(key):
    def job(parallelism):
        spec = {"suspend": True, "parallelism": parallelism, "template": deployment(5000)["spec"]["template"]}
        return manifest("batch/v1", "Job", spec)

    assert said(job(2), capped(key, 10000)) == ""
    assert "at most 2 of its 3 pods can run at once" in said(job(3), capped(key, 10000))


@BOTH
def test_a_template_is_in_the_scope_of_the_default_priority_class(key):
    selector = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["low"]}]}
    context = context_of(quotas=[capped(key, 1000, 0, scopeSelector=selector)])
    assert warnings(deployment(2000), context) == ""

    context.cluster.observe_priority_class({"metadata": {"name": "low", "uid": "low"}, "globalDefault": True})

    assert "ResourceQuota gpu caps" in warnings(deployment(2000), context).replace("\n... ", " ")
    assert warnings(deployment(2000, priorityClassName="high"), context) == ""


def test_a_controller_is_told_nothing():
    owners = [{"uid": "set", "controller": True}]
    for obj in (gpu_pod("p", 9000), {**deployment(9000), "kind": "ReplicaSet"}):
        assert said({**obj, "metadata": {**obj["metadata"], "ownerReferences": owners}}, capped(CAP, 8000)) == ""


@BOTH
@settings(max_examples=60)
@given(st.integers(1, 5), st.integers(0, 3), st.integers(0, 3), st.data())
def test_a_rollout_stalls_on_a_quota_exactly_as_on_a_card_of_that_size(key, replicas, surge, unavailable, data):
    unavailable = unavailable or int(not surge)
    old_mib, new_mib = (data.draw(st.integers(10, 200 // replicas)) * 100 for _ in range(2))
    old, new = stored(deployment(old_mib, replicas=replicas)), changed(deployment(new_mib, replicas=replicas))
    new["spec"]["strategy"] = {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}
    pods = [own(f"p{n}", old_mib, "set", charged=True) for n in range(replicas)]
    review = {"old": old, "present": Present(pods, [replica_set_of(old)])}

    text = said(new, capped(key, CARD, replicas * old_mib), cluster=(node("n", 4 * CARD), *pods), **review)

    assert (STALLS not in text) == (text == "") == finishes(old_mib, new_mib, replicas, surge, unavailable)
    if text:
        least = int(re.search(r"maxUnavailable: (\d+)", text)[1])
        assert "ResourceQuota gpu" in text and finishes(old_mib, new_mib, replicas, 0, least)

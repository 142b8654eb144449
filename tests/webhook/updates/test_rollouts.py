"""Previews of updates, over the real ledger. Kubernetes' own kinds are also tested against their controllers."""

import copy
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allocator.state.predicates import exclusions
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant
from tests.builders import node, pod, tenant
from tests.cluster import container
from tests.webhook.objects import deployment, every_kind, inference_service, manifest
from tests.webhook.reviews import context_of, warnings
from webhook.review import Present, Review
from webhook.updates.controllers import CONTROLLERS
from webhook.updates.model import count
from webhook.updates.rollouts import controller_to_follow

STALLS = "this rollout will stall"
CARD = 20000


def stored(obj, **status):
    return {**copy.deepcopy(obj), "metadata": {**obj["metadata"], "uid": "workload"}, "status": status}


def own(name, mib, owner="workload", card="n-0", labels=None, charged=False, **metadata):
    """A running pod, or with no card one that waits."""
    made = tenant(name, card, mib, labels=labels) if card else pod(name, mib, labels=labels)
    if charged:
        made["spec"]["containers"][0]["resources"]["limits"][names.TOTAL_MEMORY] = f"{mib}Mi"
    made["metadata"] |= {"creationTimestamp": "2030-01-01T00:00:00Z", **metadata}
    made["metadata"]["ownerReferences"] = [{"uid": owner, "controller": True}]
    made["status"]["conditions"] = [{"type": "Ready", "status": str(bool(card))}]
    return made


def replica_set_of(workload):
    owners = [{"uid": "workload", "controller": True}]
    metadata = {"name": "sample-abc", "uid": "set", "creationTimestamp": "2030", "ownerReferences": owners}
    return {"metadata": metadata, "spec": {"template": workload["spec"]["template"]}}


def said(new, old, pods, replica_sets=(), cards=(CARD,), others=(), dry_run=True):
    context = context_of(node("n", *cards), *pods, *others)
    text = warnings(new, context, old=old, dry_run=dry_run, present=Present(pods, replica_sets))
    return text.replace("\n... ", " ")


def changed(obj, **spec):
    new = copy.deepcopy(obj)
    new["spec"]["template"]["spec"]["containers"][0]["image"] = "next"
    new["spec"] |= spec
    return new


def finishes(old_mib, new_mib, replicas, surge, unavailable):
    """Steps a rolling update on one card, a pod at a time, until nothing can move."""
    old, created, running = replicas, 0, 0
    while True:
        if created < replicas and old + created < replicas + surge:
            created += 1
        elif running < created and old * old_mib + (running + 1) * new_mib <= CARD:
            running += 1
        elif old and old + running > replicas - unavailable:
            old -= 1
        else:
            return running == replicas


@settings(max_examples=200)
@given(st.integers(1, 6), st.integers(0, 3), st.integers(0, 3), st.data())
def test_a_rollout_fits_when_stepping_through_it_finishes_and_the_advice_is_the_least_that_works(
    replicas, surge, unavailable, data
):
    unavailable = unavailable or int(not surge)
    old_mib, new_mib = (data.draw(st.integers(10, most // replicas)) * 100 for most in (200, 230))
    new_mib = min(new_mib, CARD)
    old = stored(deployment(old_mib, replicas=replicas))
    new = changed(deployment(new_mib, replicas=replicas))
    new["spec"]["strategy"] = {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}

    text = said(new, old, [own(f"p{n}", old_mib, "set") for n in range(replicas)], [replica_set_of(old)])

    assert ("would wait" not in text and " 0 of " not in text) == finishes(
        old_mib, new_mib, replicas, surge, unavailable
    )
    advice = re.search(r"maxUnavailable: (\d+)", text)
    assert bool(advice) == (STALLS in text and new_mib * replicas <= CARD)
    if advice:
        least = int(advice[1])
        assert finishes(old_mib, new_mib, replicas, 0, least)
        assert least == 1 or not finishes(old_mib, new_mib, replicas, 0, least - 1)


def test_a_real_update_is_told_only_of_a_stall():
    old = stored(deployment(14000))
    pods, sets = [own("p", 14000, "set")], [replica_set_of(old)]

    assert re.fullmatch(f"gpuslice: spec.strategy: {STALLS}.*", said(changed(old), old, pods, sets, dry_run=False))
    assert said(changed(old), old, pods, sets, cards=(CARD, CARD), dry_run=False) == ""


def test_a_rollout_that_could_never_finish_is_not_sent_to_another_strategy():
    old = stored(deployment(6000, replicas=3))

    text = said(deployment(9000, replicas=3), old, [own(f"p{n}", 6000, "set") for n in range(3)], [replica_set_of(old)])

    assert "even without the old pods, 2 of 3 replicas would fit" in text
    assert f"gpuslice: spec: {STALLS}: a new pod would wait" in text
    assert "maxSurge" not in text


def test_an_update_that_ends_more_pods_than_it_can_replace_warns_without_a_dry_run():
    old = stored(deployment(6000, replicas=2))
    pods, sets = [own(f"p{n}", 6000, "set") for n in range(2)], [replica_set_of(old)]

    def recreated(mib, replicas):
        new = changed(deployment(mib, replicas=replicas), strategy={"type": "Recreate"})
        return said(new, old, pods, sets, dry_run=False)

    assert re.search(f"{STALLS}: its old pods end.*1 of 2 replicas would fit", recreated(12000, 2))
    assert recreated(10000, 2) == ""
    assert recreated(10000, 3) == "", "only an added replica waits"


def test_a_preview_counts_only_the_old_pods_that_get_to_go():
    old = stored(deployment(4000, replicas=3))

    text = said(deployment(8000, replicas=3), old, [own(f"p{n}", 4000, "set") for n in range(3)], [replica_set_of(old)])

    assert "1 of 3 replicas fit as its 1 old pod goes" in text
    assert "the first would run" in text


def test_an_added_replica_that_fits_is_not_called_the_next():
    old = stored(deployment(6000, replicas=2))

    text = said(deployment(6000, replicas=4), old, [own(f"p{n}", 6000, "set") for n in range(2)], [replica_set_of(old)])

    assert re.search("the next would wait.*\n.*the first new one would run", text)


@pytest.mark.parametrize(
    ("field", "follows"),
    [
        ({"paused": True}, True),
        ({"strategy": {"type": "x"}}, True),
        ({"updateStrategy": {}}, True),
        ({"replicas": 9}, False),
    ],
)
def test_pods_are_read_for_a_real_update_only_if_it_can_move_a_rollout_on(field, follows):
    new = deployment(6000)
    review = Review(new, "Deployment", "apps", "UPDATE", old_object={**new, "spec": new["spec"] | field})

    assert bool(controller_to_follow(review, context_of().settings)) == follows


def test_a_terminating_pod_gives_its_room_to_its_successor():
    old = stored(deployment(14000))
    ending = own("p", 14000, "set", deletionTimestamp="2030-01-01T00:00:30Z")

    assert "it fits as its 1 old pod goes" in said(old, old, [ending], [replica_set_of(old)])


@pytest.mark.parametrize("kind", ["Deployment", "DaemonSet"])
@pytest.mark.parametrize(("old_mib", "stalls"), [(8000, False), (11000, True)])
def test_a_rollout_that_waits_only_for_anothers_terminating_pod_does_not_stall(kind, old_mib, stalls):
    old = stored({**deployment(old_mib), "kind": kind})
    new = changed(old, updateStrategy={"rollingUpdate": {"maxSurge": 1}})
    running = own("p", old_mib, "set" if kind == "Deployment" else "workload")
    victim = own("victim", 8000, "another", deletionTimestamp="2030-01-01T00:00:30Z")

    assert (STALLS in said(new, old, [running], [replica_set_of(old)], others=[victim])) == stalls


@pytest.mark.parametrize("replaced", [0, 1], ids=["at apply", "once it has stalled"])
def test_a_daemon_set_whose_new_pods_do_not_fit_stalls_and_is_not_told_to_end_more_old_ones(replaced):
    old = stored({**deployment(4000), "kind": "DaemonSet"})
    pods = [own(name, 4000, card=f"{name}-0") for name in "abc"[replaced:]]
    context = context_of(*(node(n, CARD) for n in "abc"), *(tenant(f"x{n}", f"{n}-0", 10000) for n in "abc"), *pods)

    text = warnings({**deployment(14000), "kind": "DaemonSet"}, context, old=old, present=Present(pods))

    assert re.search(f"{STALLS}.*ask for less", text)
    assert "rollingUpdate" not in text


def test_a_daemon_sets_preview_looks_at_each_node_once(monkeypatch):
    looks = []
    monkeypatch.setattr("allocator.query.preview.exclusions", lambda spec, n: looks.extend(n) or exclusions(spec, n))
    context = context_of(*(node(name, CARD) for name in "abc"))

    assert "it fits on 3 of 3 nodes" in warnings({**deployment(1000), "kind": "DaemonSet"}, context, dry_run=True)
    assert [info.name for info in looks] == ["a", "b", "c"]


def test_a_rollout_that_can_preempt_does_not_stall():
    old = stored(deployment(8000, priority=10))
    running = own("p", 8000, "set")
    running["spec"]["priority"] = 10

    text = said(changed(old), old, [running], [replica_set_of(old)], others=[tenant("low", "n-0", 8000)])

    assert "it could preempt 1 lower-priority pod" in text
    assert STALLS not in text


def test_a_stateful_set_replaces_only_the_ordinals_from_its_partition():
    old = stored({**deployment(6000, replicas=3), "kind": "StatefulSet"})
    pods = [own(f"sample-{n}", 6000) for n in range(3)]

    def larger(partition):
        new = {**deployment(8000, replicas=3), "kind": "StatefulSet"}
        new["spec"]["updateStrategy"] = {"rollingUpdate": {"partition": partition}}
        return said(new, old, pods)

    assert "nothing to wait for" in larger(3)
    assert "3 of 3 replicas fit as its 1 old pod goes, counting 2" in larger(2)
    assert re.search("1 of 3 replicas fit.*the next would wait", larger(0))


@pytest.mark.parametrize(("policy", "says"), [("Allow", "would wait"), ("Forbid", "it fits"), ("Replace", "it fits")])
def test_a_cron_jobs_next_run_is_beside_the_present_one_only_if_its_policy_allows(policy, says):
    run = {"spec": {"template": {"spec": {"containers": [container("main", 14000)]}}}}
    cron = stored(manifest("batch/v1", "CronJob", {"concurrencyPolicy": policy, "jobTemplate": run}))

    assert says in said(cron, cron, [own("p", 14000, "job")])


def test_a_finished_job_needs_nothing_and_a_suspended_one_is_previewed_as_resumed():
    spec = {"template": {"spec": {"containers": [container("main", 14000)]}}}
    done = stored(manifest("batch/v1", "Job", spec), conditions=[{"type": "Failed", "status": "True"}])
    suspended = stored(manifest("batch/v1", "Job", {**spec, "suspend": True}))

    assert "nothing to wait for" in said(done, done, [])
    assert re.search("would run on node n.*\n.*when it is resumed", said(suspended, suspended, []))


def test_a_knative_revision_starts_beside_the_one_that_serves():
    template = deployment(14000)["spec"]["template"]
    old = stored(manifest("serving.knative.dev/v1", "Service", {"template": template}), latestCreatedRevisionName="r1")
    serving = [own("p", 14000, labels={"serving.knative.dev/revision": "r1"})]

    assert "nothing to wait for" in said(old, old, serving)
    assert re.search(f"{STALLS}.*scaled to zero", said(changed(old), old, serving))
    assert "would run on node n" in said(changed(old), old, [])


@pytest.mark.parametrize(("ready", "stalls"), [("r1", True), ("r2", False)])
def test_a_revision_that_keeps_some_traffic_is_no_rollout_once_the_newest_is_ready(ready, stalls):
    service = manifest("serving.knative.dev/v1", "Service", {"template": deployment(8000)["spec"]["template"]})
    old = stored(service, latestCreatedRevisionName="r2", latestReadyRevisionName=ready)
    first, second = ({"serving.knative.dev/revision": name} for name in ("r1", "r2"))
    pods = [own("a", 8000, labels=first), own("b", 8000, labels=second), own("c", 8000, card=None, labels=second)]

    text = said(old, old, pods)

    assert "the next would wait" in text
    assert (STALLS in text) == stalls


def test_an_inference_service_rolls_as_its_mode_does():
    old = stored(inference_service(14000), components={"predictor": {"latestCreatedRevision": "r1"}})
    raw = [own("p", 14000, labels={"component": "predictor"})]
    knative = [own("p", 14000, labels={"component": "predictor", "serving.knative.dev/revision": "r1"})]
    new = inference_service(14000, storageUri="s3://next")

    for pods in (raw, knative):
        assert "nothing to wait for" in said(old, old, pods)
    assert re.search(f"{STALLS}.*both Revisions", said(new, old, knative))
    assert f"spec.predictor.deploymentStrategy: {STALLS}" in said(new, old, raw)
    new["spec"]["predictor"]["deploymentStrategy"] = {"type": "Recreate"}
    assert "it fits as its 1 old pod goes" in said(new, old, raw)


def test_a_notebook_is_replaced_in_place():
    old = stored(manifest("kubeflow.org/v1", "Notebook", {"template": deployment(14000)["spec"]["template"]}))

    assert "it fits as its 1 old pod goes" in said(changed(old), old, [own("sample-0", 14000)])


@pytest.mark.parametrize(
    ("strategy", "stalls"),
    [
        ({"canary": {}}, True),
        ({"canary": {"maxSurge": 0}}, False),
        ({"canary": {"maxSurge": 0, "trafficRouting": {"nginx": {}}}}, True),
        ({"blueGreen": {"activeService": "sample"}}, True),
    ],
)
def test_an_argo_rollout_follows_its_strategy(strategy, stalls):
    spec = {**deployment(14000)["spec"], "strategy": strategy}
    old = stored(manifest("argoproj.io/v1alpha1", "Rollout", spec), currentPodHash="abc")
    pods, sets = [own("p", 14000, "set")], [replica_set_of(old)]

    assert "nothing to wait for" in said(old, old, pods, sets)
    assert (STALLS in said(changed(old), old, pods, sets)) == stalls


def test_without_its_pods_an_update_is_previewed_by_what_it_adds_and_says_what_it_left_out():
    context = context_of(node("n", CARD), own("a", 6000), own("b", 6000))
    old = deployment(6000, replicas=2)

    def unread(new):
        return warnings(new, context, old=old, dry_run=True)

    assert re.search(
        "(?s)would run on.*added to the 2.*not considered.*present pods", unread(deployment(6000, replicas=3))
    )
    assert re.search("(?s)nothing to wait for.*not considered: present pods", unread(old))
    assert re.search("(?s)1 of 2 replicas.*not considered.*would give back", unread(changed(old)))


JUNK = st.sampled_from([None, "", "x", "50%", "%", -1, 2**40, 1.5, True, [], [1], {}, {"a": []}])


@given(st.sampled_from([obj for obj, _ in every_kind(1000) if "." in obj["apiVersion"]]), st.data())
def test_no_value_in_a_custom_resource_breaks_the_preview_of_its_update(obj, data):
    keys = ["replicas", "selector", "maxSurge", "maxUnavailable", "maxReplicas", "matchExpressions", "type", "steps"]
    nests = ["strategy", "canary", "rollingUpdate", "deploymentStrategy", "components", "predictor"]
    junk = st.recursive(JUNK, lambda inner: st.dictionaries(st.sampled_from(keys + nests), inner), max_leaves=8)
    extra = data.draw(st.dictionaries(st.sampled_from(keys + nests[:1]), junk))
    new = stored({**obj, "spec": {**extra, **obj["spec"]}})
    old = {**stored(obj), "status": data.draw(junk)}

    if controller := CONTROLLERS.get((obj["apiVersion"].partition("/")[0], obj["kind"])):
        assert isinstance(controller.selector(new), str)
    assert "nothing is reserved" in said(new, old, [own("p", 1000, labels={"component": "predictor"})])


def test_percentages_round_as_kubernetes_rounds_them():
    assert [count("25%", 9, 3), count("25%", 9, 3, round_up=True), count("25%", 9, 4), count(2, 9)] == [0, 1, 1, 2]


def test_a_selector_is_written_as_the_api_server_reads_it():
    expressions = [{"key": "a", "operator": "NotIn", "values": ["x", "y"]}, {"key": "b", "operator": "DoesNotExist"}]
    workload = {"spec": {"selector": {"matchLabels": {"app": "web"}, "matchExpressions": expressions}}}
    controller = {"kind": "ReplicationController", "spec": {"selector": {"app": "web"}}}

    assert CONTROLLERS["apps", "Deployment"].selector(workload) == "app=web,a notin (x,y),!b"
    assert CONTROLLERS["", "ReplicationController"].selector(controller) == "app=web"


@pytest.mark.parametrize("owner", ["set", "another"])
def test_room_that_is_saved_for_the_workloads_own_new_pod_is_not_counted_against_it(owner):
    old = stored(deployment(14000, replicas=1))
    waiting = own("new", 14000, owner, card=None)
    record = Allocation("uid-new", "n", {"c0": (Grant("n-0", 14000),)})
    waiting["status"]["conditions"].append({"type": names.ROOM_SAVED, "message": record.encode()})

    text = said(changed(old), old, [own("p", 14000, "set"), waiting], [replica_set_of(old)])

    assert ("maxUnavailable: 1" if owner == "set" else "even without the old pods, 0 of 1") in text

"""Dry runs of gangs, over the real ledger. test_gangs_on_cluster.py holds them against what then happens."""

from allocator.query.view import LedgerView
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.native_quota import CHARGED
from tests.builders import MEMORY, node, pod, tenant
from tests.cluster import gpu_pod
from tests.webhook.gangs import (
    MIB,
    OPT_IN,
    gang,
    job,
    job_set,
    leader_worker_set,
    mpi_job,
    pytorch_job,
    replicated,
    replicated_job,
    rolling,
)
from tests.webhook.objects import quota
from tests.webhook.reviews import context_of, warnings
from tests.webhook.updates.test_rollouts import changed, own, replica_set_of, stored
from webhook.review import Present

NODES = [node(name, 16384, 16384, labels={"host": name}) for name in "ab"]
TWO_TAKEN = [tenant("x", "a-0", MIB), tenant("y", "a-1", MIB)]


def preview(obj, *pods, quotas=(), **review):
    context = context_of(*NODES, *pods, quotas=quotas, **OPT_IN)
    return warnings(obj, context, dry_run=True, **review).replace("\n... ", " ")


def member(name, card, annotations, **more):
    made = own(name, MIB, card=card, **more)
    made["metadata"]["annotations"] |= annotations
    return made


def test_a_gang_that_fits_is_told_where():
    assert preview(job(gang(4), 4)).splitlines() == [
        "gpuslice preview: gang 'Job/sample': all 4 members fit: 2 on a, 2 on b",
        "gpuslice preview: nothing is reserved; not considered: LimitRange defaults",
    ]


def test_of_a_gang_that_fits_in_part_nothing_is_said_to_run():
    said = preview(job(gang(3), 3), *TWO_TAKEN)

    assert "only 2 of 3 members fit, so none will start; the next would wait: needs 10000 MiB, most free" in said
    assert not any(words in said for words in ("would run", "replicas fit", "never"))


def test_pods_beyond_the_gang_are_counted_one_by_one():
    said = preview(job(gang(2), 5))

    assert "all 2 members fit" in said
    assert "4 of 5 replicas fit now" in said


def test_templates_of_one_gang_are_planned_together():
    assert "only 2 of 3 members fit" in preview(pytorch_job(gang(3), 2), *TWO_TAKEN)
    assert "other templates" not in preview(pytorch_job(gang(3), 2))


def test_a_member_with_no_gpu_counts_and_takes_no_card():
    said = preview(mpi_job(gang(3, "g"), 2), *TWO_TAKEN)

    assert "all 3 members fit: 2 on b" in said
    assert "room for its members with no GPU" in said


def test_only_the_first_of_several_groups_is_previewed():
    said = preview(leader_worker_set(2, replicas=3))

    assert "gang 'sample-0': all 2 members fit" in said
    assert "not considered: its 2 other gangs" in said


def test_a_huge_gang_is_not_planned_and_the_preview_says_so():
    assert "4 of 1024 members fit" in preview(job(gang(1024), 1024))
    assert "not considered: that its pods are placed as a gang" in preview(job(gang(1025), 1025))
    roles = job_set(*(replicated_job(name, gang(600, "g"), 600) for name in "ab"))
    assert "that its pods are placed as a gang" in preview(roles)


def test_a_pod_is_previewed_with_the_members_that_exist():
    new, others = gpu_pod("p", MIB, annotations=gang(3, "g")), [pod(n, MIB, annotations=gang(3, "g")) for n in "qr"]

    assert "would have 1 of its 3 members, and waits for 2 more; if those are alike, all 3 members fit" in preview(new)
    assert "gang 'g': all 3 members fit" in preview(new, *others)
    assert "gang 'g': only 2 of 3 members fit" in preview(new, *others, *TWO_TAKEN)


def test_a_pod_that_joins_a_running_gang_is_previewed_alone():
    said = preview(gpu_pod("p", MIB, annotations=gang(3, "g")), member("q", "a-0", gang(3, "g")))

    assert "would run on node" in said
    assert "gang" not in said


def test_members_that_keep_apart_are_planned_apart():
    term = {"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "g"}}}
    apart = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}

    assert "1 on a, 1 on b" in preview(job(gang(2), 2, labels={"app": "g"}, pod=apart))
    said = preview(job(gang(3), 3, labels={"app": "g"}, pod=apart))
    assert "ruled out by the members' affinity" in said
    assert "it can never be placed in this cluster" in said


def test_members_that_spread_are_planned_so():
    spread = {"maxSkew": 1, "topologyKey": "host", "whenUnsatisfiable": "DoNotSchedule"}
    evenly = {"topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": {"app": "g"}}}]}

    assert "2 on a, 2 on b" in preview(job(gang(4), 4, 1000, labels={"app": "g"}, pod=evenly))


def test_a_quota_with_too_little_left_stops_the_whole_gang():
    honoured = preview(job(gang(3), 3), TWO_TAKEN[0], quotas=[quota({f"limits.{MEMORY}": "30000"})])
    native = preview(job(gang(3), 3), quotas=[quota({CHARGED: "30000Mi"}, used={CHARGED: "1Mi"})])

    assert "only 2 of 3 members fit, so none will start" in honoured
    assert "its 3 new pods will wait: ResourceQuota gpu" in honoured
    assert "would lack members, so none will start: 2 of its 3 new pods fit under the quota" in native


def test_a_gang_that_never_gathers_is_not_said_to_fit():
    said = preview(replicated("StatefulSet", gang(2), 2))

    assert "would never be whole" in said
    assert " fit" not in said


def test_a_gang_is_told_of_evictions_only_if_all_of_it_then_fits():
    def urgent(size, **spec):
        return job(gang(size), size, pod={"priority": 5, **spec})

    pinned = tenant("z", "b-0", MIB, priority=9)
    pair = [member(name, card, gang(2, "low")) for name, card in (("x", "a-0"), ("y", "b-1"))]

    assert "it could preempt 1 lower-priority pod to place all of it" in preview(urgent(3), *TWO_TAKEN)
    assert "it could preempt 2 lower-priority pods" in preview(urgent(3), *pair)
    assert "preempt" not in preview(urgent(4), *TWO_TAKEN, pinned)
    assert "preempt" not in preview(urgent(3, preemptionPolicy="Never"), *TWO_TAKEN)


def test_victims_are_not_all_said_to_be_on_one_node_if_their_gang_spans_two():
    def said(second):
        pair = [member(name, card, gang(2, "low")) for name, card in (("x", "a-0"), ("y", second))]
        others = [tenant(card, card, MIB, priority=9) for card in sorted({"a-1", "b-0", "b-1"} - {second})]
        return preview(gpu_pod("p", MIB, priority=5), *pair, *others)

    assert "preempt 2 lower-priority pods on node a, " in said("a-1")
    assert "preempt 2 lower-priority pods on node a and elsewhere, " in said("b-0")


def update(annotations, replicas, strategy, change=changed):
    old = stored(replicated("Deployment", annotations, replicas, strategy=strategy))
    pods = [member(f"p{n}", card, annotations, owner="set") for n, card in enumerate(["a-0", "a-1", "b-0"][:replicas])]
    return preview(change(old), *pods, old=old, present=Present(pods, [replica_set_of(old)]))


def test_a_rollout_with_room_for_one_more_pod_stalls_if_its_gang_needs_three(monkeypatch):
    freed, plan = set(), LedgerView.preview_gang
    monkeypatch.setattr(LedgerView, "preview_gang", lambda *asked: freed.add(len(asked[-1].gone)) or plan(*asked))

    said = update(gang(3), 3, rolling(3, 0))

    # A plan is costly, and none is made for a maxUnavailable below the gang's size.
    assert freed == {0, 3}
    assert "this rollout will stall" in said
    assert "maxUnavailable: 3}" in said
    assert "stall" not in update({}, 3, rolling(3, 0))
    assert "once its old pods go: all 3 members fit" in update(gang(3), 3, rolling(0, 3))


def test_a_further_update_of_a_stalled_rollout_may_take_the_room_saved_for_the_pods_that_it_replaces():
    old = stored(replicated("Deployment", gang(3), 3, strategy=rolling(3, 0)))
    pods = []
    for n, card in enumerate(["a-0", "a-1", "b-0"]):
        waiting = member(f"w{n}", None, gang(3), owner="set")
        record = Allocation(f"uid-w{n}", card[0], {"c0": (Grant(card, MIB),)})
        waiting["status"]["conditions"].append({"type": names.ROOM_SAVED, "message": record.encode()})
        pods += [member(f"p{n}", card, gang(3), owner="set"), waiting]

    said = preview(changed(old), *pods, old=old, present=Present(pods, [replica_set_of(old)]))

    assert "maxUnavailable: 3}" in said and "once its old pods go" not in said


def test_a_rollout_that_never_gathers_its_gang_has_one_warning():
    warning, *lines = update(gang(2), 2, rolling(1, 0)).splitlines()

    assert warning.startswith("gpuslice: spec.strategy: the gang will wait for ever for its 2 members")
    assert all(line.startswith("gpuslice preview") and " fit" not in line for line in lines)


def test_a_named_gang_rolls_pod_by_pod_unless_its_name_changes():
    def renamed(old):
        new = changed(old)
        new["spec"]["template"]["metadata"]["annotations"][names.GANG] = "h"
        return new

    assert "3 of 3 replicas fit as its 3 old pods go" in update(gang(3, "g"), 3, rolling(1, 0))
    assert "gang" not in update(gang(3, "g"), 3, rolling(1, 0))
    assert "will wait for ever" in update(gang(3, "g"), 3, rolling(1, 0), renamed)


def test_a_replica_that_is_added_to_a_running_gang_is_previewed_alone():
    def scaled(old):
        return {**old, "spec": {**old["spec"], "replicas": 3}}

    assert "3 of 3 replicas fit now, counting 2 already placed" in update(gang(2), 2, {"type": "Recreate"}, scaled)

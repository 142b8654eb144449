"""What is said at apply of a gang that would wait for ever, and what is left unsaid of one that would not."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allocator.scheduling.placer import Placer
from gpuslice.core.gang import COSCHEDULING_GROUP
from gpuslice.core.native_quota import CHARGED
from gpuslice.core.settings.install import Settings
from tests.builders import MEMORY, node, pod, tenant
from tests.cluster import gpu_pod
from tests.webhook.gangs import (
    JOB_SET_EXCLUSIVE,
    LWS_EXCLUSIVE,
    MIB,
    OPT_IN,
    gang,
    job,
    job_set,
    leader_worker_set,
    mpi_job,
    pod_group,
    pytorch_job,
    ray_job,
    replicated,
    replicated_job,
    rolling,
    runtime,
    template,
    volcano_job,
)
from tests.webhook.objects import manifest, quota
from tests.webhook.reviews import admit, context_of
from webhook.offline import check_manifest, offline_context

ROOMY = node("n", *[16384] * 12)
SIZE = "spec.template.metadata.annotations[gpuslice.io/gang-size]"
IN_ORDER = {"startupPolicyOrder": "InOrder"}
AFTER_A = [{"name": "a", "status": "Ready"}]
ODD = [None, -1, 0, 10**9, "x", True, [], [None], {}, {"name": 1}]
FOUR = gang(4, "g")


def about_gangs(outcome):
    assert not outcome.problems, outcome.denial()
    return [warning for warning in outcome.warnings if "gang" in warning.message]


def said(obj, *others, quotas=(), **settings):
    return about_gangs(admit(obj, context_of(ROOMY, *others, quotas=quotas, **OPT_IN | settings))[1])


STUCK = {
    "parallelism": (job(gang(3), 2), SIZE, "only 2 pods can exist at once; set spec.parallelism to 3, or write"),
    "completions": (job(gang(3), 3, completions=2), SIZE, "set spec.completions to 3,"),
    "both": (job(gang(3), 1, completions=1), SIZE, "set spec.parallelism and spec.completions to 3,"),
    "cron job": (
        manifest("batch/v1", "CronJob", {"jobTemplate": {"spec": job(gang(3), 2)["spec"]}}),
        f"spec.jobTemplate.{SIZE}",
        "set spec.jobTemplate.spec.parallelism to 3",
    ),
    "replicas": (replicated("ReplicaSet", gang(3), 2), SIZE, "set spec.replicas to 3"),
    "roles": (pytorch_job(gang(4), 2), f"spec.pytorchReplicaSpecs.Master.{SIZE[5:]}", 'write "3"'),
    "ordered": (replicated("StatefulSet", gang(2), 2), "spec.podManagementPolicy", "write Parallel"),
    "ordered and named": (replicated("StatefulSet", FOUR, 3), "spec.podManagementPolicy", "write Parallel"),
    "rolling": (replicated("Deployment", gang(4), 4), "spec.strategy", "an update creates 2 new pods"),
    "leader ready": (leader_worker_set(2, startupPolicy="LeaderReady"), "spec.startupPolicy", "write LeaderCreated"),
    "exclusive group": (
        leader_worker_set(2, annotations=LWS_EXCLUSIVE),
        f"metadata.annotations[{next(iter(LWS_EXCLUSIVE))}]",
        "once their leader has a node",
    ),
    "workers without their leader": (
        leader_worker_set(3, worker=template(gang(3))),
        f"spec.leaderWorkerTemplate.workerTemplate.{SIZE[14:]}",
        "gangsFrom",
    ),
    "a job that leaves its job set's gang": (
        job_set(replicated_job("a", gang(1), 1), replicated_job("b", {}, 2)),
        "spec",
        "the other pods are not in it",
    ),
    "no gang after all": (
        job_set(replicated_job("a", {}, 1), replicated_job("b", {}, 2, dependsOn=AFTER_A)),
        "spec.replicatedJobs[1].dependsOn",
        "is not placed as a gang",
    ),
    "exclusive job": (
        job_set(replicated_job("a", gang(2), 2), annotations=JOB_SET_EXCLUSIVE),
        f"metadata.annotations[{next(iter(JOB_SET_EXCLUSIVE))}]",
        "until its first has a node",
    ),
    "in order": (
        job_set(replicated_job("a", FOUR, 2), replicated_job("b", FOUR, 2), startupPolicy=IN_ORDER),
        "spec.startupPolicy.startupPolicyOrder",
        "write AnyOrder",
    ),
    "depends on": (
        job_set(replicated_job("a", FOUR, 3), replicated_job("b", FOUR, 1, {}, dependsOn=AFTER_A)),
        "spec.replicatedJobs[1].dependsOn",
        "remove it",
    ),
    "behind a job that is no member": (
        job_set(
            *(replicated_job("a", FOUR, 2), replicated_job("b", {}, 1, {}), replicated_job("c", FOUR, 2)),
            startupPolicy=IN_ORDER,
        ),
        "spec.startupPolicy.startupPolicyOrder",
        "write AnyOrder",
    ),
    "a member that finishes first": (
        job_set(
            replicated_job("a", FOUR, 1, {}),
            replicated_job("b", FOUR, 3, dependsOn=[{"name": "a", "status": "Complete"}]),
        ),
        "spec.replicatedJobs[1].dependsOn",
        "ready or complete",
    ),
    "runtime": (runtime(dependsOn=AFTER_A), "spec.podGroupPolicy", "counts the pods of every Job"),
    "each job is a gang": (
        job_set(replicated_job("a", gang(4), 2, replicas=2)),
        f"spec.replicatedJobs[0].template.{SIZE}",
        "only 2 pods",
    ),
    "launcher": (
        mpi_job(FOUR, 3, launcherCreationPolicy="WaitForWorkersReady"),
        "spec.launcherCreationPolicy",
        "once the workers are ready",
    ),
    "too few for Ray": (ray_job(gang(4)), f"spec.rayClusterSpec.headGroupSpec.{SIZE[5:]}", "only 3 pods"),
    "task": (volcano_job(), "spec.tasks[1].dependsOn", "its 3 members"),
    "submitter": (ray_job(FOUR), "spec.submitterPodTemplate.metadata.annotations", "once the cluster is ready"),
}
FINE = {
    "job": job(gang(3), 3, completions=7),
    "more than the gang": job(gang(2), 5),
    "named across workloads": job(FOUR, 2),
    "no pods": replicated("StatefulSet", gang(3), 0),
    "parallel": replicated("StatefulSet", gang(3), 3, podManagementPolicy="Parallel"),
    "one ordered pod among others": replicated("StatefulSet", FOUR, 1),
    "recreate": replicated("Deployment", gang(3), 3, strategy={"type": "Recreate"}),
    "full surge": replicated("Deployment", gang(3), 3, strategy=rolling("100%", 0)),
    "old pods are members": replicated("Deployment", gang(3, "g"), 3),
    "roles": pytorch_job(gang(3), 2),
    "group": leader_worker_set(3, replicas=2),
    "leader with no GPU": leader_worker_set(3, template(mib={}), startupPolicy="LeaderReady"),
    "workers after a leader that is no member": leader_worker_set(
        3, template(gang(1)), template(gang(2)), startupPolicy="LeaderReady"
    ),
    "job set": job_set(replicated_job("a", {}, 2, replicas=2), replicated_job("b", {}, 1, {})),
    "a gang after a gang": job_set(*(replicated_job(name, gang(2), 2) for name in "ab"), startupPolicy=IN_ORDER),
    "after a member with no GPU": job_set(
        replicated_job("a", FOUR, 1, {}), replicated_job("b", FOUR, 3, dependsOn=AFTER_A)
    ),
    "exclusive by node selector": job_set(
        replicated_job("a", gang(2), 2),
        annotations=JOB_SET_EXCLUSIVE | {"alpha.jobset.sigs.k8s.io/node-selector": "true"},
    ),
    "runtime": runtime(),
    "launcher at once": mpi_job(FOUR, 3),
    "launcher not counted": mpi_job(gang(3, "g"), 3, launcherCreationPolicy="WaitForWorkersReady"),
    "no workers by default": mpi_job(gang(2), None),
    "Ray may add workers": ray_job(gang(4), enableInTreeAutoscaling=True),
    "task not counted": volcano_job(minAvailable=2),
    "submitter not counted": ray_job(gang(3, "g")),
}


@pytest.mark.parametrize(("obj", "path", "words"), STUCK.values(), ids=STUCK)
def test_a_gang_that_cannot_gather_is_warned_of_at_apply_and_in_a_file(obj, path, words):
    (warning,) = said(obj)

    assert warning.path == path
    assert words in warning.message
    assert about_gangs(check_manifest(obj, offline_context(Settings(**OPT_IN), ()), "default")) == [warning]


@pytest.mark.parametrize("obj", FINE.values(), ids=FINE)
def test_a_gang_that_can_gather_draws_no_warning(obj):
    assert said(obj) == []


def test_a_leader_worker_set_is_no_gang_without_the_setting():
    assert said(leader_worker_set(2, startupPolicy="LeaderReady"), gangsFrom=[]) == []


def test_members_that_exist_make_up_for_those_that_come_in_turn():
    others = [pod(f"p{n}", MIB, annotations=FOUR) for n in range(3)]

    assert said(replicated("StatefulSet", FOUR, 2), *others) == []
    assert said(replicated("StatefulSet", FOUR, 2), *others[1:]) != []


def test_check_reads_the_size_from_a_pod_group_among_the_files():
    ordered = replicated("StatefulSet", {}, 3)
    ordered["spec"]["template"]["metadata"]["labels"][COSCHEDULING_GROUP] = "g"

    def checked(*files):
        return about_gangs(check_manifest(ordered, offline_context(Settings(), (), files), "default"))

    assert "its 3 members" in checked(pod_group("g", 3))[0].message
    assert checked(pod_group("other", 3)) == checked(pod_group("g", 1)) == []


@settings(max_examples=80)
@given(st.integers(2, 8), st.integers(0, 4), st.integers(0, 4), st.integers(0, 4))
def test_a_rolling_update_is_warned_of_exactly_when_stepping_through_it_sticks(size, spare, surge, unavailable):
    replicas, unavailable = size + spare, unavailable or int(not surge)
    old, new = replicas, 0
    # No new pod is ready until the gang is whole.
    while new < size and (old + new < replicas + surge or old > max(0, replicas - unavailable)):
        old, new = (old, new + 1) if old + new < replicas + surge else (old - 1, new)

    found = said(replicated("Deployment", gang(size), replicas, strategy=rolling(surge, unavailable)))

    assert bool(found) == (new < size)


@pytest.mark.parametrize(
    ("key", "for_two", "for_three"),
    [
        ("pods", "2", "3"),
        ("count/pods", "2", "3"),
        ("requests.cpu", "1499m", "1500m"),
        ("limits.cpu", "5", "6"),
        ("memory", "2Gi", "3Gi"),
        (f"limits.{MEMORY}", "29999", "30000"),
        (CHARGED, "29999Mi", "30000Mi"),
    ],
)
def test_a_quota_that_admits_fewer_pods_than_the_gang_is_named(key, for_two, for_three):
    obj = job(gang(3), 4)
    resources = obj["spec"]["template"]["spec"]["containers"][0]["resources"]
    resources["limits"] |= {"cpu": "2", "memory": "1Gi"}
    resources["requests"] = {"cpu": "500m"}

    (warning,) = said(obj, quotas=[quota({key: for_two})])

    assert f"{key} in ResourceQuota gpu admits at most 2 of them" in warning.message
    assert said(obj, quotas=[quota({key: for_three})]) == []
    assert said(obj, quotas=[quota({key: for_two}, scopes=["Terminating"])]) == []


def test_a_bare_member_hears_of_a_quota_on_pods():
    member = gpu_pod("p", MIB, annotations=FOUR)

    assert "admits at most 3" in said(member, quotas=[quota({"pods": "3"})])[0].message
    assert said(member, quotas=[quota({"pods": "4"})]) == []


def test_a_gang_larger_than_the_cluster_is_warned_of():
    (warning,) = said(job(gang(13), 13))

    assert "even with no other pod on the GPU nodes, 12 of 13 members would fit" in warning.message


def test_a_real_apply_on_many_nodes_counts_without_the_policy(monkeypatch):
    context, looks = context_of(*(node(f"n{n}", 16384) for n in range(256)), tenant("x", "n0-0", MIB)), []
    best = Placer.best
    monkeypatch.setattr(Placer, "best", lambda *arguments: looks.append(1) or best(*arguments))

    (warning,) = about_gangs(admit(job(gang(257), 257), context)[1])

    assert "256 of 257 members would fit" in warning.message
    assert len(looks) <= 128 + 8


def _paths(value, keys=()):
    yield keys
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths(item, (*keys, key))


def assert_reviewed(obj, keys, value):
    part = changed = json.loads(json.dumps(obj))
    for key in keys[:-1]:
        part = part[key]
    part[keys[-1]] = value
    cluster = (node("n", 16384, 16384, labels={"host": "n"}), tenant("weak", "n-0", MIB, priority=-1))

    outcome = admit(changed, context_of(*cluster, quotas=[quota({"pods": "9", "cpu": "9"})], **OPT_IN), dry_run=True)[1]

    assert outcome.problems or all(len(line) <= 256 for line in outcome.warning_lines())


@settings(max_examples=100)
@given(st.sampled_from([obj for obj, *_ in STUCK.values()] + [*FINE.values()]), st.sampled_from(ODD), st.data())
def test_no_value_in_a_workload_breaks_its_review(obj, value, data):
    assert_reviewed(obj, data.draw(st.sampled_from([*_paths(obj["spec"], ("spec",))])), value)


@pytest.mark.parametrize("value", ODD, ids=repr)
def test_no_value_in_the_rules_among_members_breaks_their_preview(value):
    selector = {"matchLabels": {"app": "g"}, "matchExpressions": [{"key": "app", "operator": "In", "values": ["g"]}]}
    term = {"topologyKey": "host", "labelSelector": selector, "namespaces": ["default"]}
    pods = template(
        gang(2),
        labels={"app": "g"},
        affinity={"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
        topologySpreadConstraints=[{**term, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}],
        initContainers=[{"name": "i", "restartPolicy": "Always", "ports": [{"hostPort": 1, "protocol": "TCP"}]}],
    )
    obj = manifest(
        "kubeflow.org/v1", "PyTorchJob", {"pytorchReplicaSpecs": {"Worker": {"replicas": 2, "template": pods}}}
    )

    for keys in _paths(obj["spec"], ("spec",)):
        assert_reviewed(obj, keys, value)

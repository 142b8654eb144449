"""Gangs behind the real kube-scheduler."""

from collections import Counter
from contextlib import contextmanager

import pytest

from gpuslice.core import names
from gpuslice.core.gang import COSCHEDULING_GROUP, VOLCANO_GROUP
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import pod_path
from tests.allocator.gangs.test_groups import Volcano, pod_group
from tests.cluster import gpu_pod, metric, wait_for
from tests.faults.webhook import mutating_webhook, rules

CARD = 16384
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
HOST = "kubernetes.io/hostname"


@pytest.fixture
def cluster(use_cluster):
    return use_cluster({"partialGangSeconds": 3}, ("gpu-1=2x16384", "gpu-2=2x16384"))


def member(gang, index, size, limits=CARD, labels=None, **spec):
    annotations = {names.GANG: gang, names.GANG_SIZE: str(size)}
    return gpu_pod(f"{gang}-{index}", limits, annotations=annotations, labels={"job": gang, **(labels or {})}, **spec)


def members(gang, size, limits=CARD, **spec):
    return [member(gang, index, size, limits, **spec) for index in range(size)]


def placed(cluster):
    return Counter(pod["metadata"].get("labels", {}).get("job") for pod in cluster.placed())


def wait_whole(cluster, gang, size):
    wait_for(lambda: placed(cluster)[gang] == size, f"{size} members of {gang} to be placed")
    cluster.assert_not_overbooked()
    return Counter(pod["spec"]["nodeName"] for pod in cluster.placed(selector=f"job={gang}"))


def related(kind, labels):
    return {kind: {REQUIRED: [{"topologyKey": HOST, "labelSelector": {"matchLabels": labels}}]}}


def event(cluster, name, reason):
    found = lambda: next((each["message"] for each in cluster.events(name) if each.get("reason") == reason), None)  # noqa: E731
    return wait_for(found, f"the event {reason} on {name}")


def finish(cluster, name):
    cluster.api.patch(pod_path("default", name) + "/status", {"status": {"phase": "Succeeded"}})


@contextmanager
def refusing_bindings(cluster, refused, *, even_trials=False):
    """A webhook fails the Bindings of the pods whose names are in `refused` at the time."""

    def patch_for(binding):
        metadata = binding["metadata"]
        is_trial = '"gang"' not in metadata.get("annotations", {}).get(names.ALLOCATION, "")
        assert metadata["name"] != "probe" and (metadata["name"] not in refused or (is_trial and not even_trials))
        return []

    def is_in_effect():
        binding = {"metadata": {"name": "probe"}, "target": {"name": "gpu-1"}}
        with pytest.raises(KubeError) as error:
            cluster.api.create(pod_path("default", "probe") + "/binding", binding)
        return "webhook" in str(error.value)

    with mutating_webhook(cluster, patch_for, rules=rules("CREATE", "pods/binding")):
        wait_for(is_in_effect, "the webhook to take effect")
        yield


def test_of_two_interleaved_jobs_one_runs_whole_and_then_the_other(cluster):
    for index in range(2):
        for gang in "ab":
            cluster.create(member(gang, index, 3))
    cluster.wait_unschedulable("a-0", saying="gang 'a' is missing 1 of its 3 members")
    assert not cluster.placed()
    for gang in "ab":
        cluster.create(member(gang, 2, 3))
    wait_whole(cluster, "a", 3)
    cluster.wait_unschedulable("b-2", saying="gang 'b' lacks GPU room: 1 of its 3 waiting members would fit")
    assert metric(cluster.sandbox.leader(), "gpuslice_waiting_gangs", cause="room") == 1
    assert metric(cluster.sandbox.leader(), "gpuslice_waiting_pods") == 3
    # It holds nothing.
    cluster.create(gpu_pod("single", CARD))
    cluster.wait_placed("single")
    assert placed(cluster) == {"a": 3, None: 1}
    for index in range(3):
        finish(cluster, f"a-{index}")
    wait_whole(cluster, "b", 3)


def test_a_large_gang_is_placed_and_then_its_extras(cluster):
    cluster.create_all(member("a", index, 40, 1024) for index in range(44))
    wait_whole(cluster, "a", 44)


def test_a_launcher_counts_once_bound_and_a_gang_waits_for_quota(cluster):
    hard = {"hard": {"limits.nvidia.com/gpumem": str(CARD)}}
    quota = cluster.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": hard})
    wait_for(lambda: metric(cluster.sandbox.leader(), "gpuslice_namespace_memory_quota_bytes"), "the quota")
    wait_for(lambda: cluster.api.get(cluster.api.path_of(quota)).get("status"), "the quota to be counted")
    cluster.create_all([member("a", 0, 3), member("a", 1, 3)])
    cluster.wait_unschedulable("a-0", saying="is missing 1 of its 3 members")
    cluster.create(member("a", "launcher", 3, None, nodeName="gpu-1"))
    cluster.wait_unschedulable("a-0", saying=f"with 0 MiB used and {2 * CARD} MiB wanted")
    cluster.api.delete(cluster.api.path_of(quota))
    wait_whole(cluster, "a", 3)


def test_rules_that_only_kube_scheduler_weighs_end_in_a_placement(cluster):
    spread = {"maxSkew": 1, "topologyKey": HOST, "whenUnsatisfiable": "DoNotSchedule"}
    wish = {"weight": 1, "preference": {"matchExpressions": [{"key": HOST, "operator": "In", "values": ["gpu-2"]}]}}
    gangs = (
        members("apart", 2, 1024, affinity=related("podAntiAffinity", {"job": "apart"})),
        members("near", 3, 1024, affinity=related("podAffinity", {"job": "near"})),
        members(
            "spread",
            4,
            1024,
            topologySpreadConstraints=[{**spread, "labelSelector": {"matchLabels": {"job": "spread"}}}],
        ),
        members(
            "wish", 3, 1024, affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
        ),
        [member("led", index, 3, 1024, affinity=related("podAffinity", {"role": "leader"})) for index in (1, 2)],
        [member("led", 0, 3, 1024, labels={"role": "leader"})],
    )
    before = metric(cluster.sandbox.leader(), "gpuslice_gang_attempts_total", outcome="aborted")
    for pods in gangs:
        cluster.create_all(pods)
    assert wait_whole(cluster, "apart", 2) == {"gpu-1": 1, "gpu-2": 1}
    assert len(wait_whole(cluster, "near", 3)) == 1
    assert wait_whole(cluster, "spread", 4) == {"gpu-1": 2, "gpu-2": 2}
    assert wait_whole(cluster, "wish", 3) == {"gpu-2": 3}
    assert len(wait_whole(cluster, "led", 3)) == 1
    assert metric(cluster.sandbox.leader(), "gpuslice_gang_attempts_total", outcome="aborted") == before


def test_a_gang_that_kube_scheduler_cannot_pass_gives_up_its_room(cluster):
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}
    cluster.create_all([*members("a", 3)[:2], member("a", 2, 3, volumes=[volume])])
    cluster.wait_unschedulable("a-0", saying="waits for kube-scheduler to find a node for a-2")
    cluster.create_all(members("b", 4))
    wait_whole(cluster, "b", 4)


def test_a_binding_that_admission_refuses_is_found_before_any_is_sent(cluster):
    refused = {"a-1"}
    with refusing_bindings(cluster, refused, even_trials=True):
        cluster.create_all(members("a", 3))
        assert "a trial Binding of a-1 failed" in event(cluster, "a-1", "GangAborted")
        assert not cluster.placed()
        refused.clear()
        wait_whole(cluster, "a", 3)


def test_a_gang_that_stays_partial_is_evicted_as_its_budget_allows(cluster):
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"guarded": "yes"}}}
    kind = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    cluster.create({**kind, "metadata": {"name": "b"}, "spec": spec})
    refused = {"a-2"}
    with refusing_bindings(cluster, refused):
        cluster.create_all([member("a", 0, 3, labels={"guarded": "yes"}), member("a", 1, 3), member("a", 2, 3)])
        assert "was still without 1 member after 3 s" in event(cluster, "a-1", "GangEvicted")
        assert "disruption budget" in event(cluster, "a-0", "GangEvictionBlocked")
        wait_for(lambda: placed(cluster)["a"] == 1, "the evicted member to go")
        refused.clear()
        cluster.create(member("a", 3, 3))
        wait_whole(cluster, "a", 3)


def test_a_new_leader_finishes_or_evicts_a_partial_gang_and_spares_one_that_was_whole(cluster):
    cluster.create_all(members("shrunk", 3, 1024))
    wait_whole(cluster, "shrunk", 3)
    cluster.delete("shrunk-0")
    cluster.create(member("shrunk", 3, 3, nodeSelector={HOST: "none"}))
    refused = {"late-1", "stuck-1"}
    with refusing_bindings(cluster, refused):
        cluster.create_all(members("late", 2, 1024) + members("stuck", 2, 1024))
        wait_for(lambda: placed(cluster) == {"shrunk": 2, "late": 1, "stuck": 1}, "two partial gangs")
        cluster.sandbox.stop_serve()
        refused.remove("late-1")
        cluster.sandbox.start_serve()
        wait_for(lambda: placed(cluster) == {"shrunk": 2, "late": 2}, "one to be finished, and the other evicted")
    assert not any("deletionTimestamp" in pod["metadata"] for pod in cluster.placed())


def test_a_job_runs_to_its_last_short_wave(cluster):
    pod = member("a", 0, 3, restartPolicy="Never")
    template = {"metadata": {key: pod["metadata"][key] for key in ("labels", "annotations")}, "spec": pod["spec"]}
    spec = {"parallelism": 3, "completions": 5, "template": template}
    cluster.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}, "spec": spec})
    wait_whole(cluster, "a", 3)
    wait_for(lambda: all(pod["status"]["phase"] == "Running" for pod in cluster.pods()), "them to run")
    for each in cluster.pods():
        finish(cluster, each["metadata"]["name"])
    wait_whole(cluster, "a", 5)


def test_a_pod_group_gives_the_size_and_pods_without_one_are_placed_alone(cluster):
    cluster.create(gpu_pod("alone", CARD, labels={COSCHEDULING_GROUP: "nowhere"}))
    cluster.wait_placed("alone")
    volcano = Volcano(cluster.api)
    volcano.install()
    try:
        grouped = {"annotations": {VOLCANO_GROUP: "train"}, "labels": {"job": "a"}}
        group = cluster.create(pod_group(4))
        cluster.create_all(gpu_pod(f"a-{index}", CARD, **grouped) for index in range(3))
        cluster.wait_unschedulable("a-0", saying="is missing 1 of its 4 members")
        cluster.api.patch(cluster.api.path_of(group), {"spec": {"minMember": 3}})
        wait_whole(cluster, "a", 3)
    finally:
        volcano.remove()

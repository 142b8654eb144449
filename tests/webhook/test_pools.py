"""What admission says of pods that a declared pool could hold, over the real ledger."""

import pytest

from gpuslice.core import names
from gpuslice.core.native_quota import CHARGED
from tests.builders import COUNT, MEMORY, PERCENT, node, pool, tenant
from tests.cluster import gpu_pod
from tests.webhook.objects import deployment, manifest, quota
from tests.webhook.reviews import admit, context_of, denial, warnings
from tests.webhook.updates.test_rollouts import STALLS, changed, own, replica_set_of, stored
from webhook.review import Present

NO_GPU = node("cpu-only")
SMALL = node("small", 16000)
A100 = pool("a100", model="NVIDIA A100-SXM4-40GB", memoryMiB=40000)
T4 = pool("t4")
TAINT = {"key": "team", "value": "vision", "effect": "NoSchedule"}


def pod(limits, annotations=None, **spec):
    return gpu_pod("p", limits, annotations=annotations, **spec)


def member(name, *cards, pool="t4", **more):
    return node(name, *cards, labels={"pool": pool}, **more)


def preview(obj, *cluster, pools=(T4,), quotas=(), **review):
    outcome = admit(obj, context_of(NO_GPU, *cluster, pools=pools, quotas=quotas), dry_run=True, **review)[1]
    assert not outcome.problems, outcome.denial()
    return "\n".join([*map(str, outcome.warnings), *outcome.preview])


def gang(limits, size, **spec):
    template = deployment(limits, annotations={names.GANG: "g", names.GANG_SIZE: str(size)}, **spec)["spec"]["template"]
    return manifest("batch/v1", "Job", {"parallelism": size, "template": template})


@pytest.mark.parametrize("asking", [pod(30000), pod(999, {names.USE_MODELS: "A100"}), pod({MEMORY: 999, COUNT: 2})])
def test_a_pod_that_only_an_empty_pool_could_hold_is_admitted(asking):
    assert denial(asking, context_of(SMALL)).endswith("have an operator declare them in the setting pools")
    assert warnings(asking, context_of(SMALL, pools=[A100])) == ""


@pytest.mark.parametrize("cluster", [NO_GPU, SMALL])
def test_a_denial_counts_the_pools_and_names_them(cluster):
    context = context_of(cluster, pools=[A100, T4], headroomMiB=500)
    too_large = denial(pod(40000), context)
    assert "the largest card has 39500 MiB" in too_large and too_large.endswith(". Pools considered: a100, t4")
    assert "has NVIDIA A100-SXM4-40GB, Tesla T4" in denial(pod(1, {names.USE_MODELS: "H100"}), context)


@pytest.mark.parametrize("annotations", [{names.USE_UUIDS: "GPU-1"}, {names.MIG: "require"}])
def test_what_no_pool_can_declare_is_not_denied_while_no_gpu_node_is_known(annotations):
    settings = {"pools": [A100], "plugin": {"mig": True}}
    assert warnings(pod(1000, annotations), context_of(NO_GPU, **settings)) == ""
    assert "no card matches" in denial(pod(1000, annotations), context_of(SMALL, **settings))


def test_a_pools_own_nodes_count_in_place_of_its_declared_shape():
    joined, ready = member("a", pool="a100"), member("a", 39000, 39000, pool="a100")
    assert warnings(pod(40000), context_of(joined, pools=[A100])) == ""
    assert "write at most 39000" in denial(pod(40000), context_of(ready, pools=[A100]))


@pytest.mark.parametrize(
    ("limits", "spec", "mib"),
    [({PERCENT: 100}, {}, 141000), ({PERCENT: 50}, {}, 70500), ({PERCENT: 50}, {"nodeSelector": {"pool": "t4"}}, 8000)],
)
def test_a_part_of_a_card_is_charged_for_the_largest_pool_that_the_pod_may_use(limits, spec, mib):
    admitted, _ = admit(pod(limits, **spec), context_of(NO_GPU, pools=[T4, pool("h200", memoryMiB=141000)]))
    assert admitted["spec"]["containers"][0]["resources"]["limits"][names.TOTAL_MEMORY] == f"{mib}Mi"


def test_the_taints_of_an_empty_pool_are_in_the_way():
    context = context_of(SMALL, pools=[A100 | {"tolerations": [TAINT]}])
    assert 'add {key: "team", operator: Exists, effect: NoSchedule}' in warnings(pod(30000), context)
    assert warnings(pod(30000, tolerations=[TAINT]), context) == warnings(pod(1000), context) == ""


def test_a_resource_that_a_pool_declares_is_offered():
    pools = [T4 | {"resources": {"nvidia.com/gpu-nic": 1}}]
    asking = pod({MEMORY: 1000, "nvidia.com/gpu-nic": 1})
    assert "it would wait for 1 new node of pool t4" in preview(asking, pools=pools)
    assert context_of(NO_GPU, pools=pools).cluster.advertises("nvidia.com/gpu-nic")
    assert "would not hold it" in preview(asking)


FULL = [member("a", 16000, 16000), tenant("x", ["a-0", "a-1"], 16000)]
CPU = {MEMORY: 1000, "cpu": 40}


@pytest.mark.parametrize(
    ("obj", "cluster", "pools", "line"),
    [
        (pod(9000), [], [T4], "it would wait for 1 new node of pool t4"),
        (pod(9000), [], [A100, T4], "it would wait for 1 new node of pool t4"),
        (pod(30000), [], [A100, T4], "it would wait for 1 new node of pool a100"),
        (deployment(8000, replicas=5), [], [T4], "the 5 replicas left would wait for 2 new nodes of pool t4"),
        (deployment(8000, replicas=5), [SMALL], [T4], "the 3 replicas left would wait for 1 new node of pool t4"),
        (deployment(CPU, replicas=2), [], [T4], "the 2 replicas left would wait for 2 new nodes of pool t4"),
        (deployment(9000, replicas=8), [], [T4, A100], "3 new nodes of pool t4 and 1 new node of pool a100"),
        (
            deployment(9000, replicas=9),
            FULL,
            [T4],
            "2 new nodes of pool t4 would take 4 of the 9 replicas left; then pool t4 is at its maxNodes of 3",
        ),
        (deployment(9000, replicas=9000), [], [T4 | {"maxNodes": 5000}], "wait for at least 256 new nodes of pool t4"),
        (pod(9000), FULL, [T4 | {"maxNodes": 1}], "no new node would help: pool t4 is at its maxNodes of 1"),
        (pod({MEMORY: 1, "cpu": 65}), [], [T4], "no new node would help: a new node of pool t4 would not hold it"),
        (pod(1, nodeSelector={"zone": "a"}), [], [T4], "a new node of pool t4 does not match the pod's node selector"),
        (pod(1, nodeSelector={"zone": "a"}), [], [T4 | {"labels": {"zone": "a"}}], "1 new node of pool t4"),
        (pod(1), [], [T4 | {"tolerations": [TAINT]}], "a new node of pool t4 has the taint team:NoSchedule"),
        (gang(9000, 5), [], [T4], "it would wait for 3 new nodes of pool t4"),
        (gang(9000, 5), [SMALL], [T4], "it would wait for 2 new nodes of pool t4"),
        (gang(9000, 5), FULL, [T4], "no new node would help: pool t4 would have to exceed its maxNodes of 3"),
        (gang(9000, 130), [], [T4 | {"maxNodes": 99}], "it would wait for about 65 new nodes of pool t4"),
        (gang(9000, 8), [], [T4, A100], "it would wait for 1 new node of pool a100"),
    ],
)
def test_a_dry_run_says_what_pools_would_do(obj, cluster, pools, line):
    said = preview(obj, *cluster, pools=pools)
    assert line in said and "cannot be placed" not in said


def test_pools_are_not_mentioned_where_they_change_nothing():
    assert "pool" not in preview(deployment(8000, replicas=2), SMALL) + preview(gang(8000, 2), SMALL)


@pytest.mark.parametrize("hard", [{f"limits.{MEMORY}": "27000"}, {CHARGED: "27000Mi"}])
def test_no_node_is_promised_for_pods_that_a_quota_stops(hard):
    said = preview(deployment(9000, replicas=6), quotas=[quota(hard)])
    assert "2 new nodes of pool t4 would take 3 of the 6 replicas left; then" in said and "maxNodes" not in said
    assert "would wait for" not in preview(pod(9000), quotas=[quota({f"limits.{MEMORY}": "8000"})])
    assert "would wait for" not in preview(gang(9000, 4), quotas=[quota(hard)])


def test_a_gang_can_never_fit_only_beyond_max_nodes():
    assert "cannot be placed" not in preview(gang(9000, 7), SMALL)
    assert "every pool at its maxNodes, 7 of 8 members would fit" in preview(gang(9000, 8), SMALL)
    assert "every pool at its maxNodes, 6 of 7 members would fit" in preview(gang(9000, 7), *FULL)


def test_members_that_keep_apart_wait_for_a_node_each():
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "sample"}}}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    assert "it would wait for 3 new nodes of pool t4" in preview(gang(100, 3, affinity=apart))


@pytest.mark.parametrize(("max_nodes", "stalls"), [(1, True), (2, False)])
def test_a_rollout_does_not_stall_where_a_pool_would_grow(max_nodes, stalls):
    old = stored(deployment(9000, replicas=2))
    old["spec"]["strategy"] = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    pods = [own(f"old-{n}", 9000, "set", f"n-{n}") for n in range(2)]
    present, pools = Present(pods, [replica_set_of(old)]), [T4 | {"gpus": 1, "maxNodes": max_nodes}]

    said = preview(changed(old), member("n", 16000, 16000), *pods, pools=pools, old=old, present=present)

    assert (STALLS in said) == stalls
    # The second new pod takes the place of the first old one.
    assert ("is at its maxNodes of 1" if stalls else "would wait for 1 new node of pool t4") in said

"""Saved room behind the real kube-scheduler."""

from gpuslice.core import names
from gpuslice.core.pods import condition
from tests.cluster import gpu_pod, metric, wait_for

SETTINGS = {"reserveAfterSeconds": 1}
KEPT_OUT = "no room for it beyond what is saved"


def saved_for(cluster, name):
    return cluster.wait_pod(name, lambda pod: condition(pod, names.ROOM_SAVED), "have room saved")["message"]


def test_small_pods_stop_overtaking_a_large_one_and_a_failover_changes_nothing(use_cluster):
    cluster = use_cluster(SETTINGS)
    for name, mib in (("stays", 14000), ("first", 6000), ("second", 6000)):
        cluster.create(gpu_pod(name, mib))
        card = cluster.wait_placed(name).containers["main"][0].uuid
    cluster.create(gpu_pod("large", 16000))
    assert card in saved_for(cluster, "large")
    cluster.wait_unschedulable("large", saying="being saved for this pod")
    assert metric(cluster.sandbox.leader(), "gpuslice_saved_memory_bytes") == 16000 * 2**20
    cluster.create(gpu_pod("elsewhere", 2000))
    assert cluster.wait_placed("elsewhere").containers["main"][0].uuid != card
    cluster.create(gpu_pod("small", 4000))
    cluster.wait_unschedulable("small", saying=KEPT_OUT)

    cluster.sandbox.stop_serve()
    cluster.delete("first")
    cluster.sandbox.start_serve()
    cluster.create(gpu_pod("later", 4000))
    cluster.wait_unschedulable("later", saying=KEPT_OUT)
    cluster.delete("second")
    assert cluster.wait_placed("large").containers["main"][0].uuid == card
    cluster.wait_pod("large", lambda pod: not condition(pod, names.ROOM_SAVED), "lose the condition")
    cluster.assert_not_overbooked()


def test_room_is_saved_for_a_gang_once_it_is_whole_and_keeps_a_later_gang_out(use_cluster):
    def member(gang, number, mib):
        return gpu_pod(f"{gang}-{number}", mib, annotations={names.GANG: gang, names.GANG_SIZE: "2"})

    cluster = use_cluster(SETTINGS)
    cluster.create_all(gpu_pod(name, 10000) for name in "ab")
    wait_for(lambda: len(cluster.placed()) == 2, "both tenants to be placed")
    cluster.create(member("large", 0, 16000))
    cluster.wait_unschedulable("large-0", saying="is missing 1")
    assert not condition(cluster.pod("large-0"), names.ROOM_SAVED)
    cluster.create(member("large", 1, 16000))
    saved_for(cluster, "large-0")
    cluster.delete("a")
    cluster.create_all(member("small", number, 4000) for number in range(2))
    cluster.wait_unschedulable("small-0", saying="no room beyond what is saved for a longer wait: 32000 MiB on 2 cards")
    cluster.wait_unschedulable("large-1", saying="has room saved for it")
    cluster.delete("b")
    wait_for(lambda: len(cluster.placed()) == 2, "a gang to be placed")
    assert [each["metadata"]["name"] for each in cluster.placed()] == ["large-0", "large-1"]


def test_room_is_given_up_when_kube_scheduler_no_longer_passes_the_waiter(use_cluster):
    cluster = use_cluster(SETTINGS)
    cluster.create_all(gpu_pod(name, 10000) for name in "ab")
    wait_for(lambda: len(cluster.placed()) == 2, "both tenants to be placed")
    large = gpu_pod("large", {"nvidia.com/gpumem": 16000, "nvidia.com/gpu": 2})
    plain = gpu_pod("plain")
    for each in (large, plain):
        each["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "100"}
    cluster.create(large)
    saved_for(cluster, "large")
    cluster.create(gpu_pod("small", 4000))
    cluster.wait_unschedulable("small", saying=KEPT_OUT)
    cluster.create(plain)
    cluster.wait_placed("small")
    cluster.wait_pod("large", lambda pod: not condition(pod, names.ROOM_SAVED), "lose the condition")

"""What `serve` exports of each namespace."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from allocator.metrics import namespace_metrics
from allocator.state.reservation import Stage
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.inventory import Card
from gpuslice.core.quantity import MIB
from tests.allocator.backends.objects import pod_with
from tests.allocator.binding.handshake.players import CARD_MIB, PLAYERS, Tencent, Volcano
from tests.builders import bound, info_of, instances, ledger_of, node, pod, tenant

MEMORY, CORES, GPUS = "namespace_memory_granted_bytes", "namespace_cores_granted", "namespace_gpus_granted"


def parsed(pieces):
    """Metric, less `gpuslice_` -> its label values, joined by a slash, with the namespace first -> value."""
    found = {}
    for family in text_string_to_metric_families(b"".join(pieces).decode()):
        for sample in family.samples:
            labels = "/".join(sample.labels[key] for key in sorted(sample.labels, reverse=True))
            assert labels not in found.setdefault(sample.name.removeprefix("gpuslice_"), {})
            found[sample.name.removeprefix("gpuslice_")][labels] = sample.value
    return found


def exported(ledger):
    return parsed(namespace_metrics(ledger, current=True))


def inside(namespace, obj):
    return obj | {"metadata": obj["metadata"] | {"namespace": namespace}}


def quota(name, hard, **spec):
    return {"metadata": {"name": name, "namespace": "ml", "uid": name}, "spec": {"hard": hard, **spec}}


def test_each_share_counts_as_the_larger_of_its_memory_and_its_cores():
    ledger = ledger_of(
        node("a", 16000, 16000, Card("a-2", 2, "H100", 80000)),
        inside("ml", tenant("memory", "a-0", 8000, 10)),
        inside("ml", tenant("cores", "a-0", 1000, 75)),
        inside("web", tenant("both-models", ["a-1", "a-2"], 4000)),
    )
    assert exported(ledger) == {
        "ledger_current": {"": 1},
        MEMORY: {"ml": 9000 * MIB, "web": 8000 * MIB},
        CORES: {"ml": 85, "web": 0},
        GPUS: {"ml/Tesla T4": 1.25, "web/Tesla T4": 0.25, "web/H100": 0.05},
    }


@pytest.mark.parametrize(("memory", "headroom", "gpus"), [(15000, 1000, 1), (7500, 1000, 0.5), (16000, 16000, 1)])
def test_all_that_a_card_can_grant_is_one_gpu(memory, headroom, gpus):
    ledger = ledger_of(node("a", 16000), tenant("p", "a-0", memory), headroomMiB=headroom)
    assert exported(ledger)[GPUS] == {"default/Tesla T4": gpus}


def test_a_mig_instance_is_one_gpu_of_its_own_model():
    ledger = ledger_of(node("a", *instances("a", 4864, 20096)), tenant("p", "a-100", 4864))
    assert exported(ledger)[GPUS] == {"default/A100 MIG 4864": 1}


def test_an_init_container_is_not_added_to_the_app_that_follows_it():
    allocation = Allocation("uid-p", "a", {"i0": (Grant("a-0", 8000),), "c0": (Grant("a-0", 4000),)})
    ledger = ledger_of(node("a", 16000), bound(pod("p", 4000, init=[("init", 8000)]), allocation))
    assert exported(ledger)[GPUS] == {"default/Tesla T4": 0.5}


def test_a_pod_counts_from_its_binding_until_it_has_ended():
    ledger, running = ledger_of(node("a", 16000)), tenant("p", "a-0", 4000)
    ledger.reserve(info_of(pod("p", 4000), ledger), "a", ((0,),), Stage.BINDING, 0)
    assert exported(ledger) == {"ledger_current": {"": 1}}

    ledger.observe_pod(running)
    ledger.mark_terminating("uid-p", 0)
    assert exported(ledger)[GPUS] == {"default/Tesla T4": 0.25}

    ledger.observe_pod(running | {"status": {"phase": "Succeeded"}})
    assert exported(ledger) == {"ledger_current": {"": 1}}


def test_a_card_that_its_node_no_longer_lists_is_held_and_not_billed():
    found = exported(ledger_of(node("a", 16000), tenant("p", "a-7", 4000)))
    assert found[MEMORY] == {"default": 4000 * MIB} and GPUS not in found


@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize("player", [each() for each in PLAYERS], ids=lambda player: player.name)
def test_pods_of_either_scheduler_count_under_another_device_plugin(player, moving):
    limits, annotations = player.left_running("n", 0, 4096)
    theirs = pod_with(limits, name="theirs", annotations=annotations, phase="Running")
    record = Allocation("uid-ours", "n", {"c0": (Grant(player.card_id("n", 1), 2048, 50),)})
    ours = bound(pod_with(limits, name="ours", phase="Running"), record)
    objects = (with_uid(player.node("n").manifest()), inside("theirs", theirs), inside("ours", ours))
    found = exported(ledger_of(*objects, **player.settings, movingToOwnPlugin=moving))

    model = "NVIDIA-Tesla T4" if player.name in ("hami", "volcano-vgpu") else "unknown model"
    assert found[MEMORY] == {"theirs": 4096 * MIB, "ours": 2048 * MIB}
    assert found[CORES] == {"theirs": 10 if player.name == "tencent" else 0, "ours": 50}
    assert found[GPUS] == {f"theirs/{model}": 0.25, f"ours/{model}": 0.5}


@pytest.mark.parametrize(("player", "limits"), [(Tencent(), 100), (Volcano(), 1)], ids=["tencent", "volcano"])
def test_a_whole_card_from_another_scheduler_counts_whole(player, limits):
    resource = "volcano.sh/gpu-number" if player.name == "volcano" else player.trigger
    whole = pod_with({resource: limits}, annotations=player.left_running("n", 0, 0)[1], phase="Running")
    found = exported(ledger_of(with_uid(player.node("n").manifest()), whole, **player.settings))
    assert found[GPUS] == {"default/unknown model": 1}
    assert (found[MEMORY], found[CORES]) == ({"default": CARD_MIB * MIB}, {"default": 100})


def with_uid(manifest):
    return manifest | {"metadata": manifest["metadata"] | {"uid": "uid-n"}}


def test_the_lowest_cap_that_covers_every_pod_is_the_quota():
    ledger = ledger_of()
    ledger.observe_quota(quota("wide", {"limits.nvidia.com/gpumem": "16Gi", "limits.nvidia.com/gpucores": "150"}))
    ledger.observe_quota(quota("narrow", {"limits.nvidia.com/gpumem": "3k", "requests.nvidia.com/gpucores": "1"}))
    ledger.observe_quota(quota("jobs", {"limits.nvidia.com/gpucores": "5"}, scopes=["Terminating"]))
    assert exported(ledger) == {
        "ledger_current": {"": 1},
        "namespace_memory_quota_bytes": {"ml": 3000 * MIB},
        "namespace_cores_quota": {"ml": 150},
    }

    for namespace in ("ml", "web"):
        ledger.observe_quota(inside(namespace, quota(namespace, {"requests.gpuslice.io/total-memory": "2Gi"})))
    assert exported(ledger)["namespace_memory_quota_bytes"] == {"ml": 2048 * MIB, "web": 2048 * MIB}


def test_a_replica_that_is_not_current_reports_no_namespace():
    ledger = ledger_of(node("a", 16000), tenant("p", "a-0", 4000))
    assert parsed(namespace_metrics(ledger, current=False)) == {"ledger_current": {"": 0}}


def test_a_large_scrape_comes_in_pieces_between_which_the_ledger_may_change():
    numbers = range(450)
    tenants = [inside(f"team-{n}", tenant(f"p{n}", f"n{n}-0", 4000)) for n in numbers]
    ledger = ledger_of(*(node(f"n{n}", 16000) for n in numbers), *tenants)
    pieces = []
    for turn, piece in enumerate(namespace_metrics(ledger, current=True)):
        pieces.append(piece)
        ledger.observe_pod(inside(f"late-{turn}", tenant(f"late{turn}", f"unseen{turn}-0", 1)))
    assert max(piece.count(b"\n") for piece in pieces) < 250
    assert parsed(pieces)[GPUS] == {f"team-{n}/Tesla T4": 0.25 for n in numbers}

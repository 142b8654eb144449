"""Who lists nvidia.com/gpu, and which pods are refused for it."""

from dataclasses import replace

import pytest

from gpuslice.core.names import WHOLE_GPU
from gpuslice.core.settings.install import Settings, settings_from
from gpuslice.deviceplugin.allocate.handler import AllocateHandler
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint, Entry
from gpuslice.deviceplugin.kubelet.client import Kubelet
from gpuslice.deviceplugin.kubelet.owners import other_owners
from gpuslice.deviceplugin.kubelet.pod_lookup import whole_gpu_candidates
from gpuslice.deviceplugin.kubelet.slots import preferred_slots, slot_count
from gpuslice.deviceplugin.pods import Pod
from gpuslice.deviceplugin.whole_gpus import WholeGpuListing

CARD = "GPU-aaaaaaaa-0000-0000-0000-000000000000"
UNLISTED, OURS, THEIRS = (
    Checkpoint(),
    Checkpoint([Entry("uid", "main", WHOLE_GPU, ("gpuslice-0",))], {WHOLE_GPU: ["gpuslice-0", "gpuslice-1"]}),
    Checkpoint(registered={WHOLE_GPU: [CARD]}),
)
# As kubelet writes it after its own restart, or a plugin's.
EMPTIED = replace(OURS, registered={WHOLE_GPU: []})


@pytest.fixture
def start(tmp_path):
    """Starts the listing anew on one node. Its result takes a checkpoint, and gives (we list, cards are withheld)."""
    kubelet = Kubelet(tmp_path)
    kubelet.plugin_directory.mkdir()

    def started(wanted=True):
        listing = WholeGpuListing(
            kubelet, AllocateHandler(kubelet, None, None, None), lambda: None, lambda *_: None, wanted=wanted
        )

        def see(checkpoint, finished=(), has_cards=True):
            withheld = other_owners([CARD], listing.without_ours(checkpoint), finished, Settings())
            listing.review(checkpoint, finished, 256, has_cards=has_cards)
            return listing.pending, bool(withheld)

        return see

    return started


@pytest.mark.parametrize(
    ("settings", "lists"),
    [
        ({}, False),
        ({"wholeGpuPods": "claim"}, True),
        ({"wholeGpuPods": "claim", "plugin": {"listWholeGpus": False}}, False),
        ({"wholeGpuPods": "claim", "dialects": ["aliyun"]}, False),
        ({"wholeGpuPods": "claim", "devicePlugin": "hami", "movingToOwnPlugin": True}, False),
    ],
)
def test_it_is_listed_only_where_every_pod_that_names_it_is_ours(settings, lists):
    assert settings_from(settings).lists_whole_gpus is lists


def test_it_is_first_listed_with_a_card_and_after_a_restart_at_once(start):
    see = start()
    assert see(UNLISTED, has_cards=False) == (False, False)
    assert see(UNLISTED) == see(OURS) == (True, False)
    assert start()(EMPTIED, has_cards=False) == (True, False)


def test_another_plugin_keeps_the_name_until_kubelet_forgets_it_and_its_pods_end(start):
    see = start()
    assert see(UNLISTED) == (True, False)
    assert see(THEIRS) == see(EMPTIED) == start()(EMPTIED) == (False, True)
    held = Checkpoint([Entry("old", "main", WHOLE_GPU, (CARD,))])
    assert see(held) == (False, True)
    assert see(held, finished=["old"]) == (True, False)


def test_what_is_left_after_it_is_switched_off_withholds_no_card(start):
    start()(UNLISTED)
    see = start(wanted=False)
    assert see(EMPTIED) == see(replace(OURS, registered={})) == (False, False)
    assert see(EMPTIED) == (False, True)


def test_a_device_in_use_is_not_preferred():
    assert preferred_slots(["gpuslice-0", "gpuslice-1"], [], 1, OURS) == ["gpuslice-1"]


def test_every_device_in_use_is_listed_from_the_start():
    assert slot_count(0, 0, Checkpoint([Entry("uid", "main", WHOLE_GPU, ("gpuslice-3", "gpuslice-300"))])) == 301
    assert slot_count(0, 0, Checkpoint([Entry("uid", "main", "example.com/nic", ("300",))])) == 256


def asking(name, *with_slots, containers=("main",), **state):
    return Pod(name, "default", name, with_slots, whole_gpu_containers=containers, **state)


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([asking("bare"), asking("uid", "main")], ["bare"]),
        ([asking("bare"), asking("ended", "main", finished=True)], ["bare"]),
        # These ran before the name was listed.
        ([asking("bare"), asking("older", "main", started=True)], ["bare"]),
        ([asking("old", "main", started=True), asking("older", "main", started=True)], ["older"]),
        # kubelet has just refused one of the two, and the plugin waits for that to show.
        ([asking("bare"), asking("placed", "main")], ["bare", "placed"]),
        ([asking("bare"), asking("uid", "main", "second", containers=("main", "second"))], ["bare", "uid"]),
    ],
)
def test_a_call_is_in_doubt_only_between_a_container_with_a_slot_and_one_without(pods, expected):
    assert [each.pod.name for each in whole_gpu_candidates(pods, {pod.key: () for pod in pods}, OURS)] == expected

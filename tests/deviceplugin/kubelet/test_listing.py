"""Who lists nvidia.com/gpu, and which pods are refused for it."""

import asyncio
from dataclasses import replace

import pytest

from gpuslice.core.names import SLOT, WHOLE_GPU
from gpuslice.core.settings.install import Settings, settings_from
from gpuslice.deviceplugin.allocate.handler import UnknownSlot
from gpuslice.deviceplugin.allocate.verify import Refusal
from gpuslice.deviceplugin.allocate.whole_gpus import WholeGpuHandler, caller_without_slot
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint, Entry
from gpuslice.deviceplugin.kubelet.client import Kubelet
from gpuslice.deviceplugin.kubelet.owners import other_owners
from gpuslice.deviceplugin.kubelet.slots import preferred_slots
from gpuslice.deviceplugin.pods import NodePods, Pod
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
        listing = WholeGpuListing(kubelet, NodePods(None, "n"), lambda: None, lambda *_: None, wanted=wanted)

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


def asking(name, *containers, **state):
    return Pod(name, "default", name, containers, resources=frozenset({WHOLE_GPU}), **state)


@pytest.mark.parametrize(
    ("others", "refused"),
    [
        ([], True),
        ([asking("uid", "main")], True),
        # It ran before the name was listed.
        ([asking("older", "main", started=True)], True),
        ([asking("ended", "main", finished=True)], True),
        # kubelet may have refused the bare pod a moment ago, and be asking for one of these.
        ([asking("placed", "main")], False),
        ([asking("uid", "main", "second")], False),
    ],
)
def test_allocate_refuses_only_when_no_pod_with_a_slot_can_be_meant(others, refused):
    pods = [*others, bare := asking("bare")]
    assert caller_without_slot(pods, {pod.key: () for pod in pods}, OURS) == (bare if refused else None)
    assert caller_without_slot(pods, {pod.key: () for pod in others}, OURS) is None


def test_a_container_with_no_slot_never_starts(tmp_path, monkeypatch):
    kubelet = Kubelet(tmp_path)
    handler = WholeGpuHandler(kubelet, NodePods(None, "n"))
    entries = [*OURS.entries, Entry("uid", "main", SLOT, ("0",)), Entry("bare", "main", WHOLE_GPU, ("gpuslice-1",))]
    monkeypatch.setattr(kubelet, "checkpoint", lambda: Checkpoint(entries))
    asyncio.run(handler.before_start(["gpuslice-0"]))
    with pytest.raises(Refusal, match="gpuslice did not place it"):
        asyncio.run(handler.before_start(["gpuslice-1"]))
    with pytest.raises(UnknownSlot):
        asyncio.run(handler.before_start(["gpuslice-2"]))

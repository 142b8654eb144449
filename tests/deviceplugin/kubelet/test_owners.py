import json

import pytest

from gpuslice.core import names
from gpuslice.core.settings.install import settings_from
from gpuslice.deviceplugin.kubelet.checkpoint import FILE_NAME, Checkpoint, CheckpointError, Entry, read_checkpoint
from gpuslice.deviceplugin.kubelet.owners import other_owners

A, B, ELSEWHERE = (f"GPU-{digit * 8}-0000-0000-0000-000000000000" for digit in "abc")


def theirs(checkpoint, finished=(), **settings):
    return sorted(other_owners([A, B], checkpoint, finished, settings_from(settings)))


@pytest.mark.parametrize(
    ("resource", "ids", "expected"),
    [
        ("nvidia.com/gpu", [B], [B]),
        ("nvidia.com/gpu.shared", [f"{A}::0", f"{A}::1"], [A]),
        ("aliyun.com/gpu-mem", [f"{A}-_-0", f"{B}-_-0"], [A, B]),
        ("example.com/renamed", [f"{A}-3"], [A]),
        ("tencent.com/vcuda-core", ["tencent.com/vcuda-core-0"], [A, B]),
        ("nvidia.com/gpu", ["nvidia0"], [A, B]),
        # kubelet has restarted, and that plugin is not back yet.
        ("nvidia.com/gpu", [], [A, B]),
        ("nvidia.com/gpu", [ELSEWHERE], []),
        ("nvidia.com/gpu", [A.replace("GPU", "MIG")], []),
        ("example.com/nic", ["eth1"], []),
        (names.SLOT, ["0"], []),
    ],
)
def test_cards_that_another_plugin_advertises_are_its_own(resource, ids, expected):
    assert theirs(Checkpoint(registered={resource: ids})) == expected


def test_a_card_stays_taken_until_the_removed_plugins_pod_ends():
    checkpoint = Checkpoint([Entry("uid", "main", "nvidia.com/gpu", (B,))])
    assert theirs(checkpoint) == [B]
    assert theirs(checkpoint, finished={"uid"}) == []


def test_a_sharing_plugins_pod_may_be_on_any_card_unless_the_allocator_counts_it():
    checkpoint = Checkpoint([Entry("uid", "main", "nvidia.com/gpu", (f"{B}-7",))])
    assert theirs(checkpoint) == [A, B]
    assert theirs(checkpoint, devicePlugin="hami", movingToOwnPlugin=True) == []


def test_an_absent_or_empty_checkpoint_holds_nothing(tmp_path):
    assert read_checkpoint(tmp_path) == Checkpoint()
    (tmp_path / FILE_NAME).write_text(json.dumps({"Data": {"PodDeviceEntries": None, "RegisteredDevices": {}}}))
    assert not read_checkpoint(tmp_path).entries


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"Data": {"PodDeviceEntries": [{"PodUID": "a"}]}}'])
def test_a_checkpoint_in_an_unknown_form_is_an_error_and_not_empty(tmp_path, text):
    (tmp_path / FILE_NAME).write_text(text)
    with pytest.raises(CheckpointError, match=FILE_NAME):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(("ids", "taken"), [([A.replace("GPU", "MIG")], 1), (["0:0"], 2), ([], 2)])
def test_mig_instances_that_another_plugin_hands_out_are_its_own_and_no_other_card_is(ids, taken):
    instances = [uuid.replace("GPU", "MIG") for uuid in (A, B)]
    resource = "nvidia.com/mig-1g.5gb"
    held = Checkpoint([Entry("uid", "main", resource, tuple(ids or ["0:1"]))])
    for checkpoint in (Checkpoint(registered={resource: ids}), held):
        assert list(other_owners([A, B, *instances], checkpoint, (), settings_from({}))) == instances[:taken]

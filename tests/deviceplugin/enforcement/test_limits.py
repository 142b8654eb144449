"""What a container is held to, and how that rides in its edits."""

import pytest

from gpuslice.core.quantity import MIB
from gpuslice.core.settings.install import SettingsError, settings_from
from gpuslice.deviceplugin.delivery.container_edits import TOOLKIT_WAYS, edits_for, way_of
from gpuslice.deviceplugin.enforcement.limits import Limits, falls_short, limits_for, without_limits
from gpuslice.deviceplugin.proto.deviceplugin_pb2 import ContainerEdits
from tests.deviceplugin.builders import pod


def limits(grants, enforce, **others):
    holder = pod("p", {"main": grants, **others})
    settings = settings_from({"plugin": {"enforce": enforce}}).plugin
    return limits_for(holder, "main", holder.record.containers["main"], settings)


def test_a_container_has_its_own_share_and_its_pod_what_runs_at_once():
    others = {"init": [("GPU-a", 250)], "second": [("GPU-a", 200), ("GPU-b", 5)]}
    assert limits([("GPU-a", 100, 30)], ["memory"], **others) == Limits(
        "/var/lib/gpuslice/gpuslice-pods/uid-p/main", {"GPU-a": 30}, {"GPU-a": 100 * MIB}, {"GPU-a": 300 * MIB}
    )


def test_only_what_was_asked_for_is_limited():
    assert limits([("GPU-a", 100, 30)], []) is None
    compute = limits([("GPU-a", 100, 30)], ["compute"])
    assert (compute.cores, compute.memory_bytes, compute.pod_bytes) == ({"GPU-a": 30}, {}, {})


def test_mig_instances_and_the_cores_of_several_cards_are_left_alone():
    assert limits([("MIG-a", 100)], ["memory", "compute"]) is None
    both = limits([("MIG-a", 100, 30), ("GPU-b", 100, 30)], ["memory", "compute"])
    assert (both.cores, both.memory_bytes) == ({"GPU-b": 0}, {"GPU-b": 100 * MIB})


@pytest.mark.parametrize("way", TOOLKIT_WAYS)
def test_limits_survive_the_checkpoint_and_do_not_pass_for_a_way_of_delivery(way):
    grants = pod("p").record.containers["main"]
    edits = edits_for(grants, settings_from({"plugin": {"passCardsBy": way}}).plugin)
    assert Limits.saved_in(edits) is None
    mounts, wanted = [*edits.mounts], limits(grants, ["memory"])
    wanted.add_to(edits)
    saved = ContainerEdits.FromString(edits.SerializeToString())
    assert Limits.saved_in(saved) == wanted
    assert [mount.container_path for mount in saved.mounts if not mount.read_only] == ["/.gpuslice/state"]
    assert (way_of(without_limits(saved))[0], [*without_limits(saved).mounts]) == (way, mounts)


@pytest.mark.parametrize(
    ("then", "now", "cores", "short"),
    [
        ([], ["memory"], 0, True),
        (["compute"], ["memory"], 0, True),
        ([], ["compute"], 30, True),
        ([], ["compute"], 0, False),
        (["memory"], ["memory", "compute"], 30, False),
        (["memory"], [], 30, False),
    ],
)
def test_a_container_of_earlier_settings_falls_short_only_if_it_escapes_something(then, now, cores, short):
    assert falls_short(limits([("GPU-a", 1, cores)], then), limits([("GPU-a", 1, cores)], now)) is short


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"devicePlugin": "hami", "plugin": {"enforce": ["memory"]}}, "plugin.enforce: only our own"),
        ({"plugin": {"enforce": ["memory"], "strictCores": True}}, "strictCores: it needs compute"),
        ({"plugin": {"limitsDir": "limits"}}, "plugin.limitsDir: 'limits' is not a folder"),
        ({"plugin": {"limitsDir": "/var/.."}}, "limitsDir: name a folder of its own"),
    ],
)
def test_a_setting_that_could_do_nothing_is_refused(settings, words):
    with pytest.raises(SettingsError, match=words):
        settings_from(settings)

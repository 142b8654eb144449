import pytest

from gpuslice.core.settings.install import parse_settings, settings_from
from gpuslice.sandbox.chart import find_object, render
from gpuslice.sandbox.waiting import SandboxError
from tests.builders import pool
from tests.core.settings.test_pools import MISTAKES


def test_pools_reach_the_settings_file_whole(binaries):
    tolerations = [{"key": "nvidia.com/gpu", "operator": "Exists"}, {"key": "spot", "value": "true", "effect": None}]
    large = {"memoryMiB": 2_000_000, "memory": 2**40, "cpu": 7.5, "resources": {"ephemeral-storage": 10**12}}
    pools = [pool("a", **large, tolerations=tolerations), pool("b", labels={"gen": "1e3", "on": "yes", "none": ""})]
    written = {"pools": pools, "consolidation": {"enabled": True}}

    text = find_object(render(binaries, {"settings": written}), "ConfigMap", "gpuslice-settings")["data"][
        "settings.yaml"
    ]

    assert parse_settings(text.encode(), "the ConfigMap") == settings_from(written)


def test_a_change_of_pools_restarts_no_device_plugin(binaries):
    written = {"pools": [pool("a")], "consolidation": {"enabled": True}, "moveTimeoutSeconds": 5}
    before, after = (
        find_object(render(binaries, {"settings": each}), "DaemonSet", "gpuslice-device-plugin")
        for each in ({}, written)
    )

    assert before == after
    assert (
        settings_from(written).plugin_digest
        == settings_from({}).digest
        != settings_from({"headroomMiB": 1}).plugin_digest
    )


@pytest.mark.parametrize("written", [written for written, _ in MISTAKES])
def test_helm_refuses_what_serve_would(binaries, written):
    with pytest.raises(SandboxError, match="pools"):
        render(binaries, {"settings": written})

"""What the plugin's pod may do on its node."""

import pytest

from gpuslice.sandbox.chart import find_object, render


def plugin_pod(binaries, values):
    objects = render(binaries, values)
    spec = find_object(objects, "DaemonSet", "gpuslice-device-plugin")["spec"]["template"]["spec"]
    return spec, {volume["hostPath"]["path"] for volume in spec["volumes"] if "hostPath" in volume}


@pytest.mark.parametrize("way", [None, "direct", "envvar", "volume-mounts", "cdi"])
def test_only_envvar_is_unprivileged_and_needs_nvidias_runtime(binaries, way):
    spec, host_paths = plugin_pod(binaries, {"settings": {"plugin": {"passCardsBy": way}}})
    [container] = spec["containers"]
    variable = next(each["value"] for each in container["env"] if each["name"] == "NVIDIA_VISIBLE_DEVICES")
    rights = container["securityContext"]
    expected = (None, {"drop": ["ALL"]}, False, "all") if way == "envvar" else (True, None, True, "void")
    assert (rights.get("privileged"), rights.get("capabilities"), "/" in host_paths, variable) == expected
    assert "runtimeClassName" not in spec


def test_kubelets_root_moves_pod_resources_alone(binaries):
    _, host_paths = plugin_pod(binaries, {"devicePlugin": {"kubeletDir": "/var/lib/k0s/kubelet/"}})
    assert {"/var/lib/kubelet/device-plugins", "/var/lib/k0s/kubelet/pod-resources"} <= host_paths


@pytest.mark.parametrize("way", ["auto", "envvar"])
@pytest.mark.parametrize(
    ("plugin", "writable"),
    [
        ({}, set()),
        ({"enforce": ["compute"]}, {"/var/lib/gpuslice"}),
        ({"enforce": ["memory"]}, {"/var/lib/gpuslice", "/sys/fs/cgroup"}),
        ({"enforce": ["memory"], "driverLimit": False, "limitsDir": "/opt/limits/"}, {"/opt/limits"}),
        ({"limitsDir": "/var/lib/gpuslice"}, {"/var/lib/gpuslice"}),
    ],
)
def test_enforcement_brings_its_own_mounts_and_rights(binaries, way, plugin, writable):
    spec, _ = plugin_pod(binaries, {"settings": {"plugin": {"passCardsBy": way, **plugin}}})
    [container] = spec["containers"]
    sources = {volume["name"]: volume["hostPath"]["path"] for volume in spec["volumes"] if "hostPath" in volume}
    mounts = {sources[m["name"]]: m["mountPath"] for m in container["volumeMounts"] if not m.get("readOnly")}
    added = {path: at for path, at in mounts.items() if path not in ("/var/lib/kubelet/device-plugins", "/run/cdi")}
    assert added == {path: f"/host{path}" for path in writable}
    rights = ["SYS_ADMIN" if path == "/sys/fs/cgroup" else "DAC_OVERRIDE" for path in writable if way == "envvar"]
    assert container["securityContext"].get("capabilities", {}).get("add", []) == sorted(rights)


@pytest.mark.parametrize("way", ["auto", "envvar"])
def test_mig_lets_the_plugin_read_instances(binaries, way):
    spec, host_paths = plugin_pod(binaries, {"settings": {"plugin": {"passCardsBy": way, "mig": True}}})
    [container] = spec["containers"]
    monitors = {"name": "NVIDIA_MIG_MONITOR_DEVICES", "value": "all"} in container["env"]
    assert container["securityContext"]["privileged"]
    assert (monitors, "/" in host_paths) == (way == "envvar", way == "auto")

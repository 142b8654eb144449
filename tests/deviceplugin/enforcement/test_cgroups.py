"""Where kubelet keeps a pod's cgroup. The trees are folders here; test_on_a_real_kubelet has cgroupfs's real ones."""

import pytest

from gpuslice.deviceplugin.enforcement import cgroups

UID = "0f5a1c1e-7b1d-4c39-9e0a-52f1d3b6a7c8"
ESCAPED = UID.replace("-", "_")


def tree(root, pod, controllers="cpu memory dmem"):
    (root / pod).mkdir(parents=True)
    for folder in (root, *root.glob("**/")):
        (folder / "cgroup.controllers").write_text(controllers)


@pytest.mark.parametrize(
    "pod",
    [
        f"kubepods/pod{UID}",
        f"kubepods/burstable/pod{UID}",
        f"kubepods/besteffort/pod{UID}",
        f"kubelet/kubepods/besteffort/pod{UID}",
        f"kubepods.slice/kubepods-pod{ESCAPED}.slice",
        f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{ESCAPED}.slice",
        f"kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{ESCAPED}.slice",
        f"kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice/kubelet-kubepods-burstable-pod{ESCAPED}.slice",
    ],
)
def test_a_pods_cgroup_is_found_under_either_driver_and_any_qos_class(tmp_path, pod):
    tree(tmp_path, pod)
    assert cgroups.why_unusable(tmp_path) == ""
    assert cgroups.of_pod(cgroups.of_all_pods(tmp_path), UID) == tmp_path / pod
    assert cgroups.of_pod(cgroups.of_all_pods(tmp_path), UID.replace("0f", "1f")) is None


@pytest.mark.parametrize(
    ("pod", "controllers", "words"),
    [
        ("kubepods/a", "cpu misc", ""),
        ("kubepods/a", "cpu rdma", "neither the dmem"),
        ("k8s.io", "dmem", "cgroupsPerQOS"),
    ],
)
def test_a_tree_that_takes_no_limit_says_why(tmp_path, pod, controllers, words):
    assert "cgroup v2" in cgroups.why_unusable(tmp_path)
    tree(tmp_path, pod, controllers)
    reason = cgroups.why_unusable(tmp_path)
    assert words in reason and bool(reason) == bool(words)

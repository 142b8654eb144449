"""Finds the cgroups that kubelet makes for pods, under either cgroup driver. `root` is a cgroup v2 tree."""

from pathlib import Path

ROOT = "/sys/fs/cgroup"
# With the first the kernel keeps the driver's limit. With the second the driver counts for itself.
_CONTROLLERS = {"dmem", "misc"}
# kubelet's --cgroup-root adds levels above it, and under systemd a prefix to its name.
_ALL_PODS = [above + name for above in ("", "*/", "*/*/") for name in ("kubepods", "*kubepods.slice")]


def of_all_pods(root: Path) -> Path | None:
    return next((found for pattern in _ALL_PODS for found in sorted(root.glob(pattern))), None)


def of_pod(all_pods: Path, uid: str) -> Path | None:
    """A Guaranteed pod's cgroup is right below `all_pods`, and any other is below that of its QoS class."""
    names = (f"pod{uid}", f"*-pod{uid.replace('-', '_')}.slice")
    patterns = (above + name for above in ("", "*burstable*/", "*besteffort*/") for name in names)
    return next((found for pattern in patterns for found in all_pods.glob(pattern)), None)


def takes_limit(cgroup: Path) -> bool:
    try:
        return not _CONTROLLERS.isdisjoint((cgroup / "cgroup.controllers").read_text().split())
    except OSError:
        return False


def why_unusable(root: Path) -> str:
    """Why no pod's cgroup in this tree could take the driver's limit, with the fix. Empty if one could."""
    if not (root / "cgroup.controllers").exists():
        return "it does not use cgroup v2; boot it with systemd.unified_cgroup_hierarchy=1"
    if (all_pods := of_all_pods(root)) is None:
        return "kubelet makes no cgroups for pods; set its cgroupsPerQOS to true"
    if not takes_limit(all_pods):
        return f"cgroup {all_pods.name} has neither the dmem nor the misc controller; use Linux 6.14 or later"
    return ""

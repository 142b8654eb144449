"""Attributes the memory of NVML's processes to containers, through each process's cgroup."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpuslice.core.quantity import MIB
from gpuslice.deviceplugin.pods import Pod

# Whatever the runtime, the cgroup driver and the cgroup version, a container's path holds these.
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
_POD_UID = re.compile(r"pod([0-9a-f]{8}[-_][-_0-9a-f]{27})")


class Use(NamedTuple):
    """One container's memory use on one card."""

    pod: Pod
    container: str
    uuid: str
    used_bytes: int
    granted_bytes: int


@dataclass(frozen=True, slots=True)
class Usage:
    containers: list[Use]
    # By card, then by process ID: the bytes of processes in no pod.
    outside: Mapping[str, Mapping[int, int]]


def cgroup_of(pid: int) -> str:
    """Reads a process's cgroups, or "" if it has ended. NVML's process IDs are the host's, so this needs hostPID."""
    try:
        return Path(f"/proc/{pid}/cgroup").read_text(errors="replace")
    except OSError:
        return ""


def processes_by_container(
    pids: Iterable[int], pods: Collection[Pod], cgroup: Callable[[int], str] = cgroup_of
) -> dict[tuple[str, str], set[int]]:
    """Sorts processes by pod UID and container name, and leaves out those in no known container."""
    owners, found = _owners(pods), dict[tuple[str, str], set[int]]()
    for pid in pids:
        if owner := _owner(cgroup(pid), owners):
            found.setdefault(owner, set()).add(pid)
    return found


def pods_by_process(
    pids: Iterable[int], pods: Collection[Pod], cgroup: Callable[[int], str] = cgroup_of
) -> dict[int, Pod | None]:
    """Finds each process's pod, or None if it is in no known one. Leaves out those whose cgroup cannot be read."""
    by_uid, owners = {pod.uid: pod for pod in pods}, _owners(pods)
    return {
        pid: by_uid[owner[0]] if (owner := _owner(path, owners)) else _pod_in(path, by_uid)
        for pid in pids
        if (path := cgroup(pid))
    }


def tenants_by_cgroup(cgroups: Collection[str], pods: Collection[Pod]) -> dict[str, tuple[str, str]]:
    """Finds the pod UID and container of those cgroups that are a pod's. A container too new to know has no name."""
    by_uid, owners = {pod.uid: pod for pod in pods}, _owners(pods) if cgroups else {}
    in_pods = {path: (pod.uid, "") for path in cgroups if (pod := _pod_in(path, by_uid))}
    return in_pods | {path: owner for path in cgroups if (owner := _owner(path, owners))}


def measure(
    processes: Mapping[str, Mapping[int, int]], pods: Collection[Pod], cgroup: Callable[[int], str] = cgroup_of
) -> Usage:
    """Adds up each container's memory on each card. `processes` gives bytes by UUID and process ID."""
    by_uid = {pod.uid: pod for pod in pods}
    owners = _owners(pods)
    granted = {
        (pod.uid, container, grant.uuid): grant.memory_mib * MIB
        for pod in pods
        if pod.record and not pod.finished
        for container, grants in pod.record.containers.items()
        for grant in grants
        if grant.uuid in processes
    }
    used: Counter[tuple[str, str, str]] = Counter()
    outside: dict[str, dict[int, int]] = {uuid: {} for uuid in processes}
    for uuid, on_card in processes.items():
        for pid, amount in on_card.items():
            path = cgroup(pid)
            if owner := _owner(path, owners):
                used[*owner, uuid] += amount
            # Otherwise it may be in a container so new that its pod's status does not name it yet.
            elif _pod_in(path, by_uid) is None:
                outside[uuid][pid] = amount
    uses = [Use(by_uid[key[0]], key[1], key[2], used[key], granted.get(key, 0)) for key in {**granted, **used}]
    return Usage(uses, outside)


def _pod_in(cgroup: str, by_uid: Mapping[str, Pod]) -> Pod | None:
    return next(filter(None, (by_uid.get(uid.replace("_", "-")) for uid in _POD_UID.findall(cgroup))), None)


def _owners(pods: Collection[Pod]) -> dict[str, tuple[str, str]]:
    return {runtime_id: (pod.uid, name) for pod in pods for runtime_id, name in pod.container_ids.items()}


def _owner(cgroup: str, owners: Mapping[str, tuple[str, str]]) -> tuple[str, str] | None:
    return next((owners[found] for found in _CONTAINER_ID.findall(cgroup) if found in owners), None)

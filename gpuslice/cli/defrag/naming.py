"""Finds the pod that `--for` names."""

from collections.abc import Collection

from gpuslice.cli.explain.workloads import controller_kind, of_kind, pod_of_workload
from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.core.objects import Pod


def named_pod(written: str, namespace: str | None, own_namespace: str, everything: Collection[Pod]) -> Pod:
    """Reads the name as `explain` does. A workload stands for its newest waiting pod."""
    prefix, _, name = written.rpartition("/")
    is_namespace = namespace in (None, prefix) and any(pod["metadata"]["namespace"] == prefix for pod in everything)
    kind = "" if is_namespace else controller_kind(prefix)
    if prefix and not kind and namespace not in (None, prefix):
        raise GpusliceError(f"{quoted(prefix)} is no known kind, and -n names another namespace; leave one out")
    home = ("" if kind else prefix) or namespace or own_namespace
    _, pods = of_kind(kind, [], [pod for pod in everything if pod["metadata"]["namespace"] == home])
    named = (pod for pod in pods if pod["metadata"]["name"] == name and kind in ("", "Pod"))
    waiting = [pod for pod in pods if not pod["spec"].get("nodeName")]
    if found := next(named, None) or pod_of_workload(name, waiting) or pod_of_workload(name, pods):
        return found
    raise GpusliceError(
        f"namespace {quoted(home)} has no unfinished pod {quoted(name)}, nor a workload of that name with one; "
        "`gpuslice status` lists the pods that wait"
    )

"""Times the binding of pods, as the API server reports it."""

import re
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

from benchmarks.workload import NAMESPACE
from gpuslice.core.rawjson import Json
from gpuslice.kube.paths import pod_path
from gpuslice.kube.reflector import Reflector
from gpuslice.sandbox.control_plane import ControlPlane
from gpuslice.sandbox.probes import read
from gpuslice.sandbox.replica import Replica
from gpuslice.sandbox.waiting import wait_for


def quieten(plane: ControlPlane) -> None:
    """Stops whatever would watch the pods and is not being measured."""
    plane.nodes.act(start_pods=False, finish_deletions=False)
    plane.controller_manager.kill()
    plane.default_scheduler.kill()


@contextmanager
def first_nomination(plane: ControlPlane) -> Iterator[list[float]]:
    """Gains the monotonic time of the first nomination. The watch ends there, and so adds nothing to the load."""
    times: list[float] = []
    path, nominated = pod_path(NAMESPACE), {"fieldSelector": "status.nominatedNodeName!="}

    async def watch(version: str) -> None:
        while not times:
            async with aclosing(plane.api.kube.watch(path, version, nominated)) as events:
                async for event in events:
                    if event["type"] == "ADDED":
                        times.append(time.monotonic())
                        return
                    if event["type"] == "BOOKMARK":
                        version = event["object"]["metadata"]["resourceVersion"]

    stop = plane.background.keep_running(watch(plane.api.get(path, nominated)["metadata"]["resourceVersion"]))
    try:
        yield times
    finally:
        stop()


def nominations(replica: Replica, plane: ControlPlane) -> dict[str, int]:
    """How many nominations the replica has made so far, by outcome."""
    text = plane.background.call(read(f"{replica.status_url}/metrics", 60)) or ""
    found = re.findall(r'^gpuslice_nominations_total\{outcome="(\w+)"\} (\S+)$', text, re.MULTILINE)
    return {outcome: int(float(count)) for outcome, count in found}


@contextmanager
def bind_times(plane: ControlPlane) -> Iterator[dict[str, float]]:
    """Monotonic times by pod name, in order, filled in as the pods are bound."""
    times: dict[str, float] = {}

    def record(pod: Json) -> None:
        times.setdefault(pod["metadata"]["name"], time.monotonic())

    bound = {"fieldSelector": "spec.nodeName!="}
    reflector = Reflector(plane.api.kube, pod_path(NAMESPACE), record, lambda uid: None, bound)
    stop = plane.background.keep_running(reflector.run())
    try:
        wait_for(reflector.synced.is_set, "the list of bound pods")
        yield times
    finally:
        stop()

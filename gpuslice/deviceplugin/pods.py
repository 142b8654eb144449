"""Watches the pods bound to this node, and keeps the fields that the plugin needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant, allocation_of
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.gang import Gang, membership_of
from gpuslice.core.objects import Object
from gpuslice.core.pods import containers_of, controller_of, is_finished, is_unbacked_mirror
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.settings.install import Settings
from gpuslice.deviceplugin.metrics import UNREADABLE
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Conflict, NotFound
from gpuslice.kube.events import Subject
from gpuslice.kube.evictions import request_eviction
from gpuslice.kube.paths import PODS
from gpuslice.kube.reflector import Reflector

COMPONENT = "gpuslice-device-plugin"

_LIST_SECONDS = 5.0
_REMEMBERED_NAMES = 1024
_DEFAULT_SETTINGS = Settings()

CREATE_AGAIN = "create the pod again and let gpuslice place it"


@dataclass(frozen=True, slots=True)
class Pod:
    uid: str
    namespace: str
    name: str
    # The containers that ask for a slot, in the order that kubelet calls Allocate for them.
    gpu_containers: tuple[str, ...] = ()
    # kubelet has reported it admitted.
    started: bool = False
    finished: bool = False
    terminating: bool = False
    record: Allocation | None = None
    # Why its allocation record cannot be used.
    record_problem: str = ""
    held: tuple[Grant, ...] = ()
    # Container names by the runtime's ID.
    container_ids: Mapping[str, str] = field(default_factory=dict)
    runtime_class: str = ""
    # Those that any of its containers has a limit above zero for.
    resources: frozenset[str] = frozenset()
    # Its phase is Running, so its init containers are done.
    running: bool = False
    # Such as `StatefulSet notebook`, if it has one.
    controller: str = ""
    gang: Gang | None = None
    # Those that ask for nvidia.com/gpu, in the same order.
    whole_gpu_containers: tuple[str, ...] = ()

    @classmethod
    def read(cls, pod: Object, settings: Settings = _DEFAULT_SETTINGS) -> "Pod":
        """Reads a pod, and never fails: one with an unreadable record must keep its place in kubelet's order."""
        metadata, status = pod["metadata"], mapping(pod, "status")
        spec = {} if is_unbacked_mirror(pod) else mapping(pod, "spec")
        try:
            with confined("the pod"):
                record, problem = allocation_of(pod), ""
                held = record.held(spec) if record else ()
        except GpusliceError as error:
            record, held, problem = None, (), str(error)
        statuses = (
            mapping(container)
            for kind in ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
            for container in sequence(status, kind)
        )
        return cls(
            metadata["uid"],
            metadata["namespace"],
            metadata["name"],
            _asking_for(names.SLOT, spec),
            whole_gpu_containers=_asking_for(names.WHOLE_GPU, spec),
            started=bool(status.get("startTime")),
            finished=is_finished(pod),
            terminating="deletionTimestamp" in metadata,
            runtime_class=spec.get("runtimeClassName") or "",
            resources=frozenset(name for c in containers_of(spec) for name, n in c.limits.items() if str(n) != "0"),
            running=status.get("phase") == "Running",
            controller=_controller(pod),
            gang=member.gang if (member := membership_of(pod, settings)) else None,
            record=record,
            record_problem=problem,
            held=held,
            container_ids={
                str(c["containerID"]).rpartition("/")[2]: c.get("name", "") for c in statuses if c.get("containerID")
            },
        )

    @property
    def key(self) -> tuple[str, str]:
        return self.namespace, self.name

    @property
    def subject(self) -> Subject:
        return Subject("Pod", self.namespace, self.name, self.uid)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


async def evict(kube: Kube, pod: Pod) -> bool:
    """Evicts this pod, and no later one of its name. Returns False if it has gone already. Raises KubeError."""
    try:
        await request_eviction(kube, pod.namespace, pod.name, {"preconditions": {"uid": pod.uid}})
    except (NotFound, Conflict):
        return False
    return True


class NodePods:
    def __init__(self, kube: Kube, node_name: str, settings: Settings = _DEFAULT_SETTINGS) -> None:
        self._kube = kube
        self._settings = settings
        self._on_this_node = {"fieldSelector": f"spec.nodeName={node_name}"}
        self.reflector = Reflector(kube, PODS, self._changed, self._removed, self._on_this_node)
        # By UID. It can lag behind kubelet.
        self.watched: dict[str, Pod] = {}
        self._departed: dict[tuple[str, str], str] = {}
        UNREADABLE.set_function(lambda: sum(bool(p.record_problem) and not p.finished for p in self.watched.values()))

    async def list_now(self) -> dict[str, Pod]:
        """Lists the node's pods from the API server. Unlike `watched`, the result never lags behind kubelet."""
        listed = await self._kube.get(PODS, self._on_this_node, timeout=_LIST_SECONDS)
        return {pod["metadata"]["uid"]: Pod.read(pod, self._settings) for pod in listed.get("items") or ()}

    def current(self) -> Collection[Pod] | None:
        """The watched pods, or None while the watch does not work."""
        return self.watched.values() if self.reflector.synced.is_set() and not self.reflector.lag_seconds else None

    def await_kubelet(self) -> bool:
        """Whether a GPU pod is bound here and not admitted yet."""
        return any(pod.gpu_containers and not (pod.started or pod.finished) for pod in self.watched.values())

    def has_a_predecessor(self, pod: Pod) -> bool:
        """Whether an earlier pod on this node had the same namespace and name."""
        return self._departed.get(pod.key, pod.uid) != pod.uid

    def _changed(self, pod: Object) -> None:
        self.watched[pod["metadata"]["uid"]] = Pod.read(pod, self._settings)

    def _removed(self, uid: str) -> None:
        if pod := self.watched.pop(uid, None):
            self._departed.pop(pod.key, None)
            self._departed[pod.key] = uid
            if len(self._departed) > _REMEMBERED_NAMES:
                del self._departed[next(iter(self._departed))]


def _asking_for(resource: str, spec: Json) -> tuple[str, ...]:
    return tuple(c.name for c in containers_of(spec) if str(c.limits.get(resource, "0")) != "0")


def _controller(pod: Object) -> str:
    """The kind and name of what to scale down. A Deployment would undo a change to its ReplicaSet."""
    if not (owner := controller_of(pod)):
        return ""
    kind, name = owner["kind"], owner["name"]
    suffix = f"-{mapping(pod, 'metadata', 'labels').get('pod-template-hash')}"
    if kind == "ReplicaSet" and name.endswith(suffix):
        kind, name = "Deployment", name.removesuffix(suffix)
    return f"{kind} {name}"[:320]

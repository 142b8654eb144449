"""Each gang's size and members, as the pod watch shows them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from allocator.state.info import PodInfo, unbound_pod_info
from gpuslice.core.allocation import gang_tie_of
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.gang import Gang, membership_of
from gpuslice.core.objects import Pod
from gpuslice.core.pods import controller_of, was_refused
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.settings.install import Settings

_KEPT_FIELDS = (
    *("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "preemptionPolicy", "schedulerName"),
    "hostNetwork",
)


class Waiting(NamedTuple):
    """A member that has no node yet."""

    pod: PodInfo
    # Only what decides where it may go, and whether it may preempt.
    spec: Json
    labels: Json
    # Whether we choose its node. Any other member, such as a launcher with no GPU, counts once it is bound.
    ours: bool = True
    gated: bool = False
    # kube-scheduler has tried it and failed, so it may need a nudge.
    tried: bool = False
    # The UID of its controller.
    owner: str = ""


@dataclass(slots=True)
class GangState:
    gang: Gang
    # By UID, with a GPU or without. Terminating pods are in `bound`, and never in `waiting`.
    bound: dict[str, PodInfo] = field(default_factory=dict)
    waiting: dict[str, Waiting] = field(default_factory=dict)
    # By the UID of a bound member: some of those that its record says were to be bound with it.
    peers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Grow when a member is created or ungated, and when a running one ends or starts to terminate.
    joined: int = 0
    lost: int = 0
    # It is being preempted, and the evictions of some members have long been refused.
    eviction_stalled: bool = False

    @property
    def holds_cards(self) -> bool:
        return any(pod.grants and pod.ends_at is None for pod in self.bound.values())

    @property
    def running(self) -> list[PodInfo]:
        """The bound members that are not terminating."""
        return [pod for pod in self.bound.values() if pod.ends_at is None]

    @property
    def staying(self) -> list[PodInfo]:
        """The running members that are not about to be evicted. Only these count towards the gang's size."""
        return [pod for pod in self.running if self.eviction_stalled or not pod.evicted_after]

    @property
    def ready(self) -> list[Waiting]:
        """The members that we could place now, highest priority and then oldest first."""
        ready = (each for each in self.waiting.values() if each.ours and not each.gated)
        return sorted(ready, key=lambda each: (-each.pod.priority, each.pod.created, each.pod.name))


class Gangs:
    """Part of the ledger, which shows it every pod that names a gang."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Only gangs with a member are here.
        self.states: dict[Gang, GangState] = {}
        # Looks up a size that another object holds. Call `changed` when one changes.
        self.size_elsewhere: Callable[[Gang], int | None] = lambda _: None
        # Called when a gang's members or size have changed, also after its last member has gone.
        self.on_changed: list[Callable[[Gang], None]] = []
        self._by_uid: dict[str, GangState] = {}

    def of(self, uid: str) -> GangState | None:
        """The gang that the pod with this UID is in."""
        return self._by_uid.get(uid)

    def size(self, gang: Gang) -> int | None:
        """The largest size that a member states, or else another object's. With None, members are placed alone."""
        state = self.states.get(gang) or GangState(gang)
        # Those that wait come first: a workload that was scaled states its new size only in its new pods.
        pods = [each.pod for each in state.waiting.values()] or state.bound.values()
        size = max((pod.gang_size or 0 for pod in pods), default=0) or self.size_elsewhere(gang)
        return size if size and size > 1 else None

    def observe_unbound(self, pod: Pod) -> None:
        uid, waiting = pod["metadata"]["uid"], None
        if membership_of(pod, self._settings) and "deletionTimestamp" not in pod["metadata"]:
            try:
                with confined("the pod"):
                    waiting = waiting_member(pod, self._settings)
            except GpusliceError:
                waiting = None
        if waiting is None or waiting.pod.gang is None:
            self.forget(uid)
        elif (state := self._join(uid, waiting.pod.gang)).waiting.get(uid) != waiting:
            state.joined += uid not in state.waiting or state.waiting[uid].gated != waiting.gated
            state.waiting[uid] = waiting
            self.changed(state.gang)

    def set_bound(self, pod: PodInfo) -> None:
        if pod.gang is None:
            self.forget(pod.uid)
        else:
            state = self._join(pod.uid, pod.gang)
            known = state.bound.get(pod.uid)
            state.joined += state.waiting.pop(pod.uid, None) is None and known is None
            state.lost += known is not None and known.ends_at is None and pod.ends_at is not None
            state.bound[pod.uid] = pod
            self.changed(state.gang)

    def read_tie(self, pod: Pod) -> None:
        """Notes whom a bound member's record names."""
        uid = pod["metadata"]["uid"]
        if (state := self._by_uid.get(uid)) and uid not in state.peers and (tie := gang_tie_of(pod)):
            state.peers[uid] = tie.peers

    def forget(self, uid: str) -> None:
        if state := self._by_uid.pop(uid, None):
            gone = state.bound.pop(uid, None)
            state.lost += gone is not None and gone.ends_at is None
            state.peers.pop(uid, None)
            state.waiting.pop(uid, None)
            if not state.bound and not state.waiting:
                del self.states[state.gang]
            self.changed(state.gang)

    def changed(self, gang: Gang) -> None:
        for listener in self.on_changed:
            listener(gang)

    def _join(self, uid: str, gang: Gang) -> GangState:
        if uid in self._by_uid and self._by_uid[uid].gang != gang:
            self.forget(uid)
        state = self._by_uid[uid] = self.states.setdefault(gang, GangState(gang))
        return state


def waiting_member(pod: Pod, settings: Settings) -> Waiting:
    """Reads a pod that awaits a node."""
    (info, problems), spec = unbound_pod_info(pod, settings), pod["spec"]
    kept = {name: spec[name] for name in _KEPT_FIELDS if name in spec}
    for name in ("containers", "initContainers"):
        with_ports = (c for c in sequence(spec, name) if c.get("ports"))
        kept[name] = [{"ports": c["ports"], "restartPolicy": c.get("restartPolicy")} for c in with_ports]
    is_routed = spec.get("schedulerName", settings.scheduler_name) in settings.our_schedulers
    return Waiting(
        info,
        kept,
        mapping(pod, "metadata", "labels"),
        ours=is_routed and info.demand.request is not None and not problems,
        gated=bool(spec.get("schedulingGates")),
        tried=was_refused(pod),
        owner=controller_uid(pod),
    )


def controller_uid(pod: Pod) -> str:
    return str(controller_of(pod).get("uid", ""))

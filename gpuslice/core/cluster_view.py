"""What admission may ask about the cluster. The allocator answers; no answer reserves or writes anything."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from gpuslice.core.gang import Gang
from gpuslice.core.gang_preview import GangPreview, NewMembers
from gpuslice.core.growth import Growth
from gpuslice.core.native_quota import NativeQuota
from gpuslice.core.quota import Cap, CapUse, OverQuota
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import ContainerRequest, PodRequest

# In `Preview.not_considered`: the replicas that do not fit have a higher priority than some pod with a card.
PREEMPTION = "preemption"


@dataclass(frozen=True, slots=True)
class NeverFits:
    """Why no node could hold a request even if it were empty.

    selector  no card matches the pod's annotations; `models` lists those that exist
    memory    `container` wants more than the largest eligible card, which has `limit` MiB
    count     `container` wants more cards than the `limit` that any one node has large enough
    together  each container fits alone and no node holds them all; the largest eligible card has `limit` MiB
    """

    cause: Literal["selector", "memory", "count", "together"]
    container: ContainerRequest | None = None
    limit: int = 0
    models: tuple[str, ...] = ()
    # MIG instances are what the pod would have to use, and a container takes one of them whole.
    mig: bool = False
    # With `together`: they would fit but for their cores.
    cores: bool = False
    # Only the declared pools were judged, and the cluster may have other nodes.
    pools_only: bool = False


class CardSize(NamedTuple):
    memory_mib: int
    mig: bool


@dataclass(frozen=True, slots=True)
class PreviewCard:
    uuid: str
    index: int
    model: str
    granted_mib: int
    # Before this pod.
    free_mib: int


@dataclass(frozen=True, slots=True)
class Preview:
    """Where a pod would be scheduled now, for a dry run."""

    # None when the pod would wait.
    node: str | None
    containers: Mapping[str, tuple[PreviewCard, ...]]
    # Why the first replica that does not fit would wait, with numbers. Empty when all fit.
    shortfall: str
    replicas_fitting: int
    # Counting stopped early to answer in time, so more replicas may fit.
    at_least: bool = False
    # When it would wait: its node, and the pods (namespace/name) that it could evict, disruption budgets allowing.
    preemption: tuple[str, tuple[str, ...]] | None = None
    # Constraints that only kube-scheduler weighs, such as "pod affinity".
    not_considered: tuple[str, ...] = ()
    # Set when a cap is why the first replica that does not fit would wait. `used` includes the replicas before it.
    over_quota: OverQuota | None = None
    # Some of those that it could evict are on other nodes, because a gang goes whole.
    preempts_elsewhere: bool = False
    # When a replica would wait for room and pools are declared.
    growth: Growth | None = None

    @property
    def once_grown(self) -> "Preview":
        """The count of replicas as it would be when pools have added their nodes."""
        if (growth := self.growth) is None:
            return self
        # With no new node, the reason that the present ones give still holds.
        shortfall = growth.shortfall if growth.nodes or growth.over_quota else f"{self.shortfall}; {growth.shortfall}"
        counted = replace(self, replicas_fitting=growth.fitting, at_least=growth.at_least, growth=None)
        return replace(counted, shortfall=shortfall, over_quota=growth.over_quota)


class Turnover(NamedTuple):
    """The pods of a workload that make way for its new ones, by UID."""

    # These go whether or not a new pod is placed.
    gone: tuple[str, ...] = ()
    # One of these goes for each new pod that is placed, in this order. An unknown UID frees nothing.
    replaced: tuple[str, ...] = ()
    # Every GPU pod that is terminating has gone too, whoever owns it.
    eventually: bool = False
    # These have no node yet, and the new pods stand for them. So room that is saved for them is open to the new pods.
    waiting: tuple[str, ...] = ()


NO_TURNOVER = Turnover()


class ClusterView(Protocol):
    """What admission asks about the cluster. A method with a body is optional, and that body says "not known".

    The cards, taints and resources of a declared pool are known while it has no node.
    """

    def largest_card_mib(self, spec: Json, request: PodRequest) -> int | None:
        """The memory of the largest card that the pod's annotations, node selector and required affinity allow."""

    def card_sizes(self, spec: Json, request: PodRequest) -> Collection[CardSize]:
        """The sizes of all the cards that `largest_card_mib` chooses from."""
        return ()

    def card_models(self) -> Collection[str]:
        """The models of all known cards."""
        return ()

    def never_fits(self, request: PodRequest) -> NeverFits | None:
        """Why no node could hold the request even if empty. None if one could, or if no card is known."""

    def taints_in_the_way(self, spec: Json, request: PodRequest) -> Collection[tuple[str, str]]:
        """The key and effect of each taint to tolerate, if taints keep the pod off every node that could hold it."""
        return ()

    def advertises(self, resource: str) -> bool:
        """Whether any node has some of this resource."""

    def device_class_of(self, resource: str) -> str | None:
        """The name of the DeviceClass that serves this extended resource."""
        return None

    def nodes_for(self, spec: Json) -> Mapping[str, bool] | None:
        """The nodes that the pod's selector, affinity and tolerations allow, and whether each offers a GPU."""
        return None

    def native_quotas(self, namespace: str) -> Sequence[NativeQuota] | None:
        """The namespace's quotas that Kubernetes itself holds pods to."""
        return None

    def held_under(self, namespace: str, cap: Cap) -> int | None:
        """What the namespace's pods would count for against a cap, which need not be stored yet."""
        return None

    def default_priority_class(self) -> str:
        """The class that Kubernetes gives a pod which names none."""
        return ""

    def quota_uses(self, namespace: str) -> Sequence[CapUse] | None:
        """The namespace's `limits.` caps, whichever pods they cover, and the use of each."""
        return None

    def gang_size(self, gang: Gang) -> int | None:
        """The size that another object, such as a PodGroup, gives the gang."""
        return None

    def gang_members(self, gang: Gang) -> Collection[str]:
        """The UIDs of the gang's pods, bound or not, that are not terminating."""
        return ()

    def preview_gang(
        self, gang: Gang, size: int, new: Sequence[NewMembers], turnover: Turnover = NO_TURNOVER
    ) -> GangPreview | None:
        """Whether the gang would be placed now, with these pods added to it. No pod is `replaced` until it is."""
        return None

    def in_namespace(self, namespace: str) -> "ClusterView":
        """This view for the pods of one namespace, so that `preview` holds them to its caps."""
        return self

    def preview(self, spec: Json, request: PodRequest, replicas: int = 1, turnover: Turnover = NO_TURNOVER) -> Preview:
        """Where the replicas would be scheduled now. `spec` is a pod spec, or the partial one of a template."""

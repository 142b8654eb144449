"""Which taints keep a pod off every card, and which tolerations the API server will give a template's pods."""

from collections.abc import Callable, Iterable, Mapping

from allocator.state.info import NodeInfo, Taint
from allocator.state.predicates import is_selected, untolerated
from gpuslice.core import names
from gpuslice.core.objects import Pod
from gpuslice.core.other_plugins import needed_resources
from gpuslice.core.pods import containers_of
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.request.model import PodRequest
from gpuslice.core.settings.install import Settings

_BARRING = ("NoSchedule", "NoExecute")
# Kubernetes, autoscalers and node agents set these while a node starts, ails or leaves. No pod should tolerate them.
_PASSING = (
    *("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node.cilium.io/", "karpenter.sh/"),
    *("ToBeDeletedByClusterAutoscaler", "startup-taint.cluster-autoscaler.", "status-taint.cluster-autoscaler."),
)


def by_lasting_taints(nodes: Iterable[NodeInfo]) -> dict[tuple[Taint, ...], list[NodeInfo]]:
    """Groups nodes by the taints that set them aside for certain pods."""
    pools: dict[tuple[Taint, ...], list[NodeInfo]] = {}
    for node in nodes:
        lasting = (t for t in node.taints if t.effect in _BARRING and not t.key.startswith(_PASSING))
        pools.setdefault(tuple(sorted(lasting)), []).append(node)
    return pools


def fewest_to_tolerate(
    spec: Json, pools: Mapping[tuple[Taint, ...], list[NodeInfo]], could_hold: Callable[[NodeInfo], bool]
) -> tuple[Taint, ...]:
    """The fewest taints that bar the pod from a node that suits it. Empty if such a node is open, or none exists."""
    barred = [(tuple(untolerated(spec, taints, _BARRING)), nodes) for taints, nodes in pools.items()]
    # The pool that most nodes are in is the least likely to be another team's own.
    barred.sort(key=lambda pool: (len(pool[0]), -len(pool[1]), pool[0]))
    return next((taints for taints, nodes in barred if any(is_selected(spec, n) and could_hold(n) for n in nodes)), ())


class ExtendedResourceToleration:
    """Kubernetes' admission plugin of that name, which has a pod tolerate the taints named after its resources.

    It is off by default and on in most managed clusters, and no API says which. The newest GPU pod tells, because the
    plugin runs again after our webhook, and so also adds a toleration for the resource that we add.
    """

    def __init__(self) -> None:
        # None until a GPU pod has been seen.
        self.enabled: bool | None = None
        self._newest = ""

    def observe_pod(self, pod: Pod) -> None:
        created = pod["metadata"].get("creationTimestamp") or ""
        if created >= self._newest and _is_admitted(pod["spec"]):
            keys = (mapping(toleration).get("key") for toleration in sequence(pod["spec"], "tolerations"))
            self.enabled, self._newest = names.TOTAL_MEMORY in keys, created

    def applied(self, spec: Json, request: PodRequest, settings: Settings) -> Json:
        """The spec with the tolerations that its pods will have, taking the plugin to be on unless it was seen off."""
        if self.enabled is False or _is_admitted(spec):
            return spec
        written = (name for c in containers_of(spec) for name in (*c.limits, *c.requests) if "/" in name)
        added = (name for c in request.containers for name in needed_resources(c.share, settings))
        brought = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in sorted({*written, *added})]
        return {**spec, "tolerations": [*sequence(spec, "tolerations"), *brought]}


def _is_admitted(spec: Json) -> bool:
    return any(names.TOTAL_MEMORY in container.limits for container in containers_of(spec))

"""Which tolerations the API server will give a template's pods."""

from gpuslice.core import names
from gpuslice.core.objects import Pod
from gpuslice.core.other_plugins import needed_resources
from gpuslice.core.pods import containers_of
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.request.model import PodRequest
from gpuslice.core.settings.install import Settings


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

"""Reads the pods, settings and ledger once, for all of doctor's checks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from allocator.query.listing import load_ledger
from allocator.state.ledger import Ledger
from gpuslice.cli.doctor.diagnosis import CannotCheck
from gpuslice.cli.inspection.installs import NotInstalled, labels_of, read_settings
from gpuslice.cli.inspection.pod_state import list_events
from gpuslice.core.errors import GpusliceError
from gpuslice.core.names import COMPONENT_LABEL, INSTANCE_LABEL, NAME_LABEL, Install
from gpuslice.core.objects import Pod
from gpuslice.core.pods import is_finished
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import PODS, object_path
from gpuslice.sandbox.remote import is_surrounding_sandbox

NEW_SANDBOX = "A sandbox has no Helm release: end it, and run `gpuslice sandbox run` again. `--config` gives settings."


@dataclass(frozen=True)
class ClusterState:
    kube: Kube
    install: Install
    # Every pod, cut down to what the checks read.
    pods: list[Pod]
    _ledger: Ledger | None
    # Why there is no ledger.
    settings_error: str = ""

    @classmethod
    async def take(cls, kube: Kube, install: Install) -> "ClusterState":
        pods = [_trimmed(pod) async for page in kube.pages(PODS) for pod in page["items"]]
        try:
            settings = await read_settings(kube, install)
        except KubeError:
            raise
        except GpusliceError as error:
            cause = str(error) if isinstance(error, NotInstalled) else "; ".join(str(error).splitlines())
            return cls(kube, install, pods, None, cause)
        ledger, _ = await load_ledger(kube, settings)
        return cls(kube, install, pods, ledger)

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            raise CannotCheck("it needs the settings")
        return self._ledger

    @property
    def settings(self) -> Settings:
        return self.ledger.settings

    @property
    def kubectl(self) -> str:
        return f"kubectl -n {self.install.namespace}"

    @property
    def restore(self) -> str:
        """The fix for any object of the chart that was edited or deleted."""
        if self.in_sandbox:
            return NEW_SANDBOX
        release, namespace = self.install.name, self.install.namespace
        return f"Restore it with `helm upgrade {release} CHART -n {namespace} --reuse-values`, or apply the YAML again."

    @property
    def in_sandbox(self) -> bool:
        return is_surrounding_sandbox(self.kube.credentials.server)

    def is_ours(self, pod: Pod) -> bool:
        labels = labels_of(pod)
        of_release = (labels.get(NAME_LABEL), labels.get(INSTANCE_LABEL)) == ("gpuslice", self.install.name)
        return of_release and pod["metadata"]["namespace"] == self.install.namespace

    def own_pods(self, component: str) -> list[Pod]:
        return [p for p in self.live_pods() if self.is_ours(p) and labels_of(p).get(COMPONENT_LABEL) == component]

    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if not is_finished(pod) and "deletionTimestamp" not in pod["metadata"]]

    async def own_object(self, api_version: str, plural: str, name: str) -> Json | None:
        return await self.kube.find(object_path(api_version, plural, name, self.install.namespace))

    async def own_events(self, selector: str) -> list[Json]:
        return await list_events(self.kube, self.install.namespace, selector)


def _trimmed(pod: Pod) -> Pod:
    """Keeps only the fields that the checks read. Whole pods would take gigabytes in a large cluster."""
    if labels_of(pod).get(NAME_LABEL) == "gpuslice":
        return pod
    containers = [_only(container, "name", "image", "command", "args") for container in pod["spec"]["containers"]]
    return {
        "metadata": _only(pod["metadata"], "namespace", "name", "deletionTimestamp", "ownerReferences"),
        "spec": {**_only(pod["spec"], "nodeName"), "containers": containers},
        "status": _only(mapping(pod, "status"), "phase", "message"),
    }


def _only(obj: Mapping[str, object], *keys: str) -> Any:
    return {key: obj[key] for key in keys if key in obj}

"""The `admission` section of the settings: checks beyond the request itself, and the kinds that get them."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from gpuslice.core.settings.base import Section

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_STEP = r"(\*|[A-Za-z0-9_-]+)(\[[^\[\]]*\])*"


def _shaped(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


_PATH = rf"{_STEP}(\.{_STEP})*"
_ADVICE = "write a field path such as spec.template.spec or spec.groups[].template.spec"
FieldPath = Annotated[str, _shaped(_PATH, _ADVICE)]
# One that starts with a dot starts at the pod spec.
NearbyPath = Annotated[str, _shaped(rf"\.?{_PATH}", _ADVICE)]


class Inherited(Section):
    """A field that the controller copies into a pod spec which lacks it."""

    path: NearbyPath
    # Its name in the pod spec. By default, the path's last key.
    field: str | None = None


class PodLocation(Section):
    """Where a kind keeps one pod template, and how its controller makes pods of it.

    `[]` is every item of a list, `[name=x]` every item with that name, and `*` every value of a map.
    """

    spec: FieldPath
    # Where the other paths start, so that a kind which embeds another can reuse its entries.
    within: FieldPath | None = None

    # Paths in the spec of containers beside its `containers` list. "." is the spec itself.
    containers: tuple[str, ...] = ()
    # The name that the controller gives to such a container, unless it is in a list.
    container_name: str | None = None
    # The key under which such a container has its resources.
    resources_key: str = "resources"
    # The annotations that reach the pod; later ones win. By default, `metadata.annotations` beside the spec.
    annotations: tuple[NearbyPath, ...] | None = None

    # Fields with a replica count. The smallest of those that are set counts.
    replicas: tuple[NearbyPath, ...] = ()
    # Fields that bound that count.
    min_replicas: NearbyPath | None = None
    max_replicas: NearbyPath | None = None
    # A field that multiplies it: each replica is a group of that many pods.
    times: NearbyPath | None = None
    # Another template which, if it is written, gives one pod of each group.
    leader: NearbyPath | None = None

    # An object of the spec's own form, which supplies what the spec leaves out.
    defaults: FieldPath | None = None
    # The first that is set counts, for each field.
    inherits: tuple[Inherited, ...] = ()
    # A field that the controller copies into pods which name no scheduler.
    scheduler_name: NearbyPath | None = None
    # Strategic merge patches of the pod spec, as objects or as text; later ones win.
    patches: tuple[NearbyPath, ...] = ()
    # The controller replaces each {{...}} before it creates a pod.
    parameters: bool = False
    # The controller merges this template with another, so what it leaves out is no error.
    partial: bool = False
    # What else decides where these pods go, for the last line of a preview.
    not_considered: tuple[str, ...] = ()


class WorkloadKind(Section):
    group: Annotated[str, _shaped(rf"({_DNS_LABEL}(\.{_DNS_LABEL})*)?", "write an API group without its version")]
    kind: Annotated[str, _shaped(r"[A-Za-z][-A-Za-z0-9]*", "write a kind, such as CloneSet")]
    resource: Annotated[str, _shaped(_DNS_LABEL, "write the lower-case plural, such as clonesets")]
    pods: tuple[PodLocation, ...] = Field(min_length=1)


class AdmissionSettings(Section):
    # What to do about a container that asks for no GPU and sets NVIDIA_VISIBLE_DEVICES.
    stray_visible_devices: Literal["warn", "deny"] = "warn"
    # Namespaces in which that variable draws neither warning nor denial.
    exempt_namespaces: tuple[str, ...] = ("kube-system", "gpu-operator")
    # The RuntimeClass that GPU pods need where NVIDIA's is not the default container runtime.
    required_runtime_class: str | None = None
    # The webhook also sees pods that ask for no GPU, failing open, in case a later webhook gives them a GPU container.
    late_requests: bool = True
    # More kinds to check and preview. An entry for a built-in kind replaces it.
    workloads: tuple[WorkloadKind, ...] = ()

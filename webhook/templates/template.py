"""A pod, or the template of one, and where its fields are in the object that the user wrote."""

from dataclasses import dataclass, field

from gpuslice.core.errors import Finding
from gpuslice.core.field_path import Keys, MapKey, child, path_keys
from gpuslice.core.pods import Container
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.request.model import Origin

# Admission shares a thread with the allocator, and a valid pod could have a hundred thousand.
MOST_CONTAINERS = 1000
UNLESS_MERGED = " (unless the template that this one is merged with takes care of it)"


@dataclass(slots=True)
class PodTemplate:
    spec: Json
    annotations: Json
    spec_path: str = "spec"
    annotations_path: str = "metadata.annotations"
    is_pod: bool = False
    # None for a pod, and for a kind that gives no number.
    replicas: int | None = None
    # A controller merges it with another template.
    partial: bool = False
    # Fields that were gathered into `spec` and `annotations`: their path there -> their path in the object.
    moved: dict[str, str] = field(default_factory=dict)
    # The paths in the object of values that lost to another, such as a limit that a patch replaces.
    overridden: list[str] = field(default_factory=list)
    # Fields that may bear on a GPU request and cannot be read yet, each with the reason.
    deferred: list[Finding] = field(default_factory=list)
    # For the last line of a preview.
    not_considered: tuple[str, ...] = ()
    # How much was merged into `spec` from elsewhere, as a measure of the work that took.
    merged_bytes: int = 0
    # The LocalQueue in which Kueue admits its pods.
    queue: str = ""

    def path_of(self, container: Container, *keys: str | int) -> str:
        return child(self.spec_path, container.field, container.position, *keys)

    def resource_path(self, container: Container, name: str) -> str:
        """The path of a container's limit on a resource, or of its request if it has no limit."""
        return self.path_of(container, "resources", "limits" if name in container.limits else "requests", MapKey(name))

    def memory_as_written(self, origin: Origin) -> object:
        resources = mapping(self.spec[origin.field][origin.position], "resources")
        return (mapping(resources, "requests") | mapping(resources, "limits")).get(origin.dialect.resources["memory"])

    def keys_in_spec(self, finding: Finding) -> Keys:
        """A finding's keys relative to the pod spec. Empty for a finding outside the spec."""
        prefix = path_keys(self.spec_path)
        return finding.keys[len(prefix) :] if finding.keys[: len(prefix)] == prefix else ()

    def located(self, findings: list[Finding]) -> list[Finding]:
        """The findings, with each gathered field's path replaced by the one that the user wrote."""
        if not self.moved or not findings:
            return findings
        return [Finding(self.written_at(finding.keyed_path), finding.message) for finding in findings]

    def written_at(self, path: str) -> str:
        """Where the user wrote the field at `path`."""
        # Twice, because a field may come from the defaults, in a container that is then gathered.
        return self._source(self._source(path))

    def _source(self, path: str) -> str:
        keys = path_keys(path)
        for length in range(len(keys), 0, -1):
            if source := self.moved.get(child("", *keys[:length])):
                return child(source, *keys[length:])
        return path

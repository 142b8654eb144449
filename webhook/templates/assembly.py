"""Puts a pod template together from the parts of a workload, in the order that its controller would."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from gpuslice.core.field_path import Keys, MapKey, child, path_keys
from gpuslice.core.kueue import queue_of
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.settings.admission import PodLocation
from webhook.templates.field_paths import Found, find_all, spelled_out
from webhook.templates.merging import merge, read_layer
from webhook.templates.parameters import set_parameters_aside
from webhook.templates.template import MOST_CONTAINERS, PodTemplate

# These bound the time that one template can take.
_MOST_SOURCES = 64
_MOST_MOVED_KEYS = 1000
# Kueue does not read its label on these, only on what they make.
_NEVER_QUEUED = ("CronJob", "DaemonSet", "ReplicaSet", "ReplicationController")


def from_root(location: PodLocation, path: str) -> str:
    return f"{location.within}.{path}" if location.within else path


def assemble(workload: Json, location: PodLocation, spec: Found) -> PodTemplate:
    """The template whose pod spec is `spec`. The workload is not changed."""
    template = PodTemplate(
        dict(spec.value), {}, spec.path, partial=location.partial, not_considered=location.not_considered
    )
    assembly = _Assembly(workload, location, spec.choices, template)
    assembly.apply_defaults()
    assembly.gather_containers()
    assembly.gather_annotations()
    assembly.inherit()
    assembly.apply_patches()
    template.replicas = assembly.count_pods()
    template.queue = _queue(workload, path_keys(spec.path))
    if location.parameters:
        set_parameters_aside(template)
    return template


def _queue(workload: Json, spec_keys: Keys) -> str:
    """The first of Kueue's queues that is named on the way from the workload down to a pod spec."""
    part: Any = workload
    queue = "" if workload.get("kind") in _NEVER_QUEUED else queue_of(workload)
    for key in spec_keys[:-1]:
        # A path holds only the start of a very long key.
        part = part[key] if isinstance(part, list) and isinstance(key, int) else mapping(part).get(str(key))
        queue = queue or queue_of(part)
    return queue


@dataclass(slots=True)
class _Assembly:
    workload: Json
    location: PodLocation
    # What the wildcards in the spec's path stood for.
    choices: Keys
    template: PodTemplate

    def apply_defaults(self) -> None:
        for found in self._find(self.location.defaults):
            if (defaults := read_layer(self.template, found)) is not None:
                # Defaults for a container, as for Argo's `script`, do not give one to a template that has none.
                unused = {path_keys(path)[0] for path in self.location.containers if path != "."}
                unused -= self.template.spec.keys()
                kept = {key: each for key, each in defaults.items() if key not in unused or isinstance(each, list)}
                merge(self.template, kept, found.path, wins=False)

    def gather_containers(self) -> None:
        location, spec, moved = self.location, self.template.spec, self.template.moved
        if not location.containers or not isinstance(listed := spec.get("containers") or [], list):
            return
        containers = list(listed)
        # One too many is enough to be denied.
        for found in islice(self._find(*(f".{path}" for path in location.containers)), MOST_CONTAINERS + 1):
            if not isinstance(found.value, dict):
                continue
            at = child(self.template.spec_path, "containers", len(containers))
            given = None if found.choices else location.container_name
            name = given or found.value.get("name") or str(path_keys(found.path)[-1])
            containers.append({**found.value, "name": name, "resources": found.value.get(location.resources_key)})
            moved[at] = found.path
            if location.resources_key != "resources":
                moved[child(at, "resources")] = child(found.path, location.resources_key)
        if containers:
            spec["containers"] = containers

    def gather_annotations(self) -> None:
        template, paths = self.template, self.location.annotations
        if paths is None:
            paths = (f"{self.location.spec.rpartition('.')[0]}.metadata.annotations".lstrip("."),)
        sources = [found for found in islice(self._find(*paths), _MOST_SOURCES) if isinstance(found.value, dict)]
        if sources:
            template.annotations_path = sources[0].path
            template.annotations.update(sources[0].value)
        elif paths:
            last = self.location.spec + paths[-1] if paths[-1].startswith(".") else paths[-1]
            template.annotations_path = spelled_out(from_root(self.location, last), self.choices)
        for source in sources[1:]:
            for key in map(MapKey, islice(source.value, _MOST_MOVED_KEYS)):
                at = child(template.annotations_path, key)
                if key in template.annotations:
                    template.overridden.append(template.written_at(at))
                template.moved[at] = child(source.path, key)
            template.annotations.update(source.value)

    def inherit(self) -> None:
        fields = [(each.path, each.field) for each in self.location.inherits]
        for path, name in (*fields, (self.location.scheduler_name, "schedulerName")):
            for found in self._find(path):
                field = name or str(path_keys(found.path)[-1])
                if found.value and not self.template.spec.get(field):
                    self.template.spec[field] = found.value
                    # Every template inherits it anew, though copying is cheaper than merging.
                    self.template.merged_bytes += len(str(found.value)) // 8
                    self.template.moved[child(self.template.spec_path, field)] = found.path

    def apply_patches(self) -> None:
        # With no container there is no pod to patch, as for an Argo template that only lists steps.
        if self.template.spec.get("containers"):
            for found in islice(self._find(*self.location.patches), _MOST_SOURCES):
                if (patch := read_layer(self.template, found)) is not None:
                    merge(self.template, patch, found.path, wins=True)

    def count_pods(self) -> int | None:
        location = self.location
        count, least = self._number(*location.replicas), self._number(location.min_replicas)
        if least is not None:
            count = max(count or 0, least)
        if count is not None and (most := self._number(location.max_replicas)) is not None:
            count = min(count, most)
        size, led = self._number(location.times), any(self._find(location.leader))
        if size is None and not led:
            return count
        return (1 if count is None else count) * max((1 if size is None else size) - led, 0)

    def _number(self, *paths: str | None) -> int | None:
        """The smallest whole number at these paths. Knative's is an annotation, so a string."""
        texts = [str(found.value) for found in self._find(*paths) if isinstance(found.value, int | str)]
        return min((int(text) for text in texts if text.isascii() and text.isdigit() and len(text) <= 10), default=None)

    def _find(self, *paths: str | None) -> Iterator[Found]:
        for path in filter(None, paths):
            if path.startswith("."):
                for found in find_all(self.template.spec, path):
                    yield found._replace(path=child(self.template.spec_path, *path_keys(found.path)))
            else:
                yield from find_all(self.workload, from_root(self.location, path), self.choices)

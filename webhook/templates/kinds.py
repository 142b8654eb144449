"""The workload kinds that admission knows, and the pod templates inside an object of one."""

from collections.abc import Iterator, Mapping
from functools import cache

import yaml

from gpuslice.core.chart import chart_directory
from gpuslice.core.field_path import Keys, path_keys
from gpuslice.core.rawjson import Json
from gpuslice.core.settings.admission import WorkloadKind
from gpuslice.core.settings.install import Settings
from webhook.templates.assembly import assemble, from_root
from webhook.templates.field_paths import find_all
from webhook.templates.template import PodTemplate


@cache
def built_in_kinds() -> Mapping[tuple[str, str], WorkloadKind]:
    entries = yaml.safe_load((chart_directory() / "files" / "workloads.yaml").read_text(encoding="utf-8"))
    return {(kind.group, kind.kind): kind for kind in map(WorkloadKind.model_validate, entries)}


def is_kubernetes_own(group: str) -> bool:
    """Whether a workload's API group is built into Kubernetes. A CRD's group always has a dot."""
    return "." not in group


def workload_kind(group: str, kind: str, settings: Settings) -> WorkloadKind | None:
    added = (known for known in settings.admission.workloads if (known.group, known.kind) == (group, kind))
    return next(added, None) or built_in_kinds().get((group, kind))


def templates_in(workload: Json, kind: WorkloadKind) -> Iterator[PodTemplate]:
    """Yields each pod template. One that several entries match is read by the first."""
    seen: set[tuple[Keys, Keys]] = set()
    for location in kind.pods:
        for found in find_all(workload, from_root(location, location.spec)):
            if isinstance(found.value, dict) and (place := (path_keys(found.path), found.choices)) not in seen:
                seen.add(place)
                yield assemble(workload, location, found)

"""Runs admission on manifests from files, with no cluster."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jsonpatch

from gpuslice.core.cluster_view import NO_TURNOVER, ClusterView, NeverFits, Preview, Turnover
from gpuslice.core.errors import Finding
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.gang import Gang
from gpuslice.core.group_kinds import group_kinds
from gpuslice.core.names import Install
from gpuslice.core.native_quota import NativeQuota, read_native
from gpuslice.core.pods import MIRROR
from gpuslice.core.quota import CapUse, read_caps
from gpuslice.core.rawjson import Json, annotations_of, is_object, mapping
from gpuslice.core.request.model import PodRequest
from gpuslice.core.settings.install import Settings
from webhook.admission import mutate, validate
from webhook.context import Context
from webhook.outcome import Outcome
from webhook.review import Review
from webhook.templates.kinds import is_kubernetes_own, templates_in, workload_kind
from webhook.templates.template import PodTemplate
from webhook.validation.kind_names import mistyped_kind
from webhook.validation.limits import missing_limits
from webhook.validation.quotas import quota_warnings
from webhook.validation.resource_names import NVIDIAS_PARTS, WHOLE_GPU
from webhook.validation.unchecked import unchecked_fields, unchecked_object

_MIRROR_POD = Finding(
    child("metadata.annotations", MapKey(MIRROR)),
    "not checked, and given no card, because this makes it the mirror of a static pod; remove it",
)


@dataclass(frozen=True)
class NoCluster(ClusterView):
    """A ClusterView that knows no card, as in a cluster whose GPU nodes have yet to join."""

    offered: Collection[str] = ()
    # By namespace, from the quotas among the files. No pod uses them.
    honoured: Mapping[str, Sequence[CapUse]] = field(default_factory=dict)
    native: Mapping[str, Sequence[NativeQuota]] = field(default_factory=dict)
    # From the PodGroups among the files.
    gang_sizes: Mapping[Gang, int | None] = field(default_factory=dict)
    # Of a cluster with the declared pools and no node. The real one may have other cards, so it settles nothing.
    pools: ClusterView | None = None

    def largest_card_mib(self, spec: Json, request: PodRequest) -> int | None:
        return self.pools.largest_card_mib(spec, request) if self.pools else None

    def never_fits(self, request: PodRequest) -> NeverFits | None:
        never = self.pools.never_fits(request) if self.pools else None
        return replace(never, pools_only=True) if never else None

    def advertises(self, resource: str) -> bool:
        # Whether NVIDIA's own plugin runs somewhere cannot be known here, and it often does.
        return resource == WHOLE_GPU or bool(NVIDIAS_PARTS.fullmatch(resource)) or resource in self.offered

    def quota_uses(self, namespace: str) -> Sequence[CapUse]:
        return self.honoured.get(namespace, ())

    def native_quotas(self, namespace: str) -> Sequence[NativeQuota]:
        return self.native.get(namespace, ())

    def gang_size(self, gang: Gang) -> int | None:
        return self.gang_sizes.get(gang.group)

    def preview(self, spec: Json, request: PodRequest, replicas: int = 1, turnover: Turnover = NO_TURNOVER) -> Preview:
        return Preview(None, {}, "no node offers a GPU yet", 0)


def offline_context(
    settings: Settings,
    offered: Collection[str],
    manifests: Iterable[Json] = (),
    namespace: str = "default",
    pools: ClusterView | None = None,
) -> Context:
    """A context with no cluster. It has the quotas and groups among `manifests`, and nodes that list `offered`."""
    manifests = list(manifests)
    honoured: dict[str, list[CapUse]] = {}
    native: dict[str, list[NativeQuota]] = {}
    for quota in (each for each in manifests if (each.get("apiVersion"), each.get("kind")) == ("v1", "ResourceQuota")):
        home = _namespace_of(quota, namespace)
        honoured.setdefault(home, []).extend(CapUse(cap, 0) for cap in read_caps(quota, settings))
        native.setdefault(home, []).extend(filter(None, [read_native({**quota, "status": None})]))
    sizes = dict(_gang_sizes(manifests, settings, namespace))
    offered = {*offered, *(name for pool in settings.pools for name in pool.resources)}
    return Context(settings, NoCluster(offered, honoured, native, sizes, pools), Install(), in_a_hurry=False)


def _gang_sizes(manifests: Iterable[Json], settings: Settings, namespace: str) -> Iterator[tuple[Gang, int | None]]:
    kinds = {(kind.api_group, kind.plural): kind for kind in group_kinds(settings)}
    for each in filter(is_object, manifests):
        kind = kinds.get((each["apiVersion"].rpartition("/")[0], f"{each['kind'].lower()}s"))
        if kind and isinstance(mapping(each, "metadata").get("name"), str):
            for name, size in kind.sizes(each).items():
                yield Gang(_namespace_of(each, namespace), kind.convention, name), size


def _namespace_of(manifest: Json, default: str) -> str:
    written = mapping(manifest, "metadata").get("namespace")
    return written if written and isinstance(written, str) else default


class Skipped(Outcome):
    """The warnings about a document that admission does not read, and that seems to ask for a GPU."""


def check_manifest(manifest: Json, context: Context, namespace: str) -> Outcome | None:
    """Runs admission as if the manifest were created. None for a document unrelated to pods or GPUs."""
    settings = context.settings
    if not is_object(manifest):
        return _skipped(unchecked_object(manifest, settings, has_kind=False))
    group, kind = manifest["apiVersion"].rpartition("/")[0], manifest["kind"]
    review = Review(manifest, kind, group, namespace=_namespace_of(manifest, namespace))

    if (group, kind) == ("", "Pod"):
        outcome, templates = (
            _admit_pod(review, context),
            [PodTemplate(mapping(manifest, "spec"), annotations_of(manifest))],
        )
        if not outcome.problems:
            outcome.problems += missing_limits(PodTemplate(mapping(review.object, "spec"), {}), settings)
        if MIRROR in annotations_of(manifest) and unchecked_object(manifest, settings, has_kind=True):
            outcome.warnings.append(_MIRROR_POD)
    elif (workload := workload_kind(group, kind, settings)) is not None:
        outcome, templates = validate(review, context), list(templates_in(manifest, workload))
        if is_kubernetes_own(group):
            outcome.problems += [problem for template in templates for problem in missing_limits(template, settings)]
    elif (problem := mistyped_kind(group, kind)) is not None:
        return Outcome([problem])
    elif (group, kind) == ("", "ResourceQuota"):
        return Outcome(warnings=quota_warnings(manifest, review.namespace, context))
    else:
        return _skipped(unchecked_object(manifest, settings, has_kind=True))

    if not outcome.problems:
        is_custom = not is_kubernetes_own(group)
        outcome.warnings += unchecked_fields(manifest, templates, outcome.warnings, settings, is_custom=is_custom)
    return outcome


def _skipped(warnings: list[Finding]) -> Skipped | None:
    return Skipped(warnings=warnings) if warnings else None


def _admit_pod(review: Review, context: Context) -> Outcome:
    mutation = mutate(review, context)
    if mutation.problems:
        return mutation
    # Not in place: through a YAML alias, two containers can be one object.
    review.object = jsonpatch.apply_patch(_copy(review.object), mutation.patch, in_place=True)
    outcome = validate(review, context)
    outcome.warnings[:0] = mutation.warnings
    return outcome


def _copy(value: Any) -> Any:
    """Copies JSON deeply. Unlike deepcopy, it gives each YAML alias a copy of its own."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value

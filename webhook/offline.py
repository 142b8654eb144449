"""Runs admission on manifests from files, with no cluster."""

import difflib
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import jsonpatch

from gpuslice.core import names
from gpuslice.core.cluster_view import NO_TURNOVER, CardSize, NeverFits, Preview, Turnover
from gpuslice.core.errors import Finding, quoted
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.names import Install
from gpuslice.core.pods import containers_of
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.request.model import PodRequest
from gpuslice.core.request.shares import BYTES_FROM
from gpuslice.core.settings.install import Settings
from webhook.admission import mutate, validate
from webhook.context import Context
from webhook.mutation.quota import amount_of
from webhook.outcome import Outcome
from webhook.review import Review
from webhook.templates.kinds import built_in_kinds, templates_in, workload_kind
from webhook.templates.template import PodTemplate
from webhook.validation.resource_names import NVIDIAS_PARTS, WHOLE_GPU
from webhook.validation.warnings import MISPLACED_REQUEST


@dataclass(frozen=True)
class NoCluster:
    """A ClusterView that knows no card, as in a cluster whose GPU nodes have yet to join."""

    offered: Collection[str] = ()

    def largest_card_mib(self, spec: Json, request: PodRequest) -> int | None:
        return None

    def card_sizes(self, spec: Json, request: PodRequest) -> Collection[CardSize]:
        return ()

    def card_models(self) -> Collection[str]:
        return ()

    def never_fits(self, request: PodRequest) -> NeverFits | None:
        return None

    def taints_in_the_way(self, spec: Json, request: PodRequest) -> Collection[tuple[str, str]]:
        return ()

    def advertises(self, resource: str) -> bool:
        # Whether NVIDIA's own plugin runs somewhere cannot be known here, and it often does.
        return resource == WHOLE_GPU or bool(NVIDIAS_PARTS.fullmatch(resource)) or resource in self.offered

    def device_class_of(self, resource: str) -> str | None:
        return None

    def nodes_for(self, spec: Json) -> dict[str, bool]:
        return {}

    def preview(self, spec: Json, request: PodRequest, replicas: int = 1, turnover: Turnover = NO_TURNOVER) -> Preview:
        return Preview(None, {}, "no node offers a GPU yet", 0)


def offline_context(settings: Settings, offered: Collection[str]) -> Context:
    """A context with no cluster. `offered` are the extended resources that its nodes are taken to list."""
    return Context(settings, NoCluster(offered), Install(), in_a_hurry=False)


def check_manifest(manifest: Json, context: Context, namespace: str) -> Outcome | None:
    """Runs admission as if the manifest were created. None for an object unrelated to pods or GPUs."""
    settings = context.settings
    written = mapping(manifest, "metadata").get("namespace")
    group, kind = str(manifest["apiVersion"]).rpartition("/")[0], str(manifest["kind"])
    review = Review(manifest, kind, group, namespace=written if written and isinstance(written, str) else namespace)

    if (group, kind) == ("", "Pod"):
        outcome, specs = _admit_pod(review, context), [mapping(manifest, "spec")]
        if not outcome.problems:
            outcome.problems += _missing_limits(PodTemplate(mapping(review.object, "spec"), {}), settings)
    elif (workload := workload_kind(group, kind, settings)) is not None:
        templates = list(templates_in(manifest, workload))
        outcome, specs = validate(review, context), [template.spec for template in templates]
        if _is_kubernetes_own(group):
            outcome.problems += [problem for template in templates for problem in _missing_limits(template, settings)]
    elif (problem := _mistyped(group, kind)) is not None:
        return Outcome([problem])
    elif (group, kind) == ("", "ResourceQuota"):
        warnings = list(_quota_warnings(mapping(manifest, "spec", "hard"), settings))
        return Outcome(warnings=warnings) if warnings else None
    else:
        unread = [path for path in _unread_shares(manifest, "", set(), settings) if ".resources." in path]
        message = "not checked until its pods are created; add this kind to the setting admission.workloads"
        return Outcome(warnings=[Finding(unread[0], message)]) if unread else None

    if not outcome.problems:
        # The API server would refuse or drop a misindented request. Here it would pass for no request at all.
        read = {id(amounts) for spec in specs for c in containers_of(spec) for amounts in (c.limits, c.requests)}
        misplaced = (Finding(path, MISPLACED_REQUEST) for path in _unread_shares(manifest, "", read, settings))
        outcome.warnings = list(dict.fromkeys([*outcome.warnings, *misplaced]))
    return outcome


def _is_kubernetes_own(group: str) -> bool:
    """Whether a workload's API group is built into Kubernetes. A CRD's group always has a dot."""
    return "." not in group


def _missing_limits(template: PodTemplate, settings: Settings) -> list[Finding]:
    """Denies GPU requests that have no limit, as the API server would in a cluster."""
    return [
        Finding(template.resource_path(c, name), "Kubernetes requires a limit; move it to limits")
        for c in containers_of(template.spec)
        for name in c.requests
        if name in settings.resources and name not in c.limits
    ]


def _quota_warnings(hard: Json, settings: Settings) -> Iterator[Finding]:
    """Warns of ResourceQuota mistakes that Kubernetes accepts: an ignored key, or memory without a unit."""
    counted = f"requests.{names.TOTAL_MEMORY}"
    for key, value in hard.items():
        name = key.removeprefix("limits.")
        if name == names.TOTAL_MEMORY or name in settings.resources:
            # HAMi reads limits.nvidia.com/gpumem itself, so such quotas come along from there.
            is_memory = name == names.TOTAL_MEMORY or settings.resources[name][1] in ("memory", "memoryPercent")
            instead = f"{counted}, with a unit" if is_memory else f"requests.{name}"
            yield Finding(f"spec.hard[{key}]", f"Kubernetes ignores this key, so it caps nothing; write {instead}")
        elif key == counted and (amount := amount_of(value)) and amount < BYTES_FROM:
            yield Finding(f"spec.hard[{key}]", f"this is {amount} bytes; add a unit, such as {amount}Mi")


def _mistyped(group: str, kind: str) -> Finding | None:
    """Denies a misspelt kind or a wrong API group, which would otherwise be skipped unchecked."""
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", kind))).lower()
    known = (("", "Pod"), *built_in_kinds())
    own = _is_kubernetes_own(group)
    if own and (home := next((g for g, name in known if name == kind and _is_kubernetes_own(g)), None)) is not None:
        return Finding("apiVersion", f"{kind} is not in this API group; write {f'{home}/v1'.lstrip('/')}")
    siblings = {name.lower(): name for its_group, name in known if its_group == group}
    # Other projects add kinds to their groups, so there a similar name may be a real one.
    close = difflib.get_close_matches(letters[:100], siblings, n=1, cutoff=0.85 if own else 1)
    return Finding("kind", f"{quoted(kind)} is not a kind; write {siblings[close[0]]}") if close else None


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


def _unread_shares(value: object, path: str, read: set[int], settings: Settings) -> Iterator[str]:
    """The path of each of our resource names in `value`, except in the mappings whose id is in `read`."""
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from _unread_shares(item, child(path, position), read, settings)
    elif isinstance(value, dict) and id(value) not in read:
        for key, item in value.items():
            # A count's name is also used as a node label.
            if key in settings.resources and (settings.resources[key][1] != "count" or ".resources." in f"{path}."):
                yield child(path, MapKey(key))
            elif isinstance(item, dict | list) and (path or key != "status"):
                yield from _unread_shares(item, child(path, key[:100]), read, settings)

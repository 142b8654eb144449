"""Builds the patch that sends a new GPU pod to our scheduler. It keeps what the user wrote."""

import jsonpatch

from gpuslice.core import names
from gpuslice.core.errors import Finding, quoted
from gpuslice.core.field_path import child
from gpuslice.core.pods import Container, containers_of
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.request.model import ContainerRequest, PodRequest
from gpuslice.core.settings.install import Settings
from webhook.context import Context
from webhook.mutation import other_plugins, quota
from webhook.mutation.dra import needs_dra
from webhook.mutation.patches import pointer, put
from webhook.mutation.quota import OWN_RESOURCES, amount_of
from webhook.outcome import Outcome

DEFAULT_SCHEDULER = "default-scheduler"
_TERMS = ("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms")


def route(spec: Json, request: PodRequest | None, context: Context, outcome: Outcome) -> None:
    """Adds the pod's patch to `outcome`. With no valid request, it adds only what lets the pod reach validation."""
    settings = context.settings
    managed = settings.managed_resources
    wanted = requests_by_position(request)
    charges = dict(zip(wanted, quota.charges_mib(spec, request, context), strict=True)) if request is not None else {}

    for container in containers_of(spec):
        limits = container.limits
        missing = {k: v for k, v in container.requests.items() if k not in limits and k in managed}
        if (gpu := wanted.get(place := (container.field, container.position))) is not None:
            missing = {**_needed_by_plugin(container, gpu, settings), **missing}
            _write_resources(container, missing, _own_resources(charges[place], settings), outcome)
        elif missing and (request is not None or _asks_for_a_share(spec, settings)):
            _write_resources(container, missing, {}, outcome)

    written = spec.get("schedulerName")
    if (scheduler := _scheduler_for(spec, request, context)) != written:
        outcome.patch.append({"op": "add", "path": "/spec/schedulerName", "value": scheduler})
        if written in settings.our_schedulers:
            message = f"{written} allocates no DRA devices, so it becomes {scheduler}; write that in a bare pod"
            outcome.warnings.append(Finding("spec.schedulerName", message))
    if request is not None and spec.get("nodeName"):
        outcome.patch += node_name_as_affinity(spec)
        outcome.warnings.append(node_name_warning(spec))


def _scheduler_for(spec: Json, request: PodRequest | None, context: Context) -> str | None:
    """The schedulerName that the pod should have."""
    settings = context.settings
    name: str | None = spec.get("schedulerName")
    if request is not None and name in (None, "", DEFAULT_SCHEDULER):
        name = settings.scheduler_name
    if name in settings.our_schedulers and needs_dra(spec, context, asks_us=request is not None):
        return settings.dra_scheduler_name
    return name


def unlabel(pod: Json) -> list[Json]:
    """Removes the tenant label from a copy of a placed pod. With it, a placeholder would keep the pod off its node."""
    has_label = names.TENANT in mapping(pod, "metadata", "labels")
    return [{"op": "remove", "path": pointer("metadata", "labels", names.TENANT)}] if has_label else []


def unroute(spec: Json) -> list[Json]:
    """Removes our resources from a pod that names an ignored scheduler, because our device plugin would fail it."""
    outcome = Outcome()
    for container in containers_of(spec):
        _write_resources(container, {}, dict.fromkeys(OWN_RESOURCES), outcome)
    return outcome.patch


def is_routed(spec: Json, request: PodRequest, context: Context) -> bool:
    """Whether the pod, as it is about to be stored, still has all that `route` gives it."""
    settings = context.settings
    scheduler = spec.get("schedulerName")
    if scheduler not in settings.our_schedulers or scheduler != _scheduler_for(spec, request, context):
        return False
    if spec.get("nodeName"):
        return False
    wanted = requests_by_position(request)
    for container in containers_of(spec):
        if (gpu := wanted.get((container.field, container.position))) is None:
            continue
        limits = container.limits
        if amount_of(limits.get(names.SLOT)) != (1 if settings.uses_own_plugin else None):
            return False
        charged = quota.covers(
            limits.get(names.TOTAL_MEMORY), gpu.share, offers_mig=settings.offers_mig, phase=gpu.phase
        )
        if not charged or _needed_by_plugin(container, gpu, settings):
            return False
    return True


def api_server_would_refuse(spec: Json, settings: Settings) -> bool:
    """Whether a GPU resource is fractional, negative, or different in requests and limits."""
    for container in containers_of(spec):
        limits, requests = container.limits, container.requests
        for name, value in {**requests, **limits}.items():
            if name in settings.managed_resources:
                amount = amount_of(value)
                if amount is None or amount != amount_of(requests.get(name, value)):
                    return True
    return False


def node_name_as_affinity(spec: Json) -> list[Json]:
    """A patch that turns `nodeName` into node affinity. With `nodeName`, no scheduler would choose the pod's card."""
    on_node = {"key": "metadata.name", "operator": "In", "values": [spec["nodeName"]]}
    patch: list[Json] = [{"op": "remove", "path": "/spec/nodeName"}]
    if not (terms := sequence(spec, *_TERMS)):
        return [*patch, put(spec, ("spec",), _TERMS, [{"matchFields": [on_node]}])]
    # Terms are alternatives, so each must name the node. An empty one matches nothing and has to stay that way.
    for position, term in enumerate(terms):
        fields = sequence(term, "matchFields")
        at = ("spec", *_TERMS, position, "matchFields")
        if fields and on_node not in fields:
            patch.append({"op": "add", "path": pointer(*at, "-"), "value": on_node})
        elif not fields and sequence(term, "matchExpressions"):
            patch.append({"op": "add", "path": pointer(*at), "value": [on_node]})
    return patch


def node_name_warning(spec: Json, spec_path: str = "spec") -> Finding:
    message = (
        f"{quoted(spec['nodeName'])} becomes required node affinity, so that gpuslice can choose a card there; "
        "the node's taints and cordon then apply"
    )
    return Finding(child(spec_path, "nodeName"), message)


def requests_by_position(request: PodRequest | None) -> dict[tuple[str, int], ContainerRequest]:
    """The GPU containers by list and index. The API server has yet to check that their names are unique."""
    return {(c.origin.field, c.origin.position): c for c in request.containers if c.origin} if request else {}


def _asks_for_a_share(spec: Json, settings: Settings) -> bool:
    counts = () if settings.claims_whole_gpus else [n for n, (_, role) in settings.resources.items() if role == "count"]
    return any(
        name in settings.managed_resources and name not in counts
        for container in containers_of(spec)
        for name in (*container.limits, *container.requests)
    )


def _needed_by_plugin(container: Container, gpu: ContainerRequest, settings: Settings) -> Json:
    extra = other_plugins.extra_limits(gpu, settings)
    return {name: value for name, value in extra.items() if name not in container.limits}


def _own_resources(charge_mib: int, settings: Settings) -> dict[str, str | None]:
    return {names.SLOT: "1" if settings.uses_own_plugin else None, names.TOTAL_MEMORY: f"{charge_mib}Mi"}


def _write_resources(container: Container, missing: Json, own: dict[str, str | None], outcome: Outcome) -> None:
    """Adds the `missing` limits, and makes each of `own` hold that value, or be absent, in limits and requests."""
    at = ("spec", container.field, container.position, "resources")
    limits, requests = container.limits, container.requests
    added = {name: value for name, value in missing.items() if name not in own}
    for name, value in own.items():
        if value is not None and name not in limits:
            added[name] = value
        # The API server defaults a missing request from the limit, and refuses one that differs from it.
        for section, written in (("limits", limits), ("requests", requests)):
            if name not in written:
                continue
            if value is None:
                outcome.patch.append({"op": "remove", "path": pointer(*at, section, name)})
            elif amount_of(written[name]) != amount_of(value):
                outcome.patch.append({"op": "replace", "path": pointer(*at, section, name), "value": value})
    if limits:
        outcome.patch += [{"op": "add", "path": pointer(*at, "limits", k), "value": v} for k, v in added.items()]
    elif added:
        outcome.patch.append({"op": "add", "path": pointer(*at, "limits"), "value": added})


def with_node_name_as_affinity(spec: Json) -> Json:
    """A pod spec as it is once routed, as far as the choice of a node goes."""
    if not spec.get("nodeName"):
        return spec
    # Only these two keys are patched, so only they are copied.
    pod = {"spec": {key: spec[key] for key in ("nodeName", "affinity") if key in spec}}
    return {**spec, "nodeName": None, **jsonpatch.apply_patch(pod, node_name_as_affinity(spec))["spec"]}

"""Explains why no node could ever hold a request, in the names and units that the user wrote."""

from collections.abc import Sequence
from dataclasses import replace

from gpuslice.core.cluster_view import ClusterView, NeverFits
from gpuslice.core.errors import Finding, counted, quoted
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.request.model import ALL_CORES, ContainerRequest, Origin, PodRequest
from gpuslice.core.request.parse import several_instances
from gpuslice.core.request.selector import selecting_annotations
from gpuslice.core.settings.dialects import Role
from gpuslice.core.settings.install import Settings
from webhook.templates.template import PodTemplate

_MOST_LISTED = 8


def never_fits_finding(
    never: NeverFits, template: PodTemplate, request: PodRequest, settings: Settings, cluster: ClusterView | None = None
) -> Finding:
    """Words the denial. With a `cluster`, advice on the number of cards is first tried against its nodes."""
    selecting = selecting_annotations(template.annotations, request.selector)
    if never.cause == "selector":
        return _no_card_matches(never, template, selecting)

    allowed = " that the pod's annotations allow" if selecting else ""
    headroom = f" after {settings.headroom_mib} MiB of headroom" if settings.headroom_mib else ""
    largest = f"the largest card{allowed} has {never.limit} MiB{headroom}"
    container = never.container
    if container is None or container.origin is None or never.cause == "together":
        how = "on one card, as their dialect requires" if request.same_card else "on any one node"
        largest += ", and each container takes a whole MIG instance" if never.mig else ""
        sizes = _listed([*map(_size, request.containers)])
        limit, less = (f"a card has {ALL_CORES} cores", "fewer cores") if never.cores else (largest, "less")
        message = f"the GPU containers ({sizes}) do not fit together {how}: {limit}; ask for {less} or split the pod"
        return Finding(child(template.spec_path, "containers"), message)
    if never.cause == "memory":
        finding = _too_much_memory(never, container, container.origin, template, largest)
        return finding.with_suffix(_advice_on_cards(never, container, container.origin, request, cluster))
    if never.mig:
        return several_instances(container.origin)
    return _too_many_cards(never, container, container.origin, allowed)


def pools_note(never: NeverFits, request: PodRequest, settings: Settings) -> str:
    """What to add to the denial: which pools were considered, or that declaring one could lift it."""
    if settings.pools:
        considered = f". Pools considered: {_listed([pool.name for pool in settings.pools])}"
        return considered + ", and no node outside them" * never.pools_only
    selector = request.selector
    by_model = bool(selector.use_models or selector.avoid_models)
    beyond_pools = never.mig or selector.mig or selector.use_uuids or (never.cause == "selector" and not by_model)
    if beyond_pools or never.cores or settings.never_fits == "warn":
        return ""
    return ". Or, if an autoscaler can add other nodes, have an operator declare them in the setting pools"


def _no_card_matches(never: NeverFits, template: PodTemplate, selecting: list[str]) -> Finding:
    written = " and ".join(f"{key}: {quoted(template.annotations[key])}" for key in selecting)
    models = _listed(never.models)
    path = child(template.annotations_path, MapKey(selecting[0])) if len(selecting) == 1 else template.annotations_path
    return Finding(path, f"no card matches {written}; this cluster has {models}, and `gpuslice status` lists the UUIDs")


def _too_much_memory(
    never: NeverFits, container: ContainerRequest, origin: Origin, template: PodTemplate, largest: str
) -> Finding:
    dialect = origin.dialect
    written = template.memory_as_written(origin)
    asked = f"{container.share.memory_mib} MiB"
    if dialect.memory_unit_mib > 1 and written is not None:
        asked = f"{quoted(written)} is {asked}, since this resource counts {dialect.memory_unit}. That"
    most = never.limit // dialect.memory_unit_mib
    return origin.finding(f"{asked} can never fit: {largest}; write at most {most}", "memory")


def _advice_on_cards(
    never: NeverFits, container: ContainerRequest, origin: Origin, request: PodRequest, cluster: ClusterView | None
) -> str:
    """What to add about the count, for a container that wants more memory than a card has."""

    def would_fit(cards: int, memory_mib: int) -> bool:
        changed = replace(container, share=replace(container.share, cards=cards, memory_mib=memory_mib))
        return cluster is None or cluster.never_fits(replace(request, containers=(changed,))) is None

    share = container.share
    if origin.dialect.base not in ("hami", "volcano-vgpu") or not share.memory_mib or not never.limit:
        return ""
    count, total = origin.dialect.resources["count"], share.cards * share.memory_mib
    if not would_fit(share.cards, never.limit):
        return f", and set {count}: 1"
    cards = -(-total // never.limit)
    return f", or spread it over cards with {count}" if not never.mig and would_fit(cards, -(-total // cards)) else ""


def _too_many_cards(never: NeverFits, container: ContainerRequest, origin: Origin, allowed: str) -> Finding:
    share = container.share
    # Tencent's dialect counts cards in hundreds of cores.
    role: Role = "count" if "count" in origin.dialect.resources else "cores"
    most = never.limit if role == "count" else never.limit * 100
    size = f" of {share.memory_mib} MiB" if share.memory_mib else ""
    message = f"{counted(share.cards, 'card')}{size} can never fit: no node has more than {never.limit}{allowed}"
    return origin.finding(f"{message}; write at most {most}", role)


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + (", ..." if len(items) > _MOST_LISTED else "")


def _size(container: ContainerRequest) -> str:
    share = container.share
    memory = f"{share.memory_mib} MiB" if share.memory_mib else f"{share.memory_percent}% of a card"
    cores = f" with {share.cores} cores" if share.cores else ""
    return f"{share.cards} x {memory}{cores}" if share.cards > 1 else f"{memory}{cores}"

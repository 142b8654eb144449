"""A ledger built once from lists, for commands that look and leave."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from allocator.backends.registry import ConfiguredLedger
from allocator.gangs.calls import finished_members
from allocator.gangs.needs import count_succeeded
from allocator.preemption.budgets import Budget
from allocator.preemption.eviction import list_budgets
from allocator.query.gangs import members_awaited
from allocator.query.volumes import shared_claims, with_claims_resolved
from allocator.scheduling.placer import Placer
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger
from gpuslice.core.gang import Gang
from gpuslice.core.group_kinds import GroupKind, group_kinds
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import mapping
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Refused
from gpuslice.kube.optional import served_version
from gpuslice.kube.paths import NODES, PODS, RESOURCE_QUOTAS, UNFINISHED, object_path


class Listing(NamedTuple):
    """What a plan of moves is made from."""

    ledger: Ledger
    placer: Placer
    # By UID: every unfinished pod, bound or not, as `with_claims_resolved` leaves it.
    pods: dict[str, Pod]
    budgets: list[Budget]
    # By a StatefulSet's UID: the revision of the pods that it now creates.
    revisions: dict[str, str]
    # The kinds that the user may not list, which a plan therefore ignores.
    hidden: list[str]


async def load_listing(kube: Kube, settings: Settings) -> Listing:
    pods: dict[str, Pod] = {}
    ledger, _ = await load_ledger(kube, settings, pods, keep_all=True)
    return await complete_listing(kube, ledger, pods)


async def complete_listing(kube: Kube, ledger: Ledger, pods: dict[str, Pod]) -> Listing:
    """Reads what a plan needs besides the ledger and the pods that `load_ledger` has kept."""
    claims = await shared_claims(kube, (pods[uid] for uid, pod in ledger.bound.items() if pod.grants and uid in pods))
    listing = Listing(ledger, Placer(ledger), with_claims_resolved(pods, claims), [], {}, [])
    if await load_gang_sizes(kube, ledger, ledger.gangs.states):
        listing.hidden.append("pod groups")
    try:
        listing.budgets.extend(await list_budgets(kube))
    except Refused:
        listing.hidden.append("PodDisruptionBudgets")
    try:
        listing.revisions.update(await list_revisions(kube))
    except Refused:
        listing.hidden.append("StatefulSets")
    return listing


async def list_revisions(kube: Kube) -> dict[str, str]:
    sets = await kube.list_all(object_path("apps/v1", "statefulsets"))
    return {each["metadata"]["uid"]: new for each in sets if (new := mapping(each, "status").get("updateRevision"))}


async def load_ledger(
    kube: Kube, settings: Settings, kept: dict[str, Pod] | None = None, *, keep_all: bool = False
) -> tuple[Ledger, list[Pod]]:
    """The ledger, and the pods that have no node yet. It has no caps if the user may not list every quota.

    `kept` gets, by UID, the pods that it takes to make room for one: those that wait, have a GPU or repel others.
    """
    ledger = ConfiguredLedger(settings)
    unbound = []
    async for page in kube.pages(NODES):
        for node in page["items"]:
            ledger.observe_node(node)
    async for page in kube.pages(PODS, UNFINISHED):
        for pod in page["items"]:
            ledger.observe_pod(pod)
            if kept is not None and (keep_all or _bears_on_moves(ledger.bound.get(pod["metadata"]["uid"]))):
                pod["metadata"].pop("managedFields", None)
                kept[pod["metadata"]["uid"]] = pod
            if not pod["spec"].get("nodeName"):
                unbound.append(pod)
    with suppress(Refused):
        for quota in await kube.list_all(RESOURCE_QUOTAS):
            ledger.observe_quota(quota)
    return ledger, unbound


def _bears_on_moves(bound: PodInfo | None) -> bool:
    return bound is None or bool(bound.grants or bound.demand.request or bound.anti_affinity)


async def load_gang_sizes(kube: Kube, ledger: Ledger, gangs: Iterable[Gang]) -> set[Gang]:
    """Gives the ledger the sizes that other objects hold for these gangs. Returns those that the user may not read."""
    unsized = {gang for gang in gangs if ledger.gangs.size(gang) is None}
    sizes: dict[Gang, int | None] = {}
    hidden = set()
    for namespace, convention in {(gang.namespace, gang.convention) for gang in unsized}:
        for kind in (each for each in group_kinds(ledger.settings) if each.convention is convention):
            try:
                sizes = await _sizes_in(kube, kind, namespace) | sizes
            except Refused:
                hidden.add((namespace, convention))
    ledger.gangs.size_elsewhere = lambda gang: sizes.get(gang.group)
    return {gang for gang in unsized if (gang.namespace, gang.convention) in hidden and gang.group not in sizes}


async def _sizes_in(kube: Kube, kind: GroupKind, namespace: str) -> dict[Gang, int | None]:
    # Discovery comes first, since a list is forbidden even where there is no such kind.
    if not (api_version := await served_version(kube, kind.api_versions, kind.plural)):
        return {}
    groups = await kube.list_all(object_path(api_version, kind.plural, namespace=namespace))
    return {Gang(namespace, kind.convention, name): size for each in groups for name, size in kind.sizes(each).items()}


async def count_finished(kube: Kube, ledger: Ledger, gangs: Iterable[Gang]) -> dict[Gang, int]:
    """How many members have done their work, of each gang that lacks some. The ledger has no finished pod."""
    sized = ((ledger.gangs.states[gang], ledger.gangs.size(gang)) for gang in gangs)
    short = {state.gang: state for state, size in sized if size and members_awaited(state, size)}
    finished = await finished_members(kube, short, ledger.settings)
    return {gang: count_succeeded(state, finished[gang], ledger.gangs.size(gang)) for gang, state in short.items()}

"""Warns about a request that Kueue would miscount or never admit, and says how to write one that it counts right."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from gpuslice.core.cluster_view import ClusterView
from gpuslice.core.errors import Finding
from gpuslice.core.field_path import MapKey, child
from gpuslice.core.names import WHOLE_GPU
from gpuslice.core.pods import Container, Phase, containers_of, controller_of, peak
from gpuslice.core.rawjson import Json, sequence
from gpuslice.core.request.model import ALL_CORES, ContainerRequest, PodRequest
from gpuslice.core.request.shares import BYTES_FROM
from gpuslice.core.settings.dialects import Role
from gpuslice.core.settings.install import Settings
from webhook.context import Context
from webhook.mutation.other_plugins import extra_limits
from webhook.mutation.overlap import Need, overlapped_mib
from webhook.mutation.pod import requests_by_position
from webhook.mutation.quota import amount_of, largest_card_mib
from webhook.templates.kinds import workload_kind
from webhook.templates.template import PodTemplate
from webhook.validation.kueue_charge import Charge, kueue_charge

# For the other kinds that it queues, it reads the template, which has none of what admission adds to a pod.
_QUEUED_BY_POD = ("Pod", "Deployment", "ReplicaSet", "DaemonSet", "ReplicationController")
_TOPOLOGY = [
    f"kueue.x-k8s.io/podset-{how}-topology" for how in ("required", "preferred", "unconstrained", "slice-required")
]
_MOST_SPARED = 8


class _Asker(NamedTuple):
    """A container that names a served resource."""

    container: Container
    written: dict[str, int]
    # What admission adds before Kueue sees the pod.
    added: dict[str, int]
    # None if it names only zeros.
    gpu: ContainerRequest | None = None
    # What it holds of each card. None for all of it.
    memory_mib: int | None = None
    # Its cores on each card, unless they only come with a whole card.
    cores: int = 0
    # The size of the cards that it may get.
    card_mib: int = 0


def kueue_warnings(obj: Json, template: PodTemplate, request: PodRequest, context: Context) -> list[Finding]:
    """The warnings about a queued pod, or a queued template of the workload `obj`."""
    if _was_warned_through_its_owner(obj, context.settings):
        return []
    askers = _askers(template, request, context, is_mutated=obj.get("kind") in _QUEUED_BY_POD)
    return template.located(_miscounts(template, request, askers, context) + _topology(template, askers, context))


def _topology(template: PodTemplate, askers: list[_Asker], context: Context) -> list[Finding]:
    """Warns about topology-aware scheduling, which looks for each requested resource among those that nodes list."""
    keys = [key for key in _TOPOLOGY if key in template.annotations]
    named = [name for asker in askers for name, amount in asker.written.items() if amount] if keys else []
    if unlisted := next((name for name in named if not context.cluster.advertises(name)), None):
        harm = f"never admit this pod, since it places by topology only on nodes that list {unlisted}"
    elif WHOLE_GPU in named and context.settings.lists_whole_gpus:
        harm = f"put too many of these pods on a node, since nodes list far more {WHOLE_GPU} than they have cards"
    else:
        return []
    fix = "remove this annotation. Node affinity still works, in a queue whose flavor has no topologyName"
    message = f"Kueue would {harm}; {fix}"
    return [Finding(child(template.annotations_path, MapKey(key)), message) for key in keys]


def _miscounts(template: PodTemplate, request: PodRequest, askers: list[_Asker], context: Context) -> list[Finding]:
    settings = context.settings
    charge, held = _charge(askers, settings), _held(askers)
    if charge == held:
        return []

    holds = f"a pod that holds {held}"
    if any(a.gpu and a.gpu.share.memory_mib is None and a.memory_mib for a in askers) and not request.selector.mig:
        holds += f" on cards of {largest_card_mib(template.spec, request, context)} MiB"
    verdict = f"Kueue would never admit {holds}" if charge is None else f"Kueue would charge {charge} for {holds}"

    alone = sum(asker.gpu is not None for asker in askers) == 1
    rewritten = [_mended(asker, settings, alone=alone) for asker in askers]
    mended = list(rewritten) if _is_right(rewritten, settings) else _with_inits_like_the_rest(rewritten, settings)
    if mended is None:
        last = next(asker.gpu.origin for asker in reversed(askers) if asker.gpu and asker.gpu.origin)
        return [last.finding(f"{verdict}, and cannot count these containers together; split the pod")]
    # Changes each container as little as will do.
    for number, asker in enumerate(askers[:_MOST_SPARED]):
        for less in (asker, _mended(asker, settings, alone=True), rewritten[number]):
            if _is_right([*mended[:number], less, *mended[number + 1 :]], settings):
                mended[number] = less
                break
    changed = [(old, new) for old, new in zip(askers, mended, strict=True) if _changes(old, new)]
    return [_advice(template, verdict, old, new, settings) for old, new in changed]


def _with_inits_like_the_rest(askers: list[_Asker], settings: Settings) -> list[_Asker] | None:
    """The pod with its largest app container's request in each init container, if Kueue counts that right."""
    apps = [asker for asker in askers if asker.gpu and asker.container.phase is Phase.APP]
    if not apps:
        return None
    model = max(apps, key=lambda app: app.memory_mib or app.card_mib)
    alike = [model._replace(container=a.container) if a.gpu and a.container.phase is Phase.INIT else a for a in askers]
    return alike if _is_right(alike, settings) else None


def _was_warned_through_its_owner(obj: Json, settings: Settings) -> bool:
    owner = controller_of(obj)
    return workload_kind(str(owner.get("apiVersion")).rpartition("/")[0], str(owner.get("kind")), settings) is not None


def _askers(template: PodTemplate, request: PodRequest, context: Context, *, is_mutated: bool) -> list[_Asker]:
    settings, wanted, found = context.settings, requests_by_position(request), []
    card_mib = largest_card_mib(template.spec, request, context)
    sizes = context.cluster.card_sizes(template.spec, request) if request.selector.mig else ()
    for container in containers_of(template.spec):
        amounts = (container.requests | container.limits).items()
        written = {name: amount_of(value) or 0 for name, value in amounts if name in settings.resources}
        if (gpu := wanted.get((container.field, container.position))) is None:
            found += [_Asker(container, written, {})] if written else []
            continue
        share = gpu.share
        memory_mib = None
        if instances := [size.memory_mib for size in sizes if size.mig and share.fits_instance(size.memory_mib)]:
            memory_mib = min(instances)
        elif not share.exclusive and (share.memory_mib or share.memory_percent < 100):
            memory_mib = share.memory_on(card_mib)
        added = {name: int(amount) for name, amount in extra_limits(gpu, settings).items()} if is_mutated else {}
        names_cores = any(settings.resources[name][1] == "cores" for name in written)
        found.append(_Asker(container, written, added, gpu, memory_mib, share.cores * names_cores, card_mib))
    return found


def _charge(askers: Sequence[_Asker], settings: Settings) -> Charge | None:
    return kueue_charge([(asker.container.phase, asker.added | asker.written) for asker in askers], settings)


def _held(askers: Sequence[_Asker]) -> Charge:
    needs = [Need(a.container.phase, a.gpu.share.cards, a.memory_mib or 0, a.cores) for a in askers if a.gpu]
    whole_cards = peak((need.phase, need.cards * (not need.memory_mib)) for need in needs)
    # A share that runs before or after a whole card's container lies on that card, and adds nothing.
    card_mib = max((max(asker.card_mib, asker.memory_mib or 0) for asker in askers), default=0)
    in_all = overlapped_mib([need._replace(memory_mib=need.memory_mib or card_mib) for need in needs])
    # A pod keeps its peak of cores on each card. This is the least that can come to.
    widths = sorted({0, *(need.cards for need in needs)})
    cores = sum(
        (wide - narrow) * peak((need.phase, need.cores) for need in needs if need.cards >= wide)
        for narrow, wide in pairwise(widths)
    )
    return Charge(in_all - whole_cards * card_mib, cores, whole_cards)


def _is_right(askers: Sequence[_Asker], settings: Settings) -> bool:
    return _charge(askers, settings) == _held(askers)


def _mended(asker: _Asker, settings: Settings, *, alone: bool) -> _Asker:
    """The container, written so that Kueue counts it right. `alone` if it is the pod's only GPU container."""
    if asker.gpu is None or asker.gpu.origin is None:
        return asker._replace(written={})
    dialect, cards, cores, memory_mib = asker.gpu.origin.dialect, asker.gpu.share.cards, asker.cores, None
    amounts: dict[Role, int]
    if asker.memory_mib is not None:
        units = -(-asker.memory_mib // dialect.memory_unit_mib)
        keeps_count = cards > 1 or (alone and dialect.resources.get("count") in asker.written)
        amounts = {"count": cards * keeps_count, "memory": units, "cores": cores}
        memory_mib = units * dialect.memory_unit_mib
    elif dialect.base == "tencent":
        amounts = {"cores": cards * ALL_CORES}
    elif dialect.base == "volcano" or (settings.claims_whole_gpus and not (alone and cores)):
        amounts = {"count": cards}
    else:
        # A count alone may be left to NVIDIA's plugin.
        amounts = {"count": cards, "cores": cores or ALL_CORES}
    harmless = {name: n for name, n in asker.written.items() if not n or settings.resources[name][1] == "priority"}
    written = harmless | {dialect.resources[role]: n for role, n in amounts.items() if n}
    per_card = min(amounts.get("cores", 0), ALL_CORES)
    return asker._replace(written=written, memory_mib=memory_mib, cores=per_card)


def _changes(old: _Asker, new: _Asker) -> list[str]:
    """The resources to change or remove, then those to add."""
    return [name for name in old.written | new.written if old.written.get(name) != new.written.get(name)]


def _advice(template: PodTemplate, verdict: str, old: _Asker, new: _Asker, settings: Settings) -> Finding:
    first, *others = _changes(old, new)
    amount = new.written.get(first)
    path = template.resource_path(old.container, first)
    edit = "remove it" if amount is None else f"write {amount}"
    if first not in old.written:
        path, edit = template.resource_path(old.container, next(iter(old.written))), f"add {first}: {amount}"
    edits = [edit, *(f"set {n}: {new.written[n]}" if n in new.written else f"remove {n}" for n in others)]
    fix = ", and ".join(edits)
    if new.gpu and new.gpu is not old.gpu:
        fix = f"if it can do with the request of {new.gpu.name}, {fix}; or else run it in a pod of its own"
        return Finding(path, f"{verdict}, since it cannot count this init container with the rest; {fix}")
    return Finding(path, f"{verdict}, since {_cause(old, first, settings)}; {fix}")


def _cause(asker: _Asker, name: str, settings: Settings) -> str:
    """Why Kueue gets the container wrong. `name` is the first resource to change."""
    dialect, role = settings.resources[name]
    if role == "memoryPercent":
        return "it cannot count a percentage"
    if asker.gpu and asker.memory_mib is None and (role == "memory" or name not in asker.written):
        return "it knows a whole card only by a count with no memory"
    if role != "memory":
        return "it multiplies all the containers' amounts by all their counts"
    if asker.written.get(name, 0) >= BYTES_FROM:
        return f"it takes bytes for {dialect.memory_unit}"
    return "it does not know that a MIG instance is taken whole"


def as_dequeued(template: PodTemplate, request: PodRequest, cluster: ClusterView) -> Json:
    """The pod spec, taking a queue's ResourceFlavor to add the tolerations without which no card could be used."""
    taints = cluster.taints_in_the_way(template.spec, request) if template.queue else ()
    added = [{"key": key, "operator": "Exists", "effect": effect} for key, effect in taints]
    return (
        {**template.spec, "tolerations": [*sequence(template.spec, "tolerations"), *added]} if added else template.spec
    )

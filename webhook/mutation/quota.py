"""Computes the GPU memory that ResourceQuota counts for a container, written as a gpuslice.io/ resource."""

from collections.abc import Collection
from dataclasses import replace

from gpuslice.core import names
from gpuslice.core.cluster_view import CardSize
from gpuslice.core.pods import Phase, peak
from gpuslice.core.quantity import MIB, quantity_or_none
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import ALL_CORES, PodRequest, Share
from webhook.context import Context
from webhook.mutation.overlap import Need, overlapped_mib

OWN_RESOURCES = (names.SLOT, names.TOTAL_MEMORY)


def depends_on_card(share: Share) -> bool:
    # An exclusive share keeps everyone else off the card, however little memory it names.
    return share.memory_mib is None or share.exclusive


def may_fill_a_card(request: PodRequest) -> bool:
    """Whether containers that run at one time could take all cores of a card between them, which closes it."""
    sums = {0}
    for container in (each for each in request.containers if not each.share.exclusive):
        if ALL_CORES - container.share.cores in sums:
            return True
        if container.phase is not Phase.INIT:
            sums |= {total + container.share.cores for total in sums if total < ALL_CORES}
    return False


def _depends_on_cards(request: PodRequest) -> bool:
    return any(depends_on_card(container.share) for container in request.containers) or may_fill_a_card(request)


def largest_card_mib(spec: Json, request: PodRequest, context: Context) -> int:
    return context.cluster.largest_card_mib(spec, request) or context.settings.assumed_card_mib


def charge_mib(share: Share, card_mib: int, *, by_cores: bool = False) -> int:
    """The quota charge for a share on cards of `card_mib`. A charge already on the container is ignored.

    With `by_cores` or 100 cores, it is at least as large a part of the memory as the share has of the cores.
    """
    memory = share.memory_mib or replace(share, charged_mib=None).memory_on(card_mib)
    part = -(-card_mib * share.cores // ALL_CORES) if by_cores or share.exclusive else 0
    return share.cards * max(memory, part)


def instance_charge_mib(share: Share, sizes: Collection[CardSize], assumed_mib: int) -> int:
    """The largest MIG instance that the share is to be charged for, and so may get. 0 if it can use none.

    A share that only instances can hold pays for any of them, so that it never waits beside a free one. One that a
    shared card can hold too pays for the smallest, so that one large instance does not raise every pod's charge.
    """
    enough = [size for size in sizes if share.fits_instance(size.memory_mib)]
    if not enough:
        return assumed_mib if share.cards == 1 else 0
    instances = [size.memory_mib for size in enough if size.mig]
    return max(instances) if len(instances) == len(enough) else min(instances, default=0)


def charges_mib(spec: Json, request: PodRequest, context: Context) -> list[int]:
    """The quota charge of each GPU container. The allocator lets the pod hold no more than Kubernetes' sum of them."""
    shares = [container.share for container in request.containers]
    card_mib = largest_card_mib(spec, request, context) if _depends_on_cards(request) else 0
    by_cores = may_fill_a_card(request)
    on_cards = charges = [charge_mib(share, card_mib, by_cores=by_cores) for share in shares]
    if context.settings.offers_mig and request.selector.mig is not False:
        charges = _with_instances(spec, request, on_cards, context)
    if len(shares) == 1 or all(container.phase is not Phase.INIT for container in request.containers):
        return charges

    each = zip(request.containers, on_cards, strict=True)
    needs = [Need(c.phase, c.share.cards, mib // c.share.cards, c.share.cores) for c, mib in each]
    usual = _raised_to(overlapped_mib(needs), request, charges)
    # Beside MIG instances, which no two containers share, the overlap may be possible on no node.
    charged, never_fits = _charged(request, usual), context.cluster.never_fits
    if never_fits(charged) and not never_fits(replace(charged, most_mib=None)):
        return _raised_to(sum(charges), request, charges)
    return usual


def _raised_to(total_mib: int, request: PodRequest, charges: list[int]) -> list[int]:
    """Charges that Kubernetes adds up to at least `total_mib`. The largest init container bears the difference."""
    if total_mib <= _sum_mib(request, charges):
        return charges
    phases = [container.phase for container in request.containers]
    bearer = max((number for number, phase in enumerate(phases) if phase is Phase.INIT), key=charges.__getitem__)
    beside = sum(charges[number] for number in range(bearer) if phases[number] is Phase.SIDECAR)
    return [*charges[:bearer], total_mib - beside, *charges[bearer + 1 :]]


def _sum_mib(request: PodRequest, charges: list[int]) -> int:
    return peak(zip((container.phase for container in request.containers), charges, strict=True))


def _with_instances(spec: Json, request: PodRequest, on_cards: list[int], context: Context) -> list[int]:
    """Raises each container's charge to the MIG instance that it may get."""
    shares = [container.share for container in request.containers]
    sizes = context.cluster.card_sizes(spec, request)
    instances = {share: instance_charge_mib(share, sizes, context.settings.assumed_card_mib) for share in shares}
    if any(container.phase is Phase.INIT for container in request.containers):
        # An init container passes its instance on, so whichever needs the larger one decides for both.
        instances = {share: mib and max(instances.values()) for share, mib in instances.items()}
        # A container with several cards can take no instance, so the pod holds those cards beside one.
        beside = sum(mib for share, mib in zip(shares, on_cards, strict=True) if share.cards > 1)
        largest_shared = max((size.memory_mib for size in sizes if not size.mig), default=0)
        instances |= {s: mib + beside for s, mib in instances.items() if mib and (s.memory_mib or 1) > largest_shared}
    return [max(mib, instances[share]) for share, mib in zip(shares, on_cards, strict=True)]


def as_charged(spec: Json, request: PodRequest, context: Context) -> PodRequest:
    """A template's request as its pods will have it, since the charge decides which cards they may get."""
    return _charged(request, charges_mib(spec, request, context))


def knows_charges(request: PodRequest, context: Context) -> bool:
    """Whether the charges are more than a guess, which they are not if they depend on cards and none is known."""
    by_card = context.settings.offers_mig or _depends_on_cards(request)
    return not by_card or bool(context.cluster.card_models())


def _charged(request: PodRequest, charges: list[int]) -> PodRequest:
    each = zip(request.containers, charges, strict=True)
    containers = tuple(replace(c, share=replace(c.share, charged_mib=mib // c.share.cards)) for c, mib in each)
    return replace(request, containers=containers, most_mib=_sum_mib(request, charges))


def covers(written: object, share: Share, *, offers_mig: bool = False, phase: Phase = Phase.APP) -> bool:
    """Whether the charge written on a container could be the one that `charges_mib` gave it."""
    amount = amount_of(written)
    least = share.cards * (share.memory_mib or 1) * MIB
    # Cards may have come or gone since the charge was made, and the allocator keeps the pod within it.
    may_be_more = offers_mig or depends_on_card(share) or share.cores > 0 or phase is not Phase.APP
    return amount is not None and (amount >= least if may_be_more else amount == least)


def amount_of(written: object) -> int | None:
    """An extended resource's amount. None unless it is whole and not negative, as Kubernetes requires."""
    amount = quantity_or_none(written)
    return amount.numerator if amount is not None and amount.denominator == 1 and amount.numerator >= 0 else None

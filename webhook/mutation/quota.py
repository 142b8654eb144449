"""Computes the GPU memory that ResourceQuota counts for a container, written as a gpuslice.io/ resource."""

from collections.abc import Collection
from dataclasses import replace

from gpuslice.core import names
from gpuslice.core.cluster_view import CardSize
from gpuslice.core.pods import Phase
from gpuslice.core.quantity import MIB, quantity_or_none
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import PodRequest, Share
from webhook.context import Context

OWN_RESOURCES = (names.SLOT, names.TOTAL_MEMORY)


def depends_on_card(share: Share) -> bool:
    # An exclusive share keeps everyone else off the card, however little memory it names.
    return share.memory_mib is None or share.exclusive


def largest_card_mib(spec: Json, request: PodRequest, context: Context) -> int:
    return context.cluster.largest_card_mib(spec, request) or context.settings.assumed_card_mib


def charge_mib(share: Share, card_mib: int) -> int:
    """The quota charge for a share on cards of `card_mib`. A charge already on the container is ignored."""
    memory = share.memory_mib or replace(share, charged_mib=None).memory_on(card_mib)
    return share.cards * (max(memory, card_mib) if share.exclusive else memory)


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


def charges_mib(spec: Json, request: PodRequest, context: Context) -> dict[Share, int]:
    """The quota charge of each container, by its share."""
    settings, shares = context.settings, [container.share for container in request.containers]
    card_mib = largest_card_mib(spec, request, context) if any(map(depends_on_card, shares)) else 0
    charges = {share: charge_mib(share, card_mib) for share in shares}
    if not settings.offers_mig or request.selector.mig is False:
        return charges
    sizes = context.cluster.card_sizes(spec, request)
    instances = {share: instance_charge_mib(share, sizes, settings.assumed_card_mib) for share in shares}
    if any(container.phase is Phase.INIT for container in request.containers):
        # An init container passes its instance on, so whichever needs the larger one decides for both.
        instances = {share: mib and max(instances.values()) for share, mib in instances.items()}
        # A container with several cards can take no instance, so the pod holds those cards beside one.
        beside = sum(charges[share] for share in shares if share.cards > 1)
        largest_shared = max((size.memory_mib for size in sizes if not size.mig), default=0)
        instances |= {s: mib + beside for s, mib in instances.items() if mib and (s.memory_mib or 1) > largest_shared}
    return {share: max(mib, instances[share]) for share, mib in charges.items()}


def as_charged(spec: Json, request: PodRequest, context: Context) -> PodRequest:
    """A template's request as its pods will have it, since the charge decides which MIG instances they may get."""
    charges = charges_mib(spec, request, context)
    charged = {share: replace(share, charged_mib=mib // share.cards) for share, mib in charges.items()}
    return replace(request, containers=tuple(replace(c, share=charged[c.share]) for c in request.containers))


def covers(written: object, share: Share, *, offers_mig: bool = False) -> bool:
    """Whether the charge written on a container covers the most that the allocator can grant it."""
    amount = amount_of(written)
    least = share.cards * (share.memory_mib or 1) * MIB
    # Cards may have come or gone since the charge was made, and no percentage or instance is granted beyond it.
    return amount is not None and (amount >= least if offers_mig or depends_on_card(share) else amount == least)


def amount_of(written: object) -> int | None:
    """An extended resource's amount. None unless it is whole and not negative, as Kubernetes requires."""
    amount = quantity_or_none(written)
    return amount.numerator if amount is not None and amount.denominator == 1 and amount.numerator >= 0 else None

"""Reads --add-node and --without-node, and puts imaginary nodes into the command's own ledger."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

from allocator.query.listing import Listing
from allocator.state.demand import PODS
from allocator.state.info import NodeInfo
from allocator.state.ledger import Ledger
from allocator.state.pools import PASSING_TAINTS, imaginary_node, pool_node
from gpuslice.core.errors import GpusliceError, listed, quoted
from gpuslice.core.inventory import Card, Inventory
from gpuslice.core.pods import controller_of
from gpuslice.core.settings.pools import HOSTNAME
from gpuslice.sandbox.nodes import parse_node
from gpuslice.sandbox.waiting import SandboxError

_MOST_COPIES = 5000
_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")
_ASSUMED = (
    "No node or pool has that name, so it is assumed to have no label or taint, cards of no known model, "
    "room for 110 pods, and all the CPU and memory that they ask for"
)


class Asked(NamedTuple):
    """One --add-node."""

    name: str
    # Empty for those of the pool or node of that name.
    cards: Sequence[Card]
    copies: int


class Added(NamedTuple):
    name: str
    nodes: list[NodeInfo]
    # Where its labels, taints and the like come from.
    basis: str


def parse_added(texts: Iterable[str]) -> list[Asked]:
    asked = [_parse(text) for text in texts]
    _refuse_repeats("--add-node", (each.name for each in asked), "write it once, and add ,count=2 for two such nodes")
    return asked


def _parse(text: str) -> Asked:
    written, has_count, count = text.partition(",")
    name, has_shape, shape = written.partition("=")
    copies = re.fullmatch(r"count=([0-9]{1,9})", count if has_count else "count=1")
    if not _NAME.fullmatch(name):
        fix = "start with a name of lower-case letters, digits, '-' and '.', as in gpu-9=2x16384"
    elif not copies or not 1 <= int(copies[1]) <= _MOST_COPIES:
        fix = f"after the comma, write a number of nodes from 1 to {_MOST_COPIES}, as in {written},count=2"
    else:
        try:
            return Asked(name, parse_node(f"new={shape}").cards if has_shape else (), int(copies[1]))
        except SandboxError as error:
            fix = str(error).rpartition(": ")[2]
    raise GpusliceError(f"--add-node {quoted(text)}: {fix}")


def check_drained(names: Sequence[str], ledger: Ledger) -> None:
    _refuse_repeats("--without-node", names, "name it once")
    for name in names:
        if name not in ledger.rooms:
            raise GpusliceError(f"--without-node: there is no node {quoted(name)}; {_suggest(name, ledger.rooms)}")


def _refuse_repeats(option: str, names: Iterable[str], fix: str) -> None:
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise GpusliceError(f"{option}: {quoted(twice[0])} is given twice; {fix}")


def _suggest(name: str, known: Collection[str]) -> str:
    close = get_close_matches(name[:253].lower().removeprefix("node/"), sorted(known), n=1)
    return f"did you mean {close[0]}?" if close else f"this cluster has {listed(sorted(known)) or 'none'}"


def imagined(asked: Asked, listing: Listing) -> Added:
    """The nodes of one --add-node. Each is empty and healthy, with a name that no real node can have."""
    ledger, name = listing.ledger, asked.name
    pools = {pool.name: pool for pool in ledger.settings.pools}
    if name in pools:
        like = pool_node(pools[name], ledger.settings).info
        basis = f"It has the labels, taints, model, CPU and memory of pool {name}"
    elif name in ledger.rooms:
        like = _emptied(name, listing)
        basis = f"It has the labels, lasting taints and model of node {name}, and its CPU and memory less DaemonSets'"
    elif asked.cards:
        like, basis = imaginary_node(name, ledger.settings, gpus=1, memory_mib=1).info, _ASSUMED
    else:
        fix = f"give its cards, as in {name}=2x16384, or name one: {_suggest(name, [*pools, *ledger.rooms])}"
        raise GpusliceError(f"--add-node: there is no node or pool {quoted(name)} to copy; {fix}")
    if not asked.cards and not like.cards:
        raise GpusliceError(f"--add-node: node {name} offers no card to copy; give some, as in {name}=2x16384")
    model = like.cards[0].model if like.cards else "unknown model"
    cards = [replace(card, model=model) for card in asked.cards] or like.cards

    def copy(title: str) -> NodeInfo:
        assert like.offer is not None
        own = (replace(c, uuid=f"{title} card {c.index}", healthy=True, reason="", outside_mib=0) for c in cards)
        offer = replace(like.offer, inventory=Inventory(tuple(own)))
        return replace(like, name=title, uid=title, offer=offer, labels={**like.labels, HOSTNAME: title})

    titles = [f"new {name} {number + 1}" for number in range(asked.copies)] if asked.copies > 1 else [f"new {name}"]
    return Added(name, [*map(copy, titles)], basis)


def _emptied(name: str, listing: Listing) -> NodeInfo:
    """The node as it would be when new: ready, uncordoned, and with only the pods of DaemonSets that want no card."""
    settings, state = listing.ledger.settings, listing.ledger.nodes[name]
    info, own = state.info, (pod for pod in state.tenants.values() if not pod.grants)
    daemons = [pod.demand for pod in own if controller_of(listing.pods.get(pod.uid, {})).get("kind") == "DaemonSet"]
    resources = {key: amount for key, amount in info.resources.items() if key not in settings.managed_resources}
    if PODS in resources:
        resources[PODS] -= len(daemons)
    new = imaginary_node(
        name,
        settings,
        gpus=0,
        memory_mib=0,
        cpu_milli=info.cpu_milli - sum(each.cpu_milli for each in daemons),
        memory_bytes=info.memory_bytes - sum(each.memory_bytes for each in daemons),
        resources=resources,
        labels=info.labels,
        taints=tuple(taint for taint in info.taints if not taint.key.startswith(PASSING_TAINTS)),
    ).info
    assert new.offer is not None
    return replace(new, offer=replace(new.offer, inventory=Inventory(info.cards)))


@contextmanager
def nodes_added(ledger: Ledger, nodes: Sequence[NodeInfo]) -> Iterator[None]:
    """A snapshot would not do: admission reads the ledger for a pod's charge, and for whether it can ever fit."""
    try:
        for node in nodes:
            ledger.set_node(node)
        yield
    finally:
        for node in nodes:
            ledger.forget_node(node.uid)

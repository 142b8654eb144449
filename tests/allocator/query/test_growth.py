"""A preview counts like replicas at once, and scale-up packs them one at a time. They must ask for the same nodes."""

import random

import pytest

from allocator.autoscaling.packing import Packing, Supply, Want
from allocator.query.view import LedgerView
from allocator.scheduling.placer import Placer
from allocator.state.gangs import Waiting
from allocator.state.pool_shapes import expandable_pools
from tests.builders import CORES, COUNT, MEMORY, info_of, ledger_of, node, pod, pool
from tests.webhook.objects import quota


@pytest.mark.parametrize("seed", range(40))
def test_a_preview_names_the_nodes_that_scale_up_would_ask_for(seed):
    pick = random.Random(seed).choice
    pools = [
        pool(name, gpus=pick([1, 2, 4]), memoryMiB=pick([16000, 40000]), cpu=pick([8, 64]), maxNodes=pick([1, 2, 5]))
        for name in "abc"[: pick([1, 2, 3])]
    ]
    ledger = ledger_of(
        *[node(f"n{n}", 16000, labels=pick([{}, {"pool": "a"}])) for n in range(pick([0, 2]))], pools=pools
    )
    if cap := pick([0, 0, 100_000]):
        ledger.observe_quota(quota({f"limits.{MEMORY}": str(cap)}))
    limits = {MEMORY: pick([5000, 9000, 30000]), COUNT: pick([1, 1, 2]), CORES: pick([0, 40]), "cpu": pick([1, 5])}
    priority = random.Random(-seed - 1).choice([0, 0, -10, -11])
    replicas, supplies = pick([1, 7, 20]), expandable_pools(ledger.nodes, ledger.settings)

    packing = Packing(ledger, Placer(ledger), ledger.snapshot(), [Supply(each.pool, each.spare) for each in supplies])
    for each in (pod(f"p{n}", limits, priority=priority) for n in range(replicas)):
        packing.add(Want([Waiting(info_of(each, ledger), each["spec"], {}, ours=True)]))
    view = LedgerView(ledger, Placer(ledger)).in_namespace("default")
    growth = view.preview(each["spec"], info_of(each, ledger).demand.request, replicas).growth

    assert (dict(growth.nodes) if growth else {}) == dict(+packing.missing)

"""Plans made from what the real API server and controllers write."""

import asyncio
import time

from allocator.moving.planning import Planner
from allocator.query.listing import list_revisions, load_listing
from gpuslice.kube.client import connect
from tests.allocator.moving.replicas import kept, moved
from tests.cluster import wait_for
from tests.faults.moves import card_of, deploy, limit_disruptions

ON_DELETE = '[{"op": "replace", "path": "/spec/updateStrategy", "value": {"type": "OnDelete"}}]'


def test_a_listed_pod_moves_until_a_budget_or_a_new_template_keeps_it(cluster):
    def read(load, *arguments):
        async def run():
            async with connect(cluster.kubeconfig) as kube:
                return await load(kube, *arguments)

        return asyncio.run(run())

    def plan():
        listing = read(load_listing, cluster.sandbox.settings)
        assert not listing.hidden
        return Planner(*listing[:4], time.time(), revisions=listing.revisions).empty_card("gpu-1", card_of(first))

    first, second = deploy(cluster, "db", 2, kind="StatefulSet")
    name, revisions = first["metadata"]["name"], read(list_revisions)
    assert moved(plan()) == {name: [card_of(second)]}

    limit_disruptions(cluster, "db", 0)
    assert "disruption budget db" in kept(plan())[name]

    # No pod shows this change, and yet a replacement would have it.
    cluster.kubectl("patch", "statefulset/db", "--type=json", "-p", ON_DELETE)
    cluster.kubectl("set", "env", "statefulset/db", "VERSION=2")
    wait_for(lambda: read(list_revisions) != revisions, "the controller to see the new template")
    assert "rolled out" in kept(plan())[name]

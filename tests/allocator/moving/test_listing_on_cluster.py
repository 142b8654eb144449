"""Plans made from what the real API server and controllers write."""

import asyncio
import time

from allocator.moving.planning import Planner
from allocator.query.listing import list_revisions, load_ledger, load_listing
from allocator.query.volumes import shared_claims
from gpuslice.kube.client import connect
from tests.allocator.moving.replicas import bound_claim, kept, moved
from tests.builders import pod
from tests.cluster import gpu_pod, wait_for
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


def test_only_a_bound_claim_to_storage_that_several_nodes_can_mount_counts_as_shared(cluster):
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["east"]}]}]
    volumes = [
        bound_claim(cluster, "many"),
        bound_claim(cluster, "zonal", "ReadOnlyMany", nodeAffinity={"required": {"nodeSelectorTerms": terms}}),
        bound_claim(cluster, "once", "ReadWriteOnce"),
        bound_claim(cluster, "on-host", hostPath={"path": "/models"}),
        bound_claim(cluster, "by-label", labels={"topology.kubernetes.io/zone": "east"}),
        bound_claim(cluster, "deleted"),
        {"name": "absent", "persistentVolumeClaim": {"claimName": "absent"}},
    ]
    cluster.kubectl("patch", "pvc/deleted", "-p", '{"metadata": {"finalizers": ["example.com/kept"]}}')
    cluster.kubectl("delete", "pvc/deleted", "--wait=false")

    async def read():
        async with connect(cluster.kubeconfig) as kube:
            return await shared_claims(kube, [pod("p", volumes=volumes)])

    assert asyncio.run(read()) == {("default", "many"): [], ("default", "zonal"): terms}


def test_only_the_pods_that_bear_on_moves_are_kept_unless_all_are_asked_for(cluster):
    term = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "web"}}}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    cluster.create(gpu_pod("plain", nodeName="gpu-1"))
    cluster.create(gpu_pod("repelling", nodeName="gpu-1", affinity=affinity))
    cluster.create(gpu_pod("waiting", 1024, nodeSelector={"zone": "none"}))
    (placed,) = deploy(cluster, "web", 1)

    async def read():
        async with connect(cluster.kubeconfig) as kube:
            await load_ledger(kube, cluster.sandbox.settings, few := {})
            return few, (await load_listing(kube, cluster.sandbox.settings)).pods

    few, every = ({each["metadata"]["name"] for each in pods.values()} for pods in asyncio.run(read()))
    assert {"repelling", "waiting", placed["metadata"]["name"]} <= few and "plain" in every - few

"""A burst of 200 pods under each kind of quota, with gangs and churn, while the leader dies.

Only the API server is believed.
"""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count, zip_longest
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.allocation import allocation_of
from gpuslice.core.pods import condition
from gpuslice.kube.errors import KubeError, Refused
from gpuslice.kube.paths import PODS, RESOURCE_QUOTAS, object_path, pod_path
from gpuslice.sandbox.waiting import SandboxError
from tests.builders import CORES, COUNT, MEMORY, PERCENT
from tests.cluster import gpu_pod, wait_for
from tests.faults.gangs import GangHistory, gang, gang_of, partial_gangs

BURST = 200
# Far more room than the quotas allow, on cards of two sizes.
NODES = ["small=8x16384", "large=8x32768", "more=8x32768"]


class Team(NamedTuple):
    key: str
    written: str
    hard: int
    counted: str
    # The first is the smallest in all, and divides what every other is granted, so the quota can be filled exactly.
    shapes: tuple[dict, ...]


TEAMS = {
    "by-memory": Team(
        f"limits.{MEMORY}", "65536", 65536, "memory_mib", ({MEMORY: 1024}, {MEMORY: 1024, COUNT: 2}, {PERCENT: 25})
    ),
    "by-cores": Team(
        f"limits.{CORES}", "400", 400, "cores", ({MEMORY: 256, CORES: 10}, {MEMORY: 256, CORES: 10, COUNT: 2})
    ),
    # Of one size, since a larger pod that was admitted in error would wait with the last of Kubernetes' count.
    "native": Team(
        f"requests.{names.TOTAL_MEMORY}", "40Gi", 40960, "memory_mib", ({MEMORY: 1024}, {MEMORY: 512, COUNT: 2})
    ),
}


class Witness:
    """Adds up the records of bound pods after every event of one watch."""

    def __init__(self):
        self.held, self.peak, self.pods = Counter(), Counter(), {}
        self.gangs = GangHistory()

    async def watch(self, kube, version):
        while True:
            async for event in kube.watch(PODS, version):
                if event["type"] in ("ADDED", "MODIFIED", "DELETED"):
                    version = event["object"]["metadata"]["resourceVersion"]
                    self._see(event["object"], gone=event["type"] == "DELETED")

    def _see(self, pod, gone):
        namespace, _ = key = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self.gangs.see([pod])
        self.held[namespace] -= self.pods.pop(key, 0)
        if not gone and pod["spec"].get("nodeName"):
            grants = allocation_of(pod).held(pod["spec"])
            self.pods[key] = sum(getattr(grant, TEAMS[namespace].counted) for grant in grants)
            self.held[namespace] += self.pods[key]
            self.peak[namespace] = max(self.peak[namespace], self.held[namespace])


def burst_of(namespace, chance, numbers):
    """Half are in gangs, two at a time and interleaved. Kubernetes' own quota would refuse some members outright."""
    shapes, pods = TEAMS[namespace].shapes, []
    while len(pods) < BURST:
        sizes = () if namespace == "native" else (chance.randint(2, 5), chance.randint(2, 5))
        mixed = [
            pod for k in sizes for pod in gang(f"g{next(numbers)}", chance.choices(shapes, k=k), namespace=namespace)
        ]
        mixed += (gpu_pod(f"p{next(numbers)}", chance.choice(shapes), namespace=namespace) for _ in range(7))
        pods += chance.sample(mixed, len(mixed))
    return pods


def test_no_quota_is_exceeded_and_each_is_filled_across_a_failover(use_cluster):
    cluster, chance, numbers, witness = use_cluster(nodes=NODES, replicas=2), random.Random(1), count(), Witness()
    native, hard = TEAMS["native"], {namespace: team.hard for namespace, team in TEAMS.items()}
    for namespace, team in TEAMS.items():
        cluster.api.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
        quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpu", "namespace": namespace}}
        cluster.create({**quota, "spec": {"hard": {team.key: team.written}}})
    for namespace in TEAMS:
        wait_for(lambda n=namespace: cluster.api.find(object_path("v1", "serviceaccounts", "default", n)), "an account")
        wait_for(lambda n=namespace: cluster.api.get(object_path("v1", "resourcequotas", "gpu", n))["status"], "use")

    def create(pod):
        """Sends it again if the call died with the leader, as a controller would."""

        def answered():
            try:
                return cluster.create(pod)
            except KubeError as error:
                assert isinstance(error, Refused), error
                refused_by_quota = "exceeded quota" in str(error)
                assert not refused_by_quota or pod["metadata"]["namespace"] == "native"
                return refused_by_quota

        wait_for(answered, "the API server to accept the pod, or refuse it for quota")

    def churn():
        """Deletes three placed pods of each team, each with its whole gang. A partial gang is left to gpuslice."""
        paths = set()
        for namespace in TEAMS:
            placed = cluster.placed(namespace)
            partial = {(namespace, name) for name in partial_gangs(placed)}
            among = [
                pod for pod in placed if gang_of(pod) not in partial and "deletionTimestamp" not in pod["metadata"]
            ]
            for chosen in chance.sample(among, min(3, len(among))):
                unit = [pod for pod in among if gang_of(pod) == gang_of(chosen)] if gang_of(chosen) else [chosen]
                paths |= {pod_path(namespace, pod["metadata"]["name"]) for pod in unit}
        with ThreadPoolExecutor(9) as deleting:
            list(deleting.map(cluster.api.delete, paths))

    def set_native_count(mib):
        status = object_path("v1", "resourcequotas", "gpu", "native") + "/status"
        cluster.api.patch(status, {"status": {"used": {native.key: f"{mib}Mi"}}})

    def is_filled():
        assert all(witness.peak[namespace] <= hard[namespace] for namespace in TEAMS), (witness.peak, hard)
        # Kubernetes keeps no queue for its own quota.
        try:
            cluster.create(gpu_pod(f"p{next(numbers)}", native.shapes[0], namespace="native"))
        except Refused:
            # Its count can also stay too high, for five minutes. This recount includes any pod that waits.
            if (charged := 1024 * len(cluster.pods("native"))) < native.hard:
                set_native_count(charged)
        if witness.held != hard:
            return False
        pods = cluster.api.list_all(PODS)
        return not partial_gangs(pods) and not any("deletionTimestamp" in pod["metadata"] for pod in pods)

    version = cluster.api.get(PODS)["metadata"]["resourceVersion"]
    stop_witness = cluster.plane.background.keep_running(witness.watch(cluster.api.kube, version))
    try:
        bursts = [burst_of(namespace, chance, numbers) for namespace in TEAMS]
        pods = [pod for each in zip_longest(*bursts) for pod in each if pod]
        leader, install = cluster.sandbox.leader(), cluster.sandbox.install
        with ThreadPoolExecutor(16) as clients:
            created = clients.map(create, pods)
            wait_for(lambda: all(witness.held[n] >= hard[n] // 3 for n in TEAMS), "a third of each quota to be used")
            churn()
            leader.kill()
            # Saves waiting for the Lease to run out.
            cluster.api.delete(object_path("coordination.k8s.io/v1", "leases", install.scheduler, install.namespace))
            churn()
            list(created)
        wait_for(is_filled, "the new leader to fill each quota", 180)
        # Under load, Kubernetes' quota controller can write a count that lacks the newest pods. Here it always does.
        set_native_count(0)
        for _ in range(6):
            create(gpu_pod(f"p{next(numbers)}", native.shapes[-1], namespace="native"))
        churn()
        wait_for(is_filled, "each quota to be filled again", 180)
    except SandboxError as error:
        quotas = [each["status"] for each in cluster.api.list_all(RESOURCE_QUOTAS)]
        said = Counter(condition(pod, "PodScheduled").get("message") for pod in cluster.api.list_all(PODS))
        partial = partial_gangs(cluster.api.list_all(PODS))
        raise AssertionError(f"{error}\nheld: {witness.held}\n{partial=}\nquotas: {quotas}\nwaiting: {said}") from None
    finally:
        stop_witness()
    assert witness.peak == hard
    assert witness.gangs.were_whole and not witness.gangs.early
    assert cluster.sandbox.leader() is not leader
    cluster.assert_not_overbooked()

"""A burst of 200 pods under each kind of quota, with churn, while the leader dies. Only the API server is believed."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.allocation import allocation_of
from gpuslice.core.pods import condition
from gpuslice.kube.errors import KubeError, Refused
from gpuslice.kube.paths import PODS, RESOURCE_QUOTAS, object_path, pod_path
from gpuslice.sandbox.waiting import SandboxError
from tests.builders import CORES, COUNT, MEMORY, PERCENT
from tests.cluster import gpu_pod, wait_for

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

    async def watch(self, kube, version):
        while True:
            async for event in kube.watch(PODS, version):
                if event["type"] in ("ADDED", "MODIFIED", "DELETED"):
                    version = event["object"]["metadata"]["resourceVersion"]
                    self._see(event["object"], gone=event["type"] == "DELETED")

    def _see(self, pod, gone):
        namespace, _ = key = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self.held[namespace] -= self.pods.pop(key, 0)
        if not gone and pod["spec"].get("nodeName"):
            grants = allocation_of(pod).held(pod["spec"])
            self.pods[key] = sum(getattr(grant, TEAMS[namespace].counted) for grant in grants)
            self.held[namespace] += self.pods[key]
            self.peak[namespace] = max(self.peak[namespace], self.held[namespace])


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
        placed = [[pod_path(*key) for key in sorted(witness.pods) if key[0] == namespace] for namespace in TEAMS]
        paths = [path for among in placed for path in chance.sample(among, min(3, len(among)))]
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
        return witness.held == hard and not any(
            "deletionTimestamp" in p["metadata"] for p in cluster.api.list_all(PODS)
        )

    version = cluster.api.get(PODS)["metadata"]["resourceVersion"]
    stop_witness = cluster.plane.background.keep_running(witness.watch(cluster.api.kube, version))
    try:
        pods = [
            gpu_pod(f"p{next(numbers)}", chance.choice(team.shapes), namespace=namespace)
            for _ in range(BURST)
            for namespace, team in TEAMS.items()
        ]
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
        raise AssertionError(f"{error}\nheld: {witness.held}\nquotas: {quotas}\nwaiting: {said}") from None
    finally:
        stop_witness()
    assert witness.peak == hard
    assert cluster.sandbox.leader() is not leader
    cluster.assert_not_overbooked()

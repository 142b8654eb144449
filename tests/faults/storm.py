"""A seeded burst of pods and gangs with churn, and a witness that judges every state the API server goes through."""

import asyncio
import itertools
import math
import random
from collections import Counter, defaultdict
from contextlib import suppress

from gpuslice.core import names
from gpuslice.core.allocation import allocation_of
from gpuslice.core.pods import condition
from gpuslice.core.quantity import MIB, parse_quantity
from gpuslice.kube.errors import KubeError, NotFound
from gpuslice.kube.paths import pod_path
from gpuslice.sandbox.waiting import SandboxError
from tests.cluster import gpu_pod, metric, wait_for
from tests.faults.gangs import GANG, GangHistory, can_pack, gang, gang_of, is_bound, partial_gangs, waiting_gangs
from tests.faults.moves import is_available

CARD_MIB = 16384
NODES = [f"n{n}=2x{CARD_MIB}" for n in range(3)]
CARDS = 6
_SIZES = (2048, 3072, 4096, 6144, 8192)
# kube-scheduler can take a minute to find a restarted API server and win its Lease again.
_PATIENCE_SECONDS = 180
_PODS = pod_path("default")


def memory_in_use(pods):
    used = Counter()
    for pod in pods:
        if allocation := allocation_of(pod):
            used.update({grant.uuid: grant.memory_mib for grant in allocation.held(pod["spec"])})
    return used


def unsettled(pods):
    """Why this must not be how the pods stay. A deadlock shows as partial gangs, or as a gang that waits in vain."""
    pods = [pod for pod in pods if "nodeSelector" not in pod["spec"]]
    used = memory_in_use(pods)
    free = [CARD_MIB - mib for mib in used.values()] + [CARD_MIB] * (CARDS - len(used))
    alone = [[pod] for pod in pods if not is_bound(pod) and not gang_of(pod)]
    return [
        *(f"{pod['metadata']['name']} is terminating" for pod in pods if "deletionTimestamp" in pod["metadata"]),
        *(f"{name} is partial" for name in partial_gangs(pods)),
        *(
            f"{members[0]['metadata']['name']} fits and waits: {condition(members[0], 'PodScheduled').get('message')}"
            for members in alone + waiting_gangs(pods)
            if can_pack([_asked_mib(pod) for pod in members], free)
        ),
    ]


def _asked_mib(pod):
    return parse_quantity(pod["spec"]["containers"][0]["resources"]["limits"][names.TOTAL_MEMORY]) / MIB


class Witness:
    """Watches as the administrator, past any fault. After an API server restart it starts again from a list."""

    def __init__(self, kube):
        self._kube = kube
        self.violations = []
        # By UID.
        self.bound_pods = {}
        self.gangs = GangHistory()
        # The fewest pods that were Ready and not terminating at one moment.
        self.fewest_available = math.inf

    async def run(self):
        while True:
            try:
                listed = await self._kube.get(_PODS)
                pods = {pod["metadata"]["uid"]: pod for pod in listed["items"]}
                self.judge(pods)
                async for event in self._kube.watch(_PODS, listed["metadata"]["resourceVersion"]):
                    if event["type"] == "DELETED":
                        del pods[event["object"]["metadata"]["uid"]]
                    elif event["type"] in ("ADDED", "MODIFIED"):
                        pods[event["object"]["metadata"]["uid"]] = event["object"]
                        self.judge(pods)
            except KubeError:
                await asyncio.sleep(0.05)

    def judge(self, pods):
        self.gangs.see(pods.values())
        self.fewest_available = min(self.fewest_available, sum(map(is_available, pods.values())))
        bound = {uid: pod for uid, pod in pods.items() if pod["spec"].get("nodeName")}
        self.bound_pods |= bound
        for pod in bound.values():
            if allocation_of(pod) is None:
                self.violations.append(f"{pod['metadata']['name']} is bound with no record")
        for card, used in memory_in_use(bound.values()).items():
            if used > CARD_MIB:
                self.violations.append(f"{card} holds {used} MiB")


class Storm:
    def __init__(self, cluster, seed):
        self._cluster = cluster
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._deleted = set()
        self.witness = Witness(cluster.api.kube)

    def __enter__(self):
        self._stop_witness = self._cluster.plane.background.keep_running(self.witness.run())
        return self

    def __exit__(self, *_):
        self._stop_witness()

    def burst(self, pods=30):
        """Thirty pods want about one and a half times the room there is. Half are in gangs, which are interleaved."""
        chance, made = self._random, []
        while len(made) < pods / 2:
            made += gang(f"g{next(self._numbers)}", chance.choices(_SIZES, k=chance.randint(2, min(5, pods))))
        made += (gpu_pod(f"p{next(self._numbers)}", chance.choice(_SIZES)) for _ in range(pods - len(made)))
        # Members stay near each other. Spread over the whole burst, no gang would be complete until the room was gone.
        order = {pod["metadata"]["name"]: chance.random() for pod in made}
        start = defaultdict(lambda: 3 * chance.random())
        made.sort(key=lambda pod: order[(name := pod["metadata"]["name"])] + start[gang_of(pod) or name])
        self._cluster.create_all(made)

    def churn(self, pods=8):
        """Deletes placed pods, and one that waits, each with its whole gang. A partial gang is left to gpuslice."""
        everyone = self._ours()
        partial, units = partial_gangs(everyone), defaultdict(list)
        for pod in everyone:
            units[pod["metadata"].get("labels", {}).get(GANG, pod["metadata"]["name"])].append(pod)
        for wanted, count in ((True, pods), (False, 1)):
            among = sorted(name for name, unit in units.items() if is_bound(unit[0]) == wanted and name not in partial)
            self._random.shuffle(among)
            while among and count > 0:
                for pod in units[among.pop()]:
                    self._delete(pod)
                    count -= 1

    def wait_for_first_placements(self):
        wait_for(lambda: len(self.witness.bound_pods) >= 6, "the first placements")

    def settle(self):
        """Waits until all that fits is placed, no gang is partial, and the ledger holds just what the pods do."""
        try:
            wait_for(lambda: not self._unsettled(), "the cluster to settle", _PATIENCE_SECONDS)
        except SandboxError as error:
            raise AssertionError(f"{error}: {self._unsettled()}") from None
        assert not self.witness.violations, self.witness.violations
        assert not self.witness.gangs.early, f"bound before all members existed: {self.witness.gangs.early}"

    def finish(self):
        """With the storm over, every card can be filled to the last MiB, by one of two gangs and two other pods."""
        self.settle()
        assert self.witness.gangs.were_whole, "no gang took part"
        assert not self.evicted(), f"room was not kept for the rest of a gang: {self.evicted()}"
        self._cluster.api.delete(_PODS, params={"gracePeriodSeconds": "0"})
        self._cluster.create_all([*contenders(), *(gpu_pod(f"whole-{n}", CARD_MIB) for n in range(2))])
        self.settle()
        assert len(self._cluster.placed()) == CARDS

    def evicted(self):
        """The names of the placed members of gangs that have gone, though the storm did not delete them."""
        known = {pod["metadata"]["uid"] for pod in self._cluster.pods()} | self._deleted
        gone = (pod for uid, pod in dict(self.witness.bound_pods).items() if uid not in known)
        return sorted(pod["metadata"]["name"] for pod in gone if gang_of(pod))

    def _delete(self, pod):
        self._deleted.add(pod["metadata"]["uid"])
        with suppress(NotFound):
            self._cluster.api.delete(pod_path("default", pod["metadata"]["name"]))

    def _ours(self):
        return [pod for pod in self._cluster.pods() if "nodeSelector" not in pod["spec"]]

    def _unsettled(self):
        pods, leader = self._cluster.pods(), self._cluster.sandbox.leader()
        if leader is None or not leader.ready:
            return ["no leader is ready"]
        if reasons := unsettled(pods):
            return reasons
        held = metric(leader, "gpuslice_card_memory_granted_bytes") / MIB - memory_in_use(pods).total()
        return [f"the ledger holds {held} MiB more than the pods"] if held else []


def contenders(declared=True):
    """Two interleaved gangs that each need four of the six cards."""
    pair = (gang(name, [CARD_MIB] * 4, declared=declared) for name in "ab")
    return [pod for members in zip(*pair, strict=True) for pod in members]

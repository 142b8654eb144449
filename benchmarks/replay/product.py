"""The trace's nodes and pods, put to the Ledger and Placer that `gpuslice serve` uses."""

from functools import cache

import numpy as np

from allocator.backends.registry import ConfiguredLedger
from allocator.scheduling.placer import Placer
from allocator.state.backend import Offer
from allocator.state.demand import Demand
from allocator.state.info import NodeInfo, PodInfo
from allocator.state.reservation import Stage
from benchmarks.replay.cluster import Cluster, Place
from benchmarks.replay.trace import Pod
from gpuslice.core import names
from gpuslice.core.inventory import Card, Inventory
from gpuslice.core.pods import Phase
from gpuslice.core.quantity import MIB
from gpuslice.core.request.model import ContainerRequest, PodRequest, Share
from gpuslice.core.request.selector import CardSelector, PolicyName
from gpuslice.core.settings.install import Settings

# The trace counts every card as 1,000, whatever its model.
MIB_PER_THOUSANDTH = 16


class Product:
    def __init__(self, cluster: Cluster, policy: PolicyName) -> None:
        self._cluster = cluster
        self._ledger = ledger = ConfiguredLedger(Settings(policy=policy))
        self._placer = Placer(ledger)
        # Ties go to the first name, which makes that the first node in the run's order.
        self._names = np.array([f"{number:06}" for number in range(len(cluster.nodes))], dtype=object)
        for name, node in zip(self._names, cluster.nodes, strict=True):
            size = node.card_size * MIB_PER_THOUSANDTH
            cards = tuple(Card(f"GPU-{name}-{n}", n, node.model, size) for n in range(node.cards))
            ledger.set_node(
                NodeInfo(
                    name,
                    uid=name,
                    offer=Offer(Inventory(cards), names.SLOT),
                    cpu_milli=node.cpu_milli,
                    memory_bytes=node.memory_mib * MIB,
                    resources={names.SLOT: node.cards * ledger.settings.max_pods_per_gpu},
                )
            )

    def choose(self, pod: Pod) -> Place | None:
        # kube-scheduler filters by CPU and host memory before it calls.
        placement = self._placer.best(trace_demand(pod), self._names[self._cluster.host_fits(pod)].tolist())
        return placement and Place(int(placement.node), placement.assignment[0] if pod.cards else ())

    def started(self, number: int, pod: Pod, place: Place) -> None:
        info = PodInfo(str(number), "trace", str(number), "", trace_demand(pod))
        reservation = self._ledger.reserve(info, self._names[place.node], (place.cards,), Stage.BINDING, float("inf"))
        self._ledger.set_pod(reservation.pod)

    def ended(self, number: int, place: Place) -> None:
        self._ledger.forget_pod(str(number))


@cache
def trace_demand(pod: Pod) -> Demand:
    if not pod.cards:
        return Demand(None, pod.cpu_milli, pod.memory_mib * MIB)
    share = Share(pod.cards, pod.share * MIB_PER_THOUSANDTH, cores=pod.cores)
    selector = CardSelector(use_models=tuple(sorted(pod.models)))
    request = PodRequest((ContainerRequest("main", Phase.APP, share),), selector=selector)
    return Demand(request, pod.cpu_milli, pod.memory_mib * MIB, ((names.SLOT, 1),))

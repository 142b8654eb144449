"""Updates the forecast as pods are bound.

Only bound pods count, so previews and retries change nothing, every replica sees the same pods, and a restart learns
again from the pod list. Each bound pod advances the work by one short step.
"""

import random
from collections import Counter
from collections.abc import Generator
from dataclasses import replace

from allocator.policy.forecast import NO_FORECAST, Forecast, Shape, learn, shape_of
from allocator.policy.table import LARGEST_MIB, Kind, RoomTable, bounded
from allocator.state.info import PodInfo
from allocator.state.ledger import Ledger

SAMPLE_SIZE = 2048
# Learn again once this fraction of the sampled pods, or of the nodes, has changed.
_CHANGE_WORTH_LEARNING = 0.25
_CARDS_AND_PODS_PER_TURN = 2000


class Learner:
    def __init__(self, ledger: Ledger, table: RoomTable) -> None:
        self._ledger = ledger
        self._table = table
        self.forecast = NO_FORECAST
        self.sample: list[Shape] = []
        self._random = random.Random(0)
        self._seen = self._seen_at_start = self._nodes_version = 0
        self._learning: Generator[None, None, Forecast] | None = None

    def observe(self, pod: PodInfo) -> None:
        if (shape := shape_of(pod.demand)) is None:
            return
        self._seen += 1
        # Sample evenly from the latest pods, about as many as are running, so that an old workload fades.
        horizon = min(self._seen, max(SAMPLE_SIZE, self._ledger.priorities.total()))
        if len(self.sample) < SAMPLE_SIZE:
            self.sample.append(shape)
        elif (slot := self._random.randrange(horizon)) < SAMPLE_SIZE:
            self.sample[slot] = shape

        news = (self._seen - self._seen_at_start) / horizon
        node_changes = (self._ledger.nodes_version - self._nodes_version) / max(1, len(self._ledger.nodes))
        if self._learning is None and max(news, node_changes) >= _CHANGE_WORTH_LEARNING:
            self._seen_at_start, self._nodes_version = self._seen, self._ledger.nodes_version
            self._learning = self._learn()
        if self._learning is not None:
            try:
                next(self._learning)
            except StopIteration as finished:
                self.forecast, self._learning = finished.value, None

    def _learn(self) -> Generator[None, None, Forecast]:
        headroom = self._ledger.settings.headroom_mib
        cards: Counter[Kind] = Counter()
        granted_mib = other_cpu_milli = work = 0
        for node in list(self._ledger.nodes.values()):
            work += 1
            if shared := [(c.model, c.memory_mib - headroom) for c in node.info.cards if not c.mig]:
                cards.update(shared)
                for pod in node.tenants.values():
                    granted_mib += sum(grant.memory_mib for grant in pod.grants)
                    other_cpu_milli += 0 if pod.grants else pod.demand.cpu_milli
                work += len(shared) + len(node.tenants)
            if work >= _CARDS_AND_PODS_PER_TURN:
                work = 0
                yield
        present = {kind: count for kind, count in cards.items() if 0 < kind[1] < LARGEST_MIB}
        for kind in present:
            self._table.kind_number(kind)
        forecast = yield from learn(self.sample.copy(), list(self._table.kinds), present)
        return replace(forecast, other_cpu_milli_per_mib=bounded(other_cpu_milli) / max(1, bounded(granted_mib)))

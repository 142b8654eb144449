"""Prices the places that are left for multi-card pods: next to nothing while there are many, and dear for the last few.

Places are counted over the whole ledger, so a price does not depend on which nodes a pod is offered.
"""

import numpy as np

from allocator.policy.forecast import NO_FORECAST, Forecast
from allocator.policy.table import Floats, Hosts, RoomTable
from allocator.state.ledger import Ledger

# What a place costs while there are many, as a part of its pod's worth.
_PLENTIFUL = 0.01
# Added to that, for each card of the cluster, over the square of the places left. So the number of places that is
# defended grows with the root of the cluster's size, as the swings in its demand do.
_SCARCE = 0.04
# The highest price, as a part of the pod's GPU memory.
_DEAREST = 0.25
# Count again after one change to the ledger for this many nodes, so that counting costs a pod the same at any size.
_NODES_PER_CHANGE = 64
# New prices void every cached score, so the old ones stay until one is wrong by this factor.
_TOLERANCE = 2


class Scarcity:
    def __init__(self, ledger: Ledger, table: RoomTable) -> None:
        self._ledger = ledger
        self._table = table
        self._forecast = NO_FORECAST
        self._version = 0
        self._prices: tuple[float, ...] = ()

    def prices(self, forecast: Forecast) -> tuple[float, ...]:
        """Return the cost, in MiB, of spoiling one place for each of the forecast's wide pods."""
        if forecast.wide_pods is None:
            return ()
        ledger, is_new = self._ledger, forecast is not self._forecast
        if is_new or ledger.version - self._version > len(ledger.nodes) // _NODES_PER_CHANGE:
            self._forecast, self._version = forecast, ledger.version
            now = self._count(forecast, forecast.wide_pods)
            if is_new or (np.maximum(now / self._prices, self._prices / now) > _TOLERANCE).any():
                self._prices = tuple(now.tolist())
        return self._prices

    def _count(self, forecast: Forecast, wide_pods: Floats) -> Floats:
        table, rooms = self._table, self._ledger.rooms
        rows = table.rows_of(rooms.values(), len(rooms))
        roomy = rows[table.hosts.idle_cards.take(rows) > 1]
        hosts = Hosts(*(column.take(roomy) for column in table.hosts))
        places = forecast.wide_places(hosts.idle_cards, hosts.free_cpu_milli, hosts.free_memory_bytes, hosts.kind)
        *_, worth, memory_mib = wide_pods
        scarce = _SCARCE * table.widths.take(rows).sum() / np.maximum(1, places.sum(axis=0)) ** 2
        prices: Floats = np.minimum(worth * (_PLENTIFUL + scarce), _DEAREST * memory_mib)
        return prices

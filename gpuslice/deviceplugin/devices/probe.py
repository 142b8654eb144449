"""Probes every card, each in a thread of its own, so that one which hangs delays neither the others nor kubelet."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Mapping, Set
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from gpuslice.core.inventory import instance_index
from gpuslice.deviceplugin.devices.nvml import CardProbe, DriverNotLoaded, Nvml, NvmlError

T = TypeVar("T")

# Without persistence mode, waking a sound card takes a few seconds.
PATIENCE_SECONDS = 15.0


@dataclass(frozen=True, slots=True)
class NodeProbe:
    # Cards by NVML's index, and their MIG instances by `instance_index`.
    readings: Mapping[int, CardProbe] = field(default_factory=dict)
    failures: Mapping[int, str] = field(default_factory=dict)
    nvlinks: Set[frozenset[str]] = frozenset()
    # Why NVML as a whole gave no answer.
    problem: str = ""
    driver_unloaded: bool = False


class Prober:
    def __init__(self, nvml: Nvml, patience_seconds: float = PATIENCE_SECONDS) -> None:
        self._nvml = nvml
        self._patience_seconds = patience_seconds
        self._under_way: dict[Hashable, asyncio.Future[Any]] = {}
        self._linked_cards: list[str] = []
        self._nvlinks: Set[frozenset[str]] = frozenset()
        self._start_afresh = False

    async def survey(self) -> NodeProbe:
        reopen = self._start_afresh and not self._under_way.keys() - {"count"}
        try:
            count = await self._call("count", self._reopen_and_count if reopen else self._nvml.count)
        except NvmlError as error:
            self._start_afresh = True
            self._forget_finished_calls()
            return NodeProbe(problem=str(error), driver_unloaded=isinstance(error, DriverNotLoaded))
        results = dict(enumerate(await asyncio.gather(*map(self._probe, range(count)))))
        readings = {index: result for index, result in results.items() if isinstance(result, CardProbe)}
        failures = {index: result for index, result in results.items() if isinstance(result, str)}
        # While any card works, starting NVML again could only put that card at risk.
        self._start_afresh = not readings
        if not readings:
            self._forget_finished_calls()
        await self._learn_links(sorted(reading.uuid for reading in readings.values() if not reading.mig))
        instances = {
            instance_index(index, slot): instance
            for index, reading in readings.items()
            for slot, instance in (reading.instances or {}).items()
        }
        return NodeProbe(readings | instances, failures, self._nvlinks)

    def _reopen_and_count(self) -> int:
        self._nvml.close()
        return self._nvml.count()

    def _forget_finished_calls(self) -> None:
        self._under_way = {key: call for key, call in self._under_way.items() if not call.done()}

    async def _probe(self, index: int) -> CardProbe | str:
        try:
            return await self._call(index, partial(self._nvml.probe, index))
        except NvmlError as error:
            return str(error)

    async def _learn_links(self, uuids: list[str]) -> None:
        if uuids != self._linked_cards:
            try:
                self._linked_cards, self._nvlinks = await self._call(
                    "links", lambda: (uuids, self._nvml.nvlinks(uuids))
                )
            except NvmlError:
                # Links only guide a preference. The next survey asks again.
                self._linked_cards = []

    async def _call(self, key: Hashable, work: Callable[[], T]) -> T:
        """Runs `work` in a thread, with a timeout. An overdue call is not repeated, so a hung card costs one thread."""
        if key not in self._under_way:
            self._under_way[key] = in_thread(work)
            await asyncio.wait([self._under_way[key]], timeout=self._patience_seconds)
        if not self._under_way[key].done():
            raise NvmlError(f"no answer within {self._patience_seconds:g} s")
        result: T = self._under_way.pop(key).result()
        return result


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Runs `work` in a daemon thread. The interpreter would wait for an executor's thread on exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="nvml", daemon=True).start()
    return asyncio.wrap_future(outcome)

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.core.usage import CardUsage, ShareUsage, UsageReport
from gpuslice.deviceplugin.usage.containers import Use
from gpuslice.deviceplugin.usage.history import CardReading, History, Share
from gpuslice.deviceplugin.usage.sampling import UNTRACED, Span
from tests.deviceplugin.builders import pod


def running(name, digit, cards=("GPU-a",)):
    status = {"phase": "Running", "containerStatuses": [{"name": "main", "containerID": f"containerd://{digit * 64}"}]}
    uid = f"{digit * 8}-0000-4000-8000-123456789abc"
    return pod(name, {"main": [(uuid, 100, 30) for uuid in cards]}, uid=uid, status=status)


BUSY, QUIET = running("busy", "a"), running("quiet", "b")
IN_BUSY, IN_QUIET = (f"0::/pod{each.uid}/{next(iter(each.container_ids))}" for each in (BUSY, QUIET))
NO_SPAN = object()


class Node:
    """Each step is one second, with one span on GPU-a."""

    def __init__(self, *pods):
        self.history, self.now, self.pods, self.memory = History(), 0, list(pods or (BUSY, QUIET)), {}
        self.run(1, NO_SPAN)

    def run(self, seconds, work, lists_processes=True):
        for _ in range(seconds):
            self.now += 1
            spans = [] if work is NO_SPAN else [Span(self.now, 1, work, sum(filter(None, (work or {}).values())))]
            uses = [Use(each, "main", "GPU-a", self.memory.get(each.name, 0), 0) for each in self.pods]
            cards = {"GPU-a": CardReading(7, lists_processes, spans), "MIG-b": CardReading(0, True)}
            self.history.update(cards, uses, self.pods, self.now)

    def of(self, which):
        return UsageReport.decode(self.history.report({}).encode()).pods[which.uid]

    def share(self, which, uuid="GPU-a"):
        return self.of(which).containers["main"][uuid]


def test_a_busy_and_an_idle_pod_on_one_card():
    node = Node()
    node.memory = {"busy": 50}
    node.run(20, {IN_BUSY: 0.8})
    node.memory = {"busy": 20}
    node.run(10, {IN_BUSY: 0.2, "0::/system.slice/display": 0.1})
    assert node.share(BUSY) == ShareUsage(memory_bytes=20, peak_memory_bytes=50, cores=20, peak_cores=80)
    assert node.share(QUIET) == ShareUsage(memory_bytes=0, peak_memory_bytes=0, cores=0, peak_cores=0)
    assert [(node.of(p).idle_seconds, node.of(p).observed_seconds) for p in (BUSY, QUIET)] == [(0, 30), (30, 30)]
    assert node.history.cards == {"GPU-a": CardUsage(memory_bytes=7, cores=30), "MIG-b": CardUsage(memory_bytes=0)}
    assert node.history.tenants[BUSY.uid].shares["main", "GPU-a"].compute_seconds == pytest.approx(18)


@pytest.mark.parametrize("work", [{IN_QUIET: 0}, {IN_QUIET: None}, {f"0::/pod{QUIET.uid}/{'c' * 64}": 0.1}])
def test_any_work_restarts_the_idle_time(work):
    node = Node()
    node.run(20, {})
    node.run(1, work)
    node.run(3, {})
    assert (node.of(QUIET).idle_seconds, node.of(BUSY).idle_seconds) == (3, 24)


def test_so_does_a_change_in_memory():
    node = Node()
    node.run(20, {})
    node.memory = {"quiet": 1}
    node.run(4, {})
    assert node.of(QUIET).idle_seconds == 3


@pytest.mark.parametrize(("work", "listed"), [(None, True), ({UNTRACED: 0.5}, True), (NO_SPAN, True), ({}, False)])
def test_unknown_is_neither_zero_nor_idle(work, listed):
    node = Node()
    node.run(20, {})
    node.run(10, work, listed)
    assert node.of(QUIET).idle_seconds is None
    assert (node.share(QUIET).cores, node.share(QUIET).memory_bytes) == (None, 0 if listed else None)
    node.run(5, {})
    assert 4 <= node.of(QUIET).idle_seconds <= 5


def test_idle_time_stands_still_while_samples_are_overdue():
    node = Node()
    node.run(20, {})
    node.run(5, NO_SPAN)
    assert node.of(QUIET).idle_seconds == 20


@pytest.mark.parametrize("other", ["MIG-b", "GPU-lost"])
def test_a_pod_is_not_idle_while_one_of_its_cards_cannot_be_measured(other):
    node = Node(both := running("both", "c", ("GPU-a", other)))
    node.run(20, {})
    assert node.of(both).idle_seconds is None
    shares = node.history.tenants[both.uid].shares
    assert shares.get(("main", other)) == (Share(memory_bytes=0, peak_memory_bytes=0) if other == "MIG-b" else None)


def test_a_pending_pod_is_idle_until_it_runs_and_all_is_forgotten_when_it_ends():
    node = Node(replace(QUIET, running=False, container_ids={}))
    node.run(20, {})
    assert (node.of(QUIET).idle_seconds, node.of(QUIET).observed_seconds) == (20, 0)
    node.pods = [QUIET]
    node.run(5, {})
    assert (node.of(QUIET).idle_seconds, node.of(QUIET).observed_seconds) == (4, 4)
    node.pods = [replace(QUIET, finished=True)]
    node.run(1, {IN_QUIET: 0.5})
    assert node.history.tenants == {}


def test_a_pod_with_no_share_is_measured_and_never_idle():
    node = Node(replace(BUSY, record=None, held=()))
    node.run(10, {IN_BUSY: 0.5})
    assert (node.share(BUSY).cores, node.of(BUSY).idle_seconds) == (50, None)


HARMLESS = [{}, {IN_BUSY: 1.7}, {IN_BUSY: None}]


@given(st.lists(st.tuples(st.integers(1, 12), st.sampled_from([*HARMLESS, None, {IN_QUIET: 0}, {UNTRACED: 0}]))))
def test_idle_time_covers_only_seconds_that_are_known_to_be_without_work(stretches):
    node, clear = Node(), 0
    for seconds, work in stretches[:10]:
        node.run(seconds, work)
        clear = clear + seconds if work in HARMLESS else 0
        assert (node.of(QUIET).idle_seconds or 0) == clear

"""A waiting pod's message, put together as kube-scheduler does it, changes when its cause does and seldom otherwise."""

import random
from collections import Counter

import pytest

from allocator.scheduling.steady import SteadyReasons
from gpuslice.core import names
from tests.allocator.scheduling.test_quota import MEMORY_CAP, Bench, of
from tests.builders import CORES, COUNT, MEMORY, PERCENT, node, pod, tenant

NOON = 1_800_014_400


class Waiting(Bench):
    def __init__(self, *objects, **settings):
        super().__init__(*objects, **settings)
        self.now, self.writes = NOON, 0
        self.scheduler.rejections.steady = SteadyReasons(lambda: self.now)

    def retry(self, asked):
        feasible, rejected = self.filter(asked)
        assert not feasible
        counts = sorted(f"{count} {reason}" for reason, count in Counter(rejected.values()).items())
        message = f"0/{len(rejected)} nodes are available: {', '.join(counts)}. preemption: not helpful."
        conditions = [{"type": "PodScheduled", "message": message}]
        self.writes += asked["status"].get("conditions") != conditions
        asked["status"]["conditions"] = conditions
        return message


def test_the_numbers_are_dated_and_renewed_after_five_minutes_for_a_few_pods_at_a_time():
    bench = Waiting(node("a", 10000), tenant("x", "a-0", 5000), tenant("y", "a-0", 1000))
    pods = [pod(f"p{n}", 8000) for n in range(20)]
    (first,) = set(map(bench.retry, pods))
    assert (
        "1 node(s) lack GPU room: needs 8000 MiB, most free on one card is 4000 MiB (as of 2027-01-15 12:00 UTC)"
        in first
    )
    bench.now += 3600
    assert set(map(bench.retry, pods)) == {first}
    bench.ledger.forget_pod("uid-y")
    renewed = first.replace("4000", "5000").replace("12:00", "13:00")
    assert Counter(map(bench.retry, pods)) == Counter(map(bench.retry, pods)) == {renewed: 5, first: 15}
    bench.now += 30
    bench.ledger.observe_pod(tenant("z", "a-0", 1))
    assert Counter(map(bench.retry, pods)) == {renewed: 5, renewed.replace("5000", "4999"): 5, first: 10}


def test_a_new_leader_repeats_what_the_old_one_said():
    asked = pod("p", 8000)
    before = Waiting(node("a", 10000), tenant("x", "a-0", 5000)).retry(asked)
    assert Waiting(node("a", 10000), tenant("x", "a-0", 3000)).retry(asked) == before


def test_every_pod_hears_at_once_of_a_new_cause():
    bench = Waiting(node("a", 10000), node("b", 10000), tenant("x", "a-0", 5000), of("other", tenant("y", "b-0", 5000)))
    pods = [pod(f"p{n}", 8000) for n in range(20)]

    def all_say(words):
        return all(words in bench.retry(each) for each in pods)

    assert all_say("2 node(s) lack GPU room")
    bench.quota({MEMORY_CAP: 9000})
    bench.ledger.forget_pod("uid-y")
    assert all_say("at 9000 MiB, with 5000 MiB used")
    bench.quota({MEMORY_CAP: 9001})
    assert all_say("at 9001 MiB")
    bench.quota({})
    bench.ledger.observe_node(node("b", 10000, draining=True))
    assert all_say("1 node(s) lack GPU room") and all_say("1 node(s) offer this pod no GPU: the device plugin is stop")


def test_pods_with_no_room_are_not_told_each_time_that_their_quota_fills_and_frees():
    bench = Waiting(node("a", 10000), of("other", tenant("x", "a-0", 5000)))
    bench.quota({MEMORY_CAP: 8500})
    pods = [pod(f"p{n}", 8000) for n in range(100)]
    for _ in range(10):
        list(map(bench.retry, pods))
        bench.ledger.observe_pod(tenant("own", "a-0", 1000))
        list(map(bench.retry, pods))
        bench.ledger.forget_pod("uid-own")
    assert bench.writes == len(pods) + 2 * 5


@pytest.mark.parametrize("hard", [{}, {MEMORY_CAP: 45000}])
def test_no_pod_that_comes_or_goes_changes_a_word_or_a_count_of_nodes(hard):
    chance = random.Random(0)
    nodes = [
        node(name, 16000, 16000, allocatable={names.SLOT: slots}) for name, slots in zip("abc", "459", strict=True)
    ]
    lasting = [tenant(f"{n}{c}", f"{n}-{c}", *share) for n in "abc" for c, share in enumerate([(9000,), (6000, 70)])]
    bench = Waiting(*nodes, node("plain"), node("small", 4000), *lasting, maxPodsPerGpu=3)
    bench.quota(hard)
    shapes = [
        12000,
        {MEMORY: 8000, CORES: 50},
        {MEMORY: 8000, COUNT: 2},
        {CORES: 100, COUNT: 2},
        {PERCENT: 80, COUNT: 2},
    ]
    pods = [*(pod(f"p{n}", shape) for n, shape in enumerate(shapes)), pod("two", 8000, 8000)]
    live = set()
    for _ in range(200):
        card = f"{chance.choice('abc')}-{chance.randrange(2)}"
        name = f"{card}-{chance.randrange(2)}"
        bench.ledger.forget_pod(f"uid-{name}")
        if chance.random() < 0.6:
            bench.ledger.observe_pod(tenant(name, card, chance.randrange(500, 3000), chance.choice((0, 15))))
        bench.now += 1
        list(map(bench.retry, pods))
        live.update(bench.place(pod("new", shape)).partition("(as of")[0] for shape in shapes)
    assert bench.writes == len(pods) and len(live) > 40

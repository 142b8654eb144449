from prometheus_client import CollectorRegistry, Counter

from gpuslice.deviceplugin.metrics import LINGER_SECONDS, Following


def scraped(*steps):
    """The value of pod a's series after each step, which is a time and the counts then."""
    registry, times = CollectorRegistry(), (time for time, _ in steps)
    following = Following(Counter("refused", "", ("pod",), registry=registry), lambda: next(times))
    for _, counts in steps:
        following.follow({(pod,): count for pod, count in counts.items()})
        yield registry.get_sample_value("refused_total", {"pod": "a"})


def test_the_counter_never_falls_whatever_the_tenant_writes():
    assert [*scraped(*((0, {"a": count}) for count in (None, 3, None, 0, 2)))] == [0, 3, 3, 3, 5]


def test_a_pod_that_ends_at_its_first_refusal_can_still_be_scraped():
    assert [*scraped((0, {"a": 1}), (LINGER_SECONDS - 1, {}), (LINGER_SECONDS, {}))] == [1, 1, None]


def test_a_pod_that_was_never_refused_leaves_nothing():
    assert [*scraped((0, {"a": 0}), (1, {}))] == [0, None]


def test_the_next_pod_of_that_name_adds_its_own_refusals():
    assert [*scraped((0, {"a": 1}), (1, {}), (2, {"a": 1}))] == [1, 1, 2]

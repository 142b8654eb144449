import random
from statistics import fmean

import pytest

from gpuslice.limiter.controller import LONGEST_HOLD_SECONDS, STALE_SECONDS, STEP_SECONDS, Books, Sample, Share, decide

STRANGER = 99


class Card:
    """Feeds the controller samples. Container `a` has the pids 1 and 11, `b` has 2 and 12, and so on."""

    def __init__(self, strict=False, **cores):
        self.shares = {name: Share(part, {pid, pid + 10}) for pid, (name, part) in enumerate(cores.items(), 1)}
        self.strict = strict
        self.now = 1.8e9
        self.books = Books.opened(self.now)
        self.windows = dict.fromkeys(cores)

    def step(self, samples=lambda now: [], seconds=STEP_SECONDS):
        self.now += seconds
        self.books, self.windows = decide(self.books, self.shares, samples(self.now), self.now, strict=self.strict)

    def use(self, percents, seconds):
        """The processes use this much, whatever their gates say."""
        for _ in range(round(seconds / STEP_SECONDS)):
            self.step(lambda now: [Sample(pid, now, percent) for pid, percent in percents.items()])

    def compete(self, modest=None):
        """Returns what each gets once it has settled, if it uses all its window but the `modest` use less."""
        got = []
        for _ in range(400):
            percents = {min(share.pids): 100 * self.length(name) for name, share in self.shares.items()}
            percents |= {pid: min(most, percents.get(pid, 100)) for pid, most in (modest or {}).items()}
            whole = max(sum(percents.values()), 100)
            got.append({pid: round(100 * percent / whole) for pid, percent in percents.items()})
            self.use(got[-1], STEP_SECONDS)
        return [fmean(one[pid] for one in got[200:]) for pid in got[-1]]

    def length(self, name):
        return self.windows[name].length if self.windows[name] else 1


@pytest.mark.parametrize(
    ("cores", "modest", "due"),
    [
        ({"a": 25, "b": 75}, {}, [25, 75]),
        ({"a": 10, "b": 30}, {}, [25, 75]),
        ({"a": 25, "b": 25}, {}, [50, 50]),
        ({"a": 25}, {}, [100]),
        ({"a": 25, "b": 75}, {2: 0}, [100, 0]),
        ({"a": 25, "b": 75}, {2: 10}, [85, 10]),
        ({"a": 20, "b": 20, "c": 60}, {3: 0}, [50, 50, 0]),
        ({"a": 25, "b": 0}, {}, [25, 75]),
        ({"a": 25}, {STRANGER: 100}, [25, 75]),
    ],
)
def test_the_card_is_divided_by_cores_among_those_who_want_it(cores, modest, due):
    assert Card(**cores).compete(modest) == pytest.approx(due, abs=1.5)


def test_strict_holds_a_container_on_an_idle_card():
    assert Card(strict=True, a=25).compete() == pytest.approx([25], abs=1)


def test_a_container_within_its_cores_is_not_gated():
    card = Card(a=25, b=75)
    card.compete({2: 10})
    assert card.windows["a"] is not None
    assert card.windows["b"] is None


def test_a_starved_neighbour_is_not_taken_for_a_modest_one():
    card = Card(a=25, b=75)
    card.use({1: 90, 2: 10}, 5)
    assert card.length("a") == 0


def test_a_container_that_is_held_back_is_not_taken_for_an_idle_one():
    card = Card(a=25, b=75)
    card.use({1: 95, 2: 5}, 20)
    card.use({2: 100}, 12)
    assert card.length("a") == 0
    assert card.length("b") < 1


def test_a_container_is_charged_for_all_its_processes():
    one, two = Card(strict=True, a=25), Card(strict=True, a=25)
    one.use({1: 40}, 1)
    two.use({1: 15, 11: 25}, 1)
    assert one.windows == two.windows
    assert one.length("a") < 0.25


def test_work_that_outlasts_the_window_is_paid_for():
    card = Card(strict=True, a=25)
    card.use({1: 100}, 2)
    card.use({}, 3.8)
    assert card.length("a") == 0
    card.use({}, 2.2)
    assert card.length("a") == pytest.approx(0.25, abs=0.01)


def test_debt_and_credit_are_bounded():
    card = Card(strict=True, a=5)
    card.use({1: 100}, 300)
    card.use({}, LONGEST_HOLD_SECONDS)
    assert card.length("a") > 0
    card.use({}, 600)
    card.use({1: 100}, 5)
    assert card.length("a") == 0


def test_windows_follow_each_other_and_do_not_stand_still():
    card = Card(strict=True, a=25, b=50)
    starts = []
    for _ in range(40):
        card.use({1: 25, 2: 50}, STEP_SECONDS)
        first, second = card.windows.values()
        assert second.start == pytest.approx((first.start + first.length) % 1)
        starts.append(first.start)
    assert {int(start * 10) for start in starts} == set(range(10))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda sample: [sample, sample],
        lambda sample: [sample, sample._replace(pid=11, percent=2**32 - 1)],
        lambda sample: [sample, sample._replace(pid=11, time=sample.time + 3600)],
        lambda sample: [sample, sample._replace(pid=11, time=sample.time - 3600)],
    ],
    ids=["duplicate", "above 100", "from the future", "already charged"],
)
def test_a_spoilt_sample_changes_nothing(spoil):
    clean, spoilt = Card(strict=True, a=25), Card(strict=True, a=25)
    clean.use({1: 30}, 2)
    for _ in range(10):
        spoilt.step(lambda now: spoil(Sample(1, now, 30)))
    assert spoilt.books == clean.books


def test_a_sum_above_100_is_scaled_down():
    exact, inflated = Card(a=25, b=75), Card(a=25, b=75)
    exact.use({1: 50, 2: 50}, 5)
    inflated.use({1: 90, 2: 90}, 5)
    assert inflated.books == exact.books


def test_a_late_sample_is_charged_for_the_time_that_it_covers():
    prompt, late = Card(strict=True, a=25), Card(strict=True, a=25)
    prompt.use({1: 50}, 1)
    prompt.use({}, 0.6)
    late.use({}, 1.4)
    late.step(lambda now: [Sample(1, now - 0.6, 50)])
    assert late.length("a") == pytest.approx(prompt.length("a"), abs=0.001)


@pytest.mark.parametrize("strict", [False, True])
def test_stale_samples_open_the_gates(strict):
    card = Card(strict, a=25, b=75)
    card.use({1: 90, 2: 10}, 10)
    assert card.length("a") == 0
    frozen = [Sample(1, card.now, 90)]
    for _ in range(int(STALE_SECONDS / STEP_SECONDS) + 1):
        card.step(lambda now: frozen)
    assert card.windows == {"a": None, "b": None}


def test_a_debtor_may_have_a_card_that_has_fallen_silent():
    card = Card(a=25, b=75)
    card.use({1: 90, 2: 10}, 10)
    card.use({}, STALE_SECONDS + STEP_SECONDS)
    assert card.windows["a"] is None


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_setting_the_clock_only_clears_the_books(jump):
    card = Card(strict=True, a=25)
    card.use({1: 100}, 10)
    card.step(seconds=jump)
    assert card.length("a") == 0.25
    assert card.compete() == pytest.approx([25], abs=1)


@pytest.mark.parametrize("seed", range(20))
def test_any_samples_give_windows_that_the_library_can_read(seed):
    rng = random.Random(seed)
    card = Card(strict=seed % 2)

    def samples(now):
        return [
            Sample(rng.randrange(7), now + rng.choice([0, -0.1, rng.uniform(-5, 5)]), rng.randrange(130))
            for _ in range(rng.randrange(6))
        ]

    for _ in range(300):
        if rng.random() < 0.1:
            names = rng.sample("abcde", rng.randrange(6))
            card.shares = {name: Share(rng.choice([0, 1, 25, 100, 400]), {rng.randrange(7)}) for name in names}
        card.step(samples, rng.choices([STEP_SECONDS, 0, rng.uniform(-1, 4)], [20, 1, 1])[0])
        assert card.windows.keys() == card.shares.keys()
        assert len(card.books.accounts) <= len(card.shares) + 1
        for name, window in card.windows.items():
            assert window is None or (card.shares[name].cores and 0 <= window.length < 1 and 0 <= window.start < 1)

import random

import pytest

from gpuslice.cli.limit.selftest import judging
from gpuslice.cli.limit.selftest.judging import SHARE, Fill, Outcome, Verdict
from tests.cli.limit.support import MIB

PASSED, FAILED, SKIPPED = Outcome


def fill(granted, used, refused=True):
    return Fill(granted * MIB, refused, used * MIB)


GOOD = fill(3584, 4090)


@pytest.mark.parametrize(
    ("verdict", "outcome", "words"),
    [
        (judging.unlimited(fill(6144, 6600, False)), PASSED, "NVML shows 6600 MiB"),
        (judging.unlimited(fill(6144, 500, False)), FAILED, "NVML shows 500 MiB"),
        (judging.unlimited(GOOD), FAILED, "something else limits"),
        (judging.held(fill(3328, 3840)), PASSED, "refused at 3840 MiB"),
        (judging.held(fill(3328, 3839)), FAILED, "refused at 3839 MiB"),
        (judging.held(fill(3840, 4352)), PASSED, "refused at 4352 MiB"),
        (judging.held(fill(3840, 4353)), FAILED, "refused at 4353 MiB"),
        (judging.held(fill(6144, 4096, False)), FAILED, "never refused"),
        (judging.held(fill(5000, 4096)), FAILED, "took 5000 MiB"),
        (judging.held(fill(0, 4096)), FAILED, "the first request"),
        (judging.repeated(GOOD, GOOD), PASSED, "refused at 4090 MiB"),
        (judging.repeated(GOOD, fill(64, 4090)), FAILED, "only 64 MiB after freeing"),
        (judging.repeated(GOOD, fill(6144, 6600, False)), FAILED, "never refused"),
        (judging.reported({"a": SHARE, "b": SHARE}), PASSED, "a, b: 4096 MiB"),
        (judging.reported({"a": SHARE, "b": 2 * SHARE}), FAILED, "b reports 8192 MiB"),
        (judging.reported({}), FAILED, ""),
        (judging.reused(MIB, MIB, 1.9, SHARE), PASSED, "in 1.90 s"),
        (judging.reused(MIB, MIB, 2.1, SHARE), FAILED, "in 2.10 s"),
        (judging.reused(MIB, 0, 0.1, SHARE), FAILED, "took 0 MiB"),
        (judging.reused(MIB, MIB, 0.1, 2 * SHARE), FAILED, "then held 8192 MiB"),
        (judging.preallocated(fill(3008, 3600), 0.75), PASSED, "75% of the share is 3072 MiB"),
        (judging.preallocated(fill(6144, 60000, False), 0.75), FAILED, "took 6144 MiB"),
        (judging.preallocated(fill(3008, 500), 0.75), FAILED, ""),
        (judging.computed(True, True), PASSED, "right"),
        (judging.computed(True, False), FAILED, "after running out"),
        (judging.computed(False, True), FAILED, "before running out"),
        (judging.shared(200, {25: 69, 75: 131}), PASSED, "25 cores did 34%"),
        (judging.shared(200, {25: 100, 75: 100}), FAILED, "75 cores did 50%"),
        (judging.shared(200, {25: 20}), FAILED, "25 cores did 10%"),
        (judging.shared(0, {25: 0}), FAILED, "no work"),
        (judging.slowdown([100, 100, 101], [101, 101, 150]), PASSED, "+1.0%"),
        (judging.slowdown([100, 100, 101], [103] * 3), FAILED, "+3.0%"),
        (judging.slowdown([100, 100, 120], [100] * 3), SKIPPED, "too noisy"),
        (judging.slowdown([100, 100, 120], [150] * 3), FAILED, "+50.0%"),
    ],
)
def test_verdicts(verdict, outcome, words):
    assert verdict.outcome is outcome
    assert words in verdict.detail


def test_checks_together_pass_only_if_each_does_and_name_every_failure():
    chance = random.Random(0)
    for _ in range(100):
        verdicts = [Verdict(chance.choice([PASSED, PASSED, FAILED]), f"check {n}") for n in range(chance.randint(1, 4))]
        failures = [each.detail for each in verdicts if each.outcome is FAILED]
        joined = judging.together(*verdicts)
        assert joined == Verdict(FAILED, "; ".join(failures)) if failures else joined.outcome is PASSED


@pytest.mark.parametrize(
    ("processes", "words"),
    [({}, "lists no process"), ({900: 1}, "only pid 900, and not the child's pid 7"), ({7: None}, "not its memory")],
)
def test_a_child_that_nvml_does_not_measure_is_explained(processes, words):
    assert words in judging.why_unmeasured([7], processes)
    assert judging.why_unmeasured([7], {**processes, 7: 1}) == ""


def test_a_run_that_only_skipped_is_no_success():
    runs = ([PASSED, SKIPPED], [PASSED, FAILED], [SKIPPED])
    assert [judging.exit_status(outcomes) for outcomes in runs] == [0, 1, 2]

import pytest

from gpuslice.core.confinement import FormatError
from gpuslice.core.usage import CardUsage, PodUsage, ShareUsage, UsageReport

SHARE = ShareUsage(memory_bytes=1, peak_memory_bytes=2, cores=0)
ONE = UsageReport(cards={"GPU-a": CardUsage(memory_bytes=1)}, pods={"u": PodUsage(containers={"c": {"GPU-a": SHARE}})})
OTHER = UsageReport(cards={"GPU-b": CardUsage(cores=12.5)}, pods={"v": PodUsage(idle_seconds=0, observed_seconds=9)})


def test_zero_is_sent_and_unknown_is_left_out():
    assert b'{"memoryBytes":1,"peakMemoryBytes":2,"cores":0.0}' in ONE.encode()
    assert UsageReport.decode(ONE.encode()) == ONE


def test_a_later_release_may_add_keys():
    text = '{"new":1,"cards":{"GPU-b":{"cores":12.5,"watts":3}},"pods":{"v":{"idleSeconds":0,"observedSeconds":9}}}'
    assert UsageReport.decode(text) == OTHER


def test_reports_merge_and_are_filtered_by_key():
    whole = UsageReport.merged([ONE, OTHER])
    assert whole.only(cards={"GPU-a"}, pods={"u"}) == ONE
    assert whole.only(cards={"GPU-b"}, pods={"v"}) == OTHER
    assert UsageReport().pods == {}


@pytest.mark.parametrize(
    "text", ["<html>", "[]", '{"cards":{"a":{"cores":101}}}', '{"pods":{"u":{"idleSeconds":NaN}}}', "[" * 300]
)
def test_anything_else_is_a_format_error(text):
    with pytest.raises(FormatError, match="not a usage report"):
        UsageReport.decode(text)

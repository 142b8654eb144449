"""What `gpuslice verify` concludes about limits. tests/deviceplugin/enforcement runs it on a real kubelet."""

import json

import pytest

from gpuslice.cli.verify.judging import judge_pod
from gpuslice.core.quantity import MIB
from tests.cli.verify.test_verify import GOOD, ended

ALL = ("memory", "compute", "driver-limit")
MEMORY = {"totals": [1024 * MIB] * 2, "inside": 0, "past": 2, "counted": True, "pastByDriver": 2}
LIMITS = {"loaded": True, "memory": MEMORY, "gatesLaunches": True, "named": True}


def with_memory(**change):
    return LIMITS | {"memory": MEMORY | change}


@pytest.mark.parametrize(
    ("enforces", "limits", "outcome", "words"),
    [
        ((), None, "ok", "since the node enforces none"),
        (ALL, LIMITS, "ok", "the library refuses more; so does the driver"),
        (ALL, LIMITS, "ok", "how the card's time is divided"),
        (ALL, with_memory(pastByDriver=None), "ok", "too full to tell"),
        (("memory",), with_memory(pastByDriver=None), "ok", "since the node sets none"),
        (("compute",), LIMITS | {"memory": None, "named": False}, "ok", "that the plugin sees"),
        (ALL, None, "failed", "no limits folder"),
        (ALL, {"loaded": False}, "failed", "noexec"),
        (ALL, LIMITS | {"memory": None}, "failed", "no memory limit"),
        (ALL, with_memory(totals=[1024 * MIB, 4096 * MIB]), "failed", "as 1024 and 4096 MiB"),
        (ALL, with_memory(inside=2), "failed", "inside its share of 1024 MiB failed"),
        (ALL, with_memory(past=0), "failed", "the library did not refuse"),
        (ALL, with_memory(counted=False), "failed", "the library did not refuse"),
        (ALL, with_memory(pastByDriver=0), "failed", "the driver did not refuse"),
        (ALL, LIMITS | {"gatesLaunches": False}, "failed", "go round the library"),
        (ALL, LIMITS | {"named": False}, "failed", "hostPID"),
    ],
)
def test_a_node_passes_only_if_it_does_all_that_it_claims(enforces, limits, outcome, words):
    result = judge_pod(ended(json.dumps(GOOD | {"limits": limits})), enforces)
    assert (result.outcome, bool(result.fix)) == (outcome, outcome == "failed")
    assert words in " ".join((result.detail, result.fix, *result.not_checked))

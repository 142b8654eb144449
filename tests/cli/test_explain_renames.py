"""`explain`, for a pod that still waits when the install's names change."""

import pytest

from gpuslice.cli.explain.waiting import explain_waiting
from gpuslice.core import names
from gpuslice.core.names import Install
from tests.builders import CORES, COUNT, MEMORY, ledger_of, node
from tests.cluster import gpu_pod
from tests.webhook.reviews import admit, context_of

AGAIN = "Delete the pod and create it again"


def hami(**resources):
    return {"dialects": [{"base": "hami", **resources}]}


def explained(limits, before, after):
    stored, outcome = admit(gpu_pod("p", limits), context_of(**before))
    assert not outcome.problems
    stored["metadata"] |= {"uid": "uid-p", "creationTimestamp": "2026-01-01T00:00:00Z"}
    return explain_waiting({**stored, "status": {}}, Install(), ledger_of(node("n", 16384), **after), "")


@pytest.mark.parametrize(
    ("limits", "before", "after", "says"),
    [
        ({MEMORY: 1000}, {}, hami(memory="lab.example/vram"), "write lab.example/vram, in MiB"),
        ({MEMORY: 1000, COUNT: 1}, {}, hami(memory="lab.example/vram"), "write lab.example/vram, in MiB"),
        ({MEMORY: 1000, CORES: 10}, {}, hami(cores="lab.example/sm"), "write lab.example/sm"),
        ({MEMORY: 2048}, {}, {"dialects": ["aliyun"]}, "write aliyun.com/gpu-mem, in GiB, as 2"),
        ({"lab.example/a": 1000}, hami(memory="lab.example/a"), {}, f"serves lab.example/a now; ask with {MEMORY}"),
        ({COUNT: 1}, {"wholeGpuPods": "claim"}, {}, f"add {MEMORY} to share a card"),
        ({MEMORY: 1000}, {}, {"schedulerName": "shares"}, "If its manifest sets schedulerName: gpuslice, write shares"),
    ],
)
def test_the_fix_is_about_the_manifest_and_never_about_what_the_webhook_wrote(limits, before, after, says):
    explanation = explained(limits, before, after)

    assert "settings that have changed" in explanation.summary
    change, again = explanation.fixes
    assert says in change
    assert again.startswith(AGAIN)
    assert names.PREFIX not in change
    assert "remove" not in change


def test_a_pod_whose_scheduler_became_an_alias_is_judged_as_usual():
    explanation = explained({MEMORY: 1000}, {}, {"schedulerName": "shares", "schedulerAliases": ["gpuslice"]})

    assert explanation.summary == "waits although a card has room for it"


def test_a_request_that_no_longer_fits_is_not_taken_for_a_rename():
    assert "even if it were empty" in explained({MEMORY: 16000}, {}, {"headroomMiB": 1000}).summary

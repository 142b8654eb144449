"""A request for whole cards draws a warning only where it may be a share with its memory forgotten."""

import pytest

from tests.builders import CORES, COUNT, MEMORY
from tests.cluster import container, gpu_pod
from tests.webhook.objects import deployment
from tests.webhook.reviews import ALL_DIALECTS, admit, context_of, warnings


@pytest.mark.parametrize("limits", [{COUNT: 1}, {COUNT: 2}, {"volcano.sh/vgpu-number": 1}])
def test_a_count_alone_needs_no_warning_under_claim(limits):
    context = context_of(wholeGpuPods="claim", dialects=ALL_DIALECTS)

    assert admit(gpu_pod("p", limits), context)[0]["spec"]["schedulerName"] == "gpuslice"
    assert warnings(gpu_pod("p", limits), context) == warnings(deployment(limits), context) == ""


def test_nor_does_a_whole_card_beside_another_containers_share():
    assert warnings(gpu_pod("p", containers=[container("whole", {COUNT: 1}), container("part", 1000)])) == ""


@pytest.mark.parametrize(("beside", "state"), [({CORES: 30}, "not set"), ({MEMORY: 0}, "0")])
def test_half_a_share_still_draws_one(beside, state):
    said = warnings(gpu_pod("p", {COUNT: 1, **beside}), context_of(wholeGpuPods="claim"))

    assert f"[{MEMORY}]: {state}, so this container claims a whole card's memory" in said


def test_a_priority_is_not_ignored_in_silence():
    said = warnings(gpu_pod("p", {COUNT: 1, "nvidia.com/priority": 0}), context_of(wholeGpuPods="claim"))

    assert said.count("gpuslice:") == 1
    assert "[nvidia.com/priority]: 0 has no effect" in said

"""GPU pods that name another scheduler."""

import pytest

from tests.builders import COUNT, MEMORY, node
from tests.cluster import gpu_pod
from tests.webhook.reviews import context_of, denial, warnings

ALIYUN = "aliyun.com/gpu-mem"


def test_a_jupyterhub_pod_is_told_what_to_set_in_its_chart_and_not_to_be_ignored():
    said = denial(gpu_pod("p", 1000, schedulerName="hub-user-scheduler"), context_of(schedulerName="shares"))

    assert "scheduler_name: shares in the GPU profile's kubespawner_override" in said
    assert "ignoredSchedulers" not in said


@pytest.mark.parametrize(
    ("limits", "settings", "warned"),
    [
        ({MEMORY: 1000}, {}, True),
        ({MEMORY: 1000, COUNT: 1}, {}, True),
        ({MEMORY: "0.5"}, {}, True),
        ({}, {}, False),
        ({COUNT: 0}, {}, False),
        ({COUNT: 1}, {}, False),
        ({COUNT: 1}, {"wholeGpuPods": "claim"}, False),
        ({ALIYUN: 4, MEMORY: 0}, {"dialects": ["hami", "aliyun"]}, False),
        ({ALIYUN: 4}, {"dialects": ["aliyun"], "devicePlugin": "aliyun"}, True),
    ],
)
def test_a_request_under_an_ignored_scheduler_is_warned_of_unless_another_system_offers_it(limits, settings, warned):
    theirs = node("theirs", allocatable={COUNT: "2", ALIYUN: "16"})
    context = context_of(theirs, ignoredSchedulers=["batch"], **settings)

    assert ("gets no card" in warnings(gpu_pod("p", limits, schedulerName="batch"), context)) == warned

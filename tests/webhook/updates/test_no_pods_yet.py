"""A preview of a workload that asks for no pod says so."""

import pytest

from tests.webhook.objects import deployment, manifest
from tests.webhook.reviews import warnings

REMARK = "it asks for no pod yet, so this holds for its first"
TEMPLATE = deployment(1000)["spec"]["template"]


def ray_cluster(replicas, mib=1000, **spec):
    group = {"replicas": replicas, "template": deployment(mib)["spec"]["template"]}
    return manifest("ray.io/v1", "RayCluster", {"workerGroupSpecs": [group], **spec})


@pytest.mark.parametrize(
    ("obj", "old"),
    [
        (deployment(1000, replicas=0), None),
        (manifest("batch/v1", "Job", {"parallelism": 0, "template": TEMPLATE}), None),
        (ray_cluster(0), None),
        (ray_cluster(1, suspend=True), None),
        (ray_cluster(0), ray_cluster(0, 2000)),
    ],
)
def test_the_place_is_said_to_be_for_a_first_pod(obj, old):
    said = warnings(obj, old=old, dry_run=True)

    assert "would run on node n1" in said
    assert REMARK in said


@pytest.mark.parametrize("obj", [deployment(1000), ray_cluster(1)])
def test_a_workload_with_pods_gets_no_such_remark(obj):
    assert REMARK not in warnings(obj, dry_run=True)

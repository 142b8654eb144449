"""The pods that the page on notebooks gives."""

import pytest
import yaml

from gpuslice.core import names
from gpuslice.core.quantity import parse_quantity
from gpuslice.kube.errors import Refused
from tests.builders import node
from tests.cluster import container, gpu_pod
from tests.docs.pages import DOCS, NODES, blocks
from tests.webhook.reviews import admit, context_of, warnings

HUB, NOTEBOOK, VALUES, FORM = map(yaml.safe_load, blocks(DOCS / "tasks" / "notebooks.md", "yaml"))
WITHOUT_GPU, WITH_GPU = (profile["kubespawner_override"] for profile in HUB["singleuser"]["profileList"])


def spawned(name, scheduler_name="hub-user-scheduler", extra_resource_limits=None, tolerations=(), environment=None):
    """The fields of the pod that KubeSpawner makes from these options, under the chart's defaults."""
    env = [{"name": key, "value": value} for key, value in (environment or {}).items()]
    containers = [container("notebook", extra_resource_limits, env=env)]
    return gpu_pod(name, containers=containers, schedulerName=scheduler_name, tolerations=list(tolerations))


def test_a_hubs_gpu_profile_tolerates_a_tainted_pool():
    taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
    context = context_of(node("n", 16384, spec={"taints": [taint]}))

    assert warnings(spawned("p", **WITH_GPU), context) == ""
    assert "tolerations" in warnings(spawned("p", **{**WITH_GPU, "tolerations": ()}), context)


def test_it_gets_its_share_and_is_denied_without_its_scheduler_name(use_cluster):
    cluster = use_cluster(nodes=NODES)

    for name, profile in (("plain", WITHOUT_GPU), ("shared", WITH_GPU)):
        assert cluster.kubectl("create", "-f-", stdin=spawned(name, **profile)).stderr == ""

    assert [grant.memory_mib for grant in cluster.wait_placed("shared").held(cluster.pod("shared")["spec"])] == [4096]
    assert cluster.pod("plain")["spec"]["schedulerName"] == "hub-user-scheduler"
    with pytest.raises(Refused, match=f"scheduler_name: {WITH_GPU['scheduler_name']}"):
        cluster.create(spawned("forgot", **{key: value for key, value in WITH_GPU.items() if key != "scheduler_name"}))


def test_the_notebook_draws_no_warning():
    assert warnings(NOTEBOOK) == ""


def test_a_number_in_kubeflows_form_is_that_many_gib():
    (vendor,) = FORM["spawnerFormDefaults"]["gpus"]["value"]["vendors"]

    stored, outcome = admit(gpu_pod("p", {vendor["limitsKey"]: 4}), context_of(**VALUES["settings"]))

    assert not outcome.problems + outcome.warnings
    assert parse_quantity(stored["spec"]["containers"][0]["resources"]["limits"][names.TOTAL_MEMORY]) == 4 * 2**30

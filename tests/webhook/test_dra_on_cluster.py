"""Beside NVIDIA's DeviceClass, on a cluster where a class may answer for an extended resource, as from 1.36."""

from contextlib import suppress

import pytest

from gpuslice.core import names
from gpuslice.kube.errors import Refused
from gpuslice.kube.paths import object_path, pod_path
from tests.builders import COUNT, MEMORY
from tests.cli.support import changing, gpu_node, hooks_path, run_json
from tests.cluster import gpu_pod, wait_for
from tests.webhook.objects import device_class, manifest

API = "resource.k8s.io/v1"
NVIDIA, NICS, NIC = "gpu.nvidia.com", "nic.example.com", "example.com/nic"
USUAL = {COUNT: 1, MEMORY: 1024}
ROUTED = {MEMORY: 1024, names.SLOT: 1, names.TOTAL_MEMORY: "1Gi"}
CLAIMS = {"resourceClaims": [{"name": "nic", "resourceClaimTemplateName": "nic"}]}


@pytest.fixture(scope="module")
def dra_cluster(binaries, open_cluster):
    """Only gpu-2 has NICs, and its card is the worse fit."""
    if binaries.minor < 34:
        pytest.skip("a DeviceClass answers for no resource before Kubernetes 1.34")
    nodes, gates = ["gpu-1=1x16384", "gpu-2=1x32768"], {"DRAExtendedResource": True}
    with open_cluster({"schedulerAliases": ["old"]}, nodes, feature_gates=gates) as cluster:
        devices = [{"name": f"nic-{number}"} for number in range(8)]
        pool = {"name": "gpu-2", "generation": 1, "resourceSliceCount": 1}
        request = {"name": "nic", "exactly": {"deviceClassName": NICS}}
        for kind, spec in {
            "ResourceSlice": {"driver": NICS, "nodeName": "gpu-2", "pool": pool, "devices": devices},
            "ResourceClaimTemplate": {"spec": {"devices": {"requests": [request]}}},
        }.items():
            cluster.create(manifest(API, kind, spec, "nic"))
        cluster.create(device_class(NICS, NIC))
        yield cluster


@pytest.fixture
def changes(dra_cluster):
    with changing(dra_cluster) as changes:
        wait_for(lambda: not denial(dra_cluster, gpu_pod("probe", USUAL, **CLAIMS)), "NVIDIA's class to be forgotten")
        yield changes


def denial(cluster, pod):
    try:
        cluster.create(pod, dry_run=True)
    except Refused as refusal:
        return str(refusal)
    return ""


def add_nvidias_class(changes):
    changes.create(device_class(NVIDIA, COUNT))
    wait_for(lambda: NVIDIA in denial(changes.cluster, gpu_pod("probe", USUAL, **CLAIMS)), "the class to be seen")


def assert_has_its_nic(cluster, name):
    cluster.wait_placed(name)
    pod = cluster.pod(name)
    status = pod["status"].get("extendedResourceClaimStatus") or pod["status"]["resourceClaimStatuses"][0]
    claim = cluster.api.get(object_path(API, "resourceclaims", status["resourceClaimName"], "default"))["status"]
    assert pod["spec"]["nodeName"] == claim["allocation"]["devices"]["results"][0]["pool"] == "gpu-2"
    assert [user["uid"] for user in claim["reservedFor"]] == [pod["metadata"]["uid"]]


def create_past_the_webhook(changes, pods):
    """As pods that were admitted before an upgrade."""

    def match_nothing(configuration):
        for hook in configuration["webhooks"]:
            hook["objectSelector"] = {"matchLabels": {"no": "pod"}}

    for kind in ("mutating", "validating"):
        changes.edit(hooks_path(kind), match_nothing)
    cluster = changes.cluster

    def is_unseen():
        with suppress(Refused):
            return cluster.create(gpu_pod("probe", 1), dry_run=True)["spec"]["schedulerName"] == "default-scheduler"

    wait_for(is_unseen, "the hooks to let pods pass")
    cluster.create_all(pods)


def test_our_pods_are_placed_and_claims_are_allocated(changes):
    cluster = changes.cluster
    cluster.create(gpu_pod("earlier", USUAL, nodeSelector={"ready": "yes"}))
    cluster.wait_unschedulable("earlier")
    add_nvidias_class(changes)
    changes.add_nodes(gpu_node("gpu-3", labels={"ready": "yes"}))
    with_claims = [
        gpu_pod("claims", 1024, **CLAIMS),
        gpu_pod("claims-by-alias", 1024, schedulerName="old", **CLAIMS),
        gpu_pod("claims-and-no-gpu", schedulerName="old", **CLAIMS),
        gpu_pod("resource-and-no-gpu", {NIC: 1}, schedulerName="old"),
    ]
    cluster.create_all([gpu_pod("usual", USUAL), gpu_pod("by-alias", USUAL, schedulerName="old"), *with_claims])

    for name in ("earlier", "usual", "by-alias", "claims", "claims-by-alias"):
        assert cluster.wait_placed(name) is not None
    for pod in with_claims:
        assert_has_its_nic(cluster, pod["metadata"]["name"])
    cluster.assert_not_overbooked()


def test_a_preview_counts_a_classs_resource_only_where_a_device_plugin_offers_it_too(changes):
    cluster = changes.cluster
    changes.add_nodes(gpu_node("plugin", capacity={NIC: "1"}))
    pod = gpu_pod("first", {MEMORY: 1024, NIC: 1})
    wait_for(lambda: not denial(cluster, pod), "the node to be seen")
    assert "would run on node plugin" in cluster.kubectl("create", "--dry-run=server", "-f-", stdin=pod).stderr
    cluster.create(pod)
    assert cluster.wait_placed("first").node == "plugin"

    pod["metadata"]["name"] = "second"
    assert f"would wait: needs 1 of {NIC}" in cluster.kubectl("create", "--dry-run=server", "-f-", stdin=pod).stderr
    cluster.create(pod)
    cluster.wait_unschedulable("second", saying=f"Insufficient {NIC}")


def test_claims_beside_the_classs_resource_are_told_what_to_change(changes):
    cluster = changes.cluster
    cluster.create(gpu_pod("earlier", USUAL, schedulingGates=[{"name": "later"}], **CLAIMS))
    add_nvidias_class(changes)
    assert f"remove it and ask with {MEMORY}" in denial(cluster, gpu_pod("both", USUAL, **CLAIMS))
    assert f"DeviceClass {NICS}" in denial(cluster, gpu_pod("other", {**USUAL, NIC: 1}))

    cluster.api.patch(pod_path("default", "earlier"), {"spec": {"schedulingGates": None}})
    cluster.wait_unschedulable("earlier")
    (fix,) = run_json(cluster.kubeconfig, "explain", "earlier")["fixes"]
    assert f"limits[{COUNT}]: DeviceClass {NVIDIA}" in fix
    (found,) = run_json(cluster.kubeconfig, "doctor")["findings"]
    assert (found["code"], found["severity"]) == ("device-class", "warning")
    assert f"DeviceClass {NVIDIA} answers for {COUNT}" in found["problem"]


@pytest.mark.parametrize("limits", [ROUTED, {}], ids=["gpu", "no-gpu"])
def test_a_pod_in_a_profile_without_dra_is_never_bound_without_its_device(changes, limits):
    cluster = changes.cluster
    pods = [
        gpu_pod("claims", limits, schedulerName="gpuslice", **CLAIMS),
        gpu_pod("resource", {**limits, NIC: 1}, schedulerName="old"),
    ]
    create_past_the_webhook(changes, pods)
    cluster.wait_unschedulable("claims", saying="create the pod again with schedulerName gpuslice-dra")
    cluster.wait_unschedulable("resource", saying=f"no device plugin that offers {NIC}")
    assert "needs DRA devices" in run_json(cluster.kubeconfig, "explain", "claims")["summary"]
    assert f"DeviceClass {NICS}" in str(run_json(cluster.kubeconfig, "explain", "resource")["details"])

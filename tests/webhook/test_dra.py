"""Which profile a pod gets, and what it is told about DeviceClasses."""

import re

import pytest

from allocator.scheduling.other_devices import nodes_lacking_devices
from gpuslice.core.dra import classes_by_resource
from tests.builders import COUNT, MEMORY, ledger_of, node
from tests.cluster import gpu_pod
from tests.webhook.objects import deployment, device_class
from tests.webhook.reviews import admit, context_of, denial, review_of, warnings
from webhook.admission import mutate, validate

NIC = "example.com/nic"
SHARE = {MEMORY: 1024}
CLAIMS = {"resourceClaims": [{"name": "nic", "resourceClaimName": "nic"}]}


def with_nics(name):
    plain = node(name, 16384)
    plain["status"]["allocatable"][NIC] = "2"
    return plain


def beside_classes(*nodes, **settings):
    context = context_of(*nodes, schedulerAliases=["old"], **settings)
    for name, resource in (("gpu.nvidia.com", COUNT), ("nics", NIC)):
        context.cluster.observe_device_class(device_class(name, resource, uid=name))
    return context


@pytest.mark.parametrize(
    ("limits", "spec", "scheduler"),
    [
        ({**SHARE, COUNT: 1}, {}, "gpuslice"),
        ({**SHARE, COUNT: 1}, {"schedulerName": "old"}, "old"),
        (SHARE, {"resourceClaims": []}, "gpuslice"),
        (SHARE, CLAIMS, "gpuslice-dra"),
        (SHARE, {**CLAIMS, "schedulerName": "gpuslice"}, "gpuslice-dra"),
        (SHARE, {**CLAIMS, "schedulerName": "old"}, "gpuslice-dra"),
        (SHARE, {"schedulerName": "gpuslice-dra"}, "gpuslice-dra"),
        ({**SHARE, NIC: 0}, CLAIMS, "gpuslice-dra"),
        ({}, CLAIMS, None),
        ({}, {**CLAIMS, "schedulerName": "theirs"}, "theirs"),
        ({}, {**CLAIMS, "schedulerName": "old"}, "gpuslice-dra"),
        ({NIC: 1}, {"schedulerName": "old"}, "gpuslice-dra"),
        ({"example.com/fpga": 1}, {"schedulerName": "old"}, "old"),
    ],
)
def test_only_pods_that_need_dra_get_its_profile_and_a_second_pass_changes_nothing(limits, spec, scheduler):
    context = beside_classes()
    stored, outcome = admit(gpu_pod("p", limits, **spec), context)
    assert (stored["spec"].get("schedulerName"), outcome.problems) == (scheduler, [])
    replaced = spec.get("schedulerName") not in (None, scheduler)
    assert [warning.path for warning in outcome.warnings] == ["spec.schedulerName"] * replaced
    assert mutate(review_of(stored), context).patch == []


def test_claims_that_a_later_webhook_adds_move_the_pod_or_stop_it():
    context = context_of()
    routed, _ = admit(gpu_pod("p", SHARE), context)
    routed["spec"].update(CLAIMS)
    assert "resourceClaims" in validate(review_of(routed), context).denial()
    assert admit(routed, context)[0]["spec"]["schedulerName"] == "gpuslice-dra"


@pytest.mark.parametrize(
    ("name", "spec", "advice"),
    [
        (COUNT, CLAIMS, f"DeviceClass gpu.nvidia.com .* beside resourceClaims .* ask with {MEMORY}"),
        (COUNT, {"schedulerName": "gpuslice-dra"}, "DeviceClass gpu.nvidia.com .* remove schedulerName"),
        (NIC, {}, "DeviceClass nics .* ask for that class in resourceClaims"),
        (NIC, CLAIMS, "DeviceClass nics .* ask for that class in resourceClaims"),
        ("deviceclass.resource.kubernetes.io/nics", {}, "DeviceClass nics .* ask for that class"),
    ],
)
def test_a_pod_that_a_device_class_would_strand_is_told_what_to_change(name, spec, advice):
    limits, context = {**SHARE, name: 1}, beside_classes()
    for obj, path in ((gpu_pod("p", limits, **spec), "spec"), (deployment(limits, **spec), "spec.template.spec")):
        said = denial(obj, context)
        assert said.startswith(f"{path}.containers[0].resources.limits[{name}]: ")
        assert re.search(advice, said)
    for uid in ("gpu.nvidia.com", "nics"):
        context.cluster.forget_device_class(uid)
    assert warnings(gpu_pod("p", limits, **spec), context) == ""


def test_a_count_that_another_systems_plugin_needs_is_not_advised_away():
    said = denial(gpu_pod("p", SHARE, **CLAIMS), beside_classes(devicePlugin="hami"))
    assert "remove resourceClaims, or have an operator remove extendedResourceName" in said


def test_a_classs_resource_that_a_device_plugin_also_offers_is_served_only_there():
    nodes = [with_nics("plugin"), node("bare", 16384)]
    stored, outcome = admit(gpu_pod("p", {**SHARE, NIC: 1}), beside_classes(*nodes))
    assert not outcome.problems
    assert set(nodes_lacking_devices(stored["spec"], ["plugin", "bare", "new"], ledger_of(*nodes))) == {"bare", "new"}


def test_a_whole_card_that_a_dra_driver_serves_draws_no_warning():
    assert "no node" in warnings(gpu_pod("p", {COUNT: 1}))
    assert warnings(gpu_pod("p", {COUNT: 1}), beside_classes()) == ""


def test_of_two_classes_the_newer_answers():
    classes = [device_class(name, NIC, creationTimestamp=f"{year}-01-01T00:00:00Z") for name, year in ("a2", "b1")]
    assert classes_by_resource(classes)[NIC] == "a"

import pytest

from gpuslice.core.allocation import Grant
from gpuslice.core.inventory import Card, Inventory, SkippedCard
from gpuslice.core.settings.install import SettingsError, settings_from
from gpuslice.deviceplugin.allocate.verify import Refusal, check_room, recorded_grants
from gpuslice.deviceplugin.delivery.container_edits import edits_for, gives
from tests.deviceplugin.builders import pod

INVENTORY = Inventory(
    (Card("GPU-a", 0, "T4", 1000), Card("GPU-b", 1, "T4", 1000, healthy=False, reason="Xid 79")),
    (SkippedCard("GPU-c", 2, "A100", "MIG is enabled"),),
)
GRANTS = (Grant("GPU-a", 100), Grant("GPU-b", 200))
WAYS = ("envvar", "volume-mounts", "cdi")


def edits(way, **more):
    return edits_for(GRANTS, settings_from({"plugin": {"passCardsBy": way, **more}}).plugin)


@pytest.mark.parametrize(
    ("containers", "reason"),
    [
        ({"main": [("GPU-a", 401)]}, "takes 401 MiB, and other pods hold 600 of 1000 MiB"),
        ({"one": [("GPU-a", 200)], "two": [("GPU-a", 201)]}, "takes 401 MiB"),
        ({"sidecar": [("GPU-a", 200)], "init": [("GPU-a", 201)], "main": []}, "takes 401 MiB"),
        ({"main": [("GPU-a", 1, 41)]}, "41% of the cores, and others 60%"),
        ({"main": [("GPU-a", 1), ("GPU-b", 1)]}, r"GPU-b is unhealthy \(Xid 79\)"),
        ({"main": [("GPU-c", 1)]}, r"not on offer here \(MIG is enabled\)"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(containers, reason):
    with pytest.raises(Refusal, match=reason):
        check_room(pod("new", containers), [pod("tenant", {"main": [("GPU-a", 600, 60)]})], INVENTORY)


def test_a_terminating_pod_holds_its_share_and_a_finished_one_does_not():
    whole = {"main": [("GPU-a", 1000, 100)]}
    new = pod("new", {"init": [("GPU-a", 1000)], **whole})
    check_room(new, [new, pod("done", whole, status={"phase": "Succeeded"})], INVENTORY)
    with pytest.raises(Refusal, match="overbook"):
        check_room(new, [pod("leaving", whole, deletionTimestamp="2026-01-01T00:00:00Z")], INVENTORY)


def test_a_record_may_not_name_one_card_twice_for_a_container():
    with pytest.raises(Refusal, match="one card twice"):
        recorded_grants(pod("a", {"main": [("GPU-a", 1), ("GPU-a", 1)]}), "main")


def test_cdi_devices_go_in_the_field_and_in_the_annotation():
    reply = edits("cdi", cdiKind="example.com/card")
    assert [device.name for device in reply.cdi_devices] == ["example.com/card=GPU-a", "example.com/card=GPU-b"]
    assert dict(reply.annotations) == {"cdi.k8s.io/gpuslice": "example.com/card=GPU-a,example.com/card=GPU-b"}


@pytest.mark.parametrize("way", WAYS)
def test_a_reply_matches_only_the_grants_that_it_was_made_from(way):
    assert gives(edits(way), GRANTS)
    for other in (GRANTS[:1], GRANTS[::-1], (GRANTS[0], Grant("GPU-c", 200)), (GRANTS[0], Grant("GPU-b", 201))):
        assert not gives(edits(way), other)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"cdiKind": "gpu"}, "plugin.cdiKind: 'gpu' is not a CDI kind; write vendor/class"),
        ({"probeSeconds": 0}, "plugin.probeSeconds"),
        ({"overuse": {"graceSeconds": float("nan")}}, "plugin.overuse.graceSeconds"),
        ({"overuse": {"evicts": True}}, "plugin.overuse.evicts: unknown key; did you mean evict"),
    ],
)
def test_a_wrong_setting_is_named(written, message):
    with pytest.raises(SettingsError, match=message):
        settings_from({"plugin": written})


def test_a_mig_instance_goes_to_one_pod_and_beside_no_other_card():
    inventory = Inventory((*INVENTORY.cards, Card("MIG-a", 100, "A100 MIG", 1000, parent="GPU-c")))
    part = {"main": [("MIG-a", 100)]}
    check_room(pod("new", {**part, "other": [("GPU-a", 1)]}), [], inventory)
    with pytest.raises(Refusal, match="another pod holds MIG instance MIG-a"):
        check_room(pod("new", part), [pod("tenant", part)], inventory)
    with pytest.raises(Refusal, match="MIG instance MIG-a and another card"):
        check_room(pod("new", {"main": [("GPU-a", 1), ("MIG-a", 1000)]}), [], inventory)

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.core.idle_policy import idle_policy, parse_duration
from gpuslice.core.settings.install import settings_from
from gpuslice.deviceplugin.pods import Pod
from gpuslice.deviceplugin.usage.idle import Step, first_look, next_step, telling, terms_for, warning
from tests.deviceplugin.builders import pod

POD = pod("lab", {"main": [("GPU-a", 4096, 30)]})
HOLDS = "the pod holds 4096 MiB and 30 cores of card GPU-a, and has not computed for"


def story(asked=lambda minute: None, minutes=600, tenant=POD, controlled=None, **idle):
    """What happens to a pod that stays idle, by the minute."""
    install = settings_from({"plugin": {"idle": idle}})
    settings, told, happened = install.plugin.idle, None, {}
    for minute in range(round(first_look(settings) / 60), minutes):
        labels = {names.EVICT_IDLE_AFTER: asked(minute), names.EVICT_IDLE_CONTROLLED: controlled}
        namespace = {"metadata": {"labels": {name: value for name, value in labels.items() if value is not None}}}
        terms = terms_for(tenant, idle_policy(namespace, install))
        step = next_step(60 * minute, terms, told, settings)
        if step is Step.EVICT:
            return happened | {minute: "evicted"}
        if step is Step.TELL:
            told = telling(60 * minute, terms, settings)
            happened[minute] = warning(tenant, told)
    return happened


@pytest.mark.parametrize("evict", [False, True])
def test_unless_its_namespace_asks_a_pod_is_told_after_an_hour_and_then_ever_more_seldom(evict):
    assert story(evict=evict) == {60 * h: f"{HOLDS} {h}h; to free the share, delete it" for h in (1, 2, 4, 8)}


def test_a_pod_is_told_when_it_will_be_evicted_and_warned_again_just_before():
    happened = story(lambda minute: "3h", evict=True)
    assert [*happened] == [60, 120, 170, 180] and happened[180] == "evicted"
    assert happened[60].endswith("Unless it computes, it is evicted in 2h, as namespace default asks")
    assert "for 2h50m;" in happened[170] and "evicted in 10m," in happened[170]


@pytest.mark.parametrize(("asked", "minutes"), [("30m", [20, 30]), ("1s", [10, 20])])
def test_a_namespace_may_be_stricter_than_the_setting(asked, minutes):
    assert [*story(lambda minute: asked, evict=True)] == minutes


def test_a_namespace_that_opts_in_late_and_out_again():
    assert [*story(lambda minute: "1h" if minute >= 100 else None, evict=True)] == [60, 100, 110]
    happened = story(lambda minute: "1h" if minute < 55 else None, minutes=100, evict=True)
    assert [*happened] == [50, 55] and "evicted" not in happened[55]


@pytest.mark.parametrize(
    ("asked", "evict", "controller", "why"),
    [
        ("true", True, "", "evict-idle-after is 'true', which is no length of time; write one such as 90m"),
        ("", True, "", "which is no length of time"),
        ("0h", True, "", "which is no length of time"),
        ("1h", False, "", "takes effect only with the setting plugin.idle.evict"),
        ("1h", True, "StatefulSet lab", "its StatefulSet lab may replace it, and namespace default lacks the label"),
    ],
)
def test_a_pod_that_is_spared_is_told_why(asked, evict, controller, why):
    happened = story(lambda minute: asked, tenant=replace(POD, controller=controller), evict=evict)
    assert [*happened] == [60, 120, 240, 480]
    assert why in happened[60].partition("It is not evicted: ")[2]


@pytest.mark.parametrize(
    ("asked", "controlled", "last"),
    [
        ("1h", "true", "evicted"),
        ("1h", "false", "lacks the label gpuslice.io/evict-idle-controlled=true"),
        ("1h", "yes", "is 'yes'; write true or false"),
        (None, "true", "has no effect alone; add gpuslice.io/evict-idle-after, or remove it"),
    ],
)
def test_a_pod_with_a_controller_is_evicted_only_under_a_second_label(asked, controlled, last):
    tenant = replace(POD, controller="StatefulSet lab")
    *_, found = story(lambda minute: asked, tenant=tenant, controlled=controlled, evict=True).values()
    assert found.endswith(last)


def test_the_label_does_nothing_under_another_systems_plugin():
    namespace = {"metadata": {"labels": {names.EVICT_IDLE_AFTER: "1h"}}}
    assert "own device plugin" in idle_policy(namespace, settings_from({"devicePlugin": "hami"})).problem


def test_only_a_controlling_owner_counts():
    owner = {"kind": "Job", "name": "train"}
    assert pod("p", ownerReferences=[owner]).controller == ""
    assert pod("p", ownerReferences=[{**owner, "controller": True}]).controller == "Job train"
    replica_set = [{**owner, "controller": True, "kind": "ReplicaSet", "name": "web-7d7b"}]
    assert pod("p", ownerReferences=replica_set).controller == "ReplicaSet web-7d7b"
    assert pod("p", ownerReferences=replica_set, labels={"pod-template-hash": "7d7b"}).controller == "Deployment web"


@given(st.lists(st.sampled_from([None, "1s", "45m", "2h", "soon"]), min_size=30, max_size=30))
def test_however_the_label_changes_an_eviction_is_asked_for_and_comes_a_grace_period_after_a_warning(labels):
    happened = story(lambda minute: labels[minute // 7], minutes=210, evict=True)
    if "evicted" in happened.values():
        *_, warned, evicted = happened
        assert "it is evicted in 10m" in happened[warned] and evicted - warned == 10
        assert 60 * evicted >= parse_duration(labels[evicted // 7])


@pytest.mark.parametrize(
    ("text", "seconds"), [("1d2h3m4s", 93784), ("90m", 5400), ("60", None), ("1.5h", None), ("9" * 20 + "h", None)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("idle", "saying"), [({"enabled": False, "evict": True}, "needs plugin.idle.enabled"), ({"seconds": 0}, "seconds")]
)
def test_settings_that_would_mislead_are_refused(idle, saying):
    with pytest.raises(GpusliceError, match=saying):
        settings_from({"plugin": {"idle": idle}})


@pytest.mark.parametrize(
    ("metadata", "gangs_from", "spared"),
    [
        ({"annotations": {names.GANG: "train", names.GANG_SIZE: "2"}}, [], True),
        ({"annotations": {names.GANG: "train", names.GANG_SIZE: "1"}}, [], False),
        ({"labels": {"scheduling.x-k8s.io/pod-group": "train"}}, [], True),
        ({"labels": {"jobset.sigs.k8s.io/jobset-name": "train"}}, ["JobSet"], True),
        ({"labels": {"jobset.sigs.k8s.io/jobset-name": "train"}}, [], False),
    ],
)
def test_a_member_of_a_gang_is_told_and_never_evicted(metadata, gangs_from, spared):
    member = {"metadata": {"uid": "u", "namespace": "default", "name": "lab", **metadata}}
    gang = Pod.read(member, settings_from({"gangsFrom": gangs_from})).gang
    happened = story(lambda minute: "1h", tenant=replace(POD, gang=gang), evict=True)
    assert (happened[60] == "evicted") != spared
    assert ("It is not evicted: it belongs to gang 'train'" in happened[60]) == spared

"""The reclaimer against a real API server. Its clock and the measurements are the test's."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpuslice.core import names
from gpuslice.core.settings.install import settings_from
from gpuslice.deviceplugin.pods import Pod
from gpuslice.deviceplugin.usage import reclaimer
from gpuslice.deviceplugin.usage.history import Idle
from gpuslice.kube.paths import pod_path
from gpuslice.sandbox.api import Api
from tests.cluster import gpu_pod, wait_for

NAMESPACE = "/api/v1/namespaces/default"
HOUR = 3600


class Scene:
    def __init__(self, cluster):
        self.cluster, self.now = cluster, 0
        cluster.create(gpu_pod("lab", 1000, labels={"app": "lab"}))
        self.pod = Pod.read(cluster.wait_running("lab"))
        self.act_as(cluster.api)

    def act_as(self, api, **idle):
        settings = settings_from({"plugin": {"idle": idle or {"evict": True}}})
        self.reclaimer = reclaimer.Reclaimer(api.kube, settings)

    def ask(self, value, by="labels"):
        self.cluster.api.patch(NAMESPACE, {"metadata": {by: {names.EVICT_IDLE_AFTER: value}}})

    def at(self, now, since=0, delay=0):
        """Returns the pod's new Events, by reason."""
        before = self.cluster.events("lab")
        self.now = now
        self.reclaimer.notice([Idle(self.pod, since, now - since)])
        self.now += delay
        self.cluster.plane.background.call(self.reclaimer.review())
        new = (event for event in self.cluster.events("lab") if event not in before)
        return {event["reason"]: event["message"] for event in new if event["reason"].startswith("GpuIdle")}

    def is_evicted(self):
        found = self.cluster.api.find(pod_path("default", "lab"))
        return not found or "deletionTimestamp" in found["metadata"]


@pytest.fixture
def scene(cluster, monkeypatch):
    scene = Scene(cluster)
    monkeypatch.setattr(reclaimer, "time", SimpleNamespace(monotonic=lambda: scene.now))
    yield scene
    scene.ask(None)
    scene.ask(None, by="annotations")


def test_eviction_needs_a_warning_unbroken_idleness_fresh_measurements_and_the_label_at_that_moment(scene):
    assert "holds 1000 MiB of card" in scene.at(5 * HOUR)["GpuIdle"]
    scene.ask("1h")
    assert "evicted in 10m" in scene.at(6 * HOUR)["GpuIdle"]
    # It worked in between.
    assert "evicted in 10m" in scene.at(8 * HOUR, since=7 * HOUR)["GpuIdle"]
    assert scene.at(8 * HOUR + 599, since=7 * HOUR) == {}
    assert scene.at(8 * HOUR + 600, since=7 * HOUR, delay=30) == {}
    scene.ask("soon")
    assert "no length of time" in scene.at(8 * HOUR + 640, since=7 * HOUR)["GpuIdle"]
    scene.ask(None)
    scene.ask("1h", by="annotations")
    assert [*scene.at(9 * HOUR, since=7 * HOUR)] == ["GpuIdle"]
    assert not scene.is_evicted()
    assert [*scene.at(10 * HOUR, since=7 * HOUR)] == ["GpuIdleEviction"]
    assert scene.is_evicted()


def test_a_disruption_budget_is_respected_and_a_namesake_is_spared(scene):
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "lab"}}}
    scene.cluster.api.create(budgets, {"metadata": {"name": "lab"}, "spec": spec})
    try:
        wait_for(lambda: scene.cluster.api.get(f"{budgets}/lab")["status"].get("observedGeneration"), "its status")
        scene.ask("1h")
        scene.at(HOUR)
        assert "disruption budget" in scene.at(2 * HOUR)["GpuIdleEvictionRefused"]
        assert scene.at(3 * HOUR) == {}
    finally:
        scene.cluster.api.delete(f"{budgets}/lab")
    scene.pod = replace(scene.pod, uid="an-earlier-pod")
    assert [[*scene.at(hours * HOUR)] for hours in (4, 5)] == [["GpuIdle"], []]
    assert not scene.is_evicted()


def test_the_charts_default_role_reads_the_label_and_a_lesser_one_evicts_nothing(scene, caplog):
    plane, install = scene.cluster.plane, scene.cluster.sandbox.install
    plugin, nobody = (
        Api(plane.background, plane.kubeconfig_for(namespace, account))
        for namespace, account in ((install.namespace, install.device_plugin), ("default", "default"))
    )
    scene.ask("1h")
    scene.act_as(plugin, evict=False)
    assert "only with the setting plugin.idle.evict" in scene.at(HOUR)["GpuIdle"]
    scene.act_as(plugin, enabled=False)
    assert scene.at(HOUR) == {}
    scene.act_as(plugin)
    scene.at(HOUR)
    assert "pods/eviction" in scene.at(2 * HOUR)["GpuIdleEvictionRefused"]
    scene.act_as(nobody)
    assert scene.at(HOUR) == {} and "may not read namespace default" in caplog.text
    assert not scene.is_evicted()
    for api in (plugin, nobody):
        api.close()

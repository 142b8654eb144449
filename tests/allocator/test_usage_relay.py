"""The usage port where no plugin answers, and who may call it. The whole way is tested on a real kubelet."""

import asyncio
import json
import urllib.error
import urllib.request
from types import SimpleNamespace

import pytest

from gpuslice.cli.inspection.usage import read_usage
from gpuslice.core.names import Install
from gpuslice.core.usage import UsageReport
from gpuslice.core.usage_query import MOST_KEYS
from gpuslice.kube.errors import KubeError, Refused, Unavailable
from gpuslice.kube.paths import object_path
from gpuslice.sandbox.api import Api
from tests.cluster import gpu_pod, wait_for

SERVICE = object_path("v1", "services", "gpuslice", "gpuslice-system")


def ask(cluster, query, path="/usage"):
    url = f"http://127.0.0.1:{cluster.sandbox.replicas[0].usage_port}{path}"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, json.dumps(query).encode()) as reply:
        return json.load(reply)


@pytest.fixture
def tenant(cluster):
    api = Api(cluster.plane.background, cluster.plane.kubeconfig_as("tenant"))
    yield api
    api.close()


def test_a_node_is_named_only_to_a_caller_who_knows_one_of_its_pods_or_cards(cluster):
    uid = cluster.create(gpu_pod("held", 1024))["metadata"]["uid"]
    uuid = cluster.wait_placed("held").containers["main"][0].uuid
    absent = {"gpu-1": "gpuslice's own device plugin, which measures it, does not run there"}
    assert wait_for(lambda: ask(cluster, {"pods": [uid]})["silent"], "the ledger to have it") == absent
    assert ask(cluster, {"cards": [uuid]})["silent"] == absent
    for guess in ({}, {"pods": ["held", uid[:-1]], "cards": ["gpu-1"]}):
        assert ask(cluster, guess) == {"cards": {}, "pods": {}, "silent": {}}


def test_a_plugin_that_cannot_be_reached_costs_only_its_node(cluster):
    labels = cluster.sandbox.install.labels("device-plugin")
    plugin = gpu_pod("plugin", namespace="gpuslice-system", labels=labels, nodeName="gpu-1")
    plugin["spec"]["containers"][0]["ports"] = [{"name": "status", "containerPort": 9402}]
    # On a simulated node it gets no address.
    cluster.create(plugin)
    query = {"cards": [cluster.plane.nodes.current["gpu-1"].cards[0].uuid]}
    wait_for(lambda: "did not answer" in ask(cluster, query)["silent"]["gpu-1"], "serve to try the plugin")
    cluster.delete("plugin", "gpuslice-system")
    role = object_path("rbac.authorization.k8s.io/v1", "roles", "gpuslice-scheduler", "gpuslice-system")
    rules = cluster.api.get(role)["rules"]
    cluster.api.patch(role, {"rules": [rule for rule in rules if rule["resources"] != ["pods/proxy"]]})
    try:
        # Under a new name, which has no answer that is kept.
        cluster.create({**plugin, "metadata": {**plugin["metadata"], "name": "next"}})
        wait_for(lambda: "may not get pods/proxy" in ask(cluster, query)["silent"]["gpu-1"], "serve to be refused", 20)
    finally:
        cluster.api.patch(role, {"rules": rules})
    cluster.delete("next", "gpuslice-system")
    wait_for(lambda: "does not run there" in ask(cluster, query)["silent"]["gpu-1"], "serve to forget the plugin")


@pytest.mark.parametrize("query", [[], {"pods": "uid"}, {"pods": [str(n) for n in range(MOST_KEYS + 1)]}])
def test_a_bad_query_is_told_the_right_shape(cluster, query):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        ask(cluster, query)
    with refusal.value as reply:
        assert (reply.code, reply.read().decode()[:20]) == (400, 'send {"pods": [UID, ')


def test_a_tenant_may_call_the_usage_port_and_read_the_settings_and_no_more(tenant):
    assert (
        "settings.yaml" in tenant.get(object_path("v1", "configmaps", "gpuslice-settings", "gpuslice-system"))["data"]
    )
    with pytest.raises(KubeError, match=r"no endpoints available|\(404\)"):
        tenant.create(f"{SERVICE}:usage/proxy/usage", {})
    for forbidden in (
        lambda: tenant.get(f"{SERVICE}:status/proxy/metrics"),
        lambda: tenant.create(f"{SERVICE}:webhook/proxy/validate", {}),
        lambda: tenant.get(object_path("v1", "configmaps", "gpuslice-scheduler", "gpuslice-system")),
    ):
        with pytest.raises(Refused, match=r"\(403\)"):
            forbidden()


def test_a_reader_is_told_why_use_is_unknown(cluster, tenant):
    def read():
        return cluster.plane.background.call(read_usage(tenant.kube, cluster.sandbox.install, pods=["uid"]))

    unreached = "the API server got no answer from the port `usage` of Service gpuslice-system/gpuslice"
    unreached += "; `serve` is down, or the control plane may not reach that port"
    assert read() == (UsageReport(), f"Use is unknown: {unreached}.")
    binding = object_path("rbac.authorization.k8s.io/v1", "rolebindings", "gpuslice-tenants", "gpuslice-system")
    cluster.api.delete(binding)
    wait_for(lambda: "add your group to the chart's tenantGroups" in read()[1], "the refusal")


def test_a_query_that_waits_for_a_hung_node_delays_no_other_and_one_that_fails_loses_only_its_part():
    async def read():
        last_asked = asyncio.Event()

        async def create(_, query):
            first = query["pods"][0]
            if first == "0":
                await last_asked.wait()
                raise Unavailable("no answer")
            last_asked.set()
            return {"pods": {first: {}}}

        uids = [str(n) for n in range(MOST_KEYS + 1)]
        return await asyncio.wait_for(read_usage(SimpleNamespace(create=create), Install(), pods=uids), 5)

    report, why = asyncio.run(read())
    assert [*report.pods] == [str(MOST_KEYS)] and why.startswith("Use is partly unknown")

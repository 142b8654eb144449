import base64
import json
import re
import tomllib
from pathlib import Path

import pytest
import yaml

from gpuslice.core.chart import chart_directory
from gpuslice.core.names import Install
from gpuslice.core.settings.install import Settings, settings_from
from gpuslice.sandbox.chart import find_object, render
from gpuslice.sandbox.waiting import SandboxError
from manifests import generate

_CA = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"


def pod_spec(objects, kind):
    return next(obj for obj in objects if obj["kind"] == kind)["spec"]["template"]["spec"]


def images(objects):
    return [c["image"] for kind in ("Deployment", "DaemonSet") for c in pod_spec(objects, kind)["containers"]]


def grants(objects, role):
    rules = (r for o in objects if o["kind"].endswith("Role") and o["metadata"]["name"] == role for r in o["rules"])
    return {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}


def test_the_generated_files_are_current(binaries):
    assert generate.SCHEMA_FILE.read_text() == generate.values_schema(), "run `make manifests`"
    assert generate.PLAIN_FILE.read_text() == generate.plain_yaml(binaries), "run `make manifests`"


def test_the_chart_has_the_version_of_the_package():
    chart = yaml.safe_load((chart_directory() / "Chart.yaml").read_text())
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert chart["version"] == chart["appVersion"] == project["version"]


@pytest.mark.parametrize(
    ("version", "tag", "fails_closed"),
    [
        ("v1.33.4-eks-1a2b3c", "v1.33.4", True),
        ("v1.30.0-gke.1200", "v1.30.0", True),
        ("v1.29.15+k3s1", "v1.29.15", False),
        ("v1.25.0-rc.1", "v1.25.0", False),
    ],
)
def test_kube_scheduler_and_the_hooks_follow_the_clusters_version(binaries, version, tag, fails_closed):
    objects = render(binaries, {}, version=version)
    assert f"registry.k8s.io/kube-scheduler:{tag}" in images(objects)
    closed = {hook["name"] for obj in objects for hook in obj.get("webhooks", ()) if hook["failurePolicy"] == "Fail"}
    assert ("gpu-pods.gpuslice.io" in closed) == fails_closed
    assert any(obj["kind"] == "ResourceQuota" for obj in objects)


@pytest.mark.parametrize(
    ("version", "served"), [("1.25.16", "v1beta2"), ("1.26.0", "v1beta3"), ("1.28.9", "v1beta3"), ("1.29.0", "v1")]
)
def test_the_flow_schema_has_the_newest_version_that_the_cluster_serves(binaries, version, served):
    schema = find_object(render(binaries, {}, version=version), "FlowSchema", "gpuslice-scheduler")
    assert schema["apiVersion"] == f"flowcontrol.apiserver.k8s.io/{served}"


def test_only_an_install_with_pools_may_create_pods(binaries):
    shape = {"gpus": 1, "model": "T4", "memoryMiB": 16384, "cpu": 8, "memory": "32Gi", "maxNodes": 4}
    settings = {"pools": [{"name": "t4", "nodeSelector": {"pool": "t4"}, **shape}]}
    objects, name = render(binaries, {"settings": settings, "imageRegistry": "mirror.example"}), Install().placeholder
    assert grants(objects, name) == {("pods", "create"), ("pods", "delete"), ("podtemplates", "get")}
    [container] = find_object(objects, "PodTemplate", name)["template"]["spec"]["containers"]
    assert container["image"] == "mirror.example/pause:3.10"
    assert not [obj for obj in render(binaries, {}) if obj["metadata"]["name"] == name]


def test_on_openshift_the_plugin_may_be_privileged_and_the_platform_chooses_the_schedulers_user(binaries):
    def user(objects):
        return pod_spec(objects, "Deployment")["securityContext"].get("runAsUser")

    openshift, use = "--api-versions=security.openshift.io/v1", ("securitycontextconstraints", "use")
    here, there = render(binaries, {}), render(binaries, {}, openshift)
    assert grants(there, "gpuslice-device-plugin") - grants(here, "gpuslice-device-plugin") == {use}
    assert (user(here), user(there)) == (65532, None)
    assert user(render(binaries, {"scheduler": {"podSecurityContext": {"runAsUser": 1000}}}, openshift)) == 1000


def test_an_older_cluster_is_refused(binaries):
    with pytest.raises(SandboxError, match=r"1\.25"):
        render(binaries, {}, version="1.24.9")


def test_one_value_moves_every_image_to_a_mirror(binaries):
    digest = "sha256:" + "0" * 64
    values = {
        "imageRegistry": "m.example/k8s",
        "image": {"tag": 20260101},
        "kubeScheduler": {"image": {"digest": digest}},
    }
    assert set(images(render(binaries, values))) == {
        "m.example/k8s/gpuslice:20260101",
        f"m.example/k8s/kube-scheduler@{digest}",
    }


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replicas": 3}, "replicas"),
        ({"scheduler": {"replicaCount": 3}}, "replicaCount"),
        ({"settings": {"maxPodsPerGPU": 3}}, "maxPodsPerGPU"),
        ({"settings": {"maxPodsPerGpu": 0}}, "maxPodsPerGpu"),
        ({"settings": {"plugin": {"passCardsBy": "magic"}}}, "passCardsBy"),
        ({"settings": {"dialects": ["nvidia"]}}, "dialects"),
        ({"settings": {"dialects": []}}, "at least one dialect"),
        ({"settings": {"devicePlugin": "aliyun"}}, "add it to dialects"),
        ({"settings": {"devicePlugin": "hami", "plugin": {"enforce": ["memory"]}}}, "only our own device plugin"),
        ({"settings": {"plugin": {"enforce": ["memory"], "strictCores": True}}}, "it needs compute"),
        (
            {"image": {"repository": "r.example/team/gpuslice"}},
            "write registry: r.example and repository: team/gpuslice",
        ),
        ({"image": {"registry": "r.example/"}}, "registry"),
        ({"imageRegistry": "https://r.example"}, "imageRegistry"),
        ({"scheduler": {"statusPort": 8443}}, "make them differ"),
        ({"tls": {"source": "secret"}}, "tls.secretName"),
        ({"tls": {"secretName": "mine"}}, "tls.source=secret"),
        ({"tls": {"caBundle": _CA}}, "tls.caBundle"),
    ],
)
def test_a_wrong_value_is_refused_by_name(binaries, values, named):
    with pytest.raises(SandboxError, match=named):
        render(binaries, values)


def test_a_release_name_that_no_service_may_have_is_refused(binaries):
    with pytest.raises(SandboxError, match="also names a Service"):
        render(binaries, {}, install=Install("gpuslice.v2"))


def test_empty_settings_mean_the_defaults_as_they_do_for_serve(binaries):
    def without_settings(objects):
        rest = [obj for obj in objects if obj["metadata"]["name"] != "gpuslice-settings"]
        return re.sub(r'"checksum/settings": "\w+"', "", json.dumps(rest))

    empty = {"policy": None, "preemption": None, "admission": None, "plugin": {"passCardsBy": None, "overuse": None}}
    assert settings_from(empty) == Settings()
    assert without_settings(render(binaries, {"settings": empty})) == without_settings(render(binaries, {}))


def test_our_pods_listen_on_ipv6_too(binaries):
    objects = render(binaries, {})
    for kind in ("Deployment", "DaemonSet"):
        assert "--listen-host=" in pod_spec(objects, kind)["containers"][0]["args"]


def test_permissions_come_only_with_the_features_that_need_them(binaries):
    default = render(binaries, {})
    other = render(
        binaries,
        {
            "settings": {"devicePlugin": "hami", "movingToOwnPlugin": True, "preemption": False},
            "tls": {"source": "certManager"},
        },
    )
    ours, theirs = grants(default, "gpuslice-scheduler"), grants(other, "gpuslice-scheduler")
    assert theirs - ours == {("nodes", "patch")}
    assert {resource for resource, _ in ours - theirs} == {"poddisruptionbudgets", "secrets"}
    peaceful = grants(render(binaries, {"settings": {"preemption": False}}), "gpuslice-scheduler")
    assert {resource for resource, _ in ours - peaceful} == {"poddisruptionbudgets"}
    assert not any(
        resource.startswith("pods") and verb not in ("get", "list", "watch")
        for resource, verb in grants(default, "gpuslice-device-plugin")
    )
    for rule in (rule for obj in default for rule in obj.get("rules", ())):
        assert "*" not in rule["verbs"] + rule["resources"]
        if any(word in str(rule["resources"]) for word in ("secrets", "webhookconfigurations", "leases")):
            assert rule["resourceNames"]


def test_an_operators_secret_is_mounted_and_its_ca_trusted(binaries):
    objects = render(binaries, {"tls": {"source": "secret", "secretName": "mine", "caBundle": _CA}})
    spec = pod_spec(objects, "Deployment")
    assert {"name": "tls", "secret": {"secretName": "mine"}} in spec["volumes"]
    assert "--tls-dir=/etc/gpuslice/tls" in spec["containers"][0]["args"]
    bundles = {hook["clientConfig"]["caBundle"] for obj in objects for hook in obj.get("webhooks", ())}
    assert bundles == {base64.b64encode(_CA.encode()).decode()}


def test_cert_manager_gets_a_whole_chain_or_the_operators_issuer(binaries):
    objects = render(binaries, {"tls": {"source": "certManager"}})
    serving = find_object(objects, "Certificate", "gpuslice-serving")["spec"]
    assert serving["dnsNames"] == ["gpuslice.gpuslice-system.svc"]
    assert {"name": "tls", "secret": {"secretName": serving["secretName"]}} in pod_spec(objects, "Deployment")[
        "volumes"
    ]
    authority = find_object(objects, "Certificate", "gpuslice-ca")["spec"]
    assert (
        find_object(objects, "Issuer", serving["issuerRef"]["name"])["spec"]["ca"]["secretName"]
        == authority["secretName"]
    )
    assert "selfSigned" in find_object(objects, "Issuer", authority["issuerRef"]["name"])["spec"]

    issuer = {"kind": "ClusterIssuer", "name": "corporate"}
    objects = render(binaries, {"tls": {"source": "certManager", "issuerRef": issuer}})
    assert [obj["spec"]["issuerRef"] for obj in objects if obj["apiVersion"].startswith("cert-manager")] == [issuer]


def test_only_a_change_of_settings_rolls_both_workloads(binaries):
    def templates(values):
        return [obj["spec"]["template"] for obj in render(binaries, values) if "template" in obj.get("spec", {})]

    before = templates({})
    assert len(before) == 2
    assert templates({"webhook": {"timeoutSeconds": 5}, "scheduler": {"replicas": 3}}) == before
    assert not any(template in before for template in templates({"settings": {"headroomMiB": 256}}))


def test_monitoring_objects_carry_the_shipped_rules_and_find_our_ports(binaries):
    objects = render(binaries, {"monitoring": {"podMonitor": True, "prometheusRule": True, "labels": {"release": "p"}}})
    rule, monitor = find_object(objects, "PrometheusRule", "gpuslice"), find_object(objects, "PodMonitor", "gpuslice")
    assert rule["spec"] == yaml.safe_load((chart_directory() / "files" / "alerts.yaml").read_text())
    hours = find_object(objects, "PrometheusRule", "gpuslice-gpu-hours")
    assert hours["spec"] == yaml.safe_load((chart_directory() / "files" / "gpu-hours.yaml").read_text())
    assert [each["metadata"]["labels"]["release"] for each in (rule, hours, monitor)] == ["p"] * 3
    assert monitor["spec"]["podMetricsEndpoints"][0]["honorLabels"]
    for kind in ("Deployment", "DaemonSet"):
        ports = [port["name"] for port in pod_spec(objects, kind)["containers"][0]["ports"]]
        assert monitor["spec"]["podMetricsEndpoints"][0]["port"] in ports

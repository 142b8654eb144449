"""Each test breaks a working install in one way, and expects that finding and no other."""

import base64
import json
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from aiohttp import web

from allocator.binding import fencing
from certs.identity import to_pem
from certs.issuing import issue
from certs.loading import LiveContext
from gpuslice.cli.doctor import diagnosis
from gpuslice.cli.doctor.permissions import Permission, plugin_permissions, scheduler_permissions
from gpuslice.core import names
from gpuslice.core.inventory import SkippedCard
from gpuslice.core.settings.install import Settings, settings_from
from gpuslice.deviceplugin.delivery.runtime_check import runtime_warnings
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint
from gpuslice.deviceplugin.kubelet.owners import other_owners
from gpuslice.kube.errors import Refused
from gpuslice.kube.paths import node_path, object_path, pod_path
from gpuslice.sandbox import remote
from gpuslice.sandbox.chart import render
from gpuslice.sandbox.nodes import Node, simulated_cards
from gpuslice.sandbox.processes import free_port
from tests.allocator.binding.handshake.players import Hami
from tests.allocator.binding.handshake.stage import Stage
from tests.cli.support import NAMESPACE, gpu_node, hooks_path, own_path, run, run_json
from tests.cluster import gpu_pod, wait_for
from tests.faults.webhook import dead_webhook

PLUGIN, SCHEDULER = "gpuslice-device-plugin", "gpuslice-scheduler"
HAS_GPUS = {"nvidia.com/gpu.present": "true"}
SETTINGS = own_path("v1", "configmaps", "gpuslice-settings")
ROLE = object_path("rbac.authorization.k8s.io/v1", "clusterroles", SCHEDULER)


def findings(changes, *codes, saying=""):
    """Waits until doctor finds exactly these, and returns them by code."""
    last = None

    def found():
        nonlocal last
        last = run_json(changes.cluster.kubeconfig, "doctor")
        exact = {finding["code"] for finding in last["findings"]} == set(codes)
        return exact and saying in json.dumps(last["findings"])

    try:
        wait_for(found, f"doctor to find {codes} saying {saying!r}", 40)
    except Exception as error:
        raise AssertionError(json.dumps(last, indent=1)) from error
    assert all(finding["fix"] and finding["problem"] for finding in last["findings"])
    return {each["code"]: each for each in sorted(last["findings"], key=lambda each: saying in json.dumps(each))}


def finding(changes, code, saying=""):
    return findings(changes, code, saying=saying)[code]


def set_status(changes, component, status):
    def pods():
        return changes.cluster.placed(NAMESPACE, f"app.kubernetes.io/component={component}")

    for pod in wait_for(pods, "our pod to be placed"):
        changes.api.patch(pod_path(NAMESPACE, pod["metadata"]["name"]) + "/status", {"status": status})


def waiting(container, reason, **more):
    status = {"name": container, "image": "x", "imageID": "", "ready": False, "restartCount": 0}
    return {"containerStatuses": [{**status, "state": {"waiting": {"reason": reason}}, **more}]}


def foreign_hook(name, **fields):
    hook = {
        "name": name,
        "clientConfig": {"url": f"https://127.0.0.1:{free_port()}/"},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        **fields,
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    return {**kind, "metadata": {"name": "another"}, "webhooks": [hook]}


def foreign_pod(changes, name, /, **container):
    changes.create(gpu_pod(name, containers=[{"name": "main", "image": "other:1", **container}], nodeName="gpu-1"))
    changes.cluster.wait_running(name)


def without_verb(resource, verb):
    def change(role):
        for rule in role["rules"]:
            if resource in rule["resources"]:
                rule["verbs"] = [each for each in rule["verbs"] if each != verb] or ["deletecollection"]

    return change


def fail_closed(changes):
    return changes.api.get(hooks_path("mutating"))["webhooks"][0]["failurePolicy"] == "Fail"


def test_every_code_is_tested_and_explained_in_the_docs():
    source = "".join(path.read_text() for path in Path(diagnosis.__file__).parent.glob("*.py"))
    codes = set(re.findall(r'(?:Diagnosis\(\s*|code = |code = .* else )"([a-z-]+)"', source))
    codes |= set(re.findall(r'code = "([a-z-]+)"', source))
    root = Path(__file__).parents[3]
    elsewhere = ("tests/webhook/test_dra_on_cluster.py", "tests/cli/test_kueue_on_cluster.py")
    files = (*Path(__file__).parent.glob("test_*.py"), *elsewhere)
    tests = "".join((root / file).read_text() for file in files)
    docs = (root / "docs/troubleshooting.md").read_text()
    assert len(codes) > 20
    assert [code for code in codes if f'"{code}"' not in tests or f"`{code}`" not in docs] == []


def test_a_working_install_is_found_well_and_left_unchanged(changes):
    cluster = changes.cluster
    changes.add_nodes(
        Node("cpu-only"),
        Node("left-to-nvidia", labels=HAS_GPUS, capacity={"nvidia.com/gpu": "8"}),
        Node("left-out", labels={**HAS_GPUS, "gpuslice.io/enabled": "false"}),
        gpu_node("labelled", labels=HAS_GPUS),
    )
    changes.install_workload(
        "DaemonSet", PLUGIN, lambda spec: spec["nodeSelector"].update({"kubernetes.io/hostname": "labelled"})
    )
    cluster.create(gpu_pod("tenant", 4096))
    cluster.wait_running("tenant")
    wait_for(lambda: any(pod["status"]["phase"] == "Running" for pod in cluster.pods(NAMESPACE)), "the plugin's pod")
    position = cluster.plane.audit_position()

    result = run(cluster.plane.kubeconfig_as("operator", ["system:masters"]), "doctor")

    assert (result.exit_code, result.stdout.count("ok  ")) == (0, 8), result.stdout
    assert result.stdout.endswith("Release gpuslice in gpuslice-system: nothing is wrong.\n")
    writes = [event["requestURI"] for event in cluster.plane.writes_since(position, "operator")]
    assert writes and all("dryRun=All" in uri or uri.endswith("/subjectaccessreviews") for uri in writes)


def test_a_user_who_may_not_list_namespaces_still_gets_the_check_of_other_systems(changes):
    readable = "pods nodes configmaps deployments daemonsets leases mutatingwebhookconfigurations"
    result = run(changes.reader("narrow", None, readable.split()), "doctor")
    assert "ok       other systems" in result.stdout, result.output


def test_a_check_that_the_user_may_not_run_is_never_called_well(changes):
    kubeconfig = changes.reader("viewer", None, ["*"])
    result = run(kubeconfig, "doctor")
    assert result.exit_code == 2
    assert "skipped  permissions" in result.stdout and "skipped  webhook" in result.stdout
    assert "2 skipped checks" in result.stdout


def test_a_quota_that_caps_nothing_and_one_that_is_exceeded(changes):
    changes.cluster.create(gpu_pod("tenant", 4096))
    changes.cluster.wait_placed("tenant")
    hard = {"limits.nvidia.com/gpumem": "3000", "nvidia.com/gpucores": "200"}
    changes.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpu"}, "spec": {"hard": hard}})

    found = findings(changes, "quota-key", "quota-exceeded")

    assert "default/gpu, at spec.hard[nvidia.com/gpucores]" in found["quota-key"]["problem"]
    assert "replace it with `limits.nvidia.com/gpucores: 200`" in found["quota-key"]["fix"]
    assert "hold 4096 MiB" in found["quota-exceeded"]["problem"] and "1096 MiB" in found["quota-exceeded"]["fix"]


@pytest.mark.parametrize(
    ("value", "problem", "fix"), [("8", "no length of time", "such as 90m"), ("8h", "plugin.idle.evict", "Set that")]
)
def test_a_namespace_that_asks_for_idle_evictions_to_no_effect(changes, value, problem, fix):
    label = {names.EVICT_IDLE_AFTER: value}
    changes.edit("/api/v1/namespaces/default", lambda namespace: namespace["metadata"]["labels"].update(label))
    found = finding(changes, "idle-label", problem)
    assert "in namespace default:" in found["problem"] and fix in found["fix"]


def test_ready_pods_that_the_api_servers_proxy_cannot_reach(changes):
    changes.add_nodes(gpu_node("labelled", labels=HAS_GPUS))
    # On simulated nodes they get no address.
    changes.install_workload("DaemonSet", PLUGIN)
    changes.install_workload("Deployment", SCHEDULER)
    assert "scheduler.usagePort" in finding(changes, "use-unknown", "no answer from the port")["fix"]


def test_gpu_nodes_without_the_plugins_label(changes):
    labels = {"cloud.google.com/gke-accelerator": "nvidia-l4"}
    changes.add_nodes(Node("gke-1", labels=labels), Node("gke-2", labels=labels))
    changes.install_workload("DaemonSet", PLUGIN)
    found = finding(changes, "plugin-absent")
    assert found["nodes"] == ["gke-1", "gke-2"]
    assert "kubectl label node gke-1 gke-2 gpuslice.io/enabled=true" in found["fix"]
    assert run(changes.cluster.kubeconfig, "doctor").exit_code == 1


def test_a_node_selector_that_keeps_the_plugin_away(changes):
    changes.add_nodes(Node("new", labels=HAS_GPUS))
    changes.install_workload("DaemonSet", PLUGIN, lambda spec: spec["nodeSelector"].update(pool="gpu"))
    assert "node new pool=gpu" in finding(changes, "plugin-absent")["fix"]


def test_a_taint_that_the_plugin_does_not_tolerate(changes):
    changes.add_nodes(Node("new", labels=HAS_GPUS, taints=[{"key": "team", "value": "ml", "effect": "NoSchedule"}]))
    changes.install_workload("DaemonSet", PLUGIN)
    found = finding(changes, "plugin-absent", "taint team:NoSchedule")
    assert "{key: team, operator: Exists} to the chart's devicePlugin.tolerations" in found["fix"]


def test_a_driver_upgrade_is_not_mistaken_for_a_missing_label(changes):
    paused = {**HAS_GPUS, "nvidia.com/gpu.deploy.operator-validator": "paused-for-driver-upgrade"}
    changes.add_nodes(Node("upgrading", labels=paused))
    changes.install_workload("DaemonSet", PLUGIN)
    assert finding(changes, "plugin-absent", "replaces the driver")["severity"] == "warning"


def test_a_plugin_pod_that_lacks_resources(changes):
    changes.add_nodes(Node("small", labels=HAS_GPUS, memory="64Mi"))
    changes.install_workload("DaemonSet", PLUGIN)
    found = finding(changes, "plugin-pending", "Insufficient memory")
    assert found["nodes"] == ["small"] and "devicePlugin.resources" in found["fix"]


def test_a_plugin_pod_that_cannot_be_created(changes):
    changes.add_nodes(Node("new", labels=HAS_GPUS))
    changes.install_workload("DaemonSet", PLUGIN, lambda spec: spec.update(runtimeClassName="nvidia"))
    assert "devicePlugin.runtimeClassName" in finding(changes, "plugin-absent", "RuntimeClass")["fix"]


def test_a_plugin_pod_that_does_not_run(changes):
    changes.cluster.plane.nodes.act(start_pods=False)
    changes.add_nodes(Node("new", labels=HAS_GPUS))
    changes.install_workload("DaemonSet", PLUGIN)
    set_status(changes, "device-plugin", waiting("device-plugin", "ImagePullBackOff"))
    assert "imagePullSecrets" in finding(changes, "plugin-failing", "cannot pull localhost/gpuslice")["fix"]

    last = {"terminated": {"exitCode": 2, "message": "starting\ngpuslice: no kubelet socket\n"}}
    set_status(changes, "device-plugin", waiting("device-plugin", "CrashLoopBackOff", lastState=last))
    assert "--previous" in finding(changes, "plugin-failing", "gpuslice: no kubelet socket")["fix"]

    last = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    set_status(changes, "device-plugin", waiting("device-plugin", "CrashLoopBackOff", lastState=last))
    assert "devicePlugin.resources" in finding(changes, "plugin-failing", "runs out of memory")["fix"]


def test_a_plugin_that_runs_and_never_registers(changes):
    changes.add_nodes(gpu_node("new", labels=HAS_GPUS, slots=0))
    changes.install_workload("DaemonSet", PLUGIN)
    assert "kubelet's on the node" in finding(changes, "plugin-failing", "kubelet lists no gpuslice.io/slot")["fix"]


def test_a_plugin_that_has_gone(changes):
    changes.add_nodes(gpu_node("new", inventory={"draining": True}))
    assert "helm upgrade" in finding(changes, "plugin-absent", "there is no DaemonSet")["fix"]


def test_a_node_that_is_down_is_not_blamed_on_its_plugin(changes):
    changes.add_nodes(gpu_node("down", labels=HAS_GPUS, slots=0))
    taint = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
    changes.api.patch(node_path("down"), {"spec": {"taints": [taint]}})
    assert finding(changes, "node-not-ready")["severity"] == "warning"


def test_a_limit_of_a_card_that_works_is_only_a_warning(changes):
    changes.add_nodes(gpu_node("old", inventory={"warnings": ("NVML reports no Xids for a card; try a newer driver",)}))
    assert finding(changes, "node-warning", "no Xids")["severity"] == "warning"


def test_nodes_that_enforce_less_than_the_settings_ask(changes):
    warnings = (f"{names.NO_DRIVER_LIMIT}; upgrade", f"{names.UNENFORCED_PODS}: a/b; create them again")
    changes.add_nodes(
        gpu_node("able", inventory={"enforces": ("memory",), "warnings": warnings}),
        gpu_node("noexec", inventory={"cards": (), "warnings": (f"{names.CANNOT_ENFORCE}: noexec; move it",)}),
    )
    settings = {"settings.yaml": "plugin: {enforce: [memory]}"}
    changes.edit(SETTINGS, lambda config_map: config_map["data"].update(settings))
    codes = ("not-enforced", "no-driver-limit", "unenforced-pods", "cannot-enforce", "settings-differ")
    found = findings(changes, *codes)
    assert [(found[code]["nodes"], found[code]["severity"]) for code in codes[:4]] == [
        (["gpu-1"], "warning"),
        (["able"], "warning"),
        (["able"], "warning"),
        (["noexec"], "problem"),
    ]
    assert "only the first node of a sandbox" in found["not-enforced"]["fix"]
    kubeconfig = changes.cluster.kubeconfig
    assert run_json(kubeconfig, "doctor")["enforces"] == {"able": ["memory"]}
    assert "Enforced on able: memory." in run(kubeconfig, "doctor").stdout
    assert [node["enforces"] for node in run_json(kubeconfig, "status")["nodes"]] == [["memory"], [], []]
    assert "able  enforces memory\n" in run(kubeconfig, "status").stdout


def test_a_cluster_with_no_gpu_node(changes):
    changes.edit(node_path("gpu-1"), lambda node: node["metadata"].pop("annotations"))
    assert "gpuslice.io/enabled=true" in finding(changes, "no-gpu-nodes")["fix"]


def test_a_scheduler_replica_that_is_out(changes):
    changes.install_workload("Deployment", SCHEDULER, lambda spec: spec["nodeSelector"].update(pool="system"))
    found = finding(changes, "scheduler-replica", "didn't match Pod's node affinity/selector")
    assert found["severity"] == "warning" and "scheduler.nodeSelector" in found["fix"]


def test_a_webhook_that_the_api_server_cannot_reach(changes):
    def elsewhere(configuration):
        for hook in configuration["webhooks"]:
            hook["clientConfig"]["url"] = f"https://127.0.0.1:{free_port()}/mutate"

    changes.edit(hooks_path("mutating"), elsewhere)
    if fail_closed(changes):
        assert "logs deploy/gpuslice-scheduler" in finding(changes, "webhook-unreachable", "connection refused")["fix"]
    else:
        finding(changes, "other-webhook", "our mutating hook is not called")


def test_a_webhook_configuration_that_was_deleted(changes):
    changes.delete(hooks_path("validating"))
    assert "helm upgrade" in finding(changes, "webhook-missing", "ValidatingWebhookConfiguration")["fix"]


def test_no_helm_upgrade_is_advised_for_the_surrounding_sandbox(changes, monkeypatch):
    changes.delete(hooks_path("validating"))
    remote.take_orders(changes.cluster.sandbox)
    monkeypatch.setenv(remote.FOLDER_VARIABLE, str(changes.cluster.plane.directory))
    fix = finding(changes, "webhook-missing")["fix"]
    assert "gpuslice sandbox run" in fix and "helm upgrade" not in fix
    assert not remote.is_surrounding_sandbox("https://another-cluster.invalid")


@pytest.mark.parametrize("policy", ["Fail", "Ignore"])
def test_a_ca_bundle_that_serve_may_not_repair(changes, policy):
    changes.edit(ROLE, without_verb("mutatingwebhookconfigurations", "patch"))
    found = finding(changes, "permission-missing", "patch mutatingwebhookconfigurations")
    assert "gpuslice-system/gpuslice-scheduler may not" in found["problem"]
    stranger = base64.b64encode(to_pem(issue(["x"], datetime.now(UTC), timedelta(days=1)).authorities)).decode()

    def overwrite(configuration):
        for hook in configuration["webhooks"]:
            hook.update(failurePolicy=policy, clientConfig={**hook["clientConfig"], "caBundle": stranger})

    def overwrite_last(configuration):
        overwrite({"webhooks": configuration["webhooks"][-1:]})

    if policy == "Ignore":
        changes.edit(hooks_path("mutating"), overwrite_last)
        findings(changes, "permission-missing", "ca-mismatch", saying="do not all trust the same CA")
    for kind in ("mutating", "validating"):
        changes.edit(hooks_path(kind), overwrite)
    saying = "x509" if policy == "Fail" else "lacks the CA in Secret"
    assert "caBundle" in findings(changes, "permission-missing", "ca-mismatch", saying=saying)["ca-mismatch"]["fix"]


def test_a_missing_role_binding_or_service_account(changes):
    changes.delete(object_path("rbac.authorization.k8s.io/v1", "clusterrolebindings", PLUGIN))
    finding(changes, "permission-missing", "gpuslice-device-plugin may not list pods, watch pods, list nodes")
    changes.delete(own_path("v1", "serviceaccounts", PLUGIN))
    finding(changes, "permission-missing", "gpuslice-device-plugin does not exist")


@pytest.mark.parametrize(
    "settings",
    [
        {"preemption": False, "gangsFrom": ["JobSet"]},
        {"devicePlugin": "hami", "movingToOwnPlugin": True, "preemption": False},
        {"devicePlugin": "hami", "movingToOwnPlugin": True, "plugin": {"overuse": {"evict": True}}},
        {"plugin": {"idle": {"evict": True}}},
        {"plugin": {"idle": {"enabled": False}}},
    ],
)
def test_doctor_asks_about_exactly_what_the_chart_grants(installed, settings):
    granted = {SCHEDULER: set(), PLUGIN: set()}
    for role in render(installed.plane.binaries, {"settings": settings}):
        if role["kind"] in ("Role", "ClusterRole") and role["metadata"]["name"] in granted:
            granted[role["metadata"]["name"]] |= {
                Permission(verb, f"{resource}.{group}".rstrip("."), name, role["metadata"].get("namespace", ""))
                for rule in role["rules"]
                for group in rule["apiGroups"]
                for resource in rule["resources"]
                for verb in rule["verbs"]
                for name in rule.get("resourceNames", [""])
            }
    built_in = {Permission("patch", "pods/status"), Permission("update", "persistentvolumeclaims")}
    install, parsed = installed.sandbox.install, settings_from(settings)
    assert set(scheduler_permissions(install, parsed, keeps_secret=True)) == granted[SCHEDULER] | built_in
    assert set(plugin_permissions(parsed)) == granted[PLUGIN]


def test_a_second_plugin_on_the_same_cards(changes):
    checkpoint = Checkpoint(registered={"nvidia.com/gpu": ["GPU-1"]})
    taken = SkippedCard("GPU-1", 1, "Tesla T4", other_owners(["GPU-1"], checkpoint, (), Settings())["GPU-1"])
    changes.add_nodes(gpu_node("split", inventory={"skipped": (taken,)}, capacity={"nvidia.com/gpu": "1"}))
    assert finding(changes, "second-plugin", "advertises card 1")["severity"] == "warning"
    changes.add_nodes(gpu_node("both", capacity={"aliyun.com/gpu-mem": "16"}))
    found = finding(changes, "second-plugin", "advertises aliyun.com/gpu-mem")
    assert "nvidia.com/gpu.deploy.device-plugin=false" in found["fix"]


def test_stale_capacity_and_the_fix_that_it_names(changes):
    changes.add_nodes(gpu_node("moved", capacity={"nvidia.com/gpu": "0"}))
    found = finding(changes, "stale-capacity", "nvidia.com/gpu at 0")
    _, *command = found["fix"].split("`")[1].split()
    assert run(changes.cluster.kubeconfig, *command).exit_code == 0
    findings(changes)


def test_a_node_that_cluster_autoscaler_counts_as_unready(changes):
    changes.add_nodes(gpu_node("cloud", labels={"k8s.amazonaws.com/accelerator": "nvidia-t4"}))
    assert finding(changes, "autoscaler-unready", "set wholeGpuPods: claim")["nodes"] == ["cloud"]


def test_a_container_runtime_that_would_hand_out_no_card(changes, tmp_path):
    (tmp_path / "etc/containerd").mkdir(parents=True)
    (tmp_path / "etc/containerd/config.toml").write_text("version = 2\n")
    by_variable = settings_from({"plugin": {"passCardsBy": "envvar"}})
    warnings = runtime_warnings(tmp_path, "containerd://1.7.2", by_variable, ["GPU-1"])
    changes.add_nodes(gpu_node("runc", inventory={"warnings": warnings}))
    found = finding(changes, "runtime", "has no NVIDIA runtime")
    assert found["nodes"] == ["runc"] and found["fix"].startswith("Run nvidia-ctk runtime configure")


def test_a_node_that_cannot_refresh_the_loader_cache(changes):
    changes.add_nodes(gpu_node("no-cdi", inventory={"warnings": (f"{names.STALE_LOADER_CACHE}; turn CDI on",)}))
    found = finding(changes, "loader-cache", "loader cache is not refreshed")
    assert (found["severity"], found["fix"]) == ("warning", "Turn CDI on.")


def test_an_operators_validator_that_waits_for_nvidias_plugin(changes):
    changes.add_nodes(gpu_node("shared", labels={"nvidia.com/gpu.deploy.device-plugin": "false"}))
    findings(changes)
    changes.cluster.plane.nodes.act(start_pods=False)
    changes.cluster.create(gpu_pod("nvidia-operator-validator-x", nodeName="shared"))
    assert finding(changes, "operator-validator", "Driver upgrades wait")["nodes"] == ["shared"]


def test_cards_that_are_out_of_use(changes):
    broken = replace(simulated_cards("sick", [16384])[0], healthy=False, reason="Xid 79")
    mig = SkippedCard("GPU-1", 1, "A100", "MIG is enabled; disable it")
    changes.add_nodes(
        gpu_node("sick", inventory={"cards": (broken,), "skipped": (mig,)}, annotations={names.CORDONED_GPUS: "0, 7"}),
        gpu_node("blind", [], inventory={"warnings": ("NVML is unusable: no driver; install one",)}),
    )
    found = findings(changes, "card-unhealthy", "card-skipped", "cordon-unknown", "node-warning")
    assert "Xid 79" in found["card-unhealthy"]["problem"] and found["card-skipped"]["fix"] == "Disable it."
    assert "names 7, which" in found["cordon-unknown"]["problem"]
    assert (found["node-warning"]["nodes"], found["node-warning"]["severity"]) == (["blind"], "problem")


def test_hamis_cordon_is_no_fault_unless_it_names_no_card(changes):
    uuid = simulated_cards("moved", [16384])[0].uuid
    changes.add_nodes(gpu_node("moved", annotations={"hami.io/device-cordon": f"{uuid},GPU-typo"}))
    finding(changes, "cordon-unknown", "hami.io/device-cordon names GPU-typo, which")
    text = " ".join(run(changes.cluster.kubeconfig, "status").stdout.split())
    assert "cordoned: it takes no new pod while it is in the node annotation hami.io/device-cordon" in text


def test_outside_use_is_not_mistaken_for_overbooking(changes):
    changes.cluster.create(gpu_pod("tenant", 10000))
    changes.cluster.wait_running("tenant")
    cards = [replace(card, outside_mib=8192) for card in simulated_cards("gpu-1", [16384] * 2)]
    inventory = Node("gpu-1", cards).manifest()["metadata"]["annotations"]
    changes.edit(node_path("gpu-1"), lambda node: node["metadata"]["annotations"].update(inventory))
    assert finding(changes, "outside-use", "may not get 1808 MiB")["severity"] == "warning"
    finding(changes, "outside-use", "so 8192 MiB is free")
    (node,) = run_json(changes.cluster.kubeconfig, "status")["nodes"]
    figures = {(card["grantedMiB"], card["outsideMiB"], card["freeMiB"]) for card in node["cards"]}
    assert figures == {(10000, 8192, 0), (0, 8192, 8192)}
    text = run(changes.cluster.kubeconfig, "status").stdout
    assert "outside use: processes with no share use 8192 MiB" in text and "overbooked" not in text


def test_a_pod_whose_card_fails_or_vanishes(changes):
    cluster = changes.cluster
    cluster.create(gpu_pod("tenant", 1024))
    uuid = cluster.wait_placed("tenant").containers["main"][0].uuid
    cluster.wait_running("tenant")
    changes.add_nodes(gpu_node("spare"))
    cards = simulated_cards("gpu-1", [16384] * 2)
    failing = [replace(card, healthy=card.uuid != uuid, reason="Xid 79") for card in cards]
    for left, also, state in (
        (failing, ["card-unhealthy"], "is unhealthy: Xid 79"),
        ([card for card in cards if card.uuid != uuid], [], "is no longer in the node's inventory"),
        ([], [], "is unaccounted for: no device plugin lists the node's cards"),
    ):
        annotations = Node("gpu-1", left).manifest()["metadata"]["annotations"]
        changes.edit(node_path("gpu-1"), lambda node, kept=annotations: node["metadata"].update(annotations=kept))
        found = findings(changes, "card-lost", *also)["card-lost"]
        assert found["problem"] == f"Pod default/tenant holds card {uuid} of node gpu-1, which {state}."
        assert found["severity"] == "problem"
        explained = run_json(cluster.kubeconfig, "explain", "tenant")
        assert (explained["summary"], explained["fixes"]) == (
            f"runs on gpu-1, but its card {uuid} {state}",
            [found["fix"]],
        )
        text = " ".join(run(cluster.kubeconfig, "status").stdout.split())
        assert f"lost: card {uuid}, held by default/tenant, {state}. {found['fix']}" in text
    cluster.api.delete(pod_path("default", "tenant"), params={"gracePeriodSeconds": "0"})
    findings(changes)


def test_a_card_that_shrank_under_its_tenant(changes):
    changes.cluster.create(gpu_pod("tenant", 16000))
    changes.cluster.wait_running("tenant")
    smaller = Node("gpu-1", simulated_cards("gpu-1", [15000] * 2)).manifest()["metadata"]["annotations"]
    changes.edit(node_path("gpu-1"), lambda node: node["metadata"]["annotations"].update(smaller))
    finding(changes, "card-overbooked", "1000 MiB more")


def test_a_pod_that_runs_with_no_record(changes):
    changes.cluster.create(gpu_pod("sneaked", 1024, nodeSelector={"no": "such-node"}))
    changes.api.create(
        pod_path("default", "sneaked") + "/binding", {"metadata": {"name": "sneaked"}, "target": {"name": "gpu-1"}}
    )
    assert finding(changes, "node-closed", "default/sneaked runs here with no readable record")["fix"] == "Delete it."


def test_a_mirror_pod_with_an_unreadable_record(changes):
    annotations = {"kubernetes.io/config.mirror": "x", names.ALLOCATION: "{"}
    changes.cluster.create(gpu_pod("mirror", {names.SLOT: 1}, annotations=annotations, nodeName="gpu-1"))
    assert finding(changes, "unreadable", "default/mirror holds no card")["severity"] == "warning"


def test_settings_edited_without_the_chart(changes):
    changes.add_nodes(gpu_node("old", inventory={"settings_digest": changes.cluster.sandbox.settings.digest}))
    findings(changes)
    edited = {"settings.yaml": "{dialects: [hami, aliyun], admission: {requiredRuntimeClass: nvidia}}"}
    changes.edit(SETTINGS, lambda config_map: config_map["data"].update(edited))
    report = run_json(changes.cluster.kubeconfig, "doctor")["findings"]
    plugin, scheduler, serve, runtime = report
    assert [found["code"] for found in report] == ["settings-differ"] * 3 + ["runtime"]
    assert plugin["nodes"] == ["old"] and "rollout restart ds/gpuslice-device-plugin" in plugin["fix"]
    assert "lacks aliyun.com/gpu-mem" in scheduler["problem"]
    assert "rollout restart deploy/gpuslice-scheduler" in serve["fix"]
    assert "RuntimeClass nvidia" in runtime["problem"]


def test_settings_that_are_wrong_or_gone(changes):
    changes.edit(SETTINGS, lambda config_map: config_map["data"].update({"settings.yaml": "polcy: pack"}))
    finding(changes, "settings-unusable", "did you mean policy?")
    changes.api.delete(SETTINGS)
    finding(changes, "settings-unusable", "gpuslice-settings is missing")


def test_an_old_webhook_that_is_still_registered(changes):
    changes.create(foreign_hook("vgpu.hami.io", failurePolicy="Ignore"))
    assert "kubectl delete mutatingwebhookconfiguration another" in finding(changes, "old-webhook")["fix"]


def test_hamis_opt_out_on_a_namespace_is_a_warning_that_its_fix_ends(changes):
    changes.cluster.kubectl("label", "namespace", "default", "hami.io/webhook=ignore")
    changes.undo.callback(changes.cluster.kubectl, "label", "namespace", "default", "hami.io/webhook-")

    found = finding(changes, "ignored-opt-out", "places GPU pods in default")
    changes.cluster.kubectl(*found["fix"].split("`")[1].split()[1:])

    assert found["severity"] == "warning"
    findings(changes)


def test_an_unknown_webhook_that_takes_gpu_pods(changes):
    async def reroute(request):
        review = await request.json()
        patch = json.dumps([{"op": "add", "path": "/spec/schedulerName", "value": "theirs"}]).encode()
        answer = {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch).decode()}
        return web.json_response({**review, "response": {"uid": review["request"]["uid"], **answer}})

    identity, live, port = issue(["127.0.0.1"], datetime.now(UTC), timedelta(days=1)), LiveContext(), free_port()
    live.load(identity)
    app = web.Application()
    app.router.add_post("/", reroute)

    async def listen():
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=live.context).start()
        return runner

    call = changes.cluster.plane.background.call
    runner = call(listen())
    changes.undo.callback(lambda: call(runner.cleanup()))
    client = {"url": f"https://127.0.0.1:{port}/", "caBundle": base64.b64encode(to_pem(identity.authorities)).decode()}
    changes.create(foreign_hook("renamed.example.com", failurePolicy="Ignore", clientConfig=client))
    finding(changes, "old-webhook", "gives GPU pods to the scheduler theirs")


def test_hooks_rendered_from_other_settings(changes):
    if not fail_closed(changes):
        pytest.skip("hooks have no match conditions before Kubernetes 1.30")

    def rename(configuration):
        configuration.update(json.loads(json.dumps(configuration).replace("nvidia.com/gpumem", "example.com/memory")))
        del configuration["webhooks"][1:]

    for kind in ("mutating", "validating"):
        changes.edit(hooks_path(kind), rename)
    finding(changes, "settings-differ", "they do not match nvidia.com/gpumem")


def test_another_webhook_that_is_down(changes):
    changes.create(foreign_hook("policy.example.com", failurePolicy="Fail"))
    finding(changes, "other-webhook", "policy.example.com")
    changes.api.delete(object_path("admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations", "another"))
    findings(changes)


@pytest.mark.parametrize(
    "container", [{"name": "vgpu-scheduler-extender"}, {"image": "example.com/acs/k8s-gpushare-schd-extender:1.11"}]
)
def test_an_old_scheduler_that_still_runs(changes, container):
    foreign_pod(changes, "old", **container)
    finding(changes, "old-scheduler", "pod default/old")


def test_a_plugin_known_to_rewrite_whole_pods(changes):
    foreign_pod(changes, "vgpu", image="volcanosh/volcano-device-plugin:latest", command=["volcano-vgpu-device-plugin"])
    findings(changes)
    foreign_pod(changes, "gpushare", image="example.com/acs/k8s-gpushare-plugin:v2-1.11-aff8a23")
    assert finding(changes, "plugin-rewrites-pods", "aff8a23")["nodes"] == ["gpu-1"]


def test_any_plugin_whose_rewrite_of_a_pod_was_refused(changes):
    changes.create(gpu_pod("victim", nodeName="gpu-1", os={"name": "linux"}))
    pod, path = changes.cluster.wait_running("victim"), pod_path("default", "victim")
    del pod["spec"]["os"]
    with pytest.raises(Refused) as refusal:
        changes.cluster.plane.background.call(changes.api.kube.request("PUT", path, pod))
    message = f"Pod was rejected: Allocate failed due to rpc error: code = Unknown desc = {refusal.value}"
    failed = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message}
    changes.api.patch(f"{path}/status", {"status": failed})
    assert finding(changes, "plugin-rewrites-pods", "default/victim")["severity"] == "problem"


def test_a_takeover_that_another_systems_webhook_held_up(changes, monkeypatch):
    cluster = changes.cluster
    monkeypatch.setattr(fencing, "LONGEST_BINDING_SECONDS", 2)
    cluster.plane.create_namespace("hooked")
    cluster.create(gpu_pod("waits", 1024, namespace="hooked", nodeSelector={"no": "node"}))
    with dead_webhook(cluster, "waits", "pods", "pods/status"):
        cluster.plane.background.call(
            fencing.void_older_bindings(cluster.api.kube, Settings(), cluster.sandbox.install)
        )
    assert "hooked/waits" in finding(changes, "takeover-held-up", "team.example.com")["problem"]


def test_a_scheduler_that_is_down(changes):
    sandbox = changes.cluster.sandbox
    changes.undo.callback(sandbox.wait_until_ready)
    changes.undo.callback(sandbox.replicas[0].scheduler.start)
    sandbox.replicas[0].scheduler.stop()
    changes.install_workload("Deployment", SCHEDULER, lambda spec: spec["nodeSelector"].update(pool="system"))
    finding(changes, "scheduler-down", "nobody holds Lease gpuslice-system/gpuslice-scheduler, and pod gpuslice-")
    changes.api.patch(own_path("apps/v1", "deployments", SCHEDULER), {"spec": {"replicas": 0}})
    assert "scale deploy/gpuslice-scheduler" in finding(changes, "scheduler-down", "scaled to 0")["fix"]


def test_an_alias_whose_old_scheduler_still_runs(changes, use_cluster):
    # From here on, each test sets up its own install.
    cluster = use_cluster({"schedulerAliases": ["hami-scheduler"], "dialects": ["hami", "tencent"]})
    findings(changes)
    old = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [{"schedulerName": "hami-scheduler"}],
        "leaderElection": {"leaderElect": True, "resourceName": "hami-scheduler", "resourceNamespace": "kube-system"},
    }
    changes.undo.callback(
        cluster.api.delete, object_path("coordination.k8s.io/v1", "leases", "hami-scheduler", "kube-system")
    )
    process = cluster.plane.start_scheduler("old-scheduler", old)
    changes.undo.callback(process.stop)
    assert "schedulerAliases" in finding(changes, "alias-still-served", "holds Lease kube-system/hami-scheduler")["fix"]
    process.stop()
    findings(changes)
    foreign_pod(changes, "old", args=["--scheduler-name=hami-scheduler"])
    finding(changes, "alias-still-served", "pod default/old runs")


def test_a_hand_over_that_another_systems_webhook_blocks_evicts_nobody(changes, use_cluster):
    with Stage(use_cluster, Hami, {"handoverSeconds": 1}) as stage:
        cluster = stage.cluster
        cluster.plane.create_namespace("hooked")
        cluster.create(stage.pod("waits", namespace="hooked", nodeSelector={"no": "node"}))
        with dead_webhook(cluster, "waits", "pods"):
            holder = cluster.create(stage.pod("holder", namespace="hooked"))
            cluster.wait_placed("holder", "hooked")
            stage.player.report(holder, phase="Running", startTime=holder["metadata"]["creationTimestamp"])
            blocked = finding(changes, "handover-blocked", "team.example.com")
            assert "hooked/holder" in blocked["problem"] and blocked["nodes"] == ["main"]
            assert "deletionTimestamp" not in cluster.pod("holder", "hooked")["metadata"]
        stage.admit(stage.place("next"))
        findings(changes)


def test_another_systems_plugin_is_judged_by_the_same_checks(changes, use_cluster):
    theirs = {"aliyun.com/gpu-mem": "32", "aliyun.com/gpu-count": "2"}
    nodes = [Node("a", labels=HAS_GPUS, capacity=theirs)]
    cluster = use_cluster({"devicePlugin": "aliyun", "dialects": ["aliyun"]}, nodes)
    findings(changes)
    cluster.create(gpu_pod("tenant", {"aliyun.com/gpu-mem": 4}))
    cluster.wait_placed("tenant")
    assert [card["grantedMiB"] for card in run_json(cluster.kubeconfig, "status")["nodes"][0]["cards"]] == [4096, 0]
    changes.add_nodes(Node("b", labels=HAS_GPUS))
    assert "devicePlugin: aliyun" in finding(changes, "plugin-absent")["fix"]

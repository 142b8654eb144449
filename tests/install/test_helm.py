"""The image and the chart as an operator uses them: every part of gpuslice is a pod on a real kubelet."""

import json
import threading
from contextlib import contextmanager

import pytest

from gpuslice.core.chart import chart_directory
from gpuslice.core.inventory import Inventory
from gpuslice.core.names import INVENTORY, SLOT, VERIFY, Install
from gpuslice.core.rawjson import annotations_of
from gpuslice.core.settings.install import settings_from
from gpuslice.kube.errors import KubeError, Refused
from gpuslice.kube.paths import node_path, object_path, pod_path
from gpuslice.sandbox.authority import Authority
from gpuslice.sandbox.control_plane import ControlPlane
from gpuslice.sandbox.kubelet import driver
from gpuslice.sandbox.nodes import parse_node
from gpuslice.sandbox.real_node import RealNode
from tests.cluster import Cluster, container, gpu_pod, wait_for
from tests.deviceplugin.real_node import assert_reports_only, self_checking_pod
from tests.install.images import IMAGE, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.kubelet, pytest.mark.timeout(1800)]

_NAMESPACE = Install().namespace
_SECRET = object_path("v1", "secrets", Install().certificate_secret, _NAMESPACE)
_KINDS = (
    "deployments,daemonsets,pods,services,configmaps,secrets,serviceaccounts,roles,rolebindings,poddisruptionbudgets,"
    "clusterroles,clusterrolebindings,mutatingwebhookconfigurations,validatingwebhookconfigurations,"
    "podtemplates,resourcequotas,flowschemas"
)


@pytest.fixture(scope="module")
def cluster(binaries, builder, image):
    real = RealNode([parse_node("gpu-1=2x16384")])
    archives = [
        image.archive,
        builder.image_of_program(
            f"registry.k8s.io/kube-scheduler:v{binaries.version}", binaries.path("kube-scheduler")
        ),
    ]
    with ControlPlane(binaries, api_server_flags=real.api_server_flags) as plane, real.running(plane) as node:
        for archive in archives:
            node.import_image(archive)
        plane.api.patch(node_path("gpu-1"), {"metadata": {"labels": {"nvidia.com/gpu.present": "true"}}})
        cluster = Cluster(plane)
        cluster.node = node
        yield cluster


@contextmanager
def explaining_failure(cluster):
    try:
        yield
    except Exception:
        print(cluster.kubectl("get", "pods,events", "-n", _NAMESPACE).stdout)
        selector = "--selector=app.kubernetes.io/name=gpuslice"
        print(cluster.kubectl("logs", "-n", _NAMESPACE, selector, "--all-containers", "--prefix", check=False).stdout)
        raise


def helm(cluster, verb, values):
    options = [f"--namespace={_NAMESPACE}", "--values=-", "--wait", "--timeout=4m"]
    creating = ["--create-namespace"] if verb == "install" else []
    cluster.plane.run("helm", verb, "gpuslice", chart_directory(), *options, *creating, stdin=json.dumps(values))
    wait_until_rolled_out(cluster)


def wait_until_rolled_out(cluster):
    for workload in ("deployment/gpuslice-scheduler", "daemonset/gpuslice-device-plugin"):
        cluster.kubectl("rollout", "status", "-n", _NAMESPACE, workload, "--timeout=4m")
    wait_for(lambda: len(cluster.pods(_NAMESPACE)) == 3, "the old pods to go")
    wait_for(lambda: cluster.api.get(node_path("gpu-1"))["status"]["allocatable"].get(SLOT, "0") != "0", "slots")


def uninstall(cluster):
    cluster.plane.run("helm", "uninstall", "gpuslice", f"--namespace={_NAMESPACE}", "--wait")
    wait_until_gone(cluster)


def wait_until_gone(cluster):
    ours = ["get", _KINDS, "--all-namespaces", "--selector=app.kubernetes.io/name=gpuslice", "-o", "name"]
    wait_for(lambda: not cluster.kubectl(*ours).stdout, "every object of the release to go")


def assert_a_gpu_pod_runs_on_its_card(cluster, name):
    script = "echo $GPUSLICE_GPUS $GPUSLICE_MEMORY_MIB; exec sleep 3600"
    cluster.create(gpu_pod(name, containers=[container("main", 2048, command=["sh", "-c", script])]))
    cluster.wait_running(name, timeout=120)
    printed = wait_for(lambda: cluster.kubectl("logs", name).stdout, f"{name} to print")
    assert printed.split() == [cluster.wait_placed(name).containers["main"][0].uuid, "2048"]

    def used():
        pods = json.loads(cluster.gpuslice("top", "pods", "-o", "json").stdout)["pods"]
        return next(pod["memoryMiB"]["used"] for pod in pods if pod["name"] == name)

    wait_for(lambda: used() == 0, "`top` to hear from the plugin that it uses nothing")


def our_pods(cluster):
    return {pod["metadata"]["uid"] for pod in cluster.pods(_NAMESPACE)}


@contextmanager
def steady_admission_calls(cluster):
    """Yields the list of outcomes: the scheduler that each dry run was routed to, or its error."""
    outcomes, done = [], threading.Event()

    def call():
        while not done.wait(0.05):
            try:
                outcomes.append(cluster.create(gpu_pod("probe", 1024), dry_run=True)["spec"]["schedulerName"])
            except KubeError as error:
                outcomes.append(str(error))

    callers = [threading.Thread(target=call) for _ in range(3)]
    for caller in callers:
        caller.start()
    try:
        yield outcomes
    finally:
        done.set()
        for caller in callers:
            caller.join()


def test_install_upgrade_and_uninstall(cluster):
    with explaining_failure(cluster):
        helm(cluster, "install", {})
        assert_a_gpu_pod_runs_on_its_card(cluster, "first")
        with pytest.raises(Refused, match="can never fit"):
            cluster.create(gpu_pod("huge", 99999))
        serve = ["exec", "-n", _NAMESPACE, "deployment/gpuslice-scheduler", "--", "python3", "-c"]
        rights = cluster.kubectl(*serve, "import os; print(os.getuid(), bool(os.statvfs('/').f_flag & os.ST_RDONLY))")
        assert rights.stdout.split() == ["65532", "True"]
        doctor = cluster.gpuslice("doctor")
        assert doctor.returncode == 0, doctor.stdout + doctor.stderr

        certificates, pods = cluster.api.get(_SECRET)["data"], our_pods(cluster)
        settings = {"headroomMiB": 384}
        with steady_admission_calls(cluster) as outcomes:
            helm(cluster, "upgrade", {})
            assert our_pods(cluster) == pods
            helm(cluster, "upgrade", {"settings": settings})
        assert len(outcomes) > 100
        assert set(outcomes) == {"gpuslice"}
        assert cluster.api.get(_SECRET)["data"] == certificates
        assert our_pods(cluster).isdisjoint(pods)
        assert not any(s["restartCount"] for p in cluster.pods(_NAMESPACE) for s in p["status"]["containerStatuses"])
        with pytest.raises(Refused, match="16000"):
            cluster.create(gpu_pod("whole", 16384))
        inventory = Inventory.decode(annotations_of(cluster.api.get(node_path("gpu-1")))[INVENTORY])
        assert inventory.settings_digest == settings_from(settings).digest
        assert_a_gpu_pod_runs_on_its_card(cluster, "second")
        print(f"{len(outcomes)} admission calls during the upgrades, none dropped")

    uninstall(cluster)
    assert cluster.create(gpu_pod("after", 1024))["spec"]["schedulerName"] == "default-scheduler"
    cluster.create(gpu_pod("plain"))
    cluster.wait_running("plain")
    for name in ("first", "second"):
        status = cluster.pod(name)["status"]["containerStatuses"][0]
        assert status["ready"] and not status["restartCount"]
    for name in ("first", "second", "after", "plain"):
        cluster.delete(name)


@pytest.mark.parametrize("layout", ["OPERATOR", "GKE", "HOST"])
def test_the_daemon_set_gives_forty_pods_their_cards_from_a_driver_that_arrives_after_it(cluster, layout):
    def inventory():
        return Inventory.decode(annotations_of(cluster.api.get(node_path("gpu-1")))[INVENTORY])

    cluster.node.driver.remove()
    with explaining_failure(cluster):
        helm(cluster, "install", {})
        wait_for(lambda: "NVIDIA's driver" in str(inventory().warnings) and not inventory().cards, "the reason")
        cluster.node.driver.install(getattr(driver, layout))
        minors = dict(zip((card.uuid for card in cluster.node.nvml.cards), cluster.node.nvml.minors, strict=True))
        wait_for(lambda: len(inventory().cards) == len(minors), "the plugin to find the driver")

        names = [f"burst-{n}" for n in range(40)]
        cluster.create_all(self_checking_pod(name, 700 + n) for n, name in enumerate(names))
        given = {name: cluster.wait_placed(name).containers["main"][0].uuid for name in names}
        assert set(given.values()) == minors.keys()
        for name, uuid in given.items():
            report = wait_for(lambda: cluster.node.container_log("default", name, "main").splitlines()[1:], name, 300)  # noqa: B023
            assert_reports_only(report[0], uuid, minors[uuid])
        assert not any(s["restartCount"] for p in cluster.pods(_NAMESPACE) for s in p["status"]["containerStatuses"])
        cluster.api.delete(pod_path("default"))
        wait_for(lambda: not cluster.pods(), "the pods to go")
    uninstall(cluster)


def test_helm_test_passes_fails_with_the_fix_and_keeps_no_rights(cluster):
    def helm_test():
        done = cluster.plane.run("helm", "test", "gpuslice", f"--namespace={_NAMESPACE}", "--logs", check=False)
        ours = "serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
        assert "gpuslice-test" not in cluster.kubectl("get", ours, "--all-namespaces", "-o", "name").stdout
        wait_for(lambda: not cluster.pods(_NAMESPACE, VERIFY), "the trial pod to go")
        return done

    with explaining_failure(cluster):
        helm(cluster, "install", {})
        passed = helm_test()
        assert passed.returncode == 0 and "ok       gpu-1: opens /dev/nvidia" in passed.stdout, passed
        with cluster.node.nvml.change() as cards:
            for card in cards:
                card.processes = {1: card.memory_mib}
        try:
            failed = helm_test()
        finally:
            with cluster.node.nvml.change() as cards:
                for card in cards:
                    card.processes = {}
        assert failed.returncode and "uses more than its share" in failed.stdout, failed
    cluster.delete("gpuslice-test", _NAMESPACE)
    uninstall(cluster)


def test_with_enforcement_the_images_library_holds_a_container_to_its_share(cluster):
    script = """if True:
        from ctypes import byref, c_uint64
        from gpuslice.deviceplugin.devices import cuda
        cuda.use(*cuda.devices().values())
        results = [cuda.function("cuMemAlloc_v2")(byref(c_uint64()), 1 << 30) for _ in range(2)]
        print("results:", *results, "of", cuda.make("cuDeviceTotalMem_v2", 0) >> 20)
    """
    command = ["env", "-i", "/opt/gpuslice/bin/python", "-c", script]
    rights = {"readOnlyRootFilesystem": True, "runAsNonRoot": True}
    main = {**container("main", 2048, image=IMAGE, command=command), "securityContext": rights}
    with explaining_failure(cluster):
        helm(cluster, "install", {"settings": {"plugin": {"enforce": ["memory"]}}})
        cluster.create(gpu_pod("held", containers=[main], restartPolicy="Never"))
        wait_for(lambda: cluster.pod("held")["status"]["phase"] in ("Succeeded", "Failed"), "the pod to end", 120)
        refusal, results = sorted(cluster.kubectl("logs", "held").stdout.splitlines())
        assert refusal.startswith("gpuslice: refused cuMemAlloc_v2")
        assert results == "results: 0 2 of 2048"
        tested = cluster.plane.run("helm", "test", "gpuslice", f"--namespace={_NAMESPACE}", "--logs", check=False)
        assert tested.returncode == 0 and "the library refuses more" in " ".join(tested.stdout.split()), tested
    cluster.delete("held")
    cluster.delete("gpuslice-test", _NAMESPACE)
    uninstall(cluster)


def test_an_operators_own_certificate_serves_the_hooks(cluster):
    authority = Authority()
    pair = authority.server([f"gpuslice.{_NAMESPACE}.svc"], [])
    files = {"tls.crt": pair.certificate, "tls.key": pair.key, "ca.crt": authority.certificate}
    cluster.plane.create_namespace(_NAMESPACE)
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine", "namespace": _NAMESPACE}}
    cluster.create({**secret, "stringData": {name: pem.decode() for name, pem in files.items()}})
    with explaining_failure(cluster):
        helm(cluster, "install", {"tls": {"source": "secret", "secretName": "mine"}})
        assert_a_gpu_pod_runs_on_its_card(cluster, "own-certificate")
    assert cluster.api.find(_SECRET) is None
    cluster.delete("own-certificate")
    uninstall(cluster)


def test_the_plain_yaml_installs(cluster):
    text = (ROOT / "manifests" / "gpuslice.yaml").read_text()
    if not any(f"kube-scheduler:v{cluster.plane.binaries.version}" in line for line in text.splitlines()):
        pytest.skip("the plain YAML is rendered for another version of Kubernetes")
    with explaining_failure(cluster):
        cluster.kubectl("apply", "-f", "-", stdin=text)
        wait_until_rolled_out(cluster)
        assert_a_gpu_pod_runs_on_its_card(cluster, "no-helm")
        certificates = cluster.api.get(_SECRET)["data"]
        cluster.kubectl("apply", "-f", "-", stdin=text)
        assert cluster.api.get(_SECRET)["data"] == certificates
        assert cluster.create(gpu_pod("probe", 1024), dry_run=True)["spec"]["schedulerName"] == "gpuslice"
    cluster.delete("no-helm")
    cluster.kubectl("delete", "-f", "-", stdin=text)
    wait_until_gone(cluster)

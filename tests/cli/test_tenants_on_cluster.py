"""What `status`, `top`, `explain` and `doctor` show an operator, and a tenant with a built-in role in one namespace."""

import json

import pytest

from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.kube.paths import object_path
from tests.cli.support import changing, run, run_json
from tests.cluster import gpu_pod, wait_for

RBAC = "rbac.authorization.k8s.io"
NATIVE = f"requests.{names.TOTAL_MEMORY}"
LIMITED = "This view is limited to namespace team-a: you may not list nodes or other namespaces' pods."
VIEWS = (["status"], ["top", "cards"], ["top", "pods"], ["top", "namespaces"])


def quota(namespace, hard):
    metadata = {"name": "gpu", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}}


@pytest.fixture(scope="module")
def teams(installed):
    with changing(installed) as changes:
        for namespace in ("team-a", "team-b", "team-c"):
            installed.plane.create_namespace(namespace)
        installed.create(quota("team-a", {"limits.nvidia.com/gpumem": "40000", NATIVE: "40Gi"}))
        installed.create(quota("team-c", {"limits.nvidia.com/gpucores": "50"}))
        path = object_path("v1", "resourcequotas", "gpu", "team-a")
        wait_for(lambda: installed.api.get(path)["status"].get("used"), "the quota's status")
        for namespace, name, mib in (("team-a", "mine", 10240), ("team-b", "theirs", 12288)):
            installed.create(gpu_pod(name, mib, namespace=namespace))
            installed.wait_running(name, namespace)
        installed.create(gpu_pod("next", 8192, namespace="team-a"))
        installed.wait_unschedulable("next", "team-a")
        yield changes


def bind(changes, role, subject, user):
    role_ref = {"apiGroup": RBAC, "kind": "ClusterRole", "name": role}
    metadata = {"name": role, "namespace": "team-a"}
    changes.create(
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": "RoleBinding",
            "metadata": metadata,
            "roleRef": role_ref,
            "subjects": [subject],
        }
    )
    question = {"user": user, "resourceAttributes": {"verb": "list", "resource": "pods", "namespace": "team-a"}}
    reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    wait_for(lambda: changes.api.create(reviews, {"spec": question})["status"]["allowed"], "the role to take effect")


@pytest.fixture(scope="module")
def editor(teams):
    """A ServiceAccount's token, whose context names its namespace."""
    bind(teams, "edit", {"kind": "ServiceAccount", "name": "default"}, "system:serviceaccount:team-a:default")
    path = teams.cluster.plane.kubeconfig_for("team-a", "default")
    config = json.loads(path.read_text())
    config["contexts"][0]["context"]["namespace"] = "team-a"
    path.write_text(json.dumps(config))
    return path


@pytest.fixture(scope="module")
def viewer(teams):
    """A client certificate, whose context names no namespace."""
    bind(teams, "view", {"kind": "User", "name": "viewer"}, "viewer")
    return teams.cluster.plane.kubeconfig_as("viewer")


def test_an_operator_sees_every_namespace_with_its_quota(teams):
    report = run_json(teams.cluster.kubeconfig, "top", "ns")
    assert not report["limited"] and report["notes"][0].startswith("Use is unknown: simulated nodes")
    rows = {
        row["name"]: (row["memoryMiB"]["granted"], row["waiting"], [(q["charged"], q["hard"]) for q in row["quotas"]])
        for row in report["namespaces"]
    }
    # Kubernetes charges a pod that waits, and the allocator does not.
    assert rows == {
        "team-b": (12288, 0, []),
        "team-a": (10240, 1, [(10240, 40000), (18432, 40960)]),
        "team-c": (0, 0, [(0, 50)]),
    }


def test_namespaces_are_chosen_as_in_kubectl(teams):
    def shown(kind, *arguments):
        return [
            row["memoryMiB"]["granted"] for row in run_json(teams.cluster.kubeconfig, "top", kind, *arguments)[kind]
        ]

    assert (shown("pods"), shown("pods", "-n", "team-a"), shown("pods", "-A")) == ([], [10240], [12288, 10240])
    assert (sorted(shown("cards")), shown("cards", "-n", "team-b")) == ([10240, 12288], [12288])
    assert run(teams.cluster.kubeconfig, "top", "pods").stdout == "No pod in namespace default holds a share.\n"
    with pytest.raises(GpusliceError, match="write cards, pods or namespaces"):
        run(teams.cluster.kubeconfig, "top", "nodes")
    with pytest.raises(GpusliceError, match="'team-a/mine' is no namespace's name"):
        run(teams.cluster.kubeconfig, "status", "-n", "team-a/mine")


@pytest.mark.parametrize(
    "arguments",
    ["pods mine -n team-a", "pods mine -A", "pods team-a/mine", "namespaces team-a"],
)
def test_a_name_chooses_one_row(teams, arguments):
    kind, *rest = arguments.split()
    (row,) = run_json(teams.cluster.kubeconfig, "top", kind, *rest)[kind]
    assert row["memoryMiB"]["granted"] == 10240


def test_a_name_chooses_a_nodes_cards_and_one_that_matches_nothing_is_an_error(teams):
    kubeconfig = teams.cluster.kubeconfig
    cards = run_json(kubeconfig, "top", "cards")["cards"]
    node = cards[0]["node"]
    assert run_json(kubeconfig, "top", "cards", node)["cards"] == [card for card in cards if card["node"] == node]
    with pytest.raises(GpusliceError, match=r"^no node 'nope' has a card; leave out"):
        run(kubeconfig, "top", "cards", "nope")
    with pytest.raises(GpusliceError, match=r"^no pod 'next' in namespace 'team-a' holds a share; .*gpuslice explain"):
        run(kubeconfig, "top", "pods", "team-a/next")


@pytest.mark.parametrize("view", [["status"], ["top", "pods"], ["explain", "next"]], ids=" ".join)
def test_an_operator_can_look_as_a_tenant_and_a_tenant_as_nobody_else(teams, viewer, view):
    arguments = [*view, "-n", "team-a", "--as"]
    text = run(teams.cluster.kubeconfig, *arguments, "viewer").stdout
    assert LIMITED in text or 'User "viewer" cannot list resource "nodes"' in text
    with pytest.raises(GpusliceError, match=r'^permission denied: User "viewer" cannot impersonate'):
        run(viewer, *arguments, "admin")


@pytest.mark.parametrize("view", [*VIEWS, ["top", "pods", "-A"]], ids=" ".join)
def test_a_tenant_sees_their_own_namespace_and_is_told_so(editor, view):
    text = run(editor, *view).stdout
    assert "10240 MiB granted" in text and LIMITED in text
    assert not any(word in text for word in ("team-b", "theirs", "12288", "403", "ConfigMap", "lost"))


def test_a_tenants_status_has_the_schedulers_reason_and_their_top_has_the_quota(viewer):
    report = run_json(viewer, "status", "-n", "team-a")
    assert report["limited"] and report["namespace"] == "gpuslice-system"
    assert "most free on one card is 6144 MiB" in report["waiting"][0]["reason"]
    (row,) = run_json(viewer, "top", "namespaces", "-n", "team-a")["namespaces"]
    assert (row["waiting"], [each["hard"] for each in row["quotas"]]) == (1, [40000, 40960])


@pytest.mark.parametrize("view", VIEWS, ids=" ".join)
def test_a_tenant_who_cannot_read_the_settings_still_sees_their_grants(editor, view):
    text = run(editor, *view, env={"GPUSLICE_INSTALL_NAMESPACE": "elsewhere"}).stdout
    assert "10240 MiB granted" in text and "ConfigMap elsewhere/gpuslice-settings" in text
    assert "name it with --install-namespace" in text


def test_a_tenant_can_name_another_install_and_gets_its_settings(teams, editor):
    data = {"settings.yaml": "dialects: [{base: hami, memory: example.com/mib}]"}
    metadata = {"name": "second-settings", "namespace": "team-a"}
    teams.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    report = run_json(editor, "top", "ns", "--install-namespace", "team-a", "--release", "second")
    assert [each["key"] for each in report["namespaces"][0]["quotas"]] == [NATIVE]
    assert (report["release"], report["namespace"], report["notes"][0]) == ("second", "team-a", LIMITED)
    assert "Service team-a/second" in report["notes"][1]


@pytest.mark.parametrize("view", VIEWS, ids=" ".join)
def test_another_namespace_is_a_clear_error(editor, viewer, view):
    with pytest.raises(GpusliceError, match=r"^you may not list pods in namespace 'team-b'; name one of yours with -n"):
        run(editor, *view, "-n", "team-b")
    with pytest.raises(GpusliceError, match="in namespace 'default'; name one of yours"):
        run(viewer, *view)


def test_explain_and_doctor_tell_a_tenant_what_they_lack(editor):
    text = run(editor, "explain", "next").stdout
    assert "most free on one card is 6144 MiB" in text and 'cannot list resource "nodes"' in text and "403" not in text
    assert run_json(editor, "explain", "mine")["state"] == "running"
    with pytest.raises(
        GpusliceError, match=r'^permission denied: .* in the namespace "team-b"; check --context and -n'
    ):
        run(editor, "explain", "team-b/theirs")
    with pytest.raises(GpusliceError, match=r"^permission denied: .* at the cluster scope; .*`gpuslice status`"):
        run(editor, "doctor")

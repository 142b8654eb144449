"""The API server admits every example, and every manifest in the manual, under Pod Security `restricted`."""

import copy

import pytest
import yaml

from gpuslice.core.settings.install import Settings
from gpuslice.kube.errors import Refused
from tests.cluster import IMAGE, wait_for
from tests.docs.pages import NODES, PAGES, ROOT, blocks
from webhook.templates.kinds import templates_in, workload_kind

NAMESPACE = "restricted-examples"
WITHOUT_PODS = ("Application", "Namespace", "ResourceQuota", "RoleBinding")


def manifests():
    """Every object that is or makes a pod."""
    texts = [(file, file.read_text()) for file in sorted((ROOT / "examples").rglob("*.y*ml"))]
    texts += [(page, text) for page in PAGES for text in blocks(page, "yaml")]
    for file, text in texts:
        for obj in yaml.safe_load_all(text):
            is_kueues = "kueue.x-k8s.io/" in str(obj.get("apiVersion")) if isinstance(obj, dict) else False
            is_plain_service = "apiVersion" in obj and (obj["apiVersion"], obj["kind"]) == ("v1", "Service")
            if "apiVersion" in obj and obj["kind"] not in WITHOUT_PODS and not (is_kueues or is_plain_service):
                yield pytest.param(obj, id=f"{file.relative_to(ROOT)}:{obj['metadata']['name']}")


def pod_of(obj):
    """The pod that the object gives. Pod Security refuses only pods, and knows no custom kind."""
    spec = obj["spec"]
    if obj["kind"] != "Pod":
        kind = workload_kind(obj["apiVersion"].rpartition("/")[0], obj["kind"], Settings())
        (spec,) = (template.spec for template in templates_in(obj, kind))
    # Knative and KServe fill in a missing name and image, and keep their own keys out of the pod.
    containers = [{"name": "main", "image": IMAGE, **each} for each in copy.deepcopy(spec["containers"])]
    # The page that uses a PriorityClass creates it.
    spec = {key: value for key, value in spec.items() if key != "priorityClassName"}
    metadata = {"name": obj["metadata"]["name"], "namespace": NAMESPACE}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {**spec, "containers": containers}}


@pytest.fixture(scope="module")
def restricted(use_cluster):
    cluster = use_cluster(nodes=NODES)
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    cluster.api.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": labels}})
    wait_for(lambda: cluster.api.find(f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/default"), "a service account")
    return cluster


@pytest.mark.parametrize("obj", list(manifests()))
def test_its_pod_is_admitted_and_would_not_be_without_its_security_context(restricted, obj):
    pod = pod_of(obj)

    assert restricted.create(pod, dry_run=True)["spec"]["schedulerName"] == "gpuslice"

    pod["spec"]["containers"][0].pop("securityContext")
    with pytest.raises(Refused, match='violates PodSecurity "restricted'):
        restricted.create(pod, dry_run=True)


@pytest.mark.parametrize("obj", [each for each in manifests() if each.values[0]["kind"] in ("Deployment", "Job")])
def test_a_workload_draws_a_warning_only_without_its_security_context(restricted, obj):
    def warnings(workload):
        return restricted.kubectl("create", "--dry-run=server", "-n", NAMESPACE, "-f-", stdin=workload).stderr

    assert "PodSecurity" not in warnings(obj)

    obj = copy.deepcopy(obj)
    obj["spec"]["template"]["spec"]["containers"][0].pop("securityContext")
    assert "would violate PodSecurity" in warnings(obj)

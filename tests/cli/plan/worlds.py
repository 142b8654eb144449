"""Manifests, and a cluster made of objects, for plans that need no API server."""

from dataclasses import replace

from allocator.query.listing import Listing
from allocator.scheduling.placer import Placer
from gpuslice.cli.manifest_files import Manifest
from gpuslice.cli.plan.applying import as_applied
from gpuslice.cli.plan.nodes import imagined, parse_added
from gpuslice.cli.plan.reading import Cluster, as_created
from gpuslice.cli.plan.report import report_of
from gpuslice.core import names
from gpuslice.core.documents import load_documents
from gpuslice.core.names import Install
from tests import builders
from tests.cluster import gpu_pod
from webhook.review import Present

CARD = 16384


def template(name, limits, annotations=None, **spec):
    pod = gpu_pod(name, limits, annotations=annotations, labels={"app": name}, **spec)
    return {"metadata": {key: pod["metadata"][key] for key in ("labels", "annotations")}, "spec": pod["spec"]}


def deployment(name, limits, replicas=1, strategy=None, kind="Deployment", **spec):
    own = {"selector": {"matchLabels": {"app": name}}, "template": template(name, limits, **spec)}
    own |= {key: value for key, value in (("replicas", replicas), ("strategy", strategy)) if value is not None}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name, "namespace": "default"}, "spec": own}


def gang(name, limits, size, pods=None):
    own = template(name, limits, {names.GANG_SIZE: str(size)}, restartPolicy="Never")
    spec = {"parallelism": pods or size, "completions": pods or size, "template": own}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "namespace": "default"}, "spec": spec}


def quota(hard):
    metadata = {"name": "gpu", "namespace": "default", "uid": "uid-quota"}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}}


def owned(pod, owner="web", kind="ReplicaSet", **metadata):
    reference = {"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": f"uid-{owner}", "controller": True}
    metadata = {"creationTimestamp": "2026-01-01T00:00:00Z", **pod["metadata"], **metadata}
    return {**pod, "metadata": {**metadata, "ownerReferences": [reference]}, "status": {"phase": "Running"}}


def waiting(name, limits, second=0, **more):
    pod = builders.pod(name, limits, **more)
    return {**pod, "metadata": {**pod["metadata"], "creationTimestamp": f"2026-01-01T00:00:{second:02}Z"}}


def cluster_of(*objects, budgets=(), **settings):
    ledger = builders.ledger_of(*(each for each in objects if "hard" not in each["spec"]), **settings)
    for each in objects:
        if "hard" in each["spec"]:
            ledger.observe_quota(each)
    pods = {each["metadata"]["uid"]: each for each in objects if "containers" in each["spec"]}
    return Cluster(Install(), Listing(ledger, Placer(ledger), pods, list(budgets), {}, []))


def answer(cluster, *manifests, add=(), without=(), stored=()):
    """`stored` has the workloads that exist. A Deployment has one ReplicaSet, whose name ends in -1."""
    (document,) = load_documents(b"a: 1", "test.yaml")
    cluster = replace(
        cluster, applied=as_created([Manifest(m, "test.yaml", document, ()) for m in manifests], "default")
    )
    for applied in cluster.applied:
        for old in (each for each in stored if each["metadata"]["name"] == applied.review.object["metadata"]["name"]):
            name = old["metadata"]["name"]
            old = {**old, "metadata": {**old["metadata"], "uid": f"uid-{name}"}}
            replica_set = owned({"metadata": {"name": f"{name}-1", "uid": f"uid-{name}-1"}, "spec": old["spec"]}, name)
            present = Present(list(cluster.listing.pods.values()), [replica_set])
            update = {"object": as_applied(applied.review.object, old), "old_object": old, "present": present}
            if old["kind"] != "Deployment":
                update["present"], applied.pods = None, present.pods
            applied.review = replace(applied.review, operation="UPDATE", **update)
    return report_of(cluster, [imagined(each, cluster.listing) for each in parse_added(add)], without, 0)


def counts(report):
    """For each template: how many pods are wanted, how many fit, and how many more would."""
    templates = (template for each in report["workloads"] for template in each["templates"])
    return [(each["wanted"], each["fitting"], each["more"] and each["more"]["pods"]) for each in templates]


def reason(report, position=0):
    return report["workloads"][position]["templates"][0]["reason"]

"""Runs the commands in this process, and breaks an install in ways that are undone after the test."""

import json
from contextlib import ExitStack, contextmanager

from typer.testing import CliRunner

from gpuslice.cli.main import build_app
from gpuslice.core import names
from gpuslice.core.inventory import Inventory
from gpuslice.kube.paths import node_path, object_path
from gpuslice.sandbox.chart import find_object
from gpuslice.sandbox.nodes import Node, simulated_cards
from tests.cluster import wait_for

NAMESPACE = "gpuslice-system"


def run(kubeconfig, command, *arguments, env=None):
    """A GpusliceError is raised, not printed."""
    line = [command, *arguments, "--kubeconfig", str(kubeconfig)]
    return CliRunner().invoke(build_app(only=command), line, env=env, catch_exceptions=False)


def run_json(kubeconfig, command, *arguments):
    return json.loads(run(kubeconfig, command, *arguments, "-o", "json").stdout)


def gpu_node(name, sizes=(16384,), inventory=None, **more):
    """`inventory` holds further fields of the Inventory."""
    cards = simulated_cards(name, sizes, "Tesla T4")
    annotation = {names.INVENTORY: Inventory(**{"cards": cards, **(inventory or {})}).encode()}
    return Node(name, cards, annotations={**annotation, **more.pop("annotations", {})}, **more)


class Changes:
    """Cheaper than having the sandbox set up again, which restarts `serve`."""

    def __init__(self, cluster):
        self.cluster, self.api, self.undo = cluster, cluster.api, ExitStack()

    def add_nodes(self, *nodes):
        self.undo.callback(self.cluster.plane.nodes.remove, [node.name for node in nodes])
        self.cluster.plane.nodes.add(nodes)

    def create(self, obj):
        self.undo.callback(self.api.delete, self.api.path_of(obj))
        return self.cluster.create(obj)

    def edit(self, path, change):
        """`change` alters a copy of the object, which then replaces it."""
        original = self.api.get(path)
        self.undo.callback(self._put, path, original)
        changed = json.loads(json.dumps(original))
        change(changed)
        self._put(path, changed)

    def delete(self, path):
        self.undo.callback(self._put, path, self.api.get(path))
        self.api.delete(path)

    def install_workload(self, kind, name, change=lambda spec: None):
        """The chart's Deployment or DaemonSet, which the sandbox leaves out. `change` alters its pod spec."""
        workload = json.loads(json.dumps(find_object(self.cluster.sandbox.rendered, kind, name)))
        change(workload["spec"]["template"]["spec"])
        return self.create(workload)

    def reader(self, user, namespace, resources):
        """A kubeconfig that may read these resources in one namespace, or everywhere if that is None."""
        kind, rbac = "Role" if namespace else "ClusterRole", "rbac.authorization.k8s.io"
        common = {
            "apiVersion": f"{rbac}/v1",
            "metadata": {"name": user, **({"namespace": namespace} if namespace else {})},
        }
        rule = {"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list"]}
        self.create({**common, "kind": kind, "rules": [rule]})
        role = {"apiGroup": rbac, "kind": kind, "name": user}
        self.create({**common, "kind": f"{kind}Binding", "roleRef": role, "subjects": [{"kind": "User", "name": user}]})
        attributes = {"verb": "list", "resource": "pods", "namespace": namespace or ""}
        reviews, question = (
            "/apis/authorization.k8s.io/v1/subjectaccessreviews",
            {"user": user, "resourceAttributes": attributes},
        )
        wait_for(lambda: self.api.create(reviews, {"spec": question})["status"]["allowed"], "the role to take effect")
        return self.cluster.plane.kubeconfig_as(user)

    def grant(self, name, namespace, role, rules=None, kind="User"):
        """Binds a Role to a user or group, and creates it if there are `rules`."""
        common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": role, "namespace": namespace}}
        if rules:
            self.create({**common, "kind": "Role", "rules": rules})
        binding = {"roleRef": {"kind": "Role", "name": role}, "subjects": [{"kind": kind, "name": name}]}
        self.create({**common, "kind": "RoleBinding", **binding})
        rule = self.api.get(self.api.path_of({**common, "kind": "Role"}))["rules"][0]
        resource, _, subresource = rule["resources"][0].partition("/")
        asked = {"namespace": namespace, "verb": rule["verbs"][0], "resource": resource, "subresource": subresource}
        who = {"user": name} if kind == "User" else {"groups": [name]}
        question = {"spec": {**who, "resourceAttributes": {**asked, "name": rule.get("resourceNames", [""])[0]}}}
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        wait_for(lambda: self.api.create(reviews, question)["status"]["allowed"], "the role to take effect")

    def _put(self, path, obj):
        obj = {**obj, "metadata": {k: v for k, v in obj["metadata"].items() if k not in ("resourceVersion", "uid")}}
        if current := self.api.find(path):
            obj["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"]
            self.cluster.plane.background.call(self.api.kube.request("PUT", path, obj))
        else:
            self.cluster.create(obj)


@contextmanager
def changing(cluster):
    changes = Changes(cluster)
    with changes.undo:
        yield changes
    cluster.reset()


def own_path(api_version, plural, name):
    return object_path(api_version, plural, name, NAMESPACE)


def hooks_path(kind):
    return object_path("admissionregistration.k8s.io/v1", f"{kind}webhookconfigurations", "gpuslice")


def node_keys(cluster, name):
    """The annotations and extended resources that a node has."""
    node = cluster.api.get(node_path(name))
    keys = (*node["metadata"].get("annotations", {}), *node["status"]["capacity"], *node["status"]["allocatable"])
    return {key for key in keys if "/" in key}

"""Gives the API server's proxy a way to `serve` and the device plugin, which the sandbox runs outside any pod.

The proxy leads only to pods. So an empty pod on the real node's own network stands for each of the two.
"""

from gpuslice.core.names import Install
from gpuslice.core.pods import is_ready
from gpuslice.core.rawjson import Json, sequence
from gpuslice.core.usage_query import USAGE_PORT
from gpuslice.kube.paths import object_path, pod_path
from gpuslice.sandbox.control_plane import ControlPlane
from gpuslice.sandbox.kubelet import KubeletNode, images
from gpuslice.sandbox.kubelet.network import NODE_IP
from gpuslice.sandbox.kubelet.node import PLUGIN_STATUS_PORT
from gpuslice.sandbox.processes import LOOPBACK
from gpuslice.sandbox.waiting import wait_for

_USAGE_PORT_IN_NODE = 9403


def add_stand_in_pods(plane: ControlPlane, install: Install, node: KubeletNode, usage_port: int) -> None:
    """Creates the two pods, and waits until the Service leads to `usage_port` on the host's loopback."""
    node.network.forward((NODE_IP, _USAGE_PORT_IN_NODE), (LOOPBACK, usage_port))
    pods = [
        _pod(install, node.name, "scheduler", USAGE_PORT, _USAGE_PORT_IN_NODE),
        _pod(install, node.name, "device-plugin", "status", PLUGIN_STATUS_PORT),
    ]
    plane.api.create_all(pod_path(install.namespace), pods)
    endpoints = object_path("v1", "endpoints", install.service, install.namespace)

    def reachable() -> bool:
        listed = any("addresses" in subset for subset in sequence(plane.api.find(endpoints), "subsets"))
        return listed and all(is_ready(plane.api.get(plane.api.path_of(pod))) for pod in pods)

    wait_for(reachable, "the pods that stand for serve and the device plugin")


def _pod(install: Install, node: str, component: str, port_name: str, port: int) -> Json:
    container = {"name": "stand-in", "image": images.PAUSE, "ports": [{"name": port_name, "containerPort": port}]}
    name = f"{install.name}-{component}-stand-in"
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": install.namespace, "labels": install.labels(component)},
        "spec": {"nodeName": node, "hostNetwork": True, "terminationGracePeriodSeconds": 0, "containers": [container]},
    }

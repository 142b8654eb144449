"""Joins the real kubelet to a sandbox, and runs our device plugin on it under the chart's service account."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpuslice.core import names
from gpuslice.core.names import Install
from gpuslice.core.rawjson import mapping, sequence
from gpuslice.core.settings.install import Settings
from gpuslice.kube.paths import node_path
from gpuslice.sandbox import kubelet
from gpuslice.sandbox.components import API_SERVICE_IP
from gpuslice.sandbox.control_plane import ControlPlane
from gpuslice.sandbox.kubelet.nvml import StandInInstance
from gpuslice.sandbox.nodes import Node
from gpuslice.sandbox.waiting import SandboxError, wait_for


class RealNode:
    """The node with a real kubelet. It takes its name and card sizes from the first of `nodes`."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        if not nodes:
            raise SandboxError("--kubelet makes the first node real, and there is none; add --node gpu-1=2x16384")
        if reason := kubelet.why_unavailable():
            raise SandboxError(f"--kubelet cannot run here: {reason}")
        self.name = nodes[0].name
        self._instances = [card for card in nodes[0].cards if card.mig]
        self._cards_mib = [card.memory_mib for card in nodes[0].cards if not card.mig]
        if self._instances:
            self._cards_mib.append(sum(instance.memory_mib for instance in self._instances))
        self._runs_plugin = False

    api_server_flags = staticmethod(kubelet.api_server_flags)

    @contextmanager
    def running(self, plane: ControlPlane) -> Iterator[kubelet.KubeletNode]:
        """Runs kubelet for the length of the block, which begins once the Node is Ready."""

        def is_ready() -> bool:
            conditions = sequence(plane.api.find(node_path(self.name)), "status", "conditions")
            return any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)

        self._node = kubelet.KubeletNode(
            name=self.name,
            directory=plane.directory,
            kubelet=plane.binaries.path("kubelet"),
            kubeconfig=plane.kubeconfig,
            api_port=plane.port,
            service_ip=API_SERVICE_IP,
            cards_mib=self._cards_mib,
            feature_gates=plane.feature_gates,
        )
        with self._node:
            if self._instances:
                with self._node.nvml.change() as cards:
                    cards[-1].mig = True
                    cards[-1].instances = [
                        StandInInstance(each.uuid, each.memory_mib, compute_slices=1, gpu_instance=number)
                        for number, each in enumerate(self._instances, 1)
                    ]
            wait_for(is_ready, f"node {self.name} to be Ready")
            yield self._node

    def use_settings(self, plane: ControlPlane, install: Install, settings: Settings, settings_file: Path) -> None:
        """Restarts the device plugin with these settings, or only stops it if they name another plugin."""

        def has_slots() -> bool:
            offered = mapping(plane.api.get(node_path(self.name)), "status", "allocatable")
            return offered.get(names.SLOT) not in (None, "0")

        if self._runs_plugin:
            self._node.stop_plugin()
        self._runs_plugin = settings.uses_own_plugin
        if self._runs_plugin:
            self._node.start_plugin(settings_file, plane.kubeconfig_for(install.namespace, install.device_plugin))
            if self._cards_mib:
                wait_for(has_slots, f"node {self.name} to offer {names.SLOT}")

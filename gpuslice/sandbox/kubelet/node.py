"""The kubelet node: starts and stops its parts, and lets a caller reach inside."""

import base64
import http.client
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

import yaml

from gpuslice.sandbox.feature_gates import FeatureGates, feature_gate_flags
from gpuslice.sandbox.kubelet import configuration, images
from gpuslice.sandbox.kubelet.driver import StandInDriver
from gpuslice.sandbox.kubelet.machine import cni_folder, static_busybox, why_unavailable
from gpuslice.sandbox.kubelet.namespaces import Command, Namespaces, NodeProcess
from gpuslice.sandbox.kubelet.network import NODE_IP, Network
from gpuslice.sandbox.kubelet.nvml import StandInCard, StandInNvml
from gpuslice.sandbox.nodes import simulated_cards
from gpuslice.sandbox.processes import LOOPBACK
from gpuslice.sandbox.waiting import SandboxError, wait_for

PLUGIN_STATUS_PORT = 9402

# The plugin must find the driver by itself, and so must a container runtime.
_NO_LIBRARY_PATH = {"LD_LIBRARY_PATH": ""}


class KubeletNode:
    """A context manager that runs containerd and kubelet, with the stand-in driver, in private namespaces.

    Inside it, 127.0.0.1:`api_port` and `service_ip`:443 lead to the API server, so any kubeconfig works unchanged.
    The API server must have been started with `api_server_flags(directory)`.
    """

    def __init__(
        self,
        *,
        name: str,
        directory: Path,
        kubelet: Path,
        kubeconfig: Path,
        api_port: int,
        service_ip: str,
        cards_mib: Sequence[int],
        feature_gates: FeatureGates | None = None,
    ) -> None:
        self.name = name
        self._feature_gates = feature_gates or {}
        self._directory = directory
        self._own_directory = directory / "node"
        self._kubelet_binary = kubelet
        self._kubeconfig = kubeconfig
        self._api_port = api_port
        self._service_ip = service_ip
        # On real machines too, a card's device node need not be numbered as the card is.
        cards = [
            StandInCard(card.uuid, card.memory_mib, card.model, minor=(card.index + 1) % len(cards_mib))
            for card in simulated_cards(name, cards_mib)
        ]
        self.nvml = StandInNvml(self._own_directory / "nvml", cards)
        self.plugin: NodeProcess | None = None
        self._plugin_files: tuple[Path, Path] | None = None
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Starts the node, and returns once kubelet is healthy. It registers its Node a moment later."""
        if reason := why_unavailable():
            raise SandboxError(reason)
        self.nvml.directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as exits:
            self.namespaces = Namespaces(self._own_directory)
            exits.callback(self.namespaces.close)
            self.namespaces.open(self.name, self.nvml.directory, [NODE_IP, self._service_ip])
            for needed in (self._directory, self._kubelet_binary):
                if not self.path(needed.resolve()).exists():
                    raise SandboxError(
                        f"the node hides {needed}; set TMPDIR and XDG_CACHE_HOME to folders outside /run"
                    )
            self.network = Network(self.namespaces.init_pid)
            exits.callback(self.network.close)
            api_server = (LOOPBACK, self._api_port)
            self.network.open(self._directory, api_server, [api_server, (self._service_ip, 443)])
            exits.callback(self.nvml.kernel_module.close)
            self.driver = StandInDriver(self.namespaces, self.nvml)
            self.driver.install()
            self._start_containerd()
            self.start_kubelet()
            self._exits = exits.pop_all()

    def stop(self) -> None:
        self._exits.close()

    def _start_containerd(self) -> None:
        cni, busybox = cni_folder(), static_busybox()
        assert cni and busybox
        self.write("/etc/cni/net.d/sandbox.conflist", json.dumps(configuration.CNI))
        self.write("/etc/containerd/config.toml", configuration.containerd(cni))
        self.containerd = self.spawn("containerd", ["containerd"], _NO_LIBRARY_PATH)
        archive = self._own_directory / "images.tar"
        images.write_archive(archive, busybox)
        wait_for(
            lambda: self.containerd.is_alive() and self.path(configuration.CONTAINERD_SOCKET).exists(), "containerd"
        )
        self.import_image(archive)

    def start_kubelet(self) -> None:
        cluster = yaml.safe_load(self._kubeconfig.read_text())["clusters"][0]["cluster"]
        self.write(configuration.CLIENT_CA_FILE, base64.b64decode(cluster["certificate-authority-data"]).decode())
        self.write("/run/kubelet.json", json.dumps(configuration.KUBELET))
        command: Command = [
            self._kubelet_binary,
            "--config=/run/kubelet.json",
            f"--kubeconfig={self._kubeconfig}",
            f"--container-runtime-endpoint=unix://{configuration.CONTAINERD_SOCKET}",
            f"--hostname-override={self.name}",
            f"--node-ip={NODE_IP}",
            *feature_gate_flags(self._feature_gates),
        ]
        self.kubelet = self.spawn("kubelet", command)
        self._wait_until_it_answers(self.kubelet, configuration.KUBELET_HEALTH_PORT, "/healthz")

    def restart_kubelet(self) -> None:
        self.kubelet.stop()
        self.start_kubelet()

    def start_plugin(
        self, settings_file: Path | None = None, kubeconfig: Path | None = None, wait: bool = True
    ) -> None:
        """Starts our device plugin on the node, and waits until it is ready. A file left out is the last one used."""
        if self._plugin_files:
            settings_file, kubeconfig = settings_file or self._plugin_files[0], kubeconfig or self._plugin_files[1]
        if not settings_file or not kubeconfig:
            raise SandboxError("the first start of the device plugin needs a settings file and a kubeconfig")
        self._plugin_files = settings_file, kubeconfig
        self.stop_plugin()
        options = [
            f"--config={settings_file}",
            f"--kubeconfig={kubeconfig}",
            f"--node-name={self.name}",
            "--host-root=/",
        ]
        self.plugin = self.spawn(
            "device-plugin", [sys.executable, "-m", "gpuslice", "device-plugin", *options], _NO_LIBRARY_PATH
        )
        if wait:
            self._wait_until_it_answers(self.plugin, PLUGIN_STATUS_PORT, "/readyz")

    def stop_plugin(self, kill: bool = False) -> None:
        plugin, self.plugin = self.plugin, None
        if plugin:
            (plugin.kill if kill else plugin.stop)()

    def run(self, command: Command, env: Mapping[str, str] | None = None) -> str:
        """Runs a program in the node, with the stand-in NVML on its library path, and returns what it printed."""
        return self.namespaces.run(command, env)

    def spawn(self, name: str, command: Command, env: Mapping[str, str] | None = None) -> NodeProcess:
        """Starts a long-running program in the node, as `run` does. It ends with the node."""
        return self.namespaces.spawn(name, command, env)

    def path(self, inside: str | Path) -> Path:
        """Returns the host's path to a node's file. Only /dev, /etc, /run, /usr/local, /var/{lib,log} are private."""
        return self.namespaces.path(inside)

    def write(self, inside: str, text: str) -> None:
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)

    def import_image(self, archive: Path) -> None:
        """Loads an OCI or Docker archive into containerd. Its images need full names, such as localhost/gpuslice:1."""
        self.run(["ctr", "--namespace=k8s.io", "images", "import", archive.resolve()])

    def container_log(self, namespace: str, pod: str, container: str) -> str:
        """Returns what the container's latest run has printed so far."""
        runs = self.path("/var/log/pods").glob(f"{namespace}_{pod}_*/{container}/*.log")
        latest = max(runs, key=lambda run: (run.parent.parent.stat().st_mtime, int(run.stem)), default=None)
        # Each line is: time, stream, P for part of a line or F for its end, text.
        entries = (line.split(" ", 3) for line in latest.read_text(errors="replace").splitlines()) if latest else ()
        return "".join(entry[3] + ("\n" if entry[2] == "F" else "") for entry in entries if len(entry) == 4)

    def http_get(self, port: int, path: str, host: str = LOOPBACK) -> str | None:
        """GETs a path from inside the node, and returns the body, or None unless 200. `host` may be a pod's IP."""
        with closing(http.client.HTTPConnection(host, port)) as connection:
            connection.sock = self.network.new_socket()
            try:
                connection.sock.settimeout(10)
                connection.sock.connect((host, port))
                connection.request("GET", path)
                response = connection.getresponse()
                return response.read().decode() if response.status == 200 else None
            except (OSError, http.client.HTTPException):
                return None

    def _wait_until_it_answers(self, process: NodeProcess, port: int, path: str) -> None:
        wait_for(lambda: process.is_alive() and self.http_get(port, path), f"{process.name} to answer {path}")

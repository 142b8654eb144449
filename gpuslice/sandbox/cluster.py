"""A control plane with gpuslice installed from the chart, and nodes to place pods on."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

import yaml

from gpuslice.core.names import Install
from gpuslice.core.objects import Object
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.settings.install import Settings, settings_from
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import NODES, object_path, pod_path
from gpuslice.sandbox.balancer import Balancer
from gpuslice.sandbox.binaries import Binaries
from gpuslice.sandbox.chart import find_object, render
from gpuslice.sandbox.control_plane import ControlPlane
from gpuslice.sandbox.feature_gates import FeatureGates
from gpuslice.sandbox.installation import Installation
from gpuslice.sandbox.nodes import SIMULATED, Node, as_nodes
from gpuslice.sandbox.processes import LOOPBACK
from gpuslice.sandbox.real_node import RealNode
from gpuslice.sandbox.replica import Replica
from gpuslice.sandbox.stand_in_pods import add_stand_in_pods

SettingsLike: TypeAlias = Settings | Mapping[str, Any] | None


@dataclass(frozen=True)
class _Setup:
    """The arguments of a `configure` call, kept to compare with the next."""

    settings: Json
    nodes: list[Node]
    replicas: int
    api_url: str | None
    serve_flags: tuple[str, ...]


class Sandbox:
    """A context manager that runs a cluster with gpuslice. With `kubelet`, its first node is real, and always stays."""

    def __init__(
        self,
        settings: SettingsLike = None,
        nodes: Iterable[Node | str] = (),
        *,
        replicas: int = 1,
        kubelet: bool = False,
        audit: bool = False,
        binaries: Binaries | None = None,
        feature_gates: FeatureGates | None = None,
        api_server_flags: Sequence[str] = (),
    ) -> None:
        self.install = Install()
        self.settings = _validated(settings)
        self.replicas: list[Replica] = []
        # Every object of the chart, with the workloads that are not applied.
        self.rendered: list[Json] = []
        self._first = (as_nodes(nodes), replicas)
        self._real = RealNode(self._first[0]) if kubelet else None
        self.real_node_name = self._real.name if self._real else None

        def flags(directory: Path) -> list[str]:
            return [*(self._real.api_server_flags(directory) if self._real else ()), *api_server_flags]

        self.plane = ControlPlane(binaries, audit=audit, api_server_flags=flags, feature_gates=feature_gates)
        self._setup: _Setup | None = None
        self._node_versions: dict[str, str] = {}
        self._supervisors: list[Callable[[], None]] = []
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            exits.enter_context(self.plane)
            self.api = self.plane.api
            self.webhook_url = f"https://{LOOPBACK}:{self._balance(lambda replica: replica.webhook_port)}"
            self._installation = Installation(self.api, self.webhook_url)
            self.plane.create_namespace(self.install.namespace)
            if self._real:
                self.kubelet_node = exits.enter_context(self._real.running(self.plane))
            self.configure(self.settings, self._first[0], replicas=self._first[1])
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def configure(
        self,
        settings: SettingsLike = None,
        nodes: Iterable[Node | str] = (),
        *,
        replicas: int = 1,
        api_url: str | None = None,
        serve_flags: Sequence[str] = (),
        fresh: bool = False,
    ) -> None:
        """Switches to these settings and simulated nodes, and undoes edits to them and to the chart's objects.

        It costs next to nothing when all is already so, unless `fresh` asks for new processes. Pods are left alone.
        `api_url` is where `serve`, and only `serve`, finds the API server.
        """
        checked = _validated(settings)
        simulated = [node for node in as_nodes(nodes) if node.name != self.real_node_name]
        written = checked.model_dump(mode="json", by_alias=True, exclude_unset=True)
        setup = _Setup(written, simulated, replicas, api_url, tuple(serve_flags))
        if setup == self._setup and not fresh and self._undisturbed():
            return
        self._setup, self.settings = None, checked
        self._remove_replicas()
        # The settings have just been checked, with better messages than the schema gives.
        self.rendered = render(self.plane.binaries, {"settings": written}, "--skip-schema-validation")
        self._installation.apply(self.rendered)
        self.plane.nodes.replace(simulated)
        text = find_object(self.rendered, "ConfigMap", self.install.settings_config_map)["data"]["settings.yaml"]
        self.settings_file = self.plane.workspace.write("settings.yaml", text)
        self._add_replicas(setup)
        if self._real:
            self._real.use_settings(self.plane, self.install, checked, self.settings_file)
        if self.replicas:
            self.wait_until_ready()
        self._installation.remember()
        self._setup, self._node_versions = setup, self._current_node_versions()

    def wait_until_ready(self) -> None:
        """Waits until every running replica is ready, one leads, and the API server reaches the webhooks."""
        running = [replica for replica in self.replicas if replica.serve.wanted]
        for replica in running:
            replica.wait_until_ready()
        if running:
            running[0].serve.wait_until(self._hooks_answer, "answer the API server")
            running[0].serve.wait_until(
                lambda: any(replica.binds for replica in running if replica is self.leader()),
                "lead, which needs its kube-scheduler to hold the Lease",
            )

    def relay_usage(self) -> None:
        """Lets `gpuslice top` see use on the real node. It adds two pods there, so call it once."""
        add_stand_in_pods(self.plane, self.install, self.kubelet_node, self._balance(lambda each: each.usage_port))

    def leader(self) -> Replica | None:
        """Returns the replica that the Lease names, alive or not."""
        holder = mapping(self.api.find(self._lease_path), "spec").get("holderIdentity") or ""
        return next((replica for replica in self.replicas if holder.startswith(f"{replica.identity}_")), None)

    def stop_serve(self) -> None:
        for replica in self.replicas:
            replica.stop()

    def start_serve(self) -> None:
        """Starts every replica again, and waits until pods can be placed."""
        # A kube-scheduler that was killed, or stopped while renewing, still holds the Lease for 15 seconds.
        if not any(replica.scheduler.running for replica in self.replicas):
            self.api.delete(self._lease_path)
        for replica in self.replicas:
            replica.start(wait=False)
        self.wait_until_ready()

    @property
    def _lease_path(self) -> str:
        return object_path("coordination.k8s.io/v1", "leases", self.install.scheduler, self.install.namespace)

    def _undisturbed(self) -> bool:
        processes = [process for replica in self.replicas for process in (replica.serve, replica.scheduler)]
        return (
            all(process.running and not process.frozen for process in processes)
            and (not self.replicas or self.leader() is not None)
            and self._node_versions == self._current_node_versions()
            and not self._installation.edited()
        )

    def _current_node_versions(self) -> dict[str, str]:
        nodes: list[Object] = self.api.list_all(NODES, {"labelSelector": SIMULATED})
        return {node["metadata"]["name"]: node["metadata"]["resourceVersion"] for node in nodes}

    def _remove_replicas(self) -> None:
        while self._supervisors:
            self._supervisors.pop()()
        while self.replicas:
            self.replicas.pop().kill()
        self.api.delete(self._lease_path)

    def _add_replicas(self, setup: _Setup) -> None:
        name, namespace = self.install.scheduler, self.install.namespace
        configuration = yaml.safe_load(find_object(self.rendered, "ConfigMap", name)["data"]["kube-scheduler.yaml"])
        containers = find_object(self.rendered, "Deployment", name)["spec"]["template"]["spec"]["containers"]
        for position in range(setup.replicas):
            replica = Replica(
                self.plane,
                self.install,
                position,
                settings_file=self.settings_file,
                scheduler_configuration=configuration,
                liveness_probe=next(c for c in containers if c["name"] == "kube-scheduler")["livenessProbe"],
                serve_kubeconfig=self.plane.kubeconfig_for(namespace, name, setup.api_url),
                scheduler_kubeconfig=self.plane.kubeconfig_for(namespace, name),
                serve_flags=setup.serve_flags,
            )
            self.replicas.append(replica)
            replica.start(wait=False)
            self._supervisors.append(self.plane.background.keep_running(replica.supervise()))

    def _balance(self, port_of: Callable[[Replica], int]) -> int:
        """Opens a port that leads to this port of the ready replicas, as the Service does."""

        async def ready_ports() -> list[int]:
            replicas = [replica for replica in self.replicas if replica.serve.running]
            ready = await asyncio.gather(*(replica.in_service() for replica in replicas))
            return [port_of(replica) for replica, is_ready in zip(replicas, ready, strict=True) if is_ready]

        balancer = Balancer(ready_ports)
        self.plane.background.keep_running(balancer.run())
        return balancer.port

    def _hooks_answer(self) -> bool:
        """Whether a dry-run pod gets through the webhooks. The API server notices new ones a moment late."""
        limits = {self.settings.served_dialects[0].resources["memory"]: "1"}
        container = {"name": "probe", "image": "probe", "resources": {"limits": limits}}
        pod = {"metadata": {"generateName": "probe-"}, "spec": {"containers": [container]}}
        try:
            admitted = self.api.create(pod_path("default"), pod, {"dryRun": "All"})
        except KubeError as error:
            return "failed calling webhook" not in str(error)
        return bool(admitted["spec"]["schedulerName"] == self.settings.scheduler_name)


def _validated(settings: SettingsLike) -> Settings:
    return settings if isinstance(settings, Settings) else settings_from(dict(settings or {}))

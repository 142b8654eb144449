"""One replica of the scheduler's pod, as two local processes, with kubelet's probes and restarts."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gpuslice.core.names import Install
from gpuslice.core.rawjson import Json
from gpuslice.sandbox.control_plane import ControlPlane
from gpuslice.sandbox.probes import answers, read
from gpuslice.sandbox.processes import LOOPBACK, Command, free_port
from gpuslice.sandbox.waiting import SandboxError

_RUN_AS_HOST = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"
_READINESS_KEPT_SECONDS = 0.1


class Replica:
    """The pod's two containers, `serve` and `scheduler`. Each can be stopped or frozen alone; methods act on both."""

    def __init__(
        self,
        plane: ControlPlane,
        install: Install,
        position: int,
        *,
        settings_file: Path,
        scheduler_configuration: Json,
        liveness_probe: Json,
        serve_kubeconfig: Path,
        scheduler_kubeconfig: Path,
        serve_flags: Sequence[str],
    ) -> None:
        self._background = plane.background
        # kube-scheduler signs the Lease with its hostname. Only further replicas need one of their own.
        self.identity = f"{install.scheduler}-{position}" if position else socket.gethostname()
        self.webhook_port, self.status_port, self.extender_port = free_port(), free_port(), free_port()
        self.usage_port = free_port()
        self.webhook_url = f"https://{LOOPBACK}:{self.webhook_port}"
        self.status_url = f"http://{LOOPBACK}:{self.status_port}"
        self.extender_url = f"http://{LOOPBACK}:{self.extender_port}"
        self.serve = plane.workspace.process(
            f"serve-{position}",
            [
                *(sys.executable, "-P", "-m", "gpuslice", "serve"),
                f"--config={settings_file}",
                f"--kubeconfig={serve_kubeconfig}",
                f"--release={install.name}",
                f"--namespace={install.namespace}",
                f"--identity={self.identity}",
                f"--listen-host={LOOPBACK}",
                f"--webhook-port={self.webhook_port}",
                f"--status-port={self.status_port}",
                f"--usage-port={self.usage_port}",
                f"--extender-port={self.extender_port}",
                f"--tls-name={LOOPBACK}",
                "--drain-seconds=1",
                *serve_flags,
            ],
        )
        name = f"kube-scheduler-{position}"
        extenders = [{**extender, "urlPrefix": self.extender_url} for extender in scheduler_configuration["extenders"]]
        command = plane.scheduler_command(
            name, {**scheduler_configuration, "extenders": extenders}, scheduler_kubeconfig
        )
        self.scheduler = plane.workspace.process(name, [*(_as_host(self.identity) if position else ()), *command])
        for process in (self.serve, self.scheduler):
            process.log_file.write_bytes(b"")
        self._liveness_probe = liveness_probe
        self._readiness: tuple[float, asyncio.Task[bool]] | None = None

    def start(self, wait: bool = True) -> None:
        self.serve.start()
        self.scheduler.start()
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        self.serve.wait_until(lambda: self.ready, "be ready")

    @property
    def ready(self) -> bool:
        return self._background.call(answers(f"{self.status_url}/readyz"))

    @property
    def binds(self) -> bool:
        """Whether `serve` has seen that its kube-scheduler holds the Lease, and has taken over."""
        return "\ngpuslice_leader 1" in (self._background.call(read(f"{self.status_url}/metrics", 60)) or "")

    def stop(self) -> None:
        """Sends SIGTERM to both processes at once, as when the pod is deleted."""
        self.scheduler.wanted = False
        self.scheduler.signal(signal.SIGTERM)
        self.serve.stop()
        self.scheduler.wait(30)

    def kill(self) -> None:
        """Kills both processes, as when the node dies: the Lease is not released."""
        self.scheduler.kill()
        self.serve.kill()

    def freeze(self) -> None:
        self.serve.freeze()
        self.scheduler.freeze()

    def resume(self) -> None:
        self.serve.resume()
        self.scheduler.resume()

    async def in_service(self) -> bool:
        """Whether the readiness probe passes. A burst of connections shares one probe."""
        if not self._readiness or (self._readiness[1].done() and time.monotonic() > self._readiness[0]):
            probe = asyncio.create_task(answers(f"{self.status_url}/readyz"))
            self._readiness = (time.monotonic() + _READINESS_KEPT_SECONDS, probe)
        return await asyncio.shield(self._readiness[1])

    async def supervise(self) -> None:
        """Ends kube-scheduler when `serve` is gone or fails the chart's probe, and starts it again once that passes.

        A `serve` that exits is not restarted, so that a crash cannot go unnoticed.
        """
        probe, failures, next_probe = self._liveness_probe, 0, 0.0
        healthz = self.status_url + probe["httpGet"]["path"]
        while True:
            await asyncio.sleep(0.2)
            # A frozen pair stands for a frozen node, whose kubelet would be frozen too.
            if not self.scheduler.wanted or self.scheduler.frozen:
                failures = 0
            elif not self.scheduler.running:
                if self.serve.running and await answers(healthz) and self.scheduler.wanted:
                    self.scheduler.start()
                    await asyncio.sleep(1)
            elif not self.serve.running or failures >= probe["failureThreshold"]:
                failures = 0
                self.scheduler.signal(signal.SIGTERM)
                await asyncio.to_thread(self.scheduler.wait, 5)
            elif time.monotonic() >= next_probe:
                next_probe = time.monotonic() + probe["periodSeconds"]
                failures = 0 if await answers(healthz, probe["timeoutSeconds"]) else failures + 1


def _as_host(hostname: str) -> Command:
    unshare = ["unshare", "--uts", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        raise SandboxError(f"a second replica needs its own hostname, and `{' '.join(unshare)}` fails here; use root")
    return [*unshare, sys.executable, "-I", "-S", "-c", _RUN_AS_HOST, hostname]

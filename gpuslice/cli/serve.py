"""`gpuslice serve`: runs the webhook and the allocator in one process, beside kube-scheduler."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from aiohttp import web
from prometheus_client import Gauge, Info, generate_latest

import allocator.server
import webhook.server
from allocator.metrics import card_metrics, namespace_metrics
from allocator.service import Allocator
from allocator.usage_relay import UsageRelay
from certs.serving import ServingCertificates, from_directory, self_managed
from gpuslice.cli.logs import Level, LogLevel, configure_logs
from gpuslice.cli.options import Kubeconfig, SettingsFile, load_settings
from gpuslice.core.errors import GpusliceError
from gpuslice.core.names import Install
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube, connect
from gpuslice.status_server import listening, status_app

log = logging.getLogger(__name__)

# The extender binds pods for whoever calls it, so only the kube-scheduler in this pod may reach it.
_EXTENDER_HOST = "127.0.0.1"
_DEFAULT = Install()

_READY = Gauge("gpuslice_ready", "1 while this replica answers admission calls.")
_INFO = Info("gpuslice", "The running release and its settings.")


def serve(
    config: SettingsFile = None,
    kubeconfig: Kubeconfig = None,
    release: Annotated[str, typer.Option(help="The Helm release, which names the install's objects.")] = _DEFAULT.name,
    namespace: Annotated[str, typer.Option(help="The install's namespace.")] = _DEFAULT.namespace,
    identity: Annotated[str, typer.Option(help="Our kube-scheduler's hostname. Default: this one.")] = "",
    listen_host: Annotated[str, typer.Option(help="Address of every port but the extender's.")] = "0.0.0.0",
    webhook_port: Annotated[int, typer.Option(help="Admission, over TLS.")] = 8443,
    status_port: Annotated[int, typer.Option(help="/healthz, /readyz and /metrics.")] = 8080,
    extender_port: Annotated[int, typer.Option(help="For kube-scheduler, always on 127.0.0.1.")] = 8888,
    tls_dir: Annotated[Path | None, typer.Option(help="Use the tls.crt and tls.key here; make none.")] = None,
    tls_name: Annotated[list[str] | None, typer.Option(help="Another name for the certificate that we make.")] = None,
    drain_seconds: Annotated[float, typer.Option(min=0, help="How long to keep answering after SIGTERM.")] = 5,
    log_level: LogLevel = Level.INFO,
    usage_port: Annotated[int | None, typer.Option(help="For `gpuslice top`. Default: none.")] = None,
) -> None:
    """Run the admission webhook and the allocator."""
    settings = load_settings(config)
    configure_logs(log_level)
    install = Install(release, namespace)

    async def run() -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        _INFO.info({"version": version("gpuslice"), "settings_digest": settings.digest})

        async with connect(kubeconfig) as kube, asyncio.TaskGroup() as tasks:
            placement = Allocator(kube, settings, install, identity or socket.gethostname())
            if tls_dir is None:
                certificates = self_managed(kube, install, tls_name or [])
            else:
                certificates = from_directory(kube, install, tls_dir)
            relay = UsageRelay(kube, placement.ledger, install)
            running = [tasks.create_task(part.run()) for part in (placement, certificates, relay)]
            replica = _Replica(settings, install, kube, placement, certificates)

            async with (
                listening(status_app(lambda: replica.unready, replica.scrape), listen_host, status_port),
                listening(allocator.server.build_app(placement.extender), _EXTENDER_HOST, extender_port),
                listening(relay.app(), listen_host, usage_port, in_flight_seconds=1) if usage_port else nullcontext(),
                AsyncExitStack() as admission,
            ):
                opening = tasks.create_task(replica.open_admission(admission, listen_host, webhook_port))
                await stopping.wait()
                opening.cancel()
                was_ready, replica.unready = not replica.unready, "draining"
                log.info("draining")
                await asyncio.sleep(drain_seconds if was_ready else 0)
            for task in running:
                task.cancel()

    try:
        uvloop.run(run())
    except* GpusliceError as errors:
        raise errors.exceptions[0] from None


@dataclass
class _Replica:
    """Opens the webhook's port once it can answer, and reports this process's readiness and metrics."""

    settings: Settings
    install: Install
    kube: Kube
    placement: Allocator
    certificates: ServingCertificates
    # Why the readiness probe fails. Empty while it passes.
    unready: str = "starting"

    async def open_admission(self, servers: AsyncExitStack, host: str, port: int) -> None:
        self.unready = "waiting for the serving certificate"
        await self.certificates.ready.wait()
        self.unready = "listing nodes, pods and quotas"
        await self.placement.wait_until_synced()
        app = webhook.server.build_app(self.settings, self.placement.view, self.install, self.kube)
        app.on_response_prepare.append(self._close_when_draining)
        await servers.enter_async_context(listening(app, host, port, self.certificates.tls_context))
        # What exists now lives long. Leaving it out of full collections keeps them from pausing admission.
        gc.freeze()
        self.unready = ""
        log.info("ready", extra={"settings": self.settings.digest})

    def scrape(self) -> AsyncIterator[bytes]:
        """The metrics in pieces, so that a large cluster's cards do not hold up admission."""
        self.placement.refresh_gauges()
        _READY.set(not self.unready)
        return self._with_cards(generate_latest())

    async def _with_cards(self, first: bytes) -> AsyncIterator[bytes]:
        yield first
        ledger = self.placement.ledger
        for piece in chain(namespace_metrics(ledger, current=self.placement.current), card_metrics(ledger)):
            yield piece
            await asyncio.sleep(0)

    async def _close_when_draining(self, _: web.Request, response: web.StreamResponse) -> None:
        # The API server keeps its connections, so it would go on calling a replica that has left the Service.
        if self.unready:
            response.force_close()
            response.headers["Connection"] = "close"

"""Serves the probes and metrics of `serve` and the device plugin, and opens their HTTP ports."""

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from aiohttp import web
from prometheus_client import generate_latest

from gpuslice.core.errors import GpusliceError
from gpuslice.core.usage import USAGE_PATH, UsageReport


def status_app(
    why_unready: Callable[[], str | None], scrape: Callable[[], bytes | AsyncIterator[bytes]] = generate_latest
) -> web.Application:
    """Answers /healthz, /readyz and /metrics. `scrape` gives Prometheus' text format, whole or in pieces."""

    async def alive(_: web.Request) -> web.Response:
        # Never fails: a restart mends no card or driver, and kubelet would fail the pods that arrive during it.
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        reason = why_unready()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=scrape(), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)])
    return app


@asynccontextmanager
async def listening(
    app: web.Application,
    host: str,
    port: int,
    tls: ssl.SSLContext | None = None,
    *,
    in_flight_seconds: float = 10.0,
    backlog: int = 1024,
    advice: str = "",
) -> AsyncIterator[None]:
    """Serves `app` until the block ends, and then gives its open requests `in_flight_seconds` to finish."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=in_flight_seconds)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=backlog).start()
        except OSError as error:
            raise GpusliceError(f"cannot listen on {host}:{port}: {error.strerror}{advice}") from None
        yield
    finally:
        await runner.cleanup()


def serving_status(
    host: str, port: int, why_unready: Callable[[], str | None], usage: Callable[[], UsageReport] = UsageReport
) -> AbstractAsyncContextManager[None]:
    """Opens the device plugin's status port, which also answers /usage."""

    async def report(_: web.Request) -> web.Response:
        return web.Response(body=usage().encode(), content_type="application/json")

    app = status_app(why_unready)
    app.router.add_get(USAGE_PATH, report)
    return listening(app, host, port, in_flight_seconds=1, backlog=128, advice="; change --status-port")

"""Stands between `serve` and the real API server, and spoils chosen exchanges. It never invents an answer."""

import asyncio
import ssl

import aiohttp
from aiohttp import web

from gpuslice.sandbox.processes import LOOPBACK, free_port

_PASSED_ON = ("Authorization", "Content-Type", "Accept", "User-Agent")


class FaultyLink:
    def __init__(self, plane):
        self._plane = plane
        self.port = free_port()
        self.url = f"https://{LOOPBACK}:{self.port}"
        self._pod_watches, self._senders = set(), []
        self.mend()

    def mend(self):
        """Stops spoiling anything."""
        # How many of the next Bindings land and lose their reply, and how many lose it and are parked.
        self.replies_to_lose = self.bindings_to_park = 0
        # How many Bindings go through untouched before any is parked.
        self.bindings_to_pass = 0
        # Only the Bindings of pods whose names start with this are counted or spoilt.
        self.prefix = ""
        # Bindings that have not been passed on yet.
        self.parked = []
        # How long the sender of a parked Binding is left waiting.
        self.seconds_before_cut = 0
        # While set, pod watches deliver nothing.
        self.blind = False
        self.watches_expired = 0
        self._expiring = False

    def __enter__(self):
        self._plane.background.call(self._open())
        return self

    def __exit__(self, *_):
        self._plane.background.call(self._close())

    def deliver_parked(self):
        """The API server's status for each, by pod name."""

        async def deliver():
            statuses = {}
            while self.parked:
                path, headers, body = self.parked.pop()
                async with self._session.post(self._plane.url + path, headers=headers, data=body) as reply:
                    statuses[path.split("/")[-2]] = reply.status
            return statuses

        return self._plane.background.call(deliver())

    def cut_parked(self):
        """Ends the wait of those that sent the parked Bindings."""

        async def cut():
            while self._senders:
                self._senders.pop().abort()

        self._plane.background.call(cut())

    def expire_watch(self):
        """Cuts the pod watches, and makes the next one ask for a version that the server has forgotten."""

        async def cut():
            self._expiring, self.blind = True, False
            for transport in list(self._pod_watches):
                transport.abort()

        self._plane.background.call(cut())

    async def _open(self):
        upstream = ssl.create_default_context(cafile=self._plane.ca_file)
        connector = aiohttp.TCPConnector(ssl=upstream, limit=0)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=120))
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(self._plane.directory / "pki/server.crt", self._plane.directory / "pki/server.key")
        self._runner = web.ServerRunner(web.Server(self._relay, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, self.port, ssl_context=tls).start()

    async def _close(self):
        await self._runner.cleanup()
        await self._session.close()

    async def _relay(self, request):
        transport, body, query = request.transport, await request.read(), dict(request.query)
        headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
        is_binding = request.path.endswith("/binding") and "dryRun" not in query
        is_binding = is_binding and request.path.split("/")[-2].startswith(self.prefix)
        is_pod_watch = request.path == "/api/v1/pods" and "watch" in query
        response = web.StreamResponse()
        if is_binding and self.bindings_to_pass:
            self.bindings_to_pass -= 1
        elif is_binding and self.bindings_to_park:
            self.bindings_to_park -= 1
            self.parked.append((request.path, headers, body))
            self._senders.append(transport)
            await asyncio.sleep(self.seconds_before_cut)
            transport.abort()
            return response
        if is_pod_watch:
            self._pod_watches.add(transport)
            if self._expiring:
                self._expiring, query["resourceVersion"] = False, "1"
        url = self._plane.url + request.path
        try:
            async with self._session.request(request.method, url, params=query, headers=headers, data=body) as reply:
                if is_binding and self.replies_to_lose:
                    self.replies_to_lose -= 1
                    transport.abort()
                    return response
                response.set_status(reply.status)
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    self.watches_expired += is_pod_watch and b'"code":410' in chunk
                    if not (is_pod_watch and self.blind):
                        await response.write(chunk)
        except (aiohttp.ClientError, OSError):
            transport.abort()
        finally:
            self._pod_watches.discard(transport)
        return response

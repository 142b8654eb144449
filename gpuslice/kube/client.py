"""Requests to the API server by path, with raw JSON both ways."""

import asyncio
import itertools
import math
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, TypeAlias

import aiohttp
import orjson

from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.replies import parse_reply
from gpuslice.kube.credentials import Credentials, load_credentials
from gpuslice.kube.errors import KubeError, NotFound, Throttled, Unavailable, error_for

Params: TypeAlias = Mapping[str, str] | None
# A reply's type follows from the path, so the caller declares it; see gpuslice.core.objects.
Reply: TypeAlias = Any

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"

REQUEST_SECONDS = 15.0
# A page is parsed in one go, and admission shares the event loop.
PAGE_SIZE = 100
# The server ends a watch after this long. One that outlasts it has a dead connection.
WATCH_SECONDS = 60
# How often a throttled request is sent before it fails.
MOST_ATTEMPTS = 10
_SHORTEST_ATTEMPT_SECONDS = 2.0


class Kube:
    """A client for one API server, made by `connect`. Every failure is a KubeError."""

    def __init__(self, session: aiohttp.ClientSession, credentials: Credentials) -> None:
        self._session = session
        self.credentials = credentials

    async def get(self, path: str, params: Params = None, *, timeout: float = REQUEST_SECONDS) -> Reply:
        return await self.request("GET", path, params=params, timeout=timeout)

    async def find(self, path: str, *, timeout: float = REQUEST_SECONDS) -> Reply | None:
        try:
            return await self.get(path, timeout=timeout)
        except NotFound:
            return None

    async def create(self, path: str, body: Json, params: Params = None, *, timeout: float = REQUEST_SECONDS) -> Reply:
        return await self.request("POST", path, body, params=params, timeout=timeout)

    async def patch(
        self,
        path: str,
        body: Json | list[Json],
        content_type: str = MERGE_PATCH,
        params: Params = None,
        *,
        timeout: float = REQUEST_SECONDS,
    ) -> Reply:
        return await self.request("PATCH", path, body, params=params, content_type=content_type, timeout=timeout)

    async def delete(self, path: str, options: Json | None = None, params: Params = None) -> Reply:
        return await self.request("DELETE", path, options, params=params)

    async def pages(self, path: str, params: Params = None) -> AsyncIterator[Json]:
        """The pages of one consistent list. Raises Expired if reading it takes longer than etcd remembers."""
        query = {**(params or {}), "limit": str(PAGE_SIZE)}
        while True:
            page = await self.get(path, query, timeout=4 * REQUEST_SECONDS)
            page["items"] = page.get("items") or []
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def list_all(self, path: str, params: Params = None) -> list[Reply]:
        return [item async for page in self.pages(path, params) for item in page["items"]]

    async def watch(self, path: str, resource_version: str, params: Params = None) -> AsyncGenerator[Json, None]:
        """Yields an OPENED event of our own, then the watch's events and bookmarks until the server ends it."""
        query = {
            **(params or {}),
            "watch": "true",
            "resourceVersion": resource_version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_SECONDS),
        }
        async with self._exchange("GET", path, None, query, JSON, WATCH_SECONDS + REQUEST_SECONDS) as response:
            yield {"type": "OPENED"}
            unfinished = b""
            async for chunk in response.content.iter_any():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in filter(None, lines):
                    event = parse_reply(line)
                    if event["type"] == "ERROR":
                        status = event["object"]
                        raise error_for(status.get("code", 500), f"watch {path}", str(status.get("message")))
                    yield event
                # A full buffer never suspends this task, and admission shares the loop.
                await asyncio.sleep(0)

    async def request(
        self,
        method: str,
        path: str,
        body: Json | list[Json] | None = None,
        *,
        params: Params = None,
        content_type: str = JSON,
        timeout: float = REQUEST_SECONDS,
    ) -> Reply:
        async with self._exchange(method, path, body, params, content_type, timeout) as response:
            return parse_reply(await response.read())

    @asynccontextmanager
    async def _exchange(
        self, method: str, path: str, body: Json | list[Json] | None, params: Params, content_type: str, timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a request and yields its 2xx response. A 429 is retried after Retry-After, within `timeout`."""
        data = None if body is None else orjson.dumps(body)
        credentials, query = self.credentials, dict(params or {})
        deadline = time.monotonic() + timeout
        proof = await credentials.proof()
        try:
            for attempt in itertools.count(1):
                async with self._session.request(
                    method,
                    credentials.server + path,
                    params=query,
                    data=data,
                    headers=[("Accept", JSON), ("Content-Type", content_type), *proof.headers],
                    ssl=proof.tls,
                    proxy=credentials.proxy,
                    server_hostname=credentials.server_name,
                    timeout=aiohttp.ClientTimeout(total=timeout),
                ) as response:
                    if response.status < 300:
                        yield response
                        return
                    failure = _failure(method, path, response.status, await response.read())
                if response.status == HTTPStatus.UNAUTHORIZED:
                    credentials.rejected()
                delay = retry_delay(failure, response.headers.get("Retry-After"), attempt, deadline - time.monotonic())
                if delay is None:
                    raise failure
                await asyncio.sleep(delay)
                if (timeout := deadline - time.monotonic()) <= 0:
                    raise failure
                if method != "GET":
                    # So that a retried write cannot land later than the first try could. Failover counts on that.
                    query["timeout"] = f"{math.ceil(1000 * timeout)}ms"
        except (aiohttp.ClientError, OSError, orjson.JSONDecodeError) as error:
            # aiohttp's errors repeat the proxy's URL, with its password.
            cause = re.sub(r"://\S*@", "://", str(error)) or type(error).__name__
            through = " through the proxy" if credentials.proxy else ""
            message = f"{method} {path}: no usable answer from {credentials.server}{through}: {cause}"
            raise Unavailable(message) from error


def retry_delay(failure: KubeError, retry_after: str | None, attempt: int, seconds_left: float) -> float | None:
    """How long to wait before sending the request again. None means that it fails now."""
    if not isinstance(failure, Throttled) or attempt >= MOST_ATTEMPTS:
        return None
    delay = float(retry_after) if retry_after and retry_after.isdecimal() else 1.0
    # A write that ran out of time would leave its fate unknown, where this failure is certain.
    return delay if delay + _SHORTEST_ATTEMPT_SECONDS <= seconds_left else None


def _failure(method: str, path: str, status: int, body: bytes) -> KubeError:
    try:
        answer = orjson.loads(body)
    except orjson.JSONDecodeError:
        answer = None
    message = mapping(answer).get("message", body[:200].decode(errors="replace").strip())
    causes = [str(mapping(cause).get("reason")) for cause in sequence(answer, "details", "causes")]
    return error_for(status, f"{method} {path}", str(message), causes)


@asynccontextmanager
async def connect(
    kubeconfig: str | os.PathLike[str] | None, context: str | None = None, as_user: str | None = None
) -> AsyncIterator[Kube]:
    credentials = await load_credentials(kubeconfig, context)
    if as_user:
        credentials = credentials.acting_as(as_user)
    # No pool limit: a burst of Bindings must not queue the Lease check or a watch behind it.
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers={"User-Agent": "gpuslice"}) as session:
        yield Kube(session, credentials)

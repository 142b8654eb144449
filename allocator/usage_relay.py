"""Asks the device plugins what pods and cards use, for `gpuslice top`. Nothing is fetched until someone asks."""

import asyncio
import logging

from aiohttp import web
from pydantic import ValidationError

from allocator.state.ledger import Ledger
from gpuslice.core.names import Install
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import sequence
from gpuslice.core.usage import USAGE_PATH, UsageReport
from gpuslice.core.usage_query import MOST_KEYS, UsageAnswer, UsageQuery
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError, Refused
from gpuslice.kube.paths import UNFINISHED, pod_path
from gpuslice.kube.reflector import Reflector

log = logging.getLogger(__name__)

# However many callers ask, a plugin is called once in this time.
_KEPT_SECONDS = 5.0
_PLUGIN_SECONDS = 4.0
_ANSWER_SECONDS = 8.0
_CALLS_AT_ONCE = 32
_LARGEST_QUERY_BYTES = 1 << 16
_NO_ANSWER = "the device plugin's status port did not answer the API server"
_FORBIDDEN = "`serve` may not get pods/proxy in its namespace; `gpuslice doctor` names the fix"
_ABSENT = "gpuslice's own device plugin, which measures it, does not run there"


class UsageRelay:
    def __init__(self, kube: Kube, ledger: Ledger, install: Install) -> None:
        self._kube = kube
        self._ledger = ledger
        self._install = install
        # By the UID of a plugin's pod: its node, and the API server's path to its report.
        self._plugins: dict[str, tuple[str, str]] = {}
        self._reports: dict[str, asyncio.Task[UsageReport | str]] = {}
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._nodes_of_cards: tuple[int, dict[str, str]] = (-1, {})

    async def run(self) -> None:
        """Follows the device plugin's pods."""
        labels = self._install.labels("device-plugin")
        ours = {**UNFINISHED, "labelSelector": ",".join(map("=".join, labels.items()))}
        await Reflector(self._kube, pod_path(self._install.namespace), self._observe, self._forget, ours).run()

    def app(self) -> web.Application:
        """Serves the one route of the usage port, which tenants can reach."""

        async def usage(request: web.Request) -> web.Response:
            try:
                query = UsageQuery.model_validate_json(await request.read())
            except ValidationError:
                shape = '{"pods": [UID, ...], "cards": [UUID, ...]}'
                raise web.HTTPBadRequest(text=f"send {shape}, with up to {MOST_KEYS} of each\n") from None
            return web.Response(body=(await self.answer(query)).encode(), content_type="application/json")

        app = web.Application(client_max_size=_LARGEST_QUERY_BYTES)
        app.add_routes([web.post(USAGE_PATH, usage)])
        return app

    async def answer(self, query: UsageQuery) -> UsageAnswer:
        nodes, paths = self._nodes_of(query), dict(self._plugins.values())
        calls = {node: self._report(paths[node]) for node in nodes if node in paths}
        if calls:
            await asyncio.wait(calls.values(), timeout=_ANSWER_SECONDS)
        found = {node: call.result() if call.done() else _NO_ANSWER for node, call in calls.items()}
        reports = (each for each in found.values() if isinstance(each, UsageReport))
        known = UsageReport.merged(reports).only(cards=query.cards, pods=query.pods)
        silent = {node: why for node in nodes if isinstance(why := found.get(node, _ABSENT), str)}
        return UsageAnswer(cards=known.cards, pods=known.pods, silent=silent)

    def _nodes_of(self, query: UsageQuery) -> set[str]:
        ledger = self._ledger
        version, nodes_of_cards = self._nodes_of_cards
        if query.cards and version != ledger.nodes_version:
            nodes_of_cards = {card.uuid: name for name, state in ledger.nodes.items() for card in state.info.cards}
            self._nodes_of_cards = ledger.nodes_version, nodes_of_cards
        of_pods = {ledger.bound[uid].node for uid in query.pods if uid in ledger.bound}
        return of_pods | {nodes_of_cards[uuid] for uuid in query.cards if uuid in nodes_of_cards}

    def _report(self, path: str) -> asyncio.Task[UsageReport | str]:
        if path not in self._reports:
            call = self._reports[path] = asyncio.create_task(self._fetch(path))
            call.add_done_callback(lambda _: call.get_loop().call_later(_KEPT_SECONDS, self._reports.pop, path))
        return self._reports[path]

    async def _fetch(self, path: str) -> UsageReport | str:
        """Returns the report, or why there is none."""
        async with self._turns:
            try:
                return UsageReport.model_validate(await self._kube.get(path, timeout=_PLUGIN_SECONDS))
            except (KubeError, ValidationError) as error:
                log.warning("no usage report from a device plugin: %s", error)
                return _FORBIDDEN if isinstance(error, Refused) and error.status == 403 else _NO_ANSWER

    def _observe(self, pod: Pod) -> None:
        metadata, spec = pod["metadata"], pod["spec"]
        for port in (port for container in spec["containers"] for port in sequence(container, "ports")):
            if port.get("name") == "status" and spec.get("nodeName"):
                # Through the API server, so that `serve` needs to reach nothing else.
                proxy = f"{pod_path(metadata['namespace'], metadata['name'])}:{port['containerPort']}/proxy"
                self._plugins[metadata["uid"]] = spec["nodeName"], proxy + USAGE_PATH

    def _forget(self, uid: str) -> None:
        self._plugins.pop(uid, None)

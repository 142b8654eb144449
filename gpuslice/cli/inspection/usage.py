"""Reads what pods and cards use from `serve`, through the API server's proxy."""

import asyncio
from collections.abc import Collection

from pydantic import ValidationError

from gpuslice.core.errors import listed, printable
from gpuslice.core.names import Install
from gpuslice.core.usage import USAGE_PATH, UsageReport
from gpuslice.core.usage_query import MOST_KEYS, USAGE_PORT, UsageAnswer
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError, Refused
from gpuslice.kube.paths import object_path

_PATIENCE_SECONDS = 60
# A query waits for its slowest node, and 40,000 cards take 80 queries.
_QUERIES_AT_ONCE = 8


async def read_usage(
    kube: Kube, install: Install, *, pods: Collection[str] = (), cards: Collection[str] = ()
) -> tuple[UsageReport, str | None]:
    """Returns what is known of these pod UIDs and card UUIDs, and a sentence on why any use is unknown.

    Give them in the order of their nodes, and each node's plugin is asked once.
    """
    service = object_path("v1", "services", install.service, install.namespace)
    uids, uuids, answers, errors = list(pods), list(cards), list[UsageAnswer](), list[Exception]()
    starts = iter(range(0, max(len(uids), len(uuids)), MOST_KEYS))

    async def ask() -> None:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                for start in starts:
                    query = {"pods": uids[start : start + MOST_KEYS], "cards": uuids[start : start + MOST_KEYS]}
                    reply = await kube.create(f"{service}:{USAGE_PORT}/proxy{USAGE_PATH}", query)
                    answers.append(UsageAnswer.model_validate(reply))
        except (KubeError, ValidationError, TimeoutError) as error:
            errors.append(error)

    await asyncio.gather(*(ask() for _ in range(_QUERIES_AT_ONCE)))
    failure = f"Use is {'partly ' if answers else ''}unknown: {_cause(errors[0], install)}." if errors else None
    return UsageReport.merged(answers), failure or _about_silent_nodes(answers)


def _cause(error: Exception, install: Install) -> str:
    service = f"Service {install.namespace}/{install.service}"
    if isinstance(error, TimeoutError):
        return f"the device plugins took over {_PATIENCE_SECONDS} s to answer"
    if isinstance(error, Refused) and error.status == 403:
        return f"you may not ask {service}; an operator can add your group to the chart's tenantGroups"
    why = "`serve` is down, or the control plane may not reach that port"
    return f"the API server got no answer from the port `{USAGE_PORT}` of {service}; {why}"


def _about_silent_nodes(answers: list[UsageAnswer]) -> str | None:
    by_reason: dict[str, set[str]] = {}
    for answer in answers:
        for node, reason in answer.silent.items():
            by_reason.setdefault(reason, set()).add(node)
    sentences = (f"Use is unknown on {listed(sorted(nodes), 3)}: {why}." for why, nodes in sorted(by_reason.items()))
    return printable(" ".join(sentences)) or None

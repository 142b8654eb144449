"""The webhook's HTTP server. The decisions are in `webhook.admission`."""

import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from gpuslice.core.cluster_view import ClusterView
from gpuslice.core.errors import Finding
from gpuslice.core.names import Install
from gpuslice.core.rawjson import mapping
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from webhook.admission import mutate, validate
from webhook.context import Context
from webhook.metrics import RouteMetrics
from webhook.move_plans import MovePlanGuard
from webhook.outcome import Outcome
from webhook.present import with_present
from webhook.review import MalformedReview, Review, encode_failure, encode_outcome, parse_review

# The API server takes 3 MiB of a new object and etcd holds 1.5 MiB of the old one. JSON escaping can grow both
# sixfold, to 27 MiB.
LARGEST_BODY = 32 * 2**20

log = logging.getLogger(__name__)


def build_app(settings: Settings, cluster: ClusterView, install: Install, kube: Kube | None = None) -> web.Application:
    """Serves /mutate and /validate. Under /fail-open, an error in gpuslice admits the object with a warning.

    Without `kube`, the preview of an update cannot count the workload's own pods, and no user can store a plan.
    """
    context = Context(settings, cluster, install)
    app = web.Application(client_max_size=LARGEST_BODY)
    for route, decide in (("mutate", mutate), ("validate", validate)):
        app.router.add_post(f"/{route}", _handler(route, partial(_decide, decide, context, None)))
        advise = partial(_decide, decide, context, kube)
        app.router.add_post(f"/{route}/fail-open", _handler(route, advise, fail_open=True))
    app.router.add_post("/validate/move-plans", _handler("validate", MovePlanGuard(kube, install).validate))
    return app


async def _decide(
    decide: Callable[[Review, Context], Outcome], context: Context, kube: Kube | None, review: Review
) -> Outcome:
    if kube and review.operation == "UPDATE":
        review = await with_present(kube, review, context.settings)
    return decide(review, context)


def _handler(route: str, decide: Callable[[Review], Awaitable[Outcome]], *, fail_open: bool = False) -> Handler:
    metrics = RouteMetrics(route)

    async def answer(body: bytes) -> tuple[str, int, bytes]:
        try:
            review = parse_review(body)
        except MalformedReview as error:
            return "malformed", 400, encode_failure(error.uid, 400, f"gpuslice cannot read this review: {error}")
        try:
            outcome = await decide(review)
            reply = encode_outcome(review.uid, outcome)
        except Exception:
            log.exception("admission failed", extra=_about(review))
            return "error", 200, _apology(review, fail_open)
        if outcome.problems:
            log.info("denied", extra={**_about(review), "reason": str(outcome.problems[0])[:1000]})
            return "denied", 200, reply
        return "patched" if outcome.patch else "warned" if outcome.warnings else "allowed", 200, reply

    async def handle(request: web.Request) -> web.Response:
        started = time.perf_counter()
        if (body := await _read(request)) is None:
            message = f"gpuslice reads reviews of at most {LARGEST_BODY // 2**20} MiB"
            label, status, reply = "malformed", 413, encode_failure("", 413, message)
        else:
            label, status, reply = await answer(body)
        metrics.record(label, time.perf_counter() - started)
        return web.Response(body=reply, status=status, content_type="application/json")

    return handle


async def _read(request: web.Request) -> bytes | None:
    """The request's body, or None if it is too large."""
    if (request.content_length or 0) > LARGEST_BODY:
        return None
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        return None


def _apology(review: Review, fail_open: bool) -> bytes:
    message = (
        f"a fault in gpuslice, not in your manifest, kept it from checking this object; "
        f"the log of `gpuslice serve` has the details under review {review.uid}"
    )
    if fail_open:
        return encode_outcome(review.uid, Outcome(warnings=[Finding("", message)]))
    return encode_failure(review.uid, 500, message)


def _about(review: Review) -> dict[str, object]:
    metadata = mapping(review.object, "metadata")
    name = metadata.get("name") or metadata.get("generateName")
    return {
        "review": review.uid,
        "kind": review.kind[:100],
        "namespace": review.namespace[:100],
        "object": name[:253] if isinstance(name, str) else "",
        "user": review.user[:253],
        "dryRun": review.dry_run,
    }

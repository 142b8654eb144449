"""Another system's webhooks. The faulty ones are for the namespace `hooked`."""

import base64
import json
import socket
import ssl
from contextlib import contextmanager, suppress

from aiohttp import web

from gpuslice.kube.errors import KubeError, Unavailable
from gpuslice.kube.evictions import request_eviction
from gpuslice.kube.paths import pod_path
from gpuslice.sandbox.authority import Authority
from gpuslice.sandbox.processes import LOOPBACK, free_port
from tests.cluster import wait_for

_HOOK = {"name": "team.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None"}
IN_HOOKED = {"matchLabels": {"kubernetes.io/metadata.name": "hooked"}}


def rules(operation, *resources):
    return [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": resources}]


@contextmanager
def mutating_webhook(cluster, patch_for, **fields):
    """`patch_for` turns the reviewed object into a JSON Patch. It is called after ours."""

    def respond(asked):
        patch = base64.b64encode(json.dumps(patch_for(asked["object"])).encode()).decode()
        return {"allowed": True, "patchType": "JSONPatch", "patch": patch}

    with _webhook(cluster, respond, **fields):
        yield


@contextmanager
def refusing_bindings(cluster, pod_name, *, dry_runs_too):
    """Denies every Binding of the pod with this name. Yields a list that grows with each denial."""
    seen, denied = [], []

    def respond(asked):
        seen.append(asked["name"])
        if asked["name"] != pod_name or (asked["dryRun"] and not dry_runs_too):
            return {"allowed": True}
        denied.append(asked["uid"])
        return {"allowed": False, "status": {"code": 403, "message": "not this pod"}}

    def is_called():
        binding = {"metadata": {"name": "none"}, "target": {"name": "none"}}
        with suppress(KubeError):
            cluster.api.create(pod_path("default", "none") + "/binding", binding, {"dryRun": "All"})
        return seen

    with _webhook(cluster, respond, rules=rules("CREATE", "pods/binding")):
        wait_for(is_called, "the webhook to take effect")
        yield denied


@contextmanager
def refusing_eviction(cluster, pod_name):
    """Denies the eviction of the pod with this name, in dry runs too."""

    def respond(asked):
        return {"allowed": asked["name"] != pod_name, "status": {"code": 403, "message": "not this pod"}}

    def is_refused():
        try:
            cluster.plane.background.call(request_eviction(cluster.api.kube, "default", pod_name, {"dryRun": ["All"]}))
        except KubeError as error:
            return "not this pod" in str(error)

    with _webhook(cluster, respond, rules=rules("CREATE", "pods/eviction")):
        wait_for(is_refused, "the webhook to take effect")
        yield


@contextmanager
def _webhook(cluster, respond, **fields):
    async def answer(request):
        review = await request.json()
        asked = review.pop("request")
        return web.json_response({**review, "response": {"uid": asked["uid"], **respond(asked)}})

    authority, port = Authority(), free_port()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pair = b"".join(authority.server(["localhost"], [LOOPBACK])).decode()
    tls.load_cert_chain(cluster.plane.workspace.write("other-webhook.pem", pair))
    app = web.Application()
    app.router.add_post("/", answer)
    runner, call = web.AppRunner(app, shutdown_timeout=0.1), cluster.plane.background.call
    call(runner.setup())
    call(web.TCPSite(runner, LOOPBACK, port, ssl_context=tls).start())

    reached = {"url": f"https://{LOOPBACK}:{port}/", "caBundle": base64.b64encode(authority.certificate).decode()}
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    hook = {**_HOOK, "clientConfig": reached, **fields}
    # Configurations are called in the order of their names.
    configuration = cluster.api.apply({**kind, "metadata": {"name": "zz-team"}, "webhooks": [hook]})
    try:
        yield
    finally:
        cluster.api.delete(cluster.api.path_of(configuration))
        call(runner.cleanup())


@contextmanager
def botching_webhook(cluster, attempt, operation, *resources):
    """Its patch cannot be applied, which gives a 500 that names no webhook. `attempt` makes such a request."""

    def fails():
        try:
            attempt()
        except Unavailable:
            return True

    patch = [{"op": "add", "path": "/no/such/field", "value": 1}]
    with mutating_webhook(cluster, lambda _: patch, namespaceSelector=IN_HOOKED, rules=rules(operation, *resources)):
        wait_for(fails, "the webhook to take effect")
        yield


def relabel(cluster, pod_name):
    return cluster.api.patch(pod_path("hooked", pod_name), {"metadata": {"labels": {"tried": "yes"}}})


@contextmanager
def dead_webhook(cluster, pod_name, *resources, then_hang=False):
    """Fail-closed. `then_hang` points it at a socket that never answers, which costs each call 10 s."""
    hook = {
        **_HOOK,
        "namespaceSelector": IN_HOOKED,
        "clientConfig": {"service": {"namespace": "hooked", "name": "removed"}},
        "rules": [rule for each in resources for rule in rules("CREATE" if each == "pods/binding" else "UPDATE", each)],
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
    configuration = cluster.create({**kind, "metadata": {"name": "team"}, "webhooks": [hook]})

    def stops_writes():
        try:
            relabel(cluster, pod_name)
        except KubeError as error:
            return "team.example.com" in str(error)

    def hangs():
        patch = cluster.api.kube.patch(pod_path("hooked", pod_name), {}, timeout=1)
        try:
            cluster.plane.background.call(patch)
        except KubeError as error:
            return isinstance(error, Unavailable)

    try:
        wait_for(stops_writes, "the webhook to take effect")
        with socket.create_server(("127.0.0.1", 0)) as silent:
            if then_hang:
                hanging = {**hook, "clientConfig": {"url": f"https://127.0.0.1:{silent.getsockname()[1]}"}}
                cluster.api.patch(cluster.api.path_of(configuration), {"webhooks": [hanging]})
                wait_for(hangs, "the webhook to hang")
            yield
    finally:
        cluster.api.delete(cluster.api.path_of(configuration))

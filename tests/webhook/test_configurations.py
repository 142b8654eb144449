"""The chart's webhook configurations."""

import base64

import pytest

from gpuslice.core.chart import chart_directory
from gpuslice.kube.client import JSON_PATCH
from gpuslice.kube.paths import object_path
from gpuslice.sandbox.chart import render
from tests.webhook.reviews import context_of
from webhook.server import build_app

CONFIGURATIONS = ("mutatingwebhookconfigurations", "validatingwebhookconfigurations")


def hooks_of(objects):
    return [(obj["kind"], hook) for obj in objects for hook in obj.get("webhooks", ())]


@pytest.mark.parametrize(
    ("version", "closed"),
    [("1.29.9", set()), ("1.30.0-eks-1", {"gpu-pods.gpuslice.io", "allocation-record.gpuslice.io"})],
)
def test_only_narrowly_scoped_hooks_fail_closed_and_only_pods_are_mutated(binaries, version, closed):
    context = context_of()
    routes = {r.canonical for r in build_app(context.settings, context.cluster, context.install).router.resources()}

    hooks = hooks_of(render(binaries, {}, f"--kube-version={version}"))

    assert {hook["name"] for _, hook in hooks if hook["failurePolicy"] == "Fail"} == {*closed, "move-plans.gpuslice.io"}
    for kind, hook in hooks:
        path = hook["clientConfig"]["service"]["path"]
        assert path in routes
        assert path.endswith("/fail-open") == (hook["failurePolicy"] == "Ignore")
        assert ("matchConditions" in hook) == bool(closed)
        if kind.startswith("Mutating"):
            assert [(rule["operations"], rule["resources"]) for rule in hook["rules"]] == [(["CREATE"], ["pods"])]


def test_plain_pods_can_be_kept_away_from_the_webhook(binaries):
    hooks = hooks_of(render(binaries, {"settings": {"admission": {"lateRequests": False}}}, "--kube-version=1.34.0"))

    assert [hook["name"] for kind, hook in hooks if kind.startswith("Mutating")] == ["gpu-pods.gpuslice.io"]


@pytest.mark.parametrize("server_side", ["true", "false"], ids=["server-side apply", "three-way merge, as in Helm 3"])
def test_an_upgrade_keeps_the_injected_ca_bundle(control_plane, server_side):
    api, bundle = control_plane.api, base64.b64encode(control_plane.ca_file.read_bytes()).decode()
    paths = [object_path("admissionregistration.k8s.io/v1", plural, "kept") for plural in CONFIGURATIONS]
    release = ["kept", chart_directory(), "--namespace=kept", f"--server-side={server_side}"]
    control_plane.run("helm", "install", *release, "--create-namespace")
    try:
        for path in paths:
            at = [f"/webhooks/{n}/clientConfig/caBundle" for n in range(len(api.get(path)["webhooks"]))]
            api.patch(path, [{"op": "add", "path": each, "value": bundle} for each in at], JSON_PATCH)

        control_plane.run("helm", "upgrade", *release, "--set=settings.dialects={aliyun},webhook.timeoutSeconds=1")

        hooks = [hook for path in paths for hook in api.get(path)["webhooks"]]
        assert {hook["clientConfig"].get("caBundle") for hook in hooks} == {bundle}
        assert {hook["timeoutSeconds"] for hook in hooks if hook["name"] != "move-plans.gpuslice.io"} == {1}
    finally:
        control_plane.run("helm", "uninstall", "kept", "--namespace=kept")

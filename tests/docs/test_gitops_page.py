"""What the page on Argo CD promises, tested with the Helm and the kubectl that Argo CD would use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from gpuslice.core.chart import chart_directory
from gpuslice.core.names import Install
from gpuslice.sandbox.chart import render
from tests.docs.pages import DOCS, NODES, ROOT, blocks

PAGE = DOCS / "tasks" / "gitops.md"
VALUES, CHART, WORKLOADS = map(yaml.safe_load, blocks(PAGE, "yaml"))
INSTALL = Install(name=CHART["metadata"]["name"], namespace=CHART["spec"]["destination"]["namespace"])


def test_the_chart_renders_the_same_every_time_and_has_no_install_hooks(binaries):
    assert (ROOT / CHART["spec"]["sources"][0]["path"]).samefile(chart_directory())
    first, second = (render(binaries, VALUES, "--skip-tests=false", install=INSTALL) for _ in range(2))

    assert first == second
    assert {obj["metadata"].get("annotations", {}).get("helm.sh/hook") for obj in first} == {None, "test"}


def test_a_sync_over_a_running_install_changes_nothing_and_a_replacement_wipes_the_certificates(use_cluster, binaries):
    cluster = use_cluster(nodes=NODES)
    assert cluster.sandbox.install == INSTALL
    rendered = render(binaries, {}, install=INSTALL)
    # The sandbox runs the pods' programs itself, and so has its hooks call a URL.
    pairs = [(obj, live) for obj in rendered if (live := cluster.api.find(cluster.api.path_of(obj)))]
    for obj, live in pairs:
        for hook, served in zip(obj.get("webhooks", ()), live.get("webhooks", ()), strict=True):
            hook["clientConfig"]["url"] = served["clientConfig"]["url"]
            del hook["clientConfig"]["service"]

    def changed_by(*command):
        everything = {"apiVersion": "v1", "kind": "List", "items": [obj for obj, _ in pairs]}
        answer = cluster.kubectl(*command, "--dry-run=server", "-o=json", "-f-", stdin=everything).stdout
        results = zip(objects_in(answer), pairs, strict=True)
        return {live["kind"] for result, (_, live) in results if content(result) != content(live)}

    assert changed_by("apply", "--server-side", "--force-conflicts", "--field-manager=argocd-controller") == set()
    assert changed_by("replace") >= {"Secret", "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"}


def objects_in(printed):
    """kubectl prints either one List or an object after another."""
    documents = yaml.load_all(printed.replace("\n}\n{", "\n}\n---\n{"), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return [obj for document in documents for obj in document.get("items", [document])]


def content(obj):
    return {key: value for key, value in obj.items() if key not in ("metadata", "status")}, obj["metadata"]["labels"]


def test_the_ci_script_passes_the_examples_and_fails_on_a_warning(tmp_path):
    (script,) = blocks(PAGE, "sh")
    values = tmp_path / CHART["spec"]["sources"][0]["helm"]["valueFiles"][0].removeprefix("$config/")
    values.parent.mkdir()
    values.write_text(yaml.dump(VALUES))
    workloads = shutil.copytree(ROOT / "examples" / "workloads", tmp_path / WORKLOADS["spec"]["source"]["path"])
    server = blocks(DOCS / "tasks" / "vllm.md", "yaml")[0]

    def ci(manifest):
        (workloads / "chat.yaml").write_text(manifest)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        options = {"cwd": tmp_path, "env": {**os.environ, "PATH": path}, "capture_output": True, "text": True}
        return subprocess.run(["sh", "-ec", script], **options)

    assert (passed := ci(server)).returncode == 0, passed.stdout + passed.stderr
    failed = ci(server.replace("--gpu-memory-utilization", "--seed"))
    assert failed.returncode == 1
    assert "warning: Deployment/chat: " in failed.stdout

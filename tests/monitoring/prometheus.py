"""The shipped rules and queries, and the real Prometheus and promtool to run them on."""

import json
import shutil
import subprocess
import time
import urllib.request
from urllib.parse import urlencode

import pytest
import yaml

from gpuslice.sandbox.monitoring import prometheus_configuration
from gpuslice.sandbox.probes import answers
from gpuslice.sandbox.processes import LOOPBACK, free_port
from tests.cluster import wait_for
from tests.docs.pages import DOCS, ROOT, blocks

ALERTS_FILE = ROOT / "manifests/monitoring/alerts.yaml"
GPU_HOURS_FILE = ROOT / "manifests/monitoring/gpu-hours.yaml"
DASHBOARD = json.loads((ROOT / "manifests/monitoring/dashboard.json").read_text())

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="NO PROMTOOL: it comes with Prometheus")
needs_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="NO PROMETHEUS: install its server")


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def filled_in(query):
    """A dashboard's query as Grafana sends it, with every node and namespace chosen."""
    for variable, value in {"$__rate_interval": "5m", "$__range": "6h", "$node": ".*", "$namespace": ".*"}.items():
        query = query.replace(variable, value)
    return query


def _scrape_config(sandbox):
    """The manual's, with the sandbox's targets in place of discovery, which Debian's Prometheus is built without.

    The targets also get the labels that the Prometheus Operator adds.
    """
    _, manual = map(yaml.safe_load, blocks(DOCS / "tasks/monitoring.md", "yaml"))
    (job,) = manual["scrape_configs"]
    del job["kubernetes_sd_configs"]
    (own,) = prometheus_configuration(sandbox)["scrape_configs"]
    assert own["honor_labels"] == job["honor_labels"]
    for target in own["static_configs"]:
        node = target["labels"].pop("node", None)
        component = "plugin" if node else "serve"
        target["labels"] |= {
            "__meta_kubernetes_pod_label_app_kubernetes_io_name": "gpuslice",
            "__meta_kubernetes_pod_container_port_name": "status",
            "__meta_kubernetes_pod_node_name": node or "control-1",
            "namespace": sandbox.install.namespace,
            "pod": f"{component}-{target['targets'][0]}",
            "container": component,
        }
    return own | job


class Prometheus:
    """A server on loopback that scrapes a sandbox with a real kubelet, runs the shipped rules, and ends with it."""

    def __init__(self, sandbox, name, interval="1s", **changes):
        self._plane, address = sandbox.plane, f"{LOOPBACK}:{free_port()}"
        self.url = f"http://{address}"
        configuration = {
            **prometheus_configuration(sandbox),
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "scrape_configs": [{**_scrape_config(sandbox), **changes}],
        }
        options = {
            "config.file": self._plane.workspace.write(f"{name}.yaml", json.dumps(configuration)),
            "storage.tsdb.path": self._plane.directory / name,
            "web.listen-address": address,
        }
        self.process = self._plane.workspace.process(name, ["prometheus", *(f"--{k}={v}" for k, v in options.items())])
        self.start()

    def start(self):
        self.process.start()
        self.process.wait_until(lambda: self._plane.background.call(answers(f"{self.url}/-/ready")), "be ready")

    def query(self, expression, at=None):
        """Each series as its labels and its value."""
        url = f"{self.url}/api/v1/query?{urlencode({'query': expression, 'time': at or time.time()})}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            return [(each["metric"], float(each["value"][1])) for each in json.load(reply)["data"]["result"]]

    def by_namespace(self, expression, at=None):
        found = self.query(expression, at)
        assert len({labels["namespace"] for labels, _ in found}) == len(found), found
        return {labels["namespace"]: value for labels, value in found}

    def next_evaluation(self):
        """Waits until the rules have accounted for the time up to now, and returns the time of that evaluation."""
        now = time.time()
        last = "timestamp(namespace_model:gpuslice_gpu_hours:granted)"
        return wait_for(lambda: next((at for _, at in self.query(last) if at > now), None), "an evaluation")

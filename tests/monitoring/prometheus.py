"""The shipped rules and queries, and the real Prometheus and promtool to run them on."""

import json
import shutil
import subprocess

import pytest

from tests.docs.pages import ROOT

ALERTS_FILE = ROOT / "manifests/monitoring/alerts.yaml"
GPU_HOURS_FILE = ROOT / "manifests/monitoring/gpu-hours.yaml"
DASHBOARD = json.loads((ROOT / "manifests/monitoring/dashboard.json").read_text())

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="NO PROMTOOL: it comes with Prometheus")


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def filled_in(query):
    """A dashboard's query as Grafana sends it, with every node and namespace chosen."""
    for variable, value in {"$__rate_interval": "5m", "$__range": "6h", "$node": ".*", "$namespace": ".*"}.items():
        query = query.replace(variable, value)
    return query

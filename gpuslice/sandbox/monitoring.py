"""The configuration with which a Prometheus on this machine scrapes a sandbox and runs the shipped rules."""

from urllib.parse import urlsplit

from gpuslice.core.chart import chart_directory
from gpuslice.core.rawjson import Json
from gpuslice.sandbox.cluster import Sandbox
from gpuslice.sandbox.kubelet.node import PLUGIN_STATUS_PORT

_INTERVAL = "5s"


def prometheus_configuration(sandbox: Sandbox) -> Json:
    """It lists each replica of `serve`, and the real node's device plugin behind the API server's proxy."""
    plane, node = sandbox.plane, sandbox.real_node_name
    targets = [_target(f"{replica.status_url}/metrics") for replica in sandbox.replicas]
    if node and sandbox.settings.uses_own_plugin:
        targets.append(_target(f"{plane.url}/api/v1/nodes/{node}:{PLUGIN_STATUS_PORT}/proxy/metrics", node=node))
    files = {"ca_file": str(plane.ca_file), "cert_file": "pki/admin.crt", "key_file": "pki/admin.key"}
    tls = {key: str(plane.directory / file) for key, file in files.items()}
    return {
        "global": {"scrape_interval": _INTERVAL, "evaluation_interval": _INTERVAL},
        "rule_files": [str(chart_directory() / "files" / name) for name in ("alerts.yaml", "gpu-hours.yaml")],
        "scrape_configs": [
            {"job_name": "gpuslice", "honor_labels": True, "static_configs": targets, "tls_config": tls}
        ],
    }


def _target(url: str, **labels: str) -> Json:
    parts = urlsplit(url)
    return {"targets": [parts.netloc], "labels": {"__scheme__": parts.scheme, "__metrics_path__": parts.path, **labels}}

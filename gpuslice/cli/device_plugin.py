"""`gpuslice device-plugin`: runs on every GPU node, beside kubelet."""

import asyncio
import re
import signal
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.logs import Level, LogLevel, configure_logs
from gpuslice.cli.options import Kubeconfig, SettingsFile, load_settings
from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.deviceplugin.kubelet.client import Kubelet
from gpuslice.deviceplugin.plugin import Plugin
from gpuslice.kube.client import connect
from gpuslice.status_server import serving_status


def device_plugin(
    config: SettingsFile = None,
    kubeconfig: Kubeconfig = None,
    node_name: Annotated[str, typer.Option(envvar="NODE_NAME", help="This node's name in Kubernetes.")] = "",
    kubelet_dir: Annotated[Path, typer.Option(help="Holds device-plugins and pod-resources.")] = Path(
        "/var/lib/kubelet"
    ),
    host_root: Annotated[Path, typer.Option(help="Where the node's / is mounted.")] = Path("/"),
    listen_host: Annotated[str, typer.Option(help="Address of the status port.")] = "0.0.0.0",
    status_port: Annotated[int, typer.Option(min=0, max=65535, help="Probes, /metrics and /usage.")] = 9402,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Report this node's cards, and give each container the ones chosen for it."""
    settings = load_settings(config)
    if not re.fullmatch(r"[a-z0-9][-.a-z0-9]*", node_name):
        raise GpusliceError(f"--node-name: {quoted(node_name)} is not a node's name; pass it, or set NODE_NAME")
    if not settings.uses_own_plugin:
        raise GpusliceError(
            f"devicePlugin: the settings name {settings.device_plugin}'s plugin, so no pod would be sent to this one; "
            "set movingToOwnPlugin to true, or devicePlugin to gpuslice"
        )
    kubelet = Kubelet(kubelet_dir)
    kubelet.check_directories()
    configure_logs(log_level)

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with connect(kubeconfig) as kube:
            plugin = Plugin(kube, settings, node_name, kubelet, host_root)
            async with serving_status(listen_host, status_port, plugin.why_unready, plugin.usage):
                await plugin.run(stop)

    asyncio.run(run())

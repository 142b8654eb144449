"""Running pods and their measured use, for the tests that need no cluster."""

from gpuslice.cli.inspection.visible import VisibleCluster
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.names import Install
from gpuslice.core.quantity import MIB
from gpuslice.core.request.parse import read_request
from gpuslice.core.settings.install import settings_from
from gpuslice.core.usage import PodUsage, ShareUsage
from tests.builders import bound, ledger_of, pod

EVERY_DIALECT = {"dialects": ["hami", "aliyun", "tencent", "volcano", "volcano-vgpu"], "wholeGpuPods": "claim"}
SETTINGS = settings_from(EVERY_DIALECT)
CARD_MIB = 16384


def running(name, *containers, namespace="default", first_card=0, **more):
    """A pod on node `n`, granted what it asks of cards of CARD_MIB."""
    built = pod(name, *containers, **more)
    grants = {
        c.name: tuple(
            Grant(f"n-{first_card + i}", c.share.memory_on(CARD_MIB), c.share.cores) for i in range(c.share.cards)
        )
        for c in read_request(built["spec"], {}, SETTINGS).request.containers
    }
    built = bound(built, Allocation(f"uid-{name}", "n", grants))
    built["metadata"]["namespace"] = namespace
    return built | {"status": {"phase": "Running"}}


def share(peak_mib, peak_cores=None, *, mib=None, cores=None):
    return ShareUsage(
        memory_bytes=(peak_mib if mib is None else mib) * MIB,
        peak_memory_bytes=peak_mib * MIB,
        cores=peak_cores if cores is None else cores,
        peak_cores=peak_cores,
    )


def using(*shares, cards=("n-0",), idle=0, observed=7200):
    """One share for each container, which it uses of each of `cards`."""
    containers = {f"c{n}": dict.fromkeys(cards, each) for n, each in enumerate(shares)}
    return PodUsage(containers=containers, idle_seconds=idle, observed_seconds=observed)


def visible(*objects, quotas=(), settings=EVERY_DIALECT, **more):
    cluster = VisibleCluster(Install(), ledger_of(**settings), **more)
    for each in objects:
        (cluster.observe_pod if "containers" in each.get("spec", {}) else cluster.ledger.observe_node)(each)
    for each in quotas:
        cluster.ledger.observe_quota(each)
    return cluster

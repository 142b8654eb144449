"""Finds the nodes that Cluster Autoscaler counts as unready, and those that are not as their pool declares."""

from collections.abc import AsyncIterator, Iterator, Sequence

from allocator.state.info import NodeInfo
from allocator.state.pool_shapes import differences
from allocator.state.pools import pool_of
from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.core.names import WHOLE_GPU
from gpuslice.core.settings.install import Settings

# The label by which each of its larger cloud providers marks a GPU node.
_GPU_LABELS = (
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
    "kubernetes.azure.com/accelerator",
    "cluster-api/accelerator",
    "aliyun.accelerator/nvidia_name",
    "cloud.tencent.com/tke-accelerator",
)
# The defaults of its --ok-total-unready-count and --max-total-unready-percentage.
_TOLERATED_NODES = 3
_TOLERATED_PERCENT = 45


async def check_autoscaler(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    nodes, settings = [survey.ledger.nodes[name].info for name in survey.ledger.rooms], survey.settings
    for diagnosis in (*unready_to_autoscaler(nodes, settings), *unlike_their_pools(nodes, settings)):
        yield diagnosis


def unlike_their_pools(nodes: Sequence[NodeInfo], settings: Settings) -> Iterator[Diagnosis]:
    for node in nodes:
        if (pool := pool_of(node, settings)) and (found := differences(pool, node)):
            problem = f"The node is not as pool {pool.name} declares: {'; '.join(map(str, found))}."
            fix = f"Correct pools[{settings.pools.index(pool)}], or the wrong number of nodes may be asked for."
            yield Diagnosis("pool-differs", problem, fix, (node.name,), only_a_warning=True)


def unready_to_autoscaler(nodes: Sequence[NodeInfo], settings: Settings) -> Iterator[Diagnosis]:
    labelled = (node for node in nodes if node.cards and any(label in node.labels for label in _GPU_LABELS))
    # Where the plugin is down, the plugin check says why.
    serving = (node for node in labelled if node.offer and node.resources.get(node.offer.trigger))
    if not (unready := tuple(node.name for node in serving if not node.resources.get(WHOLE_GPU))):
        return
    stops = len(unready) > _TOLERATED_NODES and 100 * len(unready) > _TOLERATED_PERCENT * len(nodes)
    problem = (
        f"The node has its cloud's GPU label and lists no {WHOLE_GPU}, so Cluster Autoscaler, if it runs, counts it as "
        f"unready. It stops for the whole cluster when over {_TOLERATED_NODES} nodes and {_TOLERATED_PERCENT}% are: "
        f"{len(unready)} of {len(nodes)} {'is past that' if stops else 'is not yet that'}. "
        "One such node outside its node groups can stop every scale-up."
    )
    yield Diagnosis("autoscaler-unready", problem, _fix(settings), unready, only_a_warning=True)


def _fix(settings: Settings) -> str:
    if settings.lists_whole_gpus:
        return "Read the device plugin's log there. It lists the name once a former plugin's pods have ended."
    steps = {
        "change over to gpuslice's own device plugin": settings.device_plugin != "gpuslice",
        "add hami to dialects": WHOLE_GPU not in settings.resources,
        "set wholeGpuPods: claim": settings.whole_gpu_pods != "claim",
        "remove plugin.listWholeGpus": not settings.plugin.list_whole_gpus,
    }
    wanted = " and ".join(step for step, needed in steps.items() if needed)
    return f"To have the device plugin list it, {wanted}. Or raise the autoscaler's --ok-total-unready-count."

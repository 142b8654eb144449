"""What the node claims, and what it then does to a container. Nothing here needs the API server."""

import shutil

import pytest

from gpuslice.core import names
from gpuslice.core.inventory import DRIVER_LIMIT, Card, Inventory
from gpuslice.core.quantity import MIB
from gpuslice.core.settings.install import settings_from
from gpuslice.deviceplugin.delivery.roots import Root
from gpuslice.deviceplugin.devices.nvml import CardProbe
from gpuslice.deviceplugin.devices.probe import NodeProbe
from gpuslice.deviceplugin.enforcement.enforcer import Enforcer
from gpuslice.deviceplugin.enforcement.folders import CannotEnforce
from gpuslice.deviceplugin.enforcement.limits import Limits
from gpuslice.deviceplugin.kubelet.checkpoint import Checkpoint, Entry
from gpuslice.deviceplugin.pods import NodePods
from gpuslice.deviceplugin.proto.deviceplugin_pb2 import ContainerEdits
from tests.cluster import wait_for
from tests.deviceplugin.builders import pod
from tests.deviceplugin.enforcement.test_cgroups import UID, tree


class Node:
    """One card, and one pod that has been admitted to it."""

    def __init__(self, root, uuid, plugin):
        self.uuid, self.edits = uuid, ContainerEdits()
        self.pod, pods = pod("p", {"main": [(uuid, 100)]}, uid=UID), NodePods(None, "n")
        pods.watched[UID] = self.pod
        settings = settings_from({"plugin": {"enforce": ["memory"], **plugin}}).plugin
        self.enforcer = Enforcer(settings, Root(root), pods)

    async def review(self):
        survey = NodeProbe({0: CardProbe(self.uuid, "T4")})
        checkpoint = Checkpoint([Entry(UID, "main", names.SLOT, ("0",), self.edits.SerializeToString())])
        return await self.enforcer.review(Inventory((Card(self.uuid, 0, "T4", 1000),)), survey, checkpoint)

    async def start(self):
        await self.enforcer.before_start((UID, "main"), self.edits)


@pytest.fixture
def admit(limiting, tmp_path):
    nodes = []

    async def admit(uuid, **plugin):
        nodes.append(node := Node(tmp_path, uuid, plugin))
        await node.enforcer.inject(node.edits, node.pod, "main", node.pod.held)
        return node

    tree(tmp_path / "sys/fs/cgroup", f"kubepods/pod{UID}")
    yield admit
    for node in nodes:
        node.enforcer._watcher.stop()


async def test_a_node_that_claims_the_drivers_limit_starts_no_container_without_it(admit):
    node = await admit("forbidden")
    assert DRIVER_LIMIT in (await node.review()).enforces
    with pytest.raises(CannotEnforce, match="Insufficient Permissions"):
        await node.start()


async def test_a_node_that_does_not_claim_it_starts_containers_and_limits_them_when_it_can(admit, limiting):
    node = await admit("confused")
    inventory = await node.review()
    assert inventory.cards and inventory.enforces == ("memory",)
    await node.start()
    limiting.thawed.set()
    await node.enforcer._apply_driver_limits()
    assert limiting.limits == {("confused", f"pod{UID}"): 100 * MIB}
    inventory = await node.review()
    assert (inventory.enforces, inventory.warnings) == (("memory", DRIVER_LIMIT), ())


@pytest.mark.parametrize("started", [False, True], ids=["under an earlier plugin", "under this one"])
async def test_a_pod_whose_folder_is_out_of_reach_is_named(admit, tmp_path, started):
    node = await admit("a")
    if started:
        await node.start()
        assert not (await node.review()).warnings
    shutil.rmtree(tmp_path / Limits.saved_in(node.edits).folder[1:])
    wait_for(lambda: all(watched.problem for watched in node.enforcer._watched.values()), "the watcher to miss it")
    assert (await node.review()).warnings == (f"{names.UNENFORCED_PODS}: default/p; create them again",)


async def test_kubelets_own_folders_are_left_alone_when_the_limits_go_beside_them(admit, tmp_path):
    kubelets = tmp_path / "var/lib/kubelet/pods"
    kubelets.mkdir(parents=True)
    before = kubelets.stat()
    node = await admit("a", limitsDir="/var/lib/kubelet")
    await node.review()
    assert (kubelets.stat().st_mode, [*kubelets.iterdir()]) == (before.st_mode, [])

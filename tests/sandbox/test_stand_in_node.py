"""The stand-in driver on a real kubelet: containers share its cards, and see only their own part."""

import json
import sys

import pytest

from gpuslice.sandbox.kubelet import images
from gpuslice.sandbox.kubelet.nvml import StandInInstance
from tests.cluster import container, gpu_pod
from tests.deviceplugin.real_node import NAME, PLUGIN, RealNode

pytestmark = [pytest.mark.kubelet, pytest.mark.slow]

LIST = """
import json, pynvml as nv
nv.nvmlInit()
card = nv.nvmlDeviceGetHandleByIndex(0)
instances = []
for index in range(nv.nvmlDeviceGetMaxMigDeviceCount(card)):
    try:
        instances.append(nv.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    except nv.NVMLError_NotFound:
        pass
found = {nv.nvmlDeviceGetUUID(each): nv.nvmlDeviceGetComputeRunningProcesses(each) for each in instances or [card]}
print(json.dumps({uuid: [[p.pid, p.usedGpuMemory >> 20] for p in each] for uuid, each in found.items()}), flush=True)
"""
TENANT = f"""
import time
from cuda.bindings import driver as cu
assert not cu.cuInit(0)[0] and not cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])[0]
assert not cu.cuMemAlloc(100 << 20)[0]
{LIST}
time.sleep(3600)
"""


@pytest.fixture(scope="module")
def node(open_cluster):
    with open_cluster({"plugin": {**PLUGIN, "mig": True}}, (f"{NAME}=1x16384",), kubelet=True) as cluster:
        node = RealNode(cluster)
        yield node
        node.as_allocator.close()


def seen_by(node, name):
    rights = {"runAsUser": 1234, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    main = container(
        "main", 1000, image=images.GPUSLICE, command=[sys.executable, "-c", TENANT], securityContext=rights
    )
    node.cluster.create(images.with_this_python(gpu_pod(name, containers=[main])))
    return json.loads(node.printed(name)[0])


def test_containers_share_a_card_and_are_listed_as_each_namespace_numbers_them(node):
    [uuid] = node.uuids
    assert seen_by(node, "first") == seen_by(node, "second") == {uuid: [[1, 400]]}
    everyone = {uuid: [[node.pid("first"), 400], [node.pid("second"), 400]]}
    assert json.loads(node.inside.run([sys.executable, "-c", LIST])) == everyone
    with node.nvml.change():
        node.nvml.host_pids = True
    assert seen_by(node, "third") == {uuid: [*everyone[uuid], [node.pid("third"), 400]]}
    with node.nvml.change():
        node.nvml.host_pids = False
    for name in ("first", "second", "third"):
        node.cluster.kubectl("delete", "pod", name)


def test_a_container_sees_only_the_instance_whose_nodes_it_may_open(node):
    uuids = [f"MIG-00000000-0000-0000-0000-00000000000{n}" for n in (1, 2)]
    with node.nvml.change() as cards:
        cards[0].mig = True
        cards[0].instances = [StandInInstance(uuid, 4096, 2, 3 + n, index=2 * n) for n, uuid in enumerate(uuids)]
    node.wait_inventory(lambda inventory: [card.uuid for card in inventory.cards] == uuids, "offer the instances")
    seen = seen_by(node, "tenant")
    [grant] = node.cluster.wait_placed("tenant").containers["main"]
    assert seen == {grant.uuid: [[1, 400]]}
